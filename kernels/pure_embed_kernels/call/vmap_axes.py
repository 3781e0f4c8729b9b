"""The leading axes that vmap gives a call's tensors.

A *member* is one state of a stack. Every tensor has one member axis for each vmap around the call, of size 1 where the
members share the tensor.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

from ..private_torch import pytree

Members: TypeAlias = tuple[int, ...]  # the sizes of the member axes


def member_shape(counters: Tensor, *lists: Sequence[Tensor]) -> Members:
    """Returns the sizes of the member axes, broadcast over the counters and all the other tensors."""
    axes = counters.dim() - 1
    if not axes:
        return ()
    shape = tuple(counters.shape[:axes])
    for tensor in itertools.chain(*lists):
        if tensor.shape[:axes] != shape:
            shape = _broadcast(shape, tuple(tensor.shape[:axes]))
    return shape


def _broadcast(first: Members, second: Members) -> Members:
    pairs = list(zip(first, second, strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError(f"Leaves are stacked to different sizes: {list(first)} and {list(second)}.")
    return tuple(b if a == 1 else a for a, b in pairs)


def by_member(tensor: Tensor, members: Members) -> Tensor:
    """Returns `tensor` contiguous, with its member axes merged into one. That has size 1 if all members share it."""
    if not members:
        return tensor.contiguous()
    axes = len(members)
    if axes == 1 and tensor.is_contiguous():
        return tensor
    if all(tensor.shape[axis] == 1 or tensor.stride(axis) == 0 for axis in range(axes)):
        return tensor[(0,) * axes].contiguous().unsqueeze(0)
    return tensor.expand(*members, *tensor.shape[axes:]).flatten(0, axes - 1).contiguous()


def member_stride(tensor: Tensor, members: Members) -> int:
    """Returns the number of elements from one member to the next, in a result of `by_member`."""
    return math.prod(tensor.shape[1:]) if members and tensor.shape[0] > 1 else 0


def of_member(members: Members, member: tuple[int, ...], tensor: Tensor) -> Tensor:
    """Returns a view of one member's slice of `tensor`."""
    return tensor.expand((*members, *tensor.shape[len(members) :]))[member]


def each_member(single: Callable[..., Sequence[Tensor]], members: Members, *arguments: object) -> list[Tensor]:
    """Returns the results of `single` on each member's slice of `arguments`, with the member axes."""
    if not members:
        return list(single(*arguments))
    results: list[Tensor] = []
    for member in itertools.product(*map(range, members)):
        member_results = single(*pytree.tree_map_only(Tensor, functools.partial(of_member, members, member), arguments))
        results = results or [value.new_empty((*members, *value.shape)) for value in member_results]
        for result, value in zip(results, member_results, strict=True):
            result[member] = value
    return results
