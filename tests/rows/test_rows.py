"""After `resize`, `rebuild` and `with_rows`, a state trains as if it had always had its new shape."""

import numpy as np
import pytest
import torch

import pure_embed as pe
from conftest import exhaustive_when
from helpers import address, assert_close, assert_same, by_key, copied, descend, keyed, one_table, optimizer

FEATURES = {"f": pe.Feature("t"), "g": pe.Feature("u")}


def trained(tables, chosen, device="cpu", features=FEATURES, steps=3):
    emb = pe.with_hyper(pe.init(tables, features, chosen, seed=7, device=device), lr=0.3)
    for step in range(steps):
        emb = descend(emb, dict.fromkeys("fg", torch.tensor([step, 4, 4], device=device)))
    return emb


def two(rows, dim=3, **options):
    return {"t": pe.Table(rows, dim, init_scale=0.2, **options), "u": pe.Table(6, 3)}


@pytest.mark.parametrize(("before", "after"), [(6, 11), (11, 6), (6, 6)])
@pytest.mark.parametrize(
    "options", [{}, {"padding_id": 8, "track": True}, {"keyed": True}, {"dtype": torch.bfloat16}], ids=str
)
@pytest.mark.parametrize("label", ["adagrad", "rowwise-global"])
@exhaustive_when(lambda case: case.label == "rowwise-global" or "dtype" in case.options)
def test_a_resized_state_is_the_one_that_always_had_that_size(real_device, label, options, before, after):
    emb, want = (trained(two(rows, **options), optimizer(label), real_device) for rows in (before, after))
    start = copied(emb)
    assert_same(pe.resize(emb, {"t": after}), want)
    assert_same(emb, start)


def test_what_new_rows_start_from_lasts_through_checkpoints_stacks_and_train_states(tmp_path):
    members = [[pe.with_hyper(trained(two(rows), optimizer("adagrad")), lr=lr) for lr in (1, 2)] for rows in (6, 9)]
    small, large = (pe.TrainState(pe.stack(each), extra=torch.ones(2)) for each in members)
    pe.save(small, tmp_path / "run")
    assert_same(pe.resize(pe.load(tmp_path / "run"), {"t": 9}), large)


@pytest.mark.parametrize("serve", [pe.freeze, lambda emb: pe.quantize(emb, 8)], ids=["frozen", "quantized"])
def test_a_served_state_can_be_resized(serve):
    small, large = (serve(trained(two(rows), pe.sgd())) for rows in (6, 9))
    assert_same(pe.resize(small, {"t": 9}).stored("t"), large.stored("t"))


def test_an_evicting_table_shrinks_to_its_latest_keys():
    emb = trained(two(9, keyed=True, when_full="evict"), pe.sgd())
    small = pe.resize(emb, {"t": 2})
    assert_same(by_key(small), {key: by_key(emb)[key] for key in (2, 4)})
    assert small.key_counts("t")["evicted"] == 2


def test_tables_and_features_can_be_added_dropped_and_reordered():
    tables, features = {"new": pe.Table(5, 3)} | two(6), {"h": pe.Feature("new", pooling="max")} | FEATURES
    without, with_new = trained(two(6), optimizer("adam")), trained(tables, optimizer("adam"), features=features)
    assert_same(pe.rebuild(without, tables=tables, features=features), with_new)
    assert_same(pe.rebuild(with_new, tables=without.tables, features=FEATURES), without)


@pytest.mark.parametrize(
    ("before", "after"), [({}, {"keyed": True}), ({"keyed": True}, {})], ids=["to keyed", "to plain"]
)
def test_a_table_can_become_keyed_or_plain(before, after):
    emb, ids = trained(two(6, **before), optimizer("adagrad")), {"f": torch.arange(6)}
    changed = pe.rebuild(emb, tables=two(6, **after))
    assert_same(*(pe.lookup(descend(each, ids), ids) for each in (changed, emb)))


def test_a_wider_table_keeps_its_columns_and_starts_the_others_as_init_would():
    emb, fresh = trained(two(6), optimizer("adagrad")), trained(two(6, dim=5), optimizer("adagrad"), steps=0)
    wide = pe.rebuild(emb, tables=emb.tables | {"t": pe.Table(6, 5, dtype=torch.float64)})
    assert_close(wide.table("t"), torch.cat([emb.table("t"), fresh.table("t")[:, 3:]], 1), 1e-7)
    assert_close(wide.slots("t")["accumulator"], torch.cat([emb.slots("t")["accumulator"], torch.full((6, 2), 0.2)], 1))


