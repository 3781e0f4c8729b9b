"""Numbers are right where float32 would round a factor to 1. The oracle is float64 maths."""

import pytest
import torch

import pure_embed as pe
from helpers import assert_close, one_table, tree_map

ROW = torch.tensor([0])


def at_step(emb, step):
    """As after so many updates of other rows."""
    return tree_map(
        lambda leaf: leaf + step * (torch.arange(len(leaf)) == 0).to(leaf) if leaf is emb._counters else leaf, emb
    )


def touched(emb, grad=0.0):
    return pe.update(emb, {"f": ROW.to(emb.device)}, {"f": torch.full((1, 1), float(grad), device=emb.device)})


@pytest.mark.parametrize(("decay", "missed"), [(1e-6, 5000), (1e-5, 5000), (1e-7, 10**6), (100, 3), (150, 2), (100, 0)])
def test_global_decay_over_many_missed_steps(device, decay, missed):
    first = touched(one_table([1], pe.rowwise_adagrad(0.01, weight_decay=0, decay="global"), device))
    later = at_step(pe.with_hyper(first, weight_decay=decay), missed)
    want = (1 - 0.01 * decay) ** missed
    assert_close(pe.lookup(later, {"f": ROW.to(device)})["f"], [[want]], 1e-7)
    assert_close(pe.quantize(later, 32).table("t"), [[want]], 1e-7)


@pytest.mark.parametrize("start", [2**24 - 2, 2**26 + 1, 2**31 + 5])
def test_global_decay_is_the_same_late_in_a_run(device, start):
    emb = one_table([1], pe.rowwise_adagrad(0.5, weight_decay=1, decay="global"), device)
    later = at_step(touched(at_step(emb, start)), 3)
    assert_close(pe.lookup(later, {"f": ROW.to(device)})["f"], [[0.5**4]])


@pytest.mark.parametrize(
    ("chosen", "grad", "want"),
    [(pe.cowclip_adagrad(0.1), 1, 1.9), (pe.counter_adagrad(0.1, weight_decay=0.5), 0, 1.9)],
    ids=["cowclip moves", "counter shrinks"],
)
def test_defaults_do_what_their_names_say(chosen, grad, want):
    assert_close(touched(one_table([2], chosen), grad).table("t"), [[want]])


def test_adagradw_decay_over_many_missed_steps(device):
    first = touched(one_table([1], pe.counter_adagrad(0.01, weight_decay=1e-6, decay="adagradw"), device))
    assert_close(touched(at_step(first, 5000)).table("t"), [[(1 - 1e-8) ** 5002]], 1e-7)


def test_a_users_power_of_a_hyperparameter_keeps_its_digits(device):
    def rule(rows, grad, slots, hyper):
        return rows * hyper["lr"] ** grad, {}

    for base, exponent in ((1 - 1e-9, 1e5), (-2, 3), (-2, 2), (0, 0), (0, 2)):
        got = touched(one_table([1], pe.row_optimizer(rule, base), device), exponent).table("t")
        assert_close(got, [[base**exponent]], 2e-7)


@pytest.mark.parametrize(
    "chosen",
    [pe.rowwise_adagrad(0.01, weight_decay=1e-6), pe.cowclip_adagrad(0.01, weight_decay=1e-6, lower_bound=9)],
    ids=["rowwise", "cowclip"],
)
def test_a_decay_below_the_last_bit_still_shrinks_rows_on_average(chosen):
    rows, grads = torch.rand(20_000, 16) + 1, {"f": torch.randn(20_000, 16)}
    shrunk, plain = (
        pe.update(pe.with_hyper(one_table(rows, chosen), weight_decay=decay), {"f": torch.arange(20_000)}, grads)
        for decay in (1e-6, 0)
    )
    lost = (plain.table("t").double() - shrunk.table("t").double()).sum() / rows.sum()
    assert float(lost) == pytest.approx(1e-8, rel=0.05)


def test_adams_average_fades_at_its_own_rate_near_beta_1():
    state = pe.dense.update(pe.dense.init(torch.zeros(20_000), pe.adam(betas=(0.9, 1 - 1e-7))), torch.rand(20_000) + 1)
    before, after = (
        each.slots["second_moment"].double() for each in (state, pe.dense.update(state, torch.zeros(20_000)))
    )
    assert float(1 - (after / before).mean()) == pytest.approx(1e-7, rel=0.1)


def test_ftrl_counts_a_small_gradient_beside_a_large_accumulator():
    rows = torch.full((1, 1), 1000.0)
    later = touched(one_table(rows, pe.ftrl(0.01, initial_accumulator=1e8)), 1.0)
    assert_close(later.slots("t")["linear"], [[1 - ((1e8 + 1) ** 0.5 - 1e4) / 0.01 * 1000]], 1e-5)


def subtracting(times):
    def rule(rows, grad, slots, hyper):
        for _ in range(times):
            rows = rows - grad
        return rows, {}

    return rule


@pytest.mark.parametrize("times", [600, 10**9])
def test_a_rule_past_the_limit_gets_the_limits_error(times):
    with pytest.raises(ValueError, match="at most 500 operations"):
        pe.row_optimizer(subtracting(times))


def test_a_rule_just_under_the_limit_runs():
    assert_close(touched(one_table([1], pe.row_optimizer(subtracting(495))), 1.0).table("t"), [[-494]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_slow_running_average_moves(dtype):
    def state_at(value):
        weights = torch.full((512, 8), value, dtype=dtype)
        emb = pe.init({"t": pe.Table(512, 8, dtype=dtype)}, {"f": pe.Feature("t")}, pe.sgd(), weights={"t": weights})
        return pe.TrainState(emb, pe.dense.init(weights, pe.sgd()))

    average, state, step = state_at(1.0), state_at(1.25), pe.make_step(lambda w, rows, _: 0 * (rows["f"] * w).sum())
    for _ in range(200):
        state, _ = step(state, pe.Batch({"f": [0]}))
        average = pe.lerp(average, state, 0.001)
    means = [float(each.float().mean()) for each in (average.embeddings.table("t"), average.dense.params)]
    assert means == pytest.approx([1.25 - 0.25 * 0.999**200] * 2, abs=0.002)
