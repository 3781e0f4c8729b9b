"""Checks a call's ids and sorts each table's by row, so that an update meets each row once.

A key holds a row in its high half and the number of an entry in its low half. An entry is the address of a gradient
and its scale: one for each bag, or for each id where the ids of a bag differ in either. Where they follow from the
bag's number alone, none is written. Ids that count for nothing get the row just past the table, and sort last. The
sort is a stable radix sort over only the bits that rows use.

One thread takes a small table through every phase while it is in cache. A table too large to balance so is cut into
pieces, and then each phase is a launch.
"""

from __future__ import annotations

from typing import NamedTuple

from numba import float32, float64, int32, int64

from ..call.counters import BAD_IDS, WORST_ID
from ..call.descriptors import JOINED_COLUMN, MAX, POOLING, ROWS, SUM, TABLE, UNPOOLED
from ..call.header import OUTPUTS, VALUES, WEIGHTS
from ..call.row_format import FROZEN
from . import read_ids
from .arguments import DISTINCT, HOT, PHASES, Call, arguments_at, call_at, claim, fail
from .drivers import Body, inline
from .intrinsics import Pointer, atomic_add, atomic_max, pointer, prefetch, stack_words, unpack
from .lookup import SUM_BLOCK
from .read_ids import FeatureView

DIGIT_BITS = 12  # two passes serve 16M rows
BUCKETS = 1 << DIGIT_BITS
_BUCKET_WORDS = BUCKETS // 2
ENTRY_BYTES = 16
_LEAST_IDS = 1024


class UpdateArguments(NamedTuple):
    """What the sort and the rule take beyond a `Call`."""

    keys: int  # the start of the scratch memory, whose other parts are given as offsets from here
    new_counters: int  # one set for each member
    grads: int  # one tensor for all features, unless there are `grad_addresses`
    rule_threads: int
    phase: int  # of the sort of split tables
    split_above: int  # ids of a table
    sorts: int  # 1 where members share their ids, or else one for each
    row_bytes: int  # of a gradient
    grads_stride: int
    grad_addresses: int  # where in the block those of each feature's gradient lie, or 0
    grad_sizes: int  # their numbers of elements, for one member
    spare_at: int
    entries_at: int
    entries_stride: int
    histograms_at: int
    new_counters_stride: int
    only_hot_blocks: int
    has_block_sums: int  # otherwise a row's owner sums its blocks
    block_sums_at: int
    has_log: int
    log_rows: int
    log_capacity: int
    log_filled: int  # the address of the log's count of entries
    logs_rows_once: int
    logged_rows: int  # see `UndoLog`
    has_where: int
    where: int
    where_stride: int
    tables: int  # their descriptors
    total_rows: int
    is_keyed: int
    key_index: int  # a row's noise depends on its key


@inline
def first_gradient(call: Call, own: UpdateArguments, sort: int, index: int, real_bytes: int) -> int:
    """The address of the gradient of a feature's first bag, for the first member."""
    if own.grad_addresses:
        return pointer(call.status + own.grad_addresses, int64)[index]
    if call.joined_bytes:
        return own.grads + read_ids.described(call, index, JOINED_COLUMN) * real_bytes
    return own.grads + read_ids.header(call, sort, index, OUTPUTS) * own.row_bytes


@inline
def gradient_step(call: Call, own: UpdateArguments) -> int:
    """Bytes from the gradient of one bag to that of the next."""
    return call.joined_bytes if call.joined_bytes else own.row_bytes


@inline
def row_of(key: int) -> int:
    return (key >> 32) & 0xFFFFFFFF


@inline
def entry_of(key: int) -> int:
    return key & 0xFFFFFFFF


@inline
def table_end(call: Call, first: int) -> int:
    """The feature after the last one that shares a table with feature `first`."""
    end = first + 1
    while end < call.features and read_ids.described(call, end, TABLE) == read_ids.described(call, first, TABLE):
        end += 1
    return end


@inline
def needs_entries(call: Call, sort: int, first: int, last: int) -> bool:
    """Whether a table's gradients are scaled, or lie in several tensors."""
    pooling = read_ids.described(call, first, POOLING)
    is_plain = (pooling == SUM) | (pooling == UNPOOLED)
    return last > first + 1 or not is_plain or read_ids.size(call, sort, first, WEIGHTS) != 0


@inline
def is_frozen(call: Call, member: int, table: int) -> bool:
    return pointer(read_ids.hyper_of(call, member, table), float64)[FROZEN] != 0


@inline
def _bit_length(number: int) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@inline
def _count_bad_id(call: Call, own: UpdateArguments, sort: int, feature: FeatureView, value: int) -> None:
    if not feature.skips:
        fail(call)
    for member in range(call.members) if own.sorts == 1 else range(sort, sort + 1):
        counters = own.new_counters + member * own.new_counters_stride + 8 * feature.counter
        atomic_add(counters + 8 * BAD_IDS, 1)
        atomic_max(counters + 8 * WORST_ID, value)


