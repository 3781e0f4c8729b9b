"""A loss that looks up where it likes. The oracle is autograd on whole tables."""

import traceback
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

import pure_embed as pe
from conftest import exhaustive_when
from helpers import MODES, ROOT, address, assert_close, assert_same, copied, jagged, one_table, optimizer, random_bags
from pure_embed._compile import stand_ins
from pure_embed_kernels.call.layout_json import parse
from pure_embed_kernels.operators import call_sites

ROWS, DIM, CHOSEN = 64, 8, 4


def two_layers(read, keys, x):
    """They share a table, and the second one's ids depend on the first one's rows."""
    for _ in range(2):
        scores, ids = (x @ keys.T).topk(CHOSEN)
        x = x + read(ids, scores.softmax(-1))
    return x.square().mean()


def memory_loss(state, x):
    def read(ids, shares):
        offsets = CHOSEN * torch.arange(len(ids) + 1, device=ids.device)
        return pe.lookup(state, {"f": pe.Jagged(ids.flatten(), offsets, shares.flatten())})["f"]

    return two_layers(read, state.dense.params, x)


def dense_loss(table, keys, x):
    return two_layers(lambda ids, shares: (table[ids] * shares.unsqueeze(-1)).sum(1), keys, x)


def memory(device="cpu", lr=0.5, **options):
    table = torch.randn(ROWS, DIM, generator=torch.Generator().manual_seed(1)).bfloat16()
    keys = torch.randn(ROWS, DIM, generator=torch.Generator().manual_seed(2))
    emb = one_table(table, pe.sgd(lr), device, **options)
    return pe.TrainState(emb, pe.dense.init(keys.to(device), pe.sgd(0.1)))


def values_of(state):
    every_row = {"f": torch.arange(ROWS, device=state.embeddings.device)}
    return pe.lookup(state, every_row)["f"].cpu(), state.dense.params.cpu()


def after_dense_steps(state, batches, lr=0.5):
    table, keys = values_of(state)
    for x in batches:
        grads = grad(dense_loss, argnums=(0, 1))(table, keys, x)
        table, keys = table - lr * grads[0], keys - 0.1 * grads[1]
    return table, keys


def by_the_two_functions(state, x):
    loss, grads = pe.value_and_grad(memory_loss)(state, x)
    return pe.apply_gradients(state, grads), loss


STEP = pe.make_step(memory_loss, takes_state=True)
LOOPS = {
    "eager": lambda state, batches: pe.fit(STEP, state, batches, progress=False).state,
    "by the two functions": lambda state, batches: pe.fit(by_the_two_functions, state, batches, progress=False).state,
    "jit": lambda state, batches: pe.fit(pe.jit(by_the_two_functions), state, batches, progress=False).state,
    "scan": lambda state, batches: pe.scan(STEP, state, batches)[0],
}
TABLES = {"plain": {}, "keyed": {"keyed": True}, "half": {"dtype": torch.float16, "stochastic_rounding": False}}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("loop", LOOPS)
@exhaustive_when(lambda case: case.loop in ("jit", "scan") and (case.loop, case.table) != ("scan", "keyed"))
def test_two_layers_on_one_table_train_as_under_dense_autograd_and_copy_nothing(real_device, loop, table):
    start, batches = memory(real_device, **TABLES[table]), torch.randn(3, 16, DIM)
    want, before, place = after_dense_steps(start, batches), values_of(start), address(start.embeddings)
    later = LOOPS[loop](start, batches.to(real_device))
    assert (address(later.embeddings), later.step) == (place, 3)
    assert_same(values_of(later), want, 5e-3 if table == "half" else 1e-5)
    assert_same(values_of(start), before)


@pytest.mark.parametrize("wrap", ["eager", "jit"])
@exhaustive_when(lambda case: case.wrap == "jit")
def test_each_member_of_a_sweep_has_its_own_ids(real_device, wrap):
    start, batches = memory(real_device), torch.randn(2, 16, DIM)
    step, states = MODES[wrap](vmap(STEP, (0, None))), pe.sweep(start, lr=[0.5, 9.0]).state
    for x in batches:
        states, _ = step(states, x.to(real_device))
    assert_same(values_of(pe.take(states, 1)), after_dense_steps(start, batches, lr=9.0), 1e-4)


