"""Products of 8-bit and 4-bit operands, with scales of every grain."""

import re

from nautilus.ir import dtypes

_SIDES, _TOKENS = (16, 17, 24, 40, 64, 72, 129, 136, 264), (2, 5, 8, 16, 17, 33, 64, 72, 136)
_DEPTHS = (32, 48, 64, 100, 128, 129, 160, 256, 384, 520, 640, 1056)
_FLOAT8, _BYTES = tuple(dtypes.FLOAT8), ("int8", "uint8")
_MASKS = [""] * 9 + [" if k <= i", " if k > j", " if k < K - 3", " if k < at[i]"]
_ENDINGS = (
    *["Y[b, i, j] = C[b, i, j]"] * 2,
    *["Y: bfloat16[BATCH, M, N]\nY[b, i, j] = C[b, i, j] * row[i] * column[j]"] * 2,
    "Y[j, b, i] = C[b, i, j]",
    "Y: float8_e4m3fn[BATCH, M, N]\nY[b, i, j] = relu(C[b, i, j] / 4096 + column[j])",
    "Y[b, i] = max(C[b, i, j] for j in range(N))",
)


def _sizes(draws, rows, multiple=1):
    depth = -(-draws.choice(_DEPTHS) // multiple) * multiple
    lines = [f"BATCH, N = {draws.choice([1, 1, 1, 2])}, {draws.choice(_SIDES)}"]
    lines.append(f"M = dynamic({rows}, max=300)" if draws.random() < 0.1 else f"M = {rows}")
    multiple = max(multiple, draws.choice([1, 16])) if depth % 16 == 0 else multiple
    dynamic = f"dynamic({depth}, max={2 * depth}, min={multiple}, multiple_of={multiple})"
    lines.append(f"K = {dynamic if draws.random() < 0.1 else depth}")
    return [*lines, "row: float32[M]\ncolumn: float32[N]\nat: int32[M]"]


def both_narrow(draws, work):
    kind = draws.choice([_FLOAT8] * 4 + [_BYTES] * 4 + [_FLOAT8 + _BYTES])
    first, second, block = draws.choice(kind), draws.choice(kind), draws.choice([32, 64, 128, 128, 256])
    left = draws.choice(
        ["A[b, i, k]"] * 6 + ["U[k, i]", "(A[b, i, k - 1] if k > 0 else 0)", "A[b, at[i], k]"]
    )
    right = draws.choice(
        ["B[j, k]"] * 3 + ["T[k, j]"] + ["(B[j, k] - zero[j])", "(B[j, k] & 15)"] * (kind is _BYTES)
    )
    by_row, by_column = (
        draws.choice([""] * 2 + [f" * {x}" for x in own] + [f" / {own[0]}"])
        for own in (["row[i]", f"s[i, k // {block}]", "row[0]"], ["column[j]", f"t[k // {block}, j // 16]"])
    )
    term = draws.choice([f"({left}{by_row}) * ({right}{by_column})", f"{left} * {right}{by_row}{by_column}"])
    total = f"sum({term} for k in range(K){draws.choice(_MASKS)})"
    if draws.random() < 0.15:
        inner = f"{left} * {right}".replace("k", f"(g * {block} + k)")
        total = f"sum(s[i, g] * sum({inner} for k in range({block})) for g in range(K // {block}))"
    is_whole = kind is _BYTES and not (by_row or by_column or " g " in total)
    lines = [
        *_sizes(draws, draws.choice(_SIDES), block if " g " in total else 1),
        f"A: {first}[BATCH, M, K]\nU: {first}[K, M]\nB: {second}[N, K]\nT: {second}[K, N]\nzero: int8[N]",
        f"s: float32[M, K // {block} + 1]\nt: bfloat16[K // {block} + 1, N // 16 + 1]",
        f"C: {'int32' if is_whole else 'float32'}[BATCH, M, N]",
        f"C[b, i, j] = {total}",
        draws.choice(_ENDINGS),
    ]
    return "\n".join(lines)


def packed_weights(draws, work):
    half, group = draws.choice(dtypes.HALVES), draws.choice([16, 32, 64, 128, 128, 96])
    stored, value = draws.choice(
        [
            *[("uint8[N, K // 2]", "(W[j, k // 2] >> 4 * (k % 2) & 15)")] * 3,
            ("uint8[N, K // 2]", "(W[j, k // 2] // 16 if k % 2 == 0 else W[j, k // 2] % 16)"),
            ("int8[N, K // 4]", "((W[j, k // 4] >> k % 4 * 2 & 3) ^ 2)"),
            ("int32[N, K // 8]", "(W[j, k // 8] >> k % 8 * 4 & 15)"),
            ("int32[K // 8, N]", "(W[k // 8, j] >> k % 8 * 4 & 15)"),
            ("uint8[K, (N + 1) // 2]", "(W[k, j // 2] >> j % 2 * 4 & 15)"),
            ("uint8[N, K // 2]", "table[W[j, k // 2] >> 4 * (k % 2) & 15]"),
            *((f"{dtype}[N, K]", "W[j, k]") for dtype in (*_BYTES, *_FLOAT8)),
            ("int8[BATCH, K, N]", "W[b, k, j]"),
        ]
    )
    value = draws.choice(["{}", "({} - 8)", f"({{}} - zero[j, k // {group}])"]).format(value)
    value += draws.choice(["", " * column[j]", *[f" * scale[j, k // {group}]"] * 3])
    weight = draws.choice([f"{half}({value})"] * 2 + [f"({value})"])
    token = draws.choice(["X[b, i, k]"] * 6 + ["U[k, i]", "relu(X[b, i, k])"])
    total = f"sum({token} * {weight} for k in range(K){draws.choice(_MASKS)})"
    gated = f"Y[b, i, j] = tanh(C[b, i, j] / 256) * sum({token} * V[j, k] for k in range(K))"
    lines = [
        *_sizes(draws, draws.choice(_TOKENS), 8),
        f"X: {half}[BATCH, M, K]\nU: {half}[K, M]\nW: {stored}\nV: int8[N, K]\ntable: {half}[16]",
        f"scale: {half}[N, K // {group} + 1]\nzero: uint8[N, K // {group} + 1]\nC: float32[BATCH, M, N]",
        f"C[b, i, j] = {total}",
        draws.choice([*_ENDINGS, gated]),
    ]
    return "\n".join(lines)


def packed_times_vector(draws, work):
    text = re.sub(r"(?m)^M = .*", "M = 1", packed_weights(draws, work))
    text = re.sub(r"(?m)^(BATCH, N = \d+), \d+", rf"\1, {draws.choice([256, 264, 300])}", text)
    return re.sub(r"(?m)^K = .*", f"K = {draws.choice([256, 384, 520, 1056])}", text)


def convolution(draws, work):
    dtype, channels = draws.choice(_FLOAT8 + _BYTES), draws.choice([16, 24, 32, 64])
    image, filters = draws.choice([("n, {}, {}, c", "f, r, s, c"), ("n, c, {}, {}", "f, c, r, s")])

    def shape(subscripts, **sizes):
        return ", ".join(str(sizes[name]) for name in subscripts.split(", "))

    pixel = f"(X[{image.format('y + r - 1', 'x + s - 1')}] if 0 < y + r <= 6 and 0 < x + s <= 7 else 0)"
    lines = [
        f"X: {dtype}[{shape(image.format('y', 'x'), n=2, y=6, x=7, c=channels)}]",
        f"G: {dtype}[{shape(filters, f=24, r=3, s=3, c=channels)}]\nscale: float32[24]",
        f"Y: float32[{shape(image.format('y', 'x').replace('c', 'f'), n=2, y=6, x=7, f=24)}]",
        f"Y[{image.format('y', 'x').replace('c', 'f')}] = scale[f] * sum({pixel} * G[{filters}]"
        f" for r in range(3) for s in range(3) for c in range({channels}))",
    ]
    return "\n".join(lines)
