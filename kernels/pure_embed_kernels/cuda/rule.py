"""Inlines a `Program` in a kernel, and makes the uniforms and the noise that it reads.

The program's code is a compile-time constant, and the loop over it is unrolled. Values are tiles with the columns last,
or scalars.
"""

import functools
import math

import torch
import triton
import triton.language as tl

from .. import noise
from ..call.counters import STEP
from ..call.layout import Group, kept_with_group
from ..call.operands import Operands
from ..call.vmap_axes import member_stride
from ..memory.streams import stream_of
from ..rules.program import Code, Program
from . import stored_rows
from .launch import Arguments, Launcher, device_kernel
from .tiles import divided_up

_STEP = tl.constexpr(STEP)
_FIRST, _SECOND = tl.constexpr(noise.FIRST_MULTIPLIER), tl.constexpr(noise.SECOND_MULTIPLIER)
_GOLDEN = tl.constexpr(noise.GOLDEN)
_UNIFORMS_A_PROGRAM = 32


@functools.lru_cache(maxsize=256)
def constants(code: Code, dim: int, buffers: int) -> tuple[object, ...]:
    """Returns `code` as a flat tuple, because Triton takes no nested constants.

    The tuple has the numbers of nodes and of outputs, then the nodes, and then the outputs. A node is an operation and
    three numbers. The operation `input` indexes the inputs of `run`.
    """
    inputs = {"step": 0, "grad": buffers, "count": buffers + 1, "noise": buffers + 2}

    def flat(op: str, args: tuple[int, ...], value: float, _: bool) -> tuple[object, ...]:
        if op in ("constant", "width"):
            return ("constant", float(dim if op == "width" else value), 0, 0)
        if op in ("hyper", "uniform"):
            return ("load", int(value), 0, 0)
        if not args:
            return ("input", inputs.get(op, int(value)), 0, 0)
        return (op, *args, 0, 0)[:4]

    return len(code.nodes), len(code.outputs), *(item for node in code.nodes for item in flat(*node)), *code.outputs


