"""A state is a value, whoever reads it, from whichever thread, and whenever Ctrl-C comes."""

import contextlib
import copy
import dataclasses
import io
import itertools
import multiprocessing
import pickle
import sys
import threading

import optree
import pytest
import torch

import pure_embed as pe
from conftest import exhaustive_when
from helpers import assert_close, assert_same, copied, descend, leaves, one_table
from interrupting import in_another_thread, interrupted_at, modes
from pure_embed_kernels.cpu.update import CpuUpdate

EVERY_ROW = {"f": torch.arange(1000)}


def fresh():
    emb = pe.init({"t": pe.Table(1000, 16)}, {"f": pe.Feature("t")}, pe.rowwise_adagrad(0.1))
    return pe.TrainState(emb, pe.dense.init(torch.ones(16), pe.adam()))


class StepsWhenRead:
    """Stands for a trainer whose step comes just as a reader has taken hold of the state before it in a list."""

    def __init__(self, emb, ids=EVERY_ROW):
        self.emb, self.ids = emb, ids

    def __reduce__(self):
        in_another_thread(lambda: descend(self.emb, self.ids))
        return tuple, ()


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_a_queue(value):
    queue = multiprocessing.Queue()
    queue.put(value)
    return queue.get(timeout=60)


READERS = {
    "torch.save": through_torch_save,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "deepcopy": copy.deepcopy,
    "queue": through_a_queue,
}


@pytest.mark.parametrize("reader", READERS)
def test_a_step_in_the_middle_of_a_read_does_not_reach_it(reader):
    state = fresh()
    assert_same(READERS[reader]([state, StepsWhenRead(state.embeddings)])[0], fresh())


def test_nor_does_it_reach_a_raw_leaf_that_torch_save_has_yet_to_write():
    emb = fresh().embeddings
    assert_same(through_torch_save([leaves(emb), StepsWhenRead(emb)])[0], leaves(fresh().embeddings))


def test_sending_a_state_does_not_move_its_memory():
    state = fresh()
    places = [leaf.data_ptr() for leaf in leaves(state)]
    through_a_queue(state)
    assert [leaf.data_ptr() for leaf in leaves(state)] == places


@pytest.mark.parametrize("reader", READERS)
def test_reading_while_another_thread_trains_on(reader):
    latest, done = [fresh().embeddings], threading.Event()

    def train():
        while not done.is_set():
            latest[0] = pe.update(latest[0], EVERY_ROW, {"f": torch.ones(1000, 16)})

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        read = [READERS[reader](latest[0]) for _ in range(20)]
    finally:
        done.set()
        trainer.join()
    # Each step adds the mean of the squared gradient, which is 1, to every row's accumulator.
    assert [emb.slots("t")["accumulator"].unique().tolist() for emb in read] == [[int(emb.step)] for emb in read]


LOOKUP = pe.jit(pe.lookup)
OTHERS = {
    "a lookup in a frozen copy": lambda frozen, other: pe.lookup(frozen, EVERY_ROW),
    "a view of it": lambda frozen, other: frozen.table("t"),
    "a compiled lookup in it": lambda frozen, other: LOOKUP(frozen, EVERY_ROW),
    "a step of a like model": lambda frozen, other: descend(other, EVERY_ROW),
    "going back in that": lambda frozen, other: (descend(other, EVERY_ROW), other.table("t").clone()),
}


@pytest.mark.parametrize("work", OTHERS)
def test_serving_and_other_models_do_not_wait_for_a_trainer(work, monkeypatch):
    emb, write, during = fresh().embeddings, CpuUpdate.write, []
    frozen, want = pe.freeze(emb), OTHERS[work](pe.freeze(emb), fresh().embeddings)

    def write_after_the_others(*arguments):
        monkeypatch.setattr(CpuUpdate, "write", write)
        during.append(in_another_thread(lambda: OTHERS[work](frozen, fresh().embeddings)))
        return write(*arguments)

    monkeypatch.setattr(CpuUpdate, "write", write_after_the_others)
    descend(emb, EVERY_ROW)
    assert_same(during, [want])


def loss_fn(w, rows, _):
    return (rows["f"] @ w).square().sum()


IDS = {"f": torch.tensor([1, 2, 2])}
STEP = pe.make_step(loss_fn)
COMPILED = pe.jit(STEP)
CALLS = {
    "update": lambda state, _: pe.update(state.embeddings, IDS, {"f": torch.ones(3, 16)}),
    "an update of the newest state": lambda state, _: descend(descend(state.embeddings, IDS), IDS),
    "a raw leaf": lambda state, _: leaves(state)[0] + 1,
    "jit": lambda state, _: COMPILED(state, pe.Batch(IDS)),
    "step": lambda state, _: STEP(state, pe.Batch(IDS)),
    "scan": lambda state, _: pe.scan(STEP, state, [pe.Batch(IDS)] * 4),
    "freeze": lambda state, _: pe.freeze(state),
    "quantize": lambda state, _: pe.quantize(state.embeddings, 8),
    "save": lambda state, folder: pe.save(state, folder / "file"),
    "deepcopy": lambda state, _: copy.deepcopy(state),
    "restrict": lambda state, _: pe.restrict(state, [IDS]),
    "sweep": lambda state, _: pe.sweep(state, lr=[1, 2]),
}


