"""The only user of SymPy. It is imported on first use, since that takes over a second."""

from nautilus.algebra.derivatives import Step, are_gradients
from nautilus.algebra.repair import Derivation, derive_repair
from nautilus.algebra.typeset import RepairLatex, display, latex, repair_latex

__all__ = [
    "Derivation",
    "RepairLatex",
    "Step",
    "are_gradients",
    "derive_repair",
    "display",
    "latex",
    "repair_latex",
]
