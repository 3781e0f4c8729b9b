"""A whole job from a loader: iterables of batches, `on_step` and `Batch.concatenate`. The oracle is a plain loop."""

import itertools
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

import pure_embed as pe
from helpers import assert_same, copied, jagged, one_table
from pure_embed._scan import streams

START = pe.TrainState(one_table(torch.linspace(-1, 1, 36).view(9, 4), pe.adagrad(0.1)))
STEP = pe.make_step(lambda _, rows, target: (rows["f"].sum(-1) - target).square().mean())
BATCHES = [pe.Batch({"f": (torch.arange(5) * number) % 9}, torch.full((5,), number / 9)) for number in range(11)]


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr(streams, "_MOST_BATCHES", 3)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(BATCHES)


def refilling():
    buffer = copied(BATCHES[0])
    for batch in BATCHES:
        buffer.ids["f"].copy_(batch.ids["f"])
        buffer.inputs.copy_(batch.inputs)
        yield buffer


def reading_the_first_state():
    for batch in BATCHES:
        assert_same(START.embeddings.table("t").clone(), torch.linspace(-1, 1, 36).view(9, 4))
        yield batch


SOURCES = pytest.mark.parametrize(
    "source",
    [lambda: iter(BATCHES), Stream, lambda: DataLoader(Stream(), batch_size=None), refilling, reading_the_first_state],
    ids=["an iterator", "an iterable", "a loader without a length", "one buffer", "a reader of the state"],
)


@SOURCES
def test_scan_and_fit_take_any_iterable(source):
    want = pe.fit(STEP, START, BATCHES, progress=False)[:2]
    assert_same(pe.scan(STEP, START, source()), want, 1e-6)
    assert_same(pe.fit(STEP, START, source(), progress=False)[:2], want)


def evaluate(state):
    return (pe.lookup(state, BATCHES[1].ids)["f"].sum() - 1).abs()


@SOURCES
def test_tune_evaluates_a_stream_where_it_does_a_list(source):
    sweep = pe.sweep(START, lr=[0.01, 0.1, 1.0])
    got, want = (pe.tune(STEP, sweep, each, evaluate=evaluate, every=4, progress=False) for each in (source(), BATCHES))
    assert got.frame().equals(want.frame()) and set(got.frame().step) == {4, 8, 11}


def add(total, x):
    return total + x.sum(), x


@pytest.mark.parametrize(("most_bytes", "held"), [(10**6, 6), (8, 4)])
def test_a_scan_holds_only_the_last_stretch_and_the_next(most_bytes, held, monkeypatch):
    alive, counts = weakref.WeakSet(), []

    def noting(leaf):
        alive.add(copy := leaf.clone())
        counts.append(len(alive))
        return copy

    monkeypatch.setattr(streams, "_MOST_BYTES", most_bytes)
    monkeypatch.setattr(streams, "_copied", noting)
    pe.scan(add, torch.zeros(()), [torch.ones(1)] * 2)  # the compiler keeps its examples for a while
    total, _ = pe.scan(add, torch.zeros(()), (torch.ones(1) for _ in range(50)))
    assert total == 50 and max(counts) <= held


def test_a_tensor_that_is_refilled_inside_any_object_is_copied():
    def refilled():
        holder = types.SimpleNamespace(x=torch.zeros(()))
        for number in range(3):
            holder.x.fill_(number)
            yield holder

    assert pe.scan(lambda total, holder: add(total, holder.x), torch.zeros(()), refilled())[1].tolist() == [0, 1, 2]


def test_an_empty_stream_gives_the_state_back():
    assert pe.scan(STEP, START, iter([])) == (START, None)


def test_outputs_that_change_between_stretches_are_refused():
    with pytest.raises(ValueError, match=r"Step 3 .* cannot be stacked"):
        pe.scan(add, torch.zeros(()), iter([torch.ones(1)] * 3 + [torch.ones(1, dtype=torch.int64)]))


def test_a_streamed_run_has_the_derivative_of_the_loop():
    def by_scan(lr):
        return pe.scan(STEP, pe.with_hyper(START, lr=lr), iter(BATCHES))[1].sum()

    def by_loop(lr):
        state, total = pe.with_hyper(START, lr=lr), 0
        for batch in BATCHES:
            state, loss = STEP(state, batch)
            total = total + loss
        return total

    assert_same(*(torch.func.grad(run)(torch.tensor(0.1, dtype=torch.float64)) for run in (by_scan, by_loop)), 1e-4)