@inline
def _count_digits(keys: Pointer, low: int, high: int, shift: int, mask: int, counts: Pointer, to: int) -> None:
    """Also fetches `to`, in order: the scatter would miss the cache at random."""
    for digit in range(mask + 1):
        counts[digit] = 0
    for at in range(low, high):
        counts[(keys[at] >> shift) & mask] += 1
        prefetch(to + 8 * at)


@inline
def _scatter(keys: Pointer, to: Pointer, low: int, high: int, shift: int, mask: int, places: Pointer) -> None:
    for at in range(low, high):
        key = keys[at]
        digit = (key >> shift) & mask
        place = places[digit]
        to[place], places[digit] = key, place + 1


@inline
def _place(counts: Pointer, pieces: int, piece: int, start: int, mask: int, places: Pointer) -> None:
    """Where one piece's keys of each digit go: after all lower digits, and that digit's keys of earlier pieces."""
    if pieces == 1:
        for digit in range(mask + 1):
            places[digit] = start
            start += counts[digit]
        return
    for digit in range(mask + 1):
        for other in range(pieces):
            if other == piece:
                places[digit] = start
            start += counts[other * BUCKETS + digit]


@inline
def fills_block(keys: Pointer, at: int, rows: int) -> bool:
    return row_of(keys[at]) == row_of(keys[at + SUM_BLOCK - 1]) < rows


@inline
def blocks_in(start: int, end: int, low: int, high: int) -> range:
    """The whole blocks of a table's keys `[start, end)` that begin in `[low, high)`."""
    return range(low + (start - low) % SUM_BLOCK, min(high, end - SUM_BLOCK + 1), SUM_BLOCK)


@inline
def _survey(call: Call, keys: Pointer, start: int, end: int, low: int, high: int, rows: int) -> int:
    """Counts the rows that begin in `[low, high)`, and notes the most keys there in blocks that one row fills."""
    distinct, hot, hottest = 1 if low == start and low < high else 0, 0, 0
    for at in range(max(low, start + 1), high):
        distinct += row_of(keys[at]) != row_of(keys[at - 1])
    for at in blocks_in(start, end, low, high):
        hot = hot + SUM_BLOCK if fills_block(keys, at, rows) else 0
        hottest = max(hottest, hot)
    if hottest:
        atomic_max(call.status + 8 * HOT, hottest)
    return distinct


@inline
def _write_key(
    call: Call, own: UpdateArguments, sort: int, feature: FeatureView, keys: Pointer, bag: int, at: int, entry: int
) -> bool:
    value = read_ids.ids_of(feature, bag)[at]
    if read_ids.is_usable(feature, value):
        keys[at] = value << 32 | entry
        return True
    keys[at] = feature.rows << 32
    if read_ids.is_temporary(call, value):
        return True
    if not read_ids.is_padding(feature, value):
        _count_bad_id(call, own, sort, feature, value)
    return False


@inline
def _is_sound(call: Call, own: UpdateArguments, dim: int) -> bool:
    fits = read_ids.headers_fit(call) and read_ids.offsets_fit(call)
    if own.grad_addresses:
        for index in range(call.features):
            elements = pointer(own.grad_sizes, int64)[index]
            for member in range(call.members if call.header_stride else 1):
                fits &= read_ids.size(call, member, index, OUTPUTS) * dim == elements
    return fits


