"""`fit`, a training loop with a progress bar, evaluation and early stopping, for notebooks and small programs."""

from __future__ import annotations

import contextlib
import copy
import math
import operator
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.private_torch import pytree

from .._base.errors import described, tidy_traceback, unknown
from .._base.from_arrays import is_array
from .._base.numbers import whole_number
from .._base.pytrees import PyTree
from .._history.running_calls import donations
from .._lookup.check import check
from .across_ranks import mean_over_ranks

State = TypeVar("State")
_COMPILING = "compiling the first step, which can take a minute"
_STEP = "step"


class _FitTuple(NamedTuple, Generic[State]):
    state: State
    losses: Tensor
    interrupted: bool


class Fit(_FitTuple[State]):
    """What `fit` returns. It unpacks into its first three attributes.

    Attributes:
        state: The last whole state.
        losses: `[steps]`, or `[steps, members]` for a stack.
        interrupted: Whether Ctrl-C ended the loop.
        metrics: For each name that `evaluate` gave, its values on a first axis. Under "step" are the numbers of steps
            that had been run. A single value is called "metric".
        best: The state at the best evaluation, or None if there was none.
        aux: What the steps returned beside their losses, on a first axis; as a list if it differs in shape.

    Example:
        >>> state, losses, interrupted = pe.Fit("a state", torch.zeros(3), False)
    """

    metrics: Mapping[str, Tensor] = {}
    best: State | None = None
    aux: PyTree = None


def fit(
    step: Callable[[State, Any], tuple[State, Any]],
    state: State,
    batches: Iterable[object],
    *,
    progress: bool = True,
    evaluate: Callable[[State], object] | None = None,
    every: int | None = None,
    patience: int | None = None,
    watch: str | None = None,
    maximize: bool = False,
    on_step: Callable[[int, State, Tensor], object] | None = None,
) -> Fit[State]:
    """Runs `state, loss = step(state, batch)` over `batches`.

    On Ctrl-C it returns the last whole state. Any other exception goes on, with the `Fit` so far as its `.fit`.

    Args:
        step: Its second result is the loss, `(loss, aux)`, or a dict with the key "loss".
        state: To start from.
        batches: Any iterable.
        progress: Show a progress bar with the latest loss (for a stack, the lowest).
        evaluate: `evaluate(state)` gives a number or a dict of them; for a stack, tensors with one for each member.
            For a sharded state, the ranks' results are averaged, so that all choose the same best state.
        every: Evaluate after so many steps, as well as after the last.
        patience: Stop after so many evaluations in a row that are no better than the best. For a stack, the best of its
            members counts.
        watch: The name of the metric that says which is best; by default the first.
        maximize: Whether a higher value of it is better.
        on_step: `on_step(number, state, loss)` is called after each step, counting from 1. Use it for logs and
            checkpoints.

    Returns:
        A `Fit`.

    Example:
        >>> emb = pe.init({"t": pe.Table(1, 1, init_scale=0)}, {"f": pe.Feature("t")}, pe.sgd(1))
        >>> step = pe.make_step(lambda params, rows, inputs: rows["f"].sum())
        >>> def distance(state):
        ...     return (state.embeddings.table("t").sum() + 3).abs()
        >>> batches = [pe.Batch({"f": torch.tensor([0])})] * 99
        >>> result = pe.fit(step, pe.TrainState(emb), batches, evaluate=distance, every=1, patience=2, progress=False)
        >>> int(result.best.step), result.metrics["metric"].tolist()
        (3, [2.0, 1.0, 0.0, 1.0, 2.0])
    """
    _check_options(evaluate, every, patience, on_step)
    donates = getattr(step, "_donates", False)
    run = _FitRun(state, _Evaluator(evaluate, watch, maximize), on_step)
    del state  # Holding it would keep every undo log alive, until a step had to copy the tables.
    try:
        run.loop(step, batches, progress, every, patience, donates)
        check(run.state)
    except KeyboardInterrupt:
        return run.result(interrupted=True)
    except Exception as error:
        tidy_traceback(error)
        error.fit = run.result(interrupted=False)  # type: ignore[attr-defined]
        error.add_note(
            f"pe.fit had finished {run.steps_done} steps. Their state is this exception's .fit.state; "
            "in a notebook, sys.last_value.fit.state."
        )
        raise
    return run.result(interrupted=False)


def _check_options(evaluate: object, every: int | None, patience: int | None, on_step: object) -> None:
    if on_step is not None and not callable(on_step):
        raise TypeError(f"fit's on_step must be a function of (number, state, loss), not {described(on_step)}.")
    for name, value in (("every", every), ("patience", patience)):
        if value is not None:
            whole_number(f"fit's {name}", value, 1, 2**63)
    if evaluate is not None and not callable(evaluate):
        raise TypeError(f"fit's evaluate must be a function of the state, not {described(evaluate)}.")
    if (every and evaluate is None) or (patience and every is None):
        raise ValueError("fit needs evaluate= for every=, and both for patience=.")


