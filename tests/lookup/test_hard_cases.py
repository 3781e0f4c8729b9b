"""Inputs that broke other libraries, each with the right answer, on every back end."""

import pytest
import torch
from torch.func import grad, vmap

import pure_embed as pe
from conftest import exhaustive_when
from helpers import MODES, assert_close, column, descend, jagged, leaves, one_table, ones_like
from pure_embed_kernels.operators import call_sites

T = [2.0, 3.0, 7.0, 20.0]


def step_on_sum(emb, ids, **options):
    return pe.update(emb, ids, ones_like(pe.lookup(emb, ids)), **options)


def gradient_of_sum(emb, ids):
    return emb.table("t").clone() - step_on_sum(emb, ids).table("t")


@pytest.mark.parametrize(
    ("pooling", "pooled", "gradient"),
    [("sum", [2, 10], [1, 1, 1, 0]), ("mean", [2, 5], [1, 0.5, 0.5, 0]), ("max", [2, 7], [1, 0, 1, 0])],
)
def test_values_past_the_last_offset_are_padding(device, pooling, pooled, gradient):
    emb, ids = one_table(T, device=device, pooling=pooling), {"f": jagged([0, 2, 1, 3, 3], [0, 1, 3], device=device)}
    assert_close(pe.lookup(emb, ids)["f"], column(pooled))
    assert_close(gradient_of_sum(emb, ids), column(gradient))


def test_empty_bags_under_mean(device):
    emb, ids = one_table(T, device=device, pooling="mean"), {"f": jagged([1, 2], [0, 0, 2, 2], device=device)}
    assert_close(pe.lookup(emb, ids)["f"], column([0, 5, 0]))
    assert_close(gradient_of_sum(emb, ids), column([0, 0.5, 0.5, 0]))


@pytest.mark.parametrize("pooling", ["sum", "max", None])
@pytest.mark.parametrize("offsets", [[0, 6, 1, 3], [0, 3, 1, 4], [1, 2, 4], [0, 2, 9], [0, -(2**62), 2**62]], ids=str)
@pytest.mark.parametrize("count", [3, 4])
def test_bad_offsets_raise(device, offsets, count, pooling):
    emb = one_table(T, device=device, pooling=pooling)
    with pytest.raises(ValueError, match=r"Feature 'f' ha. bad offsets"):
        pe.check(step_on_sum(emb, {"f": jagged([0, 1, 2, 3][:count], offsets, device=device)}))
    assert_close(emb.table("t"), column(T))


def test_weights_of_length_zero_raise(device):
    with pytest.raises(ValueError, match=r"'f' has 3 ids, but weights of shape \[0\]"):
        pe.lookup(one_table(T, device=device), {"f": jagged([0, 1, 2], [0, 3], [], device)})


def test_float_ids_raise(device):
    with pytest.raises(TypeError, match="ids of feature 'f' must be an int32 or int64"):
        pe.lookup(one_table(T, device=device), {"f": torch.tensor([1.0], device=device)})


@pytest.mark.parametrize("mode", MODES)
def test_ids_out_of_range_raise(kernel_device, mode):
    emb, step = one_table(T, device=kernel_device), MODES[mode](step_on_sum)
    for bad in (4, -1, -5, 2**32, -(2**63)):
        ids = torch.tensor([1, bad], device=kernel_device)
        with pytest.raises(IndexError, match=rf"Feature 'f' has id {bad}, outside the range \[0, 4\) of table 't'"):
            pe.check(step(emb, {"f": ids}))
        assert ids.tolist() == [1, bad]
        assert_close(emb.table("t"), column(T))


@pytest.mark.parametrize("dim", [1, 3])
def test_a_table_of_no_rows_leaves_the_next_alone(device, dim):
    tables, features = {"none": pe.Table(0, dim), "t": pe.Table(4, 3)}, {"e": pe.Feature("none"), "f": pe.Feature("t")}
    emb = pe.init(tables, features, pe.sgd(1), device=device, weights={"t": torch.zeros(4, 3)})
    ids = {"e": jagged([], [0, 0, 0], device=device), "f": torch.tensor([0, 3], device=device)}
    assert_close(pe.lookup(emb, ids)["e"], torch.zeros(2, dim))
    assert_close(gradient_of_sum(emb, ids), [[1] * 3, [0] * 3, [0] * 3, [1] * 3])


