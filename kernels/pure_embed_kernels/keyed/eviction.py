"""Drops a table's least recently updated keys. That reads the whole table's stamps and index, so it drops many."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..call.backend import Keeper, KeyKernels
from ..call.layout import TableLayout
from ..places import rows_at, set_rows
from .ordering import kth_least

SHARE_EVICTED = 16  # this part of the room goes at a time, or more if one batch needs it
_NEVER = torch.iinfo(torch.int64).max


class Eviction(NamedTuple):
    """The last keys move into the holes, so that the keys fill the first rows again. Rows are those of one table."""

    table: TableLayout
    stored: int
    left: int
    holes: Tensor
    movers: Tensor

    def renumber(self, ids: Tensor) -> None:
        """Changes translated ids to the rows that they are moving to."""
        places = ids.new_zeros(self.stored - self.left).index_copy_(0, self.movers - self.left, self.holes)
        (moving,) = ((ids >= self.left) & (ids < self.stored)).nonzero(as_tuple=True)
        ids[moving] = places[ids[moving] - self.left]

    def write(self, buffers: Sequence[Tensor], keep: Keeper, kernels: KeyKernels) -> None:
        first, room = self.table.first_row, self.table.rows
        keep(range(len(buffers) - 1), first + self.holes)
        keep(range(len(buffers) - 1), range(first + self.left, first + self.stored))
        keep(range(len(buffers) - 1, len(buffers)), range(first, first + room))
        for buffer in buffers:
            own = buffer[first : first + room]
            set_rows(own, self.holes, rows_at(own, self.movers))
            own[self.left : self.stored] = 0
        kernels.relink(buffers[-1][first : first + room], self.left)


def plan_eviction(
    table: TableLayout, used: Tensor, keys: Tensor, spared: Tensor, least: int, most: int
) -> Eviction | None:
    """Of the stored `keys`, as many as `most` go, but not those in the rows `spared`. None if `least` cannot."""
    stamps = used.clamp(max=_NEVER - 1).index_fill_(0, spared, _NEVER)
    count = max(least, most)
    if count + len(spared) > len(keys):
        count = min(count, int((stamps != _NEVER).sum()))
    if count < least:
        return None
    last = kth_least(stamps, count)
    (rows,) = (stamps <= last).nonzero(as_tuple=True)
    goes = stamps[rows] < last
    tied = keys[rows[~goes]]
    goes[~goes] = tied <= kth_least(tied, count - int(goes.sum()))
    rows, left = rows[goes], len(keys) - count
    holes = rows[rows < left]
    stays = rows.new_ones(count, dtype=torch.bool).index_fill_(0, rows[len(holes) :] - left, False)
    movers = left + stays.nonzero()[:, 0]
    return Eviction(table, len(keys), left, holes[: len(movers)], movers)  # there are more only if keys repeat
