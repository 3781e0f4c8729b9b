"""Emits LLVM vector code for rows of a constant width, and for a `Program` over them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from llvmlite import ir
from numba.core import cgutils

from .. import noise
from ..rules.program import REDUCTIONS, Code, Node
from .intrinsics import I8, I32, I64, call
from .machine_code import processor

I16 = ir.IntType(16)
F32, F64 = ir.FloatType(), ir.DoubleType()
STORED = {
    torch.float64: F64,
    torch.float32: F32,
    torch.float16: ir.HalfType(),
    torch.bfloat16: I16,  # converted by `Vectors.convert`, on its bits
    torch.uint8: I8,
    torch.int64: I64,
}
SIZES = {"double": 8, "float": 4, "half": 2, "i16": 2, "i8": 1, "i64": 8}

# A row up to this long is one vector, which LLVM keeps in registers. Longer ones loop over spans.
_WHOLE_ROW_BYTES = 512
_SPAN = 32

Span = tuple[ir.Value, int]  # the first column, and how many


def size_of(llvm_type: ir.Type) -> int:
    return SIZES[str(llvm_type)]


def converts_halves() -> bool:
    """Returns whether float16 can be used. On an x86 without F16C, LLVM calls a missing function, which aborts."""
    system, _, features = processor()
    return not system.startswith(("x86", "i686")) or "+f16c" in features.split(",")


def _element(value: ir.Value) -> ir.Type:
    return value.type.element if isinstance(value.type, ir.VectorType) else value.type


def _like(value: ir.Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def _suffix(llvm_type: ir.Type) -> str:
    return (
        f"v{llvm_type.count}{_suffix(llvm_type.element)}"
        if isinstance(llvm_type, ir.VectorType)
        else f"f{8 * size_of(llvm_type)}"
    )


class Vectors:
    """Emits arithmetic in `compute_type` on rows of `dim` elements. A scalar is a vector of one lane."""

    def __init__(self, builder: ir.IRBuilder, dim: int, compute_type: ir.Type) -> None:
        self.builder = builder
        self.dim = dim
        self.compute_type = compute_type

    def each_span(self, emit: Callable[[Span], object]) -> None:
        if self.dim * size_of(self.compute_type) <= _WHOLE_ROW_BYTES:
            emit((I64(0), self.dim))
            return
        with cgutils.for_range(self.builder, I64(self.dim // _SPAN)) as loop:
            emit((self.builder.mul(loop.index, I64(_SPAN)), _SPAN))
        if self.dim % _SPAN:
            emit((I64(self.dim - self.dim % _SPAN), self.dim % _SPAN))

    def _at(self, pointer: ir.Value, span: Span) -> ir.Value:
        vector_type = ir.VectorType(pointer.type.pointee, span[1])
        return self.builder.bitcast(self.builder.gep(pointer, [span[0]]), vector_type.as_pointer())

    def load(self, pointer: ir.Value, span: Span) -> ir.Value:
        loaded = self.builder.load(self._at(pointer, span), align=size_of(pointer.type.pointee))
        return self.convert(loaded, self.compute_type)

    def store(self, pointer: ir.Value, span: Span, value: ir.Value) -> None:
        stored_type = pointer.type.pointee
        self.builder.store(
            self.convert(self.widen(value, span[1]), stored_type), self._at(pointer, span), align=size_of(stored_type)
        )

    def copy(self, to: ir.Value, origin: ir.Value, span: Span, streaming: bool) -> None:
        """Copies bit for bit. A streaming copy bypasses the cache, and needs `to` aligned to a cache line."""
        size = size_of(to.type.pointee)
        bits = self.builder.load(self._at(origin, span), align=size)
        store = self.builder.store(bits, self._at(to, span), align=64 if streaming else size)
        if streaming:
            store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def convert(self, value: ir.Value, target_type: ir.Type) -> ir.Value:
        builder, source_type = self.builder, _element(value)
        if source_type == target_type:
            return value
        if source_type == I16:
            bits = builder.zext(value, _like(value, I32))
            return builder.bitcast(builder.shl(bits, self._words(bits, 16)), _like(value, F32))
        if target_type == I16:
            bits = builder.bitcast(value, _like(value, I32))
            odd = builder.and_(builder.lshr(bits, self._words(bits, 16)), self._words(bits, 1))
            nearest = builder.add(bits, builder.add(odd, self._words(bits, 0x7FFF)))
            kept = builder.select(builder.fcmp_unordered("uno", value, value), self._words(bits, 0x7FC00000), nearest)
            return builder.trunc(builder.lshr(kept, self._words(bits, 16)), _like(value, I16))
        if STORED[torch.float16] in (source_type, target_type) and not converts_halves():
            raise RuntimeError(
                "float16 tables, and those of 4 or 2 bits, need the F16C instructions, which Numba was not told that "
                "this processor has. Unset NUMBA_CPU_NAME and NUMBA_CPU_FEATURES, or use bfloat16 or 8 bits."
            )
        resize = builder.fpext if size_of(target_type) > size_of(source_type) else builder.fptrunc
        return resize(value, _like(value, target_type))

    def codes(self, row: ir.Value, span: Span, bits: int) -> ir.Value:
        """Returns a span of a quantized row's codes, as floating-point numbers."""
        builder = self.builder
        first, count = span
        # Whole 32-bit words take only two instructions to spread over the lanes and shift.
        word = I32 if bits < 8 and count * bits % 32 == 0 else I8
        per_word = word.width // bits
        start = builder.gep(row, [builder.udiv(first, I64(8 // bits))])
        words = builder.load(builder.bitcast(start, ir.VectorType(word, count // per_word).as_pointer()), align=1)
        if word != I32:
            words = builder.zext(words, _like(words, I32))
        if bits < 8:
            lanes = ir.VectorType(I32, count)
            spread = builder.shuffle_vector(
                words, words, ir.Constant(lanes, [I32(i // per_word) for i in range(count)])
            )
            shifted = builder.lshr(spread, ir.Constant(lanes, [I32(i % per_word * bits) for i in range(count)]))
            words = builder.and_(shifted, self._words(shifted, 2**bits - 1))
        return builder.sitofp(words, _like(words, self.compute_type))

    def _words(self, like: ir.Value, number: int) -> ir.Value:
        return ir.Constant(like.type, [I32(number)] * like.type.count)

    def lane(self, scalar: ir.Value) -> ir.Value:
        return self.builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, I32(0))

    def number(self, value: float) -> ir.Value:
        return self.convert(self.lane(F64(float(value))), self.compute_type)

    def widen(self, value: ir.Value, lanes: int) -> ir.Value:
        if value.type.count == lanes:
            return value
        return self.builder.shuffle_vector(value, value, ir.Constant(ir.VectorType(I32, lanes), None))

    def apply(self, op: str, *operands: ir.Value) -> ir.Value:
        builder, lanes = self.builder, max(operand.type.count for operand in operands)
        args = [self.widen(operand, lanes) for operand in operands]
        vector_type, a = args[0].type, args[0]
        if op in ("add", "sub", "mul", "div", "neg"):
            return getattr(builder, "f" + op)(*args)
        if op in ("lt", "le", "eq", "ne"):
            compare = builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered
            return builder.uitofp(compare({"lt": "<", "le": "<=", "eq": "==", "ne": "!="}[op], *args), vector_type)
        if op == "where":
            return builder.select(builder.fcmp_unordered("!=", a, ir.Constant(vector_type, None)), *args[1:])
        if op in ("maximum", "minimum"):
            wins = builder.fcmp_ordered(">" if op == "maximum" else "<", *args)
            return builder.select(builder.or_(wins, builder.fcmp_unordered("uno", a, a)), *args)
        if op == "binade":
            bits = builder.bitcast(a, _like(a, I32))
            return builder.bitcast(builder.and_(bits, self._words(bits, 0x7F800000)), vector_type)
        return call(builder, f"llvm.{'fabs' if op == 'abs' else op}.{_suffix(vector_type)}", vector_type, *args)

    def reduce(self, op: str, value: ir.Value) -> ir.Value:
        """Reduces the lanes by folding them in halves. That order is fixed, so results repeat."""
        combine, lanes = "add" if op == "sum" else "maximum", value.type.count
        if lanes == 1:
            return value

        lanes_from = functools.partial(self.lanes_from, value)
        half = 1 << (lanes - 1).bit_length() - 1
        if 2 * half == lanes:
            return self.reduce(op, self.apply(combine, lanes_from(0, half), lanes_from(half, half)))
        return self.apply(
            combine, self.reduce(op, lanes_from(0, half)), self.reduce(op, lanes_from(half, lanes - half))
        )

    def lanes_from(self, value: ir.Value, start: int, count: int) -> ir.Value:
        """Returns `count` lanes of `value` from `start` on. Lanes past its end are zeros."""
        chosen = [I32(min(start + i, value.type.count)) for i in range(count)]
        zeros = ir.Constant(value.type, None)
        return self.builder.shuffle_vector(value, zeros, ir.Constant(ir.VectorType(I32, count), chosen))

    def sum_each(self, vectors: Sequence[ir.Value]) -> ir.Value:
        """Takes as many vectors as each has lanes, a power of two. Lane i of the result is the sum of vector i.

        Each round adds neighbouring lanes of two vectors at once, so all sums have the same order.
        """
        lanes = len(vectors)
        evens, odds = (ir.Constant(ir.VectorType(I32, lanes), list(range(first, 2 * lanes, 2))) for first in (0, 1))
        while len(vectors) > 1:
            vectors = [
                self.builder.fadd(*(self.builder.shuffle_vector(first, second, half) for half in (evens, odds)))
                for first, second in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]

    def noise(self, row_key: ir.Value, span: Span) -> ir.Value:
        """Returns the numbers of `noise.row_noise`, given what `random_bits.row_key` has made of the row's id."""
        builder, lanes = self.builder, span[1]
        columns = ir.Constant(ir.VectorType(I32, lanes), [I32(i) for i in range(lanes)])
        columns = builder.add(columns, self.widen(self.lane(builder.trunc(span[0], I32)), lanes))
        column_keys = self.mix(builder.xor(columns, self._words(columns, noise.GOLDEN)))
        halves = row_key, builder.lshr(row_key, I64(32))
        low, high = (self.widen(self.lane(builder.trunc(half, I32)), lanes) for half in halves)
        bits = self.mix(builder.add(builder.xor(column_keys, low), high))
        top = builder.sitofp(builder.lshr(bits, self._words(bits, 8)), _like(bits, self.compute_type))
        return self.apply("mul", top, self.number(2.0**-24))

    def mix(self, x: ir.Value) -> ir.Value:
        builder = self.builder
        for shift, multiplier in ((16, noise.FIRST_MULTIPLIER), (15, noise.SECOND_MULTIPLIER), (15, 1)):
            x = builder.mul(builder.xor(x, builder.lshr(x, self._words(x, shift))), self._words(x, multiplier))
        return x

    def run(
        self,
        code: Code,
        read: Callable[[Node, Span], ir.Value],
        write: Callable[[Sequence[tuple[int, ir.Value]], Span], None],
    ) -> None:
        """Emits `code`. `write` gets numbered outputs span by span, after every read of that span."""
        whole: Span = (I64(0), 1)
        scalars: dict[int, ir.Value] = {}

        def values_in(span: Span) -> Callable[[int], ir.Value]:
            known = dict(scalars)

            def emit(node: Node) -> ir.Value:
                if node.op in ("constant", "width"):
                    return self.number(node.value if node.op == "constant" else self.dim)
                return self.apply(node.op, *(known[arg] for arg in node.args)) if node.args else read(node, span)

            def value(number: int) -> ir.Value:
                for needed in code.needed_for(number, known):
                    known[needed] = emit(code.nodes[needed])
                return known[number]

            return value

        def reduction(node: Node) -> ir.Value:
            total = cgutils.alloca_once(self.builder, ir.VectorType(self.compute_type, 1))
            self.builder.store(self.number(-0.0 if node.op == "sum" else float("-inf")), total)

            def fold(span: Span) -> None:
                folded = self.reduce(node.op, self.widen(values_in(span)(node.args[0]), span[1]))
                combine = "add" if node.op == "sum" else "maximum"
                self.builder.store(self.apply(combine, self.builder.load(total), folded), total)

            self.each_span(fold)
            return self.builder.load(total)

        def branch(node: Node) -> ir.Value:
            """Emits a real branch, because LLVM would compute both sides of a `select`, even one that no row takes."""
            condition, if_true, if_false = node.args
            chosen = cgutils.alloca_once(self.builder, ir.VectorType(self.compute_type, 1))
            self.builder.store(values_in(whole)(if_false), chosen)
            truth = self.builder.extract_element(scalars[condition], I32(0))
            with self.builder.if_then(self.builder.fcmp_unordered("!=", truth, self.compute_type(0))):
                self.builder.store(values_in(whole)(if_true), chosen)
            return self.builder.load(chosen)

        always_needed = code.always_needed()
        for number, node in enumerate(code.nodes):
            if node.op in REDUCTIONS:
                scalars[number] = reduction(node)
            elif not node.wide and number in always_needed:
                scalars[number] = branch(node) if code.is_branch(node) else values_in(whole)(number)

        def finish(span: Span) -> None:
            value = values_in(span)
            write([(i, value(number)) for i, number in enumerate(code.outputs)], span)

        self.each_span(finish)
