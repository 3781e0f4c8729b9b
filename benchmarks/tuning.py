"""`tune` on real ratings, beside one run alone, and beside Optuna's successive halving of the same model in torch."""

from __future__ import annotations

import copy
import importlib.util
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

import pure_embed as pe
from pure_embed.examples.data import load_ratings

from .measuring import RATINGS, show

R = TypeVar("R")
FACTORS, BATCH, EVALUATIONS, EVERY, KEEP = 32, 1000, 16, 80, 0.25


class Factorization(nn.Module):
    def __init__(self, users: int, items: int) -> None:
        super().__init__()
        self.user, self.item = (nn.Embedding(rows, FACTORS + 1, sparse=True) for rows in (users, items))
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)

    def forward(self, user: Tensor, item: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the guesses, and the squared norms of their rows."""
        user, item = self.user(user), self.item(item)
        guess = user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(-1)
        return guess, (user.square() + item.square()).sum(-1)


class Examples(NamedTuple):
    user: Tensor
    item: Tensor
    rating: Tensor  # less the mean


def loss_of(model: Callable[..., Any], batch: Examples, penalty: float | Tensor) -> Tensor:
    guess, norms = model(batch.user, batch.item)
    return ((guess - batch.rating).square() + penalty * norms).sum()


def rmse_of(model: Callable[..., Any], data: Examples) -> Tensor:
    return (model(data.user, data.item)[0] - data.rating).square().mean().sqrt()


def timed(run: Callable[[], R]) -> tuple[float, R]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def by_optuna(module: nn.Module, points: list[dict[str, float]], batches: Examples, validation: Examples) -> float:
    """Its halving takes the points one after another, and first prunes after one evaluation, as `tune` does."""
    optuna = importlib.import_module("optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(pruner=optuna.pruners.SuccessiveHalvingPruner(1, reduction_factor=round(1 / KEEP)))
    errors = []

    def objective(trial: Any) -> float:
        model, point = copy.deepcopy(module), points[trial.number]
        optimizer = torch.optim.Adagrad(model.parameters(), point["lr"], eps=1e-8)
        for number, batch in enumerate(zip(*batches, strict=True), 1):
            optimizer.zero_grad()
            loss_of(model, Examples(*batch), point["extra"]).backward()
            optimizer.step()
            if number % EVERY == 0:
                with torch.no_grad():
                    errors.append(float(rmse_of(model, validation)))
                trial.report(errors[-1], number // EVERY)
                if trial.should_prune():
                    raise optuna.TrialPruned
        return errors[-1]

    with torch.sparse.check_sparse_tensor_invariants(False):
        study.optimize(objective, n_trials=len(points))
    return min(errors)


def main() -> None:
    torch.manual_seed(0)
    user, item, rating = load_ratings(RATINGS if RATINGS.exists() else None)
    held_out, training = torch.randperm(len(rating)).tensor_split([len(rating) // 5])
    data = Examples(user, item, rating - rating[training].mean())
    order = torch.cat(
        [training[torch.randperm(len(training))] for _ in range(EVALUATIONS * EVERY * BATCH // len(training) + 1)]
    )
    batches = Examples(*(column[order[: EVALUATIONS * EVERY * BATCH].view(-1, BATCH)] for column in data))
    validation = Examples(*(column[held_out] for column in data))
    points = [{"lr": 10 ** (-2.5 + 2.5 * a), "extra": 10 ** (-3 + 2.5 * b)} for a, b in torch.rand(64, 2).tolist()]

    module = Factorization(int(user.max()) + 1, int(item.max()) + 1)
    start, apply = pe.convert.split(module, pe.adagrad())
    start = start.replace(extra=torch.tensor(0.0))
    step = pe.make_step(
        lambda state, batch: loss_of(lambda *ids: apply(state, *ids), batch, state.extra), takes_state=True
    )

    def evaluate(state: pe.TrainState) -> Tensor:
        return rmse_of(lambda *ids: apply(state, *ids), validation)

    def tuned() -> pe.Tuning[pe.TrainState]:
        sweep = pe.sweep(start, points=points)
        return pe.tune(step, sweep, batches, evaluate=evaluate, every=EVERY, keep=KEEP, progress=False)

    def alone(point: dict[str, Any]) -> None:
        state = pe.with_hyper(start, **point)
        for first in range(0, EVALUATIONS * EVERY, EVERY):
            state, _ = pe.scan(step, state, Examples(*(column[first : first + EVERY] for column in batches)))
            evaluate(state)

    first, tuning = timed(tuned)
    alone(tuning.point)
    ours = min(timed(tuned)[0] for _ in range(3))
    one = min(timed(lambda: alone(tuning.point))[0] for _ in range(3))
    rows: list[list[object]] = [
        ["the best setting alone", one, one / ours, ""],
        ["`tune`", ours, 1.0, f"{tuning.score:.4f}"],
        ["`tune`, with compiling", first, first / ours, f"{tuning.score:.4f}"],
    ]
    if importlib.util.find_spec("optuna"):
        theirs, error = timed(lambda: by_optuna(module, points, batches, validation))
        rows.append(["Optuna and torch", theirs, theirs / ours, f"{error:.4f}"])
    show(f"The best of {len(points)} settings", ["run", "seconds", "over `tune`", "validation RMSE"], rows)
