"""Families of random programs. Each takes a `random.Random` and a bound on the work, and gives text."""

import math
from functools import cache

from nautilus import analysis, frontends
from nautilus.errors import DefinitionError, LimitError
from nautilus.frontends.gallery import samples
from nautilus.ir.dtypes import FLOAT8
from nautilus.ir.expr import Ranked, Reduce
from nautilus.ir.ragged import Stretch
from nautilus.ir.tensor import Scatter
from tests.composed import COMPOSED
from tests.operators import OPERATORS
from tests.writer import EXTENTS, write_program

AWKWARD = (
    1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 24, 31, 32, 33, 40, 63, 64, 65, 72, 96, 127, 128, 129, 136, 257, 520,
    1031,
)  # fmt: skip
LARGE = (1, 3, 8, 17, 64, 100, 128, 257, 1000, 1024, 4096, 4097, 50_257, 70_000, 1 << 20, 10_000_019)
_EPILOGUES = (
    "{}",
    "{}",
    "max({} + bias[j], 0)",
    "{} * sigmoid(bias[j])",
    "tanh({} / 64)",
    "{} / (bias[j] + 1)",
)


def arbitrary(draws, work):
    extents = draws.choice([EXTENTS, EXTENTS[:-1], AWKWARD])
    return write_program(draws, max_work=work, extents=extents)


def large(draws, work):
    """Too large to emulate."""
    if draws.random() < 0.4:
        return write_program(draws, max_work=1 << 34, extents=LARGE[:-1])
    return familiar(draws, work, LARGE)


def familiar(draws, work, extents=(0, *AWKWARD, *AWKWARD)):
    """A sample, or an operator that users bring."""
    texts = [x.text for x in samples() if not is_beyond_a_formula(x.text)] + [
        text for _, text in OPERATORS.values()
    ]
    return resized(draws.choice(texts), draws, work, extents)


def exposed(draws, work):
    """An operator whose intermediate tensors are wanted too, or are declared narrower."""
    text = draws.choice([familiar, familiar, for_tensor_cores, attention, arbitrary])(draws, work)
    if "\nY[" in text and "outputs" not in text and draws.random() < 0.5:
        axes = text.rpartition("\nY[")[2].partition("]")[0]
        text += f"\ndoubled[{axes}] = 2 * Y[{axes}]\n"
    program = frontends.parse(text)
    computed = [*program.stages]
    share = draws.choice([0, 0.3, 0.6, 0.6])
    wanted = [x.name for x in computed if x in program.outputs or draws.random() < share]
    for tensor in computed if "bfloat16" in text else ():
        if draws.random() < 0.2:
            text = text.replace(f"\n{tensor.name}: float32[", f"\n{tensor.name}: bfloat16[")
    lines = [line for line in text.splitlines() if not line.startswith("outputs")]
    return "\n".join([*lines, f"outputs = {', '.join(wanted)}"])


def contraction(draws, work):
    """Any reduction of a random term over operands that use the rows, the columns, both, or neither."""
    reads = [
        "A[b, i, k]", "A[b, i, k]", "A[0, i, k]", "B[k, j]", "B[k, j]", "T[b, j, k]", "w[k]", "A[b, 0, k]",
        "u[i]", "v[j]", "E[i, j]", "(A[b, i, k - 1] if k > 0 else 0)", "B[at[k], j]", "B[k, j // 2]", "0.5",
    ]  # fmt: skip

    def term(depth):
        if not depth or draws.random() < 0.2:
            return draws.choice(reads)
        form = draws.choice(["({} * {})"] * 6 + ["({} + {})", "abs({} - {})", "max({}, {})", "{} * tanh({})"])
        return form.format(term(depth - 1), term(depth - 1))

    dtype, kind = (
        draws.choice(["float32", "float32", "float16", "bfloat16"]),
        draws.choice(["sum"] * 4 + ["max"]),
    )
    masks = [
        "k <= i",
        "k > j",
        "i <= k <= j + 3",
        "k % 3 != 0",
        "w[k] > 0.5",
        "i != j",
        "k < K - 2",
        "k < b + 3",
    ]
    mask = f" if {draws.choice(masks)}" if draws.random() < 0.4 else ""
    shapes = {"A": "2, M, K", "B": "K, N", "T": "2, N, K", "w": "K", "u": "M", "v": "N", "E": "M, N"}
    whole = draws.choice(["{} * {}", "A[b, i, k] * {} * B[k, j]", "{} * ({} * T[b, j, k])"]).format(
        term(2), term(1)
    )
    lines = [
        "M, N, K = 8, 8, 8\nat: int32[K]\nY: float32[2, M, N]",
        *(f"{name}: {dtype}[{shape}]" for name, shape in shapes.items()),
        f"Y[b, i, j] = {kind}({whole} for k in range(K){mask})",
    ]
    return resized("\n".join(lines), draws, 4 * work, AWKWARD[3:])


