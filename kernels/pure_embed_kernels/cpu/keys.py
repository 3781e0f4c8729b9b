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
_CHUNK = 256
_LEAST_IDS = 1024
_LEAST_ROWS = 256
_LINKS_AHEAD = 16


class FindArguments(NamedTuple):
    index: int
    out: int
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
        prefetch(heads[at])
    left = 0
    for at in range(count):
        link = _link_at(heads[at])
        rows[at] = row = (link if link <= room else 0) - 1
        prefetch(index + _LINE_BYTES * row)
        waiting[left] = at
        left += row >= 0
    missing = count
    while left:
        unsettled = 0
        for turn in range(left):
            at = waiting[turn]
            line = index + _LINE_BYTES * rows[at]
            link = _link_at(line + 4 * NEXT)
            lower = (link if link <= rows[at] else 0) - 1
            is_found = pointer(line, int64)[0] == keys[at]
            rows[at] = row = rows[at] if is_found else lower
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


def find_keys() -> Any:
    @called_once
    def translate(call: Call, own: FindArguments, number: int, low: int, high: int) -> None:
        """Some positions of a feature's values."""
        feature = packed.feature_of(call, 0, number, 0)
        index = own.index + _LINE_BYTES * feature.first_row
        used = packed.bag_range(feature, feature.bags - 1)[1] if feature.bags else feature.start
        stop = min(high, used, feature.end)
        for start in range(low, stop, _CHUNK):
            count = min(_CHUNK, stop - start)
            keys = _read_keys(feature, start, start + count, stack_words(_CHUNK))
            rows = pointer(own.out + 8 * start, int64)
            missing = _find_rows(index, feature.rows, keys, count, rows) if feature.rows else count
            for at in range(0 if feature.rows else count):
                rows[at] = -1
            if missing or feature.padded:
                _note_unseen(call, own, feature, keys, start, count, missing)
        for at in range(max(low, stop), high):
            pointer(own.out, int64)[at] = PADDING

    @called_once
    def body(address: int) -> None:
        call, own = call_at(address), unpack(own_at(address), FindArguments)
        if not packed.headers_fit(call):
            fail(call)
            return
        given, out = pointer(call.header, int64), pointer(own.out, int64)
        first, last = packed.header(call, 0, 0, VALUES), packed.header(call, 0, call.features, VALUES)
        while True:
            low, high = claim(call.status, call.threads, call.length, _LEAST_IDS)
            if low >= high:
                break
            for at in range(low, min(high, first)):
                out[at] = given[at]
            for at in range(max(low, last), high):
                out[at] = given[at]
            for number in range(call.features):
                start = max(low, packed.header(call, 0, number, VALUES))
                stop = min(high, packed.header(call, 0, number + 1, VALUES))
                if start < stop:
                    translate(call, own, number, start, stop)

    return body


class LinkArguments(NamedTuple):
    index: int
    spans: int
    count: int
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
        for at in range(own.count):
            if rows[at] >= 0:
                first_row, room = spans[2 * tables[at]], spans[2 * tables[at] + 1]
                pointer(own.index + _LINE_BYTES * rows[at], int64)[0] = keys[at]
                _push(own.index + _LINE_BYTES * first_row, room, rows[at] - first_row)

    return body


class RelinkArguments(NamedTuple):
    index: int  # of one table
    room: int
    stored: int


def relink_keys() -> Any:
    @called_once
    def body(address: int) -> None:
        own = unpack(address, RelinkArguments)
        for row in range(own.room):
            line = pointer(own.index + _LINE_BYTES * row, int64)
            line[1] = line[2] = 0
        for row in range(own.stored):
            later = pointer(own.index + _LINE_BYTES * min(row + _LINKS_AHEAD, own.stored - 1), int64)[0]
            prefetch(_head_of(own.index, own.room, later))
            _push(own.index, own.room, row)

    return body


class FirstArguments(NamedTuple):
    """The address of each buffer follows these."""

    claimed: int
    threads: int
    count: int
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
            low, high = claim(address, own.threads, own.count, _LEAST_ROWS)
            if low >= high:
                break
            for at in range(low, high):
                if rows[at] >= 0:
                    key = table_key(seed, 0, pointer(own.descriptors, int64)[TABLE_WIDTH * tables[at] + SALT])
                    uniforms = ops.rule_uniforms(own.hyper + 8 * own.hyper_count * tables[at], 0)
                    ops.apply_rule(buffers, rows[at], uniforms, ops.new_sum(), 0, row_key(key, keys[at]))

    return body
