"""`scan`. The oracle is a Python loop over the eager step."""

import functools
import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch.func import grad, vmap

import pure_embed as pe
from conftest import exhaustive_when
from helpers import address, assert_close, assert_same, copied, descend, graph_count, one_table, optimizer, random_bags
from pure_embed._compile import graph_cache
from pure_embed_kernels.cpu.update import CpuUpdate

STEPS = 12


def model(device="cpu", lr=0.1, dtype=torch.float32):
    tables = {"t": pe.Table(40_000, 8, dtype=dtype), "u": pe.Table(9, 4, dtype=dtype)}
    return pe.init(tables, {name: pe.Feature(name) for name in tables}, optimizer("rowwise", lr=lr), device=device)


def stacked_ids(steps=STEPS, device="cpu"):
    return pe.Columns(["t", "u"], torch.stack([torch.randint(rows, (steps, 6)) for rows in (30, 9)], -1).to(device))


def step(emb, ids):
    rows = pe.lookup(emb, ids, joined=True)
    return pe.update(emb, ids, rows), rows.sum()


def looped(step, state, batches):
    outputs = []
    for batch in batches:
        state, output = step(state, batch)
        outputs.append(output)
    return state, pe.stack(outputs)


@pytest.mark.parametrize("form", [lambda ids: ids, pe.unstack], ids=["stacked", "list"])
@pytest.mark.parametrize("steps", [1, 2, 3, STEPS])
def test_a_scan_equals_a_loop_copies_nothing_and_leaves_its_start_valid(real_device, form, steps):
    start, ids = model(real_device), stacked_ids(steps, real_device)
    place = address(start)
    result = pe.scan(step, start, form(ids))
    assert address(result[0]) == place
    assert_same(result, looped(step, model(real_device), pe.unstack(ids)), 1e-5)
    assert_same(start, model(real_device))


def test_every_state_around_two_scans_stays_valid(real_device):
    states, ids = [model(real_device)], stacked_ids(device=real_device)
    for advance in (step, lambda *given: pe.scan(step, given[0], ids)) * 2:
        states.append(advance(states[-1], pe.unstack(ids)[0])[0])
    want = [model(real_device)]
    for batches in (pe.unstack(ids)[:1], pe.unstack(ids)) * 2:
        want.append(looped(step, copied(want[-1]), batches)[0])
    assert_same(pe.scan(step, states[1], ids)[0], want[2], 1e-5)
    assert_same(states, want, 1e-5)


def test_a_step_compiles_once_whatever_the_length():
    pe.scan(step, model(), stacked_ids(3))
    before = graph_count()
    pe.scan(step, model(), stacked_ids(50))
    assert graph_count() == before > 0


def test_a_list_may_hold_uneven_batches_and_outputs_are_any_pytree():
    train = pe.make_step(lambda w, rows, _: ((rows["t"] @ w).square().sum(), {"top": rows["t"].max()}), has_aux=True)
    state = pe.TrainState(model(), pe.dense.init(torch.ones(8), pe.adam()))
    batches = [pe.Batch({"t": random_bags(30, bags)}) for bags in (5, 5, 5, 5, 8, 3, 5, 5)]
    assert_same(pe.scan(train, state, batches), looped(train, state, batches), 1e-5)


def keeping_the_first(carry, ids):
    return (step(carry[0], ids)[0], carry[1]), pe.lookup(carry[1], ids, joined=True)


def keeping_the_last(carry, ids):
    return (step(carry[0], ids)[0], carry[0]), pe.lookup(carry[1], ids, joined=True)


def reading_after_the_update(carry, ids):
    later = step(carry[0], ids)[0]
    return (later, later), pe.lookup(carry[0], ids, joined=True) - pe.lookup(later, ids, joined=True)


def taking_turns(carry, ids):
    return (carry[1], step(carry[0], ids)[0]), pe.lookup(carry[1], ids, joined=True)


