"""The only user of SymPy. It is imported on first use, since that takes over a second."""

from nautilus.algebra.repair import Derivation, derive_repair
from nautilus.algebra.typeset import display, latex

__all__ = ["Derivation", "derive_repair", "display", "latex"]
