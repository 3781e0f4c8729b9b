"""Decides what a rank sends to each other one for a group's ids, with as many torch operations for any number of ids.

A feature travels in one of three ways. As *bags*, it goes whole to the ranks that hold its table. As *partial bags*,
each rank of a table that is split by rows gets its share of every bag, and answers with partial sums. *By id*, each
distinct id is a bag of one, and the sender pools the answers. A shard need not know which it is.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..call.header import FeatureSlices, write_header
from ..call.key_index import owners_of_keys
from ..call.layout import FeatureLayout, Group, Pooling, Spread, kept_with_group
from ..devices import distinct_ids
from ..memory.streams import device_constant
from ..reference.bags import bag_numbers
from ..reference.ordering import by_table_and_key, first_of_repeats

_SAMPLE_SIZE = 256
_ID_BYTES = 8


class Samples:
    """Samples the features with more ids than output rows, to estimate how many of their ids are distinct.

    `estimates` takes `counts` once they have been read from the device.
    """

    def __init__(self, slices: Sequence[FeatureSlices]) -> None:
        self.totals = [sliced.values.numel() for sliced in slices]
        self.chosen = [i for i, sliced in enumerate(slices) if self.totals[i] > sliced.outputs]
        # The step is odd, so that it seldom meets the same offset in every bag.
        samples = [slices[i].values[:: self.totals[i] // _SAMPLE_SIZE | 1] for i in self.chosen]
        self.sizes = [sample.numel() for sample in samples]
        self.counts = _distinct_and_single(samples, self.sizes) if samples else slices[0].values[:0]

    def estimates(self, counts: Sequence[int]) -> list[float]:
        """Estimates each feature's number of distinct ids.

        The share of the sample that came only once is taken for the chance that a further id is new.
        """
        found: list[float] = list(self.totals)
        for index, (i, size) in enumerate(zip(self.chosen, self.sizes, strict=True)):
            distinct, single = counts[2 * index : 2 * index + 2]
            found[i] = distinct + single / size * (self.totals[i] - size)
        return found


def _distinct_and_single(samples: list[Tensor], sizes: list[int]) -> Tensor:
    """Returns for each sample its number of distinct ids, and of those that come only once."""
    values = torch.cat(samples)
    sample_of = torch.repeat_interleave(device_constant(sizes, values.device), output_size=sum(sizes))
    values = values[by_table_and_key(sample_of, values, len(sizes))]
    is_first = first_of_repeats(sample_of, values)
    flags = torch.stack([is_first, is_first & is_first.roll(-1)], -1).long()
    return flags.new_zeros(len(sizes), 2).index_add_(0, sample_of, flags).flatten()


def saves_bytes(distinct: float, ids: int, answers: int, row_bytes: int) -> bool:
    """Returns whether travelling by id moves no more bytes than whole bags would.

    `answers` is the number of rows that would come back for whole bags. Each row's gradient travels too.
    """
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
    """Returns the ranks that each feature's ids go to.

    Every copy of a replicated table needs every update, but any one can serve a lookup.
    """
    sharding = group.sharding
    assert sharding is not None
    stays = sharding.spread is Spread.REPLICATED and not updating
    everyone = (sharding.ranks.rank,) if stays else tuple(range(sharding.ranks.size))
    owners = [sharding.owners[feature.table] for feature in group.features]
    return [everyone if owner is None else (owner,) for owner in owners]


def _travels_by_id(
    group: Group, feature: FeatureLayout, sliced: FeatureSlices, ranks: Sequence[int], distinct: float
) -> bool:
    """Returns whether a feature travels by id, which it does if there is no other way, or if that saves bytes."""
    assert group.sharding is not None
    if is_split(group, feature) and feature.pooling in (Pooling.MAX, Pooling.NONE):
        return True
    if feature.pooling is Pooling.MAX or ranks == (group.sharding.ranks.rank,):
        return False
    ids = sliced.values.numel()
    answers = sliced.outputs * (len(ranks) if is_split(group, feature) else 1)
    row_bytes = group.rows.dim * (group.sharding.exchange_dtype or group.rows.compute_dtype).itemsize
    return saves_bytes(ids if group.counts_repeats else distinct, ids, answers, row_bytes)


class _Flat(NamedTuple):
    """Some features' values end to end, and what is known of each."""

    values: Tensor
    feature: Tensor  # counted among those chosen
    usable: Tensor  # one boolean, if it holds for all
    owner: Tensor  # 0 unless the table is split by rows
    first_id: Tensor  # of the owner's shard
    slot: Tensor | None  # the index of its bag's end among the offsets of all these features


