"""What a back end provides. It binds its kernels to a group and a device once, and then runs them many times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .layout import Group
from .operands import Operands
from .rows import Line, RowFormat
from .undo import UndoLog


class Writer(Protocol):
    """A change to some rows of a group's buffers, which can no longer fail on bad input."""

    lines: tuple[Line, ...]  # of the buffers
    capacity: int  # the most rows that it changes
    logs_rows_once: bool  # whether it heeds `UndoLog.logged_rows`, and adds to a log that is partly filled

    def apply(self, buffers: Sequence[Tensor], log: UndoLog | None) -> None:
        """Changes `buffers` in place, each row after its old value is in `log`.

        They are contiguous, with a copy for each member.
        """


class PreparedUpdate(Writer, Protocol):
    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        """In place of `apply`: stores each touched row's id, and what `summary` makes of its gradient."""


class Backend(Protocol):
    """Kernels bound to one group on one device. The operands have been checked, and `laid_out`."""

    def __init__(self, group: Group, device: torch.device) -> None: ...

    def lookup(self, call: Operands, out: Tensor) -> None:
        """Fills `out`: the rows of one feature after another, or this group's columns of joined activations."""

    def prepare_update(
        self, call: Operands, grads: Sequence[Tensor], where: Tensor | None, new_counters: Tensor
    ) -> PreparedUpdate:
        """Checks and sorts the ids. It writes nothing but their faults, which it adds to `new_counters`.

        The result does not hold `call.buffers`, which would keep the caller from taking them over.
        """
