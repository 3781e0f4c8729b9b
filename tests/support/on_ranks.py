"""The scenarios of `test_sharding.py`. Every rank runs `python on_ranks.py FOLDER SCENARIO...`, as under torchrun.

A rank writes one line for each scenario, which holds the traceback if it failed.
"""

import contextlib
import dataclasses
import datetime
import itertools
import json
import os
import subprocess
import sys
import time
import traceback
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import composition
import pure_embed as pe
from helpers import (
    OPTIMIZERS,
    POOLINGS,
    ROOT,
    address,
    assert_close,
    assert_same,
    by_key,
    code_of,
    copied,
    descend,
    jagged,
    leaves,
    optimizer,
    random_bags,
    tree_map,
)
from pure_embed._tables import allocate
from pure_embed_kernels import collectives, devices

PLACEMENTS = {"replicated": "replicated", "whole": 1, "rows": "rows", "columns": "columns"}
folder = mesh = rank = ranks = None


def both(tables, features, chosen, placements=None, **options):
    """The state in one process, and this rank's part of it."""
    plan = pe.distributed.plan(
        tables, features, chosen, ranks=ranks, overrides=placements or {n: PLACEMENTS[n.split()[0]] for n in tables}
    )
    return pe.init(tables, features, chosen, seed=3, **options), pe.distributed.init(
        tables, features, chosen, plan=plan, mesh=mesh, seed=3, **options
    )


def every_placement(chosen, poolings=("sum",), **options):
    tables = dict.fromkeys(PLACEMENTS, pe.Table(11, 5, **options)) | {"rows of one": pe.Table(1, 5, **options)}
    return both(tables, {f"{t} {p}": pe.Feature(t, pooling=p) for t in tables for p in poolings}, chosen)


def batches(emb, sizes, spill=0):
    """The joined ids, and this rank's, whose values past the last offset are padding."""
    whole, mine, (low, high) = {}, {}, (sum(sizes[:rank]), sum(sizes[: rank + 1]))
    for number, (name, feature) in enumerate(emb.features.items()):
        rows = emb.tables[feature.table].rows + spill
        if feature.pooling is None or number % 3 == 0:
            whole[name] = torch.randint(-spill, rows, (sum(sizes), 2))
            mine[name] = whole[name][low:high]
        else:
            whole[name] = bags = random_bags(rows, sum(sizes), 5, feature.pooling != "max", low=-spill)
            start = bags.offsets[low]
            mine[name] = pe.Jagged(
                bags.values[start:],
                bags.offsets[low : high + 1] - start,
                tree_map(lambda x, s=start: x[s:], bags.weights),
            )
    return whole, mine, slice(low, high)


def sizes_of_steps():
    return [[3, 1, 2][:ranks], [0, 4, 1][:ranks], [2, 0, 0][:ranks]]


def follow(single, sharded, spill=0, tolerance=1e-5):
    assert_same(pe.distributed.gather(sharded), single)
    first, start = sharded, copied(single)
    for sizes in sizes_of_steps():
        whole, mine, share = batches(single, sizes, spill)
        rows = pe.lookup(single, whole)
        assert_same(pe.lookup(sharded, mine), {name: each[share] for name, each in rows.items()}, tolerance)
        grads = tree_map(torch.randn_like, rows)
        own, place = {name: each[share] for name, each in grads.items()}, address(sharded)
        norms = [
            pe.sparse.norm(e, pe.sparse.gradient(e, i, g)) for e, i, g in ((sharded, mine, own), (single, whole, grads))
        ]
        assert_close(*norms, tolerance)
        single, sharded = pe.update(single, whole, grads), pe.update(sharded, mine, own)
        assert address(sharded) == place
    assert_same(pe.distributed.gather(sharded), single, tolerance)
    assert_same(pe.distributed.gather(first), start)


def joined_rows_lie_side_by_side(pooling="sum"):
    """Tables of two widths take turns, and one feature of each has single ids, which travel by id."""
    placements = {f"{placement} {dim}": PLACEMENTS[placement] for placement in PLACEMENTS for dim in (3, 5)}
    tables = {name: pe.Table(11, int(name[-1])) for name in placements}
    features = {f"{name} {length}": pe.Feature(name, pooling=pooling) for length in (1, 5) for name in tables}
    single, sharded = both(tables, features, optimizer("rowwise"), placements)
    whole = {name: torch.randint(11, (2 * ranks, int(name[-1]))) for name in features}
    share = slice(2 * rank, 2 * rank + 2)
    mine = {name: ids[share] for name, ids in whole.items()}
    for _ in range(3):
        rows = pe.lookup(single, whole, joined=True)
        assert_close(pe.lookup(sharded, mine, joined=True), rows[share], 1e-5)
        single, sharded = pe.update(single, whole, rows), pe.update(sharded, mine, rows[share])
    assert_same(pe.distributed.gather(sharded), single, 1e-5)


def summed_over_ranks(tensor):
    dist.all_reduce(total := tensor.detach().clone())
    return total


