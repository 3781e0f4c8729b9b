"""Checks a call's ids and sorts each table's by row, so that an update meets each row once.

A key holds a row in its high half and the number of an entry in its low half. An entry is the address of a gradient
and its scale: one for each bag, or for each id where the ids of a bag differ in either. Ids that count for nothing
get the row just past the table, and sort last. The sort is a stable radix sort over only the bits that rows use.

One task takes a small table through every phase while it is in cache. A table too large to balance so is cut into
pieces, and then each phase is a launch.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import float32, float64, int32, int64

from .. import layout as L
from . import packed
from .intrinsics import atomic_add, atomic_max, pointer, stack_words, unpack
from .launch import inline
from .lookup import SUM_BLOCK
from .packed import DISTINCT, HOT, SPLIT

DIGIT_BITS = 11
BUCKETS = 1 << DIGIT_BITS
_BUCKET_WORDS = BUCKETS // 2
ENTRY_BYTES = 16


class Sorting(NamedTuple):
    phase: int
    pieces: int
    split_above: int
    sorts: int  # 1 where members share their ids, or else one for each
    grads: int  # for each feature, the address of its gradient and its number of rows
    shares: int  # the gradients of max-pooled ids, by position
    row_bytes: int
    keys: int
    spare: int
    entries: int
    entries_stride: int
    histograms: int
    faults: int  # the new counters, one set for each member
    faults_stride: int


@inline
def row_of(key: int) -> int:
    return (key >> 32) & 0xFFFFFFFF


@inline
def table_end(call: Any, first: int) -> int:
    """The feature after the last one that shares a table with feature `first`."""
    end = first + 1
    while end < call.features and packed.described(call, end, L.TABLE) == packed.described(call, first, L.TABLE):
        end += 1
    return end


@inline
def is_frozen(call: Any, member: int, table: int) -> bool:
    return pointer(packed.hyper_of(call, member, table), float64)[L.FROZEN] != 0


@inline
def _bit_length(number: int) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@inline
def _count_bad_id(call: Any, own: Any, sort: int, feature: Any, value: int) -> None:
    if not feature.skips:
        packed.fail(call)
    for member in range(call.members) if own.sorts == 1 else range(sort, sort + 1):
        counters = own.faults + member * own.faults_stride + 8 * feature.counter
        atomic_add(counters + 8 * L.BAD_IDS, 1)
        atomic_max(counters + 8 * L.WORST_ID, value)


@inline
def _count_digits(keys: Any, low: int, high: int, shift: int, mask: int, counts: Any) -> None:
    for digit in range(mask + 1):
        counts[digit] = 0
    for at in range(low, high):
        counts[(keys[at] >> shift) & mask] += 1


@inline
def _scatter(keys: Any, to: Any, low: int, high: int, shift: int, mask: int, places: Any) -> None:
    for at in range(low, high):
        key = keys[at]
        digit = (key >> shift) & mask
        place = places[digit]
        to[place], places[digit] = key, place + 1


@inline
def _place(counts: Any, pieces: int, piece: int, start: int, mask: int, places: Any) -> None:
    """Where one piece's keys of each digit go: after all lower digits, and that digit's keys of earlier pieces."""
    for digit in range(mask + 1):
        for other in range(pieces):
            if other == piece:
                places[digit] = start
            start += counts[other * BUCKETS + digit]


@inline
def _survey(call: Any, keys: Any, start: int, end: int, low: int, high: int, rows: int) -> None:
    """Counts the rows that begin in `[low, high)`, and notes whether one fills a whole block."""
    distinct = 1 if low == start and low < high else 0
    for at in range(max(low, start + 1), high):
        distinct += row_of(keys[at]) != row_of(keys[at - 1])
    atomic_add(call.status + 8 * DISTINCT, distinct)
    for at in range(low + (start - low) % SUM_BLOCK, min(high, end - SUM_BLOCK + 1), SUM_BLOCK):
        if row_of(keys[at]) == row_of(keys[at + SUM_BLOCK - 1]) < rows:
            pointer(call.status, int64)[HOT] = 1


def sort_ids(double: bool) -> Any:
    real = float64 if double else float32
    weight_bytes = 8 if double else 4

    @inline
    def write_keys(call: Any, own: Any, sort: int, index: int, piece: int, pieces: int, keys: Any) -> None:
        feature = packed.feature_of(call, sort, index, weight_bytes)
        ids, weights = pointer(feature.ids, int64), pointer(feature.weights, real)
        entries = own.entries + sort * own.entries_stride
        addresses, scales = pointer(entries, int64), pointer(entries, real)
        grads, nowhere = pointer(own.grads, int64)[2 * index], feature.rows << 32
        by_id = feature.weights != 0 or feature.pooling == L.MAX
        for bag in range(feature.bags * piece // pieces, feature.bags * (piece + 1) // pieces):
            low, high = packed.bag_range(feature, bag)
            entry, length = feature.first_bag + bag, high - low
            for at in range(low, high):
                value = ids[at]
                if packed.is_usable(feature, value):
                    keys[at] = value << 32 | (call.bags + at if by_id else entry)
                else:
                    keys[at] = nowhere
                    length -= 1
                    if not packed.is_padding(feature, value):
                        _count_bad_id(call, own, sort, feature, value)
            scale = 1.0 if feature.pooling == L.SUM else 1 / packed.divisor(feature, length)
            grad = grads + bag * own.row_bytes
            for at in range(low, high) if by_id else range(0):
                addresses[2 * (call.bags + at)] = own.shares + at * own.row_bytes if feature.pooling == L.MAX else grad
                scales[((call.bags + at) * ENTRY_BYTES + 8) // weight_bytes] = (
                    scale * weights[at] if feature.weights else scale
                )
            addresses[2 * entry], scales[(entry * ENTRY_BYTES + 8) // weight_bytes] = grad, scale
        if piece == 0:
            used = packed.bag_range(feature, feature.bags - 1)[1] if feature.bags else feature.start
            for at in range(used, packed.header(call, sort, index + 1, L.VALUES)):
                keys[at] = nowhere

    @inline
    def advance(call: Any, own: Any, sort: int, first: int, piece: int) -> None:
        """Does one piece of a table's phase, or all of a small table."""
        last = table_end(call, first)
        start, end = packed.header(call, sort, first, L.VALUES), packed.header(call, sort, last, L.VALUES)
        rows, table = packed.described(call, first, L.ROWS), packed.described(call, first, L.TABLE)
        pieces = own.pieces if end - start > own.split_above else 1
        frozen = True
        for member in range(call.members) if own.sorts == 1 else range(sort, sort + 1):
            frozen &= is_frozen(call, member, table)
        if frozen or piece >= pieces or (pieces == 1 and own.phase):
            return
        bits = _bit_length(rows)
        passes = -(-bits // max(4, min(DIGIT_BITS, _bit_length(end - start))))
        digit_bits = -(-bits // max(passes, 1))
        mask, phases = (1 << digit_bits) - 1, 2 * passes + 2
        low, high = start + (end - start) * piece // pieces, start + (end - start) * (piece + 1) // pieces
        places, histograms = pointer(stack_words(_BUCKET_WORDS), int32), stack_words(_BUCKET_WORDS)
        if pieces > 1:
            atomic_max(call.status + 8 * SPLIT, phases)
            # Split tables start at least `split_above` apart.
            slot = sort * (call.length // own.split_above + 1) + start // own.split_above
            histograms = own.histograms + 4 * BUCKETS * pieces * slot
        for phase in range(phases) if pieces == 1 else range(own.phase, min(own.phase + 1, phases)):
            done = max(phase - 1, 0) // 2
            # The last pass ends in `keys`.
            here, there = (own.spare, own.keys) if (passes - done) % 2 else (own.keys, own.spare)
            keys, shift = pointer(here + 8 * sort * call.length, int64), 32 + done * digit_bits
            if phase == 0:
                for index in range(first, last):
                    write_keys(call, own, sort, index, piece, pieces, keys)
            elif phase == phases - 1:
                _survey(call, keys, start, end, low, high, rows)
            elif phase % 2:
                _count_digits(keys, low, high, shift, mask, pointer(histograms + 4 * BUCKETS * piece, int32))
            else:
                _place(pointer(histograms, int32), pieces, piece, start, mask, places)
                _scatter(keys, pointer(there + 8 * sort * call.length, int64), low, high, shift, mask, places)

    @inline
    def body(address: int) -> None:
        call = packed.arguments(address)
        own = unpack(call.own, Sorting)
        if own.phase == 0:
            # Bad offsets would leave keys unwritten, so no thread starts on them.
            fits = packed.headers_fit(call) and packed.offsets_fit(call)
            for sort in range(own.sorts):
                for index in range(call.features):
                    fits &= packed.size(call, sort, index, L.OUTPUTS) == pointer(own.grads, int64)[2 * index + 1]
            if not fits:
                packed.fail(call)
                return
        tasks = call.features * own.pieces
        while True:
            ticket = atomic_add(call.status, 1)
            if ticket >= own.sorts * tasks:
                break
            first = ticket % tasks // own.pieces
            if first == 0 or packed.described(call, first, L.TABLE) != packed.described(call, first - 1, L.TABLE):
                advance(call, own, ticket // tasks, first, ticket % own.pieces)

    return body
