"""The last kernel of an update. For a tile of runs at a time, it sums gradients, logs rows and applies the rule."""

import torch
import triton
import triton.language as tl

from ..call import descriptors
from ..call.counters import SEED, STEP
from ..call.key_index import INDEX_ROW
from ..call.layout import Group, kept_with_group
from ..call.row_format import FROZEN, RowFormat
from . import gradients, rule, stored_rows, tiles
from .gradients import KEYS_A_BLOCK, GradientSource
from .launch import Launcher, aligned_pointer_to, device_kernel, pointer_to
from .runs import KEY_BITS

_STEP = tl.constexpr(STEP)
_SEED = tl.constexpr(SEED)
_FROZEN = tl.constexpr(FROZEN)
_SALT = tl.constexpr(descriptors.SALT)
_FIRST_ID = tl.constexpr(descriptors.FIRST_ID)
_TABLE_START = tl.constexpr(descriptors.TABLE_START)
_INDEX_WIDTH = tl.constexpr(INDEX_ROW.width)
_TABLE_WIDTH = tl.constexpr(descriptors.TABLE_WIDTH)

# The lanes of a tile wait for its longest run, so runs of more keys than this are summed by all lanes together.
_SHORT_RUN = tl.constexpr(8)


@triton.jit
def _sum_long_run(
    source: GradientSource,
    block_sums_ptr: tl.tensor,
    member: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    column: tl.tensor,
    LANES: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Returns a run's gradient: the sums of its whole blocks, plus the keys before those, plus the keys after them."""
    first_block = tl.cdiv(low, KEYS_A_BLOCK)
    end_block = tl.maximum(high // KEYS_A_BLOCK, first_block)
    exact = tl.zeros(column.shape, tl.float64)
    block = first_block
    while block < end_block:
        lane_block = block + tl.arange(0, LANES)
        sums = stored_rows.load_row(
            block_sums_ptr, lane_block.to(tl.int64), lane_block < end_block, column, FORMAT.dim, True
        )
        exact += tl.sum(sums, 0, keep_dims=True).to(tl.float64)
        block += LANES
    total = exact.to(block_sums_ptr.dtype.element_ty)
    skipped = (end_block - first_block) * KEYS_A_BLOCK
    while low < high - skipped:
        sorted_index = low + tl.arange(0, LANES)
        sorted_index += tl.where(sorted_index >= first_block * KEYS_A_BLOCK, skipped, 0)
        grads = gradients.load_gradients(source, member, sorted_index, sorted_index < high, column, FORMAT, True)
        total += tl.sum(grads, 0, keep_dims=True)
        low += LANES
    return total


@triton.jit
def _sum_long_runs(
    source: GradientSource,
    block_sums_ptr: tl.tensor,
    member: tl.tensor,
    low: tl.tensor,
    size: tl.tensor,
    column: tl.tensor,
    LANES: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Returns the gradients of a tile's long runs, which it sums one after another, and zeros for the short runs."""
    total = tl.zeros([low.shape[0], column.shape[1]], source.grads_ptr.dtype.element_ty)
    waiting = tl.where(size > _SHORT_RUN, low, -1)
    run_low = tl.max(waiting)
    while run_low >= 0:
        chosen = waiting == run_low
        run_high = run_low + tl.max(tl.where(chosen, size, 0))
        run_member = member if len(member.shape) == 0 else tl.max(tl.where(chosen, member, 0))
        run_sum = _sum_long_run(source, block_sums_ptr, run_member, run_low, run_high, column, LANES, FORMAT)
        total = tl.where(stored_rows.by_row(chosen), run_sum, total)
        waiting = tl.where(chosen, -1, waiting)
        run_low = tl.max(waiting)
    return total


@triton.jit
def _add_short_runs(
    total: tl.tensor,
    source: GradientSource,
    member: tl.tensor,
    low: tl.tensor,
    size: tl.tensor,
    column: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Adds the gradients of a tile's short runs to `total`, one key of every run at a time."""
    short_size = tl.where(size <= _SHORT_RUN, size, 0)
    longest = tl.max(short_size)
    done = 0
    while done < longest:
        total += gradients.load_gradients(source, member, low + done, done < short_size, column, FORMAT, True)
        done += 1
    return total


@device_kernel(aligned=("grads_ptr", "block_sums", "winners", "buffers", "logs"))
def apply_kernel(
    order_ptr: tl.tensor,
    length: tl.int32,
    bags: tl.int32,
    sorts: tl.int32,
    copies: tl.int32,
    total_rows: tl.int64,
    grads_ptr: tl.tensor,
    grads_stride: tl.int64,
    tally_ptr: tl.tensor,
    bag_at: tl.int64,
    winners: tl.int64,
    sorted_grad: tl.int64,
    sorted_scale: tl.int64,
    run_row: tl.int64,
    run_span: tl.int64,
    block_sums: tl.int64,
    uniforms: tl.int64,
    tables_ptr: tl.tensor,
    tables: tl.int32,
    hyper_ptr: tl.tensor,
    hyper_stride: tl.int64,
    counters_ptr: tl.tensor,
    counters_stride: tl.int64,
    where_ptr: tl.tensor,
    where_stride: tl.int64,
    buffers: tl.tuple,
    index: tl.int64,  # the address of a keyed group's index
    log_rows: tl.int64,
    logs: tl.tuple,  # where each buffer's rows start in the undo log. Empty if there is no log
    host_count: tl.int64,  # an address in the host's memory, for the number of entries in the log
    host_count_tag: tl.int64,
    BLOCK_DIM: tl.constexpr,
    RUNS: tl.constexpr,
    LANES: tl.constexpr,
    FORMAT: tl.constexpr,
    WIDE: tl.constexpr,
    RULE: tl.constexpr,
    UNIFORMS: tl.constexpr,
    HYPER_COUNT: tl.constexpr,
    STACKED: tl.constexpr,
    HAS_WHERE: tl.constexpr,
    TRANSLATED: tl.constexpr,
    BY_POSITION: tl.constexpr,  # store a row's result, and its number, at the position where its run starts
) -> None:
    real: tl.constexpr = grads_ptr.dtype.element_ty
    source = GradientSource(
        grads_ptr=grads_ptr,
        grads_stride=grads_stride,
        offset_ptr=pointer_to(sorted_grad, tl.int64),
        scale_ptr=pointer_to(sorted_scale, real),
        order_ptr=order_ptr,
        bag_at_ptr=pointer_to(bag_at, tl.int32),
        bag_scale_ptr=pointer_to(sorted_scale, real),
        winners_ptr=aligned_pointer_to(winners, tl.int32),
        length=length,
        bags=bags,
    )
    runs = tl.load(tally_ptr)
    if len(logs) > 0:  # noqa: SIM102  (one condition is for the compiler, and one for the device)
        if tl.program_id(0) == 0:
            tl.store(tally_ptr + 1, copies * runs)
            tl.store(pointer_to(host_count, tl.int64), host_count_tag | (copies * runs))

    # Only the device knows the number of runs, so the programs share out however many there are.
    programs = tl.num_programs(0) // copies if STACKED else tl.num_programs(0)
    copy = (tl.program_id(0) // programs).to(tl.int64) if STACKED else tl.zeros([], tl.int64)
    first = (tl.program_id(0) % programs if STACKED else tl.program_id(0)) * RUNS
    column = tl.arange(0, BLOCK_DIM)[None, :]
    block_sums_ptr = aligned_pointer_to(block_sums, real) + copy * (sorts * length // KEYS_A_BLOCK) * FORMAT.dim
    # Hoisting invariant code out of this loop would take more registers than the saved instructions are worth.
    for start in tl.range(first, runs.to(tl.int32), programs * RUNS, disable_licm=True):
        run = start + tl.arange(0, RUNS)
        exists = run < runs.to(tl.int32)
        span = tl.load(pointer_to(run_span, tl.int64) + run, mask=exists, other=0)
        low = span.to(tl.int32)
        size = (span >> 32).to(tl.int32) - low
        member = copy + tl.load(order_ptr + low, mask=exists, other=0) // length if STACKED else copy
        # Long runs come before the rows are loaded, as the two together would take too many registers.
        grad = _sum_long_runs(source, block_sums_ptr, member, low, size, column, LANES, FORMAT)

        table_and_key = tl.load(pointer_to(run_row, tl.int64) + run, mask=exists, other=0)
        table = (table_and_key >> KEY_BITS).to(tl.int32)
        key = table_and_key & (2**KEY_BITS - 1)
        row = copy * total_rows + key
        if BY_POSITION:
            row = copy * length + tl.load(order_ptr + low, mask=exists, other=0)
        old: tl.tuple = ()
        for i in tl.static_range(len(WIDE)):
            old = old + (stored_rows.load_row(buffers[i], row, exists, column, FORMAT.dim, WIDE[i]),)  # noqa: RUF005
        grad = _add_short_runs(grad, source, member, low, size, column, FORMAT)

        # The compiler drops the noise unless the rule reads it.
        table_ptr = tables_ptr + table * _TABLE_WIDTH
        table_row = (key % total_rows if STACKED else key) - tl.load(table_ptr + _TABLE_START)
        if TRANSLATED:
            row_id = tl.load(pointer_to(index, tl.int64) + row * _INDEX_WIDTH, mask=exists, other=0)
        else:
            row_id = tl.load(table_ptr + _FIRST_ID) + table_row
        seed = tl.load(counters_ptr + member * counters_stride + _SEED)
        step = tl.load(counters_ptr + member * counters_stride + _STEP) + 1
        noise = rule.row_noise(seed, step, tl.load(table_ptr + _SALT), row_id, column).to(real) * 2.0**-24
        inputs = stored_rows.widened(old, real) + (grad, stored_rows.by_row(size).to(real), noise)  # noqa: RUF005
        uniforms_ptr = pointer_to(uniforms, real) + (member * tables + table) * UNIFORMS
        new = rule.run(RULE, inputs, uniforms_ptr, column < FORMAT.dim)

        # A table that is frozen for every member of its sort has no runs.
        active = exists
        if STACKED:
            active &= tl.load(hyper_ptr + member * hyper_stride + table * HYPER_COUNT + _FROZEN) == 0
        if HAS_WHERE:
            active &= tl.load(where_ptr + member * where_stride) != 0
        if BY_POSITION:
            tl.store(pointer_to(log_rows, tl.int64) + row, table_row, mask=active)
        if len(logs) > 0:
            entry = copy * runs + run
            tl.store(pointer_to(log_rows, tl.int64) + entry, tl.where(active, row, -1), mask=exists)
            for i in tl.static_range(len(WIDE)):
                log_ptr = aligned_pointer_to(logs[i], buffers[i].dtype.element_ty)
                stored_rows.store_row(log_ptr, entry, old[i], active, column, FORMAT.dim, WIDE[i])
        # Several warps read a row's one-column slot, and one of them writes it.
        tl.debug_barrier()
        for i in tl.static_range(len(WIDE)):
            if i < len(new):
                value = stored_rows.narrowed(new[i], buffers[i].dtype.element_ty)
                stored_rows.store_row(buffers[i], row, value, active, column, FORMAT.dim, WIDE[i])
            else:
                tl.store(buffers[i] + row, step, mask=active)  # the step at which the row was last updated


@kept_with_group
def apply_launcher(
    group: Group,
    device: torch.device,
    _stream: int,
    *,
    summary: RowFormat | None,
    weighted: bool,
    stacked: bool,
    has_where: bool,
    has_log: bool,  # which the kernel reads from the length of a tuple
) -> Launcher:
    rows = summary or group.rows
    assert rows.rule is not None
    return Launcher(
        apply_kernel,
        device,
        tiles.warps_for(rows.dim),
        RUNS=tiles.runs_in_a_tile(group.rows),
        WIDE=rows.wide,
        RULE=rule.constants(rows.rule.body, rows.dim, len(rows.buffers)),
        UNIFORMS=len(rows.rule.prelude.outputs),
        HYPER_COUNT=group.hyper_count,
        STACKED=stacked,
        HAS_WHERE=has_where,
        TRANSLATED=group.is_translated and summary is None,
        BY_POSITION=summary is not None,
        **gradients.summing_constants(group, weighted),
    )
