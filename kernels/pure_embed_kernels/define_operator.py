"""Defines functional `torch.library` operators, each with a fake and a vmap rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

Operator: TypeAlias = Callable[..., list[Tensor]]
_library = torch.library.Library("pure_embed", "DEF")


def define(name: str, parameters: str, real: Operator, fake: Operator) -> Operator:
    """Registers an operator that returns a list of tensors, and returns it.

    Under vmap, every tensor that `real` gets has one more leading axis, and so must every result.
    """
    _library.define(f"{name}({parameters}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    _library.impl(name, real, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.pure_embed, name).default

    def batched(_info: object, axes: Sequence[object], *arguments: object) -> tuple[list[Tensor], list[int]]:
        outputs = operator(*map(_with_member_axis, arguments, axes))
        return outputs, [0] * len(outputs)

    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_vmap(operator, batched, lib=_library)
    return operator


def _with_member_axis(argument: object, axis: object) -> object:
    if isinstance(argument, list):
        axes = axis if isinstance(axis, list) else [None] * len(argument)
        return list(map(_with_member_axis, argument, axes))
    if not isinstance(argument, Tensor) or axis == 0:
        return argument
    return argument.movedim(axis, 0) if isinstance(axis, int) else argument.unsqueeze(0)
