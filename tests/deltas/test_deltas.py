"""A base and its deltas are the later state, bit for bit, and nothing else is taken for that."""

import dataclasses
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pure_embed as pe
from conftest import exhaustive_when
from helpers import address, assert_same, copied, descend, keyed, one_table, optimizer
from pure_embed._tables import checksums

KINDS = {
    "plain": {},
    "normed": {"max_norm": 0.5},
    "growing": {"keyed": True},
    "evicting": {"keyed": True, "when_full": "evict"},
}
SERVE = {
    "trainer": copied,
    "frozen": pe.freeze,
    "quantized": lambda emb: pe.quantize(emb, {"plain": 4, "normed": 8, "growing": 16, "evicting": 2}),
}


def start(track=True, device="cpu", seed=0, rows=50):
    tables = {name: pe.Table(16 if "keyed" in each else rows, 8, track=track, **each) for name, each in KINDS.items()}
    return pe.init(tables, {name: pe.Feature(name) for name in tables}, optimizer("rowwise"), device=device, seed=seed)


def stepped(emb, ids):
    return descend(emb, dict.fromkeys(emb.features, torch.tensor(ids, dtype=torch.int64, device=emb.device)))


def through_a_file(delta, folder, **options):
    pe.save(delta, folder / "delta")
    return pe.load(folder / "delta", **options)


ROUNDS = st.lists(st.lists(st.lists(st.integers(0, 49), max_size=12), max_size=3), min_size=1, max_size=4)


@pytest.mark.parametrize("how", SERVE)
@pytest.mark.parametrize("since", ["step", "state", "copy"])
@exhaustive_when(lambda case: case.since == "state")
@settings(max_examples=8)
@given(rounds=ROUNDS)
def test_a_patched_copy_equals_a_new_one(tmp_path, since, how, rounds):
    emb = start(track=since == "step")
    server = SERVE[how](emb)
    for batches in rounds:
        base = {"step": emb.step, "state": emb, "copy": copied(emb)}[since]
        old, before = server, copied(server)
        emb = pe.with_hyper(list(itertools.accumulate(batches, stepped, initial=emb))[-1], lr=len(batches) / 9)
        server = pe.patch(server, through_a_file(pe.diff(emb, base), tmp_path))
        assert_same(server, SERVE[how](emb))
        assert_same(old, before)


@pytest.mark.parametrize("by_step", [True, False])
@exhaustive_when(lambda case: case.device == "triton" and not case.by_step)
def test_on_every_back_end_a_delta_has_the_changed_rows_alone(device, by_step):
    tables = {"t": pe.Table(50, 8, track=True), "k": pe.Table(4, 8, track=True, keyed=True, when_full="evict")}
    base = stepped(pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.sgd(0.1), device=device), [1, 2, 3])
    kept = copied(base)
    later = stepped(stepped(base, [3, 4]), [4, 5])
    delta = pe.diff(later, 1 if by_step else base)
    assert (delta.since, delta.step, delta.rows) == (1, 3, 3 + 3)
    assert_same(pe.patch(kept, delta), later)


def test_a_base_and_its_deltas_give_the_bytes_of_the_full_checkpoint(tmp_path):
    step = pe.make_step(lambda w, rows, _, extra: pe.with_extra((sum(rows.values()) @ w).square().sum(), extra + 1))
    state = pe.TrainState(start(), pe.dense.init(torch.ones(8), pe.adam()), torch.tensor(0))
    pe.save({"state": state, "epoch": 0}, tmp_path / "base")
    resumed, server = pe.load(tmp_path / "base"), pe.freeze({"state": state})
    for epoch in range(1, 4):
        state, _ = step(state, pe.Batch(dict.fromkeys(KINDS, torch.randint(50, (12,)))))
        delta = through_a_file(pe.diff({"state": state, "epoch": epoch}, epoch - 1), tmp_path, mmap=True)
        resumed, server = pe.patch(resumed, delta), pe.patch(server, delta)
    pe.save(resumed, tmp_path / "patched")
    pe.save({"state": state, "epoch": 3}, tmp_path / "full")
    assert (tmp_path / "patched").read_bytes() == (tmp_path / "full").read_bytes()
    assert_same(server["state"], pe.freeze(state))


SURGERY = {
    "with_rows": lambda emb: pe.with_rows(emb, "evicting", torch.arange(100, 115), torch.ones(15, 8)),
    "with_weights": lambda emb: pe.with_weights(emb, {name: emb.table(name) + 1 for name in ("plain", "growing")}),
    "less room": lambda emb: pe.resize(emb, {"evicting": 2}),
    "more room": lambda emb: pe.resize(emb, {"growing": 99}),
}


