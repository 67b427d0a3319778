"""The only user of SymPy. It is imported on first use, since that takes over a second."""

from nautilus.algebra.typeset import latex

__all__ = ["latex"]
