"""Sorts an update's unseen keys, gives them rows and first values, and enters them in the index."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from ctypes import byref
from typing import NamedTuple

import torch
from numba import float64, int64, uint8, uint64
from torch import Tensor

from ..call.capacity import damaged
from ..call.counters import SEED, STEP
from ..call.descriptors import (
    ADMISSION_SALT,
    COUNTS_AT,
    INDEX_ROWS,
    INDEX_START,
    KEY_SALT,
    KEYED_WIDTH,
    THRESHOLD,
    keyed_descriptors,
)
from ..call.key_index import INDEX_ROW, REFUSED, STORED, UnseenKeys
from ..call.key_kernels import (
    HEAD_ROW,
    KEY,
    KEY_POSITION,
    KEY_TABLE,
    NEW_HEIGHT,
    NEW_ROW,
    OLD_HEAD_ROW,
    OLD_KEY_ROW,
    Found,
    KeyChange,
    NewKeys,
)
from ..call.operands import Operands
from ..call.row_format import FROZEN, first_rule
from ..memory.allocation import CPU, matrix, scratch
from . import link_keys
from .arguments import Block, address_of, claim, structure_of
from .drivers import Body, inline
from .find_keys import Finder, head_of
from .intrinsics import Pointer, pointer, prefetch, stack_words, unpack
from .launch import Kernel, kernel, thread_count
from .random_bits import absorb, row_key, table_key
from .row_ops import RowBounds, row_ops

_INDEX_ROW_BYTES = INDEX_ROW.size
_INDEX_WIDTH = INDEX_ROW.width
_LEAST_ROWS = 256
_MOST_BUCKETS = 4096
_NOT_ADMITTED = -1  # in place of a position
# The verdicts of `admit_keys` on the tables.
_FIT, _FULL, _DAMAGED = range(3)


class KeyArguments(NamedTuple):
    """In the block, these are followed by the address of each buffer."""

    claimed: int
    verdict: int
    new_count: int  # over all tables
    unseen: int
    counters: int
    hyper: int
    unseen_count: int
    unseen_stride: int
    threads: int
    tables: int
    descriptors: int
    hyper_count: int
    only_numbers: int
    new_counters: int
    has_where: int
    where: int
    work: int  # scratch memory, which `_working_memory` divides
    ids: int
    new: int
    key_index: int
    is_admitted: int  # whether `new` lists the keys, which are to be stored. Otherwise their rows are temporary


_VERDICT = KeyArguments._fields.index("verdict")
_NEW_COUNT = KeyArguments._fields.index("new_count")


@inline
def _descriptor(args: KeyArguments, table: int) -> Pointer:
    return pointer(args.descriptors + 8 * KEYED_WIDTH * table, int64)


@inline
def _unseen(args: KeyArguments, field: int) -> Pointer:
    return pointer(args.unseen + 8 * field * args.unseen_stride, int64)


@inline
def _new(args: KeyArguments, field: int) -> Pointer:
    return pointer(args.new + 8 * field * args.new_count, int64)


@inline
def _working_memory(args: KeyArguments) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """Returns where each table's keys end, its number of new keys, and two arrays of (key, position) pairs."""
    pairs = args.work + 16 * args.tables
    ends, counts = pointer(args.work, int64), pointer(args.work + 8 * args.tables, int64)
    return ends, counts, pointer(pairs, int64), pointer(pairs + 16 * args.unseen_count, int64)


@inline
def _merge(pairs: Pointer, merged: Pointer, low: int, middle: int, high: int) -> None:
    left, right = low, middle
    for i in range(low, high):
        # Keys come at random, so a branch would often be mispredicted.
        is_lower = pairs[2 * min(right, high - 1)] < pairs[2 * min(left, middle - 1)]
        takes_right = (left >= middle) | ((right < high) & is_lower)
        source = left + (right - left) * takes_right
        merged[2 * i] = pairs[2 * source]
        merged[2 * i + 1] = pairs[2 * source + 1]
        right += takes_right
        left += 1 - takes_right


@inline
def _merge_sort(pairs: Pointer, spare: Pointer, start: int, end: int) -> None:
    """Sorts pairs by key, in a time that no pattern of keys can worsen. Passes go to `spare` and back, in twos."""
    run = 1
    while run < end - start:
        for low in range(start, end, 2 * run):
            _merge(pairs, spare, low, min(low + run, end), min(low + 2 * run, end))
        for low in range(start, end, 4 * run):
            _merge(spare, pairs, low, min(low + 2 * run, end), min(low + 4 * run, end))
        run *= 4


