"""Sends ids to their shards, and makes a local call of what arrives.

Ranks first tell each other the sizes that follow, and whether their ids are sound. So a fault on one rank raises on
all of them, before anything is written, and none is left waiting.
"""

from __future__ import annotations

import dataclasses
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from .. import collectives
from ..call.checks import check_size
from ..call.counters import BAD_OFFSETS
from ..call.header import (
    HEADER_WIDTH,
    OUTPUTS,
    WEIGHTS,
    FeatureParts,
    FeatureSizes,
    read_header,
    split_by_header,
    write_header,
)
from ..call.layout import Group, Pooling, kept_with_group
from ..call.operands import Operands
from ..call.sharding import RowPart, Spread
from ..memory import device_constant, joined_flat
from ..reference.locate import locate, raise_faults
from .routing import Route, destinations, is_split, routes, travels_by_id

_SIGNATURE, _FAULT, _WHERE, _WEIGHTED, _NOTICE_WORDS = range(5)
_FEATURE_WORDS = HEADER_WIDTH + 2  # the sizes, then the count of skipped ids and the worst
# A fixed size lets ranks that name different features find that out. Messages of unequal size would abort gloo.
_NOTICE_BLOCK = 512
_MESSAGE_BYTES = 2048
_ERRORS = (None, IndexError, ValueError)
_LOWEST = torch.iinfo(torch.int64).min


class Delivery(NamedTuple):
    routes: list[Route]
    local: Operands | None  # None if this rank holds none of the tables
    entries: list[tuple[int, int, int]]  # for each feature of `local`: the rank it came from, the feature, its outputs
    skipped: Tensor  # [features, 2], over all ranks


@kept_with_group
def _signature(group: Group, updating: bool) -> int:
    return zlib.crc32(ascii((group.features, group.tables, group.rows.dim, updating)).encode())


@kept_with_group
def _local_group(group: Group, updating: bool) -> tuple[Group | None, list[tuple[int, int]]]:
    """With a feature for each feature and rank that sends it here. An update needs them in order of table."""
    sharding = group.sharding
    assert sharding is not None
    mine = [i for i, ranks in enumerate(destinations(group, updating)) if sharding.ranks.own in ranks]
    senders = (
        range(sharding.ranks.size) if updating or sharding.spread is not Spread.REPLICATED else [sharding.ranks.own]
    )
    entries = [(rank, i) for i in mine for rank in senders] if updating else [(r, i) for r in senders for i in mine]
    features = []
    for feature in (group.features[i] for _, i in entries):
        if is_split(group, feature):
            feature = feature._replace(pooling=Pooling.NONE if travels_by_id(feature) else Pooling.SUM, padding_id=None)
        features.append(feature)
    first_column = sharding.columns(group.rows.dim, sharding.ranks.own).start
    part = (
        RowPart(sharding.ranks.process_group, first_column, group.rows.dim)
        if sharding.spread is Spread.COLUMNS
        else None
    )
    # The senders have checked the ids.
    tables = tuple(table._replace(skip_bad_ids=True) for table in group.held.tables)
    return Group(group.held.rows, group.hyper_count, tables, tuple(features), part=part) if features else None, entries


def _look_sound(group: Group, parts: list[FeatureParts]) -> bool:
    """A quick test, which may also fail for sound ids with odd padding."""
    zero = parts[0].values.new_zeros(())
    facts: list[Tensor] = []
    for values, offsets, _, _ in parts:
        facts += values.aminmax() if len(values) else (zero, zero - 1)
        facts += (
            (offsets[0], offsets[-1], offsets.diff().min() if len(offsets) > 1 else zero)
            if len(offsets)
            else [zero] * 3
        )
    for feature, own, found in zip(group.features, parts, torch.stack(facts).view(-1, 5).tolist(), strict=True):
        (low, high, first, last, shortest), rows = found, group.tables[feature.table].rows
        if low < -(feature.padding_id == -1) or high >= rows + (feature.padding_id == rows):
            return False
        if first or shortest < 0 or last > len(own.values):
            return False
    return True


def _examined(call: Operands, parts: list[FeatureParts]) -> tuple[Exception | None, list[list[int]]]:
    """What is wrong with this rank's ids, and each feature's count of skipped ids with the worst of them."""
    nothing = [[0, _LOWEST]] * len(parts)
    if _look_sound(call.group, parts):
        return None, nothing
    try:
        raise_faults(call.group, call.ids.unsqueeze(0))
    except (IndexError, ValueError) as error:
        return error, nothing
    return None, locate(call.group, call.ids.unsqueeze(0)).faults[0, :, :BAD_OFFSETS].tolist()


