"""Sorts a call's ids by row and finds the runs, counting bad ids and offsets on the way."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..call.counters import BAD_IDS, BAD_OFFSETS, WORST_ID
from ..call.descriptors import descriptors_of
from ..call.members import member_stride
from ..call.operands import Operands
from ..call.rows import FROZEN
from . import packed
from .launch import bag_tile, launch
from .packed import COUNTER, FIRST_ROW, HEADER_WIDTH, OFFSETS, OUTPUTS, TABLE, VALUES, described

_BAD_IDS, _WORST_ID, _BAD_OFFSETS = (tl.constexpr(c) for c in (BAD_IDS, WORST_ID, BAD_OFFSETS))
_IDS_PER_PROGRAM, _OFFSETS_PER_PROGRAM = 128, 1024


class Sorted(NamedTuple):
    """Each has a first axis of size 1 where members share their ids, or else one entry for each member."""

    keys: Tensor  # rows in ascending order; positions that count for nothing have the row past the last
    order: Tensor  # the position that each key came from
    starts: Tensor  # where each run of equal keys starts, then the number of keys
    bag_at: Tensor  # by position
    weight_at: Tensor  # by position; empty if no feature has weights
    bag_scale: Tensor
    bag_feature: Tensor


@triton.jit
def _members_of(sort: tl.tensor, sorts: tl.tensor, members: tl.tensor) -> Any:
    return sort, tl.where(sorts == members, sort + 1, members.to(tl.int64))


@triton.jit(do_not_specialize=[*packed.VARYING, "sorts", "counters_stride"])
def _keys_kernel(
    ids_ptr: tl.tensor,
    ids_stride: tl.tensor,
    length: tl.tensor,
    weights_ptr: tl.tensor,
    weights_stride: tl.tensor,
    weights_length: tl.tensor,
    descriptors_ptr: tl.tensor,
    features: tl.tensor,
    bags: tl.tensor,
    counters_ptr: tl.tensor,
    counters_stride: tl.tensor,
    sorts: tl.tensor,
    members: tl.tensor,
    trained_ptr: tl.tensor,
    tables: tl.tensor,
    keys_ptr: tl.tensor,
    bag_at_ptr: tl.tensor,
    weight_at_ptr: tl.tensor,
    bag_scale_ptr: tl.tensor,
    bag_feature_ptr: tl.tensor,
    BAGS: tl.constexpr,
    IDS: tl.constexpr,
    WEIGHTED: tl.constexpr,
) -> None:
    tiles = tl.cdiv(bags, BAGS)
    sort = (tl.program_id(0) // tiles).to(tl.int64)
    bag = (tl.program_id(0) % tiles * BAGS + tl.arange(0, BAGS))[:, None]
    ids_ptr += sort * ids_stride
    weights_ptr += sort * weights_stride
    feature = packed.owner(ids_ptr, features, OUTPUTS, bag)
    trained = tl.load(trained_ptr + sort * tables + described(descriptors_ptr, feature, TABLE)) != 0
    low, high = packed.bag_range(ids_ptr, length, descriptors_ptr, feature, bag, (bag < bags) & trained)
    first_row = described(descriptors_ptr, feature, FIRST_ROW)

    count, bad_count = tl.zeros([BAGS, IDS], tl.int32), tl.zeros([BAGS, IDS], tl.int32)
    worst = tl.full([BAGS, IDS], -(2**63), tl.int64)
    longest, done = tl.max(high - low), 0
    while done < longest:
        at = low + done + tl.arange(0, IDS)[None, :]
        value, usable, bad = packed.read_ids(ids_ptr, descriptors_ptr, feature, at, high)
        tl.store(keys_ptr + sort * length + at, (first_row + value).to(keys_ptr.dtype.element_ty), mask=usable)
        tl.store(bag_at_ptr + sort * length + at, bag, mask=usable)
        if WEIGHTED:
            weight = packed.read_weights(ids_ptr, weights_ptr, weights_length, feature, at, usable)
            tl.store(weight_at_ptr + sort * length + at, weight, mask=usable)
        count += usable.to(tl.int32)
        bad_count += bad.to(tl.int32)
        worst = tl.where(bad, tl.maximum(worst, value), worst)
        done += IDS

    size = tl.sum(count, 1, keep_dims=True).to(bag_scale_ptr.dtype.element_ty)
    tl.store(bag_scale_ptr + sort * bags + bag, 1 / packed.divisor(descriptors_ptr, feature, size), mask=bag < bags)
    tl.store(bag_feature_ptr + sort * bags + bag, feature, mask=bag < bags)
    if tl.max(bad_count) > 0:
        bad_ids, worst_id = tl.sum(bad_count, 1, keep_dims=True).to(tl.int64), tl.max(worst, 1, keep_dims=True)
        member, last = _members_of(sort, sorts, members)
        while member < last:
            faults_ptr = counters_ptr + member * counters_stride + described(descriptors_ptr, feature, COUNTER)
            tl.atomic_add(faults_ptr + _BAD_IDS, bad_ids, mask=bad_ids > 0)
            tl.atomic_max(faults_ptr + _WORST_ID, worst_id, mask=bad_ids > 0)
            member += 1


@triton.jit(do_not_specialize=[*packed.VARYING, "sorts", "counters_stride"])
def _offsets_kernel(
    ids_ptr: tl.tensor,
    ids_stride: tl.tensor,
    length: tl.tensor,
    descriptors_ptr: tl.tensor,
    features: tl.tensor,
    counters_ptr: tl.tensor,
    counters_stride: tl.tensor,
    sorts: tl.tensor,
    members: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    tiles = tl.cdiv(length, BLOCK)
    sort = (tl.program_id(0) // tiles).to(tl.int64)
    ids_ptr += sort * ids_stride
    first = tl.maximum(tl.load(ids_ptr + OFFSETS), 1) + tl.program_id(0) % tiles * BLOCK
    end = tl.minimum(tl.load(ids_ptr + features * HEADER_WIDTH + OFFSETS), length)
    if (first > 0) & (first < end):
        at = first + tl.arange(0, BLOCK)
        feature = packed.owner(ids_ptr, features, OFFSETS, at)
        offset, previous = (
            tl.load(ids_ptr + at, mask=at < end, other=0),
            tl.load(ids_ptr + at - 1, mask=at < end, other=0),
        )
        is_first = at == packed.part(ids_ptr, feature, OFFSETS)[0]
        count = packed.part(ids_ptr, feature, VALUES)[1]
        bad = (at < end) & (tl.where(is_first, offset != 0, offset < previous) | (offset > count))
        member, last = _members_of(sort, sorts, members)
        while member < last:
            faults_ptr = counters_ptr + member * counters_stride + described(descriptors_ptr, feature, COUNTER)
            tl.atomic_add(faults_ptr + _BAD_OFFSETS, bad.to(tl.int64), mask=bad)
            member += 1


def sort_ids(call: Operands, members: tuple[int, ...], bags: int, counters: Tensor) -> Sorted:
    group, ids, weights = call.group, call.ids, call.weights
    count, length, device = math.prod(members), ids.shape[-1], ids.device
    sorts = count if members and (len(ids) > 1 or len(weights) > 1) else 1
    key_dtype = torch.int32 if group.total_rows < 2**31 else torch.int64
    keys = ids.new_full((sorts, length), group.total_rows, dtype=key_dtype)
    bag_at, bag_feature = (ids.new_empty((sorts, size), dtype=torch.int32) for size in (length, bags))
    weight_at, bag_scale = (weights.new_empty((sorts, size)) for size in (length if weights.shape[-1] else 0, bags))
    tile = bag_tile(_IDS_PER_PROGRAM, bags, length)
    trained = (call.hyper[..., FROZEN] == 0).view(-1, len(group.tables))
    trained = (trained.any(0, keepdim=True) if len(trained) > sorts else trained.expand(sorts, -1)).contiguous()
    counting = (counters, counters.shape[-1], sorts, count)
    launch(
        *(_keys_kernel, sorts * triton.cdiv(bags, tile["BAGS"]), device, 1),
        *packed.id_arguments(call, members, bags),
        *(*counting, trained, len(group.tables), keys, bag_at, weight_at, bag_scale, bag_feature),
        **tile,
        WEIGHTED=weights.shape[-1] > 0,
    )
    launch(
        *(_offsets_kernel, sorts * triton.cdiv(length, _OFFSETS_PER_PROGRAM), device, 1024),
        *(ids, member_stride(ids, members), length, descriptors_of(group, device), len(group.features), *counting),
        BLOCK=_OFFSETS_PER_PROGRAM,
    )
    keys, order = keys.sort(stable=True)
    # The number of runs stays on the device. There are no more of them than ids, or than rows.
    run_at = (keys != torch.cat([keys[:, :1], keys[:, :-1]], -1)).cumsum(-1, dtype=torch.int32)
    runs = torch.arange(min(length, group.total_rows) + 1, dtype=torch.int32, device=device)
    starts = torch.searchsorted(run_at, runs.expand(sorts, -1).contiguous(), out_int32=True)
    return Sorted(keys, order, starts, bag_at, weight_at, bag_scale, bag_feature)
