"""How a row is stored, and what a lookup and an update do to it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..rules.program import Program
from ..rules.tracer import Extent, Value, lift, source, to_program

# A table's hyperparameters start with one that is non-zero if it is frozen, and end with what its new rows get.
FROZEN = 0
FIRST_VALUES = "init_scale", "initial_accumulator"
INIT_SCALE, INITIAL_ACCUMULATOR = range(-len(FIRST_VALUES), 0)


ROW_NUMBER_BYTES = 8
LOG_ALIGNMENT = 64  # each buffer's rows in a log start on a cache line, as the CPU kernel streams whole cache lines


class BufferFormat(NamedTuple):
    """Describes a buffer, which is a matrix with the rows of all of a group's tables."""

    name: str
    dtype: torch.dtype
    wide: bool  # whether it has a value for each element of a row, and not one for the row


# A *stamp* is a buffer in which an update writes its step for each row that it touches.
USED = BufferFormat("used", torch.int64, wide=False)  # for eviction
CHANGED = BufferFormat("changed", torch.int64, wide=False)  # for deltas, so whatever else writes a row sets it too
# What a quantized copy of a tracked table keeps instead of stamps: the checksum of the row that each row was made from.
SOURCE = BufferFormat("source", torch.int64, wide=False)


class RowLayout(NamedTuple):
    """What one row takes of a buffer."""

    width: int
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return self.width * self.dtype.itemsize


@dataclass(frozen=True)
class RowFormat:
    """All that the code for a row is specialised on."""

    dim: int
    buffers: tuple[BufferFormat, ...]  # the weights, the optimizer's slots, and then the stamps
    bits: int = 0  # of a code, if the weights are bytes in a format of `reference.quantized`
    read: Program | None = None  # what a lookup does to a stored row
    rule: Program | None = None  # what an update does

    @functools.cached_property
    def stored_dtype(self) -> torch.dtype:
        return self.buffers[0].dtype

    @functools.cached_property
    def compute_dtype(self) -> torch.dtype:
        return torch.float64 if self.stored_dtype == torch.float64 else torch.float32

    @functools.cached_property
    def wide(self) -> tuple[bool, ...]:
        return tuple(buffer.wide for buffer in self.buffers)

    @functools.cached_property
    def learned(self) -> tuple[BufferFormat, ...]:
        """The weights and the optimizer's slots, without the stamps."""
        return tuple(buffer for buffer in self.buffers if buffer not in (USED, CHANGED, SOURCE))

    @functools.cached_property
    def row_layouts(self) -> tuple[RowLayout, ...]:
        """The width and dtype of each buffer."""
        row_layouts = [RowLayout(self.dim if buffer.wide else 1, buffer.dtype) for buffer in self.buffers]
        if self.bits:
            scale_and_bias = 8 if self.bits == 8 else 4
            row_layouts[0] = RowLayout(self.dim * self.bits // 8 + scale_and_bias, torch.uint8)
        return tuple(row_layouts)

    @functools.cached_property
    def log_entry_bytes(self) -> int:
        return ROW_NUMBER_BYTES + sum(row_layout.size for row_layout in self.row_layouts)

    @functools.cached_property
    def log_padding(self) -> int:
        """The most bytes that aligning the buffers' rows in a log takes."""
        return LOG_ALIGNMENT * len(self.row_layouts)

    @functools.cached_property
    def for_lookup(self) -> RowFormat:
        """This format without the rule, and without the slots unless a lookup reads them."""
        return RowFormat(self.dim, self.learned if self.read else self.buffers[:1], self.bits, self.read)


@functools.lru_cache(maxsize=256)
def summary(rows: RowFormat, squares: bool) -> RowFormat:
    """Returns a format whose rule only stores the gradient that the rule of `rows` would get, or its squared norm."""
    grad: Value = source("grad", Extent.ELEMENT)
    if rows.rule is not None and rows.rule.uses("count"):
        grad = grad.div(source("count", Extent.ROW))
    result = grad.square().sum(dim=-1, keepdim=True) if squares else grad
    sums = BufferFormat("sums", rows.compute_dtype, wide=not squares)
    return RowFormat(rows.dim, (sums,), rule=to_program([result]))


def is_accumulator(buffer: BufferFormat) -> bool:
    """Returns whether a slot starts at `initial_accumulator`. The other slots start at 0."""
    return buffer.name == "accumulator"


@functools.lru_cache(maxsize=256)
def first_rule(rows: RowFormat, hyper_count: int) -> RowFormat:
    """Returns a format whose rule stores a row's first values."""
    scale = source("hyper", Extent.TABLE, hyper_count + INIT_SCALE)
    accumulator = source("hyper", Extent.TABLE, hyper_count + INITIAL_ACCUMULATOR)
    weights = source("noise", Extent.ELEMENT).sub(0.5).mul(lift(2).mul(scale))
    slots = [accumulator if is_accumulator(buffer) else lift(0) for buffer in rows.learned[1:]]
    return RowFormat(rows.dim, rows.learned, rule=to_program([weights, *slots]))
