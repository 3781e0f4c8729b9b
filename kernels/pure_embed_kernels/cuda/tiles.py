"""How many rows a program holds at once.

A lookup waits on memory, so each thread should have several 16-byte loads in flight. But a multiprocessor holds its
32 one-warp programs only while each thread stays within 64 registers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..call.layout import Group
from ..call.row_format import RowFormat

_WARP = 32
_COLUMNS_A_WARP = 128  # which gives each thread a 16-byte load of float32
_MOST_WARPS = 16
_MOST_BAGS = 128
_MOST_RUNS = 32


def divided_up(count: int, size: int) -> int:
    return -(-count // size)


def block_dim(dim: int) -> int:
    return 1 << (dim - 1).bit_length()


def warps_for(dim: int) -> int:
    return min(max(block_dim(dim) // _COLUMNS_A_WARP, 1), _MOST_WARPS)


def _rows_in_flight(dim: int, loads: int) -> int:
    """Returns the rows that a program holds if each thread makes `loads` loads, as wide as `dim` allows."""
    return max(1, loads * math.gcd(dim, 4) * _WARP * warps_for(dim) // block_dim(dim))


def _loads(group: Group) -> int:
    """Returns the loads that a thread has in flight: four, halved for each property that takes more registers."""
    rows = group.rows
    costs = (rows.stored_dtype == torch.float64, group.has_max, rows.read is not None, rows.bits > 0)
    return max(1, 4 >> sum(costs))


class BagTile(NamedTuple):
    bags: int
    ids: int  # of each bag


def lookup_rows(group: Group) -> int:
    """Returns how many rows a lookup's program loads at once."""
    return _rows_in_flight(group.rows.dim, _loads(group))


def bag_tile(rows: int, mean_length: int) -> BagTile:
    """Divides `rows` into bags by ids. Ids come in powers of 4, so that few variants are ever compiled."""
    ids = 1
    while 4 * ids <= min(rows, mean_length):
        ids *= 4
    return BagTile(bags=min(rows // ids, _MOST_BAGS), ids=ids)


def gradient_lanes(group: Group) -> int:
    """Returns how many gradients of one row a program loads at once."""
    return _rows_in_flight(group.rows.dim, max(1, _loads(group) // 2))


def runs_in_a_tile(rows: RowFormat) -> int:
    """Returns how many rows a program updates at once. Each takes registers for its gradient and wide buffers."""
    has_wide_slots = sum(rows.wide) > 1
    loads = 1 if has_wide_slots or rows.stored_dtype == torch.float64 else 2
    loads_of_16_bytes = 2 if rows.stored_dtype.itemsize == 2 else 1
    return min(_rows_in_flight(rows.dim, max(loads, loads_of_16_bytes)), _MOST_RUNS)


def activation_alignment(group: Group) -> int:
    """Returns a number of elements, at most 4, that divides the start of every row of activations."""
    return math.gcd(4, group.rows.dim, group.joined_width, *(feature.joined_column for feature in group.features))
