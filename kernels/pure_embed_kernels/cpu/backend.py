"""The CPU's back end, which binds the kernels of a lookup or an update to a call."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.layout import Group, kept_with_group
from ..call.operands import Operands
from .launch import Kernel, kernel
from .lookup import OverBags, pool
from .update import CpuUpdater


class CpuBackend:
    def __init__(self, group: Group, device: torch.device) -> None:
        self.group = group

    def bind_lookup(self, like: Operands, bags: int) -> OverBags:
        group = self.group
        out_rows = bags // len(group.features) if group.joined_width else bags
        return OverBags(_pool_kernel(group, bool(like.temporary_rows)), like, bags, out_rows)

    def bind_update(self, like: Operands, grads: Sequence[Tensor]) -> CpuUpdater:
        return CpuUpdater(like, grads)


@kept_with_group
def _pool_kernel(group: Group, has_temporary_rows: bool) -> Kernel:
    return kernel(pool, group.has_max, has_temporary_rows, rows=group.rows.for_lookup)
