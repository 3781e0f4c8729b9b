"""Lists a loop as instructions that name no memory, so that loops which do the same can share their code."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

import sympy
import torch

from .expressions import (
    Constant,
    Expression,
    Indexed,
    Load,
    Memory,
    Operation,
    Position,
    Size,
    View,
    estimate,
    in_order,
    simplified,
    views_read,
)
from .operations import Reduction
from .schedule import FusedLoop

# An axis of this size gives threads equal shares, however many they are.
_WORTH_SPLITTING = 64


class Word(NamedTuple):
    """One of a nest's arguments."""

    number: int


Extent: TypeAlias = int | Word


class IndexedAxis(NamedTuple):
    size: Extent
    stride: Extent
    varies_by_lane: bool  # whether the lanes of a vector may have different indices


class Addressing(NamedTuple):
    address: Word | None  # without one, the value is the offset itself
    strides: tuple[Extent, ...]
    indexed: IndexedAxis | None = None  # the axis that the instruction's last operand indexes


class Instruction(NamedTuple):
    primitive: str  # or "load", "store", "constant" or "position"
    dtype: torch.dtype
    operands: tuple[int, ...] = ()  # the numbers of earlier instructions
    access: Addressing | None = None
    constant: str | Word = ""  # a number is text, as 0.0 would equal -0.0


class Nest(NamedTuple):
    """Nested loops, one for each size. The innermost runs in vectors."""

    sizes: tuple[Extent, ...]
    instructions: tuple[Instruction, ...]
    split_axis: int | None  # the axis that threads may share
    reduction: Reduction | None  # it reduces the last axis into the last instruction's store


class MemoryAddress(NamedTuple):
    memory: Memory
    offset: Size


Argument: TypeAlias = MemoryAddress | Constant


class Launch(NamedTuple):
    nest: Nest
    arguments: list[Argument]
    work: Size  # in instructions on single elements


def launch_of(loop: FusedLoop, temporaries: Collection[Memory]) -> Launch:
    return _NestListing(loop, temporaries).launch()


class _NestListing:
    def __init__(self, loop: FusedLoop, temporaries: Collection[Memory]) -> None:
        self.loop = loop
        self.temporaries = temporaries
        self.arguments: list[Argument] = []
        self.words: dict[object, Word] = {}
        self.instructions: list[Instruction] = []
        self.known: dict[Instruction, int] = {}
        self.stored: dict[View, int] = {}
        self.numbers: dict[Expression, int] = {}
        self.position_strides = tuple(int(axis == len(loop.shape) - 1) for axis in range(len(loop.shape)))
        self.runs = self._runs_of_axes()

    def _runs_of_axes(self) -> list[list[int]]:
        """Groups the axes. Neighbouring axes become one loop where every access steps through them evenly."""
        loop = self.loop
        all_strides = [view.broadcast_strides(len(loop.shape)) for view in (*loop.written(), *loop.read())]
        if any(isinstance(each, Position) for each in in_order(loop.values())):
            all_strides.append(self.position_strides)
        runs: list[list[int]] = []
        for axis in loop.axes:
            size = loop.shape[axis]
            if runs and all(each[runs[-1][-1]] == simplified(each[axis] * size) for each in all_strides):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        return runs

    def launch(self) -> Launch:
        loop = self.loop
        reduces_last_axis = loop.reduction is not None and loop.axes[-1] == loop.reduced_axis
        for view, value in loop.stores:
            if loop.reduction is not None and not reduces_last_axis:
                value = loop.reduction.combine(loop.totals or Load(view), value)
            self._store(view, value)
        sizes = [simplified(math.prod(loop.shape[axis] for axis in run)) for run in self.runs]
        extents = tuple(map(self._extent, sizes)) or (1,)
        reduction = loop.reduction if reduces_last_axis else None
        nest = Nest(extents, tuple(self.instructions), self._split_axis(sizes), reduction)
        return Launch(nest, self.arguments, work=simplified(math.prod(sizes) * len(self.instructions)))

    def _split_axis(self, sizes: Sequence[Size]) -> int | None:
        free = [number for number, run in enumerate(self.runs) if self.loop.reduced_axis not in run]
        return max(free, key=lambda number: min(estimate(sizes[number]), _WORTH_SPLITTING), default=None)

    def _word(self, key: object, argument: Argument) -> Word:
        if key not in self.words:
            self.words[key] = Word(len(self.arguments))
            self.arguments.append(argument)
        return self.words[key]

    def _extent(self, size: Size) -> Extent:
        return size if isinstance(size, int) else self._word((size, torch.int64), Constant(size, torch.int64))

    def _strides(self, by_axis: Sequence[Size]) -> tuple[Extent, ...]:
        return tuple(self._extent(by_axis[run[-1]]) for run in self.runs) or (0,)

    def _access(self, view: View) -> Addressing:
        address = MemoryAddress(view.memory, view.offset)
        return Addressing(self._word(address, address), self._strides(view.broadcast_strides(len(self.loop.shape))))

    def _indexed_access(self, node: Indexed) -> Addressing:
        varies_by_lane = any(self._access(view).strides[-1] != 0 for view in views_read(node.operands))
        axis = IndexedAxis(self._extent(node.size), self._extent(node.stride), varies_by_lane)
        return self._access(node.view)._replace(indexed=axis)

    def _store(self, view: View, value: Expression) -> None:
        for node in in_order([value]):
            if node not in self.numbers:
                self.numbers[node] = self._number_of(node)
        self.stored[view] = self.numbers[value]
        if view.memory in self.temporaries:
            return
        load = self._instruction(self.loop.totals or Load(view))
        self.instructions.append(load._replace(primitive="store", operands=(self.numbers[value], *load.operands)))

    def _number_of(self, node: Expression) -> int:
        if isinstance(node, Load) and node.view in self.stored:
            return self.stored[node.view]
        instruction = self._instruction(node)
        if instruction not in self.known:
            self.known[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self.known[instruction]

    def _instruction(self, node: Expression) -> Instruction:
        if isinstance(node, Operation):
            return Instruction(node.primitive, node.dtype, tuple(self.numbers[each] for each in node.operands))
        if isinstance(node, Load):
            return Instruction("load", node.dtype, access=self._access(node.view))
        if isinstance(node, Indexed):
            return Instruction("load", node.dtype, (self.numbers[node.operands[0]],), self._indexed_access(node))
        if not isinstance(node, Constant):
            return Instruction("position", node.dtype, access=Addressing(None, self._strides(self.position_strides)))
        if isinstance(node.value, sympy.Basic):
            return Instruction("constant", node.dtype, constant=self._word((node.value, node.dtype), node))
        number = float(node.value) if node.dtype.is_floating_point else int(node.value)
        return Instruction("constant", node.dtype, constant=repr(number))