def dropping_the_update(carry, ids):
    return carry, pe.lookup(step(carry[0], ids)[0], ids, joined=True)


@pytest.mark.parametrize(
    "odd", [keeping_the_first, keeping_the_last, reading_after_the_update, taking_turns, dropping_the_update]
)
@exhaustive_when(lambda case: case.odd in (taking_turns, keeping_the_last))
def test_a_step_that_keeps_an_earlier_state_gets_its_values(odd):
    start, ids = model(), stacked_ids()
    got = pe.scan(odd, (start, start), ids)
    assert_same(got, looped(odd, (model(), model()), pe.unstack(ids)), 1e-5)
    assert_same(start, model())


def choosing_in_python(condition, if_true, if_false):
    return if_true() if condition else if_false()


def forking_in_a_branch(choose, carry, batch):
    ids, is_taken = batch

    def fork():
        shared = descend(carry[0], {"t": ids})
        first, second = descend(shared, {"t": ids + 1}), descend(shared, {"t": ids + 2})
        return (pe.lookup(first, {"t": ids})["t"] - pe.lookup(second, {"t": ids})["t"]).sum()

    return carry, choose(is_taken, fork, lambda: torch.zeros(()))


def growing_in_a_branch(choose, carry, batch):
    ids, is_taken = batch
    later = descend(carry[0], {"t": ids})
    is_taken = is_taken & pe.lookup(later, {"t": ids})["t"].isfinite().all()  # so the branch runs after the update

    def grow():
        return pe.lookup(descend(carry[1], {"t": ids}), {"t": ids})["t"].sum()

    return (later, carry[1]), choose(is_taken, grow, lambda: torch.zeros(()))


@pytest.mark.parametrize("odd", [forking_in_a_branch, growing_in_a_branch])
@exhaustive_when(lambda case: case.odd is growing_in_a_branch)
def test_a_branch_that_only_late_steps_take_may_update(odd):
    def start():
        tables = pe.Table(9, 4), pe.Table(2, 4, keyed=True)
        return tuple(pe.init({"t": each}, {"t": pe.Feature("t")}, pe.sgd(0.1)) for each in tables)

    ids, is_taken = torch.arange(5).repeat(STEPS, 1), torch.arange(STEPS) > 4
    got, got_outputs = pe.scan(functools.partial(odd, torch.cond), start(), (ids, is_taken))
    want, want_outputs = looped(functools.partial(odd, choosing_in_python), start(), zip(ids, is_taken, strict=True))
    assert_same((got[0], got_outputs), (want[0], want_outputs), 1e-5)


def test_a_state_that_the_step_closes_over_keeps_its_values():
    start, ids = model(), stacked_ids()

    def distil(emb, ids):
        return pe.update(emb, ids, pe.lookup(start, ids, joined=True)), None

    want = model()
    for batch in pe.unstack(ids):
        want = pe.update(want, batch, pe.lookup(model(), batch, joined=True))
    assert_same(pe.scan(distil, start, ids)[0], want, 1e-5)
    assert_same(start, model())


@pytest.mark.parametrize("at", [0, 1, 2, 3])
def test_ctrl_c_leaves_the_start_valid(monkeypatch, at):
    start, write, steps = model(), CpuUpdate.write, itertools.count()

    def interrupting(*arguments):
        if next(steps) == at:
            raise KeyboardInterrupt
        write(*arguments)

    monkeypatch.setattr(CpuUpdate, "write", interrupting)
    with pytest.raises(KeyboardInterrupt):
        pe.scan(step, start, stacked_ids())
    ids = pe.unstack(stacked_ids())[0]
    assert_same(pe.jit(descend)(start, ids), descend(model(), ids), 1e-6)
    assert_same(start, model())


def test_a_bad_id_in_a_late_batch_raises_and_loses_nothing():
    start, ids = model(), stacked_ids()
    ids.ids[7, 0, 1] = 9
    with pytest.raises(IndexError, match="Feature 'u' has id 9"):
        pe.scan(step, start, ids)
    assert_same(start, model())


