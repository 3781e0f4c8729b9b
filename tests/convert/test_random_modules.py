"""Random modules train as they do under dense torch, and neither they nor any old state change."""

import functools

import pytest
import torch
from torch.func import vmap

import pure_embed as pe
from helpers import assert_close, assert_same, copied
from random_modules import PARTS, called_in_torch, fingerprint, random_case

RATES = [0.02, 0.05]
TRANSFORMED = [name for name, (_, eager_only) in PARTS.items() if not eager_only]


def in_torch(seed, is_eager, first):
    module, loss_fn, batches, _ = random_case(seed, is_eager, first)
    optimizer, losses = torch.optim.SGD(module.parameters(), RATES[-1]), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(loss_fn(called_in_torch(module), batch))
        losses[-1].backward()
        optimizer.step()
    return module, torch.stack(losses)


def swept(step, state):
    """Trains two rates at once, of which the last counts."""
    members = pe.stack([pe.with_hyper(state, lr=rate, dense_lr=rate) for rate in RATES])
    return vmap(step, (0, None)), members, lambda states: pe.take(states, -1), lambda losses: losses[-1]


def alone(wrap):
    return lambda step, state: (wrap(step), state, lambda state: state, lambda loss: loss)


def traced(step):
    """The tracer is what a module's code meets. Without Inductor it takes a fifth of the time."""
    torch._dynamo.reset()
    return torch.compile(step, fullgraph=True, backend="aot_eager")


WAYS = {"eager": alone(lambda step: step), "vmap": swept, "traced": alone(traced), "jit": alone(pe.jit)}


def assert_trains_as_in_torch(seed, way, first=None):
    theirs, want = in_torch(seed, way == "eager", first)
    module, loss_fn, batches, names = random_case(seed, way == "eager", first)
    print(names)
    before = fingerprint(module)
    start, apply = pe.convert.split(module, pe.sgd(RATES[-1]))
    one_step = pe.make_step(lambda state, batch: loss_fn(functools.partial(apply, state), batch), takes_state=True)
    step, state, last_member, last_loss = WAYS[way](one_step, start)
    history, losses = [], []
    for batch in batches:
        history.append((state, copied(state)))
        state, loss = step(state, batch)
        losses.append(last_loss(loss))
    assert not losses[-1].requires_grad
    assert_close(torch.stack(losses), want, 1e-8)
    torch.testing.assert_close(pe.convert.merge(module, last_member(state)).state_dict(), theirs.state_dict())
    assert fingerprint(module) == before
    assert_same(*zip(*history, strict=True))
    assert_close(last_loss(step(history[0][0], batches[0])[1]), want[0], 1e-8)
    return module, apply, last_member(state), theirs, batches[0][0]


@pytest.mark.parametrize("first", PARTS)
@pytest.mark.parametrize("seed", range(3))
def test_each_part_trains_eagerly(seed, first):
    assert_trains_as_in_torch(100 * list(PARTS).index(first) + seed, "eager", first)


@pytest.mark.parametrize("first", [name for name in PARTS if name not in ("Penalty",)])
def test_each_part_predicts_as_in_torch_outside_a_step(first):
    seed = next(each for each in range(99) if "Penalty" not in random_case(each, True, first)[-1])
    module, apply, state, theirs, ids = assert_trains_as_in_torch(seed, "eager", first)
    before = fingerprint(module.eval()), copied(state)
    assert_close(apply(state, ids), theirs.eval()(ids), 1e-8)
    assert fingerprint(module) == before[0]
    assert_same(state, before[1])


@pytest.mark.parametrize("first", TRANSFORMED)
def test_each_part_trains_under_vmap(first):
    assert_trains_as_in_torch(TRANSFORMED.index(first), "vmap", first)


@pytest.mark.parametrize(("way", "seed"), [("traced", 0), ("traced", 1), ("jit", 2)])
def test_random_modules_train_when_compiled(way, seed):
    assert_trains_as_in_torch(seed, way)


@pytest.mark.exhaustive
@pytest.mark.parametrize("first", TRANSFORMED)
@pytest.mark.parametrize("way", ["traced", "jit"])
def test_each_part_trains_when_compiled(way, first):
    assert_trains_as_in_torch(1000 * len(way) + TRANSFORMED.index(first), way, first)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(10_000, 10_500))
@pytest.mark.parametrize("way", ["eager", "vmap"])
def test_many_random_modules_train(way, seed):
    assert_trains_as_in_torch(seed, way)
