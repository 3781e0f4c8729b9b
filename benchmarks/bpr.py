"""Bayesian personalized ranking on real ratings, beside `implicit`, which runs plain SGD on one pair at a time."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import statistics
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

import pure_embed as pe
from pure_embed.examples.data import load_ratings

from .measuring import RATINGS, show

FACTORS, K = 64, 10
_FEATURES = "user", "liked", "other"
_BATCHES = 4000, 500
_OUR_EPOCHS, _THEIR_EPOCHS = 30, 300
_OUR_GRID = list(itertools.product((0.02, 0.05, 0.1, 0.2), (0.0, 0.03)))  # rates and penalties
_THEIR_GRID = list(itertools.product((0.003, 0.01, 0.03, 0.1), (0.001, 0.01, 0.03)))


class Split(NamedTuple):
    """Each part is `[users, items]`, and true for its pairs. Every rating counts as a pair, whatever its value."""

    training: Tensor
    validation: Tensor
    test: Tensor


class Epoch(NamedTuple):
    seconds: float  # of training so far
    validation: float
    test: float


Run: TypeAlias = list[Epoch]


def split_ratings() -> Split:
    user, item, _ = load_ratings(RATINGS if RATINGS.exists() else None)
    part = torch.zeros(int(user.max()) + 1, int(item.max()) + 1, dtype=torch.int64)
    part[user, item] = 1 + torch.randint(10, user.shape, generator=torch.Generator().manual_seed(0))
    return Split(part > 2, part == 1, part == 2)


def judged(seconds: float, users: Tensor, items: Tensor, split: Split) -> Epoch:
    """NDCG@10 over all the items that a user did not train on, as a mean over the users who have any held out."""
    ranked = (users @ items.T).masked_fill_(split.training, -torch.inf).topk(K).indices
    discounts = 1 / torch.arange(2, K + 2).log2()

    def ndcg(held_out: Tensor) -> float:
        best = (torch.arange(K) < held_out.sum(-1, keepdim=True)).float() @ discounts
        return float(((held_out.gather(1, ranked).float() @ discounts) / best).nanmean())

    return Epoch(seconds, ndcg(split.validation), ndcg(split.test))


def loss_fn(_: None, rows: Tensor, __: None) -> Tensor:
    user, liked, other = rows.split(FACTORS, -1)
    return torch.nn.functional.softplus((user * (other - liked)).sum(-1)).sum()


step = pe.make_step(loss_fn, joined=True)


def ours(split: Split, batch: int, lr: float, penalty: float) -> Iterator[Epoch]:
    """An epoch's time includes shuffling the pairs and drawing the negatives."""
    torch.manual_seed(0)
    users, items = split.training.shape
    tables = {"user": pe.Table(users, FACTORS, init_scale=0.01), "item": pe.Table(items, FACTORS, init_scale=0.01)}
    features = {name: pe.Feature("user" if name == "user" else "item") for name in _FEATURES}
    state = pe.TrainState(pe.init(tables, features, pe.rowwise_adagrad(lr, weight_decay=penalty, decay="l2")))
    pairs = split.training.nonzero().contiguous()
    count = pairs_in_an_epoch(split, batch)
    seconds = 0.0
    for _ in range(_OUR_EPOCHS):
        start = time.perf_counter()
        chosen = pairs.index_select(0, torch.randperm(len(pairs))[:count])
        ids = torch.cat([chosen, torch.randint(items, (len(chosen), 1))], -1)
        state, _ = pe.scan(step, state, pe.Batch(pe.Columns(_FEATURES, ids.view(-1, batch, len(_FEATURES)))))
        seconds += time.perf_counter() - start
        yield judged(seconds, state.embeddings.table("user"), state.embeddings.table("item"), split)


def pairs_in_an_epoch(split: Split, batch: int) -> int:
    return int(split.training.sum()) // batch * batch


def theirs(split: Split, lr: float, penalty: float) -> Iterator[Epoch]:
    """It is judged after every tenth epoch."""
    bpr, sparse = importlib.import_module("implicit.cpu.bpr"), importlib.import_module("scipy.sparse")
    model = bpr.BayesianPersonalizedRanking(
        FACTORS, lr, penalty, iterations=10, num_threads=torch.get_num_threads(), random_state=0
    )
    pairs, times = sparse.csr_matrix(split.training.float().numpy()), []
    for _ in range(_THEIR_EPOCHS // 10):
        model.fit(pairs, show_progress=False, callback=lambda _, seconds, *__: times.append(seconds))
        yield judged(sum(times), torch.tensor(model.user_factors), torch.tensor(model.item_factors), split)


def _runs_in_turns(*sides: Iterable[Iterator[Epoch]]) -> list[list[Run]]:
    """Returns each side's runs. The sides take turns, so that a slow minute of the machine slows them all."""
    runs: list[list[Run]] = [[] for _ in sides]
    for turn in itertools.zip_longest(*sides):
        for finished, training in zip(runs, turn, strict=True):
            if training is not None:
                finished.append(list(training))
    return runs


def _million_pairs_a_second(runs: list[Run], pairs: int) -> float:
    return pairs / statistics.median(run[-1].seconds for run in runs) / 1e6


def main() -> None:
    if not importlib.util.find_spec("implicit"):
        print("\nimplicit is not installed, so its section did not run.")
        return
    warnings.filterwarnings("ignore", module="implicit")  # of the threads of BLAS, which its BPR does not use
    split = split_ratings()
    compile_times = [next(ours(split, batch, *_OUR_GRID[0])).seconds for batch in _BATCHES]
    their_runs, *our_runs = _runs_in_turns(
        [theirs(split, *setting) for setting in _THEIR_GRID],
        *([ours(split, batch, *setting) for setting in _OUR_GRID] for batch in _BATCHES),
    )
    goal = max(itertools.chain(*their_runs), key=lambda epoch: epoch.validation)
    speed = _million_pairs_a_second(their_runs, _THEIR_EPOCHS * pairs_in_an_epoch(split, 1))
    rows: list[list[object]] = [["`implicit`", speed, 1.0, goal.seconds, goal.test, goal.test, ""]]
    for batch, runs, compiling in zip(_BATCHES, our_runs, compile_times, strict=True):
        best = max(itertools.chain(*runs), key=lambda epoch: epoch.validation)
        first = min((epoch for epoch in itertools.chain(*runs) if epoch.validation >= goal.validation), default=None)
        reached = ["never", ""] if first is None else [first.seconds, first.test]
        own = _million_pairs_a_second(runs, _OUR_EPOCHS * pairs_in_an_epoch(split, batch))
        rows.append([f"batches of {batch:,}", own, own / speed, *reached, best.test, compiling])
    columns = [
        "",
        "million pairs a second",
        "share",
        "seconds to its best",
        "NDCG@10 then",
        "best NDCG@10",
        "compiling, s",
    ]
    show("BPR beside `implicit`", columns, rows)
