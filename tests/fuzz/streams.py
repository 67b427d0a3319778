"""Random programs of maps and reductions over one shape, with several results, whose launches may merge."""

import contextlib
import random
from unittest import mock

from nautilus.auto.rules import maps
from nautilus.auto.tactics import loops
from nautilus.graph import long_rows

KEPT = ("bi", "bi", "j", "j", "i", "bj", "")  # by a reduction
MAPS = (
    "{0} + {1}",
    "{0} * {1}",
    "tanh({0}) - {1}",
    "{0} / (1 + abs({1}))",
    "sigmoid({0}) * {1}",
    "max({0}, {1})",
)


@contextlib.contextmanager
def small_limits():
    """So that rows which the emulator can afford count as long."""
    with (
        mock.patch.multiple(long_rows, _ALONG=16, _ACROSS=2, _LEAST_WORK=0, LONGEST_KEPT_ROW=32),
        mock.patch.object(loops, "LEAST_ALIGNED", 9),
        mock.patch.object(maps, "LEAST_ALIGNED", 9),
    ):
        yield


def program_text(seed):
    draws = random.Random(seed)
    extents = {"b": "B", "i": "M", "j": "N"}
    length = draws.choice([8, 13, 37, 40, 70, "dynamic(37, max=80)"])
    lines = [f"B, M = {draws.choice([1, 2, 3])}, {draws.choice([4, 7, 18])}", f"N = {length}"]
    tensors = {"X": "bij", "Z": "bij", "w": "j"}
    lines += [f"{name}: {draws.choice(['float32', 'bfloat16'])}[B, M, N]" for name in "XZ"] + [
        "w: float32[N]"
    ]

    def read(name):
        return f"{name}[{', '.join(tensors[name]) or '()'}]"

    def pick(is_wanted):
        return draws.choice([name for name, axes in tensors.items() if is_wanted(axes)][-4:])

    def define(axes, body, dtype="float32"):
        tensors[name := f"T{len(tensors)}"] = axes
        lines.append(f"{name}: {dtype}[{', '.join(extents[axis] for axis in axes) or '()'}]")
        lines.append(f"{read(name)} = {body}")
        return read(name)

    for _ in range(draws.randint(3, 7)):
        whole, other = read(pick(lambda axes: axes == "bij")), pick(lambda _: True)
        kept, kind = draws.choice(KEPT), draws.randrange(8)
        over = " ".join(f"for {axis} in range({extents[axis]})" for axis in "bij" if axis not in kept)
        if kind < 3:
            define(
                "bij", draws.choice(MAPS).format(whole, read(other)), draws.choice(["float32", "bfloat16"])
            )
        elif kind < 5:
            term = draws.choice([whole, draws.choice(MAPS).format(whole, read(other))])
            define(kept, f"{draws.choice(['sum', 'sum', 'max'])}({term} {over}) / 4")
        elif kind == 5:
            mean = define(kept, f"sum({whole} {over}) / 64")
            define(kept, f"sum(({whole} - {mean}) ** 2 {over}) / 64")
        elif kind == 6:
            define(tensors[other], f"{read(other)} * 0.5 + 1")
        else:
            bounds = draws.choice(["j", "j + 1", "j, N", "j + 1, N"])
            define("bij", f"sum({whole.replace('j]', 'k]')} for k in range({bounds})) / 8")
    computed = list(tensors)[3:]
    results = [name for name in computed[:-1] if draws.random() < 0.5] + computed[-1:]
    return "\n".join([*lines, f"outputs = {', '.join(results)}"])
