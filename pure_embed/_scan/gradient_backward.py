"""The notes that a differentiated `scan` keeps of its steps, and the way back through them.

Residuals are kept until they outweigh what it costs to do without them. Then they are dropped, and a copy of the state
starts the next *stretch*. The way back replays one stretch at a time, so memory grows as the root of the steps.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.memory.allocation import duplicate
from pure_embed_kernels.operators.sparse_rows import SparseRows
from pure_embed_kernels.private_torch.tensors import version

from .._history.pickling import held_still
from .step_graph import GraphCotangent, Saved, StepGraph

Cotangent: TypeAlias = Tensor | SparseRows

_FREE_BYTES = 16 << 20  # of residuals, however small the state is


class Wiring(NamedTuple):
    """How a step uses its graph. A *place* is an index into the state's leaves, the graph's outputs and the rest."""

    graph: StepGraph
    inputs: tuple[int, ...]
    is_wanted: tuple[bool, ...]  # for each input, whether it has a cotangent
    next_leaves: tuple[int, ...]
    output_leaves: tuple[int, ...]
    graph_outputs: range
    batch_leaves: range  # which start the rest
    buffers: frozenset[int]


class Form(NamedTuple):
    """Of a tensor that is not kept."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Run(NamedTuple):
    """What one run of a graph leaves for the way back."""

    inputs: list[Any]  # with None for each stand-in
    buffer_shapes: dict[int, torch.Size]  # of those
    forms: list[Form | None]  # of the outputs
    saved: Saved


class Advance(NamedTuple):
    outputs: list[Any]  # the graph's
    run: Run | None
    residual_bytes: int


@dataclasses.dataclass(slots=True)
class NotedStep:
    wiring: Wiring
    rest: list[Any]  # the leaves of its batch, and then what it closes over
    versions: list[int]  # of the tensors among those
    run: Run | None


@dataclasses.dataclass
class Stretch:
    leaves: list[Any]  # of the state that it starts from
    moved_rows: dict[int, Tensor]  # if tables grew just before it: by leaf, where each earlier row went
    steps: list[NotedStep] = dataclasses.field(default_factory=list)

    def drop_residuals(self) -> None:
        """Those that it has are its first steps'."""
        for noted in itertools.takewhile(lambda each: each.run, self.steps):
            noted.run = None


def _versions(values: Sequence[object]) -> list[int]:
    return [version(each) for each in values if isinstance(each, Tensor) and not each.is_inference()]


def _bytes(leaves: Iterable[object]) -> int:
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))


def _copy(leaf: object) -> Any:
    return duplicate(held_still(leaf)) if isinstance(leaf, Tensor) else leaf


