"""What a back end provides. It binds its kernels to a kind of call once, and then runs them many times.

Calls are of one kind if their tensors have the same sizes, strides, dtypes and devices. Only the lengths of packed
ids and their weights may differ. Every call has been checked, and `laid_out`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from .layout import Group
from .operands import Operands
from .rows import Line, RowFormat
from .undo import LateCount, UndoLog


class Keeper(Protocol):
    def __call__(self, buffers: range, rows: Tensor | range, *, are_zeros: bool = False) -> None:
        """Saves for older states what these rows of these buffers hold now. It passes over row -1.

        Rows are numbered across members. If they are known to be zeros, they are not read.
        """


# Changes a group's buffers in torch, each row after it has been given to the keeper. It can no longer fail.
Edit: TypeAlias = Callable[[Sequence[Tensor], Keeper], None]


def keep_nothing(buffers: range, rows: Tensor | range, *, are_zeros: bool = False) -> None:
    """For buffers that no older state depends on."""


class Writer(Protocol):
    """A change to some rows of a group's buffers, which can no longer fail on bad input."""

    edit: Edit | None  # what must be done before `apply`
    lines: tuple[Line, ...]  # of the first buffers, which are those that `apply` changes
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


class Unseen(NamedTuple):
    """The keys of a call that are not stored, with repeats. Guest n stands for number n of them.

    A device that must not wait has an entry for every position. Those that hold no such key have the number of tables
    as their table.
    """

    keys: Tensor
    tables: Tensor
    positions: Tensor


class Found(NamedTuple):
    ids: Tensor  # packed and translated
    unseen: Unseen | None  # None if there are known to be none
    keys: Tensor | None = None  # a copy of the ids as they were given, if one was asked for


class Finder(Protocol):
    def __call__(self, call: Operands, *, keep_keys: bool = False) -> Found: ...

    def has_same_keys(self, call: Operands, earlier: Found) -> bool:
        """It may say no whenever finding out is not worth it."""


class NewRows(NamedTuple):
    rows: Tensor  # of the buffers, ascending but for those that are -1 and stand for none
    keys: Tensor
    tables: Tensor


class KeyKernels(Protocol):
    """What a device does with a keyed group's index, for one member. The group's tables have their present sizes."""

    def bind_find(self, like: Operands, bags: int) -> Finder: ...

    def write_first(self, call: Operands, buffers: Sequence[Tensor], new: NewRows) -> None:
        """Gives rows of the weights and slots their first values."""

    def link(self, index: Tensor, spans: Tensor, new: NewRows) -> None:
        """Enters keys whose rows follow all others of their tables. `spans` is from `table_spans`."""

    def relink(self, index: Tensor, stored: int) -> None:
        """Makes the chains of one table's index anew, from its keys."""
