"""States, batches and comparisons that many tests share."""

import os
import re
import subprocess
import sys
from pathlib import Path

import optree
import torch

import pure_embed as pe
from pure_embed._compile.graph_cache import can_enter_directly

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parent.parent
IMPORT_PATH = os.pathsep.join(map(str, (ROOT, ROOT / "kernels", ROOT / "tests", SUPPORT)))
POOLINGS = ["sum", "mean", "sqrtn", "max", None]
MODES = {"eager": lambda f: f, "compile": lambda f: torch.compile(_fresh(f), fullgraph=True), "jit": pe.jit}

# Name, and keywords for both the library and the oracle.
OPTIMIZERS = {
    "sgd": ("sgd", {}),
    "momentum": ("sgd", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    "adagrad": ("adagrad", {"eps": 0.01, "weight_decay": 0.1, "initial_accumulator": 0.2}),
    "rowwise": ("rowwise_adagrad", {"weight_decay": 0.1}),
    "rowwise-l2": ("rowwise_adagrad", {"weight_decay": 0.1, "decay": "l2", "max_norm": 0.5}),
    "rowwise-global": (
        "rowwise_adagrad",
        {"weight_decay": 0.5, "decay": "global", "start_step": 2, "lower_bound": 0.92},
    ),
    "counter": (
        "counter_adagrad",
        {"weight_decay": 0.1, "half_life": 2, "rate": "tail_up", "max_count": 5, "adjustment_step": 1},
    ),
    "counter-l2": (
        "counter_adagrad",
        {"weight_decay": 0.1, "decay": "l2", "rate": "tail_down", "max_count": 4, "tail_threshold": 1.5},
    ),
    "counter-adagradw": (
        "counter_adagrad",
        {"weight_decay": 0.1, "decay": "adagradw", "half_life": -2, "adjustment_bound": 0.25},
    ),
    "cowclip": ("cowclip_adagrad", {"weight_decay": 0.1, "decay": "l2", "norm_coefficient": 0.9, "lower_bound": 0.3}),
    "adam": ("adam", {"weight_decay": 0.1, "eps": 0.01}),
    "adam-rowwise-bias": ("adam", {"rowwise_bias_correction": True, "betas": (0.5, 0.999), "eps": 0.01}),
    "partial-adam": ("partial_rowwise_adam", {"weight_decay": 0.1}),
    "lamb": ("lamb", {"weight_decay": 0.1, "eps": 0.01}),
    "partial-lamb": ("partial_rowwise_lamb", {"weight_decay": 0.1}),
    "lars": ("lars", {"weight_decay": 0.1, "eta": 0.5}),
    "ftrl": ("ftrl", {"l1": 0.05, "l2": 0.1, "beta": 0.5}),
}


def optimizer(label, module=pe, lr=0.1):
    name, options = OPTIMIZERS[label]
    return getattr(module, name)(lr, **options)


def _fresh(function):
    """Plain torch.compile counts recompiles across all closures of one function."""
    torch._dynamo.reset()
    return function


def one_table(rows, optimizer=None, device="cpu", pooling="sum", dtype=torch.float32, **options):
    """A table "t" with these rows (or numbers, for width 1), read by feature "f"."""
    weights = torch.as_tensor(rows, dtype=dtype)
    weights = weights.unsqueeze(-1) if weights.dim() == 1 else weights
    tables, features = {"t": pe.Table(*weights.shape, dtype=dtype, **options)}, {"f": pe.Feature("t", pooling=pooling)}
    return pe.init(tables, features, optimizer or pe.sgd(1.0), device=device, weights={"t": weights})


def keyed(rows, optimizer=None, device="cpu", pooling="sum", **options):
    """An empty keyed table "t" of width 4, read by feature "f"."""
    tables, features = {"t": pe.Table(rows, 4, keyed=True, **options)}, {"f": pe.Feature("t", pooling=pooling)}
    return pe.init(tables, features, optimizer or pe.sgd(1.0), device=device)


def by_key(emb, name="t"):
    """A keyed table as a dict of each key's weights and slots."""
    lines = zip(emb.table(name).clone(), *(slot.clone() for slot in emb.slots(name).values()), strict=True)
    return dict(sorted(zip(emb.keys(name).tolist(), lines, strict=True)))


def jagged(values, offsets, weights=None, device="cpu"):
    values, offsets = (torch.tensor(each, dtype=torch.int64, device=device) for each in (values, offsets))
    return pe.Jagged(values, offsets, None if weights is None else torch.tensor(weights, device=device))


def random_bags(rows, bags, longest=4, weighted=False, device="cpu", spare=0, low=0):
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), torch.randint(longest + 1, (bags,)).cumsum(0)])
    values = torch.randint(low, rows, (int(offsets[-1]) + spare,))
    return pe.Jagged(
        values.to(device), offsets.to(device), (torch.rand(len(values)) + 0.5).to(device) if weighted else None
    )


def random_like(activations):
    return {name: torch.randn(each.shape, dtype=each.dtype).to(each.device) for name, each in activations.items()}


def ones_like(activations):
    return {name: torch.ones_like(each) for name, each in activations.items()}


def descend(emb, ids):
    """One step on half the sum of squares."""
    return pe.update(emb, ids, pe.lookup(emb, ids))


def leaves(tree):
    return optree.tree_leaves(tree, namespace="pure_embed")


def tree_map(function, *trees):
    return optree.tree_map(function, *trees, namespace="pure_embed")


def copied(tree):
    return tree_map(torch.clone, tree)


def address(emb):
    """Where the newest state's weights lie. It changes when they are copied."""
    return emb._buffers[0].data_ptr()


def column(numbers):
    """The rows of a table of width 1."""
    return [[number] for number in numbers]


def assert_close(got, want, tolerance=1e-5):
    """In shape and value, whatever the dtype and device. `want` may be nested lists."""
    got = got.detach().cpu().to(torch.promote_types(got.dtype, torch.float64))
    want = want.detach().cpu().to(got.dtype) if isinstance(want, torch.Tensor) else torch.tensor(want, dtype=got.dtype)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def assert_same(got, want, tolerance=0.0):
    """In structure, and in each leaf's shape, dtype, device and value."""
    assert optree.tree_structure(got, namespace="pure_embed") == optree.tree_structure(want, namespace="pure_embed")
    for mine, theirs in zip(leaves(got), leaves(want), strict=True):
        torch.testing.assert_close(mine.clone(), theirs.clone(), rtol=tolerance, atol=tolerance, equal_nan=True)


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def run_python(*arguments, timeout=600, **environment):
    paths = os.pathsep.join([IMPORT_PATH, os.environ.get("PYTHONPATH", "")])
    env = {name: value for name, value in (os.environ | {"PYTHONPATH": paths} | environment).items() if value}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=timeout, check=False)


def graph_count():
    """How many graphs torch has compiled. The first `jit` of a process also compiles a probe, so that comes first."""
    from torch._dynamo.utils import counters

    can_enter_directly()
    return counters["stats"]["unique_graphs"]
