"""Convolutions with their channels first, plain or transposed, and what may follow them on the chip."""

from dataclasses import dataclass


@dataclass(frozen=True)
class _Dimension:
    axis: str
    tap: str
    size: int
    taps: int
    stride: int
    dilation: int
    padding: int
    is_transposed: bool

    @property
    def extent(self):
        reach = self.dilation * (self.taps - 1) + 1 - 2 * self.padding
        return (
            (self.size - 1) * self.stride + reach
            if self.is_transposed
            else (self.size - reach) // self.stride + 1
        )

    def read(self):
        """The image's subscript, and the condition that it exists."""
        if not self.is_transposed:
            at = f"{self.stride} * {self.axis} + {self.dilation} * {self.tap} - {self.padding}"
            return at, f"0 <= {at} < {self.size}"
        at = f"{self.axis} + {self.padding} - {self.dilation} * {self.tap}"
        return (
            f"({at}) // {self.stride}",
            f"0 <= {at} < {self.size * self.stride} and ({at}) % {self.stride} == 0",
        )


def convolution(draws, work):
    dtype, is_transposed = draws.choice(["float32", "bfloat16", "float16"]), draws.random() < 0.35
    sizes = draws.choice([[136], [260], [8, 16], [9, 24], [7, 32], [12, 15], [3, 4, 16], [2, 8, 8]])
    dimensions = []
    for axis, tap, size in zip("zyx"[-len(sizes) :], "qrs"[-len(sizes) :], sizes, strict=True):
        taps, stride = draws.choice([1, 2, 3, 3, 4][: size - 1]), draws.choice([1, 1, 1, 2, 2, 3][: size - 1])
        dilation, padding = (
            draws.choice([1, 1, 1, 2][: size - 3] or [1]),
            draws.choice([0, taps // 2, (taps - 1) // 2]),
        )
        size = size if is_transposed else size * stride + draws.choice([0, dilation * (taps - 1)])
        dimensions.append(_Dimension(axis, tap, size, taps, stride, dilation, padding, is_transposed))
    groups, c, f = (
        draws.choice([1, 1, 1, 2]),
        draws.choice([1, 3, 4, 8, 12, 20]),
        draws.choice([4, 8, 16, 20, 24]),
    )
    pixels, taps = (", ".join(getattr(x, field) for x in dimensions) for field in ("axis", "tap"))
    subscripts, conditions = (list(own) for own in zip(*(x.read() for x in dimensions), strict=True))
    image, condition = f"X[n, f // {f} * {c} + c, {', '.join(subscripts)}]", " and ".join(conditions)
    filters = draws.choice([f"G[f, c, {taps}]"] * 3 + [f"{dtype}(tanh(G[f, c, {taps}]))"])
    terms = f"for c in range({c}) " + " ".join(f"for {x.tap} in range({x.taps})" for x in dimensions)
    if draws.random() < 0.15:
        condition += draws.choice([" and x % 5 > 0", " and s <= f", " and c != 1"])
    is_masked = is_transposed or draws.random() < 0.4
    total = (
        f"{image} * {filters} {terms} if {condition}"
        if is_masked
        else f"({image} if {condition} else 0) * {filters} {terms}"
    )
    extents = [x.extent for x in dimensions]
    return f"""N = {draws.choice([2, 2, 3, "dynamic(2, max=9)"])}
F = {groups * f}
X: {dtype}[N, {groups * c}, {", ".join(str(x.size) for x in dimensions)}]
G: {dtype}[F, {c}, {", ".join(str(x.taps) for x in dimensions)}]
b: {dtype}[F]
C: {draws.choice([dtype, "float32"])}[N, F, {", ".join(map(str, extents))}]
C[n, f, {pixels}] = sum({total})
{_after(draws, pixels, extents)}
"""


def _after(draws, pixels, extents):
    axes, value = pixels.split(", "), f"C[n, f, {pixels}] + b[f]"
    every = " ".join(f"for {axis} in range({extent})" for axis, extent in zip(axes, extents, strict=True))
    windows = [draws.choice([2, 2, 4] if extent > 7 else [1, 2][:extent]) for extent in extents]
    pooled = ", ".join(f"{n} * {axis} + {axis}{axis}" for axis, n in zip(axes, windows, strict=True))
    within = " ".join(f"for {axis}{axis} in range({n})" for axis, n in zip(axes, windows, strict=True))
    pool = f"""Q: float32[N, F, {", ".join(str(x // n) for x, n in zip(extents, windows, strict=True))}]
Q[n, f, {pixels}] = {draws.choice(["max", "sum"])}(C[n, f, {pooled}] + b[f] {within})"""
    top = f"top[n, {pixels}] = max({value} for f in range(F))"
    total = f"{top}\ntotal[n, {pixels}] += exp({value} - top[n, {pixels}])"
    return draws.choice([
        f"Y[n, f, {pixels}] = sigmoid({value})",
        f"Y[n, {pixels}, f] = {value}",
        f"Y[n, f, {pixels}] = max({value}, 0)\nZ[n, f, {pixels}] = C[n, f, {pixels}] * 2",
        pool,
        f"{pool}\nY[n, f] += Q[n, f, {pixels}]",
        f"{pool}\nY[n, {pixels}] = min(Q[n, f, {pixels}] for f in range(F))",
        top,
        f"{total}\nY[n, f, {pixels}] = exp({value} - top[n, {pixels}]) / total[n, {pixels}]",
        f"Y[n, f] = max({value} {every})",
        f"Y[n, {pixels}] = argmax({value} for f in range(F))",
        f"mean[n, f, {''.join(x + ', ' for x in axes[:-1])}] += ({value}) / {extents[-1]}\n"
        f"Y[n, f, {pixels}] = {value} - mean[n, f, {''.join(x + ', ' for x in axes[:-1])}]",
    ])  # fmt: skip
