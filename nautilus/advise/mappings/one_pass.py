"""A chain of reductions in one launch, which goes once along their axis and stores nothing on the way.

for block in blockIdx.x:            # some rows
  for j_tile in range(N // 64):
    S = the scores of these rows and 64 values of j
    top = max(top, S); total and O are repaired, and take in exp(S - top)
"""

from __future__ import annotations

import contextlib

from nautilus.advise.mappings.threads import BLOCK, power_of_two
from nautilus.advise.mappings.tiles import as_matrix
from nautilus.auto.tactics.grid import bind_blocks
from nautilus.auto.tactics.loops import accumulator_of, arrange, cut, gather, pick
from nautilus.auto.tactics.multiply import tile_terms
from nautilus.errors import ScheduleError
from nautilus.graph.patterns.chains import WIDEST, Ending
from nautilus.graph.patterns.structure import Contraction, largest_read, size
from nautilus.ir.index import Var
from nautilus.schedule import Stage
from nautilus.schedule.loops import Loop
from nautilus.schedule.safety import Safety

_LANES, _OWN_ROWS = 16, 4  # without tensor cores: threads that share a row, and rows that a thread has


class OnePass:
    def __init__(self, root: Stage, ending: Ending) -> None:
        self.root, self.schedule, self.chain = root, root.schedule, ending.chain
        host = self.chain.host
        self.to_root = next((x.to_root for x in ending.inside if x.name == host.name), host.to_root)
        self.products = self._products()

    def _products(self) -> tuple[Contraction, Contraction] | None:
        """That of the scores and that of the host, if the scores have rows that share operands."""
        chain = self.chain
        if not chain.walks_in_rows:
            return None
        return chain.contraction(chain.scores[0]), Contraction.between(
            chain.host.formula, chain.host.own([chain.row(chain.scores[0])]), chain.columns
        )

    @staticmethod
    def takes(ending: Ending, root: Stage) -> bool:
        """One pass with at most one kind of scores and one result."""
        chain = ending.chain
        stores = chain.stored or any(root.schedule[member.name].is_output for member in chain.rolled)
        is_plain = len(chain.scores) < 2 and len(chain.sums) < 2 and size(chain.columns) <= WIDEST
        return is_plain and not (chain.by_tiles or stores)

    def operand_type(self) -> str | None:
        """In which tensor cores may take both products."""
        if not self.products:
            return None
        return next(iter(self.chain.verdicts(Safety(self.schedule)).values())).dtype

    def streamed(self) -> None:
        """With no operand to share, a block reads its row straight from global memory."""
        each = max(size(self.chain.columns), sum(member.formula.terms for member in self.chain.scores))
        self._roll(
            None, 1, 1, power_of_two(self.chain.axis.extent, power_of_two(16 * BLOCK // int(each), 2**14))
        )
        self.host.cooperate(self.within, threads=BLOCK)
        self.root.cooperate()

    def on_tensor_cores(self, dtype: str, instruction: str, keys: int) -> None:
        """A warp has 16 whole rows, so the scores pass from one product to the next in its registers."""
        assert self.products
        first, second = self.products
        height = power_of_two(max(size(first.rows), 64), 128)
        self._roll(second.rows[0], height, 16, power_of_two(max(self.chain.axis.extent, 16), keys))
        if second.columns:
            self._cache(self.host, second.columns, "local", (self.host, self.tile), dtype=dtype)
        within, tiles = self._stage_operands(first, second, dtype=dtype)
        for tile in tiles:
            (reader,) = self.schedule.readers(tile.tensor)
            as_matrix(tile, reader, second.batch if reader is self.host else first.batch)
        self.scores.tensorize(within, instruction, [height // 16, 1])
        if second.columns:
            self.host.tensorize(self.within, instruction, [height // 16, 1])
        else:
            self.host.cooperate(self.within)
        self.root.cooperate(self.inner[0])

    def on_ordinary_units(self) -> None:
        """The lanes that share some rows pass their scores through shared memory."""
        assert self.products
        first, second = self.products
        height = power_of_two(max(size(first.rows), 2 * _OWN_ROWS), 64)
        self._roll(second.rows[0], height, _LANES, power_of_two(max(self.chain.axis.extent, _LANES), 64))
        if second.columns:
            self._cache(self.host, second.columns, "shared", (self.host, self.tile))
        within, _ = self._stage_operands(first, second)
        self._register_tiles(self.scores, first, within)
        if second.columns:
            self.host.set_scope("local")  # a stage that binds threads would else be in shared memory
            self._register_tiles(self.host, second, self.within)
        else:
            self.host.cooperate(self.within)
        self.root.cooperate()

    def _roll(self, rows: Var | None, height: int, multiple: int, span: int) -> None:
        """A block takes `height` rows and all columns, up to a `multiple`, through tiles of `span`."""
        schedule, chain, root = self.schedule, self.chain, self.root
        self.host = host = accumulator_of(schedule[chain.host.name], root)
        self.inner = [root.find(self.to_root[axis]) for axis in (*([rows] if rows else []), *chain.columns)]
        blocks = [loop for loop in root.axis if loop not in self.inner]
        if rows:
            outer, self.inner[0] = cut(root, self.inner[0], "block", tile=height).values()
            blocks.append(outer)
        if not (blocks or chain.columns):
            raise ScheduleError(f"{root.name} has no loop to give to blocks.")
        if chain.columns and ((width := size(chain.columns)) % multiple or not blocks):
            outer, self.inner[-1] = cut(
                root, self.inner[-1], "whole", padded=width + -width % multiple
            ).values()
            blocks.append(outer)
        self.block = bind_blocks(root, blocks, self.inner).block
        host.compute_at(root, self.block)
        elements = sorted(host.axis, key=lambda loop: loop.axis in chain.columns)
        self.tile, self.within = tile_terms(host, host.reduce_axis[0], max(span, 2), elements)
        rolled = [schedule[member.name] for member in chain.rolled]
        for stage in rolled:
            stage.roll(host, self.tile)
        if chain.scores:
            self.scores = accumulator_of(schedule[chain.scores[0].name], root)
            self.scores.set_scope("local")
            self.scores.compute_at(host, self.tile)
            self._compute_once(self.scores.name, rolled)
        elif read := largest_read(chain.rolled[0].formula.term):
            self._compute_once(schedule.names[schedule.tensor(read.source)], rolled)

    def _compute_once(self, source: str, rolled: list[Stage]) -> None:
        """What the sums make of the scores alike, and then what the maximum shares with that."""
        readers = [stage for stage in (*rolled, self.host) if stage.formula.combiner == "add"]
        for extremes in ([], [stage for stage in rolled if stage not in readers]):
            if len(readers := extremes + readers) > 1:
                with contextlib.suppress(ScheduleError):  # they may have nothing in common
                    readers = [self.schedule[self.schedule.cache_common(source, "local", readers)]]
                    readers[0].compute_at(self.host, self.tile)

    def _stage_operands(
        self, first: Contraction, second: Contraction, **typed: str
    ) -> tuple[Loop, list[Stage]]:
        """Returns the scores' loop over the terms of one tile, and the shared tiles."""
        scores, depth = self.scores, size(first.depth)
        span = 64 if depth > WIDEST else depth + -depth % 16
        elements = sorted(scores.axis, key=lambda loop: loop.axis in first.columns)
        outer, within = tile_terms(scores, gather(scores, scores.reduce_axis), span, elements)
        per_tile, deep = (self.host, self.tile), (scores, outer) if depth > WIDEST else None
        tiles = self._cache(scores, first.columns, "shared", deep or (self.root, self.block), **typed)
        tiles += self._cache(scores, first.rows, "shared", deep or per_tile, **typed)
        if second.columns:
            tiles += self._cache(self.host, second.rows, "shared", per_tile, **typed)
        return within, tiles

    def _cache(
        self, reader: Stage, ignored: tuple[Var, ...], scope: str, at: tuple[Stage, Loop], **typed: str
    ) -> list[Stage]:
        axes = [loop for loop in reader.tree.roots if loop.axis not in ignored]
        tiles = [self.schedule[x] for x in self.schedule.cache_operands(reader, axes, scope, **typed)]
        for tile in tiles:
            tile.compute_at(*at)
        return tiles

    def _register_tiles(self, stage: Stage, product: Contraction, within: Loop) -> None:
        """Both products give a thread the same rows, so that it holds their maximum."""
        row = cut(stage, product.rows[0], "thread", own=_OWN_ROWS)
        column = cut(stage, product.columns[0], "own", lane=_LANES)
        terms = cut(stage, within, "step", unrolled=4)
        arrange(stage, [row["thread"], column["lane"], *terms.values(), row["own"], column["own"]])
        stage.bind(row["thread"], "threadIdx.y")
        stage.bind(column["lane"], "threadIdx.x")
        stage.unroll(*pick(terms, "unrolled"))
