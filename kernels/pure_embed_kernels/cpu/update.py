"""Lays out an update's working memory, and launches its sort and its rule."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from torch import Tensor

from ..call.backend import Edit
from ..call.descriptors import table_descriptors
from ..call.members import by_member
from ..call.operands import Operands
from ..call.rows import RowFormat
from ..call.undo import LateCount, UndoLog
from ..memory import CPU, scratch
from .apply import apply_rule
from .blocks import Template, point_at_buffers, refuse, stride_in_bytes
from .launch import Kernel, kernel, thread_count
from .lookup import SUM_BLOCK
from .sort import BUCKETS, ENTRY_BYTES, UpdateArguments

_SPLIT_FROM = 8192  # ids; the extra launches of a split sort cost about as much as sorting so many
_HOT_SHARE = 4  # a row with more than this part of a thread's keys is summed by all threads, in a launch before


class UpdateTemplate(Template):
    """Also knows how an update's scratch memory is divided. Its parts are offsets in bytes, after the sorted keys."""

    def __init__(self, like: Operands, bags: int) -> None:
        super().__init__(like, bags, UpdateArguments._fields)
        group = like.group
        block = self.block
        block.row_bytes = group.rows.dim * group.rows.compute_dtype.itemsize
        block.new_counters_stride = 8 * like.counters.shape[-1]
        block.tables = table_descriptors(group).on(CPU).data_ptr()
        block.total_rows = group.total_rows
        block.guest_count = block.members * block.length if group.is_translated else 0  # which are only counted
        if group.has_max:
            block.joined_bytes = 0  # such gradients are laid end to end first

        shares_ids = not like.members or max(len(like.ids), len(like.weights)) <= 1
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

    edit: Edit | None = None
    logs_rows_once = True
    late_count: LateCount | None = None

    def __init__(
        self, template: UpdateTemplate, rule: Kernel, call: Operands, where: Tensor | None, new_counters: Tensor
    ) -> None:
        self.template = template
        self.rule = rule
        self.call = call
        self.lines = call.group.rows.lines
        self.capacity = 0
        self.block = block = template.filled(call)
        memory = scratch(template.scratch_bytes)
        self.held: list[object] = [memory, new_counters]
        block.keys = start = memory.data_ptr()
        block.spare = start + template.spare
        block.entries = start + template.entries
        block.histograms = start + template.histograms
        block.new_counters = new_counters.data_ptr()
        if where is not None:
            self.where = by_member(where, call.members)
            block.where = self.where.data_ptr()
            block.where_stride = stride_in_bytes(self.where, call.members)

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
            all_places = block.buffers
            for index, start in enumerate(log.starts):
                all_places[index].log = address + start
            if log.logged_rows is not None:
                block.logged_rows = log.logged_rows.data_ptr()
        if self.call.group.is_translated:
            *buffers, key_index = buffers
            block.key_index = key_index.data_ptr()
        self._run(self.rule, buffers)

    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        self.block.log_rows = rows.data_ptr()
        self._run(kernel(apply_rule, summary, True), [sums])

    def _run(self, rule: Kernel, buffers: Sequence[Tensor]) -> None:
        block = self.block
        point_at_buffers(block, buffers)
        threads = block.threads
        is_lopsided = threads > 1 and _HOT_SHARE * threads * block.hot > block.members * block.length
        if is_lopsided:
            block.block_sums = block.keys + self.template.block_sums
            block.only_hot_blocks = 1
            block.claimed = 0
            rule(block.status, threads)
            block.only_hot_blocks = 0
        block.claimed = 0
        rule(block.status, threads)
