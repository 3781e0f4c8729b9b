"""What is brought in behaves as its source did, on every batch that the source takes, or is refused."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations

import pure_embed as pe
from helpers import assert_close, assert_same, descend, one_table

T = torch.tensor([[2.0], [3], [7], [20]])


def test_a_frozen_parameter_stays_and_a_plain_tensor_trains():
    params = {"weight": nn.Parameter(torch.tensor(2.0), requires_grad=False), "bias": torch.tensor(0.0)}
    later = pe.dense.update(
        pe.dense.init(params, pe.sgd(0.1)), {"weight": torch.tensor(3.0), "bias": torch.tensor(1.0)}
    )
    assert_same(later.params, {"weight": torch.tensor(2.0), "bias": torch.tensor(-0.1)})


TIES = {"one object": lambda w: w, "detached": torch.detach, "a view": lambda w: w[:], "a parameter": nn.Parameter}


@pytest.mark.parametrize("tie", TIES)
def test_tied_leaves_get_the_sum_of_their_gradients(tie, tmp_path):
    w = torch.tensor([2.0])
    pe.save(pe.dense.init({"in": w, "out": TIES[tie](w)}, pe.sgd(0.1)), tmp_path / "file")
    later = pe.dense.update(pe.load(tmp_path / "file"), {"in": torch.ones(1), "out": torch.tensor([3.0])})
    assert_same(later.params, dict.fromkeys(["in", "out"], torch.tensor([1.6])), 1e-6)
    assert_same(pe.freeze(later).params, later.params)


def test_interleaved_parts_of_one_tensor_are_not_tied():
    left, right = torch.zeros(3, 2).chunk(2, 1)
    later = pe.dense.update(pe.dense.init([left, right], pe.sgd(1)), [left + 1, right + 2])
    assert_same(later.params, [left - 1, right - 2])


@settings(max_examples=25)
@given(frozen=st.sets(st.integers(0, 4)), tied=st.booleans(), listing=st.booleans(), clip=st.sampled_from([0.01, 99]))
def test_a_module_trains_as_under_torch_optim(frozen, tied, listing, clip):
    module = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1))
    module[2].weight = module[0 if tied else 2].weight
    for number, param in enumerate(module.parameters()):
        param.requires_grad_(number not in frozen)
    table = nn.Parameter(torch.rand(3, 5))
    params = dict(module.named_parameters(remove_duplicate=listing))
    state = pe.TrainState(one_table(table), pe.dense.init(params, pe.adam(0.1, weight_decay=0.1)))
    step = pe.make_step(lambda params, rows, _: functional_call(module, params, rows["f"]).sum(), clip_norm=clip)
    theirs = [torch.optim.AdamW(module.parameters(), 0.1, weight_decay=0.1), torch.optim.SGD([table], 1)]
    for _ in range(2):
        state, _ = step(state, pe.Batch({"f": torch.arange(3)}))
        module(table).sum().backward()
        nn.utils.clip_grad_norm_([table, *module.parameters()], clip)
        for optimizer in theirs:
            optimizer.step()
            optimizer.zero_grad()
    assert_same([state.dense.params, state.embeddings.table("t")], [params, table], 1e-3)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 4 * super().forward(ids)


class OnlyInitialised(nn.Embedding):
    def reset_parameters(self):
        self.weight.data.copy_(T)


def changed(change, kind=nn.Embedding):
    module = kind(4, 1)
    change(module)
    return module


def convert(*modules):
    return pe.convert.from_torch(dict(zip("fg", modules, strict=False)), pe.sgd(1))


SQUARE = torch.ones(2, 2)
FROZEN = nn.Parameter(SQUARE, requires_grad=False)
REFUSALS = {
    "a subclass": (lambda: convert(Scaled(4, 1)), "'f' is a Scaled with a forward of its own"),
    "a patched forward": (lambda: convert(changed(lambda m: setattr(m, "forward", lambda ids: ids))), "of its own"),
    "a hook": (lambda: convert(changed(lambda m: m.register_forward_hook(lambda *_: T))), "'f' has hooks"),
    "a hook on the gradient": (lambda: convert(changed(lambda m: m.weight.register_hook(abs))), "hooks on its weights"),
    "a parametrization": (lambda: convert(changed(parametrizations.weight_norm)), "'f' computes its weights"),
    "meta": (lambda: convert(nn.Embedding(2, 2, device="meta")), "'f' is on the meta device"),
    "overlapping tables": (
        lambda: convert(*map(nn.Embedding.from_pretrained, (T, T[1:]))),
        "'f' and Feature 'g' are different views",
    ),
    "a transposed tie": (lambda: pe.dense.init([SQUARE, SQUARE.T], pe.sgd()), r"params\[0\] and params\[1\] are diff"),
    "half frozen": (lambda: pe.dense.init([SQUARE, FROZEN], pe.sgd()), "both must be frozen"),
    "two rates": (lambda: pe.dense.init([SQUARE, SQUARE], pe.sgd([1, 2])), "must have the same lr"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_would_behave_otherwise_is_refused(case):
    call, message = REFUSALS[case]
    with pytest.raises(ValueError, match=message):
        call()


def test_a_subclass_that_keeps_its_forward_converts():
    assert_close(convert(OnlyInitialised(4, 1)).table("f"), T)


def test_modules_that_are_tied_through_their_data_share_a_table():
    first, second = nn.Embedding(4, 1), nn.EmbeddingBag(4, 1)
    second.weight.data = first.weight.data
    assert list(convert(first, second).tables) == ["f"]


@settings(max_examples=40)
@given(
    mode=st.sampled_from([None, "sum", "mean", "max"]),
    padding=st.sampled_from([None, 0, -1]),
    frozen=st.booleans(),
    ids=st.lists(st.lists(st.integers(0, 4), min_size=2, max_size=2), min_size=1, max_size=4).map(torch.tensor),
)
def test_a_converted_module_reads_and_trains_as_the_module_does(mode, padding, frozen, ids):
    module = nn.EmbeddingBag(5, 5, mode=mode, padding_idx=padding) if mode else nn.Embedding(5, 5, padding)
    emb = convert(module.requires_grad_(not frozen))
    rows = module(ids)
    assert_close(pe.lookup(emb, {"f": ids})["f"], rows)
    (rows.square().sum() / 2 + torch.zeros((), requires_grad=True)).backward()
    torch.optim.SGD(module.parameters(), 1).step()
    assert_close(descend(emb, {"f": ids}).table("f"), module.weight)


@pytest.fixture(scope="module")
def torchrec():
    return pytest.importorskip("torchrec")


@st.composite
def batches(draw, torchrec, weighted):
    """With the keys f and g in either order, perhaps one for another module, and perhaps inverse indices."""
    keys = draw(st.permutations(["f", "g", *draw(st.sampled_from([[], ["spare"]]))]))
    deduplicated = draw(st.booleans())
    bags = [draw(st.integers(1, 3)) if deduplicated else 2 for _ in keys]
    lengths = torch.tensor(draw(st.lists(st.integers(0, 3), min_size=sum(bags), max_size=sum(bags))))
    values = torch.randint(4, (int(lengths.sum()),))
    weights = torch.rand(len(values)) if weighted or draw(st.booleans()) else None
    inverse = keys[::-1], torch.stack([torch.randint(count, (4,)) for count in bags[::-1]])
    uneven = {"stride_per_key_per_rank": [[count] for count in bags], "inverse_indices": inverse}
    return torchrec.KeyedJaggedTensor(keys, values, weights, lengths, **(uneven if deduplicated else {}))


def bag_collection(torchrec, weighted, on_b=("f", "g")):
    pooling = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
    tables = [
        torchrec.EmbeddingBagConfig(4, 5, "a", feature_names=["f"]),
        torchrec.EmbeddingBagConfig(4, 5, "b", feature_names=list(on_b), pooling=pooling),
    ]
    return torchrec.EmbeddingBagCollection(tables, is_weighted=weighted)


def assert_reads_and_trains_alike(collection, modules, batch, outputs, wrap=lambda f: f):
    emb, want = pe.convert.from_torchrec(collection, pe.sgd(1)), outputs(collection(batch))
    assert_same(wrap(pe.lookup)(emb, batch), want, 1e-5)
    sum(each.square().sum() / 2 for each in want.values()).backward()
    torch.optim.SGD(collection.parameters(), 1).step()
    later = wrap(descend)(emb, batch)
    assert_same([later.table(name) for name in emb.tables], [modules[name].weight for name in emb.tables], 1e-5)


@settings(max_examples=60)
@given(weighted=st.booleans(), tied=st.booleans(), on_b=st.sampled_from(["fg", "g"]), data=st.data())
def test_a_collection_of_bags_on_any_of_its_batches(torchrec, weighted, tied, on_b, data):
    collection = bag_collection(torchrec, weighted, on_b)
    bags = collection.embedding_bags
    bags["b"].weight = bags["a" if tied else "b"].weight
    assert_reads_and_trains_alike(collection, bags, data.draw(batches(torchrec, weighted)), lambda out: out.to_dict())


@settings(max_examples=30)
@given(data=st.data())
def test_a_collection_without_pooling_on_any_of_its_batches(torchrec, data):
    tables = [torchrec.EmbeddingConfig(4, 5, name, feature_names=list(on)) for name, on in (("a", "f"), ("b", "fg"))]
    collection, batch = torchrec.EmbeddingCollection(tables), data.draw(batches(torchrec, weighted=False))
    assert_reads_and_trains_alike(
        collection, collection.embeddings, batch, lambda out: {name: each.values() for name, each in out.items()}
    )


def deduplicated(torchrec, indices):
    return torchrec.KeyedJaggedTensor(
        ["f", "g"],
        torch.tensor([0, 2, 1, 3]),
        torch.tensor([5, 0.5, 2, 2]),
        torch.tensor([2, 1, 1]),
        stride_per_key_per_rank=[[2], [1]],
        inverse_indices=(["f", "g"], torch.tensor(indices)),
    )


def test_a_collections_batch_under_jit_and_after_a_checkpoint(torchrec, tmp_path):
    collection, batch = bag_collection(torchrec, weighted=False), deduplicated(torchrec, [[1, 0, 0], [0, 0, 0]])
    pe.save(pe.convert.from_torchrec(collection, pe.sgd()), tmp_path / "file")
    assert_same(pe.lookup(pe.load(tmp_path / "file"), batch), collection(batch).to_dict(), 1e-6)
    assert_reads_and_trains_alike(collection, collection.embedding_bags, batch, lambda out: out.to_dict(), pe.jit)


def test_what_a_collection_would_not_take_or_do_is_refused(torchrec):
    collection = bag_collection(torchrec, weighted=False)
    emb = pe.convert.from_torchrec(collection, pe.sgd())
    with pytest.raises(IndexError, match="'f' has an inverse index outside its 2 bags"):
        pe.lookup(emb, deduplicated(torchrec, [[2], [0]]))
    with pytest.raises(ValueError, match="no feature 'gg'"):
        pe.lookup(emb, torchrec.KeyedJaggedTensor(["f", "gg"], torch.tensor([0, 1]), lengths=torch.tensor([1, 1])))
    own = copy.copy(collection)
    own.__class__ = type("Own", (type(collection),), {"forward": lambda self, batch: None})
    with pytest.raises(ValueError, match="Own with a forward of its own"):
        pe.convert.from_torchrec(own, pe.sgd())
