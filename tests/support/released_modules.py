"""What a release stored of split modules and of whole runs, for `test_released.py`. It uses public names only.

To pin a release, run `released.py` first, and then this file with the same folder:
`python tests/support/released_modules.py tests/fixtures/COMMIT`.
"""

import contextlib
import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import pure_embed as pe
import released

RATES = [0.01, 0.1, 0.5]


class Ranker(nn.Module):
    """Its bag takes no last offset, which only a checkpoint of format 3 can hold."""

    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(6, 4, padding_idx=0)
        self.seen = nn.EmbeddingBag(7, 4)
        self.head = nn.Sequential(nn.Linear(8, 5, bias=False), nn.BatchNorm1d(5), nn.Dropout(0.25), nn.Linear(5, 1))

    def forward(self, user, seen, offsets):
        return self.head(torch.cat([self.users(user), self.seen(seen, offsets)], -1)).squeeze(-1)


def split(dtype=torch.float32):
    return pe.convert.split(Ranker().to(dtype), pe.rowwise_adagrad(0.1), pe.adam(0.01), seed=5)


def batch(number):
    rng = torch.Generator().manual_seed(number)
    inputs = torch.randint(6, (4,), generator=rng), torch.randint(7, (9,), generator=rng), torch.tensor([0, 4, 4, 6])
    return inputs, torch.rand(4, generator=rng)


def trained(state, apply, steps):
    def loss_fn(state, batch):
        inputs, target = batch
        return (apply(state, *inputs) - target).square().mean()

    step = pe.make_step(loss_fn, takes_state=True)
    for _ in range(steps):
        state, _ = step(state, batch(int(state.step)))
    return state


def numbers(state):
    """All that a user can read of a split module's state, by name."""
    slots = {f"{name} {slot}": x for slot, by_name in state.dense.slots.items() for name, x in by_name.items()}
    found = {**slots, **state.extra, "dense step": state.dense.step}
    return released.numbers(state) | {name: values.clone() for name, values in found.items()}


def loss_and_aux(params, rows, target, key):
    return released.loss_fn(params, rows, target, key), {"largest": rows["user"].max()}


STEP = pe.make_step(loss_and_aux, with_key=True, has_aux=True)


def evaluate(state):
    """The distance is least at the second of three evaluations."""
    return {"distance": (state.step - 4).abs(), "bias": state.dense.params["b"]}


def whole_runs():
    batches = [released.batch(number) for number in range(6)]
    fit = pe.fit(STEP, released.first_state(), batches, evaluate=evaluate, every=2, progress=False)
    return {"fit": fit, "batch": released.batch(6), "sweep": pe.sweep(fit.state, lr=RATES)}


def results(runs):
    """What a user may do with each of those."""
    fit, batch, sweep = runs["fit"], runs["batch"], runs["sweep"]
    stack, (losses, _) = torch.func.vmap(STEP, (0, None))(sweep.state, batch)
    states = {"next": STEP(fit.state, batch[1:])[0], "best": fit.best, "picked": sweep.pick(stack, lr=RATES[1])}
    found = {f"{kind} {name}": x for kind, state in states.items() for name, x in released.numbers(state).items()}
    return found | {"losses": fit.losses, "swept losses": losses, **fit.metrics, **fit.aux}


def write():
    torch.manual_seed(0)
    (start, apply), (half_start, half_apply) = split(), split(torch.bfloat16)
    state, half = trained(start, apply, 2), trained(half_start, half_apply, 2)
    runs = whole_runs()
    stored = {"state": state, "bfloat16": half}
    pe.save(stored | runs, "checkpoint.safetensors")
    torch.save(stored | runs, "pickled.pt")
    pe.distributed.save(stored, "sharded")
    safetensors.torch.save_file(numbers(trained(state, apply, 3)), "three_steps_later.safetensors")
    safetensors.torch.save_file(numbers(half), "bfloat16.safetensors")
    safetensors.torch.save_file({name: x.clone() for name, x in results(runs).items()}, "results.safetensors")


if __name__ == "__main__":
    folder = Path(sys.argv[1], "modules")
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        write()
