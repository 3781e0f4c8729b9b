"""Prepares the arguments of a compiled function for its graphs, and compiles a new graph if none fits them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pure_embed_kernels.private_torch.tracer import hide_length

from .._base.from_arrays import column_names, is_data_frame
from .._base.nests import instances_in
from .._base.pytrees import PyTree
from .._dense.state import Dense
from .._history.rewind import make_plain
from .._history.running_calls import RunningCall
from .._history.snapshot import Snapshot, settle
from .._ids.containers import Columns, Jagged, KeyedJagged, Packed, is_keyed_jagged, with_tensors
from .._ids.from_torchrec import by_key, for_features
from .._optim.algorithm import Algorithm
from .._optim.trace_rules import has_changed
from .._tables.state import Embeddings
from .._training.batch import Batch
from .._training.micro_batches import MicroBatches
from .eager_fallback import NotCompiled
from .graph_cache import Graphs

# A walk stops at what it looks for. So naming these spares it their contents, which are data and may be long.
_BATCHES = Batch, Jagged, Columns, Packed


class FoundStates:
    """The states among some arguments, and the snapshots outside them."""

    def __init__(self, arguments: object) -> None:
        self.found: list[object] = instances_in(arguments, Embeddings, Dense, Snapshot, *_BATCHES)
        self.states = [each for each in self.found if type(each) is Embeddings]

    def changeable_rules(self) -> list[Algorithm]:
        all_states = [each for each in self.found if isinstance(each, Embeddings | Dense)]
        return [rule for state in all_states for rule in state._spec.changeable_rules]

    def leaves(self) -> set[int]:
        """Returns the `id` of each of the states' buffers."""
        return {id(buffer) for state in self.states for buffer in state._buffers}

    def has_stale_rule(self) -> bool:
        """Whether a rule has changed since its trace, so that no graph may run.

        Eager code refuses to update such a state, and still reads it.
        """
        return any(map(has_changed, self.changeable_rules()))

    def make_plain(self, call: RunningCall) -> None:
        """Gives old states their memory back. `call` is a running call, so no other thread takes it afterwards."""
        leaves = self.leaves()
        for state in self.states:
            make_plain(state._buffers, keep=leaves, call=call)
        for each in self.found:
            if type(each) is Snapshot:
                settle(each)


def _map_ids(change: Callable[[PyTree], PyTree], tree: PyTree, states: Sequence[Embeddings]) -> PyTree:
    """Returns `tree` with `change` applied to each `KeyedJaggedTensor`, and each dict or frame that names features."""
    cls = type(tree)
    if cls is Tensor:
        return tree
    if cls is tuple or cls is list:
        return _old_if_unchanged(tree, cls(_map_ids(change, child, states) for child in tree))
    if cls is MicroBatches:
        batches = _map_ids(change, tree.batches, states)
        return tree if batches is tree.batches else MicroBatches(batches)
    if cls is Batch:
        ids = _map_ids(change, tree.ids, states)
        return tree if ids is tree.ids else Batch(ids, tree.inputs)
    if is_keyed_jagged(tree) or _names_features(tree, states):
        return change(tree)
    if cls is dict:
        values = list(tree.values())
        changed = _map_ids(change, values, states)
        return tree if changed is values else dict(zip(tree, changed, strict=True))
    return tree


def _names_features(tree: object, states: Sequence[Embeddings]) -> bool:
    """Whether it is a dict or a data frame whose keys are all features of one state."""
    if type(tree) is dict:
        names = set(tree)
    elif is_data_frame(tree):
        names = set(column_names(tree))
    else:
        return False
    return any(names <= state._spec.features.keys() for state in states)


def _old_if_unchanged(old: Sequence[object], new: Sequence[object]) -> Sequence[object]:
    return old if all(before is after for before, after in zip(old, new, strict=True)) else new


def with_tensor_ids(tree: PyTree, states: Sequence[Embeddings]) -> PyTree:
    """Converts ids that a graph cannot take to plain tensors: NumPy's, pandas', TorchRec's and nested ones."""

    def change(ids: PyTree) -> dict[str, Any]:
        return _as_dict(ids, states) if is_keyed_jagged(ids) else with_tensors(ids)

    try:
        return _map_ids(change, tree, states)
    except ValueError as error:  # the ids may be meant for a module and not for a lookup, so eager code decides
        raise NotCompiled(f"Its ids could not be made tensors. {error}") from None


def _as_dict(ids: KeyedJagged, states: Sequence[Embeddings]) -> dict[str, Jagged]:
    """Splits the ids by feature. Only a state knows which features read each key, so it is asked if there is one."""
    if len({state._key for state in states}) == 1:
        return for_features(states[0], ids)
    if ids.inverse_indices_or_none() is not None:
        raise ValueError(
            "This KeyedJaggedTensor has inverse indices, which a compiled function can apply only if one kind of "
            "state is among its arguments. Pass pe.pack(emb, ids) in its place."
        )
    return by_key(ids)


def _is_well_formed(bags: object) -> bool:
    """Whether it is a `Jagged` with one weight for each id. Any other keeps its sizes, so that an error shows them."""
    if type(bags) is not Jagged or not isinstance(bags.values, Tensor):
        return False
    return bags.weights is None or getattr(bags.weights, "shape", None) == bags.values.shape


def _with_hidden_lengths(tree: PyTree, states: Sequence[Embeddings]) -> PyTree:
    """Hides from the compiler how many ids each pooled `Jagged` has.

    The compiler specializes on the sizes 0 and 1, so each choice of features with so few ids would need a graph.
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
        changed = {
            name: Jagged(hidden(bags.values), bags.offsets, hidden(bags.weights)) for name, bags in chosen.items()
        }
        return ids | changed if changed else ids

    return _map_ids(change, tree, states)


def compile_and_run(
    graphs: Graphs, args: tuple[Any, ...], kwargs: dict[str, Any], states: Sequence[Embeddings]
) -> PyTree:
    """Runs a function for which no graph was found, or else raises `NotCompiled`."""
    can_grow = any(state._spec.can_grow for state in states)  # a call that finds such a table full starts again
    given = args, kwargs
    hidden = _with_hidden_lengths(given, states) if graphs.hides_lengths else given
    if hidden is given:
        return graphs.compile_and_run(args, kwargs, may_run_twice=can_grow)
    hidden_args, hidden_kwargs = hidden
    with contextlib.suppress(NotCompiled):
        return graphs.compile_and_run(hidden_args, hidden_kwargs, may_run_twice=can_grow)
    result = graphs.compile_and_run(args, kwargs, may_run_twice=can_grow)
    graphs.hides_lengths = False  # the function branches on a length
    return result
