"""Where a derivative of training starts and where it ends: it is right, or it raises."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import grad, vmap

import pure_embed as pe
from helpers import assert_close, one_table

FEATURES = dict.fromkeys("uv", pe.Feature("t"))
START = pe.TrainState(
    pe.init({"t": pe.Table(2, 1)}, FEATURES, pe.sgd(), weights={"t": torch.tensor([[2.0], [3.0]])}),
    pe.dense.init(torch.zeros(()), pe.sgd()),
)
STEP = pe.make_step(lambda bias, rows, y: (rows["u"] * rows["v"] + bias - y).square().sum() / 2, skip_nonfinite=True)


def looped(step, state, batches):
    losses = []
    for batch in batches:
        state, loss = step(state, batch)
        losses.append(loss)
    return state, torch.stack(losses)


def after_ratings(run, lr, ratings):
    """After the rating 5, u is 2 - 3 lr and the bias -lr. The first loss does not depend on the rate."""
    batches = [pe.Batch({"u": torch.tensor([0]), "v": torch.tensor([1])}, each) for each in ratings]
    state, losses = run(STEP, pe.with_hyper(START, lr=lr, dense_lr=lr), batches)
    return pe.lookup(state, {"u": torch.tensor([0])})["u"].sum() + state.dense.params + losses[0]


@pytest.mark.parametrize(
    ("run", "skipped"), [(looped, 2), (pe.scan, 2), pytest.param(pe.scan, 70, marks=pytest.mark.exhaustive)]
)
def test_a_skipped_step_passes_the_gradient_unchanged(run, skipped):
    ratings = torch.tensor([5.0] + [torch.nan] * skipped)
    assert_close(grad(lambda lr: after_ratings(run, lr, ratings))(torch.tensor(0.125)), -4.0)


def test_a_step_that_only_some_members_skip_passes_their_gradient_unchanged():
    slope = grad(lambda lr, ratings: after_ratings(looped, lr, ratings))
    ratings, lr = torch.tensor([[5.0, torch.nan], [5.0, 4.0]]), torch.tensor(0.125)
    assert_close(vmap(slope, (None, 0))(lr, ratings), [-4.0, float(slope(lr, ratings[1]))])


@pytest.mark.parametrize("run", [looped, pe.scan])
def test_a_derivative_follows_the_running_statistics(run):
    module = nn.Sequential(nn.Embedding(10, 4), nn.BatchNorm1d(4, momentum=0.5), nn.Linear(4, 1)).double()
    start, apply = pe.convert.split(module, pe.sgd(0.1))
    step = pe.make_step(lambda state, ids: (apply(state, ids) - 1).square().mean(), takes_state=True)
    batches = torch.randint(10, (4, 6))

    def evaluated(lr):
        state, _ = run(step, pe.with_hyper(start, lr=lr), batches)
        return apply(state, torch.arange(10), method=lambda module, ids: module.eval()(ids)).square().sum()

    lr = torch.tensor(0.5, dtype=torch.float64)
    assert_close(grad(evaluated)(lr), (evaluated(lr + 1e-6) - evaluated(lr - 1e-6)) / 2e-6, 1e-6)


TAKING_FIRST_VALUES = {
    "dense.init": lambda weights: pe.dense.init(weights, pe.sgd()).params,
    "init": lambda weights: one_table(weights).table("t"),
    "with_rows": lambda weights: pe.with_rows(one_table([0.0, 0.0]), "t", torch.arange(2), weights).table("t"),
}


@pytest.mark.parametrize("function", TAKING_FIRST_VALUES)
def test_a_first_value_that_backward_would_miss_is_refused(function):
    with pytest.raises(ValueError, match=r"\.backward\(\) would not reach it"):
        TAKING_FIRST_VALUES[function](2 * torch.ones(2, 1, requires_grad=True))


@pytest.mark.parametrize("function", TAKING_FIRST_VALUES)
def test_a_first_value_from_a_module_is_detached(function):
    stored = TAKING_FIRST_VALUES[function](2 * nn.Parameter(torch.ones(2, 1)))
    assert (stored.tolist(), stored.requires_grad) == ([[2.0], [2.0]], False)


def test_a_write_to_the_first_extra_before_the_backward_pass_raises():
    step = pe.make_step(lambda _, rows, __, extra: (extra * rows["f"]).square().sum())
    lr, extra = torch.tensor(0.1, requires_grad=True), torch.ones(())
    start = pe.TrainState(pe.with_hyper(one_table([1.0]), lr=lr), extra=extra)
    _, losses = pe.scan(step, start, pe.Batch({"f": torch.zeros(3, 1, dtype=torch.int64)}))
    extra.mul_(2)
    with pytest.raises(RuntimeError, match="modified in place since"):
        losses.sum().backward()


def test_the_scores_of_top_k_have_a_derivative_by_the_queries_and_the_table():
    def best_scores(weights, queries):
        emb = pe.with_weights(one_table([0.0, 0.0, 0.0]), {"t": weights})
        return pe.retrieval.top_k(emb, "t", queries, 4)[0][:, :2].sum()

    by_weights, by_queries = grad(best_scores, (0, 1))(torch.tensor([[1.0], [4.0], [3.0]]), torch.tensor([[2.0]]))
    assert (by_weights.tolist(), by_queries.tolist()) == ([[0.0], [2.0], [2.0]], [[7.0]])


def test_the_derivative_of_a_scan_has_the_values_that_an_array_had_in_the_run():
    weight = np.ones(1, np.float32)
    step = pe.make_step(lambda _, rows, __: (torch.from_numpy(weight) * rows["f"]).square().sum())
    batches = [pe.Batch({"f": torch.tensor([0])})] * 3

    def last_loss(run, lr):
        state = pe.TrainState(pe.with_hyper(one_table([1.0]), lr=lr))
        for weight[0] in (0.5, 2.0):
            state, losses = run(step, state, batches)
        return losses[-1]

    def with_copies(step, state, batches):
        fixed = torch.tensor(weight)
        return looped(pe.make_step(lambda _, rows, __: (fixed * rows["f"]).square().sum()), state, batches)

    slopes = [grad(last_loss, 1)(run, torch.tensor(0.05)) for run in (pe.scan, with_copies)]
    assert_close(*slopes)
