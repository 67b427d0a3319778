"""How a block's warps share a product on the tensor cores, and so which lane holds which element.

Every such instruction holds its matrices as squares of 8 rows, in which four lanes share a row. These are
ordinary layouts, so what follows a product works on its result where it lies, and one product's result can be
the next one's operand.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nautilus.ir.index import Index, Var, flatten, index, unflatten
from nautilus.ir.layout import Layout, ThreadVar
from nautilus.target.matrix_units import COLUMN_STEP, MatrixForm

MOST_FRAGMENTS = 8


@dataclass(frozen=True)
class Fragments:
    form: MatrixForm
    warps: tuple[int, int, int]  # that share m, n and k
    thread: ThreadVar
    m: Var
    n: Var
    k: Var
    interleaved: int = 1  # see MatrixForm.along

    @property
    def corner(self) -> tuple[Index, Index, Index]:
        """Where the share of the warp, or of the warps that issue together, begins."""
        (down, across, deep), together = self.warps, self.form.unit.warps
        part, row, column = unflatten(self.thread // (32 * together), (deep, down // together, across))
        shares = self.m.extent * together // down, self.n.extent // across, self.k.extent // deep
        return row * shares[0], column * shares[1], part * shares[2]

    @property
    def terms_at_once(self) -> int:
        """Of which threads hold the rows' fragments together. wgmma is waited for after each such group."""
        (down, _, deep), form = self.warps, self.form
        most = max(MOST_FRAGMENTS * 16 * down // self.m.extent, 1) if form.unit.warps > 1 else 1
        return max(n for x in range(1, most + 1) if self.k.extent % (n := x * form.depth * deep) == 0)

    def sums(self) -> Layout:
        """The accumulator's, with the warp's share of the terms as a plain loop."""
        (row_step, row), (column_step, column) = self._steps(self.m), self._steps(self.n)
        digits, k = self.form.sums.digits(), Var(self.k.name, self.k.extent // self.warps[2])
        own_row, own_column = self.form.sums.place(self.thread, digits)
        places = {self.m: row + own_row, self.n: column + own_column, self.k: self.corner[2] + k}
        loops = (k, row_step, column_step, *digits[1:])
        return Layout(places, loops, frozenset(loops))

    def operand(self, axis: Var) -> Layout:
        """Of the one that goes with `axis`, in the order of the registers that the instructions take."""
        step, start = self._steps(axis)
        fragment = self.form.a if axis is self.m else self.form.b
        digits = fragment.digits(f"{self.k.name}_half")
        steps = self.form.steps(self.k.name, self.k.extent // self.warps[2], self.interleaved)
        along = self.corner[2] + self.form.along(self.thread, steps, digits)
        loops = (step, *steps, *digits)
        places = {axis: start + fragment.place(self.thread, digits)[0], self.k: along}
        return Layout(places, loops, frozenset(loops))

    def in_runs(self, operand: Layout, most: int) -> Layout:
        """An operand's elements in the order of memory, in vectors of at most so many."""
        if self.interleaved == 1:
            return operand
        step, outer, inner, k_half, half, element = operand.loops
        extents = [digit.extent for digit in (inner, k_half, element)]
        run = Var("run", flatten((inner, k_half, element), extents).hi + 1)
        digits = dict(zip((inner, k_half, element), unflatten(run, extents), strict=True))
        places = {axis: at.substitute(digits) for axis, at in operand.places.items()}
        loops = (step, outer, half, run)
        whole = replace(operand, places=places, loops=loops, unrolled=frozenset(loops))
        return whole.vectorized(run, min(run.extent, most))

    def _steps(self, axis: Var) -> tuple[Var, Index]:
        """The loop over a warp's instructions along an axis, and where its part of one begins."""
        (down, across, _), (row, column, _), unit = self.warps, self.corner, self.form.unit
        if axis is self.m:
            step = Var(f"{axis.name}_step", axis.extent // (16 * down))
            return step, row + step * unit.rows + self.thread // 32 % unit.warps * 16
        step = Var(f"{axis.name}_step", axis.extent // (COLUMN_STEP * across))
        return step, column + index(step) * COLUMN_STEP
