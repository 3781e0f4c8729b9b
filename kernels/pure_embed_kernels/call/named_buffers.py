"""The buffers of a group by name. Kernels and pytrees take them as a list, in the order of `Group.buffer_names`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from torch import Tensor

from .row_format import CHANGED, SOURCE, USED

BufferName: TypeAlias = tuple[str, ...]  # what a buffer holds, as the end of its tables' names in a checkpoint
WEIGHTS: BufferName = ("weights",)
KEYS: BufferName = ("keys",)
LAST_USED: BufferName = (USED.name,)
LAST_CHANGED: BufferName = (CHANGED.name,)
SOURCE_CHECKSUM: BufferName = (SOURCE.name,)
RowValues: TypeAlias = Mapping[BufferName, Tensor]  # the same rows of some of a table's buffers


def slot_name(name: str) -> BufferName:
    return "slots", name


class GroupState(dict[BufferName, Tensor]):
    """A group's buffers by name. Each holds the rows of all the group's tables."""

    @property
    def weights(self) -> Tensor:
        return self[WEIGHTS]

    @property
    def last_used(self) -> Tensor:
        """The step of each row's last update. Only tables that evict have it."""
        return self[LAST_USED]

    @property
    def index(self) -> Tensor:
        """The index of keyed tables, which `key_index.py` describes."""
        return self[KEYS]

    @property
    def row_buffers(self) -> dict[BufferName, Tensor]:
        """All buffers but the index, each of whose rows also holds the chains of other rows."""
        return {name: buffer for name, buffer in self.items() if name != KEYS}
