"""The keys of `noise.py`, for kernels."""

from __future__ import annotations

from .. import noise
from .drivers import inline

_mix = inline(noise.mix)


@inline
def absorb(key: int, word: int) -> int:
    return _mix(((key + noise.GOLDEN) ^ word) & noise.MASK)


@inline
def table_key(seed: int, step: int, salt: int) -> int:
    return absorb(absorb(absorb(absorb(0, seed >> 32), seed), step), salt)


@inline
def row_key(key: int, row_id: int) -> int:
    """The two words that `row_noise` makes of an id, in one."""
    return absorb(key, row_id) | _mix((row_id >> 32) & noise.MASK) << 32
