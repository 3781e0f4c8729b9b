"""The training loop."""

import signal

import pytest
import torch

import pure_embed as pe
from helpers import assert_close, one_table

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
        pe.fit(torch.func.vmap(STEP, (0, None)), sweep.state, iter([BATCH] * 2), progress=False).losses, [5, 5, 4, 3]
    )


@pytest.mark.parametrize(("donate", "steps"), [(False, 2), (True, 3)])
def test_ctrl_c_after_the_tables_are_written_gives_a_whole_state(donate, steps):
    compiled, presses = pe.jit(STEP, donate=donate), iter([[], [], [signal.SIGINT]])

    def step(state, batch):
        result = compiled(state, batch)
        list(map(signal.raise_signal, next(presses)))
        return result

    step.__dict__.update(compiled.__dict__)
    result = pe.fit(step, pe.TrainState(one_table([5])), [BATCH] * 9, progress=False)
    assert (result.interrupted, len(result.losses), result.state.embeddings.step) == (True, steps, steps)
    assert_close(result.state.embeddings.table("t"), [5 - steps])
