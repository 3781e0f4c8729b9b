"""Tables in a folder or in the host's memory give a resident table's bits, and copies of them stay there."""

import contextlib
import copy
import errno
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.func import vmap

import pure_embed as pe
from conftest import needs_gpu
from helpers import ROOT, address, assert_same, by_key, copied, descend, optimizer, run_python, tree_map
from pure_embed._history import undo_store
from pure_embed._tables.placement import places_of
from pure_embed_kernels.cpu import pages
from pure_embed_kernels.memory import placement

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tables in folders need Linux")

TABLES = {
    "plain": pe.Table(60, 8, track=True),
    "resident": pe.Table(60, 8, track=True),
    "growing": pe.Table(4, 8, keyed=True, track=True),
    "evicting": pe.Table(16, 8, keyed=True, when_full="evict", track=True),
}
FEATURES = {name: pe.Feature(name, pooling="mean") for name in TABLES}


@pytest.fixture(params=["folder", pytest.param("host", marks=needs_gpu)])
def options(request, tmp_path):
    where, device = (tmp_path, "cpu") if request.param == "folder" else ("host", "cuda:0")
    return {"device": torch.device(device), "place": dict.fromkeys(TABLES.keys() - {"resident"}, where)}


def twins(options):
    return [pe.init(TABLES, FEATURES, optimizer("rowwise"), **each) for each in (options, options | {"place": None})]


def some_ids(emb):
    return dict.fromkeys(TABLES, torch.randint(60, (4, 3)).to(emb.device))


def contents(emb):
    """Copies, as a view would keep other states from their memory."""
    everything = {name: (emb.stored(name), emb.slots(name), emb.hyper(name)) for name in TABLES}
    everything |= {"keys": [emb.keys(name) for name in ("growing", "evicting")], "step": emb.step}
    return tree_map(lambda leaf: leaf.to("cpu", copy=True), everything)


def trained(options, steps=3):
    placed, resident = twins(options)
    for ids in [some_ids(placed) for _ in range(steps)]:
        placed, resident = descend(placed, ids), descend(resident, ids)
    return placed, resident


def is_placed(emb):
    return set(places_of(emb)) == TABLES.keys() - {"resident"}


@pytest.mark.parametrize("spilled_from", [0, 1 << 25], ids=["spilling", "in memory"])
def test_every_state_equals_a_resident_one_and_stays_in_its_place(options, spilled_from, monkeypatch):
    monkeypatch.setattr(undo_store, "_SPILLED_FROM", spilled_from)
    placed, resident = twins(options)
    history = []
    for _ in range(40):  # past the history at which a table is copied
        ids = some_ids(placed)
        history.append((placed, contents(resident)))
        assert_same(pe.lookup(placed, ids), pe.lookup(resident, ids))
        placed, resident = descend(placed, ids), descend(resident, ids)
    for state, want in history[::13] * 3:
        assert_same(contents(state), want)
    assert_same(contents(placed), contents(resident))
    assert all(is_placed(state) for state, _ in history)


def test_holding_an_old_state_costs_one_copy_and_then_nothing(tmp_path):
    first = state = pe.init({"t": pe.Table(20_000, 16)}, {"f": pe.Feature("t")}, pe.sgd(), place={"t": tmp_path})
    want, files = first.table("t").clone(), []
    for _ in range(200):
        state = descend(state, {"f": torch.randint(20_000, (200,))})
        files.append(len(mapped_files(tmp_path)))
    assert (files[0], files[-1], sorted(files)) == (1, 2, files)
    assert undo_store.find_store(state._buffers[0]).live_bytes() == 0
    assert torch.equal(first.table("t"), want)


def step(emb, ids):
    return descend(emb, ids), None


def test_jit_and_scan_work_in_place_from_their_first_call(options):
    placed, resident = twins(options)
    first, start, where = placed, contents(placed), address(placed)
    batches = [some_ids(placed) for _ in range(5)]
    placed, _ = pe.scan(step, pe.jit(descend)(placed, batches[0]), batches[1:])
    for ids in batches:
        resident = descend(resident, ids)
    assert address(placed) == where
    assert_same(contents(placed), contents(resident))
    assert_same(contents(first), start)


def test_a_checkpoint_does_not_hold_the_place(options, tmp_path):
    placed, resident = trained(options)
    pe.save(placed, tmp_path / "placed")
    assert_same(pe.load(tmp_path / "placed", device=options["device"]), resident)
    pe.save(resident, tmp_path / "resident")
    assert (tmp_path / "placed").read_bytes() == (tmp_path / "resident").read_bytes()
    loaded, ids = pe.load(tmp_path / "resident", **options), some_ids(placed)
    assert is_placed(loaded)
    assert_same(contents(descend(loaded, ids)), contents(descend(resident, ids)))


