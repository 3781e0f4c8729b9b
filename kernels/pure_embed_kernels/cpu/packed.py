"""How kernels read packed ids."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numba import int64, uint64

from ..call import layout as L
from .intrinsics import pointer
from .launch import inline


class Feature(NamedTuple):
    """One feature of one member. Positions count from the start of the packed ids."""

    ids: int
    start: int
    end: int
    first_bag: int
    bags: int
    offsets: int  # 0 unless the bags are jagged
    bag_length: int
    weights: int  # the address that position 0 would have, or 0
    first_row: int
    rows: int
    padded: int
    padding_id: int  # -1 if not `padded`
    pooling: int
    table: int
    skips: int
    counter: int


@inline
def header(call: Any, member: int, feature: int, column: int) -> int:
    return pointer(call.ids + member * call.ids_stride, int64)[feature * L.HEADER_WIDTH + column]


@inline
def described(call: Any, feature: int, column: int) -> int:
    return pointer(call.descriptors, int64)[feature * L.DESCRIPTOR_WIDTH + column]


@inline
def headers_fit(call: Any) -> bool:
    """Whether every part that the headers name lies within its tensor. Users can change any leaf."""
    if call.bags > L.MAX_IDS:
        return False
    for member in range(call.members if call.ids_stride else 1):
        fits = header(call, member, 0, L.OUTPUTS) == 0 and header(call, member, call.features, L.OUTPUTS) == call.bags
        for column in range(L.HEADER_WIDTH):
            limit = call.weights_length if column == L.WEIGHTS else call.bags if column == L.OUTPUTS else call.length
            previous = 0
            for feature in range(call.features + 1):
                start = header(call, member, feature, column)
                fits &= previous <= start <= limit
                previous = start
        if not fits:
            return False
        for feature in range(call.features):
            count, offsets = size(call, member, feature, L.VALUES), size(call, member, feature, L.OFFSETS)
            bags, weights = size(call, member, feature, L.OUTPUTS), size(call, member, feature, L.WEIGHTS)
            if described(call, feature, L.POOLING) == L.UNPOOLED:
                fits &= bags == count
            elif offsets:
                fits &= offsets == bags + 1
            else:
                fits &= count % bags == 0 if bags else count == 0
            if not fits or (weights != 0 and weights != count):
                return False
    return True


@inline
def size(call: Any, member: int, feature: int, column: int) -> int:
    return header(call, member, feature + 1, column) - header(call, member, feature, column)


@inline
def feature_of(call: Any, member: int, index: int, weight_bytes: int) -> Any:
    ids, start = call.ids + member * call.ids_stride, header(call, member, index, L.VALUES)
    end, bags = header(call, member, index + 1, L.VALUES), size(call, member, index, L.OUTPUTS)
    pooling, offsets, weights = described(call, index, L.POOLING), 0, 0
    bag_length = (end - start) // max(bags, 1)
    if size(call, member, index, L.OFFSETS):
        if pooling == L.UNPOOLED:  # a bag for each id; those past the last offset are empty
            last = pointer(ids, int64)[header(call, member, index + 1, L.OFFSETS) - 1]
            end = start + max(0, min(last, end - start))
        else:
            offsets = ids + 8 * header(call, member, index, L.OFFSETS)
    if size(call, member, index, L.WEIGHTS):
        first_weight = header(call, member, index, L.WEIGHTS)
        weights = call.weights + member * call.weights_stride + (first_weight - start) * weight_bytes
    return Feature(
        ids,
        start,
        end,
        header(call, member, index, L.OUTPUTS),
        bags,
        offsets,
        bag_length,
        weights,
        described(call, index, L.FIRST_ROW),
        described(call, index, L.ROWS),
        described(call, index, L.PADDED),
        described(call, index, L.PADDING_ID),
        pooling,
        described(call, index, L.TABLE),
        described(call, index, L.SKIPS),
        described(call, index, L.COUNTER),
    )


@inline
def bag_range(feature: Any, bag: int) -> tuple[int, int]:
    """The positions of a bag. They stay within the feature even where its offsets are bad."""
    count = feature.end - feature.start
    if feature.offsets:
        offsets = pointer(feature.offsets, int64)
        low, high = max(offsets[bag], 0), max(offsets[bag + 1], 0)
    else:
        low, high = bag * feature.bag_length, (bag + 1) * feature.bag_length
    return feature.start + min(low, count), feature.start + min(high, count)


@inline
def has_single_ids(feature: Any) -> bool:
    """Whether bag `b` is position `feature.start + b`."""
    return not feature.offsets and feature.end - feature.start == feature.bags


@inline
def offsets_fit(call: Any) -> bool:
    fits = True
    for member in range(call.members if call.ids_stride else 1):
        ids = pointer(call.ids + member * call.ids_stride, int64)
        for feature in range(call.features):
            first, last = header(call, member, feature, L.OFFSETS), header(call, member, feature + 1, L.OFFSETS) - 1
            if first <= last:
                fits &= ids[first] == 0 and ids[last] <= size(call, member, feature, L.VALUES)
                for at in range(first, last):
                    fits &= ids[at] <= ids[at + 1]
    return fits


@inline
def is_padding(feature: Any, value: int) -> bool:
    return feature.padded != 0 and value == feature.padding_id


@inline
def is_usable(feature: Any, value: int) -> bool:
    return uint64(value) < uint64(feature.rows) and value != feature.padding_id


@inline
def divisor(feature: Any, length: int) -> float:
    if feature.pooling == L.MEAN:
        return float(max(length, 1))
    return math.sqrt(max(length, 1)) if feature.pooling == L.SQRTN else 1.0


@inline
def hyper_of(call: Any, member: int, table: int) -> int:
    return call.hyper + member * call.hyper_stride + 8 * table * call.hyper_count


@inline
def counter_of(call: Any, member: int, index: int) -> int:
    return pointer(call.counters + member * call.counters_stride, int64)[index]