def derivatives_and_rows(single, sharded, spill=0):
    """Ranks have batches of unlike sizes, and some have none."""
    for sizes in sizes_of_steps()[:2]:
        whole, mine, _ = batches(single, sizes, spill)

        def after_two_steps(lr, emb, ids):
            later = descend(descend(pe.with_hyper(emb, lr=lr), ids), ids)
            return sum(rows.sin().sum() for rows in pe.lookup(later, ids).values()), later

        lr = torch.tensor(0.1, dtype=torch.float64)
        want, trained = torch.func.grad(after_two_steps, has_aux=True)(lr, single, whole)
        got, later = torch.func.grad(after_two_steps, has_aux=True)(lr, sharded, mine)
        assert_close(summed_over_ranks(got), want, 1e-4)
        assert_same(*(pe.lookup(emb, whole) for emb in (later, trained)), 1e-5)
        assert_same(*([emb.skipped_ids(name) for name in whole] for emb in (later, trained)))
        _, slope = torch.func.jvp(lambda lr, ids=mine: after_two_steps(lr, sharded, ids)[0], (lr,), (lr / lr,))
        assert_close(summed_over_ranks(slope), want, 1e-4)

        grad = pe.sparse.gradient(sharded, mine, pe.lookup(sharded, mine))
        joined = pe.sparse.gradient(single, whole, pe.lookup(single, whole))
        for name, (ids, _) in pe.sparse.rows(sharded, grad).items():
            listed = [each[:, None] == torch.arange(11) for each in (ids, pe.sparse.rows(single, joined)[name][0])]
            assert_same(summed_over_ranks(listed[0].sum(0)), listed[1].sum(0))
        coalesced = pe.sparse.update(sharded, pe.sparse.coalesce(sharded, grad))
        assert_same(*(pe.lookup(emb, whole) for emb in (coalesced, pe.sparse.update(single, joined))), 1e-5)


def a_derivative_of_keyed_tables_that_grow():
    single, sharded = keyed_pair(admit=0.8)
    keys = torch.randint(-9, 9, (2 * ranks, 3)) << 58

    def after_a_step(lr, emb, own):
        ids = dict.fromkeys(emb.features, own)
        return sum(rows.sin().sum() for rows in pe.lookup(descend(pe.with_hyper(emb, lr=lr), ids), ids).values())

    slope = torch.func.grad(after_a_step)
    got = slope(torch.tensor(0.1), sharded, keys[2 * rank : 2 * rank + 2])
    assert_close(summed_over_ranks(got), slope(torch.tensor(0.1), single, keys), 1e-4)


def a_derivative_of_a_clipped_training_step():
    dense, step = pe.dense.init(torch.ones(5), pe.sgd(0.1)), pe.make_step(loss_fn, clip_norm=0.5)
    single, sharded = (pe.TrainState(emb, dense) for emb in every_placement(optimizer("rowwise"), ["mean"]))
    (whole, mine, share), target = batches(single.embeddings, [3, 2, 4][:ranks]), torch.randn(sum([3, 2, 4][:ranks]))

    def second_loss(lr, state, batch):
        return step(step(pe.with_hyper(state, lr=lr, dense_lr=lr), batch)[0], batch)[1]

    slope, lr = torch.func.grad(second_loss), torch.tensor(0.1)
    got = slope(lr, sharded, pe.Batch(mine, target[share]))
    assert_close(summed_over_ranks(got) / ranks, slope(lr, single, pe.Batch(whole, target)), 1e-4)
    with pytest.raises(IndexError, match="On rank 1: Feature 'rows mean' has id 11"):
        slope(lr, sharded, pe.Batch({"rows mean": torch.tensor([11 * (rank == 1)])}, target[:1]))


def a_bag_across_two_shards():
    weights = {"t": torch.tensor([[2.0], [3], [7], [20]])}
    _, emb = both(
        {"t": pe.Table(4, 1)}, {"f": pe.Feature("t", pooling="mean")}, pe.sgd(), {"t": "rows"}, weights=weights
    )
    assert emb.table("t").flatten().tolist() == [[2, 3], [7, 20], []][rank]
    assert_close(pe.lookup(emb, {"f": jagged([0, 1, 2], [0, 3])})["f"], [[4]])


def unpooled_jagged_ids():
    tables = dict.fromkeys(PLACEMENTS, pe.Table(11, 5))
    single, sharded = both(tables, {name: pe.Feature(name, pooling=None) for name in tables}, pe.sgd(0.1 / ranks))
    ids = dict.fromkeys(tables, random_bags(11, 3, weighted=True, spare=2))
    assert_same(pe.lookup(sharded, ids), pe.lookup(single, ids))
    assert_same(
        pe.distributed.gather(descend(sharded, ids))._buffers,
        descend(pe.with_hyper(single, lr=0.1), ids)._buffers,
        1e-6,
    )


def on_triton():
    import interpreter

    interpreter.prepare()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(devices.BACK_ENDS, "cpu", devices.cuda_kernels)
        follow(*every_placement(optimizer("rowwise"), dtype=torch.bfloat16), tolerance=1e-2)


def on_a_gpu():
    global mesh
    mesh, device = init_device_mesh("cuda", (ranks,), backend_override={0: "gloo"}), torch.device("cuda", 0)
    tables = dict.fromkeys(PLACEMENTS, pe.Table(11, 5))
    features = {f"{t} {p}": pe.Feature(t, pooling=p) for t in tables for p in ("mean", "max")}
    single, sharded = both(tables, features, optimizer("rowwise"), device=device)
    single, first, start = single.to("cpu"), sharded, single
    for sizes in sizes_of_steps():
        whole, mine, _ = batches(single, sizes)
        single, sharded = descend(single, whole), descend(sharded, tree_map(lambda x: x.to(device), mine))
    pe.distributed.save(sharded, folder / "from a GPU")
    loaded = pe.distributed.load(folder / "from a GPU", mesh=mesh, device=device)
    assert_same(pe.distributed.gather(loaded).to("cpu"), single, 1e-5)
    assert_same(pe.distributed.gather(first), start)

    tables["keyed"] = pe.Table(2, 5, keyed=True)
    setting = tables, {name: pe.Feature(name) for name in tables}, optimizer("rowwise")
    plan = pe.distributed.plan(*setting, ranks=ranks, overrides=PLACEMENTS | {"keyed": "rows"})
    plan = dataclasses.replace(plan, place=dict.fromkeys(tables, "host"))
    keys = torch.randint(11, (ranks, 4, 3))
    single = descend(pe.init(*setting), dict.fromkeys(tables, keys.flatten(0, 1)))
    ids = dict.fromkeys(tables, keys[rank].to(device))
    pe.distributed.save(
        descend(pe.distributed.init(*setting, plan=plan, mesh=mesh, device=device), ids), folder / "host"
    )
    whole = pe.distributed.gather(pe.distributed.load(folder / "host", mesh=mesh, plan=plan, device=device)).to("cpu")
    assert_same(*(pe.lookup(emb, dict.fromkeys(tables, torch.arange(11))) for emb in (whole, single)), 1e-5)


