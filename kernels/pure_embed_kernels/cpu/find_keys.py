"""Finds a call's keys in an index."""

from __future__ import annotations

from ctypes import byref
from typing import NamedTuple

import torch
from numba import int64, uint32, uint64
from torch import Tensor

from ..call.header import VALUES
from ..call.key_index import FIRST_FACTOR, FIRST_HEAD, FIRST_TEMPORARY, HEADS, INDEX_ROW, NEXT, PADDING, SECOND_FACTOR
from ..call.key_kernels import KEY, KEY_POSITION, KEY_TABLE, UNSEEN_HEIGHT, Found
from ..call.operands import Operands
from ..memory.allocation import CPU, allocator
from . import read_ids
from .arguments import DISTINCT, Block, Call, Template, address_of, arguments_at, call_at, claim, fail, refuse
from .drivers import Body, inline
from .intrinsics import Pointer, atomic_add, pointer, prefetch, stack_words, unpack
from .launch import kernel
from .read_ids import FeatureView

_LINE_BYTES = INDEX_ROW.size
# Each step along the chains is taken for so many keys before the next, so that their cache misses overlap.
_CHUNK = 512
_LEAST_IDS = 1024
_REMEMBERED_FROM = 4096  # ids; fewer are found again in less time than remembering them takes
_LATEST_LOOKUP = "pure_embed_latest_lookup"


class FindArguments(NamedTuple):
    key_index: int
    out: int
    unseen: int  # as `Found` has them. The status counts them as distinct
    only_compares: int  # then it writes nothing, and fails unless `out` and `copy` are from these ids
    has_copy: int
    copy: int  # of the keys by position


_OUT = -2  # among a block's tensors


@inline
def head_of(index: int, capacity: int, key: int) -> int:
    """The address of the head of a key's chain, as in `reference.index.head_words`."""
    mixed = uint64(key * FIRST_FACTOR)
    mixed = uint64(int64(mixed ^ (mixed >> uint64(32))) * SECOND_FACTOR)
    line = int64(mixed >> uint64(33)) * capacity >> 31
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
        keys[at - low] = read_ids.ids_of(feature, bag)[at]
        place += 1
        if place == feature.bag_length:
            bag, place = bag + 1, 0
    return keys


@inline
def _find_rows(index: int, capacity: int, keys: Pointer, count: int, rows: Pointer) -> int:
    """Sets `rows`, to -1 for keys that are not stored, and returns the number of those. No branch depends on a key."""
    heads = pointer(stack_words(_CHUNK), int64)
    waiting = pointer(stack_words(_CHUNK), int64)
    for at in range(count):
        heads[at] = head_of(index, capacity, keys[at])
    for at in range(count):
        prefetch(heads[at])
    for at in range(count):
        link = _link_at(heads[at])
        rows[at] = row = link * (link <= capacity) - 1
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
        if read_ids.is_padding(feature, keys[at]):
            rows[at] = PADDING
        elif rows[at] < 0:
            rows[at] = FIRST_TEMPORARY - entry
            unseen[KEY * call.length + entry] = keys[at]
            unseen[KEY_TABLE * call.length + entry] = feature.table
            unseen[KEY_POSITION * call.length + entry] = low + at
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


def find_keys() -> Body:
    @inline
    def translate(call: Call, own: FindArguments, number: int, low: int, high: int) -> None:
        """Some positions of a feature's values."""
        feature = read_ids.feature_of(call, 0, number, 0)
        index = own.key_index + _LINE_BYTES * feature.first_row
        used = read_ids.bag_range(feature, feature.bags - 1)[1] if feature.bags else feature.start
        stop = min(high, used, feature.end)
        for start in range(low, stop, _CHUNK):
            count = min(_CHUNK, stop - start)
            keys = _read_keys(feature, start, start + count, stack_words(_CHUNK))
            if own.has_copy:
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

    def body(address: int) -> None:
        call, own = call_at(address), unpack(arguments_at(address), FindArguments)
        if not read_ids.headers_fit(call):
            fail(call)
            return
        first, last = read_ids.header(call, 0, 0, VALUES), read_ids.header(call, 0, call.features, VALUES)
        while True:
            low, high = claim(call.status, call.threads, call.length, _LEAST_IDS)
            if low >= high:
                break
            for start, stop in ((low, min(high, first)), (max(low, last), high)):  # the header, and the offsets
                given, out = pointer(call.header + 8 * start, int64), pointer(own.out + 8 * start, int64)
                _copy_or_compare(call, own, given, out, stop - start)
            for number in range(call.features):
                start = max(low, read_ids.header(call, 0, number, VALUES))
                stop = min(high, read_ids.header(call, 0, number + 1, VALUES))
                if start < stop:
                    translate(call, own, number, start, stop)

    return body


