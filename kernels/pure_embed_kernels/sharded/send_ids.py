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
from .handshake import FEATURE_WORDS, TRANSFERS_KEPT, Purpose, exchange_handshakes, signature_of
from .routing import Router, Routes, Samples, destinations, is_split

_SENT_FIELDS: Final = 3  # of a `FeatureSlices`: its values, offsets and weights
_transfer_ids = itertools.count(1)


class Source(NamedTuple):
    """Where a feature of a local call came from."""

    feature: int
    rank: int


class RoutedIds(NamedTuple):
    """One group's ids, once they have reached their shards."""

    routes: Routes  # of the ids that this rank was given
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
    """Returns the features of the local call, in order of table, as an update needs them."""
    assert group.sharding is not None
    ranks = group.sharding.ranks
    senders = [ranks.rank] if _is_replicated(group) and not updating else range(ranks.size)
    held_here = [i for i, targets in enumerate(destinations(group, updating)) if ranks.rank in targets]
    return [Source(i, rank) for i in held_here for rank in senders]


@kept_with_group
def _local_group(group: Group, updating: bool) -> Group:
    features = []
    for source in _sources(group, updating):
        feature = group.features[source.feature]
        features.append(feature._replace(pooling=Pooling.SUM, padding_id=None) if is_split(group, feature) else feature)
    return on_the_shard(group, tuple(features))


@kept_with_group
def on_the_shard(group: Group, features: tuple[FeatureLayout, ...]) -> Group:
    """Returns the group of a local call. It skips bad ids, as the senders have checked them."""
    sharding = group.sharding
    assert sharding is not None
    column_shard = None
    if sharding.spread is Spread.COLUMNS:
        columns = sharding.columns(group.rows.dim, sharding.ranks.rank)
        column_shard = ColumnShard(sharding.ranks, columns.start, group.rows.dim)
    tables = tuple(table._replace(skip_bad_ids=True) for table in group.held.tables)
    return dataclasses.replace(group.held, tables=tables, features=features, column_shard=column_shard)


def local_call(call: Operands, routed: RoutedIds, updating: bool) -> Operands | None:
    """Returns the call on this rank's shards, or None if it holds none of the tables."""
    if not routed.sources:
        return None
    group = _local_group(call.group, updating)
    return dataclasses.replace(call, group=group, ids=routed.ids, weights=routed.weights)


class Transfer:
    """The ids of some groups, on their way."""

    def __init__(
        self, calls: Sequence[Operands], routes: Sequence[Routes], announced: np.ndarray, updating: bool
    ) -> None:
        """Starts the transfer. `announced` has the handshakes' sizes for the features of these calls."""
        ranks, device = ranks_of(calls), calls[0].ids.device
        self.routes = routes
        self.sources = [_sources(call.group, updating) for call in calls]
        feature_ends = list(itertools.accumulate(len(call.group.features) for call in calls))
        self.announced = np.split(announced, feature_ends[:-1], axis=1)
        self.no_weights = [call.weights.new_empty(0) for call in calls]
        outgoing: list[list[Outgoing]] = [[] for _ in range(ranks.size)]
        expected: list[list[Payload]] = [[] for _ in range(ranks.size)]
        self.sizes: list[list[FeatureSizes]] = []
        for call, call_routes, sources, words in zip(calls, routes, self.sources, self.announced, strict=True):
            by_rank = words[..., :HEADER_WIDTH].tolist()
            sizes = [FeatureSizes(*by_rank[rank][feature]) for feature, rank in sources]
            self.sizes.append(sizes)
            dtypes = torch.int64, torch.int64, call.weights.dtype
            for rank in range(ranks.size):
                sent = [messages[rank][:_SENT_FIELDS] for messages in call_routes.messages if rank in messages]
                coming = [size for size, source in zip(sizes, sources, strict=True) if source.rank == rank]
                for field, dtype in enumerate(dtypes):
                    outgoing[rank].append(
                        Outgoing.of([sliced[field] for sliced in sent if sliced[field].numel()], dtype)
                    )
                    expected[rank].append(Payload([size[field] for size in coming if size[field]], (), dtype))
        self.exchange = Exchange(outgoing, expected, ranks, device)

    @functools.cached_property
    def routed(self) -> list[RoutedIds]:
        arrived = self.exchange.result()
        del self.exchange
        return [self._routed(call_index, arrived) for call_index in range(len(self.sources))]

    def _routed(self, call_index: int, arrived: Sequence[Sequence[Sequence[Tensor]]]) -> RoutedIds:
        sources, sizes, no_weights = self.sources[call_index], self.sizes[call_index], self.no_weights[call_index]

        def in_order_of_sources(field: int) -> list[Tensor]:
            by_rank = [iter(payloads[_SENT_FIELDS * call_index + field]) for payloads in arrived]
            return [next(by_rank[source.rank]) for source, size in zip(sources, sizes, strict=True) if size[field]]

        values, offsets, weights = map(in_order_of_sources, range(_SENT_FIELDS))
        header = device_constant(write_header(sizes), no_weights.device)
        counts, worst = self.announced[call_index][..., -2], self.announced[call_index][..., -1]
        return RoutedIds(
            routes=self.routes[call_index],
            sources=sources,
            outputs=[size.outputs for size in sizes],
            ids=concatenated([header, *values, *offsets]),
            weights=torch.cat([no_weights, *weights]),
            skipped=np.stack([counts.sum(0), worst.max(0)], -1),
        )


