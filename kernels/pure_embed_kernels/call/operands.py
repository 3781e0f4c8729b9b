"""The operators' flat arguments, sorted by group and made ready for kernels."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .layout import Group, Layout
from .named_buffers import GroupState
from .vmap_axes import Members, by_member

NO_WEIGHTS = torch.empty(0, device="cpu")


@dataclass(slots=True)
class Operands:
    """One group's share of a call. Each tensor also has the member axes."""

    group: Group
    members: Members
    buffers: Sequence[Tensor]
    counters: Tensor
    hyper: Tensor  # [tables, hyper_count]
    ids: Tensor  # packed as `header` describes, or the matrix if the group says so
    weights: Tensor = NO_WEIGHTS  # the per-id weights of the features that have them, end to end
    # For translated ids, the temporary rows of each buffer that a lookup reads.
    temporary_rows: Sequence[Tensor] = ()

    @property
    def state(self) -> GroupState:
        return self.group.named(self.buffers)

    @property
    def index(self) -> Tensor:
        """The index of a keyed group."""
        return self.state.index

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """What bound kernels take in each call. The group and the members were fixed when they were bound."""
        return self.counters, self.hyper, self.ids, self.weights, *self.buffers, *self.temporary_rows

    @staticmethod
    def of(
        group: Group, members: Members, counters: Tensor, hyper: Tensor, ids: Tensor, weights: Tensor, *buffers: Tensor
    ) -> Operands:
        """Returns the operands whose `tensors` are these."""
        count = len(group.held.row_layouts)
        weights = NO_WEIGHTS if group.matrix_features else weights
        return Operands(group, members, buffers[:count], counters, hyper, ids, weights, temporary_rows=buffers[count:])


class Fetched(Operands):
    """A call whose rows have been read already, so that its buffers have a row for each position of the ids."""

    __slots__ = ()


def split(
    layout: Layout, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, members: Members = ()
) -> list[Operands]:
    """Sorts an operator's flat arguments into the `Operands` of each group."""
    calls = []
    for spans in layout.spans:
        hyper, ids, weights, *_ = *operands[spans.operands], NO_WEIGHTS  # a matrix of ids has none
        calls.append(Operands(spans.group, members, buffers[spans.buffers], counters, hyper, ids, weights))
    return calls


def laid_out(call: Operands) -> Operands:
    """Returns `call` as kernels read it. Each tensor is `by_member`, except a matrix of ids that they can read."""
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
    """Returns whether `laid_out` gave `ready` without changing anything, and would for ids of any other length."""
    is_same = all(map(operator.is_, call.tensors, ready.tensors))
    # A tensor of one element counts as contiguous, whatever its stride.
    return is_same and (bool(call.group.matrix_features) or call.ids.stride(-1) == call.weights.stride(-1) == 1)


def bags_in(group: Group, grads: Sequence[Tensor]) -> int:
    """Returns the number of output rows over all features."""
    if group.joined_width:
        return grads[0].shape[-2] * len(group.features)
    return sum(grad.shape[-2] for grad in grads)


def _readable_matrix(group: Group, matrix: Tensor, members: Members) -> Tensor:
    """Returns ids that kernels can read: int64, with the ids of a bag adjacent. Other strides may be any."""
    if matrix.dtype != torch.int64:
        matrix = matrix.long()
    is_shared = matrix.shape[:-3] == (1,)
    if members and not is_shared:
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
    """Returns the number of elements from the end of a feature's bag to the start of its next one."""
    bags, _, length = matrix.shape[-3:]
    return matrix.stride(-3) - length if bags > 1 else 0


def feature_gradients(group: Group, grads: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns a gradient for each feature. Those of a joined gradient are views of its columns."""
    if not group.joined_width:
        return grads
    return [grads[0].narrow(-1, feature.joined_column, group.rows.dim) for feature in group.features]


def end_to_end(grads: Sequence[Tensor], members: Members, spare_rows: int = 0) -> Tensor:
    """Joins the features' gradients into one `by_member` tensor, with `spare_rows` more rows for each member."""
    if spare_rows:
        grads = [*grads, grads[0].new_empty((*members, spare_rows, grads[0].shape[-1]))]
    if members and len({grad.shape[:-2] for grad in grads}) > 1:
        shape = torch.broadcast_shapes(*(grad.shape[:-2] for grad in grads))
        grads = [grad.expand(*shape, -1, -1) for grad in grads]
    return by_member(torch.cat(list(grads), -2) if len(grads) > 1 else grads[0], members)
