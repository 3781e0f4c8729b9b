"""An eager call reuses what earlier ones have worked out, and only where that still holds."""

import pytest
import torch
from torch.autograd import forward_ad

import pure_embed as pe
from helpers import assert_close, one_table, tree_map

TABLE = torch.arange(40.0).view(10, 4)
IDS = {
    "flat": lambda: torch.randint(10, (6,)),
    "shorter": lambda: torch.randint(10, (4,)),
    "none": lambda: torch.randint(10, (0,)),
    "int32": lambda: torch.randint(10, (6,), dtype=torch.int32),
    "column": lambda: torch.randint(10, (6, 3))[:, 1],
    "expanded": lambda: torch.randint(10, (1,)).expand(6),
    "matrix": lambda: torch.randint(10, (2, 3)),
    "transposed": lambda: torch.randint(10, (3, 2)).T,
}
GRADS = {
    "plain": lambda shape: torch.rand(shape),
    "expanded": lambda shape: torch.rand(()).expand(shape),
    "strided": lambda shape: torch.rand(*shape, 2)[..., 0],
    "float64": lambda shape: torch.rand(shape, dtype=torch.float64),
    "negated": lambda shape: torch.rand(shape, dtype=torch.complex64).conj().imag,
}


def warm():
    emb = one_table(TABLE, pooling=None)
    for _ in range(3):
        pe.lookup(emb, {"f": IDS["flat"]()})
    return emb


def test_lookups_of_every_form_can_take_turns(real_device):
    emb = one_table(TABLE, pooling=None, device=real_device)
    for ids in [make() for make in IDS.values()] * 3:
        assert_close(pe.lookup(emb, {"f": ids.to(real_device)})["f"], TABLE[ids.long()], 0)


@pytest.mark.parametrize("form", ["flat", "matrix"])
def test_updates_with_every_form_of_gradient_can_take_turns(form, real_device):
    tables = {"t": pe.Table(10, 4), "u": pe.Table(10, 4)}
    features = {name: pe.Feature(name, pooling=None) for name in tables}
    want = {"u": TABLE.clone(), "t": -TABLE}
    emb = pe.init(tables, features, pe.sgd(1.0), weights=want, device=real_device)
    for make in [*GRADS.values()] * 3:
        ids = {name: IDS[form]() for name in want}
        grads = {name: make((*ids[name].shape, 4)) for name in want}
        emb = pe.update(emb, *tree_map(lambda each: each.to(real_device), (ids, grads)))
        for name in want:
            want[name] = want[name].index_add(0, ids[name].flatten(), -grads[name].float().reshape(-1, 4))
    assert_close(torch.stack([emb.table(name) for name in want]), torch.stack(list(want.values())))


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (torch.tensor([0, 1, 2, 3, 4, 10]), IndexError, "10"),
        (torch.zeros(6), TypeError, "int32 or int64"),
        (torch.zeros(6, 1, 1, dtype=torch.int64), ValueError, "shape"),
        (torch.zeros(6, dtype=torch.int64).to_sparse(), TypeError, "dense"),
    ],
)
def test_bad_ids_are_refused_after_good_ones(ids, error, message):
    with pytest.raises(error, match=message):
        pe.lookup(warm(), {"f": ids})


def test_a_shorter_buffer_is_refused_after_a_whole_one():
    emb = tree_map(lambda leaf: leaf[:5] if leaf.shape == TABLE.shape else leaf, warm())
    with pytest.raises(ValueError, match="Leaves must keep their shape"):
        pe.lookup(emb, {"f": IDS["flat"]()})


def test_a_derivative_is_taken_after_plain_lookups():
    table, ids = TABLE.clone().requires_grad_(), torch.tensor([0, 0, 0, 1, 1, 2])
    pe.lookup(pe.with_weights(warm(), {"t": table}), {"f": ids})["f"].sum().backward()
    assert_close(table.grad[:, 0], [3, 2, 1, *[0] * 7])


def test_a_tangent_is_carried_after_plain_lookups():
    emb, ids = warm(), IDS["flat"]()
    with forward_ad.dual_level():
        dual = tree_map(lambda leaf: forward_ad.make_dual(leaf, -TABLE) if leaf.shape == TABLE.shape else leaf, emb)
        assert_close(forward_ad.unpack_dual(pe.lookup(dual, {"f": ids})["f"]).tangent, -TABLE[ids])