CHANGES = {
    "quantize": lambda emb: pe.quantize(emb, 8),
    "freeze": pe.freeze,
    "resize": lambda emb: pe.resize(emb, {"plain": 70, "evicting": 5}),
    "with_rows": lambda emb: pe.with_rows(emb, "evicting", torch.arange(90, 99), torch.ones(9, 8)),
    "to its own device": lambda emb: emb.to(emb.device),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_is_made_of_a_placed_state_is_placed_too(options, change):
    placed, resident = map(CHANGES[change], trained(options))
    ids = some_ids(placed)
    assert is_placed(placed)
    assert_same(contents(placed), contents(resident))
    assert_same(pe.lookup(placed, ids), pe.lookup(resident, ids))


def test_search_and_restrict_read_placed_tables(options, monkeypatch):
    monkeypatch.setattr("pure_embed_kernels.operators.search._STRETCH_BYTES", 200)
    states = trained(options)
    queries, ids = torch.ones(2, 8, device=options["device"]), some_ids(states[0])
    assert_same(*([pe.retrieval.top_k(emb, name, queries, 3) for name in TABLES] for emb in states))
    assert_same(*(pe.lookup(small, batches[0]) for small, batches, _ in (pe.restrict(emb, [ids]) for emb in states)))


@pytest.mark.parametrize("by_step", [True, False])
def test_deltas_go_from_one_placed_state_to_another(options, by_step):
    base, resident = trained(options)
    server, ids = pe.quantize(base, 8), some_ids(base)
    later = descend(base, ids)
    patched = pe.patch(server, pe.diff(later, base.step if by_step else base))
    assert_same(contents(patched), contents(pe.quantize(descend(resident, ids), 8)))


@pytest.mark.parametrize("update", [descend, pe.jit(descend, donate=True)], ids=["eager", "donating"])
def test_a_live_view_causes_the_usual_warning_and_a_copy_in_the_same_place(options, update, monkeypatch):
    placed, resident = trained(options)
    view, ids = placed.slots("evicting"), some_ids(placed)
    want = tree_map(torch.clone, view)
    monkeypatch.setattr("pure_embed._base.errors._LARGE_BYTES", 0)
    with pytest.warns(pe.PerformanceWarning, match=r"copied the buffer of 'evicting', because a view of it"):
        later = update(placed, ids)
    assert is_placed(later)
    assert_same((contents(later), view), (contents(descend(resident, ids)), want))


COPYING = {
    "a member of a stack": lambda emb, _: pe.take(pe.take(pe.stack([emb, emb]), [1, 0]), 1),
    "with_weights": lambda emb, _: pe.with_weights(emb, {"plain": torch.ones(60, 8)}),
    "two states at once": lambda emb, ids: (descend(emb, ids).table("plain"), emb.table("plain"), emb)[-1],
    "an old state's leaves": lambda emb, ids: (descend(emb, ids), emb._buffers[0] + 1, emb)[-1],
    "a step of a sweep": lambda emb, ids: pe.take(vmap(descend, (0, None))(pe.sweep(emb, lr=[1, 2]).state, ids), 1),
}


@pytest.mark.parametrize("case", COPYING)
def test_a_copy_lies_where_the_table_did(options, case):
    states = trained(options)
    ids = some_ids(states[0])
    placed, resident = (COPYING[case](pe.resize(emb, {"growing": 64}), ids) for emb in states)
    assert is_placed(placed)
    assert_same(contents(placed), contents(resident))


@pytest.mark.parametrize(
    ("place", "kind", "message"),
    [
        ({"other": "host"}, ValueError, "no table 'other' to place"),
        ({"plain": "no such folder"}, FileNotFoundError, "'plain' is to lie in 'no such folder'"),
        ({"plain": 3}, TypeError, "'plain' must be placed"),
        ("host", TypeError, "place must be a dict"),
    ],
)
def test_a_bad_place_is_named(place, kind, message):
    with pytest.raises(kind, match=message):
        twins({"place": place})


def test_on_the_cpu_the_host_is_where_tables_are_anyway():
    assert_same(*map(copy.deepcopy, twins({"place": {"plain": "host"}})))


def test_a_copy_of_a_table_that_the_gpu_cannot_reach_is_refused(gpu):
    placed, _ = twins({"device": gpu, "place": {"plain": "host"}})
    descend(placed, some_ids(placed))
    placed.table("plain")
    with pytest.raises(ValueError, match=r"'plain' got a buffer of .* on cpu"):
        pe.lookup(copied(placed), some_ids(placed))


def mapped_files(folder):
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]


