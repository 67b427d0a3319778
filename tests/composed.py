"""Operators that need several tactics in one launch, at sizes that users have.

Each comes with the rules of its launches, and with small, ragged sizes at which it has the same structure.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Composed:
    text: str
    rules: str
    small: dict

    def of_float32(self, rules):
        return Composed(self.text.replace("bfloat16", "float32"), rules, self.small)


_LAYER = "M, N, K = 4096, 4096, 1024\nX: bfloat16[M, K]\nW: bfloat16[N, K]\nC[i, j] += X[i, k] * W[j, k]\n"
_GATED = Composed(
    _LAYER + "U: bfloat16[N, K]\nY: bfloat16[M, N]\nup[i, j] += X[i, k] * U[j, k]\n"
    "Y[i, j] = C[i, j] * sigmoid(C[i, j]) * up[i, j]",
    "TensorCoreRule",
    {"M": 70, "N": 72, "K": 136},
)
_LOW_RANK = Composed(
    _LAYER + "R = 24\nA: bfloat16[M, R]\nB: bfloat16[R, N]\n"
    "Y[i, j] = C[i, j] + 2 * sum(A[i, r] * B[r, j] for r in range(R))",
    "TensorCoreRule",
    {"M": 70, "N": 72, "K": 136},
)
_LONG_ROWS = {"M": 37, "N": 300, "K": 24}
_NEAREST = Composed(
    _LAYER + "size: float32[N]\ny[i] = argmin(size[j] - 2 * C[i, j] for j in range(N))",
    "TensorCoreRule",
    _LONG_ROWS,
)
_POOLED = Composed(
    """B, C, F, H, W = 16, 64, 128, 128, 128
X: bfloat16[B, H + 2, W + 2, C]
G: bfloat16[F, 3, 3, C]
bias: float32[F]
Z: float32[B, H, W, F]
Z[n, y, x, f] += X[n, y + r, x + s, c] * G[f, r, s, c]
Y[n, f] = sum(max(Z[n, y, x, f] + bias[f], 0) for y in range(H) for x in range(W)) / (H * W)""",
    "TensorCoreRule",
    {"B": 2, "C": 8, "F": 19, "H": 7, "W": 11},
)

_HEADS = """H, L, T, D = 16, 4096, 4096, 64
Q: bfloat16[H, L, D]
K: bfloat16[H, T, D]
V: bfloat16[H, T, D]
dot[h, i, j] += Q[h, i, d] * K[h, j, d]
"""
_SOFTMAX = """
O: bfloat16[H, L, D]
top[h, i] = max(S[h, i, j] for j in range(T))
total[h, i] += exp(S[h, i, j] - top[h, i])
O[h, i, d] += exp(S[h, i, j] - top[h, i]) / total[h, i] * V[h, j, d]
"""
_FEW_HEADS = {"H": 2, "L": 37, "T": 70, "D": 24}
_TWO_SCORES = Composed(
    _HEADS + "R = 16\nA: bfloat16[H, L, R]\nB: bfloat16[T, R]\n"
    "S[h, i, j] = (dot[h, i, j] + sum(A[h, i, r] * B[j, r] for r in range(R))) / 8" + _SOFTMAX,
    "MatrixChainRule",
    _FEW_HEADS,
)
_GRADIENTS = Composed(
    _HEADS
    + """dO: bfloat16[H, L, D]
