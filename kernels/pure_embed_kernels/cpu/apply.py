"""The fused backward pass and optimizer. Threads claim ranges of the sorted keys.

The keys of a table are cut into blocks at fixed places. The blocks that one hot row fills are summed each on its own,
and the row's owner adds those sums in order. So the result does not depend on which threads made the sums.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import int32, int64, uint8

from ..call.counters import SEED, STEP
from ..call.descriptors import FIRST_ID, FIRST_ROW, ROWS, SALT, TABLE, TABLE_WIDTH
from ..call.header import OUTPUTS, VALUES
from ..call.keying import INDEX_LINE
from ..call.rows import RowFormat
from . import packed
from .arguments import Call, buffers_after, call_at, claim, own_at
from .intrinsics import Pointer, atomic_add, fence, pointer, stack_words, unpack
from .launch import called_once, inline
from .lookup import SUM_BLOCK, lookahead
from .noise import row_key, table_key
from .row_ops import row_ops
from .sort import (
    ENTRY_BYTES,
    UpdateArguments,
    blocks_in,
    fills_block,
    first_gradient,
    gradient_step,
    is_frozen,
    needs_entries,
    row_of,
    table_end,
)

_TASK_KEYS = 4096
_LEAST_KEYS = 1024
_GRADS_AHEAD = 12  # rows
_START_WORDS = _TASK_KEYS // 2 + 1
_INDEX_WIDTH = INDEX_LINE.width


class Gradients(NamedTuple):
    """Where the gradients of one member's table are."""

    entries: int  # 0 if keys hold the number of a row of the gradient
    base: int
    step: int  # bytes from one row of the gradient to the next
    read_once: int  # whether bags are short, so that most reads would miss the cache
    end: int  # of the table's keys


@inline
def _run_end(keys: Pointer, low: int, high: int, row: int) -> int:
    """The first position in `[low, high)` of a row after `row`."""
    while low < high:
        middle = (low + high) // 2
        if row_of(keys[middle]) <= row:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def _reserve_log(own: UpdateArguments, keys: Pointer, starts: Pointer, runs: int, first_number: int) -> int:
    """The first of as many entries of the log as these runs need."""
    if not own.log_filled:
        return 0
    needed = runs
    if own.logged_rows:
        for run in range(runs):
            needed -= pointer(own.logged_rows, uint8)[first_number + row_of(keys[starts[run]])]
    return atomic_add(own.log_filled, needed)


@inline
def _is_new_to_log(own: UpdateArguments, number: int) -> bool:
    """Marks the row as logged. One thread owns each row, so that needs no atomic operation."""
    if not own.logged_rows:
        return True
    was_logged = pointer(own.logged_rows, uint8)[number]
    pointer(own.logged_rows, uint8)[number] = 1
    return not was_logged


