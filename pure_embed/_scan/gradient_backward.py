"""The tape that a differentiated `scan` keeps of its steps, and the backward pass over it.

Residuals are kept until they take more memory than doing without them would. Then they are dropped, and a copy of the
state starts the next *interval*. The backward pass replays one interval at a time, so memory grows as the square root
of the number of steps.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.memory.allocation import duplicate
from pure_embed_kernels.operators.sparse_rows import SparseRows
from pure_embed_kernels.private_torch.tensors import version

from .._history.pickling import pinned_alias
from .step_graph import GraphCotangent, Saved, StepGraph

Cotangent: TypeAlias = Tensor | SparseRows

_FREE_BYTES = 16 << 20  # so many bytes of residuals are kept, however small the state is


class StepIndices(NamedTuple):
    """Where a step's graph finds its inputs, and where the step finds its results.

    Each number indexes the step's *values*: the state's leaves, the graph's outputs, and then the other values.
    """

    graph: StepGraph
    inputs: tuple[int, ...]
    is_wanted: tuple[bool, ...]  # for each input, whether it has a cotangent
    next_leaves: tuple[int, ...]
    output_leaves: tuple[int, ...]
    graph_outputs: range
    batch_leaves: range  # the other values start with these
    buffers: frozenset[int]


class TensorMeta(NamedTuple):
    """The shape, dtype and device of a tensor that is not kept."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class SavedRun(NamedTuple):
    """What one run of a graph saves for the backward pass."""

    inputs: list[object]  # with None for each stand-in
    buffer_shapes: dict[int, torch.Size]  # the shapes of the inputs that have stand-ins
    output_metas: list[TensorMeta | None]  # None for an output that is no tensor
    saved: Saved


class GraphResult(NamedTuple):
    outputs: list[object]  # those of the graph, and not of the step
    run: SavedRun | None
    residual_bytes: int


@dataclasses.dataclass(slots=True)
class RecordedStep:
    indices: StepIndices
    other_values: Sequence[object]  # the leaves of its batch, and then what it closes over
    versions: list[int]  # the counts of writes to the tensors among those
    run: SavedRun | None


@dataclasses.dataclass
class Interval:
    """Consecutive steps that the backward pass can replay from one copy of the state."""

    leaves: Sequence[object]  # those of the state that it starts from
    moved_rows: dict[int, Tensor]  # if tables grew just before it: by leaf, where each earlier row went
    steps: list[RecordedStep] = dataclasses.field(default_factory=list)

    def drop_residuals(self) -> None:
        for step in self.steps:
            if step.run is None:  # the steps that have residuals come first
                break
            step.run = None


def _versions(values: Sequence[object]) -> list[int]:
    return [version(each) for each in values if isinstance(each, Tensor) and not each.is_inference()]


def _bytes(leaves: Iterable[object]) -> int:
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))


def _copy(leaf: object) -> object:
    return duplicate(pinned_alias(leaf)) if isinstance(leaf, Tensor) else leaf


