"""The derivative of a `scan`. The oracles are finite differences in float64, and autograd through a plain loop."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, hessian, jacrev, vjp, vmap
from torch.nn.functional import scaled_dot_product_attention

import pure_embed as pe
from conftest import exhaustive_when
from helpers import (
    OPTIMIZERS,
    address,
    assert_close,
    assert_same,
    copied,
    descend,
    one_table,
    optimizer,
    random_bags,
    tree_map,
)
from interrupting import in_another_thread, interrupted_at, modes
from pure_embed._scan import differentiate, gradient_backward
from pure_embed_kernels.operators.sparse_rows import SparseRows, leaders

ROWS, DIM, BAGS, STEPS = 12, 3, 5, 6
F64 = torch.float64


class Model(NamedTuple):
    """Its batches are each `(ids, target, weights)`, with a weight for each example."""

    start: pe.TrainState
    step: Callable[..., Any]
    batches: list[Any]


def looped(step, state, batches):
    losses = []
    for batch in batches:
        state, loss = step(state, batch)
        losses.append(loss)
    return state, tree_map(lambda *each: torch.stack(each), *losses)


def score(model, loop, lr, weights):
    """It reads the last tables and each step's loss."""
    batches = [(ids, target, own) for (ids, target), own in zip(model.batches, weights, strict=True)]
    state, losses = loop(model.step, pe.with_hyper(model.start, lr=lr), batches)
    held_out = dict.fromkeys(state.embeddings.features, torch.arange(ROWS, device=lr.device))
    return sum(rows.sin().sum() for rows in pe.lookup(state, held_out).values()) + losses.sum()


def arguments(device="cpu", steps=STEPS):
    weights = 0.5 + torch.rand(steps, BAGS, dtype=F64, generator=torch.Generator().manual_seed(1))
    return torch.tensor(0.1, dtype=F64, device=device), weights.to(device)


def gradient(model, loop, device="cpu"):
    return grad(functools.partial(score, model, loop), argnums=(0, 1))(*arguments(device, len(model.batches)))


def weighted_error(rows, target, weights):
    return sum(((each.sum(-1) - target).square() * weights).sum() for each in rows.values()) / BAGS


def lookup_loss(state, batch):
    ids, target, weights = batch
    return weighted_error(pe.lookup(state, ids), target, weights)


def model_of(tables, step=None, *, features=None, ids=None, dense=None, extra=None, steps=STEPS, device="cpu"):
    torch.manual_seed(0)
    features = features or {name: pe.Feature(name) for name in tables}
    draw = ids or (lambda: {name: torch.randint(ROWS, (BAGS, 2)) for name in features})
    batches = tree_map(lambda leaf: leaf.to(device), [(draw(), torch.randn(BAGS, dtype=F64)) for _ in range(steps)])
    start = pe.TrainState(pe.init(tables, features, pe.adagrad(initial_accumulator=0.5)), dense, extra)
    return Model(start.to(device), step or pe.make_step(lookup_loss, takes_state=True), batches)


def table(rows=ROWS, **options):
    return pe.Table(rows, DIM, **{"dtype": F64} | options)


def own_rule(rows, grad, slots, hyper):
    """It is NaN for a gradient of zeros, which no row gets."""
    average = 0.5 * slots["average"] + grad / grad.square().sum(dim=-1, keepdim=True).sqrt()
    return rows - hyper["lr"] * average, {"average": average}


def optimizers(part, **options):
    return model_of({label: table(optimizer=optimizer(label)) for label in list(OPTIMIZERS)[part::3]}, **options)


def own_rule_and_schedule(**options):
    own = pe.row_optimizer(own_rule, 0.1, slots=["average"])
    scheduled = pe.sgd(0.1, schedule=pe.schedules.cosine(STEPS), max_gradient=0.3)
    return model_of({"a": table(optimizer=own), "b": table(optimizer=scheduled), "c": table(frozen=True)}, **options)


