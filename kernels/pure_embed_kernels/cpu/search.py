"""Finds the rows with the greatest inner products, in one pass over a table as it is stored.

Threads claim ranges of rows, and each keeps a heap for every query, with the worst of its `k` best rows at the root.
Few scores reach that bar, so all else that decides is looked at only for those. A second kernel merges the heaps.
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

_ENTRY_BYTES = 16  # of a heap: a float64 score, and an id
_KEY_WORDS = INDEX_ROW.width
_TILE_BYTES = 16 << 10  # of rows, which stay in the first-level cache while all queries pass over them
_LEAST_ROWS = 1024  # in a claim
_PRODUCTS_PER_ID = 256  # so many cost about as much as looking one id up
_MOST_QUERIES = 256  # in a launch. More would not stay in the second-level cache
_MOST_ENTRIES = 1 << 20  # in all the heaps of a launch
_MOST_PRODUCTS = 1 << 35  # in a launch, as Python sees Ctrl-C only between two


class _Arguments(NamedTuple):
    """The addresses of the buffers follow."""

    claimed_rows: int
    claimed_queries: int
    joined: int  # the threads that have taken heaps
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


_CLAIMED_ROWS, _CLAIMED_QUERIES, _JOINED = 0, 8, 16  # bytes
_BUFFERS_AT = 8 * len(_Arguments._fields)
_CHANGING = range(_Arguments._fields.index("excluded_count"), len(_Arguments._fields))


@inline
def _entry(heap: int, place: int) -> tuple[float, int]:
    return pointer(heap, float64)[2 * place], pointer(heap, int64)[2 * place + 1]


@inline
def _put(heap: int, place: int, entry: tuple[float, int]) -> None:
    pointer(heap, float64)[2 * place] = entry[0]
    pointer(heap, int64)[2 * place + 1] = entry[1]


@inline
def _is_better(first: tuple[float, int], second: tuple[float, int]) -> bool:
    return first[0] > second[0] or (first[0] == second[0] and first[1] < second[1])


@inline
def _replace_worst(heap: int, size: int, entry: tuple[float, int]) -> None:
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and _is_better(_entry(heap, child), _entry(heap, child + 1)):
            child += 1
        if not _is_better(entry, _entry(heap, child)):
            break
        _put(heap, place, _entry(heap, child))
        place = child
    _put(heap, place, entry)


@inline
def _heap_of(call: _Arguments, thread: int, query: int) -> int:
    return call.heaps + (thread * call.query_count + query) * call.k * _ENTRY_BYTES


@inline
def _is_excluded(call: _Arguments, query: int, found: int) -> bool:
    if call.has_padding and found == call.padding_id:
        return True
    ids, queries = pointer(call.excluded_ids, int64), pointer(call.excluded_queries, int64)
    low, high = 0, call.excluded_count
    while low < high:
        middle = (low + high) >> 1
        if ids[middle] < found or (ids[middle] == found and queries[middle] < query):
            low = middle + 1
        else:
            high = middle
    return low < call.excluded_count and ids[low] == found and queries[low] == query


def scan_rows(bounds: RowBounds) -> Body:
    ops = row_ops(bounds)

    @inline
    def offer(call: _Arguments, heap: int, query: int, scores: Pointer, first: int, count: int) -> None:
        for lane in range(count):
            score = float64(scores[lane])
            if not (score >= _entry(heap, 0)[0] and score > -math.inf):
                continue
            found = call.first_id + first + lane
            if call.is_keyed:
                found = pointer(call.key_index, int64)[(call.first_row + first + lane) * _KEY_WORDS]
            if _is_better((score, found), _entry(heap, 0)) and not _is_excluded(call, call.first_query + query, found):
                _replace_worst(heap, call.k, (score, found))

    @inline
    def scan_tile(
        call: _Arguments, thread: int, low: int, high: int, buffers: tuple[int, ...], uniforms: Pointer
    ) -> None:
        products, scores = ops.new_products(), ops.new_scores()
        query = 0
        while query < call.query_count:
            at_once = QUERIES_AT_ONCE if query + QUERIES_AT_ONCE <= call.query_count else 1
            queries = call.queries + (call.first_query + query) * ops.row_bytes()
            for first in range(low, high, LANES):
                row, last = call.first_row + first, call.first_row + high - 1
                if at_once == 1:
                    for lane in range(LANES):
                        ops.multiply_by_one(products, lane, buffers, min(row + lane, last), uniforms, queries)
                else:
                    for lane in range(LANES):
                        ops.multiply_by_several(products, lane, buffers, min(row + lane, last), uniforms, queries)
                for number in range(at_once):
                    heap = _heap_of(call, thread, query + number)
                    if ops.sum_products(scores, products, number, _entry(heap, 0)[0]):
                        offer(call, heap, query + number, scores, first, min(LANES, high - first))
            query += at_once

    def body(address: int) -> None:
        call = unpack(address, _Arguments)
        thread = atomic_add(address + _JOINED, 1)
        if thread >= call.threads:
            return
        for place in range(call.query_count * call.k):
            _put(_heap_of(call, thread, 0), place, (-math.inf, NO_ID))
        buffers, uniforms = ops.listed_addresses(address + _BUFFERS_AT), ops.new_uniforms()
        ops.write_read_uniforms(uniforms, call.hyper + call.hyper_offset, pointer(call.counters, int64)[STEP] + 1)
        tile = max(_TILE_BYTES // ops.stored_bytes() // LANES, 1) * LANES
        while True:
            low, high = claim(address + _CLAIMED_ROWS, call.threads, call.rows, _LEAST_ROWS)
            if low >= high:
                break
            for start in range(low, high, tile):
                scan_tile(call, thread, start, min(start + tile, high), buffers, uniforms)

    return body


def merge_heaps(is_double: bool) -> Body:
    real = float64 if is_double else float32

    def body(address: int) -> None:
        call = unpack(address, _Arguments)
        scores, ids = pointer(call.best_scores, real), pointer(call.best_ids, int64)
        while True:
            query = atomic_add(address + _CLAIMED_QUERIES, 1)
            if query >= call.query_count:
                break
            heap = _heap_of(call, 0, query)
            for thread in range(1, min(call.joined, call.threads)):
                for place in range(call.k):
                    entry = _entry(_heap_of(call, thread, query), place)
                    if _is_better(entry, _entry(heap, 0)):
                        _replace_worst(heap, call.k, entry)
            start = (call.first_query + query) * call.k
            for size in range(call.k - 1, -1, -1):
                scores[start + size], ids[start + size] = _entry(heap, 0)
                _replace_worst(heap, size, _entry(heap, size))

    return body


@kept_with_group
def _kernels(group: Group) -> tuple[Kernel, Kernel]:
    return kernel(scan_rows, rows=group.rows), kernel(merge_heaps, group.rows.compute_dtype == torch.float64)


class TableSearch:
    """The kernels, bound to the rows of `table`, to a number of queries, and to a `k` of at least 1."""

    def __init__(self, group: Group, table: TableLayout, count: int, k: int) -> None:
        (feature,) = group.features
        products = table.rows * group.rows.dim
        threads = thread_count(count * products // _PRODUCTS_PER_ID)
        at_once = max(min(_MOST_QUERIES, _MOST_ENTRIES // (threads * k), _MOST_PRODUCTS // (products + 1)), 1)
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
        """Takes contiguous leaves that fit the group."""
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
