"""Random programs on states, beside a model that copies everything."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, initialize, invariant, rule

import pure_embed as pe
from helpers import assert_same, copied, descend, keyed, leaves, tree_map
from interrupting import in_another_thread, interrupted_at, modes
from key_model import KeyModel
from test_readers import READERS, StepsWhenRead

ROWS = 8
IDS = st.lists(st.integers(0, ROWS - 1), min_size=3, max_size=3).map(lambda x: dict.fromkeys("fg", torch.tensor(x)))


def fresh():
    tables = {"a": pe.Table(ROWS, 4), "b": pe.Table(ROWS, 4, optimizer=pe.sgd(0.1))}
    return pe.init(tables, {"f": pe.Feature("a"), "g": pe.Feature("b")}, pe.adagrad(0.1))


def twice(emb, ids):
    return descend(descend(emb, ids), ids)


def plain(emb, ids):
    return descend(emb, ids)


STEPS = {
    "eager": (descend, descend),
    "jit": (pe.jit(descend), descend),
    "jit twice": (pe.jit(twice), twice),
    "compile": (torch.compile(plain, fullgraph=True), descend),
}


SOME_IDS = dict.fromkeys("fg", torch.tensor([1, 2, 2]))
INTERRUPTED = {
    "step": lambda emb: descend(emb, SOME_IDS),
    "freeze": pe.freeze,
    "deepcopy": copy.deepcopy,
    "raw leaves": copied,
}


class Programs(RuleBasedStateMachine):
    states = Bundle("states")

    def __init__(self):
        super().__init__()
        self.live, self.held = {}, []
        self.limit = torch._dynamo.config.patch(recompile_limit=64)
        self.limit.__enter__()

    def keep(self, state, model):
        self.live[name := object()] = state, model
        return name

    @initialize(target=states)
    def start(self):
        return self.keep(fresh(), fresh())

    @rule(target=states, name=states, ids=IDS, how=st.sampled_from(list(STEPS)))
    def step(self, name, ids, how):
        (state, model), (step, eager) = self.live[name], STEPS[how]
        return self.keep(step(state, ids), eager(copied(model), ids))

    @rule(target=states, name=states, ids=IDS, how=st.sampled_from(["eager", "jit"]))
    def step_in_inference_mode(self, name, ids, how):
        state, model = self.live[name]
        with torch.inference_mode():
            state = STEPS[how][0](state, ids)
        return self.keep(state, descend(copied(model), ids))

    @rule(target=states, first=states, second=states, ids=IDS)
    def step_in_two_threads(self, first, second, ids):
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda name: descend(self.live[name][0], ids), (first, second)))
        assert_same(results[1], descend(copied(self.live[second][1]), ids))
        return self.keep(results[0], descend(copied(self.live[first][1]), ids))

    @rule(target=states, name=states, lr=st.sampled_from([0.01, 0.5]))
    def change_the_rate(self, name, lr):
        return self.keep(*(pe.with_hyper(each, lr=lr) for each in self.live[name]))

    @rule(target=states, name=states)
    def move_to_numpy(self, name):
        model = self.live[name][1]
        state = tree_map(lambda leaf: torch.from_numpy(leaf.clone().numpy()), model)
        self.held.append((leaves(state)[0].numpy(), leaves(model)[0].tolist()))
        return self.keep(state, model)

    @rule(target=states, name=states)
    def tie_two_tables(self, name):
        def tie(emb):
            return tree_map(lambda leaf: emb._buffers[0] if leaf is emb._buffers[2] else leaf, emb)

        state, model = self.live[name]
        return self.keep(tie(state), copied(tie(model)))

    @rule(name=states, table=st.sampled_from("ab"))
    def hold_a_view(self, name, table):
        state, model = self.live[name]
        self.held.append((state.table(table), model.table(table).tolist()))

    @rule()
    def drop_the_views(self):
        self.held.clear()

    @rule(name=states, ids=IDS)
    def look_up(self, name, ids):
        assert_same(*(pe.lookup(each, ids) for each in self.live[name]))

    @rule(name=states)
    def read_the_leaves(self, name):
        assert_same(*self.live[name])

    @rule(name=states, how=st.sampled_from(["eager", "jit"]))
    def bad_batch(self, name, how):
        ids = {"f": torch.tensor([0, 1, 2]), "g": torch.tensor([0, 1, ROWS])}
        with pytest.raises(IndexError):
            STEPS[how][0](self.live[name][0], ids)
        with pytest.raises(IndexError):
            pe.update(self.live[name][0], ids, dict.fromkeys("fg", torch.ones(3, 4)))

    @rule(name=states, line=st.integers(1, 1200), call=st.sampled_from(list(INTERRUPTED)))
    def interrupt(self, name, line, call):
        before = modes()
        self.traceback = interrupted_at(line, lambda: INTERRUPTED[call](self.live[name][0]))
        assert modes() == before

    @rule(target=states, name=states, reader=st.sampled_from(list(READERS)))
    def read_while_another_thread_steps(self, name, reader):
        state, model = self.live[name]
        return self.keep(READERS[reader]([state, StepsWhenRead(state, SOME_IDS)])[0], model)

    @rule(name=states)
    def serve_from_another_thread(self, name):
        state, model = self.live[name]
        assert_same(in_another_thread(lambda: pe.lookup(pe.freeze(state), SOME_IDS)), pe.lookup(model, SOME_IDS))

    @rule(first=states, second=states)
    def use_in_turn(self, first, second):
        for name in (first, second) * 20:
            rows = pe.lookup(self.live[name][0], SOME_IDS)
        assert_same(rows, pe.lookup(self.live[second][1], SOME_IDS))

    @rule(name=consumes(states))
    def drop(self, name):
        del self.live[name]

    @invariant()
    def what_is_held_is_unchanged(self):
        assert [view.tolist() for view, _ in self.held] == [values for _, values in self.held]

    def teardown(self):
        self.limit.__exit__(None, None, None)
        for state, model in self.live.values():
            assert_same(state, model)


TestPrograms = Programs.TestCase
TestPrograms.settings = settings(max_examples=80, stateful_step_count=30)


KEYS = st.lists(st.integers(-9, 9).map(lambda number: number << 59), min_size=3, max_size=3)


def with_ones(emb, keys):
    return pe.update(emb, {"f": keys}, {"f": torch.ones(len(keys), 4)})


def scanned(emb, keys):
    return with_ones(emb, keys), None


KEYED_STEPS = {"eager": with_ones, "jit": pe.jit(with_ones)}


class KeyedPrograms(RuleBasedStateMachine):
    """Beside a dict for each state."""

    states = Bundle("states")

    def __init__(self):
        super().__init__()
        self.live = {}

    def keep(self, state, model):
        self.live[name := object()] = state, model
        return name

    @rule(target=states, when_full=st.sampled_from(["grow", "evict"]))
    def start(self, when_full):
        return self.keep(keyed(4, pe.adagrad(1.0, eps=0), when_full=when_full, track=True), KeyModel(4, when_full))

    @rule(target=states, name=states, keys=KEYS, how=st.sampled_from(list(KEYED_STEPS)))
    def step(self, name, keys, how):
        state, model = self.live[name]
        return self.keep(KEYED_STEPS[how](state, torch.tensor(keys)), model.updated(keys))

    @rule(target=states, name=states, batches=st.lists(KEYS, min_size=4, max_size=4))
    def scan(self, name, batches):
        state, model = self.live[name]
        later, _ = pe.scan(scanned, state, torch.tensor(batches))
        return self.keep(later, functools.reduce(KeyModel.updated, batches, model))

    @rule(target=states, name=states, keys=KEYS, by_step=st.booleans())
    def step_by_a_delta(self, name, keys, by_step):
        state, model = self.live[name]
        delta = pe.diff(with_ones(state, torch.tensor(keys)), model.step if by_step else state)
        return self.keep(pe.patch(state, delta), model.updated(keys))

    @rule(name=states, keys=KEYS)
    def set_rows_of_another(self, name, keys):
        ids = torch.tensor(keys).unique()
        self.other = pe.with_rows(self.live[name][0], "t", ids, torch.ones(len(ids), 4))

    @rule(name=states, keys=KEYS, line=st.integers(1, 1500))
    def interrupt(self, name, keys, line):
        self.traceback = interrupted_at(line, lambda: with_ones(self.live[name][0], torch.tensor(keys)))

    @rule(name=states)
    def read(self, name):
        state, model = self.live[name]
        model.assert_equals(state)

    @rule(name=consumes(states))
    def drop(self, name):
        del self.live[name]

    def teardown(self):
        for state, model in self.live.values():
            model.assert_equals(state)


TestKeyedPrograms = KeyedPrograms.TestCase
TestKeyedPrograms.settings = settings(max_examples=60, stateful_step_count=25)
