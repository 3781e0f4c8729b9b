"""Trains biased matrix factorization on ratings: python -m pure_embed.examples.ratings [FILE]"""

import argparse
import sys

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

import pure_embed as pe

from ._delimited import BadFile
from ._ratings_data import Ratings, read, synthetic

FACTORS, BATCH, MAX_EPOCHS, PATIENCE = 64, 512, 60, 4
LR, BIAS_LR, L2, BIAS_L2 = 0.03, 0.1, 0.1, 0.05


def new_model(data: Ratings, device: str) -> pe.TrainState:
    tables = {}
    for name, ids in (("user", data.user), ("item", data.item)):
        rows = int(ids.max()) + 1
        tables[name] = pe.Table(rows, FACTORS, init_scale=0.02)
        tables[f"{name}_bias"] = pe.Table(rows, 1, init_scale=0, optimizer=pe.rowwise_adagrad(BIAS_LR))
    features = {name: pe.Feature(name) for name in tables}
    return pe.TrainState(pe.init(tables, features, pe.rowwise_adagrad(LR), device=device))


def predict(rows: dict[str, Tensor]) -> Tensor:
    return (rows["user"] * rows["item"]).sum(-1) + (rows["user_bias"] + rows["item_bias"]).squeeze(-1)


def loss_fn(_params: None, rows: dict[str, Tensor], target: Tensor) -> Tensor:
    penalty = sum((BIAS_L2 if "bias" in name else L2) * row.square().sum(-1) for name, row in rows.items())
    return ((predict(rows) - target).square() + penalty).sum()


def train_and_test(data: Ratings, device: str) -> tuple[float, float]:
    """The test RMSE of the mean rating, and of the model."""
    user, item, rating = (column.to(device) for column in data)
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(rating))).to(device)
    train, test = order.tensor_split([int(0.8 * len(order))])
    mean, scale = rating[train].mean(), rating[train].std().clamp(min=1e-6)
    step = pe.jit(pe.make_step(loss_fn))

    def batch(at: Tensor) -> pe.Batch:
        ids = {"user": user[at], "item": item[at], "user_bias": user[at], "item_bias": item[at]}
        return pe.Batch(ids, (rating[at] - mean) / scale)

    def epoch(state: pe.TrainState, at: Tensor, number: int) -> pe.TrainState:
        for part in at[torch.randperm(len(at), generator=torch.Generator().manual_seed(number))].split(BATCH):
            state, _ = step(state, batch(part))
        pe.check(state)
        return state

    def rmse(state: pe.TrainState, at: Tensor) -> float:
        guess = predict(pe.lookup(state.embeddings, batch(at).ids)) * scale + mean
        return float((guess.clamp(rating[train].min(), rating[train].max()) - rating[at]).square().mean().sqrt())

    # A tenth of the training part chooses the number of epochs. States are values, so `start` serves twice.
    validation, rest = train.tensor_split([len(train) // 10])
    state = start = new_model(data, device)
    scores: list[float] = []
    for number in trange(MAX_EPOCHS, desc="choosing the epochs"):
        state = epoch(state, rest, number)
        scores.append(rmse(state, validation))
        if number - np.argmin(scores) >= PATIENCE:
            break
    state = start
    for number in trange(int(np.argmin(scores)) + 1, desc="training"):
        state = epoch(state, train, number)
    return float((rating[test] - mean).square().mean().sqrt()), rmse(state, test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="user, item and rating columns; without it, synthetic ratings")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    try:
        data = synthetic() if options.file is None else read(options.file)
    except BadFile as error:
        sys.exit(f"error: {error}")
    print(f"{len(data.rating):,} ratings from {options.file or 'a seeded synthetic source, as no FILE was given'}")
    baseline, score = train_and_test(data, options.device)
    print(f"global-mean RMSE {baseline:.4f}\ntest RMSE {score:.4f}")


if __name__ == "__main__":
    main()
