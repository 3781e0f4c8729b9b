"""`top_k` in plain torch operators, for an exported model. It holds the scores of all rows at once."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pure_embed_kernels.reference.best_rows import NO_ID

from .._ids.containers import Jagged
from .._ids.packed_tensors import bags_of
from .._lookup.export import as_read, checked, checked_bag_numbers
from .._tables.config import Table


def top_k(stored: Tensor, table: Table, queries: Tensor, k: int, exclude: Jagged | None) -> tuple[Tensor, Tensor]:
    rows = as_read(stored, table)
    scores = F.linear(queries.detach().to(rows.dtype), rows)
    ids = torch.arange(table.rows, device=scores.device)
    is_left_out = scores.isnan() if table.padding_id is None else scores.isnan() | (ids == table.padding_id)
    if exclude is not None:
        is_left_out = is_left_out | _is_excluded(exclude, queries.shape[0], table.rows)
    scores = torch.where(is_left_out, -math.inf, scores)
    best, best_ids = _stable_top_k(F.pad(scores, (0, k - table.rows), value=-math.inf) if k > table.rows else scores, k)
    return best, torch.where(best > -math.inf, best_ids, NO_ID)


def _is_excluded(exclude: Jagged, queries: int, rows: int) -> Tensor:
    """Returns `[queries, rows]`: whether each row is in that query's bag of `exclude`."""
    values, offsets, _, _ = bags_of(exclude, ignore_weights=True)
    assert offsets is not None
    is_miscounted = torch.ones_like(offsets, dtype=torch.int64).sum() != queries + 1
    offsets = checked(offsets, is_miscounted, "exclude needs one more offset than there are queries.")
    query, ids = checked_bag_numbers(offsets, values, "exclude"), values.long()
    # An id or a query that is out of range goes to a spare element at the end.
    indices = torch.where((query < queries) & (ids >= 0) & (ids < rows), query * rows + ids, queries * rows)
    marks = indices.new_zeros(queries * rows + 1, dtype=torch.int32)
    return marks.scatter(0, indices, torch.ones_like(indices, dtype=torch.int32))[:-1].view(queries, rows) > 0


def _stable_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Does `topk` with ties going to the lower id.

    torch returns equal scores in any order, and may choose any of the rows that tie with the last result.
    """
    rows = scores.shape[1]
    best, best_ids = scores.topk(k)
    if not k:
        return best, best_ids
    changes = F.pad((best[:, 1:] != best[:, :-1]).long(), (1, 0))
    in_order = (changes.cumsum(1) * rows + best_ids).topk(k, largest=False).values % rows

    last = best[:, -1:]
    tied = torch.where(scores == last, torch.arange(rows, device=scores.device), rows).topk(k, largest=False).values
    index_among_tied = (best == last).long().cumsum(1) - 1
    return best, torch.where(best == last, tied.gather(1, index_among_tied.clamp(min=0)), in_order)
