"""Finds the states among the arguments of a compiled function."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from .._dense.state import Dense
from .._history.claims import Claim
from .._history.rewind import make_plain
from .._history.snapshot import Snapshot, settle
from .._optim.method import Method
from .._optim.tracing import has_changed
from .._tables.ids import Columns, Jagged, Packed
from .._tables.state import Embeddings
from .._training.batch import Batch
from .._training.state import TrainState

_WITHOUT_STATES = {Tensor, Batch, Jagged, Columns, Packed}


class FoundStates:
    """The states among some arguments, and the snapshots outside them."""

    __slots__ = ("changeable_rules", "loose", "states")

    def __init__(self, arguments: object) -> None:
        self.states: list[Embeddings] = []
        self.loose: list[Tensor] = []
        self.changeable_rules: list[Method] = []
        self._visit(arguments)

    def _visit(self, tree: Any) -> None:
        kind = type(tree)
        if kind is Embeddings:
            self.states.append(tree)
            self.changeable_rules += tree._spec.changeable_rules
        elif kind is Dense:
            self.changeable_rules += tree._spec.changeable_rules
        elif kind is Snapshot:
            self.loose.append(tree)
        elif isinstance(tree, tuple | list):
            for child in tree:
                if child is not None and type(child) not in _WITHOUT_STATES:
                    self._visit(child)
        elif isinstance(tree, dict):
            if not _WITHOUT_STATES.issuperset(map(type, tree.values())):
                self._visit(tuple(tree.values()))
        elif kind is TrainState:
            self._visit(tuple(vars(tree).values()))
        elif dataclasses.is_dataclass(kind):
            self._visit([getattr(tree, field.name, None) for field in dataclasses.fields(kind)])

    def has_snapshots(self) -> bool:
        return bool(self.loose) or any(Snapshot in map(type, state._buffers) for state in self.states)

    def has_stale_rule(self) -> bool:
        """Then no graph may run. Eager code refuses to update such a state, and still reads it."""
        return any(map(has_changed, self.changeable_rules))

    def claim(self, claim: Claim) -> None:
        """Has `claim` name the states' buffers, and then makes every leaf plain."""
        claim.leaves = {id(buffer) for state in self.states for buffer in state._buffers}
        for state in self.states:
            make_plain(state._buffers, keep=claim.leaves)
        for leaf in self.loose:
            settle(leaf)
