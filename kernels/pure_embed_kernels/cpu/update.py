"""The fused backward pass and optimizer. A task is a range of one member's sorted keys.

The keys of a table are cut into blocks at fixed places. A block that one hot row fills is summed beforehand, by any
thread, and the row's owner adds those sums in order. So the result does not depend on the number of threads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numba import int32, int64, uint8
from torch import Tensor

from .. import layout as L
from .. import noise
from ..layout import Group, Rows
from ..memory import CPU, scratch
from ..operands import Operands, by_member, joined
from ..undo import UndoLog
from . import packed
from .intrinsics import atomic_add, fence, pointer, stack_words, unpack
from .launch import Kernel, inline, kernel, thread_count
from .lookup import SUM_BLOCK, lookahead, run_over_bags, share_max_gradient
from .packed import DISTINCT, HOT, LOGGED, SPLIT, Arguments, strided, words
from .row_ops import row_ops
from .sort import BUCKETS, ENTRY_BYTES, is_frozen, row_of, sort_ids, table_end

_TASK_KEYS = 4096
_GRADS_AHEAD = 6  # rows
_START_WORDS = _TASK_KEYS // 2 + 1
_SPLIT_FROM = 8192  # ids; the extra launches of a split sort cost about as much as sorting so many

_mix = inline(noise.mix)


class Applying(NamedTuple):
    only_hot_blocks: int
    shared: int  # whether members share one sort
    keys: int
    entries: int
    entries_stride: int
    grads_stride: int
    block_sums: int
    where: int
    where_stride: int
    salts: int
    log_rows: int  # 0 for no log
    logs: int  # pairs of an address and 0
    total_rows: int


@inline
def _absorb(key: int, word: int) -> int:
    return _mix(((key + noise.GOLDEN) ^ word) & noise.MASK)


@inline
def _run_end(keys: Any, low: int, high: int, row: int) -> int:
    """The first position in `[low, high)` of a row after `row`."""
    while low < high:
        middle = (low + high) // 2
        if row_of(keys[middle]) <= row:
            low = middle + 1
        else:
            high = middle
    return low


def apply_rule(rows: Rows, by_position: bool) -> Any:
    """With `by_position`, the result for a row goes to the position where its run starts, and so does its number."""
    ops, ahead = row_ops(rows), lookahead(rows)
    scale_at, entry_reals = 64 // ops.real.bitwidth, 8 * ENTRY_BYTES // ops.real.bitwidth

    @inline
    def add_grads(total: Any, keys: Any, low: int, high: int, entries: int, shift: int) -> None:
        addresses, scales = pointer(entries, int64), pointer(entries, ops.real)
        for at in range(low, high):
            entry = keys[at] & 0xFFFFFFFF
            ops.add_from(total, addresses[2 * entry] + shift, scales[entry_reals * entry + scale_at])

    @inline
    def sum_long_run(
        total: Any, keys: Any, start: int, low: int, high: int, entries: int, shift: int, sums: int
    ) -> None:
        partial, exact = ops.new_sum(), ops.new_total()
        ops.fill(partial, 0)
        ops.clear_total(exact)
        while low < high:
            stop = min(high, low + SUM_BLOCK - (low - start) % SUM_BLOCK)
            if stop - low == SUM_BLOCK:
                ops.add_from(partial, sums + low // SUM_BLOCK * ops.row_bytes, 1)
            else:
                add_grads(partial, keys, low, stop, entries, shift)
            ops.carry(exact, partial)
            low = stop
        ops.settle(total, exact)

    @inline
    def visit(call: Any, own: Any, member: int, first: int, start: int, end: int, low: int, high: int) -> None:
        """Handles the rows, or hot blocks, that begin in `[low, high)`, of a table with keys `[start, end)`."""
        sort = 0 if own.shared else member
        keys, entries = pointer(own.keys + 8 * sort * call.length, int64), own.entries + sort * own.entries_stride
        shift, table_rows = member * own.grads_stride, packed.described(call, first, L.ROWS)
        sums = own.block_sums + member * (call.length // SUM_BLOCK) * ops.row_bytes
        if own.only_hot_blocks:
            for at in range(low + (start - low) % SUM_BLOCK, min(high, end - SUM_BLOCK + 1), SUM_BLOCK):
                if row_of(keys[at]) == row_of(keys[at + SUM_BLOCK - 1]) < table_rows:
                    block_sum = ops.new_sum()
                    ops.fill(block_sum, 0)
                    add_grads(block_sum, keys, at, at + SUM_BLOCK, entries, shift)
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

        table, first_row = packed.described(call, first, L.TABLE), packed.described(call, first, L.FIRST_ROW)
        buffers, logs = ops.addresses(call.buffers, member), ops.addresses(own.logs, 0)
        for run in range(min(ahead, runs)):
            ops.prefetch(buffers, first_row + row_of(keys[starts[run]]))
        step, seed = packed.counter_of(call, member, L.STEP) + 1, packed.counter_of(call, member, L.SEED)
        uniforms = ops.rule_uniforms(packed.hyper_of(call, member, table), step)
        key = _absorb(_absorb(_absorb(_absorb(0, seed >> 32), seed), step), pointer(own.salts, int64)[2 * table])
        first_id = pointer(own.salts, int64)[2 * table + 1]
        logged = atomic_add(call.status + 8 * LOGGED, runs)
        for run in range(runs):
            ops.prefetch(buffers, first_row + row_of(keys[starts[min(run + ahead, runs - 1)]]))
            entry = keys[starts[min(run + _GRADS_AHEAD, runs - 1)]] & 0xFFFFFFFF
            ops.prefetch_from(pointer(entries, int64)[2 * entry] + shift)
            run_start, run_end, total = int64(starts[run]), int64(starts[run + 1]), ops.new_sum()
            row = row_of(keys[run_start])
            if run_end - run_start < SUM_BLOCK:
                ops.fill(total, 0)
                add_grads(total, keys, run_start, run_end, entries, shift)
            else:
                sum_long_run(total, keys, start, run_start, run_end, entries, shift, sums)
            if by_position:
                pointer(own.log_rows, int64)[member * call.length + run_start] = row
                ops.apply_rule(buffers, run_start, uniforms, total, run_end - run_start, 0)
                continue
            if own.log_rows:
                ops.save(logs, logged + run, buffers, first_row + row)
                pointer(own.log_rows, int64)[logged + run] = member * own.total_rows + first_row + row
            ops.apply_rule(buffers, first_row + row, uniforms, total, run_end - run_start, _absorb(key, first_id + row))

    @inline
    def body(address: int) -> None:
        call = packed.arguments(address)
        own = unpack(call.own, Applying)
        tasks = -(-call.length // _TASK_KEYS)
        while True:
            ticket = atomic_add(call.status, 1)
            if ticket >= call.members * tasks:
                break
            member, low = ticket // tasks, ticket % tasks * _TASK_KEYS
            if own.where and not pointer(own.where + member * own.where_stride, uint8)[0]:
                continue
            first = 0
            while first < call.features:
                last = table_end(call, first)
                start, end = packed.header(call, member, first, L.VALUES), packed.header(call, member, last, L.VALUES)
                begin, stop = max(start, low), min(end, low + _TASK_KEYS)
                if begin < stop and not is_frozen(call, member, packed.described(call, first, L.TABLE)):
                    visit(call, own, member, first, start, end, begin, stop)
                first = last
        fence()

    return body


@functools.cache
def _kernels(group: Group) -> tuple[Kernel, Kernel]:
    return kernel(sort_ids, group.rows.dtype == "float64"), kernel(apply_rule, group.rows._replace(read=None), False)


class Update:
    """One group's update. Making it checks and sorts the ids and writes nothing but the faults in `counters`."""

    def __init__(
        self, call: Operands, members: tuple[int, ...], grads: Sequence[Tensor], where: Tensor | None, counters: Tensor
    ) -> None:
        group, ids, weights = call.group, call.ids, call.weights
        sort, self.kernel = _kernels(group)
        count, length, sizes = math.prod(members), ids.shape[-1], [grad.shape[-2] for grad in grads]
        bags, row_bytes = sum(sizes), group.rows.dim * weights.itemsize
        # The buffers are left out: holding them would keep the caller from taking them over.
        self.arguments = arguments = Arguments(Operands(group, (), *call[2:]), members, bags)
        self.threads = thread_count(count * length)

        if members or group.has_max:
            self.grads = [joined(grads, members, length if group.has_max else 0)]
            at, grads_stride = strided(self.grads[0], members)
            places = []
            for size in sizes:
                places += [at, size]
                at += size * row_bytes
            if group.has_max:
                sharing = kernel(share_max_gradient, group.rows._replace(rule=None))
                run_over_bags(sharing, Arguments(call, members, bags), self.grads[0])
        else:
            self.grads, at, grads_stride = [grad.contiguous() for grad in grads], 0, 0
            places = 2 * sizes
            places[::2], places[1::2] = map(Tensor.data_ptr, self.grads), sizes

        sorts = count if members and (ids.shape[0] > 1 or weights.shape[0] > 1) else 1
        pieces = thread_count(sorts * length)
        split_above = max(_SPLIT_FROM, 3 * sorts * length // (4 * pieces)) if pieces > 1 else length
        entries_stride = ENTRY_BYTES * (bags + (length if weights.shape[-1] or group.has_max else 0))
        key_bytes, sum_bytes = 8 * sorts * length, count * (length // SUM_BLOCK) * row_bytes
        histogram_bytes = 4 * BUCKETS * pieces * sorts * (length // split_above + 1) if pieces > 1 else 0
        self.memory = scratch(2 * key_bytes + sorts * entries_stride + histogram_bytes + sum_bytes)
        keys = self.memory.data_ptr()
        entries = keys + 2 * key_bytes
        histograms = entries + sorts * entries_stride
        self.places, places_at = words(places)
        sorting = (
            *(pieces, split_above, sorts, places_at, at, row_bytes, keys, keys + key_bytes),
            *(entries, entries_stride, histograms, counters.data_ptr(), 8 * counters.shape[-1]),
        )
        arguments.run(sort, pieces, (0, *sorting))
        for phase in range(1, arguments.status[SPLIT]):
            arguments.run(sort, pieces, (phase, *sorting))

        self.capacity = arguments.status[DISTINCT] * (count // sorts)
        self.where = None if where is None else by_member(where, members)
        self.applying = (
            *(sorts == 1, keys, entries, entries_stride, grads_stride, histograms + histogram_bytes),
            *((0, 0) if self.where is None else strided(self.where, members)),
            group.salts(CPU).data_ptr(),
        )

    def apply(self, buffers: Sequence[Tensor], log: UndoLog | None) -> None:
        """Updates `buffers`, which are contiguous with one copy for each member, in place."""
        log_at = 0 if log is None else log.block.data_ptr()
        starts = [0] * len(buffers) if log is None else log.starts[1:-1]
        self._run(self.kernel, buffers, log_at, starts)

    def sum_rows(self, summary: Rows, rows: Tensor, sums: Tensor) -> None:
        self._run(kernel(apply_rule, summary, True), [sums], rows.data_ptr(), [0])

    def _run(self, rule: Kernel, buffers: Sequence[Tensor], log_at: int, starts: Sequence[int]) -> None:
        arguments, members = self.arguments, self.arguments.members
        buffers = [by_member(buffer, members) for buffer in buffers] if members else buffers
        self.logs, logs = words([word for start in starts for word in (log_at + start, 0)])
        own = (*self.applying, log_at, logs, arguments.call.group.total_rows)
        if arguments.status[HOT]:
            arguments.run(rule, self.threads, (1, *own), buffers)
        arguments.run(rule, self.threads, (0, *own), buffers)
