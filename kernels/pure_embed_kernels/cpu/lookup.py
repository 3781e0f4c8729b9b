"""Pooled lookup, and the sharing out of max pooling's gradient. A task is a range of one member's bags."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numba import int64

from .. import layout as L
from ..layout import Group, Rows
from ..operands import Operands, by_member
from . import packed
from .intrinsics import atomic_add, pointer, unpack
from .launch import Kernel, inline, kernel, thread_count
from .packed import Arguments, bag_range, is_usable
from .row_ops import row_ops

# float32 sums of more terms than this drift, so longer ones are carried into float64.
SUM_BLOCK = 1024
_TASKS_PER_THREAD = 16


class Own(NamedTuple):
    tasks: int  # for each member
    out: int
    out_stride: int


def lookahead(rows: Rows) -> int:
    """Rows between a prefetch and its use: enough cache lines in flight to cover the latency of memory."""
    return max(4, min(64, 8192 // (rows.stored_width * rows.stored_dtype.itemsize)))


def _over_bags(ops: Any, visit: Callable[..., None]) -> Any:
    """A kernel that calls `visit` on each feature's share of each task."""
    weight_bytes = ops.real.bitwidth // 8

    @inline
    def body(address: int) -> None:
        call = packed.arguments(address)
        own = unpack(call.own, Own)
        if not packed.headers_fit(call):
            packed.fail(call)
            return
        while True:
            ticket = atomic_add(call.status, 1)
            if ticket >= call.members * own.tasks:
                break
            if ticket == 0 and not packed.offsets_fit(call):
                packed.fail(call)
            member, task = ticket // own.tasks, ticket % own.tasks
            low, high = call.bags * task // own.tasks, call.bags * (task + 1) // own.tasks
            buffers, out = ops.addresses(call.buffers, member), own.out + member * own.out_stride
            for index in range(call.features):
                start = packed.header(call, member, index, L.OUTPUTS)
                end = packed.header(call, member, index + 1, L.OUTPUTS)
                if max(low, start) < min(high, end):
                    feature = packed.feature_of(call, member, index, weight_bytes)
                    step = packed.counter_of(call, member, L.STEP) + 1
                    uniforms = ops.read_uniforms(packed.hyper_of(call, member, feature.table), step)
                    visit(call, feature, max(low, start) - start, min(high, end) - start, buffers, uniforms, out)

    return body


def _peak_finder(ops: Any) -> Any:
    @inline
    def find_peak(call: Any, feature: Any, low: int, high: int, buffers: Any, uniforms: Any, peak: Any) -> None:
        ids, length = pointer(feature.ids, int64), 0
        ops.fill(peak, -math.inf)
        for at in range(low, high):
            ops.prefetch(buffers, feature.first_row + ids[min(at + 8, feature.end - 1)])
            if is_usable(feature, ids[at]):
                ops.max_stored(peak, buffers, feature.first_row + ids[at], uniforms)
                length += 1
            elif not (feature.skips or packed.is_padding(feature, ids[at])):
                packed.fail(call)
        if not length:
            ops.fill(peak, 0)

    return find_peak


def pool(rows: Rows, has_max: bool) -> Any:
    ops, ahead = row_ops(rows), lookahead(rows)
    find_peak = _peak_finder(ops)

    @inline
    def add_rows(call: Any, feature: Any, low: int, high: int, buffers: Any, uniforms: Any, total: Any) -> int:
        ids, weights, length = pointer(feature.ids, int64), pointer(feature.weights, ops.real), high - low
        for at in range(low, high):
            ops.prefetch(buffers, feature.first_row + ids[min(at + ahead, feature.end - 1)])
            value = ids[at]
            if is_usable(feature, value):
                weight = weights[at] if feature.weights else ops.real(1)
                ops.add_stored(total, buffers, feature.first_row + value, uniforms, weight)
            else:
                length -= 1
                if not (feature.skips or packed.is_padding(feature, value)):
                    packed.fail(call)
        return length

    @inline
    def visit(call: Any, feature: Any, first: int, last: int, buffers: Any, uniforms: Any, out: int) -> None:
        for bag in range(first, last):
            low, high = bag_range(feature, bag)
            to = out + (feature.first_bag + bag) * ops.row_bytes
            if has_max and feature.pooling == L.MAX:
                peak = ops.new_sum()
                find_peak(call, feature, low, high, buffers, uniforms, peak)
                ops.store_to(to, peak, 1)
            elif high - low <= SUM_BLOCK:
                total = ops.new_sum()
                ops.fill(total, 0)
                length = add_rows(call, feature, low, high, buffers, uniforms, total)
                ops.store_to(to, total, packed.divisor(feature, length))
            else:
                partial, exact, length = ops.new_sum(), ops.new_total(), 0
                ops.fill(partial, 0)
                ops.clear_total(exact)
                for start in range(low, high, SUM_BLOCK):
                    length += add_rows(call, feature, start, min(start + SUM_BLOCK, high), buffers, uniforms, partial)
                    ops.carry(exact, partial)
                ops.settle(partial, exact)
                ops.store_to(to, partial, packed.divisor(feature, length))

    return _over_bags(ops, visit)


def share_max_gradient(rows: Rows) -> Any:
    """Gives each id of a max-pooled bag a gradient of its own, in the rows that follow the bags' gradients."""
    ops = row_ops(rows)
    find_peak = _peak_finder(ops)

    @inline
    def visit(call: Any, feature: Any, first: int, last: int, buffers: Any, uniforms: Any, grads: int) -> None:
        if feature.pooling != L.MAX:
            return
        ids, peak, remaining = pointer(feature.ids, int64), ops.new_sum(), ops.new_sum()
        for bag in range(first, last):
            low, high = bag_range(feature, bag)
            find_peak(call, feature, low, high, buffers, uniforms, peak)
            ops.fill(remaining, 0)
            ops.add_from(remaining, grads + (feature.first_bag + bag) * ops.row_bytes, 1)
            for at in range(low, high):
                if is_usable(feature, ids[at]):
                    share = grads + (call.bags + at) * ops.row_bytes
                    ops.award(share, remaining, peak, buffers, feature.first_row + ids[at], uniforms)

    return _over_bags(ops, visit)


@functools.cache
def _pool_kernel(group: Group) -> Kernel:
    return kernel(pool, group.rows, group.has_max)


def run_over_bags(bag_kernel: Kernel, arguments: Arguments, out: torch.Tensor) -> None:
    call, members = arguments.call, arguments.members
    buffers = [by_member(buffer, members) for buffer in call.buffers]
    count = math.prod(members)
    threads = thread_count(count * call.ids.shape[-1])
    tasks = 1 if threads == 1 else -(-threads * _TASKS_PER_THREAD // count)
    arguments.run(bag_kernel, threads, (tasks, out.data_ptr(), out.nbytes // count), buffers)


def lookup(call: Operands, members: tuple[int, ...], out: torch.Tensor) -> None:
    run_over_bags(_pool_kernel(call.group), Arguments(call, members, out.shape[-2]), out)
