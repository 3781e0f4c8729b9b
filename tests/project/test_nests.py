"""Every function that takes a nest sees into the same containers."""

import collections
import dataclasses
import functools
import types

import pytest
import torch
from torch.utils import _pytree as pytree

import pure_embed as pe

IDS = {"f": torch.tensor([1, 2])}


@dataclasses.dataclass
class Plain:
    value: object


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


@dataclasses.dataclass
class SetLater:
    given: dataclasses.InitVar[object]
    never_set: int = dataclasses.field(init=False)

    def __post_init__(self, given):
        self.value = given


@dataclasses.dataclass
class Cached:
    value: torch.Tensor

    @functools.cached_property
    def view(self):
        return self.value[0]


class Registered:
    def __init__(self, value):
        self.value = value


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """It is a dataclass, a dict and a pytree at once, as the outputs of Hugging Face's models are."""

    value: object = None

    def __post_init__(self):
        self["value"] = self.value


class DictSubclass(dict):
    pass


class ListSubclass(list):
    pass


class TupleSubclass(tuple):
    pass


def fit_with_best(value):
    fit = pe.Fit(None, None, False)
    fit.best = value
    return fit


for registered in (Registered, Output):
    pytree.register_pytree_node(registered, lambda box: ([box.value], None), lambda xs, _, cls=registered: cls(*xs))


def first(box):
    return box[0]


def value_of(box):
    return box.value


CONTAINERS = {
    "deque": (lambda value: collections.deque([value]), first),
    "defaultdict": (lambda value: collections.defaultdict(list, {0: value}), first),
    "dict subclass": (lambda value: DictSubclass({0: value}), first),
    "list subclass": (lambda value: ListSubclass([value]), first),
    "tuple subclass": (lambda value: TupleSubclass([value]), first),
    "named tuple": (collections.namedtuple("Named", "value"), value_of),
    "attribute of a named tuple": (fit_with_best, lambda fit: fit.best),
    "dataclass": (Plain, value_of),
    "dataclass with slots": (Slotted, value_of),
    "attribute of a dataclass": (SetLater, value_of),
    "registered class": (Registered, value_of),
    "registered dict": (Output, value_of),
}
each_container = pytest.mark.parametrize(("wrap", "unwrap"), CONTAINERS.values(), ids=CONTAINERS)


def tables():
    return pe.init({"t": pe.Table(4, 2)}, {"f": pe.Feature("t")}, pe.sgd(0.5), weights={"t": torch.ones(4, 2)})


@each_container
def test_freeze_copies_the_tensor_in_a_container(wrap, unwrap):
    tensor = torch.ones(2)
    frozen = pe.freeze(wrap(tensor))
    tensor.zero_()
    assert type(frozen) is type(wrap(tensor))
    assert unwrap(frozen).tolist() == [1, 1]


@each_container
def test_a_delta_patches_the_state_in_a_container(wrap, unwrap):
    emb = tables()
    later = pe.update(emb, IDS, {"f": torch.ones(2, 2)})
    patched = pe.patch(wrap(emb), pe.diff(wrap(later), since=wrap(emb)))
    assert unwrap(patched).table("t")[:, 0].tolist() == [1, 0.5, 0.5, 1]


@each_container
def test_aux_in_a_container_is_detached(wrap, unwrap):
    step = pe.make_step(lambda params, rows, inputs: (rows["f"].sum(), wrap(rows["f"] * 2)), has_aux=True)
    _, (_, aux) = step(pe.TrainState(tables()), pe.Batch(IDS))
    assert unwrap(aux).numpy().tolist() == [[2, 2], [2, 2]]


@each_container
def test_a_loss_may_depend_on_a_variable_in_a_container_among_its_inputs(wrap, unwrap):
    scale = torch.nn.Parameter(torch.tensor(2.0))
    step = pe.make_step(lambda params, rows, inputs: (rows["f"] * unwrap(inputs)).sum())
    state, _ = step(pe.TrainState(tables()), pe.Batch(IDS, wrap(scale)))
    assert state.embeddings.table("t")[:, 0].tolist() == [1, 0, 0, 1]