def delicate(draws, work):
    """What tempts a rewrite: scaled and masked products, normalisations, and softmax in many spellings."""
    dtype = draws.choice(["float32", "bfloat16", "bfloat16", "float16"])
    mask = draws.choice(
        ["", "", "", " if k <= i", " if k < n[i]", " if k > j", " if k < K - 3", " if keep[i, k]"]
    )
    rows_only = "" if "j" in mask else mask
    scale = draws.choice(["0.125", "0.7", "3", "1e-12", "1e25", "u[i]", "s[()]", "w[k]", "(1 + exp(-k / 9))"])
    dot = "sum(Q[i, d] * G[k, d] for d in range(16))"
    score = draws.choice([dot, dot, "A[i, k]"])
    score = draws.choice(
        [
            "{}",
            "{} / 5.5",
            f"{{}} * {scale}",
            "{} * 0.3 + w[k]",
            "8 * tanh({} / 8)",
            "({} * 0.7 if k <= i else -inf)",
        ]
    ).format(score)
    weight = draws.choice(
        ["exp(S[i, k] - top[i])"] * 5
        + [
            "exp((S[i, k] - top[i]) * 0.3)",
            "exp2(S[i, k] - top[i])",
            "exp(S[i, k] / 2 - top[i])",
            "sigmoid(S[i, k])",
        ]
        + ["abs(S[i, k] / top[i])", "exp(S[i, k] - top[i]) * keep[i, k]"]
    )
    summed = draws.choice([rows_only] * 4 + [mask.replace("j", "2")])
    epilogue = draws.choice(["tanh({} / 9)", "{} / v[j]", "exp({} * 0.01)", "{} * u[i] - F[0, j]"])
    softmax = (
        f"S[i, k] = {score}\ntop[i] = max(S[i, k] for k in range(K){rows_only})\n"
        f"total[i] = sum({weight} for k in range(K){summed})\n"
    )
    factors = ["A[i, k]", "B[k, j]", *draws.sample([scale, "v[j]", "W[k, j]", "keep[i, k]", "F[k, j]"], 2)]
    term = factors.pop(0)
    for factor in draws.sample(factors, draws.randint(1, len(factors))):
        term = draws.choice(["{} * {}", "{} * {}", "{1} * ({0})", "{} / {}"]).format(term, factor)
    term = term if "B[" in term else f"{term} * B[k, j]"
    total = f"sum({term} for k in range(K){mask})"
    formula = draws.choice(
        [
            f"Y[i, j] = {total}",
            f"Y[i, j] = {total}",
            f"Y[i, j] = {epilogue.format(total)}",
            f"{softmax}Y[i, j] = sum({weight} / total[i] * B[k, j] for k in range(K){mask})",
            f"{softmax}Y[i, j] = sum({weight} * B[k, j] for k in range(K){mask}) / total[i]",
            f"{softmax}Y[i, j] = top[i] + log(total[i]) - S[i, j % K]",
        ]
    )
    lines = [
        "M, N, K = 8, 8, 8\nn: int32[M]\nkeep: bool[M, K]\nW: int8[K, N]\nF: float32[K, N]\ns: float32[()]",
        f"A: {dtype}[M, K]\nB: {dtype}[K, N]\nQ: {dtype}[M, 16]\nG: {dtype}[K, 16]",
        *(
            f"{name}: {draws.choice([dtype, 'float32'])}[{axis}]"
            for name, axis in zip("uvw", "MNK", strict=True)
        ),
        f"Y: {draws.choice([dtype, dtype, 'float32'])}[M, N]\n{formula}\noutputs = Y",
    ]
    return resized("\n".join(lines), draws, 20 * work, AWKWARD[3:])


def attention_samples():
    return [x.text for x in samples() if x.name.startswith("attention") and "backward" not in x.name]


def attention(draws, work):
    text = draws.choice(attention_samples())
    text = text.replace("bfloat16", draws.choice(["bfloat16", "bfloat16", "float16", "float32"]))
    heads, depth = draws.choice([1, 2, 3]), draws.choice([16, 24, 32, 64, 64, 96, 128])
    return resized(text, draws, work, AWKWARD[5:], B=draws.choice([1, 1, 2]), H=heads, D=depth)


def composed(draws, work):
    """An operator that needs several tactics in one launch, at sizes around those at which it does."""
    operator = draws.choice(list(COMPOSED.values()))
    sizes = {
        name: max(size + draws.choice([0, 0, -1, 1, 8, 24]) * (size > 8), 1)
        for name, size in operator.small.items()
    }
    text = operator.text.replace("bfloat16", draws.choice(["bfloat16", "bfloat16", "float16"]))
    return frontends.to_notation(frontends.parse(text, **sizes))