def test_slots_stay_with_their_rule_and_decay_that_is_due_is_not_lost():
    emb, ids = trained(two(6), optimizer("rowwise-global"), steps=5), {"f": torch.arange(6)}
    same_rule = pe.rebuild(pe.with_hyper(emb, frozen={"u": True}), optimizer=optimizer("rowwise-global", lr=0.7))
    assert_same(same_rule.slots("t"), emb.slots("t"))
    assert (same_rule.hyper("t")["lr"], same_rule.frozen("u"), same_rule.step) == (0.7, True, 5)
    other = pe.rebuild(emb, optimizer=pe.adagrad(initial_accumulator=2))
    assert_same(pe.lookup(other, ids), pe.lookup(emb, ids), 1e-7)
    assert_close(other.slots("t")["accumulator"], torch.full((6, 3), 2))


def test_with_rows_writes_in_place_and_leaves_the_old_state(real_device):
    emb = trained(two(6), optimizer("adagrad"), real_device)
    before, place = copied(emb), address(emb)
    later = pe.with_rows(emb, "u", np.array([5, 0]), np.ones((2, 3)), slots={"accumulator": torch.full((2, 3), 9)})
    assert (address(later), later.step) == (place, 3)
    assert_same(later.table("u"), before.table("u").index_fill(0, torch.tensor([0, 5], device=real_device), 1))
    assert_close(later.slots("u")["accumulator"][[0, 5]], torch.full((2, 3), 9))
    assert_same(later.table("t"), before.table("t"))
    assert_same(emb, before)


SERVE = {"training": lambda emb: emb, "frozen": pe.freeze, "8 bits": lambda emb: pe.quantize(emb, 8)}


@pytest.mark.parametrize("how", SERVE)
@pytest.mark.parametrize("options", [{}, {"keyed": True, "admit": 0, "frozen": True}], ids=["plain", "keyed"])
def test_rows_that_were_set_are_what_a_lookup_sees(real_device, options, how):
    emb = SERVE[how](trained(two(6, **options), optimizer("rowwise-global"), real_device, steps=5))
    ids = torch.tensor([1, 0] + [-(2**60), 7, 8, 9, 10] * bool(options), device=real_device)
    weights = torch.randn(len(ids), 3)
    assert_close(pe.lookup(pe.with_rows(emb, "t", ids, weights), {"f": ids})["f"], weights, 1e-2)


