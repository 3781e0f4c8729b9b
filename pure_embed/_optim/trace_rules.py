"""Turns an optimizer's rule into programs for the kernels, and notices when a user's rule would trace differently."""

from __future__ import annotations

import builtins
import dataclasses
import dis
import functools
import math
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from pure_embed_kernels.rules.builtin import RENORM_EPS, limit_norm
from pure_embed_kernels.rules.program import Program
from pure_embed_kernels.rules.tracer import Extent, Value, lift, replay, round_stochastically, source, to_program

from .._base.errors import listed, unknown
from .algorithm import BUILT_IN_RULES, Algorithm, Serving, Usage

_FIXED = (torch, math, abs, dict, float, range, sum, zip)  # what a rule may name and still never change


class Programs(NamedTuple):
    read: Program | None  # what a lookup does to a stored row, if anything
    rule: Program | None  # what an update does


class _Inputs(dict[str, Any]):
    def __init__(self, kind: str, values: Mapping[str, object]) -> None:
        super().__init__(values)
        self.kind = kind

    def __missing__(self, name: str) -> Any:
        raise unknown(self.kind, name, self, " for this row rule")


def _inputs_of(usage: Usage) -> tuple[Any, Any, _Inputs, _Inputs]:
    """Stand-ins for a rule's rows, gradient, slots and hyperparameters."""
    slots = {
        slot.name: source("buffer", Extent.ELEMENT if slot.wide else Extent.ROW, number)
        for number, slot in enumerate(usage.slots, 1)
    }
    hyper = {name: source("hyper", Extent.TABLE, number) for number, name in enumerate(usage.hyper, 1)}
    hyper["step"] = source("step", Extent.TABLE)
    rows = source("buffer", Extent.ELEMENT)
    return rows, source("grad", Extent.ELEMENT), _Inputs("slot", slots), _Inputs("hyperparameter", hyper)


def trace(algorithm: Algorithm) -> Program:
    """What the rule does now. Its outputs are the new row and then the new slots."""
    result = algorithm.rule(*_inputs_of(algorithm), **dict(algorithm.options))
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError(f"The row rule {algorithm.name!r} must return the new rows and a dict of the new slots.")
    new_slots = {name: lift(value) for name, value in result[1].items()}
    names = [slot.name for slot in algorithm.slots]
    if new_slots.keys() != set(names):
        raise ValueError(
            f"The row rule {algorithm.name!r} has slots [{listed(names)}] but returned [{listed(new_slots)}]."
        )
    for name, wide in algorithm.slots:
        if not wide and new_slots[name].extent is Extent.ELEMENT:
            raise ValueError(f"The row rule {algorithm.name!r} gave the row slot {name!r} a value for each element.")
    return to_program([lift(result[0]), *(new_slots[name] for name in names)])


def _is_built_in(algorithm: Algorithm) -> bool:
    return BUILT_IN_RULES.get(algorithm.name) is algorithm.rule


def with_trace(usage: Usage) -> Usage:
    """A state keeps a user's rule as it traced when the state was made."""
    if isinstance(usage, Serving) or usage.trace is not None or _is_built_in(usage):
        return usage
    return dataclasses.replace(usage, trace=trace(usage))


def without_trace(usage: Usage) -> Usage:
    return dataclasses.replace(usage, trace=None) if isinstance(usage, Algorithm) else usage


def programs(
    usage: Usage, max_norm: float | None = None, by_frequency: bool = False, round_to: torch.dtype | None = None
) -> Programs:
    """For a table with these options."""
    usage = with_trace(usage)
    if isinstance(usage, Algorithm):
        # The cache must not keep the user's functions alive, nor what they refer to.
        usage = dataclasses.replace(usage, schedule=None, rule=usage.rule if usage.trace is None else _replayed)
    return _programs(usage, max_norm, by_frequency, round_to)


def _replayed(*_: object) -> NoReturn:
    raise AssertionError("A rule that has been traced is not called again.")


@functools.lru_cache(maxsize=256)
def _programs(usage: Usage, max_norm: float | None, by_frequency: bool, round_to: torch.dtype | None) -> Programs:
    stored, grad, slots, hyper = _inputs_of(usage)
    row: Any = usage.read(stored, slots, hyper) if usage.read else stored
    if max_norm is not None:
        row = limit_norm(row, max_norm, RENORM_EPS)
    read = None if row is stored else to_program([lift(row)])
    if isinstance(usage, Serving):
        return Programs(read, None)
    if by_frequency:
        grad = grad / source("count", Extent.ROW)
    new_row, *new_slots = replay(usage.trace or trace(usage), row=row, grad=grad)
    rounded: Value = round_stochastically(new_row, round_to) if round_to else new_row
    return Programs(read, to_program([rounded, *new_slots]))


def changeable(usages: Iterable[object]) -> list[Algorithm]:
    """The methods whose rule reads more than its arguments, and so must be traced again before each update."""
    own = [usage for usage in usages if isinstance(usage, Algorithm) and usage.trace is not None]
    return [algorithm for algorithm in dict.fromkeys(own) if not _reads_only_its_arguments(algorithm.rule)]


def _reads_only_its_arguments(rule: object) -> bool:
    if type(rule) is not types.FunctionType or rule.__closure__ or rule.__defaults__ or rule.__kwdefaults__:
        return False
    for instruction in _instructions(rule.__code__):
        if instruction.opname == "IMPORT_NAME":
            return False
        if instruction.opname == "LOAD_GLOBAL":
            read = rule.__globals__.get(instruction.argval, vars(builtins).get(instruction.argval))
            if not any(read is fixed for fixed in _FIXED):
                return False
    return True


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def has_changed(algorithm: Algorithm) -> bool:
    now = trace(algorithm)
    return now != algorithm.trace and repr(now) != repr(
        algorithm.trace
    )  # NaN differs from itself, but its text does not


def require_unchanged(algorithms: Iterable[Algorithm]) -> None:
    for algorithm in filter(has_changed, algorithms):
        raise ValueError(
            f"The row rule {algorithm.name!r} reads a value that has changed since this state was made, but its kernel "
            "holds the old one. Pass the value to row_optimizer as a hyperparameter and change it with pe.with_hyper, "
            "or make a new state."
        )
