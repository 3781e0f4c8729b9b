"""The reference path for a whole call of one member. It takes packed ids, and gradients by feature.

A keyed or a sharded group becomes a plain one first: its keys become rows, or its ids go to their shards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.counters import STEP
from ..call.header import header_length
from ..call.layout import Layout
from ..call.operands import Fetched, Operands, feature_gradients, split
from ..call.row_format import BufferFormat, RowFormat
from ..collectives import from_each_rank
from ..keyed import differentiable
from ..reference import step
from ..reference.locate import Located, locate_one
from ..sharded.differentiable import RoutedPositions
from ..sharded.update import agree_on_capacity


def lookup(
    layout: Layout, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, bags: Sequence[int]
) -> list[Tensor]:
    calls = split(layout, buffers, operands, counters)
    return [step.lookup(*_readable(call), count) for call, count in zip(calls, bags, strict=True)]


def _readable(call: Operands) -> tuple[Operands, Located]:
    """Returns a plain call that reads the same rows."""
    if call.group.sharding:
        return _with_fetched_rows(call, RoutedPositions(call, where=None))
    located = locate_one(call.group, call.ids)
    return differentiable.for_reading(call, located) if call.group.keying else (call, located)


def _with_fetched_rows(call: Operands, routed: RoutedPositions) -> tuple[Operands, Located]:
    """Returns a call whose one buffer has a row for each position, as a lookup sees it."""
    rows = routed.to_senders(step.lookup(*_readable(routed.local), len(routed.held)))
    row_format = RowFormat(call.group.rows.dim, (BufferFormat("weights", rows.dtype, wide=True),))
    group = dataclasses.replace(call.group, rows=row_format)
    return Fetched(group, (), [rows], call.counters, call.hyper, call.ids, call.weights), routed.located


def _local_gradient(call: Operands, routed: RoutedPositions, grads: Sequence[Tensor]) -> Tensor:
    """Returns the gradient of each id that came to this rank's shards. Only max pooling reads the rows for that."""
    reading = _with_fetched_rows(call, routed) if call.group.has_max else (call, routed.located)
    return routed.to_shards(step.position_grads(*reading, grads))


def _faults_of_all_ranks(routed: RoutedPositions) -> Sequence[Tensor]:
    return from_each_rank(routed.located.faults, routed.ranks).unbind()


def update(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
) -> list[Tensor]:
    results = []
    for call, spans in zip(split(layout, buffers, operands, counters), layout.spans, strict=True):
        update_group = _update_shards if call.group.sharding else _update_whole
        *written, counters = update_group(dataclasses.replace(call, counters=counters), grads[spans.grads], where)
        results += written
    next_step = counters[STEP] + (1 if where is None else where)
    return [*results, counters.select_scatter(next_step, 0, STEP)]


def _update_whole(call: Operands, grads: Sequence[Tensor], where: Tensor | None) -> list[Tensor]:
    """Returns the buffers, and then the counters, in which the step is not counted yet."""
    located = locate_one(call.group, call.ids)
    if not call.group.keying:
        return [
            *step.update(call, located, grads, where),
            step.count_faults(call.group, call.counters, [located.faults]),
        ]
    stored, rows, index, counters = differentiable.for_updating(call, located, where)
    return [*step.update(stored, rows, grads, where), index, step.count_faults(call.group, counters, [located.faults])]


def _update_shards(call: Operands, grads: Sequence[Tensor], where: Tensor | None) -> list[Tensor]:
    routed = RoutedPositions(call, where)
    grad = _local_gradient(call, routed, grads)
    error = None
    try:
        *written, counters = _update_whole(routed.local, [grad], where)
    except ValueError as failure:
        error = failure
    agree_on_capacity([call], error)
    return [*written, step.count_faults(call.group, counters, _faults_of_all_ranks(routed))]


def row_sums(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    squares: bool,
) -> list[Tensor]:
    """Does what `call_sites.row_sums` does, in differentiable operations."""
    results = []
    for call, spans in zip(split(layout, buffers, operands, counters), layout.spans, strict=True):
        if call.group.sharding:
            routed = RoutedPositions(call, where=None)
            results += _row_sums_of_shards(call, routed, feature_gradients(call.group, grads[spans.grads]), squares)
            counters = step.count_faults(call.group, counters, _faults_of_all_ranks(routed))
        else:
            plain, located = _readable(call)
            results += step.row_sums(plain, located, grads[spans.grads], squares)
            counters = step.count_faults(call.group, counters, [located.faults])
    return [*results, counters]


def _row_sums_of_shards(
    call: Operands, routed: RoutedPositions, grads: Sequence[Tensor], squares: bool
) -> list[Tensor]:
    """Puts a row's sum over all ranks at one position that names it, so no rank gets more rows than it has ids."""
    grad = _local_gradient(call, routed, grads)
    values = slice(header_length(len(call.group.features)), None)
    local_ids, local_sums = (
        result[values] for result in step.row_sums(*_readable(routed.local), [grad], squares=False)
    )
    sums = routed.to_senders(local_sums)
    has_sum = routed.to_senders((local_ids >= 0).to(sums.dtype).unsqueeze(-1).expand_as(local_sums))[:, 0] > 0
    position = torch.arange(len(sums), device=sums.device)
    ids = torch.where(has_sum, position if call.group.keying else call.ids, -1)
    if not squares:
        return [ids, sums]
    total = from_each_rank(sums.square().sum(), routed.ranks).sum()
    return [ids, torch.where(position == 0, total, 0).unsqueeze(-1)]
