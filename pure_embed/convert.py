"""Tables from and to `torch.nn`, and from FBGEMM and TorchRec."""

from ._storage.foreign import from_fbgemm, from_torch, from_torchrec, to_torch

__all__ = ["from_fbgemm", "from_torch", "from_torchrec", "to_torch"]
