"""The undo log that an update kernel fills."""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..memory import scratch
from .rows import Line

_CACHE_LINE = 64  # every part of a log starts on one, as the CPU kernel streams whole lines
_NUMBER_BYTES = 8
# A log that awaits its count has room for a row an id. Until it is known how much of that is used, it counts as this
# share of its size. So an eighth of the ids may be distinct without a copy, and the real size stays bounded too.
_SHARE_WHILE_UNCOUNTED = 8
_WORTH_TRIMMING = 0.75  # of the capacity


class LateCount(Protocol):
    """The number of entries that a device writes to a log."""

    def poll(self) -> int | None:
        """Without waiting. None if the device has not said yet."""

    def wait(self) -> int: ...


class UndoLog:
    """Up to `capacity` row numbers, and what each buffer held in those rows.

    Only the first `filled` entries count, less those of row -1. Rows are numbered across the members of a stacked
    buffer. Everything lies in one block, and views are made only when asked for, as most logs are dropped unread.
    """

    __slots__ = ("block", "capacity", "filled", "late_count", "lines", "logged_rows", "starts")

    def __init__(
        self,
        lines: Sequence[Line],
        capacity: int,
        device: torch.device,
        late_count: LateCount | None = None,
        allocate: Callable[[int, torch.device], Tensor] | None = None,
    ) -> None:
        self.late_count = late_count  # if set, it stands for `filled`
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
        self.block = (allocate or scratch)(end, device)

    @property
    def size(self) -> int:
        """In bytes."""
        return self.block.nbytes if self.late_count is None else self.block.nbytes // _SHARE_WHILE_UNCOUNTED

    def counted(self) -> UndoLog | None:
        """Once the device has said how much of this log it filled: the same entries, in no more room than they need."""
        count = self.filled.value if self.late_count is None else self.late_count.poll()
        if count is None:
            return None
        if count > _WORTH_TRIMMING * self.capacity:
            log = copy.copy(self)
            log.late_count = None
            log.filled = ctypes.c_int64(count)
            return log
        log = UndoLog(self.lines, count, self.block.device)
        log.blank_rows().copy_(self._numbers()[:count])
        for buffer in range(len(self.lines)):
            log.saved(buffer).copy_(self.saved(buffer)[:count])
        return log

    def move_to_host(self) -> None:
        """Once it is counted. It waits for the device."""
        self.block = self.block.cpu()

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

    def covers(self, buffer: int) -> bool:
        return buffer < len(self.lines)

    def entries(self, buffer: int) -> tuple[Tensor, Tensor]:
        """The rows that changed, and their old values."""
        count = self.filled.value if self.late_count is None else self.late_count.wait()
        rows = self._numbers()[:count]
        saved = self.saved(buffer)[:count]
        if not len(rows) or rows.min() >= 0:
            return rows, saved
        used = rows >= 0
        return rows[used], saved[used]
