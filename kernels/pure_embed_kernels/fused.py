"""Lookup and update on real tensors, by the kernels of their device."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .back_ends import of_group
from .call.layout import STEP
from .call.operands import in_memory, member_shape, ready, spans_of, split
from .memory import constant, recycled
from .rules.tracer import summary
from .torch_private import lack_memory


@functools.cache
def _one_step(counters: int, device: torch.device) -> Tensor:
    return constant([int(index == STEP) for index in range(counters)], device)


def lookup(
    layout: str,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    bags: Sequence[int],
    checked: bool = False,
) -> list[Tensor]:
    """For each group, the `bags` output rows of its features, one feature after another."""
    members, device = member_shape(counters, buffers, operands), counters.device
    outputs = []
    for call, count in zip(split(layout, buffers, operands, counters), bags, strict=True):
        rows = call.group.rows
        outputs.append(recycled((*members, count, rows.dim), rows.compute_dtype, device))
        of_group(call.group, device).lookup(ready(call, members, checked), members, outputs[-1])
    return outputs


class Update:
    """Making an update does all that can fail on bad input. Then `apply` of each group's part writes.

    That takes contiguous buffers with the full member axes, and perhaps a log of the part's `capacity`.
    """

    def __init__(
        self,
        layout: str,
        buffers: Sequence[Tensor],
        operands: Sequence[Tensor],
        counters: Tensor,
        grads: Sequence[Tensor],
        where: Tensor | None,
        checked: bool = False,
    ) -> None:
        self.spans, device, conditions = spans_of(layout), counters.device, () if where is None else (where,)
        self.members = members = member_shape(counters, buffers, operands, grads, conditions)
        if where is not None and (where.dtype != torch.bool or where.dim() != len(members) or where.device != device):
            raise ValueError(f"`where` must be one boolean on {device}, not {where.dtype} {list(where.shape)}.")
        if lack_memory((*grads, *conditions)):
            names = [feature.name for spans in self.spans for feature in spans.group.features]
            grads = [in_memory(x, f"The gradient of feature {name!r}") for name, x in zip(names, grads, strict=True)]
            where = None if where is None else in_memory(where, "`where`")
        calls = []
        for call, spans in zip(split(layout, buffers, operands, counters), self.spans, strict=True):
            calls.append((ready(call, members, checked, its_grads := grads[spans.grads]), its_grads))
        step = _one_step(counters.shape[-1], device)
        self.counters = counters + (step if where is None else step * where.unsqueeze(-1))
        if members:
            self.counters = self.counters.expand(*members, -1).contiguous()
        self.parts = [
            of_group(call.group, device).Update(call, members, its_grads, where, self.counters)
            for call, its_grads in calls
        ]


def row_sums(
    layout: str,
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
    step, results = Update(layout, buffers, operands, counters, grads, None), []
    for call, part in zip(split(layout, buffers, operands, counters), step.parts, strict=True):
        rows, shape = summary(call.group.rows, squares), (*step.members, call.ids.shape[-1])
        results += [call.ids.new_full(shape, -1), call.weights.new_zeros((*shape, 1 if squares else rows.dim))]
        part.sum_rows(rows, *results[-2:])
    return [*results, step.counters]
