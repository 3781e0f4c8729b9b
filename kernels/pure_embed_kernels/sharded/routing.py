"""Decides which of a rank's ids go to which rank."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..call.header import FeatureParts
from ..call.layout import FeatureLayout, Group, Pooling, kept_with_group
from ..call.operands import Operands
from ..call.sharding import Spread


class Split(NamedTuple):
    """How the ids of a table that is split by rows were shared out."""

    positions: tuple[Tensor, ...]  # of the ids that each rank got
    bag: Tensor  # of each position
    divisor: Tensor | None  # [bags, 1], for mean and sqrtn


class Route(NamedTuple):
    feature: FeatureLayout
    own: FeatureParts
    messages: dict[int, FeatureParts]  # by rank
    split: Split | None


def is_split(group: Group, feature: FeatureLayout) -> bool:
    assert group.sharding is not None
    return group.sharding.is_split_by_rows(feature.table)


def travels_by_id(feature: FeatureLayout) -> bool:
    """Under a split by rows. Other poolings travel as a partial sum for each bag."""
    return feature.pooling in (Pooling.MAX, Pooling.NONE)


@kept_with_group
def destinations(group: Group, updating: bool) -> list[tuple[int, ...]]:
    """For each feature. Every copy of a replicated table needs every update, but any one can serve a lookup."""
    sharding = group.sharding
    assert sharding is not None
    everyone = (
        tuple(range(sharding.ranks.size))
        if updating or sharding.spread is not Spread.REPLICATED
        else (sharding.ranks.own,)
    )
    owners = [sharding.owners[feature.table] for feature in group.features]
    return [everyone if owner is None else (owner,) for owner in owners]


def routes(call: Operands, parts: list[FeatureParts], updating: bool) -> list[Route]:
    """The ids have been checked."""
    group = call.group
    return [
        _split(group, feature, own)
        if is_split(group, feature)
        else Route(feature, own, dict.fromkeys(ranks, own), None)
        for feature, own, ranks in zip(group.features, parts, destinations(group, updating), strict=True)
    ]


def _split(group: Group, feature: FeatureLayout, own: FeatureParts) -> Route:
    assert group.sharding is not None
    values, offsets, weights, outputs = own
    rows = group.tables[feature.table].rows
    ranks = group.sharding.ranks.size
    position, each = torch.arange(len(values), device=values.device), max(-(-rows // ranks), 1)
    usable = (values >= 0) & (values < rows)
    usable &= True if feature.padding_id is None else values != feature.padding_id
    usable &= position < offsets[-1] if len(offsets) else True
    if feature.pooling is Pooling.NONE or not len(offsets):
        bag = position // max(len(values) // max(outputs, 1), 1)
    else:
        bag = torch.searchsorted(offsets, position, right=True) - 1
    owner = torch.where(usable, values // each, ranks)
    positions = owner.argsort(stable=True).split(owner.bincount(minlength=ranks + 1).tolist())[:ranks]

    messages, edges = {}, torch.arange(outputs + 1, device=values.device)
    for rank, chosen in enumerate(positions):
        local, factors = values[chosen] - rank * each, weights[chosen] if len(weights) else weights
        if travels_by_id(feature):
            messages[rank] = FeatureParts(local, offsets[:0], factors, len(chosen))
        else:
            messages[rank] = FeatureParts(local, torch.searchsorted(bag[chosen], edges), factors, outputs)
    divisor = None
    if feature.pooling in (Pooling.MEAN, Pooling.SQRTN):
        lengths = bag[usable].bincount(minlength=outputs).clamp(min=1).to(weights.dtype).unsqueeze(-1)
        divisor = lengths if feature.pooling is Pooling.MEAN else lengths.sqrt()
    return Route(feature, own, messages, Split(positions, bag, divisor))
