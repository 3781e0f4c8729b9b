"""Kernels for the derivative of a `scan`, which in torch's operations would take a third of its time.

They take rows from a `SparseRows` and add to them, and find the first position of each row. A row's *slot* is where its
values lie. Slot 0 is all zeros, and stands for every row that has no slot.
"""

from __future__ import annotations

from typing import NamedTuple

import numba
import torch
from numba import int64
from torch import Tensor

from ..call.key_index import FIRST_FACTOR
from .arguments import words
from .drivers import Body
from .intrinsics import pointer, prefetch, unpack
from .launch import kernel

_AHEAD = 8  # Memory is prefetched this many positions ahead.
_CACHE_LINE = 64


class SlotArguments(NamedTuple):
    used: int  # how many slots have a row. Adding writes this back
    positions: int
    rows: int
    values: int  # a row of values for each position
    width: int
    slot_of: int
    row_count: int
    slots: int


_USED = SlotArguments._fields.index("used")


def move_rows(is_double: bool, is_adding: bool) -> Body:
    real, real_bytes = (numba.float64, 8) if is_double else (numba.float32, 4)

    def body(address: int) -> None:
        args = unpack(address, SlotArguments)
        rows, slot_of, row_bytes = pointer(args.rows, int64), pointer(args.slot_of, int64), args.width * real_bytes
        used = args.used
        for position in range(args.positions):
            prefetch(args.slot_of + 8 * rows[min(position + 2 * _AHEAD, args.positions - 1)])
            later_row = rows[min(position + _AHEAD, args.positions - 1)]
            for offset in range(0, row_bytes if 0 <= later_row < args.row_count else 0, _CACHE_LINE):
                prefetch(args.slots + slot_of[later_row] * row_bytes + offset)
            row = rows[position]
            slot = slot_of[row] if 0 <= row < args.row_count else 0
            values = pointer(args.values + position * row_bytes, real)
            stored = pointer(args.slots + slot * row_bytes, real)
            if not is_adding:
                for column in range(args.width):
                    values[column] = stored[column]
                for column in range(args.width):
                    stored[column] = 0
            elif slot:
                for column in range(args.width):
                    stored[column] += values[column]
            elif 0 <= row < args.row_count:
                stored = pointer(args.slots + used * row_bytes, real)
                for column in range(args.width):
                    stored[column] = values[column]
                slot_of[row] = used
                used += 1
        pointer(address, int64)[_USED] = used

    return body


def _move(slot_of: Tensor, slots: Tensor, used: int, rows: Tensor, values: Tensor, is_adding: bool) -> int:
    if values.shape != (len(rows), slots.shape[1]) or values.dtype != slots.dtype or rows.dtype != torch.int64:
        raise ValueError("The cotangents of some rows do not fit their table.")
    arguments = SlotArguments(
        used=used,
        positions=len(rows),
        rows=rows.data_ptr(),
        values=values.data_ptr(),
        width=slots.shape[1],
        slot_of=slot_of.data_ptr(),
        row_count=len(slot_of),
        slots=slots.data_ptr(),
    )
    block, address = words(arguments)
    kernel(move_rows, slots.dtype == torch.float64, is_adding).serial(address)
    return block[_USED]


def take(slot_of: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    """Returns the values of `rows`, and leaves zeros in their slots."""
    values = slots.new_empty(len(rows), slots.shape[1])
    _move(slot_of, slots, 0, rows.contiguous(), values, is_adding=False)
    return values


def add(slot_of: Tensor, slots: Tensor, used: int, rows: Tensor, values: Tensor) -> int:
    """Adds `values` to `rows`, and returns how many slots are used now. There must be a free one for each position."""
    return _move(slot_of, slots, used, rows.contiguous(), values.contiguous(), is_adding=True)


class LeaderArguments(NamedTuple):
    positions: int
    identities: int
    leaders: int
    table: int  # a hash table of positions, which starts with -1 everywhere
    table_bits: int  # the table has 2**table_bits buckets


def find_leaders() -> Body:
    """On row numbers, this hash of one product is up to twice as quick as the one that `distinct.py` has for keys."""

    def body(address: int) -> None:
        args = unpack(address, LeaderArguments)
        identities = pointer(args.identities, int64)
        leaders = pointer(args.leaders, int64)
        table = pointer(args.table, int64)
        mask = (1 << args.table_bits) - 1
        for position in range(args.positions):
            identity = identities[position]
            bucket = (identity * FIRST_FACTOR) >> (64 - args.table_bits) & mask
            while table[bucket] >= 0 and identities[table[bucket]] != identity:
                bucket = (bucket + 1) & mask
            if table[bucket] < 0:
                table[bucket] = position
            leaders[position] = table[bucket] if identity >= 0 else -1

    return body


def leaders(identities: Tensor) -> Tensor:
    """Returns for each position the first one with the same identity, or -1 if its identity is negative."""
    identities = identities.long().contiguous()
    found = torch.empty_like(identities)
    table_bits = len(identities).bit_length() + 1
    table = identities.new_full((1 << table_bits,), -1)
    arguments = LeaderArguments(
        positions=len(identities),
        identities=identities.data_ptr(),
        leaders=found.data_ptr(),
        table=table.data_ptr(),
        table_bits=table_bits,
    )
    _block, address = words(arguments)
    kernel(find_leaders).serial(address)
    return found
