"""Packs ids by feature into one tensor for each group of tables, and takes packed ids apart again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels.call.header import HEADER_WIDTH, OFFSETS, OUTPUTS, FeatureSizes, feature_starts, write_header
from pure_embed_kernels.call.layout import Pooling
from pure_embed_kernels.operators import ops
from pure_embed_kernels.private_torch.func_wrappers import outside_transforms, vmap_and_grad_levels
from pure_embed_kernels.private_torch.operators import assume
from pure_embed_kernels.private_torch.transforms import is_plain_eager

from .._base.tracing import is_exporting, is_tracing_vmap, opaque, static
from .._tables.call_plan import CallPlan, GroupPlan, plan_of
from .._tables.spec import SPECS
from .containers import Bags, FeatureIds, Jagged, Packed, check_bags, check_count

# The compiler treats the sizes 0 and 1 apart, so packed weights get this many more.
SPARE_WEIGHTS = 2


def bags_of(ids: FeatureIds, ignore_weights: bool) -> Bags:
    if isinstance(ids, Jagged):
        offsets = _of_any_size(ids.offsets) if is_exporting() and not is_tracing_vmap() else ids.offsets
        return Bags(ids.values, offsets, None if ignore_weights else ids.weights, is_jagged=True)
    if isinstance(ids, Tensor) and ids.layout == torch.jagged:
        nested: Any = ids.contiguous()
        return Bags(nested.values(), nested.offsets(), None, is_jagged=True)
    return Bags(ids, None, None, is_jagged=False)


def _of_any_size(offsets: Tensor) -> Tensor:
    """Hides the number of bags from `torch.export`, whose program would otherwise refuse a batch of one.

    That reads a tensor as a Python number, which vmap does not allow.
    """
    bags: Any = torch.ones_like(offsets, dtype=torch.int64).sum().sub(1).item()
    assume(bags >= 0)
    return offsets[torch.arange(bags + 1, device=offsets.device)]


def pack_features(key: str, form: str, counters: Tensor, given: Sequence[FeatureIds]) -> Packed:
    """`given` has the ids of each entry of `form`. `counters` shows the device of the tables."""
    all_bags = [bags_of(ids, ignore) for ids, ignore in zip(given, _ignore_weights(key, form), strict=True)]
    ids, weights = _packed_tensors(key, form, counters, [tuple(bags) for bags in all_bags])
    unpooled = _unpooled(key, form)
    shapes = []
    counts = []
    for bags, keeps_rows in zip(all_bags, unpooled, strict=True):
        shapes.append(bags.output_shape(keeps_rows))
        offsets = 0 if bags.offsets is None else bags.offsets.shape[0]
        counts.append((bags.values.numel(), offsets, bags.weights is not None))
    # Sizes are inputs of a compiled step, and one is cheaper than many.
    if not torch.compiler.is_compiling() and not any(unpooled) and all(shape == shapes[0] for shape in shapes):
        shapes = shapes[:1]
    return Packed(form, tuple(shapes), tuple(counts), tuple(ids), tuple(weights))


@static
def _ignore_weights(key: str, form: str) -> tuple[bool, ...]:
    return plan_of(SPECS[key], form).ignore_weights


@static
def _unpooled(key: str, form: str) -> tuple[bool, ...]:
    return tuple(feature.pooling is Pooling.NONE for feature in plan_of(SPECS[key], form).features)


def packing_device(counters: Tensor, values: Sequence[object]) -> torch.device:
    """That of the tables. But a data loader's workers pack on the CPU, wherever the tables are."""
    if not counters.is_cpu and all(getattr(each, "is_cpu", False) for each in values):
        return torch.device("cpu")
    return counters.device


