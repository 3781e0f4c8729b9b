"""The lookup of sharded tables: ids travel to the shards, and pooled rows, the *answers*, travel back."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ..call.layout import Group, Spread, kept_with_group
from ..call.operands import Operands
from ..keyed.backend import local_backend
from ..memory.allocation import recycled
from ..reference import step
from ..reference.locate import locate_one
from . import pool_by_id
from .columns import reads_whole_rows
from .handshake import Purpose
from .routing import Routes
from .send_ids import RoutedIds, local_call, route_ids
from .send_rows import Address, at_the_sender, at_the_shard, carry


def lookup(calls: Sequence[Operands], outputs: Sequence[Tensor]) -> None:
    """Fills each call's output. Calls whose activations are joined have the same one."""
    all_routed = route_ids(calls, Purpose.LOOKUP)
    arrived = fetch(calls, all_routed, updating=False)
    for call_index, (call, routed, out) in enumerate(zip(calls, all_routed, outputs, strict=True)):
        fill = _fill_columns if call.group.joined_width else _fill_rows
        fill(out, call, call_index, routed.routes, arrived)


def _fill_rows(out: Tensor, call: Operands, call_index: int, routes: Routes, arrived: Mapping[Address, Tensor]) -> None:
    by_id: dict[int, Tensor] = {}
    if routes.by_id is not None:
        sizes = [routes.outputs[i] for i in routes.by_id.features]
        pooled = recycled((sum(sizes), out.shape[1]), out.dtype, out.device)
        pool_by_id.pool(table_of_answers(call, call_index, routes, arrived), call, routes.by_id, pooled)
        by_id = dict(zip(routes.by_id.features, pooled.split_with_sizes(sizes), strict=True))
    features = range(len(routes.messages))
    torch.cat([by_id[i] if i in by_id else _bags(call, call_index, routes, i, arrived) for i in features], out=out)


def _fill_columns(
    out: Tensor, call: Operands, call_index: int, routes: Routes, arrived: Mapping[Address, Tensor]
) -> None:
    as_bags = set(range(len(routes.messages)))
    if routes.by_id is not None:
        pool_by_id.pool(table_of_answers(call, call_index, routes, arrived), call, routes.by_id, out)
        as_bags -= set(routes.by_id.features)
    for columns, features in _side_by_side(call.group, as_bags):
        torch.cat([_bags(call, call_index, routes, i, arrived) for i in features], dim=-1, out=out[:, columns])


def _side_by_side(group: Group, features: Iterable[int]) -> list[tuple[slice, list[int]]]:
    """Returns each range of the joined activations that these features fill, with its features from left to right."""
    runs: list[tuple[slice, list[int]]] = []
    for start, feature in sorted((group.features[i].joined_column, i) for i in features):
        continues = runs and runs[-1][0].stop == start
        columns, earlier = runs.pop() if continues else (slice(start, start), [])
        runs.append((slice(columns.start, start + group.rows.dim), [*earlier, feature]))
    return runs


def fetch(calls: Sequence[Operands], all_routed: Sequence[RoutedIds], updating: bool) -> dict[Address, Tensor]:
    """Pools the ids that came to this rank's shards, sends the rows back, and returns the answers to its ids."""
    pieces: list[Tensor] = []
    for call, routed in zip(calls, all_routed, strict=True):
        local = local_call(call, routed, updating)
        pieces += [] if local is None else _pool(local, sum(routed.outputs)).split_with_sizes(routed.outputs)
    outgoing = dict(zip(at_the_shard(calls, all_routed), pieces, strict=True))
    return carry(calls, outgoing, at_the_sender(calls, all_routed))


def _pool(local: Operands, bags: int) -> Tensor:
    if reads_whole_rows(local):
        return step.lookup(local, locate_one(local.group, local.ids), bags)
    local = _for_reading(local)
    rows = local.group.rows
    out = recycled((bags, rows.dim), rows.compute_dtype, local.ids.device)
    local_backend(local.group, out.device).bind_lookup(local, bags)(out, *local.tensors)
    return out


def _for_reading(local: Operands) -> Operands:
    """Drops the buffers that only the rule reads. A call has those if an update looks rows up for max pooling."""
    group = _with_rows_for_lookup(local.group)
    index = [local.index] if group.keying else []
    return dataclasses.replace(local, group=group, buffers=(*local.buffers[: len(group.rows.buffers)], *index))


@kept_with_group
def _with_rows_for_lookup(group: Group) -> Group:
    return dataclasses.replace(group, rows=group.rows.for_lookup)


def _answers_to(
    call: Operands, call_index: int, routes: Routes, feature: int, arrived: Mapping[Address, Tensor]
) -> list[Tensor]:
    """Returns a feature's answers as whole rows, from each rank that has some."""
    assert call.group.sharding is not None
    pieces = [arrived[Address(call_index, feature, rank)] for rank in routes.messages[feature]]
    return [torch.cat(pieces, 1)] if call.group.sharding.spread is Spread.COLUMNS else pieces


def _bags(call: Operands, call_index: int, routes: Routes, feature: int, arrived: Mapping[Address, Tensor]) -> Tensor:
    total = functools.reduce(torch.add, _answers_to(call, call_index, routes, feature, arrived))
    return total / routes.divisors[feature] if feature in routes.divisors else total


def table_of_answers(call: Operands, call_index: int, routes: Routes, arrived: Mapping[Address, Tensor]) -> Tensor:
    """Returns the answers to the features that travelled by id, end to end."""
    assert routes.by_id is not None
    pieces = [piece for i in routes.by_id.features for piece in _answers_to(call, call_index, routes, i, arrived)]
    rows = sum(piece.shape[0] for piece in pieces)
    return torch.cat(pieces, out=recycled((rows, call.group.rows.dim), pieces[0].dtype, pieces[0].device))