def loss_fn(w, rows, target):
    return (sum(rows.values()) @ w - target).square().mean()


def a_compiled_step_with_clipping_and_skipping():
    dense, eager = (
        pe.dense.init(torch.ones(5), pe.adagrad(0.1)),
        pe.make_step(loss_fn, clip_norm=0.5, skip_nonfinite=True),
    )
    single, sharded = (pe.TrainState(emb, dense) for emb in every_placement(optimizer("rowwise"), ["mean"]))
    step, place, first, start = pe.jit(eager), address(sharded.embeddings), sharded, copied(single)
    for number, sizes in enumerate([[3, 2, 4][:ranks]] * 2 + [[0, 2, 4][:ranks]]):
        (whole, mine, share), target = batches(single.embeddings, sizes), torch.randn(sum(sizes))
        target[0] /= number != 1  # on rank 0 alone
        (single, want), (sharded, loss) = (
            eager(single, pe.Batch(whole, target)),
            step(sharded, pe.Batch(mine, target[share])),
        )
        assert_close(loss, want)
    assert (address(sharded.embeddings), sharded.embeddings.step, sharded.dense.step) == (place, 2, 2)
    assert_same(pe.distributed.gather(sharded), single, 1e-5)
    assert_same(pe.distributed.gather(first), start)


def a_scan_of_joined_columns():
    single, sharded = (pe.TrainState(emb) for emb in every_placement(optimizer("rowwise")))
    step = pe.make_step(lambda _, rows, target: (rows.sum(-1) - target).square().mean(), joined=True)
    names = [f"{placement} sum" for placement in PLACEMENTS]
    ids, targets = torch.randint(11, (5, 2 * ranks, len(names))), torch.randn(5, 2 * ranks)
    share, start, place = slice(2 * rank, 2 * rank + 2), copied(single), address(sharded.embeddings)
    later, losses = pe.scan(step, sharded, pe.Batch(pe.Columns(names, ids[:, share]), targets[:, share]))
    assert address(later.embeddings) == place
    for number, loss in enumerate(losses):
        single, want = step(single, pe.Batch(pe.Columns(names, ids[number]), targets[number]))
        assert_close(loss, want)
    assert_same(pe.distributed.gather(later), single, 1e-5)
    assert_same(pe.distributed.gather(sharded), start)


def a_rank_without_samples_still_serves_its_rows():
    single, sharded = both({"t": pe.Table(11, 5)}, {"f": pe.Feature("t")}, pe.sgd(), {"t": "rows"})
    ids = {"f": torch.tensor([0, 10][: 2 * rank], dtype=torch.int64)}

    def beside_others(emb, ids):  # the compiler drops an empty part, and then sees no use for the lookup
        return torch.cat([pe.lookup(emb, ids)["f"], torch.ones(2, 5)]).sum()

    assert_close(pe.jit(beside_others)(sharded, ids), beside_others(single, ids))


def a_compiled_step_of_nothing_but_kernels_exchanges_its_rows():
    for placement in ("rows", "columns", "replicated", 0):
        single, sharded = both({"t": pe.Table(11, 5)}, {"f": pe.Feature("t")}, pe.sgd(0.1), {"t": placement})
        ids = torch.randint(11, (4, ranks, 3), generator=torch.Generator().manual_seed(0))
        by_jit = pe.jit(descend)(sharded, {"f": ids[0, rank]})
        by_scan, _ = pe.scan(lambda emb, each: (descend(emb, {"f": each}), ()), by_jit, ids[1:, rank])
        for each in ids:
            single = descend(single, {"f": each.flatten()})
        assert_same(pe.distributed.gather(by_scan), single, 1e-5)


def trained_across_hosts(own_mesh, state=None, on_step=None):
    setting = {"t": pe.Table(11, 5)}, {"f": pe.Feature("t")}, pe.adam(0.1)
    plan = pe.distributed.plan(*setting, ranks=ranks, overrides={"t": "rows"})
    state = state or pe.TrainState(pe.distributed.init(*setting, plan=plan, mesh=own_mesh))
    step = pe.make_step(lambda _, rows, __: rows["f"].square().mean())
    batches = [pe.Batch({"f": torch.tensor([number, 9 + rank])}) for number in range(int(state.step), 9)]
    return pe.fit(step, state, batches, on_step=on_step, progress=False).state


def losing_the_cable():
    """It runs in the namespaces of `test_two_hosts.py`, which alone have a device of this name."""
    tables = {}

    def on_step(number, state, _):
        tables[number] = state.embeddings.table("t").clone()
        if number == 3:
            pe.distributed.save(state, folder / "saved")
        if (number, rank) == (5, 1):
            time.sleep(1)  # so that the other rank has finished this step too
            subprocess.run(["ip", "link", "set", "cable", "down"], check=True)

    impatient = dist.DeviceMesh.from_group(dist.new_group(timeout=datetime.timedelta(seconds=10)), "cpu")
    trained_across_hosts(mesh)  # compiles
    with pytest.raises(RuntimeError, match="Timed out") as raised:
        trained_across_hosts(impatient, on_step=on_step)
    time.sleep(3)  # so that the other rank has given up too
    subprocess.run(["ip", "link", "set", "cable", "up"], check=True)  # or torchrun itself would wait for a long time
    last = raised.value.fit.state
    assert last.step == 5 and torch.equal(last.embeddings.table("t"), tables[5])


