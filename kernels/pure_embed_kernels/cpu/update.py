"""The fused backward pass and optimizer, and the code that launches it.

Threads claim ranges of the keys that `sort.py` has sorted. A *run* is all the keys of one row. The keys of a table are
cut into blocks at fixed positions. Each block that one hot row fills is summed separately, and the thread that updates
the row adds those sums in order. So the result does not depend on which threads made the sums.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from ctypes import addressof, byref
from typing import NamedTuple

import torch
from numba import int32, int64, uint8
from torch import Tensor

from ..call.counters import SEED, STEP
from ..call.descriptors import FIRST_ID, FIRST_ROW, ROWS, SALT, TABLE, TABLE_WIDTH, table_descriptors
from ..call.header import VALUES
from ..call.key_index import INDEX_ROW
from ..call.layout import Group, kept_with_group
from ..call.operands import Operands, bags_in, end_to_end, feature_gradients
from ..call.row_format import RowFormat
from ..call.undo_log import History, UndoLog
from ..call.vmap_axes import Members, by_member
from ..memory.allocation import CPU, scratch_allocator
from ..memory.placement import folders_used, place_of
from . import read_ids
from .arguments import (
    ADDRESSES,
    CLAIMED_BY_RULE,
    STRIDES,
    Block,
    Call,
    Template,
    address_of,
    arguments_at,
    buffers_after,
    call_at,
    claim,
    refuse,
    stride_in_bytes,
    words,
)
from .drivers import Body, inline
from .intrinsics import Pointer, atomic_add, fence, pointer, stack_words, unpack
from .launch import Kernel, Launch, kernel, thread_count
from .lookup import SUM_BLOCK, OverBags, lookahead, share_max_gradient
from .pages import fetch_pages
from .random_bits import row_key, table_key
from .row_ops import RowBounds, row_ops
from .sort import (
    BUCKETS,
    ENTRY_BYTES,
    UpdateArguments,
    blocks_in,
    entry_of,
    fills_block,
    first_gradient,
    gradient_step,
    is_frozen,
    needs_entries,
    row_of,
    sort_ids,
    table_end,
)

_TASK_KEYS = 4096
_LEAST_KEYS = 1024
_ROW_BYTES_AHEAD, _GRAD_BYTES_AHEAD = 2 << 10, 3 << 10
_LEAST_AHEAD, _MOST_ROWS_AHEAD, _MOST_GRADS_AHEAD = 8, 16, 32
_START_WORDS = _TASK_KEYS // 2 + 1
_INDEX_WIDTH = INDEX_ROW.width
_SPLIT_FROM = 8192  # The extra launches of a split sort cost about as much as sorting this many ids.
# A row with more than 1 / _HOT_SHARE of a thread's keys is summed by all threads, in a launch before the rule's.
_HOT_SHARE = 4


class TableGradients(NamedTuple):
    """Where the gradients of one member's table are."""

    has_entries: bool  # if not, each key holds the number of a row of the gradient
    entries: int
    base: int
    step: int  # bytes from one row of the gradient to the next
    end: int  # the position after the table's last key


@inline
def _run_end(keys: Pointer, low: int, high: int, row: int) -> int:
    """Returns the first position in `[low, high)` whose row comes after `row`."""
    while low < high:
        middle = (low + high) // 2
        if row_of(keys[middle]) <= row:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def _reserve_log(args: UpdateArguments, keys: Pointer, starts: Pointer, runs: int, first_number: int) -> int:
    """Reserves the entries of the undo log that these runs need, and returns the first."""
    if not args.has_log:
        return 0
    needed = runs
    if args.logs_rows_once:
        for run in range(runs):
            needed -= pointer(args.logged_rows, uint8)[first_number + row_of(keys[starts[run]])]
    return atomic_add(args.log_filled, needed)


@inline
def _is_new_to_log(args: UpdateArguments, number: int) -> bool:
    """Marks a row as logged, and returns whether it is new. A row has one thread, so this needs no atomics."""
    if not args.logs_rows_once:
        return True
    was_logged = pointer(args.logged_rows, uint8)[number]
    pointer(args.logged_rows, uint8)[number] = 1
    return not was_logged


