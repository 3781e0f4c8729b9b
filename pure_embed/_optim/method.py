"""What an optimizer is made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.call.keying import Origin
from pure_embed_kernels.rules.program import Program

from .schedule import BuiltInSchedule

Schedule = Callable[[Tensor], Tensor | float]
Rule = Callable[..., tuple[Tensor, Mapping[str, Tensor]]]


class Slot(NamedTuple):
    name: str
    wide: bool  # a value for each element, not one for the row


@dataclass(frozen=True)
class Method:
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
    """What a frozen state has in place of a `Method`: how its weights are stored."""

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


Mode: TypeAlias = Method | Serving  # what some weights are for: training by a method, or serving


def require_trainable(mode: Mode) -> Method:
    if isinstance(mode, Serving):
        raise ValueError("This state is frozen, and has no optimizer. To train it, pass its weights to `init`.")
    return mode


def same_mode(first: Mode, second: Mode) -> bool:
    """Whichever tables each shares a buffer with."""
    return replace(first, part=0) == replace(second, part=0)


def title_of(mode: Mode) -> str:
    if isinstance(mode, Serving):
        return "frozen"
    options = [f"({value})" for _, value in mode.options if isinstance(value, str) and value != "decoupled"]
    return " ".join([mode.name, *options, *(["(scheduled)"] if mode.schedule else [])])


@dataclass(frozen=True, repr=False)
class Optimizer:
    """An update rule and the values that its hyperparameters start with. `pe.adam` and its kin make one."""

    _method: Method
    _values: tuple[Any, ...]
    _initial_accumulator: float = 0.0

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in zip(self._method.hyper, self._values, strict=True))
        return f"{self._method.name}({values})"


def is_users(schedule: Schedule) -> bool:
    return not isinstance(schedule, BuiltInSchedule)


def as_data(mode: Mode) -> object:
    """All of a mode but the user's functions."""
    if isinstance(mode, Serving):
        return mode
    return mode.name, mode.options, mode.hyper, mode.slots, schedule_as_data(mode.schedule), mode.part, mode.trace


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
