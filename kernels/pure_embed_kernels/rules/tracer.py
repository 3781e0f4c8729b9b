"""Turns a row rule written in plain torch into a `Program`, by calling it on stand-ins for tensors."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from .program import REDUCTIONS, Code, Node, Program, evaluate

MAX_NODES = 500


class Extent(enum.IntEnum):
    """What a value varies with."""

    CONSTANT = 0
    TABLE = 1
    ROW = 2
    ELEMENT = 3


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor of shape `[]`, `[rows, 1]` or `[rows, dim]`."""

    op: str
    args: tuple[Value, ...]
    value: float
    extent: Extent
    depth: int = 0  # the longest chain of operations that leads to it

    if TYPE_CHECKING:  # `_install_operators` adds the arithmetic at run time

        def __add__(self, other: object) -> Value: ...
        def __neg__(self) -> Value: ...

        __sub__ = __mul__ = __truediv__ = __pow__ = __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __add__
        __abs__ = __invert__ = __neg__

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        _types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Value:
        return _operation(func.__name__)(*args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name.startswith("__"):
            raise AttributeError(name)
        return functools.partial(_operation(name), self)

    def __bool__(self) -> bool:
        raise TypeError("A row rule cannot branch on a tensor, as one kernel serves every row. Use torch.where.")

    def __getitem__(self, index: object) -> Value:
        raise TypeError("A row rule cannot index a tensor: it treats all rows alike, and all columns.")


def source(op: str, extent: Extent, value: float = 0) -> Value:
    return Value(op, (), value, extent)


def lift(operand: object) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, int | float):
        return source("constant", Extent.CONSTANT, float(operand))
    raise TypeError(
        f"A row rule computes with its arguments and Python numbers, not a {type(operand).__name__} from elsewhere. "
        "Pass the value as a hyperparameter."
    )


def primitive(op: str, *operands: object) -> Value:
    args = tuple(lift(operand) for operand in operands)
    extent = max(Extent.TABLE, *(arg.extent for arg in args))
    depth = 1 + max(arg.depth for arg in args)
    if depth > 2 * MAX_NODES:  # the prelude and the body may each have so many
        raise _too_long()
    return Value(op, args, 0, Extent.ROW if op in REDUCTIONS else extent, depth)


def _too_long() -> ValueError:
    return ValueError(f"A row rule may have at most {MAX_NODES} operations.")


def _reduce(op: str, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim not in (-1, 1) or not keepdim:
        raise ValueError("A row rule reduces within a row only: pass dim=-1, keepdim=True.")
    return primitive(op, x) if x.extent == Extent.ELEMENT else x


def _mean(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    total = _reduce("sum", x, dim, keepdim)
    return total / source("width", Extent.ROW) if x.extent == Extent.ELEMENT else total


def _norm(
    x: Value,
    p: float | str = 2,
    dim: int | None = None,
    keepdim: bool = False,
    ord: float | str | None = None,
    **unused: None,
) -> Value:
    order = p if ord is None else ord
    if order not in (1, 2, "fro", math.inf) or any(value is not None for value in unused.values()):
        raise ValueError("A row rule can take the norms of order 1, 2 and inf, with no other options.")
    if order in (2, "fro"):
        return _reduce("sum", x * x, dim, keepdim).sqrt()
    return _reduce("sum" if order == 1 else "amax", x.abs(), dim, keepdim)


def _power(base: Value | float, exponent: Value | float) -> Value:
    base = lift(base)
    if isinstance(exponent, int | float) and exponent in (0.5, 2):
        return base * base if exponent == 2 else base.sqrt()
    if base.extent <= Extent.TABLE < lift(exponent).extent:
        return _power_of_a_uniform(base, lift(exponent))
    return primitive("pow", base, exponent)


def _power_of_a_uniform(base: Value, exponent: Value) -> Value:
    """Takes the power through the logarithm, which the prelude takes in float64. In float32, 1 - 1e-8 would be 1."""
    is_zero = base == 0
    size = (exponent * primitive("where", is_zero, 1, base.abs()).log()).exp()
    remainder = exponent - 2 * (exponent * 0.5).floor()
    sign = primitive("where", remainder == 0, 1, primitive("where", remainder == 1, -1, primitive("sqrt", -1)))
    of_zero = primitive("where", exponent < 0, math.inf, exponent == 0)
    return primitive("where", is_zero, of_zero, primitive("where", base < 0, sign, 1) * size)


def _clamp(x: Value, min: object = None, max: object = None) -> Value:
    x = x if min is None else primitive("maximum", x, min)
    return x if max is None else primitive("minimum", x, max)


def _filled_like(x: Value, fill_value: float) -> Value:
    return primitive("where", primitive("eq", x, x), fill_value, fill_value)


_PRIMITIVES = "add sub mul div neg abs sqrt exp log floor maximum minimum lt le eq ne where"
_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(primitive, name) for name in _PRIMITIVES.split()},
    "pow": _power,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "reciprocal": lambda x: 1 / x,
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "tanh": lambda x: 2 * (2 * x).sigmoid() - 1,
    "sign": lambda x: (x > 0) - (x < 0),
    "relu": lambda x: _clamp(x, 0),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "gt": lambda a, b: primitive("lt", b, a),
    "ge": lambda a, b: primitive("le", b, a),
    "logical_and": lambda a, b: (a != 0) * (b != 0),
    "logical_or": lambda a, b: primitive("maximum", a != 0, b != 0),
    "logical_not": lambda x: x == 0,
    "zeros_like": lambda x: _filled_like(x, 0),
    "ones_like": lambda x: _filled_like(x, 1),
    "full_like": _filled_like,
    "sum": functools.partial(_reduce, "sum"),
    "amax": functools.partial(_reduce, "amax"),
    "amin": lambda x, dim=None, keepdim=False: -_reduce("amax", -x, dim, keepdim),
    "mean": _mean,
    "norm": _norm,
    "linalg_vector_norm": _norm,
}


