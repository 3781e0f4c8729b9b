"""The kernels that find keys in an index, enter new ones, and give those their first values."""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import int64, uint32, uint64

from ..call.descriptors import SALT, TABLE_WIDTH
from ..call.header import VALUES
from ..call.keying import FIRST_FACTOR, FIRST_GUEST, FIRST_HEAD, HEADS, INDEX_LINE, NEXT, PADDING, SECOND_FACTOR
from ..call.rows import RowFormat
from . import packed
from .arguments import DISTINCT, Call, call_at, claim, fail, own_at
from .intrinsics import Pointer, atomic_add, pointer, prefetch, stack_words, unpack
from .launch import called_once, inline
from .noise import row_key, table_key
from .packed import FeatureView
from .row_ops import row_ops

_LINE_BYTES = INDEX_LINE.size
# Each step along the chains is taken for so many keys before the next, so that their cache misses overlap.
_CHUNK = 512
_LEAST_IDS = 1024
_LEAST_ROWS = 256
_LINKS_AHEAD = 16


class FindArguments(NamedTuple):
    key_index: int
    only_compares: int  # then it writes nothing, and fails unless `out` and `copy` are from these ids
    out: int
    copy: int  # of the keys by position, or 0
    unseen: int  # room for a key, a table and a position for each position. The status counts them as distinct


@inline
def _head_of(index: int, room: int, key: int) -> int:
    """The address of the head of a key's chain, as in `reference.index.head_words`."""
    mixed = uint64(key * FIRST_FACTOR)
    mixed = uint64(int64(mixed ^ (mixed >> uint64(32))) * SECOND_FACTOR)
    line = int64(mixed >> uint64(33)) * room >> 31
    head = (int64(mixed >> uint64(17)) & 0xFFFF) * HEADS >> 16
    return index + _LINE_BYTES * line + 4 * (FIRST_HEAD + head)


@inline
def _link_at(address: int) -> int:
    return int64(pointer(address, uint32)[0])


@inline
def _lower_row(index: int, row: int) -> int:
    """The next in its chain, or -1."""
    link = _link_at(index + _LINE_BYTES * row + 4 * NEXT)
    return link * (link <= row) - 1


@inline
def _read_keys(feature: FeatureView, low: int, high: int, buffer: int) -> Pointer:
    """The keys of some positions, side by side."""
    if not feature.gap:
        return pointer(feature.ids + 8 * low, int64)
    keys = pointer(buffer, int64)
    bag, place = divmod(low - feature.start, feature.bag_length)
    for at in range(low, high):
        keys[at - low] = packed.ids_of(feature, bag)[at]
        place += 1
        if place == feature.bag_length:
            bag, place = bag + 1, 0
    return keys


@inline
def _find_rows(index: int, room: int, keys: Pointer, count: int, rows: Pointer) -> int:
    """Sets `rows`, to -1 for keys that are not stored, and returns the number of those. No branch depends on a key."""
    heads = pointer(stack_words(_CHUNK), int64)
    waiting = pointer(stack_words(_CHUNK), int64)
    for at in range(count):
        heads[at] = _head_of(index, room, keys[at])
    for at in range(count):
        prefetch(heads[at])
    for at in range(count):
        link = _link_at(heads[at])
        rows[at] = row = link * (link <= room) - 1
        prefetch(index + _LINE_BYTES * row)
    others = 0
    for at in range(count):  # most keys are the first of their chains
        waiting[others] = at
        others += (pointer(index + _LINE_BYTES * max(rows[at], 0), int64)[0] != keys[at]) | (rows[at] < 0)
    missing = others
    left = 0
    for turn in range(others):
        at = waiting[turn]
        rows[at] = row = _lower_row(index, max(rows[at], 0))
        prefetch(index + _LINE_BYTES * row)
        waiting[left] = at
        left += row >= 0
    while left:
        unsettled = 0
        for turn in range(left):
            at = waiting[turn]
            is_found = pointer(index + _LINE_BYTES * rows[at], int64)[0] == keys[at]
            lower = _lower_row(index, rows[at])
            rows[at] = row = lower + (rows[at] - lower) * is_found
            prefetch(index + _LINE_BYTES * row)
            missing -= is_found
            waiting[unsettled] = at
            unsettled += (not is_found) & (row >= 0)
        left = unsettled
    return missing


@inline
def _note_unseen(
    call: Call, own: FindArguments, feature: FeatureView, keys: Pointer, low: int, count: int, missing: int
) -> None:
    rows = pointer(own.out + 8 * low, int64)
    for at in range(count if feature.padded else 0):
        if keys[at] == feature.padding_id:
            missing -= rows[at] < 0
    entry = atomic_add(call.status + 8 * DISTINCT, missing)
    unseen = pointer(own.unseen, int64)
    for at in range(count):
        if packed.is_padding(feature, keys[at]):
            rows[at] = PADDING
        elif rows[at] < 0:
            rows[at] = FIRST_GUEST - entry
            unseen[entry] = keys[at]
            unseen[call.length + entry] = feature.table
            unseen[2 * call.length + entry] = low + at
            entry += 1


