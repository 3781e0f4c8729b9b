"""The pooled lookup and the gradient of max pooling, which visit every bag. Threads claim ranges of bags."""

from __future__ import annotations

import math
from collections.abc import Callable
from ctypes import byref
from typing import NamedTuple, TypeAlias

from numba import int64
from torch import Tensor

from ..call.counters import STEP
from ..call.descriptors import MAX
from ..call.header import OUTPUTS, VALUES
from ..call.key_index import FIRST_TEMPORARY
from ..call.operands import Operands
from ..memory.placement import folders_used, place_of
from . import read_ids
from .arguments import (
    ADDRESSES,
    STRIDES,
    Call,
    Template,
    address_of,
    arguments_at,
    buffers_after,
    call_at,
    claim,
    fail,
    refuse,
    stride_in_bytes,
)
from .drivers import Body, inline
from .intrinsics import Intrinsic, Pointer, pointer, unpack
from .launch import Kernel
from .pages import fetch_pages
from .read_ids import FeatureView, bag_range, is_usable
from .row_ops import RowBounds, RowOps, row_ops

# float32 sums of more terms than this drift, so longer ones are carried into float64.
SUM_BLOCK = 1024
_LEAST_WORK = 1024  # the fewest ids and bags that a thread claims at once
_BYTES_AHEAD, _LEAST_AHEAD, _MOST_AHEAD = 6 << 10, 16, 64
_OUTPUTS_AHEAD = 8  # With one id in each bag, outputs are prefetched this many bags ahead.

Addresses: TypeAlias = tuple[int, ...]  # of one member's buffers


class LookupArguments(NamedTuple):
    out: int
    out_stride: int


_ARGUMENT_BYTES = 8 * len(LookupArguments._fields)


