"""The reference path behind the signatures of the operators. It takes packed ids, and gradients by feature."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from . import ops
from .call.counters import STEP
from .call.encoding import parse
from .call.operands import Operands, split
from .keyed import traced
from .reference import step
from .reference.locate import Located


class _LocatedCall(NamedTuple):
    call: Operands
    located: Located
    grads: slice


def _by_group(
    text: str, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor
) -> Iterator[_LocatedCall]:
    layout = parse(text)
    for index, call in enumerate(split(layout, buffers, operands, counters)):
        yield _LocatedCall(call, Located(*ops.locate(text, index, call.ids)), layout.spans[index].grads)


def lookup(
    text: str, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, bags: Sequence[int]
) -> list[Tensor]:
    groups = _by_group(text, buffers, operands, counters)
    return [
        step.lookup(*_readable(call, located), count) for (call, located, _), count in zip(groups, bags, strict=True)
    ]


def _readable(call: Operands, located: Located) -> tuple[Operands, Located]:
    return traced.for_reading(call, located) if call.group.keying else (call, located)


def update(
    text: str,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
) -> list[Tensor]:
    results = []
    new_counters = counters
    for number, (call, located, own) in enumerate(_by_group(text, buffers, operands, counters)):
        if call.group.keying:
            stored, rows, index, with_key_counts = traced.for_updating(text, number, call, located, where)
            results += [*step.update(stored, rows, grads[own], where), index]
            new_counters = new_counters + (with_key_counts - counters)
        else:
            results += step.update(call, located, grads[own], where)
        new_counters = step.count_faults(call.group, new_counters, located.faults)
    next_step = counters[STEP] + (1 if where is None else where)
    return [*results, new_counters.select_scatter(next_step, 0, STEP)]


def row_sums(
    text: str,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    squares: bool,
) -> list[Tensor]:
    results = []
    new_counters = counters
    for call, located, own in _by_group(text, buffers, operands, counters):
        results += step.row_sums(*_readable(call, located), grads[own], squares)
        new_counters = step.count_faults(call.group, new_counters, located.faults)
    return [*results, new_counters]
