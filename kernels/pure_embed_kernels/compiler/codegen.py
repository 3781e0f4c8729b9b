"""Makes machine code of a schedule's segments.

A segment's function takes a pointer to its arguments: the number of threads, and then what `SegmentCode` lists.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import sympy
import torch
from llvmlite import ir
from numba.core import cgutils

from ..cpu import machine_code
from ..cpu.intrinsics import I32, I64, emit_call_in_parallel
from ..cpu.launch import parallel_address
from .expressions import Constant, Expression, Memory, Operation, Size, in_order
from .loop_nests import (
    Addressing,
    Argument,
    Extent,
    IndexedAxis,
    Instruction,
    Launch,
    MemoryAddress,
    Nest,
    Word,
    launch_of,
)
from .primitives import IN_MEMORY, convert, emit_primitive, splat
from .schedule import Segment

# The order of a sum depends on this, so it is the same on every processor.
_LANES = 16
# Below so many instructions on single elements, waking the threads costs more than they save.
_PARALLEL_FROM = 1 << 17
_TAKEN, _PIECES, _FIRST_ARGUMENT = range(3)  # the words of a nest's block
_TAKES_AN_ADDRESS = ir.FunctionType(ir.VoidType(), [I64.as_pointer()])


class SegmentCode(NamedTuple):
    address: int
    memory: list[Memory]  # it takes the address of each
    numbers: list[Constant]  # these follow the addresses
    owner: machine_code.MachineCode  # the address is valid for as long as this lives

    @property
    def format(self) -> str:
        """The `struct` format of its arguments."""
        numbers = ("d" if each.dtype.is_floating_point else "q" for each in self.numbers)
        return "q" * (1 + len(self.memory)) + "".join(numbers)


def compile_segments(segments: Sequence[Segment], temporaries: Collection[Memory]) -> list[SegmentCode]:
    if not segments:
        return []
    module = ir.Module()
    nests: dict[Nest, ir.Function] = {}
    writers = [_SegmentWriter(module, nests) for _ in segments]
    for writer, segment in zip(writers, segments, strict=True):
        writer.write([launch_of(loop, temporaries) for loop in segment.loops])
    parsed = machine_code.new_module(str(module))
    machine_code.simplify(parsed)
    code = machine_code.MachineCode(machine_code.object_code(parsed))
    return [
        SegmentCode(code.address(writer.function.name), list(writer.memory), writer.numbers, code) for writer in writers
    ]


def _new_function(module: ir.Module, prefix: str) -> tuple[ir.Function, ir.IRBuilder]:
    function = ir.Function(module, _TAKES_AN_ADDRESS, module.get_unique_name(prefix))
    function.attributes.add("nounwind")
    return function, ir.IRBuilder(function.append_basic_block())


def _word_at(builder: ir.IRBuilder, words: ir.Value, number: int) -> ir.Value:
    return builder.gep(words, [I64(number)])


class _SegmentWriter:
    """Writes a segment's function, which fills in the arguments of each loop nest and calls it."""

    def __init__(self, module: ir.Module, nests: dict[Nest, ir.Function]) -> None:
        self.function, self.builder = _new_function(module, "segment")
        self.nests = nests
        self.memory: dict[Memory, int] = {}
        self.numbers: list[Constant] = []
        self.number_indices: dict[tuple[sympy.Expr, torch.dtype], int] = {}

    def write(self, launches: Sequence[Launch]) -> None:
        builder = self.builder
        for launch in launches:
            for argument in launch.arguments:
                if isinstance(argument, MemoryAddress):
                    self.memory.setdefault(argument.memory, 1 + len(self.memory))
        most_arguments = max(len(launch.arguments) for launch in launches)
        block = builder.alloca(I64, _FIRST_ARGUMENT + most_arguments)
        for launch in launches:
            for number, argument in enumerate(launch.arguments, _FIRST_ARGUMENT):
                builder.store(self._argument(argument), _word_at(builder, block, number))
            self._launch(launch, block)
        builder.ret_void()

    def _load_argument(self, number: int) -> ir.Value:
        return self.builder.load(_word_at(self.builder, self.function.args[0], number))

    def _number(self, value: Size, dtype: torch.dtype = torch.int64) -> ir.Value:
        """Returns a number as a 64-bit word, which for a float holds its bits."""
        if isinstance(value, int):
            return I64(value)
        if (value, dtype) not in self.number_indices:
            self.number_indices[value, dtype] = 1 + len(self.memory) + len(self.numbers)
            self.numbers.append(Constant(value, dtype))
        return self._load_argument(self.number_indices[value, dtype])

    def _argument(self, argument: Argument) -> ir.Value:
        if isinstance(argument, Constant):
            return self._number(argument.value, argument.dtype)
        memory, offset = argument
        return self.builder.add(self._load_argument(self.memory[memory]), self._number(offset * memory.dtype.itemsize))

    def _launch(self, launch: Launch, block: ir.Value) -> None:
        builder, nest = self.builder, launch.nest
        is_small = isinstance(launch.work, int) and launch.work < _PARALLEL_FROM
        if is_small or not parallel_address():
            nest = nest._replace(split_axis=None)
        if nest not in self.nests:
            self.nests[nest] = _NestWriter(self.function.module, nest).write()
        function = self.nests[nest]
        if nest.split_axis is None:
            builder.call(function, [block])
            return
        is_large = builder.icmp_signed(">=", self._number(launch.work), I64(_PARALLEL_FROM))
        threads = builder.select(is_large, self._load_argument(0), I64(1))
        builder.store(I64(0), _word_at(builder, block, _TAKEN))
        builder.store(threads, _word_at(builder, block, _PIECES))
        with builder.if_else(builder.icmp_signed(">", threads, I64(1))) as (on_several, on_one):
            with on_several:
                emit_call_in_parallel(builder, I64(parallel_address()), function, block, threads)
            with on_one:
                builder.call(function, [block])