@inline
def lookahead(row_bytes: int, size: int, least: int, most: int) -> int:
    """Returns the rows between a prefetch and its use, so that about `size` bytes are on their way.

    Too few leave the latency of memory uncovered. Too many leave the first-level cache before they are used.
    """
    return max(least, min(most, size // row_bytes))


@inline
def _work_before(call: Call, member: int, feature: int) -> int:
    """Returns the work before a feature. Ids and bags both count, so bags of any length balance."""
    return read_ids.header(call, member, feature, VALUES) + read_ids.header(call, member, feature, OUTPUTS)


def _over_bags(ops: RowOps, visit: Callable[..., None]) -> Body:
    """Returns a kernel that claims ranges of work, and calls `visit` on each feature's bags in each range."""

    @inline
    def visit_member(call: Call, args: LookupArguments, member: int, low: int, high: int) -> None:
        buffers, out = ops.addresses(buffers_after(call, args), member), args.out + member * args.out_stride
        step = read_ids.counter_of(call, member, STEP) + 1
        for index in range(call.features):
            start, end = _work_before(call, member, index), _work_before(call, member, index + 1)
            if max(low, start) < min(high, end):
                feature = read_ids.feature_of(call, member, index, ops.real_bytes)
                first = 0 if low <= start else (low - start) * feature.bags // (end - start)
                last = feature.bags if high >= end else (high - start) * feature.bags // (end - start)
                uniforms = ops.new_uniforms()
                ops.write_read_uniforms(uniforms, read_ids.hyper_of(call, member, feature.table), step)
                visit(call, feature, first, last, buffers, uniforms, out)

    def body(address: int) -> None:
        call, args = call_at(address), unpack(arguments_at(address), LookupArguments)
        if not read_ids.headers_fit(call):
            fail(call)
            return
        member_work = call.length + call.bags if call.header_stride else max(_work_before(call, 0, call.features), 1)
        while True:
            low, high = claim(call.status, call.threads, call.members * member_work, _LEAST_WORK)
            if low >= high:
                break
            if low == 0 and not read_ids.offsets_fit(call):
                fail(call)
            for member in range(low // member_work, (high - 1) // member_work + 1):
                visit_member(call, args, member, low - member * member_work, high - member * member_work)

    return body


@inline
def _ids_ahead(feature: FeatureView, bag: int, ahead: int, bags_ahead: int) -> tuple[Pointer, int]:
    """Returns ids to prefetch by, and the last position at which they may be read.

    Indexed with a position of `bag`, they give the id about `ahead` positions later. Where the ids have gaps, they give
    the id at the same index of a later bag.
    """
    if feature.gap:
        later = min(bag + bags_ahead, feature.bags - 1)
        return pointer(feature.ids + later * feature.gap + 8 * (later - bag) * feature.bag_length, int64), feature.end
    return pointer(feature.ids + 8 * ahead, int64), feature.end - 1 - ahead


def _row_finder(ops: RowOps, has_temporary_rows: bool) -> Intrinsic:
    @inline
    def find_row(call: Call, feature: FeatureView, value: int, buffers: Addresses) -> tuple[bool, Addresses, int]:
        """Returns whether an id has a row, the buffers that hold it, and its number in them."""
        if not has_temporary_rows:
            return is_usable(feature, value), buffers, feature.first_row + value
        # Temporary rows come at random, so a branch would often be mispredicted.
        is_temporary = read_ids.is_temporary(call, value)
        # In the block, the addresses of the temporary rows follow those of the buffers.
        temporary_rows = ops.addresses(arguments_at(call.status) + _ARGUMENT_BYTES + 16 * ops.buffer_count(), 0)
        row = FIRST_TEMPORARY - value if is_temporary else feature.first_row + value
        return is_temporary | is_usable(feature, value), temporary_rows if is_temporary else buffers, row

    return find_row


def _peak_finder(ops: RowOps, has_temporary_rows: bool) -> Intrinsic:
    find_row = _row_finder(ops, has_temporary_rows)

    @inline
    def find_peak(
        call: Call, feature: FeatureView, bag: int, buffers: Addresses, uniforms: Pointer, peak: Pointer
    ) -> None:
        low, high = bag_range(feature, bag)
        ids = read_ids.ids_of(feature, bag)
        later_ids, last = _ids_ahead(feature, bag, 8, 1)
        length = 0
        ops.fill(peak, -math.inf)
        for position in range(low, high):
            ops.prefetch(buffers, feature.first_row + later_ids[min(position, last)])
            value = ids[position]
            exists, row_buffers, row = find_row(call, feature, value, buffers)
            if exists:
                ops.max_stored(peak, row_buffers, row, uniforms)
                length += 1
            elif not (feature.skips or read_ids.is_padding(feature, value)):
                fail(call)
        if not length:
            ops.fill(peak, 0)

    return find_peak


def pool(bounds: RowBounds, has_max: bool, has_temporary_rows: bool) -> Body:
    ops = row_ops(bounds)
    find_peak = _peak_finder(ops, has_temporary_rows)
    find_row = _row_finder(ops, has_temporary_rows)

    @inline
    def rows_ahead() -> int:
        return lookahead(ops.stored_bytes(), _BYTES_AHEAD, _LEAST_AHEAD, _MOST_AHEAD)

    @inline
    def add_row(
        call: Call,
        feature: FeatureView,
        value: int,
        weight: float,
        buffers: Addresses,
        uniforms: Pointer,
        total: Pointer,
    ) -> bool:
        """Adds an id's weighted row to `total`, and returns whether it has one."""
        exists, row_buffers, row = find_row(call, feature, value, buffers)
        if exists:
            ops.add_stored(total, row_buffers, row, uniforms, weight)
        elif not (feature.skips or read_ids.is_padding(feature, value)):
            fail(call)
        return exists

    @inline
    def prefetch_row(call: Call, feature: FeatureView, value: int, buffers: Addresses) -> None:
        _, row_buffers, row = find_row(call, feature, value, buffers)
        ops.prefetch(row_buffers, row)

    @inline
    def add_rows(
        call: Call,
        feature: FeatureView,
        bag: int,
        positions: range,
        bags_ahead: int,
        buffers: Addresses,
        uniforms: Pointer,
        total: Pointer,
    ) -> int:
        """Returns the number of rows added."""
        ids = read_ids.ids_of(feature, bag)
        later_ids, last = _ids_ahead(feature, bag, rows_ahead(), bags_ahead)
        length = 0
        # LLVM leaves a test inside a loop, even one whose answer never changes.
        if feature.is_weighted:
            weights = pointer(feature.weights, ops.real)
            for position in positions:
                prefetch_row(call, feature, later_ids[min(position, last)], buffers)
                length += add_row(call, feature, ids[position], weights[position], buffers, uniforms, total)
            return length
        for position in positions:
            prefetch_row(call, feature, later_ids[min(position, last)], buffers)
            length += add_row(call, feature, ids[position], ops.real(1), buffers, uniforms, total)
        return length

    @inline
    def copy_rows(
        call: Call, feature: FeatureView, bags: range, buffers: Addresses, uniforms: Pointer, out: int, out_step: int
    ) -> None:
        """Pools unweighted bags of one id each, which takes only a copy unless the pooling is the maximum."""
        ids, id_step = read_ids.single_ids(feature)
        for bag in bags:
            prefetch_row(call, feature, ids[id_step * min(bag + rows_ahead(), feature.bags - 1)], buffers)
            # A feature's joined rows lie too far apart for the hardware to fetch them.
            ops.prefetch_from(out + (bag + _OUTPUTS_AHEAD) * out_step)
            row = ops.new_sum()
            ops.fill(row, 0)
            add_row(call, feature, ids[id_step * bag], ops.real(1), buffers, uniforms, row)
            ops.store_to(out + bag * out_step, row, 1)

    @inline
    def prefetch_first_rows(feature: FeatureView, first: int, last: int, buffers: Addresses) -> None:
        left = rows_ahead()
        for bag in range(first, min(last, first + left)):
            low, high = bag_range(feature, bag)
            for position in range(low, min(high, low + left)):
                ops.prefetch(buffers, feature.first_row + read_ids.ids_of(feature, bag)[position])
                left -= 1

    @inline
    def visit(
        call: Call, feature: FeatureView, first: int, last: int, buffers: Addresses, uniforms: Pointer, out: int
    ) -> None:
        out_step = call.joined_bytes if call.joined_bytes else ops.row_bytes()
        out += feature.joined_column * ops.real_bytes if call.joined_bytes else feature.first_bag * ops.row_bytes()
        bags_ahead = -(-rows_ahead() // max(feature.bag_length, 1))
        prefetch_first_rows(feature, first, last, buffers)
        if read_ids.has_single_ids(feature) and feature.pooling != MAX and not feature.is_weighted:
            copy_rows(call, feature, range(first, last), buffers, uniforms, out, out_step)
            return
        for bag in range(first, last):
            low, high = bag_range(feature, bag)
            destination = out + bag * out_step
            ops.prefetch_from(destination + out_step)
            if has_max and feature.pooling == MAX:
                peak = ops.new_sum()
                find_peak(call, feature, bag, buffers, uniforms, peak)
                ops.store_to(destination, peak, 1)
            elif high - low <= SUM_BLOCK:
                total = ops.new_sum()
                ops.fill(total, 0)
                length = add_rows(call, feature, bag, range(low, high), bags_ahead, buffers, uniforms, total)
                ops.store_to(destination, total, read_ids.divisor(feature, length))
            else:
                partial = ops.new_sum()
                exact = ops.new_total()
                length = 0
                ops.fill(partial, 0)
                ops.clear_total(exact)
                for start in range(low, high, SUM_BLOCK):
                    block = range(start, min(start + SUM_BLOCK, high))
                    length += add_rows(call, feature, bag, block, bags_ahead, buffers, uniforms, partial)
                    ops.carry(exact, partial)
                ops.round_total(partial, exact)
                ops.store_to(destination, partial, read_ids.divisor(feature, length))

    return _over_bags(ops, visit)


def share_max_gradient(bounds: RowBounds, has_temporary_rows: bool) -> Body:
    """Gives each id of a max-pooled bag its share of the gradient, in the rows that follow the bags' gradients."""
    ops = row_ops(bounds)
    find_peak = _peak_finder(ops, has_temporary_rows)
    find_row = _row_finder(ops, has_temporary_rows)

    @inline
    def visit(
        call: Call, feature: FeatureView, first: int, last: int, buffers: Addresses, uniforms: Pointer, grads: int
    ) -> None:
        if feature.pooling != MAX:
            return
        peak = ops.new_sum()
        remaining = ops.new_sum()
        for bag in range(first, last):
            low, high = bag_range(feature, bag)
            find_peak(call, feature, bag, buffers, uniforms, peak)
            ops.fill(remaining, 0)
            ops.add_from(remaining, grads + (feature.first_bag + bag) * ops.row_bytes(), 1)
            for position in range(low, high):
                exists, row_buffers, row = find_row(call, feature, read_ids.ids_of(feature, bag)[position], buffers)
                if exists:
                    ops.take_max_share(
                        grads + (call.bags + position) * ops.row_bytes(), remaining, peak, row_buffers, row, uniforms
                    )

    return _over_bags(ops, visit)


class OverBags:
    """Runs a kernel that visits every bag, for calls like `like`. Its output has `out_rows` rows for each member."""

    def __init__(self, bag_kernel: Kernel, like: Operands, bags: int, out_rows: int) -> None:
        self.kernel = bag_kernel
        self.group = like.group
        self.members = like.members
        self.bags = bags
        out_width = like.group.joined_width or like.group.rows.dim
        self.out_stride = out_rows * out_width * like.group.rows.compute_dtype.itemsize
        self.template = self._template(like)

    def _template(self, like: Operands) -> Template:
        template = Template(like, self.bags, LookupArguments._fields, kernel_tensors=1)
        template.block.out_stride = self.out_stride
        template.block.buffers[STRIDES] = [
            stride_in_bytes(buffer, like.members) for buffer in (*like.buffers, *like.temporary_rows)
        ]
        template.launch = self.kernel.launcher(template.block.threads)
        return template

    def __call__(
        self, out: Tensor, counters: Tensor, hyper: Tensor, ids: Tensor, weights: Tensor, *buffers: Tensor
    ) -> None:
        template = self.template
        if (template.is_packed and template.shapes != (ids.shape, weights.shape)) or (
            folders_used and place_of(buffers[0])
        ):
            call = Operands.of(self.group, self.members, counters, hyper, ids, weights, *buffers)
            template = self.template = template if template.fits(call) else self._template(call)
            fetch_pages(call)
        block = template.new_block()
        block.tensors[:] = list(map(address_of, (counters, hyper, ids, weights, out)))
        block.buffers[ADDRESSES] = list(map(address_of, buffers))
        template.launch(byref(block))
        if block.failed:
            refuse(Operands.of(self.group, self.members, counters, hyper, ids, weights))
