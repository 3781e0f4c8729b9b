"""How a keyed table finds the row of a key.

Its keys fill its first rows, and the rest of its capacity is zeros. Its *index* is one more buffer, a hash table with
chains. Each of its rows has that row's key, the link to the next row of that key's chain, and the heads of three
chains. A link is a row's number plus one, and 0 ends a chain. Chains run from higher rows to lower ones, so the index
follows from the keys alone, and even a damaged chain ends.

Kernels read *translated* ids: a row's number, `PADDING`, or for a key that is not stored, a *temporary row*. That
lies in buffers that last for one call. It counts in its bag like any row, and no update writes it.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from .row_format import RowLayout

INDEX_ROW = RowLayout(3, torch.int64)
# The words of a row of the index, as int32. The key takes the first two.
NEXT, FIRST_HEAD, INDEX_ROW_WORDS = 2, 3, 6
HEADS = INDEX_ROW_WORDS - FIRST_HEAD
MAX_CAPACITY = 2**31 - 1  # a link is an int32
# The multipliers of the hash, which are those of SplitMix64.
FIRST_FACTOR, SECOND_FACTOR = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64

PADDING = -1
FIRST_TEMPORARY = -2  # temporary row n is `FIRST_TEMPORARY - n`

# A keyed table's key counts, among a state's counters.
CAPACITY, STORED, EVICTED, REFUSED, KEY_COUNTS_WIDTH = range(5)


def owners_of_keys(keys: Tensor, ranks: int) -> Tensor:
    """Returns the rank of each key of a split table. It comes from a hash, as real keys have patterns."""
    return (((keys * SECOND_FACTOR) >> 40) & 0xFFFFFF) * ranks >> 24


class UnseenKeys(enum.StrEnum):
    """What a call makes of keys that are not stored."""

    FIRST_VALUES = "first"  # which an update stores, if it admits them
    ZEROS = "zeros"
    NUMBERED = "numbered"  # each gets a number past the stored rows, under which its gradient is summed


class Origin(NamedTuple):
    """What a quantized table was made from. A new key's first values are made in that dtype, and then quantized."""

    dtype: torch.dtype
    max_norm: float | None


class Keying(NamedTuple):
    """The settings of a group of keyed tables."""

    counts_at: tuple[int, ...]  # where each table's key counts start among the counters
    admit: tuple[float, ...]  # for each table, the chance that a new key is stored
    trains: bool  # whether an update may follow a lookup
    origin: Origin | None = None
    unseen_keys: UnseenKeys = UnseenKeys.FIRST_VALUES


class Shortage(NamedTuple):
    capacity: int
    needed: int


class TableFull(ValueError):
    """A keyed table has no capacity for an update's new keys. It is raised before anything is written."""

    def __init__(self, message: str, shortages: dict[str, Shortage] | None = None) -> None:
        super().__init__(message)
        self.shortages = shortages or {}  # by table
