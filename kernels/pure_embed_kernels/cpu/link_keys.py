"""Links keys into the chains of one table's index, and takes them out. `call/key_index.py` describes the index."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from numba import int64, uint32
from torch import Tensor

from ..call.key_index import INDEX_ROW, NEXT
from ..call.key_kernels import KeyChange
from .arguments import words
from .drivers import Body, inline
from .find_keys import head_of
from .intrinsics import pointer, prefetch, unpack
from .launch import kernel

_INDEX_ROW_BYTES = INDEX_ROW.size
LINKS_AHEAD = 16  # The head of a key's chain is prefetched this many keys ahead.


class RelinkArguments(NamedTuple):
    key_index: int
    capacity: int
    stored: int


@inline
def _key_of(index: int, row: int) -> int:
    return pointer(index + _INDEX_ROW_BYTES * row, int64)[0]


@inline
def push(index: int, capacity: int, row: int) -> None:
    """Links `row` at the head of its key's chain. It must be higher than every row that is linked already."""
    head = pointer(head_of(index, capacity, _key_of(index, row)), uint32)
    pointer(index + _INDEX_ROW_BYTES * row, uint32)[NEXT] = head[0]
    head[0] = row + 1


def relink_keys() -> Body:
    def body(address: int) -> None:
        args = unpack(address, RelinkArguments)
        for row in range(args.capacity):
            row_words = pointer(args.key_index + _INDEX_ROW_BYTES * row, int64)
            row_words[1] = row_words[2] = 0
        for row in range(args.stored):
            later = _key_of(args.key_index, min(row + LINKS_AHEAD, args.stored - 1))
            prefetch(head_of(args.key_index, args.capacity, later))
            push(args.key_index, args.capacity, row)

    return body


def relink(index: Tensor, stored: int) -> None:
    _block, address = words(RelinkArguments(key_index=index.data_ptr(), capacity=len(index), stored=stored))
    kernel(relink_keys).serial(address)


class MendArguments(NamedTuple):
    only_lists: int  # if set, the kernel fills `link_rows` and changes nothing
    key_index: int
    capacity: int
    leaving: int  # the number of rows that lose their keys. They come first
    changes: int
    rows: int
    keys: int
    link_rows: int  # for each of `rows`, the row of the index that holds the link to it


@inline
def _link_to(index: int, capacity: int, key: int, row: int) -> int:
    """Returns the address of the first link in a key's chain that leads to this row, or to a lower one."""
    address, bound = head_of(index, capacity, key), capacity
    while True:
        link = int64(pointer(address, uint32)[0])
        if link <= row + 1 or link > bound:
            return address
        address, bound = index + _INDEX_ROW_BYTES * (link - 1) + 4 * NEXT, link - 1


def mend_chains() -> Body:
    def body(address: int) -> None:
        args = unpack(address, MendArguments)
        index, rows, keys = args.key_index, pointer(args.rows, int64), pointer(args.keys, int64)
        for i in range(args.changes):
            prefetch(head_of(index, args.capacity, keys[min(i + 2 * LINKS_AHEAD, args.changes - 1)]))
            ahead = min(i + LINKS_AHEAD, args.changes - 1)
            prefetch(
                index + _INDEX_ROW_BYTES * (int64(pointer(head_of(index, args.capacity, keys[ahead]), uint32)[0]) - 1)
            )
            prefetch(index + _INDEX_ROW_BYTES * rows[ahead])
            row = rows[i]
            link_address = _link_to(index, args.capacity, keys[i], row)
            if args.only_lists:
                pointer(args.link_rows, int64)[i] = (link_address - index) // _INDEX_ROW_BYTES
                continue
            if not 0 <= row < args.capacity:
                continue
            link, row_address = pointer(link_address, uint32), index + _INDEX_ROW_BYTES * row
            if i >= args.leaving:
                pointer(row_address, int64)[0] = keys[i]
                pointer(row_address, uint32)[NEXT] = link[0]
                link[0] = row + 1
                continue
            if link[0] == row + 1:
                link[0] = pointer(row_address, uint32)[NEXT]
            pointer(row_address, int64)[0] = 0
            pointer(row_address, uint32)[NEXT] = 0

    return body


def mend(index: Tensor, change: KeyChange, keep: Callable[[Tensor], None]) -> None:
    """Applies `change` to an index, after giving `keep` the rows of the index that may change.

    Those can be listed beforehand, because a link that changes either belongs to one of the changed rows, or already
    leads to such a row or to the point in a chain where it will go.
    """
    rows = torch.cat([change.leaving, change.rows])
    keys = torch.cat([index[:, 0].index_select(0, change.leaving), change.keys])
    link_rows = rows.new_empty(len(rows))
    arguments = MendArguments(
        only_lists=True,
        key_index=index.data_ptr(),
        capacity=len(index),
        leaving=len(change.leaving),
        changes=len(rows),
        rows=rows.data_ptr(),
        keys=keys.data_ptr(),
        link_rows=link_rows.data_ptr(),
    )
    _block, address = words(arguments)
    kernel(mend_chains).serial(address)
    keep(torch.cat([rows, link_rows]))
    _block, address = words(arguments._replace(only_lists=False))
    kernel(mend_chains).serial(address)
