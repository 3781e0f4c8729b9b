"""Sparse tensors in a state's `extra`, where a split module keeps a sparse buffer."""

import copy
import io
import pickle

import pytest
import safetensors
import torch

import pure_embed as pe
from helpers import one_table
from pure_embed._checkpoint import sparse_tensors

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

MATRIX = torch.tensor([[0.0, 2, 0, 0], [1, 0, 0, 3], [0, 0, 0, 0], [0, 5, 4, 0]])
SPARSE = {
    "coo": MATRIX.to_sparse,
    "uncoalesced": lambda: torch.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], [1.0, 2.0, 3.0], (3, 4)),
    "hybrid": lambda: MATRIX.bfloat16().to_sparse(1),
    "vector": MATRIX[1].to_sparse,
    "empty": torch.zeros(3, 2).to_sparse,
    "csr": MATRIX.to_sparse_csr,
    "batched csr": torch.stack([MATRIX, MATRIX.T]).to_sparse_csr,
    "csc": MATRIX.to_sparse_csc,
    "bsr": lambda: MATRIX.to_sparse_bsr((2, 2)),
    "bsc": lambda: MATRIX.to_sparse_bsc((2, 1)),
}
BATCH = pe.Batch({"f": torch.tensor([1])})
STEP = pe.make_step(lambda _, rows, __, extra: rows["f"].sum())


def with_graph(graph):
    return pe.TrainState(one_table(torch.ones(4, 8)), extra={"adjacency": graph})


def through_a_file(state, folder, **options):
    pe.save(state, folder / "file")
    return pe.load(folder / "file", **options)


def through_a_folder(state, folder):
    pe.distributed.save(state, folder / "sharded")
    return pe.distributed.load(folder / "sharded")


def through_torch(state, _):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def patched(state, folder):
    return pe.patch(pe.freeze(state), through_a_file(pe.diff(STEP(state, BATCH)[0], since=state), folder))


KEEPING = {
    "checkpoint": through_a_file,
    "mapped": lambda state, folder: through_a_file(state, folder, mmap=True),
    "sharded folder": through_a_folder,
    "torch.save": through_torch,
    "pickle": lambda state, _: pickle.loads(pickle.dumps(state)),
    "deepcopy": lambda state, _: copy.deepcopy(state),
    "to": lambda state, _: state.to("cpu"),
    "freeze": lambda state, _: pe.freeze(state),
    "quantize": lambda state, _: pe.quantize(state, 8),
    "patch": patched,
    "lerp": lambda state, _: pe.lerp(state, state, 0.5),
    "with_hyper": lambda state, _: pe.with_hyper(state, lr=0.5, extra_adjacency=state.extra["adjacency"]),
    "restrict": lambda state, _: pe.restrict(state, [BATCH]).state,
    "fit": lambda state, _: pe.fit(STEP, state, [BATCH] * 2, evaluate=lambda _: 0.0, progress=False).best,
}


@pytest.mark.parametrize("operation", KEEPING)
@pytest.mark.parametrize("kind", SPARSE)
def test_a_sparse_leaf_is_kept(kind, operation, tmp_path):
    got = KEEPING[operation](with_graph(SPARSE[kind]()), tmp_path).extra["adjacency"]
    assert got.layout == SPARSE[kind]().layout
    torch.testing.assert_close(got.to_dense(), SPARSE[kind]().to_dense(), rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "coalesced"), [("coo", True), ("uncoalesced", False)])
def test_a_checkpoint_keeps_whether_a_tensor_is_coalesced(kind, coalesced, tmp_path):
    assert through_a_file(SPARSE[kind](), tmp_path).is_coalesced() == coalesced


@pytest.mark.parametrize("kind", SPARSE)
def test_a_state_prints_the_layout_of_a_sparse_leaf(kind):
    assert str(SPARSE[kind]().layout).removeprefix("torch.") in repr(with_graph(SPARSE[kind]()))


@pytest.mark.parametrize(("graph", "version"), [(MATRIX, "1"), (MATRIX.to_sparse(), "4")], ids=["dense", "sparse"])
def test_only_a_file_with_a_sparse_tensor_has_format_4(graph, version, tmp_path):
    pe.save(with_graph(graph), tmp_path / "file")
    assert safetensors.safe_open(tmp_path / "file", "numpy").metadata()["pure_embed_format"] == version


@pytest.mark.parametrize(
    "operation",
    [lambda state: pe.stack([state] * 2), lambda state: pe.sweep(state, lr=[1, 2]), lambda x: pe.take(x, 0)],
)
@pytest.mark.parametrize("kind", ["coo", "csr"])
def test_a_stack_refuses_a_sparse_leaf_by_its_path(kind, operation):
    with pytest.raises(TypeError, match=r"state.extra\['adjacency'\] is a sparse.*plain attribute"):
        operation(with_graph(SPARSE[kind]()))


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    ("layout", "indices"),
    [
        ("coo", [[[0, 2], [0, 1]]]),
        ("coo", [[[0, -1], [0, 1]]]),
        ("coo", [[[1, 0], [0, 1]]]),
        ("coo", [[[0, 0, 1], [0, 1, 1]]]),
        ("coo", [[[0, 1]] * 3]),
        ("csr", [[0, 1, 2], [0, 2]]),
        ("csr", [[0, 2**40, 2], [0, 1]]),
        ("csr", [[0, -1, 2], [0, 1]]),
        ("csr", [[0, 2], [0, 1]]),
        ("csr", [[0, 1, 3], [0, 0, 1]]),
        ("csc", [[0, 1, 2], [0, -1]]),
        ("bsr", [[0, 1, 2], [0, 1]]),
        ("other", [[0, 1, 2], [0, 1]]),
    ],
)
def test_a_file_with_bad_indices_is_refused_though_its_checksums_hold(layout, indices, mmap, tmp_path, monkeypatch):
    fields = {"layout": layout, "shape": [2, 2], "values": torch.ones(2), "coalesced": True}
    monkeypatch.setattr(
        sparse_tensors, "fields_of_sparse", lambda *_: fields | {"indices": list(map(torch.tensor, indices))}
    )
    with pytest.raises(ValueError, match="is damaged"):
        through_a_file(MATRIX.to_sparse(), tmp_path, mmap=mmap)


def test_a_tensor_that_could_not_be_loaded_is_not_saved(tmp_path):
    graph = torch.sparse_coo_tensor([[0], [7]], [1.0], (2, 2), check_invariants=False)
    with pytest.raises(ValueError, match=r"extra\['adjacency'\] is a sparse tensor with invalid indices"):
        pe.save(with_graph(graph), tmp_path / "file")
