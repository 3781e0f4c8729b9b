"""Makes a frozen state whose tables are stored in fewer bits, with checksums of the rows that they came from."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch

from pure_embed_kernels.call.named_buffers import KEYS, SOURCE_CHECKSUM, WEIGHTS
from pure_embed_kernels.memory.placement import copy_rows
from pure_embed_kernels.reference.read_rows import row_source
from pure_embed_kernels.sharded.errors import failing_together

from .._base.torch_modes import without_gradients
from .._optim.algorithm import Serving
from .._stacks.stacks import for_each_member
from .._tables.allocate import hyper_row, link_keys, unfilled_like
from .._tables.apply_schedules import scheduled
from .._tables.checksums import checksums_of, held_row_checksums, over_all_ranks, wrapped
from .._tables.placement import places_of, split_by_place
from .._tables.read_shards import moved_rows
from .._tables.spec import Placement, Spec
from .._tables.state import Embeddings, HoldsEmbeddings, WithTables, embeddings_of, with_embeddings
from .._tables.write_rows import in_quantized_format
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
        A state of the same class that refuses updates. The rest of a `TrainState` is as `freeze` gives it.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.quantize(emb, bits=8).stored("t").shape  # 4 codes, a scale and a bias
        torch.Size([9, 12])
    """
    tables = embeddings_of(emb)
    new_spec = _quantized_spec(tables, bits)
    quantized = for_each_member(lambda member: _quantized(member, new_spec), tables)
    rest = freeze(emb.replace(embeddings=None)) if isinstance(emb, HoldsEmbeddings) else emb
    return with_embeddings(rest, quantized)


def _quantized_spec(emb: Embeddings, bits: int | Mapping[str, int]) -> Spec:
    spec = emb._spec
    if isinstance(bits, Mapping):
        bits_by_table = dict.fromkeys(spec.tables, 32) | dict(bits)
    else:
        bits_by_table = dict.fromkeys(spec.tables, bits)
    tables = {}
    for name, bit_count in bits_by_table.items():
        spec.index(name)  # raises for an unknown table
        table = spec.tables[name]
        if bit_count not in (32, 16, 8, 4, 2) or not isinstance(bit_count, int):
            raise ValueError(f"Table {name!r} can be stored in 32, 16, 8, 4 or 2 bits, not {bit_count!r}.")
        if bit_count < 8 and table.dim % (16 // bit_count):
            raise ValueError(
                f"Table {name!r} has width {table.dim}, but {bit_count} bits need a multiple of {16 // bit_count}."
            )
        dtype = torch.float16 if bit_count == 16 else torch.float32
        tables[name] = dataclasses.replace(table, dtype=dtype, max_norm=None)
    tables = {name: tables[name] for name in spec.tables}
    usages = {name: _serving(spec, name, bit_count) for name, bit_count in bits_by_table.items()}
    by_rows: dict[str, Placement] = {name: "rows" for name in tables if spec.placement(name) == "columns"}
    return spec.like(tables, split_by_place(tables, usages, places_of(emb)), placements=by_rows)


def _quantized(emb: Embeddings, new_spec: Spec) -> Embeddings:
    spec = emb._spec
    occupied = emb._occupancies()
    result = unfilled_like(emb, new_spec, occupied, places_of(emb))
    current = scheduled(emb, updating=False)
    sources = emb._views()
    failures: list[ValueError] = []  # raised at the end, as the other ranks still need this one's rows
    targets = result._views()
    source_checksums = dict.fromkeys(targets, 0)
    for name, views in targets.items():
        row_format = spec.group_of(name).layout.rows.for_lookup
        needed = dict(list(sources[name].items())[: len(row_format.buffers)])
        for rows, values in moved_rows(spec, new_spec, name, needed, emb.device):
            ids = sources[name][KEYS][rows, 0] if name in occupied else new_spec.span(name)[0][rows]
            as_looked_up = row_source(row_format, list(values.values()), hyper_row(current, name), emb._counters)(
                slice(None)
            )
            row_indices = torch.arange(rows.start, rows.stop, device=emb.device)
            row_checksums = held_row_checksums(new_spec, name, WEIGHTS, values[WEIGHTS], row_indices)
            source_checksums[name] += int(row_checksums.sum())
            if SOURCE_CHECKSUM in views:
                views[SOURCE_CHECKSUM][rows, 0] = row_checksums
            try:
                views[WEIGHTS][rows] = in_quantized_format(as_looked_up, new_spec, name, ids)
            except ValueError as failure:
                failures = failures or [failure]
        if name in occupied:
            copy_rows(views[KEYS], sources[name][KEYS])
    with failing_together(spec.all_ranks, emb.device):
        if failures:
            raise failures[0]
    link_keys(result, occupied)

    new_checksums = {name: checksums_of(result, name, views)[WEIGHTS] for name, views in targets.items()}
    offsets = {name: {WEIGHTS: wrapped(source_checksums[name] - new_checksums[name])} for name in new_checksums}
    for name, offset in over_all_ranks(new_spec, offsets, emb.device).items():
        result._counters[new_spec.source_offset_at[name]] = offset[WEIGHTS]
    return result


def _serving(spec: Spec, name: str, bits: int) -> Serving:
    return Serving(bits=bits if bits <= 8 else 0, origin=spec.origin(name), has_source=True)