def dense_clipping_and_dropout(**options):
    def loss_fn(state, batch):
        ids, target, weights = batch
        rows = torch.nn.functional.dropout(pe.lookup(state, ids)["t"], 0.25) * state.dense.params
        loss = weighted_error({"t": rows}, target, weights) + state.extra * rows.square().sum()
        return pe.with_extra(loss, 0.9 * state.extra + 0.01 * loss)

    step = pe.make_step(loss_fn, takes_state=True, clip_norm=0.5, skip_nonfinite=True)
    dense = pe.dense.init(torch.ones(DIM, dtype=F64), pe.adam(0.05))
    return model_of({"t": table()}, step, dense=dense, extra=torch.tensor(0.1, dtype=F64), **options)


def kinds_of_pooling(**options):
    """Each batch has another number of ids."""
    features = {pooling: pe.Feature("t", pooling=pooling) for pooling in ("mean", "max")}

    def ids():
        return {name: random_bags(ROWS, BAGS, weighted=name == "mean") for name in features}

    tables = {"t": table(padding_id=0, max_norm=0.6, scale_grad_by_freq=True)}
    return model_of(tables, features=features, ids=ids, **options)


def lookups_anywhere(**options):
    def loss_fn(state, batch):
        ids, target, weights = batch
        first = pe.lookup(state, ids)["t"]
        scores, chosen = (first @ torch.arange(DIM * ROWS, device=first.device).double().sin().view(DIM, ROWS)).topk(2)
        bags = pe.Jagged(
            chosen.flatten(), 2 * torch.arange(BAGS + 1, device=first.device), scores.softmax(-1).flatten()
        )
        return weighted_error(pe.lookup(state, {"t": bags}), target, weights)

    return model_of({"t": table()}, pe.make_step(loss_fn, takes_state=True), **options)


def several_updates(**options):
    """It steps twice, tries a third step, and reads the first state last."""

    def step(state, batch):
        ids, target, weights = batch
        later = state
        for shift in range(3):
            kept = later
            _, grads = pe.value_and_grad(lookup_loss)(later, ({"t": (ids["t"] + shift) % ROWS}, target, weights))
            later = pe.sparse.update(later, pe.sparse.coalesce(later, grads.embeddings))
        return kept, lookup_loss(later, batch) - lookup_loss(state, batch)

    return model_of({"t": table()}, step, **options)


def growing_keys(**options):
    tables = {"a": table(2, keyed=True), "b": table(16, keyed=True, admit=0.5, track=True), "c": table(4, keyed=True)}
    return model_of(tables, **options)


def evicting_keys(**options):
    return model_of({"t": table(10, keyed=True, when_full="evict")}, **options)


def tied_table(**options):
    def loss_fn(state, batch):
        return lookup_loss(state, batch) + state.embeddings.table("t").logsumexp(0).sum()

    return model_of({"t": table()}, pe.make_step(loss_fn, takes_state=True), **options)


def plain(**options):
    return model_of({"t": table()}, **options)


BY_ROWS = {
    **{f"optimizers {part}": functools.partial(optimizers, part) for part in range(3)},
    **{
        make.__name__: make
        for make in (
            *(own_rule_and_schedule, dense_clipping_and_dropout, kinds_of_pooling),
            *(lookups_anywhere, several_updates, growing_keys),
        )
    },
}
MODELS = BY_ROWS | {"evicting_keys": evicting_keys, "tied_table": tied_table}
QUICK = ("dense_clipping_and_dropout", "tied_table")


@functools.cache
def model_named(name, device="cpu"):
    """A step is traced once for all the tests of a worker."""
    return (MODELS | {"plain": plain})[name](device=device)


@pytest.fixture(autouse=True)
def _plain_model_is_made_outside_any_transform():
    model_named("plain")


@pytest.fixture
def never_unrolled(monkeypatch):
    monkeypatch.setattr(differentiate, "unrolled_if_it_fits", lambda step, state, slices, cause: pytest.fail(cause))


@pytest.fixture
def stretches(monkeypatch):
    """Has the way back replay, and collects each stretch that it does."""
    replayed, replay = [], gradient_backward.ScanTape._replayed
    monkeypatch.setattr(gradient_backward, "_FREE_BYTES", 0)
    monkeypatch.setattr(
        gradient_backward.ScanTape, "_replayed", lambda *args: replayed.append(args[1]) or replay(*args)
    )
    return replayed


