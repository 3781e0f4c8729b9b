"""The operators' flat arguments, sorted by group and made ready for kernels."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .layout import Group, Layout
from .members import Members, by_member

_NO_WEIGHTS = torch.empty(0, device="cpu")


@dataclass(slots=True)
class Operands:
    """One group's share of a call. Each tensor also has the member axes."""

    group: Group
    members: Members
    buffers: Sequence[Tensor]
    counters: Tensor
    hyper: Tensor  # [tables, hyper_count]
    ids: Tensor  # packed as `header` describes, or the matrix if the group says so
    weights: Tensor = _NO_WEIGHTS  # the per-id weights of the features that have them, end to end
    _: KW_ONLY  # the rest are only for translated ids
    guests: Sequence[Tensor] = ()  # a buffer of them for each that a lookup reads
    reading: Operands | None = None  # the lookup that finds an update's maxima, as new keys have no rows yet


def split(
    layout: Layout, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, members: Members = ()
) -> list[Operands]:
    return [
        Operands(spans.group, members, buffers[spans.buffers], counters, *operands[spans.operands])
        for spans in layout.spans
    ]


def laid_out(call: Operands) -> Operands:
    """`call` as kernels read it: each tensor `by_member`, but for a matrix that can stay as it is."""
    group, members = call.group, call.members
    return Operands(
        group=group,
        members=members,
        buffers=[by_member(buffer, members) for buffer in call.buffers],
        counters=by_member(call.counters, members),
        hyper=by_member(call.hyper, members),
        ids=_readable_matrix(group, call.ids, members) if group.matrix_features else by_member(call.ids, members),
        weights=call.weights if group.matrix_features else by_member(call.weights, members),
    )


def is_laid_out(call: Operands, ready: Operands) -> bool:
    """Whether `laid_out` gave `ready` without changing anything, and would for ids of any other length."""
    is_same = all(map(operator.is_, _tensors_of(call), _tensors_of(ready)))
    # A tensor of one element counts as contiguous, whatever its stride.
    return is_same and (bool(call.group.matrix_features) or call.ids.stride(-1) == call.weights.stride(-1) == 1)


def _tensors_of(call: Operands) -> tuple[Tensor, ...]:
    return *call.buffers, call.counters, call.hyper, call.ids, call.weights


def bags_in(group: Group, grads: Sequence[Tensor]) -> int:
    """The output rows over all features."""
    if group.joined_width:
        return grads[0].shape[-2] * len(group.features)
    return sum(grad.shape[-2] for grad in grads)


def _readable_matrix(group: Group, matrix: Tensor, members: Members) -> Tensor:
    """Kernels take any strides between bags and between features, if the ids of a bag are neighbours."""
    if matrix.dtype != torch.int64:
        matrix = matrix.long()
    if members:
        return _feature_by_feature(matrix, members)
    if matrix.shape[-1] == 1:
        return matrix
    # Without pooling every id is a bag, and bags must be evenly spaced.
    if matrix.stride(-1) != 1 or group.has_unpooled:
        return _feature_by_feature(matrix, members)
    return matrix


def _feature_by_feature(matrix: Tensor, members: Members) -> Tensor:
    return by_member(matrix.transpose(-3, -2), members).transpose(-3, -2)


def matrix_gap(matrix: Tensor) -> int:
    """Elements from the end of a feature's bag to the start of its next one."""
    bags, _, length = matrix.shape[-3:]
    return matrix.stride(-3) - length if bags > 1 else 0


def feature_columns(group: Group, joined: Tensor) -> list[Tensor]:
    """A view of each feature's part of joined activations."""
    return [joined.narrow(-1, feature.joined_column, group.rows.dim) for feature in group.features]


def end_to_end(grads: Sequence[Tensor], members: Members, spare_rows: int = 0) -> Tensor:
    """One `by_member` tensor of the features' gradients, then `spare_rows` rows for each member to write to."""
    if spare_rows:
        grads = [*grads, grads[0].new_empty((*members, spare_rows, grads[0].shape[-1]))]
    if members and len({grad.shape[:-2] for grad in grads}) > 1:
        shape = torch.broadcast_shapes(*(grad.shape[:-2] for grad in grads))
        grads = [grad.expand(*shape, -1, -1) for grad in grads]
    return by_member(torch.cat(list(grads), -2) if len(grads) > 1 else grads[0], members)
