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
from pure_embed_kernels.private_torch.modes import is_compiling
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

    The number becomes the greater of itself and a zero that is read from a tensor, which vmap does not allow. If the
    number itself were read, torch would equate it with the batch size of another input, and then assert that it is
    at least two.
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value  # This imports the compiler.

    bags = offsets.shape[0] - 1
    if has_static_value(bags):
        return offsets
    hidden_bags = torch.sym_max(offsets.new_zeros(()).item(), bags)
    return offsets[torch.arange(hidden_bags + 1, device=offsets.device)]


def pack_features(spec_key: str, plan_key: str, counters: Tensor, given: Sequence[FeatureIds]) -> Packed:
    """Packs `given`, which has the ids of each entry of the plan. `counters` shows the device of the tables."""
    all_bags = [bags_of(ids, ignore) for ids, ignore in zip(given, _ignore_weights(spec_key, plan_key), strict=True)]
    ids, weights = _packed_tensors(spec_key, plan_key, counters, [tuple(bags) for bags in all_bags])
    unpooled = _unpooled(spec_key, plan_key)
    shapes = []
    counts = []
    for bags, keeps_rows in zip(all_bags, unpooled, strict=True):
        shapes.append(bags.output_shape(keeps_rows))
        offsets = 0 if bags.offsets is None else bags.offsets.shape[0]
        counts.append((bags.values.numel(), offsets, bags.weights is not None))
    # Sizes are inputs of a compiled step, and one is cheaper than many.
    if not is_compiling() and not any(unpooled) and all(shape == shapes[0] for shape in shapes):
        shapes = shapes[:1]
    return Packed(plan_key, tuple(shapes), tuple(counts), tuple(ids), tuple(weights))


@static
def _ignore_weights(spec_key: str, plan_key: str) -> tuple[bool, ...]:
    return plan_of(SPECS[spec_key], plan_key).ignore_weights


@static
def _unpooled(spec_key: str, plan_key: str) -> tuple[bool, ...]:
    return tuple(feature.pooling is Pooling.NONE for feature in plan_of(SPECS[spec_key], plan_key).features)


def packing_device(counters: Tensor, values: Sequence[object]) -> torch.device:
    """Returns the tables' device, or the CPU if all ids are there, as a data loader's workers pack on the CPU."""
    if not counters.is_cpu and all(getattr(tensor, "is_cpu", False) for tensor in values):
        return torch.device("cpu")
    return counters.device


@opaque
def _packed_tensors(
    spec_key: str, plan_key: str, counters: Tensor, fields: Sequence[Any]
) -> tuple[list[Tensor], list[Tensor]]:
    plan = plan_of(SPECS[spec_key], plan_key)
    all_bags = [Bags(*bag_fields) for bag_fields in fields]
    device = packing_device(counters, [bags.values for bags in all_bags])
    for feature, bags in zip(plan.features, all_bags, strict=True):
        check_bags(feature.name, feature.pooling, bags, device)
    ids = []
    weights = []
    for group_plan in plan.groups:
        group_bags = [all_bags[i] for i in group_plan.entries]
        ids.append(_packed_ids(group_plan, group_bags))
        weights.append(
            joined_weights(group_plan, [bags.weights for bags in group_bags if bags.weights is not None], device)
        )
    return ids, weights


def header_of(group_plan: GroupPlan, group_bags: Sequence[Bags]) -> list[int]:
    sizes = [
        FeatureSizes(
            values=bags.values.numel(),
            offsets=0 if bags.offsets is None else bags.offsets.shape[0],
            weights=0 if bags.weights is None else bags.weights.shape[0],
            outputs=math.prod(bags.output_shape(feature.pooling is Pooling.NONE)),
        )
        for bags, feature in zip(group_bags, group_plan.features, strict=True)
    ]
    return checked_header(group_plan, sizes)


def _packed_ids(group_plan: GroupPlan, group_bags: Sequence[Bags]) -> Tensor:
    header = header_of(group_plan, group_bags)
    values = [bags.values if bags.values.dim() == 1 else bags.values.flatten() for bags in group_bags]
    offsets = [bags.offsets for bags in group_bags if bags.offsets is not None]
    if is_plain_eager():
        return ops.join(header, values + offsets)[0]
    if vmap_and_grad_levels() is None:
        return ops.pack(header, values + offsets)[0]
    # torch's own vmap rule is much quicker than the operator's, which is in Python.
    with outside_transforms():
        start = ops.header_on(values[0].device, header)
    return torch.cat([start, *values, *offsets])


def checked_header(group_plan: GroupPlan, sizes: Sequence[FeatureSizes]) -> list[int]:
    header = write_header(sizes)
    ends = header[-HEADER_WIDTH:]
    check_count(group_plan.features[0].name, ends[OFFSETS], "ids and offsets")
    check_count(group_plan.features[0].name, ends[OUTPUTS], "bags")
    return header


def joined_weights(group_plan: GroupPlan, weights: Sequence[Tensor], device: torch.device) -> Tensor:
    dtype = group_plan.group.layout.rows.compute_dtype
    spare = torch.zeros(SPARE_WEIGHTS if weights else 0, dtype=dtype, device=device)
    return torch.cat([*(tensor.to(dtype) for tensor in weights), spare]) if weights else spare


def output_shapes(plan: CallPlan, ids: Packed) -> Sequence[tuple[int, ...]]:
    """Returns the shape of each entry's activation, without its last axis."""
    if not plan.is_matrix:
        return ids._shapes if len(ids._shapes) == len(plan.entries) else [ids._shapes[0]] * len(plan.entries)
    bags, _, *length = ids._ids[0].shape
    if not plan.has_unpooled:
        return [(bags,)] * len(plan.entries)
    return [(bags, *length) if feature.pooling is Pooling.NONE else (bags,) for feature in plan.features]


def unpack(spec_key: str, packed: Packed) -> list[FeatureIds]:
    """Returns ids that mean the same as `packed`, one for each entry."""
    fields = _unpacked_tensors(spec_key, packed._form, packed._shapes, packed._counts, packed._ids, packed._weights)
    return [Jagged(*tensors) if len(tensors) > 1 else tensors[0] for tensors in fields]


@opaque
def _unpacked_tensors(spec_key: str, *fields: Any) -> list[list[Tensor]]:
    packed = Packed(*fields)
    plan = plan_of(SPECS[spec_key], packed._form)
    if plan.is_matrix:
        return [[column] for column in packed._ids[0].unbind(1)]
    shapes = output_shapes(plan, packed)
    found = {}
    for group_plan, ids, weights in zip(plan.groups, packed._ids, packed._weights, strict=True):
        counts = [packed._counts[i] for i in group_plan.entries]
        sizes = [FeatureSizes(count, offsets, count if weighted else 0, 0) for count, offsets, weighted in counts]
        starts = feature_starts(write_header(sizes))
        for i, size, start in zip(group_plan.entries, sizes, starts, strict=True):
            values = ids.narrow(0, start.values, size.values)
            if size.offsets > 0:
                found[i] = [values, ids.narrow(0, start.offsets, size.offsets)]
                _, _, has_weights = packed._counts[i]
                if has_weights:
                    found[i].append(weights.narrow(0, start.weights, size.weights))
            elif plan.features[i].pooling is Pooling.NONE:
                found[i] = [values.view(shapes[i])]
            else:
                found[i] = [values.view(shapes[i][0], size.values // max(shapes[i][0], 1))]
    return [found[i] for i in range(len(plan.entries))]
