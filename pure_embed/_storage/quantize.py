"""Frozen states in fewer bits."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from pure_embed_kernels.reference import quantized
from pure_embed_kernels.reference.stretches import RowSource, row_source

from .._base.modes import without_gradients
from .._optim.method import Serving
from .._tables.blank import blank
from .._tables.scheduling import scheduled
from .._tables.spec import intern
from .._tables.state import Embeddings, require_embeddings

_CHUNK = 1 << 18  # elements


@without_gradients
def quantize(emb: Embeddings, bits: int | Mapping[str, int]) -> Embeddings:
    """A frozen state whose tables are stored in fewer bits, for `lookup` to read directly.

    What is stored is what a lookup of `emb` sees, so `max_norm` has been applied.

    Args:
        emb: A state that is no stack.
        bits: 8, 4 or 2 for FBGEMM's fused row-wise formats, 16 for float16 or 32 for float32. Or a dict of those by
            table name, where the tables left out get 32. At 4 bits a width must be a multiple of 4, and at 2 of 8.

    Returns:
        An `Embeddings` that refuses updates.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.quantize(emb, bits=8).stored("t").shape  # 4 codes, a scale and a bias
        torch.Size([9, 12])
    """
    require_embeddings(emb)
    spec = emb._spec
    spec.require_whole("quantized")
    if emb.step.dim():
        raise ValueError("This state is a stack of states. Pick one member to quantize.")
    chosen = (
        dict.fromkeys(spec.tables, 32) | dict(bits) if isinstance(bits, Mapping) else dict.fromkeys(spec.tables, bits)
    )
    tables = {}
    for name, each in chosen.items():
        spec.index(name)
        table = spec.tables[name]
        if each not in (32, 16, 8, 4, 2) or not isinstance(each, int):
            raise ValueError(f"Table {name!r} can be stored in 32, 16, 8, 4 or 2 bits, not {each!r}.")
        if each < 8 and table.dim % (16 // each):
            raise ValueError(f"Table {name!r} has width {table.dim}, but {each} bits need a multiple of {16 // each}.")
        tables[name] = dataclasses.replace(table, dtype=torch.float16 if each == 16 else torch.float32, max_norm=None)
    small = intern(
        tables, spec.features, {name: Serving(bits=each if each <= 8 else 0) for name, each in chosen.items()}
    )
    result = dataclasses.replace(blank(small, emb.device), _counters=emb._counters)
    current = scheduled(emb, updating=False)
    for frozen in result._hyper:
        frozen.fill_(1)
    for name, table in tables.items():
        read = _source_of(current, name)
        stored = result.stored(name)
        size = _CHUNK // table.dim
        for start in range(0, table.rows, size):
            rows = read(start, min(start + size, table.rows)).float()
            stored[start : start + size] = _stored_as(rows, chosen[name], name, start)
    return result


def _source_of(emb: Embeddings, table: str) -> RowSource:
    group, row = emb._spec.index(table)
    form = emb._spec.groups[group].layout.rows.for_lookup
    return row_source(form, emb._rows(table)[: len(form.buffers)], emb._hyper[group][row], emb._counters)


def _stored_as(rows: Tensor, bits: int, table: str, first_row: int) -> Tensor:
    stored = quantized.quantize(rows, bits) if bits <= 8 else rows.to(torch.float16 if bits == 16 else torch.float32)
    fits = (quantized.dequantize(stored, bits) if bits <= 8 else stored).isfinite().all(-1)
    if not fits.all():
        row = first_row + int((~fits).nonzero()[0])
        raise ValueError(f"Row {row} of table {table!r} has a NaN, or a number too large for {bits} bits.")
    return stored
