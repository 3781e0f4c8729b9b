"""Runs the steps of a `scan`, in place once their graph is known to allow that."""

from __future__ import annotations

import atexit
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.call.key_index import TableFull
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.operators import surely_same_shape
from pure_embed_kernels.private_torch.tracer import side_effects
from pure_embed_kernels.private_torch.transforms import any_requires_grad

from .._base.errors import described
from .._base.pytrees import PyTree
from .._base.tracing import static
from .._compile.arguments import FoundStates, compile_and_run, with_tensor_ids
from .._compile.eager_fallback import NotCompiled
from .._compile.graph_cache import Graph, Graphs, observed
from .._history.running_calls import running
from .._history.scan_history import Loop
from .._tables.growth import grown_for
from .batches import Outputs, Slices, stack_outputs
from .step_graph import CLOSES_OVER_A_VARIABLE, NotReversible

T = TypeVar("T")
Step: TypeAlias = Callable[[Any, Any], tuple[PyTree, PyTree]]

# Those that were seen to drop the leaves that they update, and to return a state like the one that they took.
_steady_graphs: weakref.WeakSet[Graph] = weakref.WeakSet()


def unrolled(step: Step, state: PyTree, slices: Slices) -> tuple[PyTree, PyTree]:
    """For a trace or a transform, which must see every step."""
    outputs = []
    for batch in slices.batches():
        state, output = checked_result(step(state, batch))
        outputs.append(output)
    return state, stack_outputs(outputs)


def checked_result(result: object) -> tuple[PyTree, PyTree]:
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"The step of a scan must return (state, output), not {described(result)}.")
    return result


def one_step(
    step: Step, leaves: list[Any], structure: pytree.TreeSpec, batch: PyTree, batch_structure: pytree.TreeSpec | None
) -> tuple[list[Any], Any, Any, list[Any]]:
    """Returns the next state's leaves, that state itself if the next step may differ, the output and its leaves.

    This is what is compiled. In a graph, taking pytrees apart and putting them together costs nothing.
    """
    if batch_structure is not None:
        batch = pytree.tree_unflatten(batch, batch_structure)
    state, output = checked_result(step(pytree.tree_unflatten(leaves, structure), batch))
    later_leaves, later_structure = pytree.tree_flatten(state)
    is_alike = later_structure == structure and all(map(surely_same_shape, leaves, later_leaves))
    will_repeat = is_alike and torch.compiler.is_dynamo_compiling() and not _has_side_effects()
    return later_leaves, None if will_repeat else [state], output, pytree.tree_leaves(output)


@static
def _has_side_effects() -> bool:
    return bool(side_effects())


class ByFunction(Generic[T]):
    """Keeps a value for each function, for as long as the function lives. So the value must not refer to it."""

    def __init__(self, make: Callable[[], T]) -> None:
        self.make = make
        self.known: weakref.WeakKeyDictionary[object, T] = weakref.WeakKeyDictionary()
        # torch 2.14 prints a traceback for a graph that outlives its compiler's modules.
        atexit.register(self.known.clear)

    def __getitem__(self, function: Callable[..., object]) -> T:
        # Each use of a method makes a new one.
        owner = function.__func__ if isinstance(function, types.MethodType) else function
        try:
            return self.known.setdefault(owner, self.make())
        except TypeError:  # it has no hash, or takes no weak reference
            return self.known.setdefault(type(function), self.make())


def _look_of(leaves: Sequence[object]) -> list[object] | None:
    """Returns all that guards can tell of a state's leaves, unless they are more than tensors."""
    if not all(type(leaf) is Tensor or leaf is None for leaf in leaves):
        return None
    first_places: dict[int, int] = {}
    looks: list[object] = []
    for place, leaf in enumerate(leaves):
        tied_to = first_places.setdefault(id(leaf), place)
        looks.append(
            (leaf.shape, leaf.stride(), leaf.dtype, leaf.device, tied_to) if isinstance(leaf, Tensor) else None
        )
    return looks


def _refuse_variables(results: Sequence[object]) -> None:
    if torch.is_grad_enabled() and any_requires_grad(*results):
        raise NotReversible(CLOSES_OVER_A_VARIABLE)


