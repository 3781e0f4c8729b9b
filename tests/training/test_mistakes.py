"""Habits from plain torch that would spoil a run, and what the library makes of them."""

import pytest
import torch

import pure_embed as pe
from helpers import one_table

BATCH = pe.Batch({"f": torch.tensor([0])})


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_loss_that_calls_backward_is_refused(retain_graph):
    def loss_fn(_, rows, __):
        loss = rows["f"].square().sum()
        loss.backward(retain_graph=retain_graph)
        return loss

    with pytest.raises(ValueError, match="The loss calls backward"):
        pe.make_step(loss_fn)(pe.TrainState(one_table([1])), BATCH)


@pytest.mark.parametrize("result", [None, (0.5, 0.9)], ids=str)
def test_fit_refuses_an_evaluation_that_is_not_a_number_or_a_dict(result):
    step = pe.make_step(lambda _, rows, __: rows["f"].sum())
    with pytest.raises(TypeError, match="evaluate must give a number"):
        pe.fit(step, pe.TrainState(one_table([1])), [BATCH], evaluate=lambda _: result, progress=False)


def test_fit_keeps_the_best_state_of_a_wrapped_donating_step():
    donating = pe.jit(pe.make_step(lambda _, rows, __: rows["f"].sum()), donate=True)
    result = pe.fit(
        lambda state, batch: donating(state, batch),
        pe.TrainState(one_table([0])),
        [BATCH] * 4,
        evaluate=lambda state: int(state.step),
        every=1,
        progress=False,
    )
    assert (result.best.embeddings.table("t").item(), result.state.embeddings.table("t").item()) == (-1, -4)
