"""Distributions. Each has a public function that takes a key, and most have one on a stream for `using` to call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from pure_embed_kernels import noise

from .._base.errors import described
from .keys import Key, Shape, Stream, as_shape, stream_for_draws

# Up to this range, a remainder of 63 random bits is fair: any two chances differ by under one part in 30,000.
_WIDEST_BY_REMAINDER = 2**48
_TRIES = 32


def _floating_dtype(dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None and not dtype.is_floating_point:
        raise TypeError(f"Real numbers are drawn in a floating-point dtype, not in {dtype}.")
    return dtype or torch.get_default_dtype()


def _broadcast_shape(shape: Shape, *parameters: object) -> tuple[int, ...]:
    """Broadcasts `shape` with the tensors among `parameters`, so that each of their elements gets a separate draw."""
    shapes = [parameter.shape for parameter in parameters if isinstance(parameter, Tensor)]
    if not shapes:
        return as_shape(shape)
    try:
        return tuple(torch.broadcast_shapes(as_shape(shape), *shapes))
    except RuntimeError:
        raise ValueError(f"Parameters of the shapes {list(map(list, shapes))} do not fit the shape {shape}.") from None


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
        shape: The shape of the result.
        low: The least value. It may be a tensor that broadcasts, as may `high`.
        high: The end of the range. From 0 to 1 it is never drawn; otherwise rounding may reach it.
        dtype: By default torch's.

    Returns:
        A tensor of `shape`, broadcast with the ends.

    Example:
        >>> bool((pe.random.uniform(pe.random.key(0), (2, 3), low=5, high=6) >= 5).all())
        True
    """
    unit = stream_for_draws(key).unit(_broadcast_shape(shape, low, high), _floating_dtype(dtype))
    if unit.itemsize < 4:  # the distance between the ends may overflow
        return (low + (high - low) * unit.float()).to(unit.dtype)
    drawn = low + (high - low) * unit
    return drawn if dtype is None else drawn.to(dtype)


def normal(key: Key, shape: Shape = (), *, dtype: torch.dtype | None = None) -> Tensor:
    """Normal numbers of mean 0 and deviation 1. Their last bits may differ between devices, and when compiled.

    Args:
        key: Decides the numbers, and their device.
        shape: The shape of the result.
        dtype: By default torch's.

    Returns:
        A tensor of `shape`.

    Example:
        >>> round(float(pe.random.normal(pe.random.key(0), 100_000).std()), 1)
        1.0
    """
    return standard_normal(stream_for_draws(key), as_shape(shape), _floating_dtype(dtype))


