"""Freezing, quantizing, exporting and serving."""

import dataclasses
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim
from torch.func import functional_call

import pure_embed as pe
from conftest import exhaustive_when
from helpers import (
    POOLINGS,
    address,
    assert_close,
    assert_same,
    descend,
    jagged,
    leaves,
    one_table,
    optimizer,
    random_bags,
    run_python,
)

IDS = {"f": torch.tensor([0, 1])}


@dataclasses.dataclass
class Model:
    state: object
    extras: object


def saved_and_loaded(value, folder, **options):
    pe.save(value, folder / "frozen")
    return pe.load(folder / "frozen", **options)


AFTERWARDS = {
    "frozen": lambda value, _: value,
    "loaded": saved_and_loaded,
    "mapped": lambda value, folder: saved_and_loaded(value, folder, mmap=True),
}


@pytest.mark.parametrize("then", AFTERWARDS)
def test_freezing_detaches_drops_the_optimizer_and_keeps_aliases(tmp_path, then):
    tables = {"a": pe.Table(3, 2, optimizer=pe.sgd()), "t": pe.Table(4, 2), "u": pe.Table(2, 2)}
    state = pe.TrainState(
        pe.init(tables, {"f": pe.Feature("t")}, pe.adam()), pe.dense.init({"w": torch.ones(3)}, pe.adam())
    )
    base = torch.arange(8.0, requires_grad=True)
    extras = [
        base,
        base,
        (base[2:6], base[4:].view(2, 2).T),
        {"out": state.embeddings.table("u").T, "w": state.dense.params["w"]},
    ]
    frozen = AFTERWARDS[then](pe.freeze(Model(state, extras)), tmp_path)
    assert_same(frozen.extras, extras)
    assert base.requires_grad
    assert not any(leaf.requires_grad for leaf in leaves([frozen.state, frozen.extras]))
    assert (frozen.state.embeddings.slots("t"), frozen.state.dense.slots) == ({}, {})
    for tensor in (frozen.extras[0][4:], frozen.state.embeddings.table("u"), frozen.state.dense.params["w"]):
        tensor.fill_(-1)
    assert frozen.extras[1] is frozen.extras[0]
    assert_close(torch.cat([x.flatten() for x in leaves(frozen.extras[2:])]), [2, 3] + [-1] * 13)
    assert min(leaf.min() for leaf in leaves(extras)) > -1


VIEWS = st.tuples(
    st.integers(0, 9), st.integers(0, 4), st.integers(0, 3), st.sampled_from([torch.uint8, torch.int16, torch.int64])
)


@settings(max_examples=60)
@given(views=st.lists(VIEWS, min_size=1, max_size=4), then=st.sampled_from(list(AFTERWARDS)))
def test_any_views_overlap_as_they_did(tmp_path, views, then):
    base = torch.randint(255, (256,), dtype=torch.uint8)
    originals = [base.view(dtype).as_strided((size,), (stride,), start) for start, size, stride, dtype in views]
    frozen = AFTERWARDS[then](pe.freeze(originals), tmp_path)
    for number, pair in enumerate(zip(originals, frozen, strict=True)):
        for tensor in pair:
            tensor.fill_(number)
        assert_same(frozen, originals)


def test_training_on_neither_changes_the_frozen_model_nor_copies():
    emb = one_table([1, 2])
    frozen, place = pe.freeze(emb), address(emb)
    assert address(descend(emb, IDS)) == place
    assert_close(pe.lookup(frozen, IDS)["f"], [[1], [2]])
    with pytest.raises(ValueError, match="frozen, and has no optimizer"):
        descend(frozen, IDS)


@pytest.mark.parametrize("serve", [pe.freeze, lambda emb: pe.quantize(emb, 32)], ids=["freeze", "quantize"])
def test_a_frozen_lookup_sees_global_decay_and_max_norm(serve):
    emb = one_table(torch.rand(4, 5), optimizer("rowwise-global"), max_norm=1.2, padding_id=3)
    for ids in (torch.arange(4), torch.arange(4), torch.tensor([0]), torch.tensor([0])):
        emb = descend(emb, {"f": ids})
    assert_same(pe.lookup(serve(emb), {"f": torch.arange(4)}), pe.lookup(emb, {"f": torch.arange(4)}), 1e-6)


