"""What cannot be compiled runs eagerly, after one warning that names the line."""

import functools
import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import pure_embed as pe
from helpers import address, assert_same, descend, keyed, one_table
from pure_embed._compile.graph_cache import Graphs
from pure_embed_kernels.private_torch import compiled_code

IDS = {"f": torch.tensor([0, 1])}


def by_value(emb, x):
    return (descend(emb, IDS) if x > 0 else emb), x


def looped(step, state, inputs):
    outputs = []
    for each in inputs:
        state, output = step(state, each)
        outputs.append(output)
    return state, torch.stack(outputs)


def jitted(step):
    return functools.partial(looped, pe.jit(step))


def scanned(step):
    return functools.partial(pe.scan, step)


def with_warnings(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function()
    return result, [str(each.message) for each in caught if each.category is pe.PerformanceWarning]


@pytest.mark.parametrize("way", [jitted, scanned])
def test_a_branch_on_a_value_runs_eagerly_and_warns_once(way):
    run, start, inputs = (
        way(lambda emb, x: by_value(emb, x)),
        one_table([1.0, 2.0], pe.sgd(0.5)),
        torch.tensor([1, 0, 1]),
    )
    results, messages = with_warnings(lambda: [run(start, inputs) for _ in range(3)])
    assert [f"{__file__}:{by_value.__code__.co_firstlineno + 1}" in each for each in messages] == [True]
    assert [emb.table("t").tolist() for emb, _ in results] == [[[0.25], [0.5]]] * 3
    assert start.table("t").tolist() == [[1.0], [2.0]]


@pytest.mark.parametrize("way", [jitted, scanned])
def test_a_function_that_runs_eagerly_copies_no_table(way):
    start = one_table(torch.ones(100_000, 4))
    before = address(start)
    (last, _), _ = with_warnings(lambda: way(lambda emb, x: by_value(emb, x))(start, torch.ones(5)))
    assert address(last) == before


class WarmingUp(nn.Module):
    calls = 0.0

    def forward(self, total, x):
        self.calls += 1.0
        return total + x * min(self.calls, 5.0), total


@pytest.mark.parametrize("way", [jitted, scanned])
def test_a_side_effect_happens_in_every_step(way):
    step = WarmingUp()
    (total, _), (message,) = with_warnings(lambda: way(step)(torch.zeros(()), torch.ones(20)))
    assert (float(total), step.calls) == (90, 20)
    assert "the attribute 'calls'" in message


def test_a_scan_goes_on_eagerly_from_the_batch_that_cannot_be_traced():
    def step(total, batch):
        return total + (batch if isinstance(batch, torch.Tensor) else float(batch[0]) * (batch[0] > 0 or -1)), total

    batches = [torch.tensor(1.0), torch.tensor(2.0), (torch.tensor(-4.0),), torch.tensor(8.0)]
    (total, before), (_,) = with_warnings(lambda: pe.scan(step, torch.zeros(()), batches))
    assert (float(total), before.tolist()) == (15, [0, 1, 3, 7])


def test_an_error_of_the_function_itself_comes_with_no_warning_and_it_still_compiles():
    lookup, emb = pe.jit(lambda emb, ids: (pe.lookup(emb, ids), torch.compiler.is_compiling())), one_table([1.0, 2.0])
    with pytest.raises(ValueError, match="no feature 'g'"):
        lookup(emb, {"g": IDS["f"]})
    assert lookup(emb, IDS)[1]


def test_past_the_limit_on_graphs_a_function_runs_eagerly(monkeypatch):
    monkeypatch.setitem(compiled_code._known_settings(), "recompile_limit", 1)
    named = pe.jit(lambda x, name: x + len(name))
    results, (_,) = with_warnings(lambda: [int(named(torch.zeros(()), name)) for name in ("a", "bb", "ccc", "a")])
    assert results == [1, 2, 3, 1]


def test_a_hook_that_is_added_to_a_layer_after_compiling_runs():
    layer = nn.ReLU()
    compiled = pe.jit(lambda x: layer(x))
    assert compiled(torch.ones(())) == 1
    layer.register_forward_hook(lambda _, __, output: output + 1)
    assert compiled(torch.ones(())) == 2


def test_a_random_operator_that_the_library_does_not_know_follows_the_key():
    def loss_fn(_, rows, __):
        return (rows["f"] * torch._C._nn.rrelu_with_noise(-torch.ones(2, 1), torch.zeros(2, 1), training=True)).sum()

    step, start = pe.make_step(loss_fn), pe.TrainState(one_table([1.0, 2.0]))
    got, (message,) = with_warnings(lambda: pe.jit(step)(start, pe.Batch(IDS)))
    assert_same(got, step(start, pe.Batch(IDS)))
    assert "global generator" in message


def test_tune_keeps_no_function_alive():
    step = pe.make_step(lambda _, rows, __: rows["f"].square().sum())

    def tuned():
        held_out = torch.arange(2)
        sweep = pe.sweep(pe.TrainState(one_table([1.0, 2.0])), lr=[0.1, 0.2])
        evaluate = lambda state: pe.lookup(state, {"f": held_out})["f"].sum()  # noqa: E731
        pe.tune(step, sweep, [pe.Batch(IDS)], evaluate=evaluate, every=1, progress=False)
        return weakref.ref(held_out)

    held_out = tuned()
    gc.collect()
    gc.collect()
    assert held_out() is None


def test_a_scan_checks_its_guards_in_every_step_that_stores_a_tensor():
    kept = {"last": torch.zeros(())}

    def step(total, x):
        before, kept["last"] = kept["last"], x + kept["last"]
        return total + before, None

    assert (float(pe.scan(step, torch.zeros(()), torch.ones(9))[0]), float(kept["last"])) == (36, 9)


def test_functional_call_is_no_side_effect(monkeypatch):
    layer, checks, find = nn.Linear(1, 1, bias=False), [], Graphs.find
    monkeypatch.setattr(Graphs, "find", lambda *arguments: checks.append(1) or find(*arguments))

    def step(weight, x):
        return torch.func.functional_call(layer, {"weight": weight}, x) + 1, None

    assert float(pe.scan(step, torch.zeros(1, 1), torch.ones(100, 1, 1))[0]) == 100
    assert len(checks) < 50


@pytest.mark.parametrize("way", [jitted, scanned])
def test_a_write_to_an_argument_happens_once_although_a_table_grows(way):
    def step(emb, keys):
        return descend(emb, {"f": keys.add_(1)}), keys[0]

    (last, _), (_,) = with_warnings(lambda: way(step)(keyed(2), torch.arange(9).view(3, 3)))
    assert last.keys("t").tolist() == list(range(1, 10))


DRAWS = {
    "NumPy": (np.random.seed, lambda: torch.as_tensor(np.random.rand(3))),
    "torch": (torch.manual_seed, lambda: torch.rand(3)),
}


@pytest.mark.parametrize("library", DRAWS)
def test_a_draw_outside_a_loss_gives_the_eager_numbers(library):
    seed, draw = DRAWS[library]

    def drawn(function):
        seed(0)
        return [function(torch.ones(3)) for _ in range(3)]

    assert_same(with_warnings(lambda: drawn(pe.jit(lambda x: x + draw())))[0], drawn(lambda x: x + draw()))


def test_the_warning_names_the_line_of_a_loss_that_counts_its_calls():
    calls = {"so far": 0}

    def loss_fn(_, rows, __):
        calls["so far"] += 1
        return rows["f"].sum()

    step = pe.jit(pe.make_step(loss_fn))
    _, (message,) = with_warnings(lambda: step(pe.TrainState(one_table([1.0, 2.0])), pe.Batch(IDS)))
    assert (f"{__file__}:{loss_fn.__code__.co_firstlineno + 1}." in message, calls["so far"]) == (True, 1)


def test_the_warning_names_the_error_of_an_operator_that_fails_only_in_the_trace():
    def loss(params, rows, target):
        return torch.nn.functional.huber_loss(torch.cosine_similarity(rows["f"], rows["f"] + 1), target)

    step, nothing = pe.jit(pe.make_step(loss)), pe.Batch({"f": torch.zeros(0, dtype=torch.int64)}, torch.zeros(0))
    with pytest.warns(pe.PerformanceWarning, match=r"\.py:\d+\. \w+Error\("):
        step(pe.TrainState(pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd())), nothing)