def test_a_scan_steps_a_stack_in_place():
    solo, ids = [model(lr=lr) for lr in (0.3, 0.02)], stacked_ids()
    stack = pe.stack(solo)
    place = address(stack)
    later, sums = pe.scan(vmap(step, in_dims=(0, None)), stack, ids)
    want = [looped(step, each, pe.unstack(ids)) for each in solo]
    assert address(later) == place
    assert_same((later, sums.T), pe.stack(want), 1e-5)
    assert_same(pe.unstack(stack), solo)


@pytest.mark.parametrize("wrap", [lambda f: f, pe.jit], ids=["eager", "jit"])
@exhaustive_when(lambda case: case.wrap is pe.jit)
def test_a_scan_runs_under_vmap(wrap):
    solo, ids = [model(lr=lr) for lr in (0.3, 0.02)], stacked_ids(3)
    got = wrap(vmap(lambda emb: pe.scan(step, emb, ids)))(pe.stack(solo))
    assert_same(got, pe.stack([looped(step, each, pe.unstack(ids)) for each in solo]), 1e-5)


def test_a_derivative_passes_through_a_scan():
    emb, ids = model(dtype=torch.float64), stacked_ids(3)

    def last_sum(loop, batches, lr):
        return loop(step, pe.with_hyper(emb, lr=lr), batches)[1][-1]

    lr, listed = torch.tensor(0.1, dtype=torch.float64), pe.unstack(ids)
    want = (last_sum(looped, listed, lr + 1e-6) - last_sum(looped, listed, lr - 1e-6)) / 2e-6
    assert_close(grad(last_sum, argnums=2)(pe.scan, ids, lr), want)


def test_a_scan_works_where_graphs_cannot_be_entered_directly(monkeypatch):
    monkeypatch.setattr(graph_cache, "can_enter_directly", lambda: False)
    start, ids = model(), stacked_ids()
    assert_same(pe.scan(step, start, ids), looped(step, model(), pe.unstack(ids)), 1e-5)
    assert_same(start, model())


def test_a_scan_keeps_no_state_alive():
    start = model()
    later, _ = pe.scan(step, start, stacked_ids())
    references = [weakref.ref(state._buffers[0]) for state in (start, later)]
    del start, later
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize(
    ("function", "batches", "error", "message"),
    [
        (None, torch.ones(2), TypeError, "takes a function"),
        (lambda total, x: (total, x), (torch.ones(2), torch.ones(3)), ValueError, "have 2 and 3"),
        (lambda total, x: (total, x), np.ones(2), TypeError, "an iterable of batches"),
        (lambda total, x: total + x, torch.ones(2), TypeError, r"must return \(state, output\)"),
        (lambda total, x: (total, x), [torch.ones(2), torch.ones(3)], ValueError, "Step 1 .* cannot be stacked"),
    ],
)
def test_bad_arguments_are_refused(function, batches, error, message):
    with pytest.raises(error, match=message):
        pe.scan(function, torch.zeros(()), batches)


def test_a_state_whose_size_follows_the_batch_is_never_stepped_by_a_graph_for_other_sizes():
    def step(last, batch):
        return batch + 1, last.sum() if len(last) > 4 else -last.sum()

    for start, size in [(5, 6), (7, 7), (7, 7), (8, 3)]:
        _, got = pe.scan(step, torch.ones(start), torch.ones(4, size))
        assert got.tolist() == [start] + [2 * size if size > 4 else -2 * size] * 3


def test_a_tuple_of_batches_is_a_step_for_each():
    batches = (pe.Batch({"f": torch.arange(5)}),) * 2
    _, sizes = pe.scan(lambda total, batch: (total, batch.ids["f"].sum()), torch.zeros(()), batches)
    assert sizes.tolist() == [10, 10]