def resuming_with_the_cable():
    plan = pe.distributed.plan(
        {"t": pe.Table(11, 5)}, {"f": pe.Feature("t")}, pe.adam(), ranks=2, overrides={"t": "rows"}
    )
    saved = pe.distributed.load(folder / "saved", mesh=mesh, plan=plan)
    assert saved.step == 3
    assert_same(*(pe.distributed.gather(trained_across_hosts(mesh, start)) for start in (saved, None)))


def ranks_get_their_own_keys():
    step = pe.make_step(lambda _, rows, __, key: (rows["rows sum"].sum(), key), has_aux=True, with_key=True)
    _, (_, key) = step(pe.TrainState(every_placement(pe.sgd())[1]), pe.Batch({"rows sum": torch.tensor([0])}))
    dist.all_gather_object(keys := [None] * ranks, int(key))
    assert len(set(keys)) == ranks


def searching_and_sampling():
    single, sharded = every_placement(pe.sgd(), padding_id=8)
    torch.manual_seed(rank)
    queries, seen = torch.randn(3 * rank, 5), random_bags(11, 3 * rank)
    for table in ("replicated", "whole", "rows", "rows of one", "columns"):
        got, want = (pe.retrieval.top_k(emb, table, queries, 4, exclude=seen) for emb in (sharded, single))
        assert_same(got, want, 1e-6)
    with pytest.raises(ValueError, match="On rank 1: exclude has bad offsets"):
        pe.retrieval.top_k(sharded, "rows", torch.ones(1, 5), 4, exclude=jagged([0], [0, 1 + rank % 2]))

    def loss_fn(w, rows, _, extra):
        return pe.with_extra(torch.nn.functional.dropout(rows["rows sum"] @ w).sum(), extra + rank)

    def by_sign(param, grad, slots, hyper):
        return param - grad.sign(), {}

    step = pe.make_step(loss_fn, sample=lambda key, _: pe.Batch({"rows sum": pe.random.randint(key, 9, 0, 11)}))
    dense = pe.dense.init(torch.ones(5), pe.dense.optimizer(lambda _: {}, by_sign))
    (later, loss), (again, _) = (step(pe.TrainState(sharded, dense, torch.tensor(0)), None) for _ in range(2))
    assert_same(later, again)
    dist.all_gather_object(seen_by := [None] * ranks, (float(loss), later.dense.params.tolist()))
    assert (seen_by, later.extra) == ([seen_by[0]] * ranks, rank)


def a_fault_on_one_rank_raises_on_all():
    single, emb = every_placement(pe.sgd())
    good, grad, last = torch.tensor([0]), torch.ones(1, 5), ranks - 1
    faults = [
        (torch.tensor([11]), IndexError, r"has id 11, outside the range \[0, 11\)"),
        (jagged([0], [0, 2]), ValueError, "has bad offsets"),
    ]
    for name, (bad, kind, message) in itertools.product([f"{each} sum" for each in PLACEMENTS], faults):
        for call in (pe.lookup, lambda emb, ids: pe.update(emb, ids, dict.fromkeys(ids, grad))):
            with pytest.raises(kind, match=f"On rank {last}: Feature '{name}' {message}"):
                call(emb, {name: bad if rank == last else good})
    with pytest.raises(ValueError, match="ranks made different calls"):
        pe.lookup(emb, {"rows sum": good} | ({"whole sum": good} if rank else {}))
    with pytest.raises(ValueError, match="must be the same on every rank"):
        pe.update(emb, {"rows sum": good}, {"rows sum": grad}, where=torch.tensor(rank == 0))
    assert_same(pe.distributed.gather(emb), single)


def a_loss_looks_up_anywhere(wrap=lambda step: step):
    """With ids that follow from rows, weights that are computed, and unlike numbers of examples."""

    def loss(state, x):
        for name in state.embeddings.features:
            scores, ids = (x @ state.dense.params).topk(2)
            bags = pe.Jagged(ids.flatten(), 2 * torch.arange(x.shape[0] + 1), scores.softmax(-1).flatten())
            x = x + pe.lookup(state, {name: bags})[name]
        return x.square().mean()

    def by_the_two_functions(state, x):
        value, grads = pe.value_and_grad(loss)(state, x)
        return pe.apply_gradients(state, grads), value

    tables = dict.fromkeys(PLACEMENTS, pe.Table(11, 5)) | {"rows of keys": pe.Table(30, 5, keyed=True)}
    pair = both(tables, {name: pe.Feature(name, pooling="mean") for name in tables}, optimizer("rowwise"))
    dense, step = pe.dense.init(torch.randn(5, 11), pe.sgd(0.1)), pe.make_step(loss, takes_state=True)
    single, sharded = (pe.TrainState(emb, dense) for emb in pair)
    for run in (by_the_two_functions, wrap(step)):
        parts = torch.randn(sum(range(2, ranks + 2)), 5).split([*range(2, ranks + 2)])
        (single, want), (sharded, got) = step(single, torch.cat(parts)), run(sharded, parts[rank])
        assert_close(got, want)
    every_row = dict.fromkeys(tables, torch.arange(11))
    assert_same(*((pe.lookup(state, every_row), state.dense) for state in (sharded, single)), 1e-5)
    fewer = [pe.without_keys(state, "rows of keys", torch.arange(5)).embeddings for state in (sharded, single)]
    assert_same(*(emb.contains("rows of keys", torch.arange(rank, 11)) for emb in fewer))


