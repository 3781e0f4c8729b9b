"""Old states stay valid, and the usual loop copies no table."""

import collections
import copy
import functools
import gc
import io
import itertools
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch

import pure_embed as pe
from conftest import exhaustive_when
from helpers import (
    MODES,
    address,
    assert_close,
    assert_same,
    column,
    copied,
    descend,
    leaves,
    one_table,
    random_bags,
    tree_map,
)
from pure_embed._history import snapshot
from pure_embed_kernels.memory import allocation
from pure_embed_kernels.private_torch import tensors as private_tensors
from pure_embed_kernels.private_torch.tensors import move_memory


def fresh(rows=1000, device="cpu"):
    tables = {"t": pe.Table(rows, 16), "narrow": pe.Table(50, 1)}
    return pe.init(tables, {"f": pe.Feature("t"), "n": pe.Feature("narrow")}, pe.rowwise_adagrad(0.1), device=device)


def some_ids(device="cpu"):
    return {"f": random_bags(1000, 4, device=device), "n": torch.randint(50, (4,)).to(device)}


def old_and_new():
    emb = fresh()
    before = emb.table("t").clone()
    return emb, descend(emb, some_ids()), before


@pytest.mark.parametrize("mode", MODES)
@exhaustive_when(lambda case: case.kernel_device == "triton" and case.mode != "eager")
def test_the_loop_copies_nothing_and_old_states_step_alike(kernel_device, mode):
    step, batches = MODES[mode](descend), [some_ids(kernel_device) for _ in range(5)]
    states, models = [fresh(device=kernel_device)], [fresh(device=kernel_device)]
    start = [leaf.data_ptr() for leaf in states[0]._buffers]
    for ids in batches:
        states.append(step(states[-1], ids))
        models.append(descend(copied(models[-1]), ids))
    assert [leaf.data_ptr() for leaf in states[-1]._buffers] == start
    for at in (3, 0, 4):
        assert_same(step(states[at], batches[at]), models[at + 1])
    assert_same(states, models)


@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_going_back_copies_nothing(kernel_device, mode):
    step, states = MODES[mode](descend), [fresh(device=kernel_device)]
    start = address(states[0])
    for _ in range(4):
        states.append(step(states[-1], some_ids(kernel_device)))
    assert [address(step(states[at], some_ids(kernel_device))) for at in (1, 1, 4, 0, 3)] == [start] * 5


def saved_and_loaded(leaf):
    torch.save(leaf, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READS = {
    "operator": lambda leaf: leaf + 0,
    "index": lambda leaf: leaf[:],
    "numpy": lambda leaf: torch.from_numpy(leaf.numpy()),
    "asarray": lambda leaf: torch.from_numpy(np.asarray(leaf)),
    "detached numpy": lambda leaf: torch.from_numpy(leaf.detach().cpu().numpy()),
    "tolist": lambda leaf: torch.tensor(leaf.tolist()),
    "deepcopy": copy.deepcopy,
    "pickle": lambda leaf: pickle.loads(pickle.dumps(leaf)),
    "torch.save": saved_and_loaded,
    "safetensors": lambda leaf: safetensors.torch.load(safetensors.torch.save({"x": leaf}))["x"],
    "dlpack": torch.from_dlpack,
    "data": lambda leaf: leaf.data,
    "parameter": lambda leaf: torch.nn.Parameter(leaf),
    "requires_grad": lambda leaf: leaf.requires_grad_(),
    "vmap": torch.func.vmap(torch.clone),
    "compile": lambda leaf: torch.compile(lambda x: x * 1, fullgraph=True)(leaf),
}


@pytest.mark.parametrize("read", READS)
def test_every_way_of_reading_an_old_leaf(read):
    old, new, before = old_and_new()
    after = new.table("t").clone()
    assert_close(READS[read](leaves(old)[0]), before, 0)
    assert_close(new.table("t"), after, 0)


HOLDS = {
    "view": lambda emb: emb.table("t")[5:],
    "numpy": lambda emb: leaves(emb)[0].numpy(),
    "dlpack": lambda emb: np.from_dlpack(leaves(emb)[0]),
    "detach": lambda emb: leaves(emb)[0].detach(),
}


@pytest.mark.parametrize("mode", ["eager", "jit"])
@pytest.mark.parametrize("hold", HOLDS)
def test_what_a_user_holds_does_not_change(hold, mode):
    emb = fresh()
    held = HOLDS[hold](emb)
    before = held.tolist()
    MODES[mode](descend)(emb, {"f": torch.arange(1000)})
    assert held.tolist() == before


def test_a_pending_backward_sees_the_old_table():
    emb, x = fresh(), torch.ones(16, requires_grad=True)
    want, loss = emb.table("t").sum(0), (leaves(emb)[0] * x).sum()
    descend(emb, {"f": torch.arange(1000)})
    loss.backward()
    assert_close(x.grad, want)


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.__setitem__(0, 1), lambda x: torch.neg(x, out=x)])
def test_writing_to_an_old_leaf_raises(write):
    old, _, before = old_and_new()
    with pytest.raises(RuntimeError, match="cannot be modified in place"):
        write(leaves(old)[0])
    assert_close(old.table("t"), before, 0)


