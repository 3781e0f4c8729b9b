"""Prepares the arguments of a compiled function: finds its states, and packs its ids outside the graph."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from .._dense.state import Dense
from .._history.rewind import made_plain
from .._history.snapshot import Snapshot, settle
from .._tables.ids import Columns, Jagged, Packed, by_feature, is_keyed_jagged
from .._tables.keyed_jagged import can_pack_whole, split_whole
from .._tables.pack import borrowed
from .._tables.prepacked import Prepacked
from .._tables.spec import SPECS
from .._tables.state import Embeddings
from .._training.state import Batch, TrainState

_WITHOUT_STATES = {Tensor, Batch, Jagged, Columns, Packed, Dense}
_WITHOUT_LOOSE_IDS = {Tensor, Embeddings, TrainState, Columns, Packed, Dense}


class FoundStates:
    """The states among some arguments, and the snapshots outside them."""

    __slots__ = ("loose", "states")

    def __init__(self, arguments: object) -> None:
        self.states: list[Embeddings] = []
        self.loose: list[Tensor] = []
        self._visit(arguments)

    def _visit(self, tree: Any) -> None:
        kind = type(tree)
        if kind is Embeddings:
            self.states.append(tree)
        elif kind is TrainState:
            self._visit(tree.embeddings)
        elif kind is Snapshot:
            self.loose.append(tree)
        elif isinstance(tree, tuple | list):
            for child in tree:
                if type(child) not in _WITHOUT_STATES:
                    self._visit(child)
        elif isinstance(tree, dict):
            if not _WITHOUT_STATES.issuperset(map(type, tree.values())):
                self._visit(tuple(tree.values()))
        elif dataclasses.is_dataclass(kind):
            self._visit([getattr(tree, field.name, None) for field in dataclasses.fields(kind)])

    def has_snapshots(self) -> bool:
        return bool(self.loose) or any(Snapshot in map(type, state._buffers) for state in self.states)

    def plain_leaves(self) -> set[int]:
        """Makes every leaf plain, and returns the ids of the states' buffers. The caller holds `LOCK`."""
        plain = made_plain([buffer for state in self.states for buffer in state._buffers])
        for leaf in self.loose:
            settle(leaf)
        return plain


def prepacked(tree: Any, states: list[Embeddings]) -> Any:
    """`tree` with its dicts of ids packed. In the graph, each feature with 0 or 1 ids would be a case of its own."""
    kind = type(tree)
    if kind is tuple or kind is list:
        if _WITHOUT_LOOSE_IDS.issuperset(map(type, tree)):
            return tree
        return kind([child if type(child) in _WITHOUT_LOOSE_IDS else prepacked(child, states) for child in tree])
    if kind is Batch:
        return tree if type(tree.ids) in _WITHOUT_LOOSE_IDS else Batch(prepacked(tree.ids, states), tree.inputs)
    if kind is dict:
        return _prepacked_dict(tree, states) if tree else tree
    if is_keyed_jagged(tree):
        return _with_packed_form(tree, dict(split_whole(tree) if can_pack_whole(tree) else by_feature(tree)), states)
    return tree


def _prepacked_dict(tree: dict[str, Any], states: list[Embeddings]) -> dict[str, Any]:
    first = next(iter(tree.values()))
    if type(first) is Jagged or (isinstance(first, Tensor) and not first.is_floating_point()):
        packed = _with_packed_form(tree, tree, states)
        if packed is not tree:
            return packed
    if type(first) is Tensor:
        return tree
    return {name: prepacked(child, states) for name, child in tree.items()}


def _with_packed_form(ids: Any, named: dict[str, Any], states: list[Embeddings]) -> dict[str, Any]:
    """`named`, carrying `ids` packed for the first of `states` that has all of those features."""
    for state in states:
        if state._counters.dim() == 1 and named.keys() <= SPECS[state._key].features.keys():
            result = Prepacked(named)
            try:
                result.packed = borrowed(state, ids)
            except (TypeError, ValueError):  # perhaps not ids at all; if they are, the step will say what is wrong
                return named
            result.key = state._key
            return result
    return named
