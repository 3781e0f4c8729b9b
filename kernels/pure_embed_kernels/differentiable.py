"""The reference path behind the signatures of the fused operators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from . import ops
from .call.layout import STEP
from .call.operands import Operands, split, split_by_feature
from .reference import step
from .reference.locate import Located


def located_calls(
    layout: str, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor
) -> Iterator[tuple[Operands, Located]]:
    for i, call in enumerate(split(layout, buffers, operands, counters)):
        yield call, Located(*ops.locate(layout, i, call.ids))


def lookup(
    layout: str, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, bags: Sequence[int]
) -> list[Tensor]:
    calls = located_calls(layout, buffers, operands, counters)
    return [step.lookup(call, located, count) for (call, located), count in zip(calls, bags, strict=True)]


def update(
    layout: str,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
) -> list[Tensor]:
    calls, results = list(located_calls(layout, buffers, operands, counters)), []
    for (call, located), its_grads in zip(calls, split_by_feature(layout, grads), strict=True):
        results += step.update(call, located, its_grads, where)
        counters = step.count_faults(call.group, counters, located.faults)
    return [*results, counters.select_scatter(counters[STEP] + (1 if where is None else where), 0, STEP)]


def row_sums(
    layout: str,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    squares: bool,
) -> list[Tensor]:
    calls, results = list(located_calls(layout, buffers, operands, counters)), []
    for (call, located), its_grads in zip(calls, split_by_feature(layout, grads), strict=True):
        results += step.row_sums(call, located, its_grads, squares)
        counters = step.count_faults(call.group, counters, located.faults)
    return [*results, counters]
