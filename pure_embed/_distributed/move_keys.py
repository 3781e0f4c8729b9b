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

from .._tables.allocate import blank_like, link_keys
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


# Yields the lines of one buffer of a table's shard in order, a stretch at a time.
ShardReader: TypeAlias = Callable[[str, ShardKeyCounts, BufferName], Iterable[Tensor]]


def key_counts_of_shards(emb: Embeddings) -> dict[str, list[ShardKeyCounts]]:
    """Of the shards that together hold each keyed table. All ranks call it together."""
    spec = emb._spec
    all_counters = from_each_rank(emb._counters, spec.all_ranks).tolist()
    return {
        name: [ShardKeyCounts(rank, *all_counters[rank][at : at + KEY_COUNTS_WIDTH]) for rank in _holders(spec, name)]
        for name, at in spec.key_counts_at.items()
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
    """Like `blank_like`, with the keyed tables filled."""
    chosen = {name: [_own_rows(spec, name, read(name, part, KEYS)) for part in parts] for name, parts in shards.items()}
    occupied = {name: _occupancy(spec, name, shards[name], sum(map(len, rows))) for name, rows in chosen.items()}
    result = blank_like(emb, spec, occupied, places)
    all_views = result._views()
    for name, parts in shards.items():
        for kind, view in all_views[name].items():
            for part, rows, target in zip(parts, chosen[name], view.split(list(map(len, chosen[name]))), strict=True):
                _copy_chosen(target, rows, read(name, part, kind) if len(rows) else ())
        if LAST_CHANGED in all_views[name] and len(parts) != len(_holders(spec, name)):
            all_views[name][LAST_CHANGED][:] = emb.step + 1  # the rows have new places, by which a delta names them
        counted = _counted_here(spec, name, parts)
        result._counters[spec.key_counts_at[name] + EVICTED] = sum(part.evicted for part in counted)
        result._counters[spec.key_counts_at[name] + REFUSED] = sum(part.refused for part in counted)
    link_keys(result, occupied)
    return result


def _own_rows(spec: Spec, name: str, stretches_of_keys: Iterable[Tensor]) -> Tensor:
    """Returns the rows of an old shard whose keys belong on this rank."""
    is_own = [spec.holds(name, keys[:, 0]).cpu() for keys in stretches_of_keys]
    return torch.cat([torch.empty(0, dtype=torch.bool, device="cpu"), *is_own]).nonzero()[:, 0]


def _copy_chosen(target: Tensor, rows: Tensor, stretches_of_lines: Iterable[Tensor]) -> None:
    start = 0
    for lines in stretches_of_lines:
        places = positions_in(rows, range(start, start + len(lines)))
        target[places.start : places.stop] = rows_at(lines, rows[places.start : places.stop] - start)
        start += len(lines)


def _is_held(spec: Spec, name: str) -> bool:
    return spec.placement(name) in ("rows", "replicated", spec.all_ranks.rank)


def _counted_here(spec: Spec, name: str, parts: list[ShardKeyCounts]) -> list[ShardKeyCounts]:
    """The old shards whose evictions and refusals this rank goes on counting."""
    count = len(_holders(spec, name))
    if spec.ranks and count > 1:
        return parts[spec.ranks.rank :: count]
    return parts if _is_held(spec, name) else []


def _occupancy(spec: Spec, name: str, parts: list[ShardKeyCounts], stored: int) -> Occupancy:
    """A shard keeps its capacity if the table is split as it was. In any case it has room for its keys."""
    if not _is_held(spec, name):
        return Occupancy(0, 0)
    count = len(_holders(spec, name))
    own = spec.ranks.rank if spec.ranks and count > 1 else 0
    capacity = (
        parts[own].capacity if count == len(parts) else len(share_of(sum(part.capacity for part in parts), own, count))
    )
    return Occupancy(max(capacity, stored, len(spec.span(name)[0])), stored)
