"""From PyTorch to the notation. Importing this package imports PyTorch.

exporting   torch.export gives a functional graph of the ATen operators that `decomposing` leaves
recording   notes on its nodes what autograd would do; `backwards` judges the custom Functions
detaching   marks where its gradients stop, or are no derivatives
graph       each node becomes arrays of `terms`, by its row among the `operators`
inlining    views and values that are read once are written into their readers
writing     what is left is printed, and the notation's own parser makes the program
"""

from nautilus.frontends.torch.decomposing import decompositions
from nautilus.frontends.torch.exporting import ImportedProgram, from_torch
from nautilus.frontends.torch.graph import refusal

__all__ = ["ImportedProgram", "decompositions", "from_torch", "refusal"]