def ranks_that_differ_are_refused():
    setting = {"rows": pe.Table(11, 5)}, {"f": pe.Feature("rows")}
    plan, ids = pe.distributed.plan(*setting, pe.sgd(), ranks=ranks), {"f": torch.tensor([0])}
    with pytest.raises(ValueError, match="their seed"):
        pe.distributed.init(*setting, pe.sgd(), plan=plan, mesh=mesh, seed=rank)
    with pytest.raises(ValueError, match="their hyperparameters"):
        pe.distributed.init(*setting, pe.sgd(0.1 + rank), plan=plan, mesh=mesh)
    _, emb = both(*setting, pe.sgd())
    with pytest.raises(ValueError, match="differ in their step, seed or hyperparameters"):
        pe.lookup(pe.with_hyper(emb, lr=0.1 + rank), ids)
    unlike = pe.TrainState(emb, pe.dense.init(torch.full((5,), float(rank)), pe.sgd()))
    with pytest.raises(ValueError, match=r"Call torch\.manual_seed"):
        pe.make_step(loss_fn)(unlike, pe.Batch(ids, torch.ones(1)))
    later = descend(emb, ids)
    with pytest.raises(ValueError, match="their step"):
        pe.distributed.save(later if rank else emb, folder / "unlike")


def ranks_choose_one_best_state_and_train_on_each_batch_as_it_came():
    _, emb = both({"rows": pe.Table(11, 5)}, {"f": pe.Feature("rows")}, pe.sgd())
    step, label = pe.make_step(lambda _, rows, label: 0 * rows["f"].sum() + label), torch.zeros(())
    result = pe.fit(
        step,
        pe.TrainState(emb),
        (pe.Batch({"f": torch.tensor([0])}, label.fill_(number)) for number in range(6)),
        evaluate=lambda state: (int(state.embeddings.step) - (1 + 4 * (rank == 1))) ** 2,
        every=1,
        progress=False,
    )
    assert (result.losses.tolist(), result.best.embeddings.step) == ([*range(6)], round(1 + 4 / ranks))


def nothing_guesses_the_number_of_examples():
    _, emb = both({"rows": pe.Table(11, 5)}, dict.fromkeys(("negative", "user"), pe.Feature("rows")), pe.sgd())
    batch = pe.Batch(
        {"negative": torch.arange(8), "user": torch.arange(3 if rank else 1)}, torch.tensor(4.0 * bool(rank))
    )

    def loss_of(**options):
        return pe.make_step(lambda _, rows, x: 0 * rows["user"].sum() + x, **options)(pe.TrainState(emb), batch)[1]

    with pytest.raises(ValueError, match="Pass examples="):
        loss_of()
    for examples in ("user", lambda batch: len(batch.ids["user"])):
        assert_close(loss_of(examples=examples), 12 * (ranks - 1) / (3 * ranks - 2))


def a_lookup_that_only_one_rank_uses_is_refused_on_all():
    single, emb = both({"rows": pe.Table(11, 5)}, dict.fromkeys("ab", pe.Feature("rows")), pe.sgd())
    ids = dict.fromkeys("ab", torch.arange(3))
    step = pe.make_step(lambda state, used: sum(map(pe.lookup(state, ids).get, used)).sum(), takes_state=True)
    with pytest.raises(ValueError, match="uses a lookup or a table that another's does not"):
        step(pe.TrainState(emb), "ab" if rank else "a")
    assert_close(step(pe.TrainState(emb), "a")[1], step(pe.TrainState(single), "a")[1])


