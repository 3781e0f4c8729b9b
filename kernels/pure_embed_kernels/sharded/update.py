"""Ids and gradients travel to the shards, which update as one process would on the joined batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import collectives
from ..back_ends import device_backend
from ..call.backend import Edit, PreparedUpdate
from ..call.counters import BAD_IDS, WORST_ID
from ..call.descriptors import FIRST_ROW, feature_descriptors
from ..call.header import HEADER_WIDTH, VALUES
from ..call.layout import Pooling
from ..call.operands import Operands
from ..call.rows import RowFormat, summary
from ..call.sharding import Spread
from ..call.undo import LateCount, UndoLog
from ..reference import step
from ..reference.locate import Located
from .delivery import deliver
from .lookup import by_position, fetch, located, peaks, reads_whole_rows
from .routing import Route, is_split


def _outgoing(call: Operands, route: Route, grad: Tensor, answers: dict[int, Tensor] | None) -> dict[int, Tensor]:
    """The gradient of the rows that each rank would answer a lookup with."""
    sharding, split = call.group.sharding, route.split
    assert sharding is not None
    if split is None:
        spans = {rank: sharding.columns(grad.shape[1], rank) for rank in route.messages}
        return {rank: grad[:, span.start : span.stop] for rank, span in spans.items()}
    if route.feature.pooling is Pooling.NONE:
        return {rank: grad[positions] for rank, positions in enumerate(split.positions)}
    if route.feature.pooling is not Pooling.MAX:
        return dict.fromkeys(route.messages, grad if split.divisor is None else grad / split.divisor)
    assert answers is not None
    positions, rows = by_position(route, answers)
    peak, index = peaks(route, positions, rows)
    last, position = len(split.bag), positions.unsqueeze(-1)
    candidate = torch.where((rows == peak.gather(0, index)) | rows.isnan(), position, last)
    first = index.new_full(peak.shape, last).scatter_reduce(0, index, candidate, "amin")
    shares = torch.where(position == first.gather(0, index), grad.gather(0, index), 0)
    return dict(enumerate(shares.split([len(each) for each in split.positions])))


class ShardedUpdate:
    """One group's update. Making it does all the communication, and writes nothing but the faults in `counters`."""

    def __init__(self, call: Operands, grads: Sequence[Tensor], where: Tensor | None, new_counters: Tensor) -> None:
        counters = new_counters
        group, go = call.group, where is None or bool(where)
        assert group.sharding is not None
        self.sharding = sharding = group.sharding
        # Which id won a maximum shows only in the rows themselves.
        needs_rows = any(feature.pooling is Pooling.MAX and is_split(group, feature) for feature in group.features)
        answers = [each for _, each in fetch(call)] if needs_rows else [None] * len(grads)
        routes, local, entries, skipped = deliver(call, True, go)
        if skipped[:, 0].any():
            starts, skipped = (
                counters.new_tensor([each.counter for each in group.features]),
                skipped.to(counters.device),
            )
            counters.index_add_(0, starts + BAD_IDS, skipped[:, 0])
            counters.scatter_reduce_(0, starts + WORST_ID, skipped[:, 1], "amax")

        shares = [_outgoing(call, *each) for each in zip(routes, grads, answers, strict=True)]
        outgoing = [[each[rank] for each in shares if rank in each] for rank in range(sharding.ranks.size)]
        width, by_sender = len(sharding.columns(group.rows.dim, sharding.ranks.own)), sorted(entries)
        sizes = [
            width * sum(outputs for sender, _, outputs in entries if sender == r) for r in range(sharding.ranks.size)
        ]
        arrived = collectives.exchange(outgoing, sizes, call.weights, sharding.ranks.process_group).view(-1, width)
        pieces = (
            dict(zip(by_sender, arrived.split([outputs for *_, outputs in by_sender]), strict=True)) if entries else {}
        )
        # The senders have counted the faults, so the local update counts them in a copy.
        self.local = _prepare(local, [pieces[entry] for entry in entries], where, counters.clone()) if local else None
        self.edit = self.local.edit if self.local else None
        self.lines = group.held.rows.lines
        self.capacity = self.local.capacity if self.local else 0
        self.late_count = self.local.late_count if self.local else None
        self.logs_rows_once = self.local.logs_rows_once if self.local else True
        self.length = local.ids.shape[-1] if local else 0

    def apply(self, buffers: Sequence[Tensor], log: UndoLog | None) -> None:
        if self.local:
            self.local.apply(buffers, log)

    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        """Puts the whole squared norm, over all ranks, in the first position."""
        if summary.wide[0]:
            raise ValueError("The rows of a sharded gradient lie on several ranks, and cannot be listed or coalesced.")
        squares = sums.new_zeros(self.length, 1)
        if self.local:
            width = len(self.sharding.columns(summary.dim, self.sharding.ranks.own))
            self.local.sum_rows(dataclasses.replace(summary, dim=width), rows.new_empty(self.length), squares)
        total = squares.sum(dtype=torch.float64)
        sums[0] = (
            total
            if self.sharding.spread is Spread.REPLICATED
            else collectives.all_reduce(total, "sum", self.sharding.ranks.process_group)
        )


