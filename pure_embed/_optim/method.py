"""What an optimizer is made of, and how its rule becomes a program for the kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.rules.builtin import limit_norm
from pure_embed_kernels.rules.program import Program
from pure_embed_kernels.rules.tracer import Extent, lift, round_stochastically, source, to_program

from .._base.errors import listed, unknown

Schedule = Callable[[Tensor], Tensor | float]
Rule = Callable[..., tuple[Tensor, Mapping[str, Tensor]]]
RENORM_EPS = 1e-7  # as in torch.nn.Embedding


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

    def column(self, name: str) -> int:
        """Where a hyperparameter lies in a table's row of them, after the flag for frozen."""
        return 1 + self.hyper.index(name)


@dataclass(frozen=True)
class Serving:
    """What a frozen state has in place of a `Method`: how its weights are stored."""

    bits: int = 0  # of a quantized table
    rowwise: bool = False  # whether dense parameters lie in buffers by the length of their last axis
    part: int = 0

    hyper: ClassVar[tuple[str, ...]] = ()
    slots: ClassVar[tuple[Slot, ...]] = ()
    read: ClassVar[None] = None
    schedule: ClassVar[None] = None


Mode: TypeAlias = Method | Serving  # what some weights are for: training by a method, or serving


def require_trainable(mode: Mode) -> Method:
    if isinstance(mode, Serving):
        raise ValueError("This state is frozen, and has no optimizer. To train it, pass its weights to `init`.")
    return mode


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


class _Inputs(dict[str, Any]):
    def __init__(self, kind: str, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.kind = kind

    def __missing__(self, name: str) -> Any:
        raise unknown(self.kind, name, self, " for this row rule")


@functools.cache
def programs(
    method: Mode, max_norm: float | None = None, by_frequency: bool = False, round_to: torch.dtype | None = None
) -> tuple[Program | None, Program | None]:
    """What a lookup does to a stored row, if anything, and what an update does."""
    stored: Any = source("buffer", Extent.ELEMENT)
    extents = {slot.name: Extent.ELEMENT if slot.wide else Extent.ROW for slot in method.slots}
    slots = _Inputs("slot", {name: source("buffer", extent, i) for i, (name, extent) in enumerate(extents.items(), 1)})
    hyper = _Inputs(
        "hyperparameter", {name: source("hyper", Extent.TABLE, i) for i, name in enumerate(method.hyper, 1)}
    )
    hyper["step"] = source("step", Extent.TABLE)

    row = method.read(stored, slots, hyper) if method.read else stored
    row = row if max_norm is None else limit_norm(row, max_norm, RENORM_EPS)
    read = None if row is stored else to_program([lift(row)])
    if isinstance(method, Serving):
        return read, None
    grad: Any = source("grad", Extent.ELEMENT)
    grad = grad / source("count", Extent.ROW) if by_frequency else grad
    result = method.rule(row, grad, slots, hyper, **dict(method.options))

    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError(f"The row rule {method.name!r} must return the new rows and a dict of the new slots.")
    new_row, new_slots = lift(result[0]), {name: lift(value) for name, value in result[1].items()}
    if new_slots.keys() != extents.keys():
        raise ValueError(
            f"The row rule {method.name!r} has slots [{listed(extents)}] but returned [{listed(new_slots)}]."
        )
    for name, value in new_slots.items():
        if value.extent > extents[name]:
            raise ValueError(f"The row rule {method.name!r} gave the row slot {name!r} a value for each element.")
    new_row = round_stochastically(new_row, round_to) if round_to else new_row
    return read, to_program([new_row, *(new_slots[name] for name in extents)])


def schedule_factor(schedule: Schedule, step: Tensor) -> Tensor:
    """What the learning rate is multiplied by after `step` updates."""
    factor = schedule(step.to(torch.float64))
    if not isinstance(factor, Tensor):
        return torch.full_like(step, factor, dtype=torch.float64)
    if factor.shape != step.shape:
        raise ValueError(f"A schedule must return one number, not a tensor of shape {list(factor.shape)}.")
    return factor.to(torch.float64)
