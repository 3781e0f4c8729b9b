"""The operator that finds a table's best rows for some queries. Its layout has one feature, which names the table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ..call.capacity import read_fill, require_fit, with_capacities
from ..call.counters import STEP
from ..call.layout import Group, Spread, TableLayout
from ..call.layout_json import parse
from ..call.vmap_axes import each_member, member_shape
from ..define_operator import define
from ..devices import has_cpu_kernels
from ..gpu_errors import raise_reported
from ..memory.placement import before_host_access, is_in_a_folder, place_of, read_ahead
from ..private_torch.tensors import holds_its_values
from ..reference.bags import bag_numbers
from ..reference.best_rows import NO_ID, Pairs, Ranked, best_rows, merged, nothing_found
from ..reference.ordering import ascending
from ..reference.read_rows import RowSource, row_source
from ..sharded.errors import failing_together
from ..sharded.search import Search, search_on_all_ranks, share_of_whole_rows

_STRETCH_BYTES = 32 << 20  # of a table in a folder, whose pages are asked for together
# It takes the buffers, the hyperparameters, the counters, the queries and what those must not get.
BoundSearch: TypeAlias = Callable[[Sequence[Tensor], Tensor, Tensor, Tensor, Pairs], Ranked]


def find_top(
    text: str, buffers: list[Tensor], hyper: Tensor, counters: Tensor, queries: Tensor, excluded: list[Tensor], k: int
) -> list[Tensor]:
    """Returns the scores and the ids. `excluded` is empty, or has the values and offsets of a bag for each query."""
    (group,) = parse(text).groups
    members = member_shape(counters, buffers, [hyper, queries, *excluded])
    found = each_member(_find, members, group, buffers, hyper, counters, queries, excluded, k)
    raise_reported(wait=False)  # the search has waited for the device
    return found


@functools.cache
def _no_pairs(device: torch.device) -> Pairs:
    return Pairs(*torch.zeros((2, 0), dtype=torch.int64, device=device))


def excluded_pairs(excluded: list[Tensor], queries: Tensor) -> Pairs:
    if not excluded:
        return _no_pairs(queries.device)
    values, offsets = excluded
    if len(offsets) != len(queries) + 1:
        needed = len(queries) + 1
        raise ValueError(f"exclude needs {needed} offsets, one more than there are queries, not {len(offsets)}.")
    if offsets[0] != 0 or offsets[-1] > len(values) or (offsets.diff() < 0).any():
        raise ValueError("exclude has bad offsets: they must start at 0, never decrease, and not pass its values.")
    query_of = bag_numbers(offsets, int(offsets[-1]))
    return Pairs(query_of, values[: len(query_of)].long())


def _find(
    group: Group,
    buffers: list[Tensor],
    hyper: Tensor,
    counters: Tensor,
    queries: Tensor,
    excluded: list[Tensor],
    k: int,
) -> Ranked:
    search = _local_search(group, buffers, hyper, counters, queries, k)
    sharding = group.sharding
    if sharding is None or sharding.spread is Spread.REPLICATED:
        return search(queries, excluded_pairs(excluded, queries))
    with failing_together(sharding.ranks, counters.device):
        pairs = excluded_pairs(excluded, queries)
    return search_on_all_ranks(search, sharding.ranks, queries, k, pairs)


def _local_search(
    group: Group, buffers: list[Tensor], hyper: Tensor, counters: Tensor, queries: Tensor, k: int
) -> Search:
    """Returns the search of the rows that this process holds."""
    (feature,) = group.features
    held = group.held
    table = held.tables[feature.table]
    if group.keying:
        fill = read_fill(held, counters)
        held = with_capacities(held, fill.capacities)
        require_fit(held, buffers[0])
        table = held.tables[feature.table]._replace(rows=fill.most_stored[feature.table])
    is_by_columns = group.sharding is not None and group.sharding.spread is Spread.COLUMNS
    if k and not is_by_columns and _suits_a_kernel(held, buffers, hyper, counters, queries):
        before_host_access(buffers)
        if is_in_a_folder(buffers[0]):
            return functools.partial(_by_stretches, group, table, buffers, hyper, counters, k)
        # On a shard, the queries are those of all ranks.
        return lambda asked, pairs: _bind(group, table, len(asked), k)(buffers, hyper, counters, asked, pairs)

    table_buffers = [buffer.narrow(0, table.first_row, table.rows) for buffer in buffers]
    source = functools.partial(row_source, group.rows, hyper=hyper[feature.table], counters=counters)
    if is_by_columns:
        table, read = share_of_whole_rows(group, table, table_buffers, source, counters.device)
    else:
        read = source(table_buffers[: len(group.rows.buffers)])
    if group.keying:
        return _by_key(read, group.named(table_buffers).index[:, 0], k, feature.padding_id)
    return _by_number(read, table, k, feature.padding_id)


def _by_stretches(
    group: Group,
    table: TableLayout,
    buffers: list[Tensor],
    hyper: Tensor,
    counters: Tensor,
    k: int,
    queries: Tensor,
    excluded: Pairs,
) -> Ranked:
    """Searches a table in a folder a stretch at a time, so that each stretch's pages are asked for together."""
    best = nothing_found(queries, k)
    size = _STRETCH_BYTES // group.row_layouts[0].size
    for start in range(0, table.rows, size):
        rows = min(size, table.rows - start)
        stretch = table._replace(first_row=table.first_row + start, rows=rows, first_id=table.first_id + start)
        for buffer in buffers:
            read_ahead(buffer.narrow(0, stretch.first_row, rows))
        found = _bind(group, stretch, len(queries), k)(buffers, hyper, counters, queries, excluded)
        query_of = torch.arange(len(queries), device=queries.device).repeat_interleave(k)
        best = merged(best, query_of, found.ids.flatten(), found.scores.flatten())
    return best


