"""Optimizers whose rule sees a whole dense tensor at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .algorithm import Schedule

TensorsByName: TypeAlias = Mapping[str, Tensor]
TensorRule: TypeAlias = Callable[[Tensor, Tensor, TensorsByName, TensorsByName], tuple[Tensor, TensorsByName]]


class TensorSlot(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class TensorAlgorithm:
    """The static part of a `TensorOptimizer`, for leaves that have these slots."""

    name: str
    rule: TensorRule
    hyper: tuple[str, ...]
    schedule: Schedule | None
    slots: tuple[TensorSlot, ...] = ()


@dataclass(frozen=True, repr=False)
class TensorOptimizer:
    """What `dense.optimizer` makes."""

    _algorithm: TensorAlgorithm
    _values: tuple[Any, ...]
    _init: Callable[[Tensor], TensorsByName]

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in zip(self._algorithm.hyper, self._values, strict=True))
        return f"{self._algorithm.name}({values})"


def optimizer(
    init: Callable[[Tensor], TensorsByName], update: TensorRule, *, schedule: Schedule | None = None, **hyper: object
) -> TensorOptimizer:
    """An optimizer for `dense.init` whose rule is any torch code on one whole parameter, such as Muon.

    Args:
        init: `init(param)` gives the parameter's slots, which are its optimizer state, as a dict of tensors.
        update: `update(param, grad, slots, hyper)` gives the new parameter and the new slots. Its arguments are copies,
            which it may write to. `hyper` is a dict of numbers as tensors, in which `hyper["step"]` counts the updates
            from 1. What it draws with torch's `rand*` functions follows from the step and the parameter, or from
            the key of an enclosing `pe.random.using`.
            A half-precision parameter is rounded stochastically if `update` returns it in float32.
        schedule: A function of the number of updates so far, which multiplies the hyperparameter `lr`.
        hyper: The hyperparameters' starting values, by name.

    Returns:
        An optimizer for dense parameters. Tables take a `row_optimizer`.

    Example:
        >>> def by_sign(param, grad, slots, hyper):
        ...     return param - hyper["lr"] * grad.sign(), {}
        >>> state = pe.dense.init(torch.zeros(2), pe.dense.optimizer(lambda param: {}, by_sign, lr=0.5))
        >>> pe.dense.update(state, torch.tensor([3.0, -0.1])).params.tolist()
        [-0.5, 0.5]
    """
    if not callable(init) or not callable(update):
        raise TypeError(f"dense.optimizer takes the functions init and update, not {init!r} and {update!r}.")
    if reserved := sorted(hyper.keys() & {"step", "betas"}):
        raise ValueError(f"The name {reserved[0]!r} is taken. Call the hyperparameter something else.")
    if schedule is not None and not (callable(schedule) and "lr" in hyper):
        raise ValueError("A schedule is a function that multiplies the hyperparameter lr, so pass lr= with it.")
    algorithm = TensorAlgorithm(getattr(update, "__name__", "optimizer"), update, tuple(hyper), schedule)
    return TensorOptimizer(algorithm, tuple(hyper.values()), init)
