"""Frozen states in fewer bits."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch

from pure_embed_kernels.call.key_index import Origin
from pure_embed_kernels.call.named_buffers import KEYS, SOURCE_CHECKSUM, WEIGHTS
from pure_embed_kernels.memory.placement import copy_rows
from pure_embed_kernels.reference.read_rows import row_source
from pure_embed_kernels.sharded.errors import failing_together

from .._base.torch_modes import without_gradients
from .._optim.algorithm import Serving
from .._tables.allocate import blank_like, hyper_row, link_keys
from .._tables.apply_schedules import scheduled
from .._tables.checksums import checksums_of, of_held_rows, over_all_ranks, wrapped
from .._tables.placement import kept_apart, places_of
from .._tables.read_shards import moved_rows
from .._tables.spec import Placement, Spec
from .._tables.state import Embeddings, HoldsEmbeddings, WithTables, embeddings_of, with_embeddings
from .._tables.write_rows import converted
from .._trees.stacks import for_each_member
from .freeze import freeze


@without_gradients
def quantize(emb: WithTables, bits: int | Mapping[str, int]) -> WithTables:
    """A frozen state whose tables are stored in fewer bits, for `lookup` to read directly.

    What is stored is what a lookup of `emb` sees, so `max_norm` has been applied. A placed table keeps its place.

    Args:
        emb: Any state. All ranks of a sharded one call this together, and a table that is split by columns comes
            out split by rows, as the formats need whole rows.
        bits: 8, 4 or 2 for FBGEMM's fused row-wise formats, 16 for float16 or 32 for float32. Or a dict of those by
            table name, where the tables left out get 32. At 4 bits a width must be a multiple of 4, and at 2 of 8.

    Returns:
        A state of the same kind that refuses updates. The rest of a `TrainState` is as `freeze` gives it.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.quantize(emb, bits=8).stored("t").shape  # 4 codes, a scale and a bias
        torch.Size([9, 12])
    """
    tables = embeddings_of(emb)
    small = _quantized_spec(tables, bits)
    quantized = for_each_member(lambda member: _quantized(member, small), tables)
    rest = freeze(emb.replace(embeddings=None)) if isinstance(emb, HoldsEmbeddings) else emb
    return with_embeddings(rest, quantized)


def _quantized_spec(emb: Embeddings, bits: int | Mapping[str, int]) -> Spec:
    spec = emb._spec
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
    usages = {name: _serving(spec, name, each) for name, each in chosen.items()}
    by_rows: dict[str, Placement] = {name: "rows" for name in tables if spec.placement(name) == "columns"}
    return spec.like(tables, kept_apart(tables, usages, places_of(emb)), placements=by_rows)


def _quantized(emb: Embeddings, small: Spec) -> Embeddings:
    spec = emb._spec
    occupied = emb._occupancies()
    result = blank_like(emb, small, occupied, places_of(emb))
    current = scheduled(emb, updating=False)
    sources = emb._views()
    failures: list[ValueError] = []  # which must wait, as the other ranks still need this one's rows
    targets = result._views()
    source_checksums = dict.fromkeys(targets, 0)
    for name, views in targets.items():
        form = spec.group_of(name).layout.rows.for_lookup
        read = dict(list(sources[name].items())[: len(form.buffers)])
        for rows, lines in moved_rows(spec, small, name, read, emb.device):
            ids = sources[name][KEYS][rows, 0] if name in occupied else small.span(name)[0][rows]
            seen = row_source(form, list(lines.values()), hyper_row(current, name), emb._counters)(slice(None))
            numbers = torch.arange(rows.start, rows.stop, device=emb.device)
            by_row = of_held_rows(small, name, WEIGHTS, lines[WEIGHTS], numbers)
            source_checksums[name] += int(by_row.sum())
            if SOURCE_CHECKSUM in views:
                views[SOURCE_CHECKSUM][rows, 0] = by_row
            try:
                views[WEIGHTS][rows] = converted(seen, small, name, ids)
            except ValueError as failure:
                failures = failures or [failure]
        if name in occupied:
            copy_rows(views[KEYS], sources[name][KEYS])
    with failing_together(spec.all_ranks, emb.device):
        if failures:
            raise failures[0]
    link_keys(result, occupied)

    own = {name: checksums_of(result, name, views)[WEIGHTS] for name, views in targets.items()}
    offsets = {name: {WEIGHTS: wrapped(source_checksums[name] - own[name])} for name in own}
    for name, offset in over_all_ranks(small, offsets, emb.device).items():
        result._counters[small.source_offset_at[name]] = offset[WEIGHTS]
    return result


def _serving(spec: Spec, name: str, bits: int) -> Serving:
    table, keying = spec.tables[name], spec.group_of(name).layout.keying
    origin = keying.origin or Origin(table.dtype, table.max_norm) if keying else None
    return Serving(bits=bits if bits <= 8 else 0, origin=origin, has_source=True)
