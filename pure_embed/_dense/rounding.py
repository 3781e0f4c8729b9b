"""Rounds half-precision dense parameters stochastically, so that updates below their precision still add up.

The noise follows from the step, a buffer's first leaf and an element's index in that buffer. So a state stores nothing
for it, a resumed run repeats, and all ranks round alike.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels import noise
from pure_embed_kernels.reference.primitives import run_body
from pure_embed_kernels.rules.program import Program
from pure_embed_kernels.rules.tracer import Extent, Value, primitive, replay, round_stochastically, source, to_program

HALF_DTYPES = (torch.float16, torch.bfloat16)
_SALT = noise.salt("the rounding of dense parameters")
# Below this, `round_stochastically` takes larger steps than bfloat16 has, and would move numbers that need no rounding.
_LEAST_ROUNDED = 2.0**-119


def noise_key(first_leaf: int) -> int:
    return noise.absorb(_SALT, first_leaf)


def _rounded(exact: Any, dtype: torch.dtype) -> Value:
    return primitive("where", exact.abs() < _LEAST_ROUNDED, exact, round_stochastically(exact, dtype))


@functools.lru_cache(maxsize=256)
def with_rounding(rule: Program, dtype: torch.dtype) -> Program:
    """Returns the rule that a kernel runs on parameters of this dtype."""
    if dtype not in HALF_DTYPES:
        return rule
    exact, *slots = replay(rule, row=source("buffer", Extent.ELEMENT), grad=source("grad", Extent.ELEMENT))
    return to_program([_rounded(exact, dtype), *slots])


@functools.cache
def _rounding_program(dtype: torch.dtype) -> Program:
    return to_program([_rounded(source("buffer", Extent.ELEMENT), dtype)])


def stored_as(dtype: torch.dtype, exact: Tensor, first_leaf: int, step: Tensor) -> Tensor:
    """Returns a buffer's new parameters in `dtype`. A derivative passes straight through the rounding."""
    if dtype not in HALF_DTYPES or exact.dtype == dtype:
        return exact.to(dtype)
    drawn = noise.row_noise(noise_key(first_leaf), step.unsqueeze(0), slice(0, exact.numel()), torch.float32)
    return rounded_at_random(exact.float(), dtype, drawn.view(exact.shape))


def rounded_at_random(exact: Tensor, dtype: torch.dtype, drawn: Tensor) -> Tensor:
    """Rounds float32 numbers stochastically to `dtype`. `drawn` has a uniform random number for each."""
    (rounded,) = run_body(_rounding_program(dtype), [], [exact], {"noise": drawn})
    return rounded.to(dtype)