def for_tensor_cores(draws, work):
    """A contraction of 16-bit floats, or of float32 for TF32."""
    dtype = draws.choice(["float16", "float16", "bfloat16", "bfloat16", "float32"])
    family = draws.choice([_product, _product, _product, _convolution])
    declarations, axes, shape, total = family(draws, dtype)
    lines = [
        *declarations,
        f"bias: {dtype}[N]",
        f"Y: {draws.choice([dtype, 'float32'])}[{shape}]",
        f"Y[{axes}] = {draws.choice(_EPILOGUES).format(total)}",
    ]
    aligned = [extent for extent in AWKWARD if extent % 8 == 0]
    return resized(
        "\n".join(lines), draws, work, draws.choice([AWKWARD[3:], aligned, [*AWKWARD[3:], *aligned]])
    )


def _product(draws, dtype):
    def operand(name, element, *axes):
        order = [*["b"] * (batched and draws.random() < 0.8), *draws.sample(axes, len(axes))]
        extents = ", ".join({"b": "3", "i": "M", "j": "N", "k": "K"}[axis] for axis in order)
        declarations.append(f"{name}: {element}[{extents}]")
        return f"{name}[{', '.join(order)}]"

    declarations, batched = ["M, N, K = 64, 64, 64"], draws.random() < 0.3
    left = operand("A", dtype, "i", "k")
    if draws.random() < 0.2:
        right = f"({operand('W', 'int8', 'k', 'j')} * (bias[j] / 64))"
    else:
        right = operand("W", dtype, "k", "j")
    axes, shape = draws.choice([("i, j", "M, N")] * 3 + [("j, i", "N, M")])
    return (
        declarations,
        "b, " * batched + axes,
        "3, " * batched + shape,
        f"sum({left} * {right} for k in range(K))",
    )


def _convolution(draws, dtype):
    stride, window = draws.choice([1, 1, 2]), draws.choice([1, 2, 3, 3])
    y, x = f"{stride} * y + r - 1", f"{stride} * x + s - 1"
    last = draws.random() < 0.6  # channels last

    def order(outer, channels, *plane):
        return ", ".join([outer, *plane, channels] if last else [outer, channels, *plane])

    declarations = [
        "H, W, C, N = 8, 8, 16, 16",
        f"X: {dtype}[{order('2', 'C', f'{stride} * H', f'{stride} * W')}]",
        f"G: {dtype}[{order('N', 'C', str(window), str(window))}]",
    ]
    pixel = f"(X[{order('n', 'c', y, x)}] if 0 <= {y} < {stride} * H and 0 <= {x} < {stride} * W else 0)"
    loops = f"for r in range({window}) for s in range({window}) for c in range(C)"
    total = f"sum({pixel} * G[{order('j', 'c', 'r', 's')}] {loops})"
    return declarations, order("n", "j", "y", "x"), order("2", "N", "H", "W"), total


def is_beyond_a_formula(text):
    """These are the `forms` mode's: the other modes add outputs and change types as they please."""
    program = _parsed(text)
    has_ranks = any(isinstance(node, Ranked) for node in program.nodes())
    is_ragged = any(isinstance(x, Reduce) and Stretch.of(x.axes[0], x.where) for x in program.nodes())
    is_impure = any(x.old or x.carried or isinstance(x, Scatter) for x in program.stages)
    has_float8 = any(tensor.dtype in FLOAT8 for tensor in program.inputs)
    return bool(program.dynamic or has_ranks or is_ragged or is_impure or has_float8)


def sample_beyond_a_formula(draws, work):
    return resized(draws.choice([x.text for x in samples() if is_beyond_a_formula(x.text)]), draws, work)


_parsed = cache(frontends.parse)


def resized(text, draws, work, extents=AWKWARD, **fixed):
    """With other values for the text's sizes: as large as happens to stay within `work` operations."""
    names = [name for name, value in frontends.parse(text).sizes.items() if isinstance(value, int)]
    sizes = {name: draws.choice(extents) for name in names if name not in fixed}
    for attempt in range(200):
        try:
            program = frontends.parse(text, **sizes, **fixed)
        except DefinitionError:  # such as the interior of a grid of one row
            sizes = {name: size + 1 for name, size in sizes.items()}
            if attempt >= 19:  # some must divide others, or stay small
                sizes = {name: draws.choice((2, 4, 8, 16)) for name in sizes}
            continue
        except LimitError:
            sizes = {name: size // 2 + 1 for name, size in sizes.items()}
            continue
        excess = (
            max(analysis.workload(program.at()).flops, *(tensor.size for tensor in program.at().tensors))
            / work
        )
        if excess <= 1:
            break
        for _ in range(math.ceil(math.log(excess, 3))):
            largest = max(sizes, key=sizes.get)
            smaller = [extent for extent in AWKWARD + LARGE if extent < sizes[largest]]
            sizes[largest] = draws.choice(sorted(set(smaller))[-5:] or [1])
    return frontends.to_notation(program)
