"""Checks the gradients of a lookup's activations, and turns them into the matrices that operators take."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.memory.streams import device_constant
from pure_embed_kernels.private_torch.operators import can_be_equal

from .._base.errors import described, listed
from .._base.tracing import static
from .._ids.containers import Packed
from .._ids.pack import names_of
from .._ids.packed_tensors import output_shapes
from .._optim.algorithm import require_trainable
from .._tables.call_plan import CallPlan, GroupPlan, TableRows, plan_of
from .._tables.state import Embeddings

# The gradient of a call's activations: one tensor for each entry, or the joined one.
EntryGrads: TypeAlias = tuple[Tensor, ...] | Tensor


def in_order(ids: Packed, grads: Mapping[str, Tensor] | Tensor) -> EntryGrads:
    """Returns the gradients in the order of the ids' features, or the joined gradient as it is."""
    if isinstance(grads, Tensor):
        return grads
    if type(grads) is not dict and not isinstance(grads, Mapping):
        raise TypeError(
            f"grads must be a dict from feature names to tensors, or one joined tensor, not {described(grads)}."
        )
    names = names_of(ids._form)
    if len(grads) != len(names) or not all([name in grads for name in names]):  # noqa: C419  (quicker to trace)
        _refuse_names(names, tuple(grads))
    return tuple([grads[name] for name in names])


@static
def _refuse_names(names: tuple[str, ...], given: tuple[str, ...]) -> None:
    faults = [f"feature {listed([name])} has ids but no gradient" for name in names if name not in given]
    faults += [f"feature {listed([name])} has a gradient but no ids" for name in given if name not in names]
    raise ValueError(f"The ids and the gradients differ: {'; '.join(faults[:4])}.")


def tensors_of(grads: EntryGrads) -> tuple[Tensor, ...]:
    return (grads,) if isinstance(grads, Tensor) else grads


def joined_shape(plan: CallPlan, ids: Packed) -> tuple[int, ...]:
    if not plan.entries:
        raise ValueError("Joined activations need the ids of at least one feature.")
    if plan.is_matrix and not plan.has_unpooled:
        return ids._ids[0].shape[0], plan.joined_width
    shapes = output_shapes(plan, ids)
    for feature, shape in zip(plan.features, shapes, strict=True):
        if shape is not shapes[0] and not _can_be_one_shape(shape, shapes[0]):
            raise ValueError(
                f"Features {plan.features[0].name!r} and {feature.name!r} cannot be joined: less their widths, their "
                f"activations have the shapes {list(shapes[0])} and {list(shape)}. Look them up without joined=True."
            )
    return *shapes[0], plan.joined_width


def _can_be_one_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(map(can_be_equal, first, second))


def _checked_joined(plan: CallPlan, ids: Packed, grad: Tensor, device: torch.device) -> Tensor:
    return _checked(grad, None, joined_shape(plan, ids), plan.joined_dtype, device)


def by_entry(emb: Embeddings, ids: Packed, grads: EntryGrads) -> Sequence[Tensor]:
    if not isinstance(grads, Tensor):
        return grads
    plan = plan_of(emb._spec, ids._form)
    return _checked_joined(plan, ids, grads, emb.device).split_with_sizes(plan.dims, -1)


def for_operator(
    emb: Embeddings, plan: CallPlan, ids: Packed, grads: EntryGrads, joined: bool, clip: bool = True
) -> list[Tensor]:
    """Returns matrices that are clipped to `max_gradient`: the joined one, or one for each feature, group by group."""
    if joined:
        assert isinstance(grads, Tensor)
        grad = _checked_joined(plan, ids, grads, emb._counters.device)
        if clip and plan.clips_gradients:
            bound = _joined_bounds(emb, plan).to(grad.dtype)
            grad = torch.clamp(grad, -bound, bound)
        return [as_matrix(grad)]

    given = by_entry(emb, ids, grads)
    shapes = output_shapes(plan, ids)
    device = emb._counters.device
    matrices = []
    for group_plan in plan.groups:
        row_format = group_plan.group.layout.rows
        is_clipped = clip and "max_gradient" in group_plan.group.usage.hyper
        bounds = _bounds(emb, group_plan).to(row_format.compute_dtype) if is_clipped else None
        for i, feature in zip(group_plan.entries, group_plan.features, strict=True):
            grad = _checked(given[i], feature.name, (*shapes[i], row_format.dim), row_format.compute_dtype, device)
            # A gradient that is given row by row is a sum, whose terms were clipped.
            if bounds is not None and not isinstance(plan.entries[i], TableRows):
                grad = torch.clamp(grad, -bounds[feature.table], bounds[feature.table])
            matrices.append(as_matrix(grad))
    return matrices


def as_matrix(grad: Tensor) -> Tensor:
    return grad if grad.dim() == 2 else grad.flatten(0, -2)


def _bounds(emb: Embeddings, group_plan: GroupPlan) -> Tensor:
    """Returns each table's `max_gradient`."""
    hyper = emb._hyper[group_plan.group_index]
    algorithm = require_trainable(group_plan.group.usage)
    if "max_gradient" not in algorithm.hyper:
        return torch.full_like(hyper[:, 0], math.inf)
    return hyper[:, algorithm.column("max_gradient")]


def _joined_bounds(emb: Embeddings, plan: CallPlan) -> Tensor:
    """Returns each column's `max_gradient`."""
    table_of_entry: dict[int, int] = {}
    first_table = 0
    for group_plan in plan.groups:
        table_of_entry |= {
            i: first_table + feature.table for i, feature in zip(group_plan.entries, group_plan.features, strict=True)
        }
        first_table += len(group_plan.group.layout.tables)
    index = device_constant(
        [table_of_entry[i] for i, dim in enumerate(plan.dims) for _ in range(dim)], emb._counters.device
    )
    return torch.cat([_bounds(emb, group_plan) for group_plan in plan.groups]).gather(0, index)


def _checked(
    grad: object, feature: str | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Returns a dense gradient of this dtype, or raises. `feature` is None for the joined gradient."""
    if not isinstance(grad, Tensor) or grad.shape != shape or grad.dtype != dtype or grad.device != device:
        what = "The joined gradient" if feature is None else f"The gradient of feature {feature!r}"
        if not isinstance(grad, Tensor) or not grad.is_floating_point():
            raise TypeError(f"{what} must be a floating-point tensor, not {described(grad)}.")
        if grad.shape != shape:
            raise ValueError(f"{what} has shape {list(grad.shape)}, but its activation has {list(shape)}.")
        if grad.device != device:
            raise ValueError(f"{what} is on {grad.device}, but the tables are on {device}.")
        grad = grad.to(dtype)
    if grad.layout != torch.strided or grad.is_neg():
        return grad.to_dense().resolve_neg()
    return grad
