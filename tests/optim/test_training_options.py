"""Schedules, frozen tables, users' rules, half precision and the policy for bad ids."""

import math

import pytest
import torch

import oracle
import pure_embed as pe
from conftest import exhaustive_when
from helpers import (
    address,
    assert_close,
    assert_same,
    descend,
    graph_count,
    one_table,
    optimizer,
    random_bags,
    random_like,
)
from pure_embed import schedules

SCHEDULES = {
    "constant": (schedules.constant(), [1] * 6),
    "warm-up": (schedules.linear_warmup(4), [0.25, 0.5, 0.75, 1, 1, 1]),
    "polynomial": (schedules.polynomial(4, power=2, final=0.2), [1, 0.65, 0.4, 0.25, 0.2, 0.2]),
    "cosine": (schedules.cosine(5, warmup=2), [0.5, 1, 1, 0.75, 0.25, 0]),
    "inverse root": (schedules.inverse_sqrt(2), [0.5, *(math.sqrt(2 / t) for t in range(2, 7))]),
    "own": (lambda step: 0.5 ** (step // 2), [1, 1, 0.5, 0.5, 0.25, 0.25]),
}


@pytest.mark.parametrize(
    ("name", "wrap"), [*((name, lambda f: f) for name in SCHEDULES), ("cosine", pe.jit), ("own", pe.jit)]
)
def test_a_schedule_multiplies_the_rate_and_never_recompiles(real_device, name, wrap):
    schedule, factors = SCHEDULES[name]
    chosen = pe.sgd(2, schedule=schedule)
    state = pe.TrainState(
        one_table([0], chosen, real_device), pe.dense.init(torch.zeros((), device=real_device), chosen)
    )
    step, before = wrap(pe.make_step(lambda p, rows, _: rows["f"].sum() + p)), graph_count()
    for count in range(1, 7):
        state, _ = step(state, pe.Batch({"f": torch.tensor([0], device=real_device)}))
        assert_close(
            torch.stack([state.embeddings.table("t")[0, 0], state.dense.params]), [-2 * sum(factors[:count])] * 2
        )
    assert graph_count() - before <= 1


def test_each_table_has_its_own_optimizer_and_rate(device):
    labels = {"a": ("adam", 0.1), "b": ("rowwise", 0.2), "c": ("adam", 0.3)}
    tables = {name: pe.Table(9, 5, optimizer=optimizer(label, lr=lr)) for name, (label, lr) in labels.items()}
    emb = pe.init(tables, {name: pe.Feature(name) for name in tables}, device=device)
    model = oracle.Model(emb, {name: optimizer(label, oracle, lr) for name, (label, lr) in labels.items()})
    for _ in range(3):
        ids = {name: random_bags(9, bags, device=device) for name, bags in zip(tables, (2, 7, 4), strict=True)}
        model.update(ids, grads := random_like(pe.lookup(emb, ids)))
        emb = pe.update(emb, ids, grads)
    for name, want in model.tables.items():
        assert_close(emb.table(name), want)


def test_tables_freeze_and_thaw(device):
    tables, ones = {"a": pe.Table(1, 1, frozen=True), "b": pe.Table(1, 1)}, torch.ones(1, 1, device=device)
    emb = pe.init(
        tables, {n: pe.Feature(n) for n in "ab"}, pe.sgd(0.5), device=device, weights=dict.fromkeys("ab", ones)
    )
    ids = dict.fromkeys("ab", torch.tensor([0], device=device))
    first = descend(emb, ids)
    second = descend(pe.with_hyper(first, frozen={"a": False, "b": True}), ids)
    assert [state.table(name).item() for state in (first, second) for name in "ab"] == [1, 0.5, 0.5, 0.5]
    assert [bool(state.frozen("a")) for state in (first, second)] == [True, False]


def test_a_frozen_table_is_not_sorted_or_logged():
    emb = one_table(torch.rand(99, 5), frozen=True)
    descend(emb, {"f": torch.arange(99)})
    assert emb._buffers[0].record.logs[0].capacity == 0


def test_global_decay_equals_decaying_every_row_every_step(device):
    lazy, eager = (
        one_table(torch.ones(8, 5), pe.rowwise_adagrad(0.1, weight_decay=0.7, decay=decay), device)
        for decay in ("global", "decoupled")
    )
    every_row = {"f": torch.arange(8, device=device)}
    # Decay starts with a row's first update, so the first step touches them all.
    for ids in [every_row["f"], *(torch.randperm(8)[:2].to(device) for _ in range(10))]:
        grad = torch.randn(len(ids), 5).to(device)
        lazy = pe.update(lazy, {"f": ids}, {"f": grad})
        eager = pe.update(eager, every_row, {"f": grad.new_zeros(8, 5).index_add(0, ids, grad)})
        assert_close(pe.lookup(lazy, every_row)["f"], eager.table("t"))


def my_adagrad(rows, grad, slots, hyper):
    total = slots["total"] + grad.square().mean(dim=-1, keepdim=True)
    return rows - hyper["lr"] / (total.sqrt() + hyper["eps"]) * grad, {"total": total}


def test_a_users_rule_is_fused_and_copies_nothing(kernel_device):
    weights, ids = torch.rand(9, 5), {"f": random_bags(9, 6, device=kernel_device)}
    mine = one_table(weights, pe.row_optimizer(my_adagrad, 0.1, row_slots=["total"], eps=1e-8), kernel_device)
    start, later = address(mine), pe.jit(descend)(mine, ids)
    assert address(later) == start
    assert_close(later.table("t"), descend(one_table(weights, pe.rowwise_adagrad(0.1), kernel_device), ids).table("t"))


def every_operation(w, g, slots, hyper):
    keep = {"dim": -1, "keepdim": True}
    a = torch.lerp(slots["m"], g, 0.3).sign() * torch.tanh(w) + g.sigmoid() / (1 + w.abs()).log().exp() - g.relu()
    b = torch.where((w > 0.5) & ~(g <= 0) | (w == g), w.amax(**keep), g.amin(**keep)) + (w * 3).floor() + (-w) ** 3
    c = (
        torch.linalg.vector_norm(g, ord=1, **keep)
        + (w + 2).rsqrt().sum(**keep)
        + 2 ** hyper["step"]
        + torch.ones_like(w)
    )
    return w - hyper["lr"] * (a + b.clamp(-0.5, 2) + c.reciprocal() + torch.maximum(w, g)), {"m": a}


def test_a_users_rule_computes_what_plain_torch_does(device):
    weights, grad = torch.rand(9, 5), torch.randn(9, 5)
    emb = one_table(weights, pe.row_optimizer(every_operation, 0.1, slots=["m"]), device)
    later = pe.update(emb, {"f": torch.arange(9, device=device)}, {"f": grad.to(device)})
    want, slots = every_operation(weights, grad, {"m": torch.zeros(9, 5)}, {"lr": 0.1, "step": torch.tensor(1.0)})
    assert_close(later.table("t"), want)
    assert_close(later.slots("t")["m"], slots["m"])


def with_switches(w, g, slots, hyper):
    size = g.square().sum(-1, keepdim=True)
    inner = torch.where(hyper["step"] > 1, (w * size.sqrt()).amax(-1, keepdim=True), slots["r"] + 2)
    factor = torch.where(hyper["switch"] > 0, inner * size.sqrt(), slots["r"] - 1)
    return w - factor * g * size.sqrt(), {"r": factor}


@pytest.mark.parametrize("switch", [0.0, 1.0])
def test_a_choice_that_is_the_same_for_a_whole_table_computes_what_plain_torch_does(switch, device):
    weights, grad, slots = torch.rand(9, 5), torch.rand(9, 5), {"r": torch.zeros(9, 1)}
    emb = one_table(weights, pe.row_optimizer(with_switches, row_slots=["r"], switch=switch), device)
    for step in (1.0, 2.0):
        emb = pe.update(emb, {"f": torch.arange(9, device=device)}, {"f": grad.to(device)})
        hyper = {"switch": torch.tensor(switch), "step": torch.tensor(step)}
        weights, slots = with_switches(weights, grad, slots, hyper)
    assert_close(emb.table("t"), weights)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda w, g, s, h: (w.cumsum(-1), s), "cannot use 'cumsum'"),
        (lambda w, g, s, h: (w - g.mean(), s), "within a row only"),
        (lambda w, g, s, h: (w if g > 0 else g, s), "cannot branch"),
        (lambda w, g, s, h: (w - h["rate"], s), "no hyperparameter 'rate'"),
        (lambda w, g, s, h: (w, {}), r"has slots \['r'\] but returned \[\]"),
        (lambda w, g, s, h: (w, {"r": g}), "a value for each element"),
        (lambda w, g, s, h: w, "must return the new rows and a dict"),
        (lambda w, g, s, h: (w * torch.ones(5), s), "Pass the value as a hyperparameter"),
    ],
)
def test_a_rule_that_cannot_be_fused_is_refused_at_once(rule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pe.row_optimizer(rule, row_slots=["r"])


HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def nudged(dtype, device, start, change, steps=1, rows=64, **options):
    emb, ids = one_table(torch.full((rows, 64), start), pe.sgd(1), device, dtype=dtype, **options), torch.arange(rows)
    for _ in range(steps):
        emb = pe.update(emb, {"f": ids.to(device)}, {"f": torch.full((rows, 64), -change, device=device)})
    return emb.table("t").double()


@HALVES
@pytest.mark.parametrize(("start", "share"), [(1.0, 0.25), (-1.5, 0.9)])
@exhaustive_when(lambda case: case.device != "reference" and case.dtype == torch.float16)
def test_stochastic_rounding_is_unbiased(device, dtype, start, share):
    spacing = torch.finfo(dtype).eps
    moved = (nudged(dtype, device, start, share * spacing) - start) / spacing
    assert moved.unique().tolist() == [0, 1]
    assert_close(moved.mean(), share, 0.02)


@HALVES
@exhaustive_when(lambda case: case.device != "reference" and case.dtype == torch.float16)
def test_small_updates_add_up_where_rounding_to_nearest_stalls(device, dtype):
    change = torch.finfo(dtype).eps / 8
    assert_close((nudged(dtype, device, 1.0, change, 12, 8) - 1).mean() / change, 12, 0.1)
    assert (nudged(dtype, device, 1.0, change, 3, 8, stochastic_rounding=False) == 1).all()


@HALVES
def test_rounding_noise_is_the_same_on_every_back_end(kernel_device, dtype, switch_to):
    got = nudged(dtype, kernel_device, 1.0, 2.0**-12, 3, 8)
    switch_to("reference")
    assert_close(got, nudged(dtype, "cpu", 1.0, 2.0**-12, 3, 8), 0)


@HALVES
def test_half_tables_have_float32_slots_and_a_chosen_output(dtype):
    emb, ids = one_table([[1, 2, 3, 4, 5]], optimizer("rowwise"), dtype=dtype), {"f": torch.tensor([0])}
    assert (emb.slots("t")["accumulator"].dtype, pe.lookup(emb, ids)["f"].dtype) == (torch.float32, torch.float32)
    rows = pe.lookup(emb, ids, dtype=dtype)
    assert rows["f"].dtype == dtype
    assert_same(pe.update(emb, ids, rows), descend(emb, ids))


def test_bad_ids_can_be_skipped_and_counted(device):
    emb = one_table([2, 4], None, device, "mean", bad_ids="skip")
    ids = {"f": torch.tensor([[0, 7, 1, -1], [9, 9, 9, 9]], device=device)}
    assert_close(pe.lookup(emb, ids)["f"], [[3], [0]])
    later = descend(descend(emb, ids), ids)
    pe.check(later)
    assert (later.skipped_ids("f"), emb.skipped_ids("f")) == (12, 0)
    assert_close(later.table("t"), [[-0.25], [1.75]])
