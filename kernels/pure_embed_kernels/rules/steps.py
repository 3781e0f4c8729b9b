"""Keeps a step's number exactly in a slot of float32, which has every integer only up to 2**24.

A later step is stored as a negative number. Its digits are the step's offset in an *era* of 2**23 steps, and its
exponent is the era's number. The eras go round, so the distance between two steps is right up to 800 million.
"""

from __future__ import annotations

import torch
from torch import Tensor

_EXACT = 2**24
_ERA = 2**23
_ERAS = 96  # more would overflow
_POWERS = (64, 32, 16, 8, 4, 2, 1)  # products with powers of two are exact on every device, unlike `pow` and `log`


def _split(step: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the era and the offset in it."""
    eras = (step * (1 / _ERA)).floor()
    return eras - ((eras + 0.5) * (1 / _ERAS)).floor() * _ERAS, step - eras * _ERA


def stored_step(step: Tensor) -> Tensor:
    """Returns the number that a slot holds for `step`, which must be float64."""
    era, offset = _split(step)
    stored = -(offset + _ERA)
    for power in _POWERS:
        stored, era = torch.where(era >= power, stored * 2.0**power, stored), era - (era >= power) * power
    return torch.where(step <= _EXACT, step, stored)


def steps_since(stored: Tensor, step: Tensor) -> Tensor:
    """Returns `step` less the one that is `stored`. It is exact up to 2**24."""
    return torch.where(step > _EXACT, _late_steps_since(stored, step), step - stored.abs())


def _late_steps_since(stored: Tensor, step: Tensor) -> Tensor:
    digits, late_era = -stored, stored * 0
    for power in _POWERS:
        is_over = digits >= _ERA * 2.0**power
        digits, late_era = torch.where(is_over, digits * 2.0**-power, digits), late_era + is_over * power
    early_era, early_offset = _split(stored)
    era, offset = _split(step)
    eras = era - torch.where(stored < 0, late_era, early_era)
    eras = torch.where(eras < 0, eras + _ERAS, eras)
    return eras * _ERA + (offset - torch.where(stored < 0, digits - _ERA, early_offset))


def counted(count: Tensor, step: Tensor) -> Tensor:
    """Returns `count` + 1. Past 2**24 that would be lost in float32, so it adds 256 in every 256th step."""
    is_256th_step = step - (step * (1 / 256)).floor() * 256 == 0
    return count + torch.where(count < _EXACT, 1, is_256th_step * 256)