@inline
def _bucket_of(key: int, least: int, shift: int) -> int:
    return int64((uint64(key) - uint64(least)) >> uint64(shift))


@inline
def _sort_by_key(pairs: Pointer, spare: Pointer, start: int, end: int) -> None:
    """Sorts pairs by key. It first deals them into buckets of equal ranges, most of which get one distinct key."""
    if end - start < 2:
        return
    least = greatest = pairs[2 * start]
    for i in range(start, end):
        least, greatest = min(least, pairs[2 * i]), max(greatest, pairs[2 * i])
    shift = 0
    while not 0 <= _bucket_of(greatest, least, shift) < min(2 * (end - start), _MOST_BUCKETS):
        shift += 1
    buckets, ends = _bucket_of(greatest, least, shift) + 1, pointer(stack_words(_MOST_BUCKETS), int64)
    for bucket in range(buckets):
        ends[bucket] = 0
    for i in range(start, end):
        spare[2 * i], spare[2 * i + 1] = pairs[2 * i], pairs[2 * i + 1]
        ends[_bucket_of(pairs[2 * i], least, shift)] += 1
    low = start
    for bucket in range(buckets):
        low, ends[bucket] = low + ends[bucket], low
    for i in range(start, end):
        bucket = _bucket_of(spare[2 * i], least, shift)
        pairs[2 * ends[bucket]], pairs[2 * ends[bucket] + 1] = spare[2 * i], spare[2 * i + 1]
        ends[bucket] += 1
    i = start + 1
    while i < end:
        if pairs[2 * i] < pairs[2 * i - 2]:
            bucket = _bucket_of(pairs[2 * i], least, shift)
            _merge_sort(pairs, spare, ends[bucket - 1] if bucket else start, ends[bucket])
            i = ends[bucket]
        i += 1


@inline
def _group_by_table(args: KeyArguments) -> None:
    ends, _, pairs, _ = _working_memory(args)
    keys, tables, positions = _unseen(args, KEY), _unseen(args, KEY_TABLE), _unseen(args, KEY_POSITION)
    for table in range(args.tables):
        ends[table] = 0
    for entry in range(args.unseen_count):
        ends[tables[entry]] += 1
    start = 0
    for table in range(args.tables):
        start, ends[table] = start + ends[table], start
    for entry in range(args.unseen_count):
        target = ends[tables[entry]]
        pairs[2 * target] = keys[entry]
        pairs[2 * target + 1] = positions[entry]
        ends[tables[entry]] = target + 1


@inline
def _draw(args: KeyArguments, table: int, pairs: Pointer, start: int, end: int) -> int:
    """Returns the number of distinct keys that are admitted, and marks the others."""
    descriptor, counters = _descriptor(args, table), pointer(args.counters, int64)
    is_wanted = pointer(args.hyper + 8 * args.hyper_count * table, float64)[FROZEN] == 0
    if args.has_where:
        is_wanted &= pointer(args.where, uint8)[0] != 0
    random_key = table_key(counters[SEED], counters[STEP] + 1, descriptor[KEY_SALT] + ADMISSION_SALT)
    admitted = 0
    for i in range(start, end):
        key = pairs[2 * i]
        is_first = i == start or key != pairs[2 * i - 2]
        is_drawn = absorb(absorb(random_key, key >> 32), key) < descriptor[THRESHOLD]
        if is_wanted and is_drawn:
            admitted += is_first
            continue
        pairs[2 * i + 1] = _NOT_ADMITTED
        pointer(args.new_counters, int64)[descriptor[COUNTS_AT] + REFUSED] += is_wanted and is_first
    return admitted


def admit_keys() -> Body:
    def body(address: int) -> None:
        args = unpack(address, KeyArguments)
        ends, counts, pairs, spare = _working_memory(args)
        _group_by_table(args)
        verdict, total, start = _FIT, 0, 0
        for table in range(args.tables):
            _sort_by_key(pairs, spare, start, ends[table])
            counts[table] = _draw(args, table, pairs, start, ends[table])
            total += counts[table]
            start = ends[table]
            descriptor = _descriptor(args, table)
            stored = pointer(args.counters, int64)[descriptor[COUNTS_AT] + STORED]
            if not 0 <= stored <= descriptor[INDEX_ROWS]:
                verdict = _DAMAGED
            elif stored + counts[table] > descriptor[INDEX_ROWS] and not args.only_numbers:
                verdict = max(verdict, _FULL)
        pointer(address, int64)[_VERDICT] = verdict
        pointer(address, int64)[_NEW_COUNT] = total

    return body