def sort_ids(double: bool) -> Body:
    real = float64 if double else float32
    weight_bytes = 8 if double else 4

    @inline
    def write_entries(
        call: Call, own: UpdateArguments, sort: int, index: int, feature: FeatureView, bags: range, keys: Pointer
    ) -> None:
        weights, entries = pointer(feature.weights, real), own.keys + own.entries_at + sort * own.entries_stride
        addresses, scales = pointer(entries, int64), pointer(entries, real)
        by_id = feature.is_weighted or feature.pooling == MAX
        for bag in bags:
            low, high = read_ids.bag_range(feature, bag)
            entry, length = feature.first_bag + bag, 0
            for at in range(low, high):
                length += _write_key(call, own, sort, feature, keys, bag, at, call.bags + at if by_id else entry)
            scale = 1.0 if feature.pooling == SUM else 1 / read_ids.divisor(feature, length)
            grad = first_gradient(call, own, sort, index, weight_bytes) + bag * gradient_step(call, own)
            for at in range(low, high) if by_id else range(0):
                addresses[2 * (call.bags + at)] = (
                    own.grads + (call.bags + at) * own.row_bytes if feature.pooling == MAX else grad
                )
                scales[((call.bags + at) * ENTRY_BYTES + 8) // weight_bytes] = (
                    scale * weights[at] if feature.is_weighted else scale
                )
            addresses[2 * entry], scales[(entry * ENTRY_BYTES + 8) // weight_bytes] = grad, scale

    @inline
    def write_keys(
        call: Call, own: UpdateArguments, sort: int, first: int, last: int, piece: int, pieces: int, keys: Pointer
    ) -> None:
        for index in range(first, last):
            feature = read_ids.feature_of(call, sort, index, weight_bytes)
            bags = range(feature.bags * piece // pieces, feature.bags * (piece + 1) // pieces)
            if needs_entries(call, sort, first, last):
                write_entries(call, own, sort, index, feature, bags, keys)
            elif read_ids.has_single_ids(feature):
                for bag in bags:
                    _write_key(call, own, sort, feature, keys, bag, feature.start + bag, bag)
            else:
                for bag in bags:
                    low, high = read_ids.bag_range(feature, bag)
                    for at in range(low, high):
                        _write_key(call, own, sort, feature, keys, bag, at, bag)
            if piece == 0:
                used = read_ids.bag_range(feature, feature.bags - 1)[1] if feature.bags else feature.start
                for at in range(used, read_ids.header(call, sort, index + 1, VALUES)):
                    keys[at] = feature.rows << 32

    @inline
    def advance(
        call: Call, own: UpdateArguments, sort: int, first: int, last: int, piece: int, pieces: int, spare: int
    ) -> int:
        """Does one piece of a table's phase, or all of a small table. The last phase counts the distinct rows."""
        start, end = read_ids.header(call, sort, first, VALUES), read_ids.header(call, sort, last, VALUES)
        rows, table = read_ids.described(call, first, ROWS), read_ids.described(call, first, TABLE)
        frozen = True
        for member in range(call.members) if own.sorts == 1 else range(sort, sort + 1):
            frozen &= is_frozen(call, member, table)
        if frozen:
            return 0
        bits = _bit_length(rows)
        passes = -(-bits // max(4, min(DIGIT_BITS, _bit_length(end - start))))
        digit_bits = -(-bits // max(passes, 1))
        mask, phases, final = (1 << digit_bits) - 1, 2 * passes + 2, own.keys + 8 * sort * call.length
        low, high = start + (end - start) * piece // pieces, start + (end - start) * (piece + 1) // pieces
        places, histograms = pointer(stack_words(_BUCKET_WORDS), int32), stack_words(_BUCKET_WORDS)
        if pieces > 1:
            atomic_max(call.status + 8 * PHASES, phases)
            # Split tables start at least `split_above` apart.
            slot = sort * (call.length // own.split_above + 1) + start // own.split_above
            histograms = own.keys + own.histograms_at + 4 * BUCKETS * pieces * slot
        for phase in range(phases) if pieces == 1 else range(own.phase, min(own.phase + 1, phases)):
            done = max(phase - 1, 0) // 2
            here, there = (spare, final) if (passes - done) % 2 else (final, spare)
            keys, shift = pointer(here, int64), 32 + done * digit_bits
            if phase == 0:
                write_keys(call, own, sort, first, last, piece, pieces, keys)
            elif phase == phases - 1:
                return _survey(call, keys, start, end, low, high, rows)
            elif phase % 2:
                _count_digits(keys, low, high, shift, mask, pointer(histograms + 4 * BUCKETS * piece, int32), there)
            else:
                _place(pointer(histograms, int32), pieces, piece, start, mask, places)
                _scatter(keys, pointer(there, int64), low, high, shift, mask, places)
        return 0

    def body(address: int) -> None:
        call, own = call_at(address), unpack(arguments_at(address), UpdateArguments)
        # Bad offsets would leave keys unwritten, so no thread starts on them.
        if own.phase == 0 and not _is_sound(call, own, own.row_bytes // weight_bytes):
            fail(call)
            return
        # The spare keys of a table that this thread has finished are still in its cache, so they serve again.
        distinct, warm, capacity = 0, 0, 0
        while True:
            low, high = claim(call.status, call.threads, own.sorts * call.length, _LEAST_IDS)
            if low >= high:
                break
            for sort in range(low // call.length, (high - 1) // call.length + 1):
                last, base = 0, sort * call.length
                while last < call.features:
                    first, last = last, table_end(call, last)
                    start = read_ids.header(call, sort, first, VALUES)
                    count = read_ids.header(call, sort, last, VALUES) - start
                    pieces = call.threads if count > own.split_above else 1
                    is_done = pieces == 1 and own.phase > 0  # a small table goes through all phases in the first launch
                    if is_done or not count:
                        continue
                    for piece in range(pieces):
                        # A piece belongs to the thread that has claimed its first position.
                        if not low <= base + start + count * piece // pieces < high:
                            continue
                        if pieces == 1 and count > capacity:
                            warm, capacity = own.keys + own.spare_at + 8 * (base + start), count
                        spare = warm - 8 * start if pieces == 1 else own.keys + own.spare_at + 8 * base
                        distinct += advance(call, own, sort, first, last, piece, pieces, spare)
        atomic_add(call.status + 8 * DISTINCT, distinct)

    return body
