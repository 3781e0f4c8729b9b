"""Every use of torch's private interfaces. `tests/kernels/test_private_torch.py` holds what is assumed of them."""

from torch.utils import _pytree as pytree

__all__ = ["pytree"]
