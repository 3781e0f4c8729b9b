"""Defines `Optimizer` and its static part, `Algorithm`, and `Serving`, which a frozen state has instead."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.call.key_index import Origin
from pure_embed_kernels.rules import builtin
from pure_embed_kernels.rules.program import Program

from .schedules import BuiltInSchedule

Schedule = Callable[[Tensor], Tensor | float]
Rule = Callable[..., tuple[Tensor, Mapping[str, Tensor]]]


class Slot(NamedTuple):
    name: str
    wide: bool  # whether it has a value for each element, and not one for the row


@dataclass(frozen=True)
class Algorithm:
    """The static part of an optimizer. States with equal algorithms can be stacked, and share compiled code."""

    name: str
    rule: Rule
    options: tuple[tuple[str, object], ...]  # keyword arguments of the rule
    hyper: tuple[str, ...]
    slots: tuple[Slot, ...]
    read: Callable[..., Tensor] | None  # turns a stored row into the current one
    schedule: Schedule | None
    part: int = 0  # keeps apart tables that would otherwise share a buffer
    trace: Program | None = None  # a user's rule as it was traced when its state was made

    def column(self, name: str) -> int:
        """Returns a hyperparameter's column in a table's row of them. Column 0 is the flag for frozen."""
        return 1 + self.hyper.index(name)


@dataclass(frozen=True)
class Serving:
    """What a frozen state has in place of an `Algorithm`: how its weights are stored."""

    bits: int = 0  # for each weight, if the table is quantized
    rowwise: bool = False  # whether dense parameters lie in buffers by the length of their last axis
    part: int = 0  # as in `Algorithm`
    origin: Origin | None = None  # set for a keyed table that `quantize` made
    # Whether `quantize` kept checksums of the table's source. It is left out of the repr, because exported programs
    # name a spec by a digest of that text.
    has_source: bool = field(default=False, repr=False)

    hyper: ClassVar[tuple[str, ...]] = ()
    slots: ClassVar[tuple[Slot, ...]] = ()
    read: ClassVar[None] = None
    schedule: ClassVar[None] = None


Usage: TypeAlias = Algorithm | Serving  # what some weights are for: training by an algorithm, or serving


def require_trainable(usage: Usage) -> Algorithm:
    if isinstance(usage, Serving):
        raise ValueError("This state is frozen, and has no optimizer. To train it, pass its weights to `init`.")
    return usage


def same_usage(first: Usage, second: Usage) -> bool:
    """Whether two usages are equal but for `part`, which only decides which tables share a buffer."""
    return replace(first, part=0) == replace(second, part=0)


def title_of(usage: Usage) -> str:
    if isinstance(usage, Serving):
        return "frozen"
    options = [f"({value})" for _, value in usage.options if isinstance(value, str) and value != "decoupled"]
    return " ".join([usage.name, *options, *(["(scheduled)"] if usage.schedule else [])])


@dataclass(frozen=True, repr=False)
class Optimizer:
    """An update rule and the values that its hyperparameters start with. Functions such as `pe.adam` make one."""

    _algorithm: Algorithm
    _values: tuple[Any, ...]
    _initial_accumulator: float = 0.0

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in zip(self._algorithm.hyper, self._values, strict=True))
        return f"{self._algorithm.name}({values})"


def is_user_schedule(schedule: Schedule) -> bool:
    return not isinstance(schedule, BuiltInSchedule)


def as_data(usage: Usage) -> object:
    """Returns a usage without the user's functions. Its repr goes into a spec's key."""
    if isinstance(usage, Serving):
        return usage
    return (
        usage.name,
        usage.options,
        usage.hyper,
        usage.slots,
        schedule_as_data(usage.schedule),
        usage.part,
        usage.trace,
    )


def schedule_as_data(schedule: Schedule | None) -> object:
    """Replaces a user's schedule by a fixed string. That string goes into specs' keys, so it must not change."""
    return "own" if schedule is not None and is_user_schedule(schedule) else schedule


def schedule_factor(schedule: Schedule, step: Tensor) -> Tensor:
    """Returns what the learning rate is multiplied by after `step` updates."""
    factor = schedule(step.to(torch.float64))
    if not isinstance(factor, Tensor):
        return torch.full_like(step, factor, dtype=torch.float64)
    if factor.shape != step.shape:
        raise ValueError(f"A schedule must return one number, not a tensor of shape {list(factor.shape)}.")
    return factor.to(torch.float64)


# The rule behind each built-in optimizer. Checkpoints store these names.
BUILT_IN_RULES: dict[str, Rule] = {
    "sgd": builtin.sgd,
    "adagrad": builtin.adagrad,
    "rowwise_adagrad": builtin.rowwise_adagrad,
    "counter_adagrad": builtin.counter_adagrad,
    "cowclip_adagrad": builtin.cowclip_adagrad,
    "adam": builtin.adam,
    "partial_rowwise_adam": builtin.adam,
    "lamb": builtin.adam,
    "partial_rowwise_lamb": builtin.adam,
    "lars": builtin.lars,
    "ftrl": builtin.ftrl,
}
