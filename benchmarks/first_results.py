"""Prints as JSON the seconds that a new process waits for each first result, on the README's model.

It runs as a script, and uses only the public API, so it can time any checkout of the library.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import pure_embed as pe

_BATCH, _STEPS = 256, 400
Batch = tuple[Tensor, Tensor, Tensor]


class Recommender(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.users, self.films = nn.Embedding(1_000, width), nn.Embedding(5_000, width)

    def forward(self, user: Tensor, film: Tensor) -> Tensor:
        return (self.users(user) * self.films(film)).sum(-1)


def ratings(*shape: int) -> Batch:
    return torch.randint(1_000, shape), torch.randint(5_000, shape), torch.randn(shape)


class Model:
    def __init__(self, width: int = 32, optimizer: pe.Optimizer | None = None) -> None:
        self.start, self.apply = pe.convert.split(Recommender(width), optimizer or pe.rowwise_adagrad(lr=0.01))
        self.step = pe.make_step(self.squared_error, takes_state=True)
        self.batch = ratings(_BATCH)

    def squared_error(self, state: pe.TrainState, batch: Batch) -> Tensor:
        user, film, rating = batch
        return (self.apply(state, user, film) - rating).square().mean()

    def absolute_error(self, state: pe.TrainState, batch: Batch) -> Tensor:
        user, film, rating = batch
        return (self.apply(state, user, film) - rating).abs().mean()

    def eager_step(self) -> None:
        self.step(self.start, self.batch)

    def compiled_step(self, loss_fn: Callable[..., Tensor]) -> None:
        pe.jit(pe.make_step(loss_fn, takes_state=True))(self.start, self.batch)

    def gradient_of_a_scan(self) -> None:
        def score(lr: Tensor) -> Tensor:
            state, _ = pe.scan(self.step, pe.with_hyper(self.start, lr=lr), batches)
            return self.squared_error(state, self.batch)

        batches = ratings(_STEPS, _BATCH)
        torch.func.grad(score)(torch.tensor(0.01))

    def tune(self) -> None:
        def evaluate(state: pe.TrainState) -> Tensor:
            return self.squared_error(state, self.batch)

        sweep = pe.sweep(self.start, lr=torch.logspace(-3, 0, 8).tolist())
        pe.tune(self.step, sweep, ratings(_STEPS, _BATCH), evaluate=evaluate, every=_STEPS // 4, progress=False)


def joined_step(tables: int) -> Callable[[], object]:
    names = [f"t{number}" for number in range(tables)]
    features = {name: pe.Feature(name) for name in names}
    state = pe.TrainState(pe.init(dict.fromkeys(names, pe.Table(100, 32)), features, pe.rowwise_adagrad()))
    batch = pe.Batch(pe.Columns(names, torch.zeros(64, tables, dtype=torch.int64)))
    return lambda: pe.jit(pe.make_step(lambda _, rows, __: rows.square().mean(), joined=True))(state, batch)


# Each of these yields a name once it has that result, or None after work that does not count.
def steps() -> Iterator[str | None]:
    model = Model()
    model.eager_step()
    yield "the first eager step, with empty caches"
    model.compiled_step(model.squared_error)
    yield "the first compiled step after it"
    model.compiled_step(model.absolute_error)
    yield "an edited loss"
    Model(width=48).eager_step()
    yield "a new width"
    Model(optimizer=pe.adam()).eager_step()
    yield "a new optimizer"
    step = joined_step(tables=500)
    yield None
    step()
    yield "a new joined step of 500 tables"


def restart() -> Iterator[str | None]:
    model = Model()
    model.compiled_step(model.squared_error)
    yield "the first compiled step of a new process, with warm caches"


def tune() -> Iterator[str | None]:
    model = Model()
    model.eager_step()
    yield None
    model.tune()
    yield "the first `tune`, after only an eager step"


def gradient() -> Iterator[str | None]:
    model = Model()
    model.eager_step()
    yield None
    model.gradient_of_a_scan()
    yield f"the first gradient of a `scan` of {_STEPS} steps, after the same"


def main() -> None:
    results = {each.__name__: each for each in (steps, restart, tune, gradient)}[sys.argv[1]]()
    seconds, start = {}, time.perf_counter()
    for name in results:
        if name is not None:
            seconds[name] = time.perf_counter() - start
        start = time.perf_counter()
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
