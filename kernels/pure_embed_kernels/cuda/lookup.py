"""Pooled lookup. A program takes a tile of bags by ids by columns."""

import math

import torch
import triton
import triton.language as tl

from ..call.operands import Operands
from . import packed, rule
from .launch import bag_tile, block_dim, launch, loads_for, rows_per_tile
from .packed import FIRST_ROW, MAX, OUTPUTS, POOLING, TABLE, described

# Each lane adds this many terms, and then carries them over: longer float32 sums drift.
_CARRY_EVERY = tl.constexpr(256)


@triton.jit(do_not_specialize=packed.VARYING)
def _pool_kernel(
    ids_ptr: tl.tensor,
    ids_stride: tl.tensor,
    length: tl.tensor,
    weights_ptr: tl.tensor,
    weights_stride: tl.tensor,
    weights_length: tl.tensor,
    descriptors_ptr: tl.tensor,
    features: tl.tensor,
    bags: tl.tensor,
    buffers: tl.tuple,
    strides: tl.tuple,
    uniforms_ptr: tl.tensor,
    tables: tl.tensor,
    out_ptr: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BAGS: tl.constexpr,
    IDS: tl.constexpr,
    WIDE: tl.constexpr,
    BITS: tl.constexpr,
    READ: tl.constexpr,
    UNIFORMS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    HAS_MAX: tl.constexpr,
    WINNERS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(bags, BAGS)
    member = (tl.program_id(0) // tiles).to(tl.int64)
    bag = (tl.program_id(0) % tiles * BAGS + tl.arange(0, BAGS))[:, None, None]
    lane, column = tl.arange(0, IDS)[None, :, None], tl.arange(0, BLOCK_DIM)[None, None, :]
    ids_ptr += member * ids_stride
    weights_ptr += member * weights_stride
    feature = packed.owner(ids_ptr, features, OUTPUTS, bag)
    low, high = packed.bag_range(ids_ptr, length, descriptors_ptr, feature, bag, bag < bags)
    first_row = described(descriptors_ptr, feature, FIRST_ROW)
    uniforms_ptr += (member * tables + described(descriptors_ptr, feature, TABLE)) * UNIFORMS

    total = tl.zeros([BAGS, 1, BLOCK_DIM], weights_ptr.dtype.element_ty)
    count = tl.zeros([BAGS, IDS, 1], tl.int32)
    peak = tl.full([BAGS, IDS, BLOCK_DIM], -float("inf"), total.dtype)
    peak_at = tl.zeros([BAGS, IDS, BLOCK_DIM], tl.int32) + length
    longest, done = tl.max(high - low), 0
    while done < longest:
        partial = tl.zeros([BAGS, IDS, BLOCK_DIM], total.dtype)
        stop = tl.minimum(done + _CARRY_EVERY * IDS, longest)
        while done < stop:
            at = low + done + lane
            value, usable, _ = packed.read_ids(ids_ptr, descriptors_ptr, feature, at, high)
            if BITS:
                stored = (
                    packed.dequantized(buffers[0], member * strides[0] + first_row + value, usable, column, DIM, BITS),
                )
            else:
                stored = packed.load_rows(buffers, strides, member, first_row + value, usable, column, DIM, WIDE)
            row = stored[0].to(total.dtype)
            if READ is not None:
                row = tl.where(
                    usable, rule.run(READ, packed.widened(stored, weights_ptr), uniforms_ptr, column < DIM)[0], 0.0
                )
            if HAS_MAX:
                wins = usable & ((peak_at == length) | (row > peak) | ((row != row) & (peak == peak)))
                peak, peak_at = tl.where(wins, row, peak), tl.where(wins, at, peak_at)
            if WEIGHTED:
                row *= packed.read_weights(ids_ptr, weights_ptr, weights_length, feature, at, usable)
            partial += row
            count += usable.to(tl.int32)
            done += IDS
        total += tl.sum(partial, 1, keep_dims=True)

    size = tl.sum(count, 1, keep_dims=True).to(total.dtype)
    result = total / packed.divisor(descriptors_ptr, feature, size)
    if HAS_MAX:
        is_max, top = described(descriptors_ptr, feature, POOLING) == MAX, rule.peak_along(peak, 1)
        if WINNERS:
            first = tl.min(tl.where((peak == top) | (peak != peak), peak_at, length), 1, keep_dims=True)
            result = tl.where(is_max, first, -1)
        else:
            result = tl.where(is_max & (size > 0), top, result)
    tl.store(out_ptr + (member * bags + bag) * DIM + column, result, mask=(bag < bags) & (column < DIM))


def lookup(call: Operands, members: tuple[int, ...], out: torch.Tensor) -> None:
    """Fills `out` with pooled rows or, if it is int32, with the position of each maximum (-1 for other poolings)."""
    rows, bags = call.group.rows, out.shape[-2]
    tile, uniforms = (
        bag_tile(rows_per_tile(rows.dim, loads_for(call.group, 8)), bags, call.ids.shape[-1]),
        rule.uniforms(rows.read, call, members),
    )
    wide = rows.wide if rows.read else rows.wide[:1]
    launch(
        *(_pool_kernel, math.prod(members) * triton.cdiv(bags, tile["BAGS"]), out.device, rows.dim),
        *packed.id_arguments(call, members, bags),
        *packed.buffer_arguments(call.buffers[: len(wide)], members),
        *(uniforms, len(call.group.tables), out),
        **tile,
        DIM=rows.dim,
        BLOCK_DIM=block_dim(rows.dim),
        WIDE=wide,
        BITS=rows.bits,
        READ=rows.read and rule.constants(rows.read.body, rows.dim, len(wide)),
        UNIFORMS=uniforms.shape[-1],
        WEIGHTED=call.weights.shape[-1] > 0,
        HAS_MAX=call.group.has_max,
        WINNERS=out.dtype == torch.int32,
    )
