"""`tune`, which finds a sweep's best state by successive halving."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, TypeVar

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
from .._stacks.stacks import member_view, require_memory, stack, take
from .._training.across_ranks import mean_over_ranks
from . import plots
from .sweep import Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

State = TypeVar("State")
# Members train in stacks of this size, so one graph serves the whole run however many survive. It is small because
# the last stack is filled up with copies of a member, whose training is wasted.
_STACK_SIZE = 2


class Evaluation(NamedTuple):
    step: int
    members: list[int]  # their indices in the sweep
    metrics: dict[str, Tensor]  # each has a value for each of `members`


@dataclass(frozen=True, repr=False)
class Tuning(Generic[State]):
    """What `tune` returns.

    Attributes:
        best: The state with the best evaluation, of any member and at any step. It is not a stack.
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

    def frame(self) -> DataFrame:
        """Returns a pandas table with a row for each member at each evaluation that it reached."""
        table = plots.frame(self._points, self._results())
        reached = {(member, evaluation.step) for evaluation in self._evaluations for member in evaluation.members}
        pairs = itertools.product(range(len(self._points)), (evaluation.step for evaluation in self._evaluations))
        return table[[pair in reached for pair in pairs]].reset_index(drop=True)

    def plot(self, *, axes: Axes | None = None) -> Axes:
        """Draws a curve for each member until it was dropped, on `axes` or on new ones, and returns those."""
        drawn = plots.plot(self._points, (len(self._points),), self._results(), axes)
        for curve in drawn.lines:
            curve.set_marker(".")  # Otherwise a member that was evaluated only once would not show.
        return drawn

    def _results(self) -> plots.Results:
        shape = len(self._evaluations), len(self._points)
        columns = {name: torch.full(shape, math.nan, dtype=torch.float64) for name in self._evaluations[0].metrics}
        for row, evaluation in enumerate(self._evaluations):
            for name, values in evaluation.metrics.items():
                columns[name][row, evaluation.members] = values
        return plots.Results(columns, torch.tensor([evaluation.step for evaluation in self._evaluations]))

    def __repr__(self) -> str:
        return f"Tuning of {len(self._points)} members. The best, with {self.score:.4g}, has {self.point}"


def tune(
    step: Callable[[State, Any], tuple[State, Any]],
    sweep: Sweep[State],
    batches: PyTree,
    *,
    evaluate: Callable[[State], Tensor | Mapping[str, Tensor]],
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
            run.evaluate(run.stacks[0])  # This shows a fault in `evaluate` before any training.
            for steps, stretch in _stretches(batches, every):
                run.train(stretch, steps)
                bar.update(steps)
                if run.steps_done % every == 0:
                    run.evaluate_survivors()
                    bar.set_postfix(members=len(run.members), best=run.sign * run.lowest_cost)
                    run.drop_all_but(keep)
            if run.steps_done % every:
                run.evaluate_survivors()
    except KeyboardInterrupt:
        if run.best is None:
            raise
        return run.result(interrupted=True)
    return run.result(interrupted=False)


def _new_mapped_step() -> Callable[..., tuple[PyTree, PyTree]]:
    """Returns a new function that vmaps a step. `scan` caches graphs by function, so each step needs a separate one."""

    def mapped(
        step: Callable[[PyTree, PyTree], tuple[PyTree, object]], states: PyTree, batch: PyTree
    ) -> tuple[PyTree, PyTree]:
        return torch.func.vmap(lambda state: step(state, batch)[0])(states), ()

    return mapped


def _evaluated(evaluate: Callable[[PyTree], Any], states: PyTree) -> dict[str, Tensor]:
    def as_dict(state: PyTree) -> dict[str, Tensor]:
        with DrawingFrom(_refuse_draws):
            result = evaluate(state)
        named = dict(result) if isinstance(result, Mapping) else {"metric": result}
        for name, value in named.items():
            if not isinstance(value, Tensor) or value.dim():
                raise TypeError(f"evaluate must give tensors of one number, but its {name} is {described(value)}.")
        return named

    return torch.func.vmap(as_dict)(states)


# These caches keep a second call of `tune` from compiling again.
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
    """Splits the batches into runs for `scan` that never cross an evaluation, and yields each with its length."""
    if is_stream(batches):
        yield from ((len(stretch), stretch) for stretch in lists_of(batches, ending_every=every))
        return
    slices = Slices(batches)
    for start in range(0, slices.count, every):
        yield min(every, slices.count - start), slices.batches_in(slice(start, start + every))


class _Halving(Generic[State]):
    """The progress of one call of `tune`: the surviving members, their evaluations, and the best state so far."""

    def __init__(
        self,
        scan: Callable[[State, PyTree], tuple[State, object]],
        evaluate: Callable[[State], dict[str, Tensor]],
        sweep: Sweep[State],
        sign: int,
    ) -> None:
        self.scan = scan
        self.evaluate = evaluate
        self.points = sweep.points
        self.sign = sign
        self.members = list(range(len(sweep.points)))  # the survivors
        self.stacks = _in_stacks([member_view(sweep.state, member) for member in self.members])
        self.costs = torch.empty(0)  # of the survivors at the last evaluation. Lower is better
        self.evaluations: list[Evaluation] = []
        self.best: tuple[State, int] | None = None  # a state, and its member
        self.lowest_cost = math.inf
        self.steps_done = 0

    def train(self, batches: PyTree, steps: int) -> None:
        for index in range(len(self.stacks)):
            self.stacks[index], _ = self.scan(self.stacks[index], batches)
        self.steps_done += steps

    def evaluate_survivors(self) -> None:
        results = [mean_over_ranks(states, self.evaluate(states)) for states in self.stacks]
        metrics = {
            name: torch.cat([result[name] for result in results])[: len(self.members)].cpu().double()
            for name in results[0]
        }
        raise_reported(wait=False)  # Reading the metrics has already waited for the device.
        scores = next(iter(metrics.values()))
        self.costs = torch.where(scores.isfinite(), self.sign * scores, math.inf)
        self.evaluations.append(Evaluation(self.steps_done, self.members, metrics))
        winner = int(self.costs.argmin())
        if self.costs[winner] < self.lowest_cost:
            state = take(self.stacks[winner // _STACK_SIZE], winner % _STACK_SIZE)
            self.best, self.lowest_cost = (state, self.members[winner]), float(self.costs[winner])

    def drop_all_but(self, share: float) -> None:
        # The product is rounded first, as 0.1 * 30 is a little over 3.
        count = max(math.ceil(round(share * len(self.members), 9)), 1)
        if count == len(self.members):
            return
        survivors = sorted(self.costs.argsort(stable=True)[:count].tolist())
        self.stacks = _in_stacks(
            [member_view(self.stacks[index // _STACK_SIZE], index % _STACK_SIZE) for index in survivors]
        )
        self.members = [self.members[index] for index in survivors]

    def result(self, interrupted: bool) -> Tuning[State]:
        if not self.evaluations:
            raise ValueError("tune needs at least one batch.")
        if self.best is None:
            raise ValueError("No member had an evaluation that is finite. Try lower rates, or check evaluate.")
        state, member = self.best
        return Tuning(
            state, self.points[member], self.sign * self.lowest_cost, interrupted, self.points, self.evaluations
        )


def _in_stacks(members: list[State]) -> list[State]:
    """Stacks the members in groups of `_STACK_SIZE`, and repeats the last member to fill the last group."""
    filled = members + members[-1:] * (-len(members) % _STACK_SIZE)
    return [stack(filled[start : start + _STACK_SIZE]) for start in range(0, len(filled), _STACK_SIZE)]
