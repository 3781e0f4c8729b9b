"""The undo log that an update kernel fills."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from ..memory import scratch

_ALIGNMENT = 64


class UndoLog:
    """Up to `capacity` row numbers, and what each buffer held in those rows.

    Only the first `filled` entries count, less those of row -1. Rows are numbered across the members of a stacked
    buffer. Everything lies in one block, and views are made only when asked for, as most logs are dropped unread.
    """

    __slots__ = ("block", "capacity", "filled", "formats", "starts")

    def __init__(self, buffers: Sequence[Tensor], capacity: int) -> None:
        self.capacity, self.filled = capacity, array("q", (0,))  # in memory, for the CPU kernel to count up
        self.formats = [(1, torch.int64), *((buffer.shape[-1], buffer.dtype) for buffer in buffers)]
        self.starts = starts = [0]
        for width, dtype in self.formats:
            starts.append(starts[-1] + -(-capacity * width * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT)
        self.block = scratch(starts[-1], buffers[0].device)

    def _part(self, index: int) -> Tensor:
        width, dtype = self.formats[index]
        size = self.capacity * width * dtype.itemsize
        return self.block.narrow(0, self.starts[index], size).view(dtype).view(self.capacity, width)

    def blank_rows(self) -> Tensor:
        """All the row numbers, set to -1, for a writer that does not count what it fills."""
        rows = self._part(0).view(-1).fill_(-1)
        self.filled[0] = self.capacity
        return rows

    def saved(self, buffer: int) -> Tensor:
        return self._part(1 + buffer)

    def size(self, buffer: int) -> int:
        """The bytes spent on one buffer."""
        return self.starts[buffer + 2] - self.starts[buffer + 1] + self.starts[1] // (len(self.formats) - 1)

    def entries(self, buffer: int) -> tuple[Tensor, Tensor]:
        """The rows that changed, and their old values."""
        rows, saved = self._part(0).view(-1)[: self.filled[0]], self.saved(buffer)[: self.filled[0]]
        if not len(rows) or rows.min() >= 0:
            return rows, saved
        used = rows >= 0
        return rows[used], saved[used]
