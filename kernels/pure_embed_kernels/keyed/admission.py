"""Gives rows to an update's new keys, for one member: in the order of the keys, after those that are stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import noise
from ..call.backend import Keeper, KeyKernels, NewRows, Unseen
from ..call.counters import SEED, STEP
from ..call.descriptors import SALT, table_descriptors, table_spans
from ..call.header import HEADER_WIDTH, VALUES, read_header
from ..call.keying import EVICTED, REFUSED, STORED, Shortage, TableFull
from ..call.layout import Group, kept_with_group
from ..call.operands import Operands
from ..call.rows import CHANGED, FROZEN, USED
from ..memory import SharedConstant, device_constant
from ..places import read_ahead
from ..reference.index import lines_to_link
from .eviction import SHARE_EVICTED, Eviction, plan_eviction
from .ordering import by_table_and_key, first_of_repeats
from .rooms import census_places

_ADMISSION = noise.salt("admission")
_CHANCES = 2**32


class Arrivals(NamedTuple):
    """A call's unseen keys in order of table and key."""

    keys: Tensor
    tables: Tensor  # for a key that is to get no row, the number of tables
    positions: Tensor
    is_first: Tensor  # of its repeats
    numbers: Tensor  # among its table's new keys
    counts: Tensor  # [tables] of those
    refused: Tensor | None  # [tables]


def sorted_arrivals(call: Operands, unseen: Unseen, where: Tensor | None, admits_all: bool) -> Arrivals:
    count = len(call.group.tables)
    order = by_table_and_key(unseen.tables, unseen.keys, count)
    keys, tables, positions = (column.index_select(0, order) for column in unseen)
    is_first = first_of_repeats(tables, keys)
    is_open = call.hyper[:, FROZEN] == 0
    is_wanted = pad(is_open if where is None else is_open & where, (0, 1)).index_select(0, tables)
    refused = None
    if not admits_all:
        is_lucky = _is_admitted(call, keys, tables.clamp(max=count - 1))
        refused = _by_table(tables, is_first & is_wanted & ~is_lucky, count)[:-1]
        is_wanted &= is_lucky
    is_new = is_first & is_wanted
    counts = _by_table(tables, is_new, count)
    numbers = is_new.cumsum(0) - (counts.cumsum(0) - counts + 1).index_select(0, tables)
    return Arrivals(keys, torch.where(is_wanted, tables, count), positions, is_first, numbers, counts[:-1], refused)


def _by_table(tables: Tensor, flags: Tensor, count: int) -> Tensor:
    return tables.new_zeros(count + 1).index_add_(0, tables, flags.long())


@kept_with_group
def _thresholds(group: Group) -> SharedConstant:
    assert group.keying is not None
    return SharedConstant([round(chance * _CHANCES) for chance in group.keying.admit])


def _is_admitted(call: Operands, keys: Tensor, tables: Tensor) -> Tensor:
    salts = table_descriptors(call.group).on(keys.device)[:, SALT] + _ADMISSION
    table_keys = noise.table_key(call.counters[SEED], call.counters[STEP] + 1, salts)
    draws = noise.absorb(noise.absorb(table_keys[tables], keys >> 32), keys)
    return draws < _thresholds(call.group).on(keys.device)[tables]


class Admission:
    """Making it changes only `ids`, which are translated, and the census in `new_counters`.

    Unless the tables are known to have room for all, it looks at the counts, which waits for the device.
    """

    def __init__(
        self, call: Operands, ids: Tensor, unseen: Unseen, where: Tensor | None, new_counters: Tensor, is_roomy: bool
    ) -> None:
        group, device = call.group, ids.device
        assert group.keying is not None
        self.call = call
        arrivals = sorted_arrivals(call, unseen, where, admits_all=min(group.keying.admit) == 1)
        places = census_places(group).on(device)
        stored = call.counters.index_select(0, places[STORED])
        self.evictions = {} if is_roomy else _evictions(call, ids, stored.tolist(), arrivals.counts.tolist())
        if self.evictions:
            gone = {table: each.stored - each.left for table, each in self.evictions.items()}
            evicted = device_constant([gone.get(table, 0) for table in range(len(group.tables))], device)
            new_counters.index_add_(0, places[EVICTED], evicted)
            stored = stored - evicted
        if arrivals.refused is not None:
            new_counters.index_add_(0, places[REFUSED], arrivals.refused)
        new_counters.index_copy_(0, places[STORED], stored + arrivals.counts)

        rows, spans = _numbered(call, arrivals, stored, ids)
        self.new = NewRows(torch.where(arrivals.is_first & (rows >= 0), spans[:, 0] + rows, -1), *arrivals[:2])
        if not is_roomy:  # it has waited already, so it can drop the repeats
            (firsts,) = (self.new.rows >= 0).nonzero(as_tuple=True)
            self.new = NewRows(*(column.index_select(0, firsts) for column in self.new))

    def write(self, buffers: Sequence[Tensor], keep: Keeper, kernels: KeyKernels) -> None:
        """`buffers` end with the stamps and the index."""
        form = self.call.group.rows
        for eviction in self.evictions.values():
            eviction.write(buffers, keep, kernels)
            if CHANGED in form.buffers:
                buffers[-2][eviction.table.first_row + eviction.holes] = self.call.counters[STEP] + 1
        rows = self.new.rows
        keep(range(len(buffers) - 1), rows, are_zeros=True)  # as all rows past the keys are
        spans = table_spans(self.call.group).on(rows.device)
        keep(range(len(buffers) - 1, len(buffers)), lines_to_link(spans, self.new))
        stamps = len(form.buffers) - len(form.learned)
        kernels.write_first(self.call, buffers[: -1 - stamps], self.new)
        kernels.link(buffers[-1], spans, self.new)


