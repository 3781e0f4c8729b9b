"""The state holds all of a model: extra values, fields of one's own, and an optimizer for each dense leaf."""

import copy
import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.func import functional_call, vmap
from torch.utils.data import DataLoader

import pure_embed as pe
from helpers import MODES, assert_close, assert_same, descend, jagged, leaves, one_table

BATCH = pe.Batch({"f": torch.tensor([0])})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Own(pe.TrainState):
    best: torch.Tensor


def cooling(_, rows, __, extra):
    later = {"name": extra["name"], "seen": extra["seen"] + rows["f"].sum(), "heat": extra["heat"] / 2}
    return pe.with_extra(extra["heat"] * rows["f"].sum(), later)


def warm(name=None):
    extra = {"heat": torch.tensor(4.0), "seen": torch.tensor(0.0), "name": torch.tensor(1) if name is None else name}
    return Own(one_table([10]), extra=extra, best=torch.tensor(7))


def test_extra_and_own_fields_pass_through_steps_and_micro_batches():
    later, loss = pe.make_step(cooling)(warm("text"), [BATCH, BATCH])
    assert (type(later), later.best, loss, later.embeddings.table("t")) == (Own, 7, 30, 7)
    assert later.extra == {"heat": 1, "seen": 20, "name": "text"}


def test_a_skipped_step_leaves_extra_as_it_was():
    start = pe.with_hyper(warm(), extra_heat=torch.inf)
    assert_same(pe.make_step(cooling, skip_nonfinite=True)(start, BATCH)[0], start)


@pytest.mark.exhaustive
def test_a_sweep_of_extra_in_a_scan_and_through_a_checkpoint(tmp_path):
    step, sweep = pe.make_step(cooling), pe.sweep(warm(), extra_heat=[4, 1])
    pe.save(pe.scan(vmap(step, (0, None)), sweep.state, [BATCH] * 2)[0], tmp_path / "file")
    swapped = pe.take(pe.load(tmp_path / "file"), [1, 0])
    assert_same(sweep.pick(swapped, extra_heat=4), step(step(warm(), BATCH)[0], BATCH)[0])


KEEPERS = {
    "freeze": pe.freeze,
    "restrict": lambda state: pe.restrict(state, [BATCH]).state,
    "with_hyper": lambda state: pe.with_hyper(state, lr=2),
    "lerp": lambda state: pe.lerp(state, state, 0.5),
    "to": lambda state: state.to("cpu"),
    "pickle": lambda state: pickle.loads(pickle.dumps(state)),
    "gather": pe.distributed.gather,
}


@pytest.mark.parametrize("keeper", KEEPERS)
def test_every_function_of_a_state_keeps_its_class_and_fields(keeper):
    kept = KEEPERS[keeper](warm())
    assert (type(kept), kept.best, kept.extra, "best" in kept._repr_html_()) == (Own, 7, warm().extra, True)


@pytest.mark.parametrize(
    ("start", "returned", "message"),
    [
        (None, torch.ones(()), "the state has none"),
        ({"a": torch.ones(())}, {"b": torch.ones(())}, "must have the structure"),
        (torch.ones(()), torch.ones(2), r"shape \[2\] where the state's has"),
        (1.0, torch.ones(()), "must be a tensor from the start"),
    ],
)
def test_a_next_extra_must_be_like_the_last(start, returned, message):
    step = pe.make_step(lambda _, rows, __, extra=None: pe.with_extra(rows["f"].sum(), returned))
    with pytest.raises((TypeError, ValueError), match=message):
        step(pe.TrainState(one_table([1]), extra=start), BATCH)


LINEAR = nn.Linear(1, 1).requires_grad_(False)


def with_linear():
    return pe.TrainState(one_table([1]), pe.dense.init(LINEAR.state_dict(), pe.sgd()))


@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_a_loss_that_forgets_functional_call_is_told(mode):
    with pytest.warns(UserWarning, match=r"does not depend on any dense parameter.*functional_call"):
        MODES[mode](pe.make_step(lambda _, rows, __: LINEAR(rows["f"]).sum()))(with_linear(), BATCH)


@pytest.mark.parametrize("mode", ["eager", "jit"])
@pytest.mark.filterwarnings("error:The loss does not depend")
def test_a_loss_that_remembers_is_not(mode):
    step = MODES[mode](pe.make_step(lambda params, rows, _: functional_call(LINEAR, params, rows["f"]).sum()))
    assert step(with_linear(), BATCH)[0].dense.params["bias"] < LINEAR.bias


