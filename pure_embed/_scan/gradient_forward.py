"""The forward pass of a differentiated `scan`: the usual loop, on graphs that note what each step did."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor

from pure_embed_kernels.call.key_index import TableFull
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.tracer import inputs_from_numpy
from pure_embed_kernels.private_torch.transforms import without_transforms

from .._base.errors import warn_if_large
from .._base.pytrees import PyTree
from .._compile.backends import Compiler
from .._compile.graph_cache import Graphs
from .._tables.growth import rows_after_growth
from .._tables.state import embeddings_in
from .batches import Slices
from .gradient_backward import Advance, Notes, Wiring
from .loop import ByFunction, Scan, Step, one_step
from .step_graph import CLOSES_OVER_A_VARIABLE, NotReversible, StepGraph, has_gradient

_running: contextvars.ContextVar[NotingScan] = contextvars.ContextVar("noting")


def _noting(compiler: Compiler, traced: Callable[..., Sequence[Any]], _examples: object) -> Callable[..., Any]:
    """Takes the tracer's graph in the place of the compiler, which later gets the functions that are made of it."""
    graphs: list[StepGraph] = []  # which is made from the first real inputs
    from_numpy = inputs_from_numpy(traced)

    def call(*inputs: object) -> Sequence[Any]:
        scan = _running.get()
        plain = list(map(_constant, inputs))
        for place in from_numpy:
            plain[place] = scan.copy_of_array(cast(Tensor, plain[place]))
        buffers = {id(scan.leaves[place]) for place in scan.buffers()}
        is_buffer = [id(each) in buffers for each in plain]
        if not graphs:
            places = [number for number, is_one in enumerate(is_buffer) if is_one]
            graphs.append(StepGraph(traced, plain, places, compiler))
        advance = scan.notes.advance(graphs[0], plain, is_buffer)
        _make_distinct(advance.outputs, taken=set(map(id, plain)) - buffers)
        scan.last_call = _GraphCall(graphs[0], plain, advance)
        return advance.outputs

    return call


def _make_distinct(outputs: list[Any], taken: set[int]) -> None:
    """Tensors are told apart by identity, but a compiler gives one object for a tensor and its `detach`."""
    for number, output in enumerate(outputs):
        if isinstance(output, Tensor) and id(output) in taken:
            outputs[number] = output.detach()
        taken.add(id(output))


def _constant(value: object) -> object:
    """The state and the batches have been detached, so only what the step closes over can still be tracked."""
    if not isinstance(value, Tensor):
        return value
    if value.requires_grad:
        raise NotReversible(CLOSES_OVER_A_VARIABLE)
    return without_transforms(value)


_graphs = ByFunction(lambda: functools.cache(lambda compiler: Graphs(one_step, functools.partial(_noting, compiler))))


class _GraphCall(NamedTuple):
    graph: StepGraph
    inputs: list[Any]
    advance: Advance


