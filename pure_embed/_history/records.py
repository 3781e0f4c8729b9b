"""What an update leaves behind for the states before it, and how much memory that holds."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from pure_embed_kernels.call.backend import Keeper, Writer
from pure_embed_kernels.call.undo import UndoLog
from pure_embed_kernels.memory import scratch
from pure_embed_kernels.places import Place

_RECORD_BYTES = 1024  # the Python objects of a record and its snapshots
# The share of a group's bytes that the records against it may reach, at first and in a loop that keeps a few states.
_FIRST_SHARE = 0.25
_WINDOW_SHARE = 1.0
_FREE_BYTES = 64 << 10  # however small the group is
_SPILLED_FROM = 32 << 20  # bytes of records against a placed table, past which they go where that table is
_PAGE = 4096
_LEDGER = "pure_embed_ledger"


class SavedRows(NamedTuple):
    """A log of one buffer, made when time is turned back."""

    numbers: Tensor
    values: Tensor

    @property
    def size(self) -> int:
        return self.numbers.nbytes + self.values.nbytes

    def covers(self, buffer: int) -> bool:
        return True

    def entries(self, buffer: int) -> tuple[Tensor, Tensor]:
        return self


class KeptRows:
    """A log of some buffers, which torch fills at once. Its numbers may repeat, or be -1."""

    def __init__(self, numbers: Tensor | range, values: dict[int, Tensor]) -> None:
        """A buffer whose rows were zeros has no rows in `values`."""
        self.numbers = numbers
        self.values = values
        self.size = getattr(numbers, "nbytes", 0) + sum(each.nbytes for each in values.values())

    def covers(self, buffer: int) -> bool:
        return buffer in self.values

    def entries(self, buffer: int) -> tuple[Tensor, Tensor]:
        if isinstance(self.numbers, range):
            values = self.values[buffer]
            return torch.arange(self.numbers.start, self.numbers.stop, device=values.device), values
        used = self.numbers >= 0
        numbers, values = self.numbers[used], self.values[buffer]
        if not len(values):
            return numbers, values.new_zeros(len(numbers), values.shape[-1])
        return numbers, values if len(numbers) == len(values) else values[used.to(values.device)]


class Ledger:
    """Counts the bytes of the live records against some memory, and says when they have grown too large.

    It hears of a record's death through a built-in callback, as one in Python could swallow a Ctrl-C.
    """

    __slots__ = ("dead", "earlier", "has_lost_records", "place", "share", "sizes", "spare", "total", "uncounted")

    def __init__(self, place: Place | None = None) -> None:
        self.place = place  # of memory that is never copied, whose logs spill instead
        self.spare: Tensor | None = None  # what is left of the last file for those
        self.sizes: dict[weakref.ref[Record], int] = {}
        self.dead: list[weakref.ref[Record]] = []
        self.total = 0
        self.uncounted: list[tuple[weakref.ref[Record], int]] = []  # logs that await a device's count
        self.share = _FIRST_SHARE
        self.has_lost_records = False
        self.earlier: Ledger | None = None  # of the memory that this is a copy of

    def charge(self, record: Record, size: int) -> None:
        reference = weakref.ref(record, self.dead.append)
        self.sizes[reference] = self.sizes.get(reference, 0) + size
        self.total += size

    def live_bytes(self) -> int:
        """0 only if no snapshot depends on the memory."""
        while self.dead:
            self.total -= self.sizes.pop(self.dead.pop(), 0)
            self.has_lost_records = True
        if self.uncounted:
            self.uncounted = [(record, index) for record, index in self.uncounted if not _is_counted(record(), index)]
        return self.total

    def is_over_budget(self, table_bytes: int) -> bool:
        """Whether the next update should copy, so that memory stays bounded however long a state is held."""
        if self.live_bytes() < max(self.share * table_bytes, _FREE_BYTES) or self.place is not None:
            return False
        if self.share < _WINDOW_SHARE and self._serves_a_moving_window():
            self.share = _WINDOW_SHARE
            return self.is_over_budget(table_bytes)
        return True

    def is_spilling(self) -> bool:
        return self.place is not None and self.total > _SPILLED_FROM

    def allocate(self, size: int, device: torch.device) -> Tensor:
        """At least so many bytes for a log."""
        if self.place is None or self.place.folder is None or not self.is_spilling():
            self.spare = None
            return scratch(size, device)
        size += -size % _PAGE
        if self.spare is None or len(self.spare) < size:
            # Many logs share a file, as a process can map only some 65,000.
            self.spare = self.place.allocate([max(size, _SPILLED_FROM)], torch.uint8, written_in_order=True)
        block, self.spare = self.spare[:size], self.spare[size:]
        return block

    def _serves_a_moving_window(self) -> bool:
        """Whether the last copy was in vain, as in a loop that keeps its last few states.

        The states before that copy have begun to go, while all those after it are still held.
        """
        if self.earlier is None or self.has_lost_records:
            return False
        self.earlier.live_bytes()
        return self.earlier.has_lost_records

    def successor(self) -> Ledger:
        """For a copy of the memory."""
        self.earlier = None
        self.has_lost_records = False
        later = Ledger()
        later.share = self.share
        later.earlier = self
        return later


def _is_counted(record: Record | None, index: int) -> bool:
    """Trims a log that has outlived its step, once its device has said how much of it is used."""
    if record is None:
        return True
    log = record.logs[index]
    assert isinstance(log, UndoLog)
    counted = log.counted()
    if counted is None:
        return False
    if record.ledgers[0].is_spilling():
        counted.move_to_host()
    record.logs[index] = counted
    for ledger in record.ledgers:
        ledger.charge(record, counted.size - log.size)
    return True


def ledger_of(storage: UntypedStorage) -> Ledger | None:
    return getattr(storage, _LEDGER, None)


def set_ledger(storage: UntypedStorage, ledger: Ledger) -> None:
    """On the storage, because that stays when the memory changes hands, and its attributes are never pickled."""
    setattr(storage, _LEDGER, ledger)


class Record:
    """The old rows of one group's buffers, for one update or one `scan`. It lives as long as a snapshot needs it."""

    __slots__ = ("__weakref__", "ledgers", "logs", "replayed_bytes")

    def __init__(self, ledgers: Sequence[Ledger]) -> None:
        self.ledgers = ledgers
        self.logs: list[UndoLog | SavedRows | KeptRows] = []  # the oldest first
        self.replayed_bytes = 0  # the cost so far of moving the memory across this step, in either direction
        for ledger in ledgers:
            ledger.charge(self, _RECORD_BYTES)

    def add(self, log: UndoLog | SavedRows | KeptRows) -> None:
        self.logs.append(log)
        size = log.size
        for ledger in self.ledgers:
            ledger.charge(self, size)
        if type(log) is UndoLog and log.late_count is not None:
            self.ledgers[0].uncounted.append((weakref.ref(self), len(self.logs) - 1))

    def entries(self, buffer: int) -> list[tuple[Tensor, Tensor]]:
        """In the order in which they must be put back."""
        return [log.entries(buffer) for log in reversed(self.logs) if log.covers(buffer)]

    def new_log(self, writer: Writer, buffers: Sequence[Tensor], steps: int = 1) -> UndoLog:
        """For so many of this writer's steps. It is added."""
        ledger = self.ledgers[0]
        if ledger.place is None:
            log = UndoLog(writer.lines, steps * writer.capacity, buffers[0].device, writer.late_count)
        else:
            log = UndoLog(
                writer.lines, steps * writer.capacity, ledger.place.device, writer.late_count, ledger.allocate
            )
        self.add(log)
        return log

    def copy_of_rows(self, buffer: Tensor, numbers: Tensor | range) -> Tensor:
        """In memory that suits this record. Rows are numbered across the members of a stack."""
        shape, size = (len(numbers), buffer.shape[-1]), len(numbers) * buffer.shape[-1] * buffer.itemsize
        if not size:
            return buffer.new_empty(shape)
        out = self.ledgers[0].allocate(size, buffer.device)[:size].view(buffer.dtype).view(shape)
        if isinstance(numbers, range):
            return out.copy_(buffer.view(-1, shape[1])[numbers.start : numbers.stop])
        return torch.index_select(buffer.view(-1, shape[1]), 0, numbers.to(buffer.device), out=out)

    def keeper(self, all_buffers: Sequence[Tensor]) -> Keeper:
        def keep(buffers: range, rows: Tensor | range, *, are_zeros: bool = False) -> None:
            read = rows[:0] if are_zeros or not all_buffers[0].numel() else rows
            read = read if isinstance(read, range) else read.clamp(min=0)
            self.add(KeptRows(rows, {index: self.copy_of_rows(all_buffers[index], read) for index in buffers}))

        return keep


class Undo(NamedTuple):
    """What a snapshot is: a newer leaf, and the record of the rows in which it differs from that."""

    newer: Tensor
    record: Record
    buffer: int  # which of the record's
