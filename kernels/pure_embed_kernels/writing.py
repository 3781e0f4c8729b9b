"""Writes rows outside an update's kernel. Whatever sets, moves or removes rows of a state does it here.

The old lines go to the history first, and the index of a keyed table follows its keys.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import back_ends
from .call.group_state import KEYS, LAST_CHANGED, GroupState, Lines
from .call.keying import LINE_WORDS
from .call.layout import Group, TableLayout
from .call.undo import History
from .places import rows_at, set_rows
from .reference.index import empty_chains, head_words, link, rows_of_chains

# A kernel links a key far more quickly than torch mends a chain. So once this part of a table's keys go, it links all.
_SHARE_MENDED = 64


class RowChange(NamedTuple):
    """New lines for some distinct rows of one table. The buffers that `lines` leaves out stay as they are there."""

    table: TableLayout
    rows: Tensor  # counted from the table's first
    lines: Lines
    # A keyed table's number of keys. They matter only if `lines` has keys. Rows that lose theirs become zeros.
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
        places = ids.new_zeros(self.stored - self.left).index_copy_(0, self.movers - self.left, self.holes)
        (moving,) = ((ids >= self.left) & (ids < self.stored)).nonzero(as_tuple=True)
        ids[moving] = places[ids[moving] - self.left]

    def as_change(self, table: TableLayout, state: GroupState, next_step: Tensor) -> RowChange:
        """A delta names rows by number, so a row that moves counts as changed."""
        lines = {kind: rows_at(buffer, table.first_row + self.movers) for kind, buffer in state.items()}
        if LAST_CHANGED in lines:
            lines[LAST_CHANGED] = next_step.expand(len(self.movers), 1)
        return RowChange(table, self.holes, lines, stored_before=self.stored, stored_after=self.left)


def write_rows(group: Group, buffers: Sequence[Tensor], change: RowChange, history: History | None) -> None:
    """Takes buffers that the caller may write to. Their writes do not count as torch's, as a kernel's do not."""
    state = group.named([buffer.data for buffer in buffers])
    rows, vacated = change.table.first_row + change.rows, change.vacated
    if history is not None:
        history.keep(buffers, range(len(state.row_buffers)), rows)
    if history is not None and vacated:
        history.keep(buffers, range(len(state.row_buffers)), vacated)
    for kind, buffer in state.row_buffers.items():
        if kind in change.lines:
            set_rows(buffer, rows, change.lines[kind])
        buffer[vacated.start : vacated.stop] = 0
    if KEYS in change.lines:
        _write_keys(state, change, history)


def _write_keys(state: GroupState, change: RowChange, history: History | None) -> None:
    index, table = state.index, change.table
    rows = table.first_row + change.rows
    keys = change.lines[KEYS][:, 0].to(index.device, torch.int64)
    had_key = change.rows < change.stored_before
    has_other_key = ~had_key | (index[rows, 0] != keys)
    rows, keys, had_key = rows[has_other_key], keys[has_other_key], had_key[has_other_key]
    vacated = torch.arange(change.vacated.start, change.vacated.stop, device=rows.device)
    leaving = torch.cat([rows[had_key], vacated])
    if not len(leaving):
        _link_new_keys(state, table, rows, keys, history)
    elif len(leaving) > table.rows // _SHARE_MENDED:
        _link_whole_table(state, change, rows, keys, history)
    else:
        _mend_chains(state, table, leaving, rows, keys, history)


def _link_new_keys(state: GroupState, table: TableLayout, rows: Tensor, keys: Tensor, history: History | None) -> None:
    spans = keys.new_tensor([table.first_row, table.rows]).expand(len(keys), 2)
    _keep_index(state, torch.cat([rows, head_words(spans, keys) // LINE_WORDS]), history)
    link(state.index, spans, rows, keys)


def _link_whole_table(
    state: GroupState, change: RowChange, rows: Tensor, keys: Tensor, history: History | None
) -> None:
    first, end = change.table.first_row, change.table.first_row + change.table.rows
    _keep_index(state, range(first, end), history)
    state.index[rows, 0] = keys
    state.index[change.vacated.start : change.vacated.stop, 0] = 0
    back_ends.key_kernels(state.index.device).relink(state.index[first:end], change.stored_after)


def _mend_chains(
    state: GroupState, table: TableLayout, leaving: Tensor, rows: Tensor, keys: Tensor, history: History | None
) -> None:
    """The rows `leaving` lose their keys, and `rows` get `keys`. A chain is in order of row, so it is made anew."""
    index, span = state.index, keys.new_tensor([table.first_row, table.rows])
    heads = head_words(span, torch.cat([index[leaving, 0], keys])).unique()
    chained = rows_of_chains(index, table.first_row, heads)
    _keep_index(state, torch.cat([chained, rows, heads // LINE_WORDS]), history)
    staying = chained[~torch.isin(chained, leaving)]
    all_rows, order = torch.cat([staying, rows]).sort()
    all_keys = torch.cat([index[staying, 0], keys])[order]
    empty_chains(index, heads, chained)
    link(index, span.expand(len(all_rows), 2), all_rows, all_keys)


def _keep_index(state: GroupState, lines: Tensor | range, history: History | None) -> None:
    if history is not None:
        position = list(state).index(KEYS)
        history.keep(list(state.values()), range(position, position + 1), lines)
