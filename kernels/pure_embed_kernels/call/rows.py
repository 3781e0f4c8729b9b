"""How a row is stored, and what a lookup and an update do to it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..rules.program import Program
from ..rules.tracer import Extent, Value, source, to_program

# Column 0 of a table's hyperparameters is non-zero if the table is frozen.
FROZEN = 0


class BufferFormat(NamedTuple):
    """A buffer is a matrix with one line for each row of a group's tables."""

    name: str
    dtype: torch.dtype
    wide: bool  # whether it has a value for each element of a row, and not one for the row


class Line(NamedTuple):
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
    buffers: tuple[BufferFormat, ...]  # the weights, and then the optimizer's slots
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
    def lines(self) -> tuple[Line, ...]:
        """One for each buffer."""
        if self.bits:
            scale_and_bias = 8 if self.bits == 8 else 4
            return (Line(self.dim * self.bits // 8 + scale_and_bias, torch.uint8),)
        return tuple(Line(self.dim if buffer.wide else 1, buffer.dtype) for buffer in self.buffers)

    @functools.cached_property
    def for_lookup(self) -> RowFormat:
        """Without the rule, and without the slots unless a lookup reads them."""
        return RowFormat(self.dim, self.buffers if self.read else self.buffers[:1], self.bits, self.read)


@functools.lru_cache(maxsize=256)
def summary(rows: RowFormat, squares: bool) -> RowFormat:
    """Rows whose rule only stores the gradient that the rule of `rows` would be given, or its squared norm."""
    grad: Value = source("grad", Extent.ELEMENT)
    if rows.rule is not None and rows.rule.uses("count"):
        grad = grad.div(source("count", Extent.ROW))
    result = grad.square().sum(dim=-1, keepdim=True) if squares else grad
    sums = BufferFormat("sums", rows.compute_dtype, wide=not squares)
    return RowFormat(rows.dim, (sums,), rule=to_program([result]))
