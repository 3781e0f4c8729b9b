"""Helpers with which kernels check and read a call's ids, whether those are packed or in a matrix."""

from __future__ import annotations

import math
from typing import NamedTuple

from numba import int64, uint64

from ..call.descriptors import (
    COUNTER,
    DESCRIPTOR_WIDTH,
    FIRST_ROW,
    JOINED_COLUMN,
    MATRIX_COLUMN,
    MEAN,
    PADDED,
    PADDING_ID,
    POOLING,
    ROWS,
    SKIPS,
    SQRTN,
    TABLE,
    UNPOOLED,
)
from ..call.header import HEADER_WIDTH, MAX_IDS, OFFSETS, OUTPUTS, VALUES, WEIGHTS
from ..call.key_index import FIRST_TEMPORARY
from .arguments import Call
from .drivers import inline
from .intrinsics import Pointer, pointer


class FeatureView(NamedTuple):
    """One feature of one member. Positions count from the start of the packed ids."""

    ids: int  # the address that position 0 would have, for the first bag
    gap: int  # bytes by which that address moves from one bag to the next
    start: int
    end: int
    first_bag: int
    bags: int
    is_jagged: bool
    offsets: int
    bag_length: int
    is_weighted: bool
    weights: int  # the address that position 0 would have
    first_row: int
    rows: int
    padded: int
    padding_id: int  # -1 if not `padded`
    pooling: int
    table: int
    skips: int
    counter: int
    joined_column: int


@inline
def header(call: Call, member: int, feature: int, column: int) -> int:
    return pointer(call.header + member * call.header_stride, int64)[feature * HEADER_WIDTH + column]


@inline
def descriptor(call: Call, feature: int, column: int) -> int:
    return pointer(call.descriptors, int64)[feature * DESCRIPTOR_WIDTH + column]


@inline
def headers_fit(call: Call) -> bool:
    """Returns whether every range that the headers name lies within its tensor, as users can change any leaf."""
    if call.bags > MAX_IDS:
        return False
    for member in range(call.members if call.header_stride else 1):
        fits = header(call, member, 0, OUTPUTS) == 0 and header(call, member, call.features, OUTPUTS) == call.bags
        for column in range(HEADER_WIDTH):
            limit = call.weights_length if column == WEIGHTS else call.bags if column == OUTPUTS else call.length
            previous = 0
            for feature in range(call.features + 1):
                start = header(call, member, feature, column)
                fits &= previous <= start <= limit
                previous = start
        if not fits:
            return False
        for feature in range(call.features):
            count, offsets = size(call, member, feature, VALUES), size(call, member, feature, OFFSETS)
            bags, weights = size(call, member, feature, OUTPUTS), size(call, member, feature, WEIGHTS)
            if descriptor(call, feature, POOLING) == UNPOOLED:
                fits &= bags == count
            elif offsets:
                fits &= offsets == bags + 1
            else:
                fits &= count % bags == 0 if bags else count == 0
            if call.joined_bytes:
                fits &= bags * call.features == call.bags
            if not fits or (weights != 0 and weights != count):
                return False
    return True


@inline
def size(call: Call, member: int, feature: int, column: int) -> int:
    return header(call, member, feature + 1, column) - header(call, member, feature, column)


