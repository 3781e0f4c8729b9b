"""Rules and lookups that need whole rows, on a rank that has some columns of them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.backend import PreparedUpdate
from ..call.descriptors import FIRST_ROW, feature_descriptors
from ..call.header import HEADER_WIDTH, VALUES
from ..call.operands import Operands
from ..call.row_format import RowFormat, summary
from ..call.undo_log import History
from ..keyed.backend import local_backend
from ..memory.placement import set_rows
from ..reference import step
from ..reference.locate import Located, locate_one


def reads_whole_rows(local: Operands) -> bool:
    """Returns whether a lookup needs more than this rank's columns, as `max_norm` does."""
    return bool(local.group.column_shard and local.group.rows.read and local.group.rows.read.reduces)


def prepare_locally(local: Operands, grads: Sequence[Tensor], where: Tensor | None, counters: Tensor) -> PreparedUpdate:
    return local_backend(local.group, counters.device).bind_update(local, grads)(grads, where, counters, *local.tensors)


class AcrossColumns:
    """The update of a rule that needs whole rows, when this rank has some columns of them.

    The kernels sum the gradients. The rule then runs in torch on the touched rows, and adds its sums across the ranks.
    """

    def __init__(self, local: Operands, grads: Sequence[Tensor], where: Tensor | None, counters: Tensor) -> None:
        group, length = local.group, local.ids.shape[-1]
        if reads_whole_rows(local):
            ids, sums = step.row_sums(local, locate_one(local.group, local.ids), grads, squares=False)
        else:
            ids, sums = local.ids.new_full((length,), -1), local.weights.new_empty(length, group.rows.dim)
            prepared = prepare_locally(local, grads, None, counters)
            prepared.sum_rows(summary(group.rows, squares=False), ids, sums)
        positions = (ids >= 0).nonzero().squeeze(-1)
        starts = local.ids[VALUES : len(group.features) * HEADER_WIDTH : HEADER_WIDTH].contiguous()
        feature = torch.searchsorted(starts, positions, right=True) - 1
        self.rows = ids[positions] + feature_descriptors(group).on(ids.device)[feature, FIRST_ROW]
        self.grad = sums[positions]
        self.is_wanted = where is None or bool(where)
        # The rule reads only the row and the feature of what is located.
        unused = torch.empty_like(self.rows)
        touched = Located(row=self.rows, bag=unused, feature=feature, weight=unused, faults=unused)
        # The sums are divided by their counts already.
        self.results = step.new_rows(local, touched, self.grad, count=torch.ones_like(self.grad[:, :1]))

    def write(self, buffers: Sequence[Tensor], history: History | None) -> None:
        if not self.is_wanted:
            return
        if history is not None:
            history.keep(buffers, range(len(buffers)), self.rows)
        for buffer, result in zip(buffers, self.results, strict=True):
            # Writing through `data` leaves the version counter as it is, as a kernel does.
            set_rows(buffer.data, self.rows, result.expand(len(self.rows), buffer.shape[1]))

    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        sums[0] = self.grad.square().sum()
