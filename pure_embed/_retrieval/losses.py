"""The softmax over all items, estimated from a sample of them."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def sampled_softmax(
    queries: Tensor,
    positives: Tensor,
    negatives: Tensor,
    *,
    positive_ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    positive_log_q: Tensor | float = 0.0,
    negative_log_q: Tensor | float = 0.0,
    weights: Tensor | None = None,
) -> Tensor:
    """The mean cross-entropy of each query's positive item against sampled negatives. Logits are inner products.

    To correct for the sampling, pass as `negative_log_q` the logarithm of the number of times that each negative was
    expected among the n: log(n·q) if it is drawn with the chance q. The loss then estimates the softmax over all items.

    Args:
        queries: `[..., dim]`. For a temperature, divide them by it.
        positives: `[..., dim]`, the row of each query's target.
        negatives: `[n, dim]` for all queries, or `[..., n, dim]` for each its own.
        positive_ids: `[...]`. Given with `negative_ids`, a negative that is a query's own target is left out for it.
        negative_ids: `[n]` or `[..., n]`.
        positive_log_q: Subtracted from each positive's logit, for when the positives are a sample too.
        negative_log_q: Subtracted from each negative's logit. One number, `[n]` or `[..., n]`.
        weights: `[...]`, for a weighted mean. Give padding a weight of 0.

    Returns:
        One number, which is 0 if nothing has any weight.

    Example:
        >>> items = torch.eye(3)  # with every item as a negative, it is the whole softmax
        >>> ids = {"positive_ids": torch.tensor([0]), "negative_ids": torch.arange(3)}
        >>> loss = pe.retrieval.sampled_softmax(torch.zeros(1, 3), items[:1], items, **ids)
        >>> round(float(loss.exp()), 4)
        3.0
    """
    _check_shapes(queries, positives, negatives, positive_ids, negative_ids, weights)
    own = (queries * positives).sum(-1) - positive_log_q
    others = queries @ negatives.T if negatives.dim() == 2 else (negatives * queries.unsqueeze(-2)).sum(-1)
    others = others - (negative_log_q.to(others.dtype) if isinstance(negative_log_q, Tensor) else negative_log_q)
    if positive_ids is not None and negative_ids is not None:
        others = torch.where(negative_ids == positive_ids.unsqueeze(-1), -math.inf, others)
    # The positive is among the logits, so their peak is finite even where every negative has been left out.
    peak = torch.maximum(own, others.amax(-1)).detach() if others.shape[-1] else own.detach()
    losses = ((own - peak).exp() + (others - peak.unsqueeze(-1)).exp().sum(-1)).log() + (peak - own)
    shares = torch.ones_like(losses) if weights is None else weights.to(losses.dtype)
    total = shares.sum()
    return torch.where(shares == 0, 0, losses * shares).sum() / torch.where(total == 0, 1, total)


def _check_shapes(
    queries: Tensor,
    positives: Tensor,
    negatives: Tensor,
    positive_ids: Tensor | None,
    negative_ids: Tensor | None,
    weights: Tensor | None,
) -> None:
    each = queries.shape[:-1]
    is_shared = negatives.dim() == 2
    if (
        negatives.dim() < 2
        or negatives.shape[-1] != queries.shape[-1]
        or not (is_shared or negatives.shape[:-2] == each)
    ):
        raise ValueError(
            f"Queries of shape {list(queries.shape)} need negatives of [n, dim] or [..., n, dim], "
            f"not {list(negatives.shape)}."
        )
    if (positive_ids is None) != (negative_ids is None):
        raise ValueError("To leave out accidental hits, pass both positive_ids and negative_ids.")
    for name, tensor, shape in (
        ("positives", positives, queries.shape),
        ("positive_ids", positive_ids, each),
        ("negative_ids", negative_ids, negatives.shape[:-1]),
        ("weights", weights, each),
    ):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"The {name} must have shape {list(shape)}, not {list(tensor.shape)}.")