def _operation(name: str) -> Callable[..., Value]:
    if name not in _OPERATIONS:
        raise ValueError(f"A row rule cannot use {name!r}. The kernels know: {', '.join(sorted(_OPERATIONS))}.")
    return _OPERATIONS[name]


def _install_operators() -> None:
    same = ("add", "sub", "mul", "pow", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")
    renamed = {"truediv": "div", "and": "logical_and", "or": "logical_or", "invert": "logical_not"}
    for operator, name in (dict(zip(same, same, strict=True)) | renamed).items():
        setattr(Value, f"__{operator}__", lambda *args, name=name: _OPERATIONS[name](*args))
    for operator, name in {"add": "add", "sub": "sub", "mul": "mul", "pow": "pow", "truediv": "div"}.items():
        setattr(Value, f"__r{operator}__", lambda self, other, name=name: _OPERATIONS[name](other, self))
    # As a method, `where` takes the condition second.
    Value.where = lambda self, condition, other: primitive("where", condition, self, other)  # type: ignore[attr-defined]


_install_operators()


class _Listing:
    """Numbers the values that outputs depend on, each distinct computation once."""

    def __init__(self, hoist_to: _Listing | None = None) -> None:
        self.prelude = hoist_to
        self.nodes: dict[Node, int] = {}
        self.outputs: list[int] = []
        self.seen: dict[int, int] = {}

    def number(self, value: Value) -> int:
        """Returns the index of a value's node. It does not recurse, as a rule may be a chain of any length."""
        pending = [value]
        while pending:
            last = pending[-1]
            waits_for = [] if self._is_hoisted(last) else [arg for arg in last.args if id(arg) not in self.seen]
            if waits_for:
                pending += reversed(waits_for)
            else:
                self._add(pending.pop())
        return self.seen[id(value)]

    def _is_hoisted(self, value: Value) -> bool:
        return self.prelude is not None and value.extent == Extent.TABLE

    def _add(self, value: Value) -> None:
        if self.prelude is not None and self._is_hoisted(value):
            node = Node("uniform", (), self.prelude.export(value), False)
        else:
            args = tuple(self.seen[id(arg)] for arg in value.args)
            node = Node(value.op, args, value.value, value.extent == Extent.ELEMENT)
        self.seen[id(value)] = self.nodes.setdefault(node, len(self.nodes))
        if len(self.nodes) > MAX_NODES:
            raise _too_long()

    def export(self, value: Value) -> int:
        number = self.number(value)
        if number not in self.outputs:
            self.outputs.append(number)
        return self.outputs.index(number)


def to_program(outputs: Sequence[Value]) -> Program:
    prelude = _Listing()
    body = _Listing(hoist_to=prelude)
    numbers = tuple(body.number(output) for output in outputs)
    return Program(Code(tuple(prelude.nodes), tuple(prelude.outputs)), Code(tuple(body.nodes), numbers))


def replay(program: Program, *, row: Value, grad: Value) -> list[Value]:
    """Returns the outputs of a traced rule, with `row` and `grad` as its inputs."""

    def read(node: Node) -> Value:
        if node.op == "uniform":
            return uniforms[int(node.value)]
        if node.op == "grad":
            return grad
        if node.op == "buffer" and node.value == 0:
            return row
        return source(node.op, _EXTENTS.get(node.op, Extent.ELEMENT if node.wide else Extent.ROW), node.value)

    operations = {node.op: functools.partial(primitive, node.op) for code in program for node in code.nodes}
    uniforms = evaluate(program.prelude, read, operations)
    return evaluate(program.body, read, operations)


_EXTENTS = {"constant": Extent.CONSTANT, "hyper": Extent.TABLE, "step": Extent.TABLE}


def round_stochastically(x: object, dtype: torch.dtype) -> Value:
    """Returns the neighbour of `x` in `dtype` above or below, with the chances that make its mean `x`."""
    info = torch.finfo(dtype)
    # A GPU may flush subnormal float32 numbers, so the spacing stays clear of them.
    spacing = _clamp(primitive("binade", x), max(info.tiny, 2.0**-119), 2.0**127) * info.eps
    scaled = x / spacing
    below = scaled.floor()
    return (below + (source("noise", Extent.ELEMENT) < scaled - below)) * spacing
