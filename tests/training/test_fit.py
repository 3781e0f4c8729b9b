"""The training loop."""

import itertools
import signal

import pytest
import torch

import pure_embed as pe
from helpers import assert_close, assert_same, one_table

BATCH = pe.Batch({"f": torch.tensor([0])})
STEP = pe.make_step(lambda _, rows, __: rows["f"].sum())


def test_fit_keeps_the_losses_and_shows_progress(capsys):
    result = pe.fit(STEP, pe.TrainState(one_table([5])), [BATCH] * 3)
    assert (result.losses.tolist(), result.interrupted, result.state.embeddings.step) == ([5, 4, 3], False, 3)
    first, *_, last = capsys.readouterr().err.strip().split("\r")
    assert ("compiling" in first, "compiling" in last, "3/3" in last) == (True, False, True)


def test_fit_runs_a_sweep():
    sweep = pe.sweep(pe.TrainState(one_table([5])), lr=[1, 2])
    assert_close(
        pe.fit(torch.func.vmap(STEP, (0, None)), sweep.state, iter([BATCH] * 2), progress=False).losses,
        [[5, 5], [4, 3]],
    )


@pytest.mark.parametrize(("donate", "steps"), [(False, 2), (True, 3)])
def test_ctrl_c_after_the_tables_are_written_gives_a_whole_state(donate, steps):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    compiled, presses = pe.jit(STEP, donate=donate), iter([[], [], [signal.SIGINT]])

    def step(state, batch):
        result = compiled(state, batch)
        list(map(signal.raise_signal, next(presses)))
        return result

    step.__dict__.update(compiled.__dict__)
    result = pe.fit(step, pe.TrainState(one_table([5])), [BATCH] * 9, progress=False)
    assert (result.interrupted, len(result.losses), result.state.embeddings.step) == (True, steps, steps)
    assert_close(result.state.embeddings.table("t"), [[5 - steps]])


def distance(state):
    weight = state.embeddings.table("t").flatten(-2)[..., 0].clone()
    return {"weight": weight, "nearness": -(weight - 1).abs()}


@pytest.mark.parametrize("step", [STEP, pe.jit(STEP, donate=True)], ids=["eager", "donating"])
def test_fit_keeps_the_best_state_and_stops_early(step):
    options = {"evaluate": distance, "every": 2, "patience": 2, "watch": "nearness", "maximize": True}
    result = pe.fit(step, pe.TrainState(one_table([5])), itertools.repeat(BATCH), progress=False, **options)
    state, losses, interrupted = result
    assert (state.step, len(losses), interrupted, result.best.step, result.best.embeddings.table("t")) == (
        8,
        8,
        False,
        4,
        1,
    )
    assert {name: values.tolist() for name, values in result.metrics.items()} == {
        "weight": [3, 1, -1, -3],
        "nearness": [-2, 0, -2, -4],
        "step": [2, 4, 6, 8],
    }


def test_fit_evaluates_after_the_last_step_and_passes_over_a_member_that_diverged():
    sweep = pe.sweep(pe.TrainState(one_table([5])), lr=[torch.nan, 1])
    result = pe.fit(
        torch.func.vmap(STEP, (0, None)), sweep.state, [BATCH] * 3, evaluate=distance, every=2, progress=False
    )
    assert (result.metrics["step"].tolist(), result.best.step.tolist()) == ([2, 3], [3, 3])


@pytest.mark.parametrize(
    ("output", "want"),
    [
        (lambda loss: (loss, {"twice": 2 * loss}), {"twice": torch.tensor([4.0, 2])}),
        (lambda loss: {"loss": loss, "count": 1}, {"count": torch.tensor([1, 1])}),
        (lambda loss: (loss, torch.ones(int(loss))), [torch.ones(2), torch.ones(1)]),
    ],
    ids=["aux", "a dict", "unlike shapes"],
)
def test_fit_keeps_what_comes_with_the_loss(output, want):
    def step(state, batch):
        later, loss = STEP(state, batch)
        return later, output(loss)

    result = pe.fit(step, pe.TrainState(one_table([2])), [BATCH] * 2, progress=False)
    assert_same((result.losses, result.aux), (torch.tensor([2.0, 1]), want))


def test_a_step_that_raises_does_not_lose_the_last_whole_state():
    with pytest.raises(IndexError, match="Feature 'f' has id 9") as error:
        pe.fit(STEP, pe.TrainState(one_table([5])), [BATCH, BATCH, pe.Batch({"f": torch.tensor([9])})], progress=False)
    assert (error.value.fit.state.embeddings.table("t"), error.value.fit.losses.tolist()) == (3, [5, 4])
    assert "had finished 2 steps" in error.value.__notes__[0]


@pytest.mark.parametrize("wrap", [lambda step: step, pe.jit], ids=["eager", "jit"])
def test_a_loader_may_fill_one_array_again_and_again(wrap):
    labels = torch.zeros(1)
    batches = (pe.Batch(BATCH.ids, labels.fill_(label)) for label in range(3))
    step = wrap(pe.make_step(lambda _, rows, labels: (rows["f"].sum(), labels), has_aux=True))
    assert pe.fit(step, pe.TrainState(one_table([1])), batches, progress=False).aux.tolist() == [[0], [1], [2]]


def test_all_of_a_fit_is_saved(tmp_path):
    step = pe.make_step(lambda _, rows, __: (rows["f"].sum(), rows["f"]), has_aux=True)
    start = pe.TrainState(one_table([1]))
    fit = pe.fit(step, start, [BATCH] * 4, evaluate=lambda state: abs(int(state.embeddings.step) - 2), every=1)
    pe.save(fit, tmp_path / "file")
    loaded = pe.load(tmp_path / "file")
    assert_same((*loaded[:2], loaded.metrics, loaded.best, loaded.aux), (*fit[:2], fit.metrics, fit.best, fit.aux))
    assert loaded.best.embeddings.step == 2