@pytest.fixture
def gpu(gpu, monkeypatch):
    """The simulator has no sparse tensors, so there the last tables get a dense gradient."""
    try:
        torch.ones(1, device=gpu).to_sparse()
    except NotImplementedError:
        monkeypatch.setattr("pure_embed_kernels.reference.step.takes_sparse_gradients", lambda _: False)
    return gpu


def slope_by_differences(model, direction):
    def at(distance):
        moved = [value + distance * change for value, change in zip(arguments(), direction, strict=True)]
        return score(model, looped, *moved)

    return (at(1e-6) - at(-1e-6)) / 2e-6


@pytest.mark.parametrize("name", MODELS)
@exhaustive_when(lambda case: case.name not in QUICK)
def test_the_gradient_is_that_of_a_loop_and_of_finite_differences(name, never_unrolled, stretches):
    model = model_named(name)
    before = copied(model.start)
    got = gradient(model, pe.scan)
    assert_same(got, gradient(model, looped), 1e-9)
    direction = [torch.randn_like(each) for each in got]
    slope = sum((each * change).sum() for each, change in zip(got, direction, strict=True))
    assert_close(slope, slope_by_differences(model, direction), 1e-6)
    assert stretches
    assert_same(model.start, before)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", BY_ROWS)
def test_no_table_is_differentiated_whole(name, never_unrolled, monkeypatch):
    monkeypatch.setattr("pure_embed._scan.gradient_forward.warn_if_large", lambda _, message: pytest.fail(message))
    assert gradient(model_named(name), pe.scan)[0] != 0


@pytest.mark.parametrize(
    "name", ["plain", "dense_clipping_and_dropout", "lookups_anywhere", "growing_keys", "tied_table"]
)
@pytest.mark.exhaustive
def test_the_gradient_on_a_gpu_is_that_on_the_cpu(name, gpu, never_unrolled, stretches):
    got = gradient(model_named(name, gpu), pe.scan, gpu)
    assert_same(tree_map(torch.Tensor.cpu, got), gradient(model_named(name), looped), 1e-9)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["plain", "tied_table"])
def test_the_gradient_under_inductor(name, never_unrolled, stretches):
    """On several threads, torch 2.13 by itself compiles the tied table's wrongly."""
    scan = functools.partial(pe.scan, backend="inductor")
    assert_same(gradient(model_named(name), scan), gradient(model_named(name), looped), 1e-9)


def looking_ahead(emb, ids):
    """It keeps its first update, and only tries the second."""
    kept = descend(emb, ids)
    return kept, pe.lookup(descend(kept, ids), ids)["f"]


def test_a_second_run_leaves_the_states_that_its_step_keeps(never_unrolled, stretches):
    def run(loop):
        start = pe.with_hyper(one_table([1.0, 2.0, 3.0]), lr=torch.tensor(0.1, requires_grad=True))
        return loop(looking_ahead, start, [{"f": torch.tensor([0, 2])} for _ in range(STEPS)])[1]

    run(pe.scan)
    assert_same(run(pe.scan), run(looped), 1e-6)


@pytest.mark.parametrize("name", ["dense_clipping_and_dropout", "growing_keys"])
@pytest.mark.exhaustive
def test_gradients_reach_each_leaf_of_the_first_state_and_the_batches(name, never_unrolled):
    model = model_named(name)
    batches = [(*batch, weights) for batch, weights in zip(model.batches, arguments()[1], strict=True)]

    def gradients(loop):
        inputs = tree_map(lambda leaf: leaf.clone().requires_grad_(leaf.is_floating_point()), (model.start, batches))
        state, losses = loop(model.step, *inputs)
        whole_tables = sum(state.embeddings.table(each).square().sum() for each in state.embeddings.tables)
        (whole_tables + losses.sum()).backward()
        return tree_map(lambda leaf: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, inputs)

    assert_same(gradients(pe.scan), gradients(looped), 1e-9)


def sliced_losses(loop, lr, weights):
    model = model_named("plain")
    batches = (*pe.stack(model.batches), weights)
    state, losses = loop(model.step, pe.with_hyper(model.start, lr=lr), batches)
    return torch.cat([losses, pe.lookup(state, {"t": torch.arange(2)})["t"].flatten()])


