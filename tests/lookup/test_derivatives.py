"""Derivatives through `lookup` and `update`, checked by finite differences."""

import functools

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacrev, jvp, vjp, vmap

import pure_embed as pe
from conftest import exhaustive_when
from helpers import (
    MODES,
    OPTIMIZERS,
    POOLINGS,
    address,
    assert_close,
    assert_same,
    descend,
    jagged,
    one_table,
    optimizer,
    random_bags,
)

VALUES, OFFSETS = torch.tensor([0, 1, 1, 3, 0]), torch.tensor([0, 3, 3, 5])
# These select among rules or steps, and the result jumps with them.
DISCRETE = ("half_life", "adjustment_step", "start_step", "tail_threshold")


def double(*shape):
    return torch.rand(shape, dtype=torch.float64) + 0.1


@pytest.mark.parametrize("label", OPTIMIZERS)
@exhaustive_when(lambda case: case.label not in ("sgd", "rowwise", "adam", "counter"))
def test_every_optimizer_by_table_weights_and_hyperparameters(label):
    emb = one_table(double(4, 2), optimizer(label), dtype=torch.float64)
    hyper = {name: value for name, value in emb.hyper("t").items() if name not in DISCRETE}

    def trained(table, weights, *values):
        state = pe.with_hyper(pe.with_weights(emb, {"t": table}), **dict(zip(hyper, values, strict=True)))
        for ids in (pe.Jagged(VALUES, OFFSETS, weights), VALUES[:2], VALUES[2:]):
            state = descend(state, {"f": ids})
        return state.table("t")

    inputs = [each.requires_grad_() for each in (double(4, 2), double(5), *hyper.values())]
    assert gradcheck(trained, inputs, eps=1e-7, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_every_pooling_twice(pooling):
    emb = one_table(double(4, 2), pe.adagrad(0.1, eps=0.1), pooling=pooling, dtype=torch.float64, max_norm=0.9)

    def pooled(table):
        ids = {"f": pe.Jagged(VALUES, OFFSETS)}
        return pe.lookup(descend(pe.with_weights(emb, {"t": table}), ids), ids)["f"]

    table = double(4, 2).requires_grad_()
    assert gradcheck(pooled, [table], check_forward_ad=True)
    assert gradgradcheck(pooled, [table], fast_mode=True)


@pytest.mark.parametrize("label", OPTIMIZERS)
def test_a_zero_gradient_on_a_zero_row_gives_no_nan(label):
    emb, ids = one_table(torch.zeros(2, 2), optimizer(label)), {"f": torch.tensor([0])}

    def trained(table, hyper):
        return descend(descend(pe.with_hyper(pe.with_weights(emb, {"t": table}), **hyper), ids), ids).table("t").sum()

    by_table, by_hyper = grad(trained, argnums=(0, 1))(torch.zeros(2, 2), emb.hyper("t"))
    assert all(slope.isfinite().all() for slope in (by_table, *by_hyper.values()))


def backward(f):
    def slope(x):
        f(x := x.clone().requires_grad_()).backward()
        return x.grad

    return slope


def final_loss(emb):
    ids = {"f": jagged([0, 1, 1, 3], [0, 3, 4], device=emb.device)}
    return lambda lr: pe.lookup(descend(descend(pe.with_hyper(emb, lr=lr), ids), ids), ids)["f"].square().sum()


SLOPES = {
    "grad": grad,
    "jacrev": jacrev,
    "vjp": lambda f: lambda x: vjp(f, x)[1](torch.ones_like(x))[0],
    "jvp": lambda f: lambda x: jvp(f, (x,), (torch.ones_like(x),))[1],
    "vmap of grad": lambda f: lambda x: vmap(grad(f))(x.expand(2))[0],
}


def problem(device):
    emb = one_table(double(4, 2), optimizer("rowwise"), device, dtype=torch.float64)
    return final_loss(emb), torch.tensor(0.1, dtype=torch.float64, device=device)


# Compiled, `grad` is among the hard cases, and `jacrev` and `vjp` are inside `hessian`.
@pytest.mark.parametrize(
    ("how", "mode"), [*((how, "eager") for how in SLOPES), ("jvp", "jit"), ("vmap of grad", "jit")]
)
@exhaustive_when(lambda case: case.mode == "jit")
def test_each_transform_matches_finite_differences(real_device, how, mode):
    loss, lr = problem(real_device)
    assert_close(MODES[mode](SLOPES[how](loss))(lr), (loss(lr + 1e-6) - loss(lr - 1e-6)) / 2e-6, 1e-6)


@pytest.mark.parametrize("mode", ["eager", "jit"])
@exhaustive_when(lambda case: case.mode == "jit")
def test_plain_backward(real_device, mode):
    loss, lr = problem(real_device)
    assert_close(backward(MODES[mode](loss))(lr), (loss(lr + 1e-6) - loss(lr - 1e-6)) / 2e-6, 1e-6)


@pytest.mark.parametrize("mode", ["eager", "jit"])
@exhaustive_when(lambda case: case.mode == "jit")
def test_hessian(real_device, mode):
    loss, lr = problem(real_device)
    assert_close(MODES[mode](hessian(loss))(lr), (loss(lr + 1e-4) - 2 * loss(lr) + loss(lr - 1e-4)) / 1e-8, 1e-5)


def test_per_example_gradients_of_a_table():
    def loss(table, ids):
        emb = pe.init({"t": pe.Table(4, 2)}, {"f": pe.Feature("t")}, pe.sgd(), weights={"t": table})
        return pe.lookup(emb, {"f": ids.unsqueeze(0)})["f"].square().sum()

    table, ids = torch.rand(4, 2), torch.randint(4, (5, 3))
    want = vmap(grad(lambda table, ids: table[ids].sum(0).square().sum()), in_dims=(None, 0))(table, ids)
    assert_close(vmap(grad(loss), in_dims=(None, 0))(table, ids), want)


@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_gradients_of_per_id_weights_cost_no_table_copy(real_device, mode):
    def step(emb, bags):
        def loss(weights):
            return pe.lookup(emb, {"f": pe.Jagged(bags.values, bags.offsets, weights)})["f"].sum()

        slopes = grad(loss)(bags.weights)
        return descend(emb, {"f": bags}), slopes

    emb = one_table([2, 3, 7], device=real_device, pooling="mean")
    place = address(emb)
    later, slopes = MODES[mode](step)(emb, jagged([0, 2, 1], [0, 2, 3], [1.0, 1.0, 1.0], real_device))
    assert address(later) == place
    assert_close(slopes, [1, 3.5, 3])


def test_a_hypergradient_through_a_whole_step_with_clipping():
    state = pe.TrainState(one_table(double(4, 2), pe.adam(), dtype=torch.float64), pe.dense.init(double(2), pe.adam()))
    step = pe.make_step(lambda w, rows, _: (rows["f"] @ w).square().sum(), clip_norm=0.5)

    def loss(rates):
        now = pe.TrainState(pe.with_hyper(state.embeddings, lr=rates[0]), pe.with_hyper(state.dense, lr=rates[1]))
        for _ in range(3):
            now, value = step(now, pe.Batch({"f": VALUES}))
        return value

    assert gradcheck(loss, [(double(2) / 10).requires_grad_()])


def test_a_large_table_on_the_slow_path_warns():
    emb, ids = one_table(torch.zeros(300_000, 16)), {"f": torch.tensor([0])}
    with pytest.warns(pe.PerformanceWarning, match=r"'t' costs O\(table\), because a derivative"):
        pe.update(emb, ids, {"f": torch.nn.Parameter(torch.ones(1, 16))})


def test_a_restricted_state_gives_the_same_losses_and_hypergradient(real_device):
    tables = {"a": pe.Table(5000, 5, padding_id=3), "b": pe.Table(900, 5, bad_ids="skip"), "unused": pe.Table(9, 1)}
    emb = pe.init(
        tables, {"f": pe.Feature("a", pooling="mean"), "g": pe.Feature("b")}, optimizer("adam"), device=real_device
    )
    fixed = torch.tensor([[899, 900], [5, -1]], device=real_device)
    batches = [pe.Batch({"f": random_bags(9, 3, 4, True, real_device, spare=1), "g": fixed}) for _ in range(4)]
    step = pe.make_step(lambda _, rows, __: rows["f"].square().sum() + rows["g"].sin().sum())
    state = step(pe.TrainState(emb), batches[0])[0]

    def loss(lr, state, batches):
        state = pe.TrainState(pe.with_hyper(state.embeddings, lr=lr))
        for batch in batches:
            state, value = step(state, batch)
        return value

    small, slope = pe.restrict(state, batches), torch.func.grad_and_value(loss)
    assert_same(slope(torch.tensor(0.1), small.state, small.batches), slope(torch.tensor(0.1), state, batches), 1e-5)
    assert small.rows["b"].tolist() == [5, 899]
    assert [table.rows for table in small.state.embeddings.tables.values()][1:] == [2, 1]


def test_restrict_reports_a_bad_id_under_its_own_number():
    with pytest.raises(IndexError, match="'f' has id 77"):
        pe.restrict(one_table([1, 2]), [{"f": torch.tensor([1, 77])}])


@pytest.mark.parametrize(
    "read", [lambda a, b: pe.lerp(a, b, 0.5), lambda a, b: pe.stack([a, b])], ids=["lerp", "stack"]
)
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap], ids=["grad", "vmap"])
def test_a_transform_takes_an_old_state_that_has_been_read_whole(read, transform):
    def loss_after_a_step(emb, lr):
        return pe.lookup(descend(pe.with_hyper(emb, lr=lr.sum()), ids), ids)["f"].sum()

    ids, old, lr = {"f": torch.tensor([1])}, one_table([2, 3]), torch.tensor([0.5])
    read(old, descend(old, ids))
    assert_close(*(transform(functools.partial(loss_after_a_step, emb))(lr) for emb in (old, one_table([2, 3]))))


