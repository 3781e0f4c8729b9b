"""Successive halving, and the labels of a sweep. The oracle is each member's run alone."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import pure_embed as pe
from helpers import assert_same, copied, graph_count, one_table
from pure_embed._stacks import stacks

GENERATOR = torch.Generator().manual_seed(0)
START = pe.TrainState(one_table(torch.randn(9, 4, generator=GENERATOR), pe.sgd()))
IDS = torch.randint(9, (7, 5), generator=GENERATOR)
BATCHES = [pe.Batch({"f": ids}, ids % 4) for ids in IDS]
STEP = pe.make_step(lambda _, rows, target: F.cross_entropy(F.dropout(rows["f"], 0.1), target))
RATES = [0.1, 1e39, 3.0, 0.01, 9.0, 1.0, 0.3]


def evaluate(state):
    loss = F.cross_entropy(pe.lookup(state, {"f": torch.arange(9)})["f"], torch.arange(9) % 4)
    return {"loss": loss, "gain": -loss}


def alone(lr, steps):
    return pe.fit(STEP, pe.with_hyper(START, lr=lr), BATCHES[:steps], progress=False).state


def tuned(batches=BATCHES, **options):
    sweep = pe.sweep(START, lr=RATES)
    return pe.tune(STEP, sweep, batches, **{"evaluate": evaluate, "every": 2, "progress": False} | options)


@pytest.mark.parametrize(
    "form",
    [list, iter, pytest.param(pe.stack, marks=pytest.mark.exhaustive)],
    ids=["a list", "an iterator", "a first axis"],
)
def test_the_best_go_on_and_each_equals_its_run_alone(form):
    rates, want = RATES, []
    for steps in (2, 4, 6, 7):
        losses = {lr: float(evaluate(alone(lr, steps))["loss"]) for lr in rates}
        want += [(RATES.index(lr), steps, loss) for lr, loss in losses.items()]
        rates = sorted(rates, key=lambda lr: (math.isnan(losses[lr]), losses[lr]))[: math.ceil(len(rates) / 2)]
    tuning = tuned(form(BATCHES))
    table, (member, steps, score) = tuning.frame(), min(want, key=lambda row: (math.isnan(row[2]), row[2]))
    assert table.step.tolist() == [row[1] for row in sorted(want)]
    assert table.loss.tolist() == pytest.approx([row[2] for row in sorted(want)], abs=1e-5, nan_ok=True)
    assert (tuning.point, tuning.score) == ({"lr": RATES[member]}, pytest.approx(score, abs=1e-5))
    assert_same(tuning.best, alone(RATES[member], steps), 1e-5)


def test_dropping_members_compiles_nothing_and_the_sweep_stays(capsys):
    tuned(keep=1)
    sweep, before = pe.sweep(START, points=[{"lr": n / 9} for n in range(11)]), graph_count()
    kept = copied(sweep.state)
    tuning = pe.tune(STEP, sweep, BATCHES, evaluate=evaluate, every=1, keep=0.6)
    assert graph_count() == before
    assert tuning.frame().groupby("step").size().tolist() == [11, 7, 5, 3, 2, 2, 2]
    assert "7/7" in capsys.readouterr().err
    assert_same(sweep.state, kept)
    assert pickle.loads(pickle.dumps(tuning)).frame().equals(tuning.frame())
    pytest.importorskip("matplotlib").use("agg")
    assert len(tuning.plot().lines) == 11


def test_with_maximize_the_highest_is_best_and_nan_is_not():
    assert tuned(maximize=True, every=7).point == {"lr": 0.01}


def test_ctrl_c_gives_the_best_so_far():
    def batches():
        yield from BATCHES[:5]
        raise KeyboardInterrupt

    tuning = tuned(batches())
    assert (tuning.interrupted, tuning.best.step) == (True, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0}, "keep is a share"),
        ({"every": 0}, "tune's every"),
        ({"batches": []}, "at least one batch"),
        ({"evaluate": lambda state: state.embeddings.table("t")}, "tensors of one number"),
    ],
    ids=lambda value: next(iter(value)),
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tuned(**options)


def test_a_sweep_that_is_too_large_is_refused_before_its_members_are_made(monkeypatch):
    sweep, made = pe.sweep(START, lr=RATES[:1] * 8), []
    monkeypatch.setattr(stacks, "free_host_memory", lambda: 1000)
    with pytest.raises(MemoryError, match=r"12 of these states needs .* GiB"):
        pe.tune(STEP, sweep, BATCHES, evaluate=evaluate, every=1)
    with pytest.raises(MemoryError, match="99 of these states"):
        pe.sweep(lambda seed: made.append(seed) or START, seed=range(99))
    assert made == [0]


SWEEPS = {
    "a grid": lambda: pe.sweep(START, lr=[1, 2, 3]),
    "points": lambda: pe.sweep(START, points=[{"lr": lr, "weight_decay": lr / 9} for lr in (1, 2, 3)]),
    "only in extra": lambda: pe.sweep(lambda lr: START.replace(extra=torch.tensor(lr)), lr=[1, 2, 3]),
}


@pytest.mark.parametrize("order", [[2, 0, 1], [2, 2], [1]], ids=str)
@pytest.mark.parametrize("kind", SWEEPS)
def test_labels_follow_take(kind, order):
    sweep = SWEEPS[kind]()
    state, want = pe.take(sweep.state, order), [1 + place for place in order]
    assert sweep.frame(torch.tensor(want), state=state).lr.tolist() == want
    fit = pe.fit(lambda state, _: (state, torch.tensor(want).float()), state, [0], progress=False)
    assert sweep.frame(fit).lr.tolist() == want
    pytest.importorskip("matplotlib").use("agg")
    labels = sweep.plot(torch.tensor(want), state=state).get_yticklabels()
    assert [int(label.get_text()[len("lr=")]) for label in labels] == want


def test_a_member_whose_hyperparameters_have_changed_gets_no_label():
    sweep = SWEEPS["a grid"]()
    with pytest.raises(ValueError, match="Member 1 of this state"):
        sweep.frame(torch.ones(3), state=pe.with_hyper(sweep.state, lr=torch.tensor([1, 2.5, 3])))


def test_nor_does_one_that_has_nothing_to_be_told_by():
    sweep = pe.sweep(lambda x: {"w": torch.tensor(x)}, x=[1, 2])
    with pytest.raises(ValueError, match="tells its members apart"):
        sweep.frame(torch.ones(2), state=pe.take(sweep.state, [1, 0]))


@pytest.mark.parametrize("points", [[], [{"lr": 1}, {"eps": 1}], [1]], ids=str)
def test_bad_points_are_refused(points):
    with pytest.raises(ValueError, match="points"):
        pe.sweep(START, points=points)


def test_an_iterator_may_fill_one_buffer_again():
    start = pe.TrainState(
        pe.init({"t": pe.Table(4, 1)}, {"f": pe.Feature("t")}, pe.sgd(), weights={"t": torch.ones(4, 1)})
    )
    step, buffer = pe.make_step(lambda _, rows, __: rows["f"].sum()), torch.empty(1, dtype=torch.int64)
    batches = (pe.Batch({"f": buffer.fill_(row)}) for row in range(4))

    def evaluate(state):
        return pe.lookup(state, {"f": torch.arange(4)})["f"].square().sum()

    assert pe.tune(step, pe.sweep(start, lr=[0.5]), batches, evaluate=evaluate, every=4, progress=False).score == 1
