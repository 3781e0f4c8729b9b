"""A session in a notebook, in each library. As a script, it prints as JSON the seconds that each cell takes.

The first cells are the tutorial's. A user then compiles the step, changes one thing at a time, and restarts.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib
import itertools
import json
import math
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

State = TypeVar("State")
Ratings: TypeAlias = tuple[Any, Any, Any]  # users, films and their ratings, as arrays of a library
_PASSES, _EVALUATIONS = 10, 4


class Point(NamedTuple):
    lr: float
    weight_decay: float


_GRID = list(itertools.starmap(Point, itertools.product((0.02, 0.05, 0.1), (0.0, 0.1, 0.3))))
_FINER_GRID = list(itertools.starmap(Point, itertools.product((0.03, 0.04, 0.07), (0.05, 0.15, 0.2))))


@dataclasses.dataclass(frozen=True)
class Choices:
    is_compiled: bool = True  # where the library leaves that open
    has_squared_error: bool = True
    width: int = 17  # a bias and the factors
    batch: int = 500
    has_adagrad: bool = True  # or else plain SGD


def guesses(users: Any, films: Any) -> Any:
    return users[:, 0] + films[:, 0] + (users[:, 1:] * films[:, 1:]).sum(-1)


def loss_of(errors: Any, choices: Choices) -> Any:
    return (errors**2 if choices.has_squared_error else abs(errors)).sum()


class Session(Generic[State]):
    """Its `tune` is successive halving by hand, for the libraries that have none."""

    def __init__(self, folder: Path, as_array: Callable[[np.ndarray], Any]) -> None:
        self.file = folder / "model"
        self.as_array = as_array
        self.columns = user, film, _ = tuple(np.load(folder / "ratings.npz").values())
        self.users, self.films = int(user.max()) + 1, int(film.max()) + 1
        self.held_out, self.training = np.split(np.random.default_rng(0).permutation(len(user)), [len(user) // 5])
        self.validation = self.ratings_at(self.held_out)

    def ratings_at(self, places: np.ndarray) -> Ratings:
        user, film, rating = (self.as_array(column[places]) for column in self.columns)
        return user, film, rating

    def batches(self, size: int) -> list[Ratings]:
        order = np.concatenate([np.random.default_rng(each).permutation(self.training) for each in range(_PASSES)])
        return list(map(self.ratings_at, order[: len(order) // size * size].reshape(-1, size)))

    def start(self, choices: Choices) -> State:
        raise NotImplementedError

    def trained(self, state: State, batches: list[Ratings], choices: Choices, point: Point) -> State:
        raise NotImplementedError

    def rmse(self, state: State) -> float:
        raise NotImplementedError

    def saved_and_loaded(self, state: State) -> State:
        self.file.write_bytes(pickle.dumps(state))
        return pickle.loads(self.file.read_bytes())

    def train(self, choices: Choices) -> float:
        return self.rmse(self.trained(self.start(choices), self.batches(choices.batch), choices, _GRID[0]))

    def tune(self, grid: list[Point]) -> State:
        choices = Choices()
        batches = self.batches(choices.batch)
        states = {point: self.start(choices) for point in grid}
        every = math.ceil(len(batches) / _EVALUATIONS)
        for first in range(0, len(batches), every):
            some = batches[first : first + every]
            states = {point: self.trained(state, some, choices, point) for point, state in states.items()}
            errors = {point: self.rmse(state) for point, state in states.items()}
            better = sorted(states, key=errors.__getitem__)[: math.ceil(len(states) / 2)]
            states = {point: states[point] for point in better}
        return next(iter(states.values()))


class InTorch(Session[Any]):
    """Nothing is compiled. Dense gradients would take longer, and torch's sparse ones allow no weight decay."""

    def __init__(self, folder: Path) -> None:
        self.torch = importlib.import_module("torch")
        self.torch.sparse.check_sparse_tensor_invariants.disable()
        super().__init__(folder, self.torch.from_numpy)

    def module(self, width: int) -> Any:
        nn = self.torch.nn

        class Recommender(nn.ModuleList):  # type: ignore[name-defined]
            def forward(self, user: Any, film: Any) -> Any:
                return guesses(self[0](user), self[1](film))

        self.torch.manual_seed(0)
        module = Recommender(nn.Embedding(rows, width, sparse=True) for rows in (self.users, self.films))
        for weight in module.parameters():
            nn.init.normal_(weight, std=0.05)
        return module

    def start(self, choices: Choices) -> Any:
        module, optim = self.module(choices.width), self.torch.optim
        return module, (optim.Adagrad if choices.has_adagrad else optim.SGD)(module.parameters())

    def trained(self, state: Any, batches: list[Ratings], choices: Choices, point: Point) -> Any:
        (users, films), optimizer = state
        optimizer.param_groups[0]["lr"] = point.lr
        for user, film, rating in batches:
            optimizer.zero_grad()
            rows = users(user), films(film)
            loss = loss_of(guesses(*rows) - rating, choices)
            if point.weight_decay:
                loss = loss + point.weight_decay / 2 * sum(each.square().sum() for each in rows)
            loss.backward()
            optimizer.step()
        return state

    def rmse(self, state: Any) -> float:
        user, film, rating = self.validation
        with self.torch.no_grad():
            return float((state[0](user, film) - rating).square().mean().sqrt())

    def saved_and_loaded(self, state: Any) -> Any:
        self.torch.save(state[0].state_dict(), self.file)
        module, optimizer = copy.deepcopy(state)
        module.load_state_dict(self.torch.load(self.file))
        return module, optimizer


