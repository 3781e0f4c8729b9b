"""What an update leaves behind for the states before it, and how much memory that holds."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, UntypedStorage

# Held while a leaf changes hands, and until its rows are written.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK._at_fork_reinit)  # type: ignore[attr-defined]

_RECORD_BYTES = 1024  # the Python objects of a record and its snapshots
_LEDGER = "pure_embed_ledger"


class Log(Protocol):
    @property
    def size(self) -> int:
        """In bytes."""

    def entries(self, buffer: int) -> tuple[Tensor, Tensor]:
        """The numbers of some rows, and what a buffer held in them."""


class SavedRows(NamedTuple):
    """A log of one buffer, made when time is turned back."""

    numbers: Tensor
    values: Tensor

    @property
    def size(self) -> int:
        return self.numbers.nbytes + self.values.nbytes

    def entries(self, buffer: int) -> tuple[Tensor, Tensor]:
        return self


class Ledger:
    """Counts the bytes of the live records against some memory.

    It hears of a record's death through a built-in callback, as one in Python could swallow a Ctrl-C.
    """

    __slots__ = ("dead", "sizes", "total")

    def __init__(self) -> None:
        self.sizes: dict[weakref.ref[Record], int] = {}
        self.dead: list[weakref.ref[Record]] = []
        self.total = 0

    def charge(self, record: Record, size: int) -> None:
        reference = weakref.ref(record, self.dead.append)
        self.sizes[reference] = self.sizes.get(reference, 0) + size
        self.total += size

    def live_bytes(self) -> int:
        """0 only if no snapshot depends on the memory."""
        while self.dead:
            self.total -= self.sizes.pop(self.dead.pop(), 0)
        return self.total


def ledger_of(storage: UntypedStorage) -> Ledger | None:
    return getattr(storage, _LEDGER, None)


def set_ledger(storage: UntypedStorage, ledger: Ledger) -> None:
    """On the storage, because that stays when the memory changes hands, and its attributes are never pickled."""
    setattr(storage, _LEDGER, ledger)


class Record:
    """The old rows of one group's buffers, for one update or one `scan`. It lives as long as a snapshot needs it."""

    __slots__ = ("__weakref__", "ledgers", "logs")

    def __init__(self, ledgers: Sequence[Ledger]) -> None:
        self.ledgers = ledgers
        self.logs: list[Log] = []  # the oldest first
        for ledger in ledgers:
            ledger.charge(self, _RECORD_BYTES)

    def add(self, log: Log) -> None:
        self.logs.append(log)
        for ledger in self.ledgers:
            ledger.charge(self, log.size)

    def entries(self, buffer: int) -> list[tuple[Tensor, Tensor]]:
        """In the order in which they must be put back."""
        return [log.entries(buffer) for log in reversed(self.logs)]


class Undo(NamedTuple):
    """What a snapshot is: a newer leaf, and the record of the rows in which it differs from that."""

    newer: Tensor
    record: Record
    buffer: int  # which of the record's
