"""Asks the system for the pages of a batch's rows, for tables that are mapped from a file.

A kernel that finds a page missing waits for that one read. If all pages are requested first, the disk can read many at
once.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..call.header import HEADER_WIDTH, VALUES, header_length
from ..call.layout import Group, kept_with_group
from ..call.operands import Operands
from ..memory.placement import ask_for_pages, place_of, system

# Asking costs a system call for each page, so it is skipped if the pages of this many ids are all in memory.
_SAMPLED_IDS = 24
_BRIDGED_BYTES = 16 << 10  # A separate request costs about as much as reading a gap of this many bytes.


def fetch_pages(call: Operands) -> None:
    place = place_of(call.buffers[0])
    if place is None or place.folder is None:
        return
    place.require_same_process(f"Table {call.group.tables[0].name!r}")
    if call.members:  # The pages of a stack are left to load one by one.
        return
    sample = _rows(call, _SAMPLED_IDS)
    cold = [buffer for buffer in call.buffers if not _are_in_memory(buffer, sample)]
    if cold:
        _ask_for(cold, _rows(call, None))


@kept_with_group
def _features(group: Group) -> np.ndarray:
    """Returns `[3, features]`: each feature's column in a matrix of ids, and its table's first row and row count."""
    by_feature = []
    for feature in group.features:
        table = group.tables[feature.table]
        by_feature.append((feature.matrix_column, table.first_row, table.rows))
    return np.array(by_feature).T


def _rows(call: Operands, most: int | None) -> np.ndarray:
    """Returns the rows of the buffers that a call reads: all of them, or those of about `most` evenly spaced ids."""
    columns, first_rows, sizes = _features(call.group)
    ids = np.from_dlpack(call.ids)
    if call.group.matrix_features:
        shape = len(columns), len(ids), ids.shape[2]
        feature, bag, index_in_bag = np.unravel_index(_spaced(0, int(np.prod(shape)), most), np.maximum(shape, 1))
        values = ids[bag, columns[feature], index_in_bag]
    else:
        starts = ids[VALUES : header_length(len(columns)) : HEADER_WIDTH]
        positions = _spaced(max(starts[0], 0), min(starts[-1], len(ids)), most)
        feature = starts[1:-1].searchsorted(positions, side="right")
        values = ids[positions]
    is_in_range = (values >= 0) & (values < sizes[feature])
    return (first_rows[feature] + values)[is_in_range]


def _spaced(start: int, stop: int, most: int | None) -> np.ndarray:
    return np.arange(start, stop, 1 if most is None else max((stop - start) // most, 1))


def _are_in_memory(buffer: Tensor, rows: np.ndarray) -> bool:
    addresses = buffer.data_ptr() + rows * (buffer.shape[-1] * buffer.itemsize)
    mincore, residency = system().mincore, ctypes.create_string_buffer(1)
    for page in (addresses & -mmap.PAGESIZE).tolist():
        if mincore(page, 1, residency) == 0 and not residency.raw[0] & 1:
            return False
    return True


def _ask_for(buffers: Sequence[Tensor], rows: np.ndarray) -> None:
    rows = np.unique(rows)
    for buffer in buffers:
        size = buffer.shape[-1] * buffer.itemsize
        starts = (buffer.data_ptr() + rows * size) & -mmap.PAGESIZE
        ends = buffer.data_ptr() + (rows + 1) * size
        begins_run = np.r_[True, starts[1:] > ends[:-1] + _BRIDGED_BYTES]
        ends_run = np.roll(begins_run, -1)
        for start, end in zip(starts[begins_run].tolist(), ends[ends_run].tolist(), strict=True):
            ask_for_pages(start, end)
