"""Thread IR to CUDA or HIP text, and the standalone file."""

from nautilus.codegen.module import Source, print_module

__all__ = ["Source", "print_module"]
