"""How kernels read and write stored rows.

A tile has the columns on its last axis. A value that belongs to a whole row is loaded without that axis, which is added
afterwards. Otherwise Triton would repeat the load for each column of a thread.
"""

import triton
import triton.language as tl


@triton.jit
def by_row(x: tl.tensor) -> tl.tensor:
    """Returns `x` with a last axis of size 1, so that it broadcasts over the columns."""
    return tl.expand_dims(x, len(x.shape))


@triton.jit
def load_row(
    base_ptr: tl.tensor, row: tl.tensor, mask: tl.tensor, column: tl.tensor, DIM: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    """Returns rows of a buffer, and zeros outside `mask`. `row` must be int64."""
    if WIDE:
        value = tl.load(base_ptr + by_row(row) * DIM + column, mask=by_row(mask) & (column < DIM), other=0.0)
    else:
        value = by_row(tl.load(base_ptr + row, mask=mask, other=0.0))
    return value


@triton.jit
def store_row(
    base_ptr: tl.tensor,
    row: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    DIM: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    if WIDE:
        tl.store(base_ptr + by_row(row) * DIM + column, value, mask=by_row(mask) & (column < DIM))
    else:
        tl.store(base_ptr + by_row(row), value, mask=by_row(mask))


@triton.jit
def widened(rows: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    result: tl.tuple = ()
    for i in tl.static_range(len(rows)):
        result = result + (rows[i].to(DTYPE),)  # noqa: RUF005  (Triton has no starred tuples)
    return result


@triton.jit
def narrowed(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds `value` to the nearest `DTYPE`. For bfloat16 it works on the bits, as Triton's interpreter truncates."""
    if tl.bfloat16 == DTYPE:
        bits = value.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        value = tl.where(value != value, float("nan"), nearest)
    return value.to(DTYPE)


@triton.jit
def _little_endian(bytes_ptr: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    word = tl.load(bytes_ptr, mask=mask, other=0).to(tl.uint32)
    for i in tl.static_range(1, SIZE):
        word |= tl.load(bytes_ptr + i, mask=mask, other=0).to(tl.uint32) << 8 * i
    return word


@triton.jit
def dequantized(
    base_ptr: tl.tensor, row: tl.tensor, mask: tl.tensor, column: tl.tensor, DIM: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Returns rows that are stored in a format of `reference.quantized`.

    A row may start at any byte, so its scale and bias are read byte by byte.
    """
    row_ptr = base_ptr + row * (DIM * BITS // 8 + (8 if BITS == 8 else 4))
    codes = tl.load(by_row(row_ptr) + column // (8 // BITS), mask=by_row(mask) & (column < DIM), other=0).to(tl.int32)
    header_ptr = row_ptr + DIM * BITS // 8
    if BITS == 8:
        scale = _little_endian(header_ptr, mask, 4).to(tl.float32, bitcast=True)
        bias = _little_endian(header_ptr + 4, mask, 4).to(tl.float32, bitcast=True)
    else:
        scale = _little_endian(header_ptr, mask, 2).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        bias = _little_endian(header_ptr + 2, mask, 2).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return ((codes >> column % (8 // BITS) * BITS) & (2**BITS - 1)).to(tl.float32) * by_row(scale) + by_row(bias)
