"""A compiled loop over batches."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.call.keying import TableFull
from pure_embed_kernels.torch_private import is_plain_eager, is_tracked, pytree

from .._base.errors import described
from .._base.modes import making_leaves, tidied_if_interrupted
from .._history.loop import LoopClaim
from .._tables.growth import with_room_for
from .._training.ahead import sending_ahead
from .arguments import FoundStates
from .compiled import Compiled
from .graphs import Graph
from .stacking import Outputs, Slices, stack_outputs

State = TypeVar("State")
Step: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]

# A step is an argument of its graphs, so they do not keep it alive.
_graphs_by_step: weakref.WeakKeyDictionary[object, Compiled] = weakref.WeakKeyDictionary()


def scan(step: Callable[[State, Any], tuple[State, Any]], state: State, batches: Any) -> tuple[State, Any]:
    """Runs `state, output = step(state, batch)` over `batches`, compiled, and returns the last state and the outputs.

    It is quicker than a loop over `jit(step)`, because it keeps no history of the states between the first and the
    last. The state passed in stays valid, also after an error or Ctrl-C.

    Args:
        step: A pure function. It is compiled once, however many batches there are.
        state: Any pytree.
        batches: A list of batches. Or any other pytree whose tensors have a first axis in common, of which each step
            gets one slice.

    Returns:
        The last state, and a pytree like one step's output in which each tensor has a new first axis.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> step = pe.make_step(lambda params, rows, target: (rows["f"] - target).square().mean())
        >>> batches = pe.Batch({"f": torch.randint(9, (20, 8))}, torch.ones(20, 8, 4))
        >>> state, losses = pe.scan(step, pe.TrainState(emb), batches)
        >>> int(state.embeddings.step), losses.shape
        (20, torch.Size([20]))
    """
    if not callable(step):
        raise TypeError(f"scan takes a function as its step, not {step!r}.")
    slices = Slices(batches)
    if torch.compiler.is_compiling() or not is_plain_eager():
        return _unrolled(step, state, slices)
    return _looped(step, state, batches, slices)


@tidied_if_interrupted
@making_leaves
def _looped(step: Step, state: Any, batches: Any, slices: Slices) -> tuple[Any, Any]:
    tensors = (leaf for leaf in pytree.tree_leaves((state, batches)) if isinstance(leaf, Tensor))
    if is_tracked(tensors) or FoundStates((state,)).has_stale_rule():
        return _unrolled(step, state, slices)
    claim = LoopClaim()
    try:
        return _Loop(step, slices, claim).run(state)
    finally:
        claim.release()


def _unrolled(step: Step, state: Any, slices: Slices) -> tuple[Any, Any]:
    """For a trace or a transform, which must see every step."""
    outputs = []
    for batch in slices.batches():
        state, output = _checked(step(state, batch))
        outputs.append(output)
    return state, stack_outputs(outputs)


def _checked(result: object) -> tuple[Any, Any]:
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"The step of a scan must return (state, output), not {described(result)}.")
    return result


def _one_step(step: Step, state: Any, batch: Any, structure: pytree.TreeSpec | None) -> tuple[Any, Any, list[Any]]:
    """What is compiled. In a graph, taking pytrees apart and putting them together costs nothing."""
    if structure is not None:
        batch = pytree.tree_unflatten(batch, structure)
    state, output = _checked(step(state, batch))
    return state, output, pytree.tree_leaves(output)


def _graphs_of(step: Step) -> Compiled:
    owner = step.__func__ if isinstance(step, types.MethodType) else step  # each use of a method makes a new one
    try:
        return _graphs_by_step.setdefault(owner, Compiled(_one_step))
    except TypeError:  # it has no hash, or takes no weak reference
        return _graphs_by_step.setdefault(type(step), Compiled(_one_step))


def _look_of(state: object) -> tuple[pytree.TreeSpec, list[object]] | None:
    """All that guards can tell of a state, unless it holds more than tensors."""
    leaves, structure = pytree.tree_flatten(state)
    if not all(type(leaf) is Tensor or leaf is None for leaf in leaves):
        return None
    first_places: dict[int, int] = {}
    looks: list[object] = []
    for place, leaf in enumerate(leaves):
        tied_to = first_places.setdefault(id(leaf), place)
        looks.append(leaf if leaf is None else (leaf.shape, leaf.stride(), leaf.dtype, leaf.device, tied_to))
    return structure, looks


class _Loop:
    def __init__(self, step: Step, slices: Slices, claim: LoopClaim) -> None:
        self.step = step
        self.slices = slices
        self.claim = claim
        self.compiled = _graphs_of(step)
        self.outputs = Outputs(slices.count)
        self.trusted: types.CodeType | None = None  # of the last step's graph, if that may now write in place

    def run(self, state: Any) -> tuple[Any, Any]:
        pieces = sending_ahead(self.slices.pieces(), state, self.slices.batch_of)
        for piece in pieces:
            state, graph = self._growing_step(state, piece)
            # Slices all look alike, and so do a trusted graph's states. Its guards would pass again and again.
            if graph is not None and self.trusted is not None and self.slices.structure is not None:
                state = self._unguarded_steps(graph, state, pieces)
        return state, self.outputs.stacked()

    def _growing_step(self, state: Any, piece: Any) -> tuple[Any, Graph | None]:
        while True:
            try:
                return self._guarded_step(state, piece)
            except TableFull as full:
                state = with_room_for(full, state)
                self.trusted = None

    def _guarded_step(self, state: Any, piece: Any) -> tuple[Any, Graph | None]:
        """The next state, and the graph unless it has only just been compiled."""
        found = FoundStates((state, piece))
        if self.trusted is None:
            self._watch(found)
        arguments = self.step, state, piece, self.slices.structure
        call = self.compiled.ready(arguments, {}, found.states, packs=self.slices.structure is None)
        graph = call.graph
        if graph is not None and graph.__code__ is self.trusted and not found.has_snapshots():
            self.claim.in_place = True
            return self._finish(self.compiled.run(call, arguments, {})), graph

        self._watch(found)
        look = _look_of(state)
        self.claim.updates = 0
        result = self.compiled.run(call, arguments, {})
        is_linear = self.claim.dropped_what_it_updated(pytree.tree_leaves(result))
        later = self._finish(result)
        # A step that finds a table full is run again, so nothing may have been written in place by then.
        can_repeat = self.claim.updates <= 1 or not any(each._spec.growing for each in found.states)
        is_steady = is_linear and can_repeat and look is not None and look == _look_of(later)
        self.trusted = graph.__code__ if graph is not None and is_steady else None
        return later, graph

    def _watch(self, found: FoundStates) -> None:
        self.claim.watch()
        found.claim(self.claim)

    def _unguarded_steps(self, graph: Graph, state: Any, pieces: Iterator[Any]) -> Any:
        self.claim.in_place = True
        for piece in pieces:
            try:
                state = self._finish(graph(self.step, state, piece, self.slices.structure))
            except TableFull as full:
                self.trusted = None
                return self._growing_step(with_room_for(full, state), piece)[0]
        return state

    def _finish(self, result: tuple[Any, Any, Sequence[Any]]) -> Any:
        state, output, leaves = result
        self.outputs.add(output, leaves)
        return state
