"""Moves keyed tables from one set of shards to another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.call.key_index import EVICTED, KEY_COUNTS_WIDTH, REFUSED
from pure_embed_kernels.call.layout import share_of
from pure_embed_kernels.call.named_buffers import KEYS, LAST_CHANGED, BufferName
from pure_embed_kernels.collectives import from_each_rank
from pure_embed_kernels.memory.placement import rows_at

from .._tables.allocate import link_keys, unfilled_like
from .._tables.extents import Occupancy
from .._tables.placement import Places
from .._tables.read_shards import positions_in
from .._tables.spec import Spec
from .._tables.state import Embeddings


class ShardKeyCounts(NamedTuple):
    rank: int
    capacity: int
    stored: int
    evicted: int
    refused: int


# Yields the rows of one buffer of a table's shard in order, a chunk at a time.
ShardReader: TypeAlias = Callable[[str, ShardKeyCounts, BufferName], Iterable[Tensor]]


def key_counts_of_shards(emb: Embeddings) -> dict[str, list[ShardKeyCounts]]:
    """Returns the key counts of the shards that together hold each keyed table. All ranks call it together."""
    spec = emb._spec
    all_counters = from_each_rank(emb._counters, spec.all_ranks).tolist()
    return {
        name: [
            ShardKeyCounts(rank, *all_counters[rank][offset : offset + KEY_COUNTS_WIDTH])
            for rank in _holders(spec, name)
        ]
        for name, offset in spec.key_counts_at.items()
    }


def _holders(spec: Spec, name: str) -> Sequence[int]:
    """Returns the ranks whose shards make up a keyed table. Rank 0 stands for all copies of a replicated one."""
    placement = spec.placement(name)
    if placement == "rows":
        return range(spec.all_ranks.size)
    return [placement if isinstance(placement, int) else 0]


def with_keys_from(
    emb: Embeddings, spec: Spec, shards: Mapping[str, list[ShardKeyCounts]], read: ShardReader, places: Places
) -> Embeddings:
    """Returns the counters and hyperparameters of `emb` under `spec`, with the keyed tables filled from `shards`.

    The other tables are left for the caller to fill.
    """
    chosen = {
        name: [_rows_for_this_rank(spec, name, read(name, shard, KEYS)) for shard in old_shards]
        for name, old_shards in shards.items()
    }
    occupied = {name: _occupancy(spec, name, shards[name], sum(map(len, rows))) for name, rows in chosen.items()}
    result = unfilled_like(emb, spec, occupied, places)
    all_views = result._views()
    for name, old_shards in shards.items():
        for buffer_name, view in all_views[name].items():
            targets = view.split([len(rows) for rows in chosen[name]])
            for shard, rows, target in zip(old_shards, chosen[name], targets, strict=True):
                _copy_chosen(target, rows, read(name, shard, buffer_name) if len(rows) else ())
        if LAST_CHANGED in all_views[name] and len(old_shards) != len(_holders(spec, name)):
            # A delta names rows by their index. The indices have changed, so the next delta must hold every row.
            all_views[name][LAST_CHANGED][:] = emb.step + 1
        counted = _counted_here(spec, name, old_shards)
        result._counters[spec.key_counts_at[name] + EVICTED] = sum(shard.evicted for shard in counted)
        result._counters[spec.key_counts_at[name] + REFUSED] = sum(shard.refused for shard in counted)
    link_keys(result, occupied)
    return result


def _rows_for_this_rank(spec: Spec, name: str, chunks_of_keys: Iterable[Tensor]) -> Tensor:
    """Returns the rows of an old shard whose keys belong on this rank."""
    is_held = [spec.holds(name, keys[:, 0]).cpu() for keys in chunks_of_keys]
    return torch.cat([torch.empty(0, dtype=torch.bool, device="cpu"), *is_held]).nonzero()[:, 0]


def _copy_chosen(target: Tensor, rows: Tensor, chunks: Iterable[Tensor]) -> None:
    start = 0
    for chunk in chunks:
        positions = positions_in(rows, range(start, start + len(chunk)))
        target[positions.start : positions.stop] = rows_at(chunk, rows[positions.start : positions.stop] - start)
        start += len(chunk)


def _is_held(spec: Spec, name: str) -> bool:
    return spec.placement(name) in ("rows", "replicated", spec.all_ranks.rank)


def _counted_here(spec: Spec, name: str, old_shards: list[ShardKeyCounts]) -> list[ShardKeyCounts]:
    """Returns the old shards whose evictions and refusals this rank goes on counting."""
    shard_count = len(_holders(spec, name))
    if spec.ranks and shard_count > 1:
        return old_shards[spec.ranks.rank :: shard_count]
    return old_shards if _is_held(spec, name) else []


def _occupancy(spec: Spec, name: str, old_shards: list[ShardKeyCounts], stored: int) -> Occupancy:
    """A shard keeps its capacity if the table is split as it was. In any case it has room for its keys."""
    if not _is_held(spec, name):
        return Occupancy(0, 0)
    shard_count = len(_holders(spec, name))
    shard_index = spec.ranks.rank if spec.ranks and shard_count > 1 else 0
    if shard_count == len(old_shards):
        capacity = old_shards[shard_index].capacity
    else:
        capacity = len(share_of(sum(shard.capacity for shard in old_shards), shard_index, shard_count))
    return Occupancy(max(capacity, stored, len(spec.span(name)[0])), stored)
