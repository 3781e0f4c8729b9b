"""Lookup and update on real tensors, by the kernels of their device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .binding import lookup_binding, sharded_calls, update_binding
from .call import checks
from .call.backend import PreparedUpdate
from .call.counters import stepped
from .call.layout import Layout
from .call.members import Members
from .call.operands import Operands, laid_out, split
from .call.rows import summary
from .memory import recycled
from .sharded import lookup as sharded_lookup
from .sharded import update as sharded_update


def lookup_shape(layout: Layout, group: int, members: Members, bags: Sequence[int]) -> tuple[int, ...]:
    return (*members, bags[group], layout.joined_width or layout.groups[group].rows.dim)


def lookup(
    layout: Layout, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, bags: Sequence[int]
) -> list[Tensor]:
    """For each group, the `bags` output rows of one feature after another. Or the joined activations alone."""
    if layout.is_sharded:
        return _sharded_lookup(layout, buffers, operands, counters, bags)
    _, _, members, groups = lookup_binding(layout, buffers, operands, counters, bags)
    outputs: list[Tensor] = []
    for spans, run, is_laid_out in groups:
        group = spans.group
        if len(outputs) < len(bags):
            shape = lookup_shape(layout, len(outputs), members, bags)
            outputs.append(recycled(shape, group.rows.compute_dtype, counters.device))
        call = Operands(group, members, buffers[spans.buffers], counters, *operands[spans.operands])
        run(call if is_laid_out else laid_out(call), outputs[-1])
    return outputs


def _sharded_lookup(
    layout: Layout, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, bags: Sequence[int]
) -> list[Tensor]:
    calls = sharded_calls(layout, buffers, operands, counters)
    outputs = [
        recycled(lookup_shape(layout, index, (), bags), group.rows.compute_dtype, counters.device)
        for index, group in enumerate(layout.groups)
    ]
    sharded_lookup.lookup(calls, outputs)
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
) -> PreparedStep:
    """Does all of an update that can fail on bad input, and writes to no buffer."""
    if layout.is_sharded:
        return _sharded_step(layout, buffers, operands, counters, grads, where)
    _, _, members, groups = update_binding(layout, buffers, operands, counters, grads, where)
    if where is not None:
        where = checks.in_memory(where, "`where`")
    new_counters = stepped(counters, where, members)
    updates = []
    for spans, prepare, is_laid_out in groups:
        call = Operands(spans.group, members, buffers[spans.buffers], counters, *operands[spans.operands])
        its_grads = grads[spans.grads]
        if not is_laid_out:
            call = laid_out(call)
            its_grads = checks.readable_gradients(call.group, its_grads)
        updates.append(prepare(call, its_grads, where, new_counters))
        call.buffers = ()  # a view of a buffer would keep the caller from taking it over
    return PreparedStep(members, updates, new_counters)


def _sharded_step(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
) -> PreparedStep:
    calls = sharded_calls(layout, buffers, operands, counters)
    readable = []
    for call, spans in zip(calls, layout.spans, strict=True):
        checks.check_gradients(call, grads[spans.grads])
        readable.append(checks.readable_gradients(call.group, grads[spans.grads]))
    if where is not None:
        checks.check_condition(where, (), counters.device)
        where = checks.in_memory(where, "`where`")
    new_counters = stepped(counters, where, members=())
    return PreparedStep((), sharded_update.prepare(calls, readable, where, new_counters), new_counters)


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
    if layout.groups and (sharding := layout.groups[0].sharding):
        sharded_update.add_up(results[1::2], sharding.ranks.process_group)
    return [*results, step.counters]
