"""Frozen states in fewer bits."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch

from pure_embed_kernels.call.keying import Origin
from pure_embed_kernels.places import copy_rows
from pure_embed_kernels.reference.stretches import row_source

from .._base.modes import without_gradients
from .._history.rewind import pinned
from .._optim.method import Serving
from .._tables.blank import blank_like, hyper_row
from .._tables.extents import occupancies, table_views
from .._tables.filling import converted, link_keys, stretches
from .._tables.placing import kept_apart, places_of
from .._tables.scheduling import scheduled
from .._tables.spec import KEYS, WEIGHTS, Spec, intern
from .._tables.state import Embeddings, require_embeddings


@without_gradients
def quantize(emb: Embeddings, bits: int | Mapping[str, int]) -> Embeddings:
    """A frozen state whose tables are stored in fewer bits, for `lookup` to read directly.

    What is stored is what a lookup of `emb` sees, so `max_norm` has been applied. A placed table keeps its place.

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
    tables = {name: tables[name] for name in spec.tables}
    places = places_of(emb)
    modes = {name: _serving(spec, name, each) for name, each in chosen.items()}
    small = intern(tables, spec.features, kept_apart(tables, modes, places))
    occupied = occupancies(spec, emb._buffers, emb._counters)
    result = blank_like(emb, small, occupied, places)
    current = scheduled(emb, updating=False)
    sources = table_views(spec, pinned(emb._buffers), occupied)
    for name, views in table_views(small, result._buffers, occupied).items():
        form = spec.group_of(name).layout.rows.for_lookup
        read = row_source(
            form, list(sources[name].values())[: len(form.buffers)], hyper_row(current, name), emb._counters
        )
        for rows in stretches(0, len(views[WEIGHTS]), form.dim, emb.device):
            ids = sources[name][KEYS][rows, 0] if name in occupied else range(rows.start, rows.stop)
            views[WEIGHTS][rows] = converted(read(rows), small, name, ids)
        if name in occupied:
            copy_rows(views[KEYS], sources[name][KEYS])
    link_keys(result, occupied)
    return result


def _serving(spec: Spec, name: str, bits: int) -> Serving:
    table, keying = spec.tables[name], spec.group_of(name).layout.keying
    origin = keying.origin or Origin(table.dtype, table.max_norm) if keying else None
    return Serving(bits=bits if bits <= 8 else 0, origin=origin)