class ScanTape:
    """Records the steps of a scan as they run, and pulls cotangents back through them."""

    def __init__(self, leaves: Sequence[object], buffers: Collection[int], steps: int) -> None:
        self.steps = steps
        self.intervals = [Interval(leaves, moved_rows={})]
        # A table that hands its memory over keeps its values, but any other tensor is the user's to write to.
        self.first_leaves = [leaf for index, leaf in enumerate(leaves) if index not in buffers]
        self.first_versions = _versions(self.first_leaves)
        self.steps_left = steps
        self.interval_bytes = 0  # the size of this interval's residuals, whether they are kept or not
        self.keeps_residuals = True  # whether the next step saves any
        self.has_dropped_residuals = False

    def advance(self, graph: StepGraph, inputs: list[object], is_buffer: Sequence[bool]) -> GraphResult:
        if self.keeps_residuals:
            return self._run(graph, inputs, is_buffer)
        outputs, size = graph.compiled_advance(inputs)
        return GraphResult(outputs, None, size)

    def _run(self, graph: StepGraph, inputs: list[Any], is_buffer: Sequence[bool]) -> GraphResult:
        # A step may write over its tables, so those that have no stand-in are copied.
        kept = [
            None if index in graph.buffers else _copy(each) if is_buffer[index] else each
            for index, each in enumerate(inputs)
        ]
        outputs, saved, size = graph.compiled_run(inputs)
        output_metas = [
            TensorMeta(each.shape, each.dtype, each.device) if isinstance(each, Tensor) else None for each in outputs
        ]
        buffer_shapes = {index: inputs[index].shape for index in graph.buffers}
        return GraphResult(outputs, SavedRun(kept, buffer_shapes, output_metas, saved), size)

    def add(
        self, indices: StepIndices, other_values: Sequence[object], result: GraphResult, next_leaves: Sequence[object]
    ) -> None:
        self.intervals[-1].steps.append(RecordedStep(indices, other_values, _versions(other_values), result.run))
        dense_outputs = (each for number, each in enumerate(result.outputs) if number not in indices.graph.sources)
        step_bytes = result.residual_bytes + _bytes(dense_outputs)
        self.interval_bytes += step_bytes
        self.steps_left -= 1
        # At this size, an interval's residuals take as much memory as the copies that start all the intervals.
        limit = max(_FREE_BYTES, math.sqrt(self.steps * step_bytes * _bytes(next_leaves)))
        if self.interval_bytes > limit and self.steps_left:
            self._drop_residuals()
            self.start_interval(next_leaves, moved_rows={})
            self.interval_bytes, self.keeps_residuals = 0, True
        # Only the last interval's residuals are of any use, as the other intervals are replayed.
        self.keeps_residuals &= self.interval_bytes + (self.steps_left - 1) * step_bytes <= limit

    def start_interval(self, leaves: Sequence[object], moved_rows: dict[int, Tensor]) -> None:
        self.intervals.append(Interval(list(map(_copy, leaves)), moved_rows))

    def _drop_residuals(self) -> None:
        self.has_dropped_residuals = True
        for interval in self.intervals:
            interval.drop_residuals()

    def pull_back(
        self, leaf_cotangents: Sequence[Cotangent | None], output_cotangents: Sequence[Tensor | None]
    ) -> tuple[Sequence[Cotangent | None], list[Sequence[Cotangent | None]]]:
        """Takes the cotangents of the last leaves and of the stacked outputs.

        Returns those of the first leaves, and those of each batch's leaves.
        """
        batch_cotangents: list[Sequence[Cotangent | None]] = []
        for interval in reversed(self.intervals):
            runs = self._runs_of(interval)
            for step in reversed(interval.steps):
                number = self.steps - 1 - len(batch_cotangents)
                step_output_cotangents = [None if each is None else each[number] for each in output_cotangents]
                cotangents = self._step_back(step, runs.pop(), leaf_cotangents, step_output_cotangents)
                leaf_cotangents = cotangents[: step.indices.graph_outputs.start]
                batch_cotangents.append([cotangents[index] for index in step.indices.batch_leaves])
            leaf_cotangents = [
                _before_growth(each, interval.moved_rows.get(leaf)) for leaf, each in enumerate(leaf_cotangents)
            ]
        return leaf_cotangents, batch_cotangents[::-1]

    def _runs_of(self, interval: Interval) -> list[SavedRun]:
        has_other_start = _versions(self.first_leaves) != self.first_versions
        if has_other_start or any(_versions(step.other_values) != step.versions for step in interval.steps):
            raise RuntimeError(
                "A batch of this scan, a tensor in its first state, or one that its step closes over, has been "
                "modified in place since. Its derivative needs them as they were."
            )
        runs = [step.run for step in interval.steps if step.run is not None]
        if self.has_dropped_residuals:  # memory is short, so each run must be freed once it is used
            interval.drop_residuals()
        return runs if len(runs) == len(interval.steps) else self._replayed(interval)

    def _replayed(self, interval: Interval) -> list[SavedRun]:
        leaves = list(map(_copy, interval.leaves))
        runs = []
        for step in interval.steps:
            indices = step.indices
            values = [*leaves, *[None] * len(indices.graph_outputs), *step.other_values]
            is_buffer = [index in indices.buffers for index in indices.inputs]
            outputs, run, _ = self._run(indices.graph, [values[index] for index in indices.inputs], is_buffer)
            values[indices.graph_outputs.start : indices.graph_outputs.stop] = outputs
            leaves = [values[index] for index in indices.next_leaves]
            assert run is not None
            runs.append(run)
        return runs

    def _step_back(
        self,
        step: RecordedStep,
        run: SavedRun,
        leaf_cotangents: Sequence[Cotangent | None],
        step_output_cotangents: Sequence[Tensor | None],
    ) -> list[Cotangent | None]:
        """Pulls cotangents back through one step, and returns the cotangent of each of its values."""
        indices, graph = step.indices, step.indices.graph
        cotangents: list[Cotangent | None] = [None] * (indices.graph_outputs.stop + len(step.other_values))
        results = *indices.next_leaves, *indices.output_leaves
        for index, cotangent in zip(results, (*leaf_cotangents, *step_output_cotangents), strict=True):
            cotangents[index] = _summed(cotangents[index], cotangent)
        output_cotangents = [
            _take_from_output(number, indices, run, cotangents) for number in range(len(run.output_metas))
        ]
        # Only uncompiled code can leave a skipped update out of the backward pass.
        pull_back = graph.compiled_pull_back if all(run.saved.conditions) else graph.pull_back
        input_cotangents = pull_back(run.inputs, indices.is_wanted, run.saved.residuals, output_cotangents)
        for number, input_cotangent in enumerate(input_cotangents):
            index = indices.inputs[number]
            cotangents[index] = _added_to_input(number, run, cotangents[index], input_cotangent)
        return cotangents


