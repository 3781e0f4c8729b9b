"""The back end of a group whose tables lie across ranks. It takes packed ids, and gradients by feature."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.backend import BoundLookup, BoundUpdate
from ..call.layout import Group
from ..call.operands import Operands
from .lookup import lookup
from .update import ShardedUpdate


class ShardedBackend:
    """It binds nothing: what arrives from other ranks has new sizes in every call."""

    def __init__(self, group: Group, device: torch.device) -> None:
        pass

    def bind_lookup(self, like: Operands, bags: int) -> BoundLookup:
        _refuse_stacks(like)
        return lookup

    def bind_update(self, like: Operands, grads: Sequence[Tensor]) -> BoundUpdate:
        _refuse_stacks(like)
        return ShardedUpdate


def _refuse_stacks(call: Operands) -> None:
    if call.members:
        raise ValueError("A sharded state cannot run under vmap. Use pe.distributed.gather first.")
