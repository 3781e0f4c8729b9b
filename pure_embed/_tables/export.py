"""`lookup` in torch's own operators, so that an exported model runs where this library is not installed."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from pure_embed_kernels.call.layout import FeatureLayout, Pooling
from pure_embed_kernels.rules.builtin import RENORM_EPS, limit_norm
from pure_embed_kernels.torch_private import assert_in_graph

from .._base.marks import static
from .config import Table
from .ids import Bags, FeatureIds, check_bags
from .packing import bags_of
from .plan import plan_for_entries
from .spec import SPECS
from .state import Embeddings

_LENGTH_POWERS = {Pooling.SUM: 0, Pooling.MEAN: 1, Pooling.SQRTN: 0.5}


@static
def require_whole(key: str) -> None:
    SPECS[key].require_whole("exported")


@static
def is_portable(key: str) -> bool:
    return SPECS[key].is_frozen and not any(each.layout.rows.bits or each.layout.keying for each in SPECS[key].groups)


def lookup(emb: Embeddings, ids: Mapping[str, FeatureIds]) -> dict[str, Tensor]:
    spec = emb._spec
    result = {}
    for feature, given in zip(plan_for_entries(emb._spec, tuple(ids)).features, ids.values(), strict=True):
        bags = bags_of(given, spec.features[feature.name].ignore_weights)
        check_bags(feature, bags, emb.device)
        table = spec.features[feature.name].table
        result[feature.name] = _pool(feature, emb.table(table), spec.tables[table], bags)
    return result


def _pool(feature: FeatureLayout, stored: Tensor, table: Table, given: Bags) -> Tensor:
    name, pooling = feature.name, feature.pooling
    ids, offsets, weights, _ = given
    values = ids.flatten().long()
    position = torch.arange(values.shape[0], device=values.device)
    if offsets is None:
        bags, present = ids.shape[0], position >= 0
        bag = position if ids.dim() == 1 else position.new_ones(ids.shape).cumsum(0).flatten() - 1
    else:
        ends = torch.cat([offsets, offsets.new_full((1,), values.shape[0])])
        assert_in_graph((offsets[0] == 0) & (ends.diff() >= 0).all(), f"Feature {name!a} has bad offsets.")
        bags, present = offsets.shape[0] - 1, position < offsets[-1]
        bag = torch.searchsorted(offsets.long().contiguous(), position, right=True) - 1
    if table.padding_id is not None:
        present = present & (values != table.padding_id)
    usable = present & (values >= 0) & (values < table.rows)
    if table.bad_ids == "raise":
        assert_in_graph((usable == present).all(), f"Feature {name!a} has an id outside the range [0, {table.rows}).")

    stored = stored if table.rows else stored.new_zeros(1, table.dim)
    rows = stored.index_select(0, values * usable).to(torch.promote_types(table.dtype, torch.float32))
    rows = rows if table.max_norm is None else limit_norm(rows, table.max_norm, RENORM_EPS)
    rows = torch.where(
        usable.unsqueeze(-1), rows if weights is None else rows * weights.to(rows.dtype).unsqueeze(-1), 0
    )
    if pooling is Pooling.NONE:
        return rows.view(*ids.shape, table.dim)
    # What counts for nothing goes to a spare bag at the end.
    bag, total = torch.where(usable, bag, bags), rows.new_zeros(bags + 1, table.dim)
    if pooling is Pooling.MAX:
        return total.scatter_reduce(0, bag.unsqueeze(-1).expand_as(rows), rows, "amax", include_self=False)[:-1]
    # In float64, so that long bags do not drift.
    total = total.double().index_add(0, bag, rows.double())
    lengths = total.new_zeros(bags + 1).index_add(0, bag, usable.double()).clamp(min=1).unsqueeze(-1)
    return (total / lengths ** _LENGTH_POWERS[pooling])[:-1].to(rows.dtype)