@pytest.mark.parametrize("change", SURGERY)
def test_changes_between_steps_travel_in_the_next_delta(change):
    emb = stepped(stepped(start(), [1, 2, 3]), [4])
    server = SERVE["quantized"](emb)
    later = stepped(SURGERY[change](emb), [9])
    assert_same(pe.patch(server, pe.diff(later, 2)), SERVE["quantized"](later))


def test_an_average_counts_as_a_change_of_every_row():
    emb = one_table([1, 2], track=True)
    assert pe.diff(pe.lerp(one_table([3, 4], track=True), emb, 0.5), 0).rows == 2


def test_patching_copies_nothing():
    emb = stepped(start(), [1])
    server = SERVE["quantized"](emb)
    places = address(emb), address(server)
    later = stepped(emb, [2])
    assert (address(later), address(pe.patch(server, pe.diff(later, emb)))) == places


def run(*batches, **options):
    return list(itertools.accumulate(batches, stepped, initial=start(rows=100_000, **options)))


WRONG_BASES = {
    "missing": (lambda: run([1])[-1], "from step 2 to 3, but the state is at step 1. One before it is missing"),
    "repeated": (lambda: run([1], [2], [3])[-1], "It has been applied, or is out of order"),
    "other seed": (lambda: run([1], [2], seed=1)[-1], "another run: its seed"),
    "other ids": (lambda: run([1], [4])[-1], "another branch"),
    "other rate": (lambda: stepped(pe.with_hyper(run([1])[-1], lr=0.2), [2]), "another branch"),
    "other size": (lambda: pe.resize(run([1], [2])[-1], {"plain": 9}), "table 'plain' has another description"),
    "other tables": (lambda: one_table([1]), "only one of the two has table"),
}


@pytest.mark.parametrize("how", ["trainer", "frozen", "8 bits"])
@pytest.mark.parametrize("case", WRONG_BASES)
def test_a_delta_is_refused_at_another_step_or_where_rows_differ(case, how):
    make, message = WRONG_BASES[case]
    base = (SERVE | {"8 bits": lambda emb: pe.quantize(emb, 8)})[how](make())
    before = copied(base)
    with pytest.raises(ValueError, match=message):
        pe.patch(base, pe.diff(run([1], [2], [3])[-1], 2))
    assert_same(base, before)


COPIES = {"trainer": copied, "frozen": pe.freeze, "quantized": lambda emb: pe.quantize(emb, 8)}


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("since", ["step", "state"])
@settings(max_examples=5)
@given(row=st.integers(10, 19_999))
def test_a_delta_of_a_run_that_replayed_a_batch_otherwise_is_refused(how, since, row):
    def after(*rows):
        return descend(one_table(torch.ones(20_000, 4), pe.sgd(1e-6), track=since == "step"), {"f": torch.tensor(rows)})

    server, restarted = COPIES[how](after(7, row)), after(7)
    delta = pe.diff(descend(restarted, {"f": torch.tensor([3])}), 1 if since == "step" else restarted)
    with pytest.raises(ValueError, match="another branch"):
        pe.patch(server, delta)


BETWEEN_DELTAS = {
    "another pooling": lambda emb: pe.rebuild(emb, features={"f": pe.Feature("t", pooling="mean")}),
    "a row set": lambda emb: pe.with_rows(emb, "t", torch.tensor([5]), torch.ones(1, 4)),
}


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("change", BETWEEN_DELTAS)
def test_a_change_between_two_deltas_reaches_the_server(change, how):
    emb = descend(one_table(torch.rand(9, 4), pe.sgd(0.1), track=True), {"f": torch.arange(9)})
    server, later = COPIES[how](emb), descend(BETWEEN_DELTAS[change](emb), {"f": torch.tensor([0])})
    assert_same(pe.patch(server, pe.diff(later, 1)), COPIES[how](later))


@pytest.mark.parametrize("how", COPIES)
def test_a_delta_is_refused_after_rows_were_dropped_and_added_again(how):
    emb = descend(one_table(torch.rand(9, 4), pe.sgd(0.1), track=True), {"f": torch.arange(9)})
    with pytest.raises(ValueError, match="had other rows"):
        pe.patch(COPIES[how](emb), pe.diff(pe.resize(pe.resize(emb, {"t": 2}), {"t": 9}), 1))


@pytest.mark.parametrize("how", COPIES)
def test_a_delta_is_refused_if_one_that_only_set_rows_was_missed(how):
    emb = one_table(torch.rand(9, 4), pe.sgd(0.1))
    server, edited = COPIES[how](emb), BETWEEN_DELTAS["a row set"](emb)
    with pytest.raises(ValueError, match="another branch"):
        pe.patch(server, pe.diff(descend(edited, {"f": torch.tensor([0])}), edited))