def test_a_hypergradient_passes_through_computed_weights():
    start, (first, second) = memory(), torch.randn(2, 16, DIM)

    def ours(lr, x):
        return memory_loss(STEP(pe.with_hyper(start, lr=lr), x)[0], second)

    def dense(lr, x):
        table, keys = values_of(start)
        grads = grad(dense_loss, argnums=(0, 1))(table, keys, x)
        return dense_loss(table - lr * grads[0], keys - 0.1 * grads[1], second)

    assert_same(*(grad(each, argnums=(0, 1))(torch.tensor(0.5), first) for each in (ours, dense)), 1e-5)


@pytest.mark.parametrize("pooling", ["sum", "mean", "sqrtn", None])
@pytest.mark.parametrize("options", [{"padding_id": 2}, {"bad_ids": "skip"}, {"keyed": True, "padding_id": 2}], ids=str)
@exhaustive_when(lambda case: case.device == "triton" or "padding_id" not in case.options)
def test_computed_weights_get_the_gradient_that_a_lookup_gives_them(device, pooling, options):
    emb = one_table(torch.randn(5, 3), device=device, pooling=pooling, max_norm=1.0, **options)
    bags = random_bags(5 if options == {"padding_id": 2} else 7, 9, weighted=True, device=device, spare=2)

    def loss(emb, weights):
        return pe.lookup(emb, {"f": pe.Jagged(bags.values, bags.offsets, weights)})["f"].sin().sum()

    state = pe.TrainState(emb, pe.dense.init(bags.weights, pe.sgd()))
    _, grads = pe.value_and_grad(lambda state: loss(state, state.dense.params))(state)
    assert_close(grads.dense, grad(loss, argnums=1)(emb, bags.weights))


IDS = torch.tensor([[1, 2], [2, 3]])
FORMS = {
    "a dict": lambda emb: pe.lookup(emb, {"f": IDS})["f"],
    "columns": lambda emb: pe.lookup(emb, pe.Columns(["f"], IDS.unsqueeze(1)), joined=True),
    "packed": lambda emb: pe.lookup(emb, pe.pack(emb, {"f": IDS}), joined=True),
    "two lookups": lambda emb: pe.lookup(emb, {"f": IDS[:, 0]})["f"] + pe.lookup(emb, {"f": IDS[:, 1]})["f"],
    "written to afterwards": lambda emb: written_to(emb, IDS.clone()),
    "beside one that is not used": lambda emb: (pe.lookup(emb, {"f": IDS + 1}), pe.lookup(emb, {"f": IDS}))[1]["f"],
}


def written_to(emb, ids):
    rows = pe.lookup(emb, {"f": ids})["f"]
    ids.zero_()
    return rows.mul_(2) / 2


@pytest.mark.parametrize("form", FORMS)
def test_each_touched_row_is_updated_once_and_no_other(form):
    emb = one_table(torch.randn(5, 3), optimizer("adam"))
    _, grads = pe.value_and_grad(lambda emb: FORMS[form](emb).square().sum() / 2)(emb)
    assert_same(pe.apply_gradients(emb, grads), pe.update(emb, {"f": IDS}, pe.lookup(emb, {"f": IDS})), 1e-6)


def test_a_table_that_is_used_whole_is_tied_and_one_under_no_grad_is_not():
    def loss(read, whole):
        with torch.no_grad():
            target = read(IDS + 1) + whole()[0]
        return F.cross_entropy((read(IDS) - target) @ whole().T, IDS[0])

    table = torch.randn(5, 3)
    emb = one_table(table)
    _, grads = pe.value_and_grad(lambda emb: loss(lambda ids: pe.lookup(emb, {"f": ids})["f"], lambda: emb.table("t")))(
        emb
    )
    place, want = address(emb), grad(lambda table: loss(lambda ids: table[ids].sum(1), lambda: table))(table)
    later = pe.apply_gradients(emb, grads)
    assert address(later) == place
    assert_close(later.table("t"), table - want)


