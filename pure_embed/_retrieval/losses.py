"""The softmax over all items, estimated from a sample of them."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.errors import described


class _DtypeFamily(NamedTuple):
    name: str
    includes: Callable[[torch.dtype], bool]


_INTEGERS = _DtypeFamily(
    "integers", lambda dtype: not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
)
_FLOATS = _DtypeFamily("floating-point numbers", lambda dtype: dtype.is_floating_point)
_REAL = _DtypeFamily("real numbers", lambda dtype: not dtype.is_complex)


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
        negatives: `[n, dim]` for all queries, or `[..., n, dim]` for each query separately.
        positive_ids: `[...]`. Given with `negative_ids`, a negative that is a query's own target is left out for it.
        negative_ids: `[n]` or `[..., n]`.
        positive_log_q: Subtracted from each positive's logit, for when the positives are a sample too. One
            number or `[...]`.
        negative_log_q: Subtracted from each negative's logit. One number, `[n]` or `[..., n]`. A negative at
            -inf cannot have been drawn, and is left out as padding.
        weights: `[...]`, for a weighted mean. Give padding a weight of 0.

    Returns:
        One number of at least float32, which is 0 if nothing has any weight.

    Example:
        >>> items = torch.eye(3)  # with every item as a negative, it is the whole softmax
        >>> ids = {"positive_ids": torch.tensor([0]), "negative_ids": torch.arange(3)}
        >>> loss = pe.retrieval.sampled_softmax(torch.zeros(1, 3), items[:1], items, **ids)
        >>> round(float(loss.exp()), 4)
        3.0
    """
    _check_rows(queries, positives, negatives)
    batch_shape = tuple(queries.shape[:-1])
    negative_shapes = [(negatives.shape[-2],), (*batch_shape, negatives.shape[-2])]
    if (positive_ids is None) != (negative_ids is None):
        raise ValueError("To leave out accidental hits, pass both positive_ids and negative_ids.")
    if positive_ids is not None:
        _check("positive_ids", positive_ids, _INTEGERS, [batch_shape])
        _check("negative_ids", negative_ids, _INTEGERS, [tuple(negatives.shape[:-1])])

    # Sums over many queries or negatives would overflow in half precision.
    dtype = functools.reduce(torch.promote_types, (queries.dtype, positives.dtype, negatives.dtype), torch.float32)
    if weights is None:
        query_weights = queries.new_ones(batch_shape, dtype=dtype)
    else:
        query_weights = _check("weights", weights, _REAL, [batch_shape]).to(dtype)
    target_log_q = _as_log_q("positive_log_q", positive_log_q, [batch_shape], like=query_weights)
    sample_log_q = _as_log_q("negative_log_q", negative_log_q, negative_shapes, like=query_weights)

    # Whatever is left out may be infinite. It is replaced before any product, or the gradient would have 0 * inf = NaN.
    is_counted = (query_weights != 0) & (target_log_q != -math.inf)
    could_be_drawn = sample_log_q != -math.inf
    queries, positives = (torch.where(is_counted.unsqueeze(-1), rows, 0).to(dtype) for rows in (queries, positives))
    positive_logits = (queries * positives).sum(-1) - torch.where(is_counted, target_log_q, 0)
    is_compared = is_counted.unsqueeze(-1) & could_be_drawn
    if negatives.dim() == 2:
        negative_logits = queries @ negatives.to(dtype).T
    else:
        negative_logits = (torch.where(is_compared.unsqueeze(-1), negatives, 0) * queries.unsqueeze(-2)).sum(-1)
    if positive_ids is not None and negative_ids is not None:
        is_compared = is_compared & (negative_ids != positive_ids.unsqueeze(-1))
    negative_logits = torch.where(is_compared, negative_logits - sample_log_q, -math.inf)

    # The positive is among the logits, so their peak is finite even where every negative has been left out.
    peak = (
        torch.maximum(positive_logits, negative_logits.amax(-1)).detach()
        if negative_logits.shape[-1]
        else positive_logits.detach()
    )
    losses = ((positive_logits - peak).exp() + (negative_logits - peak.unsqueeze(-1)).exp().sum(-1)).log() + (
        peak - positive_logits
    )
    total = query_weights.sum()
    return (losses * query_weights).sum() / torch.where(total == 0, 1, total)


def _check(name: str, tensor: object, family: _DtypeFamily, shapes: Sequence[tuple[int, ...]]) -> Tensor:
    if not isinstance(tensor, Tensor) or not family.includes(tensor.dtype):
        raise TypeError(f"The {name} must be a tensor of {family.name}, not {described(tensor)}.")
    if not any(tuple(tensor.shape) == shape for shape in shapes):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"The {name} must have shape {wanted}, not {list(tensor.shape)}.")
    return tensor


def _as_log_q(name: str, value: Tensor | float, shapes: Sequence[tuple[int, ...]], like: Tensor) -> Tensor:
    if isinstance(value, numbers.Real):
        return like.new_ones(()) * value
    return _check(name, value, _REAL, [(), *shapes]).to(like.dtype)


def _check_rows(queries: Tensor, positives: Tensor, negatives: Tensor) -> None:
    for name, rows in (("queries", queries), ("negatives", negatives)):
        if not isinstance(rows, Tensor) or not rows.is_floating_point() or not rows.dim():
            raise TypeError(f"The {name} must be a floating-point tensor of rows, not {described(rows)}.")
    _check("positives", positives, _FLOATS, [tuple(queries.shape)])
    has_axes = negatives.dim() == 2 or (negatives.dim() > 2 and negatives.shape[:-2] == queries.shape[:-1])
    if not has_axes or negatives.shape[-1] != queries.shape[-1]:
        raise ValueError(
            f"Queries of shape {list(queries.shape)} need negatives of [n, dim] or [..., n, dim], "
            f"not {list(negatives.shape)}."
        )
