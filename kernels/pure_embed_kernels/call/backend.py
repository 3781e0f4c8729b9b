"""The protocols of a back end. It binds its kernels to one call, and then runs them for all calls that are alike.

Calls are alike if their tensors have the same sizes, strides, dtypes and devices. Only the lengths of packed ids and
their weights may differ. Every call has been checked, and has passed through `laid_out`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .layout import Group
from .operands import Operands
from .row_format import RowFormat
from .undo_log import History, MemberHistory


class Change(Protocol):
    """A change to some rows of a group's buffers, which can no longer fail on bad input.

    It refers to none of the buffers, because a view of one would keep the hand-over from taking it.
    """

    def write(self, buffers: Sequence[Tensor], history: History | None) -> None:
        """Changes `buffers` in place, each row after its old value is in `history`.

        They are contiguous, with a copy for each member. `history` is None if no older state depends on them.
        """


class PreparedUpdate(Change, Protocol):
    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        """In place of `write`, stores each touched row's id, and what `summary` makes of its gradient."""


class UpdateOfMembers:
    """The update of a stack whose members were prepared one after another."""

    def __init__(self, updates: Sequence[PreparedUpdate]) -> None:
        self.updates = updates

    def write(self, buffers: Sequence[Tensor], history: History | None) -> None:
        stacked = [buffer.flatten(0, -3) for buffer in buffers]
        for member, update in enumerate(self.updates):
            member_history = history and MemberHistory(history, first_row=member * buffers[0].shape[-2])
            update.write([buffer[member] for buffer in stacked], member_history)

    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        for update, member_rows, member_sums in zip(
            self.updates, rows.flatten(0, -2), sums.flatten(0, -3), strict=True
        ):
            update.sum_rows(summary, member_rows, member_sums)


class BoundLookup(Protocol):
    def __call__(
        self, out: Tensor, counters: Tensor, hyper: Tensor, ids: Tensor, weights: Tensor, /, *buffers: Tensor
    ) -> None:
        """Fills `out`: the rows of one feature after another, or this group's columns of joined activations.

        The other arguments are `Operands.tensors`.
        """


class BoundUpdate(Protocol):
    def __call__(
        self,
        grads: Sequence[Tensor],
        where: Tensor | None,
        new_counters: Tensor,
        counters: Tensor,
        hyper: Tensor,
        ids: Tensor,
        weights: Tensor,
        /,
        *buffers: Tensor,
    ) -> PreparedUpdate:
        """Checks and sorts the ids, and writes only `new_counters`. The arguments after that are `Operands.tensors`."""


class PlainUpdate(Protocol):
    def __call__(
        self,
        grads: Sequence[Tensor],
        where: Tensor | None,
        new_counters: Tensor,
        counters: Tensor,
        hyper: Tensor,
        ids: Tensor,
        weights: Tensor,
        /,
        *buffers: Tensor,
        reading: Operands | None = None,
    ) -> PreparedUpdate:
        """Prepares as a `BoundUpdate` does, in a device's kernels.

        Max pooling gives the gradient to the maxima of a lookup of these ids, or of `reading` if that is given.
        """


class Backend(Protocol):
    """The kernels of one plain group, on one device and stream. What it binds keeps no tensor of `like`."""

    def __init__(self, group: Group, device: torch.device) -> None: ...

    def bind_lookup(self, like: Operands, bags: int) -> BoundLookup:
        """Binds the lookup for calls like this one. `bags` counts the output rows over all features."""

    def bind_update(self, like: Operands, grads: Sequence[Tensor]) -> PlainUpdate:
        """Binds the update for calls like this one. `grads` are contiguous: one for each feature, or the joined one."""
