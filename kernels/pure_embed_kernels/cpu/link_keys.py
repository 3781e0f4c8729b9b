"""Links keys into the chains of one table's index, and takes them out. `call/keying.py` describes the index."""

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

_LINE_BYTES = INDEX_ROW.size
LINKS_AHEAD = 16  # keys, by which the head of a chain is asked for early


class RelinkArguments(NamedTuple):
    key_index: int
    capacity: int
    stored: int


@inline
def _key_of(index: int, row: int) -> int:
    return pointer(index + _LINE_BYTES * row, int64)[0]


@inline
def push(index: int, capacity: int, row: int) -> None:
    """Takes a row that is higher than all that are linked."""
    head = pointer(head_of(index, capacity, _key_of(index, row)), uint32)
    pointer(index + _LINE_BYTES * row, uint32)[NEXT] = head[0]
    head[0] = row + 1


def relink_keys() -> Body:
    def body(address: int) -> None:
        own = unpack(address, RelinkArguments)
        for row in range(own.capacity):
            line = pointer(own.key_index + _LINE_BYTES * row, int64)
            line[1] = line[2] = 0
        for row in range(own.stored):
            later = _key_of(own.key_index, min(row + LINKS_AHEAD, own.stored - 1))
            prefetch(head_of(own.key_index, own.capacity, later))
            push(own.key_index, own.capacity, row)

    return body


def relink(index: Tensor, stored: int) -> None:
    _block, address = words(RelinkArguments(key_index=index.data_ptr(), capacity=len(index), stored=stored))
    kernel(relink_keys).serial(address)


class MendArguments(NamedTuple):
    only_lists: int
    key_index: int
    capacity: int
    leaving: int  # the number of rows that lose their keys. They come first
    changes: int
    rows: int
    keys: int
    lines: int  # for each row, the line that has the link to it


@inline
def _link_to(index: int, capacity: int, key: int, row: int) -> int:
    """Returns the address of the first link in a key's chain that leads to this row, or to a lower one."""
    address, bound = head_of(index, capacity, key), capacity
    while True:
        link = int64(pointer(address, uint32)[0])
        if link <= row + 1 or link > bound:
            return address
        address, bound = index + _LINE_BYTES * (link - 1) + 4 * NEXT, link - 1


def mend_chains() -> Body:
    def body(address: int) -> None:
        own = unpack(address, MendArguments)
        index, rows, keys = own.key_index, pointer(own.rows, int64), pointer(own.keys, int64)
        for at in range(own.changes):
            prefetch(head_of(index, own.capacity, keys[min(at + 2 * LINKS_AHEAD, own.changes - 1)]))
            soon = min(at + LINKS_AHEAD, own.changes - 1)
            prefetch(index + _LINE_BYTES * (int64(pointer(head_of(index, own.capacity, keys[soon]), uint32)[0]) - 1))
            prefetch(index + _LINE_BYTES * rows[soon])
            row = rows[at]
            link_address = _link_to(index, own.capacity, keys[at], row)
            if own.only_lists:
                pointer(own.lines, int64)[at] = (link_address - index) // _LINE_BYTES
                continue
            if not 0 <= row < own.capacity:
                continue
            link, line = pointer(link_address, uint32), index + _LINE_BYTES * row
            if at >= own.leaving:
                pointer(line, int64)[0] = keys[at]
                pointer(line, uint32)[NEXT] = link[0]
                link[0] = row + 1
                continue
            if link[0] == row + 1:
                link[0] = pointer(line, uint32)[NEXT]
            pointer(line, int64)[0] = 0
            pointer(line, uint32)[NEXT] = 0

    return body


def mend(index: Tensor, change: KeyChange, keep: Callable[[Tensor], None]) -> None:
    """A link that changes is that of one of the rows, or else it leads to one of them or to its place by now."""
    rows = torch.cat([change.leaving, change.rows])
    keys = torch.cat([index[:, 0].index_select(0, change.leaving), change.keys])
    lines = rows.new_empty(len(rows))
    arguments = MendArguments(
        only_lists=True,
        key_index=index.data_ptr(),
        capacity=len(index),
        leaving=len(change.leaving),
        changes=len(rows),
        rows=rows.data_ptr(),
        keys=keys.data_ptr(),
        lines=lines.data_ptr(),
    )
    _block, address = words(arguments)
    kernel(mend_chains).serial(address)
    keep(torch.cat([rows, lines]))
    _block, address = words(arguments._replace(only_lists=False))
    kernel(mend_chains).serial(address)