class Scan:
    def __init__(self, step: Step, state: PyTree, slices: Slices, graphs: Graphs) -> None:
        self.step = step
        self.slices = slices
        self.loop = Loop()
        self.graphs = graphs
        self.outputs = Outputs(slices.count)
        # The state is kept flat, as putting it together after each step would be a tenth of the Python.
        self.leaves, self.structure = pytree.tree_flatten(state)
        self.found: FoundStates | None = FoundStates((state, slices.first_piece()))  # for the first step
        self.has_stale_rule = self.found.has_stale_rule()
        self.steady: Graph | None = None  # the graph of the last step, if that wrote in place

    def state(self) -> PyTree:
        return pytree.tree_unflatten(self.leaves, self.structure)

    def run(self) -> tuple[PyTree, PyTree]:
        loop = self.loop
        try:
            running[loop] = None
            self._all_steps()
            del running[loop]
            loop.watch()
        except BaseException:  # not `finally`, as this must also run if Ctrl-C comes on the line above
            running.pop(loop, None)
            loop.watch()  # which drops its buffers, as a traceback may keep it alive
            raise
        return self.state(), self.outputs.stacked()

    def run_eagerly(self, failure: NotCompiled) -> tuple[PyTree, PyTree]:
        """Goes on from the step at which `run` has failed."""

        @functools.wraps(self.step, updated=())
        def checked_step(state: PyTree, batch: PyTree) -> tuple[PyTree, PyTree]:
            return checked_result(self.step(state, batch))

        step, state, self.leaves = self.graphs.fallback.eager(checked_step, failure), self.state(), []
        for piece in self.slices.pieces(start=self.outputs.done):
            state, output = step(state, self.slices.batch_of(piece))
            _refuse_variables(pytree.tree_leaves((state, output)))
            self.outputs.add(output, pytree.tree_leaves(output))
        return state, self.outputs.stacked()

    def _all_steps(self) -> None:
        while self.outputs.done < self.slices.count:
            piece = self.slices.piece(self.outputs.done)
            graph = self.steady
            if (
                graph is None
                or self.slices.structure is None
                or self.graphs.find(self._arguments(piece), {}) is not graph
            ):
                self._growing_step(piece)
                continue
            # Slices all look alike, and a steady graph has no side effects. So once its guards have passed on a state
            # that it made itself, they would pass again and again.
            try:
                self._steps_in_machine_code(graph, piece)
                self._unguarded_steps(graph)
            except TableFull as full:
                self._grow(full)

    def _growing_step(self, piece: PyTree) -> None:
        while True:
            try:
                return self._guarded_step(piece)
            except TableFull as full:
                self._grow(full)

    def _grow(self, full: TableFull) -> None:
        self.leaves = pytree.tree_leaves(grown_for(full, self.state()))
        self.steady = None

    def _arguments(self, piece: PyTree) -> tuple[Any, ...]:
        return self.step, self.leaves, self.structure, piece, self.slices.structure

    def _guarded_step(self, piece: PyTree) -> None:
        if self.steady is not None and self.graphs.find(self._arguments(piece), {}) is self.steady:
            self._finish(*self.steady(*self._arguments(piece)))
            return
        found = self.found or FoundStates((self.state(), piece))
        self.found = None
        piece = with_tensor_ids(piece, found.states)
        if self.steady is None or self.graphs.find(self._arguments(piece), {}) is not self.steady:
            self.steady = None
            self.loop.watch()
            self.loop.read = found.leaves()
            found.make_plain(self.loop)
        graph = self.graphs.find(self._arguments(piece), {})
        if graph is None or graph not in _steady_graphs:
            self._watched_step(graph, piece, found)
            return
        self.loop.in_place = True
        self.steady = graph
        self._finish(*graph(*self._arguments(piece)))

    def _watched_step(self, graph: Graph | None, piece: PyTree, found: FoundStates) -> None:
        """Hands the buffers over as any step does, and notes whether the graph could have written in place."""
        look, arguments = _look_of(self.leaves), self._arguments(piece)
        self.loop.updates = 0
        result = compile_and_run(self.graphs, arguments, {}, found.states) if graph is None else graph(*arguments)
        result_leaves = pytree.tree_leaves(result)
        _refuse_variables(result_leaves)
        is_linear = self._was_seen_to_drop_what_it_updated(result_leaves)
        self._finish(*result)
        # A step that finds a table full is run again, so nothing may have been written in place by then.
        can_repeat = self.loop.updates <= 1 or not any(each._spec.growing for each in found.states)
        _, unlike, _, _ = result
        is_alike = unlike is None and look is not None and look == _look_of(self.leaves)
        if graph is not None and is_linear and can_repeat and is_alike:
            _steady_graphs.add(graph)

    def _was_seen_to_drop_what_it_updated(self, results: list[Any]) -> bool:
        return self.loop.dropped_what_it_updated(results)

    def _finish(self, leaves: list[Any], unlike: list[Any] | None, output: PyTree, output_leaves: list[Any]) -> None:
        self.leaves = leaves
        if unlike is not None:
            self.structure = pytree.tree_structure(*unlike)
        self.outputs.add(output, output_leaves)

    def _steps_in_machine_code(self, graph: Graph, piece: PyTree) -> None:
        """Runs one step as usual, and then as many as it can without Python."""
        before = self.leaves
        call = observed(graph, *self._arguments(piece))
        self._finish(*call.result)
        is_on_the_cpu = all(each.is_cpu for each in call.inputs if isinstance(each, Tensor))
        if self.outputs.done < self.slices.count and is_on_the_cpu:
            from .native_loop import run_stretches  # it needs Numba, which a run on a GPU does not import

            self.leaves = run_stretches(call, before, piece, self.slices, self.outputs)

    def _unguarded_steps(self, graph: Graph) -> None:
        step, _, structure, _, batch_structure = self._arguments(None)
        add = self.outputs.add_alike if self.outputs.are_tensors else self.outputs.add
        for piece in self.slices.pieces(start=self.outputs.done):
            self.leaves, _, output, output_leaves = graph(step, self.leaves, structure, piece, batch_structure)
            add(output, output_leaves)
