"""The GPU's back end, which binds the kernels of a lookup or an update to a call."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.layout import Group
from ..call.operands import Operands
from .lookup import CudaLookup
from .update import CudaUpdater


class CudaBackend:
    def __init__(self, group: Group, device: torch.device) -> None:
        """Keeps nothing, because the launchers are cached with the group."""

    def bind_lookup(self, like: Operands, bags: int) -> CudaLookup:
        return CudaLookup(like, bags)

    def bind_update(self, like: Operands, grads: Sequence[Tensor]) -> CudaUpdater:
        return CudaUpdater(like, grads)