@pytest.mark.parametrize("stride", [1, 17], ids=["every line", "some lines"])
@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode], ids=["plain", "inference"])
@pytest.mark.parametrize("call", CALLS)
@exhaustive_when(
    lambda case: case.stride == 1 or (case.call in ("jit", "scan") and case.context is torch.inference_mode)
)
def test_ctrl_c_leaves_states_and_torchs_modes_as_they_were(call, context, stride, tmp_path):
    want = [fresh()]
    want.append(STEP(copied(want[0]), pe.Batch(IDS))[0])
    for state in [copied(want[0]) for _ in range(2)]:  # made outside the context, as those below are
        with context():
            CALLS[call](state, tmp_path)  # so that nothing is left to compile
    for line in itertools.count(1, stride):
        old = copied(want[0])
        states = [old, pe.TrainState(descend(old.embeddings, IDS), want[1].dense)]
        later = copied(states[1])
        with context():
            before = modes()
            interrupt = interrupted_at(line, lambda state=old: CALLS[call](state, tmp_path))
            assert modes() == before, line
        assert in_another_thread(lambda s=states, w=later: all(map(torch.equal, leaves(s), leaves([want[0], w])))), line
        if interrupt is None:
            break
    assert line > 30


@pytest.mark.parametrize("number", range(1, 7))
@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
def test_ctrl_c_that_suspends_one_of_torchs_context_managers(context, number):
    """A signal is handled as a function starts, so `__exit__` may never get to resume its generator."""
    exits, before = itertools.count(1), modes()
    step = pe.make_step(lambda _, rows, __: torch.nn.functional.relu(rows["f"]).sum())

    def trace(frame, event, _):
        if frame.f_code is contextlib._GeneratorContextManager.__exit__.__code__ and next(exits) == number:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as kept, context(), traced(trace):
        for _ in range(number):
            step(fresh(), pe.Batch(IDS))
    assert (modes(), kept.type) == (before, KeyboardInterrupt)


class traced:
    def __init__(self, trace):
        self.trace = trace

    def __enter__(self):
        sys.settrace(self.trace)

    def __exit__(self, *_):
        sys.settrace(None)


@dataclasses.dataclass
class Holder:
    ids: dict


class Plain:
    def __init__(self, ids):
        self.ids = ids


WRAPPERS = {
    "itself": (lambda ids: ids, lambda result: result),
    "in a batch": (lambda ids: [pe.Batch(ids)], lambda result: result[0].ids),
    "in a dataclass": (Holder, lambda result: result.ids),
    "in an object": (Plain, lambda result: result.ids),
    "mapped": (lambda ids: optree.tree_map(torch.clone, ids, namespace="pure_embed"), lambda result: result),
    "mapped with no namespace": (lambda ids: optree.tree_map(torch.clone, ids), lambda result: result),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_ids_that_a_compiled_function_returns_are_a_plain_dict(wrapper):
    wrap, unwrap = WRAPPERS[wrapper]
    emb, step = one_table(torch.arange(9.0)), pe.jit(lambda emb, ids: (pe.lookup(emb, ids), wrap(ids)))
    for _ in range(2):
        ids = unwrap(step(emb, {"f": torch.tensor([1, 2, 3])})[1])
        ids["f"].add_(3)
        assert type(ids) is dict
        assert_close(pe.lookup(emb, ids)["f"], [[4], [5], [6]])


def test_ids_that_a_compiled_function_keeps_are_read_afresh():
    emb, kept = one_table(torch.arange(9.0)), []
    pe.jit(lambda emb, ids: (kept.append(ids), pe.lookup(emb, ids))[1])(emb, {"f": torch.tensor([1, 2, 3])})
    kept[0]["f"].add_(3)
    assert_close(pe.lookup(emb, kept[0])["f"], [[4], [5], [6]])


def test_ids_that_a_compiled_function_writes_to_are_read_as_written():
    def clipped(emb, ids):
        ids["f"][ids["f"] > 2] = 0
        return pe.lookup(emb, ids)["f"]

    assert_close(pe.jit(clipped)(one_table([2, 3, 7, 20]), {"f": torch.tensor([1, 2, 3])}), [[3], [7], [2]])
