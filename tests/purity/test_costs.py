"""Work and memory stay as promised. Both are counted here, and timed in the benchmark."""

import copy
import gc
import itertools
import sys
import weakref

import pytest
import torch
from torch.func import vmap

import pure_embed as pe
from helpers import MODES, address, assert_same, copied, descend, graph_count, one_table, tree_map
from interrupting import LIBRARY
from pure_embed._dense.spec import DENSE_SPECS
from pure_embed._history import rewind
from pure_embed._tables.call_plan import CallPlan
from pure_embed._tables.spec import SPECS
from pure_embed_kernels.private_torch import pytree

LOOKUP = pe.jit(pe.lookup)
USES = {
    "lookup": lambda emb, ids: pe.lookup(emb, ids)["f"],
    "compiled lookup": lambda emb, ids: LOOKUP(emb, ids)["f"],
    "view": lambda emb, ids: emb.table("t")[ids["f"]],
}


@pytest.mark.parametrize("use", USES)
def test_a_teacher_and_its_student_part_after_one_copy(use, monkeypatch):
    teacher = student = one_table(torch.rand(200_000, 16), pe.rowwise_adagrad(0.1))
    want, places, replays, step_back = teacher.table("t").clone(), set(), [], rewind._step_back
    monkeypatch.setattr(rewind, "_step_back", lambda older: replays.append(int(student.step)) or step_back(older))
    for _ in range(200):
        ids = {"f": torch.randint(200_000, (100,))}
        assert torch.equal(USES[use](teacher, ids), want[ids["f"]])
        student = descend(student, ids)
        places.add(address(student))
    assert 0 < max(replays) < 12
    assert len(places | {address(teacher)}) == 2


def test_trying_a_few_steps_from_one_state_again_and_again_copies_nothing():
    start, ids = one_table(torch.rand(999, 16)), {"f": torch.tensor([1])}
    assert len({address(descend(descend(descend(start, ids), ids), ids)) for _ in range(100)}) == 1


class Trainer:
    def __init__(self):
        for optimizer in (
            pe.sgd(0.1, schedule=self.schedule),
            pe.row_optimizer(self.rule, schedule=lambda _: self.rate),
        ):
            self.rate, self.state = (
                0.5,
                pe.TrainState(one_table([1], optimizer), pe.dense.init(torch.ones(1), optimizer)),
            )
            self.state, _ = pe.make_step(lambda w, rows, _: rows["f"].sum() + w.sum())(self.state, pe.Batch({"f": ONE}))

    def schedule(self, step):
        return self.rate

    def rule(self, rows, grad, slots, hyper):
        return rows - grad, {}


ONE = torch.tensor([0])


def test_specs_and_their_owners_die_with_their_states():
    gc.collect()
    before, trainers = (len(SPECS), len(DENSE_SPECS)), [Trainer() for _ in range(5)]
    owners = list(map(weakref.ref, trainers))
    assert (len(SPECS), len(DENSE_SPECS)) >= (before[0] + 5, before[1] + 5)
    del trainers
    gc.collect()
    assert ([owner() for owner in owners], len(SPECS), len(DENSE_SPECS)) == ([None] * 5, *before)


@pytest.mark.parametrize("keep", [lambda x: x, copy.deepcopy], ids=["as it is", "deepcopy"])
def test_a_pytree_structure_outlives_its_state(keep):
    leaves, structure = keep(pytree.tree_flatten(one_table([2, 3], padding_id=-77)))
    gc.collect()
    assert pe.lookup(pytree.tree_unflatten(leaves, structure), {"f": ONE})["f"] == 2


def test_a_description_that_is_made_again_finds_its_graph():
    lookup, before = pe.jit(pe.lookup), graph_count()
    for _ in range(3):
        assert lookup(one_table([2], padding_id=-78), {"f": ONE})["f"] == 2
        gc.collect()
    assert graph_count() == before + 1


