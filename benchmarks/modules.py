"""Two modules that `convert.split` has taken apart, beside the same modules in eager torch."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import pure_embed as pe

from .measuring import interleaved, show

FIELDS, ROWS, DIM, BATCH = 26, 200_000, 16, 2048
TOKENS, KEYS, WIDTH, CHOSEN, TEXTS, LENGTH = 128, 512, 256, 32, 8, 128
_STEPS_OF_TEXT = 200


class DeepFM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fields = nn.ModuleList(nn.Embedding(ROWS, DIM, sparse=True) for _ in range(FIELDS))
        self.deep = nn.Sequential(
            nn.Linear(FIELDS * DIM, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)
        )
        for weight in self.fields.parameters():
            nn.init.normal_(weight, std=0.01)

    def forward(self, ids: Tensor) -> Tensor:
        rows = torch.stack([field(ids[:, number]) for number, field in enumerate(self.fields)], 1)
        return pairwise(rows) + self.deep(rows.flatten(1)).squeeze(-1)


def pairwise(rows: Tensor) -> Tensor:
    return (rows.sum(1).square() - rows.square().sum(1)).sum(-1) / 2


class Trainer:
    """Steps through batches, and keeps the losses."""

    def __init__(self, step: Callable[[Any, Any], tuple[Any, Tensor]], state: object, batches: list[Any]) -> None:
        self.step, self.state, self.batches = step, state, batches
        self.losses: list[float] = []

    def __call__(self, number: int) -> None:
        self.state, loss = self.step(self.state, self.batches[number % len(self.batches)])
        self.losses.append(float(loss))


def in_torch(module: nn.Module, loss_fn: Callable[..., Tensor], optimizers: list[Any], batches: list[Any]) -> Trainer:
    def step(_: None, batch: Any) -> tuple[None, Tensor]:
        module.zero_grad()
        loss = loss_fn(module, batch)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return None, loss.detach()

    return Trainer(step, None, batches)


def when_split(module: nn.Module, loss_fn: Callable[..., Tensor], optimizers: list[Any], batches: list[Any]) -> Trainer:
    state, apply = pe.convert.split(module, *optimizers)
    step = pe.make_step(lambda state, batch: loss_fn(lambda ids: apply(state, ids), batch), takes_state=True)
    return Trainer(pe.jit(step), state, batches)


def some_clicks(count: int) -> list[tuple[Tensor, Tensor]]:
    return [(torch.randint(ROWS, (BATCH, FIELDS)), (torch.rand(BATCH) < 0.25).float()) for _ in range(count)]


def deep_fm() -> None:
    module, batches = DeepFM(), some_clicks(50)
    optimizers: list[Any] = [pe.adagrad(0.05, eps=1e-6), pe.adam(1e-3)]

    def loss_fn(model: Callable[[Tensor], Tensor], batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])

    def by_hand(params: dict[str, Tensor], joined: Tensor, clicks: Tensor) -> Tensor:
        logits = pairwise(joined.view(-1, FIELDS, DIM)) + functional_call(module.deep, params, joined).squeeze(-1)
        return F.binary_cross_entropy_with_logits(logits, clicks)

    emb = pe.convert.split(module, *optimizers)[0].embeddings
    state = pe.TrainState(emb, pe.dense.init(dict(module.deep.named_parameters()), optimizers[1]))
    as_columns = [pe.Batch(pe.Columns(list(emb.features), ids), clicks) for ids, clicks in batches]
    del emb
    theirs = copy.deepcopy(module)
    of_torch = [
        torch.optim.Adagrad(theirs.fields.parameters(), 0.05, eps=1e-6),
        torch.optim.Adam(theirs.deep.parameters(), 1e-3, fused=True),
    ]
    trainers = {
        "split": when_split(module, loss_fn, optimizers, batches),
        "by hand for `make_step`": Trainer(pe.jit(pe.make_step(by_hand, joined=True)), state, as_columns),
        "torch, `sparse=True`": in_torch(theirs, loss_fn, of_torch, batches),
    }
    del state
    ours = trainers.pop("split")
    start, rows = copy.deepcopy(ours.state), []
    # In pairs, because torch's step leaves cold caches to whichever contender follows it.
    for name, other in trainers.items():
        ours.state, ours.losses = copy.deepcopy(start), []
        with torch.sparse.check_sparse_tensor_invariants(False):
            times = interleaved({"split": ours, name: other}, rounds=150)
        torch.testing.assert_close(ours.losses[:8], other.losses[:8], atol=1e-3, rtol=1e-3)
        rows.append([name, times[name], times["split"], times[name] / times["split"]])
    show("A step of DeepFM", ["beside", "ms", "the split module, ms", "its speed"], rows)


class Memory(nn.Module):
    """A product-key memory (Lample and others, 2019): each half of a query picks keys, and a pair is a row."""

    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH // 2)
        self.keys = nn.Parameter(torch.randn(2, WIDTH // 4, KEYS) / 8)
        self.values = nn.EmbeddingBag(KEYS * KEYS, WIDTH, mode="sum")
        nn.init.normal_(self.values.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        halves = self.query(x.flatten(0, 1)).view(-1, 2, WIDTH // 4).transpose(0, 1)
        scores, keys = (halves @ self.keys).topk(CHOSEN // 4)
        best, pairs = (scores[0].unsqueeze(-1) + scores[1].unsqueeze(-2)).flatten(1).topk(CHOSEN)
        ids = (keys[0].unsqueeze(-1) * KEYS + keys[1].unsqueeze(-2)).flatten(1).gather(1, pairs)
        return self.values(ids, per_sample_weights=best.softmax(-1)).view_as(x)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(TOKENS, WIDTH)
        self.mix = nn.Linear(2 * WIDTH, WIDTH)
        self.memory = Memory()
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, text: Tensor) -> Tensor:
        """Guesses each token from the two before it."""
        rows = self.tokens(text)
        x = F.layer_norm(self.mix(torch.cat([rows[:, :-2], rows[:, 1:-1]], -1)), (WIDTH,))
        return self.head(x + self.memory(x))


def some_texts(count: int) -> list[Tensor]:
    """Four times in five, a token follows from the two before it by a random table, which must be learned by heart."""
    following, texts = torch.randint(TOKENS, (TOKENS, TOKENS)), torch.randint(TOKENS, (LENGTH + 2, count * TEXTS))
    for at in range(2, len(texts)):
        texts[at] = torch.where(torch.rand(count * TEXTS) < 0.8, following[texts[at - 2], texts[at - 1]], texts[at])
    return list(texts.T.contiguous().split(TEXTS))


def language_model() -> None:
    module, batches = LanguageModel(), some_texts(_STEPS_OF_TEXT)

    def loss_fn(model: Callable[[Tensor], Tensor], text: Tensor) -> Tensor:
        return F.cross_entropy(model(text).flatten(0, 1), text[:, 2:].flatten())

    theirs = copy.deepcopy(module)
    tables = [theirs.tokens.weight, theirs.memory.values.weight]
    others = [each for each in theirs.parameters() if all(each is not table for table in tables)]
    groups: list[dict[str, Any]] = [{"params": tables, "lr": 0.1}, {"params": others}]
    adam = torch.optim.Adam(groups, 1e-3, fused=True)
    trainers = {
        "torch, dense Adam": in_torch(theirs, loss_fn, [adam], batches),
        "split, Adam": when_split(module, loss_fn, [pe.adam(0.1), pe.adam(1e-3)], batches),
        "split, row-wise Adagrad": when_split(module, loss_fn, [pe.rowwise_adagrad(1.0), pe.adam(1e-3)], batches),
    }
    times = interleaved(trainers, rounds=_STEPS_OF_TEXT - 4)

    def slots_mib(trainer: Any) -> float:
        slots = adam.state[tables[1]] if trainer.state is None else trainer.state.embeddings.slots("memory.values")
        return sum(slot.nbytes for slot in slots.values()) / 2**20

    rows = (
        [
            name,
            times[name],
            times["torch, dense Adam"] / times[name],
            statistics.mean(each.losses[-20:]),
            slots_mib(each),
        ]
        for name, each in trainers.items()
    )
    columns = ["model", "ms", "times as fast", "loss at the end", "optimizer's memory, MiB"]
    show(f"A language model with a memory layer, over {_STEPS_OF_TEXT} steps", columns, rows)


def main() -> None:
    torch.manual_seed(0)
    deep_fm()
    language_model()
