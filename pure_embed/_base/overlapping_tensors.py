"""Finds the tensors that overlap in memory, so that copies of them can overlap in the same way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Region(NamedTuple):
    """Bytes that some tensors cover without a gap between them."""

    start: int
    end: int
    tensors: list[Tensor]

    def pieces(self) -> Iterable[Tensor]:
        """Yields the region's bytes in order: as views, or with zeros for the gaps between a tensor's elements."""
        if any(map(has_gaps, self.tensors)):
            block = torch.zeros(self.end - self.start, dtype=torch.uint8, device=self.tensors[0].device)
            for tensor in map(_without_repeats, self.tensors):
                offset = tensor.data_ptr() - self.start
                view_of(block, offset, tensor.dtype, tensor.shape, tensor.stride()).copy_(tensor)
            yield block
            return
        next_address = self.start
        for tensor in self.tensors:
            start, end = extent(tensor)
            if start > next_address:
                yield torch.zeros(start - next_address, dtype=torch.uint8, device=tensor.device)
            if end > next_address:
                yield bytes_of(tensor)[max(next_address - start, 0) :]
                next_address = end


def extent(tensor: Tensor) -> tuple[int, int]:
    """Returns the address of a tensor's first byte, and that of the byte after its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(tensor.numel())


def _without_repeats(tensor: Tensor) -> Tensor:
    """Undoes `expand`: an axis of stride 0 is cut to one element."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())] if tensor.dim() else tensor


def has_gaps(tensor: Tensor) -> bool:
    """Whether its extent has bytes of other tensors, as that of a table's column does."""
    start, end = extent(tensor)
    return _without_repeats(tensor).nbytes < end - start


def compacted(tensors: Sequence[Tensor], others: Iterable[Tensor] = ()) -> dict[int, Tensor]:
    """Returns a contiguous copy, by `id`, of each tensor that has gaps and shares its extent with no other."""
    alone = [region.tensors[0] for region in regions([*tensors, *others]) if len(region.tensors) == 1]
    wanted = set(map(id, tensors))
    return {id(tensor): tensor.contiguous() for tensor in alone if id(tensor) in wanted and has_gaps(tensor)}


def bytes_of(tensor: Tensor) -> Tensor:
    """Returns a view of all the bytes in a tensor's extent, with the gaps of a strided tensor."""
    start, end = extent(tensor)
    return tensor.as_strided(((end - start) // tensor.itemsize,), (1,)).view(torch.uint8)


def regions(tensors: Iterable[Tensor]) -> list[Region]:
    """Groups the tensors whose extents overlap, in the order of their addresses."""
    found: list[Region] = []
    for tensor in sorted(tensors, key=lambda tensor: (str(tensor.device), *extent(tensor))):
        start, end = extent(tensor)
        if found and start < found[-1].end and tensor.device == found[-1].tensors[0].device:
            found[-1].tensors.append(tensor)
            found[-1] = found[-1]._replace(end=max(end, found[-1].end))
        else:
            found.append(Region(start, end, [tensor]))
    return [_aligned(region) for region in found]


def _aligned(region: Region) -> Region:
    """Moves the start back, so that each tensor's offset from it is aligned for that tensor's dtype."""
    alignment = max(tensor.itemsize for tensor in region.tensors)
    return region._replace(start=region.start - region.start % alignment)


def view_of(base: Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Returns a tensor in the memory of `base`, from `offset` bytes after its start. torch checks that it fits."""
    start = base.storage_offset() * base.itemsize + offset
    if start % dtype.itemsize:
        raise ValueError(f"A view of {dtype} cannot start at byte {start}.")
    storage = base.untyped_storage()
    length = storage.nbytes() // dtype.itemsize
    whole = torch.empty(0, dtype=dtype, device=base.device).set_(storage, 0, (length,), (1,))
    return whole.as_strided(shape, strides, start // dtype.itemsize).detach()
