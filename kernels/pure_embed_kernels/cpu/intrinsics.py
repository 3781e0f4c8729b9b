"""Machine operations that Numba lacks. Addresses are plain int64, so kernels need no arrays and no runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

Pointer: TypeAlias = Any  # a Numba pointer, which kernels index
Intrinsic: TypeAlias = Callable[..., Any]  # which kernels call like a function
Typed: TypeAlias = tuple[Signature, Callable[..., ir.Value]]  # an intrinsic's signature, and what emits its code

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def call(builder: ir.IRBuilder, name: str, returns: ir.Type, *args: ir.Value, **options: object) -> ir.Value:
    function_type = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args, **options)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Prefetches into the L2 cache, which keeps more misses in flight than L1 and is up to 1.6 times faster."""
    pointer = builder.inttoptr(address, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def emit_stack(builder: ir.IRBuilder, element_type: ir.Type, count: int = 1) -> ir.Value:
    """Allocates stack memory that is aligned for the widest vector.

    LLVM has been seen to clear a less aligned block with aligned stores, which crash.
    """
    block = cgutils.alloca_once(builder, element_type, size=count)
    block.align = 64
    return block


@intrinsic
def prefetch(_: object, address: types.Type) -> Typed:
    def codegen(context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]) -> ir.Value:
        emit_prefetch(builder, args[0])
        return context.get_dummy_value()

    return types.void(types.int64), codegen


@intrinsic
def pointer(_: object, address: types.Type, dtype: types.Type) -> Typed:
    """Returns `address` as a pointer to `dtype`, which kernels can index."""
    result = types.CPointer(dtype.instance_type)

    def codegen(context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), codegen


@intrinsic
def unpack(_: object, address: types.Type, fields: types.Type) -> Typed:
    """Returns the int64 words at `address` as the named tuple `fields`."""
    result = types.NamedUniTuple(types.int64, len(fields.instance_class._fields), fields.instance_class)

    def codegen(context: BaseContext, builder: ir.IRBuilder, _: object, args: Sequence[ir.Value]) -> ir.Value:
        return builder.load(builder.inttoptr(args[0], context.get_value_type(result).as_pointer()))

    return result(types.int64, fields), codegen


def _atomic(operation: str) -> Intrinsic:
    @intrinsic
    def apply(_: object, address: types.Type, value: types.Type) -> Typed:
        def codegen(_: object, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
            return builder.atomic_rmw(operation, builder.inttoptr(args[0], I64.as_pointer()), args[1], "monotonic")

        return types.int64(types.int64, types.int64), codegen

    return apply


atomic_add, atomic_max = _atomic("add"), _atomic("max")


@intrinsic
def stack_words(_: object, count: types.Type) -> Typed | None:
    """Returns the address of `count` 64-bit words on the stack. `count` must be a constant."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def codegen(_: object, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return builder.ptrtoint(emit_stack(builder, I64, count.literal_value), I64)

    return types.int64(count), codegen


def _procedure(emit: Callable[..., object], parameters: int) -> Intrinsic:
    """Returns an intrinsic with no result. `emit` takes the builder and `parameters` int64 values."""

    @intrinsic
    def procedure(_: object, *arguments: types.Type) -> Typed:
        def codegen(context: BaseContext, builder: ir.IRBuilder, _: object, packed: Sequence[ir.Value]) -> ir.Value:
            emit(builder, *cgutils.unpack_tuple(builder, packed[0]))
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types([types.int64] * parameters)), codegen

    return procedure


def emit_call_address(builder: ir.IRBuilder, function: ir.Value, *arguments: ir.Value) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
    builder.call(builder.inttoptr(function, function_type.as_pointer()), arguments)


def emit_call_in_parallel(
    builder: ir.IRBuilder, parallel: ir.Value, function: ir.Value, block: ir.Value, threads: ir.Value
) -> None:
    """Calls `function(block)` on `threads` threads. `parallel` is the address of OpenMP's `GOMP_parallel`."""
    emit_call_address(builder, parallel, function, block, builder.trunc(threads, I32), I32(0))


def _emit_copy(builder: ir.IRBuilder, to: ir.Value, source: ir.Value, size: ir.Value) -> None:
    cgutils.raw_memcpy(builder, *(builder.inttoptr(each, I8.as_pointer()) for each in (to, source)), size, 1)


call_address = _procedure(emit_call_address, parameters=2)
call_in_parallel = _procedure(emit_call_in_parallel, parameters=4)
copy_bytes = _procedure(_emit_copy, parameters=3)


@intrinsic
def fence(_: object) -> Typed:
    """Makes streaming stores visible to other threads."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), codegen
