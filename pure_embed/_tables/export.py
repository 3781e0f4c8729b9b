"""`lookup` in torch's own operators, so that an exported model runs where this library is not installed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pure_embed_kernels.rules.builtin import limit_norm
from pure_embed_kernels.torch_private import assert_in_graph

from .._base.marks import constant
from .._optim.method import RENORM_EPS
from .config import Table
from .ids import check_ids, fields_of
from .plan import plan
from .spec import SPECS

if TYPE_CHECKING:
    from .state import Embeddings


@constant
def is_portable(key: str) -> bool:
    return all(group.method.rule is None and not group.rows.bits for group in SPECS[key].groups)


def lookup(emb: Embeddings, ids: Mapping[str, Any]) -> dict[str, Tensor]:
    spec, result = SPECS[emb._key], {}
    for (name, given), layout in zip(ids.items(), plan(emb._key, tuple(ids)).features, strict=True):
        values, offsets, weights, jagged = fields_of(given)
        check_ids(layout, values, offsets, weights, jagged, emb.device)
        table = spec.features[name].table
        result[name] = _pool(name, emb.table(table), spec.tables[table], layout.pooling, values, offsets, weights)
    return result


def _pool(
    name: str, stored: Tensor, table: Table, pooling: str | None, ids: Tensor, offsets: Tensor | None, weights: Any
) -> Tensor:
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
    if pooling is None:
        return rows.view(*ids.shape, table.dim)
    # What counts for nothing goes to a spare bag at the end.
    bag, total = torch.where(usable, bag, bags), rows.new_zeros(bags + 1, table.dim)
    if pooling == "max":
        return total.scatter_reduce(0, bag.unsqueeze(-1).expand_as(rows), rows, "amax", include_self=False)[:-1]
    # In float64, so that long bags do not drift.
    total = total.double().index_add(0, bag, rows.double())
    lengths = total.new_zeros(bags + 1).index_add(0, bag, usable.double()).clamp(min=1).unsqueeze(-1)
    return (total / lengths ** {"sum": 0, "mean": 1, "sqrtn": 0.5}[pooling])[:-1].to(rows.dtype)