def test_what_is_kept_for_sets_of_features_is_bounded():
    emb = pe.init({"t": pe.Table(1, 1)}, dict.fromkeys("abcdefghijkl", pe.Feature("t")), pe.sgd())
    for names in itertools.combinations(emb.features, 6):
        pe.lookup(emb, dict.fromkeys(names, ONE))
    gc.collect()
    assert 0 < sum(type(each) is CallPlan and each.spec is emb._spec for each in gc.get_objects()) <= 256


def lines_run(call):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace if frame.f_code.co_filename.startswith(LIBRARY) else None

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return count


def many(count):
    tables = {f"t{i}": pe.Table(3 + i % 7, 4, max_norm=1.0 if i % 2 else None) for i in range(count)}
    return pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.adam())


def step_by_feature(emb):
    rows = {name: pe.lookup(emb, {name: ONE})[name] for name in emb.features}
    return pe.update(emb, dict.fromkeys(rows, ONE), rows)


def test_a_warm_step_with_a_lookup_for_each_table_grows_in_step_with_their_number():
    work = []
    for count in (60, 600):
        tables = {f"t{i}": pe.Table(3, 1) for i in range(count)}
        emb = pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.sgd())
        emb = step_by_feature(step_by_feature(emb))
        work.append(lines_run(lambda emb=emb: step_by_feature(emb)))
    assert work[0] < work[1] < 10.5 * work[0]


BY_TABLE = {
    "init": lambda emb, path: many(len(emb.tables)),
    "freeze": lambda emb, path: pe.freeze(emb),
    "quantize": lambda emb, path: pe.quantize(emb, 8),
    "save": lambda emb, path: pe.save(emb, path),
    "load": lambda emb, path: pe.load(path),
}


@pytest.mark.parametrize("action", BY_TABLE)
def test_work_grows_no_faster_than_the_number_of_tables(action, tmp_path):
    work = []
    for emb in (many(20), many(200)):
        pe.save(emb, tmp_path / "file")
        work.append(lines_run(lambda emb=emb: BY_TABLE[action](emb, tmp_path / "file")))
    assert work[0] < work[1] < 10.5 * work[0]


KEYED = {
    "keys": lambda emb, _: [emb.keys(name) for name in emb.tables],
    "a sharded load": lambda _, path: pe.distributed.load(path),
}


@pytest.mark.parametrize("action", KEYED)
def test_nor_does_it_with_keyed_tables(action, tmp_path):
    work = []
    for count in (10, 100):
        tables = {f"t{i}": pe.Table(4, 4, keyed=True) for i in range(count)}
        emb = pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.sgd())
        pe.distributed.save(emb, tmp_path / "folder")
        work.append(lines_run(lambda emb=emb: KEYED[action](emb, tmp_path / "folder")))
    assert work[0] < work[1] < 10.5 * work[0]


def in_batch_softmax(_, rows, __):
    logits = rows["f"] @ rows["g"].T
    return (logits.logsumexp(-1) - (rows["f"] * rows["g"]).sum(-1)).mean()


@pytest.mark.exhaustive
def test_a_compiled_sweep_settles_over_sizes_of_batch_and_population():
    emb = pe.init({"t": pe.Table(50, 5)}, dict.fromkeys("fg", pe.Feature("t")), pe.rowwise_adagrad(0.1))
    step = vmap(pe.make_step(in_batch_softmax), in_dims=(0, None))
    compiled, before = MODES["jit"](step), graph_count()
    for members, size in itertools.product((2, 3, 4), (6, 7, 8, 9)):
        stacked = pe.sweep(pe.TrainState(emb), lr=torch.rand(members)).state
        batch = pe.Batch({name: torch.randint(50, (size,)) for name in "fg"})
        want = step(copied(stacked), batch)
        assert_same(tree_map(torch.clone, compiled(stacked, batch)), want, 1e-5)
    assert graph_count() - before <= 3
