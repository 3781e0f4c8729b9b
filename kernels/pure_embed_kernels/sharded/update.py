"""The update of sharded tables: gradients travel to the shards, which update as one process would on all batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .. import collectives
from ..call.backend import PreparedUpdate
from ..call.capacity import read_fill
from ..call.counters import BAD_IDS, WORST_ID
from ..call.key_index import Shortage, TableFull
from ..call.layout import Group, Pooling, Spread
from ..call.operands import Operands, feature_gradients
from ..call.row_format import FROZEN, RowFormat
from ..call.undo_log import History
from ..memory.allocation import recycled
from ..memory.streams import device_constant
from . import pool_by_id
from .columns import AcrossColumns, prepare_locally
from .errors import NONE_SKIPPED, fault_code, raise_everywhere
from .handshake import Purpose
from .lookup import fetch, table_of_answers
from .routing import Routes, is_split
from .send_ids import RoutedIds, local_call, ranks_of, route_ids
from .send_rows import Address, at_the_shard, carry


def prepare(
    calls: Sequence[Operands], grads: Sequence[Sequence[Tensor]], where: Tensor | None, new_counters: Tensor
) -> list[PreparedUpdate]:
    """Does all the communication, and writes nothing but `new_counters`."""
    all_routed = route_ids(calls, Purpose.UPDATE, where is None or bool(where))
    rows_for_maxima = _rows_for_maxima(calls, all_routed)
    outgoing: dict[Address, Tensor] = {}
    for call_index, (call, routed) in enumerate(zip(calls, all_routed, strict=True)):
        _count_skipped(call, routed, new_counters)
        outgoing |= _gradients_of_answers(
            call, call_index, routed.routes, grads[call_index], rows_for_maxima.get(call_index)
        )
    arrived = carry(calls, outgoing, at_the_shard(calls, all_routed))

    updates: list[PreparedUpdate] = []
    error = None
    for call_index, (call, routed) in enumerate(zip(calls, all_routed, strict=True)):
        local_grads = [arrived[Address(call_index, *source)].contiguous() for source in routed.sources]
        try:
            local = local_call(call, routed, updating=True)
            updates.append(ShardedUpdate(call.group, local, local_grads, where, new_counters))
        except ValueError as failure:
            if not call.group.keying:
                raise
            error = error or failure
    if any(call.group.keying for call in calls):
        agree_on_capacity(calls, error)
    return updates


def _rows_for_maxima(calls: Sequence[Operands], all_routed: Sequence[RoutedIds]) -> dict[int, Tensor]:
    """Returns the table of answers of each call with max pooling on a table that is split by rows.

    Which id won such a maximum shows only in the rows themselves.
    """
    chosen = [call_index for call_index, call in enumerate(calls) if _has_split_maxima(call.group)]
    if not chosen:
        return {}
    arrived = fetch([calls[i] for i in chosen], [all_routed[i] for i in chosen], updating=True)
    return {i: table_of_answers(calls[i], index, all_routed[i].routes, arrived) for index, i in enumerate(chosen)}


def _has_split_maxima(group: Group) -> bool:
    return any(feature.pooling is Pooling.MAX and is_split(group, feature) for feature in group.features)


def _count_skipped(call: Operands, routed: RoutedIds, counters: Tensor) -> None:
    """Counts the bad ids that all ranks skipped. An update does not read a frozen table's ids, so it skips none."""
    if not routed.skipped[:, 0].any():
        return
    device = counters.device
    counters_and_tables = [(feature.counter, feature.table) for feature in call.group.features]
    starts, tables = device_constant(counters_and_tables, device).unbind(-1)
    trains = call.hyper[tables, FROZEN].unsqueeze(-1) == 0
    skipped = torch.where(trains, device_constant(routed.skipped, device), device_constant(NONE_SKIPPED, device))
    counts, worst = skipped.unbind(-1)
    counters.index_add_(0, starts + BAD_IDS, counts)
    counters.scatter_reduce_(0, starts + WORST_ID, worst, "amax")


def _gradients_of_answers(
    call: Operands, call_index: int, routes: Routes, grads: Sequence[Tensor], rows: Tensor | None
) -> dict[Address, Tensor]:
    group = call.group
    assert group.sharding is not None
    by_id = _summed_by_id(call, routes, grads, rows)
    by_feature = feature_gradients(group, grads)
    found = {}
    for feature, messages in enumerate(routes.messages):
        grad = by_feature[feature] / routes.divisors[feature] if feature in routes.divisors else by_feature[feature]
        for rank in messages:
            share = by_id.get((feature, rank), grad)
            if group.sharding.spread is Spread.COLUMNS:
                columns = group.sharding.columns(group.rows.dim, rank)
                share = share[:, columns.start : columns.stop]
            found[Address(call_index, feature, rank)] = share
    return found


