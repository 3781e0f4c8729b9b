"""The back end of a group whose tables lie across ranks. It takes packed ids, and gradients by feature."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.layout import Group
from ..call.operands import Operands
from .lookup import lookup
from .update import ShardedUpdate


class ShardedBackend:
    """It holds nothing: the kernels are bound to the local groups that `delivery` derives."""

    def __init__(self, group: Group, device: torch.device) -> None:
        pass

    def lookup(self, call: Operands, out: Tensor) -> None:
        _refuse_stacks(call)
        lookup(call, out)

    def prepare_update(
        self, call: Operands, grads: Sequence[Tensor], where: Tensor | None, new_counters: Tensor
    ) -> ShardedUpdate:
        _refuse_stacks(call)
        return ShardedUpdate(call, grads, where, new_counters)


def _refuse_stacks(call: Operands) -> None:
    if call.members:
        raise ValueError("A sharded state cannot run under vmap. Use pe.distributed.gather first.")