def bound_search(
    group: Group, buffers: Sequence[Tensor], hyper: Tensor, counters: Tensor, queries: Tensor, k: int
) -> BoundSearch | None:
    """Returns what searches tensors of these sizes, unless that takes more than the kernels."""
    if not k or group.keying or group.sharding or place_of(buffers[0]):
        return None
    if not _suits_a_kernel(group, buffers, hyper, counters, queries):
        return None
    return _bind(group, group.tables[group.features[0].table], len(queries), k)


def _bind(group: Group, table: TableLayout, count: int, k: int) -> BoundSearch:
    from ..cpu.search import TableSearch  # which imports Numba

    return TableSearch(group, table, count, k)


def _suits_a_kernel(held: Group, buffers: Sequence[Tensor], hyper: Tensor, counters: Tensor, queries: Tensor) -> bool:
    """Returns whether the CPU kernel can search these tensors. It trusts the layout for every size."""
    leaves = *buffers, hyper, counters
    expected = [((held.total_rows, row_layout.width), row_layout.dtype) for row_layout in held.row_layouts]
    expected.append(((len(held.tables), held.hyper_count), torch.float64))
    return (
        has_cpu_kernels(counters.device)
        and all(map(holds_its_values, (*leaves, queries)))
        and all(map(Tensor.is_contiguous, leaves))
        and [(leaf.shape, leaf.dtype) for leaf in leaves[:-1]] == expected
        and (queries.shape[1:], queries.dtype) == ((held.rows.dim,), held.rows.compute_dtype)
        and (counters.dim(), counters.dtype) == (1, torch.int64)
        and counters.numel() > STEP
    )


def _by_number(read: RowSource, table: TableLayout, k: int, padding_id: int | None) -> Search:
    padding = None if padding_id is None else padding_id - table.first_id

    def search(queries: Tensor, excluded: Pairs) -> Ranked:
        excluded_rows = Pairs(excluded.queries, excluded.rows - table.first_id)
        scores, rows = best_rows(read, table.rows, queries, k, excluded_rows, padding)
        return Ranked(scores, torch.where(rows == NO_ID, NO_ID, rows + table.first_id))

    return search


def _by_key(read: RowSource, keys: Tensor, k: int, padding_id: int | None) -> Search:
    """Returns a keyed table's search. It reads rows in order of key, so ties do not depend on when keys came."""
    order = ascending(keys)
    if padding_id is not None:
        order = order[keys[order] != padding_id]
    in_order = torch.cat([keys[order], keys.new_tensor([NO_ID])])  # the last is what index NO_ID reads

    def search(queries: Tensor, excluded: Pairs) -> Ranked:
        indices = torch.searchsorted(in_order[:-1], excluded.rows)
        excluded_rows = Pairs(excluded.queries, torch.where(in_order[indices] == excluded.rows, indices, NO_ID))
        scores, found = best_rows(lambda rows: read(order[rows]), len(order), queries, k, excluded_rows, None)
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
torch.fx.node.has_side_effect(top_k)  # other ranks wait for this one, even if it has no use for the result