@pytest.mark.parametrize(
    "ids", [torch.zeros(0, dtype=torch.int64), torch.zeros(0, 3, dtype=torch.int64)], ids=["1d", "2d"]
)
def test_a_batch_of_none(device, ids):
    emb = one_table(T, device=device)
    assert pe.lookup(emb, {"f": ids.to(device)})["f"].shape == (0, 1)
    assert_close(gradient_of_sum(emb, {"f": ids.to(device)}), column([0] * 4))


def sums_of_copies(copies, device):
    emb, ids = one_table([0.2], device=device), {"f": torch.zeros(1, copies, dtype=torch.int64, device=device)}
    later = pe.update(emb, ids, {"f": torch.full((1, 1), 0.1, device=device)})
    return torch.cat([pe.lookup(emb, ids)["f"], 0.2 - later.table("t")])


def test_a_million_copies_of_one_id_do_not_drift(real_device):
    assert_close(sums_of_copies(10**6, real_device), [[200_000], [100_000]], 1e-4)


@exhaustive_when(lambda case: case.device == "triton")
def test_as_many_copies_as_the_interpreter_can_bear_do_not_drift(device):
    assert_close(sums_of_copies(50_000, device), [[10_000], [5_000]], 2e-5)


def test_features_on_tables_a_b_a_make_one_step(device):
    tables, features = dict.fromkeys("AB", pe.Table(1, 1)), dict(zip("xyz", map(pe.Feature, "ABA"), strict=True))
    emb = pe.init(tables, features, pe.adagrad(0.1), device=device, weights=dict.fromkeys("AB", torch.ones(1, 1)))
    later = step_on_sum(emb, dict.fromkeys("xyz", torch.tensor([0], device=device)))
    assert_close(later.table("A"), [[0.9]])
    assert_close(later.slots("A")["accumulator"], [[4]])


def gradient(emb, *values):
    ids = {"f": torch.zeros(len(values), dtype=torch.int64, device=emb.device)}
    return pe.sparse.gradient(emb, ids, {"f": torch.tensor(values, device=emb.device).unsqueeze(-1)})


def test_two_losses_make_one_step(device):
    emb = one_table([2], pe.adagrad(0.5), device)
    later = pe.sparse.update(emb, gradient(emb, 1.0) + gradient(emb, 3.0))
    assert_close(later.table("t"), [[1.5]])
    assert_close(later.slots("t")["accumulator"], [[16]])


def test_scaling_by_frequency(device):
    emb = one_table(T, device=device, scale_grad_by_freq=True)
    assert_close(gradient_of_sum(emb, {"f": jagged([0, 0, 2, 0, 3], [0, 3, 5], device=device)}), column([1, 0, 1, 1]))


@pytest.mark.parametrize("order", [("product", "lookup"), ("lookup", "product")], ids=str)
def test_max_norm_does_not_write_to_the_table(device, order):
    emb, x = one_table([[3, 4], [6, 8]], device=device, max_norm=2.5), torch.ones(2, device=device, requires_grad=True)
    uses = {"product": lambda: emb.table("t") @ x, "lookup": lambda: pe.lookup(emb, {"f": x.new_zeros(1).long()})["f"]}
    results = {name: uses[name]() for name in order}
    (results["product"].sum() + results["lookup"].sum()).backward()
    assert_close(results["product"], [7, 14])
    assert_close(results["lookup"], [[1.5, 2]])
    assert_close(x.grad, [9, 12])
    assert_close(emb.table("t"), [[3, 4], [6, 8]], 0)


def test_a_new_rate_between_lookup_and_backward(device):
    rate = torch.tensor(1.0)
    emb, ids = pe.with_hyper(one_table(T, device=device), lr=rate), {"f": torch.tensor([1], device=device)}
    row = pe.lookup(emb, ids)["f"].requires_grad_()
    loss = (row.square() * emb.hyper("t")["lr"]).sum()
    slower = pe.with_hyper(emb, lr=rate.mul_(0.5))
    rate.zero_()
    loss.backward()
    assert_close(pe.update(slower, ids, {"f": row.grad}).table("t"), column([2, 0, 7, 20]))
    assert_close(pe.update(emb, ids, {"f": row.grad}).table("t"), column([2, -3, 7, 20]))


