"""The fused backward pass and optimizer. A program takes a tile of runs, a run being every use of one row.

The sorted keys are cut into blocks at fixed places. Blocks that one hot row fills are summed beforehand, in
parallel, and the row's owner adds those sums in order. No gradient is added atomically, so results repeat.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..call.counters import SEED, STEP
from ..call.descriptors import descriptors_of, salts_of
from ..call.members import by_member, member_stride
from ..call.operands import Operands, end_to_end
from ..call.rows import FROZEN, RowFormat
from ..call.undo import UndoLog
from . import packed, rule
from .launch import block_dim, launch, loads_for, rows_per_tile
from .lookup import lookup
from .packed import FIRST_ROW, TABLE, described
from .sort import sort_ids

_BLOCK = tl.constexpr(128)
_STEP, _SEED, _FROZEN = tl.constexpr(STEP), tl.constexpr(SEED), tl.constexpr(FROZEN)
_VARYING = [*packed.VARYING, "sort_stride", "grads_stride", "total_rows", "runs", "where_stride", "hyper_stride"]


@triton.jit
def _sum_grads(
    sources: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
    column: tl.tensor,
    DIM: tl.constexpr,
    IDS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    HAS_MAX: tl.constexpr,
) -> Any:
    """For each range of sorted keys, the sum of their gradients."""
    order_ptr, bag_at_ptr, weight_at_ptr, bag_scale_ptr, grads_ptr, winners_ptr = sources
    total = tl.zeros([low.shape[0], IDS, column.shape[2]], grads_ptr.dtype.element_ty)
    longest, done = tl.max(high - low), 0
    while done < longest:
        at = low + done + tl.arange(0, IDS)[None, :, None]
        position = tl.load(order_ptr + at, mask=at < high, other=0)
        bag = tl.load(bag_at_ptr + position, mask=at < high, other=0).to(tl.int64)
        scale = tl.load(bag_scale_ptr + bag, mask=at < high, other=0.0)
        if WEIGHTED:
            scale *= tl.load(weight_at_ptr + position, mask=at < high, other=0.0)
        mask = (at < high) & (column < DIM)
        grad = tl.load(grads_ptr + bag * DIM + column, mask=mask, other=0.0)
        if HAS_MAX:
            winner = tl.load(winners_ptr + bag * DIM + column, mask=mask, other=-1)
            grad = tl.where((winner < 0) | (winner == position), grad, 0.0)
        total += grad * scale
        done += IDS
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _sources_of(
    sources: tl.tuple,
    member: tl.tensor,
    sort: tl.tensor,
    length: tl.tensor,
    bags: tl.tensor,
    grads_stride: tl.tensor,
    DIM: tl.constexpr,
) -> Any:
    order_ptr, bag_at_ptr, weight_at_ptr, bag_scale_ptr, grads_ptr, winners_ptr = sources
    return (
        order_ptr + sort * length,
        bag_at_ptr + sort * length,
        weight_at_ptr + sort * length,
        bag_scale_ptr + sort * bags,
        grads_ptr + member * grads_stride * DIM,
        winners_ptr + member * bags * DIM,
    )


@triton.jit(do_not_specialize=_VARYING)
def _hot_blocks_kernel(
    keys_ptr: tl.tensor,
    sources: tl.tuple,
    sort_stride: tl.tensor,
    length: tl.tensor,
    bags: tl.tensor,
    grads_stride: tl.tensor,
    total_rows: tl.tensor,
    sums_ptr: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCKS: tl.constexpr,
    IDS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    HAS_MAX: tl.constexpr,
) -> None:
    blocks = length // _BLOCK
    tiles = tl.cdiv(blocks, BLOCKS)
    member = (tl.program_id(0) // tiles).to(tl.int64)
    block = (tl.program_id(0) % tiles * BLOCKS + tl.arange(0, BLOCKS))[:, None, None]
    column, sort = tl.arange(0, BLOCK_DIM)[None, None, :], member * sort_stride
    first_ptr = keys_ptr + sort * length + block * _BLOCK
    key = tl.load(first_ptr, mask=block < blocks, other=0)
    hot = (
        (block < blocks) & (key < total_rows) & (key == tl.load(first_ptr + (_BLOCK - 1), mask=block < blocks, other=0))
    )
    mine = _sources_of(sources, member, sort, length, bags, grads_stride, DIM)
    total = _sum_grads(mine, block * _BLOCK, (block + hot.to(tl.int32)) * _BLOCK, column, DIM, IDS, WEIGHTED, HAS_MAX)
    tl.store(sums_ptr + (member * blocks + block) * DIM + column, total, mask=hot & (column < DIM))


@triton.jit
def _sum_blocks(
    sums_ptr: tl.tensor, low: tl.tensor, high: tl.tensor, column: tl.tensor, DIM: tl.constexpr, IDS: tl.constexpr
) -> Any:
    total = tl.zeros([low.shape[0], 1, column.shape[2]], tl.float64)
    longest, done = tl.max(high - low), 0
    while done < longest:
        block = (low + done + tl.arange(0, IDS)[None, :, None]).to(tl.int64)
        sums = tl.load(sums_ptr + block * DIM + column, mask=(block < high) & (column < DIM), other=0.0)
        total += tl.sum(sums, 1, keep_dims=True).to(tl.float64)
        done += IDS
    return total.to(sums_ptr.dtype.element_ty)


@triton.jit
def _narrowed(value: tl.tensor, like_ptr: tl.tensor) -> Any:
    """Rounded to nearest. For bfloat16 that is done on the bits, because Triton's interpreter truncates."""
    if like_ptr.dtype.element_ty == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        value = tl.where(value != value, float("nan"), nearest)
    return value.to(like_ptr.dtype.element_ty)


