"""How kernels read packed ids and stored rows. Every index that comes from the ids is clamped or masked."""

from typing import Any

import triton
import triton.language as tl

from ..call import descriptors, header
from ..call.descriptors import descriptors_of
from ..call.members import by_member, member_stride
from ..call.operands import Operands

# Triton reads a global only if it is a constexpr.
VALUES, OFFSETS, WEIGHTS, OUTPUTS = (
    tl.constexpr(c) for c in (header.VALUES, header.OFFSETS, header.WEIGHTS, header.OUTPUTS)
)
FIRST_ROW, ROWS, PADDED, PADDING_ID = (
    tl.constexpr(c) for c in (descriptors.FIRST_ROW, descriptors.ROWS, descriptors.PADDED, descriptors.PADDING_ID)
)
POOLING, TABLE, COUNTER = (tl.constexpr(c) for c in (descriptors.POOLING, descriptors.TABLE, descriptors.COUNTER))
MEAN, SQRTN, MAX, UNPOOLED = (
    tl.constexpr(c) for c in (descriptors.MEAN, descriptors.SQRTN, descriptors.MAX, descriptors.UNPOOLED)
)
HEADER_WIDTH, DESCRIPTOR_WIDTH = tl.constexpr(header.HEADER_WIDTH), tl.constexpr(descriptors.DESCRIPTOR_WIDTH)

# Sizes that change from batch to batch, and must not cause a compilation.
VARYING = ["ids_stride", "length", "weights_stride", "weights_length", "bags", "members", "features", "tables"]


def id_arguments(call: Operands, members: tuple[int, ...], bags: int) -> tuple[Any, ...]:
    group, ids, weights = call.group, call.ids, call.weights
    return (
        *(ids, member_stride(ids, members), ids.shape[-1]),
        *(weights, member_stride(weights, members), weights.shape[-1]),
        *(descriptors_of(group, ids.device), len(group.features), bags),
    )