def looped_slices(step, state, batches):
    return looped(step, state, [tree_map(lambda leaf, n=number: leaf[n], batches) for number in range(STEPS)])


def by_backward(function, lr, weights):
    inputs = lr.clone().requires_grad_(), weights.clone().requires_grad_()
    result = function(*inputs).sum()
    result.backward(retain_graph=True)
    result.backward()
    return [each.grad for each in inputs]


def by_vjp(function, *inputs):
    results, pull_back = vjp(function, *inputs)
    return results, pull_back(results), pull_back(torch.ones_like(results))


def by_creating_a_graph(function, lr, weights):
    lr = lr.clone().requires_grad_()
    (slope,) = torch.autograd.grad(function(lr, weights).square().sum(), lr, create_graph=True)
    return torch.autograd.grad(slope, lr)


def by_jacrev(function, *inputs):
    return jacrev(function, argnums=(0, 1))(*inputs)


def by_hessian(function, *inputs):
    return hessian(lambda *each: function(*each).sum())(*inputs)


def by_grad_of_grad(function, *inputs):
    return grad(grad(lambda *each: function(*each).sum()))(*inputs)


def by_vmap_of_grad(function, lr, weights):
    return vmap(grad(lambda rate: function(rate, weights).sum()))(torch.stack([lr, 2 * lr]))


@pytest.mark.parametrize("way", [by_backward, by_vjp, by_jacrev])
def test_each_way_to_take_a_first_derivative(way, never_unrolled):
    got, want = (way(functools.partial(sliced_losses, loop), *arguments()) for loop in (pe.scan, looped_slices))
    assert_same(got, want, 1e-9)


@pytest.mark.parametrize("way", [by_creating_a_graph, by_hessian, by_grad_of_grad, by_vmap_of_grad])
def test_other_derivatives_are_unrolled(way):
    got, want = (way(functools.partial(sliced_losses, loop), *arguments()) for loop in (pe.scan, looped_slices))
    assert_same(got, want, 1e-9)


def with_penalty(loop, penalty):
    model = model_named("plain")
    step = pe.make_step(lambda state, batch: penalty * lookup_loss(state, batch), takes_state=True)
    return score(model._replace(step=step), loop, *arguments())


def test_what_a_step_closes_over_gets_its_gradient():
    penalty = torch.tensor(0.5, dtype=F64)
    assert_close(grad(with_penalty, argnums=1)(pe.scan, penalty), grad(with_penalty, argnums=1)(looped, penalty), 1e-9)


@pytest.mark.exhaustive
def test_so_it_does_if_nothing_else_requires_grad():
    got, want = (torch.tensor(0.5, dtype=F64, requires_grad=True) for _ in range(2))
    with_penalty(pe.scan, got).backward()
    with_penalty(looped, want).backward()
    assert_close(got.grad, want.grad, 1e-9)


def test_a_loss_may_scan_over_its_own_lookups():
    def loss_fn(loop, state):
        def recur(hidden, ids):
            hidden = (hidden + pe.lookup(state, ids)["t"]).tanh()
            return hidden, hidden.sum()

        return loop(recur, torch.zeros(BAGS, DIM, dtype=F64), [ids for ids, _ in model_named("plain").batches])[1].sum()

    got, want = (
        pe.value_and_grad(functools.partial(loss_fn, loop))(model_named("plain").start) for loop in (pe.scan, looped)
    )
    assert_same(got, want)


@pytest.mark.exhaustive
def test_the_gradient_of_a_scan_over_a_stack(never_unrolled, stretches):
    model = model_named("plain")
    step, stack = vmap(model.step, in_dims=(0, None)), pe.stack([model.start] * 2)
    batches = [(*batch, weights) for batch, weights in zip(model.batches, arguments()[1], strict=True)]

    def last_losses(loop, rates):
        return loop(step, pe.with_hyper(stack, lr=rates), batches)[1][-1].sum()

    got, want = (grad(last_losses, argnums=1)(loop, torch.tensor([0.1, 0.3], dtype=F64)) for loop in (pe.scan, looped))
    assert_close(got, want, 1e-9)


