"""Implements all the built-in schedules as one class."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.numbers import whole_number


@dataclass(frozen=True)
class BuiltInSchedule:
    """A schedule as data, so that equal schedules share compiled code and a checkpoint can store them."""

    shape: str
    warmup: int = 0
    steps: int = 1
    final: float = 0.0
    power: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "warmup", whole_number("A schedule's warmup", self.warmup, 0, 2**53))
        least_steps = 1 if self.shape in ("constant", "inverse_sqrt") else self.warmup + 1
        object.__setattr__(self, "steps", whole_number("A schedule's steps", self.steps, least_steps, 2**53))
        if not (0 <= self.final < math.inf and 0 <= self.power < math.inf):
            raise ValueError(f"A schedule's final and power must be 0 or more, not {self.final} and {self.power}.")

    def __call__(self, step: Tensor) -> Tensor:
        step = torch.as_tensor(step, dtype=torch.float64)
        warmup_factor = ((step + 1) / max(self.warmup, 1)).clamp(max=1)
        if self.shape == "constant":
            return warmup_factor
        if self.shape == "inverse_sqrt":
            return torch.minimum(warmup_factor, (max(self.warmup, 1) / (step + 1)).sqrt())
        progress = ((step - self.warmup) / (self.steps - self.warmup)).clamp(0, 1)
        decay = (1 + torch.cos(math.pi * progress)) / 2 if self.shape == "cosine" else (1 - progress) ** self.power
        return warmup_factor * (self.final + (1 - self.final) * decay)
