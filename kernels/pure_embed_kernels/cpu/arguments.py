"""How kernels get their arguments and share out their work.

A kernel takes the address of one block of int64: a `Status`, a `Call`, the arguments of its own kind, and then the
`BufferPlaces` of each buffer. Python fills the block by name as a ctypes structure, and the kernel reads it by name
as the named tuples that the structure was made from.
"""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from numba import int64

from .intrinsics import atomic_add, pointer, unpack
from .launch import inline

Block: TypeAlias = Any  # an instance of a `block_type`, whose fields no type checker can know


class Status(NamedTuple):
    """The words that threads change atomically."""

    claimed: int  # units of work
    failed: int
    distinct: int  # rows
    hot: int  # the most keys that one row has in whole blocks
    phases: int  # of the sort of a split table


CLAIMED, FAILED, DISTINCT, HOT, PHASES = range(len(Status._fields))


class Call(NamedTuple):
    """What every kernel is told. Tensors are addresses, and their strides are bytes from one member to the next."""

    status: int  # the address of the block
    threads: int
    members: int
    features: int
    descriptors: int
    bags: int  # output rows, over all features
    joined_bytes: int  # of a row of joined activations, or 0
    hyper: int
    hyper_stride: int
    hyper_count: int
    header: int  # packed ids, or the header alone if there is a matrix
    header_stride: int
    length: int  # the number of positions
    matrix: int  # 0 for packed ids
    matrix_stride: int
    matrix_feature_bytes: int  # from one feature to the next
    matrix_gap: int  # bytes from the end of a feature's bag to the start of its next one
    weights: int
    weights_stride: int
    weights_length: int
    counters: int
    counters_stride: int
    guests: int  # the address of their buffers' addresses
    guest_count: int  # 0 unless the ids are translated


class BufferPlaces(NamedTuple):
    address: int
    stride: int
    log: int  # where its part of the undo log starts


_CALL_AT = 8 * len(Status._fields)
_OWN_AT = _CALL_AT + 8 * len(Call._fields)


def _words(names: Sequence[str]) -> list[tuple[str, type]]:
    return [(name, ctypes.c_int64) for name in names]


@functools.cache
def block_type(own_fields: tuple[str, ...], buffers: int) -> type[ctypes.Structure]:
    scalars = _words((*Status._fields, *Call._fields, *own_fields))
    places: Any = type("BufferPlaces", (ctypes.Structure,), {"_fields_": _words(BufferPlaces._fields), "__slots__": ()})
    # Without a `__dict__`, setting a misspelt field raises.
    return type("Block", (ctypes.Structure,), {"_fields_": [*scalars, ("buffers", places * buffers)], "__slots__": ()})


def words(numbers: Sequence[int]) -> tuple[array[int], int]:
    """`numbers` as int64 in memory, and their address."""
    block = array("q", numbers)
    return block, block.buffer_info()[0]


@inline
def call_at(address: int) -> Call:
    return unpack(address + _CALL_AT, Call)


@inline
def own_at(address: int) -> int:
    return address + _OWN_AT


@inline
def buffers_after(call: Call, own: tuple[int, ...]) -> int:
    """Where the first `BufferPlaces` lies."""
    return own_at(call.status) + 8 * len(own)


@inline
def fail(call: Call) -> None:
    pointer(call.status, int64)[FAILED] = 1


@inline
def claim(counter: int, claimants: int, total: int, least: int) -> tuple[int, int]:
    """This thread's next range of `total` units of work, which is empty once none is left.

    Early ranges are long, which keeps a table in one core's cache. Late ones are short, so threads end together.
    """
    size = total if claimants == 1 else max(least, (total - atomic_add(counter, 0)) // (2 * claimants))
    low = atomic_add(counter, size)
    return low, min(low + size, total)
