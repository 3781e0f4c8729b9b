"""Reaches the tensors beneath the wrappers of `torch.func`'s `vmap` and `grad`, through torch's private interfaces."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from .modes import has_dispatch_mode, is_compiling
from .tensors import can_hand_over, empty_on_cpu

R = TypeVar("R")
_functorch: Any = torch._C._functorch
_VMAP, _GRAD = _functorch.TransformType.Vmap, _functorch.TransformType.Grad
_TRANSFORMS = torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode

Levels: TypeAlias = dict[int, bool]  # for each transform in force, the outermost first, whether it is a vmap


class Unwrapped(NamedTuple):
    tensor: Tensor
    axes: dict[int, int]  # by the level of each vmap that maps over it, the axis that this vmap hides


def vmap_and_grad_levels() -> Levels | None:
    """Returns None if another transform or a tracer is in force, which must see every operation."""
    if has_dispatch_mode() or is_compiling():
        return None
    if torch._C._dispatch_tls_is_dispatch_key_excluded(_TRANSFORMS):  # as in `in_plain_torch`, so nothing is wrapped
        return {}
    levels = {}
    for transform in _functorch.get_interpreter_stack() or ():
        transform_type = transform.key()
        if transform_type not in (_VMAP, _GRAD):
            return None
        levels[transform.level()] = transform_type == _VMAP
    return levels


def outside_transforms() -> AbstractContextManager[None]:
    """Operations in this context bypass the transforms, so they must not get wrapped tensors.

    It is written in C++, and is left as soon as nothing refers to it. So no Ctrl-C can keep it in force.
    """
    return torch._C._DisableFuncTorch()


def unwrapped(tensor: Tensor) -> Unwrapped:
    axes = {}
    while True:
        if _functorch.is_batchedtensor(tensor):
            axes[_functorch.maybe_get_level(tensor)] = _functorch.maybe_get_bdim(tensor)
        elif not _functorch.is_gradtrackingtensor(tensor):
            return Unwrapped(tensor, axes)
        tensor = _functorch.get_unwrapped(tensor)


def with_member_axes(found: Unwrapped, vmaps: Sequence[int]) -> Tensor:
    """Returns the tensor with a leading axis for each of these vmaps, of size 1 where that vmap's members share it."""
    tensor = found.tensor
    for leading_axis, level in enumerate(vmaps):
        axis = found.axes.get(level)
        if axis is None:
            tensor = tensor.unsqueeze(leading_axis)
        elif axis != 0:
            tensor = tensor.movedim(leading_axis + axis, leading_axis)
    return tensor


def wrapped(tensor: Tensor, levels: Levels, vmaps: Collection[int]) -> Tensor:
    """Takes a result with a leading axis for each of `vmaps`, and wraps it as an operator's result would be."""
    for level, is_vmap in levels.items():
        if not is_vmap:
            tensor = _functorch._wrap_for_grad(tensor, level)
        elif level in vmaps:
            tensor = _functorch._add_batch_dim(tensor, 0, level)
    return tensor


class _Wrapper(NamedTuple):
    outer: Tensor
    inner: Tensor
    axis: int
    level: int


def with_wrappers_emptied(tensors: Iterable[Tensor], work: Callable[[], R]) -> R:
    """Returns `work()`, during which the vmap wrappers among `tensors` do not count as users of what they wrap.

    Afterwards each wraps the same Python object as before, even if that has given its memory to another. A wrapper
    that anything else refers to, such as an autograd graph, lives on there and still counts.
    """
    wrappers = [wrapper for tensor in tensors for wrapper in _vmap_wrappers(tensor)] if can_hand_over() else []
    try:
        for wrapper in wrappers:
            torch._C._swap_tensor_impl(wrapper.outer, empty_on_cpu((0,), (1,), torch.uint8))
        result = work()
        _refill(wrappers)
        return result
    except BaseException:  # not `finally`, as this must also run if Ctrl-C comes while refilling
        _refill(wrappers)
        raise


def _vmap_wrappers(tensor: Tensor) -> list[_Wrapper]:
    """Returns vmap's wrappers from the outside in. It stops at one of `grad`, which autograd may know by identity."""
    wrappers = []
    while _functorch.is_batchedtensor(tensor):
        inner = _functorch.get_unwrapped(tensor)
        wrappers.append(_Wrapper(tensor, inner, _functorch.maybe_get_bdim(tensor), _functorch.maybe_get_level(tensor)))
        tensor = inner
    return wrappers


def _refill(wrappers: Sequence[_Wrapper]) -> None:
    for outer, inner, axis, level in reversed(wrappers):
        torch._C._swap_tensor_impl(outer, _functorch._add_batch_dim(inner, axis, level))