@pytest.mark.exhaustive
def test_a_detached_result_is_told_from_the_tensor_that_it_came_from(never_unrolled):
    def step(state, batch):
        later = (state[0] * batch).sin()
        return (later, state[1]), (later.detach(), state[1].detach(), state[1] * later)

    def total(loop, first):
        state, outputs = loop(step, (first, 2 * first), torch.arange(1.0, 4.0))
        return sum(each.sum() for each in (*state, *outputs))

    assert_close(grad(total, argnums=1)(pe.scan, torch.tensor(0.5)), grad(total, argnums=1)(looped, torch.tensor(0.5)))


@pytest.mark.exhaustive
def test_attention_without_dropout_is_not_taken_for_a_draw(never_unrolled):
    def loss_fn(state, batch):
        ids, target, weights = batch
        rows = pe.lookup(state, ids)["t"][None, None]
        context = rows.detach()
        return weighted_error({"t": rows * scaled_dot_product_attention(context, context, context)}, target, weights)

    model = model_of({"t": table()}, pe.make_step(loss_fn, takes_state=True))
    torch.testing.assert_close(gradient(model, pe.scan), gradient(model, looped))


def noisy_step(emb, _):
    ids = {"t": torch.arange(2)}
    return pe.update(emb, ids, {"t": torch.rand(2, DIM, dtype=F64)}), None


def counting_step(emb, _, count=torch.zeros(2, DIM, dtype=F64)):  # noqa: B008
    return pe.update(emb, {"t": torch.arange(2)}, {"t": count.add_(1)}), None


@pytest.mark.parametrize(
    ("step", "cause"), [(noisy_step, "draws from torch's own generator"), (counting_step, "modifies a tensor in place")]
)
def test_a_run_that_is_too_large_to_unroll_is_refused_with_the_cause(step, cause, monkeypatch):
    monkeypatch.setattr(differentiate, "free_host_memory", lambda: 100)
    emb = model_named("plain").start.embeddings
    with pytest.raises(MemoryError, match=cause):
        grad(lambda lr: pe.scan(step, pe.with_hyper(emb, lr=lr), torch.ones(3))[0].table("t").sum())(arguments()[0])


def test_a_batch_that_has_been_modified_is_refused():
    lr, weights = arguments()
    losses = sliced_losses(pe.scan, lr.requires_grad_(), weights)
    weights.zero_()
    with pytest.raises(RuntimeError, match="has been modified in place"):
        losses.sum().backward()


def test_gradients_copy_no_table(never_unrolled):
    model = model_of({"t": table(20_000)}, model_named("plain").step)
    at = address(model.start.embeddings)
    for _ in range(3):
        gradient(model, pe.scan)
    pe.lookup(model.start, {"t": torch.arange(1)})
    assert address(model.start.embeddings) == at


@pytest.mark.exhaustive
def test_a_table_in_half_precision_has_a_gradient_in_full(never_unrolled):
    half = model_of({"t": table(dtype=torch.float16, stochastic_rounding=False)})
    whole = half._replace(
        start=pe.with_weights(model_named("plain").start, {"t": half.start.embeddings.table("t").double()})
    )
    assert_same(gradient(half, pe.scan), gradient(whole, looped), 1e-2)


@pytest.mark.exhaustive
def test_tables_in_a_folder_and_a_split_module(never_unrolled, stretches, tmp_path):
    module = torch.nn.Sequential(torch.nn.Embedding(ROWS, DIM), torch.nn.Linear(DIM, 1), torch.nn.Tanh()).double()
    start, apply = pe.convert.split(module, pe.sgd(), pe.sgd(0.1))

    def loss_fn(state, batch):
        ids, target, weights = batch
        return weighted_error({"t": apply(state, ids["t"][:, 0])}, target, weights)

    model = Model(start, pe.make_step(loss_fn, takes_state=True), model_named("plain").batches)
    pe.save(start, tmp_path / "start.safetensors")
    placed = pe.load(tmp_path / "start.safetensors", place=dict.fromkeys(start.embeddings.tables, tmp_path))
    assert_same(gradient(model._replace(start=placed), pe.scan), gradient(model, looped), 1e-9)


