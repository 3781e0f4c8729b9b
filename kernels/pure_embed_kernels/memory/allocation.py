"""Allocation: huge pages for tables, and reuse for the large blocks that every step needs."""

from __future__ import annotations

import collections
import ctypes
import functools
import math
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..private_torch.modes import outside_inference_mode
from ..private_torch.tensors import can_hand_over, empty_on_cpu, flattened, tensors_on
from .placement import copy_rows, place_of

CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20
# malloc reuses smaller blocks itself. Larger ones it maps afresh, and their page faults cost as much as the step.
POOLED_FROM = 1 << 20
_POOLED_NUMBERS = POOLED_FROM // 8  # of int64
_LEASES_REMEMBERED = 48
_ELEMENTS_PER_CALL = 1024  # a call into torch costs about as much as the page faults of so many elements
_SPARE_DIVISOR = 8  # a new block is larger by its size over this, as the next batch may have a few more ids


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns `torch.empty`, on huge pages if it is large, as random reads of rows would otherwise miss the TLB."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return tensor


def allocate_beside(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns new memory where `tensor` lies: in its place if it has one, or else on its device."""
    place = place_of(tensor)
    return allocate(shape, dtype, tensor.device) if place is None else place.allocate(shape, dtype)


def duplicate(tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Returns a contiguous copy beside `tensor`, broadcast to `shape`. It works in and out of inference mode."""
    with outside_inference_mode():
        source = tensor.detach()
        copy = allocate_beside(source, source.shape if shape is None else shape, source.dtype)
        copy_rows(copy, source)
        return copy.data  # `data` has a new version counter, so the copying does not count as a write


def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, exact: bool = False
) -> Callable[[], Tensor]:
    """Returns a function that does what `recycled` does with these arguments, and has already chosen how."""
    if device != CPU:
        return functools.partial(torch.empty, shape, dtype=dtype, device=device)
    if math.prod(shape) * dtype.itemsize >= POOLED_FROM:
        return functools.partial(recycled, shape, dtype, device, exact)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return functools.partial(empty_on_cpu, shape, strides, dtype)


def matrix(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """Returns a `recycled` matrix on the CPU, for a size that changes from call to call."""
    if rows * width * dtype.itemsize < POOLED_FROM:
        return empty_on_cpu((rows, width), (width, 1), dtype)
    return recycled((rows, width), dtype, CPU)


def recycled(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, exact: bool = False) -> Tensor:
    """Returns `torch.empty`, in the memory of an earlier result that nothing refers to any more.

    With `exact` that memory has no bytes to spare, which `torch.save` would store with the tensor.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < POOLED_FROM or device != CPU or not can_hand_over():
        return torch.empty(shape, dtype=dtype, device=device)
    return _lease(size, 0 if exact else size // _SPARE_DIVISOR, shape, dtype)


def scratch(size: int, device: torch.device = CPU) -> Tensor:
    """Returns a `recycled` tensor of at least `size` bytes."""
    if size < POOLED_FROM and device is CPU:
        return empty_on_cpu((size,), (1,), torch.uint8)
    if size < POOLED_FROM or device != CPU or not can_hand_over():
        return torch.empty(size, dtype=torch.uint8, device=device)
    return _lease(size, size // _SPARE_DIVISOR, None, torch.uint8)


def scratch_allocator(size: int) -> Callable[[], Tensor]:
    """Returns a function that does what `scratch(size)` does on the CPU."""
    return allocator((size,), torch.uint8, CPU) if size < POOLED_FROM else functools.partial(scratch, size)


class _Pooled:
    """A block of memory, with a tensor on it whose shape and dtype are those of its last lease."""

    __slots__ = ("dtype", "shape", "size", "storage", "tensor")

    def __init__(self, size: int) -> None:
        with outside_inference_mode():
            self.tensor = allocate([size], torch.uint8, CPU)
        self.storage = self.tensor.untyped_storage()
        self.size = size
        self.shape: tuple[int, ...] | None = None  # for scratch memory, which is all of the block
        self.dtype = torch.uint8

    def reshape(self, shape: tuple[int, ...] | None, dtype: torch.dtype) -> None:
        with outside_inference_mode():
            tensor = torch.empty(0, dtype=dtype, device=CPU)
            tensor.set_(self.storage, 0, shape or (self.size,))  # type: ignore[call-overload]  # the stubs demand strides
        # `torch.save` stores a tensor's whole storage, so the spare bytes must not be those of an earlier result.
        ctypes.memset(tensor.data_ptr() + tensor.nbytes, 0, self.size - tensor.nbytes)
        self.tensor, self.shape, self.dtype = tensor, shape, dtype


_leased: collections.deque[_Pooled] = collections.deque(maxlen=_LEASES_REMEMBERED)  # the latest first


def _lease(size: int, spare: int, shape: tuple[int, ...] | None, dtype: torch.dtype) -> Tensor:
    """Returns a tensor on a free block of at least `size` bytes, or on a new one with `spare` bytes more."""
    largest = size + 4 * spare
    for block in tuple(_leased):
        if size <= block.size <= largest:
            # The result is made before the users are counted, so two threads cannot both find the block free.
            result = block.tensor.data
            storage = block.storage
            # A user may have resized the memory, or passed it to a process.
            if tensors_on(storage) == 2 and storage.nbytes() == block.size and not storage.is_shared():
                break
    else:
        block = _Pooled(size + spare)
        result = block.tensor.data
    if block.shape != shape or block.dtype != dtype:
        block.reshape(shape, dtype)
        result = block.tensor.data
    _leased.appendleft(block)
    return result


def concatenated(tensors: list[Tensor]) -> Tensor:
    """Returns `torch.cat` of flat tensors in `recycled` memory. The first must have the dtype of the result."""
    count = sum(map(Tensor.numel, tensors))
    if count < _POOLED_NUMBERS:
        return torch.cat(tensors)
    return torch.cat(tensors, out=recycled((count,), tensors[0].dtype, tensors[0].device))


def joined_flat(tensors: list[Tensor], count: int, dtype: torch.dtype) -> Tensor:
    """Returns the `count` elements of `tensors`, end to end."""
    if count * dtype.itemsize < POOLED_FROM or len(tensors) * _ELEMENTS_PER_CALL > count:
        return flattened(tensors)
    return torch.cat([x.reshape(-1) for x in tensors], out=recycled((count,), dtype, tensors[0].device))