@pytest.mark.parametrize("more_steps", [0, 2])
def test_writing_to_the_newest_leaf_is_noticed_by_old_states(more_steps):
    old, new, _ = old_and_new()
    new.table("t").zero_()
    for _ in range(more_steps):
        new = descend(new, some_ids())
    with pytest.raises(RuntimeError, match="modified in place"):
        old.table("t")
    assert not new.table("t").any()


def test_donating_keeps_no_log_and_the_old_state_says_so(kernel_device):
    emb, ids = fresh(device=kernel_device), some_ids(kernel_device)
    want, start = descend(copied(emb), ids), address(emb)
    new = pe.jit(descend, donate=True)(emb, ids)
    assert_same(new, want)
    assert (address(new), emb._buffers[0].record) == (start, None)
    for touch in (
        lambda: emb.table("t"),
        lambda: pe.lookup(emb, ids),
        lambda: leaves(emb)[0] + 1,
        lambda: pe.jit(descend)(emb, ids),
    ):
        with pytest.raises(RuntimeError, match="donated"):
            touch()
    assert "Embeddings at step 0" in repr(emb)


def test_donating_spares_earlier_states():
    old, new, before = old_and_new()
    newer = pe.jit(descend, donate=True)(new, some_ids())
    after = newer.table("t").clone()
    assert_close(old.table("t"), before, 0)
    assert_close(newer.table("t"), after, 0)
    with pytest.raises(RuntimeError, match="donated"):
        new.table("t")


def test_donating_still_serves_a_lookup_after_the_update():
    emb, ids = fresh(), some_ids()
    want = pe.lookup(emb, ids)
    assert_same(pe.jit(lambda e, i: (descend(e, i), pe.lookup(e, i)), donate=True)(emb, ids)[1], want)


def test_the_logs_behind_a_held_state_are_bounded():
    first = state = fresh(20_000)
    before, places = first.table("t").clone(), set()
    for _ in range(300):
        state = descend(state, {"f": torch.randint(20_000, (200,))})
        places.add(address(state))
    logs = sum(each.record.logs[0].size for each in snapshot.path_to_root(first._buffers[0]).snapshots)
    assert len(places) == 2
    assert 0.2 * before.nbytes < logs < 0.3 * before.nbytes
    assert_close(first.table("t"), before, 0)


def test_a_dropped_state_is_freed_without_the_collector():
    old, new, _ = old_and_new()
    undo = weakref.ref(old._buffers[0].record)
    gc.disable()
    try:
        del old
        assert undo() is None
    finally:
        gc.enable()
    assert new.step == 1


def test_reading_an_old_leaf_and_then_stepping_it_keeps_the_states_that_depend_on_it():
    first = fresh()
    branch, _ = descend(first, some_ids()), descend(first, some_ids())
    want = copied(pe.freeze(branch))
    first.table("t")
    descend(first, some_ids())
    copied(first)
    descend(first, some_ids())
    assert_same(pe.freeze(branch), want)


def test_a_loop_that_keeps_its_last_few_states_copies_once(real_device):
    """Each log is a tenth of the table, so five of them pass the share at which one held state causes a copy."""
    kept, places = collections.deque([one_table(torch.rand(4000, 32), device=real_device)], maxlen=5), []
    for _ in range(30):
        kept.append(descend(kept[-1], {"f": torch.randperm(4000)[:400].to(real_device)}))
        places.append(address(kept[-1]))
        pe.check(kept[-1])
    assert len([*itertools.groupby(places)]) == 2


