"""The arguments by which kernels find a call's ids, and the layout of an update's working memory."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

from ..call.checks import check_reachable, check_size, position_count
from ..call.descriptors import feature_descriptors, matrix_header
from ..call.members import member_stride
from ..call.operands import Operands, matrix_gap
from ..memory import device_constant
from .gradients import KEYS_A_BLOCK

Arguments: TypeAlias = dict[str, Any]  # by the names that a kernel gives them
_ALIGNMENT = 16


class IdArguments:
    """Those of the fields of `IdSource`, and the member strides, for one kind of call."""

    def __init__(self, like: Operands, bags: int) -> None:
        group, members, device = like.group, like.members, like.ids.device
        self.is_matrix = bool(group.matrix_features)
        self.reaches_host = any(buffer.device != device for buffer in like.buffers)
        self.fixed: Arguments = {
            "header_stride": 0 if self.is_matrix else member_stride(like.ids, members),
            "ids_stride": member_stride(like.ids, members),
            "feature_stride": like.ids.stride(-2) if self.is_matrix else 0,
            "gap": matrix_gap(like.ids) if self.is_matrix else 0,
            "weights_stride": 0 if self.is_matrix else member_stride(like.weights, members),
            "descriptors_ptr": feature_descriptors(group).on(device),
            "features": len(group.features),
            "bags": bags,
        }
        if self.is_matrix:
            rows, _, length = like.ids.shape[-3:]
            self.fixed["header_ptr"] = device_constant(matrix_header(group, rows, length), device)
            self.fixed["length"] = position_count(group, like.ids.shape)
            self.fixed["weights_ptr"] = like.ids.new_empty(0, dtype=group.rows.compute_dtype)
            self.fixed["weights_length"] = 0

    def of(self, call: Operands) -> Arguments:
        if self.reaches_host:
            check_reachable(call)
        if self.is_matrix:
            return {**self.fixed, "ids_ptr": call.ids}
        check_size(call)
        return {
            **self.fixed,
            "header_ptr": call.ids,
            "ids_ptr": call.ids,
            "length": call.ids.shape[-1],
            "weights_ptr": call.weights,
            "weights_length": call.weights.shape[-1],
        }


class WorkingMemory(NamedTuple):
    """The parts of one block, as sizes, offsets or addresses in bytes."""

    # By position.
    grad_at: int
    table_at: int
    bag_at: int
    weight_at: int
    # By bag.
    bag_scale: int
    # In sorted order.
    sorted_grad: int
    sorted_scale: int
    # By run.
    run_row: int
    run_span: int
    block_sums: int
    uniforms: int


def working_memory(like: Operands, length: int, bags: int, sorts: int) -> tuple[WorkingMemory, int]:
    """The offsets of the parts, and the size of the whole."""
    group = like.group
    members = math.prod(like.members)
    real = group.rows.compute_dtype.itemsize
    places = sorts * length
    runs = sorts * min(length, group.total_rows)
    weighted = like.weights.numel() > 0
    assert group.rows.rule is not None
    sizes = WorkingMemory(
        grad_at=8 * places,
        table_at=4 * places,
        bag_at=4 * places if group.divides or group.has_max else 0,
        weight_at=real * places if weighted else 0,
        bag_scale=real * sorts * bags if group.divides else 0,
        sorted_grad=8 * places,
        sorted_scale=real * places if weighted or group.divides else 0,
        run_row=8 * runs,
        run_span=8 * runs,
        block_sums=real * group.rows.dim * (members * length // KEYS_A_BLOCK.value),
        uniforms=real * members * len(group.tables) * len(group.rows.rule.prelude.outputs),
    )
    offsets = []
    end = 0
    for size in sizes:
        offsets.append(end)
        end += size + -size % _ALIGNMENT
    return WorkingMemory(*offsets), end
