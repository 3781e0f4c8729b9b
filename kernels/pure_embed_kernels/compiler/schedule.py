"""A graph after fusion: segments of loops, and the calls of Python functions between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import sympy

from .expressions import Expression, Indexed, Memory, View, memory_indexed, views_read
from .operations import Reduction


class ElementStore(NamedTuple):
    view: View
    value: Expression


@dataclasses.dataclass(eq=False)
class FusedLoop:
    """A loop that does its stores, in order, for each index of a shape."""

    shape: tuple[int | sympy.Expr, ...]
    axes: tuple[int, ...]  # those with more than one index, the outermost first
    stores: list[ElementStore]
    # A loop that reduces has one store, which combines the values along this axis, where its view has the size 1.
    reduced_axis: int | None = None
    reduction: Reduction | None = None
    totals: Indexed | None = None  # if indices choose the total of each value. Its view is the store's

    def written(self) -> list[View]:
        return [store.view for store in self.stores]

    def read(self) -> list[View]:
        return views_read(self.values())

    def memory_loaded(self) -> set[Memory]:
        """Returns what it reads, apart from the elements that it has just computed itself."""
        if self.reduction is not None:
            return memory_in([self.read(), self.written()])
        loaded = memory_indexed(self.values())
        for number, store in enumerate(self.stores):
            loaded |= {view.memory for view in views_read([store.value]) if view not in self.written()[:number]}
        return loaded

    def values(self) -> list[Expression]:
        return [store.value for store in self.stores] + ([self.totals] if self.totals else [])


@dataclasses.dataclass(eq=False)
class Segment:
    """Loops that one call of machine code runs."""

    loops: list[FusedLoop]


class Variable(NamedTuple):
    """A variable of the generated Python, which holds a value that loops cannot read."""

    name: str


class PythonCall(NamedTuple):
    """A call from Python. In its arguments and their lists, a `View`, a `Variable` or a symbol stands for its value."""

    result: Memory | Variable
    function: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]


Step: TypeAlias = Segment | PythonCall


class Schedule(NamedTuple):
    inputs: list[Memory | Variable]
    symbols: dict[sympy.Symbol, tuple[int, int | None]]  # the input that gives each, and the axis if it is a size
    constants: dict[Memory | Variable, object]
    steps: list[Step]
    outputs: Sequence[object]  # as the arguments of a `PythonCall`
    temporaries: set[Memory]  # only the loop that computes them reads them, so they are never allocated


def values_in(argument: object) -> Iterator[View | Variable]:
    if isinstance(argument, View | Variable):
        yield argument
    elif isinstance(argument, list | tuple | dict):
        for each in argument.values() if isinstance(argument, dict) else argument:
            yield from values_in(each)


def memory_in(argument: object) -> set[Memory]:
    return {each.memory for each in values_in(argument) if isinstance(each, View)}
