"""The functional `torch.library` operators, with their fake and vmap rules. None of them writes to an input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import fused
from .layout import FAULTS_WIDTH, parse
from .memory import duplicate
from .operands import member_shape
from .reference import locate as decoding

_library = torch.library.Library("pure_embed", "DEF")
_SHARED = "str layout, Tensor[] buffers, Tensor[] operands, Tensor counters"


def _update(
    layout: str, buffers: list[Tensor], operands: list[Tensor], counters: Tensor, grads: list[Tensor], where: Any
) -> list[Tensor]:
    """The new buffers, and last the new counters."""
    step = fused.Update(layout, buffers, operands, counters, grads, where)
    copies = [duplicate(buffer, (*step.members, *buffer.shape[-2:])) for buffer in buffers]
    for group, span in enumerate(step.spans()):
        step.apply(group, copies[span], None)
    return [*copies, step.counters]


def _locate(layout: str, group: int, ids: Tensor) -> list[Tensor]:
    """The fields of `Located`. On the CPU, where looking costs no wait, bad ids raise."""
    described, flat = parse(layout)[group], ids.reshape(-1, ids.shape[-1])
    located = decoding.locate(described, flat)
    if ids.is_cpu and located.faults[..., ::2].any():
        decoding.raise_faults(described, flat)
    return [field.view(*ids.shape[:-1], *field.shape[1:]).clone() for field in located]


def _fake_lookup(
    layout: str, buffers: list[Tensor], operands: list[Tensor], counters: Tensor, bags: Sequence[int]
) -> list[Tensor]:
    members = member_shape(counters, buffers, operands)
    return [
        counters.new_empty((*members, count, group.rows.dim), dtype=group.rows.compute_dtype)
        for group, count in zip(parse(layout), bags, strict=True)
    ]


def _fake_update(
    layout: str, buffers: list[Tensor], operands: list[Tensor], counters: Tensor, grads: list[Tensor], where: Any
) -> list[Tensor]:
    members = member_shape(counters, buffers, operands, grads, [] if where is None else [where])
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
update = _define("update", f"{_SHARED}, Tensor[] grads, Tensor? where", _update, _fake_update)
locate = _define("locate", "str layout, int group, Tensor ids", _locate, _fake_locate)