@opaque
def _packed_tensors(key: str, form: str, counters: Tensor, fields: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
    plan = plan_of(SPECS[key], form)
    all_bags = [Bags(*each) for each in fields]
    device = packing_device(counters, [bags.values for bags in all_bags])
    for feature, bags in zip(plan.features, all_bags, strict=True):
        check_bags(feature.name, feature.pooling, bags, device)
    ids = []
    weights = []
    for part in plan.groups:
        own = [all_bags[i] for i in part.entries]
        ids.append(_packed_ids(part, own))
        weights.append(joined_weights(part, [bags.weights for bags in own if bags.weights is not None], device))
    return ids, weights


def header_of(part: GroupPlan, own: Sequence[Bags]) -> list[int]:
    sizes = [
        FeatureSizes(
            values=bags.values.numel(),
            offsets=0 if bags.offsets is None else bags.offsets.shape[0],
            weights=0 if bags.weights is None else bags.weights.shape[0],
            outputs=math.prod(bags.output_shape(feature.pooling is Pooling.NONE)),
        )
        for bags, feature in zip(own, part.features, strict=True)
    ]
    return checked_header(part, sizes)


def _packed_ids(part: GroupPlan, own: Sequence[Bags]) -> Tensor:
    header = header_of(part, own)
    values = [bags.values if bags.values.dim() == 1 else bags.values.flatten() for bags in own]
    offsets = [bags.offsets for bags in own if bags.offsets is not None]
    if is_plain_eager():
        return ops.join(header, values + offsets)[0]
    if vmap_and_grad_levels() is None:
        return ops.pack(header, values + offsets)[0]
    # torch's own vmap rule is much quicker than the operator's, which is in Python.
    with outside_transforms():
        start = ops.header_on(values[0].device, header)
    return torch.cat([start, *values, *offsets])


def checked_header(part: GroupPlan, sizes: Sequence[FeatureSizes]) -> list[int]:
    header = write_header(sizes)
    ends = header[-HEADER_WIDTH:]
    check_count(part.features[0].name, ends[OFFSETS], "ids and offsets")
    check_count(part.features[0].name, ends[OUTPUTS], "bags")
    return header


def joined_weights(part: GroupPlan, weights: Sequence[Tensor], device: torch.device) -> Tensor:
    dtype = part.group.layout.rows.compute_dtype
    spare = torch.zeros(SPARE_WEIGHTS if weights else 0, dtype=dtype, device=device)
    return torch.cat([*(each.to(dtype) for each in weights), spare]) if weights else spare


def output_shapes(plan: CallPlan, ids: Packed) -> Sequence[tuple[int, ...]]:
    """Of each entry's activation, less its width."""
    if not plan.is_matrix:
        return ids._shapes if len(ids._shapes) == len(plan.entries) else [ids._shapes[0]] * len(plan.entries)
    bags, _, *length = ids._ids[0].shape
    if not plan.has_unpooled:
        return [(bags,)] * len(plan.entries)
    return [(bags, *length) if feature.pooling is Pooling.NONE else (bags,) for feature in plan.features]


def unpack(key: str, packed: Packed) -> list[FeatureIds]:
    """Ids that mean the same as `packed`, one for each entry."""
    fields = _unpacked_tensors(key, packed._form, packed._shapes, packed._counts, packed._ids, packed._weights)
    return [Jagged(*each) if len(each) > 1 else each[0] for each in fields]


@opaque
def _unpacked_tensors(key: str, *fields: Any) -> list[list[Tensor]]:
    packed = Packed(*fields)
    plan = plan_of(SPECS[key], packed._form)
    if plan.is_matrix:
        return [[column] for column in packed._ids[0].unbind(1)]
    shapes = output_shapes(plan, packed)
    found = {}
    for part, ids, weights in zip(plan.groups, packed._ids, packed._weights, strict=True):
        counts = [packed._counts[i] for i in part.entries]
        sizes = [FeatureSizes(count, offsets, count if weighted else 0, 0) for count, offsets, weighted in counts]
        starts = feature_starts(write_header(sizes))
        for i, size, start in zip(part.entries, sizes, starts, strict=True):
            values = ids.narrow(0, start.values, size.values)
            if size.offsets > 0:
                found[i] = [values, ids.narrow(0, start.offsets, size.offsets)]
                found[i] += [weights.narrow(0, start.weights, size.weights)] if packed._counts[i][2] else []
            elif plan.features[i].pooling is Pooling.NONE:
                found[i] = [values.view(shapes[i])]
            else:
                found[i] = [values.view(shapes[i][0], size.values // max(shapes[i][0], 1))]
    return [found[i] for i in range(len(plan.entries))]
