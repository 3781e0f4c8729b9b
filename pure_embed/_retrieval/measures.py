"""How good rankings are. A negative id stands for nothing, among the ranked and among the targets."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._base.errors import described


class _Judged(NamedTuple):
    hits: Tensor  # [n, k]: whether each place has a target that no earlier place has
    targets: Tensor  # [n]: how many distinct ones there are

    def mean(self, values: Tensor) -> Tensor:
        """Over the queries that have a target."""
        return values.sum() / (self.targets > 0).sum().clamp(min=1)


def _judged(ranked: Tensor, targets: Tensor) -> _Judged:
    for name, ids in (("ranked ids", ranked), ("targets", targets)):
        if not isinstance(ids, Tensor) or ids.is_floating_point():
            raise TypeError(f"The {name} must be a tensor of integers, not {described(ids)}.")
    if ranked.dim() != 2 or targets.dim() not in (1, 2) or targets.shape[0] != ranked.shape[0]:
        raise ValueError(
            f"Ranked ids of [n, k] need targets of [n] or [n, m], not {list(ranked.shape)} and {list(targets.shape)}."
        )
    wanted = (targets.unsqueeze(-1) if targets.dim() == 1 else targets).sort(-1).values
    counts = (wanted >= 0) & (wanted.diff(prepend=wanted[:, :1] - 1) != 0)
    matches = (ranked.unsqueeze(-1) == wanted.unsqueeze(-2)) & counts.unsqueeze(-2)
    return _Judged((matches & (matches.cumsum(-2) == 1)).any(-1), counts.sum(-1))


def hit_rate(ranked: Tensor, targets: Tensor) -> Tensor:
    """HR@k: the share of the queries that have one of their targets among their k ids.

    Args:
        ranked: `[n, k]` ids, as `top_k` gives them.
        targets: `[n]` ids, or `[n, m]` with -1 for padding. A query without a target is left out.

    Returns:
        One number from 0 to 1.

    Example:
        >>> pe.retrieval.hit_rate(torch.tensor([[4, 7], [1, 2]]), torch.tensor([7, 9]))
        tensor(0.5000)
    """
    judged = _judged(ranked, targets)
    return judged.mean(judged.hits.any(-1))


def ndcg(ranked: Tensor, targets: Tensor) -> Tensor:
    """NDCG@k: a target in place p, from 1, gains 1/log₂(p + 1). Each query's gain is divided by the most it could be.

    Args:
        ranked: `[n, k]` ids with the best first, as `top_k` gives them.
        targets: `[n]` ids, or `[n, m]` with -1 for padding. A query without a target is left out.

    Returns:
        The mean over the queries, from 0 to 1.

    Example:
        >>> pe.retrieval.ndcg(torch.tensor([[4, 5, 7]]), torch.tensor([7]))
        tensor(0.5000)
    """
    judged = _judged(ranked, targets)
    places = torch.arange(ranked.shape[1], device=ranked.device)
    gains = 1 / (places + 2).log2()
    most = (gains * (places < judged.targets.unsqueeze(-1))).sum(-1)
    return judged.mean((gains * judged.hits).sum(-1) / most.clamp(min=1))
