"""The gradient of a whole run of factorization, by its rate and by the weight of every rating."""

from __future__ import annotations

import importlib
import math
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

import pure_embed as pe
from pure_embed.examples.data import load_ratings

from .measuring import RATINGS, interleaved, reset_peak, resident_mib, show
from .plain_jax import is_installed

FACTORS, BATCH, STEPS, RATE, PENALTY = 32, 1000, 400, 0.1, 0.05
_JAX_STEPS, _JAX_STRETCH = 36, 6  # it keeps the tables for each stretch, and for each step of one
_SUBSETS, _HELD_OUT, _SHARE = 60, 10, 0.99


class Ratings(NamedTuple):
    ids: dict[str, Tensor]
    rating: Tensor  # less the mean


def predicted(rows: dict[str, Tensor]) -> Tensor:
    """A row's first number is its bias."""
    user, item = rows["user"], rows["item"]
    return user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(-1)


def loss_fn(_: None, rows: dict[str, Tensor], inputs: tuple[Tensor, Tensor]) -> Tensor:
    rating, weight = inputs
    norms = (rows["user"].square() + rows["item"].square()).sum(-1)
    return 0.5 * (weight * ((predicted(rows) - rating).square() + PENALTY * norms)).sum()


step = pe.make_step(loss_fn)


def first_state(users: int, items: int, accumulator: float = 1.0) -> pe.TrainState:
    tables = {name: pe.Table(rows, FACTORS, init_scale=0.1) for name, rows in (("user", users), ("item", items))}
    features = {name: pe.Feature(name) for name in tables}
    return pe.TrainState(pe.init(tables, features, pe.adagrad(RATE, initial_accumulator=accumulator)))


def batches_of(data: Ratings, weights: Tensor) -> pe.Batch:
    return pe.Batch(data.ids, (data.rating, weights))


