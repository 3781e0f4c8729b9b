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
Step: TypeAlias = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]

# A graph is *steady* once it was seen to drop the leaves that it updates, and to return a state like its argument.
_steady_graphs: weakref.WeakSet[Graph] = weakref.WeakSet()


def unrolled(step: Step, state: PyTree, slices: Slices) -> tuple[PyTree, PyTree]:
    """Runs the steps in a plain loop, for a trace or a transform, which must see every step."""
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
) -> tuple[list[Any], list[PyTree] | None, PyTree, list[Any]]:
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
    """Keeps a value for each function while the function lives. So the value must not refer to the function."""

    def __init__(self, make: Callable[[], T]) -> None:
        self.make = make
        self.known: weakref.WeakKeyDictionary[object, T] = weakref.WeakKeyDictionary()
        # torch 2.14 prints a traceback for a graph that outlives its compiler's modules.
        atexit.register(self.known.clear)

    def __getitem__(self, function: Callable[..., object]) -> T:
        # Each access to a method makes a new bound method, so the key is its function.
        owner = function.__func__ if isinstance(function, types.MethodType) else function
        try:
            return self.known.setdefault(owner, self.make())
        except TypeError:  # it has no hash, or takes no weak reference
            return self.known.setdefault(type(function), self.make())


def _signature_of(leaves: Sequence[object]) -> list[object] | None:
    """Returns all that guards can tell of a state's leaves, or None if a leaf is neither a tensor nor None."""
    if not all(type(leaf) is Tensor or leaf is None for leaf in leaves):
        return None
    first_indices: dict[int, int] = {}
    signature: list[object] = []
    for index, leaf in enumerate(leaves):
        tied_to = first_indices.setdefault(id(leaf), index)
        signature.append(
            (leaf.shape, leaf.stride(), leaf.dtype, leaf.device, tied_to) if isinstance(leaf, Tensor) else None
        )
    return signature


def _refuse_variables(results: Sequence[object]) -> None:
    if torch.is_grad_enabled() and any_requires_grad(*results):
        raise NotReversible(CLOSES_OVER_A_VARIABLE)


class Scan:
    """One run of a compiled loop."""

    def __init__(self, step: Step, state: PyTree, slices: Slices, graphs: Graphs) -> None:
        self.step = step
        self.slices = slices
        self.loop = Loop()
        self.graphs = graphs
        self.outputs = Outputs(slices.count)
        # The state is kept flat, as putting it together after each step would be a tenth of the Python.
        self.leaves, self.structure = pytree.tree_flatten(state)
        self.found: FoundStates | None = FoundStates((state, slices.first_list_item()))  # for the first step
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
        for step_input in self.slices.step_inputs(start=self.outputs.done):
            state, output = step(state, self.slices.batch_of(step_input))
            _refuse_variables(pytree.tree_leaves((state, output)))
            self.outputs.add(output, pytree.tree_leaves(output))
        return state, self.outputs.stacked()

    def _all_steps(self) -> None:
        while self.outputs.done < self.slices.count:
            step_input = self.slices.step_input(self.outputs.done)
            graph = self.steady
            if graph is None or self.slices.structure is None or not self._fits_steady_graph(step_input):
                self._step_with_growth(step_input)
                continue
            # Slices all look alike, and a steady graph has no side effects. So once its guards have passed on a state
            # that it made itself, they would pass again and again.
            try:
                self._steps_in_machine_code(graph, step_input)
                self._unguarded_steps(graph)
            except TableFull as full:
                self._grow(full)

    def _step_with_growth(self, step_input: PyTree) -> None:
        """Runs one step, and runs it again on larger tables for as long as it finds a table full."""
        while True:
            try:
                return self._guarded_step(step_input)
            except TableFull as full:
                self._grow(full)

    def _grow(self, full: TableFull) -> None:
        self.leaves = pytree.tree_leaves(grown_for(full, self.state()))
        self.steady = None

    def _arguments(self, step_input: PyTree) -> tuple[Any, ...]:
        return self.step, self.leaves, self.structure, step_input, self.slices.structure

    def _fits_steady_graph(self, step_input: PyTree) -> bool:
        return self.graphs.find(self._arguments(step_input), {}) is self.steady

    def _guarded_step(self, step_input: PyTree) -> None:
        if self.steady is not None and self._fits_steady_graph(step_input):
            self._finish(*self.steady(*self._arguments(step_input)))
            return
        found = self.found or FoundStates((self.state(), step_input))
        self.found = None
        step_input = with_tensor_ids(step_input, found.states)
        if self.steady is None or not self._fits_steady_graph(step_input):
            self.steady = None
            self.loop.watch()
            self.loop.read = found.leaves()
            found.make_plain(self.loop)
        graph = self.graphs.find(self._arguments(step_input), {})
        if graph is None or graph not in _steady_graphs:
            self._watched_step(graph, step_input, found)
            return
        self.loop.in_place = True
        self.steady = graph
        self._finish(*graph(*self._arguments(step_input)))

    def _watched_step(self, graph: Graph | None, step_input: PyTree, found: FoundStates) -> None:
        """Hands the buffers over as any step does, and records whether the graph could have written in place."""
        signature, arguments = _signature_of(self.leaves), self._arguments(step_input)
        self.loop.updates = 0
        result = compile_and_run(self.graphs, arguments, {}, found.states) if graph is None else graph(*arguments)
        result_leaves = pytree.tree_leaves(result)
        _refuse_variables(result_leaves)
        drops_updated_leaves = self._was_seen_to_drop_what_it_updated(result_leaves)
        self._finish(*result)
        # A step that finds a table full is run again, so nothing may have been written in place by then.
        can_repeat = self.loop.updates <= 1 or not any(each._spec.growing for each in found.states)
        _, changed_state, _, _ = result
        is_alike = changed_state is None and signature is not None and signature == _signature_of(self.leaves)
        if graph is not None and drops_updated_leaves and can_repeat and is_alike:
            _steady_graphs.add(graph)

    def _was_seen_to_drop_what_it_updated(self, results: list[Any]) -> bool:
        return self.loop.dropped_what_it_updated(results)

    def _finish(
        self, leaves: list[Any], changed_state: list[Any] | None, output: PyTree, output_leaves: list[Any]
    ) -> None:
        self.leaves = leaves
        if changed_state is not None:
            self.structure = pytree.tree_structure(*changed_state)
        self.outputs.add(output, output_leaves)

    def _steps_in_machine_code(self, graph: Graph, step_input: PyTree) -> None:
        """Runs one step as usual, and then as many as it can without Python."""
        before = self.leaves
        call = observed(graph, *self._arguments(step_input))
        self._finish(*call.result)
        is_on_the_cpu = all(each.is_cpu for each in call.inputs if isinstance(each, Tensor))
        if self.outputs.done < self.slices.count and is_on_the_cpu:
            from .native_loop import run_native_steps  # this needs Numba, which a run on a GPU does not import

            self.leaves = run_native_steps(call, before, step_input, self.slices, self.outputs)

    def _unguarded_steps(self, graph: Graph) -> None:
        step, _, structure, _, batch_structure = self._arguments(None)
        add = self.outputs.add_alike if self.outputs.are_tensors else self.outputs.add
        for step_input in self.slices.step_inputs(start=self.outputs.done):
            self.leaves, _, output, output_leaves = graph(step, self.leaves, structure, step_input, batch_structure)
            add(output, output_leaves)
