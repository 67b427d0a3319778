"""A program or a module with one mistake in it, at a place that `draws` picks. None if there is none."""

from dataclasses import replace

from nautilus.ir import thread
from nautilus.ir.expr import TRUE, Load, Op, const, op, replace_nodes, rewrite, walk
from nautilus.ir.index import index
from nautilus.ir.scatter import element_by_element
from nautilus.ir.tensor import Program, Scatter
from nautilus.ir.thread import Barrier, Copy, For, If, Store, Wait
from tests.mutation import rewrites


def of_program(program, change, draws):
    stages = program.stages
    places = [(x, node) for x in stages for node in walk(_formula(x)) if change(node) not in (None, node)]
    if not places:
        return None
    victim, node = draws.choice(places)
    twins = {tensor: tensor for tensor in program.inputs}
    for stage in stages:
        body = replace_nodes(_formula(stage), {node: change(node)}) if stage is victim else _formula(stage)
        body = rewrite(body, lambda x: Load(twins[x.source], x.indices) if isinstance(x, Load) else None)
        if isinstance(stage, Scatter):
            whole = element_by_element(body, stage.updates, stage.axis, stage.old, stage.dtype)
            twins[stage] = replace(stage, body=whole, put=body)
        else:
            twins[stage] = replace(stage, body=body, unfolded=None)
    return Program(tuple(twins[tensor] for tensor in program.args))


def _formula(stage):
    return stage.put if isinstance(stage, Scatter) else stage.body


def of_module(module, change, draws):
    """`change` gives the ways to spoil a statement, each as the statements that take its place."""
    statements = (each for launch in module.launches for each in _usual(launch.body))
    places = [(statement, wrong) for statement in statements for wrong in change(statement)]
    if not places:
        return None
    victim, wrong = draws.choice(places)

    def spoil(block):
        return tuple(
            x for each in block for x in (wrong if each is victim else [thread.map_blocks(each, spoil)])
        )

    return replace(module, launches=tuple(replace(each, body=spoil(each.body)) for each in module.launches))


def _usual(block):
    """Without the slow paths. The checks' inputs do not overflow, so those are left to the fuzzers."""
    for statement in block:
        if not (isinstance(statement, If) and statement.is_rare):
            yield statement
            for inner in thread.blocks_of(statement):
                yield from _usual(inner)


def _in_values(change):
    def spoil(statement):
        if isinstance(statement, Store | thread.Let) and statement.value.dtype != "int32":
            for node in walk(statement.value):
                if (wrong := change(node)) not in (None, node):
                    yield [replace(statement, value=replace_nodes(statement.value, {node: wrong}))]

    return spoil


def _losing(kind):
    return lambda statement: [[]] * isinstance(statement, kind)


def short_loop(statement):
    if isinstance(statement, For) and statement.var.extent > 1:
        stop = statement.stop or index(statement.var.extent)
        yield [replace(statement, stop=op("sub", stop, index(statement.step)))]


def lost_guard(statement):
    if isinstance(statement, If):
        yield statement.body
    if isinstance(statement, Copy) and statement.when is not TRUE:
        yield [replace(statement, when=TRUE)]


def shifted_copy(statement):
    if isinstance(statement, Copy):
        yield [
            replace(
                statement, source_offset=(statement.source_offset + statement.count) % statement.source.size
            )
        ]


def other_lane(node):
    if isinstance(node, Op) and node.name == "shuffle_xor":
        return op(node.name, node.operands[0], const(3, "int32"))
    return None


IN_MODULES = {name: _in_values(change) for name, change in rewrites.ANYWHERE.items()} | {
    "short loop": short_loop,
    "lost guard": lost_guard,
    "lost store": _losing(Store),
    "lost copy": _losing(Copy),
    "lost barrier": _losing(Barrier),
    "lost wait": _losing(Wait),
    "shifted copy": shifted_copy,
    "other lane": _in_values(other_lane),
}