class _NestWriter:
    """Writes the function of one loop nest."""

    def __init__(self, module: ir.Module, nest: Nest) -> None:
        self.function, self.builder = _new_function(module, "nest")
        self.nest = nest
        self.words: dict[Word, ir.Value] = {}
        self.piece: tuple[ir.Value, ir.Value] | None = None  # the piece that this thread has taken, and their count

    def write(self) -> ir.Function:
        builder, (block,) = self.builder, self.function.args
        extents: list[object] = [*self.nest.sizes]
        for instruction in self.nest.instructions:
            access = instruction.access or Addressing(None, ())
            extents += instruction.constant, access.address, *access.strides, *(access.indexed or ())
        for word in dict.fromkeys(each for each in extents if isinstance(each, Word)):
            self.words[word] = builder.load(_word_at(builder, block, _FIRST_ARGUMENT + word.number))
        if self.nest.split_axis is None:
            self._axes([])
            builder.ret_void()
            return self.function
        # OpenMP may start fewer threads than it was asked for, so each takes pieces until none is left.
        pieces = builder.load(_word_at(builder, block, _PIECES))
        take = builder.append_basic_block()
        builder.branch(take)
        builder.position_at_end(take)
        piece = builder.atomic_rmw("add", _word_at(builder, block, _TAKEN), I64(1), "monotonic")
        with builder.if_then(builder.icmp_signed(">=", piece, pieces)):
            builder.ret_void()
        self.piece = piece, pieces
        self._axes([])
        builder.branch(take)
        return self.function

    def _extent(self, extent: Extent) -> ir.Value:
        return self.words[extent] if isinstance(extent, Word) else I64(extent)

    def _share(self, axis: int, count: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Returns this thread's range among the `count` iterations of the loop over an axis."""
        if self.piece is None or axis != self.nest.split_axis:
            return I64(0), count
        builder, (piece, pieces) = self.builder, self.piece
        ends = piece, builder.add(piece, I64(1))
        low, high = (builder.sdiv(builder.mul(count, end), pieces) for end in ends)
        return low, high

    def _repeat(self, low: ir.Value, high: ir.Value, body: Callable[[ir.Value], None]) -> None:
        with cgutils.for_range(self.builder, high, start=low) as loop:
            body(loop.index)

    def _axes(self, index: list[ir.Value]) -> None:
        axis = len(index)
        if axis == len(self.nest.sizes) - 1:
            self._last_axis(index)
            return
        low, high = self._share(axis, self._extent(self.nest.sizes[axis]))
        self._repeat(low, high, lambda position: self._axes([*index, position]))

    def _last_axis(self, index: list[ir.Value]) -> None:
        if self.nest.reduction is not None:
            self._reduce_last_axis(index)
            return

        def run(position: ir.Value, lanes: int) -> None:
            self._run(self.nest.instructions, [*index, position], lanes)

        self._whole_vectors(len(index), run)
        if self.piece is None or self.nest.split_axis != len(index):
            self._remainder(run)
            return
        with self.builder.if_then(self.builder.icmp_signed("==", self.piece[0], I64(0))):
            self._remainder(run)

    def _whole_vectors(self, axis: int, body: Callable[[ir.Value, int], None]) -> None:
        builder, size = self.builder, self.nest.sizes[-1]
        if isinstance(size, Word) or size >= _LANES:
            low, high = self._share(axis, builder.sdiv(self._extent(size), I64(_LANES)))
            self._repeat(low, high, lambda number: body(builder.mul(number, I64(_LANES)), _LANES))

    def _remainder(self, body: Callable[[ir.Value, int], None]) -> None:
        """Covers the elements after the last whole vector."""
        size = self.nest.sizes[-1]
        if isinstance(size, Word):
            end = self._extent(size)
            self._repeat(self.builder.and_(end, I64(-_LANES)), end, lambda position: body(position, 1))
        elif size % _LANES:
            body(I64(size - size % _LANES), size % _LANES)

    def _reduce_last_axis(self, index: list[ir.Value]) -> None:
        """Each lane has a total of the whole vectors. Those are folded in halves, and the rest is added in order."""
        builder, reduction = self.builder, self.nest.reduction
        *instructions, store = self.nest.instructions
        assert reduction is not None and store.access is not None
        identity = IN_MEMORY[store.dtype](reduction.identity(store.dtype))
        totals = cgutils.alloca_once_value(builder, splat(builder, identity, _LANES))

        def values_at(position: ir.Value, lanes: int) -> ir.Value:
            return self._run(instructions, [*index, position], lanes)[store.operands[0]]

        def add_vector(position: ir.Value, lanes: int) -> None:
            builder.store(self._combine(builder.load(totals), values_at(position, lanes)), totals)

        self._whole_vectors(len(index), add_vector)
        folded = builder.load(totals)
        while (half := folded.type.count // 2) > 0:
            folded = self._combine(self._lanes(folded, 0, half), self._lanes(folded, half, half))
        total = cgutils.alloca_once_value(builder, folded)

        def add_remainder(position: ir.Value, lanes: int) -> None:
            values = values_at(position, lanes)
            for lane in range(lanes):
                builder.store(self._combine(builder.load(total), self._lanes(values, lane, 1)), total)

        self._remainder(add_remainder)
        self._store(store, [*index, I64(0)], builder.load(total))

    def _lanes(self, vector: ir.Value, first: int, count: int) -> ir.Value:
        chosen = ir.Constant(ir.VectorType(I32, count), list(map(I32, range(first, first + count))))
        return self.builder.shuffle_vector(vector, vector, chosen)

    def _combine(self, total: ir.Value, value: ir.Value) -> ir.Value:
        assert self.nest.reduction is not None
        dtype = self.nest.instructions[-1].dtype
        values: dict[Expression, ir.Value] = {Constant(0, dtype): total, Constant(0, dtype): value}
        result = self.nest.reduction.combine(*values)
        for node in in_order([result]):
            if isinstance(node, Operation):
                operands = [values[operand] for operand in node.operands]
                values[node] = emit_primitive(
                    self.builder, node.primitive, operands, node.operands[0].dtype, node.dtype
                )
        return values[result]

    def _run(self, instructions: Sequence[Instruction], index: list[ir.Value], lanes: int) -> list[ir.Value]:
        values: list[ir.Value] = []
        for instruction in instructions:
            primitive, operands = instruction.primitive, [values[each] for each in instruction.operands]
            if primitive == "constant":
                values.append(splat(self.builder, self._constant(instruction), lanes))
            elif primitive == "position":
                values.append(self._positions(instruction, index, lanes))
            elif primitive == "load":
                values.append(self._load(instruction, index, lanes, *operands))
            elif primitive == "store":
                self._store(instruction, index, *operands)
                values.append(None)
            else:
                source = instructions[instruction.operands[0]].dtype
                values.append(emit_primitive(self.builder, primitive, operands, source, instruction.dtype))
        return values

    def _constant(self, instruction: Instruction) -> ir.Value:
        element_type, constant = IN_MEMORY[instruction.dtype], instruction.constant
        if isinstance(constant, Word):
            return self.builder.bitcast(self.words[constant], element_type)
        return element_type(float(constant) if instruction.dtype.is_floating_point else int(constant))

    def _offset(self, access: Addressing, index: Sequence[ir.Value]) -> ir.Value:
        builder = self.builder
        offset = I64(0)
        for position, stride in zip(index, access.strides, strict=True):
            if stride != 0:
                offset = builder.add(offset, builder.mul(position, self._extent(stride)))
        return offset

    def _positions(self, instruction: Instruction, index: list[ir.Value], lanes: int) -> ir.Value:
        builder, access = self.builder, instruction.access
        assert access is not None
        steps = ir.Constant(ir.VectorType(I64, lanes), list(map(I64, range(lanes))))
        steps = builder.mul(steps, splat(builder, self._extent(access.strides[-1]), lanes))
        return builder.add(splat(builder, self._offset(access, index), lanes), steps)

    def _pointers(
        self, instruction: Instruction, index: list[ir.Value], lanes: int, indices: ir.Value | None
    ) -> list[ir.Value]:
        """Returns one pointer to a vector if the lanes are neighbours in memory, and else a pointer for each lane."""
        builder, access, element_type = self.builder, instruction.access, IN_MEMORY[instruction.dtype]
        assert access is not None and access.address is not None
        start = builder.inttoptr(self.words[access.address], element_type.as_pointer())
        first = builder.gep(start, [self._offset(access, index)])
        stride = access.strides[-1]

        def pointer_of(lane: int) -> ir.Value:
            pointer = builder.gep(first, [builder.mul(self._extent(stride), I64(lane))])
            if access.indexed is None:
                return pointer
            return builder.gep(
                pointer, [self._offset_along(access.indexed, builder.extract_element(indices, I32(lane)))]
            )

        if stride not in (0, 1) or (access.indexed and access.indexed.varies_by_lane):
            return list(map(pointer_of, range(lanes)))
        return [
            builder.bitcast(pointer_of(0), ir.VectorType(element_type, lanes).as_pointer()) if stride else pointer_of(0)
        ]

    def _offset_along(self, axis: IndexedAxis, index: ir.Value) -> ir.Value:
        """Returns an index's offset. The indices have been checked, but another thread may have changed them since."""
        is_in_range = self.builder.icmp_unsigned("<", index, self._extent(axis.size))
        return self.builder.mul(self.builder.select(is_in_range, index, I64(0)), self._extent(axis.stride))

    def _load(
        self, instruction: Instruction, index: list[ir.Value], lanes: int, indices: ir.Value | None = None
    ) -> ir.Value:
        builder = self.builder
        first, *others = [builder.load(each, align=1) for each in self._pointers(instruction, index, lanes, indices)]
        vector = first if isinstance(first.type, ir.VectorType) else splat(builder, first, lanes)
        for lane, value in enumerate(others, 1):
            vector = builder.insert_element(vector, value, I32(lane))
        return convert(builder, vector, _as_stored(instruction.dtype), instruction.dtype)

    def _store(
        self, instruction: Instruction, index: list[ir.Value], vector: ir.Value, indices: ir.Value | None = None
    ) -> None:
        builder = self.builder
        vector = convert(builder, vector, instruction.dtype, _as_stored(instruction.dtype))
        for lane, pointer in enumerate(self._pointers(instruction, index, vector.type.count, indices)):
            is_whole = isinstance(pointer.type.pointee, ir.VectorType)
            builder.store(vector if is_whole else builder.extract_element(vector, I32(lane)), pointer, align=1)


def _as_stored(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype
