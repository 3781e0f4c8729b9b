"""The operations that reach elements through a tensor of indices along one axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .expressions import Indexed, Load, View

aten = torch.ops.aten
Alignment: TypeAlias = Callable[[View, View, int], Indexed]  # it takes a tensor, the indices, and their axis


def _indexed(tensor: View, indices: View, axis: int, index_axes: int) -> Indexed:
    """Takes indices that have the result's shape. `index_axes` of their axes replace the indexed axis of `tensor`."""
    strides = *tensor.strides[:axis], *[0] * index_axes, *tensor.strides[axis + 1 :]
    view = View(tensor.memory, tensor.offset, indices.shape, strides)
    return Indexed(view, Load(indices).to(torch.int64), size=tensor.shape[axis], stride=tensor.strides[axis])


def elements_at(tensor: View, indices: View, axis: int) -> Indexed:
    return _indexed(tensor, indices, axis, index_axes=1)


def slices_at(tensor: View, indices: View, axis: int) -> Indexed:
    before, after = tensor.shape[:axis], tensor.shape[axis + 1 :]
    strides = *[0] * len(before), *indices.strides, *[0] * len(after)
    spread = View(indices.memory, indices.offset, (*before, *indices.shape, *after), strides)
    return _indexed(tensor, spread, axis, index_axes=len(indices.shape))


class Gather(NamedTuple):
    """How an operator gathers.

    `tensor` and `indices` are names in its schema. Without a `dim` there, it indexes the first axis.
    """

    tensor: str
    indices: str
    align: Alignment


GATHERS: dict[object, Gather] = {
    aten.gather.default: Gather("self", "index", elements_at),
    aten.index_select.default: Gather("self", "index", slices_at),
    aten.embedding.default: Gather("weight", "indices", slices_at),
}


def without_repeats(view: View) -> View:
    sizes = zip(view.shape, view.strides, strict=True)
    return view._replace(shape=tuple(1 if stride == 0 else size for size, stride in sizes))


class BadIndex(IndexError, RuntimeError):
    """It is both errors, because torch's kernels differ in which one they raise for a bad index."""


def require_indices(indices: Tensor, size: int) -> None:
    if not indices.numel():
        return
    for index in map(int, indices.aminmax()):
        if not 0 <= index < size:
            raise BadIndex(f"Index {index} is out of range for an axis of size {size}.")
