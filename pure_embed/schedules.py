"""Learning-rate schedules, for an optimizer's `schedule=`.

A schedule is a pure function from the number of updates so far, a float64 tensor, to the factor that multiplies the
learning rate. Any such function in plain torch will do.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ._base.numbers import whole_number
from ._optim.method import Schedule

__all__ = ["constant", "cosine", "inverse_sqrt", "linear_warmup", "polynomial"]


@dataclass(frozen=True)
class _BuiltIn:
    """Data, not a closure: equal schedules share compiled code, and go into a checkpoint."""

    shape: str
    warmup: int = 0
    steps: int = 1
    final: float = 0.0
    power: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "warmup", whole_number("A schedule's warmup", self.warmup, 0, 2**53))
        first = 1 if self.shape in ("constant", "inverse_sqrt") else self.warmup + 1
        object.__setattr__(self, "steps", whole_number("A schedule's steps", self.steps, first, 2**53))
        if not (0 <= self.final < math.inf and 0 <= self.power < math.inf):
            raise ValueError(f"A schedule's final and power must be 0 or more, not {self.final} and {self.power}.")

    def __call__(self, step: Tensor) -> Tensor:
        step = torch.as_tensor(step, dtype=torch.float64)
        rising = ((step + 1) / max(self.warmup, 1)).clamp(max=1)
        if self.shape == "constant":
            return rising
        if self.shape == "inverse_sqrt":
            return torch.minimum(rising, (max(self.warmup, 1) / (step + 1)).sqrt())
        done = ((step - self.warmup) / (self.steps - self.warmup)).clamp(0, 1)
        left = (1 + torch.cos(math.pi * done)) / 2 if self.shape == "cosine" else (1 - done) ** self.power
        return rising * (self.final + (1 - self.final) * left)


def constant() -> Schedule:
    """Always 1."""
    return _BuiltIn("constant")


def linear_warmup(steps: int) -> Schedule:
    """1/steps, 2/steps, and so on up to 1, where it stays."""
    return _BuiltIn("constant", steps)


def polynomial(steps: int, *, power: float = 1.0, final: float = 0.0, warmup: int = 0) -> Schedule:
    """A linear warm-up, then from 1 to `final` at `steps`, as (the share of the way left) ** `power`."""
    return _BuiltIn("polynomial", warmup, steps, float(final), float(power))


def cosine(steps: int, *, final: float = 0.0, warmup: int = 0) -> Schedule:
    """A linear warm-up, then half a cosine from 1 to `final` at `steps`."""
    return _BuiltIn("cosine", warmup, steps, float(final))


def inverse_sqrt(warmup: int = 1) -> Schedule:
    """A linear warm-up, then √(warmup/t) in update t."""
    return _BuiltIn("inverse_sqrt", warmup)