class IdsInTransit:
    """The transfer of a call's ids to the tables that are not replicated. It is the same for any state."""

    def __init__(self, calls: Sequence[Operands], transfer_id: int, transfer: Transfer, indices: list[int]) -> None:
        self.signature = _signature_of_calls(calls)
        self.given = [tensor for call in calls for tensor in (call.ids, call.weights)]
        self.transfer_id = transfer_id
        self.transfer = transfer
        self.indices = indices  # of these calls among those of the transfer


_remembered: list[IdsInTransit] = []  # the latest first


def _signature_of_calls(calls: Sequence[Operands]) -> object:
    """Returns what two calls must share, apart from their ids, for one transfer to serve both."""
    return ranks_of(calls), calls[0].ids.device, [signature_of(call.group) for call in calls]


def _transfers_with_same_ids(calls: Sequence[Operands]) -> list[IdsInTransit]:
    """Returns the remembered transfers that carried the same ids and weights as these calls have."""
    given = [tensor for call in calls for tensor in (call.ids, call.weights)]
    shapes = [tensor.shape for tensor in given]
    signature = _signature_of_calls(calls)
    alike = [sent for sent in _remembered if sent.signature == signature and [x.shape for x in sent.given] == shapes]
    if not alike or given[0].is_cpu:
        return [sent for sent in alike if all(map(torch.equal, sent.given, given))]
    differences = [torch.stack([(a != b).any() for a, b in zip(sent.given, given, strict=True)]) for sent in alike]
    return [sent for sent, flags in zip(alike, read_together(differences), strict=True) if not any(flags)]


class _Routing(NamedTuple):
    routes: dict[int, Routes]  # by the number of the call
    sizes: np.ndarray  # for the handshakes
    settings: int
    error: Exception | None


def _settings(calls: Sequence[Operands]) -> Tensor:
    """Returns the step, the seed and the hyperparameters, which all ranks must share.

    The hyperparameters are rounded to float32, as a schedule's last bits may depend on the processor.
    """
    hyper = torch.cat([call.hyper.flatten() for call in calls]).float().view(torch.int32)
    return torch.cat([calls[0].counters[:FIRST_COUNT], hyper])


def _route(calls: Sequence[Operands], chosen: Sequence[int], purpose: Purpose) -> _Routing:
    """Works out the routes of the `chosen` calls. It waits for the device three times, for any number of features."""
    starts = list(itertools.accumulate((len(call.group.features) for call in calls), initial=0))
    sizes = np.zeros((ranks_of(calls).size, starts[-1], FEATURE_WORDS), np.int64)
    if not chosen and purpose is not Purpose.LOOKUP:
        return _Routing({}, sizes, settings=0, error=None)
    # A lookup waits for its headers anyway, so its handshake can also show that the ranks have one model.
    local_settings = _settings(calls) if purpose is Purpose.LOOKUP else calls[0].counters[:0]
    numbers, *headers = read_together(
        [local_settings, *(calls[i].ids[: header_length(len(calls[i].group.features))] for i in chosen)]
    )
    settings = zlib.crc32(np.array(numbers, np.int64).data)
    slices = {
        i: split_by_header(header, calls[i].ids, calls[i].weights) for i, header in zip(chosen, headers, strict=True)
    }
    samples = {i: Samples(slices[i]) for i in chosen}
    summaries = iter(read_together([tensor for i in chosen for tensor in (extremes(slices[i]), samples[i].counts)]))
    routers = []
    for i in chosen:
        try:
            skipped = skipped_ids(calls[i], slices[i], next(summaries))
        except (IndexError, ValueError) as error:
            return _Routing({}, sizes, settings, error)
        sizes[:, starts[i] : starts[i + 1], HEADER_WIDTH:] = skipped
        distinct = samples[i].estimates(next(summaries))
        has_bad_ids = any(count for count, _ in skipped)
        routers.append(
            Router(calls[i].group, slices[i], distinct, updating=purpose is Purpose.UPDATE, has_bad_ids=has_bad_ids)
        )
    all_counts = read_together([router.counts for router in routers])
    routes = {i: router.finish(counts) for i, router, counts in zip(chosen, routers, all_counts, strict=True)}
    for i in chosen:
        for feature, messages in enumerate(routes[i].messages, starts[i]):
            for rank, message in messages.items():
                sizes[rank, feature, :HEADER_WIDTH] = message.sizes
    return _Routing(routes, sizes, settings, None)


