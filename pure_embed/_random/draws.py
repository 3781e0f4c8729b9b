"""Distributions. Each has a public function of a key, and one of a stream that `using` shares."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pure_embed_kernels import noise

from .._base.errors import described
from .keys import Key, Shape, Stream, as_shape, for_draws


def _real(dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None and not dtype.is_floating_point:
        raise TypeError(f"Real numbers are drawn in a floating-point dtype, not in {dtype}.")
    return dtype or torch.get_default_dtype()


def uniform(
    key: Key,
    shape: Shape = (),
    low: float | Tensor = 0.0,
    high: float | Tensor = 1.0,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Real numbers from `low` up to `high`, all equally likely.

    Args:
        key: Decides the numbers, and their device.
        shape: Of the result.
        low: The least value. It may be a tensor that broadcasts, as may `high`.
        high: The end of the range. From 0 to 1 it is never drawn; otherwise rounding may reach it.
        dtype: By default torch's.

    Returns:
        A tensor of `shape`.

    Example:
        >>> bool((pe.random.uniform(pe.random.key(0), (2, 3), low=5, high=6) >= 5).all())
        True
    """
    return low + (high - low) * for_draws(key).unit(as_shape(shape), _real(dtype))


def normal(key: Key, shape: Shape = (), *, dtype: torch.dtype | None = None) -> Tensor:
    """Normal numbers of mean 0 and deviation 1. Their last bits may differ between devices, and when compiled.

    Args:
        key: Decides the numbers, and their device.
        shape: Of the result.
        dtype: By default torch's.

    Returns:
        A tensor of `shape`.

    Example:
        >>> round(float(pe.random.normal(pe.random.key(0), 100_000).std()), 1)
        1.0
    """
    return standard_normal(for_draws(key), as_shape(shape), _real(dtype))