def number_only(call: Operands, ids: Tensor, unseen: Unseen) -> None:
    """Gives every unseen key in `ids` a number past the rows that its table's buffers have."""
    arrivals = sorted_arrivals(call, unseen, where=None, admits_all=True)
    rooms = table_spans(call.group).on(ids.device)[arrivals.tables, 1]
    _renumber(ids, arrivals, torch.where(arrivals.tables < len(call.group.tables), rooms + arrivals.numbers, -1))


def _numbered(call: Operands, arrivals: Arrivals, stored: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each arrival's row or -1, and its table's span. The rows are also put into `ids`."""
    spans = table_spans(call.group).on(ids.device).index_select(0, arrivals.tables)
    rows = pad(stored, (0, 1)).index_select(0, arrivals.tables) + arrivals.numbers
    rows = torch.where((rows >= 0) & (rows < spans[:, 1]), rows, -1)
    _renumber(ids, arrivals, rows)
    return rows, spans


def _renumber(ids: Tensor, arrivals: Arrivals, rows: Tensor) -> None:
    ids.index_copy_(0, arrivals.positions, torch.where(rows >= 0, rows, ids.index_select(0, arrivals.positions)))


def _evictions(call: Operands, ids: Tensor, stored: list[int], arriving: list[int]) -> dict[int, Eviction]:
    """For the tables that are full, by number. It renumbers `ids` for them, or raises if they do not evict."""
    group = call.group
    needed = {number: stored[number] + count for number, count in enumerate(arriving) if count}
    full = {number: count for number, count in needed.items() if count > group.tables[number].rows}
    if full and USED not in group.rows.buffers:
        raise table_full(group, full)
    return {number: _eviction(call, ids, number, stored[number], count) for number, count in full.items()}


def _eviction(call: Operands, ids: Tensor, number: int, stored: int, needed: int) -> Eviction:
    group, table = call.group, call.group.tables[number]
    stored = max(0, min(stored, table.rows))
    features = [place for place, feature in enumerate(group.features) if feature.table == number]
    starts = read_header(ids, len(group.features))[VALUES::HEADER_WIDTH]
    own = ids[starts[features[0]] : starts[features[-1] + 1]]
    used = call.buffers[group.rows.buffers.index(USED) - len(group.lines)]
    eviction = plan_eviction(
        table,
        used=read_ahead(used[table.first_row : table.first_row + stored, 0]),
        keys=read_ahead(call.buffers[-1][table.first_row : table.first_row + stored, 0]),
        spared=own[(own >= 0) & (own < stored)],
        least=needed - table.rows,
        most=table.rows // SHARE_EVICTED,
    )
    if eviction is None:
        raise ValueError(
            f"Table {table.name!r} has room for {table.rows:,} keys, and this one update has more than that. "
            "Give it more with pe.resize, or use smaller batches."
        )
    eviction.renumber(own)
    return eviction


def table_full(group: Group, needed: dict[int, int]) -> TableFull:
    number, count = next(iter(needed.items()))
    table = group.tables[number]
    return TableFull(
        f"Table {table.name!r} is full: it has room for {table.rows:,} keys, and this update needs {count:,}. "
        "Give it more with pe.resize, or let it evict. With when_full='grow' it grows by itself, but not under plain "
        "torch.compile or vmap, and under pe.jit only in a state that is an argument.",
        {group.tables[number].name: Shortage(group.tables[number].rows, count) for number, count in needed.items()},
    )
