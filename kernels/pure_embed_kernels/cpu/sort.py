"""Checks a call's ids and sorts each table's by row, so that an update meets each row once.

A sort key holds a row in its high half and the number of an *entry* in its low half. An entry is the address of a
gradient and its scale. There is one for each bag, or one for each id where the ids of a bag differ in either. No
entries are written where they follow from the bag's number alone. Ids that get no update, such as padding, have the row
just past the table, so they sort last. The sort is a stable radix sort over only the bits that rows use.

One thread takes a small table through every phase while it is in cache. A table so large that one thread would hold up
the others is *split* into pieces, and then each phase is a launch.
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
    """The arguments that the sort and the rule take in addition to a `Call`."""

    keys: int  # the start of the scratch memory, and the origin of the offsets whose names end in `_at`
    new_counters: int  # one set for each member
    grads: int  # one tensor for all features, unless there are `grad_addresses`
    rule_threads: int
    phase: int  # the phase that this launch runs for split tables
    split_above: int  # a table with more ids than this is split
    sorts: int  # 1 where members share their ids, or else one for each
    row_bytes: int  # of a gradient
    grads_stride: int
    grad_addresses: int  # the offset in the block of the addresses of each feature's gradient, or 0
    grad_sizes: int  # the number of elements in each of those gradients, for one member
    spare_at: int
    entries_at: int
    entries_stride: int
    histograms_at: int
    new_counters_stride: int
    only_hot_blocks: int
    has_block_sums: int  # if not set, the thread that updates a row also sums its blocks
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
    tables: int  # the address of the tables' descriptors
    total_rows: int
    is_keyed: int
    key_index: int  # needed because a row's noise depends on its key


@inline
def first_gradient(call: Call, args: UpdateArguments, sort: int, index: int, real_bytes: int) -> int:
    """Returns the address of the gradient of a feature's first bag, for the first member."""
    if args.grad_addresses:
        return pointer(call.status + args.grad_addresses, int64)[index]
    if call.joined_bytes:
        return args.grads + read_ids.descriptor(call, index, JOINED_COLUMN) * real_bytes
    return args.grads + read_ids.header(call, sort, index, OUTPUTS) * args.row_bytes


@inline
def gradient_step(call: Call, args: UpdateArguments) -> int:
    """Returns the bytes from the gradient of one bag to that of the next."""
    return call.joined_bytes if call.joined_bytes else args.row_bytes


@inline
def row_of(key: int) -> int:
    return (key >> 32) & 0xFFFFFFFF


@inline
def entry_of(key: int) -> int:
    return key & 0xFFFFFFFF


@inline
def table_end(call: Call, first: int) -> int:
    """Returns the feature after the last one that shares a table with feature `first`."""
    end = first + 1
    while end < call.features and read_ids.descriptor(call, end, TABLE) == read_ids.descriptor(call, first, TABLE):
        end += 1
    return end


@inline
def needs_entries(call: Call, sort: int, first: int, last: int) -> bool:
    """Returns whether a table's gradients are scaled, or lie in several tensors."""
    pooling = read_ids.descriptor(call, first, POOLING)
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
def _count_bad_id(call: Call, args: UpdateArguments, sort: int, feature: FeatureView, value: int) -> None:
    if not feature.skips:
        fail(call)
    for member in range(call.members) if args.sorts == 1 else range(sort, sort + 1):
        counters = args.new_counters + member * args.new_counters_stride + 8 * feature.counter
        atomic_add(counters + 8 * BAD_IDS, 1)
        atomic_max(counters + 8 * WORST_ID, value)


@inline
def _count_digits(keys: Pointer, low: int, high: int, shift: int, mask: int, counts: Pointer, to: int) -> None:
    """Counts the keys with each digit. It also prefetches `to` in order, as the scatter would miss it at random."""
    for digit in range(mask + 1):
        counts[digit] = 0
    for position in range(low, high):
        counts[(keys[position] >> shift) & mask] += 1
        prefetch(to + 8 * position)


@inline
def _scatter(keys: Pointer, to: Pointer, low: int, high: int, shift: int, mask: int, starts: Pointer) -> None:
    for position in range(low, high):
        key = keys[position]
        digit = (key >> shift) & mask
        target = starts[digit]
        to[target], starts[digit] = key, target + 1


@inline
def _digit_starts(counts: Pointer, pieces: int, piece: int, start: int, mask: int, starts: Pointer) -> None:
    """Sets where a piece's keys of each digit go: after all lower digits, and after those of earlier pieces."""
    if pieces == 1:
        for digit in range(mask + 1):
            starts[digit] = start
            start += counts[digit]
        return
    for digit in range(mask + 1):
        for other in range(pieces):
            if other == piece:
                starts[digit] = start
            start += counts[other * BUCKETS + digit]