delta: float32[H, L]
dQ: bfloat16[H, L, D]
dK: bfloat16[H, T, D]
dV: bfloat16[H, T, D]
P[h, i, j] = sigmoid(dot[h, i, j] / 8) if j <= i else 0
dP[h, i, j] += dO[h, i, d] * V[h, j, d]
dS[h, i, j] = P[h, i, j] * (dP[h, i, j] - delta[h, i]) / 8
dQ[h, i, d] += dS[h, i, j] * K[h, j, d]
dK[h, j, d] += dS[h, i, j] * Q[h, i, d]
dV[h, j, d] += P[h, i, j] * dO[h, i, d]""",
    "MatrixChainRule MatrixChainRule",
    {"H": 1, "L": 70, "T": 40, "D": 32},
)


def attention(scores="dot[h, i, j] / 8", after="", width=64):
    return _HEADS.replace("4096, 64", f"4096, {width}") + f"S[h, i, j] = {scores}" + _SOFTMAX + after


_WITH_LOG_SUM = "lse[h, i] = top[h, i] + log(total[h, i])\noutputs = O, lse"
_WIDE = Composed(attention(width=272), "MatrixChainRule", {"H": 1, "L": 19, "T": 37})

COMPOSED = {
    "gated layer": _GATED,
    "gated layer in float32": _GATED.of_float32("RegisterTileRule"),
    "low-rank update": _LOW_RANK,
    "low-rank update in float32": _LOW_RANK.of_float32("RegisterTileRule"),
    "nearest row": _NEAREST,
    "nearest row in float32": _NEAREST.of_float32("RegisterTileRule"),
    "likeliest class and its probability": Composed(
        _LAYER + "top[i] = max(C[i, j] for j in range(N))\ntotal[i] += exp(C[i, j] - top[i])\n"
        "best[i] = argmax(C[i, j] for j in range(N))\noutputs = total, best",
        "TensorCoreRule",
        _LONG_ROWS,
    ),
    "deep log-sum-exp": Composed(
        _LAYER + "top[i] = max(C[i, j] / 16 for j in range(N))\n"
        "y[i] = top[i] + log(sum(exp(C[i, j] / 16 - top[i]) for j in range(N)))",
        "TensorCoreRule",
        {"M": 16, "N": 260, "K": 520},
    ),
    "mean square": Composed(
        _LAYER + "y[()] = sum(C[i, j] ** 2 for i in range(M) for j in range(N))", "TensorCoreRule", _LONG_ROWS
    ),
    "pooled convolution": _POOLED,
    "pooled convolution in float32": _POOLED.of_float32("RegisterTileRule"),
    "two kinds of scores": _TWO_SCORES,
    "two kinds of scores in float32": _TWO_SCORES.of_float32("RegisterChainRule"),
    "gradients": _GRADIENTS,
    "gradients in float32": _GRADIENTS.of_float32(" ".join(["RegisterChainRule"] * 3)),
    "head of 272": _WIDE,
    "head of 272 in float32": _WIDE.of_float32("RegisterChainRule"),
    "head of 512 and its log-sum": Composed(
        attention(after=_WITH_LOG_SUM, width=512), "MatrixChainRule", _WIDE.small
    ),
    "attention and a gate": Composed(
        attention(after="G: bfloat16[H, L, D]\nY: bfloat16[H, L, D]\n")
        + "Y[h, i, d] = O[h, i, d] * sigmoid(G[h, i, d])\noutputs = O, Y",
        "MatrixChainRule",
        _FEW_HEADS,
    ),
    "window and first tokens": Composed(
        attention("dot[h, i, j] / 8 if j <= i and (i - j < 20 or j < 4) else -inf"),
        "MatrixChainRule",
        {"H": 1, "L": 200, "T": 200, "D": 16},
    ),
    "paged decoding": Composed(
        """B, H, D, PAGES, T = 32, 8, 128, 4096, 8192
Q: bfloat16[B, 4 * H, D]
K: bfloat16[PAGES, 16, H, D]
V: bfloat16[PAGES, 16, H, D]
page: int32[B, T // 16 + 1]
length: int32[B]
S: float32[B, 4 * H, T]
O: bfloat16[B, 4 * H, D]
S[b, h, j] += Q[b, h, d] * K[page[b, j // 16], j % 16, h // 4, d] / 8
top[b, h] = max(S[b, h, j] for j in range(T) if j < length[b])
E[b, h, j] = exp(S[b, h, j] - top[b, h])
total[b, h] = sum(E[b, h, j] for j in range(T) if j < length[b])
P[b, h, j] = E[b, h, j] / total[b, h]
O[b, h, d] = sum(P[b, h, j] * V[page[b, j // 16], j % 16, h // 4, d] for j in range(T) if j < length[b])""",
        "MatrixChainRule",
        {"B": 2, "H": 2, "D": 16, "PAGES": 5, "T": 70},
    ),
}