# torch 2.11 cannot trace the attribute of a named tuple.
@pytest.mark.parametrize("name", [name for name in CONTAINERS if name != "attribute of a named tuple"])
def test_a_compiled_sweep_takes_inputs_in_a_container(name):
    wrap, unwrap = CONTAINERS[name]
    step = pe.make_step(lambda params, rows, inputs: (rows["f"] * unwrap(inputs)).sum())
    stack = pe.sweep(pe.TrainState(tables()), lr=[0.25, 0.5]).state
    batch = pe.Batch(IDS, wrap(torch.tensor(2.0)))
    stack, _ = pe.jit(lambda stack, batch: torch.func.vmap(lambda state: step(state, batch))(stack))(stack, batch)
    assert stack.embeddings.table("t")[:, 1, 0].tolist() == [0.5, 0]


def test_freeze_leaves_out_a_cached_property():
    record = Cached(torch.ones(2))
    record.view.fill_(3)
    frozen = pe.freeze(record)
    assert list(vars(frozen)) == ["value"]
    assert frozen.view.item() == 3


def test_freeze_names_the_path_of_a_module():
    with pytest.raises(TypeError, match=r"x\['model'\]\[0\]\.value is a module"):
        pe.freeze({"model": [Plain(torch.nn.Linear(1, 1))]})


@pytest.mark.parametrize("function", [pe.freeze, pe.check, pe.distributed.gather])
def test_a_nest_that_contains_itself_is_refused(function):
    nest = []
    nest += [nest, nest]
    with pytest.raises(ValueError, match="Does it contain itself"):
        function(nest)


class ItemsAsAttributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


def test_freeze_copies_items_that_are_also_attributes():
    tensor = torch.ones(2)
    frozen = pe.freeze(ItemsAsAttributes(value=tensor))
    tensor.zero_()
    assert frozen.value.tolist() == frozen["value"].tolist() == [1, 1]


def test_freeze_refuses_to_pass_on_a_state_that_it_cannot_replace():
    with pytest.raises(TypeError, match=r"x\[0\] is .*SimpleNamespace.* with a state in it"):
        pe.freeze([types.SimpleNamespace(emb=tables())])


def test_a_checkpoint_keeps_the_attributes_of_a_dataclass(tmp_path):
    pe.save(SetLater(torch.ones(2)), tmp_path / "file")
    assert pe.load(tmp_path / "file", provide={"SetLater": SetLater}).value.tolist() == [1, 1]


def test_a_checkpoint_refuses_a_dataclass_that_is_also_a_dict(tmp_path):
    with pytest.raises(TypeError, match="which a checkpoint cannot hold"):
        pe.save(Output(torch.ones(2)), tmp_path / "file")


def test_scan_refuses_batches_in_a_dict_subclass():
    with pytest.raises(TypeError, match=r"Pass dict\(batches\)"):
        pe.scan(lambda state, batch: (state + batch["x"], ()), torch.zeros(()), DictSubclass(x=torch.ones(3)))


def test_deltas_pair_the_states_in_dicts_by_key():
    still, moving = tables(), pe.update(tables(), IDS, {"f": torch.zeros(2, 2)})
    later = {"still": still, "moving": pe.update(moving, IDS, {"f": torch.ones(2, 2)})}
    delta = pe.diff(later, since={"moving": moving, "still": still})
    patched = pe.patch({"moving": pe.quantize(moving, 16), "still": pe.freeze(still)}, delta)
    assert (patched["moving"].stored("t").dtype, patched["still"].stored("t").dtype) == (torch.float16, torch.float32)
    assert patched["moving"].table("t")[:, 0].tolist() == [1, 0.5, 0.5, 1]


def test_a_delta_of_embeddings_leaves_the_rest_of_a_train_state():
    emb = tables()
    delta = pe.diff(pe.update(emb, IDS, {"f": torch.ones(2, 2)}), since=emb)
    patched = pe.patch(pe.TrainState(pe.freeze(emb), extra="kept"), delta)
    assert (patched.extra, patched.embeddings.table("t")[:, 0].tolist()) == ("kept", [1, 0.5, 0.5, 1])