def apply_rule(bounds: RowBounds, by_position: bool) -> Body:
    """Sums the gradients of each run, logs its row and applies the rule.

    With `by_position`, a row's result and its number are instead written at the position where its run starts.
    """
    ops = row_ops(bounds)
    real_bytes = ops.real_bytes
    scale_at, entry_reals = 8 // real_bytes, ENTRY_BYTES // real_bytes

    @inline
    def sum_grads(total: Pointer, keys: Pointer, low: int, high: int, grads: TableGradients) -> None:
        grads_ahead = lookahead(ops.row_bytes(), _GRAD_BYTES_AHEAD, _LEAST_AHEAD, _MOST_GRADS_AHEAD)
        ops.fill(total, 0)
        if not grads.has_entries:
            for position in range(low, high):
                # The scratch memory goes on past the last key, and a prefetch of any address is harmless.
                ops.prefetch_from(grads.base + entry_of(keys[position + grads_ahead]) * grads.step)
                ops.add_from(total, grads.base + entry_of(keys[position]) * grads.step, 1)
            return
        addresses, scales = pointer(grads.entries, int64), pointer(grads.entries, ops.real)
        for position in range(low, high):
            ops.prefetch_from(grads.base + addresses[2 * entry_of(keys[min(position + grads_ahead, grads.end - 1)])])
            entry = entry_of(keys[position])
            ops.add_from(total, grads.base + addresses[2 * entry], scales[entry_reals * entry + scale_at])

    @inline
    def sum_long_run(
        args: UpdateArguments,
        total: Pointer,
        keys: Pointer,
        start: int,
        low: int,
        high: int,
        grads: TableGradients,
        sums: int,
    ) -> None:
        partial, exact = ops.new_sum(), ops.new_total()
        ops.clear_total(exact)
        while low < high:
            stop = min(high, low + SUM_BLOCK - (low - start) % SUM_BLOCK)
            if args.has_block_sums and stop - low == SUM_BLOCK:
                ops.fill(partial, 0)
                ops.add_from(partial, sums + low // SUM_BLOCK * ops.row_bytes(), 1)
            else:
                sum_grads(partial, keys, low, stop, grads)
            ops.carry(exact, partial)
            low = stop
        ops.round_total(total, exact)

    @inline
    def visit(call: Call, args: UpdateArguments, member: int, first: int, last: int, low: int, high: int) -> None:
        """Handles the rows, or hot blocks, that begin in `[low, high)`, of the table of features `[first, last)`."""
        sort, table_rows = 0 if args.sorts == 1 else member, read_ids.descriptor(call, first, ROWS)
        start, end = read_ids.header(call, sort, first, VALUES), read_ids.header(call, sort, last, VALUES)
        keys = pointer(args.keys + 8 * sort * call.length, int64)
        has_entries = needs_entries(call, sort, first, last)
        base = 0 if has_entries else first_gradient(call, args, sort, first, real_bytes)
        grads = TableGradients(
            has_entries=has_entries,
            entries=args.keys + args.entries_at + sort * args.entries_stride,
            base=base + member * args.grads_stride,
            step=gradient_step(call, args),
            end=end,
        )
        sums = args.keys + args.block_sums_at + member * (call.length // SUM_BLOCK) * ops.row_bytes()
        if args.only_hot_blocks:
            for position in blocks_in(start, end, low, high):
                if fills_block(keys, position, table_rows):
                    block_sum = ops.new_sum()
                    sum_grads(block_sum, keys, position, position + SUM_BLOCK, grads)
                    ops.store_to(sums + position // SUM_BLOCK * ops.row_bytes(), block_sum, 1)
            return

        starts, runs = pointer(stack_words(_START_WORDS), int32), 0
        previous = row_of(keys[low - 1]) if low > start else -1
        for position in range(low, high):
            starts[runs] = position
            runs += row_of(keys[position]) != previous
            previous = row_of(keys[position])
        if runs and previous == table_rows:
            runs -= 1
        else:
            starts[runs] = _run_end(keys, high, end, previous)

        table, first_row = read_ids.descriptor(call, first, TABLE), read_ids.descriptor(call, first, FIRST_ROW)
        buffers = ops.addresses(buffers_after(call, args), member)
        logs = ops.log_addresses(args.log_rows, args.log_capacity)
        ahead = lookahead(ops.stored_bytes(), _ROW_BYTES_AHEAD, _LEAST_AHEAD, _MOST_ROWS_AHEAD)
        for run in range(min(ahead, runs)):
            ops.prefetch(buffers, first_row + row_of(keys[starts[run]]))
        step, seed = read_ids.counter_of(call, member, STEP) + 1, read_ids.counter_of(call, member, SEED)
        uniforms = ops.new_uniforms()
        ops.write_rule_uniforms(uniforms, read_ids.hyper_of(call, member, table), step)
        descriptor = pointer(args.tables + 8 * table * TABLE_WIDTH, int64)
        key = table_key(seed, step, descriptor[SALT])
        first_id = descriptor[FIRST_ID]
        first_number = member * args.total_rows + first_row
        logged = _reserve_log(args, keys, starts, runs, first_number)
        for run in range(runs):
            ops.prefetch(buffers, first_row + row_of(keys[starts[min(run + ahead, runs - 1)]]))
            run_start, run_end, total = int64(starts[run]), int64(starts[run + 1]), ops.new_sum()
            row = row_of(keys[run_start])
            if run_end - run_start < SUM_BLOCK:
                sum_grads(total, keys, run_start, run_end, grads)
            else:
                sum_long_run(args, total, keys, start, run_start, run_end, grads, sums)
            if by_position:
                pointer(args.log_rows, int64)[member * call.length + run_start] = row
                ops.apply_rule(buffers, run_start, uniforms, total, run_end - run_start, 0)
                continue
            if args.has_log and _is_new_to_log(args, first_number + row):
                ops.save(logs, logged, buffers, first_row + row)
                pointer(args.log_rows, int64)[logged] = first_number + row
                logged += 1
            # The compiler drops this, with its load, unless the rule reads the noise.
            row_id = first_id + row
            if args.is_keyed:
                row_id = pointer(args.key_index, int64)[_INDEX_WIDTH * (first_number + row)]
            ops.apply_rule(buffers, first_row + row, uniforms, total, run_end - run_start, row_key(key, row_id))
            ops.stamp(buffers, first_row + row, step)

    @inline
    def visit_member(call: Call, args: UpdateArguments, member: int, low: int, high: int) -> None:
        last = 0
        while last < call.features:
            first, last = last, table_end(call, last)
            begin = max(low, read_ids.header(call, member, first, VALUES))
            stop = min(high, read_ids.header(call, member, last, VALUES))
            if begin < stop and not is_frozen(call, member, read_ids.descriptor(call, first, TABLE)):
                for position in range(begin, stop, _TASK_KEYS):
                    visit(call, args, member, first, last, position, min(position + _TASK_KEYS, stop))

    def body(address: int) -> None:
        call, args = call_at(address), unpack(arguments_at(address), UpdateArguments)
        total = call.members * call.length
        # A key of a new row costs ten times one of a repeated row, and those of hot blocks next to nothing.
        claimants = 1 if args.rule_threads == 1 else args.rule_threads * (16 if args.has_block_sums else 2)
        while True:
            low, high = claim(call.status + 8 * CLAIMED_BY_RULE, claimants, total, _LEAST_KEYS)
            if low >= high:
                break
            for member in range(low // call.length, (high - 1) // call.length + 1):
                if not args.has_where or pointer(args.where + member * args.where_stride, uint8)[0]:
                    visit_member(call, args, member, low - member * call.length, high - member * call.length)
        fence()

    return body


@kept_with_group
def _rule_kernel(group: Group) -> Kernel:
    return kernel(apply_rule, False, rows=dataclasses.replace(group.rows, read=None))


class UpdateTemplate(Template):
    """The template of an update. It also divides the scratch memory, and puts each array's offset in the block."""

    def __init__(self, like: Operands, bags: int, grads: int) -> None:
        super().__init__(like, bags, UpdateArguments._fields, kernel_tensors=3, grads=grads)
        group = like.group
        block = self.block
        block.row_bytes = group.rows.dim * group.rows.compute_dtype.itemsize
        block.new_counters_stride = 8 * like.counters.shape[-1]
        block.tables = table_descriptors(group).on(CPU).data_ptr()
        block.total_rows = group.total_rows
        block.is_keyed = group.is_translated
        block.grad_addresses = type(block).each_grad.offset if grads > 1 else 0
        if group.has_max:
            block.joined_bytes = 0  # such gradients are laid end to end first

        shares_ids = not like.members or max(len(like.ids), len(like.weights)) <= 1
        block.sorts = 1 if shares_ids else block.members
        block.rule_threads = block.threads
        self.sort_threads = thread_count(block.sorts * block.length)
        block.split_above = block.length
        histogram_bytes = 0
        if self.sort_threads > 1:
            # A table with more than three quarters of a thread's share would leave the other threads waiting.
            block.split_above = max(_SPLIT_FROM, 3 * block.sorts * block.length // (4 * self.sort_threads))
            split_tables = block.sorts * (block.length // block.split_above + 1)
            histogram_bytes = 4 * BUCKETS * self.sort_threads * split_tables

        has_entry_for_each_id = block.weights_length or group.has_max
        block.entries_stride = ENTRY_BYTES * (block.bags + (block.length if has_entry_for_each_id else 0))
        key_bytes = 8 * block.sorts * block.length
        block.spare_at = key_bytes
        block.entries_at = block.spare_at + max(key_bytes, 8 * _MOST_GRADS_AHEAD)
        block.histograms_at = block.entries_at + block.sorts * block.entries_stride
        block.block_sums_at = block.histograms_at + histogram_bytes
        self.scratch_bytes = block.block_sums_at + block.members * (block.length // SUM_BLOCK) * block.row_bytes
        self.new_scratch = scratch_allocator(self.scratch_bytes)
        self.copies = block.members // block.sorts
        # The buffers that are written have a copy for each member, whatever those of `like` have.
        block.buffers[STRIDES] = [group.total_rows * row_layout.size for row_layout in group.rows.row_layouts]
        block.threads = self.sort_threads
        self.sort = kernel(sort_ids, group.rows.compute_dtype == torch.float64)
        self.launch = self.sort.launcher(self.sort_threads)
        self.rule = _rule_kernel(group)
        self.group = group

    @functools.cached_property
    def apply(self) -> Launch:
        return self.rule.launcher(self.block.rule_threads)


def _share_member_stride(grads: Sequence[Tensor], members: Members) -> bool:
    """Returns whether one stride leads from a member's gradients to the next member's, for all features."""
    if not members:
        return True
    are_laid_out = all(by_member(grad, members) is grad for grad in grads)
    return are_laid_out and len({stride_in_bytes(grad, members) for grad in grads}) == 1


class CpuUpdater:
    """Checks and sorts the ids of calls like `like`, and returns a `CpuUpdate` that can then apply the rule."""

    def __init__(self, like: Operands, grads: Sequence[Tensor]) -> None:
        self.group = like.group
        self.members = like.members
        self.bags = bags_in(like.group, grads)
        self.joins_gradients = like.group.has_max or not _share_member_stride(grads, like.members)
        self.has_several_grads = len(grads) > 1 and not self.joins_gradients
        self.grad_sizes, self.grad_sizes_address = words([grad.shape[-2] * grad.shape[-1] for grad in grads])
        self.grads_stride = stride_in_bytes(grads[0], like.members)
        self.template = self._template(like)

    def _template(self, like: Operands) -> UpdateTemplate:
        template = UpdateTemplate(like, self.bags, len(self.grad_sizes) if self.has_several_grads else 0)
        template.block.grads_stride = self.grads_stride
        template.block.grad_sizes = self.grad_sizes_address
        return template

    def __call__(
        self,
        grads: Sequence[Tensor],
        where: Tensor | None,
        new_counters: Tensor,
        counters: Tensor,
        hyper: Tensor,
        ids: Tensor,
        weights: Tensor,
        *buffers: Tensor,
        reading: Operands | None = None,
    ) -> CpuUpdate:
        template = self.template
        if (template.is_packed and template.shapes != (ids.shape, weights.shape)) or (
            folders_used and place_of(buffers[0])
        ):
            call = Operands.of(self.group, self.members, counters, hyper, ids, weights, *buffers)
            template = self.template = template if template.fits(call) else self._template(call)
            fetch_pages(call)
        block = template.new_block()
        if self.joins_gradients:
            call = Operands.of(self.group, self.members, counters, hyper, ids, weights, *buffers)
            grads = [self._joined_gradients(reading or call, grads, block.length)]
            block.grads_stride = stride_in_bytes(grads[0], self.members)
        tensors = counters, hyper, ids, weights, template.new_scratch(), new_counters, grads[0]
        block.tensors[:] = list(map(address_of, tensors))
        if self.has_several_grads:
            block.each_grad[:] = list(map(address_of, grads))
        if where is not None:
            where = by_member(where, self.members)
            self.take_condition(block, where)
        template.launch(byref(block))
        if block.phases:
            _sort_split_tables(template, block)
        if block.failed:
            refuse(Operands.of(self.group, self.members, counters, hyper, ids, weights))
        return CpuUpdate(template, block, (self, tensors, grads, where))

    def take_condition(self, block: Block, where: Tensor) -> None:
        block.has_where = True
        block.where = where.data_ptr()
        block.where_stride = stride_in_bytes(where, self.members)

    def _joined_gradients(self, call: Operands, grads: Sequence[Tensor], positions: int) -> Tensor:
        """Returns the features' gradients end to end, and then each position's share of a max-pooled bag's."""
        group = call.group
        if not group.has_max:
            return end_to_end(grads, call.members)
        whole = end_to_end(feature_gradients(group, grads), call.members, spare_rows=positions)
        unjoined = dataclasses.replace(
            call, group=_for_sharing(group), buffers=call.buffers[: len(group.rows.for_lookup.buffers)]
        )
        unjoined.temporary_rows = call.temporary_rows[: len(unjoined.buffers)]
        share = kernel(share_max_gradient, bool(call.temporary_rows), rows=unjoined.group.rows)
        OverBags(share, unjoined, self.bags, out_rows=self.bags + positions)(whole, *unjoined.tensors)
        return whole


@kept_with_group
def _for_sharing(group: Group) -> Group:
    return dataclasses.replace(group, rows=group.rows.for_lookup, joined_width=0)


def _sort_split_tables(template: UpdateTemplate, block: Block) -> None:
    for phase in range(1, block.phases):
        block.phase = phase
        block.claimed = 0
        template.launch(byref(block))


class CpuUpdate:
    """One group's update, once it is sorted. `held` keeps alive all that its block points to, except the buffers."""

    __slots__ = ("block", "held", "template")

    def __init__(self, template: UpdateTemplate, block: Block, held: object) -> None:
        self.template = template
        self.block = block
        self.held = held

    def write(self, buffers: Sequence[Tensor], history: History | None) -> None:
        block, template = self.block, self.template
        entries = block.distinct * template.copies
        log = None if history is None else history.log_for(template.group.rows, entries, CPU)
        set_targets(block, buffers, log)
        if block.hot:
            _sum_hot_blocks(block, template.apply)
        template.apply(byref(block))

    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        block = self.block
        block.log_rows = rows.data_ptr()
        block.buffers[:2] = [sums.data_ptr(), sums.nbytes // max(block.members, 1)]
        launch = kernel(apply_rule, True, rows=summary).launcher(block.rule_threads)
        _sum_hot_blocks(block, launch)
        launch(byref(block))


def set_targets(block: Block, buffers: Sequence[Tensor], log: UndoLog | None) -> None:
    """Tells an update's block where its rule is to write."""
    if log is not None:
        block.has_log = True
        block.log_rows = log.block.data_ptr()
        block.log_capacity = log.capacity
        block.log_filled = addressof(log.filled)
        if log.logged_rows is not None:
            block.logs_rows_once = True
            block.logged_rows = log.logged_rows.data_ptr()
    if block.is_keyed:
        *buffers, index = buffers
        block.key_index = index.data_ptr()
    block.buffers[ADDRESSES] = list(map(address_of, buffers))


def has_hot_row(most_keys: int, threads: int, all_keys: int) -> bool:
    return threads > 1 and _HOT_SHARE * threads * most_keys > all_keys


def _sum_hot_blocks(block: Block, launch: Launch) -> None:
    if not has_hot_row(block.hot, block.rule_threads, block.members * block.length):
        return
    block.has_block_sums = True
    block.only_hot_blocks = 1
    launch(byref(block))
    block.only_hot_blocks = 0
    block.claimed_by_rule = 0
