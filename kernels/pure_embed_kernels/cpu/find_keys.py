"""Translates a call's keys to rows with a keyed group's index, and lists the keys that are not stored."""

from __future__ import annotations

from ctypes import byref
from typing import NamedTuple, TypeAlias

import torch
from numba import int64, uint32, uint64
from torch import Tensor

from ..call.header import VALUES
from ..call.key_index import FIRST_FACTOR, FIRST_HEAD, FIRST_TEMPORARY, HEADS, INDEX_ROW, NEXT, PADDING, SECOND_FACTOR
from ..call.key_kernels import KEY, KEY_POSITION, KEY_TABLE, UNSEEN_HEIGHT, Found
from ..call.layout import Pooling, TableLayout
from ..call.operands import Operands
from ..memory.allocation import CPU, allocator
from . import read_ids
from .arguments import DISTINCT, Block, Call, Template, address_of, arguments_at, call_at, claim, fail, refuse
from .drivers import Body, inline
from .intrinsics import Pointer, atomic_add, pointer, prefetch, stack_words, unpack
from .launch import kernel
from .read_ids import FeatureView

_INDEX_ROW_BYTES = INDEX_ROW.size
# Each step along the chains is taken for this many keys before the next, so that their cache misses overlap.
_CHUNK = 512
_LEAST_IDS = 1024
_REMEMBERED_FROM = 4096  # Finding fewer ids than this again takes less time than remembering them.
_LATEST_LOOKUP = "pure_embed_latest_lookup"


class FindArguments(NamedTuple):
    key_index: int
    out: int
    unseen: int  # laid out as in `Found`. `Status.distinct` counts them
    only_compares: int  # if set, the kernel writes nothing, and fails unless `out` and `copy` are from these ids
    has_copy: int
    copy: int  # a copy of the keys, by position


_OUT = -2  # the index of `out` in a block's `tensors`


@inline
def head_of(index: int, capacity: int, key: int) -> int:
    """Returns the address of the head of a key's chain. The hash is that of `reference.key_index.head_words`."""
    mixed = uint64(key * FIRST_FACTOR)
    mixed = uint64(int64(mixed ^ (mixed >> uint64(32))) * SECOND_FACTOR)
    index_row = int64(mixed >> uint64(33)) * capacity >> 31
    head = (int64(mixed >> uint64(17)) & 0xFFFF) * HEADS >> 16
    return index + _INDEX_ROW_BYTES * index_row + 4 * (FIRST_HEAD + head)


@inline
def _link_at(address: int) -> int:
    return int64(pointer(address, uint32)[0])


@inline
def _lower_row(index: int, row: int) -> int:
    """Returns the row that follows `row` in its chain, or -1."""
    link = _link_at(index + _INDEX_ROW_BYTES * row + 4 * NEXT)
    return link * (link <= row) - 1


@inline
def _read_keys(feature: FeatureView, low: int, high: int, buffer: int) -> Pointer:
    """Returns the keys of positions `[low, high)` side by side, copied into `buffer` if the ids have gaps."""
    if not feature.gap:
        return pointer(feature.ids + 8 * low, int64)
    keys = pointer(buffer, int64)
    bag, index_in_bag = divmod(low - feature.start, feature.bag_length)
    for position in range(low, high):
        keys[position - low] = read_ids.ids_of(feature, bag)[position]
        index_in_bag += 1
        if index_in_bag == feature.bag_length:
            bag, index_in_bag = bag + 1, 0
    return keys


@inline
def _find_rows(index: int, capacity: int, keys: Pointer, count: int, rows: Pointer) -> int:
    """Sets `rows`, to -1 for keys that are not stored, and returns the number of those. No branch depends on a key."""
    heads = pointer(stack_words(_CHUNK), int64)
    waiting = pointer(stack_words(_CHUNK), int64)
    for entry in range(count):
        heads[entry] = head_of(index, capacity, keys[entry])
    for entry in range(count):
        prefetch(heads[entry])
    for entry in range(count):
        link = _link_at(heads[entry])
        rows[entry] = row = link * (link <= capacity) - 1
        prefetch(index + _INDEX_ROW_BYTES * row)
    waiting_count = 0
    for entry in range(count):  # most keys are the first of their chains
        waiting[waiting_count] = entry
        waiting_count += (pointer(index + _INDEX_ROW_BYTES * max(rows[entry], 0), int64)[0] != keys[entry]) | (
            rows[entry] < 0
        )
    missing = waiting_count
    left = 0
    for i in range(waiting_count):
        entry = waiting[i]
        rows[entry] = row = _lower_row(index, max(rows[entry], 0))
        prefetch(index + _INDEX_ROW_BYTES * row)
        waiting[left] = entry
        left += row >= 0
    while left:
        unsettled = 0
        for i in range(left):
            entry = waiting[i]
            is_found = pointer(index + _INDEX_ROW_BYTES * rows[entry], int64)[0] == keys[entry]
            lower = _lower_row(index, rows[entry])
            rows[entry] = row = lower + (rows[entry] - lower) * is_found
            prefetch(index + _INDEX_ROW_BYTES * row)
            missing -= is_found
            waiting[unsettled] = entry
            unsettled += (not is_found) & (row >= 0)
        left = unsettled
    return missing