class _Evaluator(Generic[State]):
    """Evaluates states, and keeps the best."""

    def __init__(self, evaluate: Callable[[State], object] | None, watch: str | None, maximize: bool) -> None:
        self.evaluate = evaluate
        self.watch = watch
        self.sign = -1 if maximize else 1
        self.copies_best = False  # whether to copy the best state, as a donating step would destroy it
        self.evaluations: list[dict[str, Tensor]] = []
        self.best: State | None = None
        self.lowest = math.inf
        self.since_best = 0

    def record(self, state: State, steps: int) -> None:
        if self.evaluate is None or (self.evaluations and self.evaluations[-1][_STEP] == steps):
            return
        evaluation = mean_over_ranks(state, self._as_metrics(self.evaluate(state)))
        watched = self.watch or next(iter(evaluation))
        if watched not in evaluation:
            raise unknown("metric", watched, evaluation, " to watch")
        values = self.sign * evaluation[watched].double()
        value = float(torch.where(values.isnan(), math.inf, values).min())
        self.evaluations.append({**evaluation, _STEP: torch.tensor(steps)})
        if self.best is not None and not value < self.lowest:
            self.since_best += 1
            return
        best = copy.deepcopy(state) if self.copies_best else state
        self.best, self.lowest, self.since_best = best, value, 0

    def _as_metrics(self, result: object) -> dict[str, Tensor]:
        if result is None or isinstance(result, tuple):
            raise TypeError(f"evaluate must give a number, or a dict of numbers by name, not {described(result)}.")
        named = result if isinstance(result, Mapping) else {"metric": result}
        if not named or _STEP in named or (self.evaluations and {*named, _STEP} != self.evaluations[0].keys()):
            raise ValueError(f"evaluate must give the same names every time, at least one and none called {_STEP!r}.")
        # A Python float is stored as float64, so that it keeps its digits.
        dtypes = {name: torch.float64 if isinstance(value, float) else None for name, value in named.items()}
        tensors = {name: torch.as_tensor(value, dtype=dtypes[name]) for name, value in named.items()}
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}

    def metrics(self) -> dict[str, Tensor]:
        names = self.evaluations[0] if self.evaluations else ()
        return {name: torch.stack([evaluation[name] for evaluation in self.evaluations]) for name in names}


class _FitRun(Generic[State]):
    """The progress of one call of `fit`, from which a result can be made wherever the loop stops."""

    def __init__(
        self, state: State, evaluator: _Evaluator[State], on_step: Callable[[int, State, Tensor], object] | None
    ) -> None:
        self.state = state
        self.steps_done = 0
        self.outputs: list[tuple[Tensor, PyTree]] = []  # each step's loss and aux. Ctrl-C may leave one too many
        self.evaluator = evaluator
        self.on_step = on_step

    def loop(
        self,
        step: Callable[[State, object], tuple[State, object]],
        batches: Iterable[object],
        progress: bool,
        every: int | None,
        patience: int | None,
        donates: bool,
    ) -> None:
        from tqdm import tqdm

        # A donating step has no earlier state to fall back on, so it is left to finish.
        shield = _deferring_interrupts if donates else contextlib.nullcontext
        thread = threading.get_ident()
        donations_before = donations[thread]
        total = operator.length_hint(batches) or None  # `len` raises for a DataLoader over a stream
        with tqdm(total=total, postfix=_COMPILING, disable=not progress) as bar:
            for batch in batches:
                with shield():
                    next_state, result = step(self.state, batch)
                    self.outputs.append(_loss_and_aux(result))
                    self.state, self.steps_done = next_state, len(self.outputs)
                if donations[thread] != donations_before:  # The step may be a wrapper of a donating function.
                    shield, self.evaluator.copies_best = _deferring_interrupts, True
                if self.steps_done == 1:
                    bar.set_postfix_str("")
                if bar.update():  # This is true only a few times a second, as reading a loss waits for the GPU.
                    bar.set_postfix(loss=float(self.outputs[-1][0].nan_to_num(torch.inf).min()), refresh=False)
                if self.on_step is not None:
                    self.on_step(self.steps_done, self.state, self.outputs[-1][0].clone())
                if every and self.steps_done % every == 0:
                    self.evaluator.record(self.state, self.steps_done)
                if patience and self.evaluator.since_best >= patience:
                    break
        self.evaluator.record(self.state, self.steps_done)

    def result(self, interrupted: bool) -> Fit[State]:
        outputs = self.outputs[: self.steps_done]
        losses = torch.stack([loss for loss, _ in outputs]).cpu() if outputs else torch.empty(0)
        result = Fit(self.state, losses, interrupted)
        result.metrics = self.evaluator.metrics()
        result.best = self.evaluator.best
        result.aux = _stacked([aux for _, aux in outputs])
        return result


def _loss_and_aux(result: object) -> tuple[Tensor, PyTree]:
    if isinstance(result, Tensor):
        return result.detach().clone(), None
    loss, aux = None, None
    if isinstance(result, tuple) and result:
        loss = result[0]
        aux = result[1] if len(result) == 2 else result[1:]
    if isinstance(result, Mapping):
        loss = result.get("loss")
        aux = {name: value for name, value in result.items() if name != "loss"}
    if not isinstance(loss, Tensor):
        raise TypeError(f"A step must give the loss, (loss, aux) or a dict with 'loss' in it, not {described(result)}.")
    return loss.detach().clone(), pytree.tree_map(_copied, aux)


def _copied(leaf: object) -> object:
    """Copies a leaf of the aux, as it may share memory with a batch that the loader will fill again."""
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return copy.copy(leaf) if is_array(leaf) else leaf


def _stacked(outputs: list[PyTree]) -> PyTree:
    if all(output is None for output in outputs):
        return None
    try:
        return pytree.tree_map(lambda *column: torch.stack([torch.as_tensor(leaf) for leaf in column]), *outputs)
    except (RuntimeError, TypeError, ValueError):  # They differ in shape or structure, or are not numbers.
        return outputs


@contextlib.contextmanager
def _deferring_interrupts() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if caught:
        signal.raise_signal(signal.SIGINT)
