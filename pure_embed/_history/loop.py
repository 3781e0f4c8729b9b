"""The history of a `scan`. Nobody sees its states but the first and the last, so the others need no record."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from pure_embed_kernels.call.backend import Writer
from pure_embed_kernels.call.undo import UndoLog

from . import handover
from .claims import Claim
from .handover import Access, Request

# A log is left once a step's rows might not fit in it, so with room for this many steps at most a quarter is wasted.
_STEPS_IN_A_LOG = 4


class LoopClaim(Claim):
    """A claim that lasts for all the steps of a loop.

    While `in_place` is false, steps hand buffers over as usual and are watched. Once a graph is known to drop the
    leaves that it updates, the loop sets `in_place` for it, and its updates write to the same tensors every time.
    """

    __slots__ = ("always_last_use", "in_place", "journals", "updated")

    def __init__(self) -> None:
        super().__init__()
        self.in_place = False
        self.journals: dict[int, _Journal] = {}  # by the `id` of a group's first buffer
        self.updated: list[Tensor] = []
        self.always_last_use = True

    def watch(self) -> None:
        """Before a step that may not write in place."""
        self.in_place = False
        self.journals.clear()
        self.always_last_use = True

    def release(self) -> None:
        super().release()
        self.watch()
        self.updated.clear()

    def dropped_what_it_updated(self, results: Iterable[object]) -> bool:
        """After a watched step: whether nothing in its results, or later in its graph, reads a leaf that it updated."""
        updated = set(map(id, self.updated))
        verdict = self.always_last_use and updated.isdisjoint(map(id, results))
        self.updated.clear()
        return verdict

    def write(self, request: Request, writer: Writer) -> Sequence[Tensor]:
        if self.in_place:
            journal = self.journals.get(id(request.leaves[0]))
            if journal is None or not journal.can_continue(request.leaves):
                journal = self._open_journal(request)
            journal.write(writer)
            return journal.buffers
        self.updated += request.leaves
        self.always_last_use &= all(access == Access.LAST_USE for access in request.access)
        buffers = handover.write(request, writer)
        self.leaves.update(map(id, buffers))
        return buffers

    def _open_journal(self, request: Request) -> _Journal:
        self.journals.pop(id(request.leaves[0]), None)
        journal = _Journal(handover.take_over(request))
        self.journals[id(journal.buffers[0])] = journal
        self.leaves.update(map(id, journal.buffers))
        return journal


class _Journal:
    """One record for all the steps that write in place to a group's buffers.

    A writer that `logs_rows_once` saves a row only the first time, so the record never outgrows the table.
    """

    def __init__(self, taken: handover.Taken) -> None:
        self.buffers, self.record = taken
        self.log: UndoLog | None = None  # the one that such a writer is filling
        self.logged_rows: Tensor | None = None
        self.is_bounded = True  # until another kind of writer has logged

    def can_continue(self, leaves: Sequence[Tensor]) -> bool:
        if not all(map(operator.is_, leaves, self.buffers)):
            return False
        return self.record is None or self.is_bounded or not handover.is_over_budget(self.record.ledgers, leaves)

    def write(self, writer: Writer) -> None:
        if writer.edit is not None:
            handover.make_edit(writer.edit, self.buffers, self.record)
            self.log = None  # logs are undone from the last to the first, so one from before the edit gets no more
            self.is_bounded = False
        writer.apply(self.buffers, self._log_for(writer))

    def _log_for(self, writer: Writer) -> UndoLog | None:
        if self.record is None:
            return None
        if not writer.logs_rows_once:
            self.is_bounded = False
            return self.record.new_log(writer, self.buffers)
        if self.log is None or self.log.filled.value + writer.capacity > self.log.capacity:
            if self.logged_rows is None:
                self.logged_rows = self._unmarked_rows()
            log = self.record.new_log(writer, self.buffers, steps=_STEPS_IN_A_LOG if writer.edit is None else 1)
            log.logged_rows = self.logged_rows
            self.log = log
        return self.log

    def _unmarked_rows(self) -> Tensor:
        # NumPy's zeros are pages that cost nothing until they are touched, so this does not cost O(table).
        return torch.from_numpy(np.zeros(math.prod(self.buffers[0].shape[:-1]), np.uint8))
