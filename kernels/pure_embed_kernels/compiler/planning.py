"""Lays out a whole step's memory, and fills in the arguments of its launches.

A plan does what the program's Python would, with the same kernels, and so gives the same bits.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import sympy
import torch
from torch import Tensor

from ..call.layout import Layout
from ..call.layout_json import parse
from ..cpu import launch_sequence
from ..cpu.arguments import Block
from ..cpu.launch import team_size, thread_count
from ..cpu.launch_sequence import ARENA, LaunchSequence, Location, PlannedLaunch
from ..cpu.lookup import OverBags
from ..cpu.update import CpuUpdater, UpdateTemplate
from ..memory.allocation import CPU, allocator, scratch_allocator
from ..operators import call_sites, dense, ops
from ..private_torch.tensors import empty_on_cpu
from .expressions import ALIGNMENT, Constant, Memory, Size, View, contiguous_strides, elements_spanned
from .program import view_of_input
from .schedule import PythonCall, Segment
from .whole_step import NotPlanned, WholeStep, require

_BYTES_PER_ID = 256  # a loop over so many bytes costs about as much as looking one id up


class PlannedGroup(NamedTuple):
    template: UpdateTemplate
    launch: int  # its number in the sequence
    block_at: int  # the offset of its arguments in the arena


class PlannedUpdate(NamedTuple):
    layout: Layout
    site: call_sites.UpdateSite
    buffers: list[int]  # their indices among the inputs
    access: list[int]
    groups: list[PlannedGroup]


class Sizes:
    """Gives a step's symbols the values that they have in some inputs."""

    def __init__(self, step: WholeStep, inputs: Sequence[object]) -> None:
        self.values = dict(zip(step.program.schedule.symbols, map(sympy.Integer, step.sizes_in(inputs)), strict=True))

    def number(self, size: Size) -> int:
        return size if isinstance(size, int) else int(size.xreplace(self.values))

    def numbers(self, sizes: Sequence[Size]) -> tuple[int, ...]:
        return tuple(map(self.number, sizes))

    def value_of(self, constant: Constant) -> float:
        value = sympy.sympify(constant.value).xreplace(self.values)
        if value.is_Boolean:
            return bool(value)
        return float(value) if constant.dtype == torch.float64 else int(value)

    def allocator(self, memory: Memory) -> Callable[[], Tensor]:
        shape, strides = self.numbers(memory.shape), self.numbers(memory.strides)
        if strides == contiguous_strides(shape):
            return allocator(shape, memory.dtype, CPU, exact=True)
        return functools.partial(empty_on_cpu, shape, strides, memory.dtype)

    def bytes_of(self, memory: Memory) -> int:
        return elements_spanned(self.numbers(memory.shape), self.numbers(memory.strides)) * memory.dtype.itemsize


class StepPlan:
    """A whole step for inputs of certain sizes, and for the present number of threads."""

    def __init__(self, step: WholeStep, inputs: Sequence[object]) -> None:
        planner = _Planner(step, inputs)
        self.updates = planner.updates
        self.held = planner.held
        self.work = planner.work
        self.sizes = planner.sizes
        self.sequence = LaunchSequence(planner.launches, team_size())
        self.new_arena = scratch_allocator(planner.arena_bytes)
        self.allocators = list(map(planner.sizes.allocator, step.allocated))


