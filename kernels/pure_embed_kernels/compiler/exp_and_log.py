"""Exponentials and logarithms. For float32 they are series, because the C library takes one number at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .expressions import Expression, maximum, minimum, where

# The first term has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_FRACTION_BITS, _EXPONENT_BIAS = 23, 127
_BITS_OF_ROOT_HALF = 0x3F3504F3
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -104.0, 89.0  # beyond these, `exp` is 0 or infinite


def _polynomial(x: Expression, coefficients: Sequence[float]) -> Expression:
    """Evaluates a polynomial whose first coefficient is the constant term."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _power_of_two(exponent: Expression) -> Expression:
    return ((exponent + _EXPONENT_BIAS) << _FRACTION_BITS).bits_as(torch.float32)


def _split_exponential(x: Expression) -> tuple[Expression, Expression]:
    """Returns a whole n and a small p, for which `exp(x)` is `2**n * (1 + p)`."""
    x = minimum(maximum(x, _LOWEST_EXPONENT), _HIGHEST_EXPONENT)
    doublings = (x * (1 / math.log(2))).apply("round")
    rest = x - doublings * _LN2_HIGH - doublings * _LN2_LOW
    series = _polynomial(rest, [1 / math.factorial(order) for order in range(2, 8)])
    return doublings.to(torch.int32), rest + rest * rest * series


def _scaled(x: Expression, doublings: Expression) -> Expression:
    """Returns `x * 2**doublings`. It uses two factors, as the power may be out of range where the product is not."""
    half = doublings >> 1
    return x * _power_of_two(half) * _power_of_two(doublings - half)


def exp(x: Expression) -> Expression:
    if x.dtype == torch.float64:
        return x.apply("exp")
    doublings, excess = _split_exponential(x)
    return _scaled(excess + 1, doublings)


def expm1(x: Expression) -> Expression:
    if x.dtype == torch.float64:
        return x.apply("expm1")
    doublings, excess = _split_exponential(x)
    return where(doublings.equals(0), excess, _scaled(excess + 1, doublings) - 1)


def log(x: Expression) -> Expression:
    if x.dtype == torch.float64:
        return x.apply("log")
    is_subnormal = x < torch.finfo(torch.float32).tiny
    bits = where(is_subnormal, x * 2.0**_FRACTION_BITS, x).bits_as(torch.int32)
    # What is left after these doublings lies between the roots of a half and of two.
    doublings = (bits - _BITS_OF_ROOT_HALF) >> _FRACTION_BITS
    rest = (bits - (doublings << _FRACTION_BITS)).bits_as(torch.float32)
    exponent = where(is_subnormal, doublings - _FRACTION_BITS, doublings).to(torch.float32)
    ratio = (rest - 1) / (rest + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / order for order in range(1, 11, 2)])
    result = exponent * _LN2_HIGH + (series + exponent * _LN2_LOW)
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Expression) -> Expression:
    if x.dtype == torch.float64:
        return x.apply("log1p")
    rounded = x + 1
    # The last factor makes up for what the rounding has lost.
    return where(rounded.equals(1) | x.equals(math.inf), x, log(rounded) * (x / (rounded - 1)))


def tanh(x: Expression) -> Expression:
    excess = expm1(abs(x) * -2)
    return (excess / (excess + 2)).apply("copysign", x)


def sigmoid(x: Expression) -> Expression:
    return 1 / (exp(-x) + 1)