def _take_from_output(
    number: int, indices: StepIndices, run: SavedRun, cotangents: list[Cotangent | None]
) -> GraphCotangent:
    """Returns the cotangent of one of the graph's outputs.

    For a buffer, that is the rows that the step wrote. Its other rows pass to the input that the buffer came from.
    """
    index, meta = indices.graph_outputs[number], run.output_metas[number]
    cotangent = cotangents[index]
    if meta is None or not (meta.dtype.is_floating_point or meta.dtype.is_complex):
        return None
    if number in indices.graph.sources:
        written, source = run.saved.written[number], indices.inputs[indices.graph.sources[number]]
        rows = _as_rows(cotangent, meta.shape, meta.dtype, written[0].device)
        write_cotangents = [rows.take(each) for each in reversed(written)]
        cotangents[source] = _summed(cotangents[source], rows)
        return write_cotangents[::-1]
    if cotangent is not None:
        return cotangent.to_dense().to(meta.device, meta.dtype).contiguous()
    if index in indices.next_leaves:  # with None, each of the first backward steps would compile a graph
        return torch.zeros(meta.shape, dtype=meta.dtype, device=meta.device)
    return None


def _added_to_input(number: int, run: SavedRun, so_far: Cotangent | None, more: GraphCotangent) -> Cotangent | None:
    if not isinstance(more, list):
        return _summed(so_far, more)
    for read, values in zip(run.saved.residuals.reads[number], more, strict=True):
        so_far = _as_rows(so_far, run.buffer_shapes[number], values.dtype, values.device)
        so_far.add(read.rows, values)
    return so_far


def _before_growth(cotangent: Cotangent | None, rows: Tensor | None) -> Cotangent | None:
    """Returns the cotangent of a buffer as it was before its tables grew. `rows` says where each row went."""
    if cotangent is None or rows is None:
        return cotangent
    if isinstance(cotangent, Tensor):
        return cotangent.to_dense()[rows.to(cotangent.device)]
    cotangent.keep(rows)
    return cotangent


def _summed(first: Cotangent | None, second: Cotangent | None) -> Cotangent | None:
    """Adds two cotangents, where None stands for zeros."""
    if first is None or second is None:
        return second if first is None else first
    dense = first.to_dense()
    return dense + second.to_dense().to(dense.device)


def _as_rows(cotangent: Cotangent | None, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> SparseRows:
    if isinstance(cotangent, SparseRows):
        return cotangent
    sparse_rows = SparseRows(shape, dtype, device)
    if cotangent is None:
        return sparse_rows
    if cotangent.is_sparse:
        cotangent = cotangent.coalesce()
        rows, values = cotangent.indices()[0], cotangent.values()
    else:
        (rows,) = cotangent.any(-1).nonzero(as_tuple=True)
        values = cotangent[rows]
    sparse_rows.add(rows.to(device), values.to(device, sparse_rows.slots.dtype))
    return sparse_rows