def a_model_is_changed_and_served_where_it_lies():
    """With uneven and empty shares, `max_norm`, decay that is due, and several stretches for each table."""
    tables = dict.fromkeys(PLACEMENTS, pe.Table(23, 8, max_norm=0.4)) | {"rows of one": pe.Table(1, 8)}
    pair = trained(trained(both(tables, {name: pe.Feature(name) for name in tables}, optimizer("rowwise-global"))))
    narrower = {name: dataclasses.replace(table, dim=ranks + 1) for name, table in tables.items()}
    keyed = {name: dataclasses.replace(table, keyed=True) for name, table in tables.items()}
    changes = [
        pe.freeze,
        lambda emb: pe.quantize(emb, 4),
        lambda emb: pe.resize(emb, dict.fromkeys(tables, 40)),
        lambda emb: pe.resize(pe.quantize(emb, 8), dict.fromkeys(tables, 2)),
        lambda emb: pe.rebuild(emb, tables=narrower | {"new": pe.Table(5, 3)}, optimizer=pe.adam()),
        lambda emb: pe.rebuild(pe.rebuild(emb, tables=keyed), tables=tables),
        lambda emb: pe.with_rows(emb, "columns", torch.tensor([22, 0]), torch.arange(16.0).view(2, 8)),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(allocate._CHUNK, "cpu", 24)
        every_id = {name: torch.arange(table.rows) for name, table in tables.items()}
        assert_same(*(pe.lookup(pe.rebuild(emb, tables=keyed), every_id) for emb in pair), 1e-5)
        assert_same(*(pe.retrieval.top_k(emb, "columns", torch.eye(8)[rank:], 23) for emb in pair), 1e-5)
        for change in changes:
            single, sharded = map(change, pair)
            whole = pe.distributed.gather(sharded)
            assert_same(*({name: (e.table(name), e.slots(name)) for name in e.tables} for e in (whole, single)), 1e-5)


def no_rank_holds_more_than_its_own_share_and_a_stretch():
    tables = {"rows": pe.Table(40_000, 32, track=True), "columns": pe.Table(40_000, 32, track=True)}
    _, emb = both(tables, {name: pe.Feature(name) for name in tables}, pe.sgd())
    later, share = descend(emb, dict.fromkeys(tables, torch.arange(50))), emb.table("rows").nbytes
    with torch.profiler.profile(profile_memory=True) as profile:
        server = pe.patch(pe.quantize(emb, 8), pe.diff(later, since=0))
        pe.distributed.save([server, pe.freeze(later), pe.resize(later, {"rows": 39_000})], folder / "served")
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert share / 4 < largest <= share + 64


def a_bad_row_or_delta_on_one_rank_raises_on_all():
    _, emb = every_placement(pe.sgd())
    broken = pe.with_rows(emb, "rows", torch.tensor([10]), torch.full((1, 5), torch.nan))
    with pytest.raises(ValueError, match="On rank 1: Row 10 of table 'rows' has a NaN"):
        pe.quantize(broken, 8)
    delta = pe.diff(descend(emb, {"rows sum": torch.tensor([0])}), since=emb)
    pe.save(delta, folder / f"delta {rank}")
    dist.barrier()
    with pytest.raises(ValueError, match="On rank 1: The delta is for rank 0 of 2, but this state is for rank 1 of 2"):
        pe.patch(emb, pe.load(folder / "delta 0"))
    with pytest.raises(ValueError, match="but this state is for whole tables"):
        pe.patch(pe.distributed.gather(emb), delta)


KEYED = {name: placement for name, placement in PLACEMENTS.items() if name != "columns"}


def the_example_in_the_manual():
    example = {}
    with contextlib.redirect_stdout(None):
        exec(code_of(ROOT / "docs" / "distributed.md"), example)
    with contextlib.chdir(folder):
        state, server = example["on_each_rank"](mesh)
        assert_same(pe.distributed.load("checkpoint"), pe.distributed.gather(state))
    assert_same(server, pe.quantize(state.embeddings, 8))
    assert state.step == 20


def keyed_pair(room=2, **options):
    tables = dict.fromkeys(KEYED, pe.Table(room, 5, keyed=True, padding_id=0, **options))
    features = {f"{t} {p}": pe.Feature(t, pooling=p) for t in tables for p in ("mean", "max", None)}
    return both(tables, features, optimizer("rowwise"))


def keyed_step(single, sharded):
    keys = torch.randint(-9, 9, (2 * ranks, 3)) << 58
    whole, mine = (dict.fromkeys(single.features, each) for each in (keys, keys[2 * rank : 2 * rank + 2]))
    rows = pe.lookup(single, whole)
    assert_same(pe.lookup(sharded, mine), {name: each[2 * rank : 2 * rank + 2] for name, each in rows.items()}, 1e-5)
    return descend(single, whole), descend(sharded, mine)


def assert_same_keys(sharded, single):
    whole = pe.distributed.gather(sharded)
    assert_same(*([by_key(emb, name) for name in KEYED] for emb in (whole, single)), 1e-5)


def keyed_tables_grow_and_are_saved():
    single, sharded = keyed_pair(admit=0.8)
    assert_same_keys(
        *both(single.tables, single.features, pe.sgd(), weights=dict.fromkeys(KEYED, torch.eye(2, 5)))[::-1]
    )
    first = sharded
    for _ in range(3):
        single, sharded = keyed_step(single, sharded)
    assert_same_keys(sharded, single)
    assert [len(first.keys(name)) for name in KEYED] == [0, 0, 0]
    assert pe.distributed.gather(sharded).key_counts("rows")["refused"] == single.key_counts("rows")["refused"] > 0
    assert_same(*(pe.retrieval.top_k(emb, "rows", torch.ones(1, 5), 4) for emb in (sharded, single)), 1e-5)
    pe.distributed.save(sharded, folder / f"keyed {ranks}")
    pe.save(single, folder / f"keyed whole {ranks} {rank}")
    dist.barrier()
    plan = pe.distributed.plan(single.tables, single.features, pe.sgd(), ranks=ranks, overrides=KEYED)
    assert_same(pe.distributed.load(folder / f"keyed {ranks}", mesh=mesh, plan=plan), sharded)
    for saved in sorted(folder.glob("keyed ?")):
        want = pe.load(folder / f"keyed whole {saved.name[-1]} 0")
        assert_same_keys(pe.distributed.load(saved), want)
        by_key_everywhere = dataclasses.replace(plan, placements=dict.fromkeys(KEYED, "rows"))
        assert_same_keys(*keyed_step(want, pe.distributed.load(saved, mesh=mesh, plan=by_key_everywhere))[::-1])


def a_full_shard_raises_on_all():
    for when_full in ("raise", "evict"):
        single, sharded = keyed_pair(when_full=when_full)
        with pytest.raises(ValueError, match=r"On rank 1: Table 'whole' .*has room for 2 keys"):
            descend(sharded, {"whole mean": torch.tensor([1, 2, 3])})
        assert_same_keys(sharded, single)


@contextlib.contextmanager
def traffic():
    """The bytes that this rank sends in each exchange, and the number of notices and of waits for the device."""
    counts = types.SimpleNamespace(sent=[], notices=0, waits=0)

    def counting(function, count):
        return lambda *arguments: (count(*arguments), function(*arguments))[1]

    def add(name):
        return lambda *_: setattr(counts, name, getattr(counts, name) + 1)

    with pytest.MonkeyPatch.context() as patch:
        sent = counting(collectives.start_all_to_all, lambda _, outgoing, *__: counts.sent.append(outgoing.nbytes))
        patch.setattr(collectives, "start_all_to_all", sent)
        patch.setattr(collectives, "all_to_all", counting(collectives.all_to_all, add("notices")))
        for name in ("tolist", "item", "cpu", "__bool__", "__int__", "nonzero"):
            patch.setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name), add("waits")))
        yield counts


