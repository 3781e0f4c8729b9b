"""Converts modules and tables to and from `torch.nn`, and from FBGEMM and TorchRec."""

from ._convert.from_fbgemm import from_fbgemm
from ._convert.from_torch import from_torch, from_torchrec, to_torch
from ._convert.split import functional, merge, split

__all__ = ["from_fbgemm", "from_torch", "from_torchrec", "functional", "merge", "split", "to_torch"]