def _flattened(
    group: Group, chosen: Sequence[int], slices: Sequence[FeatureSlices], *, with_slots: bool, has_bad_ids: bool
) -> _Flat:
    assert group.sharding is not None
    ranks, device = group.sharding.ranks.size, slices[0].values.device
    values = torch.cat([slices[i].values for i in chosen])
    descriptors = []
    for feature, sliced in ((group.features[i], slices[i]) for i in chosen):
        rows = group.tables[feature.table].rows
        shard = max(-(-rows // ranks), 1) if is_split(group, feature) else 0
        descriptors.append(
            (sliced.values.numel(), rows, shard, feature.padding_id is not None, feature.padding_id or 0)
        )
    counts, rows_of, shard_of, padded, padding = device_constant(descriptors, device).unbind(-1)
    feature_at = torch.repeat_interleave(counts, output_size=values.numel())
    usable = values.new_ones((), dtype=torch.bool)
    if has_bad_ids:
        usable = (values >= 0) & (values < rows_of[feature_at])
    if any(group.features[i].padding_id is not None for i in chosen):
        usable = usable & ((values != padding[feature_at]) | (padded[feature_at] == 0))
    slot = None
    if with_slots or any(slices[i].offsets.numel() for i in chosen):
        slot, is_in_bag = _slots([slices[i] for i in chosen], values.numel())
        usable = usable & is_in_bag
    owner = first_id = values.new_zeros(())
    if any(is_split(group, group.features[i]) for i in chosen):
        shard_at = shard_of[feature_at]
        owner = owners_of_keys(values, ranks) if group.keying else values // shard_at.clamp(min=1)
        owner = owner * (shard_at > 0)
        first_id = first_id if group.keying else owner * shard_at
    return _Flat(values, feature_at, usable, owner, first_id, slot)


def _edges(sliced: FeatureSlices) -> Tensor:
    """Returns the offsets of a feature's bags, also if they have a fixed length."""
    if sliced.offsets.numel():
        return sliced.offsets
    bag_length = sliced.values.numel() // max(sliced.outputs, 1)
    return torch.arange(sliced.outputs + 1, device=sliced.values.device) * bag_length


def _slots(slices: Sequence[FeatureSlices], count: int) -> tuple[Tensor, Tensor]:
    """Returns each position's slot, and whether it is in a bag.

    A position past a feature's last offset gets the next feature's first slot, which ends no bag.
    """
    edges = list(map(_edges, slices))
    starts = itertools.accumulate((sliced.values.numel() for sliced in slices), initial=0)
    shifted = torch.cat([offsets + start for offsets, start in zip(edges, starts, strict=False)])
    slot = bag_numbers(shifted, count) + 1
    firsts = device_constant(list(itertools.accumulate(map(len, edges), initial=0)), slot.device)
    return slot, slot.new_ones(len(shifted) + 1, dtype=torch.bool).index_fill_(0, firsts, False)[slot]


class Router:
    """Works out a group's `Routes`. Making it starts the device's work, and `finish` takes the `counts` once read."""

    def __init__(
        self,
        group: Group,
        slices: Sequence[FeatureSlices],
        distinct: Sequence[float],
        *,
        updating: bool,
        has_bad_ids: bool,
    ) -> None:
        """`distinct` estimates each feature's number of distinct ids."""
        assert group.sharding is not None
        self.group = group
        self.slices = slices
        self.has_bad_ids = has_bad_ids
        self.ranks = group.sharding.ranks.size
        self.destinations = destinations(group, updating)
        by_feature = zip(group.features, slices, self.destinations, distinct, strict=True)
        self.by_id = [
            i
            for i, (feature, sliced, ranks, estimate) in enumerate(by_feature)
            if _travels_by_id(group, feature, sliced, ranks, estimate)
        ]
        split_features = {i for i, feature in enumerate(group.features) if is_split(group, feature)}
        self.partial = sorted(split_features.difference(self.by_id))
        counts = [self._find_distinct()] if self.by_id else []
        counts += [self._cut_bags()] if self.partial else []
        self.counts = torch.cat([slices[0].values[:0], *counts])

    def _find_distinct(self) -> Tensor:
        """Finds the distinct ids of the features that travel by id, and returns their number by feature and owner."""
        flat = _flattened(self.group, self.by_id, self.slices, with_slots=False, has_bad_ids=self.has_bad_ids)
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
        """Cuts bags into a partial bag for each rank, and returns the number of ids for each owner and feature."""
        flat = _flattened(self.group, self.partial, self.slices, with_slots=True, has_bad_ids=self.has_bad_ids)
        assert flat.slot is not None
        slots = [self.slices[i].outputs + 1 for i in self.partial]
        width = sum(slots)
        owner = torch.where(flat.usable, flat.owner, self.ranks)
        order = owner.to(torch.int16).argsort(stable=True)
        self.cut_values = (flat.values - flat.first_id)[order]
        weights = [self.slices[i].weights for i in self.partial]
        self.cut_weights = None
        if any(map(len, weights)):
            sizes = [self.slices[i].values.numel() for i in self.partial]
            whole = [given if len(given) else given.new_empty(size) for given, size in zip(weights, sizes, strict=True)]
            self.cut_weights = torch.cat(whole)[order]
        counted_at = torch.where(flat.usable, owner * width + flat.slot, self.ranks * width)
        lengths = counted_at.new_zeros(self.ranks * width + 1).index_add_(0, counted_at, torch.ones_like(counted_at))
        lengths = lengths[:-1].view(self.ranks, width)
        self.lengths = lengths.sum(0).split(slots)
        ends = lengths.cumsum(1)
        edges = device_constant(list(itertools.accumulate(slots, initial=0)), counted_at.device)
        before = ends[:, edges[:-1]]
        self.cut_offsets = (ends - before.repeat_interleave(edges.diff(), 1, output_size=width)).split(slots, 1)
        return (ends[:, edges[1:] - 1] - before).flatten()

    def finish(self, counts: Sequence[int]) -> Routes:
        messages = [dict.fromkeys(ranks, sliced) for sliced, ranks in zip(self.slices, self.destinations, strict=True)]
        distinct_counts = len(self.by_id) * self.ranks
        by_id = self._send_by_id(counts[:distinct_counts], messages) if self.by_id else None
        divisors = self._send_partial(counts[distinct_counts:], messages) if self.partial else {}
        return Routes([sliced.outputs for sliced in self.slices], messages, by_id, divisors)

    def _send_by_id(self, counts: Sequence[int], messages: list[dict[int, FeatureSlices]]) -> ById:
        pieces = self.distinct.ids[: sum(counts)].split_with_sizes(counts)
        chosen = [self.slices[i] for i in self.by_id]
        no_offsets, no_weights = chosen[0].offsets[:0], chosen[0].weights[:0]
        for index, i in enumerate(self.by_id):
            for rank in messages[i]:
                ids = pieces[index * self.ranks + (rank if is_split(self.group, self.group.features[i]) else 0)]
                messages[i][rank] = FeatureSlices(ids, no_offsets, no_weights, ids.numel())
        header = device_constant(write_header([sliced.sizes for sliced in chosen]), no_offsets.device)
        packed = torch.cat([header, self.distinct.numbers, *(sliced.offsets for sliced in chosen)])
        return ById(self.by_id, packed, torch.cat([sliced.weights for sliced in chosen]))

    def _send_partial(self, counts: Sequence[int], messages: list[dict[int, FeatureSlices]]) -> dict[int, Tensor]:
        starts = list(itertools.accumulate(counts, initial=0))
        divisors = {}
        for index, i in enumerate(self.partial):
            sliced, pooling = self.slices[i], self.group.features[i].pooling
            for rank in range(self.ranks):
                at = rank * len(self.partial) + index
                span = slice(starts[at], starts[at + 1])
                weights = (
                    self.cut_weights[span]
                    if self.cut_weights is not None and sliced.weights.numel()
                    else sliced.weights
                )
                messages[i][rank] = FeatureSlices(
                    self.cut_values[span], self.cut_offsets[index][rank], weights, sliced.outputs
                )
            if pooling is not Pooling.SUM:
                lengths = self.lengths[index][1:].clamp(min=1).to(sliced.weights.dtype).unsqueeze(-1)
                divisors[i] = lengths if pooling is Pooling.MEAN else lengths.sqrt()
        return divisors
