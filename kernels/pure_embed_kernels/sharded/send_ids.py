"""Sends a call's ids to their shards, for all its groups at once, and makes local calls of what arrives.

The latest transfers are remembered. So an update's ids, which its lookup has sent, do not travel again, and the next
batch's can travel ahead.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..call.counters import FIRST_COUNT
from ..call.header import HEADER_WIDTH, FeatureSizes, header_length, split_by_header, write_header
from ..call.layout import ColumnShard, FeatureLayout, Group, Pooling, Spread, kept_with_group
from ..call.operands import Operands
from ..collectives import Ranks
from ..memory.allocation import concatenated, recycled
from ..memory.streams import device_constant
from .errors import extremes, read_together, skipped_ids
from .exchange import Exchange, Outgoing, Payload
from .handshake import FEATURE_WORDS, TICKETS, Purpose, exchange_notices, signature_of
from .routing import Router, Routes, Samples, destinations, is_split

_SENT_FIELDS: Final = 3  # of a feature's parts: its values, offsets and weights
_tickets = itertools.count(1)


class Source(NamedTuple):
    """Where a feature of a local call came from."""

    feature: int
    rank: int


class RoutedIds(NamedTuple):
    """One group's ids, once they have reached their shards."""

    routes: Routes  # of this rank's own ids
    sources: list[Source]
    outputs: list[int]  # for each source
    ids: Tensor  # of the sources, packed
    weights: Tensor
    skipped: np.ndarray  # [features, 2], over all ranks


def ranks_of(calls: Sequence[Operands]) -> Ranks:
    assert calls[0].group.sharding is not None
    return calls[0].group.sharding.ranks


def _is_replicated(group: Group) -> bool:
    return group.sharding is not None and group.sharding.spread is Spread.REPLICATED


@kept_with_group
def _sources(group: Group, updating: bool) -> list[Source]:
    """In order of table, as an update needs them."""
    assert group.sharding is not None
    ranks = group.sharding.ranks
    senders = [ranks.rank] if _is_replicated(group) and not updating else range(ranks.size)
    mine = [i for i, targets in enumerate(destinations(group, updating)) if ranks.rank in targets]
    return [Source(i, rank) for i in mine for rank in senders]


@kept_with_group
def _local_group(group: Group, updating: bool) -> Group:
    features = []
    for feature in (group.features[source.feature] for source in _sources(group, updating)):
        features.append(feature._replace(pooling=Pooling.SUM, padding_id=None) if is_split(group, feature) else feature)
    return on_the_shard(group, tuple(features))


@kept_with_group
def on_the_shard(group: Group, features: tuple[FeatureLayout, ...]) -> Group:
    """Returns the group of a local call. It skips bad ids, as the senders have checked them."""
    sharding = group.sharding
    assert sharding is not None
    part = None
    if sharding.spread is Spread.COLUMNS:
        part = ColumnShard(sharding.ranks, sharding.columns(group.rows.dim, sharding.ranks.rank).start, group.rows.dim)
    tables = tuple(table._replace(skip_bad_ids=True) for table in group.held.tables)
    return dataclasses.replace(group.held, tables=tables, features=features, column_shard=part)


def local_call(call: Operands, routed: RoutedIds, updating: bool) -> Operands | None:
    """None if this rank holds none of the tables."""
    if not routed.sources:
        return None
    group = _local_group(call.group, updating)
    return dataclasses.replace(call, group=group, ids=routed.ids, weights=routed.weights)