def _agree(call: Operands, notices: Tensor, error: Exception | None, updating: bool) -> None:
    sharding, heads = call.group.sharding, notices[:, :_NOTICE_WORDS].T.tolist()
    assert sharding is not None
    if len(set(heads[_SIGNATURE])) > 1:
        names = ", ".join(repr(feature.name) for feature in call.group.features)
        kind = "an update" if updating else "a lookup"
        raise ValueError(
            f"The ranks made different calls: rank {sharding.ranks.own} made {kind} of "
            f"{names}. All must name the same features; one with nothing to send passes empty ids."
        )
    if any(heads[_FAULT]):
        rank = next(rank for rank, fault in enumerate(heads[_FAULT]) if fault)
        text = str(error).encode()[:_MESSAGE_BYTES] if rank == sharding.ranks.own else b""
        words = call.ids.new_tensor(list(text.ljust(_MESSAGE_BYTES, b"\0")))
        message = (
            bytes(collectives.all_reduce(words, "sum", sharding.ranks.process_group).tolist())
            .rstrip(b"\0")
            .decode(errors="replace")
        )
        raise _ERRORS[heads[_FAULT][rank]](f"On rank {rank}: {message}")  # type: ignore[misc]
    if len(set(heads[_WHERE])) > 1:
        raise ValueError(f"`where` must be the same on every rank, but by rank it is {list(map(bool, heads[_WHERE]))}.")


def deliver(call: Operands, updating: bool, where: bool = True) -> Delivery:
    check_size(call)
    group, sharding = call.group, call.group.sharding
    parts = split_by_header(read_header(call.ids, len(group.features)), call.ids, call.weights)
    assert sharding is not None
    error, skipped = _examined(call, parts)
    planned, ranks = [] if error else routes(call, parts, updating), range(sharding.ranks.size)

    head = [_signature(group, updating), _ERRORS.index(type(error) if error else None), where, len(call.weights) > 0]
    size = -(-(_NOTICE_WORDS + _FEATURE_WORDS * len(parts)) // _NOTICE_BLOCK) * _NOTICE_BLOCK
    notices = torch.zeros(len(ranks), size, dtype=torch.int64, device="cpu")
    for rank in ranks:
        words = list(head)
        for route, its_skipped in zip(planned, skipped, strict=False):
            bags = route.messages.get(rank)
            words += bags.sizes if bags else [0] * HEADER_WIDTH
            words += its_skipped
        notices[rank, : len(words)] = torch.tensor(words, device="cpu")
    equal = [size] * len(ranks)
    notices = (
        collectives.all_to_all(notices.view(-1).to(call.ids.device), equal, equal, sharding.ranks.process_group)
        .view(-1, size)
        .cpu()
    )
    _agree(call, notices, error, updating)
    told = notices[:, _NOTICE_WORDS:][:, : _FEATURE_WORDS * len(parts)].view(len(ranks), -1, _FEATURE_WORDS)

    outgoing = [[route.messages[rank] for route in planned if rank in route.messages] for rank in ranks]
    id_sizes, weight_sizes = told[..., :WEIGHTS].flatten(1), told[..., WEIGHTS]
    pieces = [[each for bags in messages for each in bags[:2]] for messages in outgoing]
    ids = collectives.exchange(pieces, id_sizes.sum(1).tolist(), call.ids, sharding.ranks.process_group)
    weights = call.weights
    if notices[:, _WEIGHTED].any():
        pieces = [[bags.weights for bags in messages] for messages in outgoing]
        weights = collectives.exchange(pieces, weight_sizes.sum(1).tolist(), weights, sharding.ranks.process_group)

    local_group, order = _local_group(group, updating)
    outputs = told[..., OUTPUTS].tolist()
    entries, local = [(rank, i, outputs[rank][i]) for rank, i in order], None
    if local_group:
        arrived, factors = ids.split(id_sizes.flatten().tolist()), weights.split(weight_sizes.flatten().tolist())
        at = [rank * len(parts) + i for rank, i in order]
        sizes = [FeatureSizes(*each) for each in told.flatten(0, 1)[at, :HEADER_WIDTH].tolist()]
        header = device_constant(write_header(sizes), ids.device)
        packed = [header, *(arrived[2 * i] for i in at), *(arrived[2 * i + 1] for i in at)]
        local = dataclasses.replace(
            call,
            group=local_group,
            ids=joined_flat(packed, sum(map(len, packed)), ids.dtype),
            weights=torch.cat([factors[i] for i in at]),
        )
    return Delivery(planned, local, entries, torch.stack([told[..., -2].sum(0), told[..., -1].amax(0)], -1))