@inline
def _list_unseen(
    call: Call, args: FindArguments, feature: FeatureView, keys: Pointer, low: int, count: int, missing: int
) -> None:
    """Lists the keys that are not stored and gives each a temporary row. It also marks the padding."""
    rows = pointer(args.out + 8 * low, int64)
    for i in range(count if feature.padded else 0):
        if keys[i] == feature.padding_id:
            missing -= rows[i] < 0
    entry = atomic_add(call.status + 8 * DISTINCT, missing)
    unseen = pointer(args.unseen, int64)
    for i in range(count):
        if read_ids.is_padding(feature, keys[i]):
            rows[i] = PADDING
        elif rows[i] < 0:
            rows[i] = FIRST_TEMPORARY - entry
            unseen[KEY * call.length + entry] = keys[i]
            unseen[KEY_TABLE * call.length + entry] = feature.table
            unseen[KEY_POSITION * call.length + entry] = low + i
            entry += 1


@inline
def _copy_or_compare(call: Call, args: FindArguments, source: Pointer, copy: Pointer, count: int) -> None:
    if not args.only_compares:
        for i in range(count):
            copy[i] = source[i]
        return
    differences = 0
    for i in range(count):
        differences |= copy[i] ^ source[i]
    if differences:
        fail(call)


def find_keys() -> Body:
    @inline
    def translate(call: Call, args: FindArguments, feature_index: int, low: int, high: int) -> None:
        """Translates the keys of one feature at positions `[low, high)`."""
        feature = read_ids.feature_of(call, 0, feature_index, 0)
        index = args.key_index + _INDEX_ROW_BYTES * feature.first_row
        used = read_ids.bag_range(feature, feature.bags - 1)[1] if feature.bags else feature.start
        stop = min(high, used, feature.end)
        for start in range(low, stop, _CHUNK):
            count = min(_CHUNK, stop - start)
            keys = _read_keys(feature, start, start + count, stack_words(_CHUNK))
            if args.has_copy:
                _copy_or_compare(call, args, keys, pointer(args.copy + 8 * start, int64), count)
            if args.only_compares:
                continue
            rows = pointer(args.out + 8 * start, int64)
            missing = _find_rows(index, feature.rows, keys, count, rows) if feature.rows else count
            for at in range(0 if feature.rows else count):
                rows[at] = -1
            if missing or feature.padded:
                _list_unseen(call, args, feature, keys, start, count, missing)
        for at in range(max(low, stop), 0 if args.only_compares else high):
            pointer(args.out, int64)[at] = PADDING

    def body(address: int) -> None:
        call, args = call_at(address), unpack(arguments_at(address), FindArguments)
        if not read_ids.headers_fit(call):
            fail(call)
            return
        first, last = read_ids.header(call, 0, 0, VALUES), read_ids.header(call, 0, call.features, VALUES)
        while True:
            low, high = claim(call.status, call.threads, call.length, _LEAST_IDS)
            if low >= high:
                break
            for start, stop in ((low, min(high, first)), (max(low, last), high)):  # the header, and the offsets
                source, out = pointer(call.header + 8 * start, int64), pointer(args.out + 8 * start, int64)
                _copy_or_compare(call, args, source, out, stop - start)
            for feature_index in range(call.features):
                start = max(low, read_ids.header(call, 0, feature_index, VALUES))
                stop = min(high, read_ids.header(call, 0, feature_index + 1, VALUES))
                if start < stop:
                    translate(call, args, feature_index, start, stop)

    return body


# All that the rows of a group's keys depend on: its tables, and each feature's table, pooling and padding id.
_Settings: TypeAlias = tuple[tuple[TableLayout, ...], list[tuple[int, Pooling, int | None]]]


class _EarlierLookup(NamedTuple):
    """What a lookup has found, which is kept because the update after it often has the same keys."""

    counters: Tensor  # any change to a table's keys makes new counters, so they identify the state of the index
    settings: _Settings
    keys: Tensor  # by position
    found: Found


class FindTemplate(Template):
    def __init__(self, like: Operands, bags: int) -> None:
        super().__init__(like, bags, FindArguments._fields, kernel_tensors=3)
        assert like.group.keying is not None
        length = self.block.length
        self.launch = kernel(find_keys).launcher(self.block.threads)
        self.new_ids = allocator((length,), torch.int64, CPU)
        self.new_unseen = allocator((UNSEEN_HEIGHT, length), torch.int64, CPU)
        self.is_remembered = like.group.keying.trains and length >= _REMEMBERED_FROM


class Finder:
    """Runs `find_keys` for calls like `like`.

    Comparing many keys is ten times as fast as finding them again, so an update reuses what its lookup found.
    """

    def __init__(self, like: Operands, bags: int) -> None:
        self.group = group = like.group
        self.bags = bags
        self.template = FindTemplate(like, bags)
        self.settings: _Settings = (
            group.tables,
            [(each.table, each.pooling, each.padding_id) for each in group.features],
        )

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
        attributes = index.untyped_storage().__dict__  # kept there, a lookup is freed with its table
        earlier = attributes.pop(_LATEST_LOOKUP, None)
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
            attributes[_LATEST_LOOKUP] = _EarlierLookup(counters, self.settings, keys, found)
        return found

    def _has_same_keys(self, template: FindTemplate, block: Block, counters: Tensor, earlier: _EarlierLookup) -> bool:
        if earlier.counters is not counters or earlier.settings != self.settings or len(earlier.keys) != block.length:
            return False
        comparing = type(block).from_buffer_copy(block)
        comparing.only_compares = 1
        comparing.tensors[_OUT] = earlier.found.ids.data_ptr()
        comparing.has_copy = True
        comparing.copy = earlier.keys.data_ptr()
        template.launch(byref(comparing))
        return not comparing.failed
