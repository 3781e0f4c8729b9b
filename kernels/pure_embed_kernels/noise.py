"""Counter-based random bits: the same on every device, in any order, and in any shard."""

from __future__ import annotations

import hashlib
from typing import Any, TypeAlias

import torch
from torch import Tensor

# Python integers, or int64 tensors. The result is a tensor if an argument is one.
Words: TypeAlias = Any

MASK = 0xFFFFFFFF
# From the Hash Prospector project. Both are under 2**31, so a product fits an int64.
FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x21F0AAAD, 0x735A2D97
GOLDEN = 0x9E3779B9


def mix(x: Words) -> Words:
    """Scrambles 32-bit numbers, held in Python ints or int64 tensors. It is a bijection."""
    x = (x ^ (x >> 16)) * FIRST_MULTIPLIER & MASK
    x = (x ^ (x >> 15)) * SECOND_MULTIPLIER & MASK
    return x ^ (x >> 15)


def absorb(key: Words, word: Words) -> Words:
    """Returns a new 32-bit key from `key` and the low 32 bits of `word`."""
    mixed = mix(((key + GOLDEN) ^ word) & MASK)
    # Inductor stores what `as_strided` reads. Inlined instead, each `mix` in a chain takes 8 times longer to compile.
    return mixed.as_strided((), ()) if isinstance(mixed, Tensor) and not mixed.dim() else mixed


def step_key(seed: Words, step: Words) -> Words:
    return absorb(absorb(absorb(0, seed >> 32), seed), step)


def salt(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode(errors="backslashreplace")).digest()[:4], "little")


def unit(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns uniform numbers in [0, 1). They come from the top 24 bits, which float32 holds exactly."""
    return (bits >> 8).to(dtype) * 2.0**-24


def table_key(seed: Words, step: Words, table_salt: Words) -> Words:
    """Returns a table's random key. First values are drawn at step 0, and an update's rounding at its step."""
    return absorb(step_key(seed, step), table_salt)


def row_noise(key: Words, ids: Tensor, columns: slice | range, dtype: torch.dtype) -> Tensor:
    """Returns `[len(ids), len(columns)]` uniform numbers, each a function of the key, its row's id and its column."""
    # Columns are mixed first, or two rows with nearby keys would hold the same numbers in another order.
    mixed = absorb(0, torch.arange(columns.start, columns.stop, device=ids.device))
    # The two halves of an id stay apart until here. In one word of 32 bits, some ids would share all their numbers.
    low = absorb(key, ids).unsqueeze(-1)
    high = mix((ids >> 32) & MASK).unsqueeze(-1)
    return unit(mix(((low ^ mixed) + high) & MASK), dtype)