class InOurs(InTorch):
    """Each cell that trains makes its step anew, as running it in a notebook would."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.pe = importlib.import_module("pure_embed")

    def start(self, choices: Choices) -> Any:
        optimizer = self.pe.adagrad if choices.has_adagrad else self.pe.sgd
        state, self.apply = self.pe.convert.split(self.module(choices.width), optimizer(_GRID[0].lr))
        return state

    def step(self, choices: Choices) -> Any:
        def loss_fn(state: Any, batch: Ratings) -> Any:
            user, film, rating = batch
            return loss_of(apply(state, user, film) - rating, choices)

        apply = self.apply
        return self.pe.make_step(loss_fn, takes_state=True)

    def trained(self, state: Any, batches: list[Ratings], choices: Choices, point: Point) -> Any:
        step = self.pe.jit(self.step(choices)) if choices.is_compiled else self.step(choices)
        for batch in batches:
            state, _ = step(state, batch)
        return state

    def _error(self, state: Any) -> Any:
        user, film, rating = self.validation
        return (self.apply(state, user, film) - rating).square().mean().sqrt()

    def rmse(self, state: Any) -> float:
        return float(self._error(state))

    def tune(self, grid: list[Point]) -> Any:
        choices = Choices()
        sweep = self.pe.sweep(self.start(choices), points=[point._asdict() for point in grid])
        batches = self.batches(choices.batch)
        every = math.ceil(len(batches) / _EVALUATIONS)
        step = self.step(choices)
        return self.pe.tune(step, sweep, batches, evaluate=lambda x: self._error(x), every=every, progress=False).best

    def saved_and_loaded(self, state: Any) -> Any:
        self.pe.save(state, self.file)
        return self.pe.load(self.file)


class InJax(Session[Any]):
    """Its step is always compiled, donates its state, and updates whole tables, as Optax's would."""

    def __init__(self, folder: Path) -> None:
        self.jax = importlib.import_module("jax")
        self.jnp = importlib.import_module("jax.numpy")
        super().__init__(folder, np.asarray)
        self.compiled = functools.cache(lambda choices: self.jax.jit(self.step(choices), donate_argnums=0))

    def start(self, choices: Choices) -> Any:
        shapes = [(rows, choices.width) for rows in (self.users, self.films)]
        tables = [self.jnp.array(np.random.default_rng(each).normal(0, 0.05, each), "float32") for each in shapes]
        return tables, list(map(self.jnp.zeros_like, tables))

    def step(self, choices: Choices) -> Callable[..., Any]:
        def loss_fn(tables: Any, batch: Ratings, weight_decay: float) -> Any:
            user, film, rating = batch
            rows = tables[0][user], tables[1][film]
            return loss_of(guesses(*rows) - rating, choices) + weight_decay / 2 * sum((each**2).sum() for each in rows)

        def step(state: Any, batch: Ratings, point: Point) -> Any:
            tables, sums = state
            grads = self.jax.grad(loss_fn)(tables, batch, point.weight_decay)
            if choices.has_adagrad:
                sums = [total + grad**2 for total, grad in zip(sums, grads, strict=True)]
                grads = [grad / (self.jnp.sqrt(total) + 1e-8) for total, grad in zip(sums, grads, strict=True)]
            return [table - point.lr * grad for table, grad in zip(tables, grads, strict=True)], sums

        return step

    def trained(self, state: Any, batches: list[Ratings], choices: Choices, point: Point) -> Any:
        step = self.compiled(choices)
        for batch in batches:
            state = step(state, batch, point)
        return state

    def train(self, choices: Choices) -> float:
        self.compiled.cache_clear()  # as the cell defines its step again
        return super().train(choices)

    def rmse(self, state: Any) -> float:
        (users, films), (user, film, rating) = state[0], self.validation
        return float(self.jnp.sqrt(((guesses(users[user], films[film]) - rating) ** 2).mean()))


SESSIONS: dict[str, Callable[[Path], Session[Any]]] = {"pure_embed": InOurs, "torch": InTorch, "JAX": InJax}


# Each of these yields a cell's name and the RMSE that it has reached.
def before_the_restart(session: Session[Any]) -> Iterator[tuple[str, float]]:
    yield "import, and train", session.train(Choices(is_compiled=False))
    yield "tune, save and load", session.rmse(session.saved_and_loaded(session.tune(_GRID)))
    yield "train with `jit`", session.train(Choices())
    yield "the same cell again", session.train(Choices())
    yield "another loss", session.train(Choices(has_squared_error=False))
    yield "another width", session.train(Choices(width=33))
    yield "another batch size", session.train(Choices(batch=250))
    yield "another optimizer", session.train(Choices(has_adagrad=False))
    yield "a second `tune`", session.rmse(session.tune(_FINER_GRID))


def after_the_restart(session: Session[Any]) -> Iterator[tuple[str, float]]:
    yield "restart, import, and train with `jit`", session.train(Choices())


def main() -> None:
    library, part, folder = sys.argv[1:]
    seconds, start = {}, time.perf_counter()
    cells = {"before": before_the_restart, "after": after_the_restart}[part]
    for name, error in cells(SESSIONS[library](Path(folder))):
        seconds[name] = time.perf_counter() - start
        assert error < 1, f"{library} has learned nothing in the cell {name!r}: its RMSE is {error}."
        start = time.perf_counter()
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