def _summed_by_id(
    call: Operands, routes: Routes, grads: Sequence[Tensor], rows: Tensor | None
) -> Mapping[tuple[int, int], Tensor]:
    """Returns the summed gradients of the features that travelled by id, by feature and rank."""
    if routes.by_id is None:
        return {}
    spans = {}
    end = 0
    for i in routes.by_id.features:
        for index, (rank, message) in enumerate(routes.messages[i].items()):
            if index == 0 or is_split(call.group, call.group.features[i]):  # or else all ranks get the same ids
                end += message.outputs
            spans[i, rank] = slice(end - message.outputs, end)
    if rows is None:
        rows = recycled((end, call.group.rows.dim), grads[0].dtype, grads[0].device)
    sums = pool_by_id.summed(rows, call, routes.by_id, grads)
    return {address: sums[span] for address, span in spans.items()}


def agree_on_capacity(calls: Sequence[Operands], error: ValueError | None) -> None:
    """Raises on all ranks if a keyed table is full on one. Then each grows its shards, and they try again."""
    ranks, device = ranks_of(calls), calls[0].counters.device
    keyed = [call for call in calls if call.group.keying]
    names = [table.name for call in keyed for table in call.group.tables]
    shortages = error.shortages if isinstance(error, TableFull) else {}
    codes = [0] * ranks.size
    codes[ranks.rank] = fault_code(error)
    flags = device_constant([*codes, *(name in shortages for name in names)], device)
    all_flags = collectives.all_reduce(flags, "max", ranks.process_group).tolist()
    if not any(all_flags):
        return
    full = [name for name, flag in zip(names, all_flags[ranks.size :], strict=True) if flag]
    in_order = [capacity for call in keyed for capacity in read_fill(call.group.held, call.counters).capacities]
    capacities = dict(zip(names, in_order, strict=True))
    try:
        raise_everywhere(all_flags[: ranks.size], error, ranks, device)
    except ValueError as shared:
        if not full:
            raise
        of_all_ranks = {name: shortages.get(name, Shortage(capacities[name], 0)) for name in full}
        raise TableFull(str(shared), of_all_ranks) from None


class ShardedUpdate:
    """One group's update of this rank's shards, if it has any."""

    def __init__(
        self, group: Group, local: Operands | None, grads: Sequence[Tensor], where: Tensor | None, new_counters: Tensor
    ) -> None:
        self.group = group
        self.length = local.ids.shape[-1] if local else 0
        self.local = _prepare(local, grads, where, new_counters) if local else None

    def write(self, buffers: Sequence[Tensor], history: History | None) -> None:
        if self.local:
            self.local.write(buffers, history)

    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        """Puts this rank's share of the squared norm in the first position, for `add_up`."""
        sharding = self.group.sharding
        assert sharding is not None
        if self.local and (sharding.spread is not Spread.REPLICATED or sharding.ranks.rank == 0):
            squares = sums.new_zeros(self.length, 1)
            local_summary = dataclasses.replace(summary, dim=self.group.held.rows.dim)
            self.local.sum_rows(local_summary, rows.new_empty(self.length), squares)
            sums[0] = squares.sum(dtype=torch.float64)


def add_up(all_sums: Sequence[Tensor], process_group: str) -> None:
    """Replaces each group's share of the squared norm by that of all ranks."""
    shares = torch.stack([sums[..., 0, :].double() for sums in all_sums])
    for sums, total in zip(all_sums, collectives.all_reduce(shares, "sum", process_group), strict=True):
        sums[..., 0, :] = total


def _prepare(local: Operands, grads: Sequence[Tensor], where: Tensor | None, new_counters: Tensor) -> PreparedUpdate:
    rule = local.group.rows.rule
    assert rule is not None
    # The senders have counted the bad ids, so a shard counts them in a copy. No key is bad, but new ones are counted.
    counters = new_counters if local.group.keying else new_counters.clone()
    if local.group.column_shard and (rule.reduces or rule.uses("noise")):
        return AcrossColumns(local, grads, where, counters)
    return prepare_locally(local, grads, where, counters)