class _Planner:
    def __init__(self, step: WholeStep, inputs: Sequence[Any]) -> None:
        schedule = step.program.schedule
        self.step = step
        self.sizes = Sizes(step, inputs)
        self.launches: list[PlannedLaunch] = []
        self.updates: list[PlannedUpdate] = []
        self.arena_bytes = 0
        self.work = 0  # in ids
        self.locations = {memory: Location(slot, 0) for memory, slot in step.slots.items()}
        self.constants: dict[object, Any] = dict(schedule.constants.items())
        self.inputs = dict(zip(schedule.inputs, inputs, strict=True))
        self.held: list[object] = [self.constants]  # all that the launches point to
        planners: dict[object, Callable[..., None]] = {
            ops.header_on: self._header,
            ops.lookup: self._lookup,
            ops.scheduled_update: self._update,
            dense.step: self._dense_step,
        }
        for item in schedule.steps:
            if isinstance(item, Segment):
                self._segment(item)
            elif item.function is not operator.getitem:
                planners[item.function](item, *item.args)

    def _reserve(self, size: int) -> Location:
        start = self.arena_bytes
        self.arena_bytes += size + -size % ALIGNMENT
        return Location(ARENA, start)

    def _locate(self, view: View) -> Location | int:
        """Returns where a view starts. For a constant that is a plain address, which is known by now."""
        memory = view.memory
        offset = self.sizes.number(view.offset) * memory.dtype.itemsize
        if memory in self.constants:
            return self.constants[memory].data_ptr() + offset
        if memory not in self.locations:
            self.locations[memory] = self._reserve(self.sizes.bytes_of(memory))
        slot, start = self.locations[memory]
        return Location(slot, start + offset)

    def _like(self, view: View) -> Tensor:
        """Returns a tensor like the view, for a site to check and to bind its kernels to. The site reads no element."""
        memory, numbers = view.memory, self.sizes.numbers
        tensor = self.inputs.get(memory)
        if tensor is None:
            tensor = empty_on_cpu(numbers(memory.shape), numbers(memory.strides), memory.dtype)
        return view_of_input(tensor, numbers(view.shape), numbers(view.strides), self.sizes.number(view.offset))

    def _all_like(self, views: Sequence[View]) -> list[Tensor]:
        return list(map(self._like, views))

    def _add(self, launch: PlannedLaunch, addresses: Mapping[int, View | Location]) -> PlannedLaunch:
        """Appends a launch. `addresses` says what some words of its template are to point to."""
        words = (ctypes.c_int64 * (ctypes.sizeof(launch.template) // 8)).from_buffer(launch.template)
        patches = {}
        for word, target in addresses.items():
            location = self._locate(target) if isinstance(target, View) else target
            if isinstance(location, int):
                words[word] = location
            else:
                patches[word] = location
        block = self._reserve(ctypes.sizeof(launch.template))
        self.launches.append(launch._replace(patches=patches, block_at=block.offset))
        return self.launches[-1]

    def _header(self, call: PythonCall, device: torch.device, numbers: Sequence[Size]) -> None:
        self.constants[call.result] = ops.header_on(device, self.sizes.numbers(numbers))

    def _segment(self, segment: Segment) -> None:
        code = self.step.program.code[segment]
        work = sum(map(self.sizes.bytes_of, code.memory)) // _BYTES_PER_ID
        # Kernels leave so little work to one thread, so the data lies in that thread's cache.
        threads = team_size() if thread_count(work // 2) > 1 else 1
        packed = struct.pack(code.format, threads, *[0] * len(code.memory), *map(self.sizes.value_of, code.numbers))
        launch = PlannedLaunch(
            launch_sequence.PLAIN, code.address, False, ctypes.create_string_buffer(packed, len(packed))
        )
        self._add(launch, {word: memory.whole() for word, memory in enumerate(code.memory, start=1)})
        self.work += work

    def _lookup(
        self, call: PythonCall, text: str, buffers: list[View], operands: list[View], counters: View, bags: list[Size]
    ) -> None:
        tensors = self._all_like(buffers), self._all_like(operands), self._like(counters)
        site = call_sites.LookupSite(parse(text), *tensors, bags=list(self.sizes.numbers(bags)))
        results = self.step.results_of(call, len(site.allocators))
        self.held.append(site)
        for run, output, pick in site.groups:
            if type(run) is not OverBags:
                raise NotPlanned
            group_operands, group_buffers = _picked(pick, [*operands, *buffers, counters])
            block = run.template.new_block()
            addresses = _words(block, "tensors", [*group_operands, results[output].whole()])
            addresses |= _words(block, "buffers", group_buffers, step=2)
            self._add(PlannedLaunch(launch_sequence.CHECKING, run.kernel.address, block.threads > 1, block), addresses)
            self.work += block.members * block.length

    def _update(
        self,
        call: PythonCall,
        text: str,
        buffers: list[View],
        operands: list[View],
        counters: View,
        grads: list[View],
        where: View | None,
        access: list[int],
    ) -> None:
        tensors = self._all_like(buffers), self._all_like(operands), self._like(counters), self._all_like(grads)
        site = call_sites.UpdateSite(parse(text), *tensors, where=where and self._like(where))
        require(len(site.members) <= 1 and bool(site.groups))
        new_counters = self.step.results_of(call, len(buffers) + 1)[-1].whole()
        given = [*operands, *buffers, counters, *grads]
        groups: list[PlannedGroup] = []
        for updater, group_grads, pick in site.groups:
            if type(updater) is not CpuUpdater or updater.joins_gradients:
                raise NotPlanned
            template, block = updater.template, updater.template.new_block()
            scratch = self._reserve(template.scratch_bytes)
            group_operands, _ = _picked(pick, given)
            addresses = _words(block, "tensors", [*group_operands, scratch, new_counters, given[group_grads][0]])
            if updater.has_several_grads:
                addresses |= _words(block, "each_grad", given[group_grads])
            if where is not None:
                require(self._like(where).is_contiguous())
                updater.take_condition(block, self._like(where))
                addresses |= _words(block, "where", [where])
            launch = PlannedLaunch(
                launch_sequence.UPDATE,
                template.sort.address,
                is_parallel=block.threads > 1,
                template=block,
                rule=template.rule.address,
                counters=0 if groups else self.sizes.number(counters.shape[-1]),
            )
            launch = self._add(launch, addresses)
            groups.append(PlannedGroup(template, len(self.launches) - 1, launch.block_at))
            self.work += block.members * block.length
        self.updates.append(
            PlannedUpdate(parse(text), site, list(map(self.step.input_index_of, buffers)), access, groups)
        )

    def _dense_step(self, call: PythonCall, description: str, tensors: list[View], where: View | None) -> None:
        site = dense.kernel_of(description).site_for(self._all_like(tensors))
        if where is not None or site is None or site.copied:
            raise NotPlanned
        results = self.step.results_of(call, len(site.allocators))
        arguments, work = site.launch.new_block(), site.launch.work
        template = (ctypes.c_int64 * len(arguments))(*arguments)
        launch = PlannedLaunch(launch_sequence.PLAIN, site.launch.kernel.address, thread_count(work) > 1, template)
        self._add(launch, dict(zip(site.launch.address_words, [*tensors, *map(Memory.whole, results)], strict=True)))
        self.held.append(site)
        self.work += work


def _picked(pick: call_sites.Pick, views: list[View]) -> tuple[list[View], list[View]]:
    """Returns a group's operands in the order of a block's `tensors`, and its buffers."""
    counters, hyper, ids, weights, *buffers = cast(Callable[[list[View]], Sequence[View]], pick)(views)
    return [counters, hyper, ids, weights], buffers


def _words(block: Block, field: str, targets: Sequence[View | Location], step: int = 1) -> dict[int, View | Location]:
    """Maps the words of a block to `targets`, starting at one of its fields."""
    first = getattr(type(block), field).offset // 8
    return {first + step * number: target for number, target in enumerate(targets)}
