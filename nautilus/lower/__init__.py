"""Schedule to Tile IR to Thread IR. `driver` lists the passes."""

from nautilus.lower.driver import Lowered, lower

__all__ = ["Lowered", "lower"]
