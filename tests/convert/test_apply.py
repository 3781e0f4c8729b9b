"""A call of a split module changes nothing, depends on no earlier call, and leaves nothing untrained in silence."""

import copy
import dataclasses
import functools
import pickle
import threading
from collections import deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, vmap
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import pure_embed as pe
from conftest import exhaustive_when
from helpers import address, assert_close, assert_same, copied, one_table
from interrupting import interrupted_at, modes
from random_modules import Sign, fingerprint, random_case

IDS = torch.tensor([1, 3, 3])


def mapped(step):
    return lambda state, batch: pe.take(vmap(step, (0, None))(pe.stack([state] * 2), batch), 1)


WAYS = {"eager": lambda step: step, "vmap": mapped, "jit": pe.jit}


class Net(nn.Module):
    """`body(net, rows)` gives what goes into the last layer. The attributes are set as they are given."""

    def __init__(self, body=lambda net, rows: rows, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.rows, self.top, self.body = nn.Embedding(6, 4), nn.Linear(4, 1), body
        self.register_buffer("scale", torch.full((4,), 2.0))
        for name, value in copy.deepcopy(attributes).items():
            setattr(self, name, value)

    def forward(self, ids):
        return self.top(self.body(self, self.rows(ids)) * self.scale).square().mean()

    def encode(self, ids, factor=1):
        return factor * self.rows(ids)


def step_of(loss_fn):
    return pe.make_step(loss_fn, takes_state=True)


def setting(name, value_of):
    def body(net, rows):
        setattr(net, name, value_of(net, rows))
        return rows

    return body


def doing(action):
    def body(net, rows):
        with torch.no_grad():
            action(net, rows)
        return rows

    return body


@dataclasses.dataclass
class Tally:
    calls: int = 0


WOULD_PERSIST = {
    "a counter": (lambda: Net(setting("calls", lambda net, _: net.calls + 1), calls=0), "'calls'.*buffer"),
    "a flag": (lambda: Net(setting("is_first", lambda *_: False), is_first=True), "'is_first'.*buffer"),
    "in a dict": (lambda: Net(doing(lambda net, _: net.n.update(a=net.n["a"] + 1)), n={"a": 0}), r"n\['a'\].*buffer"),
    "a running tensor": (lambda: Net(setting("h", lambda net, x: net.h + x.mean()), h=torch.ones(())), "'h'.*buffer"),
    "written in place": (lambda: Net(doing(lambda net, _: net.h.add_(1)), h=torch.ones(())), "'h'.*buffer"),
    "a running number": (lambda: Net(setting("h", lambda net, x: net.h + x.mean().detach()), h=0.0), "'h'.*buffer"),
    "a parameter": (lambda: Net(doing(lambda net, _: setattr(net.top, "bias", None))), "parameter 'top.bias'"),
    "a buffer's shape": (lambda: Net(setting("scale", lambda *_: torch.ones(1))), "buffer 'scale'"),
}
WOULD_PERSIST_EAGERLY = {
    "from None": (lambda: Net(setting("h", lambda net, x: x.mean() + (net.h or 0)), h=None), "running value.*'h'"),
    "from nothing": (lambda: Net(setting("n", lambda net, _: getattr(net, "n", 0) + 1)), "running value.*'n'"),
    "in a queue": (lambda: Net(lambda net, x: net.q.append(x.detach()) or x + sum(net.q), q=deque()), "'q'.*buffer"),
    "in an object": (lambda: Net(doing(lambda net, _: vars(net.tally).update(calls=1)), tally=Tally()), "tally.*calls"),
    "in an array": (lambda: Net(doing(lambda net, _: net.seen.fill(1)), seen=np.zeros(3)), "'seen'.*buffer"),
}


@pytest.mark.parametrize(
    ("way", "case"),
    [*((way, case) for way in WAYS for case in WOULD_PERSIST), *(("eager", x) for x in WOULD_PERSIST_EAGERLY)],
)
@exhaustive_when(lambda case: case.way == "jit" and case.case != "a counter")
def test_what_would_have_to_persist_is_refused_by_its_path(way, case):
    make, message = (WOULD_PERSIST | WOULD_PERSIST_EAGERLY)[case]
    module = make()
    before = fingerprint(module)
    state, apply = pe.convert.split(module, pe.sgd(0.1))
    with pytest.raises(ValueError, match=message):
        WAYS[way](step_of(apply))(state, IDS)
    assert fingerprint(module) == before


def test_a_cache_does_not_outlive_its_call():
    def cached(net, rows):
        net.cache = net.rows.weight.sum(0) if net.cache is None else net.cache
        return rows * net.memo.setdefault("table", net.cache)

    module = Net(cached, cache=None, memo={})
    first, apply = pe.convert.split(module, pe.sgd(0.1))
    second = pe.with_weights(first, {"rows": torch.ones(6, 4)})
    got = [apply(first, IDS), apply(second, IDS), apply(first, IDS)]
    assert_same(got, [pe.convert.merge(module, each)(IDS).detach() for each in (first, second, first)], 1e-6)
    assert_close(step_of(apply)(second, IDS)[1], got[1])


def test_a_cache_that_the_module_itself_has_filled_is_refused():
    module = Net(lambda net, rows: rows * net.cache)
    module.cache = module.rows.weight.sum(0)
    state, apply = pe.convert.split(module, pe.sgd(0.1))
    with pytest.raises(ValueError, match="'cache' was computed from its own weights"):
        apply(state, IDS)


def test_so_is_one_that_training_would_have_cleared():
    state, apply = pe.convert.split(Net(setting("cache", lambda *_: None), cache=torch.ones(4)), pe.sgd(0.1))
    with pytest.raises(ValueError, match="'cache' was computed from its own weights"):
        step_of(apply)(state, IDS)


class Regularizer:
    @staticmethod
    def of(module):
        return 0 if module.hidden is None else module.hidden.square().mean()


def helper_that_reads(module):
    return sum(each.term for each in module.modules() if getattr(each, "term", None) is not None)


def with_term(**attributes):
    return Net(setting("term", lambda _, rows: rows.square().mean()), **attributes)


STALE_READS = {
    "a term that starts as a tensor": (lambda: with_term(term=torch.zeros(())), lambda net: net.term, "'term'"),
    "a term that starts as 0": (lambda: with_term(term=0.0), lambda net: net.term, "'term'"),
    "a term that starts as None": (lambda: with_term(term=None), lambda net: net.term, "'term'"),
    "a term that starts absent": (with_term, lambda net: net.term, "'term'"),
    "a term that is looked for": (with_term, helper_that_reads, "'term'"),
    "a list": (
        lambda: Net(lambda net, rows: net.seen.append(rows) or rows, seen=[]),
        lambda net: sum(each.sum() for each in net.seen),
        "'seen",
    ),
    "activations, through a class": (
        lambda: Net(setting("hidden", lambda _, rows: rows), hidden=None),
        lambda net: Regularizer.of(net),
        "'hidden'",
    ),
    "all parameters": (Net, lambda net: sum(each.square().sum() for each in net.parameters()), "'rows.weight'"),
    "a detached parameter": (Net, lambda net: net.top.bias.detach().sum(), "'top.bias'"),
    "a buffer": (Net, lambda net: net.scale.sum(), "'scale'"),
}


@pytest.mark.parametrize("case", STALE_READS)
@pytest.mark.parametrize("way", WAYS)
@exhaustive_when(lambda case: case.way == "jit" and case.case not in ("a term that is looked for", "all parameters"))
def test_a_loss_that_reads_the_module_itself_is_refused_with_advice_that_works(way, case):
    make, read, path = STALE_READS[case]
    module, theirs = make(), make()
    state, apply = pe.convert.split(module, pe.sgd(0.1))
    with pytest.raises((ValueError, TypeError, AttributeError), match=f"{path}(.|\n)*method="):
        WAYS[way](step_of(lambda state, ids: apply(state, ids) + read(module)))(state, IDS)
    step = step_of(lambda state, ids: apply(state, ids, method=lambda net, ids: net(ids) + read(net)))
    (theirs(IDS) + read(theirs)).backward()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    assert_same(pe.convert.merge(module, step(state, IDS)[0]).state_dict(), theirs.state_dict(), 1e-6)


def test_a_loss_may_ask_the_module_for_its_sizes_and_devices():
    module = Net()
    state, apply = pe.convert.split(module, pe.sgd(0.1))
    step = step_of(lambda state, ids: apply(state, ids.to(module.top.bias.device)) * module.rows.weight.shape[1])
    assert_close(step(state, IDS)[1], 4 * module(IDS))


def test_a_teacher_in_a_loss_is_another_state_and_is_not_trained():
    module = Net(lambda net, rows: rows)
    teacher, apply = pe.convert.split(module, pe.sgd(0.1))
    student = pe.with_weights(teacher, {"rows": torch.ones(6, 4)})
    step = step_of(lambda state, ids: apply(state, ids) * apply(teacher, ids))
    factor = module(IDS).item()
    assert_same(step(student, IDS), step_of(lambda state, ids: apply(state, ids) * factor)(student, IDS), 1e-6)


def large():
    """Too large to be copied at once."""
    return nn.Parameter(torch.ones(300_000))


WRITES = {
    "foreach": lambda net, _: torch._foreach_mul_([net.top.bias], 2),
    "inplace=": lambda net, _: F.leaky_relu(net.top.bias, inplace=True),
    "out=": lambda net, _: torch.add(net.top.bias, 1, out=net.top.bias),
    "data": lambda net, _: net.top.bias.data.add_(1),
    "a view of a view": lambda net, _: net.top.bias.view(1, 1).T[0].zero_(),
    "statistics": lambda net, x: F.batch_norm(x[:, :1], net.top.bias, torch.ones(1), training=True),
}
EAGER_WRITES = {
    "setting data": lambda net, _: setattr(net.top.bias, "data", torch.ones(1)),
    "NumPy": lambda net, _: net.top.bias.detach().numpy().fill(7),
}


@pytest.mark.parametrize("others", [dict, lambda: {"large": large()}], ids=["small", "large"])
@pytest.mark.parametrize(
    ("way", "write"),
    [
        *((way, write) for way in ("apply", "eager", "jit") for write in WRITES),
        *((way, write) for way in ("apply", "eager") for write in EAGER_WRITES),
    ],
)
@exhaustive_when(lambda case: case.way == "jit")
def test_no_write_to_a_parameter_reaches_the_state(way, write, others):
    state, apply = pe.convert.split(Net(doing((WRITES | EAGER_WRITES)[write]), **others()), pe.sgd(0.1))
    before = copied(state)
    with pytest.raises(ValueError, match=r"writes to its parameter 'top\.bias'"):
        WAYS.get(way, lambda _: apply)(step_of(apply))(state, IDS)
    assert_same(state, before)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithAverage(pe.TrainState):
    average: torch.Tensor


WRITES_OF_A_LOSS = {
    "parameter 'w'": lambda state: state.dense.params["w"].clamp_(max=0),
    r"slots\['accumulator'\]": lambda state: state.dense.slots["accumulator"]["w"].add_(1),
    "table 't'": lambda state: state.embeddings.table("t")[1].zero_(),
    "state of table 't'": lambda state: state.embeddings.slots("t")["accumulator"].add_(1),
    r"extra\['x'\]": lambda state: state.extra["x"].add_(1),
    "average": lambda state: state.average.add_(1),
}


@pytest.mark.parametrize("part", WRITES_OF_A_LOSS)
@pytest.mark.parametrize("way", WAYS)
@exhaustive_when(lambda case: case.way == "jit")
def test_no_write_of_a_loss_reaches_the_state(way, part):
    def loss_fn(state, ids):
        with torch.no_grad():
            WRITES_OF_A_LOSS[part](state)
        return pe.lookup(state, {"f": ids})["f"].sum() * state.dense.params["w"]

    dense = pe.dense.init({"w": torch.ones(())}, pe.adagrad())
    state = WithAverage(one_table([1, 2, 3, 4], pe.adagrad()), dense, {"x": torch.ones(())}, average=torch.ones(()))
    before = copied(state)
    with pytest.raises(ValueError, match=f"writes to its .*{part}"):
        WAYS[way](step_of(loss_fn))(state, IDS)
    assert_same(state, before)


def test_each_loss_has_containers_of_its_own():
    def spoiling(params, rows, _, extra):
        loss = rows["f"].sum() * params["w"] * extra["x"]
        rows["f"], params["w"], extra["x"] = 0 * rows["f"], 0 * params["w"], 0 * extra["x"]
        return loss

    state = pe.TrainState(one_table([3]), pe.dense.init({"w": torch.ones(())}, pe.sgd()), {"x": torch.tensor(2.0)})
    later, loss = pe.make_step([spoiling] * 2)(state, pe.Batch({"f": torch.tensor([0])}))
    assert (loss, state.extra["x"], later.extra["x"]) == (12, 2, 2)


def test_a_loss_that_returns_extra_keeps_the_buffers_that_the_module_has_written():
    state, apply = pe.convert.split(Net(doing(lambda net, _: net.scale.add_(1))), pe.sgd())
    state = state.replace(extra={**state.extra, "steps": torch.tensor(0)})
    step = step_of(
        lambda state, ids: pe.with_extra(apply(state, ids), {**state.extra, "steps": state.extra["steps"] + 1})
    )
    assert_same(step(state, IDS)[0].extra, {"scale": torch.full((4,), 3.0), "steps": torch.tensor(1)})


@pytest.mark.parametrize("same", [lambda state: state.to("cpu"), lambda state: state.replace(extra=dict(state.extra))])
def test_and_so_does_one_that_has_rebuilt_its_state(same):
    state, apply = pe.convert.split(Net(doing(lambda net, _: net.scale.add_(1))), pe.sgd())
    assert_close(step_of(lambda state, ids: apply(same(state), ids))(state, IDS)[0].extra["scale"], [3] * 4)


def test_a_dataclass_beside_the_loss_has_no_graph():
    state, apply = pe.convert.split(Net(), pe.sgd())
    step = pe.make_step(lambda state, ids: ((loss := apply(state, ids)), Tally(loss)), takes_state=True, has_aux=True)
    loss, aux = step(state, IDS)[1]
    assert (aux.calls, aux.calls.requires_grad) == (loss, False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_micro_batches_add_half_precision_gradients_in_float32(dtype):
    state = pe.TrainState(one_table([1]), pe.dense.init(torch.zeros((), dtype=dtype), pe.sgd(1.0)))
    step = pe.make_step(lambda weight, *_: weight.float() * 1.25, loss_scale=2**14)
    assert step(state, [pe.Batch({})] * 512)[0].dense.params == -1.25


def table_loss(factor_of):
    return step_of(lambda state, batch: pe.lookup(state, {"f": IDS})["f"].square().sum() * factor_of(batch))


@pytest.mark.parametrize("way", WAYS)
def test_a_layer_that_is_no_part_of_the_state_is_refused(way):
    layer = nn.Linear(1, 1)
    with pytest.raises(ValueError, match="no part of the state"):
        WAYS[way](table_loss(lambda x: layer(x).sum()))(pe.TrainState(one_table([1, 2, 3, 4])), torch.ones(1))


@pytest.mark.parametrize("case", ["closes over", "batch was computed from"])
def test_a_graph_that_may_be_meant_gets_a_warning(case):
    free, layer = torch.ones((), requires_grad=True), nn.Linear(1, 1)
    step, batch = {
        "closes over": (table_loss(lambda _: free), None),
        "batch was computed from": (table_loss(torch.sum), layer(torch.ones(1))),
    }[case]
    with pytest.warns(UserWarning, match=f"{case}.*keeps the graph"):
        step(pe.TrainState(one_table([1, 2, 3, 4])), batch)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("route", ["closure under grad", "batch", "extra"])
def test_a_parameter_that_a_derivative_is_taken_by_is_not_refused(route):
    state, factor = pe.TrainState(one_table([1, 2, 3, 4], pe.sgd(0.1))), nn.Parameter(torch.ones(()))

    def by_extra(state, _):
        return pe.lookup(state, {"f": IDS})["f"].square().sum() * state.extra

    def score(result):
        return result[0].embeddings.table("t").sum()

    got = {
        "closure under grad": lambda: grad(lambda x: score(table_loss(lambda _: x)(state, None)))(factor),
        "batch": lambda: torch.autograd.grad(score(table_loss(lambda x: x)(state, factor)), factor)[0],
        "extra": lambda: torch.autograd.grad(score(step_of(by_extra)(state.replace(extra=factor), None)), factor)[0],
    }[route]()
    assert_close(got, -0.1 * 2 * (2 + 4 + 4))


CHANGES_AFTER_SPLIT = {
    "requires_grad_": (lambda net: net.top.requires_grad_(False), "'top.weight' has had requires_grad_"),
    "a new layer": (lambda net: setattr(net, "other", nn.Linear(1, 1)), "got the parameter 'other.weight'"),
    "a new buffer": (lambda net: net.register_buffer("other", torch.ones(1)), "got the buffer 'other'"),
    "another shape": (lambda net: setattr(net, "top", nn.Linear(4, 2)), "'top.weight' has shape"),
    "a hook": (lambda net: net.top.bias.register_hook(print), "'top.bias' has got hooks"),
}


@pytest.mark.parametrize("change", CHANGES_AFTER_SPLIT)
def test_a_module_that_no_longer_fits_its_state_is_refused(change):
    module = Net()
    state, apply = pe.convert.split(module, pe.sgd())
    CHANGES_AFTER_SPLIT[change][0](module)
    with pytest.raises(ValueError, match=CHANGES_AFTER_SPLIT[change][1]):
        step_of(apply)(state, IDS)


VIEWS = {
    "a buffer of a parameter": lambda net: net.register_buffer("other", net.top.weight.data[0]),
    "a buffer of a buffer": lambda net: net.register_buffer("other", net.scale[:2]),
    "an attribute of a table": lambda net: setattr(net, "other", [net.rows.weight.detach()]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_that_would_come_apart_is_refused(view):
    VIEWS[view](module := Net())
    with pytest.raises(ValueError, match=r"'other.* views of one memory"):
        pe.convert.split(module, pe.sgd())


METHODS = {
    "a name": lambda _: "encode",
    "a function": lambda _: lambda net, ids, factor: net.encode(ids, factor),
    "a method of the class": lambda _: Net.encode,
    "a bound method": lambda module: module.encode,
    "the module itself in a closure": lambda module: lambda _, ids, factor: module.encode(ids, factor),
}


@pytest.mark.parametrize("method", METHODS)
def test_a_method_runs_on_the_state(method):
    module = Net()
    state, apply = pe.convert.split(module, pe.sgd())
    state = pe.with_weights(state, {"rows": torch.ones(6, 4)})
    assert_close(apply(state, IDS, factor=3, method=METHODS[method](module)), torch.full((3, 4), 3))


class OwnMethod(Net):
    def forward(self, ids, method="mean"):
        return getattr(self.rows(ids), method)()


class AnyKeywords(Net):
    def forward(self, ids, **options):
        return getattr(self.rows(ids), options["method"])()


@pytest.mark.parametrize("kind", [OwnMethod, AnyKeywords])
def test_a_forward_keeps_its_own_argument_called_method(kind):
    module = kind()
    state, apply = pe.convert.split(module, pe.sgd())
    assert_close(apply(state, IDS, method="sum"), module(IDS, method="sum"))


@pytest.mark.parametrize(
    ("method", "message"), [("encoder", "no method 'encoder'"), (3, "a name or a function"), (Net().encode, "no part")]
)
def test_a_bad_method_is_refused(method, message):
    state, apply = pe.convert.split(Net(), pe.sgd())
    with pytest.raises((ValueError, TypeError), match=message):
        apply(state, IDS, method=method)


@pytest.mark.parametrize("serve", [lambda state: state, pe.freeze, lambda state: pe.quantize(state, 16)])
def test_a_module_on_the_meta_device_serves_a_loaded_state(serve, tmp_path):
    module = Net()
    state, apply = pe.convert.split(module, pe.sgd(0.1))
    later, _ = step_of(apply)(state, IDS)
    pe.save(serve(later), tmp_path / "file")
    with torch.device("meta"):
        outline = Net()
    functional = pe.convert.functional(outline)
    assert_close(functional(pe.load(tmp_path / "file"), IDS), apply(later, IDS), 1e-3)
    assert_close(functional(serve(later), method=lambda net: net.rows.weight), later.embeddings.table("rows"), 1e-3)
    assert_same(step_of(functional)(state, IDS)[0], later)


ROWS_OF_A_WEIGHT = {
    "an index": lambda weight, ids: weight[ids],
    "negative ids": lambda weight, ids: weight[ids - 6],
    "some columns": lambda weight, ids: weight[ids, :2],
    "numbers": lambda weight, _: weight[1] + weight[3],
    "index_select": lambda weight, ids: weight.index_select(0, ids),
    "F.embedding": lambda weight, ids: F.embedding(ids, weight),
}


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("padding", [None, 0, 3])
@pytest.mark.parametrize("read", ROWS_OF_A_WEIGHT)
def test_rows_of_a_weight_touch_no_others(real_device, read, padding, kind):
    module = kind.from_pretrained(torch.rand(6, 4), freeze=False, padding_idx=padding)
    state, apply = pe.convert.split(copy.deepcopy(module).to(real_device), pe.sgd(0.1, weight_decay=1))

    def loss(module, ids):
        return ROWS_OF_A_WEIGHT[read](module.weight, ids).square().sum()

    later, _ = step_of(functools.partial(apply, method=loss))(state, IDS.to(real_device))
    (slope,) = torch.autograd.grad(loss(module, IDS), module.weight)
    decay = module.weight * slope.any(-1, keepdim=True)
    assert_close(later.embeddings.table("embedding"), module.weight - 0.1 * (slope + decay))


@pytest.mark.parametrize("bad", [6, -7])
def test_a_bad_index_of_a_weight_raises(bad):
    state, apply = pe.convert.split(Net(), pe.sgd())
    with pytest.raises(IndexError, match="'rows'"):
        apply(state, method=lambda net: net.rows.weight[torch.tensor([bad])])


@pytest.mark.parametrize(
    "ask", [lambda rows, weight: torch.autograd.grad(rows.sum(), weight), lambda _, weight: weight.register_hook(print)]
)
def test_a_module_cannot_ask_for_the_gradient_of_a_table(ask):
    state, apply = pe.convert.split(Net(lambda net, rows: ask(rows, net.rows.weight)), pe.sgd())
    with pytest.raises(ValueError, match="gradient of table 'rows'"):
        step_of(apply)(state, IDS)


def test_an_attribute_on_the_meta_device_is_refused():
    module = Net(lambda net, rows: rows @ net.mix, mix=torch.eye(4, device="meta"))
    with pytest.raises(ValueError, match="'mix' is on the meta device"):
        pe.convert.functional(module)(pe.convert.split(Net(), pe.sgd())[0], IDS)


LATER_CHANGES = {
    "a hook": lambda net: net.top.register_forward_hook(lambda *_: torch.ones(1)),
    "a new attribute": lambda net: setattr(net, "factor", 3),
    "an item": lambda net: net.shifts.append(1.0),
    "the mode": lambda net: net.eval(),
}


@pytest.mark.parametrize("change", LATER_CHANGES)
def test_a_traced_call_follows_later_changes_of_the_module(change):
    module = Net(lambda net, rows: rows * getattr(net, "factor", 1) + sum(net.shifts) + net.training, shifts=[2.0])
    state, apply = pe.convert.split(module, pe.sgd())
    torch._dynamo.reset()
    compiled = torch.compile(lambda state: apply(state, IDS), fullgraph=True, backend="eager")
    before = compiled(state)
    LATER_CHANGES[change](module)
    assert_close(compiled(state), module(IDS))
    assert compiled(state) != before


def test_a_compiled_closure_that_would_miss_a_change_runs_eagerly():
    module = Net(lambda net, rows: net.eval().dropped(rows))
    module.dropped = lambda rows: F.dropout(rows, training=module.training)
    state, apply = pe.convert.split(module, pe.sgd())
    assert_same(apply(state, IDS), apply(state, IDS))
    with pytest.warns(pe.PerformanceWarning, match="runs after 'training' was set"):
        assert_same(pe.jit(apply)(state, IDS), apply(state, IDS))


@pytest.mark.parametrize("body", [lambda net, x: x * Sign.apply(net.top.weight), lambda net, x: net.normed(x)])
def test_a_function_of_ones_own_and_a_spectral_norm_are_traced(body):
    module = Net(body, normed=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))
    state, apply = pe.convert.split(module, pe.sgd(0.1))
    torch._dynamo.reset()
    compiled = torch.compile(step_of(apply), fullgraph=True, backend="aot_eager")
    assert_same(compiled(state, IDS), step_of(apply)(state, IDS), 1e-5)


def test_each_member_may_have_dropout_of_its_own():
    state, apply = pe.convert.split(Net(lambda _, rows: F.dropout(rows)), pe.sgd())
    _, losses = vmap(step_of(apply), (0, None), randomness="different")(pe.stack([state] * 2), IDS)
    assert losses[0] != losses[1]


def test_max_norm_is_refused_on_a_table_that_is_used_whole():
    state, apply = pe.convert.split(nn.Embedding(6, 4, max_norm=1), pe.sgd())
    with pytest.raises(ValueError, match="max_norm would limit rows"):
        step_of(lambda state, _: apply(state, method=lambda table: table.weight.square().sum()))(state, None)


def test_a_bag_takes_a_jagged():
    module, bags = nn.EmbeddingBag(6, 4), pe.Jagged([[1, 2], [], [5]])
    state, apply = pe.convert.split(module, pe.sgd())
    assert_close(apply(state, bags), module(bags.values, bags.offsets[:-1]))


@pytest.mark.parametrize("way", ["eager", "vmap"])
def test_a_plain_parameter_may_be_read_with_sparse_gradients(way):
    module = Net(
        lambda net, rows: rows + F.embedding(IDS, net.other, sparse=True), other=nn.Parameter(torch.ones(6, 4))
    )
    state, apply = pe.convert.split(module, pe.sgd(0.1))
    later, _ = WAYS[way](step_of(apply))(state, IDS)
    assert_close(later.dense.params["other"], 1 - 0.1 * torch.autograd.grad(module(IDS), module.other)[0].to_dense())


class Recomputed(torch.autograd.Function):
    """Dropout that saves the generator's state, and not its mask."""

    @staticmethod
    def forward(ctx, x):
        ctx.generator = torch.get_rng_state()
        return F.dropout(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.random.fork_rng([]):
            torch.set_rng_state(ctx.generator)
            return F.dropout(grad)


@pytest.mark.parametrize(
    "drop",
    [Recomputed.apply, *(functools.partial(checkpoint, F.dropout, use_reentrant=each) for each in (False, True))],
    ids=["a function", "a checkpoint", "a reentrant checkpoint"],
)
def test_a_backward_pass_that_draws_again_gets_the_same_numbers(drop):
    state = pe.TrainState(one_table(torch.ones(1, 64)))
    step = pe.make_step(lambda _, rows, __: ((kept := drop(rows["f"])).sum(), kept), has_aux=True)
    before = torch.get_rng_state()
    later, (_, kept) = step(state, pe.Batch({"f": torch.tensor([0])}))
    assert_same(torch.get_rng_state(), before)
    assert 0 < kept.count_nonzero() < 64
    assert_same(later.embeddings.table("t"), 1 - kept)
    assert_same(step(state, pe.Batch({"f": torch.tensor([0])}))[1][1], kept)


@pytest.mark.parametrize("compiled", [lambda layer: torch.compile(layer, backend="eager"), lambda x: x.compile() or x])
def test_a_submodule_that_torch_has_compiled_runs_on_the_state(compiled):
    module = Net()
    want = step_of(pe.convert.functional(module))(pe.convert.split(module, pe.sgd(0.1))[0], IDS)[0]
    module.top = compiled(module.top)
    state, apply = pe.convert.split(module, pe.sgd(0.1))
    assert_same(*(list(each.dense.params.values()) for each in (step_of(apply)(state, IDS)[0], want)))


class CompiledForward(Net):
    forward = torch.compile(Net.forward, backend="aot_eager")


def with_compiled(part):
    compiled = functools.partial(torch.compile, backend="aot_eager")
    body = {"a helper": compiled(lambda _, rows: rows.sin()), "pe.jit": lambda _, rows: pe.jit(torch.sin)(rows)}
    module = (CompiledForward if part == "forward" else Net)(body.get(part, lambda _, rows: rows.sin()))
    state, apply = pe.convert.split(module, pe.sgd(0.1, weight_decay=1))

    def loss_fn(state, ids):
        return apply(state, ids) + pe.lookup(state, {"rows": ids})["rows"].sum()

    step = step_of(compiled(loss_fn) if part == "the loss" else loss_fn)
    return pe.fit(step, state, [IDS] * 3, progress=False).state


@pytest.mark.parametrize("part", ["a helper", "pe.jit", "forward", "the loss"])
def test_a_part_of_an_eager_loss_may_be_compiled(part):
    assert_same(with_compiled(part), with_compiled(None), 1e-6)


def test_a_loss_of_shape_one_is_taken():
    state, apply = pe.convert.split(Net(), pe.sgd(0.1))
    assert_same(step_of(lambda state, ids: apply(state, ids).view(1))(state, IDS), step_of(apply)(state, IDS))


def test_a_stored_table_has_a_gradient_in_a_loss():
    emb = one_table([1, 2])
    _, grads = pe.value_and_grad(lambda emb: emb.stored("t")[1].sum())(emb)
    assert_close(pe.apply_gradients(emb, grads).table("t"), [[1], [1]])


@pytest.mark.parametrize(
    "part", [lambda x: x, lambda x: x.embeddings, lambda x: x.dense], ids=["all", "tables", "dense"]
)
def test_a_loss_cannot_average_its_state(part):
    state = pe.TrainState(one_table([1, 2]), pe.dense.init(torch.ones(()), pe.sgd()))
    with pytest.raises(ValueError, match="would get no gradient"):
        pe.value_and_grad(lambda state: pe.lerp(part(state), part(state), 0.5))(state)


def test_a_feature_of_columns_that_the_loss_does_not_use_is_not_touched():
    emb = pe.init({"t": pe.Table(4, 2)}, {"a": pe.Feature("t"), "b": pe.Feature("t")}, pe.sgd(0.1, weight_decay=1))
    matrix = torch.tensor([[0, 1]])

    def stepped(ids):
        return pe.apply_gradients(emb, pe.value_and_grad(lambda emb: pe.lookup(emb, ids)["a"].sum())(emb)[1])

    assert_same(stepped(pe.Columns(["a", "b"], matrix)), stepped({"a": matrix[:, 0], "b": matrix[:, 1]}))


@pytest.mark.parametrize("way", WAYS)
@exhaustive_when(lambda case: case.way == "jit")
def test_a_loaders_batch_is_one_batch_and_micro_batches_are_several(way):
    state, apply = pe.convert.split(Net(), pe.sgd(0.1))
    step = step_of(lambda state, batch: apply(state, batch[0]) * apply(state, batch[1]))
    (batch,) = DataLoader(TensorDataset(IDS, IDS + 1), batch_size=3)
    want = step(state, tuple(batch))
    assert_same(WAYS[way](step)(state, batch), want, 1e-6)
    assert_same(WAYS[way](step)(state, pickle.loads(pickle.dumps(pe.MicroBatches([batch, batch])))), want, 1e-6)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([(IDS,), (IDS,)], "MicroBatches"),
        ([{"a": IDS}], "MicroBatches"),
        ([], "at least one"),
        (pe.MicroBatches([]), "at least"),
    ],
)
def test_a_list_that_could_be_either_is_refused(batch, message):
    state, apply = pe.convert.split(Net(), pe.sgd())
    with pytest.raises((TypeError, ValueError), match=message):
        step_of(apply)(state, batch)


def test_tune_says_how_to_evaluate_a_module_with_dropout():
    state, apply = pe.convert.split(Net(lambda net, rows: F.dropout(rows, training=net.training)), pe.sgd())
    with pytest.raises(ValueError, match=r"dropout.*module\.eval\(\)"):
        pe.tune(
            step_of(apply), pe.sweep(state, lr=[1, 2]), [IDS], evaluate=lambda x: apply(x, IDS), every=1, progress=False
        )


@pytest.mark.exhaustive
def test_and_that_way_works():
    state, apply = pe.convert.split(Net(lambda net, rows: F.dropout(rows, training=net.training)), pe.sgd())
    evaluate = functools.partial(apply, ids=IDS, method=lambda net, ids: net.eval()(ids))
    tuning = pe.tune(
        step_of(apply), pe.sweep(state, lr=[0, 0.01]), [IDS] * 9, evaluate=evaluate, every=9, progress=False
    )
    assert tuning.point == {"lr": 0.01}


def test_threads_call_train_and_merge_one_module_at_once():
    module, loss_fn, (batch, *_), _ = random_case(0, is_eager=True, first="MethodHook")
    state, apply = pe.convert.split(module, pe.sgd(0.1))
    step, before = step_of(lambda state, batch: loss_fn(functools.partial(apply, state), batch)), fingerprint(module)
    jobs = [
        lambda: step(state, batch)[1],
        lambda: apply(state, batch[0]),
        lambda: pe.convert.merge(module, state).state_dict(),
    ]
    want, got = [[job()] * 30 for job in jobs], [[] for _ in jobs]
    threads = [
        threading.Thread(target=lambda job=job, into=into: into.extend(job() for _ in range(30)))
        for job, into in zip(jobs, got, strict=True)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert_same(got, want)
    assert fingerprint(module) == before


@pytest.mark.parametrize("every", [23, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("call", ["apply", "a step"])
def test_ctrl_c_at_any_line_leaves_the_module_the_state_and_torchs_modes(call, every):
    module = Net(lambda net, rows: F.dropout(rows, 0.0) + net.rows.weight[IDS] * net.rows.weight.cos().mean())
    state, apply = pe.convert.split(module, pe.sgd(0.1))
    run = functools.partial({"apply": apply, "a step": step_of(apply)}[call], state, IDS)
    want, before, line = copied(run()), (fingerprint(module), modes()), 1
    while interrupted_at(line, run):
        assert (fingerprint(module), modes(), torch._C._is_torch_function_all_disabled()) == (*before, False), line
        line += every
    assert line > 100
    assert_same(run(), want)


@pytest.mark.parametrize("first", ["TiedHead", "Closure", "Holder", "Checkpointed", "Listed", "OwnFunction"])
def test_no_call_leaves_a_view_that_would_make_the_next_step_copy(first):
    module, loss_fn, batches, _ = random_case(1, is_eager=True, first=first)
    state, apply = pe.convert.split(module, pe.sgd(0.1))
    step, place = (
        step_of(lambda state, batch: loss_fn(functools.partial(apply, state), batch)),
        address(state.embeddings),
    )
    for batch in batches:
        apply(state, batch[0])
        with pytest.raises(IndexError) as kept:
            apply(state, batch[0] + 99)
        state, _ = step(state, batch)
        del kept
    assert address(state.embeddings) == place
