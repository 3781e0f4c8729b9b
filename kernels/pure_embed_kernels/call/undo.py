"""The undo log that an update kernel fills."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from ..memory import scratch
from .rows import Line

_CACHE_LINE = 64  # every part of a log starts on one, as the CPU kernel streams whole lines
_NUMBER_BYTES = 8


class UndoLog:
    """Up to `capacity` row numbers, and what each buffer held in those rows.

    Only the first `filled` entries count, less those of row -1. Rows are numbered across the members of a stacked
    buffer. Everything lies in one block, and views are made only when asked for, as most logs are dropped unread.
    """

    __slots__ = ("block", "capacity", "filled", "lines", "logged_rows", "starts")

    def __init__(self, lines: Sequence[Line], capacity: int, device: torch.device) -> None:
        self.lines = lines
        self.capacity = capacity
        self.filled = ctypes.c_int64()  # in memory, for the CPU kernel to count up
        # If set, a byte for each row: a writer that `logs_rows_once` leaves out the marked rows, and marks the rest.
        self.logged_rows: Tensor | None = None
        end = capacity * _NUMBER_BYTES
        self.starts = []  # of each buffer's part, after the row numbers
        for width, dtype in lines:
            start = end + -end % _CACHE_LINE
            self.starts.append(start)
            end = start + capacity * width * dtype.itemsize
        self.block = scratch(end, device)

    @property
    def size(self) -> int:
        """In bytes."""
        return self.block.nbytes

    def _numbers(self) -> Tensor:
        return self.block[: self.capacity * _NUMBER_BYTES].view(torch.int64)

    def blank_rows(self) -> Tensor:
        """All the row numbers, set to -1, for a writer that does not count what it fills."""
        rows = self._numbers().fill_(-1)
        self.filled.value = self.capacity
        return rows

    def saved(self, buffer: int) -> Tensor:
        """`[capacity, width]`."""
        line = self.lines[buffer]
        part = self.block.narrow(0, self.starts[buffer], self.capacity * line.size)
        return part.view(line.dtype).view(self.capacity, line.width)

    def entries(self, buffer: int) -> tuple[Tensor, Tensor]:
        """The rows that changed, and their old values."""
        rows = self._numbers()[: self.filled.value]
        saved = self.saved(buffer)[: self.filled.value]
        if not len(rows) or rows.min() >= 0:
            return rows, saved
        used = rows >= 0
        return rows[used], saved[used]
