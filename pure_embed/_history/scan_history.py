"""Lets the steps of a `scan` write in place. Only its first and last states are seen, so one record serves all."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pure_embed_kernels.call.backend import PreparedUpdate
from pure_embed_kernels.call.layout import Layout
from pure_embed_kernels.call.row_format import RowFormat
from pure_embed_kernels.call.undo_log import History, Log, UndoLog

from . import take_or_copy
from .running_calls import RunningCall
from .take_or_copy import Access, Request
from .undo_store import Record, find_store, locks_of

# Returns an update's changes and its new counters. The counters are None if the graph has made them itself.
Prepare: TypeAlias = Callable[[], tuple[list[PreparedUpdate], Any]]

# A new log starts once a step's rows might not fit in the last. With room for four steps, at most a quarter is wasted.
_STEPS_IN_A_LOG = 4


class Loop(RunningCall):
    """A call that lasts for all the steps of a `scan`.

    While `in_place` is false, steps hand buffers over as usual and are watched. Once a graph is known to drop the
    leaves that it updates, the `scan` sets `in_place` for it, and its updates write to the same tensors every time.
    """

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.read: set[int] = set()
        self.in_place = False
        self.owned: dict[int, OwnedBuffers] = {}  # by the `id` of a group's first buffer
        self.registered: set[int] = set()  # the keys that this loop has added to `owned_by_loops`
        self.updated: list[Tensor] = []
        self.always_last_use = True

    def leaves(self) -> Collection[int]:
        return self.read

    def watch(self) -> None:
        """Stops writing in place, and starts to observe which leaves the next step updates."""
        self.in_place = False
        self.owned.clear()
        self._unregister()
        self.updated.clear()
        self.always_last_use = True

    def _unregister(self) -> None:
        for buffer_id in self.registered:
            owned_by_loops.pop(buffer_id, None)
        self.registered.clear()

    def dropped_what_it_updated(self, results: Iterable[object]) -> bool:
        """Returns whether the watched step neither returned a leaf that it updated, nor read one afterwards."""
        updated = set(map(id, self.updated))
        self.updated.clear()
        return self.always_last_use and updated.isdisjoint(map(id, results))

    def register_update(self, layout: Layout, buffers: list[Tensor]) -> None:
        """Registers these buffers in `owned_by_loops`, so that their next update skips the hand-over."""
        if buffers and id(buffers[0]) in self.owned:
            groups = [self.owned[id(buffers[span.start])] for span in layout.buffer_spans]
            self.registered.add(id(buffers[0]))
            owned_by_loops[id(buffers[0])] = OwnedUpdate(buffers, groups)

    def take_over(self, request: Request) -> tuple[list[Tensor], History | None]:
        if not self.in_place:
            self.updated += request.leaves
            self.always_last_use &= all(access == Access.LAST_USE for access in request.access)
            buffers, record = take_or_copy.take_over(request)
            self.read.update(map(id, buffers))
            return buffers, record
        if Access.COPY in request.access:  # this update is in a branch that the watched step did not take
            return take_or_copy.take_over(request)
        owned = self.owned.pop(id(request.leaves[0]), None)
        if owned is None or not owned.can_continue(request.leaves):
            del owned  # or its record would still count against the store's budget
            self._unregister()
            owned = OwnedBuffers(*take_or_copy.take_over(request), when_too_large=self._unregister)
        self.owned[id(owned.buffers[0])] = owned
        self.read.update(map(id, owned.buffers))
        return owned.buffers, owned.history


class OwnedBuffers:
    """One group's buffers, to which the steps of a loop write in place."""

    def __init__(self, buffers: list[Tensor], record: Record | None, when_too_large: Callable[[], None]) -> None:
        self.buffers = buffers
        self.history = None if record is None else LoopHistory(record, buffers, when_too_large)
        if record is None and (store := find_store(buffers[0])):
            # The copy was made for the first state alone, so it is no sign of a loop that keeps several states.
            store.earlier = None

    def can_continue(self, leaves: Sequence[Tensor]) -> bool:
        if any(leaf is not buffer for leaf, buffer in zip(leaves, self.buffers, strict=False)):
            return False
        return self.history is None or self.history.is_bounded or not self.history.is_over_budget()


class OwnedUpdate:
    """An update of buffers that a loop owns. Its locks keep readers of the first state from half-written tables."""

    def __init__(self, buffers: list[Tensor], groups: Sequence[OwnedBuffers]) -> None:
        self.identities = list(map(id, buffers))
        self.targets = [(group.buffers, group.history) for group in groups]
        self.locks = list(locks_of(group.history.record.store for group in groups if group.history))

    def update(self, prepare: Prepare, buffers: Sequence[Tensor]) -> list[Tensor] | None:
        """Returns the buffers and the new counters, or None, having done nothing, if it was made for other buffers."""
        if list(map(id, buffers)) != self.identities:
            return None
        changes, new_counters = prepare()
        for change, target in zip(changes, self.targets):  # noqa: B905
            change.write(*target)
        return [*buffers, new_counters]


# The key is the `id` of an update's first buffer. No other call can match it, as only the loop can see that buffer.
owned_by_loops: dict[int, OwnedUpdate] = {}


class LoopHistory(History):
    """One record for many steps. The CPU kernel logs a row only the first time, so it never outgrows the table."""

    def __init__(self, record: Record, buffers: Sequence[Tensor], when_too_large: Callable[[], None]) -> None:
        self.record = record
        self.buffers = buffers
        self.when_too_large = when_too_large
        self.log: UndoLog | None = None  # the one that the kernel is filling
        self.logged_rows: Tensor | None = None
        self.logged = 0  # the number of rows in the logs before `log`
        self.is_bounded = True  # whether each row is logged at most once, which `add` ends

    def is_over_budget(self) -> bool:
        return self.record.store.is_over_budget(self.buffers)

    def allocate(self, size: int, device: torch.device) -> Tensor:
        return self.record.allocate(size, device)

    def add(self, log: Log) -> None:
        self.record.add(log)
        self.log = None  # logs are undone from the last to the first, so an earlier one may take no more rows
        self.is_bounded = False
        if self.is_over_budget():
            self.when_too_large()

    def log_for(self, row_format: RowFormat, entries: int, device: torch.device) -> UndoLog:
        log = self.log
        if log is not None and log.filled.value + entries <= log.capacity:
            return log
        if self.logged_rows is None:
            # NumPy's zeros are pages that cost nothing until they are touched, so this does not cost O(table).
            self.logged_rows = torch.from_numpy(np.zeros(math.prod(self.buffers[0].shape[:-1]), np.uint8))
        if self.is_bounded:
            # Native steps return to Python when a log is full, so each log holds as many rows as all before it.
            self.logged += 0 if log is None else log.filled.value
            unlogged = len(self.logged_rows) - self.logged
            entries = max(_STEPS_IN_A_LOG * entries, min(self.logged, unlogged + entries))
        log = self.record.log_for(row_format, entries, device)
        log.logged_rows = self.logged_rows
        self.log = log
        return log
