"""Keyed tables, beside a plain table and beside a Python dict."""

import hashlib
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.func import grad, vmap

import pure_embed as pe
from conftest import exhaustive_when
from helpers import (
    MODES,
    OPTIMIZERS,
    POOLINGS,
    address,
    assert_close,
    assert_same,
    by_key,
    copied,
    descend,
    graph_count,
    jagged,
    keyed,
    leaves,
    optimizer,
    random_bags,
    random_like,
    tree_map,
)
from key_model import KeyModel

EDGES = [-(2**63), -(2**32), -2, -1, 0, 1, 2**32, 2**32 + 1, 2**63 - 1]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def twins(chosen, device="cpu", poolings=("sum",), room=2, **options):
    """A plain state, and a keyed one that must grow. Two tables share their buffers."""
    features = {f"{table} {pooling}": pe.Feature(table, pooling=pooling) for table in "tu" for pooling in poolings}
    kinds = pe.Table(40, 5, **options), pe.Table(room, 5, keyed=True, **options)
    return [pe.init(dict.fromkeys("tu", kind), features, chosen, seed=5, device=device) for kind in kinds]


def some_ids(emb):
    pairs = emb.features.items()
    return {
        name: random_bags(40, 4, weighted=each.pooling != "max", device=emb.device, spare=1) for name, each in pairs
    }


def assert_rows_equal(emb, plain, tolerance=0):
    for name in plain.tables:
        keys = emb.keys(name)
        assert len(keys) > 0
        whole = plain.table(name), plain.slots(name)
        assert_same((emb.table(name), emb.slots(name)), tree_map(lambda rows, at=keys: rows[at], whole), tolerance)


def follow(plain, emb, steps=3):
    first, start = emb, copied(emb)
    for _ in range(steps):
        ids = some_ids(emb)
        rows = pe.lookup(plain, ids)
        assert_same(pe.lookup(emb, ids), rows)
        grads = random_like(rows)
        plain, emb = pe.update(plain, ids, grads), pe.update(emb, ids, grads)
    assert_rows_equal(emb, plain)
    assert_same(first, start)


