"""The functional `torch.library` operators, with their fake and vmap rules. None of them writes to an input."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import back_ends, collectives, fused
from .call.layout import FAULTS_WIDTH, parse
from .call.operands import check, member_shape, spans_of, split
from .memory import constant, duplicate, joined_flat
from .reference import locate as decoding

_library = torch.library.Library("pure_embed", "DEF")
_SHARED = "str layout, Tensor[] buffers, Tensor[] operands, Tensor counters"


def _update(
    layout: str, buffers: list[Tensor], operands: list[Tensor], counters: Tensor, grads: list[Tensor], where: Any
) -> list[Tensor]:
    """The new buffers, and last the new counters."""
    step = fused.Update(layout, buffers, operands, counters, grads, where)
    copies = [duplicate(buffer, (*step.members, *buffer.shape[-2:])) for buffer in buffers]
    for part, spans in zip(step.parts, step.spans, strict=True):
        part.apply(copies[spans.buffers], None)
    return [*copies, step.counters]


def _locate(layout: str, group: int, ids: Tensor) -> list[Tensor]:
    """The fields of `Located`. On the CPU, where looking costs no wait, bad ids raise."""
    described, flat = parse(layout)[group], ids.reshape(-1, ids.shape[-1])
    located = decoding.locate(described, flat)
    if ids.is_cpu and located.faults[..., ::2].any():
        decoding.raise_faults(described, flat)
    return [field.view(*ids.shape[:-1], *field.shape[1:]).clone() for field in located]


def gather_rows(buffer: Tensor, index: Tensor) -> list[Tensor]:
    """`buffer[index]`, with zeros for index -1. As an operator of ours, it does not make a compiled update copy."""
    members = torch.broadcast_shapes(buffer.shape[:-2], index.shape[:-1])
    rows, width = buffer.shape[-2:]
    if not rows:
        return [buffer.new_zeros((*members, index.shape[-1], width))]
    index = index.expand(*members, -1).unsqueeze(-1)
    found = buffer.expand(*members, -1, -1).gather(-2, index.clamp(0, rows - 1).expand(*index.shape[:-1], width))
    return [found.masked_fill_(index < 0, 0)]


@functools.lru_cache(maxsize=256)
def _header(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    return constant(numbers, device)


def join(header: Sequence[int], parts: Sequence[Tensor]) -> list[Tensor]:
    """Flat tensors end to end. Packed ids start with the numbers of a header, which make them int64."""
    pieces = [_header(tuple(header), parts[0].device), *parts] if header else list(parts)
    if parts[0].dim() == 1 and header:
        return [back_ends.joiner(pieces)(pieces)]
    if parts[0].dim() == 1:
        return [joined_flat(pieces, sum(map(Tensor.numel, pieces)), pieces[0].dtype)]
    members = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return [torch.cat([piece.expand(*members, -1) for piece in pieces], -1)]


def _fake_join(header: Sequence[int], parts: Sequence[Tensor]) -> list[Tensor]:
    shape = (
        *torch.broadcast_shapes(*(part.shape[:-1] for part in parts)),
        len(header) + sum(x.shape[-1] for x in parts),
    )
    return [parts[0].new_empty(shape, dtype=torch.int64 if header else parts[0].dtype)]


def _fake_gather(buffer: Tensor, index: Tensor) -> list[Tensor]:
    members = torch.broadcast_shapes(buffer.shape[:-2], index.shape[:-1])
    return [buffer.new_empty((*members, index.shape[-1], buffer.shape[-1]))]


def _fake_row_sums(
    layout: str, buffers: list[Tensor], operands: list[Tensor], counters: Tensor, grads: list[Tensor], squares: bool
) -> list[Tensor]:
    members, results = member_shape(counters, buffers, operands, grads), []
    for call in split(layout, buffers, operands, counters):
        shape = (*members, call.ids.shape[-1])
        results += [call.ids.new_empty(shape), call.weights.new_empty((*shape, 1 if squares else call.group.rows.dim))]
    return [*results, counters.new_empty((*members, counters.shape[-1]))]


def _checked_members(
    layout: str, buffers: list[Tensor], operands: list[Tensor], counters: Tensor, grads: Any = None, where: Any = None
) -> tuple[int, ...]:
    """Checking while tracing puts the checks in the graph's guards, which cost less."""
    members = member_shape(counters, buffers, operands, grads or [], [] if where is None else [where])
    for call, spans in zip(split(layout, buffers, operands, counters), spans_of(layout), strict=True):
        check(call, len(members), None if grads is None else grads[spans.grads])
    return members


