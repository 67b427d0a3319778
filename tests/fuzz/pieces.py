"""Sums of float32 products that are large enough to be cut into pieces, and schedules that cut them."""

from nautilus.auto.partition import divide
from nautilus.schedule import Schedule
from tests.fuzz.expressions import attention_samples, resized

_SIDES, _DEPTHS = (16, 17, 24, 33, 40, 64, 65, 72, 129, 136), (64, 65, 72, 96, 127, 128, 136, 257, 520)
_PAIRS = [("float32", "float32")] * 4 + [
    ("float32", "bfloat16"), ("bfloat16", "float32"), ("float16", "float32"), ("float32", "int8"),
    ("float16", "bfloat16"),
]  # fmt: skip
_ENDINGS = (
    *["Y[b, i, j] = C[b, i, j]"] * 3,
    "Y[j, b, i] = C[b, i, j]",
    "Y[b, i, j] = relu(C[b, i, j] + bias[j])",
    "Y[b, i, j] = tanh(C[b, i, j] / 64) / (bias[j] + 3)",
    "Y[b, i] = max(C[b, i, j] for j in range(N))",
    "Y[b, i, j] = silu(C[b, i, j]) * sum(A[b, i, k] * T[j, k] for k in range(K))",
    "R: inout[float32[BATCH, M, N]]\nR[b, i, j] = R[b, i, j] + C[b, i, j]",
)


def product(draws, work):
    first, second = draws.choice(_PAIRS)
    left = draws.choice(
        [
            *["A[b, i, k]"] * 5, "U[k, i]", "relu(A[b, i, k])", "(A[b, i, k] * w[k])", "A[b, at[i], k]",
            "(A[b, i, k - 1] if k > 0 else 0)", "V[i, k // 2, k % 2]",
        ]
    )  # fmt: skip
    right = draws.choice(
        ["B[k, j]"] * 3 + ["T[j, k]"] * 3 + ["A[b, j % M, k]", "(B[k, j] - 2)", "T[j, k] * 0.5"]
    )
    mask = draws.choice(
        [""] * 6 + [" if k <= i", " if k > j", " if k < K - 3", " if k < at[i]", " if w[k] > 0"]
    )

    def size(choices, may_be_dynamic=True):
        value = draws.choice(choices)
        return f"dynamic({value}, max={value + 70})" if draws.random() < 0.25 and may_be_dynamic else value

    lines = [
        f"M = {size(_SIDES, '%' not in right)}\nN = {size(_SIDES)}\nK = {size(_DEPTHS)}",
        f"BATCH = {draws.choice([1, 1, 3])}",
        f"A: {first}[BATCH, M, K]\nU: {first}[K, M]\nV: {first}[M, (K + 1) // 2, 2]",
        f"B: {second}[K, N]\nT: {second}[N, K]",
        "w: float32[K]\nat: int32[M]\nbias: float32[N]\nC: float32[BATCH, M, N]",
        f"C[b, i, j] = sum({left} * {right} for k in range(K){mask})",
        draws.choice(_ENDINGS),
    ]
    return "\n".join(lines)


def convolution(draws, work):
    first, second = draws.choice(_PAIRS)
    stride, last = draws.choice([1, 1, 2]), draws.random() < 0.5

    def order(outer, channels, *plane):
        return ", ".join([outer, *plane, channels] if last else [outer, channels, *plane])

    y, x = f"{stride} * y + r - 1", f"{stride} * x + s - 1"
    pixel = draws.choice(["{}", "{}", "{}", "relu({})"]).format(f"X[{order('n', 'c', y, x)}]")
    inside = f"0 <= {y} < {stride} * H and 0 <= {x} < {stride} * W"
    sizes = (draws.choice(own) for own in ((3, 5, 8), (4, 7, 16), (8, 9, 16, 24, 64), _SIDES[:6]))
    lines = [
        f"H, W, C, F = {', '.join(map(str, sizes))}",
        f"X: {first}[{order('2', 'C', f'{stride} * H', f'{stride} * W')}]",
        f"G: {second}[{order('F', 'C', '3', '3')}]\nY: float32[{order('2', 'F', 'H', 'W')}]",
        f"Y[{order('n', 'f', 'y', 'x')}] = sum(({pixel} if {inside} else 0) * G[{order('f', 'c', 'r', 's')}]"
        " for r in range(3) for s in range(3) for c in range(C))",
    ]
    return "\n".join(lines)


def attention(draws, work):
    text = draws.choice(attention_samples())
    depth = draws.choice([24, 32, 64, 64, 96, 128])
    return resized(
        text.replace("bfloat16", "float32"), draws, 1e9, _DEPTHS[:4], B=1, H=draws.choice([1, 2]), D=depth
    )


def in_pieces(program, target, options, draws):
    """Each launch that can be is in pieces, fused as far as is legal. Whatever a rule offers must lower."""

    def knobs_of(launch):
        points = launch.rule.sample(12, draws)
        return max(points, key=lambda x: (x.get("pieces", False), x.get("instruction") == "wgmma"))

    return divide(lambda: Schedule(program.outputs), target, options).schedule_with(knobs_of)
