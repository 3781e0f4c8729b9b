"""What a schedule, a rule or a loss reads is current, or the library says that it cannot be."""

import types

import pytest
import torch

import pure_embed as pe
from conftest import exhaustive_when
from helpers import MODES, assert_close, one_table

SCALE = 1.0
IDS, GRADS = {"f": torch.tensor([0])}, {"f": torch.ones(1, 1)}
WRAPS = pytest.mark.parametrize("mode", ["eager", "jit"])


def scaled_schedule(step):
    return SCALE


def scaled_rule(rows, grad, slots, hyper):
    return rows - hyper["lr"] * SCALE * grad, {}


def scaled_whole(param, grad, slots, hyper):
    return param - hyper["lr"] * SCALE * grad, {}


def both_updates(emb, dense):
    return pe.update(emb, IDS, GRADS).table("t")[0], pe.dense.update(dense, torch.ones(1)).params


def states(optimizer):
    return one_table([0], optimizer), pe.dense.init(torch.zeros(1), optimizer)


@pytest.fixture
def set_scale(monkeypatch):
    return lambda value: monkeypatch.setitem(globals(), "SCALE", value)


@pytest.mark.parametrize("mode", MODES)
@exhaustive_when(lambda case: case.mode == "compile")
def test_a_schedule_reads_the_current_value_of_a_global(mode, set_scale):
    step, given = MODES[mode](both_updates), states(pe.sgd(1, schedule=scaled_schedule))
    for scale in (1.0, 0.25):
        set_scale(scale)
        assert_close(torch.cat(step(*given)), [-scale] * 2)


def test_a_schedule_reads_the_current_values_of_its_object():
    class Plateau:
        def __init__(self):
            self.number, self.tensor = 1, torch.tensor(1.0)

        def factor(self, step):
            return self.number * self.tensor

    plateau, step = Plateau(), pe.jit(both_updates)
    given = states(pe.sgd(1, schedule=plateau.factor))
    assert_close(torch.cat(step(*given)), [-1, -1])
    plateau.number = 3
    plateau.tensor.fill_(0.5)
    assert_close(torch.cat(step(*given)), [-1.5, -1.5])


@WRAPS
def test_a_new_state_traces_its_rule_again_and_an_old_one_says_that_it_cannot(mode, set_scale):
    step, optimizer = MODES[mode](both_updates), pe.row_optimizer(scaled_rule, 1)
    old = states(optimizer)
    assert_close(torch.cat(step(*old)), [-1, -1])
    set_scale(0.25)
    assert_close(torch.cat(step(*states(optimizer))), [-0.25, -0.25])
    for stale in ((old[0], states(optimizer)[1]), (states(optimizer)[0], old[1])):
        with pytest.raises(ValueError, match="'scaled_rule' reads a value that has changed"):
            step(*stale)
    assert_close(MODES[mode](pe.lookup)(old[0], IDS)["f"], [[0]])


def reading(settings):
    return {
        "a closure": lambda rows, grad, slots, hyper: (rows - settings.scale * grad, {}),
        "a default": lambda rows, grad, slots, hyper, own=settings: (rows - own.scale * grad, {}),
    }


@pytest.mark.parametrize("way", reading(None))
def test_a_changed_rule_is_noticed_however_it_reads_the_value(way):
    settings = types.SimpleNamespace(scale=1)
    emb = one_table([0], pe.row_optimizer(reading(settings)[way]))
    settings.scale = 2
    with pytest.raises(ValueError, match="has changed"):
        pe.scan(lambda emb, _: (pe.update(emb, IDS, GRADS), None), emb, [None])


def test_a_rule_that_reads_only_its_arguments_is_not_traced_again():
    def closed(rows, grad, slots, hyper):
        return rows - hyper["lr"] * torch.sign(grad), {}

    assert [len(one_table([0], pe.row_optimizer(rule))._spec.changeable_rules) for rule in (closed, scaled_rule)] == [
        0,
        1,
    ]


def test_a_loss_and_a_rule_on_whole_tensors_read_current_values(set_scale):
    dense = pe.dense.init(torch.zeros(()), pe.dense.optimizer(lambda _: {}, scaled_whole, lr=1))
    step = pe.jit(pe.make_step(lambda w, rows, _: SCALE * rows["f"].sum() + w))
    for scale in (1.0, 0.25):
        set_scale(scale)
        later, _ = step(pe.TrainState(one_table([0]), dense), pe.Batch(IDS))
        assert (later.embeddings.table("t").item(), later.dense.params.item()) == (-scale, -scale)
