"""The gradient as a value, and the options of `make_step` that are built on it."""

import numpy as np
import pytest
import torch

import oracle
import pure_embed as pe
from conftest import exhaustive_when
from helpers import (
    POOLINGS,
    address,
    assert_close,
    assert_same,
    copied,
    jagged,
    one_table,
    optimizer,
    random_bags,
    random_like,
    tree_map,
)


def two_gradients(device):
    tables = {"a": pe.Table(9, 5, padding_id=0), "b": pe.Table(30, 5), "c": pe.Table(4, 1)}
    features = {f"{table}-{pooling}": pe.Feature(table, pooling=pooling) for pooling in POOLINGS for table in tables}
    emb = pe.init(tables, features, optimizer("rowwise"), device=device)
    model, total, want = oracle.Model(emb, optimizer("rowwise", oracle)), [], {}
    for scale, names in ((0.5, list(features)), (-2, list(features)[4:9])):
        ids = {n: random_bags(tables[n[0]].rows, 3, 4, "mean" in n, device, spare=1) for n in names}
        ids[names[1]] = torch.randint(4, (3, 2)).to(device)
        grads = random_like(pe.lookup(emb, ids))
        total.append(scale * pe.sparse.gradient(emb, pe.pack(emb, ids), grads))
        for key, part in model.gradient(ids, grads).items():
            want[key] = want.get(key, 0) + scale * part
    return emb, model, sum(total), want


@pytest.mark.parametrize("prepare", [lambda _, grad: grad, pe.sparse.coalesce], ids=["as it is", "coalesced"])
def test_a_sum_of_scaled_gradients_is_measured_and_applied_as_one(device, prepare):
    emb, model, grad, want = two_gradients(device)
    grad = prepare(emb, grad)
    assert_close(pe.sparse.norm(emb, grad), np.sqrt(sum(np.square(part).sum() for part in want.values())))
    model.apply(want)
    later = pe.sparse.update(emb, grad)
    for name, table in model.tables.items():
        assert_close(later.table(name), table)
    assert later.step == 1


def test_rows_lists_each_touched_row_once(device):
    emb, _, grad, want = two_gradients(device)
    found = [
        ((t, int(i)), row)
        for t, (ids, sums) in pe.sparse.rows(emb, grad).items()
        for i, row in zip(ids, sums, strict=True)
    ]
    assert sorted(key for key, _ in found if key[1] >= 0) == sorted(want)
    for key, row in found:
        assert_close(row, want.get(key, np.zeros(len(row))))


@pytest.mark.parametrize(("value", "finite"), [(1.0, True), (float("inf"), False), (float("nan"), False)])
def test_is_finite(value, finite):
    assert (
        pe.sparse.is_finite(
            pe.sparse.gradient(one_table([1]), {"f": torch.tensor([0])}, {"f": torch.tensor([[value]])})
        )
        == finite
    )


def test_the_norm_leaves_out_frozen_tables(device):
    emb, ids = one_table([1], device=device, frozen=True), {"f": torch.tensor([0], device=device)}
    assert pe.sparse.norm(emb, pe.sparse.gradient(emb, ids, pe.lookup(emb, ids))) == 0


def error(w, rows, target):
    return (rows["f"] @ w - target).square().mean()


def size(w, rows, _):
    return rows["f"].square().mean() + w.abs().sum()


def start(device="cpu"):
    return pe.TrainState(
        one_table(torch.rand(9, 5), pe.adagrad(0.1, eps=1), device),
        pe.dense.init(torch.rand(5).to(device), pe.adagrad(0.1, eps=1)),
    )


def batch(device="cpu"):
    return pe.Batch({"f": torch.randint(9, (4, 2)).to(device)}, torch.randn(4).to(device))


def torch_step(state, loss_of, clip_norm=float("inf")):
    params = [state.embeddings.table("t").clone().requires_grad_(), state.dense.params.clone().requires_grad_()]
    (loss := loss_of(*params)).backward()
    torch.nn.utils.clip_grad_norm_(params, clip_norm)
    torch.optim.Adagrad(params, 0.1, eps=1).step()
    return [*params, loss]


def assert_stepped(result, want):
    for got, each in zip([result[0].embeddings.table("t"), result[0].dense.params, result[1]], want, strict=True):
        assert_close(got, each)


