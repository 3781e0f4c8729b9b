"""Reads some rows of a buffer, or stretches of one table as a lookup sees them, at the cost of those rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ..call.counters import STEP
from ..call.rows import RowFormat
from ..library import define
from ..places import before_host_access, read_ahead, rows_at
from .primitives import run_body, run_prelude
from .quantized import dequantize

RowSource: TypeAlias = Callable[[slice | Tensor], Tensor]  # from a stretch of rows, or their numbers, to those rows


def gather_rows(buffer: Tensor, index: Tensor) -> list[Tensor]:
    """`buffer[index]`, with zeros for index -1. As an operator of ours, it makes no compiled update copy the buffer."""
    before_host_access([buffer])
    members = torch.broadcast_shapes(buffer.shape[:-2], index.shape[:-1])
    rows, width = buffer.shape[-2:]
    if not rows:
        return [buffer.new_zeros((*members, index.shape[-1], width), device=index.device)]
    device = index.device
    index = index.to(buffer.device).expand(*members, -1).unsqueeze(-1)  # a buffer may be in the host's memory
    found = buffer.expand(*members, -1, -1).gather(-2, index.clamp(0, rows - 1).expand(*index.shape[:-1], width))
    return [found.masked_fill_(index < 0, 0).to(device)]


def _fake_gather(buffer: Tensor, index: Tensor) -> list[Tensor]:
    members = torch.broadcast_shapes(buffer.shape[:-2], index.shape[:-1])
    return [buffer.new_empty((*members, index.shape[-1], buffer.shape[-1]), device=index.device)]


gather = define("gather", "Tensor buffer, Tensor index", gather_rows, _fake_gather)


def row_source(form: RowFormat, buffers: Sequence[Tensor], hyper: Tensor, counters: Tensor) -> RowSource:
    """`buffers` hold the table alone, and `hyper` is its row of hyperparameters.

    The rows may be a view. `max_norm` and any decay that is due have been applied to them, but padding has not.
    """
    before_host_access(buffers)
    uniforms: list[Tensor] = []
    if form.read is not None:
        exact = run_prelude(form.read, hyper.unsqueeze(0), counters[STEP] + 1)
        uniforms = [each.to(form.compute_dtype) for each in exact]

    def read(chosen: slice | Tensor) -> Tensor:
        rows, *slots = (_lines(buffer, chosen, counters.device) for buffer in buffers)
        rows = dequantize(rows, form.bits) if form.bits else rows.to(form.compute_dtype)
        return rows if form.read is None else run_body(form.read, uniforms, [rows, *slots], {})[0]

    return read


def _lines(buffer: Tensor, chosen: slice | Tensor, device: torch.device) -> Tensor:
    return (read_ahead(buffer[chosen]) if isinstance(chosen, slice) else rows_at(buffer, chosen)).to(device)