@inline
def _list_new_key(args: KeyArguments, entry: int, key: int, table: int, row: int) -> None:
    descriptor = _descriptor(args, table)
    head = head_of(_INDEX_ROW_BYTES * descriptor[INDEX_START], descriptor[INDEX_ROWS], key)
    prefetch(args.key_index + head)
    _new(args, KEY)[entry] = key
    _new(args, KEY_TABLE)[entry] = table
    _new(args, NEW_ROW)[entry] = descriptor[INDEX_START] + row
    _new(args, HEAD_ROW)[entry] = head // _INDEX_ROW_BYTES


@inline
def _log_old_index_rows(args: KeyArguments, entry: int) -> None:
    index = pointer(args.key_index, int64)
    for word in range(_INDEX_WIDTH):
        _new(args, OLD_KEY_ROW + word)[entry] = index[_INDEX_WIDTH * _new(args, NEW_ROW)[entry] + word]
        _new(args, OLD_HEAD_ROW + word)[entry] = index[_INDEX_WIDTH * _new(args, HEAD_ROW)[entry] + word]


def number_keys() -> Body:
    def body(address: int) -> None:
        args = unpack(address, KeyArguments)
        ends, counts, pairs, _ = _working_memory(args)
        entries, start = 0, 0
        for table in range(args.tables):
            descriptor = _descriptor(args, table)
            stored = pointer(args.new_counters + 8 * (descriptor[COUNTS_AT] + STORED), int64)
            row = (descriptor[INDEX_ROWS] if args.only_numbers else stored[0]) - 1
            for i in range(start, ends[table]):
                key, position = pairs[2 * i], pairs[2 * i + 1]
                if position == _NOT_ADMITTED:
                    continue
                is_first = i == start or key != pairs[2 * i - 2]
                row += is_first
                pointer(args.ids, int64)[position] = row
                if is_first and not args.only_numbers:
                    _list_new_key(args, entries, key, table, row)
                    entries += 1
            start = ends[table]
            if not args.only_numbers:
                stored[0] += counts[table]
        for entry in range(entries):
            _log_old_index_rows(args, entry)

    return body


@inline
def _link(args: KeyArguments) -> None:
    keys, tables, rows = _new(args, KEY), _new(args, KEY_TABLE), _new(args, NEW_ROW)
    for entry in range(args.new_count):
        ahead = min(entry + link_keys.LINKS_AHEAD, args.new_count - 1)
        prefetch(args.key_index + _INDEX_ROW_BYTES * _new(args, HEAD_ROW)[ahead])
        descriptor = _descriptor(args, tables[entry])
        pointer(args.key_index + _INDEX_ROW_BYTES * rows[entry], int64)[0] = keys[entry]
        first_row = descriptor[INDEX_START]
        link_keys.push(args.key_index + _INDEX_ROW_BYTES * first_row, descriptor[INDEX_ROWS], rows[entry] - first_row)


def store_keys(bounds: RowBounds) -> Body:
    """Writes each key's first values with the rule of `first_rule`. One thread also links the admitted keys."""
    ops = row_ops(bounds)

    def body(address: int) -> None:
        args = unpack(address, KeyArguments)
        buffers = ops.listed_addresses(address + 8 * len(args))
        count, keys, tables = args.unseen_count, _unseen(args, KEY), _unseen(args, KEY_TABLE)
        if args.is_admitted:
            count, keys, tables = args.new_count, _new(args, KEY), _new(args, KEY_TABLE)
        seed = pointer(args.counters, int64)[SEED]
        while True:
            low, high = claim(address, args.threads, count, _LEAST_ROWS)
            if low >= high:
                break
            if low == 0 and args.is_admitted:
                _link(args)
            for entry in range(low, high):
                row = _new(args, NEW_ROW)[entry] if args.is_admitted else entry
                key = table_key(seed, 0, _descriptor(args, tables[entry])[KEY_SALT])
                uniforms = ops.new_uniforms()
                ops.write_rule_uniforms(uniforms, args.hyper + 8 * args.hyper_count * tables[entry], 0)
                ops.apply_rule(buffers, row, uniforms, ops.new_sum(), 0, row_key(key, keys[entry]))

    return body