@pytest.mark.parametrize("wrap", [lambda f: f, pe.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("clip_norm", [0.5, 1e6])
@exhaustive_when(lambda case: case.wrap is pe.jit and case.clip_norm > 1)
def test_micro_batches_two_losses_clipping_and_scaling_together(real_device, clip_norm, wrap):
    state, batches = start(real_device), [batch(real_device) for _ in range(2)]

    def mean_loss(table, w):
        return sum(f(w, {"f": table[b.ids["f"]].sum(1)}, b.inputs) for f in (error, size) for b in batches) / 2

    want, place = torch_step(state, mean_loss, clip_norm), address(state.embeddings)
    result = wrap(pe.make_step([error, size], clip_norm=clip_norm, loss_scale=1024, skip_nonfinite=True))(
        state, batches
    )
    assert address(result[0].embeddings) == place
    assert_stepped(result, want)


def test_loss_scaling_saves_a_gradient_from_underflow():
    def tiny(_, rows, __):
        return rows["f"].half().float().sum() * 1e-9

    state, ids = pe.TrainState(one_table([0], pe.sgd(1e9))), pe.Batch({"f": torch.tensor([0])})
    assert pe.make_step(tiny)(state, ids)[0].embeddings.table("t") == 0
    assert_close(pe.make_step(tiny, loss_scale=2.0**20)(state, ids)[0].embeddings.table("t"), [[-1]], 1e-3)


@pytest.mark.parametrize("wrap", [lambda f: f, pe.jit], ids=["eager", "jit"])
def test_a_step_that_is_not_finite_is_skipped(real_device, wrap):
    state, good, step = start(real_device), batch(real_device), wrap(pe.make_step(error, skip_nonfinite=True))
    before, place = copied(state), address(state.embeddings)
    later, loss = step(state, pe.Batch(good.ids, good.inputs / 0))
    assert (loss.isfinite(), address(later.embeddings)) == (False, place)
    assert_same(later, before)
    assert step(later, good)[0].embeddings.step == 1


@pytest.mark.parametrize("wrap", [lambda f: f, pe.jit], ids=["eager", "jit"])
@exhaustive_when(lambda case: case.wrap is pe.jit)
def test_a_tied_table_gets_both_gradients_in_one_update(real_device, wrap):
    def next_item(w, rows, _, tables):
        return ((rows["f"] * w) @ tables["t"].T).logsumexp(-1).sum()

    state, given = start(real_device), batch(real_device)
    want = torch_step(state, lambda table, w: next_item(w, {"f": table[given.ids["f"]].sum(1)}, None, {"t": table}), 2)
    assert_stepped(wrap(pe.make_step(next_item, tied=["t"], clip_norm=2))(state, given), want)


@pytest.mark.parametrize("wrap", [lambda f: f, pe.jit], ids=["eager", "jit"])
def test_arithmetic_with_numbers_and_tensors(wrap):
    def step(emb, ids, two):
        grad = pe.sparse.gradient(emb, ids, pe.lookup(emb, ids))
        total = two * grad + grad * two - grad / two + 3 * pe.sparse.coalesce(emb, -grad) / 4
        total *= two
        total /= two
        return pe.sparse.update(emb, total)

    assert_close(wrap(step)(one_table([1]), {"f": torch.tensor([0])}, torch.tensor(2.0)).table("t"), [[-1.75]])


def weighted_gradient():
    emb = one_table([0, 0, 0])
    return emb, pe.sparse.gradient(emb, {"f": jagged([1, 2], [0, 2], [3.0, 5.0])}, {"f": torch.ones(1, 1)})


def scaled_leaves(grad, factor):
    return tree_map(lambda leaf: leaf * factor if leaf.is_floating_point() else leaf, grad)


@pytest.mark.parametrize("factor", [2, -0.5, 0])
def test_scaling_the_real_leaves_of_a_gradient_scales_it_once(factor):
    emb, grad = weighted_gradient()
    assert_close(pe.sparse.update(emb, scaled_leaves(grad, factor)).table("t"), [[0], [-3 * factor], [-5 * factor]])
    twice = scaled_leaves(scaled_leaves(grad, factor) + grad, 2)
    assert_close(pe.sparse.update(emb, twice).table("t"), [[0], [-6 * (factor + 1)], [-10 * (factor + 1)]])


@pytest.mark.parametrize("change", [lambda x: x * 2, lambda x: x / 2, lambda x: x + x, torch.zeros_like])
@pytest.mark.parametrize("use", [pe.sparse.update, pe.sparse.norm, pe.sparse.coalesce, lambda _, grad: grad + grad])
def test_a_gradient_whose_ids_a_tree_map_has_changed_is_refused(change, use):
    emb, grad = weighted_gradient()
    with pytest.raises(ValueError, match="tree_map has changed the ids"):
        use(emb, tree_map(change, grad))


def test_a_weighted_gradient_passes_through_copies_a_stack_and_the_tracer(tmp_path):
    emb, grad = weighted_gradient()
    pe.save(scaled_leaves(grad, 2), tmp_path / "file")
    stack = pe.stack([pe.load(tmp_path / "file"), tree_map(torch.clone, grad)])
    norms = torch.func.vmap(lambda each: pe.sparse.norm(emb, each))
    assert_close(torch.compile(norms, backend="aot_eager", fullgraph=True)(stack + stack), [4 * 34**0.5, 2 * 34**0.5])
