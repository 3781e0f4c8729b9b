"""Steps without a compiler, as a notebook first runs them, beside the same modules under `torch.optim`."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pure_embed as pe

from .measuring import interleaved, show
from .modules import Trainer, in_torch, pairwise

_BATCHES = 20
_MEMBERS = 8


def embedding(rows: int, width: int, padding_idx: int | None = None) -> nn.Embedding:
    table = nn.Embedding(rows, width, padding_idx, sparse=True)
    with torch.no_grad():
        table.weight.mul_(0.1)
    return table


class Recommender(nn.Module):
    """The README's model. Like all here, it takes a matrix of ids, and gives a number for each example."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.users, self.films = embedding(rows, 32), embedding(rows, 32)

    def forward(self, ids: tuple[Tensor, Tensor]) -> Tensor:
        return (self.users(ids[0]) * self.films(ids[1])).sum(-1)


def layers(*widths: int, norm: bool = False) -> nn.Sequential:
    """Each hidden layer has dropout, and BatchNorm if asked for."""
    stack = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths):
        stack.extend([nn.Linear(inputs, outputs), *[nn.BatchNorm1d(outputs)] * norm, nn.ReLU(), nn.Dropout(0.1)])
    return stack.append(nn.Linear(widths[-1], 1))


class NeuralFiltering(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.films = embedding(10_000, 32), embedding(10_000, 32)
        self.top = layers(64, 64, 32, 16)

    def forward(self, ids: tuple[Tensor, Tensor]) -> Tensor:
        return self.top(torch.cat([self.users(ids[0]), self.films(ids[1])], -1)).squeeze(-1)


class Fields(nn.Module):
    """DeepFM, with a table for each field."""

    def __init__(self, count: int, rows: int, width: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.fields = nn.ModuleList(embedding(rows, width) for _ in range(count))
        self.top = layers(count * width, *hidden, norm=True)

    def forward(self, ids: tuple[Tensor, ...]) -> Tensor:
        rows = torch.stack([field(each) for field, each in zip(self.fields, ids, strict=True)], 1)
        return pairwise(rows) / len(ids) + self.top(rows.flatten(1)).squeeze(-1)


class Bags(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.top = nn.EmbeddingBag(100_000, 64, sparse=True), nn.Linear(64, 1)

    def forward(self, ids: tuple[Tensor]) -> Tensor:
        return self.top(self.words(ids[0])).squeeze(-1)


class Sessions(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.items, self.encoder, self.top = embedding(20_000, 64, padding_idx=0), encoder, nn.Linear(64, 1)

    def forward(self, ids: tuple[Tensor]) -> Tensor:
        states = self.encoder(self.items(ids[0]))
        return self.top((states[0] if isinstance(states, tuple) else states)[:, -1]).squeeze(-1)


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(64, 2, 256, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


class Model(NamedTuple):
    make: Callable[[], nn.Module]
    rows: int  # that the ids are drawn from
    features: int
    shape: tuple[int, ...]  # of one feature's ids
    rounds: int

    def batches(self) -> list[Any]:
        def ids() -> tuple[Tensor, ...]:
            return tuple(torch.randint(self.rows, self.shape) for _ in range(self.features))

        return [(ids(), torch.randn(self.shape[0])) for _ in range(_BATCHES)]


def recommender(rows: int) -> Model:
    return Model(functools.partial(Recommender, rows), rows, 2, (256,), 1500)


def many_fields(count: int) -> Model:
    return Model(functools.partial(Fields, count, 100, 8, ()), 100, count, (64,), max(10, 4000 // count))


MODELS = {
    "the README's": recommender(10_000),
    "neural filtering": Model(NeuralFiltering, 10_000, 2, (256,), 400),
    "DeepFM with BatchNorm": Model(lambda: Fields(26, 100_000, 16, (256, 128)), 100_000, 26, (1024,), 60),
    "a bag of words": Model(Bags, 100_000, 1, (64, 30), 400),
    "LSTM": Model(lambda: Sessions(nn.LSTM(64, 64, batch_first=True)), 20_000, 1, (64, 30), 100),
    "GRU": Model(lambda: Sessions(nn.GRU(64, 64, batch_first=True)), 20_000, 1, (64, 30), 100),
    "transformer": Model(lambda: Sessions(transformer()), 20_000, 1, (64, 30), 60),
    "transformer, batch of 4": Model(lambda: Sessions(transformer()), 20_000, 1, (4, 10), 200),
    **{f"{count:,} embeddings": many_fields(count) for count in (20, 200, 2000)},
}


def squared_error(model: Callable[..., Tensor], batch: tuple[Any, Tensor]) -> Tensor:
    return F.mse_loss(model(batch[0]), batch[1])


def split_step(module: nn.Module) -> tuple[Callable[..., Any], pe.TrainState]:
    state, apply = pe.convert.split(module, pe.adagrad(0.01), pe.adam(1e-3))

    def loss_fn(state: pe.TrainState, batch: Any) -> Tensor:
        return squared_error(lambda ids: apply(state, ids), batch)

    return pe.make_step(loss_fn, takes_state=True), state


def beside_torch(model: Model) -> list[float]:
    module, batches = model.make(), model.batches()
    theirs = copy.deepcopy(module)
    tables = {each.weight for each in theirs.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    dense = [each for each in theirs.parameters() if each not in tables]
    optimizers = [torch.optim.Adagrad(list(tables), 0.01), *([torch.optim.Adam(dense, 1e-3)] if dense else [])]
    trainers = {
        "ours": Trainer(*split_step(module), batches),
        "torch": in_torch(theirs, squared_error, optimizers, batches),
    }
    with torch.sparse.check_sparse_tensor_invariants(False):
        times = interleaved(trainers, model.rounds)
    if not any(isinstance(each, nn.Dropout) for each in module.modules()):
        torch.testing.assert_close(trainers["ours"].losses[:4], trainers["torch"].losses[:4], atol=1e-3, rtol=1e-2)
    return [times["ours"], times["torch"], times["torch"] / times["ours"]]


def members_beside_one(rows: int) -> list[float]:
    model = recommender(rows)
    step, state = split_step(model.make())
    many = torch.func.vmap(step, in_dims=(0, None))
    members = pe.sweep(state, lr=torch.linspace(0.01, 0.1, _MEMBERS).tolist()).state
    batches = model.batches()

    def mapped(states: pe.TrainState, batch: Any) -> tuple[pe.TrainState, Tensor]:
        states, losses = many(states, batch)
        return states, losses[0]

    trainers = {"one": Trainer(step, state, batches), "many": Trainer(mapped, members, batches)}
    del state, members
    times = interleaved(trainers, rounds=500)
    return [times["one"], times["many"], times["many"] / times["one"]]


def main() -> None:
    torch.manual_seed(0)
    columns = ["module", "split, ms", "torch with `sparse=True`, ms", "our speed"]
    show("An eager step", columns, ([name, *beside_torch(model)] for name, model in MODELS.items()))
    columns = ["rows in a table", "one state, ms", f"{_MEMBERS} members, ms", "in solo steps"]
    sizes = 1_000, 10_000, 1_000_000
    show("An eager `vmap` of the README's step", columns, ([f"{rows:,}", *members_beside_one(rows)] for rows in sizes))
