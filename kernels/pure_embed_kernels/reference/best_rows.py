"""Finds the rows with the greatest inner products, exactly and in bounded memory.

Scores are made a tile at a time, so that they stay in the cache. Once some rows have been seen, few scores beat a
query's k-th best so far. So only the maximum of each small block is compared with that, and only those that pass are
looked at.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .read_rows import RowSource

NO_ID = -1
_BLOCK = 16  # rows
_TILE_SCORES = {"cpu": 1 << 19}  # 2 MiB, which the second-level caches of two cores hold
_DEVICE_TILE_SCORES = 1 << 24  # elsewhere each tile costs a wait for the device, so they are few
_TILE_WEIGHTS = 1 << 20
_MOST_QUERIES = 1024
_MOST_WAITING = 1 << 19  # scores that have passed, before they are merged


class Ranked(NamedTuple):
    scores: Tensor  # [queries, k], the greatest first
    ids: Tensor


class Pairs(NamedTuple):
    """The rows that queries must not get, in order of query."""

    queries: Tensor
    rows: Tensor

    def by_row(self) -> Pairs:
        if self.rows.numel() < 2:
            return self
        rows, order = self.rows.sort(stable=True)
        return Pairs(self.queries[order], rows)


class _Candidates(NamedTuple):
    queries: Tensor  # [n]
    first_rows: Tensor  # [n]
    scores: Tensor  # [n, _BLOCK]


def nothing_found(queries: Tensor, k: int) -> Ranked:
    shape = (len(queries), k)
    return Ranked(queries.new_full(shape, -math.inf), queries.new_full(shape, NO_ID, dtype=torch.int64))


def best_rows(read: RowSource, rows: int, queries: Tensor, k: int, excluded: Pairs, padding: int | None) -> Ranked:
    """Returns the k best rows for each query. Of equal scores the lower row comes first. NaN and -inf are left out."""
    found = nothing_found(queries, k)
    size = max(1, min(_MOST_QUERIES, _MOST_WAITING // max(k, 1)))
    for start in range(0, len(queries) if k else 0, size):
        in_chunk = (excluded.queries >= start) & (excluded.queries < start + size)
        chunk_excluded = Pairs(excluded.queries[in_chunk] - start, excluded.rows[in_chunk]).by_row()
        search = _Search(queries[start : start + size], k, chunk_excluded, padding)
        found.scores[start : start + size], found.ids[start : start + size] = search.run(read, rows)
    return found


class _Search:
    def __init__(self, queries: Tensor, k: int, excluded: Pairs, padding: int | None) -> None:
        self.columns = queries.T.contiguous()
        self.excluded = excluded  # in order of row
        self.padding = padding
        self.best = nothing_found(queries, k)
        self.threshold = self.best.scores[:, -1].contiguous()  # each query's k-th best score so far
        self.waiting: list[_Candidates] = []
        most_scores = _TILE_SCORES.get(queries.device.type, _DEVICE_TILE_SCORES)
        self.tile_rows = max(min(most_scores // len(queries), _TILE_WEIGHTS // queries.shape[1]) // _BLOCK, 1) * _BLOCK
        self.tile = queries.new_empty(self.tile_rows, len(queries))

    def run(self, read: RowSource, rows: int) -> Ranked:
        edges = self._edges(rows)
        spans = torch.searchsorted(self.excluded.rows, self.excluded.rows.new_tensor(edges)).tolist()
        merged_at = 0
        waiting = 0
        for tile, stop in enumerate(edges[1:]):
            scores = self._scores(read, edges[tile], stop, slice(spans[tile], spans[tile + 1]))
            waiting += self._keep_candidates(scores, edges[tile])
            # Twice the rows bring about k new ones for each query, so merging then keeps the threshold high.
            if stop >= 2 * merged_at or waiting > _MOST_WAITING or stop == rows:
                self._merge()
                merged_at = stop
                waiting = 0
        return self.best

    def _edges(self, rows: int) -> list[int]:
        """Returns the rows at which tiles start and end. They start small, as all of the first tile passes."""
        edges = [0]
        while edges[-1] < rows:
            edges.append(min(edges[-1] + min(max(edges[-1], 2 * _BLOCK), self.tile_rows), rows))
        return edges

    def _scores(self, read: RowSource, start: int, stop: int, span: slice) -> Tensor:
        """Returns a tile's scores, `[blocks, _BLOCK, queries]`, with -inf for what must not be found."""
        count = stop - start
        scores = self.tile[: -(-count // _BLOCK) * _BLOCK]
        torch.mm(read(slice(start, stop)), self.columns, out=scores[:count])
        if count < len(scores):
            scores[count:] = -math.inf
        if span.start < span.stop:
            scores[self.excluded.rows[span] - start, self.excluded.queries[span]] = -math.inf
        if self.padding is not None and start <= self.padding < stop:
            scores[self.padding - start] = -math.inf
        return scores.unflatten(0, (-1, _BLOCK))

    def _keep_candidates(self, scores: Tensor, start: int) -> int:
        """Keeps the blocks with a score above the threshold for the next merge, and returns their number of scores."""
        # Not `>`, because a block's maximum is NaN if one of its scores is.
        (passed,) = (scores.amax(1) <= self.threshold).logical_not_().view(-1).nonzero(as_tuple=True)
        blocks, queries = passed // len(self.threshold), passed % len(self.threshold)
        self.waiting.append(_Candidates(queries, start + blocks * _BLOCK, scores[blocks, :, queries]))
        return len(passed) * _BLOCK

    def _merge(self) -> None:
        queries, first_rows, scores = map(torch.cat, zip(*self.waiting, strict=True))
        self.waiting.clear()
        candidate, row_in_block = (scores > self.threshold[queries].unsqueeze(-1)).nonzero(as_tuple=True)
        self.best = merged(
            self.best, queries[candidate], first_rows[candidate] + row_in_block, scores[candidate, row_in_block]
        )
        self.threshold = self.best.scores[:, -1].contiguous()


def merged(best: Ranked, queries: Tensor, ids: Tensor, scores: Tensor) -> Ranked:
    """Returns `best` with these further candidates. Of equal scores, the one given earlier comes first."""
    count, k = best.scores.shape
    query_of = torch.cat([torch.arange(count, device=queries.device).repeat_interleave(k), queries])
    scores, ids = torch.cat([best.scores.flatten(), scores]), torch.cat([best.ids.flatten(), ids])
    by_score = scores.argsort(descending=True, stable=True)
    sorted_queries, by_query = query_of[by_score].sort(stable=True)
    starts = torch.searchsorted(sorted_queries, torch.arange(count, device=query_of.device))
    chosen = by_score[by_query[starts.unsqueeze(-1) + torch.arange(k, device=query_of.device)]]
    return Ranked(scores[chosen], ids[chosen])
