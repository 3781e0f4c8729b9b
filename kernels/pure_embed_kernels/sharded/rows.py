"""Carries rows between senders and shards, in one collective for all the groups of a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..call.operands import Operands
from .exchange import Exchange, Expected
from .ids import RoutedIds, ranks_of


class Address(NamedTuple):
    """Of a matrix of rows. Its rank is the other party."""

    call: int
    feature: int
    rank: int


Shapes: TypeAlias = dict[Address, tuple[int, int]]


def width_on(call: Operands, rank: int) -> int:
    assert call.group.sharding is not None
    return len(call.group.sharding.columns(call.group.rows.dim, rank))


def at_the_sender(calls: Sequence[Operands], all_routed: Sequence[RoutedIds]) -> Shapes:
    """Of the answers to this rank's ids, and of their gradients."""
    shapes: Shapes = {}
    for number, (call, routed) in enumerate(zip(calls, all_routed, strict=True)):
        widths = [width_on(call, rank) for rank in range(ranks_of(calls).size)]
        for feature, messages in enumerate(routed.routes.messages):
            shapes |= {Address(number, feature, rank): (each.outputs, widths[rank]) for rank, each in messages.items()}
    return shapes


def at_the_shard(calls: Sequence[Operands], all_routed: Sequence[RoutedIds]) -> Shapes:
    """Of this rank's answers to all ranks' ids, and of their gradients."""
    shapes: Shapes = {}
    for number, (call, routed) in enumerate(zip(calls, all_routed, strict=True)):
        width = width_on(call, ranks_of(calls).own)
        pairs = zip(routed.sources, routed.outputs, strict=True)
        shapes |= {Address(number, *source): (outputs, width) for source, outputs in pairs}
    return shapes


def carry(calls: Sequence[Operands], outgoing: Mapping[Address, Tensor], incoming: Shapes) -> dict[Address, Tensor]:
    """Rows that stay on a rank are rounded like those that travel, or the copies of a table would drift apart."""
    ranks = ranks_of(calls)
    assert calls[0].group.sharding is not None
    narrow = calls[0].group.sharding.exchange_dtype
    dtypes = [call.group.rows.compute_dtype for call in calls]
    sent: list[list[Tensor]] = [[] for _ in range(ranks.size)]
    expected: list[list[Expected]] = [[] for _ in range(ranks.size)]
    for address in sorted(outgoing):
        sent[address.rank].append(_as(narrow, outgoing[address]))
    for address, (rows, width) in sorted(incoming.items()):
        expected[address.rank].append(Expected(rows * width, narrow or dtypes[address.call]))
    arrived = list(map(iter, Exchange(sent, expected, ranks, calls[0].counters.device).result()))
    return {
        address: _as(narrow and dtypes[address.call], next(arrived[address.rank]).view(shape))
        for address, shape in sorted(incoming.items())
    }


def _as(dtype: torch.dtype | None, rows: Tensor) -> Tensor:
    return rows if dtype is None else rows.to(dtype)
