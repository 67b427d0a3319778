"""The only user of SymPy. It is imported on first use, since that takes over a second."""

from nautilus.algebra.repair import Derivation, derive_repair
from nautilus.algebra.typeset import RepairLatex, display, latex, repair_latex

__all__ = ["Derivation", "RepairLatex", "derive_repair", "display", "latex", "repair_latex"]