def test_vmap_over_tables_is_one_kernel_call(kernel_device, monkeypatch):
    calls = []
    monkeypatch.setattr(call_sites, "lookup", lambda *args, real=call_sites.lookup: calls.append(1) or real(*args))
    stacked = pe.stack([one_table([scale * x for x in T], device=kernel_device) for scale in (1, 10)])
    pooled = vmap(pe.lookup, in_dims=(0, None))(stacked, {"f": torch.tensor([[1, 2]], device=kernel_device)})
    assert_close(pooled["f"], [[[10]], [[100]]])
    assert len(calls) == 1


def loss_after(steps, emb, ids, target=0):
    def final(lr):
        state = pe.with_hyper(emb, lr=lr)
        for _ in range(steps):
            state = pe.update(state, ids, {"f": pe.lookup(state, ids)["f"] - target})
        return (pe.lookup(state, ids)["f"] - target).square().sum() / 2

    return final


@pytest.mark.parametrize("mode", MODES)
@exhaustive_when(lambda case: case.mode != "eager")
def test_a_hypergradient_through_adam_with_a_zero_gradient(real_device, mode):
    emb, ids = (
        one_table([[2, 3]], pe.adam(0.1), real_device, dtype=torch.float64),
        torch.tensor([0], device=real_device),
    )
    final = loss_after(2, emb, {"f": ids}, torch.tensor([0, 3], device=real_device))
    assert_close(MODES[mode](grad(final))(torch.tensor(0.1, dtype=torch.float64)), -3.5937, 2e-5)


@pytest.mark.parametrize(("steps", "slope"), [(1, -100.4), (2, -109.44)])
def test_a_hypergradient_through_pooled_bags(device, steps, slope):
    emb = one_table(torch.arange(1, 5).expand(4, 4).T, device=device, dtype=torch.float64)
    final = loss_after(steps, emb, {"f": jagged([0, 1, 1], [0, 2, 3], device=device)})
    assert_close(grad(final)(torch.tensor(0.1, dtype=torch.float64)), slope, 5e-5)


def test_the_global_norm_sums_duplicates_first(device):
    emb = one_table([0], device=device)
    assert_close(pe.sparse.norm(emb, gradient(emb, 1.0, 2.0)), 3)
    step = pe.make_step(lambda p, rows, scale: (rows["f"][:, 0] * scale).sum() + 4 * p, clip_norm=1)
    state = pe.TrainState(emb, pe.dense.init(torch.zeros((), device=device), pe.sgd(1)))
    state, _ = step(
        state, pe.Batch({"f": torch.tensor([0, 0], device=device)}, torch.tensor([1.0, 2.0], device=device))
    )
    assert_close(state.embeddings.table("t"), [[-0.6]])
    assert_close(state.dense.params, -0.8)


def test_a_lookup_does_not_count_as_a_step(device):
    emb, ids = one_table([2], pe.adam(0.1), device), {"f": torch.tensor([0], device=device)}
    pe.lookup(emb, ids)
    assert_close(step_on_sum(emb, ids).table("t"), [[1.9]])


@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_a_gradient_that_autograd_leaves_without_memory_counts_as_zeros(real_device, mode):
    state = pe.TrainState(one_table([1, 2], pe.sgd(0.5, weight_decay=1), real_device))
    step = MODES[mode](pe.make_step(lambda _, rows, __: rows["f"].sgn().sum()))
    later, _ = step(state, pe.Batch({"f": torch.tensor([1], device=real_device)}))
    assert_close(later.embeddings.table("t"), [[1], [1]])


def test_the_leaf_of_an_old_state_serves_as_a_gradient(kernel_device):
    old, ids = one_table([1, 2], device=kernel_device), {"f": torch.tensor([1, 0], device=kernel_device)}
    newer = descend(old, ids)
    assert_close(pe.update(newer, ids, {"f": leaves(old)[0]}).table("t"), [[-2], [-1]])
