"""Trains biased matrix factorization on ratings: python -m pure_embed.examples.ratings [FILE]"""

import argparse
import math

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import pure_embed as pe

from . import _command_line
from ._ratings_data import Ratings, read, synthetic

FACTORS, BATCH, MAX_EPOCHS, PATIENCE = 64, 512, 60, 4
LR, BIAS_LR, L2, BIAS_L2 = 0.03, 0.1, 0.1, 0.05
FEATURES = ("user", "item", "user_bias", "item_bias")
WIDTHS = (FACTORS, FACTORS, 2)  # of the user's factors, the item's and the two biases, in a joined row


def new_model(data: Ratings, device: torch.device) -> pe.TrainState:
    tables = {}
    for name, ids in (("user", data.user), ("item", data.item)):
        rows = int(ids.max()) + 1
        tables[name] = pe.Table(rows, FACTORS, init_scale=0.02)
        tables[f"{name}_bias"] = pe.Table(rows, 1, init_scale=0, optimizer=pe.rowwise_adagrad(BIAS_LR))
    features = {name: pe.Feature(name) for name in tables}
    return pe.TrainState(pe.init(tables, features, pe.rowwise_adagrad(LR), device=device))


def predict(rows: Tensor) -> Tensor:
    user, item, biases = rows.split(WIDTHS, -1)
    return (user * item).sum(-1) + biases.sum(-1)


def loss_fn(_params: None, rows: Tensor, inputs: tuple[Tensor, Tensor]) -> Tensor:
    target, is_real = inputs
    user, item, biases = rows.square().split(WIDTHS, -1)
    penalty = L2 * (user + item).sum(-1) + BIAS_L2 * biases.sum(-1)
    return (((predict(rows) - target).square() + penalty) * is_real).sum()


def in_batches(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `indices` as `[steps, BATCH]`, and a mask of the real ones.

    The last rating is repeated to fill its batch, so that one graph serves all steps.
    """
    positions = torch.arange(math.ceil(len(indices) / BATCH) * BATCH, device=indices.device).view(-1, BATCH)
    return indices[positions.clamp(max=len(indices) - 1)], positions < len(indices)


def train_and_test(data: Ratings, options: argparse.Namespace) -> tuple[float, float]:
    """Returns the test RMSE of the mean rating, and that of the model."""
    user, item, rating = (column.to(options.device) for column in data)
    ids = torch.stack([user, item, user, item], -1)
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(rating))).to(options.device)
    train, test = order.tensor_split([int(0.8 * len(order))])
    mean = rating[train].mean()
    scale = rating[train].std().clamp(min=1e-6)
    step = pe.make_step(loss_fn, joined=True)

    def epoch(state: pe.TrainState, indices: Tensor, number: int) -> pe.TrainState:
        indices, is_real = in_batches(
            indices[torch.randperm(len(indices), generator=torch.Generator().manual_seed(number))]
        )
        batches = pe.Batch(pe.Columns(FEATURES, ids[indices]), ((rating[indices] - mean) / scale, is_real))
        state, _ = pe.scan(step, state, batches)
        pe.check(state)
        return state

    def rmse(state: pe.TrainState, indices: Tensor) -> float:
        guess = predict(pe.lookup(state.embeddings, pe.Columns(FEATURES, ids[indices]), joined=True)) * scale + mean
        return float((guess.clamp(rating[train].min(), rating[train].max()) - rating[indices]).square().mean().sqrt())

    def best_epochs(state: pe.TrainState) -> int:
        """Chooses the number of epochs on a tenth of the training data. The caller's state stays as it is."""
        validation, rest = train.tensor_split([len(train) // 10])
        scores: list[float] = []
        with _command_line.Progress(total=MAX_EPOCHS, desc="choosing the epochs") as bar:
            for number in range(MAX_EPOCHS):
                state = epoch(state, rest, number)
                scores.append(rmse(state, validation))
                bar.update()
                if number - np.argmin(scores) >= PATIENCE:
                    break
        return int(np.argmin(scores)) + 1

    if options.resume:
        run = _command_line.resumed(options.resume, "ratings", options.device)
        if run["digest"] != data.digest():
            raise ValueError(f"{options.resume} was trained on other ratings.")
        if options.save:
            pe.save(run, options.save)
    else:
        start = new_model(data, options.device)
        run = {"example": "ratings", "digest": data.digest(), "state": start, "epochs": best_epochs(start), "done": 0}
    progress = _command_line.Progress if options.resume else tqdm  # otherwise the step is compiled by now
    with progress(initial=run["done"], total=run["epochs"], desc="training") as bar:
        for number in range(run["done"], run["epochs"]):
            run |= {"state": epoch(run["state"], train, number), "done": number + 1}
            bar.update()
            if options.save:
                pe.save(run, options.save)
    return float((rating[test] - mean).square().mean().sqrt()), rmse(run["state"], test)


def chosen_ratings(options: argparse.Namespace) -> Ratings:
    if options.file is None:
        return synthetic()
    return read(options.file, user=options.user, item=options.item, rating=options.rating, say=print)


def main(arguments: list[str] | None = None) -> None:
    file_help = "user, item and rating columns; else synthetic ratings"
    options = _command_line.parser(__doc__, file_help, roles=("user", "item", "rating")).parse_args(arguments)
    with _command_line.one_line_errors():
        data = chosen_ratings(options)
        print(f"{len(data.rating):,} ratings from {options.file or 'a seeded synthetic source, as no FILE was given'}")
        baseline, score = train_and_test(data, options)
    print(f"global-mean RMSE {baseline:.4f}\ntest RMSE {score:.4f}")


if __name__ == "__main__":
    main()
