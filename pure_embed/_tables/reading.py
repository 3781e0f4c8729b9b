"""Reads stretches of one table as a lookup sees them, at a cost that does not depend on the other tables."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from pure_embed_kernels.call.counters import STEP
from pure_embed_kernels.reference.primitives import run_body, run_prelude
from pure_embed_kernels.reference.quantized import dequantize

from .scheduling import scheduled
from .state import Embeddings


def row_source(emb: Embeddings, table: str) -> Callable[[int, int], Tensor]:
    """A function of a first row and an end, which gives those rows in the dtype that lookups compute in.

    They may be a view of the table. `max_norm` and any decay that is due have been applied, but padding has not.
    """
    index = emb._spec.index(table)
    form = emb._spec.groups[index.group].layout.rows.for_lookup
    buffers = emb._rows(table)[: len(form.buffers)]
    uniforms: list[Tensor] = []
    if form.read is not None:
        hyper = scheduled(emb, updating=False)._hyper[index.group][index.table : index.table + 1]
        uniforms = [each.to(form.compute_dtype) for each in run_prelude(form.read, hyper, emb._counters[STEP] + 1)]

    def read(start: int, stop: int) -> Tensor:
        rows, *slots = (buffer[start:stop] for buffer in buffers)
        rows = dequantize(rows, form.bits) if form.bits else rows.to(form.compute_dtype)
        return rows if form.read is None else run_body(form.read, uniforms, [rows, *slots], {})[0]

    return read
