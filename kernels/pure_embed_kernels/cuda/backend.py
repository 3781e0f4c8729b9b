"""The CUDA kernels, bound to one group, one device and one stream."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.layout import Group
from ..call.operands import Operands
from .launchers import Launchers
from .pooling import CudaLookup
from .update import CudaUpdater


class CudaBackend:
    def __init__(self, group: Group, device: torch.device) -> None:
        self.launchers = Launchers(group, device)

    def bind_lookup(self, like: Operands, bags: int) -> CudaLookup:
        return CudaLookup(self.launchers, like, bags)

    def bind_update(self, like: Operands, grads: Sequence[Tensor]) -> CudaUpdater:
        return CudaUpdater(self.launchers, like, grads)
