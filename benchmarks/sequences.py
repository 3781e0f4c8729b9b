"""The SASRec example, beside the same model in plain torch: the time of a step, and what both reach."""

from __future__ import annotations

import argparse
import copy
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import pure_embed as pe
from pure_embed.examples import _event_log, _histories, sequences
from pure_embed.examples._histories import PADDING, Histories, Rows
from pure_embed.examples._sasrec import Positions
from pure_embed.examples.sequences import Settings

from .measuring import interleaved, show

_LATEST_SMALL = Path(__file__).parent.parent.parent / "shared" / "data" / "ml-latest-small" / "ratings.csv"


class PlainTorch:
    """`nn.Embedding`, `cross_entropy` and fused Adam on every row, with the example's model, batches and negatives."""

    def __init__(self, data: Histories, settings: Settings) -> None:
        self.settings = settings
        self.module, start = sequences.new_model(data, settings)
        weights = F.pad(start.embeddings.table("item"), (0, 0, 1, 0))
        self.items = torch.nn.Embedding.from_pretrained(weights, freeze=False, padding_idx=0)
        groups = [{"params": self.module.parameters()}, {"params": self.items.parameters(), "lr": sequences.ITEM_LR}]
        self.optimizer = torch.optim.Adam(groups, sequences.LR, fused=True)

    def epoch(self, batches: Rows) -> None:
        for items, targets, *positions in zip(batches.items, batches.targets, *batches.positions, strict=True):
            self.optimizer.zero_grad()
            self._loss(Rows(items, targets, Positions(*positions))).backward()
            self.optimizer.step()

    def _loss(self, rows: Rows) -> Tensor:
        count = self.items.num_embeddings - 1
        is_real = rows.targets != PADDING
        queries, targets = self.module(self.items(rows.items + 1), rows.positions)[is_real], rows.targets[is_real]
        drawn = torch.randint(count, (self.settings.negatives,))
        others = queries @ self.items(drawn + 1).T - math.log(len(drawn) / count)
        own = (queries * self.items(targets + 1)).sum(-1, keepdim=True)
        logits = torch.cat([own, others.masked_fill(drawn == targets.unsqueeze(-1), -math.inf)], -1)
        return F.cross_entropy(logits, torch.zeros_like(targets))

    def ranker(self) -> Callable[[Histories], Tensor]:
        module, table = copy.deepcopy(self.module).eval(), self.items.weight.detach().clone()

        @torch.no_grad()
        def rank(users: Histories) -> Tensor:
            items, positions = _histories.latest(users, self.settings.length)
            scores, seen = module(table[items + 1], positions)[:, -1] @ table[1:].T, users.as_bags()
            scores[torch.repeat_interleave(seen.offsets.diff()), seen.values] = -math.inf
            return scores.topk(sequences.K).indices

        return rank


def train_plainly(data: Histories, settings: Settings) -> Callable[[Histories], Tensor]:
    torch.manual_seed(0)
    model = PlainTorch(data, settings)
    scores: list[float] = []
    while not scores or len(scores) - 1 - np.argmax(scores) < sequences.PATIENCE:
        model.epoch(sequences.in_batches(data.without_last(2), settings.length, len(scores), torch.device("cpu")))
        rank = model.ranker()
        scores.append(sequences.measured(data.tested().without_last(2), rank)[1])
        if np.argmax(scores) == len(scores) - 1:
            best = rank
    return best


def epoch_seconds(data: Histories, settings: Settings) -> dict[str, float]:
    batches = sequences.in_batches(data.without_last(2), settings.length, 0, torch.device("cpu"))
    module, state = sequences.new_model(data, settings)
    step, theirs = sequences.new_step(module, data.item_count, settings.negatives), PlainTorch(data, settings)
    contenders = {"ours": lambda _: pe.scan(step, state, batches), "torch": lambda _: theirs.epoch(batches)}
    return {name: time / 1e3 for name, time in interleaved(contenders, rounds=3, warm_up=1).items()}


def main() -> None:
    path = Path(os.environ.get("HISTORIES", _LATEST_SMALL))
    data = _histories.from_events(_event_log.read(path), path) if path.exists() else _histories.synthetic()
    settings = Settings.suiting(data)
    test = data.tested().without_last(1)
    epochs = epoch_seconds(data, settings)

    def ours() -> Callable[[Histories], Tensor]:
        options = argparse.Namespace(device=torch.device("cpu"), save=None, resume=None)
        return sequences.by_model(*sequences.train(data, settings, options), settings)

    def row(name: str, epoch: float, train: Callable[[], Callable[[Histories], Tensor]]) -> list[object]:
        start = time.perf_counter()
        hits, gain = sequences.measured(test, train())
        return [name, epoch, epochs["torch"] / epoch, time.perf_counter() - start, hits, gain]

    contenders = {"pure_embed": ours, "torch": lambda: train_plainly(data, settings)}
    rows = (row(name, epoch, train) for (name, train), epoch in zip(contenders.items(), epochs.values(), strict=True))
    columns = ["", "an epoch, s", "speed", "the whole run, s", "HR@10", "NDCG@10"]
    show(f"SASRec on {path.parent.name if path.exists() else 'synthetic histories'}", columns, rows)
