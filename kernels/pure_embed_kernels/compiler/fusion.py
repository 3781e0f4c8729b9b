"""Decides which of a graph's values go to memory, and which loop writes each.

A value with one reader is computed inside that reader's loop. Any other is stored with the strides that the trace has
found for it, so the trace has the strides of its views too. Loops over one shape are then joined.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Argument, map_arg

from ..memory.allocation import CPU
from ..operators import ops
from ..private_torch.operators import named_arguments
from . import examples, indexing
from .examples import example_of
from .expressions import (
    COMPUTED_IN,
    Constant,
    Expression,
    Indexed,
    Load,
    Memory,
    Size,
    View,
    contiguous_strides,
    estimate,
    is_zero,
    memory_indexed,
    simplified,
    views_read,
)
from .indexing import GATHERS, Gather
from .operations import COMPARISONS, REDUCTIONS, VIEWS, Reduction, Rule, rule_for
from .schedule import ElementStore, FusedLoop, PythonCall, Schedule, Segment, Step, Variable, memory_in

aten = torch.ops.aten
_MOST_STORES = 8  # with more, a loop's addresses no longer fit in registers
_MOST_DEPTH = 100  # an expression is walked by recursion, so its depth is limited
_LOOPS_SEARCHED = 32
_SCATTERS: dict[object, Callable[..., Tensor]] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


class _Views(NamedTuple):
    """A list of views of one tensor, which exists only once it is taken apart."""

    parent: Node


class _Scatter(NamedTuple):
    """A tensor with one slice replaced, which is written only once it is read."""

    node: Node
    whole: Expression
    replacement: Expression
    slice_example: Tensor  # the example of that slice of the result


def schedule(module: GraphModule) -> Schedule:
    return _Fusion(module).result()


class _Fusion:
    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.values: dict[Node, object] = {}  # an `Expression` until that is stored, and then a `View`
        self.inputs: list[Memory | Variable] = []
        self.constants: dict[Memory | Variable, object] = {}
        self.steps: list[Step] = []
        self.waiting: list[FusedLoop] = []  # these run once a call needs one of their results
        self.slice_sums: set[Node] = set()  # results of `_with_slice_added`, which share memory with no other value
        self.checked: set[tuple[View, Size]] = set()  # indices, and the size of their axis
        self.names = (f"v{number}" for number in itertools.count())
        self.symbols = examples.symbols_of_inputs(module.graph)

    def result(self) -> Schedule:
        *nodes, output = self.module.graph.nodes
        for node in nodes:
            self.values[node] = self._value_of(node)
            readers = [user for user in node.users if not self._is_number(user)]
            if len(readers) > 1 and isinstance(self.values[node], Expression) and not self._is_uniform(node):
                self._stored(node)
        outputs = self._arguments(output.args[0])
        self._end_segment()
        return Schedule(self.inputs, self.symbols, self.constants, self.steps, outputs, self._temporaries(outputs))

    def _value_of(self, node: Node) -> object:
        given = self._given(node) if node.op in ("placeholder", "get_attr") else None
        if self._is_number(node):
            return examples.expression_of(example_of(node))
        if given is not None:
            return given
        fused = self._fused(node) if all(map(self._is_known, (node, *node.all_input_nodes))) else None
        if fused is not None:
            return fused
        result = self._holder_for(node)
        self._call(PythonCall(result, node.target, self._arguments(node.args), self._arguments(node.kwargs)))  # type: ignore[arg-type]
        return result.whole() if isinstance(result, Memory) else result

    def _given(self, node: Node) -> object:
        holder = self._holder_for(node)
        if node.op == "placeholder":
            self.inputs.append(holder)
        else:
            self.constants[holder] = operator.attrgetter(str(node.target))(self.module)
        return holder.whole() if isinstance(holder, Memory) else holder

    def _is_number(self, node: Node) -> bool:
        """Whether it is a number that follows from the sizes of the inputs."""
        is_number = isinstance(example_of(node), int | torch.SymInt | torch.SymFloat | torch.SymBool)
        return is_number and self._is_known(node)

    def _is_known(self, node: Node) -> bool:
        return examples.is_known(example_of(node), self.symbols.keys())

    def _is_uniform(self, node: Node) -> bool:
        """Whether all its elements are one constant, which each reader then computes for itself."""
        value = self.values[node]
        while isinstance(value, Expression) and len(value.operands) == 1:
            (value,) = value.operands
        return isinstance(value, Constant)

    def _holder_for(self, node: Node) -> Memory | Variable:
        example = example_of(node)
        if not isinstance(example, Tensor) or not self._is_known(node):
            return Variable(next(self.names))
        return Memory(next(self.names), example.dtype, examples.shape_of(example), examples.strides_of(example))

    def _new_memory(self, node: Node) -> Memory:
        memory = self._holder_for(node)
        assert isinstance(memory, Memory)
        return memory

    def _fused(self, node: Node) -> object:
        """Returns None for a node that torch must run."""
        target, example = node.target, example_of(node)
        if target is operator.getitem:
            return self._item(node)
        if target in VIEWS:
            parent: Any = node.args[0]
            if not examples.is_view_of(example, example_of(parent), self.symbols.keys()):
                return None
            return self._view(node, parent) if isinstance(example, Tensor) else _Views(parent)
        if target is ops.pack:
            return self._packed(node)
        if not isinstance(example, Tensor) or not examples.is_fresh(example) or node.kwargs.get("pin_memory"):
            return None
        if target is aten.cat.default:
            return self._concatenated(node)
        if target in _SCATTERS:
            return self._scattered(node)
        if target is aten.add.Tensor and self._adds_a_slice(node):
            return self._with_slice_added(node)
        if target is aten.scatter_add.default:
            return self._with_rows_added(node)
        if target in GATHERS:
            return self._gathered(node, GATHERS[target])
        if target in REDUCTIONS:
            return self._reduced(node, REDUCTIONS[target])
        rule = rule_for(target, example.dtype)
        return None if rule is None else self._elementwise(node, rule)

    def _item(self, node: Node) -> object:
        whole, index = self.values[node.args[0]], node.args[1]  # type: ignore[index]
        if isinstance(whole, _Views):
            return self._view(node, whole.parent)
        return whole[index] if isinstance(whole, list) else None  # type: ignore[index]

    def _view(self, node: Node, parent: Node) -> Expression | View:
        if self._is_uniform(parent) and all(user.op != "output" for user in node.users):
            return self.values[parent]  # type: ignore[return-value]
        return examples.view_like(example_of(node), example_of(parent), self._stored(parent))

    def _elementwise(self, node: Node, rule: Rule) -> Expression | None:
        example = example_of(node)
        arguments = named_arguments(node.target, node.args, node.kwargs)
        taken = {name: arguments[name] for name in _parameters_of(rule)}
        is_comparison = node.target in COMPARISONS
        dtype = examples.common_dtype(list(taken.values())) if is_comparison else example.dtype
        if not all(examples.fits(each, dtype) for each in taken.values()):
            return None
        # torch multiplies half precision by a number without rounding that first.
        rounded = dtype if is_comparison or not dtype.is_floating_point else COMPUTED_IN[dtype]
        operands = {name: self._operand(each, node, rounded) for name, each in taken.items()}
        result = rule(**operands)
        return None if result is None else result.to(example.dtype)

    def _operand(self, argument: object, reader: Node, rounded: torch.dtype) -> object:
        """Returns a tensor or a number as an expression, which is first converted to `rounded`."""
        computed = COMPUTED_IN[rounded]
        value = self.values[argument] if isinstance(argument, Node) else argument
        if isinstance(value, int | float) and (rounded == computed or not rounded.is_floating_point):
            return Constant(value, computed)
        if isinstance(value, int | float | sympy.Basic):
            is_float = isinstance(example_of(argument), float | torch.SymFloat)
            return Constant(value, torch.float64 if is_float else torch.int64).to(rounded).to(computed)
        if not isinstance(argument, Node):
            return argument
        # A value that is broadcast would be computed many times.
        is_broadcast = examples.shape_of(example_of(argument)) != examples.shape_of(example_of(reader))
        is_loaded = is_broadcast and not self._is_uniform(argument)
        elements = Load(self._stored(argument)) if is_loaded else self._elements(argument)
        return elements.to(rounded).to(computed)

    def _elements(self, node: Node) -> Expression:
        """Returns the expression of a node's elements, for a loop over the node's shape."""
        value = self.values[node]
        if isinstance(value, Expression) and value.depth < _MOST_DEPTH:
            return value
        return Load(self._stored(node))

    def _stored(self, node: Node) -> View:
        value = self.values[node]
        if isinstance(value, View):
            return value
        view = self._new_memory(node).whole()
        if isinstance(value, _Scatter):
            self._store(view, value.whole)
            self._store(examples.view_like(value.slice_example, example_of(node), view), value.replacement)
        else:
            assert isinstance(value, Expression)
            self._store(view, value)
        self.values[node] = view
        return view

    def _concatenated(self, node: Node) -> View:
        arguments = named_arguments(node.target, node.args, node.kwargs)
        result = self._new_memory(node)
        # torch lets an empty vector stand among tensors of any shape.
        tensors = [tensor for tensor in arguments["tensors"] if example_of(tensor).dim() == len(result.shape)]
        elements = [(self._elements(tensor), examples.shape_of(example_of(tensor))) for tensor in tensors]
        self._store_side_by_side(result, elements, axis=arguments["dim"])
        return result.whole()

    def _packed(self, node: Node) -> list[View] | None:
        header, tensors = self._arguments(node.args[0]), node.args[1]
        assert isinstance(tensors, list)
        (example,) = example_of(node)
        shape = examples.shape_of(example)
        result = Memory(next(self.names), example.dtype, shape, contiguous_strides(shape))
        shapes = [examples.shape_of(example_of(tensor)) for tensor in tensors]
        elements = [
            (
                self._elements(tensor) if tensor_shape[:-1] == shape[:-1] else Load(self._stored(tensor)),
                (*shape[:-1], tensor_shape[-1]),
            )
            for tensor, tensor_shape in zip(tensors, shapes, strict=True)
        ]
        if header:
            elements.insert(0, (Load(self._header(header).whole()), (*shape[:-1], len(header))))
        self._store_side_by_side(result, elements, axis=-1)
        return [result.whole()]

    def _header(self, numbers: Sequence[Size]) -> Memory:
        memory = Memory(next(self.names), torch.int64, (len(numbers),), (1,))
        if all(isinstance(number, int) for number in numbers):
            self.constants[memory] = examples.real_tensor(numbers)
        else:
            self._call(PythonCall(memory, ops.header_on, (CPU, numbers), {}))
        return memory

    def _store_side_by_side(
        self, result: Memory, tensors: Sequence[tuple[Expression, tuple[Size, ...]]], axis: int
    ) -> None:
        start: Size = 0
        for elements, shape in tensors:
            offset = simplified(start * result.strides[axis])
            self._store(View(result, offset, shape, result.strides), elements.to(result.dtype))
            start += shape[axis]

    def _scattered(self, node: Node) -> _Scatter | Expression | None:
        whole, replacement, *slice_arguments = node.args
        if node.kwargs or not all(each is None or type(each) is int for each in slice_arguments):
            return None
        assert isinstance(whole, Node) and isinstance(replacement, Node)
        example = example_of(node)
        changed = examples.traced(_SCATTERS[node.target], example, *slice_arguments)
        if changed is None or examples.shape_of(changed) != examples.shape_of(example_of(replacement)):
            return None
        elements = self._elements(replacement).to(example.dtype)
        # Two stores over one shape would share a loop, which cannot tell that two views have the same elements.
        if examples.shape_of(changed) == examples.shape_of(example):
            return elements
        return _Scatter(node, self._elements(whole), elements, changed)

    def _adds_a_slice(self, node: Node) -> bool:
        """Whether it adds zeros with one slice replaced. The gradients of a tensor's slices are summed in that way."""
        if node.kwargs or not all(isinstance(each, Node) and examples.are_alike(each, node) for each in node.args):
            return False
        scatter = self.values[node.all_input_nodes[-1]]
        if not isinstance(scatter, _Scatter) or not example_of(node).is_floating_point():
            return False
        return is_zero(scatter.whole)

    def _with_slice_added(self, node: Node) -> View:
        first, scatter = node.all_input_nodes[0], self.values[node.all_input_nodes[-1]]
        assert isinstance(scatter, _Scatter)
        is_free = first in self.slice_sums and len(first.users) == 1
        result = self._stored(first) if is_free else self._copy(first, like=node)
        dtype, target = result.memory.dtype, examples.view_like(scatter.slice_example, example_of(scatter.node), result)
        self._store(
            target, (Load(target).to(COMPUTED_IN[dtype]) + scatter.replacement.to(COMPUTED_IN[dtype])).to(dtype)
        )
        self.slice_sums.add(node)
        return result

    def _copy(self, node: Node, like: Node) -> View:
        result = self._new_memory(like).whole()
        self._store(result, self._elements(node))
        return result

    def _gathered(self, node: Node, gather: Gather) -> Indexed | None:
        arguments = named_arguments(node.target, node.args, node.kwargs)
        tensor, indices = arguments[gather.tensor], arguments[gather.indices]
        if not examples.can_index(indices, tensor):
            return None
        axis = arguments.get("dim", 0) % example_of(tensor).dim()
        result = gather.align(self._stored(tensor), self._stored(indices), axis)
        if result.view.shape != examples.shape_of(example_of(node)):
            return None
        self._check_indices(self._stored(indices), result.size)
        return result

    def _with_rows_added(self, node: Node) -> View | None:
        """Fuses a `scatter_add` of whole rows. If each lane had an index, two lanes could write to one element."""
        arguments = named_arguments(node.target, node.args, node.kwargs)
        indices, source, example = arguments["index"], arguments["src"], example_of(node)
        if not examples.can_index(indices, node) or COMPUTED_IN[example.dtype] != example.dtype:
            return None
        shape, axis = examples.shape_of(example_of(indices)), arguments["dim"] % example.dim()
        is_by_row = axis < len(shape) - 1 and shape[-1] != 1 and examples.strides_of(example_of(indices))[-1] == 0
        if not is_by_row or examples.shape_of(example_of(source)) != shape:
            return None
        result = self._copy(arguments["self"], like=node)
        totals = indexing.elements_at(result, self._stored(indices), axis)
        self._check_indices(self._stored(indices), totals.size)
        store, axes = ElementStore(totals.view, self._elements(source)), tuple(range(len(shape)))
        self.waiting.append(FusedLoop(shape, axes, [store], axis, REDUCTIONS[aten.sum.default], totals))
        return result

    def _check_indices(self, indices: View, size: Size) -> None:
        arguments = indexing.without_repeats(indices), size
        if arguments not in self.checked:
            self.checked.add(arguments)
            self._call(PythonCall(Variable(next(self.names)), indexing.require_indices, arguments, {}))

    def _reduced(self, node: Node, reduction: Reduction) -> Expression | None:
        """Reduces one axis at a time, the last one first. So the order of a sum follows from the shape alone."""
        arguments = named_arguments(node.target, node.args, node.kwargs)
        source, result = arguments["self"], example_of(node)
        shape, strides = examples.shape_of(example_of(source)), examples.strides_of(example_of(source))
        chosen = arguments.get("dim")
        chosen = [chosen] if isinstance(chosen, int) else chosen or range(len(shape))
        axes = sorted({axis % len(shape) for axis in chosen if shape}, reverse=True)
        if result.dtype == torch.uint8:  # `any` and `all` keep that dtype, and mean a boolean by it
            return None
        wide = torch.float64 if result.dtype.is_floating_point else torch.int64
        dtype = wide if reduction.is_wide else COMPUTED_IN[result.dtype]
        elements = self._elements(source).to(result.dtype).to(dtype)
        count = math.prod(shape[axis] for axis in axes)
        long_axes = [axis for axis in axes if shape[axis] != 1]
        totals = None
        for axis in long_axes:
            totals = self._reduce_axis(elements, shape, strides, axis, reduction)
            elements, shape, strides = Load(totals), totals.shape, totals.strides
        if totals is None:
            totals = Memory(next(self.names), dtype, shape, contiguous_strides(shape)).whole()
            self._store(totals, elements)
        kept = examples.shape_of(result)
        elements = Load(View(totals.memory, 0, kept, contiguous_strides(kept)))
        if reduction.divides:
            elements = elements / Constant(simplified(count), torch.int64).to(dtype)
        return elements.to(result.dtype)

    def _reduce_axis(
        self, elements: Expression, shape: tuple[Size, ...], strides: tuple[Size, ...], axis: int, reduction: Reduction
    ) -> View:
        kept = (*shape[:axis], 1, *shape[axis + 1 :])
        totals = Memory(next(self.names), elements.dtype, kept, contiguous_strides(kept)).whole()
        order = [each for each in _axes_in_order(shape, strides) if each != axis]
        if all(size == 1 for size in shape[axis + 1 :]):
            order.append(axis)
        else:
            # Its innermost loop runs over another axis, so the totals are in memory all along.
            order.insert(-1, axis)
            self._store(totals, Constant(reduction.identity(elements.dtype), elements.dtype))
        self.waiting.append(FusedLoop(shape, tuple(order), [ElementStore(totals, elements)], axis, reduction))
        return totals

    def _store(self, view: View, value: Expression) -> None:
        """Adds a store to the latest loop over its shape, unless that loop runs before something that it needs."""
        store, axes = ElementStore(view, value), _axes_in_order(view.shape, view.strides)
        read, indexed = views_read([value]), memory_indexed([value])
        needed = memory_in([view, *read])
        for loop in reversed(self.waiting[-_LOOPS_SEARCHED:]):
            written = loop.written()
            written_memory = memory_in(written)
            is_alike = (loop.shape, loop.axes, loop.reduction) == (view.shape, axes, None)
            reads_same_elements = all(each in written for each in read if each.memory in written_memory)
            if is_alike and reads_same_elements and indexed.isdisjoint(written_memory) and len(written) < _MOST_STORES:
                loop.stores.append(store)
                return
            if not needed.isdisjoint(written_memory):
                break
        self.waiting.append(FusedLoop(view.shape, axes, [store]))

    def _arguments(self, arguments: Argument) -> Any:
        return map_arg(arguments, self._argument)

    def _argument(self, node: Node) -> Any:
        value = self.values[node]
        if isinstance(value, _Views):
            parent, like = self._stored(value.parent), example_of(value.parent)
            return [examples.view_like(each, like, parent) for each in example_of(node)]
        return self._stored(node) if isinstance(value, Expression | _Scatter) else value

    def _call(self, call: PythonCall) -> None:
        unwritten = memory_in([loop.written() for loop in self.waiting])
        if not unwritten.isdisjoint(memory_in([call.args, call.kwargs])):
            self._end_segment()
        self.steps.append(call)

    def _end_segment(self) -> None:
        if self.waiting:
            self.steps.append(Segment(self.waiting))
        self.waiting = []

    def _temporaries(self, outputs: Sequence[object]) -> set[Memory]:
        written: set[Memory] = set()
        read = memory_in(outputs)
        for step in self.steps:
            if isinstance(step, PythonCall):
                read |= memory_in([step.args, step.kwargs])
                continue
            for loop in step.loops:
                written |= memory_in(loop.written())
                read |= loop.memory_loaded()
        return written - read


@functools.cache
def _parameters_of(rule: Callable[..., object]) -> tuple[str, ...]:
    return tuple(inspect.signature(rule).parameters)


def _axes_in_order(shape: Sequence[Size], strides: Sequence[Size]) -> tuple[int, ...]:
    long_axes = [axis for axis, size in enumerate(shape) if size != 1]
    return tuple(sorted(long_axes, key=lambda axis: -estimate(strides[axis])))