@pytest.mark.parametrize("stride", [997, 41])
@exhaustive_when(lambda case: case.stride < 100)
def test_all_states_outlive_ctrl_c_in_the_backward_pass(stride, stretches):
    model, (lr, weights) = model_named("plain"), arguments()
    batches = [(*batch, own) for batch, own in zip(model.batches, weights, strict=True)]
    last, losses = pe.scan(model.step, pe.with_hyper(model.start, lr=lr.requires_grad_()), batches)
    states, before = (model.start, last), modes()
    kept = copied(states)

    def slope():
        return torch.autograd.grad(losses.sum(), lr, retain_graph=True)

    want = slope()
    for line in itertools.count(1, stride):
        if interrupted_at(line, slope) is None:
            break
        assert modes() == before
        assert_same(in_another_thread(lambda: copied(states)), kept)
    assert line > 1000
    assert_same(slope(), want)


@given(st.data())
def test_sparse_rows_equal_a_matrix(data):
    sparse, dense = SparseRows(torch.Size([ROWS, DIM]), F64, torch.device("cpu")), torch.zeros(ROWS + 1, DIM, dtype=F64)
    some_rows = st.lists(st.integers(-1, ROWS - 1), max_size=30)
    for added, taken in data.draw(st.lists(st.tuples(some_rows, some_rows), max_size=5)):
        added, taken = torch.tensor(added, dtype=torch.int64), torch.tensor(taken, dtype=torch.int64).unique()
        values = torch.randn(len(added), DIM, dtype=F64)
        sparse.add(added, values)
        dense.index_put_((added,), values, accumulate=True)[-1] = 0
        assert_close(sparse.take(taken), dense[taken], 1e-12)
        dense[taken] = 0
    assert_close(sparse.to_dense(), dense[:-1], 1e-12)


@given(st.lists(st.integers(-2, 5) | st.integers(0, 2**63 - 1), max_size=200))
def test_a_leader_is_the_first_position_with_an_identity(identities):
    (found,) = leaders(torch.tensor(identities, dtype=torch.int64))
    assert found.tolist() == [identities.index(each) if each >= 0 else -1 for each in identities]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def slope_of_a_run(loop, layer, dtype=torch.float64):
    weights = {"t": torch.linspace(-1, 1, 32).view(4, 8)}
    emb = pe.init({"t": pe.Table(4, 8, dtype=dtype)}, {"f": pe.Feature("t", pooling=None)}, pe.sgd(), weights=weights)
    step = pe.make_step(lambda _, rows, __: (layer(rows["f"]) - 1).square().mean())

    def run(lr):
        state, _ = loop(
            step, pe.with_hyper(pe.TrainState(emb), lr=lr), [pe.Batch({"f": torch.arange(4).view(2, 2)})] * 3
        )
        return pe.lookup(state, {"f": torch.arange(4)})["f"].sum()

    return grad(run)(torch.tensor(0.5, dtype=torch.float64))


def attending(rows):
    return scaled_dot_product_attention(*[rows.unsqueeze(1)] * 3)


def attending_by_hand(rows):
    return (rows @ rows.mT / 8**0.5).softmax(-1) @ rows


@pytest.mark.parametrize(("layer", "plainly"), [(Square.apply, torch.square), (attending, attending_by_hand)])
def test_a_layer_with_a_backward_pass_of_its_own_has_the_derivative_of_plain_torch(layer, plainly):
    assert_close(slope_of_a_run(pe.scan, layer), slope_of_a_run(looped, plainly))


@pytest.mark.parametrize("loop", [pe.scan, looped])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_derivative_passes_straight_through_stochastic_rounding(loop, dtype):
    assert abs(slope_of_a_run(loop, torch.clone, dtype) / slope_of_a_run(looped, torch.clone) - 1) < 0.02


def test_creating_a_graph_is_refused_once_the_step_reads_something_else():
    settings, lr = {"factor": 1}, torch.tensor(0.1, requires_grad=True)
    last, _ = pe.scan(lambda x, _: (x * x * settings["factor"], ()), lr + 1, torch.ones(2))
    settings["factor"] = 2
    with pytest.raises(ValueError, match="another gradient"):
        torch.autograd.grad(last, lr, create_graph=True)