def muon(param, grad, slots, hyper):
    momentum = torch.lerp(grad, slots["momentum"], 0.95)
    x = torch.lerp(grad, momentum, 0.95)
    x = x / x.norm()
    for _ in range(5):
        square = x @ x.T
        x = 3.4445 * x + (2.0315 * square @ square - 4.775 * square) @ x
    return param - hyper["lr"] * x, {"momentum": momentum}


def choose(path):
    optimizers = {
        "0.weight": pe.dense.optimizer(lambda param: {"momentum": torch.zeros_like(param)}, muon, lr=0.1),
        "0.bias": pe.adagrad(0.2, initial_accumulator=1),
        "1.weight": pe.sgd(0.3, momentum=0.9),
    }
    return optimizers.get(path)


def two_layers():
    return dict(nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)).named_parameters())


def test_each_leaf_follows_its_own_optimizer_as_in_torch(tmp_path):
    params = two_layers()
    state = pe.dense.init(params, choose)
    theirs = [
        torch.optim.Muon([params["0.weight"]], 0.1, weight_decay=0),
        torch.optim.Adagrad([params["0.bias"]], 0.2, initial_accumulator_value=1),
        torch.optim.SGD([params["1.weight"]], 0.3, momentum=0.9),
    ]
    for _ in range(3):
        for param in params.values():
            param.grad = torch.randn_like(param)
        pe.save(pe.dense.update(state, {name: param.grad for name, param in params.items()}), tmp_path / "file")
        state = pe.load(tmp_path / "file", provide={"muon": muon})
        [optimizer.step() for optimizer in theirs]
    assert_same(state.params, params, 0.02)  # torch's Muon works in bfloat16
    assert [slot is None for slot in state.slots["momentum"].values()] == [False, True, False, True]
    assert state.hyper["lr"] == {"0.weight": 0.1, "0.bias": 0.2, "1.weight": 0.3, "1.bias": None}
    assert_same(pe.freeze(copy.deepcopy(state)).params, state.params)


@pytest.mark.exhaustive
def test_those_optimizers_in_a_compiled_sweep_of_their_rate():
    def loss_fn(params, rows, _):
        return (
            (params["1.weight"] @ (params["0.weight"] @ rows["f"][0] + params["0.bias"]) + params["1.bias"]).sin().sum()
        )

    start, step = pe.TrainState(one_table(torch.rand(1, 4)), pe.dense.init(two_layers(), choose)), pe.make_step(loss_fn)
    sweep = pe.sweep(start, dense_lr=[0.5, 0.01])
    later, _ = pe.jit(vmap(step, (0, None)))(sweep.state, BATCH)
    assert_same(sweep.pick(later, dense_lr=0.5), step(pe.with_hyper(start, dense_lr=0.5), BATCH)[0], 1e-3)