def on_the_other_rank(**options):
    tables, features = {"t": pe.Table(1000, 4)}, {"f": pe.Feature("t")}
    plan = pe.distributed.plan(tables, features, pe.sgd(), ranks=ranks, overrides={"t": 1})
    return pe.distributed.init(tables, features, pe.sgd(0.1), plan=plan, mesh=mesh, **options)


def ids_travel_once_and_repeats_not_at_all():
    cases = [(torch.arange(60).view(6, 10), None, [480, 0, 96]), (torch.arange(60) % 3, None, [24, 0, 48])]
    cases.append(((torch.arange(6000) % 3 * 400).view(6, 1000), None, [24, 0, 48]))
    cases.append((torch.arange(100, 160).view(6, 10), torch.bfloat16, [480, 0, 48]))
    for ids, dtype, want in cases:
        emb = on_the_other_rank(exchange_dtype=dtype)
        with traffic() as counts:
            later = descend(emb, {"f": ids})
        assert counts.sent == (want if rank != 1 else [0, want[2] * (ranks - 1), 0])
        single = descend(pe.distributed.gather(emb), {"f": torch.cat([ids] * ranks)})
        assert_close(pe.distributed.gather(later).table("t"), single.table("t"), 3e-2 if dtype else 1e-4)


def ids_that_change_after_the_lookup_travel_again():
    single, sharded = every_placement(pe.sgd(0.1))
    ids = pe.pack(sharded, {"rows sum": torch.tensor([1, 9])})
    pe.lookup(sharded, ids)
    leaves(ids)[0][-1] -= int(rank == 0)
    later = pe.update(sharded, ids, {"rows sum": torch.ones(2, 5)})
    whole = torch.tensor([1, 8] + [1, 9] * (ranks - 1))
    assert_same(
        pe.distributed.gather(later),
        pe.update(single, {"rows sum": whole}, {"rows sum": torch.ones(2 * ranks, 5)}),
        1e-6,
    )


def more_tables_need_no_more_collectives_or_waits():
    found = []
    for count in (2, 26):
        tables = {f"rows {number}": pe.Table(11, 5 - number % 2 * (count > 2)) for number in range(count)}
        _, emb = both(tables, {name: pe.Feature(name) for name in tables}, optimizer("rowwise"))
        ids = {name: torch.randint(11, (3, 1 if number < count / 2 else 9)) for number, name in enumerate(tables)}
        with traffic() as counts:
            descend(emb, ids)
        found.append((len(counts.sent), counts.notices, counts.waits))
    assert found == [(3, 2, 5)] * 2


def trained(pair):
    single, sharded = pair
    whole, mine, _ = batches(single, sizes_of_steps()[0])
    return descend(single, whole), descend(sharded, mine)


def shared_rows_are_not_taken_for_examples():
    _, emb = every_placement(pe.sgd(0.1))

    def loss_fn(state, x):
        return 0 * pe.lookup(state, {"rows sum": torch.arange(8)})["rows sum"].sum() + x.mean()

    state, x = pe.TrainState(emb), torch.full((1 + 2 * bool(rank), 4), 4.0 * bool(rank))
    with pytest.raises(ValueError, match="Pass examples="):
        pe.make_step(loss_fn, takes_state=True)(state, x)
    _, loss = pe.make_step(loss_fn, takes_state=True, examples=len)(state, x)
    assert_close(loss, 12 * (ranks - 1) / (3 * ranks - 2))


def gradients_that_ranks_have_scaled_apart_are_refused():
    state = pe.TrainState(every_placement(pe.sgd(0.1))[1], pe.dense.init(torch.ones(5), pe.sgd(0.1)))
    ids = {"rows sum": torch.tensor([rank])}
    _, grads = pe.value_and_grad(lambda own: (pe.lookup(own, ids)["rows sum"] @ own.dense.params).mean())(state)
    with pytest.raises(ValueError, match="gradients of the dense parameters differ"):
        pe.apply_gradients(state, grads / (1 + rank))
    assert int(pe.apply_gradients(state, grads / 2).step) == 1


def each_rank_gets_its_own_extra_back():
    state = pe.TrainState(every_placement(pe.sgd(0.1))[1], extra={"seen": torch.tensor(rank)})
    pe.distributed.save({"state": state}, folder / f"extras {ranks}")
    assert int(pe.distributed.load(folder / f"extras {ranks}", mesh=mesh)["state"].extra["seen"]) == rank
    assert int(pe.distributed.load(folder / f"extras {ranks}")["state"].extra["seen"]) == 0


def an_evaluation_by_sums_and_counts_is_that_of_one_process():
    state, errors = pe.TrainState(every_placement(pe.sgd(0.1))[1]), torch.full((1 + rank,), float(rank))
    metrics = {"error": errors.sum(), "examples": torch.tensor(len(errors))}
    run = pe.fit(lambda state, _: (state, torch.zeros(())), state, range(1), evaluate=lambda _: metrics, progress=False)
    everyones = torch.cat([torch.full((1 + each,), float(each)) for each in range(ranks)])
    assert_close(run.metrics["error"][-1] / run.metrics["examples"][-1], everyones.mean())


def saving():
    single, sharded = trained(every_placement(optimizer("partial-adam")))
    dense = pe.dense.init({"w": torch.ones(2)}, pe.adam())
    for _ in range(2):
        pe.distributed.save({"state": pe.TrainState(sharded, dense), "epoch": 3}, folder / f"of {ranks}")
    pe.save({"state": pe.TrainState(single, dense), "epoch": 3}, folder / f"whole {ranks} {rank}")
    dist.barrier()


