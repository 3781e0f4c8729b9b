"""Trains SASRec to guess each user's next item: python -m pure_embed.examples.sequences [FILE]"""

from __future__ import annotations

import argparse
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

import pure_embed as pe

from ..retrieval import hit_rate, ndcg, sampled_softmax, top_k
from . import _command_line, _event_log, _histories
from ._histories import PADDING, Histories, Rows
from ._sasrec import DIM, Positions, SASRec

K = 10
MAX_EPOCHS, PATIENCE = 200, 5
LR, ITEM_LR = 0.002, 0.003
ITEMS_IN_A_BATCH, USERS_IN_A_TEST_BATCH = 2048, 1024


class Settings(NamedTuple):
    length: int  # of a row, and so the most items of a history that the model sees
    dropout: float
    negatives: int  # in a step
    items_repeat: bool  # so an item that the user has had may be the next one

    @staticmethod
    def suiting(data: Histories) -> Settings:
        long_history = float((data.ends - data.starts).double().quantile(0.9))
        is_sparse = len(data.items) < 50 * data.item_count
        held_out = (data.tested(), data.tested().without_last(1))
        return Settings(
            length=min(max(2 ** math.ceil(math.log2(long_history)), 32), 128),
            dropout=0.4 if is_sparse else 0.2,
            negatives=min(max(data.item_count // 4, 256), 8192),
            items_repeat=any(known.last_item_is_a_repeat().any() for known in held_out),
        )

    def excluded(self, users: Histories, device: torch.device) -> pe.Jagged | None:
        return None if self.items_repeat else users.as_bags().to(device)


def new_model(data: Histories, settings: Settings) -> tuple[SASRec, pe.TrainState]:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        module = SASRec(settings.length, settings.dropout)
    tables = {"item": pe.Table(data.item_count, DIM, padding_id=PADDING, init_scale=0.03)}
    features = dict.fromkeys(("had", "next", "negative"), pe.Feature("item", pooling=None))
    emb = pe.init(tables, features, pe.adam(ITEM_LR))
    return module, pe.TrainState(emb, pe.dense.init(dict(module.named_parameters()), pe.adam(LR)))


def new_step(
    module: SASRec, items: int, negatives: int
) -> Callable[[pe.TrainState, Rows], tuple[pe.TrainState, Tensor]]:
    log_expected = math.log(negatives / items)

    def with_negatives(key: Tensor, rows: Rows) -> pe.Batch:
        drawn = pe.random.randint(key, (negatives,), 0, items)
        return pe.Batch({"had": rows.items, "next": rows.targets, "negative": drawn}, (rows, drawn))

    def loss_fn(params: dict[str, Tensor], vectors: dict[str, Tensor], inputs: tuple[Rows, Tensor]) -> Tensor:
        rows, drawn = inputs
        return sampled_softmax(
            functional_call(module, params, (vectors["had"], rows.positions)),
            vectors["next"],
            vectors["negative"],
            positive_ids=rows.targets,
            negative_ids=drawn,
            negative_log_q=log_expected,
            weights=rows.targets != PADDING,
        )

    return pe.make_step(loss_fn, sample=with_negatives)


def in_batches(training: Histories, length: int, epoch: int, device: torch.device) -> Rows:
    """Returns an epoch as `[steps, rows, length]`. Its first rows fill up the last step, so one graph serves all."""
    rows = _histories.packed(training, length, np.random.default_rng(epoch))
    count, size = len(rows.items), ITEMS_IN_A_BATCH // length
    chosen = (torch.arange(math.ceil(count / size) * size) % count).view(-1, size)
    items, targets, *positions = (column[chosen].to(device) for column in (rows.items, rows.targets, *rows.positions))
    return Rows(items, targets, Positions(*positions))


def held_out(known: Histories) -> Iterator[tuple[Histories, Tensor]]:
    """Yields batches of users with histories of similar lengths, and the item that came next for each."""
    for users in (known.ends - known.starts).argsort(stable=True).split(USERS_IN_A_TEST_BATCH):
        yield known.select(users), known.items[known.ends[users]]


def measured(known: Histories, rank: Callable[[Histories], Tensor]) -> tuple[float, float]:
    """Returns the hit rate and the NDCG of the items that `rank` gives for each user."""
    batches = [(rank(users).cpu(), items) for users, items in held_out(known)]
    ranked = torch.cat([best for best, _ in batches])
    targets = torch.cat([items for _, items in batches])
    return float(hit_rate(ranked, targets)), float(ndcg(ranked, targets))


def by_model(module: SASRec, state: pe.TrainState, settings: Settings) -> Callable[[Histories], Tensor]:
    emb, testing = state.embeddings, copy.deepcopy(module).eval()
    assert state.dense is not None
    params = state.dense.params

    def rank(users: Histories) -> Tensor:
        items, positions = _histories.latest(users, settings.length)
        vectors = pe.lookup(emb, {"had": items.to(emb.device)})["had"]
        queries = functional_call(
            testing, params, (vectors, Positions(*(column.to(emb.device) for column in positions)))
        )
        return top_k(emb, "item", queries[:, -1], K, exclude=settings.excluded(users, emb.device))[1]

    return rank


def by_popularity(training: Histories, settings: Settings) -> Callable[[Histories], Tensor]:
    counts = training.as_bags().values.bincount(minlength=training.item_count).unsqueeze(-1)
    emb = pe.init({"item": pe.Table(len(counts), 1)}, {"item": pe.Feature("item")}, pe.sgd(), weights={"item": counts})

    def rank(users: Histories) -> Tensor:
        queries = torch.ones(len(users.ends), 1)
        return top_k(emb, "item", queries, K, exclude=settings.excluded(users, emb.device))[1]

    return rank


def train(data: Histories, settings: Settings, options: argparse.Namespace) -> tuple[SASRec, pe.TrainState]:
    """Returns the state that best guesses each user's last item but one.

    Keeping it needs no copy: states are values.
    """
    module, state = new_model(data, settings)
    run: dict[str, Any] = {
        "example": "sequences",
        "digest": data.digest(),
        "state": state.to(options.device),
        "scores": [],
    }
    if options.resume:
        run = _command_line.resumed(options.resume, "sequences", options.device)
        if run["digest"] != data.digest():
            raise ValueError(f"{options.resume} was trained on other histories.")
    step = new_step(module, data.item_count, settings.negatives)
    training, validation, scores = data.without_last(2), data.tested().without_last(2), run["scores"]
    with _command_line.Progress(initial=len(scores), desc="training", unit="epoch") as bar:
        while len(scores) < MAX_EPOCHS and (not scores or len(scores) - 1 - np.argmax(scores) < PATIENCE):
            batches = in_batches(training, settings.length, len(scores), options.device)
            run["state"], _ = pe.scan(step, run["state"], batches)
            pe.check(run["state"])
            scores.append(measured(validation, by_model(module, run["state"], settings))[1])
            if np.argmax(scores) == len(scores) - 1:
                run["best"] = run["state"]
            bar.update()
            bar.set_description(f"training, validation NDCG {scores[-1]:.4f}")
            if options.save:
                pe.save(run, options.save)
    return module, run["best"]


def chosen_histories(options: argparse.Namespace) -> Histories:
    if options.file is None:
        return _histories.synthetic()
    events = _event_log.read(options.file, user=options.user, item=options.item, time=options.time, say=print)
    return _histories.from_events(events, options.file)


def main(arguments: list[str] | None = None) -> None:
    file_help = "user and item columns, with a time or in order of time; else synthetic histories"
    options = _command_line.parser(__doc__, file_help, roles=("user", "item", "time")).parse_args(arguments)
    with _command_line.one_line_errors():
        data = chosen_histories(options)
        source = options.file or "a seeded synthetic source, as no FILE was given"
        print(f"{len(data.items):,} events of {len(data.ends):,} users and {data.item_count:,} items from {source}")
        settings = Settings.suiting(data)
        print(f"the last {settings.length} items, dropout {settings.dropout}, {settings.negatives:,} negatives a step")
        print("users have items again, so all are ranked" if settings.items_repeat else "unseen items are ranked")
        module, best = train(data, settings, options)
    test = data.tested().without_last(1)
    popular = measured(test, by_popularity(data.without_last(2), settings))
    hits, gain = measured(test, by_model(module, best, settings))
    print(f"popularity HR@{K} {popular[0]:.4f}\npopularity NDCG@{K} {popular[1]:.4f}")
    print(f"test HR@{K} {hits:.4f}\ntest NDCG@{K} {gain:.4f}")


if __name__ == "__main__":
    main()