@triton.jit
def peak_along(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Returns the maximum along an axis, or NaN if there is one. `tl.max` alone would ignore NaN."""
    has_nan = tl.max((x != x).to(tl.int32), AXIS, keep_dims=True) > 0
    return tl.where(has_nan, float("nan"), tl.max(tl.where(x != x, -float("inf"), x), AXIS, keep_dims=True))


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    size = tl.where(exponent == 0, 1.0, tl.exp(exponent * tl.log(tl.abs(base))))
    odd = exponent - 2 * tl.floor(exponent / 2) == 1
    signed = tl.where(exponent == tl.floor(exponent), tl.where(odd, -size, size), float("nan"))
    return tl.where(base < 0, signed, size)


@triton.jit
def _apply(OP: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor, in_row: tl.tensor) -> tl.tensor:
    if OP == "add":
        result = a + b
    elif OP == "sub":
        result = a - b
    elif OP == "mul":
        result = a * b
    elif OP == "div":
        result = a / b
    elif OP == "pow":
        result = _power(a, b)
    elif OP == "neg":
        result = -a
    elif OP == "abs":
        result = tl.abs(a)
    elif OP == "sqrt":
        result = tl.sqrt(a)
    elif OP == "exp":
        result = tl.exp(a)
    elif OP == "log":
        result = tl.log(a)
    elif OP == "floor":
        result = tl.floor(a)
    elif OP == "binade":
        result = (a.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    elif OP == "maximum":
        result = tl.where((a > b) | (a != a), a, b)
    elif OP == "minimum":
        result = tl.where((a < b) | (a != a), a, b)
    elif OP == "lt":
        result = (a < b).to(a.dtype)
    elif OP == "le":
        result = (a <= b).to(a.dtype)
    elif OP == "eq":
        result = (a == b).to(a.dtype)
    elif OP == "ne":
        result = (a != b).to(a.dtype)
    elif OP == "where":
        result = tl.where(a != 0, b, c)
    elif OP == "sum":
        result = tl.sum(tl.where(in_row, a, 0.0), len(in_row.shape) - 1, keep_dims=True)
    else:
        tl.static_assert(OP == "amax")
        result = peak_along(tl.where(in_row, a, -float("inf")), len(in_row.shape) - 1)
    return result


@triton.jit
def run(CODE: tl.constexpr, inputs: tl.tuple, numbers_ptr: tl.tensor, in_row: tl.tensor) -> tl.tuple:
    """Returns the outputs of `CODE`. `numbers_ptr` points each row of the tile at its table's numbers."""
    values: tl.tuple = ()
    for i in tl.static_range(tl.constexpr(CODE[0])):
        if CODE[4 * i + 2] == "constant":
            value = tl.full([], CODE[4 * i + 3], numbers_ptr.dtype.element_ty)
        elif CODE[4 * i + 2] == "load":
            value = stored_rows.by_row(tl.load(numbers_ptr + CODE[4 * i + 3]))
        elif CODE[4 * i + 2] == "input":
            value = inputs[CODE[4 * i + 3]]
        else:
            value = _apply(
                tl.constexpr(CODE[4 * i + 2]),
                values[CODE[4 * i + 3]],
                values[CODE[4 * i + 4]],
                values[CODE[4 * i + 5]],
                in_row,
            )
        values = values + (value,)  # noqa: RUF005  (Triton has no starred tuples)
    outputs: tl.tuple = ()
    for i in tl.static_range(tl.constexpr(CODE[1])):
        outputs = outputs + (values[CODE[2 + 4 * CODE[0] + i]],)  # noqa: RUF005
    return outputs


@triton.jit
def write_uniforms(
    hyper_ptr: tl.tensor,
    hyper_stride: tl.tensor,
    counters_ptr: tl.tensor,
    counters_stride: tl.tensor,
    uniforms_ptr: tl.tensor,
    members: tl.tensor,
    tables: tl.tensor,
    BLOCK: tl.constexpr,
    HYPER_COUNT: tl.constexpr,
    PRELUDE: tl.constexpr,
) -> None:
    """Writes the *uniforms*, which a rule works out once for each table, as `[members, tables, uniforms]`.

    All programs of the launch share the work.
    """
    if PRELUDE[1] > 0:
        count = members.to(tl.int64) * tables
        first = tl.program_id(0).to(tl.int64) * BLOCK
        while first < count:
            index = first + tl.arange(0, BLOCK)
            member = tl.minimum(index, count - 1) // tables
            step = stored_rows.by_row(tl.load(counters_ptr + member * counters_stride + _STEP) + 1).to(tl.float64)
            numbers_ptr = hyper_ptr + member * hyper_stride + index % tables * HYPER_COUNT
            outputs = run(PRELUDE, (step,), numbers_ptr, tl.full([1, 1], True, tl.int1))
            for i in tl.static_range(tl.constexpr(PRELUDE[1])):
                value = outputs[i].to(uniforms_ptr.dtype.element_ty)
                tl.store(
                    uniforms_ptr + stored_rows.by_row(index) * PRELUDE[1] + i,
                    value,
                    mask=stored_rows.by_row(index < count),
                )
            first += tl.num_programs(0).to(tl.int64) * BLOCK


@device_kernel()
def uniforms_kernel(
    hyper_ptr: tl.tensor,
    hyper_stride: tl.int64,
    counters_ptr: tl.tensor,
    counters_stride: tl.int64,
    uniforms_ptr: tl.tensor,
    members: tl.int32,
    tables: tl.int32,
    BLOCK: tl.constexpr,
    HYPER_COUNT: tl.constexpr,
    PRELUDE: tl.constexpr,
) -> None:
    write_uniforms(
        hyper_ptr=hyper_ptr,
        hyper_stride=hyper_stride,
        counters_ptr=counters_ptr,
        counters_stride=counters_stride,
        uniforms_ptr=uniforms_ptr,
        members=members,
        tables=tables,
        BLOCK=BLOCK,
        HYPER_COUNT=HYPER_COUNT,
        PRELUDE=PRELUDE,
    )


def prelude_constants(group: Group, program: Program) -> Arguments:
    return {"HYPER_COUNT": group.hyper_count, "PRELUDE": constants(program.prelude, 1, 0)}


@kept_with_group
def _uniforms_launcher(group: Group, device: torch.device, _stream: int) -> Launcher:
    assert group.rows.read is not None
    return Launcher(uniforms_kernel, device, 1, BLOCK=_UNIFORMS_A_PROGRAM, **prelude_constants(group, group.rows.read))


def uniforms_for_reading(call: Operands) -> torch.Tensor:
    group, device = call.group, call.ids.device
    assert group.rows.read is not None
    members = math.prod(call.members)
    count = members * len(group.tables)
    uniforms = call.ids.new_empty(count * len(group.rows.read.prelude.outputs), dtype=group.rows.compute_dtype)
    arguments = {
        "hyper_ptr": call.hyper,
        "hyper_stride": member_stride(call.hyper, call.members),
        "counters_ptr": call.counters,
        "counters_stride": member_stride(call.counters, call.members),
        "uniforms_ptr": uniforms,
        "members": members,
        "tables": len(group.tables),
    }
    programs = divided_up(count, _UNIFORMS_A_PROGRAM) if len(uniforms) else 0
    _uniforms_launcher(group, device, stream_of(device))(programs, arguments)
    return uniforms


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
    return x ^ (x >> 15)


@triton.jit
def absorb(key: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Computes `noise.absorb` on a uint32 key."""
    return mix((key + _GOLDEN) ^ word.to(tl.uint32))


@triton.jit
def table_key(seed: tl.tensor, step: tl.tensor, salt: tl.tensor) -> tl.tensor:
    return absorb(absorb(absorb(absorb(tl.zeros([], tl.uint32), seed >> 32), seed), step), salt)


@triton.jit
def row_noise(seed: tl.tensor, step: tl.tensor, salt: tl.tensor, row_id: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Returns the numbers of `noise.row_noise`, as integers below 2**24."""
    zero = tl.zeros([], tl.uint32)
    low = stored_rows.by_row(absorb(table_key(seed, step, salt), row_id))
    high = stored_rows.by_row(mix((row_id >> 32).to(tl.uint32)))
    return mix((low ^ absorb(zero, column)) + high) >> 8