@pytest.mark.parametrize(
    ("kind", "padding"),
    [
        *[(torch.nn.EmbeddingBag, padding) for padding in (0, 2, 5, 7, 60, 99)],
        *[(torch.nn.Embedding, padding) for padding in (0, 2, 5, 7, 60, 99)],
    ],
)
def test_a_restricted_split_module_trains_as_torch_does_whatever_its_padding(kind, padding):
    module = torch.nn.Sequential(kind(100, 4, padding_idx=padding))
    torch.nn.init.normal_(module[0].weight)
    batches = [pe.Batch({"0": torch.tensor(ids)}) for ids in ([[70, 9, 3, 1]], [[padding, 9, 80, 4]])] * 2

    def loss_of(model, batch):
        ids = batch.ids["0"]
        return model(ids).square().mean() * (ids != padding).sum()

    start, apply = pe.convert.split(module, pe.sgd(0.1))
    step = pe.make_step(lambda state, batch: loss_of(lambda ids: apply(state, ids), batch), takes_state=True)
    small, renumbered, rows = pe.restrict(start, batches)
    result = pe.fit(step, small, renumbered, progress=False)
    theirs = torch.optim.SGD(module.parameters(), 0.1)
    for batch, loss in zip(batches, result.losses, strict=True):
        theirs.zero_grad()
        assert_close(loss, want := loss_of(module, batch))
        want.backward()
        theirs.step()
    assert_close(result.state.embeddings.table("0")[:7], module[0].weight[rows["0"]])
    assert small.embeddings.tables["0"].rows == 8
