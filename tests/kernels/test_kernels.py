"""Every back end against the float64 oracle."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import vmap

import oracle
import pure_embed as pe
from conftest import exhaustive_when
from helpers import (
    OPTIMIZERS,
    POOLINGS,
    assert_close,
    assert_same,
    descend,
    leaves,
    one_table,
    optimizer,
    random_bags,
    random_like,
    run_python,
)
from pure_embed._tables import init as _init
from pure_embed._tables.allocate import free_host_memory
from pure_embed_kernels.cpu import launch

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


def shaped(rows, ids, feature):
    """The oracle's rows are flat, where those of a tensor of ids without pooling have its shape."""
    is_flat = feature.pooling is not None or not isinstance(ids, torch.Tensor)
    return rows if is_flat else rows.reshape(*ids.shape, rows.shape[-1])


def follow(emb, model, batches, tolerance, check_lookups=True):
    for ids in batches:
        activations = pe.lookup(emb, ids)
        for name, want in model.lookup(ids).items() if check_lookups else ():
            assert_close(activations[name], shaped(want, ids[name], emb.features[name]), tolerance)
        grads = random_like(activations)
        emb = pe.update(emb, ids, grads)
        model.update(ids, grads)
    for name, want in model.tables.items():
        assert_close(emb.table(name), want, tolerance)
    return emb


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("label", OPTIMIZERS)
@exhaustive_when(lambda case: case.device != "reference" and case.dtype != torch.float32 and case.label != "rowwise")
def test_optimizer_follows_the_oracle(device, label, dtype):
    emb = pe.init({"t": pe.Table(12, 5, dtype=dtype)}, {"f": pe.Feature("t")}, optimizer(label), device=device)
    model = oracle.Model(emb, optimizer(label, oracle))
    batches = [{"f": random_bags(12, 3, device=device)} for _ in range(5)]
    emb = follow(emb, model, batches, TOLERANCES[dtype], check_lookups=False)
    for slot, values in emb.slots("t").items():
        for row, state in model.state["t"].items():
            assert_close(values[row], state[slot], 4 * TOLERANCES[dtype])