@inline
def fills_block(keys: Pointer, position: int, rows: int) -> bool:
    """Returns whether one row of the table has all the keys of the block that starts at `position`."""
    return row_of(keys[position]) == row_of(keys[position + SUM_BLOCK - 1]) < rows


@inline
def blocks_in(start: int, end: int, low: int, high: int) -> range:
    """Returns the starts in `[low, high)` of the whole blocks of a table's keys `[start, end)`."""
    return range(low + (start - low) % SUM_BLOCK, min(high, end - SUM_BLOCK + 1), SUM_BLOCK)


@inline
def _count_rows(call: Call, keys: Pointer, start: int, end: int, low: int, high: int, rows: int) -> int:
    """Counts the rows that begin in `[low, high)`, and records the longest stretch there of blocks that a row fills."""
    distinct, hot, hottest = 1 if low == start and low < high else 0, 0, 0
    for position in range(max(low, start + 1), high):
        distinct += row_of(keys[position]) != row_of(keys[position - 1])
    for position in blocks_in(start, end, low, high):
        hot = hot + SUM_BLOCK if fills_block(keys, position, rows) else 0
        hottest = max(hottest, hot)
    if hottest:
        atomic_max(call.status + 8 * HOT, hottest)
    return distinct


@inline
def _write_key(
    call: Call,
    args: UpdateArguments,
    sort: int,
    feature: FeatureView,
    keys: Pointer,
    bag: int,
    position: int,
    entry: int,
) -> bool:
    """Writes the sort key of one position, and returns whether its id counts towards the length of its bag."""
    value = read_ids.ids_of(feature, bag)[position]
    if read_ids.is_usable(feature, value):
        keys[position] = value << 32 | entry
        return True
    keys[position] = feature.rows << 32
    if read_ids.is_temporary(call, value):
        return True
    if not read_ids.is_padding(feature, value):
        _count_bad_id(call, args, sort, feature, value)
    return False


@inline
def _inputs_fit(call: Call, args: UpdateArguments, dim: int) -> bool:
    """Returns whether the headers, the offsets and the sizes of the gradients are consistent."""
    fits = read_ids.headers_fit(call) and read_ids.offsets_fit(call)
    if args.grad_addresses:
        for index in range(call.features):
            elements = pointer(args.grad_sizes, int64)[index]
            for member in range(call.members if call.header_stride else 1):
                fits &= read_ids.size(call, member, index, OUTPUTS) * dim == elements
    return fits


