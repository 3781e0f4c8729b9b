"""What a release stored and computed, for `test_released.py`. It uses public names only.

To pin a release, run this file with that release installed: `python tests/support/released.py tests/fixtures/COMMIT`.
"""

import contextlib
import dataclasses
import inspect
import json
import sys
import types
from pathlib import Path

import safetensors.torch
import torch

import pure_embed as pe
from pure_embed.examples import data


def batch(number):
    rng = torch.Generator().manual_seed(number)
    seen = pe.Jagged(torch.randint(-1, 7, (9,), generator=rng), torch.tensor([0, 4, 4, 9]), torch.linspace(0.5, 2, 9))
    ids = {"user": torch.randint(6, (3,), generator=rng), "seen": seen, "tag": torch.randint(4, (3, 2), generator=rng)}
    return pe.Batch(ids, torch.rand(3, generator=rng))


def loss_fn(params, rows, target, key):
    vectors = pe.dropout(rows["user"] + rows["seen"], 0.2, key) + rows["tag"]
    return (vectors @ params["w"] + params["b"] - target).square().mean()


def trained(state, steps):
    step = pe.make_step(loss_fn, with_key=True, clip_norm=5.0)
    for _ in range(steps):
        state, _ = step(state, batch(int(state.embeddings.step)))
    return state


def first_state():
    decaying = pe.rowwise_adagrad(0.1, weight_decay=0.2, decay="global", schedule=pe.schedules.cosine(9, warmup=2))
    tables = {
        "user": pe.Table(6, 5),
        "item": pe.Table(7, 5, padding_id=-1, optimizer=decaying),
        "tag": pe.Table(4, 5, dtype=torch.bfloat16, optimizer=pe.sgd(0.1)),
    }
    features = {"user": pe.Feature("user"), "seen": pe.Feature("item", pooling="mean"), "tag": pe.Feature("tag")}
    emb = pe.init(tables, features, pe.adam(0.05), seed=7)
    return pe.TrainState(emb, pe.dense.init({"w": torch.linspace(-1, 1, 5), "b": torch.zeros(())}, pe.adam(0.01)))


def numbers(state):
    """All that a user can read of a state, by name."""
    emb, found = state.embeddings, {}
    for name in emb.tables:
        found[f"{name} weights"] = emb.table(name)
        found |= {f"{name} {slot}": values for slot, values in emb.slots(name).items()}
    found |= {"step": emb.step, **state.dense.params}
    return {name: values.clone() for name, values in found.items()}


def small_model():
    emb = pe.init({"t": pe.Table(9, 8)}, {"f": pe.Feature("t", pooling="mean")}, pe.sgd(), seed=1)
    return pe.quantize(emb, 4)


class Server(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = small_model()

    def forward(self, values, offsets):
        return pe.lookup(self.emb, {"f": pe.Jagged(values, offsets)})["f"]


REQUEST = torch.tensor([8, 0, 3, 3, 5, 1]), torch.tensor([0, 2, 2, 3, 6])


def other_values(state):
    """One of each other public class that a user may have stored beside a state."""
    emb, ids = state.embeddings, batch(0).ids
    return {
        "batch": batch(0),
        "packed": pe.pack(emb, ids),
        "gradient": pe.sparse.gradient(emb, ids, pe.lookup(emb, ids), tables={"user": torch.ones(6, 5)}),
        "feature": pe.Feature("t", pooling="max"),
        "fit": pe.Fit(None, torch.ones(2), False),
        "restricted": pe.Restricted(None, [], {}),
        "sweep": pe.Sweep(None, [{"lr": 1}], (1,)),
        "frozen": pe.freeze(state),
        "quantized": small_model(),
    }


def only_pickled():
    tables = {"t": pe.Table(9, 8, optimizer=pe.ftrl(0.5))}
    plan = pe.distributed.plan(tables, {"f": pe.Feature("t")}, ranks=2)
    return {"tables": tables, "plan": plan, "warning": pe.PerformanceWarning}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in found]


def members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    inherited = {*dir(tuple), *dir(Warning)}
    return sorted(name for name in {*dir(kind), *fields} - inherited if not name.startswith("_"))


def signatures(module=pe, prefix=""):
    """The parameters of each public function, class and method. An attribute has none."""
    found = {}
    for name in module.__all__:
        thing = getattr(module, name)
        if isinstance(thing, types.ModuleType):
            found |= signatures(thing, f"{name}.")
            continue
        has_signature = not (isinstance(thing, type) and issubclass(thing, Warning))
        given = parameters(thing) if has_signature else []
        found[prefix + name] = [each for each in given if not each[0].startswith("_")]
        for member in members(thing) if isinstance(thing, type) else ():
            method = getattr(thing, member, None)
            found[f"{prefix}{name}.{member}"] = parameters(method) if inspect.isfunction(method) else []
    return found


def public_surface():
    return signatures() | signatures(data, "examples.data.")


def exported(server):
    any_size = {0: torch.export.Dim.DYNAMIC}
    sample = torch.tensor([1, 2, 3, 4, 5]), torch.tensor([0, 2, 2, 5])
    program = torch.export.export(server, sample, dynamic_shapes=[any_size, any_size])
    for node in program.graph.nodes:  # these name the files that were traced
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
    return program


def write():
    """Into the current folder, because torch stores the paths that it is given."""
    state = trained(first_state(), 2)
    pe.save({"state": state, **other_values(state)}, "checkpoint.safetensors")
    torch.save({"state": state, **other_values(state), **only_pickled()}, "pickled.pt")
    pe.distributed.save({"state": state}, "sharded")
    torch.export.save(exported(Server()), "server.pt2")
    safetensors.torch.save_file(numbers(trained(state, 3)), "three_steps_later.safetensors")
    safetensors.torch.save_file({"answer": Server()(*REQUEST).clone()}, "served.safetensors")
    lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in public_surface().items()]
    Path("signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    with contextlib.chdir(sys.argv[1]):
        write()
