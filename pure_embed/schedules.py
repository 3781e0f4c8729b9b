"""Learning-rate schedules, for an optimizer's `schedule=`.

A schedule is a pure function from the number of updates so far, a float64 tensor, to the factor that multiplies the
learning rate. Any such function in plain torch will do.
"""

from __future__ import annotations

from ._optim.method import Schedule
from ._optim.schedule import BuiltInSchedule

__all__ = ["constant", "cosine", "inverse_sqrt", "linear_warmup", "polynomial"]


def constant() -> Schedule:
    """Always 1."""
    return BuiltInSchedule("constant")


def linear_warmup(steps: int) -> Schedule:
    """1/steps, 2/steps, and so on up to 1, where it stays."""
    return BuiltInSchedule("constant", steps)


def polynomial(steps: int, *, power: float = 1.0, final: float = 0.0, warmup: int = 0) -> Schedule:
    """A linear warm-up, then from 1 to `final` at `steps`, as (the share of the way left) ** `power`."""
    return BuiltInSchedule("polynomial", warmup, steps, float(final), float(power))


def cosine(steps: int, *, final: float = 0.0, warmup: int = 0) -> Schedule:
    """A linear warm-up, then half a cosine from 1 to `final` at `steps`."""
    return BuiltInSchedule("cosine", warmup, steps, float(final))


def inverse_sqrt(warmup: int = 1) -> Schedule:
    """A linear warm-up, then √(warmup/t) in update t."""
    return BuiltInSchedule("inverse_sqrt", warmup)
