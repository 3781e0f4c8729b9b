"""The protocols for what a back end does with one member's index of keys. `key_index.py` describes the index."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .key_index import INDEX_ROW
from .layout import Group
from .operands import Operands
from .row_format import RowFormat
from .undo_log import Log

# A list of keys is an int64 tensor with a row for each of these fields, and a column, or *entry*, for each key.
KEY, KEY_TABLE = range(2)
# A call's list of unseen keys also has their positions among its ids.
KEY_POSITION, UNSEEN_HEIGHT = range(2, 4)
# A list of new keys also has the two rows of the index that storing each one changes, and what those rows held.
NEW_ROW, HEAD_ROW, OLD_KEY_ROW = range(2, 5)
OLD_HEAD_ROW = OLD_KEY_ROW + INDEX_ROW.width
NEW_HEIGHT = OLD_HEAD_ROW + INDEX_ROW.width


class Found:
    """A call's ids, packed and translated, and the keys among them that are not stored.

    Temporary row n stands for entry n of `unseen`, in which keys may repeat. Only the first `count` entries are
    filled. A device that must not wait has an entry for every position, and gives those that hold no such key the
    number of tables as their table.
    """

    __slots__ = ("count", "ids", "unseen")

    def __init__(self, ids: Tensor, unseen: Tensor, count: int) -> None:
        self.ids = ids
        self.unseen = unseen
        self.count = count


class NewKeys(Log):
    """The keys that an update stores, in order of table and key. They are also the log that takes them out again.

    An entry whose row is -1 stands for no key.
    """

    def __init__(self, listed: Tensor, rows: RowFormat) -> None:
        self.listed = listed
        self.rows = rows
        self.size = listed.nbytes

    def entries(self, buffer: int) -> tuple[Tensor, Tensor]:
        listed = self.listed[:, self.listed[NEW_ROW] >= 0]
        if buffer < len(self.rows.row_layouts):  # rows that no key has are zeros
            width, dtype = self.rows.row_layouts[buffer]
            return listed[NEW_ROW], listed.new_zeros((listed.shape[1], width), dtype=dtype)
        old_index_rows = torch.cat([listed[OLD_KEY_ROW:OLD_HEAD_ROW].T, listed[OLD_HEAD_ROW:].T])
        return torch.cat([listed[NEW_ROW], listed[HEAD_ROW]]), old_index_rows.contiguous()


class KeyChange(NamedTuple):
    """The rows `leaving` lose their keys, and then `rows` get `keys`. Rows are counted from their table's first."""

    leaving: Tensor
    rows: Tensor
    keys: Tensor


class Admitted(Protocol):
    """The unseen keys of an update that are to be stored, before they have rows."""

    is_known_to_fit: bool

    def counts(self) -> list[int]:
        """Returns their number in each table. It waits for the device."""

    def number(self, index: Tensor, ids: Tensor, new_counters: Tensor) -> NewKeys:
        """Gives them the rows after the stored ones, puts those into `ids`, and counts them in `new_counters`.

        For `UnseenKeys.NUMBERED` it gives them numbers from each table's capacity on, and only changes `ids`.
        """

    def store(self, buffers: Sequence[Tensor], new: NewKeys) -> None:
        """Gives their rows the first values, and enters them in the index, which is the last of `buffers`."""


class KeyKernels(Protocol):
    """The kernels of an index, bound to calls that are alike. `group` has the tables' present capacities."""

    group: Group

    def __init__(self, like: Operands, bags: int) -> None: ...

    @property
    def find(self) -> Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Found]:
        """Translates keys. It takes the counters, the hyperparameters, the ids, their weights and the index."""

    def first_values(self, found: Found, counters: Tensor, hyper: Tensor) -> list[Tensor]:
        """Returns the weights and each slot that the call reads, with a row for each entry of `found.unseen`."""

    def admit(
        self, found: Found, counters: Tensor, hyper: Tensor, where: Tensor | None, new_counters: Tensor
    ) -> Admitted:
        """Sorts the unseen keys and draws which are admitted. It counts the refused ones in `new_counters`."""

    @staticmethod
    def relink(index: Tensor, stored: int) -> None:
        """Makes the chains of one table's index anew, from its keys."""

    @staticmethod
    def mend(index: Tensor, change: KeyChange, keep: Callable[[Tensor], None]) -> None:
        """Changes one table's index at the cost of those keys. `keep` first gets the rows that may change."""
