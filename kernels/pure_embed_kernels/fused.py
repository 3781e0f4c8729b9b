"""Lookup and update on real tensors, by the kernels of their device."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .back_ends import of_group
from .layout import STEP, parse
from .memory import constant, recycled
from .operands import member_shape, ready, split, split_by_feature
from .tracing import summary
from .undo import UndoLog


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
    for call, count in zip(split(parse(layout), buffers, operands, counters), bags, strict=True):
        rows = call.group.rows
        outputs.append(recycled((*members, count, rows.dim), rows.compute_dtype, device))
        of_group(call.group, device).lookup(ready(call, members, checked), members, outputs[-1])
    return outputs


class Update:
    """An update in two parts: making it does all that can fail on bad input, and `apply` writes."""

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
        self.groups, device = parse(layout), counters.device
        self.members = members = member_shape(counters, buffers, operands, grads, [] if where is None else [where])
        if where is not None and (where.dtype != torch.bool or where.dim() != len(members) or where.device != device):
            raise ValueError(f"`where` must be one boolean on {device}, not {where.dtype} {list(where.shape)}.")
        calls = zip(split(self.groups, buffers, operands, counters), split_by_feature(self.groups, grads), strict=True)
        parts = [(ready(call, members, checked, its_grads), its_grads) for call, its_grads in calls]
        step = _one_step(counters.shape[-1], device)
        self.counters = counters + (step if where is None else step * where.unsqueeze(-1))
        self.counters = (self.counters.expand(*members, -1) if members else self.counters).contiguous()
        self.parts = [
            of_group(call.group, device).Update(call, members, its_grads, where, self.counters)
            for call, its_grads in parts
        ]

    def spans(self) -> list[slice]:
        """For each group, which of the buffers are its."""
        end = 0
        return [slice(end, end := end + len(group.rows.wide)) for group in self.groups]

    def new_log(self, group: int, buffers: Sequence[Tensor]) -> UndoLog:
        return UndoLog(buffers, self.parts[group].capacity)

    def apply(self, group: int, buffers: Sequence[Tensor], log: UndoLog | None) -> None:
        """Updates one group's `buffers` in place. They are contiguous, and have the full member axes."""
        self.parts[group].apply(buffers, log)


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
    for call, part in zip(split(step.groups, buffers, operands, counters), step.parts, strict=True):
        rows, shape = summary(call.group.rows, squares), (*step.members, call.ids.shape[-1])
        results += [call.ids.new_full(shape, -1), call.weights.new_zeros((*shape, 1 if squares else rows.dim))]
        part.sum_rows(rows, *results[-2:])
    return [*results, step.counters]
