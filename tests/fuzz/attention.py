"""Variants of attention, and their gradients."""

from dataclasses import dataclass

import nautilus as nt
from nautilus.frontends import samples, to_notation

MASKS = (None, "j <= i", "0 <= i - j < 40 or j < 3", "j <= i + 17", "j // 24 <= i // 24", "i <= j or j == 0")
BIASES = {
    "key": ("float32[B, T]", "bias[b, j]"),
    "pair": ("{dtype}[H, L, T]", "bias[h, i, j]"),
    "slope": ("float32[H]", "bias[h] * (j - i) / 64"),
    "distance": (None, "(j - i) / (8 * h + 16)"),
}


@dataclass(frozen=True)
class Variant:
    dtype: str = "bfloat16"
    mask: str | None = None
    has_cap: bool = False
    bias: str | None = None
    group: int = 1  # heads that share their keys
    lengths: str | None = None  # from data, as a "range" or as a "mask"
    is_dynamic: bool = False

    def text(self, **sizes):
        sizes = {"B": 2, "H": 4, "L": 4096, "T": 4096, "D": 64} | sizes
        sizes["H"] *= self.group
        if self.is_dynamic:
            sizes["T"] = f"dynamic({sizes['T']}, max={2 * sizes['T']})"
        lines = [f"{name} = {size}" for name, size in sizes.items()]
        lines += [f"Q: {self.dtype}[B, H, L, D]"]
        lines += [f"{name}: {self.dtype}[B, H // {self.group}, T, D]" for name in "KV"]
        score = "tanh(dot[b, h, i, j] / 40) * 5" if self.has_cap else "dot[b, h, i, j] / sqrt(D)"
        if self.bias:
            declared, term = BIASES[self.bias]
            lines += [f"bias: {declared.format(dtype=self.dtype)}"] if declared else []
            score += f" + {term}"
        masks = [f"({self.mask})"] * bool(self.mask) + ["j < length[b]"] * (self.lengths == "mask")
        score += f" if {' and '.join(masks)} else -inf" if masks else ""
        keys = "for j in range(T)" + " if j < length[b]" * (self.lengths == "range")
        lines += ["length: int32[B]"] * bool(self.lengths)
        head = f"h // {self.group}" if self.group > 1 else "h"
        return (
            "\n".join(lines)
            + f"""
dot: float32[B, H, L, T]
O: {self.dtype}[B, H, L, D]
dot[b, h, i, j] += Q[b, h, i, d] * K[b, {head}, j, d]
S[b, h, i, j] = {score}
top[b, h, i] = max(S[b, h, i, j] {keys})
E[b, h, i, j] = exp(S[b, h, i, j] - top[b, h, i])
total[b, h, i] = sum(E[b, h, i, j] {keys})
O[b, h, i, d] = sum(E[b, h, i, j] / total[b, h, i] * V[b, {head}, j, d] {keys})
"""
        )

    def gradient(self, wrt=("Q", "K", "V"), **sizes):
        return nt.grad(nt.parse(self.text(**sizes)), wrt)


def gradient(draws, work):
    """With little work, or else with so many rows, that the scores are computed again and not stored."""
    variant = Variant(
        dtype=draws.choice(["bfloat16"] * 6 + ["float16", "float32"]),
        mask=draws.choice(MASKS),
        has_cap=draws.random() < 0.25,
        bias=draws.choice([None, None, None, *BIASES]),
        group=draws.choice([1, 1, 1, 2, 4]),
        lengths=draws.choice([None, None, None, "range", "mask"]),
        is_dynamic=draws.random() < 0.15,
    )
    is_large = work > 10**6
    extents = (128, 136, 200, 257, 328) if is_large else (40, 64, 72)
    sizes = {name: draws.choice(extents) for name in "LT"}
    sizes["D"] = draws.choice((16, 24, 32, 64, 64, 128) if is_large else (16, 24, 32))
    batch, heads = (draws.choice((2, 3, 7)), 8 // variant.group) if is_large else (1, 1)
    if draws.random() < 0.15:
        text = next(sample.text for sample in samples() if sample.name == "attention_backward")
        return to_notation(
            nt.parse(
                text.replace("bfloat16", variant.dtype),
                H=batch * heads * variant.group,
                T=sizes["T"],
                D=sizes["D"],
            )
        )
    wrt = draws.choice([("Q", "K", "V")] * 4 + [("Q",), ("K", "V"), None, None])
    return variant.gradient(wrt, B=batch, H=heads, **sizes).text
