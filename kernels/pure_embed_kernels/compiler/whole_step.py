"""Plans a program that calls nothing but the library's own kernels, so that one call of machine code runs it.

It does what the program's Python would, with the same kernels, and so gives the same bits.
"""

from __future__ import annotations

import ctypes
import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .. import dense, ops, sites
from ..call.encoding import parse
from ..call.layout import Layout
from ..cpu import sequence
from ..cpu.arguments import Block
from ..cpu.launch import parallel_address, team_size, thread_count
from ..cpu.lookup import OverBags
from ..cpu.sequence import ARENA, LaunchSequence, Location, Patches, PlannedLaunch
from ..cpu.update import CpuUpdater, UpdateTemplate
from ..memory import CPU, allocator, scratch_allocator
from ..torch_private import empty_on_cpu
from .expressions import Memory, View, contiguous_strides
from .program import Program, output_function, view_of_input
from .steps import Call, Segment, Variable, memory_in, values_in

_ALIGNMENT = 64  # bytes
_OPERATORS = ops.lookup, ops.scheduled_update, dense.step


class NotPlanned(Exception):
    """Python must do a part of the work, such as translating keys or copying a strided operand."""


class WholeStep:
    """What holds for all sizes. Its slots are the arena, the `given` tensors and those that it has `made`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        schedule = program.schedule
        calls = [step for step in schedule.steps if isinstance(step, Call)]
        self.results: dict[object, dict[int, Memory]] = {
            call.result: {} for call in calls if call.function in _OPERATORS
        }
        for call in calls:
            if call.function is operator.getitem and call.args[0] in self.results and isinstance(call.result, Memory):
                require(self.results[call.args[0]].setdefault(call.args[1], call.result) is call.result)  # type: ignore[arg-type]
            else:
                require(call.function in (*_OPERATORS, ops.header_on))
        # The lengths of jagged ids differ in every batch, and each would need a plan.
        require(not free_unbacked_symbols(list(schedule.symbols)) and bool(parallel_address()))
        uses = [[call.args, call.kwargs] for call in calls if call.function is not operator.getitem]
        require(not any(isinstance(each, Variable) for each in values_in([uses, schedule.outputs])))

        self.input_places = [place for place, each in enumerate(schedule.inputs) if isinstance(each, Memory)]
        self.given: list[Memory] = [each for each in schedule.inputs if isinstance(each, Memory)]
        updates = [call for call in calls if call.function is ops.scheduled_update]
        self.updated = [memory for call in updates for memory in self.results_of(call, len(_buffers_of(call)) + 1)[:-1]]
        written = [self.input_place(view) for call in updates for view in _buffers_of(call)]
        read = memory_in(uses).union(*(code.memory for code in program.code.values()))
        require(len(set(written)) == len(written) and read.isdisjoint(self.updated))
        tables = memory_in([_buffers_of(call) for call in calls if call.function in (ops.lookup, ops.scheduled_update)])
        self.table_places = [place for place, each in enumerate(schedule.inputs) if each in tables]

        others = {*self.given, *self.updated, *schedule.constants}
        returned = (each.memory for each in values_in(schedule.outputs) if isinstance(each, View))
        self.made = [memory for memory in dict.fromkeys(returned) if memory not in others]
        self.slots = {memory: slot for slot, memory in enumerate([*self.given, *self.made], ARENA + 1)}
        # It takes the inputs, what has been made, and the updated buffers.
        self.outputs = output_function(schedule, [*self.made, *self.updated])

    def results_of(self, call: Call, count: int) -> list[Memory]:
        found = self.results[call.result]
        require(len(found) == count)
        return [found[number] for number in range(count)]

    def input_place(self, view: View) -> int:
        inputs = self.program.schedule.inputs
        require(view.memory in inputs and view == view.memory.whole())
        return inputs.index(view.memory)

    def sizes_in(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        sources = self.program.schedule.symbols.values()
        return tuple([inputs[place] if axis is None else inputs[place].size(axis) for place, axis in sources])


def require(condition: bool) -> None:
    if not condition:
        raise NotPlanned


def _buffers_of(call: Call) -> list[View]:
    return call.args[1]  # type: ignore[return-value]


class PlannedGroup(NamedTuple):
    template: UpdateTemplate
    launch: int  # its number in the sequence
    block_at: int


class PlannedUpdate(NamedTuple):
    layout: Layout
    site: sites.UpdateSite
    buffers: list[int]  # their places among the inputs
    access: list[int]
    groups: list[PlannedGroup]


class Plan:
    """A whole step for inputs of certain sizes, and for the present number of threads."""

    def __init__(self, step: WholeStep, inputs: Sequence[Any]) -> None:
        planner = _Planner(step, inputs)
        self.updates = planner.updates
        self.held = planner.held
        self.work = planner.work
        self.number = planner.sizes.number
        self.sequence = LaunchSequence(planner.launches, team_size())
        self.new_arena = scratch_allocator(planner.arena_bytes)
        self.allocators = list(map(planner.sizes.allocator, step.made))


class _Sizes:
    def __init__(self, step: WholeStep, inputs: Sequence[Any]) -> None:
        self.values = dict(zip(step.program.schedule.symbols, map(sympy.Integer, step.sizes_in(inputs)), strict=True))

    def number(self, size: Any) -> int:
        return size if isinstance(size, int) else int(size.xreplace(self.values))

    def numbers(self, sizes: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(self.number, sizes))

    def allocator(self, memory: Memory) -> Callable[[], Tensor]:
        shape, strides = self.numbers(memory.shape), self.numbers(memory.strides)
        if strides == contiguous_strides(shape):
            return allocator(shape, memory.dtype, CPU, exact=True)
        return functools.partial(empty_on_cpu, shape, strides, memory.dtype)

    def bytes_of(self, memory: Memory) -> int:
        shape, strides = self.numbers(memory.shape), self.numbers(memory.strides)
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return (last + 1) * memory.dtype.itemsize if math.prod(shape) else 0


class _Planner:
    def __init__(self, step: WholeStep, inputs: Sequence[Any]) -> None:
        schedule = step.program.schedule
        self.step = step
        self.sizes = _Sizes(step, inputs)
        self.launches: list[PlannedLaunch] = []
        self.updates: list[PlannedUpdate] = []
        self.arena_bytes = 0
        self.work = 0  # in ids, or the like
        self.locations = {memory: Location(slot, 0) for memory, slot in step.slots.items()}
        self.constants: dict[Any, Any] = dict(schedule.constants)
        self.inputs = dict(zip(schedule.inputs, inputs, strict=True))
        self.held: list[object] = [self.constants]  # all that the launches point to
        plans = {ops.lookup: self._lookup, ops.scheduled_update: self._update, dense.step: self._dense_step}
        for each in schedule.steps:
            if isinstance(each, Segment):
                self._segment(each)
            elif each.function is ops.header_on:
                self.constants[each.result] = ops.header_on(CPU, self.sizes.numbers(each.args[1]))  # type: ignore[arg-type]
            elif each.function is not operator.getitem:
                plans[each.function](each, *each.args)  # type: ignore[operator]

    def _reserve(self, size: int) -> Location:
        start = self.arena_bytes
        self.arena_bytes += size + -size % _ALIGNMENT
        return Location(ARENA, start)

    def _locate(self, view: View) -> Location | int:
        """The address of a constant is known by now."""
        memory = view.memory
        offset = self.sizes.number(view.offset) * memory.dtype.itemsize
        if memory in self.constants:
            return self.constants[memory].data_ptr() + offset
        if memory not in self.locations:
            self.locations[memory] = self._reserve(self.sizes.bytes_of(memory))
        return self.locations[memory]._replace(offset=self.locations[memory].offset + offset)

    def _like(self, views: Sequence[View]) -> list[Tensor]:
        """Returns tensors for a site to check and to bind its kernels to. It reads none of their elements."""
        numbers, found = self.sizes.numbers, []
        for memory, offset, shape, strides in views:
            tensor = self.inputs.get(memory)
            if tensor is None:
                tensor = empty_on_cpu(numbers(memory.shape), numbers(memory.strides), memory.dtype)
            found.append(view_of_input(tensor, numbers(shape), numbers(strides), self.sizes.number(offset)))
        return found

    def _add(self, launch: PlannedLaunch, views: dict[int, View]) -> None:
        """`views` gives the words of the template that are to hold their addresses."""
        words = (ctypes.c_int64 * (ctypes.sizeof(launch.template) // 8)).from_buffer(launch.template)
        patches: Patches = dict(launch.patches)
        for word, view in views.items():
            location = self._locate(view)
            if isinstance(location, int):
                words[word] = location
            else:
                patches[word] = location
        block = self._reserve(ctypes.sizeof(launch.template))
        self.launches.append(launch._replace(patches=patches, block_at=block.offset))

    def _segment(self, segment: Segment) -> None:
        code = self.step.program.code[segment]
        numbers = [each.value.xreplace(self.sizes.values) for each in code.numbers]  # type: ignore[union-attr]
        numbers = [
            float(n) if each.dtype.is_floating_point else int(bool(n) if n.is_Boolean else n)
            for n, each in zip(numbers, code.numbers, strict=True)
        ]
        packed = struct.pack(code.format, team_size(), *[0] * len(code.memory), *numbers)
        template = ctypes.create_string_buffer(packed, len(packed))
        self.work += sum(self.sizes.bytes_of(memory) for memory in code.memory) // 256
        launch = PlannedLaunch(sequence.PLAIN, code.address, False, template, {}, 0)
        self._add(launch, {word: memory.whole() for word, memory in enumerate(code.memory, 1)})

    def _lookup(
        self, call: Call, text: str, buffers: list[View], operands: list[View], counters: View, bags: list[int]
    ) -> None:
        tensors = self._like(buffers), self._like(operands), *self._like([counters])
        site = sites.LookupSite(parse(text), *tensors, list(self.sizes.numbers(bags)))  # type: ignore[call-arg, arg-type]
        results = self.step.results_of(call, len(site.allocators))
        self.held.append(site)
        for run, output, pick in site.groups:
            require(type(run) is OverBags)
            assert isinstance(run, OverBags)
            (*own,) = pick([*operands, *buffers, counters])  # type: ignore[list-item]
            block = run.template.new_block()
            views = _words(block, "tensors", [*own[:4], results[output].whole()]) | _words(
                block, "buffers", own[4:], step=2
            )
            self.work += block.members * block.length
            self._add(PlannedLaunch(sequence.CHECKING, run.kernel.address, block.threads > 1, block, {}, 0), views)

    def _update(
        self,
        call: Call,
        text: str,
        buffers: list[View],
        operands: list[View],
        counters: View,
        grads: list[View],
        where: View | None,
        access: list[int],
    ) -> None:
        layout = parse(text)
        like_where = None if where is None else self._like([where])[0]
        tensors = self._like(buffers), self._like(operands), *self._like([counters]), self._like(grads), like_where
        site = sites.UpdateSite(layout, *tensors)  # type: ignore[arg-type]
        require(len(site.members) <= 1 and (like_where is None or like_where.is_contiguous()))
        new_counters = self.step.results_of(call, len(buffers) + 1)[-1].whole()
        groups = []
        for updater, its_grads, pick in site.groups:
            require(type(updater) is CpuUpdater and not updater.joins_gradients)
            assert isinstance(updater, CpuUpdater)
            given: list[Any] = [*operands, *buffers, counters, *grads]
            template, own_grads = updater.template, given[its_grads]
            block = template.new_block()
            views = _words(block, "tensors", [*pick(given)[:4], None, new_counters, own_grads[0]])
            views |= _words(block, "each_grad", own_grads if updater.has_several_grads else [])
            if where is not None and like_where is not None:
                updater.take_condition(block, like_where)
                views |= _words(block, "where", [where])
            scratch = _words(block, "tensors", [None] * 4 + [self._reserve(template.scratch_bytes)])
            count = 0 if groups else self.sizes.number(counters.shape[-1])
            launch = PlannedLaunch(sequence.UPDATE, template.sort.address, block.threads > 1, block, scratch, 0)
            self._add(launch._replace(rule=template.rule.address, counters=count), views)
            self.work += block.members * block.length
            groups.append(PlannedGroup(template, len(self.launches) - 1, self.launches[-1].block_at))
        require(bool(groups))
        self.updates.append(PlannedUpdate(layout, site, list(map(self.step.input_place, buffers)), access, groups))

    def _dense_step(self, call: Call, description: str, tensors: list[View], where: View | None) -> None:
        site = dense.kernel_of(description).site_for(self._like(tensors))
        require(where is None and site is not None and not site.copied)
        assert site is not None
        launch, results = site.launch, self.step.results_of(call, len(site.allocators))
        self.held.append(site)
        self.work += launch.work
        arguments = launch.new_block()
        template = (ctypes.c_int64 * len(arguments))(*arguments)
        views = dict(zip(launch.address_words, [*tensors, *map(Memory.whole, results)], strict=True))
        is_parallel = thread_count(launch.work) > 1
        self._add(PlannedLaunch(sequence.PLAIN, launch.kernel.address, is_parallel, template, {}, 0), views)


def _words(block: Block, field: str, values: Sequence[Any], step: int = 1) -> dict[int, Any]:
    """Numbers the values that are not None by the words of a block, from one of its fields on."""
    first = getattr(type(block), field).offset // 8
    return {first + step * number: value for number, value in enumerate(values) if value is not None}
