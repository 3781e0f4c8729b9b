"""Making states, and treating them as values."""

import copy
import dataclasses
import pickle

import optree
import pytest
import torch
from torch.utils import _pytree

import pure_embed as pe
from helpers import assert_close, assert_same, column, descend, jagged, leaves, one_table, random_bags, tree_map

TREES = {
    "optree": (
        lambda x: optree.tree_flatten(x, namespace="pure_embed"),
        lambda x, spec: optree.tree_unflatten(spec, x),
    ),
    "torch": (_pytree.tree_flatten, _pytree.tree_unflatten),
}
IDS = {"f": torch.tensor([0, 2])}


def train_state():
    return pe.TrainState(one_table(torch.rand(3, 2), pe.adam(0.1)), pe.dense.init({"w": torch.ones(2)}, pe.adam(0.1)))


VALUES = {
    "train state": train_state,
    "no dense part": lambda: pe.TrainState(one_table([1.0])),
    "batch": lambda: pe.Batch({"f": jagged([0], [0, 1])}),
    "packed": lambda: pe.pack(one_table([1.0]), {"f": jagged([0], [0, 1], [2.0])}),
    "gradient": lambda: pe.sparse.gradient(one_table([1, 2, 3]), IDS, {"f": torch.ones(2, 1)}),
}


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("library", TREES)
def test_values_are_frozen_pytrees_of_plain_tensors(library, value):
    (flatten, unflatten), tree = TREES[library], VALUES[value]()
    found, structure = flatten(tree)
    rebuilt = unflatten([leaf.clone() for leaf in found], structure)
    assert {type(leaf) for leaf in found} == {torch.Tensor}
    assert flatten(rebuilt)[1] == structure
    assert_same(rebuilt, tree)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(tree, dataclasses.fields(tree)[0].name, None)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
def test_an_old_state_can_be_copied_and_stepped(clone):
    step, old = pe.make_step(lambda p, rows, _: (rows["f"] @ p["w"]).sum()), train_state()
    new, _ = step(old, pe.Batch(IDS))
    assert_same(step(clone(old), pe.Batch(IDS))[0], new)


def test_500_tables_are_a_few_leaves():
    tables = {str(i): pe.Table(3, 4 * (1 + i % 2)) for i in range(500)}
    assert len(leaves(pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.rowwise_adagrad()))) == 7


def drawn(seed=0, name="t", rows=300, others=()):
    tables = dict.fromkeys(others, pe.Table(7, 64)) | {name: pe.Table(rows, 64)}
    return pe.init(tables, {"f": pe.Feature(name)}, pe.sgd(), seed=seed).table(name)


def test_a_random_weight_depends_on_seed_name_row_and_column_alone():
    assert_close(drawn(rows=9000, others="ab")[:300], drawn(), 0)
    assert (drawn(seed=1) != drawn()).float().mean() > 0.99
    assert (drawn(seed=2**32) != drawn()).float().mean() > 0.99
    assert (drawn(name="u") != drawn()).float().mean() > 0.99


def test_random_weights_are_uniform_and_uncorrelated():
    weights = drawn(rows=20_000) * 8
    assert_close(weights.histc(10, -1, 1) / weights.numel(), [0.1] * 10, 2e-3)
    assert_close(weights.T.corrcoef(), torch.eye(64), 0.035)
    assert_close((weights[1:] * weights[:-1]).mean(), 0, 2e-3)


def test_given_weights_are_copied_and_detached():
    given = torch.nn.Parameter(torch.ones(3, 2))
    emb = one_table(given)
    given.data.zero_()
    assert_close(emb.table("t"), [[1, 1]] * 3)
    assert not any(leaf.requires_grad for leaf in leaves(emb))


