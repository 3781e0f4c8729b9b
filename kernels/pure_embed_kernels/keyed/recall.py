"""Lets an update use the rows that its lookup found, as comparing keys is ten times as fast as finding them again."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..call.backend import Finder, Found
from ..call.layout import Group, kept_with_group
from ..call.operands import Operands

_LATEST = "pure_embed_latest_lookup"  # an attribute of the index's storage, so that it goes when the table does


class _Lookup(NamedTuple):
    counters: Tensor  # whatever changes a table's keys makes new ones, so they name the state of the index
    readers: object
    found: Found


@kept_with_group
def _readers(group: Group) -> object:
    """All of a description that the rows of its ids depend on."""
    return group.tables, [(feature.table, feature.pooling, feature.padding_id) for feature in group.features]


def remember(call: Operands, found: Found) -> None:
    """Once the lookup is done with it, as an update writes to it."""
    setattr(call.buffers[-1].untyped_storage(), _LATEST, _Lookup(call.counters, _readers(call.group), found))


def recall(call: Operands, finder: Finder) -> Found | None:
    latest = call.buffers[-1].untyped_storage().__dict__.pop(_LATEST, None)
    if latest is None or latest.counters is not call.counters or latest.readers != _readers(call.group):
        return None
    return latest.found if finder.has_same_keys(call, latest.found) else None