ONE = torch.ones(1, 1)
BAD = {
    "no table": (lambda: pe.resize(one_table([1]), {"x": 2}), ValueError, "no table 'x'"),
    "negative size": (lambda: pe.resize(one_table([1]), {"t": -1}), ValueError, "rows"),
    "huge size": (lambda: pe.resize(one_table(torch.ones(1, 8192)), {"t": 2**31}), MemoryError, "too large"),
    "lost keys": (lambda: pe.resize(trained(two(9, keyed=True), pe.sgd()), {"t": 2}), ValueError, "'t' has 4 keys"),
    "key outside": (lambda: pe.rebuild(trained(two(9, keyed=True), pe.sgd()), tables=two(3)), ValueError, "the key 4"),
    "feature left": (lambda: pe.rebuild(one_table([1]), tables={"u": pe.Table(1, 1)}), ValueError, "for feature 'f'"),
    "no optimizer": (
        lambda: pe.rebuild(trained(two(6, optimizer=pe.adam()), pe.sgd()), tables=two(6) | {"v": pe.Table(1, 1)}),
        ValueError,
        "'v' needs an optimizer",
    ),
    "frozen": (lambda: pe.rebuild(pe.freeze(one_table([1]))), ValueError, "is frozen"),
    "repeated id": (lambda: pe.with_rows(keyed(1), "t", torch.tensor([3, 3]), torch.ones(2, 4)), ValueError, "id 3 is"),
    "id outside": (lambda: pe.with_rows(one_table([1]), "t", torch.tensor([1]), ONE), IndexError, "id 1 is outside"),
    "shape": (lambda: pe.with_rows(keyed(1), "t", torch.tensor([0]), ONE), ValueError, r"shape \[1, 4\]"),
    "slot": (
        lambda: pe.with_rows(one_table([1]), "t", torch.tensor([0]), ONE, slots={"m": ONE}),
        ValueError,
        "no slot",
    ),
    "transform": (
        lambda: torch.func.grad(lambda w: pe.with_rows(one_table([1]), "t", torch.tensor([0]), w))(ONE),
        ValueError,
        "between steps",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_named(case):
    call, kind, message = BAD[case]
    with pytest.raises(kind, match=message):
        call()


SURGERIES = {
    "resize": lambda emb: pe.resize(emb, {"t": 32}),
    "rebuild": lambda emb: pe.rebuild(emb, optimizer=pe.sgd(0.2)),
    "with_rows": lambda emb: pe.with_rows(emb, "t", torch.tensor([99]), torch.ones(1, 2)),
    "without_keys": lambda emb: pe.without_keys(emb, "t", torch.tensor([99])),
}


@pytest.mark.parametrize("name", SURGERIES)
def test_no_surgery_cuts_a_derivative_in_silence(name):
    emb = pe.init({"t": pe.Table(4, 2, keyed=True)}, {"f": pe.Feature("t")}, pe.sgd())
    ids = {"f": torch.tensor([5])}
    emb = pe.update(emb, ids, {"f": torch.ones(1, 2, requires_grad=True)})
    with pytest.raises(ValueError, match=f"cannot pass through.*{name}"):
        SURGERIES[name](emb)
    with torch.no_grad():
        assert_same(pe.lookup(SURGERIES[name](emb), ids), pe.lookup(emb, ids))


@pytest.mark.parametrize(
    "write",
    [lambda emb, new: pe.with_weights(emb, {"t": new}), lambda emb, new: pe.with_rows(emb, "t", torch.arange(2), new)],
    ids=["with_weights", "with_rows"],
)
def test_new_rows_owe_none_of_the_decay_of_the_old_ones(write):
    emb = pe.init(
        {"t": pe.Table(2, 2)}, {"f": pe.Feature("t")}, pe.rowwise_adagrad(0.1, weight_decay=0.1, decay="global")
    )
    for row in [0] + [1] * 50:
        emb = pe.update(emb, {"f": torch.tensor([row])}, {"f": torch.ones(1, 2)})
    assert pe.lookup(write(emb, torch.ones(2, 2)), {"f": torch.arange(2)})["f"].tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("serve", [copied, pe.freeze])
def test_a_slow_average_of_half_precision_moves(dtype, serve):
    start, end = (serve(one_table(torch.full((4096, 8), value), dtype=dtype)) for value in (1.0, 1.5))
    weight = torch.finfo(dtype).eps / 2  # This moves a weight by a quarter of the gap to the next number.
    moved = pe.lerp(start, end, weight).table("t").double().mean() - 1
    assert moved.item() == pytest.approx(weight / 2, rel=0.05)


@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3)], ids=str)
@pytest.mark.parametrize("convert", [torch.Tensor.long, torch.Tensor.int, torch.Tensor.numpy])
def test_restrict_keeps_the_shape_of_ids(shape, convert):
    ids = torch.tensor([7, 0, 3]).view(shape)
    _, (batch,), _ = pe.restrict(one_table(torch.ones(9), padding_id=0), [{"f": convert(ids)}])
    assert batch["f"].tolist() == torch.tensor([2, 0, 1]).view(shape).tolist()


def test_the_decay_that_is_due_can_be_kept_when_decay_stops():
    emb = one_table(torch.ones(2), pe.rowwise_adagrad(0.1, decay="global", weight_decay=0.9))
    ids = {"f": torch.tensor([0])}
    for row in (0, 0, 1, 1, 1):
        emb = descend(emb, {"f": torch.tensor([row])})
    stopped = pe.with_hyper(pe.with_weights(emb, {"t": pe.freeze(emb).table("t")}), weight_decay=0)
    assert pe.lookup(emb, ids)["f"] < emb.table("t")[0]
    assert_close(pe.lookup(stopped, ids)["f"], pe.lookup(emb, ids)["f"])
