"""The notes that a differentiated `scan` keeps of its steps, and the way back through them.

Residuals are kept until they outweigh what it costs to do without them. Then they are dropped, and a copy of the state
starts the next *stretch*. The way back replays one stretch at a time, so memory grows as the root of the steps.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels.memory import duplicate
from pure_embed_kernels.torch_private import version

from .._history.copies import held_still
from .cotangents import Cotangent, SparseRows, summed
from .step_graph import GraphCotangent, Saved, StepGraph

_FREE_BYTES = 16 << 20  # of residuals, however small the state is
# Compiling takes as long as thousands of steps without it, but a gradient is seldom taken only once.
_COMPILED_FROM_STEPS = 64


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


def _versions(values: Sequence[object]) -> list[int]:
    return [version(each) for each in values if isinstance(each, Tensor) and not each.is_inference()]


def _bytes(tree: object) -> int:
    if isinstance(tree, list | tuple):
        return sum(map(_bytes, tree))
    return tree.nbytes if isinstance(tree, Tensor) else 0


def _copy(leaf: object) -> Any:
    return duplicate(held_still(leaf)) if isinstance(leaf, Tensor) else leaf


class Notes:
    def __init__(self, leaves: list[Any], steps: int) -> None:
        self.steps = steps
        self.stretches = [Stretch(leaves, moved_rows={})]
        self.is_compiled = steps >= _COMPILED_FROM_STEPS
        self.has_dropped_residuals = False
        self.held_bytes = 0

    def run(self, graph: StepGraph, inputs: list[Any], is_buffer: Sequence[bool]) -> tuple[list[Any], Run]:
        """Also returns the graph's outputs."""
        # A step may write over its tables.
        kept = [
            None if place in graph.buffers else _copy(each) if is_buffer[place] else each
            for place, each in enumerate(inputs)
        ]
        outputs, saved = (graph.compiled_run if self.is_compiled else graph.run)(inputs)
        forms = [Form(each.shape, each.dtype, each.device) if isinstance(each, Tensor) else None for each in outputs]
        return outputs, Run(kept, {place: inputs[place].shape for place in graph.buffers}, forms, saved)

    def add(self, wiring: Wiring, rest: list[Any], run: Run, next_leaves: list[Any]) -> None:
        self.stretches[-1].steps.append(NotedStep(wiring, rest, _versions(rest), run))
        of_state = [
            each for each, place in zip(run.inputs, wiring.inputs, strict=True) if place < wiring.graph_outputs.start
        ]
        step_bytes = _bytes([of_state, run.saved])
        self.held_bytes += step_bytes
        # At this size, a stretch's residuals take as much memory as the copies that start all the stretches.
        if self.held_bytes > _FREE_BYTES and self.held_bytes > math.sqrt(self.steps * step_bytes * _bytes(next_leaves)):
            self._drop_residuals()
            self.start_stretch(next_leaves, moved_rows={})

    def start_stretch(self, leaves: list[Any], moved_rows: dict[int, Tensor]) -> None:
        self.stretches.append(Stretch(list(map(_copy, leaves)), moved_rows))

    def _drop_residuals(self) -> None:
        for stretch in self.stretches:
            for noted in stretch.steps if stretch.steps and stretch.steps[0].run else ():
                noted.run = None
        self.has_dropped_residuals = True
        self.held_bytes = 0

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
        if any(_versions(noted.rest) != noted.versions for noted in stretch.steps):
            raise RuntimeError(
                "A batch of this scan, or a tensor that its step closes over, has been modified in place since. "
                "Its derivative needs them as they were."
            )
        runs = [noted.run for noted in stretch.steps if noted.run is not None]
        if self.has_dropped_residuals:  # then memory is short, and these must go as they are used
            for noted in stretch.steps:
                noted.run = None
        return runs if len(runs) == len(stretch.steps) else self._replayed(stretch)

    def _replayed(self, stretch: Stretch) -> list[Run]:
        leaves = list(map(_copy, stretch.leaves))
        runs = []
        for noted in stretch.steps:
            wiring = noted.wiring
            values = [*leaves, *[None] * len(wiring.graph_outputs), *noted.rest]
            is_buffer = [place in wiring.buffers for place in wiring.inputs]
            outputs, run = self.run(wiring.graph, [values[place] for place in wiring.inputs], is_buffer)
            values[wiring.graph_outputs.start : wiring.graph_outputs.stop] = outputs
            leaves = [values[place] for place in wiring.next_leaves]
            runs.append(run)
        return runs

    def _step_back(
        self, noted: NotedStep, run: Run, of_leaves: Sequence[Cotangent | None], of_output: Sequence[Tensor | None]
    ) -> list[Cotangent | None]:
        """Returns the cotangent at each place."""
        wiring, graph = noted.wiring, noted.wiring.graph
        by_place: list[Cotangent | None] = [None] * (wiring.graph_outputs.stop + len(noted.rest))
        for place, cotangent in zip(
            (*wiring.next_leaves, *wiring.output_leaves), (*of_leaves, *of_output), strict=True
        ):
            by_place[place] = summed(by_place[place], cotangent)

        given: list[GraphCotangent] = []
        for number, (place, form) in enumerate(zip(wiring.graph_outputs, run.forms, strict=True)):
            cotangent = by_place[place]
            if form is None or not (form.dtype.is_floating_point or form.dtype.is_complex):
                given.append(None)
            elif number in graph.sources:
                written, source = run.saved.written[number], wiring.inputs[graph.sources[number]]
                rows = SparseRows.of(cotangent, form.shape, form.dtype, written[0].device)
                given.append([rows.take(each) for each in reversed(written)][::-1])
                by_place[source] = summed(by_place[source], rows)
            elif cotangent is not None:
                given.append(cotangent.to_dense().to(form.device, form.dtype).contiguous())
            else:  # a leaf's is zeros, or the first steps back would each need a graph of their own
                given.append(
                    torch.zeros(form.shape, dtype=form.dtype, device=form.device)
                    if place in wiring.next_leaves
                    else None
                )

        pull_back = graph.compiled_pull_back if self.is_compiled else graph.pull_back
        found = pull_back(run.inputs, wiring.is_wanted, run.saved.residuals, given)
        for number, (place, cotangent) in enumerate(zip(wiring.inputs, found, strict=True)):
            if not isinstance(cotangent, list):
                by_place[place] = summed(by_place[place], cotangent)
                continue
            for read, values in zip(run.saved.residuals.reads[number], cotangent, strict=True):
                by_place[place] = rows = SparseRows.of(
                    by_place[place], run.buffer_shapes[number], values.dtype, values.device
                )
                rows.add(read.rows, values)
        return by_place


def _before_growth(cotangent: Cotangent | None, rows: Tensor | None) -> Cotangent | None:
    if cotangent is None or rows is None:
        return cotangent
    return (
        cotangent.keep(rows) if isinstance(cotangent, SparseRows) else cotangent.to_dense()[rows.to(cotangent.device)]
    )
