"""The operators' flat arguments, sorted by group and checked against the layout.

Every tensor may have leading member axes, one for each vmap around the call, of size 1 where members share it.
Kernels trust what passes here, and check the ids themselves.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..memory import duplicate
from ..torch_private import lack_memory
from .layout import FAULTS_WIDTH, HEADER_WIDTH, MAX_IDS, Group, parse

_OPERANDS_PER_GROUP = 3


class Operands(NamedTuple):
    group: Group
    buffers: Sequence[Tensor]
    hyper: Tensor  # [tables, hyper_count]
    ids: Tensor  # packed, as `layout` describes
    weights: Tensor  # the per-id weights of the features that have them, end to end
    counters: Tensor


class Spans(NamedTuple):
    """Which of a call's buffers, operands and gradients are one group's."""

    group: Group
    buffers: slice
    operands: slice
    grads: slice


@functools.cache
def spans_of(layout: str) -> tuple[Spans, ...]:
    spans, buffer, operand, grad = [], 0, 0, 0
    for group in parse(layout):
        buffers = slice(buffer, buffer := buffer + len(group.rows.wide))
        operands = slice(operand, operand := operand + _OPERANDS_PER_GROUP)
        spans.append(Spans(group, buffers, operands, slice(grad, grad := grad + len(group.features))))
    return tuple(spans)


def split(layout: str, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor) -> list[Operands]:
    return [
        Operands._make((group, buffers[own], *operands[theirs], counters)) for group, own, theirs, _ in spans_of(layout)
    ]


def split_by_feature(layout: str, grads: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    return [grads[spans.grads] for spans in spans_of(layout)]


def member_shape(counters: Tensor, *lists: Sequence[Tensor]) -> tuple[int, ...]:
    axes = counters.dim() - 1
    if not axes:
        return ()
    shape = counters.shape[:axes]
    for tensor in itertools.chain(*lists):
        if tensor.shape[:axes] != shape:
            pairs = zip(shape, tensor.shape[:axes], strict=True)
            if any(mine != theirs and mine != 1 and theirs != 1 for mine, theirs in pairs):
                raise ValueError(
                    f"Leaves are stacked to different sizes: {list(shape)} and {list(tensor.shape[:axes])}."
                )
            shape = torch.Size(
                [mine if mine != 1 else theirs for mine, theirs in zip(shape, tensor.shape, strict=False)]
            )
    return tuple(shape)


def by_member(tensor: Tensor, members: tuple[int, ...]) -> Tensor:
    """Contiguous, with one member axis (if any): of size 1 where all members share the tensor."""
    if not members:
        return tensor.contiguous()
    axes = len(members)
    if axes == 1 and tensor.is_contiguous():
        return tensor
    if all(size == 1 or not stride for size, stride in zip(tensor.shape[:axes], tensor.stride(), strict=False)):
        return tensor[(0,) * axes].contiguous().unsqueeze(0)
    return tensor.expand(*members, *tensor.shape[axes:]).flatten(0, axes - 1).contiguous()


def member_stride(tensor: Tensor, members: tuple[int, ...]) -> int:
    """Elements from one member to the next, in a result of `by_member`."""
    return math.prod(tensor.shape[1:]) if members and tensor.shape[0] > 1 else 0


def check(call: Operands, axes: int, grads: Sequence[Tensor] | None = None) -> None:
    """Raises unless every tensor fits the layout."""
    group, buffers, hyper, ids, weights, counters = call
    device, dim, real = counters.device, group.rows.dim, group.rows.compute_dtype
    for buffer, (shape, dtype) in zip(buffers, group.buffer_specs, strict=True):
        if buffer.shape[axes:] != shape or buffer.dtype != dtype or buffer.device != device:
            raise mismatch(group, "a buffer", buffer, f"{dtype} {list(shape)} on {device}")
    shape = (len(group.tables), group.hyper_count)
    if hyper.shape[axes:] != shape or hyper.dtype != torch.float64 or hyper.device != device:
        raise mismatch(group, "hyperparameters", hyper, f"torch.float64 {list(shape)} on {device}")
    if counters.dtype != torch.int64 or counters.shape[-1] < group.last_counter + FAULTS_WIDTH:
        raise mismatch(group, "counters", counters, "the torch.int64 counters that `init` made")
    header = (len(group.features) + 1) * HEADER_WIDTH
    if ids.dim() != axes + 1 or ids.dtype != torch.int64 or ids.device != device:
        raise mismatch(group, "packed ids", ids, f"what `pack` made, on {device}")
    if isinstance(length := ids.shape[-1], int) and not header <= length <= MAX_IDS:
        raise mismatch(group, "packed ids", ids, f"what `pack` made, of at most {MAX_IDS} ids and offsets")
    if weights.dim() != axes + 1 or weights.dtype != real or weights.device != device:
        raise mismatch(group, "packed weights", weights, f"what `pack` made, on {device}")
    for grad, _ in () if grads is None else zip(grads, group.features, strict=True):
        if grad.dim() != axes + 2 or grad.shape[-1] != dim or grad.dtype != real or grad.device != device:
            raise mismatch(group, "a gradient", grad, f"{real} [rows, {dim}] on {device}")


def ready(call: Operands, members: tuple[int, ...], checked: bool, grads: Sequence[Tensor] | None = None) -> Operands:
    """`call` with its small tensors `by_member`. A compiled graph was `checked` when it was traced, but for a size."""
    group, buffers, _, ids, _, _ = call
    if not checked or not (len(group.features) + 1) * HEADER_WIDTH <= ids.shape[-1] <= MAX_IDS:
        check(call, len(members), grads)
        if lack_memory(tensors := (*buffers, *call[2:])):
            hollow = next(tensor for tensor in tensors if lack_memory([tensor]))
            raise TypeError(
                f"Table {group.tables[0].name!r} got a {type(hollow).__name__} among its leaves, ids or weights. "
                "Kernels need tensors with memory of their own, so pass plain ones."
            )
    if not members and all(map(Tensor.is_contiguous, call[2:])):
        return call
    return Operands(group, buffers, *[by_member(tensor, members) for tensor in call[2:]])


def in_memory(tensor: Tensor, what: str) -> Tensor:
    """A plain copy of a tensor that kernels could not read."""
    if not lack_memory([tensor]):
        return tensor
    try:
        return duplicate(tensor)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise TypeError(f"{what} is a {type(tensor).__name__}, which cannot be copied to a plain tensor.") from error


def joined(grads: Sequence[Tensor], members: tuple[int, ...], spare_rows: int = 0) -> Tensor:
    """One `by_member` tensor of the features' gradients, then `spare_rows` rows for each member to write to."""
    if spare_rows:
        grads = [*grads, grads[0].new_empty((*members, spare_rows, grads[0].shape[-1]))]
    if members and len({grad.shape[:-2] for grad in grads}) > 1:
        shape = torch.broadcast_shapes(*(grad.shape[:-2] for grad in grads))
        grads = [grad.expand(*shape, -1, -1) for grad in grads]
    return by_member(torch.cat(list(grads), -2) if len(grads) > 1 else grads[0], members)


def mismatch(group: Group, what: str, got: Tensor, expected: str) -> ValueError:
    return ValueError(
        f"Table {group.tables[0].name!r} got {what} of {got.dtype} {list(got.shape)} on {got.device}, "
        f"but needs {expected}. Leaves must keep their shape and dtype, and all lie on one device; "
        "a stacked state steps under torch.func.vmap."
    )
