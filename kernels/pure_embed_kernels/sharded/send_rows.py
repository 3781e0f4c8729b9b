"""Carries rows between senders and shards, in one collective for all the groups of a call."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

from ..call.operands import Operands
from .exchange import Exchange, Outgoing, Payload
from .send_ids import RoutedIds, ranks_of


class Address(NamedTuple):
    """Names a matrix of rows that travels. `rank` is the one at the other end."""

    call: int
    feature: int
    rank: int


Shapes: TypeAlias = dict[Address, tuple[int, int]]


def width_on(call: Operands, rank: int) -> int:
    assert call.group.sharding is not None
    return len(call.group.sharding.columns(call.group.rows.dim, rank))


def at_the_sender(calls: Sequence[Operands], all_routed: Sequence[RoutedIds]) -> Shapes:
    """Returns the shapes of the answers to this rank's ids, and so of their gradients."""
    shapes: Shapes = {}
    for call_index, (call, routed) in enumerate(zip(calls, all_routed, strict=True)):
        widths = [width_on(call, rank) for rank in range(ranks_of(calls).size)]
        for feature, messages in enumerate(routed.routes.messages):
            for rank, message in messages.items():
                shapes[Address(call_index, feature, rank)] = message.outputs, widths[rank]
    return shapes


def at_the_shard(calls: Sequence[Operands], all_routed: Sequence[RoutedIds]) -> Shapes:
    """Returns the shapes of this rank's answers to all ranks' ids, and so of their gradients."""
    shapes: Shapes = {}
    for call_index, (call, routed) in enumerate(zip(calls, all_routed, strict=True)):
        width = width_on(call, ranks_of(calls).rank)
        pairs = zip(routed.sources, routed.outputs, strict=True)
        shapes |= {Address(call_index, *source): (outputs, width) for source, outputs in pairs}
    return shapes


def carry(calls: Sequence[Operands], outgoing: Mapping[Address, Tensor], incoming: Shapes) -> dict[Address, Tensor]:
    """Sends the `outgoing` rows, and returns the `incoming` ones.

    Rows that stay on a rank are rounded like those that travel, or the copies of a table would drift apart.
    """
    ranks = ranks_of(calls)
    assert calls[0].group.sharding is not None
    exchange_dtype = calls[0].group.sharding.exchange_dtype
    leaving, coming = _by_call_and_rank(outgoing), _by_call_and_rank(incoming)
    sent: list[list[Outgoing]] = [[] for _ in range(ranks.size)]
    expected: list[list[Payload]] = [[] for _ in range(ranks.size)]
    for call_index, call in enumerate(calls):
        dtype = exchange_dtype or call.group.rows.compute_dtype
        for rank in range(ranks.size):
            sent[rank].append(Outgoing.of([outgoing[address] for address in leaving[call_index, rank]], dtype))
            shapes = [incoming[address] for address in coming[call_index, rank]]
            expected[rank].append(Payload([rows for rows, _ in shapes], shapes[0][1:] if shapes else (), dtype))
    arrived: dict[Address, Tensor] = {}
    for rank, payloads in enumerate(Exchange(sent, expected, ranks, calls[0].counters.device).result()):
        for call_index, (call, rows) in enumerate(zip(calls, payloads, strict=True)):
            if exchange_dtype:
                rows = [matrix.to(exchange_dtype).to(call.group.rows.compute_dtype) for matrix in rows]
            arrived.update(zip(coming[call_index, rank], rows, strict=True))
    return arrived


def _by_call_and_rank(addresses: Iterable[Address]) -> dict[tuple[int, int], list[Address]]:
    found = collections.defaultdict(list)
    for address in sorted(addresses):
        found[address.call, address.rank].append(address)
    return found
