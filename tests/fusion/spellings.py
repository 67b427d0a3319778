"""Attention as people write it, each after the same declarations. Most take one launch."""

HEAD = """H, T, D = 16, 2048, 64
Q: bfloat16[H, T, D]
K: bfloat16[H, T, D]
V: bfloat16[H, T, D]
O: bfloat16[H, T, D]
"""
_DOT = "dot[h, i, j] += Q[h, i, d] * K[h, j, d]\n"
_SCORES = _DOT + "S[h, i, j] = dot[h, i, j] / sqrt(D)\n"
_TOP = "top[h, i] = max(S[h, i, j] for j in range(T))\n"
_POWERS = _TOP + "E[h, i, j] = exp(S[h, i, j] - top[h, i])\n"
_TOTAL = "total[h, i] += E[h, i, j]\n"
_WEIGHTS = "P[h, i, j] = E[h, i, j] / total[h, i]\n"
_SUM = "O[h, i, d] += P[h, i, j] * V[h, j, d]\n"
_SOFTMAX = _POWERS + _TOTAL + _WEIGHTS + _SUM
_BEFORE_WEIGHTS = _SCORES + _POWERS + _TOTAL
_DIVIDED_LAST = "O[h, i, d] = sum(E[h, i, j] * V[h, j, d] for j in range(T)) / total[h, i]"

SPELLINGS = {
    "scaled queries": "q[h, i, d] = Q[h, i, d] * 0.125\nS[h, i, j] += q[h, i, d] * K[h, j, d]\n" + _SOFTMAX,
    "queries scaled by a root": "S[h, i, j] += Q[h, i, d] / sqrt(48) * K[h, j, d]\n" + _SOFTMAX,
    "both sides scaled": "S[h, i, j] += (Q[h, i, d] * 0.35) * (K[h, j, d] * 0.35)\n" + _SOFTMAX,
    "transposed keys": "Kt[h, d, j] = K[h, j, d]\nS[h, i, j] += Q[h, i, d] * Kt[h, d, j]\n" + _SOFTMAX,
    "transposed scores": (_SCORES + _SOFTMAX).replace("[h, i, j]", "[h, j, i]"),
    "scale in the exponent": _DOT
    + (_TOP + "E[h, i, j] = exp((S[h, i, j] - top[h, i]) / 8)\n").replace("S[", "dot[")
    + _TOTAL
    + _WEIGHTS
    + _SUM,
    "base two": _SCORES
    + _TOP
    + "E[h, i, j] = exp2((S[h, i, j] - top[h, i]) * 1.442695)\n"
    + _TOTAL
    + _WEIGHTS
    + _SUM,
    "divided last": _BEFORE_WEIGHTS + _DIVIDED_LAST,
    "reciprocal": _BEFORE_WEIGHTS + "r[h, i] = 1 / total[h, i]\nP[h, i, j] = E[h, i, j] * r[h, i]\n" + _SUM,
    "epsilon": _BEFORE_WEIGHTS + "P[h, i, j] = E[h, i, j] / (total[h, i] + 1e-6)\n" + _SUM,
    "clamped total": _BEFORE_WEIGHTS + "P[h, i, j] = E[h, i, j] / max(total[h, i], 1e-6)\n" + _SUM,
    "softmax plus one": _BEFORE_WEIGHTS
    + "P[h, i, j] = E[h, i, j] / (total[h, i] + exp(-top[h, i]))\n"
    + _SUM,
    "16-bit scores": "S: bfloat16[H, T, T]\n" + _SCORES + _SOFTMAX,
    "16-bit weights": "P: bfloat16[H, T, T]\n" + _SCORES + _SOFTMAX,
    "16-bit powers": "E: bfloat16[H, T, T]\n" + _SCORES + _SOFTMAX,
    "all in 16 bits": "".join(f"{x}: bfloat16[H, T, T]\n" for x in ("dot", "S", "P")) + _SCORES + _SOFTMAX,
    "finite fill": _DOT + "S[h, i, j] = dot[h, i, j] / 8 if j <= i else -1e9\n" + _SOFTMAX,
    "added mask": "M: float32[T, T]\n" + _DOT + "S[h, i, j] = dot[h, i, j] / 8 + M[i, j]\n" + _SOFTMAX,
    "boolean mask": "M: bool[H, T]\n"
    + _DOT
    + "S[h, i, j] = dot[h, i, j] / 8 if M[h, j] else -inf\n"
    + _SOFTMAX,
    "mask on the powers": _SCORES
    + _TOP
    + "E[h, i, j] = exp(S[h, i, j] - top[h, i]) * (j <= i)\n"
    + _TOTAL
    + _DIVIDED_LAST,
    "temperature from data": "t: float32[H]\n" + _DOT + "S[h, i, j] = dot[h, i, j] * t[h]\n" + _SOFTMAX,
    "dropout": "seed: int64[()]\n"
    + _BEFORE_WEIGHTS
    + "P[h, i, j] = E[h, i, j] / total[h, i] / 0.9 if uniform(seed[()], (h * T + i) * T + j) < 0.9 else 0\n"
    + _SUM,
    "no maximum": _SCORES + "E[h, i, j] = exp(S[h, i, j])\n" + _TOTAL + _DIVIDED_LAST,
    "no maximum, divided first": _SCORES + "E[h, i, j] = exp(S[h, i, j])\n" + _TOTAL + _WEIGHTS + _SUM,
    "log-sum-exp": _BEFORE_WEIGHTS + "P[h, i, j] = exp(S[h, i, j] - (top[h, i] + log(total[h, i])))\n" + _SUM,
    "log-softmax": _BEFORE_WEIGHTS + "P[h, i, j] = exp(S[h, i, j] - top[h, i] - log(total[h, i]))\n" + _SUM,
    "floored maximum": _SCORES
    + _TOP
    + "E[h, i, j] = exp(S[h, i, j] - max(top[h, i], -1e30))\n"
    + _TOTAL
    + _DIVIDED_LAST,
    "sinks": "sink: float32[H]\n"
    + _SCORES
    + _TOP
    + "m[h, i] = max(top[h, i], sink[h])\nE[h, i, j] = exp(S[h, i, j] - m[h, i])\n"
    + _TOTAL
    + "P[h, i, j] = E[h, i, j] / (total[h, i] + exp(sink[h] - m[h, i]))\n"
    + _SUM,
}
# These need the finished total, or a function of the maximum, inside their sum.
PASSES = {
    **dict.fromkeys(
        ["softmax plus one", "dropout", "no maximum, divided first", "log-sum-exp", "log-softmax"], 2
    ),
    **{"floored maximum": 2, "sinks": 3},
}