def test_a_long_chain_reads_and_frees_without_recursion():
    first = state = one_table(torch.zeros(2_000_000, 8))
    ids, grads = pe.pack(first, {"f": torch.tensor([0])}), {"f": torch.ones(1, 8)}
    for _ in range(12_000):
        state = pe.update(state, ids, grads)
    length = len(snapshot.path_to_root(first._buffers[0]).snapshots)
    assert length == 12_000
    assert not leaves(first)[0].any()
    assert_close(state.table("t")[0], [-12_000] * 8)


@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_states_made_in_inference_mode_can_be_differentiated(mode):
    with torch.inference_mode():
        old = fresh()
        new = pe.with_hyper(MODES[mode](descend)(old, some_ids()), lr=0.5)
        assert not any(leaf.is_inference() for leaf in leaves(new))
        old.table("t")
    x = torch.ones(16, requires_grad=True)
    (old.table("t") * x).sum().backward()
    assert_close(x.grad, fresh().table("t").sum(0))


def test_tied_leaves_part_ways():
    emb = one_table(torch.rand(6, 2), pe.adagrad(0.1))
    tied = tree_map(lambda leaf: leaves(emb)[0] if leaf.shape == (6, 2) else leaf, emb)
    want = descend(copied(tied), {"f": torch.arange(6)})
    assert_same(descend(tied, {"f": torch.arange(6)}), want)
    assert_same(pe.jit(descend)(tied, {"f": torch.arange(6)}), want)


def test_a_table_may_be_its_own_gradient():
    emb = one_table([1, 2, 3])
    assert_close(pe.update(emb, {"f": torch.tensor([2, 1, 0])}, {"f": leaves(emb)[0]}).table("t"), column([-2, 0, 2]))


@pytest.mark.parametrize("steps", [0, 2], ids=["the first step", "a usual one"])
def test_a_view_made_between_the_count_and_the_swap_is_safe(monkeypatch, steps):
    emb, views, swap = (
        functools.reduce(descend, [{"f": torch.arange(1000)}] * steps, fresh()),
        [],
        move_memory,
    )
    before = emb.table("t").clone()
    monkeypatch.setattr(
        snapshot, "move_memory", lambda a, *rest: (views.append(a[0][:]) if not views else None, swap(a, *rest))
    )
    descend(emb, {"f": torch.arange(1000)})
    assert_close(views[0], before, 0)
    assert_close(emb.table("t"), before, 0)


def test_a_copy_of_a_large_table_warns_with_the_cause():
    emb = fresh(300_000)
    view = emb.table("t")
    with pytest.warns(pe.PerformanceWarning, match="copied the buffer of 't', because a view of it"):
        descend(emb, some_ids())
    assert len(view) == 300_000


def test_a_torch_without_the_swap_copies_and_warns(monkeypatch):
    monkeypatch.delattr(torch._C, "_swap_tensor_impl")
    monkeypatch.setattr(private_tensors, "_CAN_HAND_OVER", private_tensors._hands_over_as_assumed())
    emb = fresh(300_000)
    with pytest.warns(pe.PerformanceWarning, match="lacks a function"):
        assert address(descend(emb, some_ids())) != address(emb)


@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_two_threads_branch_from_one_state(mode):
    step, start, batches = (
        MODES[mode](descend),
        fresh(),
        [pe.pack(fresh(), {"f": torch.randint(1000, (9,))}) for _ in range(2)],
    )
    results, switch = {}, sys.getswitchinterval()

    def walk(state, ids):
        for _ in range(3):
            state = step(state, ids)
        return state.table("t").clone()

    want = [walk(fresh(), ids) for ids in batches]

    def work(i):
        results[i] = all(torch.equal(walk(start, batches[i]), want[i]) for _ in range(150))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(2)]
    sys.setswitchinterval(1e-5)
    try:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(switch)
    assert results == {0: True, 1: True}
    assert_same(start, fresh())


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[1:], torch.Tensor.numpy, lambda x: torch.Tensor.share_memory_(x).numpy()]
)
def test_the_memory_of_a_result_is_not_recycled_while_it_is_held(keep):
    emb = fresh()
    bags = 2 * allocation.POOLED_FROM // emb.table("t")[0].nbytes
    held = keep(pe.lookup(emb, {"f": torch.zeros(bags, dtype=torch.int64)})["f"])
    before = held.tolist()
    pe.lookup(emb, {"f": torch.ones(bags, dtype=torch.int64)})
    assert held.tolist() == before