class Transfer:
    """The ids of some groups, on their way."""

    def __init__(self, calls: Sequence[Operands], routes: Sequence[Routes], told: np.ndarray, updating: bool) -> None:
        """`told` has the notices' words for the features of these calls."""
        ranks, device = ranks_of(calls), calls[0].ids.device
        self.routes = routes
        self.sources = [_sources(call.group, updating) for call in calls]
        self.told = np.split(told, list(itertools.accumulate(len(call.group.features) for call in calls))[:-1], axis=1)
        self.no_weights = [call.weights.new_empty(0) for call in calls]
        outgoing: list[list[Outgoing]] = [[] for _ in range(ranks.size)]
        expected: list[list[Payload]] = [[] for _ in range(ranks.size)]
        self.sizes: list[list[FeatureSizes]] = []
        for call, its_routes, sources, words in zip(calls, routes, self.sources, self.told, strict=True):
            by_rank = words[..., :HEADER_WIDTH].tolist()
            sizes = [FeatureSizes(*by_rank[rank][feature]) for feature, rank in sources]
            self.sizes.append(sizes)
            dtypes = torch.int64, torch.int64, call.weights.dtype
            for rank in range(ranks.size):
                sent = [messages[rank][:_SENT_FIELDS] for messages in its_routes.messages if rank in messages]
                coming = [size for size, source in zip(sizes, sources, strict=True) if source.rank == rank]
                for field, dtype in enumerate(dtypes):
                    outgoing[rank].append(Outgoing.of([each[field] for each in sent if each[field].numel()], dtype))
                    expected[rank].append(Payload([each[field] for each in coming if each[field]], (), dtype))
        self.exchange = Exchange(outgoing, expected, ranks, device)

    @functools.cached_property
    def routed(self) -> list[RoutedIds]:
        arrived = self.exchange.result()
        del self.exchange
        return [self._routed(number, arrived) for number in range(len(self.sources))]

    def _routed(self, number: int, arrived: Sequence[Sequence[Sequence[Tensor]]]) -> RoutedIds:
        sources, sizes, no_weights = self.sources[number], self.sizes[number], self.no_weights[number]

        def in_order_of_sources(field: int) -> list[Tensor]:
            by_rank = [iter(payloads[_SENT_FIELDS * number + field]) for payloads in arrived]
            return [next(by_rank[source.rank]) for source, size in zip(sources, sizes, strict=True) if size[field]]

        values, offsets, weights = map(in_order_of_sources, range(_SENT_FIELDS))
        header = device_constant(write_header(sizes), no_weights.device)
        counts, worst = self.told[number][..., -2], self.told[number][..., -1]
        return RoutedIds(
            routes=self.routes[number],
            sources=sources,
            outputs=[size.outputs for size in sizes],
            ids=concatenated([header, *values, *offsets]),
            weights=torch.cat([no_weights, *weights]),
            skipped=np.stack([counts.sum(0), worst.max(0)], -1),
        )


class IdsInTransit:
    """The transfer of a call's ids to the tables that are not replicated. It is the same for any state."""

    def __init__(self, calls: Sequence[Operands], ticket: int, transfer: Transfer, places: list[int]) -> None:
        self.kind = _kind_of(calls)
        self.given = [tensor for call in calls for tensor in (call.ids, call.weights)]
        self.ticket = ticket
        self.transfer = transfer
        self.places = places  # of these calls in the transfer


_remembered: list[IdsInTransit] = []  # the latest first


def _kind_of(calls: Sequence[Operands]) -> object:
    return ranks_of(calls), calls[0].ids.device, [signature_of(call.group) for call in calls]


def _with_these_ids(calls: Sequence[Operands]) -> list[IdsInTransit]:
    given = [tensor for call in calls for tensor in (call.ids, call.weights)]
    shapes = [tensor.shape for tensor in given]
    kind = _kind_of(calls)
    alike = [each for each in _remembered if each.kind == kind and [x.shape for x in each.given] == shapes]
    if not alike or given[0].is_cpu:
        return [each for each in alike if all(map(torch.equal, each.given, given))]
    differences = [torch.stack([(a != b).any() for a, b in zip(each.given, given, strict=True)]) for each in alike]
    return [each for each, flags in zip(alike, read_together(differences), strict=True) if not any(flags)]


class _Routed(NamedTuple):
    routes: dict[int, Routes]  # by the number of the call
    sizes: np.ndarray  # for the notices
    settings: int
    error: Exception | None


def _settings(calls: Sequence[Operands]) -> Tensor:
    """In float32, as a schedule's last bits may depend on the processor."""
    hyper = torch.cat([call.hyper.flatten() for call in calls]).float().view(torch.int32)
    return torch.cat([calls[0].counters[:FIRST_COUNT], hyper])