@inline
def _copy_or_compare(call: Call, own: FindArguments, given: Pointer, copy: Pointer, count: int) -> None:
    if not own.only_compares:
        for at in range(count):
            copy[at] = given[at]
        return
    differences = 0
    for at in range(count):
        differences |= copy[at] ^ given[at]
    if differences:
        fail(call)


def find_keys() -> Any:
    @called_once
    def translate(call: Call, own: FindArguments, number: int, low: int, high: int) -> None:
        """Some positions of a feature's values."""
        feature = packed.feature_of(call, 0, number, 0)
        index = own.key_index + _LINE_BYTES * feature.first_row
        used = packed.bag_range(feature, feature.bags - 1)[1] if feature.bags else feature.start
        stop = min(high, used, feature.end)
        for start in range(low, stop, _CHUNK):
            count = min(_CHUNK, stop - start)
            keys = _read_keys(feature, start, start + count, stack_words(_CHUNK))
            if own.copy:
                _copy_or_compare(call, own, keys, pointer(own.copy + 8 * start, int64), count)
            if own.only_compares:
                continue
            rows = pointer(own.out + 8 * start, int64)
            missing = _find_rows(index, feature.rows, keys, count, rows) if feature.rows else count
            for at in range(0 if feature.rows else count):
                rows[at] = -1
            if missing or feature.padded:
                _note_unseen(call, own, feature, keys, start, count, missing)
        for at in range(max(low, stop), 0 if own.only_compares else high):
            pointer(own.out, int64)[at] = PADDING

    @called_once
    def body(address: int) -> None:
        call, own = call_at(address), unpack(own_at(address), FindArguments)
        if not packed.headers_fit(call):
            fail(call)
            return
        first, last = packed.header(call, 0, 0, VALUES), packed.header(call, 0, call.features, VALUES)
        while True:
            low, high = claim(call.status, call.threads, call.length, _LEAST_IDS)
            if low >= high:
                break
            for start, stop in ((low, min(high, first)), (max(low, last), high)):  # the header, and the offsets
                given, out = pointer(call.header + 8 * start, int64), pointer(own.out + 8 * start, int64)
                _copy_or_compare(call, own, given, out, stop - start)
            for number in range(call.features):
                start = max(low, packed.header(call, 0, number, VALUES))
                stop = min(high, packed.header(call, 0, number + 1, VALUES))
                if start < stop:
                    translate(call, own, number, start, stop)

    return body


class LinkArguments(NamedTuple):
    key_index: int
    spans: int
    entries: int
    rows: int
    keys: int
    tables: int


@inline
def _push(index: int, room: int, row: int) -> None:
    line = index + _LINE_BYTES * row
    head = pointer(_head_of(index, room, pointer(line, int64)[0]), uint32)
    pointer(line, uint32)[NEXT] = head[0]
    head[0] = row + 1


def link_keys() -> Any:
    @called_once
    def body(address: int) -> None:
        own = unpack(address, LinkArguments)
        rows, keys, tables = pointer(own.rows, int64), pointer(own.keys, int64), pointer(own.tables, int64)
        spans = pointer(own.spans, int64)
        for at in range(own.entries):
            if rows[at] >= 0:
                first_row, room = spans[2 * tables[at]], spans[2 * tables[at] + 1]
                pointer(own.key_index + _LINE_BYTES * rows[at], int64)[0] = keys[at]
                _push(own.key_index + _LINE_BYTES * first_row, room, rows[at] - first_row)

    return body


class RelinkArguments(NamedTuple):
    key_index: int  # of one table
    room: int
    stored: int


def relink_keys() -> Any:
    @called_once
    def body(address: int) -> None:
        own = unpack(address, RelinkArguments)
        for row in range(own.room):
            line = pointer(own.key_index + _LINE_BYTES * row, int64)
            line[1] = line[2] = 0
        for row in range(own.stored):
            later = pointer(own.key_index + _LINE_BYTES * min(row + _LINKS_AHEAD, own.stored - 1), int64)[0]
            prefetch(_head_of(own.key_index, own.room, later))
            _push(own.key_index, own.room, row)

    return body


class FirstArguments(NamedTuple):
    """The address of each buffer follows these."""

    claimed: int
    threads: int
    entries: int
    rows: int
    keys: int
    tables: int
    descriptors: int  # of the tables
    hyper: int
    hyper_count: int
    seed: int


def write_first_values(form: RowFormat) -> Any:
    """`form` is from `first_rule`."""
    ops = row_ops(form)

    @called_once
    def body(address: int) -> None:
        own = unpack(address, FirstArguments)
        buffers = ops.listed_addresses(address + 8 * len(own))
        rows, keys, tables = pointer(own.rows, int64), pointer(own.keys, int64), pointer(own.tables, int64)
        seed = pointer(own.seed, int64)[0]
        while True:
            low, high = claim(address, own.threads, own.entries, _LEAST_ROWS)
            if low >= high:
                break
            for at in range(low, high):
                if rows[at] >= 0:
                    key = table_key(seed, 0, pointer(own.descriptors, int64)[TABLE_WIDTH * tables[at] + SALT])
                    uniforms = ops.rule_uniforms(own.hyper + 8 * own.hyper_count * tables[at], 0)
                    ops.apply_rule(buffers, rows[at], uniforms, ops.new_sum(), 0, row_key(key, keys[at]))

    return body
