"""The CUDA kernels, bound to one group."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.descriptors import matrix_header
from ..call.layout import Group
from ..call.operands import Operands, feature_columns
from ..memory import device_constant
from .lookup import lookup
from .update import CudaUpdate


class CudaBackend:
    def __init__(self, group: Group, device: torch.device) -> None:
        self.group = group

    def _packed(self, call: Operands) -> Operands:
        if not self.group.matrix_features:
            return call
        *members, bags, _, length = call.ids.shape
        header = device_constant(matrix_header(call.group, bags, length), call.ids.device).expand(*members, -1)
        values = [call.ids.select(-2, feature.matrix_column).flatten(-2) for feature in call.group.features]
        weights = call.ids.new_empty((*members, 0), dtype=self.group.rows.compute_dtype)
        return call._replace(ids=torch.cat([header, *values], -1), weights=weights)

    def lookup(self, call: Operands, out: Tensor) -> None:
        if not self.group.joined_width:
            lookup(self._packed(call), call.members, out)
            return
        rows = out.new_empty((*call.members, len(self.group.features), out.shape[-2], self.group.rows.dim))
        lookup(self._packed(call), call.members, rows.flatten(-3, -2))
        for columns, own in zip(feature_columns(self.group, out), rows.unbind(-3), strict=True):
            columns.copy_(own)

    def prepare_update(
        self, call: Operands, grads: Sequence[Tensor], where: Tensor | None, new_counters: Tensor
    ) -> CudaUpdate:
        if self.group.joined_width:
            grads = feature_columns(self.group, grads[0])
        return CudaUpdate(self._packed(call), call.members, grads, where, new_counters)
