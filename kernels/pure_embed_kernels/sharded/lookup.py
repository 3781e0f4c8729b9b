"""Ids travel to the shards, and pooled rows travel back."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..call.layout import Group, Spread, kept_with_group
from ..call.operands import Operands
from ..keyed.backend import local_backend
from ..memory import recycled
from ..reference import step
from ..reference.locate import locate_one
from . import answers
from .columns import reads_whole_rows
from .ids import RoutedIds, local_call, route_ids
from .notices import Purpose
from .routing import Routes
from .rows import Address, at_the_sender, at_the_shard, carry


def lookup(calls: Sequence[Operands], outputs: Sequence[Tensor]) -> None:
    all_routed = route_ids(calls, Purpose.LOOKUP)
    arrived = fetch(calls, all_routed, updating=False)
    for number, (call, (routes, *_), out) in enumerate(zip(calls, all_routed, outputs, strict=True)):
        by_id: dict[int, Tensor] = {}
        if routes.by_id is not None:
            sizes = [routes.outputs[i] for i in routes.by_id.features]
            pooled = answers.pooled(table_of_answers(call, number, routes, arrived), call, routes.by_id, sizes)
            by_id = dict(zip(routes.by_id.features, pooled, strict=True))
        features = range(len(routes.messages))
        torch.cat([by_id[i] if i in by_id else _bags(call, number, routes, i, arrived) for i in features], out=out)


def fetch(calls: Sequence[Operands], all_routed: Sequence[RoutedIds], updating: bool) -> dict[Address, Tensor]:
    """The answers to this rank's ids."""
    pieces: list[Tensor] = []
    for call, routed in zip(calls, all_routed, strict=True):
        local = local_call(call, routed, updating)
        pieces += [] if local is None else _pool(local, sum(routed.outputs)).split(routed.outputs)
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
    """An update that has maxima looks its rows up too, and its call also has the buffers that only the rule reads."""
    group = _with_rows_for_lookup(local.group)
    index = [local.index] if group.keying else []
    return dataclasses.replace(local, group=group, buffers=(*local.buffers[: len(group.rows.buffers)], *index))


@kept_with_group
def _with_rows_for_lookup(group: Group) -> Group:
    return dataclasses.replace(group, rows=group.rows.for_lookup)


def _answers_to(
    call: Operands, number: int, routes: Routes, feature: int, arrived: Mapping[Address, Tensor]
) -> list[Tensor]:
    """Whole rows, from each rank that has some."""
    assert call.group.sharding is not None
    pieces = [arrived[Address(number, feature, rank)] for rank in routes.messages[feature]]
    return [torch.cat(pieces, 1)] if call.group.sharding.spread is Spread.COLUMNS else pieces


def _bags(call: Operands, number: int, routes: Routes, feature: int, arrived: Mapping[Address, Tensor]) -> Tensor:
    total = functools.reduce(torch.add, _answers_to(call, number, routes, feature, arrived))
    return total / routes.divisors[feature] if feature in routes.divisors else total


def table_of_answers(call: Operands, number: int, routes: Routes, arrived: Mapping[Address, Tensor]) -> Tensor:
    assert routes.by_id is not None
    pieces = [piece for i in routes.by_id.features for piece in _answers_to(call, number, routes, i, arrived)]
    return torch.cat(
        pieces,
        out=recycled((sum(piece.shape[0] for piece in pieces), pieces[0].shape[1]), pieces[0].dtype, pieces[0].device),
    )
