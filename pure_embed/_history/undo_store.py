"""Keeps what stays with a group's memory from state to state: a lock, the undo records against it, and its place.

The lock is held while a leaf changes hands, and until its rows are written. So a plain leaf is never half written, and
only the reader of a snapshot may have to wait.
"""

from __future__ import annotations

import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.call.undo_log import History, Log, UndoLog
from pure_embed_kernels.memory.allocation import scratch
from pure_embed_kernels.memory.placement import Place, place_of

from .._base.locking import with_locks

R = TypeVar("R")

_RECORD_BYTES = 1024  # the Python objects of a record and its snapshots
# The share of a group's bytes that the records against it may reach, at first and in a loop that keeps a few states.
_FIRST_SHARE = 0.25
_WINDOW_SHARE = 1.0
_FREE_BYTES = 64 << 10  # the least budget, however small the group is
_SPILLED_FROM = 32 << 20  # once a placed table's records have this many bytes, new logs go to its place too
_PAGE = 4096
# A snapshot has its store as an attribute. A plain leaf has it on its storage, whose attributes are never pickled.
_STORE = "store"
_STORE_OF_STORAGE = "pure_embed_store"
_store_of_storage = operator.attrgetter(_STORE_OF_STORAGE)

_all_stores: dict[int, weakref.ref[Store]] = {}
_held_for_fork: list[Store] = []


class Store:
    """The lock of one group's memory, and the size of the live records against it.

    A dead record leaves `sizes` through a built-in callback, because a callback in Python could swallow a Ctrl-C.
    """

    def __init__(self, place: Place | None) -> None:
        self.lock = threading.RLock()
        self.place = place
        self.spare: Tensor | None = None  # what is left of the last file for logs
        self.sizes: dict[weakref.ref[Record], int] = {}  # the bytes of each live record
        self.total = 0  # the sum of `sizes`, plus the records that have died since `live_bytes` was called
        self.budget = 0.0  # the bytes that records may reach, as `is_over_budget` last worked them out
        self.uncounted: list[tuple[weakref.ref[Record], int]] = []  # logs that await a device's count
        self.share = _FIRST_SHARE
        self.is_served = False  # whether the state is frozen, so that its readers are short lookups, worth waiting for
        self.has_lost_records = False
        self.earlier: Store | None = None  # the store of the memory that this memory was copied from
        _all_stores[id(self)] = weakref.ref(self, functools.partial(_all_stores.pop, id(self)))

    def live_bytes(self) -> int:
        if self.uncounted:
            self.uncounted = [(record, index) for record, index in self.uncounted if not _is_counted(record(), index)]
        live = sum(self.sizes.values())
        self.has_lost_records |= live < self.total
        self.total = live
        return live

    def is_over_budget(self, leaves: Sequence[Tensor]) -> bool:
        """Returns whether the next update should copy, so that memory stays bounded however long a state is held."""
        if self.total < self.budget:
            return False
        self.budget = max(_FREE_BYTES, self.share * sum(leaf.nbytes for leaf in leaves))
        if self.live_bytes() < self.budget:
            return False
        if self.share < _WINDOW_SHARE and self._serves_a_moving_window():
            self.share = _WINDOW_SHARE
            return self.is_over_budget(leaves)
        return True

    def _serves_a_moving_window(self) -> bool:
        """Returns whether the last copy was in vain, as in a loop that keeps its last few states.

        The states before that copy have begun to go, while all those after it are still held.
        """
        if self.earlier is None or self.has_lost_records:
            return False
        self.earlier.live_bytes()
        return self.earlier.has_lost_records

    def successor(self) -> Store:
        """Returns the store for a copy of the memory, on which no older state depends."""
        self.earlier = None
        self.has_lost_records = False
        later = Store(self.place)
        later.share = self.share
        later.earlier = self
        return later

    def is_spilling(self) -> bool:
        return self.place is not None and self.total > _SPILLED_FROM and sum(self.sizes.values()) > _SPILLED_FROM

    def allocate_log(self, size: int, device: torch.device) -> Tensor:
        """Returns at least `size` bytes for a log against a placed table."""
        if self.place is None or self.place.folder is None or not self.is_spilling():
            self.spare = None
            return scratch(size, device)
        size += -size % _PAGE
        if self.spare is None or len(self.spare) < size:
            # Many logs share a file, as a process can map only some 65,000.
            self.spare = self.place.allocate([max(size, _SPILLED_FROM)], torch.uint8, written_in_order=True)
        block, self.spare = self.spare[:size], self.spare[size:]
        return block