class Notes:
    def __init__(self, leaves: list[Any], buffers: Collection[int], steps: int) -> None:
        self.steps = steps
        self.stretches = [Stretch(leaves, moved_rows={})]
        # A table that hands its memory over keeps its values, but any other tensor is the user's to write to.
        self.first_leaves = [leaf for place, leaf in enumerate(leaves) if place not in buffers]
        self.first_versions = _versions(self.first_leaves)
        self.steps_left = steps
        self.stretch_bytes = 0  # of the residuals since the last cut, whether they are kept or not
        self.keeps_residuals = True  # of the next step
        self.has_dropped_residuals = False

    def advance(self, graph: StepGraph, inputs: list[Any], is_buffer: Sequence[bool]) -> Advance:
        if self.keeps_residuals:
            return self._run(graph, inputs, is_buffer)
        outputs, size = graph.compiled_advance(inputs)
        return Advance(outputs, None, size)

    def _run(self, graph: StepGraph, inputs: list[Any], is_buffer: Sequence[bool]) -> Advance:
        # A step may write over its tables.
        kept = [
            None if place in graph.buffers else _copy(each) if is_buffer[place] else each
            for place, each in enumerate(inputs)
        ]
        outputs, saved, size = graph.compiled_run(inputs)
        forms = [Form(each.shape, each.dtype, each.device) if isinstance(each, Tensor) else None for each in outputs]
        return Advance(outputs, Run(kept, {place: inputs[place].shape for place in graph.buffers}, forms, saved), size)

    def add(self, wiring: Wiring, rest: list[Any], advance: Advance, next_leaves: list[Any]) -> None:
        self.stretches[-1].steps.append(NotedStep(wiring, rest, _versions(rest), advance.run))
        whole = (each for number, each in enumerate(advance.outputs) if number not in wiring.graph.sources)
        step_bytes = advance.residual_bytes + _bytes(whole)
        self.stretch_bytes += step_bytes
        self.steps_left -= 1
        # At this size, a stretch's residuals take as much memory as the copies that start all the stretches.
        limit = max(_FREE_BYTES, math.sqrt(self.steps * step_bytes * _bytes(next_leaves)))
        if self.stretch_bytes > limit and self.steps_left:
            self._drop_residuals()
            self.start_stretch(next_leaves, moved_rows={})
            self.stretch_bytes, self.keeps_residuals = 0, True
        # Only the last stretch's are of any use, as the others are replayed.
        self.keeps_residuals &= self.stretch_bytes + (self.steps_left - 1) * step_bytes <= limit

    def start_stretch(self, leaves: list[Any], moved_rows: dict[int, Tensor]) -> None:
        self.stretches.append(Stretch(list(map(_copy, leaves)), moved_rows))

    def _drop_residuals(self) -> None:
        self.has_dropped_residuals = True
        for stretch in self.stretches:
            stretch.drop_residuals()

    def pull_back(
        self, of_leaves: Sequence[Cotangent | None], of_outputs: Sequence[Tensor | None]
    ) -> tuple[Sequence[Cotangent | None], list[Sequence[Cotangent | None]]]:
        """Takes the cotangents of the last leaves and of the stacked outputs.

        Returns those of the first leaves, and those of each batch's leaves.
        """
        of_batches: list[Sequence[Cotangent | None]] = []
        for stretch in reversed(self.stretches):
            runs = self._runs_of(stretch)
            for noted in reversed(stretch.steps):
                number = self.steps - 1 - len(of_batches)
                of_output = [None if each is None else each[number] for each in of_outputs]
                by_place = self._step_back(noted, runs.pop(), of_leaves, of_output)
                of_leaves = by_place[: noted.wiring.graph_outputs.start]
                of_batches.append([by_place[place] for place in noted.wiring.batch_leaves])
            of_leaves = [_before_growth(each, stretch.moved_rows.get(leaf)) for leaf, each in enumerate(of_leaves)]
        return of_leaves, of_batches[::-1]

    def _runs_of(self, stretch: Stretch) -> list[Run]:
        has_other_start = _versions(self.first_leaves) != self.first_versions
        if has_other_start or any(_versions(noted.rest) != noted.versions for noted in stretch.steps):
            raise RuntimeError(
                "A batch of this scan, a tensor in its first state, or one that its step closes over, has been "
                "modified in place since. Its derivative needs them as they were."
            )
        runs = [noted.run for noted in stretch.steps if noted.run is not None]
        if self.has_dropped_residuals:  # then memory is short, and these must go as they are used
            stretch.drop_residuals()
        return runs if len(runs) == len(stretch.steps) else self._replayed(stretch)

    def _replayed(self, stretch: Stretch) -> list[Run]:
        leaves = list(map(_copy, stretch.leaves))
        runs = []
        for noted in stretch.steps:
            wiring = noted.wiring
            values = [*leaves, *[None] * len(wiring.graph_outputs), *noted.rest]
            is_buffer = [place in wiring.buffers for place in wiring.inputs]
            outputs, run, _ = self._run(wiring.graph, [values[place] for place in wiring.inputs], is_buffer)
            values[wiring.graph_outputs.start : wiring.graph_outputs.stop] = outputs
            leaves = [values[place] for place in wiring.next_leaves]
            assert run is not None
            runs.append(run)
        return runs

    def _step_back(
        self, noted: NotedStep, run: Run, of_leaves: Sequence[Cotangent | None], of_output: Sequence[Tensor | None]
    ) -> list[Cotangent | None]:
        """Returns the cotangent at each place."""
        wiring, graph = noted.wiring, noted.wiring.graph
        by_place: list[Cotangent | None] = [None] * (wiring.graph_outputs.stop + len(noted.rest))
        results = *wiring.next_leaves, *wiring.output_leaves
        for place, cotangent in zip(results, (*of_leaves, *of_output), strict=True):
            by_place[place] = _summed(by_place[place], cotangent)
        of_outputs = [_take_from_output(number, wiring, run, by_place) for number in range(len(run.forms))]
        # Only uncompiled code can leave a skipped update out of the backward pass.
        pull_back = graph.compiled_pull_back if all(run.saved.conditions) else graph.pull_back
        for number, of_input in enumerate(pull_back(run.inputs, wiring.is_wanted, run.saved.residuals, of_outputs)):
            place = wiring.inputs[number]
            by_place[place] = _added_to_input(number, run, by_place[place], of_input)
        return by_place


