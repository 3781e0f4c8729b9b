"""The operators' flat arguments, sorted by group and made ready for kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import Group, Layout
from .members import Members, by_member

_NO_WEIGHTS = torch.empty(0, device="cpu")


class Operands(NamedTuple):
    """One group's share of a call. Each tensor also has the member axes."""

    group: Group
    members: Members
    buffers: Sequence[Tensor]
    counters: Tensor
    hyper: Tensor  # [tables, hyper_count]
    ids: Tensor  # packed as `header` describes, or the matrix if the group says so
    weights: Tensor = _NO_WEIGHTS  # the per-id weights of the features that have them, end to end


def split(
    layout: Layout, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, members: Members = ()
) -> list[Operands]:
    return [
        Operands(spans.group, members, buffers[spans.buffers], counters, *operands[spans.operands])
        for spans in layout.spans
    ]


def laid_out(call: Operands) -> Operands:
    """`call` with all but its buffers as kernels read them: `by_member`, but for a matrix that can stay as it is."""
    group, members, buffers, counters, hyper, ids, weights = call
    if group.matrix_features:
        ids = _readable_matrix(group, ids, members)
    else:
        ids = by_member(ids, members)
        weights = by_member(weights, members)
    return Operands(group, members, buffers, by_member(counters, members), by_member(hyper, members), ids, weights)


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