@pytest.mark.parametrize(("dtype", "padding_id"), [(torch.float32, -1), (torch.float64, 2)], ids=str)
@exhaustive_when(lambda case: case.device != "reference" and case.dtype == torch.float64)
def test_mixed_tables_poolings_and_forms_of_ids(device, dtype, padding_id):
    sizes = {"a": (9, 5), "b": (40, 1), "c": (7, 5), "wide": (6, 133)}
    tables = {name: pe.Table(*size, dtype=dtype, padding_id=padding_id) for name, size in sizes.items()}
    features = {f"{table}-{pooling}": pe.Feature(table, pooling=pooling) for pooling in POOLINGS for table in sizes}
    emb = pe.init(tables, features, optimizer("rowwise"), device=device)
    low = -1 if padding_id == -1 else 0
    forms = [
        lambda rows, _: torch.randint(low, rows, (3,), dtype=torch.int32).to(device),
        lambda rows, _: torch.randint(low, rows, (5, 4)).to(device).T,
        lambda rows, _: random_bags(rows, 6, device=device, spare=2, low=low),
        lambda rows, pooling: random_bags(rows, 2, 9, pooling != "max", device, low=low),
    ]
    batches = [
        {name: forms[(i // 4 + turn) % 4](sizes[f.table][0], f.pooling) for i, (name, f) in enumerate(features.items())}
        for turn in range(4)
    ]
    follow(emb, oracle.Model(emb, optimizer("rowwise", oracle)), batches, TOLERANCES[dtype])


@pytest.mark.parametrize("dim", [1, 16, 64, 128, 1000])
def test_widths(device, dim):
    emb = pe.init({"t": pe.Table(20, dim)}, {"f": pe.Feature("t")}, optimizer("rowwise"), device=device)
    batches = [{"f": random_bags(20, 5, device=device)} for _ in range(2)]
    follow(emb, oracle.Model(emb, optimizer("rowwise", oracle)), batches, 2e-5)


@pytest.mark.parametrize("pooling", ["mean", "max"])
@exhaustive_when(lambda case: case.device == "triton" and case.pooling == "max")
def test_hot_rows_and_long_bags(device, pooling):
    emb = one_table(torch.randn(50, 5), optimizer("sgd"), device, pooling)
    values = torch.where(torch.rand(4500) < 0.7, 7, torch.randint(50, (4500,)))
    ids = pe.Jagged(values.to(device), torch.tensor([0, 3, 1500, 1500, 4500], device=device))
    follow(emb, oracle.Model(emb, optimizer("sgd", oracle)), [{"f": ids}], 2e-5)


@exhaustive_when(lambda case: case.device == "triton")
@settings(max_examples=15)
@given(data=st.data(), poolings=st.lists(st.sampled_from(POOLINGS), min_size=1, max_size=4))
def test_any_small_batch(device, data, poolings):
    tables = {name: pe.Table(data.draw(st.integers(1, 6)), 5, padding_id=-1) for name in "ab"}
    features = {str(i): pe.Feature(data.draw(st.sampled_from("ab")), pooling=each) for i, each in enumerate(poolings)}
    emb, ids = pe.init(tables, features, optimizer("rowwise"), device=device), {}
    for name, feature in features.items():
        bags = data.draw(st.lists(st.lists(st.integers(-1, tables[feature.table].rows - 1), max_size=5), max_size=4))
        values, offsets = [value for bag in bags for value in bag], np.cumsum([0, *map(len, bags)])
        ids[name] = pe.Jagged(torch.tensor(values, dtype=torch.int64).to(device), torch.tensor(offsets).to(device))
    follow(emb, oracle.Model(emb, optimizer("rowwise", oracle)), [ids, ids], 2e-5)


@contextlib.contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def large_step(threads, rows):
    torch.manual_seed(0)
    tables = {"big": pe.Table(rows, 16), "small": pe.Table(300, 16)}
    features = {"a": pe.Feature("big", pooling="mean"), "b": pe.Feature("small"), "c": pe.Feature("big")}
    emb = pe.init(tables, features, optimizer("rowwise"))
    skewed = (torch.rand(3000, 20) ** 8 * rows).long()
    ids = {"a": skewed, "b": random_bags(300, 500, 9, weighted=True), "c": random_bags(rows, 2000, 9)}
    with on_threads(threads):
        return descend(emb, ids)


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("rows", [3, 4000, 70_000])
def test_threads_give_the_same_bits(threads, rows):
    assert_same(large_step(threads, rows), large_step(1, rows))


def test_a_thread_pool_stands_in_for_openmp(monkeypatch):
    monkeypatch.setattr(launch, "_openmp", lambda: None)
    assert_same(large_step(3, 70_000), large_step(1, 70_000))


@pytest.mark.parametrize("rows", [3, 4000, 70_000])
def test_a_large_batch_matches_the_reference(switch_to, rows):
    got = large_step(2, rows)
    switch_to("reference")
    assert_same(got, large_step(2, rows), 1e-4)


def many_plain_tables(threads, member_rates):
    """Tables that need no gradient entries, of sizes that threads' claims cut at every kind of place."""
    torch.manual_seed(0)
    hot = torch.where(torch.rand(3000, 10) < 0.9, 4000, torch.randint(5000, (3000, 10)))
    ids = {
        "single": torch.randint(-1, 5000, (6000,), dtype=torch.int32),
        "none": torch.zeros(0, dtype=torch.int64),
        "empty bags": torch.zeros(3000, 0, dtype=torch.int64),
        "jagged": random_bags(5000, 900, 9, spare=50, low=-1),
        "unpooled": random_bags(5000, 900, 9, spare=50),
        "hot": hot,
        **{f"small {n}": torch.randint(5000, (n, 7)) for n in range(40, 0, -3)},
    }
    features = {name: pe.Feature(name, pooling=None if name == "unpooled" else "sum") for name in ids}
    emb = pe.init(dict.fromkeys(ids, pe.Table(5000, 16, padding_id=-1)), features, optimizer("rowwise"))
    with on_threads(threads):
        if member_rates:
            return vmap(descend, in_dims=(0, None))(pe.sweep(emb, lr=member_rates).state, ids)
        return descend(emb, ids)


@pytest.mark.parametrize("member_rates", [None, [0.1, 0.3, 0.5]])
def test_many_plain_tables_match_the_reference_on_any_threads(switch_to, member_rates):
    got = many_plain_tables(1, member_rates)
    for threads in (2, 7):
        assert_same(many_plain_tables(threads, member_rates), got)
    switch_to("reference")
    assert_same(got, many_plain_tables(1, member_rates), 1e-4)


@pytest.mark.parametrize("bags", [0, 3, 30_000])
def test_ids_of_a_known_shape_pack_as_new_ones_do(real_device, bags):
    emb = pe.init({"t": pe.Table(9, 5)}, dict.fromkeys("abcde", pe.Feature("t")), pe.sgd(), device=real_device)
    for dtype in (torch.int32, torch.int64, torch.int32):
        block = torch.randint(-(2**31), 2**31, (bags, 4), device=real_device)
        twice = block[:, 0]
        ids = {"a": twice, "b": block.to(dtype), "c": twice, "d": block[:, :0], "e": block[:1].expand(bags, 4)}
        values = torch.cat([each.flatten() for each in ids.values()])
        with on_threads(3):
            first, again = pe.pack(emb, ids), pe.pack(emb, ids)
        assert_same(again, first)
        assert torch.equal(leaves(again)[0][len(leaves(again)[0]) - len(values) :], values)


@pytest.mark.parametrize("pooling", ["sum", "max"])
def test_nan_stays_in_its_bag_and_its_row(device, pooling):
    emb = one_table([1, float("nan"), 3, 4], pe.sgd(1), device, pooling)
    ids = {"f": torch.tensor([[0, 1], [2, 3]], device=device)}
    assert pe.lookup(emb, ids)["f"].isnan().flatten().tolist() == [True, False]
    assert descend(emb, ids).table("t")[2:].isfinite().all()


@pytest.mark.skipif(free_host_memory() < 9e9, reason="needs 8.6 GB of address space, which it leaves untouched")
def test_the_last_row_of_a_table_of_over_2_to_the_31_elements(monkeypatch):
    monkeypatch.setattr(_init, "fill_first", lambda *_: None)
    rows = 2**31 // 5 + 9
    first = pe.init({"t": pe.Table(rows, 5)}, {"f": pe.Feature("t")}, optimizer("sgd", lr=0.5))
    first.table("t")[-2:] = want = torch.arange(10.0).view(2, 5)
    ids = {"f": torch.tensor([rows - 1])}
    second = descend(first, ids)
    assert torch.equal(second.table("t")[-2:], want * torch.tensor([[1], [0.5]]))
    assert torch.equal(pe.lookup(first, ids)["f"], want[1:])


FIRST_USES = """
import torch, pure_embed as pe
from pure_embed_kernels.cpu import launch
cached = launch.cached
launch.cached = lambda name, *others: print(name) or cached(name, *others)
emb, ids = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd()), {"f": torch.tensor([1])}
for _ in range(2):
    print("LOOKUP")
    rows = pe.lookup(emb, ids)
    print("UPDATE")
    emb = pe.update(emb, ids, rows)
"""


@pytest.mark.exhaustive
def test_only_kernels_in_use_are_compiled_and_each_once():
    run = run_python("-c", FIRST_USES)
    first = ["LOOKUP", "pool", "UPDATE", "sort_ids", "apply_rule"]
    assert [word for word in run.stdout.split() if not word.endswith(".driver")] == [*first, "LOOKUP", "UPDATE"], run