@pytest.mark.parametrize("step", [STEP, pe.jit(STEP, donate=True)], ids=["eager", "donating"])
def test_on_step_sees_each_state_and_loss(step):
    seen = []

    def on_step(number, state, loss):
        seen.append((number, int(state.step), float(loss)))
        loss.zero_()

    result = pe.fit(step, copied(START), BATCHES, on_step=on_step, progress=False)
    assert seen == [(number, number, loss) for number, loss in enumerate(result.losses.tolist(), start=1)]


def test_an_error_in_on_step_keeps_the_step_that_it_was_told_of():
    with pytest.raises(ZeroDivisionError) as raised:
        pe.fit(STEP, START, BATCHES, on_step=lambda number, *_: 1 / (number - 2), progress=False)
    assert_same(raised.value.fit.state, pe.fit(STEP, START, BATCHES[:2], progress=False).state)


def lists_of(bags):
    return [bags.values[low:high].tolist() for low, high in zip(bags.offsets, bags.offsets[1:], strict=False)]


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=9), st.lists(st.integers(0, 9)))
def test_the_pieces_of_a_batch_concatenate_to_it(bags, cuts):
    count = len(bags)
    inputs = {
        "label": torch.arange(count) / 2,
        "name": [str(each) for each in range(count)],
        "text": np.array([str(each) for each in range(count)]),
        "frame": pd.DataFrame({"a": range(count)}),
        "matrix": pytest.importorskip("scipy.sparse").eye(count, format="csr"),
        "for all": (0.5, None, torch.tensor(float("nan"))),
    }
    data, edges = pe.Batch({"seen": bags, "user": list(range(count))}, inputs), [0, *sorted(cuts), 9]
    got = pe.Batch.concatenate(data[low:high] for low, high in itertools.pairwise(edges))
    assert (lists_of(got.ids["seen"]), got.ids["user"].tolist()) == (bags, list(range(count)))
    assert [np.asarray(got.inputs[name]).tolist() for name in ("label", "name", "text", "frame")] == [
        np.asarray(inputs[name]).tolist() for name in ("label", "name", "text", "frame")
    ]
    assert (got.inputs["matrix"].toarray() == np.eye(count)).all() and got.inputs["for all"][:2] == (0.5, None)


def test_bags_of_every_form_concatenate():
    forms = torch.tensor([1]), torch.tensor([[2, 3]], dtype=torch.int32), jagged([4, 9], [0, 0, 1], [0.5, 7.0])
    got = pe.Batch.concatenate([pe.Batch({"f": each}) for each in forms])
    assert_same(got, pe.Batch({"f": jagged([1, 2, 3, 4], [0, 1, 3, 3, 4], [1.0, 1.0, 1.0, 0.5])}))


ONE = torch.tensor([1])


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "at least one"),
        ([{"f": ONE}], "takes batches"),
        ([pe.Batch({"f": ONE}), pe.Batch({"f": ONE.view(1, 1, 1)})], r"not \[bags\] or"),
        ([pe.Batch({"f": ONE}), pe.Batch({"f": jagged([1, 2], [1, 2])})], "bad offsets"),
        ([pe.Batch({"f": jagged([1], [0, 2])}), pe.Batch({"f": ONE})], "bad offsets"),
        ([pe.Batch({"f": jagged([1, 2], [0, 2], [1.0])}), pe.Batch({"f": ONE})], "but 1 weights"),
        ([pe.Batch({"f": ONE}), pe.Batch({"g": ONE})], r"only one has ids\['f'\]"),
        ([pe.Batch({"f": ONE}, ONE), pe.Batch({"f": ONE}, ONE / 2)], "as inputs, but another"),
        ([pe.Batch({"f": ONE}, ONE), pe.Batch({"f": ONE})], "only one has inputs"),
        ([pe.Batch({"f": ONE}, 0.5), pe.Batch({"f": ONE}, 0.25)], "inputs is for all examples"),
        ([pe.Batch(pe.Columns(names, torch.tensor([[1, 2]]))) for names in (["a", "b"], ["b", "a"])], "same names"),
    ],
)
def test_batches_that_do_not_fit_are_refused(batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pe.Batch.concatenate(batches)
