"""Thread IR to CUDA or HIP text, and the standalone file."""

from nautilus.codegen.export import Provenance, print_file
from nautilus.codegen.module import Source, print_module

__all__ = ["Provenance", "Source", "print_file", "print_module"]
