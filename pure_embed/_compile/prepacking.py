"""Packs the dicts of ids among a compiled function's arguments, outside its graph.

In the graph, each feature with 0 or 1 ids would be a case of its own, and each tensor would have guards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._base.arrays import is_data_frame
from .._dense.state import Dense
from .._tables.ids import ONLY_TENSORS, Columns, Jagged, KeyedJagged, Packed, is_keyed_jagged, with_tensors
from .._tables.keyed_jagged import by_key, for_features
from .._tables.pack import borrowed
from .._tables.prepacked import Prepacked
from .._tables.state import Embeddings
from .._training.batch import Batch
from .._training.state import TrainState

_WITHOUT_LOOSE_IDS = {Tensor, Embeddings, TrainState, Columns, Packed, Dense}


class Prepacker:
    """For one call. The dicts that it makes must not outlast that, as their tensors may be changed afterwards."""

    __slots__ = ("made", "packs", "states")

    def __init__(self, states: Sequence[Embeddings], packs: bool) -> None:
        self.states = states
        self.packs = packs  # if not, it only turns each `KeyedJaggedTensor` into a dict
        self.made: list[Prepacked] = []

    def packed(self, tree: Any) -> Any:
        kind = type(tree)
        if kind is tuple or kind is list:
            if _WITHOUT_LOOSE_IDS.issuperset(map(type, tree)):
                return tree
            return kind([child if type(child) in _WITHOUT_LOOSE_IDS else self.packed(child) for child in tree])
        if kind is Batch:
            return tree if type(tree.ids) in _WITHOUT_LOOSE_IDS else Batch(self.packed(tree.ids), tree.inputs)
        if kind is dict:
            return self._packed_dict(tree) if tree else tree
        if is_data_frame(tree) and self._names_features(tree):
            return self.packed(with_tensors(tree))
        if is_keyed_jagged(tree):
            return self._with_packed_form(tree, self._as_dict(tree))
        return tree

    def _as_dict(self, ids: KeyedJagged) -> dict[str, Jagged]:
        """The compiler does better with a dict. Which features read the keys is for the state to say."""
        if len({state._key for state in self.states}) == 1:
            return for_features(self.states[0], ids)
        if ids.inverse_indices_or_none() is not None:
            raise ValueError(
                "This KeyedJaggedTensor has inverse indices, which a compiled function can apply only if one kind of "
                "state is among its arguments. Pass pe.pack(emb, ids) in its place."
            )
        return by_key(ids)

    def _packed_dict(self, tree: dict[str, Any]) -> dict[str, Any]:
        first = next(iter(tree.values()))
        if not ONLY_TENSORS.issuperset(map(type, tree.values())) and self._names_features(tree):
            tree = with_tensors(tree)
            first = next(iter(tree.values()))
        if type(first) is Jagged or (isinstance(first, Tensor) and not first.is_floating_point()):
            packed = self._with_packed_form(tree, tree)
            if packed is not tree:
                return packed
        if type(first) is Tensor:
            return tree
        return {name: self.packed(child) for name, child in tree.items()}

    def _names_features(self, named: Any) -> bool:
        return any(set(named) <= state._spec.features.keys() for state in self.states)

    def _with_packed_form(self, ids: Any, named: dict[str, Any]) -> dict[str, Any]:
        """`named`, carrying `ids` packed for the first state that has all of those features."""
        for state in self.states if self.packs else ():
            if state._counters.dim() == 1 and named.keys() <= state._spec.features.keys():
                result = Prepacked(named)
                try:
                    result.packed = borrowed(state, ids)
                except (TypeError, ValueError):  # perhaps not ids at all; if they are, the step will say what is wrong
                    return named
                result.key = state._key
                self.made.append(result)
                return result
        return named

    def expire(self) -> None:
        """In case the function kept one through a side effect."""
        for each in self.made:
            each.key = None


def keeping_prepacked_in(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, but its tracing fails if it would return a `Prepacked`. Then it is compiled for plain dicts."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if _holds_prepacked(result):
            raise TypeError("The function returns its ids.")
        return result

    return checked


def _holds_prepacked(value: object) -> bool:
    if isinstance(value, (Tensor, Embeddings, Dense, Packed)):
        return False
    if isinstance(value, Prepacked):
        return True
    for child in _children(value):  # noqa: SIM110  (quicker to trace)
        if _holds_prepacked(child):
            return True
    return False


def _children(value: Any) -> Sequence[object]:
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, dict):
        return list(value.values())
    if hasattr(type(value), "__dataclass_fields__"):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if hasattr(value, "__dict__") and not callable(value):
        return list(vars(value).values())
    return ()