def test_gradients_add_and_scale_and_bring_the_next_extra():
    def loss(state, x):
        return pe.with_extra((memory_loss(state, x), {"x": x}), state.extra + x.sum())

    state, (first, second) = memory().replace(extra=torch.zeros(())), torch.randn(2, 16, DIM)
    (_, aux), one = pe.value_and_grad(loss, has_aux=True)(state, first)
    _, two = pe.value_and_grad(loss, has_aux=True)(state.replace(extra=one.extra), second)
    mean = sum([one, two, -one]) / 2 + torch.tensor(0.5) * (one - 0 * two)
    want, _ = pe.make_step(loss, takes_state=True, has_aux=True)(state, pe.MicroBatches([first, second]))
    assert_same(pe.apply_gradients(state, mean), want, 1e-6)
    assert_same((aux, want.extra), ({"x": first}, first.sum() + second.sum()))
    assert_same(values_of(pe.apply_gradients(state, mean, where=torch.tensor(False))), values_of(state))


def test_every_option_of_a_step_works_with_the_state():
    def of_rows(w, rows, _, key, tables):
        return (F.dropout(rows["f"]) @ w + pe.random.normal(key)).square().mean() + tables["t"].sum(), key

    def of_the_state(state, batch, key, tables):
        assert state.key == key
        return of_rows(state.dense.params, pe.lookup(state, batch.ids), None, key, tables)

    options = {"has_aux": True, "with_key": True, "clip_norm": 0.1, "loss_scale": 8, "skip_nonfinite": True}
    options |= {"tied": ["t"], "sample": lambda key, _: pe.Batch({"f": pe.random.randint(key, 4, 0, 5)})}
    state = pe.TrainState(one_table(torch.randn(5, 3)), pe.dense.init(torch.ones(3), pe.adam()))
    got = pe.make_step([of_the_state] * 2, takes_state=True, **options)(state, pe.MicroBatches([0, 1]))
    assert_same(got, pe.make_step([of_rows] * 2, **options)(state, pe.MicroBatches([0, 1])), 1e-6)


def test_lookups_that_do_not_depend_on_each_other_are_one_call_when_compiled():
    tables = {"a": pe.Table(9, 4), "b": pe.Table(9, 4), "c": pe.Table(9, 2, keyed=True)}
    emb = pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.sgd())

    def read(emb, ids, bags):
        first = [
            pe.lookup(emb, {name: each})[name] for name, each in (("b", bags), ("c", ids), ("a", ids + 1), ("b", ids))
        ]
        return first, pe.lookup(emb, {"a": first[0].argmax(-1)})

    compiled = pe.jit(read)
    with mock.patch.object(call_sites, "lookup", wraps=call_sites.lookup) as calls:
        compiled(emb, IDS, jagged([1, 2, 3], [0, 1, 3]))
    assert calls.call_count == 2
    for size in (2, 5, 7):
        given = emb, torch.randint(8, (size, 2)), random_bags(9, size + 1)
        assert_same(compiled(*given), read(*given))


SIDE_BY_SIDE = {
    "stacked": lambda a, b, c: torch.stack([b, a], 1).flatten(1).cumsum(1) * c.sum(),
    "concatenated": lambda a, b, c: torch.cat([c, b, a], -1).cumsum(1),
}


