"""LLVM's instructions for each primitive, on vectors. None has a flag that would let LLVM change a result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from llvmlite import ir

from ..cpu.intrinsics import I8, I32, I64, call
from ..cpu.vectors import F32, F64, I16, Vectors

Emit: TypeAlias = Callable[..., ir.Value]  # takes the builder and the operands
I1 = ir.IntType(1)
IN_MEMORY = {
    **{torch.float64: F64, torch.float32: F32, torch.float16: ir.HalfType(), torch.bfloat16: I16},
    **{torch.int64: I64, torch.int32: I32, torch.int16: I16, torch.int8: I8, torch.uint8: I8, torch.bool: I8},
}
_IN_REGISTERS = IN_MEMORY | {torch.bool: I1}


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    one_lane = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(one_lane, one_lane, ir.Constant(ir.VectorType(I32, lanes), None))


def _intrinsic(name: str) -> Emit:
    def emit(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        vector_type = operands[0].type
        return call(
            builder, f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}", vector_type, *operands
        )

    return emit


def _from_c_library(name: str) -> Emit:
    def emit(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        result = operands[0]
        for lane in map(I32, range(result.type.count)):
            value = call(builder, name, F64, *(builder.extract_element(each, lane) for each in operands))
            result = builder.insert_element(result, value, lane)
        return result

    return emit


def _comparison(compare: Emit, relation: str) -> Emit:
    return lambda builder, first, second: compare(builder, relation, first, second)


_Builder = ir.IRBuilder
_OF_FLOATS: dict[str, Emit] = {
    "add": _Builder.fadd,
    "subtract": _Builder.fsub,
    "multiply": _Builder.fmul,
    "divide": _Builder.fdiv,
    "negate": _Builder.fneg,
    "less": _comparison(_Builder.fcmp_ordered, "<"),
    "at_most": _comparison(_Builder.fcmp_ordered, "<="),
    "equal": _comparison(_Builder.fcmp_ordered, "=="),
    "unequal": _comparison(_Builder.fcmp_unordered, "!="),
    "abs": _intrinsic("fabs"),
    "round": _intrinsic("rint"),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
    **{name: _from_c_library(name) for name in ("exp", "expm1", "log", "log1p", "pow", "sin", "cos")},
}
_OF_INTEGERS: dict[str, Emit] = {
    "add": _Builder.add,
    "subtract": _Builder.sub,
    "multiply": _Builder.mul,
    "divide": _Builder.sdiv,
    "negate": lambda builder, x: builder.sub(ir.Constant(x.type, None), x),
    "less": _comparison(_Builder.icmp_signed, "<"),
    "at_most": _comparison(_Builder.icmp_signed, "<="),
    "equal": _comparison(_Builder.icmp_signed, "=="),
    "unequal": _comparison(_Builder.icmp_signed, "!="),
    "and": _Builder.and_,
    "or": _Builder.or_,
    "xor": _Builder.xor,
    "shift_left": _Builder.shl,
    "shift_right": _Builder.ashr,
    "select": _Builder.select,  # it is here because its first operand is a boolean
}


def emit_primitive(
    builder: ir.IRBuilder, primitive: str, operands: Sequence[ir.Value], source: torch.dtype, result: torch.dtype
) -> ir.Value:
    """`source` is the dtype of the first operand."""
    if primitive == "convert":
        return convert(builder, operands[0], source, result)
    if primitive == "bitcast":
        return builder.bitcast(operands[0], _vector_like(operands[0], result))
    return (_OF_FLOATS if source.is_floating_point else _OF_INTEGERS)[primitive](builder, *operands)


def _vector_like(value: ir.Value, dtype: torch.dtype) -> ir.VectorType:
    return ir.VectorType(_IN_REGISTERS[dtype], value.type.count)


def convert(builder: ir.IRBuilder, value: ir.Value, source: torch.dtype, result: torch.dtype) -> ir.Value:
    if source == result:
        return value
    via = functools.partial(_convert_via, builder, value, source, result)
    is_half = {source, result} & {torch.float16, torch.bfloat16}
    if is_half and torch.float32 not in (source, result):
        return via(torch.float32)
    vector_type = _vector_like(value, result)
    if result == torch.bool:
        return emit_primitive(builder, "unequal", [value, ir.Constant(value.type, None)], source, result)
    if source.is_floating_point and result.is_floating_point:
        return Vectors(builder, vector_type.count, vector_type.element).convert(value, vector_type.element)
    if source.is_floating_point:
        return via(torch.int32) if result.itemsize < 4 else _truncated(builder, value, vector_type)
    is_signed = source not in (torch.bool, torch.uint8)
    if result.is_floating_point:
        return (builder.sitofp if is_signed else builder.uitofp)(value, vector_type)
    if vector_type.element.width < value.type.element.width:
        return builder.trunc(value, vector_type)
    return (builder.sext if is_signed else builder.zext)(value, vector_type)


def _convert_via(
    builder: ir.IRBuilder, value: ir.Value, source: torch.dtype, result: torch.dtype, between: torch.dtype
) -> ir.Value:
    return convert(builder, convert(builder, value, source, between), between, result)


def _truncated(builder: ir.IRBuilder, value: ir.Value, vector_type: ir.VectorType) -> ir.Value:
    """LLVM leaves NaN and overflow undefined. As in torch on x86, they give the lowest integer, which is no id."""
    limit = 2 ** (vector_type.element.width - 1)
    size = _OF_FLOATS["abs"](builder, value)
    is_in_range = builder.fcmp_ordered("<", size, splat(builder, value.type.element(limit), vector_type.count))
    return builder.select(
        is_in_range, builder.fptosi(value, vector_type), splat(builder, vector_type.element(-limit), vector_type.count)
    )