def test_a_rule_that_writes_to_its_arguments_spoils_no_state():
    def in_place(param, grad, slots, hyper):
        return param.sub_(slots["sum"].add_(grad) * hyper["step"]), slots

    start = pe.dense.init(torch.ones(2), pe.dense.optimizer(lambda param: {"sum": 0 * param}, in_place))
    assert_close(pe.dense.update(pe.dense.update(start, torch.ones(2)), torch.ones(2)).params, [-4, -4])
    assert_same(pe.dense.update(start, torch.ones(2), where=torch.tensor(False)), start)
    assert_close(start.params, [1, 1])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda p, g, s, h: p, "must return the new parameter and a dict"),
        (lambda p, g, s, h: (p, {"x": p}), r"has slots \[\] but returned \['x'\]"),
        (lambda p, g, s, h: (p[0], {}), r"shape \[\] for params, which is torch.float32 \[2\]"),
    ],
)
def test_bad_rules_on_whole_tensors(rule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pe.dense.update(pe.dense.init(torch.ones(2), pe.dense.optimizer(lambda _: {}, rule)), torch.ones(2))


def test_lerp_averages_the_weights_and_takes_the_rest_from_the_second():
    a = pe.TrainState(one_table([0, 8], pe.adagrad(1)), pe.dense.init(torch.tensor(4.0), pe.adam(1)))
    b = pe.make_step(lambda w, rows, _: w - rows["f"].sum())(a, BATCH)[0]
    mean = pe.lerp(a, b, 0.25)
    assert_close(torch.cat([mean.embeddings.table("t").flatten(), mean.dense.params[None]]), [0.25, 8, 3.75])
    assert_same(*([each.embeddings.slots("t"), each.dense.slots, each.step] for each in (mean, b)))
    assert_same(pe.unstack(pe.lerp(pe.stack([a, a]), pe.stack([b, b]), torch.tensor([0.25, 1]))), [mean, b])
    with pytest.raises(ValueError, match="differ in their tables"):
        pe.lerp(a.embeddings, one_table([1]), 0.5)


def population():
    return pe.sweep(pe.TrainState(one_table([5]), pe.dense.init(torch.ones(1), pe.sgd())), lr=[1, 2, 3])


def test_a_population_is_reordered_and_perturbed():
    sweep = population()
    survivors = pe.take(sweep.state, torch.tensor([2, 0, 2]))
    perturbed = pe.with_hyper(
        survivors, lr=survivors.embeddings.hyper("t")["lr"] * torch.tensor([1, 1, 2]), dense_lr=[7, 8, 9]
    )
    assert [(each.embeddings.hyper("t")["lr"], each.dense.hyper["lr"]) for each in pe.unstack(perturbed)] == [
        (3, 7),
        (1, 8),
        (6, 9),
    ]
    assert sweep.pick(perturbed, lr=1).dense.hyper["lr"] == 8
    assert_same(pe.jit(pe.take)(sweep.state, torch.tensor([2, 0, 2])), survivors)
    for state, lr, count in ((survivors, 3, 2), (survivors, 2, 0)):
        with pytest.raises(ValueError, match=f"{count} members of this state have"):
            sweep.pick(state, lr=lr)
    with pytest.raises(IndexError, match="no member 3 in a stack of 3"):
        pe.take(sweep.state, [0, 3])


def test_members_that_differ_only_in_their_weights_are_found_after_any_reordering():
    sweep = pe.sweep(lambda weight: one_table([weight]), weight=[1, 2, 3])
    stepped = vmap(descend, (0, None))(pe.with_hyper(sweep.state, lr=0.5), BATCH.ids)
    reordered = torch.utils._pytree.tree_map(lambda leaf: leaf[[1, 2, 0]], stepped)
    assert_same(sweep.pick(reordered, weight=1), descend(one_table([1], pe.sgd(0.5)), BATCH.ids))


@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_a_batch_can_name_the_axes_of_vmap(mode):
    step, sweep = pe.make_step(lambda w, rows, scale: (scale * rows["f"] * w).sum()), population()
    _, losses = MODES[mode](vmap(step, (0, pe.Batch(None, 0))))(
        sweep.state, pe.Batch(BATCH.ids, torch.tensor([1, 2, 3]))
    )
    assert_close(losses, [5, 10, 15])


@pytest.mark.parametrize("inputs", [None, torch.ones(7)], ids=["no inputs", "shared inputs"])
def test_and_so_can_a_state(inputs):
    start = pe.TrainState(population().state.embeddings, extra=torch.tensor(2))
    batch = pe.Batch({"f": torch.zeros(3, 1, dtype=torch.int64)}, inputs)
    step = pe.make_step(lambda _, rows, __, extra: extra * rows["f"].sum())
    assert_close(vmap(step, (pe.TrainState(0), pe.Batch(0, None)))(start, batch)[1], [10] * 3)


def test_a_sweeps_results_as_a_table_and_as_plots():
    pytest.importorskip("matplotlib").use("agg")
    sweep = pe.sweep(lambda lr, name: pe.TrainState(one_table([5], pe.sgd(lr))), lr=[1, 2], name=["$a$", "_b"])
    result = pe.fit(
        vmap(pe.make_step(lambda _, rows, __: rows["f"].sum()), (0, None)), sweep.state, [BATCH] * 2, progress=False
    )
    assert sweep.frame(result).query("name == '_b'")[["lr", "step", "loss"]].values.tolist() == [
        [1, 1, 5],
        [1, 2, 4],
        [2, 1, 5],
        [2, 2, 3],
    ]
    assert [list(line.get_ydata()) for line in sweep.plot(result).lines] == [[5, 4], [5, 4], [5, 3], [5, 3]]
    heat = sweep.plot(result.losses[-1])
    assert heat.images[0].get_array().tolist() == [[4, 4], [3, 3]]
    assert [label.get_text() for label in heat.get_xticklabels()] == [r"\$a\$", "_b"]


FRAME = pd.DataFrame({"rating": [0.5, 1.5], "f": [2, 0]}, index=[7, 3])
ARRAYS = {
    "numpy": lambda: {"f": np.array([2, 0])},
    "reversed uint8": lambda: {"f": np.array([0, 2], np.uint8)[::-1]},
    "big-endian": lambda: {"f": np.array([2, 0], ">i4")},
    "a series": lambda: {"f": FRAME["f"]},
    "nullable": lambda: {"f": FRAME["f"].astype("Int64")},
    "a data frame": lambda: FRAME[["f"]],
    "columns of one": lambda: pe.Columns(["f"], FRAME),
    "jagged": lambda: {"f": pe.Jagged(FRAME["f"], np.arange(3), np.ones(2))},
}
LOOKUPS = {"eager": pe.lookup, "jit": pe.jit(pe.lookup), "batch": lambda emb, ids: pe.lookup(emb, pe.Batch(ids).ids)}


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("form", ARRAYS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_ids_and_weights_from_numpy_and_pandas(form, lookup):
    emb = pe.init({"t": pe.Table(3, 1)}, {"f": pe.Feature("t")}, pe.sgd(), weights={"t": pd.DataFrame([2.0, 3, 7])})
    assert_close(LOOKUPS[lookup](emb, ARRAYS[form]())["f"], [[7], [2]])


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (pd.Series(["a"]), "ids of feature 'f' must be numbers"),
        (pd.Series([1, None], dtype="Int64"), "ids of feature 'f' must be"),
        (np.array([2**64 - 1], np.uint64), "does not fit an int64"),
    ],
)
def test_arrays_that_are_no_ids(ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pe.lookup(one_table([1]), {"f": ids})


EXAMPLES = {
    "numbers": ([{"f": 1}, {"f": np.int64(0)}], {"f": torch.tensor([1, 0])}),
    "lists": ([{"f": [1, 2]}, {"f": np.array([0, 0])}], {"f": torch.tensor([[1, 2], [0, 0]])}),
    "uneven": ([{"f": []}, {"f": torch.tensor([1, 2])}], {"f": jagged([1, 2], [0, 0, 2])}),
    "jagged": (
        [{"f": jagged([1, 9], [0, 1], [0.5, 9])}, {"f": jagged([2, 0], [0, 0, 2], [1.0, 2])}],
        {"f": jagged([1, 2, 0], [0, 1, 1, 3], [0.5, 1, 2])},
    ),
    "columns": ([pe.Columns(["f"], torch.tensor([n])) for n in (1, 2)], pe.Columns(["f"], torch.tensor([[1], [2]]))),
}


@pytest.mark.parametrize("inputs", [[None] * 2, [{"y": torch.ones(3)}] * 2], ids=["no inputs", "inputs"])
@pytest.mark.parametrize("kind", EXAMPLES)
def test_a_data_loader_joins_examples(kind, inputs):
    examples, want = EXAMPLES[kind]
    (batch,) = DataLoader(list(map(pe.Batch, examples, inputs)), batch_size=2)
    assert_same(batch.ids, want)
    assert [leaf.shape for leaf in leaves(batch.inputs)] == [(2, 3)] * len(leaves(inputs[0]))


OWN_WEIGHTS = {
    "its own embedding": lambda module, rows: module(BATCH.ids["f"]).sum(),
    "a tied head": lambda module, rows: (rows["f"] @ module.weight.T).sum(),
}


@pytest.mark.parametrize("wrap", ["eager", "jit"])
@pytest.mark.parametrize("use", OWN_WEIGHTS)
def test_a_loss_that_reads_the_modules_own_table_is_refused(use, wrap):
    module = nn.Embedding(5, 3)
    step = MODES[wrap](pe.make_step(lambda _, rows, __: OWN_WEIGHTS[use](module, rows)))
    with pytest.raises(ValueError, match="has the shape of table 'f'"):
        step(pe.TrainState(pe.convert.from_torch({"f": module}, pe.sgd())), BATCH)


@pytest.mark.parametrize(
    "labels", [np.array([2.0]), pd.Series([2.0]), {"y": np.array([2])}], ids=["array", "series", "dict"]
)
def test_labels_may_be_arrays(labels):
    step = pe.make_step(lambda _, rows, labels: (rows["f"] * leaves(labels)[0]).sum())
    assert step(pe.TrainState(one_table([3])), pe.Batch(BATCH.ids, labels))[1] == 6