class NotingScan(Scan):
    def __init__(
        self, step: Step, state: PyTree, slices: Slices, tracked_by_batch: Sequence[Sequence[bool]], compiler: Compiler
    ) -> None:
        """`tracked_by_batch` says which leaves of each batch need a cotangent."""
        super().__init__(step, state, slices, _graphs[step](compiler))
        self.graphs.hides_lengths = False  # that takes aliases, and inputs are told apart by identity
        self.tracked_by_batch = tracked_by_batch
        self.last_call: _GraphCall | None = None
        self.batch_leaves: Sequence[Any] = ()
        self.arrays: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}  # each with its copy
        self.wirings: dict[Wiring, Wiring] = {}  # so that equal ones take memory once
        self.known_buffers: tuple[pytree.TreeSpec | None, frozenset[int]] = None, frozenset()
        self.notes = Notes(self.leaves, self.buffers(), slices.count)

    def run(self) -> tuple[PyTree, PyTree]:
        context = contextvars.copy_context()
        context.run(_running.set, self)
        return context.run(super().run)

    def buffers(self) -> frozenset[int]:
        """Returns their places among the leaves."""
        structure, places = self.known_buffers
        if structure is not self.structure:
            numbered: list[Any] = embeddings_in(pytree.tree_unflatten(range(len(self.leaves)), self.structure))
            places = frozenset(place for emb in numbered for place in emb._buffers)
            self.known_buffers = self.structure, places
        return places

    def copy_of_array(self, array: Tensor) -> Tensor:
        """NumPy counts no writes, so only a copy keeps what the steps have read for the way back."""
        key = array.data_ptr(), array.shape, array.stride(), array.dtype
        if key not in self.arrays:
            self.arrays[key] = array, array.clone()
        return self.arrays[key][1]

    def _all_steps(self) -> None:
        for piece in self.slices.pieces():
            self.batch_leaves = pytree.tree_leaves(piece) if self.slices.structure is None else piece
            self._growing_step(piece)

    def _grow(self, full: TableFull) -> None:
        before = embeddings_in(self.state())
        super()._grow(full)
        after = embeddings_in(self.state())
        rows = [each for old, new in zip(before, after, strict=True) for each in rows_after_growth(old, new)]
        self.notes.start_stretch(self.leaves, moved_rows=dict(zip(sorted(self.buffers()), rows, strict=True)))

    def _was_seen_to_drop_what_it_updated(self, results: list[Any]) -> bool:
        """The answer must hold for every way of running the graph, and only the compiled run with residuals shows that.

        An uncompiled run tells the loop of no update, and one without residuals lacks those that nothing reads.
        """
        call = self.last_call
        if call is None or call.advance.run is None or call.graph.compiled_run.fallback.is_taken:
            return False
        return super()._was_seen_to_drop_what_it_updated(results)

    def _finish(self, leaves: list[Any], unlike: list[Any] | None, output: PyTree, output_leaves: list[Any]) -> None:
        call, self.last_call = self.last_call, None
        if call is None:
            raise NotReversible("the compiler is switched off, or has found nothing in it to compile")
        wiring, rest = self._wiring(call, leaves, self.outputs.in_first_order(output, output_leaves))
        if wiring not in self.wirings and not call.graph.buffers:
            self._warn_of_whole_tables(wiring)
        super()._finish(leaves, unlike, output, output_leaves)
        self.notes.add(self.wirings.setdefault(wiring, wiring), rest, call.advance, leaves)

    def _wiring(self, call: _GraphCall, next_leaves: list[Any], output_leaves: list[Any]) -> tuple[Wiring, list[Any]]:
        """Also returns the rest, which is all that is neither a leaf of the state nor an output of the graph."""
        graph_outputs = range(len(self.leaves), len(self.leaves) + len(call.advance.outputs))
        rest = list(self.batch_leaves)
        batch_leaves = range(graph_outputs.stop, graph_outputs.stop + len(rest))
        places = dict(zip(map(id, rest), batch_leaves, strict=True))
        places.update(zip(map(id, self.leaves), range(len(self.leaves)), strict=True))

        def place_of(value: object) -> int:
            if id(value) not in places:
                places[id(value)] = graph_outputs.stop + len(rest)
                rest.append(_constant(value))
            return places[id(value)]

        inputs = tuple(map(place_of, call.inputs))
        is_tracked = self.tracked_by_batch[self.outputs.done]
        is_wanted = tuple(
            has_gradient(value)
            if place < graph_outputs.start
            else place in batch_leaves and is_tracked[place - batch_leaves.start]
            for value, place in zip(call.inputs, inputs, strict=True)
        )
        places.update(zip(map(id, call.advance.outputs), graph_outputs, strict=True))  # as a buffer may be both
        results = tuple(map(place_of, next_leaves)), tuple(map(place_of, output_leaves))
        return Wiring(call.graph, inputs, is_wanted, *results, graph_outputs, batch_leaves, self.buffers()), rest

    def _warn_of_whole_tables(self, wiring: Wiring) -> None:
        for place in wiring.buffers.intersection(wiring.inputs):
            warn_if_large(
                self.leaves[place],
                "The derivative of this scan costs O(table) for each step, because the step uses a table whole, "
                "evicts keys, or looks up under vmap.",
            )
