"""The forward pass of a differentiated `scan`: the usual loop, on graphs that record what each step did."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor
from torch.fx import GraphModule

from pure_embed_kernels.call.key_index import TableFull
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.tracer import inputs_from_numpy
from pure_embed_kernels.private_torch.transforms import without_transforms

from .._base.errors import warn_if_large
from .._base.pytrees import PyTree
from .._compile.backends import Compiler
from .._compile.graph_cache import Graphs
from .._tables.growth import rows_after_growth
from .._tables.state import Embeddings, embeddings_in
from .batches import Slices
from .gradient_backward import GraphResult, ScanTape, StepIndices
from .loop import ByFunction, Scan, Step, one_step
from .step_graph import CLOSES_OVER_A_VARIABLE, NotReversible, StepGraph, has_gradient

_running: contextvars.ContextVar[RecordingScan] = contextvars.ContextVar("recording_scan")


def _recording_backend(compiler: Compiler, traced: GraphModule, _examples: object) -> Callable[..., Any]:
    """A back end that keeps the traced graph as a `StepGraph`. `compiler` later gets the functions made from that."""
    graph: StepGraph | None = None  # it is made in the first call, because it needs real inputs
    from_numpy = inputs_from_numpy(traced)

    def call(*inputs: object) -> Sequence[Any]:
        nonlocal graph
        scan = _running.get()
        plain = list(map(_constant, inputs))
        for index in from_numpy:
            plain[index] = scan.copy_of_array(cast(Tensor, plain[index]))
        buffers = {id(scan.leaves[index]) for index in scan.buffers()}
        is_buffer = [id(each) in buffers for each in plain]
        if graph is None:
            buffer_indices = [index for index in range(len(plain)) if is_buffer[index]]
            graph = StepGraph(traced, plain, buffer_indices, compiler)
        result = scan.tape.advance(graph, plain, is_buffer)
        _make_distinct(result.outputs, taken=set(map(id, plain)) - buffers)
        scan.last_call = _GraphCall(graph, plain, result)
        return result.outputs

    return call


def _make_distinct(outputs: list[Any], taken: set[int]) -> None:
    """Tensors are told apart by identity, but a compiler gives one object for a tensor and its `detach`."""
    for number, output in enumerate(outputs):
        if isinstance(output, Tensor) and id(output) in taken:
            outputs[number] = output.detach()
        taken.add(id(output))


def _constant(value: object) -> object:
    """Unwraps a value. The state and the batches are detached, so only what the step closes over can be tracked."""
    if not isinstance(value, Tensor):
        return value
    if value.requires_grad:
        raise NotReversible(CLOSES_OVER_A_VARIABLE)
    return without_transforms(value)


_graphs = ByFunction(
    lambda: functools.cache(lambda compiler: Graphs(one_step, functools.partial(_recording_backend, compiler)))
)


class _GraphCall(NamedTuple):
    graph: StepGraph
    inputs: list[Any]
    result: GraphResult


class RecordingScan(Scan):
    """A scan that records each step on a tape."""

    def __init__(
        self, step: Step, state: PyTree, slices: Slices, tracked_by_batch: Sequence[Sequence[bool]], compiler: Compiler
    ) -> None:
        """`tracked_by_batch` says which leaves of each batch need a cotangent."""
        super().__init__(step, state, slices, _graphs[step](compiler))
        self.graphs.hides_lengths = False  # hiding makes aliases, and inputs are told apart by identity
        self.tracked_by_batch = tracked_by_batch
        self.last_call: _GraphCall | None = None
        self.batch_leaves: Sequence[object] = ()
        self.arrays: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}  # each NumPy input, and its copy
        self.known_indices: dict[StepIndices, StepIndices] = {}  # so that equal ones take memory once
        self.known_buffers: tuple[pytree.TreeSpec | None, frozenset[int]] = None, frozenset()
        self.tape = ScanTape(self.leaves, self.buffers(), slices.count)

    def run(self) -> tuple[PyTree, PyTree]:
        context = contextvars.copy_context()
        context.run(_running.set, self)
        return context.run(super().run)

    def buffers(self) -> frozenset[int]:
        """Returns the indices of the tables' buffers among the leaves."""
        structure, buffer_indices = self.known_buffers
        if structure is not self.structure:
            numbered: list[Any] = embeddings_in(pytree.tree_unflatten(range(len(self.leaves)), self.structure))
            buffer_indices = frozenset(index for emb in numbered for index in emb._buffers)
            self.known_buffers = self.structure, buffer_indices
        return buffer_indices

    def copy_of_array(self, array: Tensor) -> Tensor:
        """NumPy counts no writes, so only a copy keeps what the steps have read for the backward pass."""
        key = array.data_ptr(), array.shape, array.stride(), array.dtype
        if key not in self.arrays:
            self.arrays[key] = array, array.clone()
        return self.arrays[key][1]

    def _all_steps(self) -> None:
        for step_input in self.slices.step_inputs():
            self.batch_leaves = pytree.tree_leaves(step_input) if self.slices.structure is None else step_input
            self._step_with_growth(step_input)

    def _embeddings(self) -> list[Embeddings]:
        """Returns those whose buffers are leaves. Any that lie inside a leaf are constants of the loop."""
        tensors = [leaf if isinstance(leaf, Tensor) else None for leaf in self.leaves]
        return embeddings_in(pytree.tree_unflatten(tensors, self.structure))

    def _grow(self, full: TableFull) -> None:
        before = self._embeddings()
        super()._grow(full)
        after = self._embeddings()
        rows = [each for old, new in zip(before, after, strict=True) for each in rows_after_growth(old, new)]
        self.tape.start_interval(self.leaves, moved_rows=dict(zip(sorted(self.buffers()), rows, strict=True)))

    def _was_seen_to_drop_what_it_updated(self, results: list[Any]) -> bool:
        """The answer must hold for every way of running the graph, and only the compiled run with residuals shows that.

        An uncompiled run tells the loop of no update, and one without residuals lacks those that nothing reads.
        """
        call = self.last_call
        if call is None or call.result.run is None or call.graph.compiled_run.fallback.is_taken:
            return False
        return super()._was_seen_to_drop_what_it_updated(results)

    def _finish(
        self, leaves: list[Any], changed_state: list[Any] | None, output: PyTree, output_leaves: list[Any]
    ) -> None:
        call, self.last_call = self.last_call, None
        if call is None:
            raise NotReversible("the compiler is switched off, or has found nothing in it to compile")
        indices, other_values = self._step_indices(call, leaves, self.outputs.in_first_order(output, output_leaves))
        if indices not in self.known_indices and not call.graph.buffers:
            self._warn_of_whole_tables(indices)
        super()._finish(leaves, changed_state, output, output_leaves)
        self.tape.add(self.known_indices.setdefault(indices, indices), other_values, call.result, leaves)

    def _step_indices(
        self, call: _GraphCall, next_leaves: list[Any], output_leaves: list[Any]
    ) -> tuple[StepIndices, list[Any]]:
        """Returns the step's indices, and its values that are neither leaves of the state nor outputs of the graph."""
        graph_outputs = range(len(self.leaves), len(self.leaves) + len(call.result.outputs))
        other_values = list(self.batch_leaves)
        batch_leaves = range(graph_outputs.stop, graph_outputs.stop + len(other_values))
        index_by_id = dict(zip(map(id, other_values), batch_leaves, strict=True))
        index_by_id.update(zip(map(id, self.leaves), range(len(self.leaves)), strict=True))

        def index_of(value: object) -> int:
            if id(value) not in index_by_id:
                index_by_id[id(value)] = graph_outputs.stop + len(other_values)
                other_values.append(_constant(value))
            return index_by_id[id(value)]

        inputs = tuple(map(index_of, call.inputs))
        is_tracked = self.tracked_by_batch[self.outputs.done]

        def needs_cotangent(value: object, index: int) -> bool:
            if index < graph_outputs.start:  # a leaf of the state
                return has_gradient(value)
            return index in batch_leaves and is_tracked[index - batch_leaves.start]

        is_wanted = tuple(map(needs_cotangent, call.inputs, inputs))
        index_by_id.update(
            zip(map(id, call.result.outputs), graph_outputs, strict=True)
        )  # a buffer may be an input too
        results = tuple(map(index_of, next_leaves)), tuple(map(index_of, output_leaves))
        return StepIndices(
            call.graph, inputs, is_wanted, *results, graph_outputs, batch_leaves, self.buffers()
        ), other_values

    def _warn_of_whole_tables(self, indices: StepIndices) -> None:
        for index in indices.buffers.intersection(indices.inputs):
            warn_if_large(
                self.leaves[index],
                "The derivative of this scan costs O(table) for each step, because the step uses a table whole, "
                "evicts keys, or looks up under vmap.",
            )
