"""Gives keyed tables more capacity. The spec stays, so compiled code still fits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.call.key_index import CAPACITY, MAX_CAPACITY, STORED, Shortage, TableFull
from pure_embed_kernels.memory.placement import copy_rows
from pure_embed_kernels.memory.streams import device_constant
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.transforms import is_plain_eager, is_tracked, is_under_vmap

from .._base.pytrees import PyTree
from .._base.torch_modes import never_in_inference_mode
from .._history.pickling import pinned_alias
from .allocate import link_keys, new_buffers
from .extents import Occupancy, layout_now
from .placement import Places, places_of
from .spec import Spec, TableGroup
from .state import Embeddings

R = TypeVar("R")


def growing(change: Callable[[Embeddings], R], emb: Embeddings) -> R:
    """Returns `change(emb)`, after giving `emb` as much more capacity as that needs."""
    while True:
        try:
            return change(emb)
        except TableFull as full:
            emb = grown_for(full, emb)


def grown_for(full: TableFull, tree: PyTree) -> PyTree:
    """Returns `tree` after growing each state in it that may have raised `full`. If there is none, it raises `full`."""
    leaves, structure = pytree.tree_flatten(tree, is_leaf=lambda node: isinstance(node, Embeddings))
    chosen = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Embeddings) and _may_grow(leaf, full.shortages)}
    if not chosen:
        raise full
    grown = {identity: _grown(emb, full.shortages) for identity, emb in chosen.items()}
    return pytree.tree_unflatten([grown.get(id(leaf), leaf) for leaf in leaves], structure)


def _may_grow(emb: Embeddings, shortages: Mapping[str, Shortage]) -> bool:
    if emb._counters.dim() > 1 or is_under_vmap() or not emb._spec.growing.issuperset(shortages):
        return False
    occupied = emb._occupancies()
    return all(
        occupied[name].capacity == capacity and needed <= MAX_CAPACITY for name, (capacity, needed) in shortages.items()
    )


def _grown(emb: Embeddings, shortages: Mapping[str, Shortage]) -> Embeddings:
    capacities = {}
    for name, (capacity, needed) in shortages.items():
        while capacity < needed:
            capacity = min(max(2 * capacity, 1), MAX_CAPACITY)
        capacities[name] = capacity
    return with_capacities_of(emb, emb._spec, capacities)


@never_in_inference_mode
def with_capacities_of(emb: Embeddings, spec: Spec, capacities: Mapping[str, int]) -> Embeddings:
    """Returns `emb` with these capacities. Keys past a table's new capacity are left out.

    `spec` may differ from that of `emb` only in the tables' first capacities.
    """
    before = emb._occupancies()
    after = before | {
        name: Occupancy(capacity, min(capacity, before[name].stored)) for name, capacity in capacities.items()
    }
    changed = [name for name in after if after[name] != before[name]]
    buffers = list(emb._buffers)
    relinked: dict[str, Occupancy] = {}
    for group_index in {spec.index(name).group for name in changed}:
        group = spec.groups[group_index]
        buffers[group.buffers] = _moved(spec, group, buffers[group.buffers], before, after, places_of(emb))
        relinked |= {table.name: after[table.name] for table in group.layout.tables}
    increments = [0] * emb._counters.shape[-1]
    for name in changed:
        increments[spec.key_counts_at[name] + CAPACITY] = after[name].capacity - before[name].capacity
        increments[spec.key_counts_at[name] + STORED] = after[name].stored - before[name].stored
    result = Embeddings(spec, tuple(buffers), emb._hyper, emb._counters + device_constant(increments, emb.device))
    link_keys(result, relinked)
    return result


def _moved(
    spec: Spec,
    group: TableGroup,
    old: list[Tensor],
    before: Mapping[str, Occupancy],
    after: Mapping[str, Occupancy],
    places: Places,
) -> list[Tensor]:
    """Returns a group's buffers with the capacities in `after`, and with the stored rows copied into them."""
    tables = list(zip(layout_now(group, before).tables, layout_now(group, after).tables, strict=True))
    if is_tracked(old) or not is_plain_eager():
        return [torch.cat([_padded(buffer, was.first_row, after[was.name]) for was, _ in tables]) for buffer in old]
    new = new_buffers(spec, old[-1].device, occupied=after, places=places, groups=[group])
    for source, target in zip(map(pinned_alias, old), new, strict=True):
        for was, now in tables:
            count = after[now.name].stored
            copy_rows(target.narrow(0, now.first_row, count), source.narrow(0, was.first_row, count))
    return list(new)


def rows_after_growth(before: Embeddings, after: Embeddings) -> list[Tensor]:
    """Returns for each buffer where each of its earlier rows now lies."""
    occupied_before, occupied_after = before._occupancies(), after._occupancies()
    rows = []
    for group in after._spec.groups:
        tables = zip(layout_now(group, occupied_before).tables, layout_now(group, occupied_after).tables, strict=True)
        pieces = [torch.arange(now.first_row, now.first_row + was.rows, device=after.device) for was, now in tables]
        rows += [torch.cat(pieces)] * len(after._buffers[group.buffers])
    return rows


def _padded(buffer: Tensor, first_row: int, occupancy: Occupancy) -> Tensor:
    rows = buffer.narrow(0, first_row, occupancy.stored)
    return torch.nn.functional.pad(rows, (0, 0, 0, occupancy.capacity - occupancy.stored))
