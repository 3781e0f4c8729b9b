"""Writes the Python function that runs a schedule: it allocates, calls torch, and enters the machine code."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule

from ..cpu.launch import team_size
from ..memory.allocation import CPU, POOLED_FROM, recycled, scratch_allocator
from ..private_torch.operators import without_wrapper
from ..private_torch.symbolic import as_python
from ..private_torch.tensors import empty_on_cpu, holds_its_values, reinterpreted
from .codegen import SegmentCode, compile_segments
from .expressions import ALIGNMENT, Memory, View, elements_spanned
from .fusion import schedule
from .schedule import PythonCall, Schedule, Segment, Step, Variable, memory_in, values_in

StandIns: TypeAlias = Mapping[object, Callable[..., object]]  # what to call in place of some operators
_ENTER = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class CompiledGraph:
    """`run` takes the graph's inputs and returns its outputs."""

    def __init__(self, module: GraphModule, stand_ins: StandIns, checks_inputs: bool) -> None:
        """Without `checks_inputs`, the caller vouches that they have the sizes and strides of the trace."""
        self.schedule = schedule(module)
        segments = [step for step in self.schedule.steps if isinstance(step, Segment)]
        self.code = dict(zip(segments, compile_segments(segments, self.schedule.temporaries), strict=True))
        writer = _ProgramWriter(self.schedule, self.code, stand_ins)
        if checks_inputs:
            writer.unchecked |= {each for each in self.schedule.inputs if isinstance(each, Memory)}
        self.run: Callable[..., Sequence[object]] = writer.function()


def output_function(schedule: Schedule, results: Sequence[Memory]) -> Callable[..., Sequence[object]]:
    """Returns a function that gives a schedule's outputs from its inputs and a tensor for each of `results`."""
    return _ProgramWriter(schedule._replace(steps=[]), code={}, stand_ins={}).function(results)


class PythonSource:
    """The lines of a Python function, and the objects that they name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {"math": math, "torch": torch}
        self.names: dict[int, str] = {}

    def name_of(self, value: object) -> str:
        name = self.names.setdefault(id(value), f"c{len(self.names)}")
        self.scope[name] = value
        return name

    def number(self, value: object) -> str:
        if isinstance(value, sympy.Basic):
            return f"({as_python(value)})"
        return repr(value) if type(value) is int else self.name_of(value)

    def numbers(self, values: Iterable[object]) -> str:
        return f"({''.join(f'{self.number(value)}, ' for value in values)})"

    def function(self, parameters: Iterable[str]) -> Callable[..., Sequence[object]]:
        text = "\n    ".join([f"def run({', '.join(parameters)}):", *self.lines])
        exec(compile(text, "<pure_embed program>", "exec"), self.scope)
        return self.scope.pop("run")


def as_traced(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """Returns the tensor with the strides of the trace. Loops rely on those, but torch's kernel may choose others."""
    if tensor.shape != shape or tensor.dtype != dtype:
        raise RuntimeError(
            f"An operator gave {tensor.dtype} {list(tensor.shape)}, but {dtype} {list(shape)} while it was traced. "
            "If it is one of your own, its fake implementation is wrong."
        )
    has_strides = tensor.stride() == strides or all(
        size == 1 or found == traced for size, found, traced in zip(shape, tensor.stride(), strides, strict=True)
    )
    if has_strides and holds_its_values(tensor):
        return tensor
    copy = empty_on_cpu(shape, strides, dtype)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


