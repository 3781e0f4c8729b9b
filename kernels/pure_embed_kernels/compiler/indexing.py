"""The operations that reach elements through a tensor of indices along one axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .expressions import Indexed, Load, View

aten = torch.ops.aten
Alignment: TypeAlias = Callable[[View, View, int], Indexed]  # it takes a tensor, the indices, and their axis


def _indexed(tensor: View, indices: View, axis: int, in_its_place: int) -> Indexed:
    """Takes indices that have the result's shape, of whose axes so many stand in the place of the indexed one."""
    strides = *tensor.strides[:axis], *[0] * in_its_place, *tensor.strides[axis + 1 :]
    view = View(tensor.memory, tensor.offset, indices.shape, strides)
    return Indexed(view, Load(indices).to(torch.int64), size=tensor.shape[axis], stride=tensor.strides[axis])


def elements_at(tensor: View, indices: View, axis: int) -> Indexed:
    return _indexed(tensor, indices, axis, in_its_place=1)


def slices_at(tensor: View, indices: View, axis: int) -> Indexed:
    before, after = tensor.shape[:axis], tensor.shape[axis + 1 :]
    strides = *[0] * len(before), *indices.strides, *[0] * len(after)
    spread = View(indices.memory, indices.offset, (*before, *indices.shape, *after), strides)
    return _indexed(tensor, spread, axis, in_its_place=len(indices.shape))


class Gather(NamedTuple):
    """The first two are names in the operator's schema. Without a `dim` there, it indexes the first axis."""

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
    """Some of torch's kernels raise the one, and some the other."""


def require_indices(indices: Tensor, size: int) -> None:
    if not indices.numel():
        return
    for index in map(int, indices.aminmax()):
        if not 0 <= index < size:
            raise BadIndex(f"Index {index} is out of range for an axis of size {size}.")
