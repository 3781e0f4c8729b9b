"""The expressions that a loop computes for each element, and the memory that it reads and writes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import sympy
import torch

Size: TypeAlias = int | sympy.Expr  # the symbols stand for sizes of the graph's inputs
Operand: TypeAlias = "Expression | float"

ALIGNMENT = 64  # in bytes, for each `Memory` that shares an allocation with others
_TYPICAL_SIZE = 1000
# Narrow numbers are widened for each operation and rounded after it, as in torch's own kernels.
COMPUTED_IN = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float32),
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32), torch.int32),
    torch.float64: torch.float64,
    torch.int64: torch.int64,
}


def estimate(size: Size) -> int:
    """Returns a likely value. Only speed may depend on it."""
    return size if isinstance(size, int) else int(size.xreplace(dict.fromkeys(size.free_symbols, _TYPICAL_SIZE)))


def simplified(size: Size) -> Size:
    """Expands a size, so that equal sizes mostly compare equal."""
    if isinstance(size, int):
        return size
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def contiguous_strides(shape: tuple[Size, ...]) -> tuple[Size, ...]:
    strides: list[Size] = [1]
    for size in reversed(shape):
        strides.append(simplified(strides[-1] * size))
    return tuple(reversed(strides[:-1]))


def elements_spanned(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    """A tensor that a program is given, gets from torch or allocates."""

    name: str  # that of its variable in the generated Python
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]

    def whole(self) -> View:
        return View(self, 0, self.shape, self.strides)

    def known_bytes(self) -> int | None:
        """Returns its size in bytes, or None if that depends on symbols."""
        if not all(isinstance(each, int) for each in (*self.shape, *self.strides)):
            return None
        return elements_spanned(self.shape, self.strides) * self.dtype.itemsize


class View(NamedTuple):
    """Some elements of a `Memory`. An element lies at the offset, plus each of its indices times a stride."""

    memory: Memory
    offset: Size  # in elements, from the first of the memory
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]

    def broadcast_strides(self, axes: int) -> tuple[Size, ...]:
        strides = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return *[0] * (axes - len(self.shape)), *strides


class Expression:
    """The value of one element. The operands of an operator have one dtype, which a Python number takes on."""

    dtype: torch.dtype
    operands: tuple[Expression, ...] = ()
    depth = 0

    def apply(self, primitive: str, *others: Operand, dtype: torch.dtype | None = None) -> Expression:
        return Operation(primitive, dtype or self.dtype, (self, *map(self.like, others)))

    def like(self, other: Operand) -> Expression:
        return other if isinstance(other, Expression) else Constant(other, self.dtype)

    def to(self, dtype: torch.dtype) -> Expression:
        return self if dtype == self.dtype else self.apply("convert", dtype=dtype)

    def bits_as(self, dtype: torch.dtype) -> Expression:
        return self.apply("bitcast", dtype=dtype)

    def equals(self, other: Operand) -> Expression:
        return self.apply("equal", other, dtype=torch.bool)

    def differs(self, other: Operand) -> Expression:
        """Compares for inequality, which is true for NaN."""
        return self.apply("unequal", other, dtype=torch.bool)

    def __lt__(self, other: Operand) -> Expression:
        return self.apply("less", other, dtype=torch.bool)

    def __le__(self, other: Operand) -> Expression:
        return self.apply("at_most", other, dtype=torch.bool)

    def __gt__(self, other: Operand) -> Expression:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Expression:
        return self.like(other) <= self

    def __add__(self, other: Operand) -> Expression:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Expression:
        return self.apply("subtract", other)

    def __mul__(self, other: Operand) -> Expression:
        return self.apply("multiply", other)

    def __truediv__(self, other: Operand) -> Expression:
        """Integers are rounded towards zero."""
        return self.apply("divide", other)

    def __rtruediv__(self, other: float) -> Expression:
        return self.like(other) / self

    def __and__(self, other: Operand) -> Expression:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Expression:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Expression:
        return self.apply("xor", other)

    def __lshift__(self, other: Operand) -> Expression:
        return self.apply("shift_left", other)

    def __rshift__(self, other: Operand) -> Expression:
        return self.apply("shift_right", other)

    def __neg__(self) -> Expression:
        return self.apply("negate")

    def __abs__(self) -> Expression:
        return self.apply("abs") if self.dtype.is_floating_point else where(self < 0, -self, self)


class Operation(Expression):
    def __init__(self, primitive: str, dtype: torch.dtype, operands: tuple[Expression, ...]) -> None:
        self.primitive = primitive
        self.dtype = dtype
        self.operands = operands
        self.depth = 1 + max(operand.depth for operand in operands)


class Constant(Expression):
    """A value that is the same for all elements. One with symbols is an int64 or a float64."""

    def __init__(self, value: float | sympy.Expr, dtype: torch.dtype) -> None:
        self.value = value
        self.dtype = dtype


class Load(Expression):
    def __init__(self, view: View) -> None:
        self.view = view
        self.dtype = view.memory.dtype


class Indexed(Expression):
    """A load that lies further along one axis by each element's index. Its view has the stride 0 there."""

    def __init__(self, view: View, index: Expression, size: Size, stride: Size) -> None:
        self.view = view
        self.dtype = view.memory.dtype
        self.operands = (index,)
        self.size = size
        self.stride = stride


class Position(Expression):
    """An element's index along the last axis."""

    dtype = torch.int64


def is_zero(value: Expression) -> bool:
    if isinstance(value, Operation) and value.primitive == "convert":
        return is_zero(value.operands[0])
    return isinstance(value, Constant) and value.value == 0


def where(condition: Expression, if_true: Operand, if_false: Operand) -> Expression:
    """At least one side must be an `Expression`."""
    typed = if_true if isinstance(if_true, Expression) else if_false
    assert isinstance(typed, Expression)
    return Operation("select", typed.dtype, (condition, typed.like(if_true), typed.like(if_false)))


def maximum(first: Expression, second: Operand) -> Expression:
    """NaN wins, as in torch."""
    return where((first > second) | first.differs(first), first, second)


def minimum(first: Expression, second: Operand) -> Expression:
    return where((first < second) | first.differs(first), first, second)


def in_order(roots: Iterable[Expression]) -> Iterator[Expression]:
    """Yields each node of some expressions once, after its operands."""
    seen: set[Expression] = set()

    def visit(expression: Expression) -> Iterator[Expression]:
        if expression in seen:
            return
        seen.add(expression)
        for operand in expression.operands:
            yield from visit(operand)
        yield expression

    for root in roots:
        yield from visit(root)


def views_read(roots: Iterable[Expression]) -> list[View]:
    return [each.view for each in in_order(roots) if isinstance(each, Load | Indexed)]


def memory_indexed(roots: Iterable[Expression]) -> set[Memory]:
    return {each.view.memory for each in in_order(roots) if isinstance(each, Indexed)}
