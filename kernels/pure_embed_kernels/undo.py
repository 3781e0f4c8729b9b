"""The undo log that an update kernel fills."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from .memory import scratch

_ALIGNMENT = 64


class UndoLog:
    """Up to `capacity` row numbers, and what each buffer held in those rows. Unused entries have row -1.

    Rows are numbered across the members of a stacked buffer. Everything lies in one block, and views of it are
    made only when asked for, because most logs are dropped unread.
    """

    __slots__ = ("block", "capacity", "formats", "starts")

    def __init__(self, buffers: Sequence[Tensor], capacity: int) -> None:
        self.capacity = capacity
        self.formats = [(1, torch.int64), *((buffer.shape[-1], buffer.dtype) for buffer in buffers)]
        self.starts = starts = [0]
        for width, dtype in self.formats:
            starts.append(starts[-1] + -(-capacity * width * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT)
        self.block = scratch(starts[-1], buffers[0].device)
        if self.block.is_cpu:
            ctypes.memset(self.block.data_ptr(), 0xFF, starts[1])
        else:
            self.rows().fill_(-1)

    def _part(self, index: int) -> Tensor:
        width, dtype = self.formats[index]
        size = self.capacity * width * dtype.itemsize
        return self.block.narrow(0, self.starts[index], size).view(dtype).view(self.capacity, width)

    def rows(self) -> Tensor:
        return self._part(0).view(-1)

    def saved(self, buffer: int) -> Tensor:
        return self._part(1 + buffer)

    def size(self, buffer: int) -> int:
        """The bytes spent on one buffer."""
        return self.starts[buffer + 2] - self.starts[buffer + 1] + self.starts[1] // (len(self.formats) - 1)

    def entries(self, buffer: int) -> tuple[Tensor, Tensor]:
        """The rows that changed, and their old values."""
        rows, saved = self.rows(), self.saved(buffer)
        if not self.capacity or rows.min() >= 0:
            return rows, saved
        used = rows >= 0
        return rows[used], saved[used]