@inline
def feature_of(call: Call, member: int, index: int, weight_bytes: int) -> FeatureView:
    ids = call.header + member * call.header_stride
    start = header(call, member, index, VALUES)
    end = header(call, member, index + 1, VALUES)
    bags = size(call, member, index, OUTPUTS)
    bag_length = (end - start) // max(bags, 1)
    pooling = descriptor(call, index, POOLING)
    has_offsets = size(call, member, index, OFFSETS) != 0
    offsets = ids + 8 * header(call, member, index, OFFSETS)
    if has_offsets and pooling == UNPOOLED:  # a bag for each id; those past the last offset are empty
        last = pointer(ids, int64)[header(call, member, index + 1, OFFSETS) - 1]
        end = start + max(0, min(last, end - start))
    first_weight = header(call, member, index, WEIGHTS)
    weights = call.weights + member * call.weights_stride + (first_weight - start) * weight_bytes
    if call.is_matrix:
        first_id = member * call.matrix_stride + descriptor(call, index, MATRIX_COLUMN) * call.matrix_feature_bytes
        ids = call.ids + first_id - 8 * start
    return FeatureView(
        ids=ids,
        gap=call.matrix_gap,
        start=start,
        end=end,
        first_bag=header(call, member, index, OUTPUTS),
        bags=bags,
        is_jagged=has_offsets & (pooling != UNPOOLED),
        offsets=offsets,
        bag_length=bag_length,
        is_weighted=size(call, member, index, WEIGHTS) != 0,
        weights=weights,
        first_row=descriptor(call, index, FIRST_ROW),
        rows=descriptor(call, index, ROWS),
        padded=descriptor(call, index, PADDED),
        padding_id=descriptor(call, index, PADDING_ID),
        pooling=pooling,
        table=descriptor(call, index, TABLE),
        skips=descriptor(call, index, SKIPS),
        counter=descriptor(call, index, COUNTER),
        joined_column=descriptor(call, index, JOINED_COLUMN),
    )


@inline
def ids_of(feature: FeatureView, bag: int) -> Pointer:
    """Returns a pointer that gives the ids of `bag` when it is indexed with their positions."""
    return pointer(feature.ids + bag * feature.gap, int64)


@inline
def bag_range(feature: FeatureView, bag: int) -> tuple[int, int]:
    """Returns the range of a bag's positions. It stays within the feature even where the offsets are bad."""
    count = feature.end - feature.start
    if feature.is_jagged:
        offsets = pointer(feature.offsets, int64)
        low, high = max(offsets[bag], 0), max(offsets[bag + 1], 0)
    else:
        low, high = bag * feature.bag_length, (bag + 1) * feature.bag_length
    return feature.start + min(low, count), feature.start + min(high, count)


@inline
def has_single_ids(feature: FeatureView) -> bool:
    """Returns whether each bag has exactly one id, so that bag `b` is position `feature.start + b`."""
    return not feature.is_jagged and feature.end - feature.start == feature.bags


@inline
def single_ids(feature: FeatureView) -> tuple[Pointer, int]:
    """Returns the ids of a feature that `has_single_ids`, and the step in them from one bag's to the next."""
    return pointer(feature.ids + 8 * feature.start, int64), 1 + feature.gap // 8


@inline
def offsets_fit(call: Call) -> bool:
    fits = True
    for member in range(call.members if call.header_stride else 1):
        ids = pointer(call.header + member * call.header_stride, int64)
        for feature in range(call.features):
            first, last = header(call, member, feature, OFFSETS), header(call, member, feature + 1, OFFSETS) - 1
            if first <= last:
                fits &= ids[first] == 0 and ids[last] <= size(call, member, feature, VALUES)
                for position in range(first, last):
                    fits &= ids[position] <= ids[position + 1]
    return fits


@inline
def is_padding(feature: FeatureView, value: int) -> bool:
    return feature.padded != 0 and value == feature.padding_id


@inline
def is_usable(feature: FeatureView, value: int) -> bool:
    return uint64(value) < uint64(feature.rows) and value != feature.padding_id


@inline
def is_temporary(call: Call, value: int) -> bool:
    return uint64(FIRST_TEMPORARY - value) < uint64(call.temporary_count)


@inline
def divisor(feature: FeatureView, length: int) -> float:
    if feature.pooling == MEAN:
        return float(max(length, 1))
    return math.sqrt(max(length, 1)) if feature.pooling == SQRTN else 1.0


@inline
def hyper_of(call: Call, member: int, table: int) -> int:
    return call.hyper + member * call.hyper_stride + 8 * table * call.hyper_count


@inline
def counter_of(call: Call, member: int, index: int) -> int:
    return pointer(call.counters + member * call.counters_stride, int64)[index]
