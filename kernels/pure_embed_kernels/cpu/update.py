"""Lays out an update's working memory, and launches its sort and its rule."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from torch import Tensor

from ..call.descriptors import salts_of
from ..call.layout import Group
from ..call.members import by_member
from ..call.operands import Operands
from ..call.rows import RowFormat
from ..call.undo import UndoLog
from ..memory import CPU, scratch
from .apply import apply_rule
from .arguments import words
from .blocks import Sizes, Template, refuse, run_on_buffers, stride_in_bytes
from .launch import Kernel, kernel, thread_count
from .lookup import SUM_BLOCK
from .sort import BUCKETS, ENTRY_BYTES, UpdateArguments

_SPLIT_FROM = 8192  # ids; the extra launches of a split sort cost about as much as sorting so many
_HOT_SHARE = 4  # a row with more than this part of a thread's keys is summed by all threads, in a launch before


class UpdateTemplate(Template):
    """Also knows how an update's scratch memory is divided. Its parts are offsets in bytes, after the sorted keys."""

    def __init__(self, group: Group, sizes: Sizes) -> None:
        super().__init__(group, sizes, UpdateArguments._fields)
        block = self.block
        block.row_bytes = group.rows.dim * group.rows.compute_dtype.itemsize
        block.salts = salts_of(group, CPU).data_ptr()
        block.total_rows = group.total_rows
        if group.has_max:
            block.joined_bytes = 0  # such gradients are laid end to end first

        shares_ids = not sizes.members or max(sizes.ids_shape[0], sizes.weights_shape[0]) <= 1
        block.sorts = 1 if shares_ids else block.members
        self.apply_threads = block.threads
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
        self.spare = key_bytes
        self.entries = self.spare + key_bytes
        self.histograms = self.entries + block.sorts * block.entries_stride
        self.block_sums = self.histograms + histogram_bytes
        self.scratch_bytes = self.block_sums + block.members * (block.length // SUM_BLOCK) * block.row_bytes


class CpuUpdate:
    """One group's update. It holds every tensor that its block points to, except the buffers."""

    logs_rows_once = True

    def __init__(
        self, template: UpdateTemplate, rule: Kernel, call: Operands, where: Tensor | None, new_counters: Tensor
    ) -> None:
        self.template = template
        self.rule = rule
        self.call = Operands(call.group, call.members, (), call.counters, call.hyper, call.ids, call.weights)
        self.lines = call.group.rows.lines
        self.capacity = 0
        self.block = block = template.filled(call)
        self.memory = scratch(template.scratch_bytes)
        block.keys = start = self.memory.data_ptr()
        block.spare = start + template.spare
        block.entries = start + template.entries
        block.histograms = start + template.histograms
        block.new_counters = new_counters.data_ptr()
        block.new_counters_stride = 8 * new_counters.shape[-1]
        if where is not None:
            self.where = by_member(where, call.members)
            block.where = self.where.data_ptr()
            block.where_stride = stride_in_bytes(self.where, call.members)

    def point_at_gradients(self, grads: Sequence[Tensor]) -> None:
        """Either one for each feature, or one tensor for all: joined, or `end_to_end`."""
        self.grads = list(map(Tensor.contiguous, grads))
        if len(grads) == 1:
            self.block.grads = self.grads[0].data_ptr()
            self.block.grads_stride = stride_in_bytes(self.grads[0], self.call.members)
            return
        self.grad_table, self.block.grad_table = words([*map(Tensor.data_ptr, self.grads), *map(Tensor.numel, grads)])

    def sort(self, sort_kernel: Kernel) -> None:
        """Raises for bad ids and offsets."""
        block = self.block
        block.threads = self.template.sort_threads
        sort_kernel(block.status, block.threads)
        for phase in range(1, block.phases):
            block.phase = phase
            block.claimed = 0
            sort_kernel(block.status, block.threads)
        if block.failed:
            refuse(self.call)
        block.threads = self.template.apply_threads
        self.capacity = block.distinct * (block.members // block.sorts)

    def apply(self, buffers: Sequence[Tensor], log: UndoLog | None) -> None:
        block = self.block
        if log is not None:
            block.log_rows = address = log.block.data_ptr()
            block.log_filled = ctypes.addressof(log.filled)
            for places, start in zip(block.buffers, log.starts, strict=True):
                places.log = address + start
            block.logged_rows = 0 if log.logged_rows is None else log.logged_rows.data_ptr()
        self._run(self.rule, buffers)

    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        self.block.log_rows = rows.data_ptr()
        self._run(kernel(apply_rule, summary, True), [sums])

    def _run(self, rule: Kernel, buffers: Sequence[Tensor]) -> None:
        block = self.block
        is_lopsided = block.threads > 1 and _HOT_SHARE * block.threads * block.hot > block.members * block.length
        if is_lopsided:
            block.block_sums = block.keys + self.template.block_sums
            block.only_hot_blocks = 1
            run_on_buffers(rule, block, buffers, self.call.members)
            block.only_hot_blocks = 0
        run_on_buffers(rule, block, buffers, self.call.members)
