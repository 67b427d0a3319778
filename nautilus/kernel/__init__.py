"""`build`, and the kernel that it gives."""

from nautilus.kernel.kernel import Kernel, LaunchFacts, build

__all__ = ["Kernel", "LaunchFacts", "build"]
