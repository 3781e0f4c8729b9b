"""Finds the parameters that are one tensor under several names."""

from __future__ import annotations

import itertools
import types
from collections.abc import Hashable, Sequence

import numpy as np
from torch import Tensor

from pure_embed_kernels.private_torch.tensors import lack_memory
from pure_embed_kernels.private_torch.transforms import is_transformed

from .._base.overlapping_tensors import regions


def sources_of(tensors: Sequence[Tensor], names: Sequence[str]) -> list[int]:
    """Returns for each tensor the index of the first that is the same view of the same memory.

    Any other overlap is refused.
    """
    first_index_of_view: dict[Hashable, int] = {}
    sources = [first_index_of_view.setdefault(_view_identity(tensor), index) for index, tensor in enumerate(tensors)]
    index_by_id = {id(tensors[index]): index for index in first_index_of_view.values() if _has_address(tensors[index])}
    for region in regions(tensors[index] for index in index_by_id.values()):
        for first, second in itertools.combinations(region.tensors, 2):
            if overlap(first, second):
                first_name, second_name = names[index_by_id[id(first)]], names[index_by_id[id(second)]]
                raise ValueError(
                    f"{first_name} and {second_name} are different views of the same memory, and would drift apart. "
                    "Pass one, and take the other from it in the model; or clone one."
                )
    return sources


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether any element of one is also an element of the other."""
    return np.shares_memory(_stand_in(first), _stand_in(second))


def _has_address(tensor: Tensor) -> bool:
    return not (is_transformed(tensor) or tensor.is_meta or lack_memory([tensor])) and tensor.numel() > 0


def _view_identity(tensor: Tensor) -> Hashable:
    if not _has_address(tensor):
        return id(tensor)
    strides = tuple(stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
    return tensor.device, tensor.data_ptr(), tensor.shape, strides, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _stand_in(tensor: Tensor) -> np.ndarray:
    """Returns an array at the tensor's addresses, for NumPy to compare. It is never read, so any device will do."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
