"""Gives rows to an update's new keys, for one member: in the order of the keys, after those that are stored.

A full table first drops its least recently updated keys. Choosing those reads all of its stamps, so it drops many.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..call.capacity import read_fill
from ..call.counters import STEP
from ..call.header import HEADER_WIDTH, VALUES, read_header
from ..call.key_index import EVICTED, STORED, Shortage, TableFull
from ..call.key_kernels import Found, KeyKernels
from ..call.layout import Group, TableLayout
from ..call.operands import Operands
from ..call.row_format import USED
from ..call.undo_log import History
from ..memory.placement import read_ahead
from ..reference.ordering import kth_least
from .write_rows import Moves, write_rows

_EVICTION_DIVISOR = 16  # the capacity over this is evicted at a time, or more if one batch needs it
_NEVER = torch.iinfo(torch.int64).max


class Admission:
    """Gives rows to new keys, and evicts or raises if a table is full.

    Making it changes only the translated ids and the key counts in `new_counters`. `write` changes the buffers.
    """

    __slots__ = ("admitted", "evictions", "new")

    def __init__(
        self,
        keys: KeyKernels,
        found: Found,
        where: Tensor | None,
        new_counters: Tensor,
        counters: Tensor,
        hyper: Tensor,
        buffers: Sequence[Tensor],
    ) -> None:
        self.admitted = admitted = keys.admit(found, counters, hyper, where, new_counters)
        self.evictions: Sequence[Eviction] = ()
        if not admitted.is_known_to_fit:
            call = Operands(keys.group, (), buffers, counters, hyper, found.ids)
            self.evictions = make_space(call, admitted.counts(), new_counters)
        self.new = admitted.number(keys.group.named(buffers).index, found.ids, new_counters)

    def write(self, buffers: Sequence[Tensor], history: History | None) -> None:
        for eviction in self.evictions:
            eviction.write(buffers, history)
        if history is not None:
            history.add(self.new)
        self.admitted.store(buffers, self.new)


class Eviction(NamedTuple):
    group: Group
    table: TableLayout
    moves: Moves
    step: Tensor

    def write(self, buffers: Sequence[Tensor], history: History | None) -> None:
        change = self.moves.as_change(self.table, self.group.named(buffers), self.step)
        write_rows(self.group, buffers, change, history)


def make_space(call: Operands, arriving: list[int], new_counters: Tensor) -> list[Eviction]:
    """Returns the evictions of the tables that are full, or raises if those do not evict.

    It renumbers the ids of `call`, which are translated, and counts the evicted keys in `new_counters`.
    """
    group = call.group
    assert group.keying is not None
    stored = read_fill(group, call.counters).most_stored
    needed = {table_index: stored[table_index] + count for table_index, count in enumerate(arriving)}
    full = {table_index: count for table_index, count in needed.items() if count > group.tables[table_index].rows}
    if full and USED not in group.rows.buffers:
        raise _table_full(group, full)
    evictions = []
    for table_index, count in full.items():
        moves = _moves_for(call, table_index, stored[table_index], count)
        evictions.append(Eviction(group, group.tables[table_index], moves, call.counters[STEP] + 1))
        new_counters[group.keying.counts_at[table_index] + STORED] = moves.left
        new_counters[group.keying.counts_at[table_index] + EVICTED] += moves.stored - moves.left
    return evictions


def _moves_for(call: Operands, table_index: int, stored: int, needed: int) -> Moves:
    """Chooses the keys that a full table evicts, and renumbers the call's ids for the rows that then move."""
    group, table = call.group, call.group.tables[table_index]
    features = [index for index, feature in enumerate(group.features) if feature.table == table_index]
    starts = read_header(call.ids, len(group.features))[VALUES::HEADER_WIDTH]
    table_ids = call.ids[starts[features[0]] : starts[features[-1] + 1]]
    in_use = slice(table.first_row, table.first_row + stored)
    state = group.named(call.buffers)
    moves = _oldest_out(
        used=read_ahead(state.last_used[in_use, 0]),
        keys=read_ahead(state.index[in_use, 0]),
        spared=table_ids[(table_ids >= 0) & (table_ids < stored)],
        least=needed - table.rows,
        most=table.rows // _EVICTION_DIVISOR,
    )
    if moves is None:
        raise ValueError(
            f"Table {table.name!r} has room for {table.rows:,} keys, and this one update has more than that. "
            "Give it more with pe.resize, or use smaller batches."
        )
    moves.renumber(table_ids)
    return moves


def _table_full(group: Group, needed: dict[int, int]) -> TableFull:
    table_index, count = next(iter(needed.items()))
    table = group.tables[table_index]
    return TableFull(
        f"Table {table.name!r} is full: it has room for {table.rows:,} keys, and this update needs {count:,}. "
        "Give it more with pe.resize, or let it evict. With when_full='grow' it grows by itself, but not under plain "
        "torch.compile or vmap, and under pe.jit only in a state that is an argument.",
        {
            group.tables[table_index].name: Shortage(group.tables[table_index].rows, count)
            for table_index, count in needed.items()
        },
    )


def _oldest_out(used: Tensor, keys: Tensor, spared: Tensor, least: int, most: int) -> Moves | None:
    """Drops up to `most` of the stored `keys`, but none in the rows `spared`. It returns None if `least` cannot go."""
    stamps = used.clamp(max=_NEVER - 1).index_fill_(0, spared, _NEVER)
    count = max(least, most)
    if count + len(spared) > len(keys):
        count = min(count, int((stamps != _NEVER).sum()))
    if count < least:
        return None
    newest_evicted = kth_least(stamps, count)
    (rows,) = (stamps <= newest_evicted).nonzero(as_tuple=True)
    is_evicted = stamps[rows] < newest_evicted
    tied = keys[rows[~is_evicted]]
    is_evicted[~is_evicted] = tied <= kth_least(tied, count - int(is_evicted.sum()))
    return Moves.without(rows[is_evicted][:count], stored=len(keys))  # there are more only if keys repeat
