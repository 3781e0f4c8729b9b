"""Lookup and update on real tensors, by the kernels of their device.

A compiled graph passes `checked=True`: its tensors were checked when it was traced, and its guards keep them so.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .back_ends import bound, device_backend
from .call import checks
from .call.backend import Backend, PreparedUpdate
from .call.counters import STEP
from .call.layout import Group, Layout
from .call.members import Members, member_shape
from .call.operands import Operands, laid_out, split
from .call.rows import summary
from .memory import device_constant, recycled
from .sharded.backend import ShardedBackend


def backend_of(group: Group, device: torch.device) -> Backend:
    return bound(group, ShardedBackend, device) if group.sharding else device_backend(group, device)


def _ready(call: Operands, checked: bool) -> Operands:
    if not checked:
        checks.check_operands(call)
        checks.check_memory(call)
    checks.check_size(call)
    return laid_out(call)


def lookup_shapes(layout: Layout, members: Members, bags: Sequence[int]) -> list[tuple[int, ...]]:
    if layout.joined_width:
        return [(*members, bags[0], layout.joined_width)]
    return [(*members, count, group.rows.dim) for group, count in zip(layout.groups, bags, strict=True)]


def lookup(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    bags: Sequence[int],
    checked: bool = False,
) -> list[Tensor]:
    """For each group, the `bags` output rows of one feature after another. Or the joined activations alone."""
    members = member_shape(counters, buffers, operands)
    device = counters.device
    shapes = lookup_shapes(layout, members, bags)
    outputs: list[Tensor] = []
    for call in split(layout, buffers, operands, counters, members):
        call = _ready(call, checked)
        if len(outputs) < len(shapes):
            outputs.append(recycled(shapes[len(outputs)], call.group.rows.compute_dtype, device))
        backend_of(call.group, device).lookup(call, outputs[-1])
    return outputs


class PreparedStep(NamedTuple):
    members: Members
    updates: list[PreparedUpdate]  # for each group
    counters: Tensor  # after the step


def prepare_step(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
    checked: bool = False,
) -> PreparedStep:
    """Does all of an update that can fail on bad input, and writes to no buffer."""
    members = member_shape(counters, buffers, operands, grads, () if where is None else (where,))
    device = counters.device
    if where is not None:
        checks.check_condition(where, members, device)
        where = checks.in_memory(where, "`where`")
    calls = []
    for call, spans in zip(split(layout, buffers, operands, counters, members), layout.spans, strict=True):
        its_grads = grads[spans.grads]
        if not checked:
            checks.check_gradients(call, its_grads)
        calls.append((_ready(call, checked), checks.gradients_in_memory(call.group, its_grads)))
    new_counters = _stepped(counters, where, members)
    updates = [
        backend_of(call.group, device).prepare_update(call, its_grads, where, new_counters) for call, its_grads in calls
    ]
    return PreparedStep(members, updates, new_counters)


@functools.lru_cache(maxsize=256)
def _one_step(counters: int, device: torch.device) -> Tensor:
    return device_constant([int(index == STEP) for index in range(counters)], device)


def _stepped(counters: Tensor, where: Tensor | None, members: Members) -> Tensor:
    """New counters for each member, with the step counted."""
    step = _one_step(counters.shape[-1], counters.device)
    result = counters + (step if where is None else step * where.unsqueeze(-1))
    return result.expand(*members, -1).contiguous() if members else result


def row_sums(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    squares: bool,
) -> list[Tensor]:
    """For each group, two tensors by position of the packed ids, and last the counters with the call's faults.

    One position of each touched row's table holds the row's id and its summed gradient (or, with `squares`, the
    squared norm of that). The others hold -1 and zeros.
    """
    step = prepare_step(layout, buffers, operands, counters, grads, None)
    results = []
    for call, update in zip(split(layout, buffers, operands, counters), step.updates, strict=True):
        rows = summary(call.group.rows, squares)
        shape = (*step.members, checks.position_count(call.group, call.ids.shape))
        ids = counters.new_full(shape, -1)
        sums = counters.new_zeros((*shape, rows.lines[0].width), dtype=rows.compute_dtype)
        update.sum_rows(rows, ids, sums)
        results += [ids, sums]
    return [*results, step.counters]
