"""Finds out whether a program calls nothing but the library's own kernels, so that machine code can run all of it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, cast

from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..call.layout_json import parse
from ..cpu.launch import parallel_address
from ..cpu.launch_sequence import ARENA
from ..operators import dense, ops
from .expressions import Memory, View
from .program import CompiledGraph, output_function
from .schedule import PythonCall, Variable, memory_in, values_in

_KERNELS = ops.lookup, ops.scheduled_update, dense.step


class NotPlanned(Exception):
    """Python must do a part of the work, such as translating keys or copying a strided operand."""


def require(condition: bool) -> None:
    if not condition:
        raise NotPlanned


class WholeStep:
    """What holds for a program of kernels at all sizes.

    Its slots are the arena, the `given` tensors, and the `allocated` ones that it returns. `tensor_inputs` and
    `table_inputs` are indices into the program's inputs.
    """

    def __init__(self, program: CompiledGraph) -> None:
        schedule = program.schedule
        require(bool(parallel_address()))
        # The lengths of jagged ids differ in every batch, and each would need a plan.
        require(not free_unbacked_symbols(list(schedule.symbols)))
        calls = [step for step in schedule.steps if isinstance(step, PythonCall)]
        arguments = [[call.args, call.kwargs] for call in calls if call.function is not operator.getitem]
        require(not any(isinstance(each, Variable) for each in values_in([arguments, schedule.outputs])))
        self.program = program
        self.results = _results_of_kernels(calls)
        self.given = [each for each in schedule.inputs if isinstance(each, Memory)]
        self.tensor_inputs = [index for index, each in enumerate(schedule.inputs) if isinstance(each, Memory)]

        updates = [call for call in calls if call.function is ops.scheduled_update]
        lookups = [call for call in calls if call.function is ops.lookup]
        require(not any(parse(cast(str, call.args[0])).is_sharded for call in lookups + updates))
        tables = memory_in(list(map(_buffers_of, lookups + updates)))
        self.table_inputs = [index for index, each in enumerate(schedule.inputs) if each in tables]

        # All writes to tables come last, so each buffer may have one update, whose result nothing reads.
        written = [self.input_index_of(view) for call in updates for view in _buffers_of(call)]
        updated = [memory for call in updates for memory in self.results_of(call, len(_buffers_of(call)) + 1)[:-1]]
        read = memory_in(arguments).union(*(code.memory for code in program.code.values()))
        require(len(set(written)) == len(written) and read.isdisjoint(updated))

        others = {*self.given, *updated, *schedule.constants}
        returned = (each.memory for each in values_in(schedule.outputs) if isinstance(each, View))
        self.allocated = [memory for memory in dict.fromkeys(returned) if memory not in others]
        self.slots = {memory: slot for slot, memory in enumerate([*self.given, *self.allocated], ARENA + 1)}
        # It takes the inputs, the allocated tensors, and the updated buffers.
        self.outputs = output_function(schedule, [*self.allocated, *updated])

    def results_of(self, call: PythonCall, count: int) -> list[Memory]:
        found = self.results[call.result]
        require(len(found) == count)
        return [found[number] for number in range(count)]

    def input_index_of(self, view: View) -> int:
        inputs = self.program.schedule.inputs
        require(view.memory in inputs and view == view.memory.whole())
        return inputs.index(view.memory)

    def sizes_in(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        sources = self.program.schedule.symbols.values()
        return tuple([inputs[index] if axis is None else inputs[index].size(axis) for index, axis in sources])


def _results_of_kernels(calls: Sequence[PythonCall]) -> dict[object, dict[object, Memory]]:
    """Each kernel returns a list. This returns the memory of each list's items, by their indices."""
    results: dict[object, dict[object, Memory]] = {call.result: {} for call in calls if call.function in _KERNELS}
    for call in calls:
        if call.function is not operator.getitem:
            require(call.function in (*_KERNELS, ops.header_on))
            continue
        kernel_result, number = call.args
        if kernel_result not in results or number in results[kernel_result] or not isinstance(call.result, Memory):
            raise NotPlanned
        results[kernel_result][number] = call.result
    return results


def _buffers_of(call: PythonCall) -> list[View]:
    return cast(list[View], call.args[1])
