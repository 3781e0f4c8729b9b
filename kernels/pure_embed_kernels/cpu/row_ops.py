"""Emits the functions with which kernels work on whole rows. A driver calls them by name, whatever the row format.

Sums are rows on the stack, which LLVM moves to registers. `buffers` is a tuple with one member's addresses. *Uniforms*
are the numbers that a rule works out once for each table.
"""

from __future__ import annotations

import dataclasses
import functools
import types as python_types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ..call.row_format import LOG_ALIGNMENT, ROW_NUMBER_BYTES, RowFormat, RowLayout
from ..rules.program import Node, Program
from .intrinsics import I64, Intrinsic, Typed, call, emit_prefetch, emit_stack
from .vectors import F64, STORED, Span, Vectors, size_of

RowOps: TypeAlias = Any  # a module of intrinsics, as Numba can close over no other namespace

_CACHE_LINE = 64
_PREFETCHED_BYTES = 1024  # Past this much of a row, the hardware's prefetcher takes over.
_COLUMN: Span = (I64(0), 1)
_PREFIX = "row."  # starts the name of every row function
LANES = 16  # the length of a vector that is not a row: elements of a dense buffer, or a search's scores
QUERIES_AT_ONCE = 4  # A search reads a row once for this many queries.


class RowBounds(NamedTuple):
    """All that a driver knows of its rows. It reserves this much, and LLVM drops what a row format leaves unused."""

    is_double: bool
    elements: int
    buffers: int
    uniforms: int

    @staticmethod
    def of(rows: RowFormat) -> RowBounds:
        programs = [program for program in (rows.read, rows.rule) if program is not None]
        uniforms = max((len(program.prelude.outputs) for program in programs), default=0)
        return RowBounds(
            is_double=rows.compute_dtype == torch.float64,
            elements=_room_for(rows.dim, least=1024),
            buffers=_room_for(len(rows.buffers), least=8),
            uniforms=_room_for(uniforms, least=64),
        )


def _room_for(count: int, least: int) -> int:
    return max(least, 1 << (count - 1).bit_length())


