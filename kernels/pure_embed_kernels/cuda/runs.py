"""The kernel that follows an update's sort. It lists the *runs*, and sums the blocks that one hot row fills.

A run is all the sorted keys of one row. Programs reserve their entries in the list by an atomic addition, so its order
varies, but no result depends on that. A run is packed into two 64-bit words, because with wide rows each load costs a
whole sector of memory. One word has its table above its key, and the other its end above its start.
"""

import torch
import triton
import triton.language as tl

from ..call.layout import Group, kept_with_group
from . import gradients, tiles
from .gradients import KEYS_A_BLOCK, GradientSource
from .launch import Launcher, aligned_pointer_to, device_kernel, pointer_to

SORTED_A_PROGRAM = 128
KEY_BITS = tl.constexpr(44)  # no device has the memory for more rows
_PROBES = tl.constexpr(32)


@triton.jit
def _end_of_run(keys_ptr: tl.tensor, key_count: tl.tensor, low: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Returns the index after the last occurrence of `key`, given an index `low` that holds it."""
    span = key_count - low
    while span > 1:
        span = tl.cdiv(span, _PROBES)
        probe = low.to(tl.int64) + tl.arange(0, _PROBES) * span
        holds = tl.load(keys_ptr + probe, mask=probe < key_count, other=-1) == key
        low += (tl.sum(holds.to(tl.int32)) - 1) * span
    return low + 1


@triton.jit
def _sum_block(
    source: GradientSource,
    member: tl.tensor,
    low: tl.tensor,
    column: tl.tensor,
    LANES: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(column.shape, source.grads_ptr.dtype.element_ty)
    high = low + KEYS_A_BLOCK
    while low < high:  # a `for` would be unrolled whole, and take every register
        sorted_index = low + tl.arange(0, LANES)
        grads = gradients.load_gradients(source, member, sorted_index, sorted_index < high, column, FORMAT, False)
        total += tl.sum(grads, 0, keep_dims=True)
        low += LANES
    return total


@device_kernel(aligned=("grads_ptr", "block_sums", "winners"))
def runs_kernel(
    keys_ptr: tl.tensor,
    order_ptr: tl.tensor,
    length: tl.int32,
    bags: tl.int32,
    sorts: tl.int32,
    copies: tl.int32,
    total_rows: tl.int64,
    grads_ptr: tl.tensor,
    grads_stride: tl.int64,
    tally_ptr: tl.tensor,
    grad_at: tl.int64,
    table_at: tl.int64,
    bag_at: tl.int64,
    weight_at: tl.int64,
    bag_scale: tl.int64,
    winners: tl.int64,
    sorted_grad: tl.int64,
    sorted_scale: tl.int64,
    run_row: tl.int64,
    run_span: tl.int64,
    block_sums: tl.int64,
    BLOCK: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    LANES: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    real: tl.constexpr = grads_ptr.dtype.element_ty
    source = GradientSource(
        grads_ptr=grads_ptr,
        grads_stride=grads_stride,
        offset_ptr=pointer_to(grad_at, tl.int64),
        scale_ptr=pointer_to(weight_at, real),
        order_ptr=order_ptr,
        bag_at_ptr=pointer_to(bag_at, tl.int32),
        bag_scale_ptr=pointer_to(bag_scale, real),
        winners_ptr=aligned_pointer_to(winners, tl.int32),
        length=length,
        bags=bags,
    )
    key_count = sorts * length
    no_row = (sorts * total_rows).to(keys_ptr.dtype.element_ty)
    programs = tl.cdiv(key_count, BLOCK)
    copy = (tl.program_id(0) // programs).to(tl.int64)
    first = tl.program_id(0) % programs * BLOCK

    if copy == 0:
        sorted_index = first + tl.arange(0, BLOCK)
        key = tl.load(keys_ptr + sorted_index, mask=sorted_index < key_count, other=no_row)
        usable = key != no_row
        starts_run = usable & (
            key != tl.load(keys_ptr + sorted_index - 1, mask=usable & (sorted_index > 0), other=no_row)
        )
        ends_run = usable & (
            key != tl.load(keys_ptr + sorted_index + 1, mask=sorted_index + 1 < key_count, other=no_row)
        )
        position = tl.load(order_ptr + sorted_index, mask=usable, other=0)
        offset = tl.load(source.offset_ptr + position, mask=usable, other=0)
        tl.store(pointer_to(sorted_grad, tl.int64) + sorted_index, offset, mask=usable)
        if FORMAT.weighted or FORMAT.divides:
            scale = gradients.scale_at(source, position, usable, FORMAT)
            tl.store(pointer_to(sorted_scale, real) + sorted_index, scale, mask=usable)

        new_runs = tl.sum(starts_run.to(tl.int32))
        if new_runs > 0:
            earlier_runs = tl.atomic_add(tally_ptr, new_runs.to(tl.int64), sem="relaxed")
            run = earlier_runs + tl.cumsum(starts_run.to(tl.int32), 0) - 1
            table = tl.load(pointer_to(table_at, tl.int32) + position, mask=starts_run, other=0)
            tl.store(pointer_to(run_row, tl.int64) + run, table.to(tl.int64) << KEY_BITS | key, mask=starts_run)
            span_ptr = pointer_to(run_span, tl.int32)
            tl.store(span_ptr + 2 * run, sorted_index, mask=starts_run)
            tl.store(span_ptr + 2 * run + 1, sorted_index + 1, mask=ends_run & (run >= earlier_runs))
            if first + BLOCK < key_count:
                last_key = tl.load(keys_ptr + first + BLOCK - 1)
                if (last_key != no_row) & (last_key == tl.load(keys_ptr + first + BLOCK)):
                    end = _end_of_run(keys_ptr, key_count, first + BLOCK, last_key)
                    tl.store(span_ptr + 2 * (earlier_runs + new_runs) - 1, end)

    column = tl.arange(0, BLOCK_DIM)[None, :]
    low = first
    while low + KEYS_A_BLOCK <= tl.minimum(first + BLOCK, key_count):
        block_key = tl.load(keys_ptr + low)
        if (block_key != no_row) & (block_key == tl.load(keys_ptr + low + KEYS_A_BLOCK - 1)):
            member = copy + block_key // total_rows
            grad = _sum_block(source, member, low, column, LANES, FORMAT)
            block = copy * (key_count // KEYS_A_BLOCK) + low // KEYS_A_BLOCK
            tl.store(aligned_pointer_to(block_sums, real) + block * FORMAT.dim + column, grad, mask=column < FORMAT.dim)
        low += KEYS_A_BLOCK


@kept_with_group
def runs_launcher(
    group: Group, device: torch.device, _stream: int, *, key_dtype: torch.dtype, weighted: bool
) -> Launcher:
    """Returns the launcher of `runs_kernel`. `key_dtype` only keys the cache, as the kernel reads it from a pointer."""
    constants = gradients.summing_constants(group, weighted)
    return Launcher(runs_kernel, device, tiles.warps_for(group.rows.dim), BLOCK=SORTED_A_PROGRAM, **constants)
