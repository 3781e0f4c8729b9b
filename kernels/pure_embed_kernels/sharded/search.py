"""Searches a sharded table: each rank searches its rows for all ranks' queries, and merges the results of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from .. import collectives
from ..call.layout import Group, TableLayout, share_of
from ..collectives import Ranks
from ..memory.placement import read_ahead
from ..reference.best_rows import Pairs, Ranked, merged, nothing_found
from ..reference.read_rows import RowSource

Search: TypeAlias = Callable[[Tensor, Pairs], Ranked]  # from queries and the ids that they must not get


def search_on_all_ranks(search: Search, ranks: Ranks, queries: Tensor, k: int, excluded: Pairs) -> Ranked:
    """Returns the best rows of all ranks for this rank's queries. `search` covers the rows that this rank holds."""
    query_counts = collectives.number_of_each_rank(len(queries), ranks, queries.device)
    all_queries = collectives.from_all_ranks(queries, ranks, query_counts)
    numbered = torch.stack([excluded.queries + sum(query_counts[: ranks.rank]), excluded.rows], -1)
    all_excluded = Pairs(*collectives.from_all_ranks(numbered, ranks).T.contiguous())

    sent, received = [count * k for count in query_counts], [len(queries) * k] * ranks.size
    scores, ids = (
        collectives.all_to_all(found.flatten(), sent, received, ranks.process_group)
        for found in search(all_queries, all_excluded)
    )
    query_of = torch.arange(len(queries), device=queries.device).repeat_interleave(k).repeat(ranks.size)
    by_id = ids.argsort()  # for ties, as ranks hold keys in no order
    return merged(nothing_found(queries, k), query_of[by_id], ids[by_id], scores[by_id])


def share_of_whole_rows(
    group: Group,
    table: TableLayout,
    buffers: Sequence[Tensor],
    source: Callable[[Sequence[Tensor]], RowSource],
    device: torch.device,
) -> tuple[TableLayout, RowSource]:
    """Returns this rank's share of the rows of a table that is split by columns, and what reads stretches of that.

    All ranks read together, so their shares must be equally long. The last ones end in NaN, which is never found.
    """
    assert group.sharding is not None
    ranks, dim = group.sharding.ranks, group.rows.dim
    length = len(share_of(table.rows, 0, ranks.size))
    widths = [len(share_of(dim, rank, ranks.size)) for rank in range(ranks.size)]

    def whole(buffer: Tensor, wide: bool, rows: slice) -> Tensor:
        by_rank = [read_ahead(buffer[rank * length :][rows]).to(device) for rank in range(ranks.size)]
        local = by_rank[ranks.rank]
        if not wide:
            return local
        sizes = [len(local) * width for width in widths]
        arrived = collectives.exchange([[columns.T] for columns in by_rank], sizes, local, ranks.process_group)
        return arrived.view(dim, len(local)).T

    def read(rows: slice | Tensor) -> Tensor:
        assert isinstance(rows, slice)
        whole_rows = [whole(buffer, wide, rows) for buffer, wide in zip(buffers, group.rows.wide, strict=True)]
        found = source(whole_rows)(slice(None))
        return torch.nn.functional.pad(found, (0, 0, 0, rows.stop - rows.start - len(found)), value=torch.nan)

    return table._replace(rows=length, first_id=ranks.rank * length), read
