"""Runs the kernels for an eager call under `vmap` or `grad`, on the tensors beneath their wrappers.

An operator would do the same, but the dispatcher's references to its buffers would make every update copy them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from pure_embed_kernels.call.layout import Layout
from pure_embed_kernels.operators import call_sites
from pure_embed_kernels.private_torch.func_wrappers import (
    Levels,
    Unwrapped,
    outside_transforms,
    unwrapped,
    vmap_and_grad_levels,
    with_member_axes,
    with_wrappers_emptied,
    wrapped,
)
from pure_embed_kernels.private_torch.transforms import is_transformed, without_transforms

from .._base.errors import release_frames
from . import update_buffers
from .rewind import bring_all_back, pinned
from .snapshot import Snapshot


def bring_stack_back(read: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
    """Brings back `leaves`, which may be wrapped, if there is a snapshot among those that a lookup reads."""
    if any(type(without_transforms(leaf)) is Snapshot for leaf in read):
        with_wrappers_emptied(leaves, functools.partial(bring_all_back, list(map(without_transforms, leaves))))


def lookup(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    bags: list[int],
) -> list[Tensor] | None:
    """Runs `call_sites.lookup`. It returns None, and has done nothing, if only an operator can take these tensors."""
    levels = vmap_and_grad_levels() or {}
    arguments = list(map(unwrapped, (*buffers, *operands, counters)))
    vmaps = vmaps_over(arguments, levels)
    if vmaps is None:
        return None
    try:
        with outside_transforms():
            outputs = _lookup(layout, arguments, vmaps, len(buffers), bags)
    except BaseException as error:
        release_frames(error)
        raise
    return [wrapped(output, levels, vmaps) for output in outputs]


def _lookup(
    layout: Layout, arguments: list[Unwrapped], vmaps: list[int], buffer_count: int, bags: list[int]
) -> list[Tensor]:
    *tensors, counters = [with_member_axes(argument, vmaps) for argument in arguments]
    return call_sites.lookup(layout, pinned(tensors[:buffer_count]), tensors[buffer_count:], counters, bags)


def update(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
) -> list[Tensor] | None:
    """Runs `update_buffers.update`. It returns None, and has done nothing, if only an operator can take the tensors."""
    levels = vmap_and_grad_levels() or {}
    conditions = () if where is None else (where,)
    arguments = [list(map(unwrapped, tensors)) for tensors in (buffers, operands, [counters], grads, conditions)]
    vmaps = vmaps_over([argument for tensors in arguments for argument in tensors], levels)
    if vmaps is None:
        return None
    try:
        with outside_transforms():
            results = with_wrappers_emptied(buffers, functools.partial(_update, layout, arguments, vmaps))
    except BaseException as error:
        release_frames(error)
        raise
    return [wrapped(result, levels, vmaps) for result in results]


def _update(layout: Layout, arguments: list[list[Unwrapped]], vmaps: list[int]) -> list[Tensor]:
    # Members that share a buffer get a view of it, and taking a view of a snapshot would rebuild it by copying.
    unwrapped_buffers, *_ = arguments
    bring_all_back([buffer.tensor for buffer in unwrapped_buffers])
    buffers, operands, (counters,), grads, conditions = (
        [with_member_axes(argument, vmaps) for argument in tensors] for tensors in arguments
    )
    return update_buffers.update(layout, buffers, operands, counters, grads, conditions[0] if conditions else None)


def vmaps_over(arguments: Sequence[Unwrapped], levels: Levels) -> list[int] | None:
    """Returns the levels of the vmaps that map over any of the tensors, the outermost first.

    It returns None for a tensor of a class that may want to see the call, or one that has escaped from its transform.
    """
    mapped: set[int] = set()
    for tensor, axes in arguments:
        if type(tensor) not in (Tensor, Snapshot) or is_transformed(tensor):
            return None
        mapped.update(axes)
    vmaps = [level for level, is_vmap in levels.items() if is_vmap and level in mapped]
    return vmaps if len(vmaps) == len(mapped) else None