def _prepare(local: Operands, grads: Sequence[Tensor], where: Tensor | None, counters: Tensor) -> PreparedUpdate:
    rule = local.group.rows.rule
    assert rule is not None
    if local.group.part and (rule.reduces or rule.uses("noise")):
        return _AcrossColumns(local, grads, where, counters)
    return _prepare_on_device(local, grads, where, counters)


def _prepare_on_device(
    local: Operands, grads: Sequence[Tensor], where: Tensor | None, counters: Tensor
) -> PreparedUpdate:
    prepare = device_backend(local.group, counters.device).bind_update(local, grads)
    prepared = prepare(local, grads, where, counters)
    local.buffers = ()  # holding a pin would keep the caller from taking the memory over
    return prepared


class _AcrossColumns:
    """The update of a rule that needs whole rows, when this rank has some columns of them.

    The kernels sum the gradients. The rule then runs in torch on the touched rows, and adds its sums across the ranks.
    """

    edit: Edit | None = None
    logs_rows_once = False
    late_count: LateCount | None = None

    def __init__(self, local: Operands, grads: Sequence[Tensor], where: Tensor | None, counters: Tensor) -> None:
        group, length = local.group, local.ids.shape[-1]
        self.lines = group.rows.lines
        if reads_whole_rows(local):
            ids, sums = step.row_sums(local, located(local), grads, squares=False)
        else:
            ids, sums = local.ids.new_full((length,), -1), local.weights.new_empty(length, group.rows.dim)
            prepared = _prepare_on_device(dataclasses.replace(local), grads, None, counters)
            prepared.sum_rows(summary(group.rows, squares=False), ids, sums)
        positions = (ids >= 0).nonzero().squeeze(-1)
        starts = local.ids[VALUES : len(group.features) * HEADER_WIDTH : HEADER_WIDTH].contiguous()
        feature = torch.searchsorted(starts, positions, right=True) - 1
        self.rows, self.grad = (
            ids[positions] + feature_descriptors(group).on(ids.device)[feature, FIRST_ROW],
            sums[positions],
        )
        # The sums are divided by their counts already.
        touched, once = Located(self.rows, self.rows, feature, self.rows, self.rows), torch.ones_like(self.grad[:, :1])
        self.results = step.new_rows(local, touched, self.grad, once)
        self.capacity = len(self.rows) if where is None or where else 0

    def apply(self, buffers: Sequence[Tensor], log: UndoLog | None) -> None:
        if self.capacity and log:
            for index, buffer in enumerate(buffers):
                torch.index_select(buffer, 0, self.rows, out=log.saved(index))
            log.blank_rows().copy_(self.rows)
        for buffer, result in zip(buffers, self.results, strict=True) if self.capacity else ():
            # Through `data`, as kernels do not count as writes either.
            buffer.data.index_copy_(0, self.rows, result.expand(self.capacity, buffer.shape[1]).to(buffer.dtype))

    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        sums[0] = self.grad.square().sum()
