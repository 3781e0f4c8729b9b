"""Decides what a rank sends to each other one for a group's ids, with as many torch operations for any number of ids.

A feature travels in one of three ways. As *bags*, it goes whole to the ranks that hold its table. As *partial bags*,
each rank of a table that is split by rows gets its part of every bag, and answers with partial sums. *By id*, each
distinct id is a bag of its own, and the sender pools the answers. A shard need not know which it is.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..back_ends import distinct_ids
from ..call.header import FeatureSlices, write_header
from ..call.key_index import owners_of_keys
from ..call.layout import FeatureLayout, Group, Pooling, Spread, kept_with_group
from ..memory.streams import device_constant
from ..reference.bags import bag_numbers
from ..reference.ordering import by_table_and_key, first_of_repeats

_SAMPLE = 256
_ID_BYTES = 8


class Samples:
    """Of the features that have more ids than output rows. `estimates` takes `counts` once they have been read."""

    def __init__(self, parts: Sequence[FeatureSlices]) -> None:
        self.totals = [own.values.numel() for own in parts]
        self.chosen = [i for i, own in enumerate(parts) if self.totals[i] > own.outputs]
        # An odd step, so that it seldom meets the same place in every bag.
        samples = [parts[i].values[:: self.totals[i] // _SAMPLE | 1] for i in self.chosen]
        self.sizes = [each.numel() for each in samples]
        self.counts = _distinct_and_single(samples, self.sizes) if samples else parts[0].values[:0]

    def estimates(self, counts: Sequence[int]) -> list[float]:
        """Of each feature's distinct ids. The share of the sample that came only once is the chance of a new one."""
        found: list[float] = list(self.totals)
        for place, (i, size) in enumerate(zip(self.chosen, self.sizes, strict=True)):
            distinct, single = counts[2 * place : 2 * place + 2]
            found[i] = distinct + single / size * (self.totals[i] - size)
        return found


def _distinct_and_single(samples: list[Tensor], sizes: list[int]) -> Tensor:
    values = torch.cat(samples)
    owner = torch.repeat_interleave(device_constant(sizes, values.device), output_size=sum(sizes))
    values = values[by_table_and_key(owner, values, len(sizes))]
    is_first = first_of_repeats(owner, values)
    flags = torch.stack([is_first, is_first & is_first.roll(-1)], -1).long()
    return flags.new_zeros(len(sizes), 2).index_add_(0, owner, flags).flatten()


def saves_bytes(distinct: float, ids: int, answers: int, row_bytes: int) -> bool:
    """`answers` is the number of rows that would come back for whole bags. Each row's gradient travels too."""
    return distinct * (_ID_BYTES + 2 * row_bytes) <= ids * _ID_BYTES + answers * 2 * row_bytes


class ById(NamedTuple):
    """The features that travel by id, as a call on the table of their answers."""

    features: list[int]
    ids: Tensor  # packed
    weights: Tensor


class Routes(NamedTuple):
    outputs: list[int]  # for each feature
    messages: list[dict[int, FeatureSlices]]  # for each feature, by rank
    by_id: ById | None
    divisors: dict[int, Tensor]  # `[bags, 1]`, for the partial bags of mean and sqrtn


def is_split(group: Group, feature: FeatureLayout) -> bool:
    assert group.sharding is not None
    return group.sharding.is_split_by_rows(feature.table)


@kept_with_group
def destinations(group: Group, updating: bool) -> list[tuple[int, ...]]:
    """For each feature. Every copy of a replicated table needs every update, but any one can serve a lookup."""
    sharding = group.sharding
    assert sharding is not None
    stays = sharding.spread is Spread.REPLICATED and not updating
    everyone = (sharding.ranks.rank,) if stays else tuple(range(sharding.ranks.size))
    owners = [sharding.owners[feature.table] for feature in group.features]
    return [everyone if owner is None else (owner,) for owner in owners]


def _travels_by_id(
    group: Group, feature: FeatureLayout, own: FeatureSlices, ranks: Sequence[int], distinct: float
) -> bool:
    """Where there is no other way, or it saves bytes."""
    assert group.sharding is not None
    if is_split(group, feature) and feature.pooling in (Pooling.MAX, Pooling.NONE):
        return True
    if feature.pooling is Pooling.MAX or ranks == (group.sharding.ranks.rank,):
        return False
    ids = own.values.numel()
    answers = own.outputs * (len(ranks) if is_split(group, feature) else 1)
    row_bytes = group.rows.dim * (group.sharding.exchange_dtype or group.rows.compute_dtype).itemsize
    return saves_bytes(ids if group.counts_repeats else distinct, ids, answers, row_bytes)


