"""What kernels do to whole rows, as Numba intrinsics specialised on width, dtype and rule.

A sum is a row on the stack, which LLVM moves to registers. `buffers` is a tuple with one member's addresses.
"""

from __future__ import annotations

import functools
import types as python_types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.extending import intrinsic

from ..call.rows import LOG_ALIGNMENT, ROW_NUMBER_BYTES, Line, RowFormat
from ..rules.program import Node, Program
from .intrinsics import I64, Intrinsic, Typed, emit_prefetch, emit_stack
from .vectors import F64, STORED, Span, Vectors, size_of

RowOps: TypeAlias = Any  # a module of the intrinsics that `row_ops` lists, as Numba can close over no other namespace

_CACHE_LINE = 64
_PREFETCHED_BYTES = 1024  # of a row; past this the hardware has caught on
_COLUMN: Span = (I64(0), 1)


class RowCode(Vectors):
    """Each method listed in `row_ops` is the body of one intrinsic."""

    def __init__(self, builder: ir.IRBuilder, rows: RowFormat) -> None:
        super().__init__(builder, rows.dim, STORED[rows.compute_dtype])
        self.rows = rows

    def _row(self, address: ir.Value, row: ir.Value, line: Line) -> ir.Value:
        """A pointer to a row of a buffer."""
        start = self.builder.inttoptr(address, STORED[line.dtype].as_pointer())
        return self.builder.gep(start, [self.builder.mul(row, I64(line.width))])

    def _activation(self, address: ir.Value) -> ir.Value:
        return self.builder.inttoptr(address, self.kind.as_pointer())

    def _rows(self, buffers: ir.Value, row: ir.Value) -> list[ir.Value]:
        return [self._row(self.builder.extract_value(buffers, i), row, line) for i, line in enumerate(self.rows.lines)]

    def _stack(self, kind: ir.Type, count: int) -> ir.Value:
        block = emit_stack(self.builder, ir.VectorType(kind, max(count, 1)))
        return self.builder.bitcast(block, kind.as_pointer())

    def _reader(
        self,
        stored: Sequence[ir.Value],
        uniforms: ir.Value,
        others: Mapping[str, Callable[[Span], ir.Value]] | None = None,
    ) -> Callable[[Node, Span], ir.Value]:
        def read(node: Node, span: Span) -> ir.Value:
            if node.op == "uniform":
                return self.load(uniforms, (I64(int(node.value)), 1))
            if node.op == "buffer":
                return self.load(stored[int(node.value)], span if node.wide else _COLUMN)
            assert others is not None
            return others[node.op](span)

        return read

    def _writer(self, stored: Sequence[ir.Value]) -> Callable[[Sequence[tuple[int, ir.Value]], Span], None]:
        def write(outputs: Sequence[tuple[int, ir.Value]], span: Span) -> None:
            for i, value in outputs:
                self.store(stored[i], span if self.rows.wide[i] else _COLUMN, value)

        return write

    def _visit(
        self, buffers: ir.Value, row: ir.Value, uniforms: ir.Value, visit: Callable[[ir.Value, Span], None]
    ) -> None:
        """Calls `visit` with each span of a row as a lookup sees it."""
        stored = self._rows(buffers, row)
        if self.rows.bits:
            scale, bias = self._scale_and_bias(stored[0])
            self.each_span(
                lambda span: visit(
                    self.apply("fmuladd", self.codes(stored[0], span, self.rows.bits), scale, bias), span
                )
            )
        elif self.rows.read is None:
            self.each_span(lambda span: visit(self.load(stored[0], span), span))
        else:
            read = self._reader(stored, uniforms)
            self.run(self.rows.read.body, read, lambda outputs, span: visit(outputs[0][1], span))

    def _scale_and_bias(self, row: ir.Value) -> list[ir.Value]:
        builder, kind = self.builder, STORED[torch.float32 if self.rows.bits == 8 else torch.float16]
        header = builder.bitcast(builder.gep(row, [I64(self.dim * self.rows.bits // 8)]), kind.as_pointer())
        return [
            self.convert(self.lane(builder.load(builder.gep(header, [I64(i)]), align=1)), self.kind) for i in (0, 1)
        ]

    def _uniforms(self, program: Program | None, hyper: ir.Value, step: ir.Value) -> ir.Value:
        uniforms = self._stack(self.kind, len(program.prelude.outputs) if program else 0)
        if program:
            exact, numbers = Vectors(self.builder, 1, F64), self.builder.inttoptr(hyper, F64.as_pointer())

            def read(node: Node, _: Span) -> ir.Value:
                if node.op == "step":
                    return self.lane(self.builder.sitofp(step, F64))
                return exact.load(numbers, (I64(int(node.value)), 1))

            def write(outputs: Sequence[tuple[int, ir.Value]], _: Span) -> None:
                for i, value in outputs:
                    self.store(uniforms, (I64(i), 1), value)

            exact.run(program.prelude, read, write)
        return uniforms

    def read_uniforms(self, hyper: ir.Value, step: ir.Value) -> ir.Value:
        return self._uniforms(self.rows.read, hyper, step)

    def rule_uniforms(self, hyper: ir.Value, step: ir.Value) -> ir.Value:
        return self._uniforms(self.rows.rule, hyper, step)

    def new_sum(self) -> ir.Value:
        return self._stack(self.kind, self.dim)

    def new_total(self) -> ir.Value:
        return self._stack(F64, self.dim)

    def fill(self, row: ir.Value, value: ir.Value) -> None:
        self.each_span(lambda span: self.store(row, span, self.lane(value)))

    def _add(self, total: ir.Value, value: ir.Value, scale: ir.Value, span: Span) -> None:
        self.store(total, span, self.apply("fmuladd", value, self.lane(scale), self.load(total, span)))

    def add_stored(
        self, total: ir.Value, buffers: ir.Value, row: ir.Value, uniforms: ir.Value, scale: ir.Value
    ) -> None:
        self._visit(buffers, row, uniforms, lambda value, span: self._add(total, value, scale, span))

    def max_stored(self, peak: ir.Value, buffers: ir.Value, row: ir.Value, uniforms: ir.Value) -> None:
        def visit(value: ir.Value, span: Span) -> None:
            self.store(peak, span, self.apply("maximum", self.load(peak, span), value))

        self._visit(buffers, row, uniforms, visit)

    def award(
        self,
        address: ir.Value,
        remaining: ir.Value,
        peak: ir.Value,
        buffers: ir.Value,
        row: ir.Value,
        uniforms: ir.Value,
    ) -> None:
        """Moves to `address` the elements of `remaining` in whose column the row is the peak."""
        share = self._activation(address)

        def visit(value: ir.Value, span: Span) -> None:
            wins = self.apply("add", self.apply("eq", value, self.load(peak, span)), self.apply("ne", value, value))
            left, zero = self.load(remaining, span), self.number(0)
            self.store(share, span, self.apply("where", wins, left, zero))
            self.store(remaining, span, self.apply("where", wins, zero, left))

        self._visit(buffers, row, uniforms, visit)

    def add_from(self, total: ir.Value, address: ir.Value, scale: ir.Value) -> None:
        row = self._activation(address)
        self.each_span(lambda span: self._add(total, self.load(row, span), scale, span))

    def store_to(self, address: ir.Value, total: ir.Value, divisor: ir.Value) -> None:
        row, scale = self._activation(address), self.lane(divisor)
        with self.builder.if_else(self.builder.fcmp_ordered("==", divisor, self.kind(1))) as (whole, divided):
            with whole:
                self.each_span(lambda span: self.store(row, span, self.load(total, span)))
            with divided:
                self.each_span(lambda span: self.store(row, span, self.apply("div", self.load(total, span), scale)))

    def carry(self, total: ir.Value, partial: ir.Value) -> None:
        """Adds a sum to a float64 total, and clears it."""
        exact = Vectors(self.builder, self.dim, F64)

        def add(span: Span) -> None:
            exact.store(total, span, exact.apply("add", exact.load(total, span), exact.load(partial, span)))
            self.store(partial, span, self.number(0))

        self.each_span(add)

    def settle(self, partial: ir.Value, total: ir.Value) -> None:
        self.each_span(lambda span: self.store(partial, span, self.load(total, span)))

    def prefetch(self, buffers: ir.Value, row: ir.Value) -> None:
        for stored, line in zip(self._rows(buffers, row), self.rows.lines, strict=True):
            size = min(line.size, _PREFETCHED_BYTES)
            straddles = size % _CACHE_LINE and _CACHE_LINE % size
            for offset in [*range(0, size, _CACHE_LINE), *([size - 1] if straddles else [])]:
                emit_prefetch(self.builder, self.builder.add(self.builder.ptrtoint(stored, I64), I64(offset)))

    def prefetch_from(self, address: ir.Value) -> None:
        for offset in range(0, min(self.dim * size_of(self.kind), _PREFETCHED_BYTES), _CACHE_LINE):
            emit_prefetch(self.builder, self.builder.add(address, I64(offset)))

    def save(self, logs: ir.Value, entry: ir.Value, buffers: ir.Value, row: ir.Value) -> None:
        for to, stored, wide in zip(self._rows(logs, entry), self._rows(buffers, row), self.rows.wide, strict=True):
            # Logs are seldom read, so whole cache lines are streamed.
            streaming = wide and self.dim * size_of(to.type.pointee) % _CACHE_LINE == 0
            if wide:
                self.each_span(lambda span, a=to, b=stored, s=streaming: self.copy(a, b, span, s))  # type: ignore[misc]
            else:
                self.copy(to, stored, _COLUMN, False)

    def apply_rule(
        self, buffers: ir.Value, row: ir.Value, uniforms: ir.Value, grad: ir.Value, count: ir.Value, row_key: ir.Value
    ) -> None:
        assert self.rows.rule is not None
        stored = self._rows(buffers, row)
        others = {
            "grad": lambda span: self.load(grad, span),
            "count": lambda _: self.lane(self.builder.sitofp(count, self.kind)),
            "noise": lambda span: self.noise(row_key, span),
        }
        self.run(self.rows.rule.body, self._reader(stored, uniforms, others), self._writer(stored))

    def stamp(self, buffers: ir.Value, row: ir.Value, step: ir.Value) -> None:
        for stamp in self._rows(buffers, row)[len(self.rows.learned) :]:
            self.builder.store(step, stamp)

    def step_dense_row(
        self,
        old: ir.Value,
        new: ir.Value,
        row: ir.Value,
        element: ir.Value,
        uniforms: ir.Value,
        grad: ir.Value,
        key: ir.Value,
        *,
        grad_dtype: torch.dtype,
    ) -> None:
        """The rule on `dim` elements of flat buffers from `element` on. Slots with one value a row are at `row`."""
        assert self.rows.rule is not None

        def at(address: ir.Value, dtype: torch.dtype, wide: bool) -> ir.Value:
            start = self.builder.inttoptr(address, STORED[dtype].as_pointer())
            return self.builder.gep(start, [element if wide else row])

        def in_each(addresses: ir.Value) -> list[ir.Value]:
            buffers = enumerate(self.rows.buffers)
            return [at(self.builder.extract_value(addresses, i), each.dtype, each.wide) for i, each in buffers]

        before, after = in_each(old), in_each(new)
        others = {
            "grad": lambda span: self.load(at(grad, grad_dtype, wide=True), span),
            "noise": lambda span: self.noise(key, (self.builder.add(element, span[0]), span[1])),
        }
        self.run(self.rows.rule.body, self._reader(before, uniforms, others), self._writer(after))


def _intrinsic(
    rows: RowFormat, method: Callable[..., ir.Value | None], returns: types.Type, *parameters: types.Type
) -> Intrinsic:
    @intrinsic
    def operation(_: object, *args: types.Type) -> Typed:
        def codegen(context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]) -> ir.Value:
            given = cgutils.unpack_tuple(builder, values[0])
            cast = [context.cast(builder, *each) for each in zip(given, args, parameters, strict=True)]
            result = method(RowCode(builder, rows), *cast)
            return context.get_dummy_value() if result is None else result

        return returns(types.StarArgTuple.from_types(args)), codegen

    return operation


def _real_type(rows: RowFormat) -> types.Type:
    return types.float64 if rows.compute_dtype == torch.float64 else types.float32


def dense_row_step(rows: RowFormat, grad_dtype: torch.dtype) -> Intrinsic:
    word = types.int64
    buffers, uniforms = types.UniTuple(word, len(rows.wide)), types.CPointer(_real_type(rows))
    method = functools.partial(RowCode.step_dense_row, grad_dtype=grad_dtype)
    return _intrinsic(rows, method, types.void, buffers, buffers, word, word, uniforms, word, word)


def row_ops(rows: RowFormat) -> RowOps:
    """A namespace of intrinsics that kernels can close over."""
    real = _real_type(rows)
    word, void = types.int64, types.void
    row, total, buffers = types.CPointer(real), types.CPointer(types.float64), types.UniTuple(word, len(rows.wide))
    signatures = {
        "read_uniforms": (row, word, word),
        "rule_uniforms": (row, word, word),
        "new_sum": (row,),
        "new_total": (total,),
        "fill": (void, row, real),
        "add_stored": (void, row, buffers, word, row, real),
        "max_stored": (void, row, buffers, word, row),
        "award": (void, word, row, row, buffers, word, row),
        "add_from": (void, row, word, real),
        "store_to": (void, word, row, real),
        "carry": (void, total, row),
        "settle": (void, row, total),
        "prefetch": (void, buffers, word),
        "prefetch_from": (void, word),
        "save": (void, buffers, word, buffers, word),
        "apply_rule": (void, buffers, word, row, row, word, word),
        "stamp": (void, buffers, word, word),
    }
    ops: RowOps = python_types.ModuleType("row_ops")
    for name, signature in signatures.items():
        setattr(ops, name, _intrinsic(rows, getattr(RowCode, name), *signature))
    ops.clear_total = _intrinsic(rows, lambda code, at: code.fill(at, F64(0)), void, total)
    ops.addresses = _member_addresses(len(rows.buffers))
    ops.log_addresses = _log_addresses(rows.lines)
    ops.listed_addresses = _listed_addresses(len(rows.buffers))
    ops.buffers = len(rows.buffers)
    ops.real = real
    ops.row_bytes = rows.dim * rows.compute_dtype.itemsize
    return ops


def _listed_addresses(count: int) -> Intrinsic:
    """An intrinsic that gives the `count` words at an address."""

    @intrinsic
    def addresses(_: object, address: types.Type) -> Typed:
        result = types.UniTuple(types.int64, count)

        def codegen(context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]) -> ir.Value:
            return builder.load(builder.inttoptr(args[0], context.get_value_type(result).as_pointer()))

        return result(types.int64), codegen

    return addresses


def _member_addresses(count: int) -> Intrinsic:
    """Returns an intrinsic that gives one member's addresses, from `count` pairs of an address and a stride."""

    @intrinsic
    def addresses(_: object, address: types.Type, member: types.Type) -> Typed:
        result = types.UniTuple(types.int64, count)

        def codegen(context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]) -> ir.Value:
            table = builder.inttoptr(args[0], I64.as_pointer())
            found = []
            for buffer in range(count):
                first = builder.load(builder.gep(table, [I64(2 * buffer)]))
                stride = builder.load(builder.gep(table, [I64(2 * buffer + 1)]))
                found.append(builder.add(first, builder.mul(stride, args[1])))
            return context.make_tuple(builder, result, found)

        return result(types.int64, types.int64), codegen

    return addresses


def _log_addresses(lines: Sequence[Line]) -> Intrinsic:
    """Returns an intrinsic that gives the address of each buffer's part of a log, as `UndoLog.starts` lays it out."""

    @intrinsic
    def addresses(_: object, log: types.Type, capacity: types.Type) -> Typed:
        result = types.UniTuple(types.int64, len(lines))

        def codegen(context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]) -> ir.Value:
            end = builder.mul(args[1], I64(ROW_NUMBER_BYTES))
            found = []
            for line in lines:
                start = builder.and_(builder.add(end, I64(LOG_ALIGNMENT - 1)), I64(-LOG_ALIGNMENT))
                found.append(builder.add(args[0], start))
                end = builder.add(start, builder.mul(args[1], I64(line.size)))
            return context.make_tuple(builder, result, found)

        return result(types.int64, types.int64), codegen

    return addresses
