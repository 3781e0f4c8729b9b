"""What a back end provides. It binds its kernels to a kind of call once, and then runs them many times.

Calls are of one kind if their tensors have the same sizes, strides, dtypes and devices. Only the lengths of packed
ids and their weights may differ. Every call has been checked, and `laid_out`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .layout import Group
from .operands import Operands
from .rows import Line, RowFormat
from .undo import LateCount, UndoLog


class Writer(Protocol):
    """A change to some rows of a group's buffers, which can no longer fail on bad input."""

    lines: tuple[Line, ...]  # of the buffers
    capacity: int  # the most rows that it changes
    late_count: LateCount | None  # how many it does change, if only the device knows
    logs_rows_once: bool  # whether it heeds `UndoLog.logged_rows`, and adds to a log that is partly filled

    def apply(self, buffers: Sequence[Tensor], log: UndoLog | None) -> None:
        """Changes `buffers` in place, each row after its old value is in `log`.

        They are contiguous, with a copy for each member.
        """


class PreparedUpdate(Writer, Protocol):
    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        """In place of `apply`: stores each touched row's id, and what `summary` makes of its gradient."""


class BoundLookup(Protocol):
    def __call__(self, call: Operands, out: Tensor) -> None:
        """Fills `out`: the rows of one feature after another, or this group's columns of joined activations."""


class BoundUpdate(Protocol):
    def __call__(
        self, call: Operands, grads: Sequence[Tensor], where: Tensor | None, new_counters: Tensor
    ) -> PreparedUpdate:
        """Checks and sorts the ids. It writes nothing but their faults, which it adds to `new_counters`."""


class Backend(Protocol):
    """The kernels of one group, on one device and stream. What it binds keeps no tensor of `like`."""

    def __init__(self, group: Group, device: torch.device) -> None: ...

    def bind_lookup(self, like: Operands, bags: int) -> BoundLookup:
        """`bags` counts the output rows over all features."""

    def bind_update(self, like: Operands, grads: Sequence[Tensor]) -> BoundUpdate:
        """`grads` are contiguous: one for each feature, or the joined one."""
