"""Pooled lookup, and the sharing out of max pooling's gradient. Threads claim ranges of bags."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import int64
from torch import Tensor

from ..call import layout as L
from ..call.layout import Group, Rows
from ..call.operands import Operands, by_member
from . import packed
from .arguments import Arguments, buffers_after, call_at, claim, fail, own_at
from .intrinsics import pointer, unpack
from .launch import Kernel, called_once, inline, kernel, thread_count
from .packed import bag_range, is_usable
from .row_ops import row_ops

# float32 sums of more terms than this drift, so longer ones are carried into float64.
SUM_BLOCK = 1024
_LEAST_WORK = 1024  # ids and bags in a claim


class Own(NamedTuple):
    out: int
    out_stride: int


def lookahead(rows: Rows, size: int) -> int:
    """Rows between a prefetch and its use, so that `size` bytes in flight cover the latency of memory."""
    return max(4, min(64, size // (rows.stored_width * rows.stored_dtype.itemsize)))


@inline
def _work_before(call: Any, member: int, feature: int) -> int:
    """Each id and each bag counts once, so tables with bags of unlike lengths still balance."""
    return packed.header(call, member, feature, L.VALUES) + packed.header(call, member, feature, L.OUTPUTS)


def _over_bags(ops: Any, visit: Callable[..., None]) -> Any:
    """A kernel that calls `visit` on each feature's share of each claim."""
    weight_bytes = ops.real.bitwidth // 8

    @called_once
    def visit_member(call: Any, own: Any, member: int, low: int, high: int) -> None:
        buffers, out = ops.addresses(buffers_after(call, own), member), own.out + member * own.out_stride
        step = packed.counter_of(call, member, L.STEP) + 1
        for index in range(call.features):
            start, end = _work_before(call, member, index), _work_before(call, member, index + 1)
            if max(low, start) < min(high, end):
                feature = packed.feature_of(call, member, index, weight_bytes)
                first = 0 if low <= start else (low - start) * feature.bags // (end - start)
                last = feature.bags if high >= end else (high - start) * feature.bags // (end - start)
                uniforms = ops.read_uniforms(packed.hyper_of(call, member, feature.table), step)
                visit(call, feature, first, last, buffers, uniforms, out)

    @called_once
    def body(address: int) -> None:
        call, own = call_at(address), unpack(own_at(address), Own)
        if not packed.headers_fit(call):
            fail(call)
            return
        each = call.length + call.bags if call.ids_stride else max(_work_before(call, 0, call.features), 1)
        while True:
            low, high = claim(call.status, call.threads, call.members * each, _LEAST_WORK)
            if low >= high:
                break
            if low == 0 and not packed.offsets_fit(call):
                fail(call)
            for member in range(low // each, (high - 1) // each + 1):
                visit_member(call, own, member, low - member * each, high - member * each)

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
                fail(call)
        if not length:
            ops.fill(peak, 0)

    return find_peak


def pool(rows: Rows, has_max: bool) -> Any:
    ops, ahead = row_ops(rows), lookahead(rows, 16 << 10)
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
                    fail(call)
        return length

    @inline
    def visit(call: Any, feature: Any, first: int, last: int, buffers: Any, uniforms: Any, out: int) -> None:
        if first < last:
            start = bag_range(feature, first)[0]
            for at in range(start, min(start + ahead, feature.end)):
                ops.prefetch(buffers, feature.first_row + pointer(feature.ids, int64)[at])
        if packed.has_single_ids(feature) and feature.pooling != L.MAX:
            for bag in range(first, last):
                row = ops.new_sum()
                ops.fill(row, 0)
                add_rows(call, feature, feature.start + bag, feature.start + bag + 1, buffers, uniforms, row)
                ops.store_to(out + (feature.first_bag + bag) * ops.row_bytes, row, 1)
            return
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


def run_over_bags(bag_kernel: Kernel, call: Operands, members: tuple[int, ...], bags: int, out: Tensor) -> None:
    arguments, buffers = Arguments(call, members, bags), [by_member(buffer, members) for buffer in call.buffers]
    threads = thread_count(arguments.count * arguments.length)
    arguments.run(bag_kernel, threads, (out.data_ptr(), out.nbytes // arguments.count), buffers)


def lookup(call: Operands, members: tuple[int, ...], out: Tensor) -> None:
    run_over_bags(_pool_kernel(call.group), call, members, out.shape[-2], out)
