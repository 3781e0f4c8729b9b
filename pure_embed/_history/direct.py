"""What compiled graphs call in place of our operators.

These pass the dispatcher by, whose own references would hide whether a buffer is shared.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from pure_embed_kernels import collectives, fused, ops
from pure_embed_kernels.call.encoding import parse
from pure_embed_kernels.reference.gather import gather_rows
from pure_embed_kernels.reference.index import find_for_members

from . import step
from .locks import holding
from .rewind import bring_back, pinned
from .snapshot import Snapshot, path_to_root

F = TypeVar("F", bound=Callable[..., list[Tensor]])

# The compiler leaves its inputs in garbage cycles. Such a state would count as held, and its records would pile up.
compiler_left_garbage = threading.Event()


def _named_in_torch_ops(function: F) -> F:
    """Puts `function` where generated code, also from the disk cache, can name it."""
    setattr(torch.ops.pure_embed, function.__name__, function)
    return function


def _visiting(read: Callable[..., list[Tensor]], buffers: Sequence[Tensor]) -> list[Tensor]:
    """Reads buffers that an earlier update of the graph may have taken, and leaves the newest state the owner."""
    if Snapshot not in map(type, buffers):
        return read(pinned(buffers))
    return holding(buffers, _visit, read, buffers)


def _visit(read: Callable[..., list[Tensor]], buffers: Sequence[Tensor]) -> list[Tensor]:
    owners = [path_to_root(buffer).root for buffer in buffers]
    result = read(pinned(buffers))
    for owner in owners:
        bring_back(owner)
    return result


@_named_in_torch_ops
def direct_lookup(
    text: str, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, bags: Sequence[int]
) -> list[Tensor]:
    if Snapshot not in map(type, buffers):
        return fused.lookup(parse(text), pinned(buffers), operands, counters, bags)
    return _visiting(lambda pins: fused.lookup(parse(text), pins, operands, counters, bags), buffers)


@_named_in_torch_ops
def direct_update(
    text: str,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
    access: Sequence[int],
) -> list[Tensor]:
    if compiler_left_garbage.is_set():
        compiler_left_garbage.clear()
        gc.collect()
    return step.update(parse(text), buffers, operands, counters, grads, where, access)


@_named_in_torch_ops
def direct_row_sums(
    text: str,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    squares: bool,
) -> list[Tensor]:
    return _visiting(lambda pins: fused.row_sums(parse(text), pins, operands, counters, grads, squares), buffers)


@_named_in_torch_ops
def direct_gather(buffer: Tensor, index: Tensor) -> list[Tensor]:
    return _visiting(lambda pins: gather_rows(pins[0], index), [buffer])


@_named_in_torch_ops
def direct_find(index: Tensor, spans: Tensor, keys: Tensor) -> list[Tensor]:
    return _visiting(lambda pins: find_for_members(pins[0], spans, keys), [index])


@_named_in_torch_ops
def direct_pack(header: Sequence[int], parts: Sequence[Tensor]) -> list[Tensor]:
    return ops.join(header, parts)


@_named_in_torch_ops
def direct_sum(tensors: Sequence[Tensor], process_group: str) -> list[Tensor]:
    return collectives.sum_over_ranks(tensors, process_group)