class RowCode(Vectors):
    """Emits code for one row format. Each method that `_signatures` lists emits the body of one function."""

    def __init__(self, builder: ir.IRBuilder, rows: RowFormat, grad_dtype: torch.dtype | None = None) -> None:
        """Only dense parameters have a `grad_dtype`."""
        super().__init__(builder, rows.dim, STORED[rows.compute_dtype])
        self.rows = rows
        self.grad_dtype = grad_dtype

    def width(self) -> ir.Value:
        return I64(self.dim)

    def row_bytes(self) -> ir.Value:
        """Returns the size of a row of activations or of gradients."""
        return I64(self.dim * (self.grad_dtype or self.rows.compute_dtype).itemsize)

    def stored_bytes(self) -> ir.Value:
        return I64(self.rows.row_layouts[0].size)

    def buffer_count(self) -> ir.Value:
        return I64(len(self.rows.buffers))

    def _word(self, address: ir.Value, number: int) -> ir.Value:
        return self.builder.load(self.builder.gep(self.builder.inttoptr(address, I64.as_pointer()), [I64(number)]))

    def _as_buffers(self, addresses: Iterable[ir.Value]) -> ir.Value:
        buffers = ir.Constant(ir.ArrayType(I64, RowBounds.of(self.rows).buffers), None)
        for number, address in enumerate(addresses):
            buffers = self.builder.insert_value(buffers, address, number)
        return buffers

    def listed_addresses(self, address: ir.Value) -> ir.Value:
        """Returns the buffers' addresses from a plain list of them."""
        return self._as_buffers(self._word(address, number) for number in range(len(self.rows.buffers)))

    def addresses(self, pairs: ir.Value, member: ir.Value) -> ir.Value:
        """Returns one member's addresses, from a pair of an address and a stride for each buffer."""
        return self._as_buffers(
            self.builder.add(self._word(pairs, 2 * number), self.builder.mul(self._word(pairs, 2 * number + 1), member))
            for number in range(len(self.rows.buffers))
        )

    def log_addresses(self, log: ir.Value, capacity: ir.Value) -> ir.Value:
        """Returns where each buffer's rows start in an undo log, as `log_starts` lays it out."""
        builder = self.builder
        end = builder.mul(capacity, I64(ROW_NUMBER_BYTES))
        addresses = []
        for row_layout in self.rows.row_layouts:
            start = builder.and_(builder.add(end, I64(LOG_ALIGNMENT - 1)), I64(-LOG_ALIGNMENT))
            addresses.append(builder.add(log, start))
            end = builder.add(start, builder.mul(capacity, I64(row_layout.size)))
        return self._as_buffers(addresses)

    def _row(self, address: ir.Value, row: ir.Value, row_layout: RowLayout) -> ir.Value:
        """Returns a pointer to a row of a buffer."""
        start = self.builder.inttoptr(address, STORED[row_layout.dtype].as_pointer())
        return self.builder.gep(start, [self.builder.mul(row, I64(row_layout.width))])

    def _activation(self, address: ir.Value) -> ir.Value:
        return self.builder.inttoptr(address, self.compute_type.as_pointer())

    def _rows(self, buffers: ir.Value, row: ir.Value) -> list[ir.Value]:
        return [
            self._row(self.builder.extract_value(buffers, i), row, row_layout)
            for i, row_layout in enumerate(self.rows.row_layouts)
        ]

    def _reader(
        self,
        stored: Sequence[ir.Value],
        uniforms: ir.Value,
        other_inputs: Mapping[str, Callable[[Span], ir.Value]] | None = None,
    ) -> Callable[[Node, Span], ir.Value]:
        def read(node: Node, span: Span) -> ir.Value:
            if node.op == "uniform":
                return self.load(uniforms, (I64(int(node.value)), 1))
            if node.op == "buffer":
                return self.load(stored[int(node.value)], span if node.wide else _COLUMN)
            assert other_inputs is not None
            return other_inputs[node.op](span)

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

            def visit_dequantized(span: Span) -> None:
                codes = self.codes(stored[0], span, self.rows.bits)
                visit(self.apply("fmuladd", codes, scale, bias), span)

            self.each_span(visit_dequantized)
        elif self.rows.read is None:
            self.each_span(lambda span: visit(self.load(stored[0], span), span))
        else:
            read = self._reader(stored, uniforms)
            self.run(self.rows.read.body, read, lambda outputs, span: visit(outputs[0][1], span))

    def _scale_and_bias(self, row: ir.Value) -> list[ir.Value]:
        builder, stored_type = self.builder, STORED[torch.float32 if self.rows.bits == 8 else torch.float16]
        header = builder.bitcast(builder.gep(row, [I64(self.dim * self.rows.bits // 8)]), stored_type.as_pointer())
        return [
            self.convert(self.lane(builder.load(builder.gep(header, [I64(i)]), align=1)), self.compute_type)
            for i in (0, 1)
        ]

    def _write_uniforms(self, program: Program | None, uniforms: ir.Value, hyper: ir.Value, step: ir.Value) -> None:
        if program is None:
            return
        exact, numbers = Vectors(self.builder, 1, F64), self.builder.inttoptr(hyper, F64.as_pointer())

        def read(node: Node, _: Span) -> ir.Value:
            if node.op == "step":
                return self.lane(self.builder.sitofp(step, F64))
            return exact.load(numbers, (I64(int(node.value)), 1))

        def write(outputs: Sequence[tuple[int, ir.Value]], _: Span) -> None:
            for i, value in outputs:
                self.store(uniforms, (I64(i), 1), value)

        exact.run(program.prelude, read, write)

    def write_read_uniforms(self, uniforms: ir.Value, hyper: ir.Value, step: ir.Value) -> None:
        self._write_uniforms(self.rows.read, uniforms, hyper, step)

    def write_rule_uniforms(self, uniforms: ir.Value, hyper: ir.Value, step: ir.Value) -> None:
        self._write_uniforms(self.rows.rule, uniforms, hyper, step)

    def clear_total(self, total: ir.Value) -> None:
        self.fill(total, F64(0))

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

    def take_max_share(
        self,
        address: ir.Value,
        remaining: ir.Value,
        peak: ir.Value,
        buffers: ir.Value,
        row: ir.Value,
        uniforms: ir.Value,
    ) -> None:
        """Moves to `address` those elements of the gradient `remaining` in whose column this row is the maximum."""
        share = self._activation(address)

        def visit(value: ir.Value, span: Span) -> None:
            wins = self.apply("add", self.apply("eq", value, self.load(peak, span)), self.apply("ne", value, value))
            left, zero = self.load(remaining, span), self.number(0)
            self.store(share, span, self.apply("where", wins, left, zero))
            self.store(remaining, span, self.apply("where", wins, zero, left))

        self._visit(buffers, row, uniforms, visit)

    def _multiply(
        self,
        count: int,
        products: ir.Value,
        lane: ir.Value,
        buffers: ir.Value,
        row: ir.Value,
        uniforms: ir.Value,
        address: ir.Value,
    ) -> None:
        """For each of `count` queries, stores one vector whose lanes add up to its inner product with the row."""
        builder, vector = self.builder, ir.VectorType(self.compute_type, LANES)
        totals = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in range(count)]

        def visit(value: ir.Value, span: Span) -> None:
            for number, total in enumerate(totals):
                query = self.load(builder.gep(self._activation(address), [I64(number * self.dim)]), span)
                for start in range(0, span[1], LANES):
                    factors = (self.lanes_from(self.widen(factor, span[1]), start, LANES) for factor in (value, query))
                    builder.store(self.apply("fmuladd", *factors, builder.load(total)), total)

        self._visit(buffers, row, uniforms, visit)
        for number, total in enumerate(totals):
            first = builder.mul(builder.add(lane, I64(number * LANES)), I64(LANES))
            self.store(products, (first, LANES), builder.load(total))

    def multiply_by_one(self, *arguments: ir.Value) -> None:
        self._multiply(1, *arguments)

    def multiply_by_several(self, *arguments: ir.Value) -> None:
        self._multiply(QUERIES_AT_ONCE, *arguments)

    def sum_products(self, scores: ir.Value, products: ir.Value, query: ir.Value, threshold: ir.Value) -> ir.Value:
        """Stores a query's score for each lane's row, and returns whether any of them reaches the threshold."""
        builder = self.builder
        query_products = builder.gep(products, [builder.mul(query, I64(LANES * LANES))])
        sums = self.sum_each([self.load(query_products, (I64(lane * LANES), LANES)) for lane in range(LANES)])
        self.store(scores, (I64(0), LANES), sums)
        reaches = builder.fcmp_ordered(">=", sums, self.widen(self.lane(threshold), LANES))
        return builder.zext(builder.bitcast(reaches, ir.IntType(LANES)), I64)

    def add_from(self, total: ir.Value, address: ir.Value, scale: ir.Value) -> None:
        row = self._activation(address)
        self.each_span(lambda span: self._add(total, self.load(row, span), scale, span))

    def store_to(self, address: ir.Value, total: ir.Value, divisor: ir.Value) -> None:
        row, scale = self._activation(address), self.lane(divisor)
        with self.builder.if_else(self.builder.fcmp_ordered("==", divisor, self.compute_type(1))) as (whole, divided):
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

    def round_total(self, partial: ir.Value, total: ir.Value) -> None:
        """Rounds a float64 total into a sum."""
        self.each_span(lambda span: self.store(partial, span, self.load(total, span)))

    def prefetch(self, buffers: ir.Value, row: ir.Value) -> None:
        for stored, row_layout in zip(self._rows(buffers, row), self.rows.row_layouts, strict=True):
            size = min(row_layout.size, _PREFETCHED_BYTES)
            offsets = list(range(0, size, _CACHE_LINE))
            if size % _CACHE_LINE and _CACHE_LINE % size:  # then a row may straddle one more cache line
                offsets.append(size - 1)
            for offset in offsets:
                emit_prefetch(self.builder, self.builder.add(self.builder.ptrtoint(stored, I64), I64(offset)))

    def prefetch_from(self, address: ir.Value) -> None:
        for offset in range(0, min(self.dim * size_of(self.compute_type), _PREFETCHED_BYTES), _CACHE_LINE):
            emit_prefetch(self.builder, self.builder.add(address, I64(offset)))

    def save(self, logs: ir.Value, entry: ir.Value, buffers: ir.Value, row: ir.Value) -> None:
        """Copies a row of each buffer to an entry of the undo log."""
        for to, stored, wide in zip(self._rows(logs, entry), self._rows(buffers, row), self.rows.wide, strict=True):
            if wide:
                # Logs are seldom read, so rows of whole cache lines bypass the cache.
                streaming = self.dim * size_of(to.type.pointee) % _CACHE_LINE == 0
                self.each_span(functools.partial(self.copy, to, stored, streaming=streaming))
            else:
                self.copy(to, stored, _COLUMN, streaming=False)

    def apply_rule(
        self, buffers: ir.Value, row: ir.Value, uniforms: ir.Value, grad: ir.Value, count: ir.Value, row_key: ir.Value
    ) -> None:
        assert self.rows.rule is not None
        stored = self._rows(buffers, row)
        other_inputs = {
            "grad": lambda span: self.load(grad, span),
            "count": lambda _: self.lane(self.builder.sitofp(count, self.compute_type)),
            "noise": lambda span: self.noise(row_key, span),
        }
        self.run(self.rows.rule.body, self._reader(stored, uniforms, other_inputs), self._writer(stored))

    def stamp(self, buffers: ir.Value, row: ir.Value, step: ir.Value) -> None:
        """Writes `step` to the buffers that record when a row was last updated."""
        for stamp in self._rows(buffers, row)[len(self.rows.learned) :]:
            self.builder.store(step, stamp)

    def _rows_at_once(self) -> int:
        """Returns how many dense rows to update as one vector.

        Rows of one element go many at a time, unless the rule would then mistake them for one wide row.
        """
        rule = self.rows.rule
        assert rule is not None
        is_elementwise = self.dim == 1 and all(self.rows.wide) and not rule.reduces and not rule.uses("width")
        return LANES if is_elementwise else 1

    def rows_at_once(self) -> ir.Value:
        return I64(self._rows_at_once())

    def step_dense_rows(self, *arguments: ir.Value) -> None:
        """Does `step_dense_row` for `rows_at_once` rows."""
        several = dataclasses.replace(self.rows, dim=self.dim * self._rows_at_once())
        RowCode(self.builder, several, self.grad_dtype).step_dense_row(*arguments)

    def step_dense_row(
        self,
        old: ir.Value,
        new: ir.Value,
        row: ir.Value,
        element: ir.Value,
        uniforms: ir.Value,
        grad: ir.Value,
        key: ir.Value,
    ) -> None:
        """Applies the rule to `dim` elements of flat buffers, from `element` on. Row-wise slots are read at `row`."""
        grad_dtype = self.grad_dtype
        assert self.rows.rule is not None and grad_dtype is not None

        def pointer_into(address: ir.Value, dtype: torch.dtype, wide: bool) -> ir.Value:
            start = self.builder.inttoptr(address, STORED[dtype].as_pointer())
            return self.builder.gep(start, [element if wide else row])

        def pointers_into(addresses: ir.Value) -> list[ir.Value]:
            buffers = enumerate(self.rows.buffers)
            return [
                pointer_into(self.builder.extract_value(addresses, i), each.dtype, each.wide) for i, each in buffers
            ]

        before, after = pointers_into(old), pointers_into(new)
        other_inputs = {
            "grad": lambda span: self.load(pointer_into(grad, grad_dtype, wide=True), span),
            "noise": lambda span: self.noise(key, (self.builder.add(element, span[0]), span[1])),
        }
        self.run(self.rows.rule.body, self._reader(before, uniforms, other_inputs), self._writer(after))


def _real_type(bounds: RowBounds) -> types.Type:
    return types.float64 if bounds.is_double else types.float32


def _signatures(bounds: RowBounds) -> dict[str, tuple[types.Type, ...]]:
    """Returns the type of each function's result, and then those of its parameters."""
    real, word, void = _real_type(bounds), types.int64, types.void
    row, total, buffers = types.CPointer(real), types.CPointer(types.float64), types.UniTuple(word, bounds.buffers)
    return {
        **dict.fromkeys(("width", "row_bytes", "stored_bytes", "buffer_count", "rows_at_once"), (word,)),
        **dict.fromkeys(("write_read_uniforms", "write_rule_uniforms"), (void, row, word, word)),
        **dict.fromkeys(("step_dense_row", "step_dense_rows"), (void, buffers, buffers, word, word, row, word, word)),
        **dict.fromkeys(("multiply_by_one", "multiply_by_several"), (void, row, word, buffers, word, row, word)),
        "sum_products": (word, row, row, word, real),
        "listed_addresses": (buffers, word),
        "addresses": (buffers, word, word),
        "log_addresses": (buffers, word, word),
        "fill": (void, row, real),
        "clear_total": (void, total),
        "add_stored": (void, row, buffers, word, row, real),
        "max_stored": (void, row, buffers, word, row),
        "take_max_share": (void, word, row, row, buffers, word, row),
        "add_from": (void, row, word, real),
        "store_to": (void, word, row, real),
        "carry": (void, total, row),
        "round_total": (void, row, total),
        "prefetch": (void, buffers, word),
        "prefetch_from": (void, word),
        "save": (void, buffers, word, buffers, word),
        "apply_rule": (void, buffers, word, row, row, word, word),
        "stamp": (void, buffers, word, word),
    }


def _llvm_type(numba_type: types.Type) -> ir.Type:
    return ir.VoidType() if numba_type == types.void else cpu_target.target_context.get_value_type(numba_type)


def row_functions(needed: Iterable[str], rows: RowFormat, grad_dtype: torch.dtype | None) -> str:
    """Returns the LLVM IR of those row functions whose names are among `needed`."""
    module = ir.Module()
    signatures = _signatures(RowBounds.of(rows))
    for name in (each.removeprefix(_PREFIX) for each in needed if each.startswith(_PREFIX)):
        returns, *parameters = map(_llvm_type, signatures[name])
        function = ir.Function(module, ir.FunctionType(returns, parameters), _PREFIX + name)
        function.attributes.add("alwaysinline")
        builder = ir.IRBuilder(function.append_basic_block())
        result = getattr(RowCode(builder, rows, grad_dtype), name)(*function.args)
        if result is None:
            builder.ret_void()
        else:
            builder.ret(result)
    return str(module)


def _call_by_name(name: str, returns: types.Type, *parameters: types.Type) -> Intrinsic:
    @intrinsic
    def operation(_: object, *args: types.Type) -> Typed:
        def codegen(context: BaseContext, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]) -> ir.Value:
            unpacked = cgutils.unpack_tuple(builder, values[0])
            cast = [context.cast(builder, *each) for each in zip(unpacked, args, parameters, strict=True)]
            result = call(builder, _PREFIX + name, _llvm_type(returns), *cast)
            return context.get_dummy_value() if returns == types.void else result

        return returns(types.StarArgTuple.from_types(args)), codegen

    return operation


def _on_the_stack(numba_type: types.Type, count: int) -> Intrinsic:
    @intrinsic
    def new(_: object) -> Typed:
        def codegen(_: object, builder: ir.IRBuilder, *__: object) -> ir.Value:
            return emit_stack(builder, _llvm_type(numba_type), count)

        return types.CPointer(numba_type)(), codegen

    return new


def row_ops(bounds: RowBounds) -> RowOps:
    """Returns a namespace of intrinsics that call the row functions, for drivers to close over."""
    ops: RowOps = python_types.ModuleType("row_ops")
    for name, signature in _signatures(bounds).items():
        setattr(ops, name, _call_by_name(name, *signature))
    ops.real = _real_type(bounds)
    ops.real_bytes = ops.real.bitwidth // 8
    ops.new_sum = _on_the_stack(ops.real, bounds.elements)
    ops.new_total = _on_the_stack(types.float64, bounds.elements)
    ops.new_uniforms = _on_the_stack(ops.real, bounds.uniforms)
    ops.new_products = _on_the_stack(ops.real, QUERIES_AT_ONCE * LANES * LANES)
    ops.new_scores = _on_the_stack(ops.real, LANES)
    return ops
