"""Stacks of states under vmap."""

import pytest
import torch
from torch.func import vmap

import pure_embed as pe
from conftest import exhaustive_when
from helpers import (
    MODES,
    OPTIMIZERS,
    POOLINGS,
    address,
    assert_same,
    copied,
    descend,
    one_table,
    optimizer,
    random_bags,
)

RATES = [0.3, 0.1, 0.02]


def member(label="rowwise", device="cpu", dtype=torch.float32, lr=0.1, seed=0, poolings=POOLINGS):
    tables = {"t": pe.Table(12, 5, dtype=dtype), "u": pe.Table(7, 5, dtype=dtype, frozen=seed == 1)}
    features = {str(pooling): pe.Feature("tu"[i % 2], pooling=pooling) for i, pooling in enumerate(poolings)}
    return pe.init(tables, features, optimizer(label, lr=lr), seed=seed, device=device)


def members(*arguments, **options):
    return [member(*arguments, lr=lr, seed=seed, **options) for seed, lr in enumerate(RATES)]


def some_ids(emb):
    def bags(name):
        offsets = torch.cat([torch.zeros(1).long(), torch.randint(9, (3,)).sort().values])
        fields = [torch.randint(7, (8,)), offsets, *([torch.rand(8)] * (name == "mean"))]
        return pe.Jagged(*(field.to(emb.device) for field in fields))

    return {name: bags(name) for name in emb.features}


@pytest.mark.parametrize("label", OPTIMIZERS)
@exhaustive_when(lambda case: case.device == "triton" and case.label not in ("rowwise", "adam"))
def test_each_member_equals_its_solo_run_with_every_optimizer(device, label):
    solo = members(label, device, poolings=["sum"])
    stacked = pe.stack(solo)
    for ids in [some_ids(solo[0]) for _ in range(2)]:
        stacked, solo = vmap(descend, in_dims=(0, None))(stacked, ids), [descend(each, ids) for each in solo]
    assert_same(pe.unstack(stacked), solo, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shared", [True, False], ids=["shared batch", "own batches"])
@exhaustive_when(lambda case: case.device != "reference" and case.dtype != torch.float32)
def test_every_pooling_and_dtype(device, dtype, shared):
    solo = members("rowwise", device, dtype)
    batches = [some_ids(solo[0])] * 3 if shared else [some_ids(solo[0]) for _ in RATES]
    stacked = vmap(descend, in_dims=(0, None if shared else 0))(
        pe.stack(solo), batches[0] if shared else pe.stack(batches)
    )
    assert_same(pe.unstack(stacked), list(map(descend, solo, batches)), 1e-6)


def test_one_state_and_many_batches(device):
    emb = member(device=device)
    batches = [some_ids(emb) for _ in RATES]
    assert_same(
        pe.unstack(vmap(descend, in_dims=(None, 0))(emb, pe.stack(batches))),
        [descend(emb, ids) for ids in batches],
        1e-6,
    )


@pytest.mark.parametrize("mode", ["eager", "jit"])
@exhaustive_when(lambda case: case.kernel_device == "triton")
def test_nested_vmaps(kernel_device, mode):
    solo = members(device=kernel_device)
    batches = [some_ids(solo[0]) for _ in range(2)]
    step = MODES[mode](vmap(vmap(descend, in_dims=(0, None))))
    got = [pe.unstack(row) for row in pe.unstack(step(pe.stack([pe.stack(solo)] * 2), pe.stack(batches)))]
    assert_same(got, [[descend(each, ids) for each in solo] for ids in batches], 1e-6)


def test_dropout_under_nested_vmaps_follows_each_key():
    x, keys = torch.ones(4, 9), torch.arange(6).view(2, 3).T
    want = [[pe.dropout(x, 0.5, key) for key in row] for row in keys.tolist()]
    assert torch.equal(vmap(vmap(lambda key: pe.dropout(x, 0.5, key)))(keys), torch.stack([*map(torch.stack, want)]))


def test_a_sweep_under_plain_compile_copies_nothing():
    stacked = pe.stack(members())
    place = address(stacked)
    assert address(MODES["compile"](vmap(descend, in_dims=(0, None)))(stacked, some_ids(member()))) == place


@pytest.mark.exhaustive
def test_a_compiled_sweep_copies_nothing_and_keeps_its_history(real_device):
    def loss_fn(w, rows, _, key):
        return sum((pe.dropout(each, 0.2, key) @ w).square().sum() for each in rows.values())

    def start(lr, seed):
        dense = pe.dense.init(torch.ones(5, device=real_device), pe.adam(lr))
        return pe.TrainState(member(device=real_device, lr=lr, seed=seed, poolings=["sum", "mean"]), dense)

    sweep, solo_step = pe.sweep(start, lr=RATES, seed=[0, 2]), pe.make_step(loss_fn, with_key=True, clip_norm=1)
    step, state, place = pe.jit(vmap(solo_step, in_dims=(0, None))), sweep.state, address(sweep.state.embeddings)
    solo = start(0.1, 2)
    for batch in [pe.Batch(some_ids(solo.embeddings)) for _ in range(3)]:
        state, solo = step(state, batch)[0], solo_step(solo, batch)[0]
    assert address(state.embeddings) == place
    assert_same(sweep.pick(state, lr=0.1, seed=2), solo, 1e-5)
    assert_same(sweep.pick(sweep.state, 3), start(0.1, 2))


def test_threads_share_out_a_large_sweep():
    emb, ids = one_table(torch.rand(5000, 16), optimizer("rowwise")), {"f": (torch.rand(2000, 10) ** 9 * 5000).long()}
    stacked = vmap(descend, in_dims=(0, None))(pe.sweep(emb, lr=RATES).state, ids)
    assert_same(pe.unstack(stacked), [descend(pe.with_hyper(emb, lr=lr), ids) for lr in RATES])


def test_a_member_that_diverges_leaves_the_others_alone(device):
    emb, ids = one_table(torch.rand(9, 5), device=device), {"f": random_bags(9, 5, device=device)}
    stacked = pe.sweep(emb, lr=[0.1, 1e30]).state
    solo = pe.with_hyper(copied(emb), lr=0.1)
    for _ in range(4):
        stacked, solo = vmap(descend, in_dims=(0, None))(stacked, ids), descend(solo, ids)
    assert stacked.table("t")[1].isnan().any()
    assert_same(pe.unstack(stacked)[0], solo, 1e-6)


def test_a_grid_is_in_row_major_order():
    sweep = pe.sweep(pe.TrainState(one_table([1])), lr=torch.tensor([1, 2]), weight_decay=(0, 0.5, 0.75))
    assert sweep.shape == (2, 3)
    assert sweep.state.embeddings.hyper("t")["lr"].tolist() == [1, 1, 1, 2, 2, 2] == [p["lr"] for p in sweep.points]
    assert sweep.pick(sweep.state, lr=2, weight_decay=0.5).embeddings.hyper("t") == {"lr": 2, "weight_decay": 0.5}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pe.stack([]), "number of states"),
        (lambda: pe.stack([one_table([1]), one_table([1], pe.adam())]), "State 1 differs from state 0"),
        (lambda: pe.unstack(one_table([1])), "not a stack"),
        (lambda: pe.sweep(one_table([1]), lr=range(10**12)), "number of points"),
        (lambda: (s := pe.sweep(one_table([1]), lr=[1, 2])).pick(s.state, lr=3), "0 members match"),
    ],
)
def test_bad_stacks(call, message):
    with pytest.raises(ValueError, match=message):
        call()
