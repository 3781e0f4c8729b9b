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

_UNCHANGING_GLOBALS = (torch, math, abs, dict, float, range, sum, zip)  # a rule that reads only these is constant


class Programs(NamedTuple):
    read: Program | None  # what a lookup does to a stored row, if anything
    rule: Program | None  # what an update does


class _Inputs(dict[str, Value]):
    """A rule's slots or hyperparameters. Asking for an unknown name raises an error that lists the known ones."""

    def __init__(self, what: str, values: Mapping[str, Value]) -> None:
        super().__init__(values)
        self.what = what

    def __missing__(self, name: str) -> NoReturn:
        raise unknown(self.what, name, self, " for this row rule")


def _inputs_of(usage: Usage) -> tuple[Value, Any, _Inputs, _Inputs]:
    """Returns stand-ins for a rule's rows, gradient, slots and hyperparameters."""
    slots = {
        slot.name: source("buffer", Extent.ELEMENT if slot.wide else Extent.ROW, index)
        for index, slot in enumerate(usage.slots, 1)
    }
    hyper = {name: source("hyper", Extent.TABLE, index) for index, name in enumerate(usage.hyper, 1)}
    hyper["step"] = source("step", Extent.TABLE)
    rows = source("buffer", Extent.ELEMENT)
    return rows, source("grad", Extent.ELEMENT), _Inputs("slot", slots), _Inputs("hyperparameter", hyper)


def trace(algorithm: Algorithm) -> Program:
    """Traces the rule as it behaves now. The program's outputs are the new row and then the new slots."""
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
    """Adds the trace of a user's rule, so that a state keeps the rule as it was when the state was made."""
    if isinstance(usage, Serving) or usage.trace is not None or _is_built_in(usage):
        return usage
    return dataclasses.replace(usage, trace=trace(usage))


def without_trace(usage: Usage) -> Usage:
    return dataclasses.replace(usage, trace=None) if isinstance(usage, Algorithm) else usage


def programs(
    usage: Usage, max_norm: float | None = None, by_frequency: bool = False, round_to: torch.dtype | None = None
) -> Programs:
    """Returns the programs for a table with these options."""
    usage = with_trace(usage)
    if isinstance(usage, Algorithm):
        # The cache must not keep the user's functions alive, nor what they refer to.
        usage = dataclasses.replace(usage, schedule=None, rule=usage.rule if usage.trace is None else _already_traced)
    return _programs(usage, max_norm, by_frequency, round_to)


def _already_traced(*_: object) -> NoReturn:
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


def changeable_algorithms(usages: Iterable[object]) -> list[Algorithm]:
    """Returns the algorithms whose rule reads more than its arguments, and so is traced again before each update."""
    user_defined = [usage for usage in usages if isinstance(usage, Algorithm) and usage.trace is not None]
    return [algorithm for algorithm in dict.fromkeys(user_defined) if not _reads_only_its_arguments(algorithm.rule)]


def _reads_only_its_arguments(rule: object) -> bool:
    if type(rule) is not types.FunctionType or rule.__closure__ or rule.__defaults__ or rule.__kwdefaults__:
        return False
    for instruction in _instructions(rule.__code__):
        if instruction.opname == "IMPORT_NAME":
            return False
        if instruction.opname == "LOAD_GLOBAL":
            value = rule.__globals__.get(instruction.argval, vars(builtins).get(instruction.argval))
            if not any(value is unchanging for unchanging in _UNCHANGING_GLOBALS):
                return False
    return True


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def has_changed(algorithm: Algorithm) -> bool:
    current = trace(algorithm)
    # NaN differs from itself, but its text does not.
    return current != algorithm.trace and repr(current) != repr(algorithm.trace)


def require_unchanged(algorithms: Iterable[Algorithm]) -> None:
    for algorithm in filter(has_changed, algorithms):
        raise ValueError(
            f"The row rule {algorithm.name!r} reads a value that has changed since this state was made, but its kernel "
            "holds the old one. Pass the value to row_optimizer as a hyperparameter and change it with pe.with_hyper, "
            "or make a new state."
        )