def loading_under_other_plans():
    for saved in sorted(folder.glob("of *")):
        want = pe.load(folder / f"whole {saved.name[-1]} 0")
        emb = want["state"].embeddings
        for placement in [None, *PLACEMENTS.values()]:
            plan = placement and pe.distributed.plan(
                emb.tables, emb.features, pe.sgd(), ranks=ranks, overrides=dict.fromkeys(emb.tables, placement)
            )
            loaded = pe.distributed.load(saved, mesh=mesh, plan=plan)
            assert_same(pe.distributed.gather(loaded)["state"], want["state"], 1e-6)
            place = address(loaded["state"].embeddings)
            single, sharded = trained((emb, loaded["state"].embeddings))
            assert (address(sharded), loaded["epoch"]) == (place, 3)
            assert_same(pe.distributed.gather(sharded), single, 1e-5)


def dying_while_saving():
    """The last rank is killed after the others have begun to write the second checkpoint."""
    single, sharded = trained(every_placement(optimizer("adam")))
    pe.distributed.save(sharded, folder / "run")
    pe.save(single, folder / f"last {rank}")
    dist.barrier()
    if rank == ranks - 1:
        os.fsync = lambda *_: os._exit(9)
    with pytest.raises((RuntimeError, OSError)):
        pe.distributed.save(trained((single, sharded))[1], folder / "run")
    with pytest.raises(RuntimeError):
        pe.lookup(sharded, {"rows sum": torch.tensor([0])})


def resuming():
    single, sharded = trained((pe.load(folder / "last 0"), pe.distributed.load(folder / "run", mesh=mesh)))
    assert_same(pe.distributed.gather(sharded), single, 1e-5)


def a_silent_rank_times_out():
    emb = every_placement(pe.sgd())[1]
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2), mesh.get_group())
    if rank:
        with pytest.raises(RuntimeError, match="Timed out"):
            pe.lookup(emb, {"rows sum": torch.tensor([0])})
        (folder / "gave up").touch()
    while not (folder / "gave up").exists():
        time.sleep(0.05)


TABLE_OPTIONS = {
    "plain": {},
    "padding and skipping": {"padding_id": 2, "bad_ids": "skip"},
    "max_norm and frequency": {"max_norm": 0.5, "scale_grad_by_freq": True},
    "float64": {"dtype": torch.float64},
    "frozen": {"frozen": True},
    "frozen and skipping": {"frozen": True, "bad_ids": "skip"},
}
SCENARIOS = {
    **{label: lambda label=label: follow(*every_placement(optimizer(label))) for label in OPTIMIZERS},
    **{
        f"every pooling, {name}, {label}": lambda o=options, label=label: follow(
            *every_placement(optimizer(label), POOLINGS, **o), spill="bad_ids" in o
        )
        for name, options in TABLE_OPTIONS.items()
        for label in (("sgd", "rowwise-global") if "max_norm" in options else ("rowwise",))
    },
    **{
        f"derivatives and rows, {name}": lambda o=options: derivatives_and_rows(
            *every_placement(optimizer("rowwise"), POOLINGS, **o), spill="bad_ids" in o
        )
        for name, options in TABLE_OPTIONS.items()
    },
    # Any other noise would move some weight by a whole spacing, 2**-8 of it.
    "a compiled loss looks up anywhere": lambda: a_loss_looks_up_anywhere(pe.jit),
    "joined maxima": lambda: joined_rows_lie_side_by_side("max"),
    "rounding noise": lambda: follow(*every_placement(pe.sgd(2.0**-9), [None], dtype=torch.bfloat16)),
    **{
        each.__name__: each
        for each in (
            *(a_bag_across_two_shards, unpooled_jagged_ids, a_compiled_step_with_clipping_and_skipping),
            *(
                ranks_get_their_own_keys,
                ranks_that_differ_are_refused,
                a_loss_looks_up_anywhere,
                ranks_choose_one_best_state_and_train_on_each_batch_as_it_came,
                nothing_guesses_the_number_of_examples,
                a_lookup_that_only_one_rank_uses_is_refused_on_all,
                a_fault_on_one_rank_raises_on_all,
                a_bad_row_or_delta_on_one_rank_raises_on_all,
            ),
            *(a_model_is_changed_and_served_where_it_lies, no_rank_holds_more_than_its_own_share_and_a_stretch),
            *(
                the_example_in_the_manual,
                a_derivative_of_keyed_tables_that_grow,
                a_derivative_of_a_clipped_training_step,
                a_scan_of_joined_columns,
                joined_rows_lie_side_by_side,
                a_rank_without_samples_still_serves_its_rows,
                a_compiled_step_of_nothing_but_kernels_exchanges_its_rows,
                searching_and_sampling,
                keyed_tables_grow_and_are_saved,
                a_full_shard_raises_on_all,
                ids_travel_once_and_repeats_not_at_all,
                ids_that_change_after_the_lookup_travel_again,
                more_tables_need_no_more_collectives_or_waits,
                shared_rows_are_not_taken_for_examples,
                gradients_that_ranks_have_scaled_apart_are_refused,
                each_rank_gets_its_own_extra_back,
                an_evaluation_by_sums_and_counts_is_that_of_one_process,
                saving,
                loading_under_other_plans,
            ),
        )
    },
}
COMPOSITIONS = {
    composition.title(*cell): lambda cell=cell: composition.assert_composes(*cell, folder, mesh)
    for cell in itertools.product(composition.OPERATIONS, composition.KINDS)
}


def main():
    global folder, mesh, rank, ranks
    folder, rank, ranks = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)
    store = os.environ.get("STORE", "env://")
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=300), ranks, rank)
    mesh = init_device_mesh("cpu", (ranks,))
    for name in sys.argv[2:]:
        torch.manual_seed(0)
        try:
            (SCENARIOS.get(name) or COMPOSITIONS.get(name) or globals()[name])()
        except BaseException:
            print(json.dumps([name, traceback.format_exc()]), flush=True)
            break  # the ranks are out of step now
        print(json.dumps([name, "passed"]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