def test_hyperparameters_are_set_for_all_tables_or_by_name():
    tables = {"a": pe.Table(1, 1), "b": pe.Table(1, 1), "c": pe.Table(1, 1, optimizer=pe.adam(0.3))}
    emb = pe.init(tables, {"f": pe.Feature("a")}, pe.sgd(0.1))
    changed = pe.with_hyper(emb, lr={"b": 0.2}, betas=(0.5, 0.6), weight_decay=torch.tensor(0.25))
    assert [float(changed.hyper(name)["lr"]) for name in "abc"] == [0.1, 0.2, 0.3]
    assert changed.hyper("c") == {"lr": 0.3, "beta1": 0.5, "beta2": 0.6, "eps": 1e-8, "weight_decay": 0.25}
    assert emb.hyper("b") == {"lr": 0.1, "weight_decay": 0}
    assert leaves(changed)[0] is leaves(emb)[0]


@pytest.mark.parametrize("ok", [True, False])
def test_where_makes_a_step_conditional(device, ok):
    emb, ids = one_table([1, 2, 3], pe.adagrad(1), device), {"f": torch.tensor([0], device=device)}
    later = pe.update(emb, ids, pe.lookup(emb, ids), where=torch.tensor(ok, device=device))
    assert_close(later.table("t"), column([1 - ok, 2, 3]))
    assert_close(later.slots("t")["accumulator"], column([ok, 0, 0]))
    assert (emb.step, later.step) == (0, ok)


def test_a_call_may_name_no_feature():
    emb = one_table([1.0])
    assert pe.lookup(emb, {}) == {}
    assert descend(emb, {}).step == 1


def test_nothing_writes_to_the_callers_tensors(device):
    emb, ids = one_table(torch.rand(9, 5), device=device, pooling="mean"), {"f": random_bags(9, 5, 4, True, device)}
    grads = pe.lookup(emb, ids)
    before = tree_map(torch.clone, (ids, grads))
    pe.update(emb, ids, grads)
    assert_same((ids, grads), before)


def test_dropout_is_a_pure_function_of_its_key():
    x = torch.ones(200, 500)
    kept = pe.dropout(x, 0.25, key=7)
    assert_close(kept.unique(), [0, 4 / 3])
    assert_close(kept.mean(), 1, 0.01)
    assert_close(pe.jit(pe.dropout)(x, 0.25, torch.tensor(7)), kept)
    assert_close((kept * pe.dropout(x, 0.25, key=8)).mean(), 1, 0.01)
    assert_close(torch.stack([pe.dropout(x, 0, 1).min(), pe.dropout(x, 1, 1).max()]), [1, 0])


def test_the_key_of_a_step_follows_seed_and_step():
    step = pe.make_step(lambda _, rows, __, key: (rows["f"].sum(), key), has_aux=True, with_key=True)

    def keys(seed):
        first = pe.TrainState(pe.init({"t": pe.Table(3, 1)}, {"f": pe.Feature("t")}, pe.sgd(), seed=seed))
        second, (_, key) = step(first, pe.Batch(IDS))
        return [int(key), int(step(second, pe.Batch(IDS))[1][1])]

    assert keys(0) == keys(0)
    assert len({*keys(0), *keys(1)}) == 4


def test_a_state_shows_as_a_table_without_being_rebuilt():
    name = "<b>$x$\n"
    emb = pe.init({name: pe.Table(1234, 4)}, {"f": pe.Feature(name)}, pe.adam(0.25))
    old = pe.TrainState(emb, pe.dense.init({"<i>": torch.ones(2)}, pe.sgd(0.5)))
    descend(emb, IDS)
    text, html = repr(old), old._repr_html_()
    assert all(fact in text and fact in html for fact in ("at step 0", "1,234", "adam", "lr=0.25", "sgd", "lr=0.5"))
    assert "&lt;b&gt;$x$\\n" in html
    assert "<i>" not in html
    assert emb._buffers[0].whole is None


def test_a_stack_and_a_mapped_tree_still_show():
    emb = one_table([1.0])
    assert "a stack of 2" in (text := repr(pe.sweep(emb, lr=[0.1, 0.5]).state))
    assert "lr=0.1 to 0.5" in text
    assert "1 tables" in repr(tree_map(lambda leaf: leaf.shape, emb))
