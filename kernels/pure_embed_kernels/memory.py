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

from .private import can_hand_over, flattened, is_seen_elsewhere

CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20
# malloc reuses smaller blocks itself. Larger ones it maps afresh, and their page faults cost as much as the step.
_POOLED_FROM = 128 << 10
_POOL_ENTRIES = 48
_ELEMENTS_PER_CALL = 1024  # a call into torch costs about as much as the page faults of so many

# Least recently used first: a size in bytes, and the block.
_pool: dict[int, tuple[int, Tensor]] = {}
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


def recycled(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, in the memory of an earlier result that nothing refers to any more."""
    size = math.prod(shape) * dtype.itemsize
    if size < _POOLED_FROM or device.type != "cpu" or not can_hand_over():
        return torch.empty(shape, dtype=dtype, device=device)
    for ticket, (room, block) in reversed(list(_pool.items())):
        # Of two threads, only one pops the entry. Shared memory may be in use in another process.
        fits = size <= room <= size + size // 2 and not is_seen_elsewhere(block)
        if fits and _pool.pop(ticket, None) is not None and not block.is_shared():
            break
    else:
        with torch.inference_mode(False):
            block = allocate([room := size + size // 8], torch.uint8, device)
    result, now = torch.empty(0, dtype=dtype, device=device), next(_tickets)
    result.set_(block.untyped_storage(), 0, shape)  # type: ignore[call-overload]  # the stubs demand strides
    _pool[now] = room, block
    _pool.pop(now - _POOL_ENTRIES, None)
    return result


def scratch(size: int, device: torch.device = CPU) -> Tensor:
    """`size` bytes."""
    return recycled((size,), torch.uint8, device)


def joined_flat(tensors: list[Tensor], count: int, dtype: torch.dtype) -> Tensor:
    """The `count` elements of `tensors`, end to end."""
    if count * dtype.itemsize < _POOLED_FROM or len(tensors) * _ELEMENTS_PER_CALL > count:
        return flattened(tensors)
    return torch.cat([x.reshape(-1) for x in tensors], out=recycled((count,), dtype, tensors[0].device))


def constant(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Numbers from the host as a tensor on `device`, without waiting for the device."""
    with torch.inference_mode(False):
        return send(torch.tensor(values, dtype=dtype, device=CPU), device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    # Only copies from the host may be left running: CUDA stages pageable memory before it returns.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")
