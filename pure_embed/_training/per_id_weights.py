"""Adds the gradient of per-id weights that a loss has computed to a lookup, as the fused kernels give none."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels.private_torch.transforms import as_constant
from pure_embed_kernels.reference.bags import bag_numbers

from .._base.tracing import opaque, static
from .._ids.containers import FeatureIds, Jagged
from .._lookup.lookup import UnseenRows, rows_of_table
from .._tables.call_plan import NO_ROW
from .._tables.spec import SPECS
from .._tables.state import Embeddings


def with_gradient_for_weights(
    emb: Embeddings, name: str, ids: FeatureIds, pooled: Tensor, unseen: UnseenRows
) -> Tensor:
    """Returns a copy of a feature's `pooled` rows, which were looked up as if its weights were constants."""
    if not isinstance(ids, Jagged) or ids.weights is None or not ids.weights.requires_grad:
        return pooled.clone()
    table = _weighted_table(emb._key, name)
    if table is None:
        return pooled.clone()
    bag, factor = _bags_and_factors(emb._key, name, ids.values, ids.offsets)
    rows = rows_of_table(emb, table, torch.where(factor != 0, ids.values, NO_ROW), unseen)
    return _attach_weights(pooled, ids.weights, rows, bag, factor)


@static
def _weighted_table(key: str, name: str) -> str | None:
    feature = SPECS[key].feature(name)
    return None if feature.ignore_weights else feature.table


@opaque
def _bags_and_factors(key: str, name: str, values: Tensor, offsets: Tensor) -> list[Tensor]:
    """Returns each id's row in the result, and the factor by which pooling scales it. That is 0 for an ignored id."""
    feature = SPECS[key].feature(name)
    table = SPECS[key].tables[feature.table]
    position = torch.arange(values.shape[0], device=values.device)
    is_counted = position < offsets[-1]
    if table.padding_id is not None:
        is_counted = is_counted & (values != table.padding_id)
    if not table.keyed:
        is_counted = is_counted & (values >= 0) & (values < table.rows)
    if feature.pooling is None:
        return [position, is_counted.double()]
    # Ids past the last bag go to a spare bag. A GPU reports bad offsets only later, so they must do no harm here.
    bags = offsets.shape[0] - 1
    bag = bag_numbers(offsets, values.shape[0]).clamp(min=0)
    if feature.pooling == "sum":
        return [bag, is_counted.double()]
    lengths = torch.zeros(bags + 1, dtype=torch.int64, device=values.device).scatter_add(0, bag, is_counted.long())
    length = lengths.gather(0, bag).clamp(min=1).double()
    return [bag, is_counted / (length if feature.pooling == "mean" else length.sqrt())]


class _Weighting(torch.autograd.Function):
    """The identity on `pooled`, whose backward pass also gives the gradient of the per-id weights."""

    generate_vmap_rule = True

    @staticmethod
    def forward(pooled: Tensor, _weights: Tensor, _rows: Tensor, _bag: Tensor, _factor: Tensor) -> Tensor:
        return pooled.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[2:])
        ctx.save_for_forward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, bag, factor = ctx.saved_tensors
        by_id = torch.nn.functional.pad(grad, (0, 0, 0, 1)).index_select(0, bag)
        products = (by_id * rows).sum(-1)
        return grad, torch.where(factor != 0, products * factor.to(products.dtype), 0), None, None, None

    @staticmethod
    def jvp(ctx: Any, pooled: Tensor, *_: Tensor) -> Tensor:
        return pooled.clone()


@opaque
def _attach_weights(pooled: Tensor, weights: Tensor, rows: Tensor, bag: Tensor, factor: Tensor) -> Tensor:
    """Returns a copy of `pooled` that has a gradient for the weights.

    For a derivative of the whole step, `pooled` already depends on the weights. Subtracting the constant makes the new
    dependence count only at the level of the loss.
    """
    return _Weighting.apply(pooled, weights - as_constant(weights), rows, bag, factor)