def _take_from_output(number: int, wiring: Wiring, run: Run, by_place: list[Cotangent | None]) -> GraphCotangent:
    """A buffer gives up the rows that the step wrote. Its other rows pass to the input that it came from."""
    place, form = wiring.graph_outputs[number], run.forms[number]
    cotangent = by_place[place]
    if form is None or not (form.dtype.is_floating_point or form.dtype.is_complex):
        return None
    if number in wiring.graph.sources:
        written, source = run.saved.written[number], wiring.inputs[wiring.graph.sources[number]]
        rows = _as_rows(cotangent, form.shape, form.dtype, written[0].device)
        of_writes = [rows.take(each) for each in reversed(written)]
        by_place[source] = _summed(by_place[source], rows)
        return of_writes[::-1]
    if cotangent is not None:
        return cotangent.to_dense().to(form.device, form.dtype).contiguous()
    if place in wiring.next_leaves:  # with None, the first steps back would each need a graph of their own
        return torch.zeros(form.shape, dtype=form.dtype, device=form.device)
    return None


def _added_to_input(number: int, run: Run, so_far: Cotangent | None, more: GraphCotangent) -> Cotangent | None:
    if not isinstance(more, list):
        return _summed(so_far, more)
    for read, values in zip(run.saved.residuals.reads[number], more, strict=True):
        so_far = _as_rows(so_far, run.buffer_shapes[number], values.dtype, values.device)
        so_far.add(read.rows, values)
    return so_far


def _before_growth(cotangent: Cotangent | None, rows: Tensor | None) -> Cotangent | None:
    if cotangent is None or rows is None:
        return cotangent
    if isinstance(cotangent, Tensor):
        return cotangent.to_dense()[rows.to(cotangent.device)]
    cotangent.keep(rows)
    return cotangent


def _summed(first: Cotangent | None, second: Cotangent | None) -> Cotangent | None:
    """None stands for zeros."""
    if first is None or second is None:
        return second if first is None else first
    dense = first.to_dense()
    return dense + second.to_dense().to(dense.device)


def _as_rows(cotangent: Cotangent | None, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> SparseRows:
    if isinstance(cotangent, SparseRows):
        return cotangent
    result = SparseRows(shape, dtype, device)
    if cotangent is None:
        return result
    if cotangent.is_sparse:
        cotangent = cotangent.coalesce()
        rows, values = cotangent.indices()[0], cotangent.values()
    else:
        (rows,) = cotangent.any(-1).nonzero(as_tuple=True)
        values = cotangent[rows]
    result.add(rows.to(device), values.to(device, result.slots.dtype))
    return result
