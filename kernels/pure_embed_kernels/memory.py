"""Allocation: huge pages for tables, and reuse for the large blocks that every step needs."""

from __future__ import annotations

import ctypes
import itertools
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .places import place_of, refusal_to_copy
from .torch_private import can_hand_over, current_stream_id, flattened, has_several_tensors, outside_inference_mode

CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20
# malloc reuses smaller blocks itself. Larger ones it maps afresh, and their page faults cost as much as the step.
_POOLED_FROM = 128 << 10
_POOL_ENTRIES = 48
_ELEMENTS_PER_CALL = 1024  # a call into torch costs about as much as the page faults of so many
_SPARE_SHARE = 8  # a new block is larger by this part, as the next batch may have a few more ids


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, asking for huge pages before the first touch: random row reads otherwise miss the TLB."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return tensor


def duplicate(tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """A contiguous copy, broadcast to `shape`, that works in and out of inference mode."""
    if place := place_of(tensor):
        raise refusal_to_copy(
            "A table", place, "only pe.update outside any transform, and pe.jit, write to it in place"
        )
    with outside_inference_mode():
        return allocate(tensor.shape if shape is None else shape, tensor.dtype, tensor.device).copy_(tensor.detach())


def recycled(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, exact: bool = False) -> Tensor:
    """`torch.empty`, in the memory of an earlier result that nothing refers to any more.

    With `exact` that memory has no bytes to spare, which `torch.save` would store with the tensor.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _POOLED_FROM or device != CPU or not can_hand_over():
        return torch.empty(shape, dtype=dtype, device=device)
    return _lease(size, 0 if exact else size // _SPARE_SHARE, shape, dtype)


def scratch(size: int, device: torch.device = CPU) -> Tensor:
    """At least `size` bytes, `recycled`."""
    if size < _POOLED_FROM or device != CPU or not can_hand_over():
        return torch.empty(size, dtype=torch.uint8, device=device)
    return _lease(size, size // _SPARE_SHARE, None, torch.uint8)


@dataclass(slots=True)
class _Pooled:
    room: int
    storage: torch.UntypedStorage
    form: tuple[tuple[int, ...] | None, torch.dtype] | None = None  # of the last result
    twin: Tensor | None = None  # a tensor of that form on the storage, as copying one is the quickest way to another


_pool: dict[int, _Pooled] = {}  # by ticket, the least recently used first
_tickets = itertools.count()


def _lease(size: int, spare: int, shape: tuple[int, ...] | None, dtype: torch.dtype) -> Tensor:
    block = _take_free_block(size, size + 4 * spare)
    if block is None:
        block = _Pooled(size + spare, allocate([size + spare], torch.uint8, CPU).untyped_storage())
    if block.twin is None or block.form != (shape, dtype):
        with outside_inference_mode():
            block.twin = torch.empty(0, dtype=dtype, device=CPU)
            block.twin.set_(block.storage, 0, shape or (block.room,))  # type: ignore[call-overload]  # the stubs demand strides
        block.form = shape, dtype
    result = block.twin.data
    ticket = next(_tickets)
    _pool[ticket] = block
    _pool.pop(ticket - _POOL_ENTRIES, None)
    return result


def _take_free_block(least: int, most: int) -> _Pooled | None:
    for ticket, block in reversed(list(_pool.items())):
        if not least <= block.room <= most or has_several_tensors(block.storage):
            continue
        # Of two threads, only one pops the entry. A user may have resized the memory, or passed it to a process.
        if _pool.pop(ticket, None) and block.storage.nbytes() == block.room and not block.storage.is_shared():
            return block
    return None


def joined_flat(tensors: list[Tensor], count: int, dtype: torch.dtype) -> Tensor:
    """The `count` elements of `tensors`, end to end."""
    if count * dtype.itemsize < _POOLED_FROM or len(tensors) * _ELEMENTS_PER_CALL > count:
        return flattened(tensors)
    return torch.cat([x.reshape(-1) for x in tensors], out=recycled((count,), dtype, tensors[0].device))


def refuse_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "pure_embed cannot be captured in a CUDA graph: a replay would repeat this step's counters, and write over "
            "the log that keeps older states valid. Capture the rest of the model, and call lookup and update outside."
        )


def device_constant(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Numbers from the host as a tensor on `device`, without waiting for the device."""
    refuse_capture(device)
    with outside_inference_mode():
        return send(torch.tensor(values, dtype=dtype, device=CPU), device)


def stream_of(device: torch.device) -> int:
    """Tells apart the queues of work on a device."""
    return current_stream_id(device.index) if device.type == "cuda" else 0


class SharedConstant:
    """Integers that many calls use.

    Each stream gets a copy of its own, or one could read them before another's copy had arrived.
    """

    def __init__(self, values: Sequence[object]) -> None:
        self.values = values
        self.copies: dict[tuple[torch.device, int], Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        key = device, stream_of(device)
        if key not in self.copies:
            self.copies[key] = device_constant(self.values, device)
        return self.copies[key]


def send(tensor: Tensor, device: torch.device) -> Tensor:
    # Only copies from the host may be left running: CUDA stages pageable memory before it returns.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")
