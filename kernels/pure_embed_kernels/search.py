"""The operator that finds a table's best rows for some queries. Its layout has one feature, which names the table."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .call.capacity import read_fill, require_fit, with_capacities
from .call.encoding import parse
from .call.layout import Group, Spread, TableLayout
from .call.members import each_member, member_shape
from .library import define
from .reference.best_rows import NO_ID, Pairs, Ranked, best_rows
from .reference.ordering import ascending
from .reference.reading import RowSource, row_source
from .reports import raise_reported
from .sharded.faults import failing_together
from .sharded.search import Search, search_on_all_ranks, share_of_whole_rows


def find_top(
    text: str, buffers: list[Tensor], hyper: Tensor, counters: Tensor, queries: Tensor, excluded: list[Tensor], k: int
) -> list[Tensor]:
    """The scores and the ids. `excluded` is empty, or has the values and offsets of a bag for each query."""
    (group,) = parse(text).groups
    members = member_shape(counters, buffers, [hyper, queries, *excluded])
    found = each_member(_find, members, group, buffers, hyper, counters, queries, excluded, k)
    raise_reported(wait=False)  # the search has waited for the device
    return found


def _pairs(excluded: list[Tensor], queries: Tensor) -> Pairs:
    if not excluded:
        return Pairs(*queries.new_zeros((2, 0), dtype=torch.int64))
    values, offsets = excluded
    if offsets[0] != 0 or offsets[-1] > len(values) or (offsets.diff() < 0).any():
        raise ValueError("exclude has bad offsets: they must start at 0, never decrease, and not pass its values.")
    owners = torch.repeat_interleave(offsets.diff().long())
    return Pairs(owners, values[: len(owners)].long())


def _find(
    group: Group,
    buffers: list[Tensor],
    hyper: Tensor,
    counters: Tensor,
    queries: Tensor,
    excluded: list[Tensor],
    k: int,
) -> Ranked:
    (feature,) = group.features
    held = group.held
    if group.keying:
        fill = read_fill(held, counters)
        held = with_capacities(held, fill.capacities)
        require_fit(held, buffers[0])
    table = held.tables[feature.table]
    own = [buffer.narrow(0, table.first_row, table.rows) for buffer in buffers]
    source = functools.partial(row_source, group.rows, hyper=hyper[feature.table], counters=counters)
    read = source(own[: len(group.rows.buffers)])
    sharding = group.sharding
    if sharding and sharding.spread is Spread.COLUMNS:
        table, read = share_of_whole_rows(group, table, own, source, counters.device)

    if group.keying:
        stored = fill.most_stored[feature.table]
        search = _by_key(read, group.named(own).index[:stored, 0], k, feature.padding_id)
    else:
        search = _by_number(read, table, k, feature.padding_id)
    if sharding is None or sharding.spread is Spread.REPLICATED:
        return search(queries, _pairs(excluded, queries))
    with failing_together(sharding.ranks, counters.device):
        pairs = _pairs(excluded, queries)
    return search_on_all_ranks(search, sharding.ranks, queries, k, pairs)


def _by_number(read: RowSource, table: TableLayout, k: int, padding_id: int | None) -> Search:
    padding = None if padding_id is None else padding_id - table.first_id

    def search(queries: Tensor, excluded: Pairs) -> Ranked:
        not_these = Pairs(excluded.queries, excluded.rows - table.first_id)
        scores, rows = best_rows(read, table.rows, queries, k, not_these, padding)
        return Ranked(scores, torch.where(rows == NO_ID, NO_ID, rows + table.first_id))

    return search


def _by_key(read: RowSource, keys: Tensor, k: int, padding_id: int | None) -> Search:
    """Rows are read in the order of their keys, so that ties do not depend on the order in which those came."""
    order = ascending(keys)
    if padding_id is not None:
        order = order[keys[order] != padding_id]
    in_order = torch.cat([keys[order], keys.new_tensor([NO_ID])])  # the last is what place NO_ID reads

    def search(queries: Tensor, excluded: Pairs) -> Ranked:
        places = torch.searchsorted(in_order[:-1], excluded.rows)
        not_these = Pairs(excluded.queries, torch.where(in_order[places] == excluded.rows, places, NO_ID))
        scores, found = best_rows(lambda rows: read(order[rows]), len(order), queries, k, not_these, None)
        return Ranked(scores, in_order[found])

    return search


def _fake_find_top(
    text: str, buffers: list[Tensor], hyper: Tensor, counters: Tensor, queries: Tensor, excluded: list[Tensor], k: int
) -> list[Tensor]:
    shape = (*member_shape(counters, buffers, [hyper, queries, *excluded]), queries.shape[-2], k)
    return [queries.new_empty(shape), counters.new_empty(shape)]


top_k = define(
    "top_k",
    "str layout, Tensor[] buffers, Tensor hyper, Tensor counters, Tensor queries, Tensor[] excluded, int k",
    find_top,
    _fake_find_top,
)
torch.fx.node.has_side_effect(top_k)  # other ranks wait for this one's part, even if it has no use for the result