def awkward_rows():
    return torch.cat(
        [torch.randn(300, 24) * torch.logspace(-7, 3, 300).unsqueeze(-1), torch.zeros(1, 24), torch.full((1, 24), 3.3)]
    )


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_bytes_equal_fbgemms(real_device, bits):
    pytest.importorskip("fbgemm_gpu")
    rows, ops = awkward_rows(), torch.ops.fbgemm
    packers = dict.fromkeys((4, 2), lambda: ops.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, bits))
    want = packers.get(bits, lambda: ops.FloatToFused8BitRowwiseQuantized(rows))()
    assert_close(pe.quantize(one_table(rows, device=real_device), bits).stored("t"), want, 0)


@pytest.mark.parametrize(("bits", "dim"), [(8, 5), (8, 200), (4, 12), (4, 64), (4, 172), (2, 8), (2, 32)])
@exhaustive_when(lambda case: case.device != "reference" and case.dim in (200, 64, 8, 172))
def test_quantized_lookups_match_torchs_unpacking(device, bits, dim):
    kind, weights = {8: "byte", 4: "4bit", 2: "2bit"}[bits], torch.randn(9, dim)
    packed = getattr(torch.ops.quantized, f"embedding_bag_{kind}_prepack")(weights)
    unpacked = getattr(torch.ops.quantized, f"embedding_bag_{kind}_unpack")(packed)
    tables, features = (
        {"first": pe.Table(2, dim), "t": pe.Table(9, dim)},
        {str(p): pe.Feature("t", pooling=p) for p in POOLINGS},
    )
    emb, plain = (pe.init(tables, features, pe.sgd(), device=device, weights={"t": w}) for w in (weights, unpacked))
    small, ids = pe.quantize(emb, bits), {name: random_bags(9, 4, 4, name == "sum", device) for name in features}
    assert_close(small.stored("t"), packed, 0)
    assert_close(small.table("t"), unpacked)
    assert_same(pe.lookup(small, ids), pe.lookup(plain, ids), 1e-5)


def test_bits_by_table_survive_saving_and_compiling(tmp_path):
    tables = dict.fromkeys("abcd", pe.Table(5, 8))
    emb, ids = pe.init(tables, {n: pe.Feature(n) for n in tables}, pe.adam()), dict.fromkeys(tables, torch.arange(5))
    small = saved_and_loaded(pe.quantize(emb, {"a": 8, "b": 4, "c": 16}), tmp_path, mmap=True)
    assert [small.stored(name).nbytes // 5 for name in tables] == [16, 8, 16, 32]
    assert_same(pe.jit(pe.lookup)(small, ids), pe.lookup(emb, ids), 0.03)


@pytest.mark.parametrize(
    ("rows", "bits", "message"),
    [
        ([[1.0] * 6], 4, "Table 't' has width 6, but 4 bits need a multiple of 4"),
        ([[1.0]], 3, "not 3"),
        ([[0.0], [float("nan")]], 8, "Row 1 of table 't' has a NaN"),
        ([[-1e6] * 4], 4, "too large for 4 bits"),
        ([[1e6]], 16, "too large for 16 bits"),
    ],
)
def test_what_cannot_be_quantized(rows, bits, message):
    with pytest.raises(ValueError, match=message):
        pe.quantize(one_table(rows), bits)


class Pooler(torch.nn.Module):
    def __init__(self, emb):
        super().__init__()
        self.emb = emb

    def forward(self, values, offsets, weights, square):
        bags = {name: pe.Jagged(values, offsets, None if name == "max" else weights) for name in self.emb.features}
        return pe.lookup(self.emb, bags), pe.lookup(self.emb, dict.fromkeys(self.emb.features, square))


def pooler_inputs(bags, length):
    ids = random_bags(9, bags, length, True, spare=length, low=-1)
    return ids.values, ids.offsets, ids.weights, torch.randint(-1, 9, (bags, 3))


def exported_pooler(serve):
    features = {str(pooling): pe.Feature("t", pooling=pooling) for pooling in POOLINGS}
    module = Pooler(serve(pe.init({"t": pe.Table(9, 8, padding_id=-1, max_norm=0.5)}, features, pe.sgd())))
    shapes = [{0: Dim.DYNAMIC}] * 4
    return module, torch.export.export(module, pooler_inputs(5, 3), dynamic_shapes=shapes)


@pytest.mark.parametrize("bits", [None, 16, 4])
@exhaustive_when(lambda case: case.bits is not None)
def test_export_takes_any_batch_size_and_number_of_ids(bits):
    module, program = exported_pooler(lambda emb: pe.quantize(emb, bits) if bits else pe.freeze(emb))
    assert not program.run_decompositions({}).graph_signature.user_inputs_to_mutate
    for inputs in (pooler_inputs(9, 7), pooler_inputs(1, 1), pooler_inputs(3, 0), pooler_inputs(0, 2)):
        assert_same(program.module()(*inputs), module(*inputs), 1e-6)


@pytest.mark.parametrize(
    ("ids", "message"), [(jagged([9], [0, 1], [1.0]), "has an id outside"), (jagged([0], [0, 2], [1.0]), "bad offsets")]
)
def test_an_exported_model_refuses_bad_ids(ids, message):
    with pytest.raises(RuntimeError, match=f"Feature 'sum' .*{message}"):
        exported_pooler(pe.freeze)[1].module()(
            ids.values, ids.offsets, ids.weights, torch.zeros(1, 3, dtype=torch.int64)
        )


def large_model():
    return pe.freeze(one_table(torch.rand(1000, 16))), {"f": torch.randint(1000, (3000, 20))}


def test_lookups_from_many_threads():
    emb, ids = large_model()
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(lambda _: pe.lookup(emb, ids), range(40))), [pe.lookup(emb, ids)] * 40)