def standard_normal(stream: Stream, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    # Half a step off the grid, so that the range is symmetric and leaves out -1.
    inside = 2 * stream.unit(shape, wide) - 1 + torch.finfo(wide).eps / 2
    return (math.sqrt(2) * inside.erfinv()).to(dtype)


def randint(key: Key, shape: Shape, low: int | Tensor, high: int | Tensor) -> Tensor:
    """Integers from `low` to `high - 1`, all equally likely, such as the ids of negatives.

    Args:
        key: Decides the numbers, and their device.
        shape: Of the result.
        low: The least value. It may be a tensor that broadcasts, as may `high`.
        high: One more than the greatest. Where a tensor of them is not over `low`, the result is `low`.

    Returns:
        An int64 tensor of `shape`.

    Example:
        >>> pe.random.randint(pe.random.key(0), (100,), 3, 6).unique().tolist()
        [3, 4, 5]
    """
    return integers(for_draws(key), as_shape(shape), low, high)


def integers(stream: Stream, shape: Sequence[int], low: int | Tensor, high: int | Tensor) -> Tensor:
    span = high - low
    if isinstance(span, float) or (isinstance(span, Tensor) and span.is_floating_point()):
        raise TypeError("The low and high of randint must be integers.")
    if not isinstance(span, Tensor) and not 0 < span < 2**63:
        raise ValueError(f"randint needs low < high, less than 2**63 apart, not {low} and {high}.")
    return low + stream.wide_bits(shape) % (span.clamp(min=1) if isinstance(span, Tensor) else span)


def bernoulli(key: Key, p: float | Tensor = 0.5, shape: Shape | None = None) -> Tensor:
    """Booleans, each true with the chance `p`.

    Args:
        key: Decides the numbers, and their device.
        p: From 0 to 1. It may be a tensor that broadcasts.
        shape: Of the result; by default that of `p`.

    Returns:
        A boolean tensor of `shape`.

    Example:
        >>> pe.random.bernoulli(pe.random.key(0), torch.tensor([0.0, 1.0])).tolist()
        [False, True]
    """
    if shape is None:
        shape = p.shape if isinstance(p, Tensor) else ()
    return coins(for_draws(key), p, as_shape(shape))


def coins(stream: Stream, p: float | Tensor, shape: Sequence[int]) -> Tensor:
    if isinstance(p, Tensor):
        return stream.bits(shape) < (p.detach().double() * 2.0**32).long()
    if not 0 <= p <= 1:
        raise ValueError(f"A chance must be from 0 to 1, not {p}.")
    return stream.bits(shape) < int(p * 2.0**32)


def categorical(key: Key, logits: Tensor, axis: int = -1, shape: Shape | None = None) -> Tensor:
    """Indices along an axis of `logits`, with the chances `logits.softmax(axis)`. It costs categories plus draws.

    Args:
        key: Decides the numbers.
        logits: Logarithms of chances, up to a constant. A category at -inf is never drawn.
        axis: That of the categories.
        shape: Of the result. It must end with the other axes of `logits`, which are its default.

    Returns:
        An int64 tensor of `shape`.

    Example:
        >>> counts = torch.tensor([0.0, 5.0, 5.0])
        >>> pe.random.categorical(pe.random.key(0), counts.log(), shape=100).unique().tolist()
        [1, 2]
    """
    if not isinstance(logits, Tensor) or not logits.dim() or not logits.shape[axis]:
        raise ValueError(f"categorical needs a tensor with an axis of categories, not {described(logits)}.")
    chances = logits.detach().movedim(axis, -1).double().softmax(-1)
    each = chances.shape[:-1]
    whole = each if shape is None else as_shape(shape)
    if len(whole) < len(each) or tuple(whole[len(whole) - len(each) :]) != tuple(each):
        raise ValueError(f"The shape {list(whole)} must end with the other axes of the logits, {list(each)}.")
    draws = math.prod(whole[: len(whole) - len(each)])
    return choices(for_draws(key), chances, draws).movedim(-1, 0).reshape(whole)


def choices(stream: Stream, weights: Tensor, draws: int) -> Tensor:
    """`[..., draws]` indices along the last axis, with replacement."""
    ends = weights.double().cumsum(-1)
    points = stream.unit((*ends.shape[:-1], draws), torch.float64).to(ends.device) * ends[..., -1:]
    return torch.searchsorted(ends.contiguous(), points, right=True).clamp(max=ends.shape[-1] - 1)


def permutation(key: Key, x: int | Tensor, axis: int = 0) -> Tensor:
    """A random order.

    Args:
        key: Decides the order.
        x: A tensor to shuffle, or a number n for the integers from 0 to n - 1.
        axis: Along which a tensor is shuffled.

    Returns:
        A new tensor.

    Example:
        >>> sorted(pe.random.permutation(pe.random.key(0), 4).tolist())
        [0, 1, 2, 3]
    """
    if not isinstance(x, Tensor):
        return order(for_draws(key), x)
    return x.index_select(axis, order(for_draws(key), x.shape[axis]).to(x.device))


def order(stream: Stream, count: int) -> Tensor:
    return stream.wide_bits((count,)).argsort(stable=True)


def dropout(x: Tensor, p: float | Tensor, key: Tensor | int) -> Tensor:
    """Zeroes each element with the chance `p`, and scales the rest by 1/(1 - p). The same key gives the same mask.

    In the loss of a `make_step`, `nn.Dropout` is pure too. This one takes `p` as a tensor, which a sweep can vary.

    Args:
        x: Of any shape.
        p: From 0 to 1.
        key: As `make_step(..., with_key=True)` passes. For more masks use `key + 1`, `key + 2` and so on.

    Returns:
        A tensor like `x`.

    Example:
        >>> pe.dropout(torch.ones(100), 0.5, key=7).unique().tolist()
        [0.0, 2.0]
    """
    if not isinstance(p, Tensor) and not 0 <= p <= 1:
        raise ValueError(f"The chance p of dropout must be from 0 to 1, not {p}.")
    if not (key.dim() == 0 and key.dtype == torch.int64 if isinstance(key, Tensor) else isinstance(key, int)):
        raise TypeError(f"The key of dropout must be an integer or an int64 tensor of no axes, not {described(key)}.")
    width = x.shape[-1] if x.dim() else 1
    rows = torch.arange(x.numel() // max(width, 1), device=x.device)
    kept = noise.row_noise(noise.step_key(key, 0), rows, slice(0, width), torch.float32).view(x.shape) >= p
    return torch.where(kept, x / (1 - p + (p == 1)), 0)
