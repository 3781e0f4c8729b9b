"""What an optimizer is made of."""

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
    wide: bool  # a value for each element, not one for the row


@dataclass(frozen=True)
class Algorithm:
    """The static part of an optimizer. States that differ only in the rest stack, and share compiled code."""

    name: str
    rule: Rule
    options: tuple[tuple[str, object], ...]  # keywords of the rule
    hyper: tuple[str, ...]
    slots: tuple[Slot, ...]
    read: Callable[..., Tensor] | None  # turns a stored row into the current one
    schedule: Schedule | None
    part: int = 0  # keeps apart tables that would otherwise share a buffer
    trace: Program | None = None  # of a user's rule, once it is in a state

    def column(self, name: str) -> int:
        """Where a hyperparameter lies in a table's row of them, after the flag for frozen."""
        return 1 + self.hyper.index(name)


@dataclass(frozen=True)
class Serving:
    """What a frozen state has in place of a `Algorithm`: how its weights are stored."""

    bits: int = 0  # of a quantized table
    rowwise: bool = False  # whether dense parameters lie in buffers by the length of their last axis
    part: int = 0
    origin: Origin | None = None  # of a keyed table that `quantize` made
    # Whether `quantize` kept checksums of the table's source. Exported programs name a spec by the text of the others.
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
    """Whichever tables each shares a buffer with."""
    return replace(first, part=0) == replace(second, part=0)


def title_of(usage: Usage) -> str:
    if isinstance(usage, Serving):
        return "frozen"
    options = [f"({value})" for _, value in usage.options if isinstance(value, str) and value != "decoupled"]
    return " ".join([usage.name, *options, *(["(scheduled)"] if usage.schedule else [])])


@dataclass(frozen=True, repr=False)
class Optimizer:
    """An update rule and the values that its hyperparameters start with. `pe.adam` and its kin make one."""

    _algorithm: Algorithm
    _values: tuple[Any, ...]
    _initial_accumulator: float = 0.0

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in zip(self._algorithm.hyper, self._values, strict=True))
        return f"{self._algorithm.name}({values})"


def is_users(schedule: Schedule) -> bool:
    return not isinstance(schedule, BuiltInSchedule)


def as_data(usage: Usage) -> object:
    """All of a usage but the user's functions."""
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
    return "own" if schedule is not None and is_users(schedule) else schedule


def schedule_factor(schedule: Schedule, step: Tensor) -> Tensor:
    """What the learning rate is multiplied by after `step` updates."""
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