def sort_ids(is_double: bool) -> Body:
    real = float64 if is_double else float32
    weight_bytes = 8 if is_double else 4

    @inline
    def write_entries(
        call: Call, args: UpdateArguments, sort: int, index: int, feature: FeatureView, bags: range, keys: Pointer
    ) -> None:
        weights, entries = pointer(feature.weights, real), args.keys + args.entries_at + sort * args.entries_stride
        addresses, scales = pointer(entries, int64), pointer(entries, real)
        by_id = feature.is_weighted or feature.pooling == MAX
        for bag in bags:
            low, high = read_ids.bag_range(feature, bag)
            entry, length = feature.first_bag + bag, 0
            for position in range(low, high):
                length += _write_key(
                    call, args, sort, feature, keys, bag, position, call.bags + position if by_id else entry
                )
            scale = 1.0 if feature.pooling == SUM else 1 / read_ids.divisor(feature, length)
            grad = first_gradient(call, args, sort, index, weight_bytes) + bag * gradient_step(call, args)
            for position in range(low, high) if by_id else range(0):
                addresses[2 * (call.bags + position)] = (
                    args.grads + (call.bags + position) * args.row_bytes if feature.pooling == MAX else grad
                )
                scales[((call.bags + position) * ENTRY_BYTES + 8) // weight_bytes] = (
                    scale * weights[position] if feature.is_weighted else scale
                )
            addresses[2 * entry], scales[(entry * ENTRY_BYTES + 8) // weight_bytes] = grad, scale

    @inline
    def write_keys(
        call: Call, args: UpdateArguments, sort: int, first: int, last: int, piece: int, pieces: int, keys: Pointer
    ) -> None:
        for index in range(first, last):
            feature = read_ids.feature_of(call, sort, index, weight_bytes)
            bags = range(feature.bags * piece // pieces, feature.bags * (piece + 1) // pieces)
            if needs_entries(call, sort, first, last):
                write_entries(call, args, sort, index, feature, bags, keys)
            elif read_ids.has_single_ids(feature):
                for bag in bags:
                    _write_key(call, args, sort, feature, keys, bag, feature.start + bag, bag)
            else:
                for bag in bags:
                    low, high = read_ids.bag_range(feature, bag)
                    for position in range(low, high):
                        _write_key(call, args, sort, feature, keys, bag, position, bag)
            if piece == 0:
                used = read_ids.bag_range(feature, feature.bags - 1)[1] if feature.bags else feature.start
                for position in range(used, read_ids.header(call, sort, index + 1, VALUES)):
                    keys[position] = feature.rows << 32

    @inline
    def run_phases(
        call: Call, args: UpdateArguments, sort: int, first: int, last: int, piece: int, pieces: int, spare: int
    ) -> int:
        """Runs one phase on a piece of a split table, or all phases on a small table.

        The last phase returns the number of distinct rows, and the others return 0.
        """
        start, end = read_ids.header(call, sort, first, VALUES), read_ids.header(call, sort, last, VALUES)
        rows, table = read_ids.descriptor(call, first, ROWS), read_ids.descriptor(call, first, TABLE)
        frozen = True
        for member in range(call.members) if args.sorts == 1 else range(sort, sort + 1):
            frozen &= is_frozen(call, member, table)
        if frozen:
            return 0
        bits = _bit_length(rows)
        passes = -(-bits // max(4, min(DIGIT_BITS, _bit_length(end - start))))
        digit_bits = -(-bits // max(passes, 1))
        mask, phases, final = (1 << digit_bits) - 1, 2 * passes + 2, args.keys + 8 * sort * call.length
        low, high = start + (end - start) * piece // pieces, start + (end - start) * (piece + 1) // pieces
        starts, histograms = pointer(stack_words(_BUCKET_WORDS), int32), stack_words(_BUCKET_WORDS)
        if pieces > 1:
            atomic_max(call.status + 8 * PHASES, phases)
            # Split tables start at least `split_above` apart.
            slot = sort * (call.length // args.split_above + 1) + start // args.split_above
            histograms = args.keys + args.histograms_at + 4 * BUCKETS * pieces * slot
        for phase in range(phases) if pieces == 1 else range(args.phase, min(args.phase + 1, phases)):
            done = max(phase - 1, 0) // 2
            source, target = (spare, final) if (passes - done) % 2 else (final, spare)
            keys, shift = pointer(source, int64), 32 + done * digit_bits
            if phase == 0:
                write_keys(call, args, sort, first, last, piece, pieces, keys)
            elif phase == phases - 1:
                return _count_rows(call, keys, start, end, low, high, rows)
            elif phase % 2:
                _count_digits(keys, low, high, shift, mask, pointer(histograms + 4 * BUCKETS * piece, int32), target)
            else:
                _digit_starts(pointer(histograms, int32), pieces, piece, start, mask, starts)
                _scatter(keys, pointer(target, int64), low, high, shift, mask, starts)
        return 0

    def body(address: int) -> None:
        call, args = call_at(address), unpack(arguments_at(address), UpdateArguments)
        # Bad offsets would leave keys unwritten, so no thread starts on them.
        if args.phase == 0 and not _inputs_fit(call, args, args.row_bytes // weight_bytes):
            fail(call)
            return
        # The spare keys of a table that this thread has finished are still in its cache, so they serve again.
        distinct, warm_spare, warm_capacity = 0, 0, 0
        while True:
            low, high = claim(call.status, call.threads, args.sorts * call.length, _LEAST_IDS)
            if low >= high:
                break
            for sort in range(low // call.length, (high - 1) // call.length + 1):
                last, base = 0, sort * call.length
                while last < call.features:
                    first, last = last, table_end(call, last)
                    start = read_ids.header(call, sort, first, VALUES)
                    count = read_ids.header(call, sort, last, VALUES) - start
                    pieces = call.threads if count > args.split_above else 1
                    is_done = (
                        pieces == 1 and args.phase > 0
                    )  # a small table goes through all phases in the first launch
                    if is_done or not count:
                        continue
                    for piece in range(pieces):
                        # A piece belongs to the thread that has claimed its first position.
                        if not low <= base + start + count * piece // pieces < high:
                            continue
                        if pieces == 1 and count > warm_capacity:
                            warm_spare, warm_capacity = args.keys + args.spare_at + 8 * (base + start), count
                        spare = warm_spare - 8 * start if pieces == 1 else args.keys + args.spare_at + 8 * base
                        distinct += run_phases(call, args, sort, first, last, piece, pieces, spare)
        atomic_add(call.status + 8 * DISTINCT, distinct)

    return body