class CpuKeys:
    """The CPU's `KeyKernels`."""

    def __init__(self, like: Operands, bags: int) -> None:
        group = like.group
        assert group.keying is not None
        self.group = group
        self.find = Finder(like, bags).find
        self.learned = group.rows.row_layouts[: len(group.rows.learned)]
        self.descriptors = keyed_descriptors(group).on(CPU)
        changing = range(KeyArguments._fields.index("unseen"), KeyArguments._fields.index("threads"))
        template = structure_of(KeyArguments._fields, changing, len(self.learned))(
            threads=1,
            tables=len(group.tables),
            descriptors=self.descriptors.data_ptr(),
            hyper_count=group.hyper_count,
            only_numbers=group.keying.unseen_keys is UnseenKeys.NUMBERED,
        )
        self.new_block = functools.partial(type(template).from_buffer_copy, template)

    @functools.cached_property
    def store_kernel(self) -> Kernel:
        return kernel(store_keys, rows=first_rule(self.group.rows, self.group.hyper_count))

    def store(self, block: Block, count: int, buffers: Sequence[Tensor]) -> None:
        block.buffers[:] = list(map(address_of, buffers))
        if count < 2 * _LEAST_ROWS:
            self.store_kernel.serial(byref(block))
            return
        block.threads = thread_count(count)
        self.store_kernel.launcher(block.threads)(byref(block))

    def first_values(self, found: Found, counters: Tensor, hyper: Tensor) -> list[Tensor]:
        rows = [matrix(found.count, width, dtype) for width, dtype in self.learned]
        block = self.new_block()
        block.tensors[:] = *map(address_of, (found.unseen, counters, hyper)), found.count, found.ids.numel()
        self.store(block, found.count, rows)
        return rows

    def admit(
        self, found: Found, counters: Tensor, hyper: Tensor, where: Tensor | None, new_counters: Tensor
    ) -> CpuAdmitted:
        block = self.new_block()
        block.tensors[:] = *map(address_of, (found.unseen, counters, hyper)), found.count, found.ids.numel()
        work = scratch(16 * block.tables + 32 * found.count)
        block.work = work.data_ptr()
        block.new_counters = new_counters.data_ptr()
        if where is not None:
            block.has_where = True
            block.where = where.data_ptr()
        kernel(admit_keys).serial(byref(block))
        if block.verdict == _DAMAGED:
            raise damaged(self.group)
        return CpuAdmitted(self, block, work, (hyper, counters))

    @staticmethod
    def relink(index: Tensor, stored: int) -> None:
        link_keys.relink(index, stored)

    @staticmethod
    def mend(index: Tensor, change: KeyChange, keep: Callable[[Tensor], None]) -> None:
        link_keys.mend(index, change, keep)


class CpuAdmitted:
    """The CPU's `Admitted`."""

    __slots__ = ("block", "held", "is_known_to_fit", "keys", "work")

    def __init__(self, keys: CpuKeys, block: Block, work: Tensor, held: tuple[Tensor, ...]) -> None:
        self.keys = keys
        self.block = block
        self.work = work
        self.held = held  # keeps alive the other tensors that the block points to
        self.is_known_to_fit = block.verdict == _FIT

    def counts(self) -> list[int]:
        tables = self.block.tables
        return self.work[8 * tables : 16 * tables].view(torch.int64).tolist()

    def number(self, index: Tensor, ids: Tensor, new_counters: Tensor) -> NewKeys:
        block = self.block
        new = matrix(NEW_HEIGHT, block.new_count, torch.int64)
        block.new = new.data_ptr()
        block.ids = ids.data_ptr()
        block.key_index = index.data_ptr()
        kernel(number_keys).serial(byref(block))
        return NewKeys(new, self.keys.group.rows)

    def store(self, buffers: Sequence[Tensor], new: NewKeys) -> None:
        self.block.key_index = self.keys.group.named(buffers).index.data_ptr()
        self.block.is_admitted = True
        self.keys.store(self.block, self.block.new_count, buffers[: len(self.keys.learned)])