def apply_rule(rows: RowFormat, by_position: bool) -> Any:
    """With `by_position`, the result for a row goes to the position where its run starts, and so does its number."""
    ops, ahead = row_ops(rows), lookahead(rows, 8 << 10)
    real_bytes = rows.compute_dtype.itemsize
    scale_at, entry_reals = 8 // real_bytes, ENTRY_BYTES // real_bytes

    @inline
    def gradient_of(key: int, grads: Gradients) -> tuple[int, float]:
        entry = key & 0xFFFFFFFF
        if not grads.entries:
            return grads.base + entry * grads.step, ops.real(1)
        scale = pointer(grads.entries, ops.real)[entry_reals * entry + scale_at]
        return grads.base + pointer(grads.entries, int64)[2 * entry], scale

    @inline
    def sum_grads(total: Pointer, keys: Pointer, low: int, high: int, grads: Gradients) -> None:
        ops.fill(total, 0)
        for at in range(low, high):
            if grads.read_once:
                ops.prefetch_from(gradient_of(keys[min(at + _GRADS_AHEAD, grads.end - 1)], grads)[0])
            address, scale = gradient_of(keys[at], grads)
            ops.add_from(total, address, scale)

    @inline
    def sum_long_run(
        total: Pointer, keys: Pointer, start: int, low: int, high: int, grads: Gradients, sums: int
    ) -> None:
        partial, exact = ops.new_sum(), ops.new_total()
        ops.clear_total(exact)
        while low < high:
            stop = min(high, low + SUM_BLOCK - (low - start) % SUM_BLOCK)
            if sums and stop - low == SUM_BLOCK:
                ops.fill(partial, 0)
                ops.add_from(partial, sums + low // SUM_BLOCK * ops.row_bytes, 1)
            else:
                sum_grads(partial, keys, low, stop, grads)
            ops.carry(exact, partial)
            low = stop
        ops.settle(total, exact)

    @inline
    def visit(call: Call, own: UpdateArguments, member: int, first: int, last: int, low: int, high: int) -> None:
        """Handles the rows, or hot blocks, that begin in `[low, high)`, of the table of features `[first, last)`."""
        sort, table_rows = 0 if own.sorts == 1 else member, packed.described(call, first, ROWS)
        start, end = packed.header(call, sort, first, VALUES), packed.header(call, sort, last, VALUES)
        keys = pointer(own.keys + 8 * sort * call.length, int64)
        bags = packed.header(call, sort, last, OUTPUTS) - packed.header(call, sort, first, OUTPUTS)
        entries, base = 0, first_gradient(call, own, sort, first, real_bytes)
        if needs_entries(call, sort, first, last):
            entries, base = own.entries + sort * own.entries_stride, 0
        grads = Gradients(
            entries=entries,
            base=base + member * own.grads_stride,
            step=gradient_step(call, own),
            read_once=int64(end - start < 4 * bags),
            end=end,
        )
        sums = own.block_sums + member * (call.length // SUM_BLOCK) * ops.row_bytes if own.block_sums else 0
        if own.only_hot_blocks:
            for at in blocks_in(start, end, low, high):
                if fills_block(keys, at, table_rows):
                    block_sum = ops.new_sum()
                    sum_grads(block_sum, keys, at, at + SUM_BLOCK, grads)
                    ops.store_to(sums + at // SUM_BLOCK * ops.row_bytes, block_sum, 1)
            return

        starts, runs = pointer(stack_words(_START_WORDS), int32), 0
        previous = row_of(keys[low - 1]) if low > start else -1
        for at in range(low, high):
            starts[runs] = at
            runs += row_of(keys[at]) != previous
            previous = row_of(keys[at])
        if runs and previous == table_rows:
            runs -= 1
        else:
            starts[runs] = _run_end(keys, high, end, previous)

        table, first_row = packed.described(call, first, TABLE), packed.described(call, first, FIRST_ROW)
        buffers, logs = ops.addresses(buffers_after(call, own), member), ops.log_addresses(buffers_after(call, own), 0)
        for run in range(min(ahead, runs)):
            ops.prefetch(buffers, first_row + row_of(keys[starts[run]]))
        step, seed = packed.counter_of(call, member, STEP) + 1, packed.counter_of(call, member, SEED)
        uniforms = ops.rule_uniforms(packed.hyper_of(call, member, table), step)
        descriptor = pointer(own.tables + 8 * table * TABLE_WIDTH, int64)
        key = table_key(seed, step, descriptor[SALT])
        first_id = descriptor[FIRST_ID]
        first_number = member * own.total_rows + first_row
        logged = _reserve_log(own, keys, starts, runs, first_number)
        for run in range(runs):
            ops.prefetch(buffers, first_row + row_of(keys[starts[min(run + ahead, runs - 1)]]))
            if not grads.read_once:
                ops.prefetch_from(gradient_of(keys[starts[min(run + _GRADS_AHEAD // 2, runs - 1)]], grads)[0])
            run_start, run_end, total = int64(starts[run]), int64(starts[run + 1]), ops.new_sum()
            row = row_of(keys[run_start])
            if run_end - run_start < SUM_BLOCK:
                sum_grads(total, keys, run_start, run_end, grads)
            else:
                sum_long_run(total, keys, start, run_start, run_end, grads, sums)
            if by_position:
                pointer(own.log_rows, int64)[member * call.length + run_start] = row
                ops.apply_rule(buffers, run_start, uniforms, total, run_end - run_start, 0)
                continue
            if own.log_rows and _is_new_to_log(own, first_number + row):
                ops.save(logs, logged, buffers, first_row + row)
                pointer(own.log_rows, int64)[logged] = first_number + row
                logged += 1
            # The compiler drops this, with its load, unless the rule reads the noise.
            row_id = first_id + row
            if own.key_index:
                row_id = pointer(own.key_index, int64)[_INDEX_WIDTH * (first_number + row)]
            ops.apply_rule(buffers, first_row + row, uniforms, total, run_end - run_start, row_key(key, row_id))
            ops.stamp(buffers, first_row + row, step)

    @called_once
    def visit_member(call: Call, own: UpdateArguments, member: int, low: int, high: int) -> None:
        last = 0
        while last < call.features:
            first, last = last, table_end(call, last)
            begin = max(low, packed.header(call, member, first, VALUES))
            stop = min(high, packed.header(call, member, last, VALUES))
            if begin < stop and not is_frozen(call, member, packed.described(call, first, TABLE)):
                for at in range(begin, stop, _TASK_KEYS):
                    visit(call, own, member, first, last, at, min(at + _TASK_KEYS, stop))

    @called_once
    def body(address: int) -> None:
        call, own = call_at(address), unpack(own_at(address), UpdateArguments)
        total = call.members * call.length
        # A key of a new row costs ten times one of a repeated row, and those of hot blocks next to nothing.
        claimants = 1 if call.threads == 1 else call.threads * (16 if own.block_sums else 2)
        while True:
            low, high = claim(call.status, claimants, total, _LEAST_KEYS)
            if low >= high:
                break
            for member in range(low // call.length, (high - 1) // call.length + 1):
                if not own.where or pointer(own.where + member * own.where_stride, uint8)[0]:
                    visit_member(call, own, member, low - member * call.length, high - member * call.length)
        fence()

    return body
