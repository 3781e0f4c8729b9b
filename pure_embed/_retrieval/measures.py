"""Measures of how good rankings are: hit rate, NDCG and MRR."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._base.errors import described


class _Matches(NamedTuple):
    hits: Tensor  # [n, k]: whether each position has a target that no earlier position has
    target_counts: Tensor  # [n]: the number of distinct targets

    def mean(self, values: Tensor) -> Tensor:
        """Returns the mean over the queries that have a target."""
        return values.sum() / (self.target_counts > 0).sum().clamp(min=1)


def _match(ranked: Tensor, targets: Tensor, padding_id: int | None) -> _Matches:
    for name, ids in (("ranked ids", ranked), ("targets", targets)):
        if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise TypeError(f"The {name} must be a tensor of integers, not {described(ids)}.")
    if ranked.dim() != 2 or targets.dim() not in (1, 2) or targets.shape[0] != ranked.shape[0]:
        raise ValueError(
            f"Ranked ids of [n, k] need targets of [n] or [n, m], not {list(ranked.shape)} and {list(targets.shape)}."
        )
    if ranked.device != targets.device:
        raise ValueError(f"The ranked ids are on {ranked.device}, but the targets are on {targets.device}.")
    if targets.dim() == 1:
        has_target = torch.ones_like(targets, dtype=torch.bool) if padding_id is None else targets.long() != padding_id
        found = (ranked.long() == targets.long().unsqueeze(-1)) & has_target.unsqueeze(-1)
        return _Matches(found & (found.cumsum(-1) == 1), has_target.long())
    wanted = targets.long().sort(-1).values
    is_counted = (wanted != wanted.roll(1, -1)) | (torch.arange(wanted.shape[1], device=wanted.device) == 0)
    if padding_id is not None:
        is_counted = is_counted & (wanted != padding_id)
    matches = (ranked.long().unsqueeze(-1) == wanted.unsqueeze(-2)) & is_counted.unsqueeze(-2)
    return _Matches((matches & (matches.cumsum(-2) == 1)).any(-1), is_counted.sum(-1))


def hit_rate(ranked: Tensor, targets: Tensor, *, padding_id: int | None = -1) -> Tensor:
    """HR@k: the share of the queries that have one of their targets among their k ids.

    Args:
        ranked: `[n, k]` ids, as `top_k` gives them.
        targets: `[n]` or `[n, m]` ids or keys. A query without a target is left out.
        padding_id: Among the targets, it stands for none. Any other negative number is a key.

    Returns:
        One number from 0 to 1.

    Example:
        >>> pe.retrieval.hit_rate(torch.tensor([[4, 7], [1, 2]]), torch.tensor([7, 9]))
        tensor(0.5000)
    """
    matched = _match(ranked, targets, padding_id)
    return matched.mean(matched.hits.any(-1))


def ndcg(ranked: Tensor, targets: Tensor, *, padding_id: int | None = -1) -> Tensor:
    """NDCG@k: a target at position p, from 1, gains 1/log₂(p + 1). A query's gain is divided by the most it could be.

    Args:
        ranked: `[n, k]` ids with the best first, as `top_k` gives them.
        targets: `[n]` or `[n, m]` ids or keys. A query without a target is left out.
        padding_id: Among the targets, it stands for none. Any other negative number is a key.

    Returns:
        The mean over the queries, from 0 to 1.

    Example:
        >>> pe.retrieval.ndcg(torch.tensor([[4, 5, 7]]), torch.tensor([7]))
        tensor(0.5000)
    """
    matched = _match(ranked, targets, padding_id)
    positions = torch.arange(ranked.shape[1], device=ranked.device)
    gains = 1 / (positions + 2).log2()
    ideal_gain = (gains * (positions < matched.target_counts.unsqueeze(-1))).sum(-1)
    return matched.mean((gains * matched.hits).sum(-1) / ideal_gain.clamp(min=1))


def mrr(ranked: Tensor, targets: Tensor, *, padding_id: int | None = -1) -> Tensor:
    """MRR@k: the mean of 1/p, where p is the position of a query's first target, from 1. With none found it is 0.

    Args:
        ranked: `[n, k]` ids with the best first, as `top_k` gives them.
        targets: `[n]` or `[n, m]` ids or keys. A query without a target is left out.
        padding_id: Among the targets, it stands for none. Any other negative number is a key.

    Returns:
        One number from 0 to 1.

    Example:
        >>> pe.retrieval.mrr(torch.tensor([[4, 5, 6, 7]]), torch.tensor([7]))
        tensor(0.2500)
    """
    matched = _match(ranked, targets, padding_id)
    is_first = matched.hits & (matched.hits.cumsum(-1) == 1)
    return matched.mean((is_first / torch.arange(1, ranked.shape[1] + 1, device=ranked.device)).sum(-1))