def standard_normal(stream: Stream, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    compute_dtype = torch.promote_types(dtype, torch.float32)
    # The numbers are shifted by half a step, so that the range is symmetric and leaves out -1.
    centered = 2 * stream.unit(shape, compute_dtype) - 1 + torch.finfo(compute_dtype).eps / 2
    return (math.sqrt(2) * centered.erfinv()).to(dtype)


def randint(key: Key, shape: Shape, low: int | Tensor, high: int | Tensor) -> Tensor:
    """Integers from `low` to `high - 1`, all equally likely, such as the ids of negatives.

    Args:
        key: Decides the numbers, and their device.
        shape: The shape of the result.
        low: The least value. It may be a tensor that broadcasts, as may `high`.
        high: One more than the greatest. Where a tensor of them is not over `low`, the result is `low`.

    Returns:
        An int64 tensor of `shape`.

    Example:
        >>> pe.random.randint(pe.random.key(0), (100,), 3, 6).unique().tolist()
        [3, 4, 5]
    """
    return integers(stream_for_draws(key), _broadcast_shape(shape, low, high), low, high)


def integers(stream: Stream, shape: Sequence[int], low: int | Tensor, high: int | Tensor) -> Tensor:
    low, high = _as_bound(low), _as_bound(high)
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        span = torch.as_tensor(high - low)
        # A distance of 2**63 or more has wrapped round, and the lower half of that range is drawn from.
        span = torch.where(torch.as_tensor(high > low), torch.where(span > 0, span, 2**63 - 1), 1)
        return low + stream.wide_bits(shape) % span
    if not -(2**63) <= low < high <= 2**63:
        raise ValueError(f"randint needs low < high, both within 64 bits, not {low} and {high}.")
    if high - low <= _WIDEST_BY_REMAINDER:
        return low + stream.wide_bits(shape) % (high - low)
    return _by_rejection(stream, shape, low, high)


def _as_bound(bound: object) -> int | Tensor:
    if isinstance(bound, Tensor) and not (bound.is_floating_point() or bound.is_complex()):
        return bound.long()
    if isinstance(bound, np.integer):
        return int(bound)
    if not isinstance(bound, int | torch.SymInt):
        raise TypeError("The low and high of randint must be integers.")
    return cast(int, bound)


def _by_rejection(stream: Stream, shape: Sequence[int], low: int, high: int) -> Tensor:
    """Each try draws from the next power of two, so it falls in the range with a chance of over a half."""
    halves = stream.bits((2, _TRIES, *shape))
    tries = (halves[0] << 32) + halves[1]
    bits = (high - low - 1).bit_length()
    tries = tries if bits == 64 else low + (tries & (2**bits - 1))
    fits = (tries >= low) & (tries <= high - 1)
    return tries.gather(0, fits.long().argmax(0, keepdim=True)).squeeze(0).clamp(low, high - 1)


def bernoulli(key: Key, p: float | Tensor = 0.5, shape: Shape | None = None) -> Tensor:
    """Booleans, each true with the chance `p`.

    Args:
        key: Decides the numbers, and their device.
        p: From 0 to 1. It may be a tensor that broadcasts.
        shape: The shape of the result; by default that of `p`.

    Returns:
        A boolean tensor of `shape`.

    Example:
        >>> pe.random.bernoulli(pe.random.key(0), torch.tensor([0.0, 1.0])).tolist()
        [False, True]
    """
    if shape is None:
        shape = p.shape if isinstance(p, Tensor) else ()
    return booleans(stream_for_draws(key), p, _broadcast_shape(shape, p))


def booleans(stream: Stream, p: float | Tensor, shape: Sequence[int]) -> Tensor:
    if isinstance(p, Tensor):
        return stream.bits(shape) < (p.detach().double() * 2.0**32).long()
    if not 0 <= p <= 1:
        raise ValueError(f"A chance must be from 0 to 1, not {p}.")
    return stream.bits_below(int(p * 2.0**32), shape)


def categorical(key: Key, logits: Tensor, axis: int = -1, shape: Shape | None = None) -> Tensor:
    """Indices along an axis of `logits`, with the chances `logits.softmax(axis)`. It costs categories plus draws.

    Args:
        key: Decides the numbers.
        logits: Logarithms of chances, up to a constant. A category at -inf or NaN is never drawn, and where there
            is no other, the result is -1. If any are at inf, they share all the chance.
        axis: The axis of the categories.
        shape: The shape of the result. It must end with the other axes of `logits`, which are its default.

    Returns:
        An int64 tensor of `shape`.

    Example:
        >>> counts = torch.tensor([0.0, 5.0, 5.0])
        >>> pe.random.categorical(pe.random.key(0), counts.log(), shape=100).unique().tolist()
        [1, 2]
    """
    if not isinstance(logits, Tensor) or not logits.dim() or not logits.shape[axis]:
        raise ValueError(f"categorical needs a tensor with an axis of categories, not {described(logits)}.")
    logits = logits.detach().movedim(axis, -1).double()
    logits = torch.where(logits.isnan(), -math.inf, logits)
    is_certain = logits == math.inf
    chances = torch.where(is_certain.any(-1, keepdim=True), is_certain.double(), logits.softmax(-1).nan_to_num(0))
    batch_shape = chances.shape[:-1]
    result_shape = batch_shape if shape is None else as_shape(shape)
    draw_axes = len(result_shape) - len(batch_shape)
    if draw_axes < 0 or tuple(result_shape[draw_axes:]) != tuple(batch_shape):
        raise ValueError(
            f"The shape {list(result_shape)} must end with the other axes of the logits, {list(batch_shape)}."
        )
    draws = math.prod(result_shape[:draw_axes])
    return choices(stream_for_draws(key), chances, draws).movedim(-1, 0).reshape(result_shape)


def choices(stream: Stream, weights: Tensor, draws: int) -> Tensor:
    """Draws `[..., draws]` indices along the last axis of `weights`, with replacement."""
    ends = weights.double().cumsum(-1)
    points = stream.unit((*ends.shape[:-1], draws), torch.float64).to(ends.device) * ends[..., -1:]
    # Rounding may put a point at the very end, which belongs to the last category that has a chance.
    last = torch.where(weights > 0, torch.arange(ends.shape[-1], device=ends.device), -1).amax(-1, keepdim=True)
    return torch.searchsorted(ends.contiguous(), points, right=True).minimum(last)


def permutation(key: Key, x: int | Tensor, axis: int = 0) -> Tensor:
    """A random order.

    Args:
        key: Decides the order.
        x: A tensor to shuffle, or a number n for the integers from 0 to n - 1.
        axis: The axis along which a tensor is shuffled.

    Returns:
        A new tensor.

    Example:
        >>> sorted(pe.random.permutation(pe.random.key(0), 4).tolist())
        [0, 1, 2, 3]
    """
    if not isinstance(x, Tensor):
        return random_order(stream_for_draws(key), x)
    return x.index_select(axis, random_order(stream_for_draws(key), x.shape[axis]).to(x.device))


def random_order(stream: Stream, count: int) -> Tensor:
    return stream.wide_bits((count,)).argsort(stable=True)


def dropout(x: Tensor, p: float | Tensor, key: Tensor | int) -> Tensor:
    """Zeroes each element with the chance `p`, and scales the rest by 1/(1 - p). The same key gives the same mask.

    In the loss of a `make_step`, `nn.Dropout` is pure too. This one takes `p` as a tensor, which a sweep can vary.

    Args:
        x: A tensor of any shape.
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
    if isinstance(p, Tensor) and torch.broadcast_shapes(p.shape, x.shape) != x.shape:
        raise ValueError(f"The chance p of dropout has shape {list(p.shape)}, which does not fit {list(x.shape)}.")
    if isinstance(key, np.integer):
        key = int(key)
    is_key = (key.dim() == 0 and key.dtype == torch.int64) if isinstance(key, Tensor) else isinstance(key, int)
    if not is_key:
        raise TypeError(f"The key of dropout must be an integer or an int64 tensor of no axes, not {described(key)}.")
    width = x.shape[-1] if x.dim() else 1
    rows = torch.arange(x.numel() // max(width, 1), device=x.device)
    kept = noise.row_noise(noise.step_key(key, 0), rows, slice(0, width), torch.float32).view(x.shape) >= p
    return torch.where(kept, x / (1 - p + (p == 1)), 0)
