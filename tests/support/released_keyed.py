"""What a release stored of keyed tables and deltas, for `test_released.py`. It uses public names only.

To pin a release, run `released.py` first, and then this file on two ranks with the same folder:
`torchrun --nproc-per-node 2 tests/support/released_keyed.py tests/fixtures/COMMIT`.
"""

import contextlib
import sys
from pathlib import Path

import safetensors.torch
import torch

import pure_embed as pe
from released import exported

TABLES = {
    "user": pe.Table(8, 8, keyed=True, when_full="evict", track=True),
    "item": pe.Table(2, 8, keyed=True, admit=0.75, padding_id=-1, track=True),
    "city": pe.Table(5, 8, track=True),
}
FEATURES = {"user": pe.Feature("user"), "seen": pe.Feature("item", pooling="mean"), "city": pe.Feature("city")}
OPTIMIZER = pe.rowwise_adagrad(0.1, initial_accumulator=0.5)
REQUEST = pe.hash_keys([f"item {number}" for number in (0, 3, 3, 99, 5, 1)]), torch.tensor([0, 2, 2, 3, 6])


def batch(number):
    rng = torch.Generator().manual_seed(number)
    items = pe.hash_keys([f"item {each}" for each in torch.randint(4 + 2 * number, (7,), generator=rng).tolist()])
    ids = {
        "user": 10**15 * torch.randint(-9, 9, (3,), generator=rng),
        "seen": pe.Jagged(items, torch.tensor([0, 4, 4, 7])),
        "city": torch.randint(5, (3,), generator=rng),
    }
    return pe.Batch(ids, torch.rand(3, generator=rng))


def loss_fn(params, rows, target):
    return ((rows["user"] + rows["seen"] + rows["city"]) @ params["w"] - target).square().mean()


def trained(state, steps):
    step = pe.make_step(loss_fn, clip_norm=5.0)
    for _ in range(steps):
        state, _ = step(state, batch(int(state.step)))
    return state


def first_state(emb):
    return pe.TrainState(emb, pe.dense.init({"w": torch.linspace(-1, 1, 8)}, pe.adam(0.01)))


def numbers(emb):
    """All that a user can read of the tables, by name. Keyed ones are in the order of their keys."""
    found = {"step": emb.step}
    for name, table in emb.tables.items():
        keys = emb.keys(name) if table.keyed else torch.arange(table.rows)
        parts = {"keys": keys, "weights": emb.table(name), **emb.slots(name)}
        found |= {f"{name} {part}": values[keys.argsort()] for part, values in parts.items()}
    return found


def with_counts(emb):
    counts = {f"{name} {each}": x for name in ("user", "item") for each, x in emb.key_counts(name).items()}
    return numbers(emb) | counts


class Server(torch.nn.Module):
    def __init__(self, emb):
        super().__init__()
        self.emb = pe.quantize(emb, 8)

    def forward(self, values, offsets):
        return pe.lookup(self.emb, {"seen": pe.Jagged(values, offsets)})["seen"]


def write_whole():
    state = trained(first_state(pe.init(TABLES, FEATURES, OPTIMIZER, seed=3)), 4)
    stored = {"state": state, "quantized": pe.quantize(state.embeddings, 8)}
    pe.save(stored, "checkpoint.safetensors")
    server = Server(state.embeddings)
    torch.export.save(exported(server), "server.pt2")
    safetensors.torch.save_file({"answer": server(*REQUEST).clone()}, "served.safetensors")
    later = trained(state, 3)
    deltas = {"since a step": pe.diff(later, since=4), "since a state": pe.diff(later, since=state)}
    pe.save(deltas, "deltas.safetensors")
    torch.save(stored | deltas, "pickled.pt")
    safetensors.torch.save_file(with_counts(later.embeddings), "three_steps_later.safetensors")


def write_sharded():
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    overrides = {"user": "rows", "item": 1, "city": "columns"}
    plan = pe.distributed.plan(TABLES, FEATURES, OPTIMIZER, ranks=2, overrides=overrides)
    state = trained(first_state(pe.distributed.init(TABLES, FEATURES, OPTIMIZER, plan=plan, mesh=mesh, seed=3)), 7)
    pe.distributed.save({"state": state}, "sharded")
    whole = pe.distributed.gather(state.embeddings)
    if mesh.get_local_rank() == 0:
        safetensors.torch.save_file(with_counts(whole), "sharded.safetensors")
        write_whole()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    folder = Path(sys.argv[1], "keyed")
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        write_sharded()
