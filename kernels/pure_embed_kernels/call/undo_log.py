"""The logs of old rows that keep older states valid, and what an update adds them to."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..memory.allocation import scratch
from .row_format import LOG_ALIGNMENT, ROW_NUMBER_BYTES, RowFormat

_WORTH_TRIMMING = 0.75  # a log that is filled to at most this share of its capacity is copied to a smaller one


class LateCount(Protocol):
    """The number of entries that a device writes to a log, which the host learns later."""

    def poll(self) -> int | None:
        """Returns None if the device has not said yet. It never waits."""

    def wait(self) -> int: ...


class Log:
    """The old values of some rows of a group's buffers. Rows are numbered across the members of a stack."""

    size = 0  # in bytes
    first_row = 0  # is added to the numbers in a log that was written for one member alone
    late_count: LateCount | None = None  # until that comes, the log has room for a row for each id

    def entries(self, buffer: int) -> tuple[Tensor, Tensor] | None:
        """Returns the rows of one buffer that changed and their old values, or None if the log has none of it."""
        raise NotImplementedError


class KeptRows(Log):
    """A log that torch operations have filled. Its row numbers may repeat."""

    def __init__(self, numbers: Tensor | range, values: dict[int, Tensor]) -> None:
        self.numbers = numbers
        self.values = values  # by buffer
        self.size = getattr(numbers, "nbytes", 0) + sum(rows.nbytes for rows in values.values())

    def entries(self, buffer: int) -> tuple[Tensor, Tensor] | None:
        if buffer not in self.values:
            return None
        values = self.values[buffer]
        if isinstance(self.numbers, range):
            return torch.arange(self.numbers.start, self.numbers.stop, device=values.device), values
        return self.numbers, values


class UndoLog(Log):
    """The log that an update's kernel fills: up to `capacity` row numbers, and then each buffer's old rows.

    Only the first `filled` entries count, less those of row -1. Everything lies in one block, and views are made only
    when asked for, as most logs are dropped unread.
    """

    # A byte for each row. The CPU kernel leaves out the marked rows, and marks the rest.
    logged_rows: Tensor | None = None

    def __init__(
        self, rows: RowFormat, capacity: int, device: torch.device, allocate: Callable[[int, torch.device], Tensor]
    ) -> None:
        self.rows = rows
        self.capacity = capacity
        self.filled = ctypes.c_int64()  # in memory, for the CPU kernel to count up
        self.block = allocate(capacity * rows.log_entry_bytes + rows.log_padding, device)
        self.size = self.block.nbytes

    def trimmed(self, count: int) -> UndoLog:
        """Returns the same entries in no more memory than they need, now that the device has counted them."""
        if count > _WORTH_TRIMMING * self.capacity:
            self.filled.value = count
            self.late_count = None
            return self
        log = UndoLog(self.rows, count, self.block.device, scratch)
        log.filled.value = count
        log.first_row = self.first_row
        log._numbers().copy_(self._numbers()[:count])
        for buffer in range(len(self.rows.row_layouts)):
            log._saved(buffer).copy_(self._saved(buffer)[:count])
        return log

    def _numbers(self) -> Tensor:
        return self.block[: self.capacity * ROW_NUMBER_BYTES].view(torch.int64)

    def _saved(self, buffer: int) -> Tensor:
        row_layout = self.rows.row_layouts[buffer]
        saved_bytes = self.block.narrow(
            0, log_starts(self.rows, self.capacity)[buffer], self.capacity * row_layout.size
        )
        return saved_bytes.view(row_layout.dtype).view(self.capacity, row_layout.width)

    def entries(self, buffer: int) -> tuple[Tensor, Tensor] | None:
        if buffer >= len(self.rows.row_layouts):
            return None
        late_count = self.late_count
        count = self.filled.value if late_count is None else late_count.wait()
        rows = self._numbers()[:count]
        saved = self._saved(buffer)[:count]
        if not len(rows) or rows.min() >= 0:
            return rows, saved
        used = rows >= 0
        return rows[used], saved[used]


def log_starts(rows: RowFormat, capacity: int) -> list[int]:
    """Returns the offset in bytes of each buffer's old rows in an `UndoLog`."""
    starts = []
    end = capacity * ROW_NUMBER_BYTES
    for row_layout in rows.row_layouts:
        end += -end % LOG_ALIGNMENT
        starts.append(end)
        end += capacity * row_layout.size
    return starts


class History:
    """Takes the logs of a change to a group's buffers. A log is added before its rows are written."""

    def add(self, log: Log) -> None:
        raise NotImplementedError

    def allocate(self, size: int, device: torch.device) -> Tensor:
        """Returns at least so many bytes for a log."""
        raise NotImplementedError

    def log_for(self, rows: RowFormat, entries: int, device: torch.device) -> UndoLog:
        """Returns a log that has been added, and has room for so many more entries."""
        log = UndoLog(rows, entries, device, self.allocate)
        self.add(log)
        return log

    def keep(self, buffers: Sequence[Tensor], chosen: range, rows: Tensor | range) -> None:
        """Logs what these rows of the chosen buffers hold now."""
        copies = {}
        for index in chosen:  # if the disk is full, a comprehension's frame would keep the buffers in the traceback
            copies[index] = self.copy_of_rows(buffers[index], rows)
        self.add(KeptRows(rows, copies))

    def copy_of_rows(self, buffer: Tensor, rows: Tensor | range) -> Tensor:
        width = buffer.shape[-1]
        size = len(rows) * width * buffer.itemsize
        if not size:
            return buffer.new_empty(len(rows), width)
        out = self.allocate(size, buffer.device)[:size].view(buffer.dtype).view(len(rows), width)
        if isinstance(rows, range):
            return out.copy_(buffer.view(-1, width)[rows.start : rows.stop])
        return torch.index_select(buffer.view(-1, width), 0, rows.to(buffer.device), out=out)


class MemberHistory(History):
    """Takes the logs of a change to one member of a stack."""

    def __init__(self, stack_history: History, first_row: int) -> None:
        self.stack_history = stack_history
        self.first_row = first_row

    def add(self, log: Log) -> None:
        log.first_row = self.first_row
        self.stack_history.add(log)

    def allocate(self, size: int, device: torch.device) -> Tensor:
        return self.stack_history.allocate(size, device)
