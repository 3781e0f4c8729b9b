"""`torch.compile`, with its sharp edges taken off."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.torch_private import is_plain_eager

from .._base.marks import making_leaves
from .._history import handover
from .._history.records import LOCK
from .._history.snapshot import Snapshot, settle
from .._tables.ids import Jagged, Packed, by_feature, is_keyed_jagged
from .._tables.packing import pack_entries
from .._tables.prepacked import Prepacked
from .._tables.spec import SPECS
from .._tables.state import Embeddings
from .._training.step import Batch, TrainState
from .graphs import Graphs

P = ParamSpec("P")
R = TypeVar("R")
_CONTAINERS = (tuple, list, dict)
_PLAIN = {Tensor, Batch, Jagged}
_WITHOUT_IDS = {Tensor, Embeddings, TrainState, Packed}


def jit(function: Callable[P, R], *, donate: bool = False) -> Callable[P, R]:
    """Compiles a pure function with `torch.compile(fullgraph=True)`.

    Unlike that, it copies no table on the first call or for an earlier state, does not recompile for each number of
    ids, raises the errors that eager code would, and can be used any number of times in a process.

    Args:
        donate: Write no undo log. The tables of the states passed in are lost, and touching them raises an error.
    """
    if not callable(function):
        raise TypeError(f"jit takes a function, not {function!r}.")
    graphs = Graphs(function)

    @functools.wraps(function, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_plain_eager():
            return function(*args, **kwargs)
        with making_leaves():
            states: list[Embeddings] = []
            loose: list[Tensor] = []
            _collect((*args, *kwargs.values()), states, loose)
            claim = _claim(states, loose, donate)
            try:
                return graphs(_prepacked(args, states), kwargs and _prepacked(kwargs, states))
            except torch._dynamo.exc.TorchDynamoException as error:
                failure = error
            finally:
                del claim
            # The compiler buries or rewords errors. As the function is pure, running it shows whether it was at fault.
            function(*args, **kwargs)
            raise failure

    run._donates = donate  # type: ignore[attr-defined]
    return run


def _collect(tree: Any, states: list[Embeddings], loose: list[Tensor]) -> None:
    """Finds the states among the arguments, and the snapshots outside them."""
    kind = type(tree)
    if kind is Embeddings:
        states.append(tree)
    elif kind is TrainState:
        _collect(tree.embeddings, states, loose)
    elif kind is Snapshot:
        loose.append(tree)
    elif isinstance(tree, _CONTAINERS):
        children = tree.values() if isinstance(tree, dict) else tree
        for child in () if set(map(type, children)) <= _PLAIN else children:
            _collect(child, states, loose)
    elif kind not in _PLAIN and dataclasses.is_dataclass(kind):
        _collect([getattr(tree, field.name, None) for field in dataclasses.fields(kind)], states, loose)


def _claim(states: list[Embeddings], loose: list[Tensor], donate: bool) -> handover.Claim:
    """Makes every leaf plain, and keeps other threads from taking it."""
    leaves = [buffer for state in states for buffer in state._buffers]
    with LOCK:
        plain = {id(leaf) for leaf in leaves if type(leaf) is not Snapshot}
        for leaf in leaves:
            if type(leaf) is Snapshot:
                handover.bring_back(leaf, plain)
                plain.add(id(leaf))
        for leaf in loose:
            settle(leaf)
        return handover.Claim(plain, donate)


def _prepacked(tree: Any, states: list[Embeddings]) -> Any:
    """`tree` with its dicts of ids packed. In the graph, each feature with 0 or 1 ids would be a case of its own."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([child if type(child) in _WITHOUT_IDS else _prepacked(child, states) for child in tree])
    if kind is Batch:
        return Batch(_prepacked(tree.ids, states), tree.inputs)
    if kind is not dict and is_keyed_jagged(tree):
        kind, tree = dict, by_feature(tree)
    if kind is not dict or not tree:
        return tree
    first = next(iter(tree.values()))
    if type(first) is Jagged or (isinstance(first, Tensor) and not first.is_floating_point()):
        for state in states:
            if state._counters.dim() == 1 and tree.keys() <= SPECS[state._key].features.keys():
                ids = Prepacked(tree)
                try:
                    ids.key, ids.packed = state._key, pack_entries(state, tuple(tree), list(tree.values()))
                except (TypeError, ValueError):  # perhaps not ids at all; if they are, the step will say what is wrong
                    return tree
                return ids
    return tree if type(first) is Tensor else {name: _prepacked(child, states) for name, child in tree.items()}
