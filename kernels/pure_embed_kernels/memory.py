"""Allocation: huge pages for tables, and reuse for the large blocks that every step needs."""

from __future__ import annotations

import ctypes
import itertools
import math
import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .torch_private import can_hand_over, flattened, has_several_tensors

CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20
# malloc reuses smaller blocks itself. Larger ones it maps afresh, and their page faults cost as much as the step.
_POOLED_FROM = 128 << 10
_POOL_ENTRIES = 48
_ELEMENTS_PER_CALL = 1024  # a call into torch costs about as much as the page faults of so many

# Least recently used first: a block's bytes, its last shape and dtype, its memory, and a tensor of that form on it.
_pool: dict[int, tuple[int, Any, torch.UntypedStorage, Tensor]] = {}
_tickets = itertools.count()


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
    with torch.inference_mode(False):
        return allocate(tensor.shape if shape is None else shape, tensor.dtype, tensor.device).copy_(tensor.detach())


def recycled(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, in the memory of an earlier result that nothing refers to any more."""
    return _lease(math.prod(shape) * dtype.itemsize, shape, dtype, device)


def scratch(size: int, device: torch.device = CPU) -> Tensor:
    """At least `size` bytes, `recycled`."""
    return _lease(size, None, torch.uint8, device)


def _lease(size: int, shape: tuple[int, ...] | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    if size < _POOLED_FROM or device != CPU or not can_hand_over():
        return torch.empty(size if shape is None else shape, dtype=dtype, device=device)
    for ticket, (room, form, storage, twin) in reversed(list(_pool.items())):  # noqa: B007
        fits = size <= room <= size + size // 2 and not has_several_tensors(storage)
        # Of two threads, only one pops the entry. A user may have resized the memory, or passed it to a process.
        if fits and _pool.pop(ticket, None) and storage.nbytes() == room and not storage.is_shared():
            break
    else:
        room, form = size + size // 8, None
        storage = allocate([room], torch.uint8, device).untyped_storage()
    if form != (shape, dtype):
        with torch.inference_mode(False):
            twin = torch.empty(0, dtype=dtype, device=device)
            twin.set_(storage, 0, shape or (room,))  # type: ignore[call-overload]  # the stubs demand strides
    result, now = twin.data, next(_tickets)
    _pool[now] = room, (shape, dtype), storage, twin
    _pool.pop(now - _POOL_ENTRIES, None)
    return result


def joined_flat(tensors: list[Tensor], count: int, dtype: torch.dtype) -> Tensor:
    """The `count` elements of `tensors`, end to end."""
    if count * dtype.itemsize < _POOLED_FROM or len(tensors) * _ELEMENTS_PER_CALL > count:
        return flattened(tensors)
    return torch.cat([x.reshape(-1) for x in tensors], out=recycled((count,), dtype, tensors[0].device))


def device_constant(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Numbers from the host as a tensor on `device`, without waiting for the device."""
    with torch.inference_mode(False):
        return send(torch.tensor(values, dtype=dtype, device=CPU), device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    # Only copies from the host may be left running: CUDA stages pageable memory before it returns.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")
