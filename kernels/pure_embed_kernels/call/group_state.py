"""The buffers of a group by name. Kernels and pytrees take them as a list, in the order of `Group.kinds`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from torch import Tensor

from .rows import CHANGED, SOURCE, USED

Kind: TypeAlias = tuple[str, ...]  # what a buffer holds, as the end of its tables' names in a checkpoint
WEIGHTS: Kind = ("weights",)
KEYS: Kind = ("keys",)
LAST_USED: Kind = (USED.name,)
LAST_CHANGED: Kind = (CHANGED.name,)
SOURCE_CHECKSUM: Kind = (SOURCE.name,)
Lines: TypeAlias = Mapping[Kind, Tensor]  # the same rows of some of a table's buffers


def slot_kind(name: str) -> Kind:
    return "slots", name


class GroupState(dict[Kind, Tensor]):
    """Each buffer has a line for every row of the group's tables."""

    @property
    def weights(self) -> Tensor:
        return self[WEIGHTS]

    @property
    def last_used(self) -> Tensor:
        """Of tables that evict."""
        return self[LAST_USED]

    @property
    def index(self) -> Tensor:
        """Of keyed tables. `keying.py` describes it."""
        return self[KEYS]

    @property
    def row_buffers(self) -> dict[Kind, Tensor]:
        """All but the index, whose lines also hold the chains of other rows."""
        return {kind: buffer for kind, buffer in self.items() if kind != KEYS}
