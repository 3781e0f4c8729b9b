"""Search in a sharded table: every rank looks through its own rows for the queries of all, and the owners merge."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .. import collectives
from ..call.sharding import Ranks
from ..reference.best_rows import NO_ID, Pairs, Ranked, merged, nothing_found


def search_on_all_ranks(
    search: Callable[[Tensor, Pairs], Ranked], ranks: Ranks, first_id: int, queries: Tensor, k: int, excluded: Pairs
) -> Ranked:
    """`search` knows this rank's rows, which start at the id `first_id`."""
    group, dim = ranks.process_group, queries.shape[1]

    def from_all(own: Tensor, sizes: list[int]) -> Tensor:
        return collectives.exchange([[own]] * ranks.size, sizes, own, group)

    sizes = from_all(excluded.rows.new_tensor([len(queries), len(excluded.rows)]), [2] * ranks.size)
    query_counts, excluded_counts = sizes.view(-1, 2).T.tolist()
    all_queries = from_all(queries, [count * dim for count in query_counts]).view(-1, dim)
    all_excluded = Pairs(
        from_all(excluded.queries + sum(query_counts[: ranks.own]), excluded_counts),
        from_all(excluded.rows, excluded_counts) - first_id,
    )
    scores, rows = search(all_queries, all_excluded)

    sent, received = [count * k for count in query_counts], [len(queries) * k] * ranks.size
    ids = collectives.all_to_all(torch.where(rows == NO_ID, NO_ID, rows + first_id).flatten(), sent, received, group)
    owners = torch.arange(len(queries), device=queries.device).repeat_interleave(k).repeat(ranks.size)
    return merged(
        nothing_found(queries, k), owners, ids, collectives.all_to_all(scores.flatten(), sent, received, group)
    )