def _route(calls: Sequence[Operands], chosen: Sequence[int], purpose: Purpose) -> _Routed:
    """It waits for the device three times, however many features there are."""
    starts = list(itertools.accumulate((len(call.group.features) for call in calls), initial=0))
    sizes = np.zeros((ranks_of(calls).size, starts[-1], FEATURE_WORDS), np.int64)
    if not chosen and purpose is not Purpose.LOOKUP:
        return _Routed({}, sizes, settings=0, error=None)
    # A lookup waits for its headers anyway, so its notice can also show that the ranks have one model.
    own_settings = _settings(calls) if purpose is Purpose.LOOKUP else calls[0].counters[:0]
    numbers, *headers = read_together(
        [own_settings, *(calls[i].ids[: header_length(len(calls[i].group.features))] for i in chosen)]
    )
    settings = zlib.crc32(np.array(numbers, np.int64).data)
    parts = {
        i: split_by_header(header, calls[i].ids, calls[i].weights) for i, header in zip(chosen, headers, strict=True)
    }
    samples = {i: Samples(parts[i]) for i in chosen}
    facts = iter(read_together([each for i in chosen for each in (extremes(parts[i]), samples[i].counts)]))
    routers = []
    for i in chosen:
        try:
            skipped = skipped_ids(calls[i], parts[i], next(facts))
        except (IndexError, ValueError) as error:
            return _Routed({}, sizes, settings, error)
        sizes[:, starts[i] : starts[i + 1], HEADER_WIDTH:] = skipped
        distinct = samples[i].estimates(next(facts))
        has_bad_ids = any(count for count, _ in skipped)
        routers.append(
            Router(calls[i].group, parts[i], distinct, updating=purpose is Purpose.UPDATE, has_bad_ids=has_bad_ids)
        )
    routes = dict(
        zip(chosen, map(Router.finish, routers, read_together([each.counts for each in routers])), strict=True)
    )
    for i in chosen:
        for feature, messages in enumerate(routes[i].messages, starts[i]):
            for rank, message in messages.items():
                sizes[rank, feature, :HEADER_WIDTH] = message.sizes
    return _Routed(routes, sizes, settings, None)


class _Outcome(NamedTuple):
    in_transit: IdsInTransit | None  # unless all the tables are replicated
    fresh: dict[int, tuple[Transfer, int]]  # for each call whose ids travel now, its transfer and its place there


def _send(calls: Sequence[Operands], purpose: Purpose, where: bool, may_reuse: bool = True) -> _Outcome:
    updating = purpose is Purpose.UPDATE
    lasting = [i for i, call in enumerate(calls) if not _is_replicated(call.group)]
    held = _with_these_ids([calls[i] for i in lasting]) if lasting and may_reuse else []
    chosen = [i for i in range(len(calls)) if not (held and i in lasting)]
    # What is remembered must not change with the caller's tensors.
    calls = [_with_copied_ids(call) if i in chosen else call for i, call in enumerate(calls)]
    routes, sizes, settings, error = _route(calls, chosen, purpose)
    notices = exchange_notices(
        [call.group for call in calls],
        purpose,
        where=where,
        error=error,
        ticket=next(_tickets),
        held=[each.ticket for each in held],
        sizes=sizes,
        device=calls[0].ids.device,
        settings=settings,
    )
    common = set.intersection(*notices.held)
    if not common and any(notices.held):  # only some ranks have the ids that they had before
        return _send(calls, purpose, where, may_reuse=False)
    in_transit = next((each for each in held if each.ticket == max(common)), None)
    if not chosen:
        return _Outcome(in_transit, {})
    is_chosen = np.repeat([i in chosen for i in range(len(calls))], [len(call.group.features) for call in calls])
    transfer = Transfer([calls[i] for i in chosen], list(routes.values()), notices.sizes[:, is_chosen], updating)
    if lasting and in_transit is None:
        in_transit = IdsInTransit([calls[i] for i in lasting], notices.ticket, transfer, lasting)
        _remembered[:] = [in_transit, *_remembered[: TICKETS - 1]]
    return _Outcome(in_transit, {i: (transfer, place) for place, i in enumerate(chosen)})


def _with_copied_ids(call: Operands) -> Operands:
    ids = recycled(tuple(call.ids.shape), call.ids.dtype, call.ids.device).copy_(call.ids)
    return dataclasses.replace(call, buffers=(), ids=ids, weights=call.weights.detach().clone())


def route_ids(calls: Sequence[Operands], purpose: Purpose, where: bool = True) -> list[RoutedIds]:
    """For each call. All ranks call it together."""
    in_transit, sources = _send(calls, purpose, where)
    if in_transit is not None:
        lasting = [i for i, call in enumerate(calls) if not _is_replicated(call.group)]
        sources |= {i: (in_transit.transfer, place) for i, place in zip(lasting, in_transit.places, strict=True)}
    return [transfer.routed[place] for _, (transfer, place) in sorted(sources.items())]


def send_ahead(calls: Sequence[Operands]) -> None:
    """Sends the ids of a later call. A fault is left for that call to raise."""
    lasting = [call for call in calls if not _is_replicated(call.group)]
    if lasting:
        with contextlib.suppress(IndexError, ValueError):
            _send(lasting, Purpose.PREFETCH, where=True)
