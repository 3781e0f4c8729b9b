"""Allocation: huge pages for tables, and reuse for the large blocks that every step needs."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20
# malloc reuses smaller blocks itself. Larger ones it maps afresh, and their page faults cost as much as the step.
_POOLED_FROM = 128 << 10
_POOL_ENTRIES = 48

# Least recently used first: a block, and the view of it that was last handed out.
_pool: dict[int, tuple[Tensor, weakref.ref[Tensor]]] = {}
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


def scratch(size: int, device: torch.device = CPU) -> Tensor:
    """`size` bytes, which are the caller's for as long as it holds this very tensor object."""
    if size < _POOLED_FROM or device.type != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    for ticket, (block, lease) in reversed(list(_pool.items())):
        # Of two threads, only one pops the entry.
        if lease() is None and size <= len(block) <= size + size // 2 and _pool.pop(ticket, None) is not None:
            break
    else:
        with torch.inference_mode(False):
            block = allocate([size + size // 8], torch.uint8, device)
    view, now = block[:size], next(_tickets)
    _pool[now] = block, weakref.ref(view)
    _pool.pop(now - _POOL_ENTRIES, None)
    return view


def constant(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Numbers from the host as a tensor on `device`, without waiting for the device."""
    with torch.inference_mode(False):
        return send(torch.tensor(values, dtype=dtype, device=CPU), device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    # Only copies from the host may be left running: CUDA stages pageable memory before it returns.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")