@pytest.mark.parametrize("batches", [[], torch.ones(0, 3)], ids=["a list", "a tensor"])
def test_no_steps_give_the_state_back(batches):
    assert pe.scan(lambda total, x: (total + 1, x), torch.tensor(5), batches) == (5, None)


class Counting:
    calls = 0

    def step(self, total, x):
        self.calls += 1
        return total + (x * self.calls if self.calls < 6 else 0), total


@pytest.mark.filterwarnings("ignore:A function runs eagerly")
def test_a_step_that_counts_its_calls_runs_as_it_does_eagerly():
    counting = Counting()
    assert (pe.scan(counting.step, torch.zeros(()), torch.ones(9))[0], counting.calls) == (15, 9)


TEACHER = pe.TrainState(one_table([0, 0], pe.sgd(0.25)))


def distilling(state, ids):
    return (pe.lookup(state, {"f": ids})["f"] - pe.lookup(TEACHER, {"f": ids})["f"] - 1).square().sum()


def looping_over_jit(step, state, batches):
    step, losses = pe.jit(step), []
    for batch in batches:
        state, loss = step(state, batch)
        losses.append(loss)
    return state, torch.stack(losses)


@pytest.mark.parametrize("run", [pe.scan, looping_over_jit])
def test_a_first_state_that_is_also_a_global_stays_apart_from_the_next(run):
    _, losses = run(pe.make_step(distilling, takes_state=True), TEACHER, torch.ones(4, 1, dtype=torch.int64))
    assert losses.tolist() == [1, 1 / 4, 1 / 16, 1 / 64]


def test_each_scan_of_a_step_that_closes_over_its_first_state_gives_the_same():
    start = torch.ones(())

    def step(x, _):
        return x + start, ()

    assert [pe.scan(step, start, torch.ones(5))[0] for _ in range(4)] == [6] * 4


def test_outputs_are_stacked_by_their_keys():
    def step(x, is_first):
        return x + 0, {"a": x * 1, "b": x * 10} if is_first else {"b": x * 10, "a": x * 1}

    _, outputs = pe.scan(step, torch.ones(()), [True, False])
    assert (outputs["a"].tolist(), outputs["b"].tolist()) == ([1, 1], [10, 10])


@pytest.mark.parametrize("reports", [[False, True], [True, False]])
@pytest.mark.parametrize("way", [lambda run: run, vmap], ids=["compiled", "unrolled"])
def test_an_output_that_is_none_in_some_steps_is_refused(way, reports):
    with pytest.raises(ValueError, match="cannot be stacked"):
        way(lambda x: pe.scan(lambda x, reports: (x + 0, x if reports else None), x, reports)[0])(torch.ones(2))


def test_a_step_may_read_a_numpy_array_and_run_in_anomaly_mode():
    starts = np.array([0, 1])
    step = pe.make_step(
        lambda state, ids: pe.lookup(state, {"f": ids + ids.new_tensor(starts)})["f"].sum(), takes_state=True
    )
    with torch.autograd.set_detect_anomaly(True):
        _, losses = pe.scan(step, pe.TrainState(one_table([1, 10], pe.sgd(1.0))), torch.zeros(2, 2, dtype=torch.int64))
        assert torch.is_anomaly_enabled()
    assert losses.tolist() == [11, 9]


def test_a_step_with_a_loss_soon_runs_without_its_guards(monkeypatch):
    state, apply = pe.convert.split(torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Dropout()), pe.sgd())
    step = pe.make_step(lambda state, ids: apply(state, ids).sum(), takes_state=True)
    checks, find = [], graph_cache.Graphs.find
    monkeypatch.setattr(graph_cache.Graphs, "find", lambda *arguments: checks.append(1) or find(*arguments))
    pe.scan(step, state, torch.ones(100, 2, dtype=torch.int64))
    assert 0 < len(checks) < 20