@pytest.mark.parametrize("how", SIDE_BY_SIDE)
@pytest.mark.parametrize("backend", ["auto", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_rows_that_a_compiled_loss_puts_side_by_side_are_written_so(real_device, how, backend):
    tables = {"a": pe.Table(9, 4), "b": pe.Table(9, 4), "c": pe.Table(9, 2, keyed=True)}
    features = {"a": pe.Feature("a", pooling="max"), "b": pe.Feature("b", pooling=None), "c": pe.Feature("c")}
    state = pe.TrainState(pe.init(tables, features, pe.adam(0.1), device=real_device))

    def loss(state, ids):
        return SIDE_BY_SIDE[how](*(pe.lookup(state, {name: each})[name] for name, each in ids.items())).sin().sum()

    def batch(size):
        ids = {"a": random_bags(9, size), "b": torch.randint(9, (size,)), "c": torch.randint(9, (size, 2))}
        return {name: each.to(real_device) for name, each in ids.items()}

    step = pe.make_step(loss, takes_state=True)
    compiled = pe.jit(step, backend=backend)
    compiled(copied(state), batch(3))
    with mock.patch.object(stand_ins, "parse", wraps=parse) as calls:
        compiled(copied(state), batch(3))
    joined = [parse(*call.args).joined_width for call in calls.call_args_list]
    assert joined == {"stacked": [8, 0, 0], "concatenated": [10, 10]}[how]
    for ids in map(batch, (3, 5)):
        assert_same(compiled(copied(state), ids), step(copied(state), ids), 1e-5)


BAD = {
    "an update": (lambda emb: pe.update(emb, {}, {}), "can only read the tables"),
    "another rate": (lambda emb: pe.with_hyper(emb, lr=1), "can only read the tables"),
    "a vmap": (lambda emb: vmap(lambda ids: pe.lookup(emb, {"f": ids}))(IDS), "inside a vmap or a grad of its own"),
    "a bad id": (lambda emb: pe.lookup(emb, {"f": IDS + 9}), "Feature 'f' has id"),
    "many numbers": (lambda emb: pe.lookup(emb, {"f": IDS})["f"], "a tensor of one number"),
}


@pytest.mark.parametrize("case", BAD)
def test_what_a_loss_cannot_do_is_named_and_loses_nothing(case):
    emb = one_table(torch.ones(5, 3))
    before = copied(emb)
    with pytest.raises((ValueError, IndexError, TypeError), match=BAD[case][1]):
        pe.value_and_grad(BAD[case][0])(emb)
    assert_same(emb, before)


@pytest.mark.parametrize(
    "run",
    [
        lambda step, *both: step(*both),
        lambda step, state, x: pe.fit(pe.jit(step), state, [x], progress=False),
        lambda step, state, x: pe.scan(vmap(step, (0, None)), pe.stack([state]), [x]),
    ],
    ids=["eager", "fit and jit", "scan and vmap"],
)
def test_an_error_in_a_loss_is_not_buried(run):
    with pytest.raises(RuntimeError, match=r"cannot be multiplied|Expected size") as caught:
        run(STEP, memory(), torch.ones(2, DIM + 1))
    lines = "".join(traceback.format_exception(caught.value)).splitlines()
    assert sum(str(ROOT / "pure_embed") in line for line in lines) <= 2
    assert ("in two_layers" in "".join(lines), len(lines) < 40) == (True, True)


TAKING_A_STATE = {
    "lookup": lambda x: pe.lookup(x, {"f": IDS}),
    "update": lambda x: pe.update(x, {"f": IDS}, {"f": torch.ones(2, 4)}),
    "pack": lambda x: pe.pack(x, {"f": IDS}),
    "with_weights": lambda x: pe.with_weights(x, {"t": torch.ones(5, 4)}),
    "with_rows": lambda x: pe.with_rows(x, "t", IDS[0], torch.ones(2, 4)),
    "rebuild": lambda x: pe.rebuild(x, optimizer=pe.adam()),
    "quantize": lambda x: pe.quantize(x, 8),
    "top_k": lambda x: pe.retrieval.top_k(x, "t", torch.ones(1, 4), 2),
    "to_torch": lambda x: pe.convert.to_torch(x, "f").weight.detach(),
    "prefetch": lambda x: pe.distributed.prefetch(x, {"f": IDS}),
    **{
        f"sparse.{name}": lambda x, name=name: getattr(pe.sparse, name)(
            x, pe.sparse.gradient(x, {"f": IDS}, torch.ones(2, 4))
        )
        for name in ("norm", "rows", "coalesce", "update")
    },
}


@pytest.mark.parametrize("name", TAKING_A_STATE)
def test_a_function_of_tables_takes_a_whole_state(name):
    state = pe.TrainState(one_table(torch.randn(5, 4)), extra=torch.ones(()))
    got, want = TAKING_A_STATE[name](state), TAKING_A_STATE[name](state.embeddings)
    assert_same(got, state.replace(embeddings=want) if isinstance(want, pe.Embeddings) else want)