@pytest.mark.parametrize("label", OPTIMIZERS)
@exhaustive_when(lambda case: case.device != "reference" and case.label not in ("adagrad", "rowwise-global"))
def test_on_small_keys_every_optimizer_gives_the_bits_of_a_plain_table(device, label):
    follow(*twins(optimizer(label), device, init_scale=0.3), steps=2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@exhaustive_when(lambda case: case.device != "reference" and (case.device, case.dtype) != ("numba", torch.bfloat16))
def test_so_does_every_dtype_and_pooling_with_padding_and_max_norm(device, dtype):
    options = {"dtype": dtype, "padding_id": 3, "max_norm": 0.4, "scale_grad_by_freq": True}
    follow(*twins(optimizer("rowwise"), device, POOLINGS, **options), steps=2)


@pytest.mark.parametrize("length", [(), (3,)], ids=["one id", "bags"])
def test_columns_and_joined_rows_give_the_same_bits(device, length):
    plain, emb = twins(pe.sgd(0.5), device)
    for _ in range(2):
        ids = pe.Columns(["u sum", "t sum"], torch.randint(40, (6, 2, *length)).to(device))
        rows = pe.lookup(plain, ids, joined=True)
        assert_same(pe.lookup(emb, ids, joined=True), rows)
        plain, emb = pe.update(plain, ids, rows), pe.update(emb, ids, rows)
    assert_rows_equal(emb, plain)


def test_any_int64_is_a_key_with_a_first_value_of_its_own(device):
    emb, ids = keyed(4, device=device), {"f": torch.tensor(EDGES, device=device)}
    first = pe.lookup(emb, ids)["f"]
    assert len(first.unique(dim=0)) == len(EDGES)
    assert_close(first, pe.lookup(keyed(4), {"f": torch.tensor(EDGES)})["f"], 0)
    later = pe.update(emb, ids, {"f": torch.ones_like(first)})
    assert later.keys("t").tolist() == EDGES
    assert_same(pe.lookup(later, ids)["f"], first - 1)


def test_no_two_of_a_million_keys_share_a_first_value():
    """With 32 bits of noise for a row, a hundred pairs would."""
    keys = torch.randint(-(2**63), 2**63 - 1, (1_000_000,))
    rows = pe.lookup(keyed(1), {"f": keys})["f"].contiguous().view(torch.int64)
    assert len((rows[:, 0] * 31 + rows[:, 1]).unique()) == len(keys)


def test_unseen_keys_can_read_as_zeros_that_count_in_a_mean(device):
    emb = pe.with_rows(keyed(4, device=device, pooling="mean"), "t", torch.tensor([7]), torch.full((1, 4), 6.0))
    rows = pe.lookup(emb, {"f": torch.tensor([[7, 8, 9], [1, 2, 3]], device=device)}, unseen="zeros")["f"]
    assert_close(rows, [[2] * 4, [0] * 4])


BATCHES = st.lists(st.lists(st.sampled_from(EDGES) | st.integers(0, 60), max_size=12), max_size=14)


def follow_a_dict(batches, device, **options):
    emb, model = keyed(**options, device=device, optimizer=pe.adagrad(1.0, eps=0)), KeyModel(**options)
    history = []
    for keys in batches:
        history.append((emb, copied(emb)))
        emb = pe.update(
            emb, {"f": torch.tensor(keys, device=device).long()}, {"f": torch.ones(len(keys), 4).to(device)}
        )
        model = model.updated(keys)
        model.assert_equals(emb)
    for state, copy in history:
        assert_same(state, copy)


@pytest.mark.parametrize(
    "options", [{"rows": 0}, {"rows": 12, "when_full": "evict"}, {"rows": 32, "when_full": "evict"}]
)
@settings(max_examples=40)
@given(batches=BATCHES)
@example(batches=[list(range(start, start + 12)) for start in range(0, 60, 7)])
def test_growth_and_eviction_follow_a_dict(options, batches):
    follow_a_dict(batches, torch.device("cpu"), **options)


def test_every_back_end_evicts_like_the_dict(device):
    batches = [torch.randint(-40, 40, (20,)).tolist() for _ in range(5)]
    follow_a_dict(batches, device, rows=32, when_full="evict")


def test_a_key_that_comes_back_starts_again_from_its_first_value(device):
    emb = keyed(2, device=device, optimizer=pe.adagrad(1.0, initial_accumulator=3), when_full="evict")
    states = list(itertools.accumulate(([5], [6, 7], [5]), stepped, initial=emb))
    assert states[2].keys("t").tolist() == [6, 7]
    assert_same(by_key(states[3])[5], by_key(states[1])[5])
    assert tree_map(int, states[3].key_counts("t")) == {"room": 2, "stored": 2, "evicted": 2, "refused": 0}
    assert "2 keys of 2, 2 evicted" in repr(states[3])


def stepped(emb, keys):
    ids = torch.tensor(keys, device=emb.device)
    return pe.update(emb, {"f": ids}, {"f": torch.ones(*ids.shape[:1], 4, device=emb.device)})


@pytest.mark.parametrize("threads", [1, 2])
def test_no_leaf_depends_on_threads_or_on_the_order_of_a_batch(threads):
    keys = torch.randint(-(2**62), 2**62, (3, 9000))[:, torch.randint(9000, (20_000,))]
    start, before = keyed(20_000, when_full="evict", admit=0.9, track=True), torch.get_num_threads()
    want = list(itertools.accumulate(keys.tolist(), stepped, initial=copied(start)))[-1]
    torch.set_num_threads(threads)
    got = list(itertools.accumulate(keys.flip(1).tolist(), stepped, initial=start))[-1]
    torch.set_num_threads(before)
    assert want.key_counts("t")["evicted"] > 0
    assert_same(got, want)


def test_admission_is_a_fair_chance_that_every_back_end_draws_alike(device):
    keys = [number << 32 for number in range(400)]
    later, want = (stepped(keyed(400, device=each, admit=0.25), keys * 2) for each in (device, "cpu"))
    assert_same(later.to("cpu"), want)
    counts = tree_map(int, later.key_counts("t"))
    assert (70 < counts["stored"] < 130, counts["stored"] + counts["refused"]) == (True, 400)
    assert 140 < len(stepped(later, keys).keys("t")) < 210  # the next step draws anew


def test_a_refused_key_still_counts_in_its_bag(device):
    emb = pe.with_rows(keyed(4, device=device, pooling="mean", admit=0), "t", torch.tensor([7]), torch.zeros(1, 4))
    later = stepped(emb, [[7, 8, 9, 10]])
    assert later.keys("t").tolist() == [7]
    assert_close(later.table("t"), [[-0.25] * 4])


def test_an_update_that_does_nothing_stores_nothing(device):
    emb, ids = keyed(1, device=device, when_full="raise"), {"f": jagged([1, 2, 3], [0, 2], device=device)}
    rows = pe.lookup(emb, ids)
    assert_same(pe.update(emb, ids, rows, where=torch.tensor(False, device=device)), emb)
    assert pe.update(pe.with_hyper(emb, frozen=True), ids, rows).keys("t").tolist() == []
    assert descend(pe.resize(emb, {"t": 2}), ids).keys("t").tolist() == [1, 2]  # 3 is past the last offset


FULL = {
    "raise": ({"when_full": "raise"}, descend),
    "raise under jit": ({"when_full": "raise"}, pe.jit(descend, donate=True)),
    "plain compile": ({}, lambda *arguments: MODES["compile"](descend)(*arguments)),
    "vmap": ({}, lambda emb, ids: vmap(descend, (0, None))(pe.stack([emb, emb]), ids)),
    "too large a batch": ({"when_full": "evict"}, descend),
}


@pytest.mark.parametrize("case", FULL)
def test_a_full_table_raises_and_loses_nothing(real_device, case):
    options, step = FULL[case]
    emb = stepped(keyed(3, device=real_device, **options), [1, 2])
    before = copied(emb)
    with pytest.raises(ValueError, match=r"Table 't' .*has room for 3 keys.*pe\.resize"):
        step(emb, {"f": torch.tensor([2, 3, 4, 5], device=real_device)})
    assert_same(emb, before)
    assert stepped(emb, [3]).keys("t").tolist() == [1, 2, 3]


def loss_fn(_, rows, target):
    return (sum(rows.values()).sum(-1) - target).square().mean()


def stream(steps, device="cpu"):
    keys = torch.randint(2**40, (steps, 2, 9)).to(device)
    return [pe.Batch({"t sum": each[0], "u sum": each[1] % 11}, torch.ones(9, device=device)) for each in keys]


def test_under_jit_tables_grow_as_they_do_eagerly_with_two_graphs_in_all(real_device):
    eager = pe.make_step(loss_fn, clip_norm=1.0)
    step = pe.jit(eager)
    state = want = pe.TrainState(twins(optimizer("rowwise"), real_device)[1])
    graphs = graph_count()
    for batch in stream(20, real_device):
        (state, _), (want, _) = step(state, batch), eager(copied(want), batch)
    assert graph_count() - graphs <= 2
    assert [table.rows for table in state.embeddings.tables.values()] == [256, 16]
    assert_same(state, want, 1e-5)


def twice(state, batch):
    return state.replace(embeddings=descend(descend(state.embeddings, batch.ids), {"t sum": -batch.ids["t sum"]})), 0


@pytest.mark.parametrize("step", [pe.make_step(loss_fn), twice], ids=["one update", "two"])
@pytest.mark.parametrize("when_full", ["grow", "evict"])
@exhaustive_when(lambda case: case.step is twice)
def test_a_scan_grows_or_evicts_and_leaves_its_first_state_valid(real_device, step, when_full):
    features = {f"{table} sum": pe.Feature(table) for table in "tu"}
    tables = dict.fromkeys("tu", pe.Table(32, 5, keyed=True, when_full=when_full))
    batches = stream(16, real_device)
    first, _ = step(pe.TrainState(pe.init(tables, features, pe.adagrad(0.1), device=real_device)), batches[0])
    want = start = copied(first)
    later, _ = pe.scan(step, first, tree_map(lambda *column: torch.stack(column), *batches))
    for batch in batches:
        want, _ = step(copied(want), batch)
    assert_same(later, want, 1e-5)
    assert_same(first, start)


@pytest.mark.parametrize("wrap", [lambda f: f, pe.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("options", [{}, {"admit": 0.5}, {"padding_id": 5}], ids=str)
@exhaustive_when(lambda case: case.wrap is pe.jit)
def test_coalescing_keys_changes_no_step(device, options, wrap):
    """-1 is a key here, and a spare place must not store it in the table that has no such id."""
    tables = dict.fromkeys("tu", pe.Table(16, 4, keyed=True, **options))
    emb = pe.init(tables, {"f": pe.Feature("t"), "g": pe.Feature("u")}, pe.adam(0.1), device=device)
    ids = pe.Columns(["f", "g"], torch.tensor([[-1, 5], [2**62, 5], [-1, 9], [5, -(2**63)]], device=device))

    def coalesced(emb, ids):
        return pe.sparse.update(emb, pe.sparse.coalesce(emb, pe.sparse.gradient(emb, ids, pe.lookup(emb, ids))))

    assert_same(wrap(coalesced)(wrap(coalesced)(copied(emb), ids), ids), descend(descend(emb, ids), ids), 1e-6)


def test_the_rows_of_a_gradient_are_listed_by_key(device):
    emb, ids = keyed(4, device=device), {"f": torch.tensor([2**62, -7, 2**62], device=device)}
    keys, sums = pe.sparse.rows(emb, pe.sparse.gradient(emb, ids, {"f": torch.ones(3, 4, device=device)}))["t"]
    assert dict(zip(keys.tolist(), sums[:, 0].tolist(), strict=True)) == {2**62: 2, -7: 1, -1: 0}


def test_a_tied_keyed_table_gets_the_gradient_of_its_stored_rows():
    emb = pe.with_rows(keyed(4), "t", torch.tensor([-1, 2**40]), torch.ones(2, 4))
    step = pe.make_step(lambda _, __, ___, tables: tables["t"].sum(), tied=["t"])
    want = pe.update(copied(emb), {"f": emb.keys("t")}, {"f": torch.ones(2, 4)})
    assert_same(step(pe.TrainState(emb), pe.Batch({}))[0].embeddings, want)


@pytest.mark.parametrize(("stored", "is_mapped"), [(0, False), (5000, True)])
def test_mapped_keyed_tables_share_the_files_pages_and_train_on(tmp_path, stored, is_mapped):
    tables = dict.fromkeys("tu", pe.Table(6000, 5, keyed=True, when_full="evict"))
    emb = pe.init(tables, {"f": pe.Feature("t"), "g": pe.Feature("u")}, pe.adam(0.1))
    emb = descend(emb, {"f": torch.arange(stored) << 33, "g": -torch.arange(stored)})
    pe.save(emb, path := tmp_path / "file")
    before, mapped, ids = path.read_bytes(), pe.load(path, mmap=True), dict.fromkeys("fg", torch.arange(-9, 2000))
    maps = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]
    spans = [range(*(int(end, 16) for end in each.split("-"))) for each in maps]
    assert any(mapped._buffers[0].data_ptr() in span for span in spans) == is_mapped
    assert_same(*([by_key(descend(each, ids), name) for name in "tu"] for each in (mapped, emb)))
    assert path.read_bytes() == before


def test_a_step_with_room_copies_nothing(kernel_device):
    emb = keyed(64, device=kernel_device, when_full="evict")
    place = address(emb)
    for start in range(0, 120, 30):
        emb = stepped(emb, list(range(start, start + 30)))
    assert address(emb) == place


@pytest.mark.parametrize("own_ids", [False, True])
@exhaustive_when(lambda case: case.device == "triton" and not case.own_ids)
def test_under_vmap_each_member_has_its_own_keys(device, own_ids):
    features = {name: pe.Feature("t", pooling=name) for name in ("mean", "max")}
    table = pe.Table(12, 5, keyed=True, when_full="evict", admit=0.8)
    members = [pe.init({"t": table}, features, pe.sgd(0.5), seed=seed, device=device) for seed in range(2)]
    stack = pe.stack(members)
    for _ in range(3):
        ids = torch.randint(-99, 99, (2, 2, 3) if own_ids else (2, 3)).to(device)
        stack = vmap(descend, (0, 0 if own_ids else None))(stack, dict.fromkeys(features, ids))
        members = [
            descend(emb, dict.fromkeys(features, each)) for emb, each in zip(members, ids.expand(2, 2, 3), strict=True)
        ]
    assert_same(pe.unstack(stack), members, 1e-6)


def test_a_compiled_sweep_keeps_its_old_states(real_device):
    stack = pe.sweep(keyed(8, device=real_device, when_full="evict"), lr=[0.1, 0.5]).state
    step, states = pe.jit(vmap(descend, (0, None))), []
    for start in (0, 5, 10):
        ids = {"f": torch.arange(start, start + 6, device=real_device)}
        states.append((stack, copied(stack)))
        stack = step(stack, ids)
        assert_same(pe.take(stack, 1), descend(pe.take(states[-1][1], 1), ids), 1e-6)
    assert_same(*zip(*states, strict=True))


def test_derivatives_and_norms_equal_those_of_a_plain_table(real_device):
    states = twins(optimizer("adagrad"), real_device, ["sum", "max"])
    ids = some_ids(states[0])

    def loss(lr, emb):
        return sum(rows.square().sum() for rows in pe.lookup(descend(pe.with_hyper(emb, lr=lr), ids), ids).values())

    assert_close(*(grad(loss)(torch.tensor(0.1), emb) for emb in states))
    assert_close(*(pe.sparse.norm(emb, pe.sparse.gradient(emb, ids, pe.lookup(emb, ids))) for emb in states))


def test_a_restricted_state_gives_the_same_losses(real_device):
    step, batches = pe.make_step(loss_fn), stream(3, real_device)
    state, _ = step(pe.TrainState(twins(optimizer("adam"), real_device, room=1000)[1]), batches[0])
    small, its_batches, rows = pe.restrict(state, batches)
    assert (small.embeddings.tables["t"].rows, rows["t"].tolist()) == (32, sorted(batches[0].ids["t sum"].tolist()))
    assert_same(*(pe.fit(step, *each, progress=False).losses for each in ((small, its_batches), (state, batches))))


def test_top_k_gives_stored_keys_with_ties_by_the_lower(real_device):
    keys, weights = torch.tensor([2**60, 5, -1, -(2**50)]), torch.tensor([2.0, 1, 1, 1]).unsqueeze(-1).expand(4, 4)
    emb = keyed(1, device=real_device)
    for key, row in zip(keys, weights, strict=True):
        emb = pe.with_rows(emb, "t", key[None], row[None])
    seen, queries = jagged([-1, 99], [0, 0, 2], device=real_device), torch.ones(2, 4, device=real_device)
    for state in (emb, pe.quantize(emb, 8)):
        scores, ids = pe.retrieval.top_k(state, "t", queries, 4, exclude=seen)
        assert ids.tolist() == [[2**60, -(2**50), -1, 5], [2**60, -(2**50), 5, -1]]
        assert_close(scores, [[8, 4, 4, 4], [8, 4, 4, -torch.inf]])


SERVED = {"frozen": pe.freeze} | {bits: lambda emb, bits=bits: pe.quantize(emb, bits) for bits in (16, 8, 2)}


@pytest.mark.parametrize("how", SERVED)
@exhaustive_when(lambda case: case.device != "reference" and case.how in (16, 2))
def test_a_served_copy_equals_that_of_a_plain_table_for_stored_and_unseen_keys(device, how, tmp_path):
    kinds = [pe.Table(40, 8, dtype=torch.bfloat16, max_norm=0.5, init_scale=0.4, keyed=each) for each in (False, True)]
    states = [
        pe.init({"t": kind}, {"f": pe.Feature("t")}, optimizer("rowwise-global"), device=device) for kind in kinds
    ]
    for start in range(4):
        states = [descend(emb, {"f": torch.arange(start * 4, 20, device=device)}) for emb in states]
    plain, served = map(SERVED[how], states)
    pe.save(served, tmp_path / "served")
    ids = {"f": torch.arange(40, device=device)}
    assert_same(pe.lookup(pe.load(tmp_path / "served", device=device), ids), pe.lookup(plain, ids))


def test_an_exported_program_finds_keys(tmp_path):
    served = pe.quantize(stepped(keyed(2), EDGES), 8)

    class Server(torch.nn.Module):
        def forward(self, keys):
            return pe.lookup(served, {"f": keys})["f"]

    sizes = [{0: torch.export.Dim.DYNAMIC}]
    torch.export.save(torch.export.export(Server(), (torch.arange(3),), dynamic_shapes=sizes), tmp_path / "server.pt2")
    keys = torch.tensor([*EDGES, 77])
    assert_same(torch.export.load(tmp_path / "server.pt2").module()(keys), Server()(keys))


@pytest.mark.parametrize("mmap", [False, True])
def test_a_checkpoint_holds_the_keys_and_not_the_spare_room(tmp_path, mmap):
    roomy = stepped(keyed(100_000, optimizer=pe.adam(), when_full="evict", admit=0.5, track=True), EDGES)
    states = [roomy, stepped(keyed(1), EDGES), pe.stack([stepped(keyed(9), EDGES[:count]) for count in (2, 7)])]
    pe.save(states, tmp_path / "run")
    assert_same(pe.load(tmp_path / "run", mmap=mmap), states)
    assert (tmp_path / "run").stat().st_size < 20_000
    pe.distributed.save(states[:2], tmp_path / "folder")
    assert_same(pe.distributed.load(tmp_path / "folder"), states[:2])


def test_given_weights_are_stored_under_the_first_keys():
    weights = torch.arange(12.0).view(3, 4)
    emb = pe.init({"t": pe.Table(3, 4, keyed=True)}, {"f": pe.Feature("t")}, pe.sgd(), weights={"t": weights})
    assert_same(pe.lookup(emb, {"f": torch.tensor([2, 0])})["f"], weights[[2, 0]])
    doubled = pe.with_weights(stepped(emb, [-5]), {"t": 2 * torch.arange(16.0).view(4, 4)})
    assert_close(pe.lookup(doubled, {"f": torch.tensor([-5])})["f"], [[24, 26, 28, 30]])


@pytest.mark.parametrize("value", [-(2**63), -1, 3, 2**31 + 2, 2**62])
def test_tampered_keyed_leaves_and_ids_raise_or_stay_in_bounds(real_device, value):
    emb = stepped(keyed(4, device=real_device, when_full="evict", pooling="max"), [5, 6, 7])
    packed, before = pe.pack(emb, {"f": jagged([5, 8, 9], [0, 1, 3], device=real_device)}), copied(emb)
    targets = [
        (which, leaf) for which, tree in enumerate((emb, packed)) for leaf in leaves(tree) if leaf.dtype == torch.int64
    ]
    for which, victim in targets:
        for position in range(victim.numel()):
            changed = victim.flatten().clone().index_fill(0, victim.new_tensor([position]), value).view(victim.shape)
            arguments = tree_map(lambda x, v=victim, c=changed: c if x is v else x.clone(), (emb, packed))
            try:
                pe.lookup(*arguments)
                pe.update(*arguments, {"f": torch.ones(2, 4, device=real_device)})
            except (ValueError, IndexError) as error:
                assert any(word in str(error) for word in ("pack", "Feature", "Table 't'", "table 't'")), which
    assert_same(emb, before)


def test_hash_keys_is_blake2b_of_the_text():
    values = ["ada", "", "é", 7, "7", -(2**70)]
    digests = [hashlib.blake2b(str(value).encode(), digest_size=8).digest() for value in values]
    assert pe.hash_keys(values).tolist() == [int.from_bytes(each, "little", signed=True) for each in digests]
    assert pe.hash_keys(["ada"]).item() == 2811677874490880021  # stored keys depend on it for good


@pytest.mark.parametrize(
    "form",
    [
        np.array,
        torch.tensor,
        pd.Series,
        lambda x: pd.Series(x).astype(str).astype("category"),
        lambda x: np.array(x).astype("S"),
    ],
)
def test_hash_keys_takes_any_container(form):
    assert_same(pe.hash_keys(form([3, 1, 3])), pe.hash_keys(["3", "1", "3"]))


BAD = {
    "admit for a plain table": (lambda: pe.Table(1, 1, admit=0.5), ValueError, "Pass keyed=True"),
    "admit over 1": (lambda: pe.Table(1, 1, keyed=True, admit=2), ValueError, "admit must be a chance"),
    "when_full": (lambda: pe.Table(1, 1, keyed=True, when_full="drop"), ValueError, "when_full must be"),
    "room": (lambda: pe.Table(2**31, 1, keyed=True), ValueError, "rows"),
    "unseen": (lambda: pe.lookup(keyed(1), {}, unseen="mean"), ValueError, "unseen must be"),
    "keys of a plain table": (lambda: twins(pe.sgd())[0].keys("t"), ValueError, "'t' has no keys"),
    "offsets": (lambda: descend(keyed(1), {"f": jagged([1], [0, 2])}), ValueError, "'f' has bad offsets"),
    "tied": (lambda: pe.sparse.gradient(keyed(1), {}, {}, tables={"t": torch.ones(1, 4)}), ValueError, r"\[0, 4\]"),
    "lerp": (lambda: pe.lerp(keyed(1), keyed(1), 0.5), ValueError, "'t' is keyed"),
    "to_torch": (lambda: pe.convert.to_torch(keyed(1), "f"), ValueError, "'t' is keyed"),
    "table under vmap": (lambda: vmap(lambda e: e.table("t"))(pe.stack([keyed(1)])), ValueError, "not known under"),
    "ragged stack": (lambda: pe.stack([keyed(1), stepped(keyed(1), [1])]).keys("t"), ValueError, "unlike numbers"),
    "missing value": (lambda: pe.hash_keys(pd.Series(["a", None])), TypeError, "value 1 is"),
    "floats": (lambda: pe.hash_keys([1.0]), TypeError, "value 0 is 1.0"),
    "one string": (lambda: pe.hash_keys("ada"), TypeError, "takes a list"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_named(case):
    call, kind, message = BAD[case]
    with pytest.raises(kind, match=message):
        call()


def test_with_room_to_spare_a_keyed_step_does_not_wait_for_the_gpu(gpu):
    emb, ids = stepped(keyed(1000, device=gpu, admit=0.5), [1]), {"f": torch.arange(20, device=gpu)}
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = descend(descend(emb, ids), ids)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(
        later.to("cpu"), descend(descend(emb.to("cpu"), {"f": torch.arange(20)}), {"f": torch.arange(20)}), 1e-6
    )


CHANGED_SINCE_THE_LOOKUP = {
    "a key": lambda emb, ids: (emb, ids.values.index_fill_(0, torch.tensor([1]), 77)),
    "an offset": lambda emb, ids: (emb, ids.offsets.index_fill_(0, torch.tensor([2]), 3)),
    "the table": lambda emb, ids: (pe.with_rows(emb, "t", torch.tensor([6]), torch.ones(1, 4)), ids),
}


@pytest.mark.parametrize("change", CHANGED_SINCE_THE_LOOKUP)
def test_an_update_does_not_trust_what_a_lookup_found_before_a_change(change):
    emb, ids = stepped(keyed(9), [5]), jagged([5, 6, 7], [0, 1, 2])
    rows = pe.lookup(emb, {"f": ids})
    emb, _ = CHANGED_SINCE_THE_LOOKUP[change](emb, ids)
    want = pe.update(copied(emb), {"f": ids}, rows)
    assert_same(pe.update(emb, {"f": ids}, rows), want)


@pytest.mark.parametrize("names", [["ada"], np.array(["ada"]), pd.Series(["ada"])], ids=["list", "array", "series"])
def test_strings_as_ids_get_a_hint(names):
    with pytest.raises(TypeError, match="hash_keys"):
        pe.lookup(keyed(4), {"f": names})


def test_a_column_of_lists_is_hashed_into_bags():
    bags = pe.hash_keys(pd.Series([["a", "b"], [], np.array(["a"])]))
    assert (bags.values.tolist(), bags.offsets.tolist()) == (pe.hash_keys([*"aba"]).tolist(), [0, 2, 2, 3])


def test_with_rows_refuses_too_many_ids_before_it_reads_them():
    with pytest.raises(ValueError, match="Split them"):
        pe.with_rows(keyed(4), "t", torch.zeros(1, dtype=torch.int64).expand(2**31), torch.ones(1, 4).expand(2**31, 4))


@settings(max_examples=25)
@given(stored=st.sets(st.integers(-20, 20), max_size=16), gone=st.lists(st.integers(-20, 20)))
@pytest.mark.parametrize("options", [{}, {"when_full": "evict", "track": True}], ids=str)
def test_keys_that_are_taken_out_are_gone_and_the_others_stay(real_device, options, stored, gone):
    tables = dict.fromkeys("at", pe.Table(16, 4, keyed=True, **options))
    start = pe.init(tables, {name: pe.Feature(name) for name in tables}, optimizer("rowwise"), device=real_device)
    every_key = torch.arange(-20, 21, device=real_device)
    emb = descend(start, dict.fromkeys(tables, torch.tensor([*stored], dtype=torch.int64, device=real_device)))
    before, want, place = copied(emb), {k: v for k, v in by_key(emb).items() if k not in gone}, address(emb)
    later = pe.without_keys(emb, "t", np.array(gone, dtype=np.int64))
    assert address(later) == place
    assert_same((by_key(later), by_key(later, "a")), (want, by_key(before, "a")))
    assert every_key[later.contains("t", every_key)].tolist() == [*want]
    rebuilt = pe.resize(later, {})
    assert_same(later, rebuilt)
    assert_same(descend(later, {"t": every_key[:9]}), descend(rebuilt, {"t": every_key[:9]}))
    assert_same(emb, before)


@pytest.mark.parametrize("by_step", [True, False])
def test_a_removed_key_leaves_a_server_and_no_trace_in_a_checkpoint(tmp_path, by_step):
    secret = torch.tensor([0x1122334455667788])
    emb = descend(keyed(8, optimizer("rowwise"), track=True), {"f": torch.cat([secret, secret + 2**40, -secret])})
    traces = [secret.numpy().tobytes(), pe.lookup(emb, {"f": secret})["f"].numpy().tobytes()]
    server, later = pe.quantize(emb, 8), pe.without_keys(emb, "t", secret)
    delta = pe.diff(later, 1 if by_step else emb)
    assert_same(pe.patch(server, delta), pe.quantize(later, 8))
    pe.save([later, delta], tmp_path / "new")
    torch.save(later, tmp_path / "pickle")
    pe.save(emb, tmp_path / "old")
    found = [[trace in (tmp_path / name).read_bytes() for trace in traces] for name in ("old", "new", "pickle")]
    assert found == [[True, True], [False, False], [False, False]]


@pytest.mark.exhaustive
def test_contains_works_under_vmap_and_compiled_in_a_loss():
    def loss(state, keys):
        return (pe.lookup(state, {"f": keys})["f"].sum(-1) * 0 + state.embeddings.contains("t", keys)).sum()

    state = pe.TrainState(descend(keyed(8), {"f": torch.tensor([5, -1])}))
    step = pe.jit(vmap(pe.make_step(loss, takes_state=True), (0, None)))
    assert step(pe.stack([state, pe.TrainState(keyed(8))]), torch.tensor([5, 6, -1]))[1].tolist() == [2, 0]


def test_a_skipped_update_of_a_table_without_capacity_stores_nothing(device):
    emb = pe.init({"t": pe.Table(0, 4, keyed=True)}, {"f": pe.Feature("t")}, pe.sgd(0.1), device=device)
    ids, grads = {"f": torch.tensor([5], device=device)}, {"f": torch.ones(1, 4, device=device)}
    assert pe.update(emb, ids, grads, where=torch.tensor(False, device=device)).keys("t").tolist() == []