class _Outcome(NamedTuple):
    in_transit: IdsInTransit | None  # unless all the tables are replicated
    fresh: dict[int, tuple[Transfer, int]]  # for each call whose ids travel now, its transfer and its index there


def _send(calls: Sequence[Operands], purpose: Purpose, where: bool, may_reuse: bool = True) -> _Outcome:
    """Shakes hands, and starts a transfer of the ids that no remembered transfer has carried."""
    updating = purpose is Purpose.UPDATE
    not_replicated = [i for i, call in enumerate(calls) if not _is_replicated(call.group)]
    reusable = _transfers_with_same_ids([calls[i] for i in not_replicated]) if not_replicated and may_reuse else []
    chosen = [i for i in range(len(calls)) if not (reusable and i in not_replicated)]
    # What is remembered must not change with the caller's tensors.
    calls = [_with_copied_ids(call) if i in chosen else call for i, call in enumerate(calls)]
    routes, sizes, settings, error = _route(calls, chosen, purpose)
    handshakes = exchange_handshakes(
        [call.group for call in calls],
        purpose,
        where=where,
        error=error,
        transfer_id=next(_transfer_ids),
        reusable=[sent.transfer_id for sent in reusable],
        sizes=sizes,
        device=calls[0].ids.device,
        settings=settings,
    )
    common = set.intersection(*handshakes.reusable)
    if not common and any(handshakes.reusable):  # only some ranks have the ids that they had before
        return _send(calls, purpose, where, may_reuse=False)
    in_transit = next((sent for sent in reusable if sent.transfer_id == max(common)), None)
    if not chosen:
        return _Outcome(in_transit, {})
    is_chosen = np.repeat([i in chosen for i in range(len(calls))], [len(call.group.features) for call in calls])
    transfer = Transfer([calls[i] for i in chosen], list(routes.values()), handshakes.sizes[:, is_chosen], updating)
    if not_replicated and in_transit is None:
        in_transit = IdsInTransit([calls[i] for i in not_replicated], handshakes.transfer_id, transfer, not_replicated)
        _remembered[:] = [in_transit, *_remembered[: TRANSFERS_KEPT - 1]]
    return _Outcome(in_transit, {i: (transfer, index) for index, i in enumerate(chosen)})


def _with_copied_ids(call: Operands) -> Operands:
    ids = recycled(tuple(call.ids.shape), call.ids.dtype, call.ids.device).copy_(call.ids)
    return dataclasses.replace(call, buffers=(), ids=ids, weights=call.weights.detach().clone())


def route_ids(calls: Sequence[Operands], purpose: Purpose, where: bool = True) -> list[RoutedIds]:
    """Returns each call's ids once they have reached their shards. All ranks call it together."""
    in_transit, transfers = _send(calls, purpose, where)
    if in_transit is not None:
        not_replicated = [i for i, call in enumerate(calls) if not _is_replicated(call.group)]
        transfers |= {
            i: (in_transit.transfer, index) for i, index in zip(not_replicated, in_transit.indices, strict=True)
        }
    return [transfer.routed[index] for _, (transfer, index) in sorted(transfers.items())]


def send_ahead(calls: Sequence[Operands]) -> None:
    """Sends the ids of a later call. A fault is left for that call to raise."""
    not_replicated = [call for call in calls if not _is_replicated(call.group)]
    if not_replicated:
        with contextlib.suppress(IndexError, ValueError):
            _send(not_replicated, Purpose.PREFETCH, where=True)