def test_scratch_files_have_no_names_and_go_with_their_states(tmp_path, monkeypatch):
    monkeypatch.setattr(undo_store, "_SPILLED_FROM", 0)
    first, _ = twins({"place": {"plain": tmp_path}})
    tables = len(mapped_files(tmp_path))
    later = descend(descend(first, some_ids(first)), some_ids(first))
    assert (list(tmp_path.iterdir()), len(mapped_files(tmp_path)) > tables > 0) == ([], True)
    del first, later
    assert mapped_files(tmp_path) == []


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(undo_store, "_SPILLED_FROM", 0)
    placed, resident = trained({"place": {"plain": tmp_path}})
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    for call in (lambda: twins({"place": {"plain": tmp_path}}), lambda: descend(placed, some_ids(placed))):
        with (
            mock.patch("os.posix_fallocate", side_effect=full),
            pytest.raises(OSError, match=f"No space left.*{tmp_path}"),
        ):
            call()
    assert_same(contents(placed), contents(resident))


def one_placed(folder, rows=1000):
    return pe.init({"t": pe.Table(rows, 16)}, {"f": pe.Feature("t")}, pe.sgd(1.0), place={"t": folder})


ROW = {"f": torch.tensor([0])}
IN_A_CHILD = {
    "a lookup": lambda old, _: pe.lookup(old, ROW),
    "a view": lambda old, _: old.table("t"),
    "with_rows": lambda _, new: pe.with_rows(new, "t", ROW["f"], torch.ones(1, 16)),
    "an update": lambda _, new: descend(new, ROW),
    "a patch": lambda old, new: pe.patch(old, pe.diff(new, old)),
}


@pytest.mark.parametrize("call", IN_A_CHILD)
def test_a_forked_child_is_refused_and_changes_nothing_for_its_parent(tmp_path, call):
    old = one_placed(tmp_path)
    want = old.table("t").clone()
    new = descend(old, ROW)

    def in_the_child():
        with pytest.raises(RuntimeError, match="forked from"):
            IN_A_CHILD[call](old, new)

    child = multiprocessing.get_context("fork").Process(target=in_the_child)
    child.start()
    child.join(60)
    assert (child.exitcode, pe.lookup(new, ROW)["f"].any()) == (0, False)
    assert torch.equal(old.table("t"), want)


def test_donating_a_later_state_leaves_an_earlier_one_readable(options):
    first, _ = trained(options)
    want, ids = contents(first), some_ids(first)
    pe.jit(descend, donate=True)(descend(first, ids), ids)
    assert_same(contents(first), want)


FIT_AND_COUNT_FILES = """
import gc, pathlib, sys, torch, pure_embed as pe
def batches():
    for _ in range(100):
        files.add(pathlib.Path("/proc/self/maps").read_text().count(sys.argv[1]))
        yield pe.Batch({"f": torch.randint(1000, (200,))})
def start():
    return pe.TrainState(pe.init({"t": pe.Table(1000, 16)}, {"f": pe.Feature("t")}, pe.sgd(), place={"t": sys.argv[1]}))
step = pe.make_step(lambda _, rows, __: rows["f"].sum())
for _ in range(2):  # the first run may compile kernels, which leaves frames and their states in cycles
    gc.collect()
    files = set()
    pe.fit(step, start(), batches(), progress=False)
print(files)
"""


def test_fit_holds_no_state_that_it_does_not_need(tmp_path):
    """In a new process, as a caller keeps its arguments alive once anything has hooked the evaluation of frames."""
    result = run_python("-c", FIT_AND_COUNT_FILES, tmp_path)
    assert result.stdout == "{1}\n", result.stderr


@pytest.mark.parametrize("allowed", range(4))
def test_a_disk_that_fills_during_an_eviction_loses_nothing(tmp_path, monkeypatch, allowed):
    monkeypatch.setattr(undo_store, "_SPILLED_FROM", 0)
    placed = pe.init({"t": TABLES["evicting"]}, {"f": pe.Feature("t")}, optimizer("rowwise"), place={"t": tmp_path})
    placed = descend(placed, {"f": torch.arange(16)})
    want, outcomes = by_key(placed), [None] * allowed + [OSError(errno.ENOSPC, "No space")] * 99
    with mock.patch("os.posix_fallocate", side_effect=outcomes):
        with contextlib.suppress(OSError):
            descend(placed, {"f": torch.arange(20, 28)})
        pe.save(placed, tmp_path / "file")
    assert_same(by_key(pe.load(tmp_path / "file")), want)


@pytest.mark.parametrize("wrap", [lambda step: step, pe.jit], ids=["eager", "jit"])
def test_a_traceback_keeps_no_view_of_the_state_that_fit_hands_back(tmp_path, wrap):
    step = wrap(pe.make_step(lambda _, rows, __: rows["f"].sum()))
    batches = [pe.Batch({"f": torch.tensor([row])}) for row in (1, 2, 5000)]
    with pytest.raises(IndexError) as caught:
        pe.fit(step, pe.TrainState(one_placed(tmp_path)), batches, progress=False)
    state = caught.value.fit.state
    where = address(state.embeddings)
    assert address(step(state, batches[0])[0].embeddings) == where


