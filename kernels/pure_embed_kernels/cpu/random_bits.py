"""Counter-based random bits for kernels: the keys of `noise.py`, and whole tensors of bits in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from numba import int64, uint8, uint32
from torch import Tensor

from .. import noise
from ..private_torch.transforms import without_transforms
from .arguments import claim, words
from .drivers import Body, inline
from .intrinsics import pointer, stack_words, unpack
from .launch import kernel, thread_count

_mix = inline(noise.mix)


@inline
def absorb(key: int, word: int) -> int:
    return _mix(((key + noise.GOLDEN) ^ word) & noise.MASK)


@inline
def table_key(seed: int, step: int, salt: int) -> int:
    return absorb(absorb(absorb(absorb(0, seed >> 32), seed), step), salt)


@inline
def row_key(key: int, row_id: int) -> int:
    """Returns the two 32-bit words that `noise.row_noise` makes of an id, packed into one."""
    return absorb(key, row_id) | _mix((row_id >> 32) & noise.MASK) << 32


_COLUMNS = 2048  # The keys of this many columns are mixed once, and then serve many rows.
_COLUMN_WORDS = _COLUMNS // 2
_LEAST_DRAWS = 1 << 15
_DRAWS_PER_LOOKUP = 64  # Drawing this many words costs about as much as looking up one id.


class DrawArguments(NamedTuple):
    claimed: int
    threads: int
    rows: int
    width: int
    row_key: int
    column_key: int
    highest: int  # with `as_bools`, the highest word that gives true
    result: int


@inline
def _mix_in_32_bits(x: int) -> int:
    """Computes `noise.mix` on 32-bit integers, because a vector holds twice as many of those."""
    x = uint32(uint32(x ^ (x >> 16)) * uint32(noise.FIRST_MULTIPLIER))
    x = uint32(uint32(x ^ (x >> 15)) * uint32(noise.SECOND_MULTIPLIER))
    return uint32(x ^ (x >> 15))


@inline
def _absorb_in_32_bits(key: int, word: int) -> int:
    return _mix_in_32_bits(uint32((key + noise.GOLDEN) ^ word))


def draw_bits(as_bools: bool) -> Body:
    result_type, size = (uint8, 1) if as_bools else (int64, 8)

    def body(address: int) -> None:
        args = unpack(address, DrawArguments)
        column_keys = pointer(stack_words(_COLUMN_WORDS), uint32)
        highest = uint32(args.highest)
        # A task is one row's share of a block of columns, and the tasks of a block follow each other.
        blocks = (args.width + _COLUMNS - 1) // _COLUMNS
        least = _LEAST_DRAWS // min(args.width, _COLUMNS)
        while True:
            low, high = claim(address, args.threads, blocks * args.rows, least)
            if low >= high:
                break
            while low < high:
                block = low // args.rows
                first_row = low - block * args.rows
                stop = min(first_row + high - low, args.rows)
                first_column = block * _COLUMNS
                count = min(_COLUMNS, args.width - first_column)
                for column in range(count):
                    column_keys[column] = _absorb_in_32_bits(args.column_key, first_column + column)
                for row in range(first_row, stop):
                    row_key = _absorb_in_32_bits(args.row_key, row)
                    drawn = pointer(args.result + size * (row * args.width + first_column), result_type)
                    for column in range(count):
                        word = _mix_in_32_bits(uint32(row_key ^ column_keys[column]))
                        drawn[column] = int64(word <= highest) if as_bools else int64(word)
                low += stop - first_row

    return body


def bits(row_key: int, column_key: int, shape: Sequence[int]) -> Tensor:
    """Returns `mix(absorb(row_key, row) ^ absorb(column_key, column))` as int64. Columns are the last axis."""
    return _draw(torch.empty(shape, dtype=torch.int64, device="cpu"), row_key, column_key, highest=0)


def bits_below(row_key: int, column_key: int, limit: int, shape: Sequence[int]) -> Tensor:
    """Returns `bits(...) < limit`, without storing the bits."""
    result = torch.empty(shape, dtype=torch.bool, device="cpu")
    return _draw(result, row_key, column_key, highest=limit - 1) if limit else result.zero_()


def _draw(result: Tensor, row_key: int, column_key: int, highest: int) -> Tensor:
    count = result.numel()
    if not count:
        return result
    width = result.shape[-1] if result.dim() else 1
    threads = thread_count(count // _DRAWS_PER_LOOKUP)
    arguments = DrawArguments(
        claimed=0,
        threads=threads,
        rows=count // width,
        width=width,
        row_key=row_key,
        column_key=column_key,
        highest=highest,
        result=without_transforms(result).data_ptr(),
    )
    _block, address = words(arguments)
    kernel(draw_bits, result.dtype == torch.bool).launcher(threads)(address)
    return result