@triton.jit(do_not_specialize=[*_VARYING, "counters_stride"])
def _apply_kernel(
    keys_ptr: tl.tensor,
    sources: tl.tuple,
    sort_stride: tl.tensor,
    length: tl.tensor,
    bags: tl.tensor,
    grads_stride: tl.tensor,
    total_rows: tl.tensor,
    sums_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    runs: tl.tensor,
    bag_feature_ptr: tl.tensor,
    descriptors_ptr: tl.tensor,
    tables: tl.tensor,
    uniforms_ptr: tl.tensor,
    hyper_ptr: tl.tensor,
    hyper_stride: tl.tensor,
    counters_ptr: tl.tensor,
    counters_stride: tl.tensor,
    salts_ptr: tl.tensor,
    where_ptr: tl.tensor,
    where_stride: tl.tensor,
    buffers: tl.tuple,
    strides: tl.tuple,
    log_rows_ptr: tl.tensor,
    logs: tl.tuple,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    RUNS: tl.constexpr,
    IDS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    HAS_MAX: tl.constexpr,
    WIDE: tl.constexpr,
    RULE: tl.constexpr,
    UNIFORMS: tl.constexpr,
    HYPER_COUNT: tl.constexpr,
    BY_POSITION: tl.constexpr,
) -> None:
    tiles = tl.cdiv(runs, RUNS)
    member = (tl.program_id(0) // tiles).to(tl.int64)
    run = (tl.program_id(0) % tiles * RUNS + tl.arange(0, RUNS))[:, None, None]
    column, sort = tl.arange(0, BLOCK_DIM)[None, None, :], member * sort_stride
    low = tl.load(starts_ptr + sort * (runs + 1) + run, mask=run < runs, other=length)
    row = tl.load(keys_ptr + sort * length + low, mask=low < length, other=total_rows).to(tl.int64)
    active = row < total_rows
    if where_ptr is not None:
        active &= tl.load(where_ptr + member * where_stride) != 0
    if tl.max(active.to(tl.int32)) > 0:
        mine = _sources_of(sources, member, sort, length, bags, grads_stride, DIM)
        position = tl.load(mine[0] + low, mask=active, other=0)
        bag = tl.load(mine[1] + position, mask=active, other=0)
        feature = tl.load(bag_feature_ptr + sort * bags + bag, mask=active, other=0)
        table = described(descriptors_ptr, feature, TABLE)
        active &= tl.load(hyper_ptr + member * hyper_stride + table * HYPER_COUNT + _FROZEN) == 0
        high = tl.where(active, tl.load(starts_ptr + sort * (runs + 1) + run + 1, mask=active, other=0), low)
        target = position if BY_POSITION else row
        stored = packed.load_rows(buffers, strides, member, target, active, column, DIM, WIDE)

        first_block, end_block = (low + _BLOCK - 1) // _BLOCK, high // _BLOCK
        hot = first_block < end_block
        grad = _sum_grads(mine, low, tl.where(hot, first_block * _BLOCK, high), column, DIM, IDS, WEIGHTED, HAS_MAX)
        if tl.max(hot.to(tl.int32)) > 0:
            grad += _sum_blocks(sums_ptr + member * (length // _BLOCK) * DIM, first_block, end_block, column, DIM, IDS)
            grad += _sum_grads(mine, tl.where(hot, end_block * _BLOCK, high), high, column, DIM, IDS, WEIGHTED, HAS_MAX)

        # The compiler drops the noise unless the rule reads it.
        seed = tl.load(counters_ptr + member * counters_stride + _SEED)
        step = tl.load(counters_ptr + member * counters_stride + _STEP) + 1
        zero = tl.zeros([1, 1, 1], tl.uint32)
        key = rule.absorb(
            rule.absorb(rule.absorb(rule.absorb(zero, seed >> 32), seed), step), tl.load(salts_ptr + 2 * table)
        )
        local_row = row - described(descriptors_ptr, feature, FIRST_ROW)
        key = rule.absorb(key, tl.load(salts_ptr + 2 * table + 1) + local_row)
        noise = (rule.mix(key ^ rule.absorb(zero, column)) >> 8).to(grad.dtype) * 2.0**-24
        inputs = packed.widened(stored, sums_ptr) + (grad, (high - low).to(grad.dtype), noise)  # noqa: RUF005
        results = rule.run(RULE, inputs, uniforms_ptr + (member * tables + table) * UNIFORMS, column < DIM)

        if BY_POSITION:
            tl.store(log_rows_ptr + member * length + position, local_row, mask=active)
        elif log_rows_ptr is not None:
            tl.store(log_rows_ptr + member * runs + run, member * total_rows + row, mask=active)
            for i in tl.static_range(len(WIDE)):
                saved_ptr, saved_mask = packed.row_pointers(logs[i], member * runs + run, active, column, DIM, WIDE[i])
                tl.store(saved_ptr, stored[i], mask=saved_mask)
        # Several warps read a row's one-column slot, and one of them writes it.
        tl.debug_barrier()
        for i in tl.static_range(len(WIDE)):
            pointers, mask = packed.row_pointers(buffers[i], member * strides[i] + target, active, column, DIM, WIDE[i])
            tl.store(pointers, _narrowed(results[i], buffers[i]), mask=mask)


class CudaUpdate:
    """One group's update. Making it sorts the ids and writes nothing but the faults in `counters`."""

    def __init__(
        self, call: Operands, members: tuple[int, ...], grads: Sequence[Tensor], where: Tensor | None, counters: Tensor
    ) -> None:
        group, count, length = call.group, math.prod(members), call.ids.shape[-1]
        dim, grad = group.rows.dim, end_to_end(grads, members)
        bags = grad.shape[-2]
        winners = grad.new_empty((count, bags if group.has_max else 0, dim), dtype=torch.int32)
        if group.has_max:
            lookup(call, members, winners)
        # The buffers are left out: holding them would keep the caller from taking them over.
        self.call, self.members = call._replace(buffers=()), members
        self.where = None if where is None else by_member(where, members)
        self.sorted = ids = sort_ids(call, members, bags, counters)
        self.runs = ids.starts.shape[-1] - 1
        self.capacity = count * self.runs
        self.lines = group.rows.lines
        self.logs_rows_once = False
        blocks = length // _BLOCK.value
        self.summing = (
            *(ids.keys, (ids.order, ids.bag_at, ids.weight_at, ids.bag_scale, grad, winners), int(len(ids.keys) > 1)),
            *(
                length,
                bags,
                member_stride(grad, members) // dim,
                group.total_rows,
                grad.new_empty((count, blocks, dim)),
            ),
        )
        self.options: dict[str, Any] = {
            "DIM": dim,
            "BLOCK_DIM": block_dim(dim),
            "WEIGHTED": call.weights.shape[-1] > 0,
            "HAS_MAX": group.has_max,
        }
        in_flight = rows_per_tile(dim, loads_for(group, 8))
        lanes = min(in_flight, _BLOCK.value)
        tile = in_flight // lanes
        programs = count * triton.cdiv(blocks, tile)
        launch(_hot_blocks_kernel, programs, grad.device, dim, *self.summing, **self.options, BLOCKS=tile, IDS=lanes)

    def apply(self, buffers: Sequence[Tensor], log: UndoLog | None) -> None:
        """Updates `buffers`, which are contiguous with one copy for each member, in place."""
        saved = None if log is None else tuple(log.saved(i) for i in range(len(buffers)))
        self._run(self.call.group.rows, buffers, None if log is None else log.blank_rows(), saved, by_position=False)

    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        self._run(summary, [sums], rows, None, by_position=True)

    def _run(self, rows: RowFormat, buffers: Sequence[Tensor], numbers: Any, saved: Any, *, by_position: bool) -> None:
        group, members, _, counters, hyper, ids, _ = self.call
        uniforms, device = rule.uniforms(rows.rule, self.call, members), ids.device
        assert rows.rule is not None
        # Just enough rows that each thread loads 16 bytes of them. The registers left go to their gradients.
        tile = min(rows_per_tile(rows.dim, 2 if rows.stored_dtype.itemsize == 2 else 1), 32)
        lanes = max(rows_per_tile(rows.dim, loads_for(group, 4)) // tile, 1)
        launch(
            *(_apply_kernel, math.prod(members) * triton.cdiv(self.runs, tile), device, rows.dim),
            *(*self.summing, self.sorted.starts, self.runs, self.sorted.bag_feature),
            *(descriptors_of(group, device), len(group.tables), uniforms),
            *(
                hyper,
                member_stride(hyper, members),
                counters,
                member_stride(counters, members),
                salts_of(group, device),
            ),
            *((None, 0) if self.where is None else (self.where, member_stride(self.where, members))),
            *packed.buffer_arguments(buffers, members),
            *(numbers, saved),
            **self.options,
            RUNS=tile,
            IDS=lanes,
            WIDE=rows.wide,
            RULE=rule.constants(rows.rule.body, rows.dim, len(buffers)),
            UNIFORMS=uniforms.shape[-1],
            HYPER_COUNT=group.hyper_count,
            BY_POSITION=by_position,
        )