def view_of_input(tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
    """Returns a view that shares the count of writes, by which an old state knows that it was written over.

    A view from `reinterpreted` would not share it.
    """
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


def _recycled(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, exact: bool = False) -> Tensor:
    if math.prod(shape) * dtype.itemsize < POOLED_FROM:
        return empty_on_cpu(shape, strides, dtype)
    return reinterpreted(recycled((elements_spanned(shape, strides),), dtype, CPU, exact), shape, strides, 0)


_recycled_exactly = functools.partial(_recycled, exact=True)


class _ProgramWriter:
    def __init__(self, schedule: Schedule, code: dict[Segment, SegmentCode], stand_ins: StandIns) -> None:
        self.stand_ins = stand_ins
        self.schedule = schedule
        self.code = code
        self.source = PythonSource()
        self.given = {*schedule.inputs, *schedule.constants}
        self.returned = memory_in(schedule.outputs)
        self.present = set(self.given)
        self.unchecked: set[Memory] = set()  # results of torch, whose strides nothing has relied on so far

    def function(self, results: Sequence[Memory] = ()) -> Callable[..., Sequence[object]]:
        self.present.update(results)
        schedule, source = self.schedule, self.source
        source.scope |= {holder.name: value for holder, value in schedule.constants.items()}
        for symbol, (index, axis) in schedule.symbols.items():
            name = schedule.inputs[index].name
            source.lines.append(f"{symbol} = {name}" if axis is None else f"{symbol} = {name}.size({axis})")
        for step, unused in zip(schedule.steps, self._unused_after_each_step(), strict=True):
            if isinstance(step, PythonCall):
                self._call(step)
            else:
                self._enter(self.code[step], unused)
            if names := [holder.name for holder in unused if holder in self.present]:
                source.lines.append(f"del {', '.join(names)}")
        outputs = self._argument(tuple(schedule.outputs))
        source.lines.append(f"return {outputs}")
        return source.function(holder.name for holder in (*schedule.inputs, *results))

    def _unused_after_each_step(self) -> list[list[Memory | Variable]]:
        needed = self.given | set(_holders_in(self.schedule.outputs))
        found = []
        for step in reversed(self.schedule.steps):
            used = self._used_by(step)
            found.append([holder for holder in dict.fromkeys(used) if holder not in needed])
            needed.update(used)
        return found[::-1]

    def _used_by(self, step: Step) -> Sequence[Memory | Variable]:
        if isinstance(step, Segment):
            return self.code[step].memory
        return [step.result, *_holders_in([step.args, step.kwargs])]

    def _call(self, call: PythonCall) -> None:
        positional = [self._argument(value) for value in call.args]
        named = [f"{name}={self._argument(value)}" for name, value in call.kwargs.items()]
        arguments = ", ".join(positional + named)
        function = self.stand_ins.get(call.function) or without_wrapper(call.function)
        self.source.lines.append(f"{call.result.name} = {self.source.name_of(function)}({arguments})")
        self.present.add(call.result)
        if isinstance(call.result, Memory):
            self.unchecked.add(call.result)

    def _enter(self, code: SegmentCode, unused_after: Collection[Memory | Variable]) -> None:
        """Writes a call of a segment. Memory that only the segment sees needs no tensor, so all of it is one
        allocation.
        """
        source = self.source
        starts: dict[Memory, int] = {}
        end = 0
        for memory in code.memory:
            size = memory.known_bytes()
            if size is None or memory in self.present or memory not in unused_after:
                self._lay_out(memory)
                continue
            starts[memory] = end
            end += size + -size % ALIGNMENT
        if starts:
            source.lines += f"scratch = {source.name_of(scratch_allocator(end))}()", "start = scratch.data_ptr()"
        addresses = [f"start + {starts[each]}" if each in starts else f"{each.name}.data_ptr()" for each in code.memory]
        arguments = f"{source.name_of(team_size)}()", *addresses, *(source.number(each.value) for each in code.numbers)
        enter, pack = source.name_of(_ENTER(code.address)), source.name_of(struct.Struct(code.format).pack)
        source.name_of(code.owner)
        source.lines.append(f"{enter}({pack}({', '.join(arguments)}))")
        if starts:
            source.lines.append("del scratch")

    def _lay_out(self, memory: Memory) -> None:
        """Writes what makes the variable hold a tensor with the memory's sizes and strides."""
        source, name = self.source, memory.name
        if memory in self.present and memory not in self.unchecked:
            return
        layout = f"{source.numbers(memory.shape)}, {source.numbers(memory.strides)}"
        dtype = source.name_of(memory.dtype)
        if memory in self.unchecked:
            source.lines.append(f"{name} = {source.name_of(as_traced)}({name}, {dtype}, {layout})")
        else:
            source.lines.append(f"{name} = {source.name_of(self._allocator(memory))}({layout}, {dtype})")
        self.present.add(memory)
        self.unchecked.discard(memory)

    def _allocator(self, memory: Memory) -> Callable[..., Tensor]:
        """Chooses an allocator. An output must have no spare bytes, because `torch.save` would store them."""
        size = memory.known_bytes()
        if size is not None and size < POOLED_FROM:
            return empty_on_cpu
        if memory not in self.returned:
            return _recycled
        return empty_on_cpu if size is None else _recycled_exactly

    def _argument(self, value: object) -> str:
        if isinstance(value, Variable):
            return value.name
        if isinstance(value, View):
            return self._view(value)
        if isinstance(value, list | tuple):
            items = "".join(f"{self._argument(each)}, " for each in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{key!r}: {self._argument(each)}' for key, each in value.items())}}}"
        return self.source.number(value)

    def _view(self, view: View) -> str:
        source, memory = self.source, view.memory
        if view == memory.whole() and memory in self.present:
            return memory.name
        self._lay_out(memory)
        make = source.name_of(view_of_input if memory in self.given else reinterpreted)
        layout = f"{source.numbers(view.shape)}, {source.numbers(view.strides)}"
        return f"{make}({memory.name}, {layout}, {source.number(view.offset)})"


def _holders_in(argument: object) -> list[Memory | Variable]:
    return [each.memory if isinstance(each, View) else each for each in values_in(argument)]
