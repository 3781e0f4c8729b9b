"""Kernels for the derivative of a `scan`, which in torch's own operations would take a third of its time.

A row's *slot* is where its values lie. Slot 0 is all zeros, and stands for the rows that have none of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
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

_AHEAD = 8  # positions, by which memory is asked for early
_CACHE_LINE = 64


class SlotArguments(NamedTuple):
    used: int  # how many slots have a row. Adding writes this back
    positions: int
    rows: int
    values: int  # a line for each position
    width: int
    slot_of: int
    row_count: int
    slots: int


def move_lines(is_double: bool, is_adding: bool) -> Body:
    real, real_bytes = (numba.float64, 8) if is_double else (numba.float32, 4)

    def body(address: int) -> None:
        own = unpack(address, SlotArguments)
        rows, slot_of, line_bytes = pointer(own.rows, int64), pointer(own.slot_of, int64), own.width * real_bytes
        used = own.used
        for position in range(own.positions):
            prefetch(own.slot_of + 8 * rows[min(position + 2 * _AHEAD, own.positions - 1)])
            soon = rows[min(position + _AHEAD, own.positions - 1)]
            for offset in range(0, line_bytes if 0 <= soon < own.row_count else 0, _CACHE_LINE):
                prefetch(own.slots + slot_of[soon] * line_bytes + offset)
            row = rows[position]
            slot = slot_of[row] if 0 <= row < own.row_count else 0
            values, line = (
                pointer(own.values + position * line_bytes, real),
                pointer(own.slots + slot * line_bytes, real),
            )
            if not is_adding:
                for column in range(own.width):
                    values[column] = line[column]
                for column in range(own.width):
                    line[column] = 0
            elif slot:
                for column in range(own.width):
                    line[column] += values[column]
            elif 0 <= row < own.row_count:
                line = pointer(own.slots + used * line_bytes, real)
                for column in range(own.width):
                    line[column] = values[column]
                slot_of[row] = used
                used += 1
        pointer(address, int64)[0] = used

    return body


def _launch(build: Callable[..., Body], key: Sequence[object], arguments: Sequence[int]) -> int:
    """Returns the first argument, as the kernel has left it."""
    block, address = words(arguments)
    kernel(build, *key).serial(address)
    return block[0]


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
    return _launch(move_lines, (slots.dtype == torch.float64, is_adding), arguments)


def take(slot_of: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    """Returns the rows' lines, and leaves zeros in their slots."""
    values = slots.new_empty(len(rows), slots.shape[1])
    _move(slot_of, slots, 0, rows.contiguous(), values, is_adding=False)
    return values


def add(slot_of: Tensor, slots: Tensor, used: int, rows: Tensor, values: Tensor) -> int:
    """Returns how many slots are used now. There must be room for one more for each position."""
    return _move(slot_of, slots, used, rows.contiguous(), values.contiguous(), is_adding=True)


class LeaderArguments(NamedTuple):
    positions: int
    identities: int
    leaders: int
    table: int  # a hash table of positions, which starts with -1 everywhere
    bits: int  # of a place in that


def find_leaders() -> Body:
    def body(address: int) -> None:
        own = unpack(address, LeaderArguments)
        identities, leaders, table = (
            pointer(own.identities, int64),
            pointer(own.leaders, int64),
            pointer(own.table, int64),
        )
        mask = (1 << own.bits) - 1
        for position in range(own.positions):
            identity = identities[position]
            place = (identity * FIRST_FACTOR) >> (64 - own.bits) & mask
            while table[place] >= 0 and identities[table[place]] != identity:
                place = (place + 1) & mask
            if table[place] < 0:
                table[place] = position
            leaders[position] = table[place] if identity >= 0 else -1

    return body


def leaders(identities: Tensor) -> Tensor:
    """Returns for each position the first one with its identity, or -1 if that is negative."""
    identities = identities.long().contiguous()
    bits = len(identities).bit_length() + 1
    found, table = torch.empty_like(identities), identities.new_full((1 << bits,), -1)
    _launch(
        find_leaders, (), LeaderArguments(len(found), identities.data_ptr(), found.data_ptr(), table.data_ptr(), bits)
    )
    return found