def test_a_patch_waits_for_lookups_and_copies_nothing(tmp_path):
    emb, done = one_placed(tmp_path), threading.Event()
    served = [pe.quantize(emb, 8)]
    where = address(served[0])

    def serve():
        while not done.is_set():
            pe.lookup(served[0], {"f": torch.arange(1000)})

    with ThreadPoolExecutor(2) as pool:
        threads = [pool.submit(serve) for _ in range(2)]
        try:
            for row in range(20):
                before, emb = emb, descend(emb, {"f": torch.tensor([row])})
                served[0] = pe.patch(served[0], pe.diff(emb, before))
        finally:
            done.set()
    assert [thread.result() for thread in threads] == [None, None]
    assert torch.equal(served[0].stored("t"), pe.quantize(emb, 8).stored("t"))
    assert address(served[0]) == where


@pytest.mark.skipif(
    torch.cuda.is_available() and not hasattr(torch.cuda.cudart(), "cudaHostRegister"), reason="the simulator lacks it"
)
def test_a_large_host_table_registers_its_own_memory(gpu, monkeypatch):
    monkeypatch.setattr(placement, "_REGISTERED_FROM", 0)
    placed, resident = trained({"device": gpu, "place": {"plain": "host"}})
    assert placed.table("plain").is_pinned()
    assert_same(contents(placed), contents(resident))


def test_a_folder_needs_linux(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(ValueError, match="needs Linux"):
        one_placed(tmp_path)


@pytest.mark.parametrize("as_columns", [False, True])
def test_missing_pages_are_asked_for_ahead_and_present_ones_are_not(tmp_path, monkeypatch, as_columns):
    tables = dict.fromkeys("ab", pe.Table(100, 1024))  # a row is a page
    emb = pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.sgd(), place=dict.fromkeys(tables, tmp_path))
    matrix = torch.tensor([[7, 2], [50, 2], [8, 2]])
    ids = pe.Columns(["b", "a"], matrix) if as_columns else {"b": matrix[:, 0], "a": matrix[:, 1]}
    system = mock.Mock(mincore=placement.system().mincore)
    for module in (pages, placement):
        monkeypatch.setattr(module, "system", lambda: system)
    pe.lookup(emb, ids)
    system.madvise.assert_not_called()
    system.mincore = lambda *_: 0
    pe.lookup(emb, ids)
    asked = [((call.args[0] - address(emb)) // 4096, call.args[1] // 4096) for call in system.madvise.call_args_list]
    assert [page for start, count in asked for page in range(start, start + count)] == [2, 107, 108, 150]


@pytest.mark.exhaustive
def test_a_table_of_four_times_the_cap_on_memory_trains_saves_and_resumes(tmp_path):
    run = run_python(ROOT / "benchmarks" / "under_a_cap.py", tmp_path, timeout=1500)
    assert run.stdout.splitlines()[-1:] == ["The resumed run equals the first."], run.stderr


def test_the_planner_moves_the_least_read_tables_to_the_host_only_when_the_devices_are_full():
    tables = {"hot": pe.Table(1000, 16), "cold": pe.Table(1000, 16, track=True), "small": pe.Table(10, 16)}
    setting = tables, {name: pe.Feature(name) for name in tables}, pe.sgd()
    options = {"ranks": 2, "lookups": {"hot": 2}, "host_memory": 1e6}
    assert pe.distributed.plan(*setting, memory=1e5, **options).place == {}
    plan = pe.distributed.plan(*setting, memory=42_000, **options)
    assert (plan.place, sum(plan.bytes_by_table["cold"]), "in the host's memory" in str(plan)) == (
        {"cold": "host"},
        8000,
        True,
    )
    with pytest.raises(MemoryError, match="do not fit"):
        pe.distributed.plan(*setting, memory=42_000, **options | {"host_memory": 1000})


def test_a_managed_table_of_fbgemm_goes_to_the_host():
    fb = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    from pure_embed._convert import from_fbgemm

    tbe = fb.SplitTableBatchedEmbeddingBagsCodegen([(9, 4, fb.EmbeddingLocation.HOST, fb.ComputeDevice.CPU)] * 2)
    tbe.embedding_specs[1] = (9, 4, fb.EmbeddingLocation.MANAGED, fb.ComputeDevice.CPU)  # its CPU build makes none
    with mock.patch.object(from_fbgemm, "init", wraps=from_fbgemm.init) as init:
        pe.convert.from_fbgemm(tbe)
    assert init.call_args.kwargs["place"] == {"table1": "host"}
