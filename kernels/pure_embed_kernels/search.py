"""The operator that finds a table's best rows for some queries. Its layout has one feature, which names the table."""

from __future__ import annotations

import functools
import itertools

import torch
from torch import Tensor

from .call.encoding import parse
from .call.layout import Group
from .call.members import member_shape
from .call.sharding import Spread
from .library import define
from .reference.best_rows import Pairs, Ranked, best_rows
from .reference.stretches import row_source
from .sharded.search import search_on_all_ranks


def find_top(
    text: str, buffers: list[Tensor], hyper: Tensor, counters: Tensor, queries: Tensor, excluded: list[Tensor], k: int
) -> list[Tensor]:
    """The scores and the ids. `excluded` is empty, or has the values and offsets of a bag for each query."""
    (group,) = parse(text).groups
    members = member_shape(counters, buffers, [hyper, queries, *excluded])
    if not members:
        return list(_find(group, buffers, hyper, counters, queries, _pairs(excluded, queries), k))
    scores, ids = _fake_find_top(text, buffers, hyper, counters, queries, excluded, k)
    for member in itertools.product(*map(range, members)):
        own = functools.partial(_of_member, members, member)
        scores[member], ids[member] = find_top(
            text, list(map(own, buffers)), own(hyper), own(counters), own(queries), list(map(own, excluded)), k
        )
    return [scores, ids]


def _of_member(members: tuple[int, ...], member: tuple[int, ...], tensor: Tensor) -> Tensor:
    return tensor.expand(*members, *tensor.shape[len(members) :])[member]


def _pairs(excluded: list[Tensor], queries: Tensor) -> Pairs:
    if not excluded:
        return Pairs(*queries.new_zeros((2, 0), dtype=torch.int64))
    values, offsets = excluded
    if offsets[0] != 0 or offsets[-1] > len(values) or (offsets.diff() < 0).any():
        raise ValueError("exclude has bad offsets: they must start at 0, never decrease, and not pass its values.")
    owners = torch.repeat_interleave(offsets.diff().long())
    return Pairs(owners, values[: len(owners)].long())


def _find(
    group: Group, buffers: list[Tensor], hyper: Tensor, counters: Tensor, queries: Tensor, excluded: Pairs, k: int
) -> Ranked:
    (feature,) = group.features
    table = group.held.tables[feature.table]
    own = [buffer.narrow(0, table.first_row, table.rows) for buffer in buffers]
    read = row_source(group.rows, own, hyper[feature.table], counters)
    padding = None if feature.padding_id is None else feature.padding_id - table.first_id

    def search(some: Tensor, not_these: Pairs) -> Ranked:
        return best_rows(read, table.rows, some, k, not_these, padding)

    if group.sharding is None or group.sharding.spread is not Spread.ROWS:
        return search(queries, excluded)
    return search_on_all_ranks(search, group.sharding.ranks, table.first_id, queries, k, excluded)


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