class _Earlier(NamedTuple):
    """A lookup, which the update after it may have the same keys as."""

    counters: Tensor  # whatever changes a table's keys makes new ones, so they name the state of the index
    readers: object
    keys: Tensor  # by position
    found: Found


class FindTemplate(Template):
    def __init__(self, like: Operands, bags: int) -> None:
        super().__init__(like, bags, FindArguments._fields, own_tensors=3)
        assert like.group.keying is not None
        length = self.block.length
        self.launch = kernel(find_keys).launcher(self.block.threads)
        self.new_ids = allocator((length,), torch.int64, CPU)
        self.new_unseen = allocator((UNSEEN_HEIGHT, length), torch.int64, CPU)
        self.is_remembered = like.group.keying.trains and length >= _REMEMBERED_FROM


class Finder:
    """`find_keys`, bound to a kind of call.

    Comparing many keys is ten times as fast as finding them again, so an update takes over what its lookup found.
    """

    def __init__(self, like: Operands, bags: int) -> None:
        self.group = group = like.group
        self.bags = bags
        self.template = FindTemplate(like, bags)
        # This is all of a description that the rows of its ids depend on.
        self.readers = group.tables, [(each.table, each.pooling, each.padding_id) for each in group.features]

    def find(self, counters: Tensor, hyper: Tensor, ids: Tensor, weights: Tensor, index: Tensor) -> Found:
        template = self.template
        if template.is_packed and template.shapes != (ids.shape, weights.shape):
            template = self.template = FindTemplate(
                Operands.of(self.group, (), counters, hyper, ids, weights), self.bags
            )
        rows, unseen = template.new_ids(), template.new_unseen()
        block = template.new_block()
        block.tensors[:] = list(map(address_of, (counters, hyper, ids, weights, index, rows, unseen)))
        if template.is_remembered:
            found = self._find_or_recall(template, block, counters, index, rows, unseen)
        else:
            template.launch(byref(block))
            found = Found(rows, unseen, block.distinct)
        if block.failed:
            refuse(Operands.of(self.group, (), counters, hyper, ids, weights))
        return found

    def _find_or_recall(
        self, template: FindTemplate, block: Block, counters: Tensor, index: Tensor, rows: Tensor, unseen: Tensor
    ) -> Found:
        notes = index.untyped_storage().__dict__  # so that they go when the table does
        earlier = notes.pop(_LATEST_LOOKUP, None)
        is_update = self.group.rows.rule is not None
        if is_update and earlier is not None and self._has_same_keys(template, block, counters, earlier):
            # The update will put the new keys' rows into the ids, which the lookup may still be reading.
            found = earlier.found
            return Found(rows.copy_(found.ids), found.unseen, found.count) if found.count else found
        keys = None if is_update else template.new_ids()
        if keys is not None:
            block.has_copy = True
            block.copy = keys.data_ptr()
        template.launch(byref(block))
        found = Found(rows, unseen, block.distinct)
        if keys is not None and not block.failed:
            notes[_LATEST_LOOKUP] = _Earlier(counters, self.readers, keys, found)
        return found

    def _has_same_keys(self, template: FindTemplate, block: Block, counters: Tensor, earlier: _Earlier) -> bool:
        if earlier.counters is not counters or earlier.readers != self.readers or len(earlier.keys) != block.length:
            return False
        comparing = type(block).from_buffer_copy(block)
        comparing.only_compares = 1
        comparing.tensors[_OUT] = earlier.found.ids.data_ptr()
        comparing.has_copy = True
        comparing.copy = earlier.keys.data_ptr()
        template.launch(byref(comparing))
        return not comparing.failed