def in_forked_workers(work):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    workers = [
        context.Process(target=lambda: results.put([work().tolist() for _ in range(3)]), daemon=True) for _ in range(2)
    ]
    for worker in workers:
        worker.start()
    return [torch.tensor(answer) for _ in workers for answer in results.get(timeout=120)]


def test_lookups_in_workers_forked_after_the_parent_used_its_threads():
    emb, ids = large_model()
    want = pe.lookup(emb, ids)["f"]
    assert_same(in_forked_workers(lambda: pe.lookup(emb, ids)["f"]), [want] * 6)


class NextItem(torch.nn.Module):
    def __init__(self, state):
        super().__init__()
        self.emb, self.lstm = state.embeddings, torch.nn.LSTM(8, 8, batch_first=True)
        self.lstm.load_state_dict(state.dense.params)

    def forward(self, history):
        return self.lstm(pe.lookup(self.emb, {"seen": history})["seen"])[0][:, -1] @ self.emb.table("item").T


ALONE = """
import sys, torch
sys.modules["pure_embed"] = sys.modules["pure_embed_kernels"] = None
torch.save(torch.export.load(sys.argv[1]).module()(torch.load(sys.argv[2])), sys.argv[2])
"""


@pytest.mark.exhaustive
def test_a_tied_lstm_trains_freezes_exports_and_serves(tmp_path):
    lstm, tables = torch.nn.LSTM(8, 8, batch_first=True), {"item": pe.Table(10, 8, max_norm=2)}
    emb = pe.init(tables, {"seen": pe.Feature("item", pooling=None)}, pe.adam(0.05))
    state = pe.TrainState(emb, pe.dense.init(dict(lstm.named_parameters()), pe.adam(0.05)))

    def scores(params, rows, table):
        return functional_call(lstm, params, rows["seen"])[0][:, -1] @ table.T

    def loss_fn(params, rows, following, tables):
        return F.cross_entropy(scores(params, rows, tables["item"]), following)

    history = (torch.arange(10).unsqueeze(-1) + torch.arange(2)) % 10
    batch = pe.Batch({"seen": history}, (history[:, -1] + 1) % 10)
    state = pe.fit(pe.make_step(loss_fn, tied=["item"]), state, [batch] * 60, progress=False).state
    want = scores(state.dense.params, pe.lookup(state.embeddings, batch.ids), state.embeddings.table("item"))
    assert_close(want.argmax(-1), batch.inputs)

    served = NextItem(pe.freeze(state)).requires_grad_(False)
    program = torch.export.export(served, (history[:3],), dynamic_shapes=[{0: Dim.DYNAMIC}])
    for model in (served, program.module()):
        assert_same(in_forked_workers(lambda model=model: model(history)), [want] * 6, 1e-5)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save(history, tmp_path / "data")
    run = run_python("-c", ALONE, tmp_path / "model.pt2", tmp_path / "data")
    assert run.returncode == 0, run.stderr
    assert_close(torch.load(tmp_path / "data"), want)