class _Flat(NamedTuple):
    """Some features' values end to end, and what is known of each."""

    values: Tensor
    feature: Tensor  # counted among those chosen
    usable: Tensor  # one boolean, if it holds for all
    owner: Tensor  # 0 unless the table is split by rows
    first_id: Tensor  # of the owner's shard
    slot: Tensor | None  # of the end of its bag, where the features' offsets lie end to end


def _flattened(
    group: Group, chosen: Sequence[int], parts: Sequence[FeatureSlices], *, with_slots: bool, has_bad_ids: bool
) -> _Flat:
    assert group.sharding is not None
    ranks, device = group.sharding.ranks.size, parts[0].values.device
    values = torch.cat([parts[i].values for i in chosen])
    facts = []
    for feature, own in ((group.features[i], parts[i]) for i in chosen):
        rows = group.tables[feature.table].rows
        shard = max(-(-rows // ranks), 1) if is_split(group, feature) else 0
        facts.append((own.values.numel(), rows, shard, feature.padding_id is not None, feature.padding_id or 0))
    counts, rows_of, shard_of, padded, padding = device_constant(facts, device).unbind(-1)
    feature_at = torch.repeat_interleave(counts, output_size=values.numel())
    usable = values.new_ones((), dtype=torch.bool)
    if has_bad_ids:
        usable = (values >= 0) & (values < rows_of[feature_at])
    if any(group.features[i].padding_id is not None for i in chosen):
        usable = usable & ((values != padding[feature_at]) | (padded[feature_at] == 0))
    slot = None
    if with_slots or any(parts[i].offsets.numel() for i in chosen):
        slot, is_in_bag = _slots([parts[i] for i in chosen], values.numel())
        usable = usable & is_in_bag
    owner = first_id = values.new_zeros(())
    if any(is_split(group, group.features[i]) for i in chosen):
        shard_at = shard_of[feature_at]
        owner = owners_of_keys(values, ranks) if group.keying else values // shard_at.clamp(min=1)
        owner = owner * (shard_at > 0)
        first_id = first_id if group.keying else owner * shard_at
    return _Flat(values, feature_at, usable, owner, first_id, slot)


def _edges(own: FeatureSlices) -> Tensor:
    if own.offsets.numel():
        return own.offsets
    return torch.arange(own.outputs + 1, device=own.values.device) * (own.values.numel() // max(own.outputs, 1))


def _slots(parts: Sequence[FeatureSlices], count: int) -> tuple[Tensor, Tensor]:
    """Each position's slot, and whether it is in a bag: one past a feature's last offset gets the next one's first."""
    edges = list(map(_edges, parts))
    starts = itertools.accumulate((own.values.numel() for own in parts), initial=0)
    shifted = torch.cat([each + start for each, start in zip(edges, starts, strict=False)])
    slot = bag_numbers(shifted, count) + 1
    firsts = device_constant(list(itertools.accumulate(map(len, edges), initial=0)), slot.device)
    return slot, slot.new_ones(len(shifted) + 1, dtype=torch.bool).index_fill_(0, firsts, False)[slot]


class Router:
    """Making it starts the work on the device. `finish` takes `counts` once they have been read from there."""

    def __init__(
        self,
        group: Group,
        parts: Sequence[FeatureSlices],
        distinct: Sequence[float],
        *,
        updating: bool,
        has_bad_ids: bool,
    ) -> None:
        """`distinct` estimates each feature's number of distinct ids."""
        assert group.sharding is not None
        self.group = group
        self.parts = parts
        self.has_bad_ids = has_bad_ids
        self.ranks = group.sharding.ranks.size
        self.destinations = destinations(group, updating)
        ways = zip(group.features, parts, self.destinations, distinct, strict=True)
        self.by_id = [i for i, way in enumerate(ways) if _travels_by_id(group, *way)]
        in_parts = {i for i, feature in enumerate(group.features) if is_split(group, feature)}
        self.partial = sorted(in_parts.difference(self.by_id))
        counts = [self._find_distinct()] if self.by_id else []
        counts += [self._cut_bags()] if self.partial else []
        self.counts = torch.cat([parts[0].values[:0], *counts])

    def _find_distinct(self) -> Tensor:
        """Returns their number for each feature and owner."""
        flat = _flattened(self.group, self.by_id, self.parts, with_slots=False, has_bad_ids=self.has_bad_ids)
        segments = len(self.by_id) * self.ranks
        segment = torch.where(flat.usable, flat.owner.add(flat.feature, alpha=self.ranks), segments)
        self.distinct = distinct_ids(
            segment,
            flat.values - flat.first_id,
            segments,
            are_keys=bool(self.group.keying),
            keep_repeats=self.group.counts_repeats,
        )
        return self.distinct.counts

    def _cut_bags(self) -> Tensor:
        """Returns the number of ids for each owner and feature."""
        flat = _flattened(self.group, self.partial, self.parts, with_slots=True, has_bad_ids=self.has_bad_ids)
        assert flat.slot is not None
        slots = [self.parts[i].outputs + 1 for i in self.partial]
        width = sum(slots)
        owner = torch.where(flat.usable, flat.owner, self.ranks)
        order = owner.to(torch.int16).argsort(stable=True)
        self.cut_values = (flat.values - flat.first_id)[order]
        weights = [self.parts[i].weights for i in self.partial]
        self.cut_weights = None
        if any(map(len, weights)):
            sizes = [self.parts[i].values.numel() for i in self.partial]
            whole = [each if len(each) else each.new_empty(size) for each, size in zip(weights, sizes, strict=True)]
            self.cut_weights = torch.cat(whole)[order]
        place = torch.where(flat.usable, owner * width + flat.slot, self.ranks * width)
        lengths = place.new_zeros(self.ranks * width + 1).index_add_(0, place, torch.ones_like(place))
        lengths = lengths[:-1].view(self.ranks, width)
        self.lengths = lengths.sum(0).split(slots)
        ends = lengths.cumsum(1)
        edges = device_constant(list(itertools.accumulate(slots, initial=0)), place.device)
        before = ends[:, edges[:-1]]
        self.cut_offsets = (ends - before.repeat_interleave(edges.diff(), 1, output_size=width)).split(slots, 1)
        return (ends[:, edges[1:] - 1] - before).flatten()

    def finish(self, counts: Sequence[int]) -> Routes:
        messages = [dict.fromkeys(ranks, own) for own, ranks in zip(self.parts, self.destinations, strict=True)]
        distinct_counts = len(self.by_id) * self.ranks
        by_id = self._send_by_id(counts[:distinct_counts], messages) if self.by_id else None
        divisors = self._send_partial(counts[distinct_counts:], messages) if self.partial else {}
        return Routes([own.outputs for own in self.parts], messages, by_id, divisors)

    def _send_by_id(self, counts: Sequence[int], messages: list[dict[int, FeatureSlices]]) -> ById:
        pieces = self.distinct.ids[: sum(counts)].split_with_sizes(counts)
        own = [self.parts[i] for i in self.by_id]
        no_offsets, no_weights = own[0].offsets[:0], own[0].weights[:0]
        for place, i in enumerate(self.by_id):
            for rank in messages[i]:
                ids = pieces[place * self.ranks + (rank if is_split(self.group, self.group.features[i]) else 0)]
                messages[i][rank] = FeatureSlices(ids, no_offsets, no_weights, ids.numel())
        header = device_constant(write_header([each.sizes for each in own]), no_offsets.device)
        packed = torch.cat([header, self.distinct.numbers, *(each.offsets for each in own)])
        return ById(self.by_id, packed, torch.cat([each.weights for each in own]))

    def _send_partial(self, counts: Sequence[int], messages: list[dict[int, FeatureSlices]]) -> dict[int, Tensor]:
        starts = list(itertools.accumulate(counts, initial=0))
        divisors = {}
        for place, i in enumerate(self.partial):
            own, pooling = self.parts[i], self.group.features[i].pooling
            for rank in range(self.ranks):
                at = rank * len(self.partial) + place
                span = slice(starts[at], starts[at + 1])
                weights = (
                    self.cut_weights[span] if self.cut_weights is not None and own.weights.numel() else own.weights
                )
                messages[i][rank] = FeatureSlices(
                    self.cut_values[span], self.cut_offsets[place][rank], weights, own.outputs
                )
            if pooling is not Pooling.SUM:
                lengths = self.lengths[place][1:].clamp(min=1).to(own.weights.dtype).unsqueeze(-1)
                divisors[i] = lengths if pooling is Pooling.MEAN else lengths.sqrt()
        return divisors
