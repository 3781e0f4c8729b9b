"""Learning-rate schedules, for an optimizer's `schedule=`.

A schedule is a pure function from the number of updates so far, a float64 tensor, to the factor that multiplies the
learning rate. Any such function in plain torch will do.
"""

from __future__ import annotations

from ._optim.algorithm import Schedule
from ._optim.schedules import BuiltInSchedule

__all__ = ["constant", "cosine", "inverse_sqrt", "linear_warmup", "polynomial"]


def constant() -> Schedule:
    """Always 1.

    Returns:
        A schedule, for an optimizer's `schedule=`.

    Example:
        >>> pe.schedules.constant()(torch.arange(5)).tolist()
        [1.0, 1.0, 1.0, 1.0, 1.0]
    """
    return BuiltInSchedule("constant")


def linear_warmup(steps: int) -> Schedule:
    """1/steps, 2/steps, and so on up to 1, where it stays.

    Args:
        steps: The number of updates that it takes.

    Returns:
        A schedule, for an optimizer's `schedule=`.

    Example:
        >>> pe.schedules.linear_warmup(4)(torch.arange(5)).tolist()
        [0.25, 0.5, 0.75, 1.0, 1.0]
    """
    return BuiltInSchedule("constant", steps)


def polynomial(steps: int, *, power: float = 1.0, final: float = 0.0, warmup: int = 0) -> Schedule:
    """A linear warm-up, then from 1 to `final` at `steps`, as (the share of the way left) ** `power`.

    Args:
        steps: The number of updates at which it reaches `final`, where it stays.
        power: 1 for a straight line.
        final: The last factor.
        warmup: The number of updates over which it first rises to 1.

    Returns:
        A schedule, for an optimizer's `schedule=`.

    Example:
        >>> pe.schedules.polynomial(4)(torch.arange(5)).tolist()
        [1.0, 0.75, 0.5, 0.25, 0.0]
    """
    return BuiltInSchedule("polynomial", warmup, steps, float(final), float(power))


def cosine(steps: int, *, final: float = 0.0, warmup: int = 0) -> Schedule:
    """A linear warm-up, then half a cosine from 1 to `final` at `steps`.

    Args:
        steps: The number of updates at which it reaches `final`, where it stays.
        final: The last factor.
        warmup: The number of updates over which it first rises to 1.

    Returns:
        A schedule, for an optimizer's `schedule=`.

    Example:
        >>> pe.schedules.cosine(2)(torch.arange(5)).tolist()
        [1.0, 0.5, 0.0, 0.0, 0.0]
    """
    return BuiltInSchedule("cosine", warmup, steps, float(final))


def inverse_sqrt(warmup: int = 1) -> Schedule:
    """A linear warm-up, then √(warmup/t) in update t.

    Args:
        warmup: The number of updates over which it first rises to 1.

    Returns:
        A schedule, for an optimizer's `schedule=`.

    Example:
        >>> float(pe.schedules.inverse_sqrt()(torch.tensor(3)))
        0.5
    """
    return BuiltInSchedule("inverse_sqrt", warmup)