def _fake_lookup(
    layout: str, buffers: list[Tensor], operands: list[Tensor], counters: Tensor, bags: Sequence[int]
) -> list[Tensor]:
    members = _checked_members(layout, buffers, operands, counters)
    return [
        counters.new_empty((*members, count, group.rows.dim), dtype=group.rows.compute_dtype)
        for group, count in zip(parse(layout), bags, strict=True)
    ]


def _fake_update(
    layout: str, buffers: list[Tensor], operands: list[Tensor], counters: Tensor, grads: list[Tensor], where: Any
) -> list[Tensor]:
    members = _checked_members(layout, buffers, operands, counters, grads, where)
    return [old.new_empty((*members, *old.shape[len(members) :])) for old in (*buffers, counters)]


def _fake_locate(layout: str, group: int, ids: Tensor) -> list[Tensor]:
    faults = ids.new_empty((*ids.shape[:-1], len(parse(layout)[group].features), FAULTS_WIDTH))
    return [*(ids.new_empty(ids.shape) for _ in range(4)), faults]


def _with_member_axis(argument: Any, axis: Any) -> Any:
    if isinstance(argument, list):
        axes = axis if isinstance(axis, list) else [None] * len(argument)
        return [_with_member_axis(*pair) for pair in zip(argument, axes, strict=True)]
    if not isinstance(argument, Tensor) or axis == 0:
        return argument
    return argument.unsqueeze(0) if axis is None else argument.movedim(axis, 0)


def _define(name: str, parameters: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(f"{name}({parameters}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    _library.impl(name, real, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.pure_embed, name).default

    def batched(_info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[list[Tensor], list[int]]:
        outputs = operator(*(_with_member_axis(*pair) for pair in zip(arguments, axes, strict=True)))
        return outputs, [0] * len(outputs)

    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_vmap(operator, batched, lib=_library)
    return operator


lookup = _define("lookup", f"{_SHARED}, SymInt[] bags", fused.lookup, _fake_lookup)
# A rank without samples has no use for its empty result, but the other ranks wait for its part in the lookup.
torch.fx.node.has_side_effect(lookup)
update = _define("update", f"{_SHARED}, Tensor[] grads, Tensor? where", _update, _fake_update)
locate = _define("locate", "str layout, int group, Tensor ids", _locate, _fake_locate)
row_sums = _define("row_sums", f"{_SHARED}, Tensor[] grads, bool squares", fused.row_sums, _fake_row_sums)
gather = _define("gather", "Tensor buffer, Tensor index", gather_rows, _fake_gather)
pack = _define("pack", "SymInt[] header, Tensor[] parts", join, _fake_join)
sum_over_ranks = _define(
    "sum_over_ranks",
    "Tensor[] tensors, str group",
    collectives.sum_over_ranks,
    lambda tensors, _: [tensor.new_empty(tensor.shape) for tensor in tensors],
)
# What the compiler makes of `update`: `rights` says what it may do with each buffer.
scheduled_update = _define(
    "scheduled_update",
    f"{_SHARED}, Tensor[] grads, Tensor? where, str rights",
    lambda *arguments: _update(*arguments[:-1]),
    lambda *arguments: _fake_update(*arguments[:-1]),
)
