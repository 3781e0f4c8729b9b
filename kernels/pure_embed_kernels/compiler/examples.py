"""Reads the example values of a graph's nodes: tensors without data, whose sizes may be symbols."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Set
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef

from ..cpu.vectors import converts_halves
from ..private_torch.symbolic import outside_fake_mode
from ..private_torch.tensors import is_implicit_zero
from .expressions import COMPUTED_IN, Size, View, simplified

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def example_of(argument: object) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def expression_of(number: object) -> Any:
    """Returns a Python number, unless it has symbols."""
    if not isinstance(number, _SYMBOLIC):
        return number
    expression = number.node.expr
    if expression.free_symbols:
        return simplified(expression) if isinstance(number, torch.SymInt) else expression
    return number.node.pytype(expression)


def shape_of(example: Tensor) -> tuple[Size, ...]:
    return tuple(map(expression_of, example.shape))


def strides_of(example: Tensor) -> tuple[Size, ...]:
    return tuple(map(expression_of, example.stride()))


def symbols_of_inputs(graph: Graph) -> dict[sympy.Symbol, tuple[int, int | None]]:
    """Returns for each symbol the index of the input that gives it, and the axis if it is a tensor's size."""
    found: dict[sympy.Symbol, tuple[int, int | None]] = {}
    inputs = list(map(example_of, graph.find_nodes(op="placeholder")))
    for index, example in enumerate(inputs):
        if isinstance(example, torch.SymInt):
            found.setdefault(expression_of(example), (index, None))
    for index, example in enumerate(inputs):
        for axis, size in enumerate(shape_of(example) if is_plain(example) else ()):
            found.setdefault(size, (index, axis))
    return {size: source for size, source in found.items() if isinstance(size, sympy.Symbol)}


def is_plain(example: object) -> bool:
    """Whether it is a tensor whose memory holds its elements as they are, in a dtype that loops know."""
    if not isinstance(example, Tensor) or not example.is_cpu or example.layout != torch.strided or example.is_nested:
        return False
    if example.is_neg() or is_implicit_zero(example):
        return False
    return example.dtype in COMPUTED_IN and (example.dtype != torch.float16 or converts_halves())


def is_known(example: object, symbols: Set[sympy.Symbol]) -> bool:
    """Whether loops can read it, given the values of these symbols."""
    if isinstance(example, list | tuple):
        return all(is_known(each, symbols) for each in example)
    if isinstance(example, _SYMBOLIC):
        return example.node.expr.free_symbols <= symbols
    if isinstance(example, Tensor):
        return is_plain(example) and is_known((*example.shape, *example.stride()), symbols)
    return type(example) is int


def is_fresh(example: Tensor) -> bool:
    """Whether it can be allocated with these strides, so that no two elements share memory."""
    sizes = zip(shape_of(example), strides_of(example), strict=True)
    return expression_of(example.storage_offset()) == 0 and all(size == 1 or stride != 0 for size, stride in sizes)


def _offset_from(example: Tensor, parent: Tensor) -> Size:
    return simplified(expression_of(example.storage_offset()) - expression_of(parent.storage_offset()))


def is_view_of(example: Tensor | Sequence[Tensor], parent: Tensor, symbols: Set[sympy.Symbol]) -> bool:
    """Whether it lies in the parent's memory, at an offset that follows from these symbols."""
    if not isinstance(example, Tensor):
        return all(is_view_of(each, parent, symbols) for each in example)
    shares_memory = StorageWeakRef(example.untyped_storage()) == StorageWeakRef(parent.untyped_storage())
    return shares_memory and sympy.sympify(_offset_from(example, parent)).free_symbols <= symbols


def view_like(example: Tensor, parent: Tensor, parent_view: View) -> View:
    offset = simplified(parent_view.offset + _offset_from(example, parent))
    return View(parent_view.memory, offset, shape_of(example), strides_of(example))


def are_alike(first: Node, second: Node) -> bool:
    layouts = [
        (each.dtype, shape_of(each), strides_of(each)) if isinstance(each, Tensor) else None
        for each in map(example_of, (first, second))
    ]
    return layouts[0] == layouts[1]


def can_index(indices: Node, tensor: Node) -> bool:
    has_axes = example_of(indices).dim() > 0 and example_of(tensor).dim() > 0
    return (
        has_axes and example_of(indices).dtype in (torch.int32, torch.int64) and 0 not in shape_of(example_of(indices))
    )


def traced(view: Callable[..., Tensor], example: Any, *arguments: object) -> Tensor | None:
    """Returns the example of a view, or None if it has a size that the trace could not see, which may need a guard."""
    if free_unbacked_symbols(example):
        return None
    with example.fake_mode:
        return view(example, *arguments)


def common_dtype(operands: Sequence[object]) -> torch.dtype:
    first, *others = map(example_of, operands)
    if not others:
        return first.dtype
    number = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(others[0]), others[0])
    return torch.result_type(first, number)


def fits(argument: object, dtype: torch.dtype) -> bool:
    """Whether a dtype can hold a number. torch wraps or refuses any other, so such a call is left to torch."""
    number = expression_of(example_of(argument))
    if dtype not in COMPUTED_IN or isinstance(number, complex):
        return False
    if isinstance(number, sympy.Basic):
        return dtype in (torch.float32, torch.float64) or (dtype == torch.int64 and bool(number.is_integer))
    if not isinstance(number, int | float):
        return True
    if dtype.is_floating_point:
        highest = min(torch.finfo(dtype).max, 2**63 - 1 if isinstance(number, int) else math.inf)
        return abs(number) <= highest or not math.isfinite(number)
    lowest, highest = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return lowest <= number <= highest and number == int(number)


def real_tensor(numbers: Sequence[Size]) -> Tensor:
    with outside_fake_mode():
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")
