"""Search in a sharded table: every rank looks through its own rows for the queries of all, and the owners merge."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from .. import collectives
from ..call.sharding import Ranks
from ..reference.best_rows import Pairs, Ranked, merged, nothing_found

Search: TypeAlias = Callable[[Tensor, Pairs], Ranked]  # from queries and the ids that they must not get


def search_on_all_ranks(search: Search, ranks: Ranks, queries: Tensor, k: int, excluded: Pairs) -> Ranked:
    """`search` knows this rank's rows."""
    group, dim = ranks.process_group, queries.shape[1]

    def from_all(own: Tensor, sizes: list[int]) -> Tensor:
        return collectives.exchange([[own]] * ranks.size, sizes, own, group)

    sizes = from_all(excluded.rows.new_tensor([len(queries), len(excluded.rows)]), [2] * ranks.size)
    query_counts, excluded_counts = sizes.view(-1, 2).T.tolist()
    all_queries = from_all(queries, [count * dim for count in query_counts]).view(-1, dim)
    all_excluded = Pairs(
        from_all(excluded.queries + sum(query_counts[: ranks.own]), excluded_counts),
        from_all(excluded.rows, excluded_counts),
    )
    sent, received = [count * k for count in query_counts], [len(queries) * k] * ranks.size
    scores, ids = (
        collectives.all_to_all(each.flatten(), sent, received, group) for each in search(all_queries, all_excluded)
    )
    owners = torch.arange(len(queries), device=queries.device).repeat_interleave(k).repeat(ranks.size)
    by_id = ids.argsort()  # for ties, as ranks hold keys in no order
    return merged(nothing_found(queries, k), owners[by_id], ids[by_id], scores[by_id])
