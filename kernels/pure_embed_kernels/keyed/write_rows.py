"""Writes rows outside an update's kernel. Whatever sets, moves or removes rows of a state does it here.

The old values go to the history first, and the index of a keyed table follows its keys.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import devices
from ..call.key_kernels import KeyChange
from ..call.layout import Group, TableLayout
from ..call.named_buffers import KEYS, LAST_CHANGED, GroupState, RowValues
from ..call.undo_log import History
from ..memory.placement import rows_at, set_rows


class RowChange(NamedTuple):
    """New values for some distinct rows of one table. The buffers that `values` leaves out stay as they are there."""

    table: TableLayout
    rows: Tensor  # counted from the table's first
    values: RowValues
    # A keyed table's number of keys. They matter only if `values` has keys. Rows that lose theirs become zeros.
    stored_before: int = 0
    stored_after: int = 0

    @property
    def vacated(self) -> range:
        """The rows of the group that lose their keys."""
        first = self.table.first_row
        return range(first + self.stored_after, first + max(self.stored_before, self.stored_after))


class Moves(NamedTuple):
    """The last keys move into the holes, so that the keys fill the first rows again. Rows are those of one table."""

    stored: int
    left: int
    holes: Tensor
    movers: Tensor

    @staticmethod
    def without(rows: Tensor, stored: int) -> Moves:
        """Returns the moves that take out the keys of these distinct rows, which ascend."""
        left = stored - len(rows)
        holes = rows[rows < left]
        stays = rows.new_ones(len(rows), dtype=torch.bool).index_fill_(0, rows[len(holes) :] - left, False)
        return Moves(stored, left, holes, movers=left + stays.nonzero()[:, 0])

    def renumber(self, ids: Tensor) -> None:
        """Changes translated ids to the rows that they are moving to."""
        destinations = ids.new_zeros(self.stored - self.left).index_copy_(0, self.movers - self.left, self.holes)
        (moving,) = ((ids >= self.left) & (ids < self.stored)).nonzero(as_tuple=True)
        ids[moving] = destinations[ids[moving] - self.left]

    def as_change(self, table: TableLayout, state: GroupState, next_step: Tensor) -> RowChange:
        """A delta names rows by number, so a row that moves counts as changed."""
        values = {buffer_name: rows_at(buffer, table.first_row + self.movers) for buffer_name, buffer in state.items()}
        if LAST_CHANGED in values:
            values[LAST_CHANGED] = next_step.expand(len(self.movers), 1)
        return RowChange(table, self.holes, values, stored_before=self.stored, stored_after=self.left)


def write_rows(group: Group, buffers: Sequence[Tensor], change: RowChange, history: History | None) -> None:
    """Applies `change` to buffers that the caller may write to. Like a kernel, it leaves their version counters."""
    state = group.named([buffer.data for buffer in buffers])
    rows, vacated = change.table.first_row + change.rows, change.vacated
    if history is not None:
        history.keep(buffers, range(len(state.row_buffers)), rows)
    if history is not None and vacated:
        history.keep(buffers, range(len(state.row_buffers)), vacated)
    for buffer_name, buffer in state.row_buffers.items():
        if buffer_name in change.values:
            set_rows(buffer, rows, change.values[buffer_name])
        buffer[vacated.start : vacated.stop] = 0
    if KEYS in change.values:
        _write_keys(state, change, history)


def _write_keys(state: GroupState, change: RowChange, history: History | None) -> None:
    table, rows = change.table, change.rows
    index = state.index.narrow(0, table.first_row, table.rows)
    keys = change.values[KEYS][:, 0].to(index.device, torch.int64)
    had_key = rows < change.stored_before
    (changing,) = (~had_key | (index[:, 0].index_select(0, rows) != keys)).nonzero(as_tuple=True)
    rows, keys, had_key = (tensor.index_select(0, changing) for tensor in (rows, keys, had_key))
    vacated = torch.arange(len(change.vacated), device=rows.device) + change.stored_after
    buffer_index = list(state).index(KEYS)

    def keep(index_rows: Tensor) -> None:
        if history is not None:
            history.keep(list(state.values()), range(buffer_index, buffer_index + 1), table.first_row + index_rows)

    devices.key_kernels(index.device).mend(index, KeyChange(torch.cat([rows[had_key], vacated]), rows, keys), keep)