class Run:
    """The users have half of the rows, and the items the rest. Ids are uniform, so that few repeat in large tables."""

    def __init__(self, rows: int, steps: int = STEPS) -> None:
        torch.manual_seed(0)
        self.start = first_state(rows // 2, rows // 2)
        ids = {name: torch.randint(rows // 2, (steps, BATCH)) for name in ("user", "item")}
        self.data = Ratings(ids, torch.randn(steps, BATCH))
        self.held_out = {name: each[0].clone() for name, each in ids.items()}
        self.arguments = torch.tensor(RATE), torch.ones(steps, BATCH)

    def score(self, lr: Tensor, weights: Tensor) -> Tensor:
        state, _ = pe.scan(step, pe.with_hyper(self.start, lr=lr), batches_of(self.data, weights))
        return predicted(pe.lookup(state, self.held_out)).square().sum()

    def forward(self, _round: int = 0) -> Tensor:
        return self.score(*self.arguments)

    def gradient(self, _round: int = 0) -> tuple[Tensor, Tensor]:
        return torch.func.grad(self.score, argnums=(0, 1))(*self.arguments)


def gradient_by_jax(run: Run) -> Callable[[int], Any]:
    """Its step touches only the batch's rows, and each stretch of steps is rematerialised."""
    jax, jnp = importlib.import_module("jax"), importlib.import_module("jax.numpy")
    emb = run.start.embeddings
    first = jnp.array(torch.cat([emb.table("user"), emb.table("item")]).numpy())
    all_ids, held_out = (
        jnp.array(torch.stack([ids["user"], ids["item"] + len(first) // 2], -2).int().numpy())
        for ids in (run.data.ids, run.held_out)
    )

    def guess(rows: Any) -> Any:
        return rows[0, :, 0] + rows[1, :, 0] + (rows[0, :, 1:] * rows[1, :, 1:]).sum(-1)

    def loss(rows: Any, rating: Any, weight: Any) -> Any:
        return 0.5 * (weight * (jnp.square(guess(rows) - rating) + PENALTY * jnp.square(rows).sum((0, 2)))).sum()

    def score(lr: Any, weights: Any, first: Any) -> Any:
        def one_step(state: tuple[Any, Any], batch: tuple[Any, Any, Any]) -> tuple[Any, None]:
            (table, accumulator), (ids, *inputs) = state, batch
            grads = jax.grad(loss)(table[ids], *inputs).reshape(-1, FACTORS)
            rows, places = jnp.unique(ids.ravel(), return_inverse=True, size=ids.size, fill_value=len(table))
            sums = jnp.zeros_like(grads).at[places].add(grads)
            accumulator = accumulator.at[rows].add(jnp.square(sums), mode="drop")
            change = lr * sums / (jnp.sqrt(accumulator.at[rows].get(mode="clip")) + 1e-8)
            return (table.at[rows].add(-change, mode="drop"), accumulator), None

        def stretch(state: tuple[Any, Any], batches: Any) -> tuple[Any, None]:
            return jax.lax.scan(one_step, state, batches)

        batches = all_ids, jnp.array(run.data.rating.numpy()), weights
        stretches = jax.tree.map(lambda each: each.reshape(-1, _JAX_STRETCH, *each.shape[1:]), batches)
        (table, _), _ = jax.lax.scan(jax.checkpoint(stretch), (first, jnp.ones_like(first)), stretches)
        return jnp.square(guess(table[held_out])).sum()

    compiled = jax.jit(jax.grad(score, argnums=(0, 1)))
    arguments = [jnp.array(each.numpy()) for each in run.arguments]
    return lambda _round: jax.block_until_ready(compiled(*arguments, first))


def _times() -> list[list[object]]:
    runs = {rows: Run(rows) for rows in (10_000, 100_000, 1_000_000, 10_000_000)}
    ways = {(rows, way): getattr(run, way) for rows, run in runs.items() for way in ("forward", "gradient")}
    times = interleaved(ways, rounds=9, warm_up=2)
    pairs = {rows: (times[rows, "forward"], times[rows, "gradient"]) for rows in runs}
    return [[f"{rows:,}", forward, gradient, gradient / forward] for rows, (forward, gradient) in pairs.items()]


def _beside_jax() -> list[object]:
    short = Run(1_000_000, _JAX_STEPS)
    by_jax = gradient_by_jax(short)
    ours, theirs = interleaved({"ours": Run(1_000_000).gradient, "theirs": by_jax}, rounds=3, warm_up=1).values()
    torch.testing.assert_close(short.gradient()[0], torch.tensor(float(by_jax(0)[0])), atol=1e-3, rtol=1e-3)
    ours, theirs = ours / STEPS, theirs / _JAX_STEPS
    return ["1,000,000", ours, theirs, theirs / ours]


def _cost_of(rows: int, steps: int) -> list[object]:
    """For a process of its own. The memory is beyond the tables and the batches."""
    Run(rows, steps=64).gradient()
    run = Run(rows, steps)
    before, start = reset_peak(), time.perf_counter()
    run.gradient()
    return [f"{rows:,}", f"{steps:,}", time.perf_counter() - start, resident_mib(peak=True) - before]


def _in_a_new_process(rows: int, steps: int) -> list[object]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_cost_of, rows, steps).result()


def _agreement_with_retraining(accumulator: float, seed: int) -> float:
    """Spearman's correlation of the changes that the gradient foretells with the true ones."""
    torch.manual_seed(seed)
    user, item, rating = load_ratings(RATINGS)
    start = first_state(int(user.max()) + 1, int(item.max()) + 1, accumulator)
    held_out, training = torch.randperm(len(rating)).tensor_split([_HELD_OUT])
    epochs = [training[torch.randperm(len(training))] for _ in range(math.ceil(STEPS * BATCH / len(training)))]
    order = torch.cat(epochs)[: STEPS * BATCH].view(STEPS, BATCH)
    data = Ratings({"user": user[order], "item": item[order]}, rating[order] - rating[training].mean())

    def predictions(weights: Tensor) -> Tensor:
        state, _ = pe.scan(step, start, batches_of(data, weights[order]))
        return predicted(pe.lookup(state, {"user": user[held_out], "item": item[held_out]}))

    subsets = (torch.rand(_SUBSETS, len(rating)) < _SHARE).float()
    foretold = (subsets - 1) @ torch.func.jacrev(predictions)(torch.ones(len(rating))).T
    retrained = torch.stack(list(map(predictions, subsets)))
    ranks = torch.stack([foretold, retrained]).argsort(1).argsort(1).float()
    return float(torch.stack([torch.corrcoef(each)[0, 1] for each in ranks.unbind(-1)]).mean())


def main() -> None:
    title = f"The gradient of {STEPS} steps, ms"
    show(title, ["rows", "`scan`", "its gradient", "ratio"], _times())
    if is_installed():
        show("Beside JAX, ms a step", ["rows", "ours", "JAX", "ratio"], [_beside_jax()])
    costs = (_in_a_new_process(100_000, steps) for steps in (400, 4000, 10_000))
    show("Longer runs", ["rows", "steps", "seconds", "MiB"], costs)
    if RATINGS.exists():
        rows = ([first, *(_agreement_with_retraining(first, seed) for seed in range(3))] for first in (1.0, 0.0))
        show("The gradient by example, against retraining", ["first accumulator", "split 1", "2", "3"], rows)