class Record(History):
    """The old rows of one group's buffers, for one update or one `scan`. It lives as long as a snapshot needs it."""

    replayed_bytes = 0  # the cost so far of moving the memory across this step, in either direction
    allocate = staticmethod(scratch)

    def __init__(self, store: Store) -> None:
        self.store = store
        self.logs: list[Log] = []  # the oldest first
        if store.place is not None:
            self.allocate = store.allocate_log  # type: ignore[assignment]
        # It is one statement, so that no Ctrl-C leaves a callback with nothing to take out.
        store.sizes[reference := weakref.ref(self, store.sizes.pop)] = _RECORD_BYTES
        self.reference = reference
        store.total += _RECORD_BYTES

    def add(self, log: Log) -> None:
        self.logs.append(log)
        self.store.total += log.size
        self.store.sizes[self.reference] += log.size
        if log.late_count is not None:
            self.store.uncounted.append((self.reference, len(self.logs) - 1))

    def entries(self, buffer: int) -> list[tuple[Tensor, Tensor]]:
        """Returns row numbers and old values, in the order in which they must be put back."""
        found = []
        for log in reversed(self.logs):
            if entries := log.entries(buffer):
                rows, values = entries
                found.append((rows + log.first_row if log.first_row else rows, values))
        return found


class RedoRecord(Record):
    """The record that rewinding makes. It replaces one of the same size, so it may use memory if the disk is full."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        # A method of the record would make a cycle, and its rows would count as held until Python collected that.
        self.allocate = functools.partial(_allocate_log_anywhere, store)


def _allocate_log_anywhere(store: Store, size: int, device: torch.device) -> Tensor:
    try:
        return store.allocate_log(size, device)
    except OSError:
        return scratch(size, device)


def _is_counted(record: Record | None, index: int) -> bool:
    """Trims a log once its device has reported how much of it is used. Returns False while it still has to wait."""
    if record is None:
        return True
    log = record.logs[index]
    assert isinstance(log, UndoLog) and log.late_count is not None
    count = log.late_count.poll()
    if count is None:
        return False
    store, size = record.store, log.size
    log = record.logs[index] = log.trimmed(count)
    if store.place is not None and store.is_spilling():
        log.block = log.block.cpu()
    store.total += log.size - size
    store.sizes[record.reference] += log.size - size
    return True


def find_store(leaf: Tensor) -> Store | None:
    """Returns the leaf's store, which it gets at its first update and keeps as it turns into a snapshot and back."""
    # If another thread swaps the leaf between two of these reads, the next one finds the store.
    return (
        Tensor.untyped_storage(leaf).__dict__.get(_STORE_OF_STORAGE)
        or leaf.__dict__.get(_STORE)
        or Tensor.untyped_storage(leaf).__dict__.get(_STORE_OF_STORAGE)
    )


def stores_of_plain(leaves: Sequence[Tensor]) -> list[Store] | None:
    """Does `find_store` for each leaf, more quickly. It returns None if one is a snapshot, or has no store yet."""
    try:
        return list(map(_store_of_storage, map(Tensor.untyped_storage, leaves)))
    except AttributeError:
        return None


def set_store(leaf: Tensor, store: Store) -> None:
    """Gives a plain leaf this store, unless it already has one."""
    Tensor.untyped_storage(leaf).__dict__.setdefault(_STORE_OF_STORAGE, store)


def cache_of_memory(tensor: Tensor) -> dict[Hashable, Any]:
    """Returns a dict that stays with a plain tensor's memory from step to step, and is cleared if that is rewound."""
    return tensor.untyped_storage().__dict__.setdefault("pure_embed_cache", {})


def stores_of_group(leaves: Sequence[Tensor]) -> set[Store]:
    """Returns the leaves' stores: one, unless they come from several states. A leaf without one joins the others."""
    while None in (stores := set(map(find_store, leaves))):
        store = next(filter(None, map(find_store, leaves)), None) or Store(place_of(leaves[0]))
        for leaf in leaves:
            if find_store(leaf) is None:
                set_store(leaf, store)
    return stores  # type: ignore[return-value]


_lock_of = operator.attrgetter("lock")


def locks_of(stores: Iterable[Store]) -> Iterable[object]:
    """Returns the stores' locks in a fixed order, so that two threads that take several cannot deadlock."""
    return map(_lock_of, sorted({*stores}, key=id))


def holding(leaves: Sequence[Tensor], work: Callable[..., R], *arguments: object) -> R:
    """Returns `work(*arguments)`, under the locks that the leaves have."""
    return with_locks(locks_of(filter(None, map(find_store, leaves))), work, *arguments)


def _before_fork() -> None:
    """Takes all locks, because a child process must not start with an update half done."""
    for _, reference in sorted(_all_stores.copy().items()):
        store = reference()
        if store is not None:
            store.lock.acquire()
            _held_for_fork.append(store)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
