"""Random booleans in one pass, as dropout needs them. Torch's operations take a dozen passes over int64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from numba import uint8, uint32
from torch import Tensor

from .. import noise
from ..torch_private import without_transforms
from .arguments import claim, words
from .drivers import Body, inline
from .intrinsics import pointer, stack_words, unpack
from .launch import kernel, thread_count

_COLUMNS = 2048  # whose keys are mixed once for many rows
_COLUMN_WORDS = _COLUMNS // 2
_LEAST_COINS = 1 << 15
_COINS_PER_LOOKUP = 64  # drawing so many costs about as much as looking one id up


class CoinArguments(NamedTuple):
    claimed: int
    threads: int
    rows: int
    width: int
    row_key: int
    column_key: int
    highest: int  # of the bits that give true
    result: int


@inline
def _mix(x: int) -> int:
    """`noise.mix` in 32 bits, of which a vector holds twice as many."""
    x = uint32(uint32(x ^ (x >> 16)) * uint32(noise.FIRST_MULTIPLIER))
    x = uint32(uint32(x ^ (x >> 15)) * uint32(noise.SECOND_MULTIPLIER))
    return uint32(x ^ (x >> 15))


@inline
def _absorb(key: int, word: int) -> int:
    return _mix(uint32((key + noise.GOLDEN) ^ word))


def draw_coins() -> Body:
    def body(address: int) -> None:
        own = unpack(address, CoinArguments)
        column_keys = pointer(stack_words(_COLUMN_WORDS), uint32)
        highest = uint32(own.highest)
        # A task is one row's part of a block of columns, and the tasks of a block follow each other.
        blocks = (own.width + _COLUMNS - 1) // _COLUMNS
        least = _LEAST_COINS // min(own.width, _COLUMNS)
        while True:
            low, high = claim(address, own.threads, blocks * own.rows, least)
            if low >= high:
                break
            while low < high:
                block = low // own.rows
                first_row = low - block * own.rows
                stop = min(first_row + high - low, own.rows)
                first_column = block * _COLUMNS
                count = min(_COLUMNS, own.width - first_column)
                for column in range(count):
                    column_keys[column] = _absorb(own.column_key, first_column + column)
                for row in range(first_row, stop):
                    row_key = _absorb(own.row_key, row)
                    coins = pointer(own.result + row * own.width + first_column, uint8)
                    for column in range(count):
                        coins[column] = _mix(uint32(row_key ^ column_keys[column])) <= highest
                low += stop - first_row

    return body


def bits_below(row_key: int, column_key: int, limit: int, shape: Sequence[int]) -> Tensor:
    """Whether `mix(absorb(row_key, row) ^ absorb(column_key, column))` is under `limit`. Columns are the last axis."""
    result = torch.empty(shape, dtype=torch.bool, device="cpu")
    count = result.numel()
    if not count or not limit:
        return result.zero_()
    width = shape[-1] if shape else 1
    threads = thread_count(count // _COINS_PER_LOOKUP)
    memory = without_transforms(result).data_ptr()
    _block, address = words(CoinArguments(0, threads, count // width, width, row_key, column_key, limit - 1, memory))
    kernel(draw_coins).launcher(threads)(address)
    return result
