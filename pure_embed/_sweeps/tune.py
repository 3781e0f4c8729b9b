"""Successive halving: from a sweep to its best state."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from pure_embed_kernels.gpu_errors import raise_reported
from pure_embed_kernels.private_torch import pytree

from .._base.errors import described
from .._base.numbers import whole_number
from .._base.pytrees import PyTree
from .._base.tracing import static
from .._compile.backends import Backend
from .._compile.jit import jit
from .._random.redirect_torch import DrawingFrom
from .._scan.batches import Slices
from .._scan.loop import ByFunction
from .._scan.scan import scan
from .._scan.streams import is_stream, lists_of
from .._training.across_ranks import mean_over_ranks
from .._trees.stacks import member_view, require_memory, stack, take
from . import plots
from .sweep import Sweep

State = TypeVar("State")
# Members train so many at a time, whatever their number, so one graph serves the whole run. The last survivor is
# repeated to fill its stack, which a larger one would make costly.
_AT_ONCE = 2


class Evaluation(NamedTuple):
    step: int
    members: list[int]  # their places in the sweep
    metrics: dict[str, Tensor]  # each has a value for each of them


@dataclass(frozen=True, repr=False)
class Tuning(Generic[State]):
    """What `tune` returns.

    Attributes:
        best: The state with the best evaluation, of any member and at any step. It is no stack.
        point: That member's values in the sweep.
        score: That evaluation.
        interrupted: Whether Ctrl-C ended the run early.
    """

    best: State
    point: dict[str, Any]
    score: float
    interrupted: bool
    _points: list[dict[str, Any]]
    _evaluations: list[Evaluation]

    def frame(self) -> Any:
        """Returns a pandas table with a row for each member at each evaluation that it reached."""
        table = plots.frame(self._points, self._results())
        reached = {(member, each.step) for each in self._evaluations for member in each.members}
        places = itertools.product(range(len(self._points)), (each.step for each in self._evaluations))
        return table[[place in reached for place in places]].reset_index(drop=True)

    def plot(self, *, axes: object = None) -> Any:
        """Draws a curve for each member until it was dropped, on `axes` or on new ones, and returns those."""
        drawn = plots.plot(self._points, (len(self._points),), self._results(), axes)
        for line in drawn.lines:
            line.set_marker(".")  # or a member that was evaluated once would not show
        return drawn

    def _results(self) -> plots.Results:
        shape = len(self._evaluations), len(self._points)
        columns = {name: torch.full(shape, math.nan, dtype=torch.float64) for name in self._evaluations[0].metrics}
        for row, evaluation in enumerate(self._evaluations):
            for name, values in evaluation.metrics.items():
                columns[name][row, evaluation.members] = values
        return plots.Results(columns, torch.tensor([each.step for each in self._evaluations]))

    def __repr__(self) -> str:
        return f"Tuning of {len(self._points)} members. The best, with {self.score:.4g}, has {self.point}"


def tune(
    step: Callable[[State, Any], tuple[State, Any]],
    sweep: Sweep[State],
    batches: PyTree,
    *,
    evaluate: Callable[[State], Any],
    every: int,
    keep: float = 0.5,
    maximize: bool = False,
    progress: bool = True,
    backend: Backend = "auto",
) -> Tuning[State]:
    """Trains a sweep's members, and after every so many steps goes on with only the best of them.

    `step` and `evaluate` are written for one state. They are vmapped, and compiled once. A member that survives trains
    as it would alone. On Ctrl-C, the result has the evaluations so far.

    Args:
        step: As for `scan`.
        sweep: From `pe.sweep`. It stays as it is.
        batches: As for `scan`.
        evaluate: `evaluate(state)` gives a tensor of one number, or a dict of those, of which the first decides. It
            is compiled, so it must be pure. A number that is not finite is the worst.
        every: The number of steps between two evaluations. There is also one after the last step.
        keep: The share of the members that goes on after each evaluation, rounded up.
        maximize: Higher is better.
        progress: Show a progress bar.
        backend: As for `jit`.

    Returns:
        A `Tuning`.

    Example:
        >>> start = pe.TrainState(pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd()))
        >>> step = pe.make_step(lambda params, rows, inputs: rows["f"].square().sum())
        >>> batch = pe.Batch({"f": torch.arange(9)})
        >>> evaluate = lambda state: pe.lookup(state, batch.ids)["f"].square().sum()
        >>> sweep = pe.sweep(start, lr=[0.01, 0.4, 2.0])
        >>> pe.tune(step, sweep, [batch] * 4, evaluate=evaluate, every=2, progress=False).point
        {'lr': 0.4}
    """
    if not isinstance(sweep, Sweep):
        raise TypeError(f"tune takes a step and then what pe.sweep made, not {described(sweep)}.")
    if not callable(step) or not callable(evaluate):
        raise TypeError("tune's step and evaluate must be functions of one state.")
    whole_number("tune's every", every, 1, 2**63)
    if not 0 < keep <= 1:
        raise ValueError(f"tune's keep is a share of the members, over 0 and up to 1, not {keep!r}.")
    # Each member trains in a copy, and the survivors of the first evaluation are copied again.
    count = len(sweep.points)
    require_memory(pytree.tree_leaves(member_view(sweep.state, 0)), count + math.ceil(keep * count))

    mapped_step = types.MethodType(_mapped_steps[step], step)
    mapped_evaluate = types.MethodType(_mapped_evaluations[evaluate](backend), evaluate)
    run = _Halving(
        functools.partial(scan, mapped_step, backend=backend), mapped_evaluate, sweep, sign=-1 if maximize else 1
    )
    total = (operator.length_hint(batches) or None) if is_stream(batches) else Slices(batches).count
    try:
        with tqdm(total=total, unit="step", disable=not progress, postfix="compiling") as bar:
            run.evaluate(run.stacks[0])  # so that a fault in it shows before any training
            for steps, some in _stretches(batches, every):
                run.train(some, steps)
                bar.update(steps)
                if run.done % every == 0:
                    run.judge()
                    bar.set_postfix(members=len(run.members), best=run.sign * run.lowest)
                    run.drop_all_but(keep)
            if run.done % every:
                run.judge()
    except KeyboardInterrupt:
        if run.best is None:
            raise
        return run.result(interrupted=True)
    return run.result(interrupted=False)


def _new_mapped_step() -> Callable[..., tuple[PyTree, PyTree]]:
    """`scan` keeps graphs by function, so each step gets one of its own."""

    def mapped(step: Callable[..., Any], states: PyTree, batch: PyTree) -> tuple[PyTree, PyTree]:
        return torch.func.vmap(lambda state: step(state, batch)[0])(states), ()

    return mapped


def _evaluated(evaluate: Callable[..., Any], states: PyTree) -> dict[str, Tensor]:
    def as_dict(state: PyTree) -> dict[str, Tensor]:
        with DrawingFrom(_refuse_draws):
            result = evaluate(state)
        named = dict(result) if isinstance(result, Mapping) else {"metric": result}
        for name, value in named.items():
            if not isinstance(value, Tensor) or value.dim():
                raise TypeError(f"evaluate must give tensors of one number, but its {name} is {described(value)}.")
        return named

    return torch.func.vmap(as_dict)(states)


# These let a second tuning compile nothing.
_mapped_steps = ByFunction(_new_mapped_step)
_mapped_evaluations = ByFunction(lambda: functools.cache(lambda backend: jit(_evaluated, backend=backend)))


@static
def _refuse_draws() -> NoReturn:
    raise ValueError(
        "tune's evaluate draws random numbers, as dropout does in a module that is in train mode. Evaluate with "
        "apply(state, x, method=lambda module, x: module.eval()(x)), which changes only that call. Or draw inside "
        "pe.random.using(key)."
    )


def _stretches(batches: PyTree, every: int) -> Iterator[tuple[int, PyTree]]:
    """Yields the number of steps and the batches of each, as `scan` takes them. None goes past an evaluation."""
    if is_stream(batches):
        yield from ((len(some), some) for some in lists_of(batches, ending_every=every))
        return
    slices = Slices(batches)
    for start in range(0, slices.count, every):
        yield min(every, slices.count - start), slices.stretch(slice(start, start + every))


class _Halving:
    def __init__(self, scan: Callable[..., Any], evaluate: Callable[..., Any], sweep: Sweep[Any], sign: int) -> None:
        self.scan = scan
        self.evaluate = evaluate
        self.points = sweep.points
        self.sign = sign
        self.members = list(range(len(sweep.points)))  # the survivors
        self.stacks = _in_stacks([member_view(sweep.state, member) for member in self.members])
        self.costs = torch.empty(0)  # of the survivors at the last evaluation. Lower is better
        self.evaluations: list[Evaluation] = []
        self.best: tuple[PyTree, int] | None = None  # a state, and its member
        self.lowest = math.inf
        self.done = 0  # steps

    def train(self, batches: PyTree, steps: int) -> None:
        for number in range(len(self.stacks)):
            self.stacks[number], _ = self.scan(self.stacks[number], batches)
        self.done += steps

    def judge(self) -> None:
        results = [mean_over_ranks(each, self.evaluate(each)) for each in self.stacks]
        metrics = {
            name: torch.cat([each[name] for each in results])[: len(self.members)].cpu().double() for name in results[0]
        }
        raise_reported(wait=False)  # reading the metrics has waited for the device
        scores = next(iter(metrics.values()))
        self.costs = torch.where(scores.isfinite(), self.sign * scores, math.inf)
        self.evaluations.append(Evaluation(self.done, self.members, metrics))
        place = int(self.costs.argmin())
        if self.costs[place] < self.lowest:
            state = take(self.stacks[place // _AT_ONCE], place % _AT_ONCE)
            self.best, self.lowest = (state, self.members[place]), float(self.costs[place])

    def drop_all_but(self, share: float) -> None:
        # The product is rounded first, as 0.1 * 30 is a little over 3.
        count = max(math.ceil(round(share * len(self.members), 9)), 1)
        if count == len(self.members):
            return
        places = self.costs.argsort(stable=True)[:count].sort().values.tolist()
        self.stacks = _in_stacks([member_view(self.stacks[place // _AT_ONCE], place % _AT_ONCE) for place in places])
        self.members = [self.members[place] for place in places]

    def result(self, interrupted: bool) -> Tuning[Any]:
        if not self.evaluations:
            raise ValueError("tune needs at least one batch.")
        if self.best is None:
            raise ValueError("No member had an evaluation that is finite. Try lower rates, or check evaluate.")
        state, member = self.best
        return Tuning(state, self.points[member], self.sign * self.lowest, interrupted, self.points, self.evaluations)


def _in_stacks(members: list[PyTree]) -> list[PyTree]:
    filled = members + members[-1:] * (-len(members) % _AT_ONCE)
    return [stack(filled[start : start + _AT_ONCE]) for start in range(0, len(filled), _AT_ONCE)]