def buffer_arguments(buffers: Any, members: tuple[int, ...]) -> tuple[Any, ...]:
    """The buffers, and the rows from one member to the next: a multiple of the constant width keeps loads wide."""
    ready = tuple(by_member(buffer, members) for buffer in buffers)
    return ready, tuple(member_stride(buffer, members) // buffer.shape[-1] for buffer in ready)


@triton.jit
def owner(ids_ptr: tl.tensor, features: tl.tensor, COLUMN: tl.constexpr, index: tl.tensor) -> Any:
    """The last feature whose start in a column of the header is at most `index`."""
    low, count = tl.zeros_like(index), features
    while count > 1:
        middle = low + count // 2
        low = tl.where(tl.load(ids_ptr + middle * HEADER_WIDTH + COLUMN) <= index, middle, low)
        count -= count // 2
    return low


@triton.jit
def part(ids_ptr: tl.tensor, feature: tl.tensor, COLUMN: tl.constexpr) -> Any:
    start = tl.load(ids_ptr + feature * HEADER_WIDTH + COLUMN)
    return start, tl.load(ids_ptr + (feature + 1) * HEADER_WIDTH + COLUMN) - start


@triton.jit
def described(descriptors_ptr: tl.tensor, feature: tl.tensor, COLUMN: tl.constexpr) -> Any:
    return tl.load(descriptors_ptr + feature * DESCRIPTOR_WIDTH + COLUMN)


@triton.jit
def _clamp(x: tl.tensor, high: tl.tensor) -> Any:
    return tl.minimum(tl.maximum(x, 0), high)


@triton.jit
def bag_range(
    ids_ptr: tl.tensor,
    length: tl.tensor,
    descriptors_ptr: tl.tensor,
    feature: tl.tensor,
    bag: tl.tensor,
    exists: tl.tensor,
) -> Any:
    """The positions of a bag, within `[0, length]`."""
    first_value, count = part(ids_ptr, feature, VALUES)
    first_offset, offsets = part(ids_ptr, feature, OFFSETS)
    first_bag, bags = part(ids_ptr, feature, OUTPUTS)
    index, jagged = bag - first_bag, offsets > 0
    unpooled = described(descriptors_ptr, feature, POOLING) == UNPOOLED
    at = first_offset + tl.where(unpooled, offsets - 2, index)
    before = tl.load(ids_ptr + _clamp(at, length - 1), mask=exists & jagged, other=0)
    after = tl.load(ids_ptr + _clamp(at + 1, length - 1), mask=exists & jagged, other=0)
    each = count // tl.maximum(bags, 1)
    low = tl.where(jagged & ~unpooled, before, index * each)
    high = tl.where(jagged, tl.where(unpooled, tl.minimum(index + 1, after), after), low + each)
    low, high = _clamp(first_value + _clamp(low, count), length), _clamp(first_value + _clamp(high, count), length)
    return low.to(tl.int32), tl.where(exists, tl.maximum(high, low), low).to(tl.int32)


@triton.jit
def read_ids(ids_ptr: tl.tensor, descriptors_ptr: tl.tensor, feature: tl.tensor, at: tl.tensor, high: tl.tensor) -> Any:
    """The ids at positions `at`, whether each is usable, and whether it is out of range."""
    value = tl.load(ids_ptr + at, mask=at < high, other=0)
    padded = described(descriptors_ptr, feature, PADDED) != 0
    present = (at < high) & ~(padded & (value == described(descriptors_ptr, feature, PADDING_ID)))
    inside = (value >= 0) & (value < described(descriptors_ptr, feature, ROWS))
    return value, present & inside, present & ~inside


@triton.jit
def read_weights(
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    weights_length: tl.tensor,
    feature: tl.tensor,
    at: tl.tensor,
    usable: tl.tensor,
) -> Any:
    first_weight, count = part(ids_ptr, feature, WEIGHTS)
    index = first_weight + at - tl.load(ids_ptr + feature * HEADER_WIDTH + VALUES)
    return tl.load(weights_ptr + index, mask=usable & (count > 0) & (index >= 0) & (index < weights_length), other=1.0)


@triton.jit
def divisor(descriptors_ptr: tl.tensor, feature: tl.tensor, count: tl.tensor) -> Any:
    pooling, size = described(descriptors_ptr, feature, POOLING), tl.maximum(count, 1.0)
    return tl.where(pooling == MEAN, size, tl.where(pooling == SQRTN, tl.sqrt(size), 1.0))


@triton.jit
def row_pointers(
    base_ptr: tl.tensor, row: tl.tensor, mask: tl.tensor, column: tl.tensor, DIM: tl.constexpr, WIDE: tl.constexpr
) -> Any:
    """Pointers to rows of a buffer, and their mask. `row` is int64."""
    if WIDE:
        pointers, mask = base_ptr + row * DIM + column, mask & (column < DIM)
    else:
        pointers = base_ptr + row
    return pointers, mask


@triton.jit
def load_rows(
    buffers: tl.tuple,
    strides: tl.tuple,
    member: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    DIM: tl.constexpr,
    WIDE: tl.constexpr,
) -> Any:
    rows: tl.tuple = ()
    for i in tl.static_range(len(WIDE)):
        pointers, within = row_pointers(buffers[i], member * strides[i] + row, mask, column, DIM, WIDE[i])
        rows = rows + (tl.load(pointers, mask=within, other=0.0),)  # noqa: RUF005  (Triton has no starred tuples)
    return rows


@triton.jit
def widened(rows: tl.tuple, like_ptr: tl.tensor) -> Any:
    result: tl.tuple = ()
    for i in tl.static_range(len(rows)):
        result = result + (rows[i].to(like_ptr.dtype.element_ty),)  # noqa: RUF005
    return result


@triton.jit
def _little_endian(bytes_ptr: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr) -> Any:
    word = tl.load(bytes_ptr, mask=mask, other=0).to(tl.uint32)
    for i in tl.static_range(1, SIZE):
        word |= tl.load(bytes_ptr + i, mask=mask, other=0).to(tl.uint32) << 8 * i
    return word


@triton.jit
def dequantized(
    base_ptr: tl.tensor, row: tl.tensor, mask: tl.tensor, column: tl.tensor, DIM: tl.constexpr, BITS: tl.constexpr
) -> Any:
    """Rows in a format of `reference.quantized`. A row may start at any byte, so its header is read byte by byte."""
    row_ptr = base_ptr + row * (DIM * BITS // 8 + (8 if BITS == 8 else 4))
    codes = tl.load(row_ptr + column // (8 // BITS), mask=mask & (column < DIM), other=0).to(tl.int32)
    header_ptr = row_ptr + DIM * BITS // 8
    if BITS == 8:
        scale = _little_endian(header_ptr, mask, 4).to(tl.float32, bitcast=True)
        bias = _little_endian(header_ptr + 4, mask, 4).to(tl.float32, bitcast=True)
    else:
        scale = _little_endian(header_ptr, mask, 2).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        bias = _little_endian(header_ptr + 2, mask, 2).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return ((codes >> column % (8 // BITS) * BITS) & (2**BITS - 1)).to(tl.float32) * scale + bias
