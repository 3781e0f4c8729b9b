"""Moves keyed tables from one set of shards to another."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels import collectives
from pure_embed_kernels.call.keying import EVICTED, KEY_COUNTS_WIDTH, REFUSED
from pure_embed_kernels.call.sharding import share_of

from .._tables.blank import blank_like
from .._tables.extents import Occupancy, occupancies, table_views
from .._tables.filling import link_keys
from .._tables.placing import Places
from .._tables.shards import holds_keys
from .._tables.spec import KEYS, LAST_CHANGED, Kind, Spec
from .._tables.state import Embeddings


class ShardKeyCounts(NamedTuple):
    rank: int
    capacity: int
    stored: int
    evicted: int
    refused: int


# From a table, a shard's rank, a kind of buffer and the shard's number of keys, to its `[keys, width]`.
ShardReader: TypeAlias = Callable[[str, int, Kind, int], Tensor]


def keyed_views(emb: Embeddings) -> dict[str, dict[Kind, Tensor]]:
    occupied = occupancies(emb._spec, emb._buffers, emb._counters)
    views = table_views(emb._spec, emb._buffers, occupied)
    return {name: views[name] for name in occupied}


def key_counts_of_shards(emb: Embeddings) -> dict[str, list[ShardKeyCounts]]:
    """Of the shards that together hold each keyed table. All ranks call it together."""
    spec = emb._spec
    if not spec.key_counts_at:
        return {}
    own, ranks = (spec.ranks.own, spec.ranks.size) if spec.ranks else (0, 1)
    numbers = emb._counters.new_zeros(len(spec.key_counts_at), ranks, KEY_COUNTS_WIDTH)
    numbers[:, own] = torch.stack([emb._counters[at : at + KEY_COUNTS_WIDTH] for at in spec.key_counts_at.values()])
    if spec.ranks:
        numbers = collectives.all_reduce(numbers, "sum", spec.ranks.process_group)
    found = {}
    for name, by_rank in zip(spec.key_counts_at, numbers.tolist(), strict=True):
        placement = spec.placement(name)
        holders = range(ranks) if placement == "rows" else [placement if isinstance(placement, int) else 0]
        found[name] = [ShardKeyCounts(rank, *by_rank[rank]) for rank in holders]
    return found


def with_keys_from(
    emb: Embeddings, spec: Spec, shards: Mapping[str, list[ShardKeyCounts]], read: ShardReader, places: Places
) -> Embeddings:
    """Like `blank_like`, with the keyed tables filled. It reads one shard at a time."""
    chosen = {}
    for name, parts in shards.items():
        chosen[name] = [
            holds_keys(spec, name, read(name, part.rank, KEYS, part.stored)[:, 0]).nonzero()[:, 0] for part in parts
        ]
    occupied = {name: _occupancy(spec, name, shards[name], sum(map(len, rows))) for name, rows in chosen.items()}
    result = blank_like(emb, spec, occupied, places)
    all_views = table_views(spec, result._buffers, occupied)
    for name, parts in shards.items():
        for kind, view in all_views[name].items():
            targets = view.split(list(map(len, chosen[name])))
            for part, rows, target in zip(parts, chosen[name], targets, strict=True):
                if len(rows):
                    lines = read(name, part.rank, kind, part.stored)
                    target.copy_(lines[rows.to(lines.device)])
        if LAST_CHANGED in all_views[name] and len(parts) != _shard_count(spec, name):
            all_views[name][LAST_CHANGED][:] = emb.step + 1  # the rows have new places, by which a delta names them
        counted = _counted_here(spec, name, parts)
        result._counters[spec.key_counts_at[name] + EVICTED] = sum(part.evicted for part in counted)
        result._counters[spec.key_counts_at[name] + REFUSED] = sum(part.refused for part in counted)
    link_keys(result, occupied)
    return result


def _shard_count(spec: Spec, name: str) -> int:
    return spec.ranks.size if spec.ranks and spec.placement(name) == "rows" else 1


def _is_held(spec: Spec, name: str) -> bool:
    return not spec.ranks or spec.placement(name) in ("rows", "replicated", spec.ranks.own)


def _counted_here(spec: Spec, name: str, parts: list[ShardKeyCounts]) -> list[ShardKeyCounts]:
    """The old shards whose evictions and refusals this rank goes on counting."""
    count = _shard_count(spec, name)
    if spec.ranks and count > 1:
        return parts[spec.ranks.own :: count]
    return parts if _is_held(spec, name) else []


def _occupancy(spec: Spec, name: str, parts: list[ShardKeyCounts], stored: int) -> Occupancy:
    """A shard keeps its capacity if the table is split as it was. In any case it has room for its keys."""
    if not _is_held(spec, name):
        return Occupancy(0, 0)
    count = _shard_count(spec, name)
    own = spec.ranks.own if spec.ranks and count > 1 else 0
    capacity = (
        parts[own].capacity if count == len(parts) else len(share_of(sum(part.capacity for part in parts), own, count))
    )
    return Occupancy(max(capacity, stored, len(spec.span(name)[0])), stored)
