"""Lays out an update's working memory, and launches its sort and its rule."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from torch import Tensor

from ..call.layout import Group, Rows
from ..call.operands import Operands, by_member, joined
from ..call.undo import UndoLog
from ..memory import CPU, scratch
from .apply import apply_rule
from .arguments import DISTINCT, HOT, PHASES, Arguments, stride_of, words
from .launch import Kernel, kernel, thread_count
from .lookup import SUM_BLOCK, run_over_bags, share_max_gradient
from .sort import BUCKETS, ENTRY_BYTES, sort_ids

_SPLIT_FROM = 8192  # ids; the extra launches of a split sort cost about as much as sorting so many
_HOT_SHARE = 4  # a row with more than this part of a thread's keys is summed by all threads, in a launch before


@functools.cache
def _prepared(group: Group) -> tuple[Kernel, Kernel, int]:
    sort, rule = (
        kernel(sort_ids, group.rows.dtype == "float64"),
        kernel(apply_rule, group.rows._replace(read=None), False),
    )
    return sort, rule, group.salts(CPU).data_ptr()


def _placed(
    call: Operands, members: tuple[int, ...], grads: Sequence[Tensor], sizes: list[int]
) -> tuple[list[Tensor], list[int], int]:
    """Tensors to hold, the address of each gradient and then of max pooling's shares, and the members' stride."""
    group = call.group
    if not members and not group.has_max:
        held = list(map(Tensor.contiguous, grads))
        return held, [*map(Tensor.data_ptr, held), 0], 0
    whole = joined(grads, members, call.ids.shape[-1] if group.has_max else 0)
    if group.has_max:
        sharing = kernel(share_max_gradient, group.rows._replace(rule=None))
        run_over_bags(sharing, call, members, sum(sizes) // group.rows.dim, whole)
    places = itertools.accumulate([size * whole.itemsize for size in sizes], initial=whole.data_ptr())
    return [whole], list(places), stride_of(whole, members)


class Update:
    """One group's update. Making it checks and sorts the ids and writes nothing but the faults in `counters`."""

    def __init__(
        self, call: Operands, members: tuple[int, ...], grads: Sequence[Tensor], where: Tensor | None, counters: Tensor
    ) -> None:
        group, _, _, ids, weights, _ = call
        sort, self.kernel, salts = _prepared(group)
        dim, row_bytes = group.rows.dim, group.rows.dim * weights.itemsize
        sizes = [grad.shape[-2] * dim for grad in grads] if members else list(map(Tensor.numel, grads))
        bags = sum(sizes) // dim
        self.arguments = arguments = Arguments(call, members, bags)
        count, length = arguments.count, arguments.length
        self.threads = thread_count(count * length)

        self.grads, places, grads_stride = _placed(call, members, grads, sizes)
        self.places, places_at = words(places[: len(sizes)] + sizes)

        sorts = count if members and (ids.shape[0] > 1 or weights.shape[0] > 1) else 1
        pieces = self.threads if sorts == count else thread_count(length)
        split_above = max(_SPLIT_FROM, 3 * sorts * length // (4 * pieces)) if pieces > 1 else length
        entries_stride = ENTRY_BYTES * (bags + (length if weights.shape[-1] or group.has_max else 0))
        key_bytes, sum_bytes = 8 * sorts * length, count * (length // SUM_BLOCK) * row_bytes
        histogram_bytes = 4 * BUCKETS * pieces * sorts * (length // split_above + 1) if pieces > 1 else 0
        self.memory = scratch(2 * key_bytes + sorts * entries_stride + histogram_bytes + sum_bytes)
        keys = self.memory.data_ptr()
        entries = keys + 2 * key_bytes
        histograms = entries + sorts * entries_stride
        # fmt: off
        sorting = (
            split_above, sorts, places_at, places[-1], row_bytes, keys, keys + key_bytes,
            entries, entries_stride, histograms, counters.data_ptr(), 8 * counters.shape[-1],
        )
        # fmt: on
        status = arguments.run(sort, pieces, (0, *sorting))
        distinct, hottest = status[DISTINCT], status[HOT]
        for phase in range(1, status[PHASES]):
            status = arguments.run(sort, pieces, (phase, *sorting))
            distinct, hottest = distinct + status[DISTINCT], max(hottest, status[HOT])

        self.capacity = distinct * (count // sorts)
        is_lopsided = self.threads > 1 and _HOT_SHARE * self.threads * hottest > count * length
        self.block_sums = histograms + histogram_bytes if is_lopsided else 0
        self.where = None if where is None else by_member(where, members)
        condition = (0, 0) if self.where is None else (self.where.data_ptr(), stride_of(self.where, members))
        self.applying = (
            sorts == 1,
            keys,
            entries,
            entries_stride,
            places_at,
            grads_stride,
            *condition,
            salts,
            group.total_rows,
        )

    def apply(self, buffers: Sequence[Tensor], log: UndoLog | None) -> None:
        """Updates `buffers`, which are contiguous with one copy for each member, in place."""
        if log is None:
            self._run(self.kernel, buffers, 0, 0, [0] * len(buffers))
        else:
            at = log.block.data_ptr()
            self._run(self.kernel, buffers, at, log.filled.buffer_info()[0], [at + start for start in log.starts[1:-1]])

    def sum_rows(self, summary: Rows, rows: Tensor, sums: Tensor) -> None:
        self._run(kernel(apply_rule, summary, True), [sums], rows.data_ptr(), 0, [0])

    def _run(self, rule: Kernel, buffers: Sequence[Tensor], log_rows: int, logged: int, logs: list[int]) -> None:
        arguments, members = self.arguments, self.arguments.members
        buffers = [by_member(buffer, members) for buffer in buffers] if members else buffers
        _logs, logs_at = words(logs + [0] * len(logs))
        own = (self.block_sums, log_rows, logged, logs_at, *self.applying)
        if self.block_sums:
            arguments.run(rule, self.threads, (1, *own), buffers)
        arguments.run(rule, self.threads, (0, *own), buffers)