def test_after_the_first_a_delta_and_its_patch_read_no_other_row():
    emb = one_table(torch.rand(1000, 4), pe.sgd(0.1))
    server, counts = pe.quantize(emb, 8), []
    for row in range(3):
        before, emb = emb, descend(emb, {"f": torch.tensor([row])})
        with mock.patch.object(checksums, "row_checksums", wraps=checksums.row_checksums) as summing:
            server = pe.patch(server, pe.diff(emb, before))
        counts.append(sum(len(call.args[0]) for call in summing.call_args_list))
    assert counts[0] >= 1000 > 10 > max(counts[1:])


@pytest.mark.parametrize("mmap", [False, True])
def test_a_delta_with_any_one_bit_changed_is_refused_or_is_the_same(tmp_path, mmap):
    base = keyed(4, track=True)
    later = stepped(base, [5, 6])
    pe.save(pe.diff(later, 0), tmp_path / "delta")
    whole, refused = (tmp_path / "delta").read_bytes(), 0
    for at in range(0, len(whole), 7):
        (tmp_path / "damaged").write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            assert_same(pe.patch(base, pe.load(tmp_path / "damaged", mmap=mmap)), later)
        except ValueError as error:
            assert "damaged" in str(error)
            refused += 1
    assert refused > 0.98 * len(whole) / 7


def test_threads_go_on_serving_from_the_state_before():
    emb, ids = start(), dict.fromkeys(KINDS, torch.arange(50))
    server = SERVE["quantized"](emb)
    published, done = [(server, pe.lookup(server, ids))], threading.Event()

    def serve():
        answers = 0
        while not done.is_set():
            state, want = published[-1]
            assert_same(pe.lookup(state, ids), want)
            answers += 1
        return answers

    with ThreadPoolExecutor(2) as pool:
        threads = [pool.submit(serve) for _ in range(2)]
        try:
            for _ in range(12):
                emb = stepped(emb, torch.randint(50, (9,)).tolist())
                server = pe.patch(server, pe.diff(emb, server.step))
                published.append((server, pe.lookup(SERVE["quantized"](emb), ids)))
        finally:
            done.set()
    assert min(thread.result() for thread in threads) > 0


def decaying():
    return one_table([1], optimizer("rowwise-global"), track=True)


BAD = {
    "no track": (lambda: pe.diff(start(track=False), 0), ValueError, "'plain' does not have track=True"),
    "the future": (lambda: pe.diff(start(), 1), ValueError, "cannot start at step 1"),
    "text": (lambda: pe.diff(start(), "0"), TypeError, "since must be a step"),
    "no state": (lambda: pe.diff({}, 0), TypeError, "with embeddings in it"),
    "another model": (lambda: pe.diff(start(), start(rows=9)), ValueError, "differ in the description"),
    "another seed": (lambda: pe.diff(start(), start(seed=1)), ValueError, "other seeds"),
    "a stack": (lambda: pe.patch(start(), pe.diff(pe.stack([start()] * 2), 0)), ValueError, "of 2 embeddings"),
    "no delta": (lambda: pe.patch(start(), start()), TypeError, "a Delta from pe.diff"),
    "other nest": (lambda: pe.patch([start()] * 2, pe.diff(start(), 0)), ValueError, "of 1 embeddings"),
    "global decay": (lambda: pe.patch(pe.freeze(decaying()), pe.diff(decaying(), 0)), ValueError, "global decay"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_named(case):
    call, kind, message = BAD[case]
    with pytest.raises(kind, match=message):
        call()


def with_max_norm(emb, max_norm):
    later = pe.rebuild(emb, tables={"t": dataclasses.replace(emb.tables["t"], max_norm=max_norm)})
    return descend(later, {"f": torch.tensor([2])})


@pytest.mark.parametrize(("before", "after"), [(None, 0.1), (0.1, None), (0.1, 0.2)])
def test_a_quantized_copy_follows_a_change_of_max_norm(before, after):
    emb = one_table(torch.randn(9, 8), pe.sgd(0.1), track=True, max_norm=before)
    later = with_max_norm(emb, after)
    patched = pe.patch(pe.quantize(emb, 8), pe.diff(later, since=0))
    assert torch.equal(patched.stored("t"), pe.quantize(later, 8).stored("t"))


def test_a_quantized_keyed_copy_refuses_a_change_of_max_norm():
    """The limit also applies to the first values of its unknown keys, which no delta carries."""
    emb = keyed(9, track=True)
    with pytest.raises(ValueError, match="table 't' has another description"):
        pe.patch(pe.quantize(emb, 8), pe.diff(with_max_norm(emb, 0.1), since=0))
