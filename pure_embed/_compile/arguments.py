"""Makes the arguments of a compiled function fit for its graphs, and compiles one if none fits."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pure_embed_kernels.private_torch.tracer import hide_length

from .._base.from_arrays import column_names, is_data_frame
from .._base.pytrees import PyTree
from .._dense.state import Dense
from .._history.rewind import make_plain
from .._history.running_calls import RunningCall
from .._history.snapshot import Snapshot, settle
from .._ids.containers import Columns, Jagged, KeyedJagged, Packed, is_keyed_jagged, with_tensors
from .._ids.from_torchrec import by_key, for_features
from .._optim.trace_rules import has_changed
from .._tables.state import Embeddings
from .._training.batch import Batch
from .._training.micro_batches import MicroBatches
from .eager_fallback import NotCompiled
from .graph_cache import Graphs

_WITHOUT_STATES = {Tensor, Batch, Jagged, Columns, Packed, type(None)}


class FoundStates:
    """The states among some arguments, and the snapshots outside them."""

    def __init__(self, arguments: object) -> None:
        self.states: list[Embeddings] = []
        self.dense: list[Dense] = []
        self.loose: list[Tensor] = []
        self._visit(arguments)
        parts: list[Embeddings | Dense] = [*self.states, *self.dense]
        self.changeable_rules = [rule for part in parts for rule in part._spec.changeable_rules]

    def _visit(self, tree: PyTree) -> None:
        kind = type(tree)
        if kind is Embeddings:
            self.states.append(tree)
        elif kind is Dense:
            self.dense.append(tree)
        elif kind is Snapshot:
            self.loose.append(tree)
        elif isinstance(tree, tuple | list):
            if not _WITHOUT_STATES.issuperset(map(type, tree)):
                for child in tree:
                    self._visit(child)
        elif isinstance(tree, dict):
            self._visit(tuple(tree.values()))
        elif dataclasses.is_dataclass(kind) and kind not in _WITHOUT_STATES:
            self._visit([getattr(tree, field.name, None) for field in dataclasses.fields(kind)])

    def leaves(self) -> set[int]:
        """Returns the `id` of each of the states' buffers."""
        return {id(buffer) for state in self.states for buffer in state._buffers}

    def has_snapshots(self) -> bool:
        return bool(self.loose) or any(Snapshot in map(type, state._buffers) for state in self.states)

    def has_stale_rule(self) -> bool:
        """Then no graph may run. Eager code refuses to update such a state, and still reads it."""
        return any(map(has_changed, self.changeable_rules))

    def make_plain(self, call: RunningCall) -> None:
        """Brings old states back. The caller is among the running calls, so no other thread takes them afterwards."""
        leaves = self.leaves()
        for state in self.states:
            make_plain(state._buffers, keep=leaves, call=call)
        for leaf in self.loose:
            settle(leaf)


def _map_ids(change: Callable[[Any], Any], tree: PyTree, states: Sequence[Embeddings]) -> PyTree:
    """Returns `tree` with `change` applied to each `KeyedJaggedTensor`, and each dict or frame that names features."""
    kind = type(tree)
    if kind is Tensor:
        return tree
    if kind is tuple or kind is list:
        return _unless_same(tree, kind(_map_ids(change, child, states) for child in tree))
    if kind is MicroBatches:
        batches = _map_ids(change, tree.batches, states)
        return tree if batches is tree.batches else MicroBatches(batches)
    if kind is Batch:
        ids = _map_ids(change, tree.ids, states)
        return tree if ids is tree.ids else Batch(ids, tree.inputs)
    names = set(tree) if kind is dict else set(column_names(tree)) if is_data_frame(tree) else None
    if is_keyed_jagged(tree) or (names is not None and any(names <= state._spec.features.keys() for state in states)):
        return change(tree)
    if kind is dict:
        values = list(tree.values())
        changed = _map_ids(change, values, states)
        return tree if changed is values else dict(zip(tree, changed, strict=True))
    return tree


def _unless_same(old: Sequence[object], new: Sequence[object]) -> Sequence[object]:
    return old if all(mine is theirs for mine, theirs in zip(old, new, strict=True)) else new


def with_tensor_ids(tree: PyTree, states: Sequence[Embeddings]) -> PyTree:
    """Turns the ids that a graph cannot take, those of NumPy, pandas and TorchRec and nested ones, into plain ones."""

    def change(ids: Any) -> dict[str, Any]:
        return _as_dict(ids, states) if is_keyed_jagged(ids) else with_tensors(ids)

    try:
        return _map_ids(change, tree, states)
    except ValueError as error:  # they may be meant for a module, and not for a lookup
        raise NotCompiled(f"Its ids could not be made tensors. {error}") from None


def _as_dict(ids: KeyedJagged, states: Sequence[Embeddings]) -> dict[str, Jagged]:
    """Which features read the keys is for the state to say."""
    if len({state._key for state in states}) == 1:
        return for_features(states[0], ids)
    if ids.inverse_indices_or_none() is not None:
        raise ValueError(
            "This KeyedJaggedTensor has inverse indices, which a compiled function can apply only if one kind of "
            "state is among its arguments. Pass pe.pack(emb, ids) in its place."
        )
    return by_key(ids)


def _is_well_formed(bags: object) -> bool:
    """Any other keeps its sizes, so that the error can show them."""
    if type(bags) is not Jagged or not isinstance(bags.values, Tensor):
        return False
    return bags.weights is None or getattr(bags.weights, "shape", None) == bags.values.shape


def _with_open_lengths(tree: PyTree, states: Sequence[Embeddings]) -> PyTree:
    """Hides from the compiler how many ids each pooled `Jagged` has.

    It treats the sizes 0 and 1 apart, so every choice of features with so few ids would be a graph of its own.
    """
    pooled = {name for state in states for name, feature in state._spec.features.items() if feature.pooling}

    def hidden(tensor: object) -> PyTree:
        if type(tensor) is not Tensor or tensor.dim() != 1 or tensor.requires_grad:
            return tensor
        alias = tensor.detach()  # the mark is an attribute, which the caller's tensor must not get
        hide_length(alias)
        return alias

    def change(ids: dict[str, Any]) -> dict[str, Any]:
        chosen = {name: bags for name, bags in ids.items() if name in pooled and _is_well_formed(bags)}
        opened = {
            name: Jagged(hidden(bags.values), bags.offsets, hidden(bags.weights)) for name, bags in chosen.items()
        }
        return ids | opened if opened else ids

    return _map_ids(change, tree, states)


def compile_and_run(
    graphs: Graphs, args: tuple[Any, ...], kwargs: dict[str, Any], states: Sequence[Embeddings]
) -> PyTree:
    """Runs a function for which no graph was found, or else raises `NotCompiled`."""
    can_grow = any(state._spec.can_grow for state in states)  # then a call that finds a table full starts again
    given = args, kwargs
    opened = _with_open_lengths(given, states) if graphs.hides_lengths else given
    if opened is given:
        return graphs.compile_and_run(args, kwargs, may_run_twice=can_grow)
    with contextlib.suppress(NotCompiled):
        return graphs.compile_and_run(opened[0], opened[1], may_run_twice=can_grow)
    result = graphs.compile_and_run(args, kwargs, may_run_twice=can_grow)
    graphs.hides_lengths = False  # the function branches on one
    return result
