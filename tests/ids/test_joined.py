"""Ids as `Columns` or a whole `KeyedJaggedTensor`, and joined activations. The oracle is the same call by feature."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import grad, vmap

import pure_embed as pe
from conftest import exhaustive_when
from helpers import MODES, address, assert_close, assert_same, copied, descend, optimizer, random_bags

# Not in the order of the tables, which fall into two groups.
NAMES = ("max", "narrow", "sum", "mean", "sqrtn")
WIDTHS = (5, 3, 5, 5, 5)

LAYOUTS = {
    "contiguous": lambda ids: ids,
    "feature by feature": lambda ids: ids.transpose(0, 1).contiguous().transpose(0, 1),
    "every other bag": lambda ids: ids.repeat_interleave(2, 0)[::2],
    "every other id": lambda ids: ids.repeat_interleave(2, -1)[..., ::2],
    "one bag repeated": lambda ids: ids[:1].expand_as(ids),
    "int32": lambda ids: ids.int(),
}


def model(device="cpu", chosen=None, lr=0.1, **options):
    tables = {name: pe.Table(9, dim, **options) for name, dim in (("t", 5), ("u", 5), ("narrow", 3))}
    features = {name: pe.Feature("tu"[i % 2], pooling=name) for i, name in enumerate(("sum", "mean", "sqrtn", "max"))}
    features |= {"narrow": pe.Feature("narrow"), "each": pe.Feature("u", pooling=None)}
    features |= {"each narrow": pe.Feature("narrow", pooling=None)}
    return pe.init(tables, features, chosen or optimizer("rowwise", lr=lr), device=device)


def columns(*shape, names=NAMES, device="cpu"):
    return pe.Columns(names, torch.randint(9, (shape[0], len(names), *shape[1:])).to(device))


def apart(ids):
    return {name: ids.ids[:, i] for i, name in enumerate(ids.names)}


def side_by_side(rows):
    return torch.cat(list(rows.values()), -1)


def descend_joined(emb, ids):
    return pe.update(emb, ids, pe.lookup(emb, ids, joined=True))


@pytest.mark.parametrize("shape", [(4,), (4, 3), (1, 1), (0, 2), (3, 0)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@exhaustive_when(lambda case: case.device == "triton" and case.layout != "contiguous" and case.shape != (4, 3))
def test_columns_mean_their_features(device, layout, shape):
    emb = model(device, padding_id=4)
    ids = pe.Columns(NAMES, LAYOUTS[layout](columns(*shape, device=device).ids))
    rows, later = pe.lookup(emb, apart(ids)), descend(copied(emb), apart(ids))
    assert_same(pe.lookup(emb, ids), rows, 1e-6)
    assert_same(pe.lookup(emb, ids, joined=True), side_by_side(rows), 1e-6)
    assert_same(descend(emb, ids), later, 1e-6)
    assert_same(descend_joined(emb, ids), later, 1e-6)


@pytest.mark.parametrize("shape", [(4,), (4, 3)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "feature by feature"])
def test_unpooled_columns_keep_the_shape_of_their_ids(device, layout, shape):
    emb, names = model(device), ("each narrow", "each")
    ids = pe.Columns(names, LAYOUTS[layout](columns(*shape, names=names, device=device).ids))
    want = torch.cat([emb.table("narrow")[ids.ids[:, 0]], emb.table("u")[ids.ids[:, 1]]], -1)
    assert_same(pe.lookup(emb, ids, joined=True), want)
    assert_same(descend_joined(emb, ids), descend(emb, apart(ids)), 1e-6)


def test_pooled_and_unpooled_columns_mix(device):
    emb, ids = model(device), columns(4, 3, names=("sum", "each", "max"), device=device)
    assert_same(pe.lookup(emb, ids), pe.lookup(emb, apart(ids)), 1e-6)
    assert_same(descend(emb, ids), descend(emb, apart(ids)), 1e-6)


def test_jagged_ids_give_joined_activations(device):
    emb = model(device)
    ids = {name: random_bags(9, 4, weighted=name == "mean", device=device, spare=1) for name in NAMES}
    assert_same(pe.lookup(emb, ids, joined=True), side_by_side(pe.lookup(emb, ids)), 1e-6)
    assert_same(descend_joined(emb, ids), descend(emb, ids), 1e-6)


@settings(max_examples=25)
@given(st.permutations(NAMES), st.integers(1, 5), st.integers(1, 3000), st.integers(1, 4), st.sampled_from([*LAYOUTS]))
def test_any_columns_give_the_bits_of_the_call_by_feature(names, count, bags, length, layout):
    emb, names = model(), names[:count]
    ids = pe.Columns(names, LAYOUTS[layout](columns(bags, length, names=names).ids))
    assert_same(pe.lookup(emb, ids, joined=True), side_by_side(pe.lookup(emb, apart(ids))))
    assert_same(descend_joined(emb, ids), descend(emb, apart(ids)))


@exhaustive_when(lambda case: case.device in ("numba", "triton"))
def test_tables_of_unlike_dtypes_join_in_the_widest(device):
    tables = {str(dtype): pe.Table(9, 2, dtype=dtype) for dtype in (torch.float16, torch.float64)}
    emb = pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.sgd(0.1), device=device)
    ids = columns(3, names=list(tables), device=device)
    assert_same(pe.lookup(emb, ids, joined=True), side_by_side(pe.lookup(emb, apart(ids), dtype=torch.float64)))
    assert_same(descend_joined(emb, ids), descend(emb, apart(ids)))


def test_each_table_clips_its_own_columns_of_a_joined_gradient(device):
    emb = model(device, pe.sgd(1.0, max_gradient=1.0))
    emb = pe.with_hyper(emb, max_gradient={"t": 0.01, "narrow": 0.1})
    ids = columns(4, 2, device=device)
    assert_same(descend_joined(emb, ids), descend(emb, apart(ids)), 1e-6)


@pytest.mark.parametrize("ids_axis", [0, None], ids=["own batches", "shared batch"])
def test_joined_steps_run_under_vmap(device, ids_axis):
    solo = [model(device, lr=lr) for lr in (0.3, 0.02)]
    first = columns(4, 2, device=device)
    batches = {0: [first, columns(4, 2, device=device)], None: [first, first]}[ids_axis]
    given = {0: pe.stack(batches), None: first}[ids_axis]
    later = vmap(descend_joined, in_dims=(0, ids_axis))(pe.stack(solo), given)
    assert_same(pe.unstack(later), [descend(emb, apart(ids)) for emb, ids in zip(solo, batches, strict=True)], 1e-6)


@pytest.mark.exhaustive
def test_a_hypergradient_passes_through_joined_steps():
    emb, ids = model(dtype=torch.float64), columns(4, 2)

    def loss_after(step, ids, lr):
        return pe.lookup(step(pe.with_hyper(emb, lr=lr), ids), ids, joined=True).square().sum()

    lr = torch.tensor(0.1, dtype=torch.float64)
    slope = grad(loss_after, argnums=2)(descend_joined, ids, lr)
    assert_close(slope, (loss_after(descend, apart(ids), lr + 1e-6) - loss_after(descend, ids, lr - 1e-6)) / 2e-6)


def test_a_joined_gradient_is_a_value_like_any_other(device):
    emb, ids = model(device), columns(4, 2, device=device)
    joined = pe.sparse.gradient(emb, ids, pe.lookup(emb, ids, joined=True))
    by_feature = pe.sparse.gradient(emb, apart(ids), pe.lookup(emb, apart(ids)))
    assert_close(pe.sparse.norm(emb, joined), pe.sparse.norm(emb, by_feature))
    assert_same(pe.sparse.update(emb, joined + by_feature / 2), pe.sparse.update(emb, by_feature * 1.5), 1e-5)
    assert_same(pe.sparse.update(emb, pe.sparse.coalesce(emb, joined)), descend(emb, apart(ids)), 1e-6)


@pytest.mark.parametrize("mode", MODES)
@exhaustive_when(lambda case: case.mode == "compile")
def test_make_step_joins_clips_and_copies_nothing(real_device, mode):
    def loss_fn(weights, rows, target):
        return (rows @ weights - target).square().mean()

    options = {"clip_norm": 0.1, "skip_nonfinite": True}
    step = MODES[mode](pe.make_step(loss_fn, joined=True, **options))
    plain = pe.make_step(lambda weights, rows, target: loss_fn(weights, side_by_side(rows), target), **options)
    state = pe.TrainState(model(), pe.dense.init(torch.rand(sum(WIDTHS)), pe.adam())).to(real_device)
    want, places = copied(state), []
    for bags in (4, 4, 7, 2):
        batch = pe.Batch(columns(bags, 2), torch.rand(bags)).to(real_device)
        state, _ = step(state, batch)
        want, _ = plain(want, pe.Batch(apart(batch.ids), batch.inputs))
        places.append(address(state.embeddings))
    assert_same(state, want, 1e-5)
    assert len(set(places)) == 1


@pytest.mark.parametrize("serve", [pe.freeze, lambda emb: pe.quantize(emb, 8)], ids=["frozen", "quantized"])
def test_a_served_state_joins(device, serve):
    emb, ids = serve(model(device)), columns(4, 2, device=device)
    assert_same(pe.lookup(emb, ids, joined=True), side_by_side(pe.lookup(emb, apart(ids))), 1e-6)


def test_an_exported_program_takes_columns():
    frozen, ids = pe.freeze(model()), columns(4, 2)

    class Model(torch.nn.Module):
        def forward(self, matrix):
            return pe.lookup(frozen, pe.Columns(NAMES, matrix), joined=True)

    program = torch.export.export(Model(), (ids.ids,)).module()
    assert_same(program(ids.ids.flip(0)), side_by_side(pe.lookup(frozen, apart(ids))).flip(0), 1e-6)


def test_restrict_takes_columns():
    emb, ids = model(), columns(2)
    small = pe.restrict(emb, [ids])
    assert_same(pe.lookup(small.state, small.batches[0], joined=True), pe.lookup(emb, ids, joined=True))


def test_packed_columns_are_a_copy_that_pickles():
    emb, ids = model(), columns(4, 2)
    want = pe.lookup(emb, ids)
    packed = pe.pack(emb, ids)
    ids.ids.zero_()
    assert_same(pe.lookup(emb, pickle.loads(pickle.dumps(packed))), want)


@pytest.mark.parametrize("call", [lambda emb, ids: pe.lookup(emb, ids), descend_joined], ids=["lookup", "update"])
def test_a_bad_id_is_reported_under_its_own_feature(call):
    emb, ids = model(), columns(4, 2)
    ids.ids[2, NAMES.index("mean"), 1] = 99
    with pytest.raises(IndexError, match="Feature 'mean' has id 99"):
        call(emb, ids)
    assert_same(emb, model())


def test_skipped_ids_are_counted_under_their_own_feature(device):
    ids = columns(4, 2, device=device)
    ids.ids[:3, NAMES.index("mean"), 1] = -5
    later = descend_joined(model(device, bad_ids="skip"), ids)
    assert [int(later.skipped_ids(name)) for name in NAMES] == [0, 0, 0, 3, 0]


ZEROS = torch.zeros(4, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("names", "ids", "error", "message"),
    [
        (["sum"], ZEROS, ValueError, r"Columns of 'sum' need ids of shape \[bags, 1\]"),
        (["sum", "mean"], ZEROS[0], ValueError, r"not \[2\]"),
        (["sum", "sum"], ZEROS, ValueError, "name 'sum' more than once"),
        (["sum", "meen"], ZEROS, (KeyError, ValueError), "'meen'"),
        (["sum", "mean"], ZEROS.float(), TypeError, "int32 or int64"),
        (["sum", "mean"], ZEROS.to("meta"), ValueError, "are on meta"),
        ("sum", ZEROS, TypeError, "not the one string 'sum'"),
        (["sum", "each"], ZEROS.unsqueeze(-1), ValueError, "'sum' and 'each' cannot be joined"),
        ([], ZEROS[:, :0], ValueError, "at least one feature"),
    ],
)
def test_bad_columns_are_refused(names, ids, error, message):
    with pytest.raises(error, match=message):
        pe.lookup(model(), pe.Columns(names, ids), joined=True)


def test_a_joined_gradient_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"joined gradient has shape \[4, 22\], but its activation has \[4, 23\]"):
        pe.update(model(), columns(4), torch.ones(4, 22))


@pytest.mark.parametrize("mode", ["eager", "jit"])
@pytest.mark.parametrize("weighted", [False, True])
@exhaustive_when(lambda case: case.mode == "jit" and not case.weighted)
def test_a_keyed_jagged_tensor_is_read_whole(mode, weighted):
    torchrec = pytest.importorskip("torchrec")
    names = ["mean", "narrow", "each", "sum"]
    ids = {name: random_bags(9, 5, weighted=weighted) for name in names}
    keyed = torchrec.KeyedJaggedTensor(
        names,
        torch.cat([bags.values for bags in ids.values()]),
        weights=torch.cat([bags.weights for bags in ids.values()]) if weighted else None,
        lengths=torch.cat([bags.offsets.diff() for bags in ids.values()]),
    )
    emb = model()
    assert_same(MODES[mode](descend)(emb, keyed), descend(emb, ids))
