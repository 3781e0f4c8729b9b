"""Models and ids from torch and TorchRec. Those from FBGEMM are in `test_against_fbgemm.py`."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import pure_embed as pe
from helpers import assert_close, assert_same, descend, jagged, one_table, random_bags

IDS = torch.tensor([[0, 1, 1], [2, 4, 3]])
MODULES = {
    "embedding": lambda: nn.Embedding(5, 3, padding_idx=-1, max_norm=1.0),
    "frozen": lambda: nn.Embedding.from_pretrained(torch.rand(5, 3, dtype=torch.float64)),
    "mean bag": lambda: nn.EmbeddingBag(5, 3, padding_idx=1),
    "max bag": lambda: nn.EmbeddingBag(5, 3, mode="max"),
}


@pytest.mark.parametrize("kind", MODULES)
def test_to_and_from_torch(kind):
    module = MODULES[kind]()
    emb = pe.convert.from_torch({"f": module}, pe.sgd(0.1))
    back = pe.convert.to_torch(emb, "f")
    assert (type(back), back.weight.requires_grad) == (type(module), module.weight.requires_grad)
    assert_close(pe.lookup(emb, {"f": IDS})["f"], module(IDS))
    assert_close(back(IDS), module(IDS))


def test_tied_modules_share_a_table():
    first, second = nn.Embedding(5, 3), nn.EmbeddingBag(5, 3, mode="sum")
    second.weight = first.weight
    emb = pe.convert.from_torch(nn.ModuleDict({"a": first, "b": second}), pe.sgd())
    assert emb.features == {"a": pe.Feature("a", pooling=None), "b": pe.Feature("a", include_last_offset=False)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pe.convert.from_torch({"f": nn.Embedding(5, 3, max_norm=1, norm_type=1)}, pe.sgd()), "norm_type 1"),
        (
            lambda: pe.convert.from_torch(
                {"f": nn.Embedding.from_pretrained(torch.ones(2, 2), padding_idx=0)}, pe.sgd()
            ),
            "not zero",
        ),
        (lambda: pe.convert.from_torch({"f": nn.Linear(1, 1)}, pe.sgd()), "'f' needs an nn.Embedding"),
        (lambda: pe.convert.to_torch(one_table([1], pooling="sqrtn"), "f"), "'f' has no torch module"),
        (lambda: pe.convert.from_fbgemm(nn.Linear(1, 1)), "takes a SplitTable"),
    ],
)
def test_what_does_not_convert_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("wrap", [lambda f: f, pe.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_torchrec_collection_and_its_keyed_jagged_tensor(wrap, weighted):
    torchrec = pytest.importorskip("torchrec")
    config, pooling = torchrec.EmbeddingBagConfig, torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
    tables = [config(9, 4, "one", feature_names=["a", "b"]), config(7, 8, "two", feature_names=["c"], pooling=pooling)]
    collection = torchrec.EmbeddingBagCollection(tables, is_weighted=weighted)
    lengths, weights = torch.tensor([2, 0, 1, 3, 1, 1]), torch.rand(8) if weighted else None
    ids = torchrec.KeyedJaggedTensor(["c", "a", "b"], torch.randint(7, (8,)), weights, lengths)
    emb = pe.convert.from_torchrec(collection, pe.sgd(0.1))
    (pooled := collection(ids)).values().square().sum().div(2).backward()
    assert_same(wrap(pe.lookup)(emb, ids), pooled.to_dict(), 1e-6)
    torch.optim.SGD(collection.parameters(), 0.1).step()
    assert_close(wrap(descend)(emb, ids).table("one"), collection.embedding_bags["one"].weight)


@pytest.mark.parametrize("wrap", [lambda f: f, pe.jit], ids=["eager", "jit"])
def test_jagged_nested_tensors_are_ids(wrap):
    emb, rows = one_table(torch.rand(5, 5)), [torch.tensor([0, 1]), torch.tensor([3])]
    whole = torch.nested.nested_tensor(rows, layout=torch.jagged)
    with_holes = torch.nested.narrow(
        torch.tensor([[0, 1, 4], [3, 4, 4]]), 1, 0, torch.tensor([2, 1]), layout=torch.jagged
    )
    for ids in (whole, with_holes):
        assert_same(wrap(descend)(emb, {"f": ids}), descend(emb, {"f": jagged([0, 1, 3], [0, 2, 3])}))


@pytest.mark.parametrize("prepare", [lambda _, ids: ids, pe.pack], ids=["as they are", "packed"])
def test_batches_pass_through_a_data_loader_with_workers(prepare):
    emb, all_ids = one_table(torch.rand(9, 5)), [{"f": random_bags(9, 3, weighted=True)} for _ in range(4)]
    loader = DataLoader(all_ids, None, num_workers=2, collate_fn=lambda ids: pe.Batch(prepare(emb, ids)))
    assert_same([pe.lookup(emb, batch.ids) for batch in loader], [pe.lookup(emb, ids) for ids in all_ids])


@pytest.mark.parametrize("include_last_offset", [False, True])
def test_a_bag_comes_back_with_its_own_convention_for_offsets(tmp_path, include_last_offset):
    bag = nn.EmbeddingBag(5, 3, include_last_offset=include_last_offset)
    pe.save(pe.convert.from_torch({"f": bag}, pe.sgd()), tmp_path / "file")
    given = torch.tensor([1, 2, 3]), torch.tensor([0, 2, 3])
    assert_close(pe.convert.to_torch(pe.load(tmp_path / "file"), "f")(*given), bag(*given))
