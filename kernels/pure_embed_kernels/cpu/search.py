"""Finds the rows with the greatest inner products, in one pass over a table as it is stored.

Threads claim ranges of rows, and each keeps a heap for every query, with the worst of its `k` best rows at the root.
Few scores reach the root's, so ties and exclusions are checked only for those. A second kernel merges the heaps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from ctypes import byref
from typing import NamedTuple

import torch
from numba import float32, float64, int64
from torch import Tensor

from ..call.counters import STEP
from ..call.key_index import INDEX_ROW
from ..call.layout import Group, TableLayout, kept_with_group
from ..memory.allocation import CPU, allocator, scratch_allocator
from ..reference.best_rows import NO_ID, Pairs, Ranked
from .arguments import address_of, claim, structure_of
from .drivers import Body, inline
from .intrinsics import Pointer, atomic_add, pointer, unpack
from .launch import Kernel, kernel, thread_count
from .row_ops import LANES, QUERIES_AT_ONCE, RowBounds, row_ops

_ENTRY_BYTES = 16  # A heap's entry is a float64 score and an id.
_KEY_WORDS = INDEX_ROW.width
_TILE_BYTES = 16 << 10  # A tile of rows stays in the first-level cache while all queries pass over it.
_LEAST_ROWS = 1024  # the fewest that a thread claims at once
_PRODUCTS_PER_ID = 256  # This many products cost about as much as looking up one id.
_MOST_QUERIES = 256  # in a launch. More would not stay in the second-level cache
_MOST_ENTRIES = 1 << 20  # in all the heaps of a launch
_MOST_PRODUCTS = 1 << 35  # in a launch, because Python sees Ctrl-C only between launches


class _Arguments(NamedTuple):
    """In the block, these are followed by the address of each buffer."""

    claimed_rows: int
    claimed_queries: int
    started_threads: int  # how many threads have taken a set of heaps
    threads: int
    first_row: int
    rows: int
    first_id: int
    is_keyed: int
    has_padding: int
    padding_id: int
    hyper_offset: int  # bytes
    first_query: int
    query_count: int
    k: int
    # These change from call to call.
    excluded_count: int
    excluded_ids: int  # in ascending order
    excluded_queries: int
    key_index: int
    hyper: int
    counters: int
    queries: int
    heaps: int
    best_scores: int
    best_ids: int


_CLAIMED_ROWS, _CLAIMED_QUERIES, _STARTED_THREADS = 0, 8, 16  # the offsets of those fields, in bytes
_BUFFERS_AT = 8 * len(_Arguments._fields)
_CHANGING = range(_Arguments._fields.index("excluded_count"), len(_Arguments._fields))


@inline
def _entry(heap: int, index: int) -> tuple[float, int]:
    return pointer(heap, float64)[2 * index], pointer(heap, int64)[2 * index + 1]


@inline
def _put(heap: int, index: int, entry: tuple[float, int]) -> None:
    pointer(heap, float64)[2 * index] = entry[0]
    pointer(heap, int64)[2 * index + 1] = entry[1]


@inline
def _is_better(first: tuple[float, int], second: tuple[float, int]) -> bool:
    return first[0] > second[0] or (first[0] == second[0] and first[1] < second[1])


@inline
def _replace_worst(heap: int, size: int, entry: tuple[float, int]) -> None:
    index = 0
    while 2 * index + 1 < size:
        child = 2 * index + 1
        if child + 1 < size and _is_better(_entry(heap, child), _entry(heap, child + 1)):
            child += 1
        if not _is_better(entry, _entry(heap, child)):
            break
        _put(heap, index, _entry(heap, child))
        index = child
    _put(heap, index, entry)


@inline
def _heap_of(args: _Arguments, thread: int, query: int) -> int:
    return args.heaps + (thread * args.query_count + query) * args.k * _ENTRY_BYTES


@inline
def _is_excluded(args: _Arguments, query: int, row_id: int) -> bool:
    if args.has_padding and row_id == args.padding_id:
        return True
    ids, queries = pointer(args.excluded_ids, int64), pointer(args.excluded_queries, int64)
    low, high = 0, args.excluded_count
    while low < high:
        middle = (low + high) >> 1
        if ids[middle] < row_id or (ids[middle] == row_id and queries[middle] < query):
            low = middle + 1
        else:
            high = middle
    return low < args.excluded_count and ids[low] == row_id and queries[low] == query


def scan_rows(bounds: RowBounds) -> Body:
    ops = row_ops(bounds)

    @inline
    def offer(args: _Arguments, heap: int, query: int, scores: Pointer, first: int, count: int) -> None:
        """Puts into a query's heap those of `count` rows from `first` on that beat its worst row."""
        for lane in range(count):
            score = float64(scores[lane])
            if not (score >= _entry(heap, 0)[0] and score > -math.inf):
                continue
            row_id = args.first_id + first + lane
            if args.is_keyed:
                row_id = pointer(args.key_index, int64)[(args.first_row + first + lane) * _KEY_WORDS]
            if _is_better((score, row_id), _entry(heap, 0)) and not _is_excluded(
                args, args.first_query + query, row_id
            ):
                _replace_worst(heap, args.k, (score, row_id))

    @inline
    def scan_tile(
        args: _Arguments, thread: int, low: int, high: int, buffers: tuple[int, ...], uniforms: Pointer
    ) -> None:
        products, scores = ops.new_products(), ops.new_scores()
        query = 0
        while query < args.query_count:
            at_once = QUERIES_AT_ONCE if query + QUERIES_AT_ONCE <= args.query_count else 1
            queries = args.queries + (args.first_query + query) * ops.row_bytes()
            for first in range(low, high, LANES):
                row, last = args.first_row + first, args.first_row + high - 1
                if at_once == 1:
                    for lane in range(LANES):
                        ops.multiply_by_one(products, lane, buffers, min(row + lane, last), uniforms, queries)
                else:
                    for lane in range(LANES):
                        ops.multiply_by_several(products, lane, buffers, min(row + lane, last), uniforms, queries)
                for number in range(at_once):
                    heap = _heap_of(args, thread, query + number)
                    if ops.sum_products(scores, products, number, _entry(heap, 0)[0]):
                        offer(args, heap, query + number, scores, first, min(LANES, high - first))
            query += at_once

    def body(address: int) -> None:
        args = unpack(address, _Arguments)
        thread = atomic_add(address + _STARTED_THREADS, 1)
        if thread >= args.threads:
            return
        for index in range(args.query_count * args.k):
            _put(_heap_of(args, thread, 0), index, (-math.inf, NO_ID))
        buffers, uniforms = ops.listed_addresses(address + _BUFFERS_AT), ops.new_uniforms()
        ops.write_read_uniforms(uniforms, args.hyper + args.hyper_offset, pointer(args.counters, int64)[STEP] + 1)
        tile = max(_TILE_BYTES // ops.stored_bytes() // LANES, 1) * LANES
        while True:
            low, high = claim(address + _CLAIMED_ROWS, args.threads, args.rows, _LEAST_ROWS)
            if low >= high:
                break
            for start in range(low, high, tile):
                scan_tile(args, thread, start, min(start + tile, high), buffers, uniforms)

    return body


def merge_heaps(is_double: bool) -> Body:
    real = float64 if is_double else float32

    def body(address: int) -> None:
        args = unpack(address, _Arguments)
        scores, ids = pointer(args.best_scores, real), pointer(args.best_ids, int64)
        while True:
            query = atomic_add(address + _CLAIMED_QUERIES, 1)
            if query >= args.query_count:
                break
            heap = _heap_of(args, 0, query)
            for thread in range(1, min(args.started_threads, args.threads)):
                for index in range(args.k):
                    entry = _entry(_heap_of(args, thread, query), index)
                    if _is_better(entry, _entry(heap, 0)):
                        _replace_worst(heap, args.k, entry)
            start = (args.first_query + query) * args.k
            for size in range(args.k - 1, -1, -1):
                scores[start + size], ids[start + size] = _entry(heap, 0)
                _replace_worst(heap, size, _entry(heap, size))

    return body


@kept_with_group
def _kernels(group: Group) -> tuple[Kernel, Kernel]:
    return kernel(scan_rows, rows=group.rows), kernel(merge_heaps, group.rows.compute_dtype == torch.float64)


class TableSearch:
    """Searches the rows of `table` for `count` queries at a time. `k` is at least 1."""

    def __init__(self, group: Group, table: TableLayout, count: int, k: int) -> None:
        (feature,) = group.features
        products = table.rows * group.rows.dim
        threads = thread_count(count * products // _PRODUCTS_PER_ID)
        most_by_memory = _MOST_ENTRIES // (threads * k)
        most_by_time = _MOST_PRODUCTS // (products + 1)
        at_once = max(min(_MOST_QUERIES, most_by_memory, most_by_time), 1)
        scan, merge = _kernels(group)
        self.scan = scan.launcher(threads)
        self.merge = merge.launcher(min(threads, thread_count(min(at_once, count) * k)))
        self.new_scores = allocator((count, k), group.rows.compute_dtype, CPU, exact=True)
        self.new_ids = allocator((count, k), torch.int64, CPU, exact=True)
        self.new_heaps = scratch_allocator(threads * min(at_once, count) * k * _ENTRY_BYTES)
        self.structure = structure_of(_Arguments._fields, _CHANGING, len(group.row_layouts))
        self.templates = [
            self.structure(
                threads=threads,
                first_row=table.first_row,
                rows=table.rows,
                first_id=table.first_id,
                is_keyed=group.keying is not None,
                has_padding=feature.padding_id is not None,
                padding_id=feature.padding_id or 0,
                hyper_offset=8 * feature.table * group.hyper_count,
                first_query=first,
                query_count=min(at_once, count - first),
                k=k,
            )
            for first in range(0, count, at_once)
        ]

    def __call__(
        self, buffers: Sequence[Tensor], hyper: Tensor, counters: Tensor, queries: Tensor, excluded: Pairs
    ) -> Ranked:
        """Returns each query's best rows. The state's tensors must be contiguous and fit the group."""
        found = Ranked(self.new_scores(), self.new_ids())
        excluded = excluded.by_row()
        tensors = excluded.rows, excluded.queries, buffers[-1], hyper, counters, queries.contiguous(), self.new_heaps()
        for template in self.templates:
            block = self.structure.from_buffer_copy(template)
            block.tensors[:] = excluded.rows.numel(), *map(address_of, (*tensors, *found))
            block.buffers[:] = list(map(address_of, buffers))
            self.scan(byref(block))
            self.merge(byref(block))
        return found
