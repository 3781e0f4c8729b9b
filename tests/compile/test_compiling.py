"""`pe.jit` and plain `torch.compile`: the same results as eager code, few graphs, and no needless copy."""

import dataclasses
import gc
import signal
import sys
import types
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.func import vmap

import pure_embed as pe
from conftest import exhaustive_when
from helpers import (
    MODES,
    address,
    assert_close,
    assert_same,
    copied,
    descend,
    graph_count,
    jagged,
    one_table,
    random_bags,
    run_python,
)
from pure_embed._compile.graph_cache import Graphs, can_enter_directly

COMPILED = ["compile", "jit"]


def fresh(device="cpu", features="f"):
    return pe.init(
        {"t": pe.Table(50, 5)}, dict.fromkeys(features, pe.Feature("t")), pe.rowwise_adagrad(0.1), device=device
    )


def loss_fn(params, rows, target):
    return (rows["f"] @ params["w"] - target).square().mean()


def train_state(device="cpu"):
    return pe.TrainState(fresh(device), pe.dense.init({"w": torch.ones(5, device=device)}, pe.adam(0.1)))


@pytest.mark.parametrize("mode", COMPILED)
def test_a_whole_step_equals_the_eager_one_and_copies_nothing(real_device, mode):
    state, model, eager = train_state(real_device), train_state(real_device), pe.make_step(loss_fn)
    step, start = MODES[mode](eager), address(state.embeddings)
    for _ in range(4):
        batch = pe.Batch({"f": random_bags(50, 3, weighted=True, device=real_device)}, torch.rand(3).to(real_device))
        (state, loss), (model, want) = step(state, batch), eager(model, batch)
        assert_close(loss, want)
        assert address(state.embeddings) == start
    assert_same(state, model, 1e-5)


@pytest.mark.parametrize("mode", COMPILED)
@exhaustive_when(lambda case: case.mode == "compile")
def test_a_new_rate_never_recompiles(real_device, mode):
    state, step = train_state(real_device), MODES[mode](pe.make_step(loss_fn))
    batch = pe.Batch({"f": torch.tensor([1, 2, 3], device=real_device)}, torch.ones(3, device=real_device))
    state, before = step(state, batch)[0], graph_count()
    for lr in (0.5, 1, torch.tensor(0.25), torch.tensor([0.125], dtype=torch.float64, device=real_device), 0.0):
        old = pe.TrainState(pe.with_hyper(state.embeddings, lr=lr), pe.with_hyper(state.dense, lr=lr))
        state, _ = step(old, batch)
        assert_same(state, pe.make_step(loss_fn)(copied(old), batch)[0], 1e-5)
    assert graph_count() == before


def test_a_rate_passed_into_the_step_settles():
    step, ids = pe.jit(lambda emb, lr, ids: descend(pe.with_hyper(emb, lr=lr), ids)), {"f": torch.tensor([0])}
    before = graph_count()
    for lr in (0.5, 0.25, 0.125, 0.3, 0.7):
        assert_close(step(one_table([1]), lr, ids).table("t"), [[1 - lr]])
    assert graph_count() - before <= 2


def test_varying_numbers_of_ids_settle(real_device):
    emb, step, before = fresh(real_device, "abcdef"), pe.jit(descend), graph_count()
    for _ in range(60):
        ids = {name: random_bags(50, 2, 1, weighted=name < "c", device=real_device) for name in "abcdef"}
        want, emb = descend(copied(emb), ids), step(emb, ids)
        assert_same(emb, want)
    assert graph_count() - before <= 3


@pytest.mark.parametrize("weights", [0, 2, 4])
def test_a_graph_for_any_number_of_ids_still_counts_their_weights(weights):
    emb, step = fresh(), pe.jit(descend)
    step(emb, {"f": jagged([1, 2], [0, 2], [1.0, 2.0])})
    with pytest.raises(ValueError, match=f"'f' has 3 ids, but weights of shape .{weights}"):
        step(emb, {"f": pe.Jagged(torch.arange(3), torch.tensor([0, 3]), torch.ones(weights))})


def test_varying_batch_sizes_settle():
    emb, step, before = fresh(features="abc"), pe.jit(descend), graph_count()
    for size in (5, 7, 1, 0, 9, 2, 30, 1, 4):
        ids = {name: torch.randint(50, (size,)) for name in "abc"}
        want, emb = descend(copied(emb), ids), step(emb, ids)
        assert_same(emb, want)
    assert graph_count() - before <= 4


def test_any_number_of_jitted_steps_live_together():
    def scaled(repeats):
        return lambda emb, ids: [pe.lookup(emb, ids)["f"] for _ in range(repeats)]

    assert [len(pe.jit(scaled(n))(one_table([1]), {"f": torch.tensor([0])})) for n in range(1, 12)] == [*range(1, 12)]


def test_one_jitted_step_serves_many_kinds_of_state():
    step = pe.jit(descend)
    for rows in range(1, 12):
        assert step(one_table([1.0] * rows), {"f": torch.tensor([0])}).table("t").sum() == rows - 1


def two_steps(emb, ids):
    return descend(descend(emb, ids), ids)


def look_back(emb, ids):
    later = descend(emb, ids)
    return later, pe.lookup(emb, ids), pe.lookup(later, ids)


def branch(emb, ids):
    return descend(emb, ids), descend(pe.with_hyper(emb, lr=0.5), ids)


def branch_and_read(emb, ids):
    first = descend(descend(emb, ids), ids)
    return descend(pe.with_hyper(emb, lr=0.5), ids), first.table("t") * 2


def read_before(emb, ids):
    return descend(emb, ids), emb.table("t").sum(0)


def read_after(emb, ids):
    later = descend(emb, ids)
    return later, later.table("t") * 2, descend(later, ids)


def return_both(emb, ids):
    later = descend(emb, ids)
    return emb, later, descend(later, ids), emb.table("t")


def drop_the_result(emb, ids):
    return pe.lookup(descend(emb, ids), ids)["f"] * 2, torch.ones(50, 5, device=emb.device) * ids["f"].sum()


def computed_table(emb, ids):
    return descend(pe.with_weights(emb, {"t": emb.table("t") * 2}), ids)


def under_cond(emb, ids):
    def branch(scale):
        return lambda: descend(pe.with_hyper(emb, lr=scale), ids)._buffers[0]

    return torch.cond(ids["f"].sum() > 0, branch(1), branch(2)) + emb.table("t")


def change_the_ids(emb, ids):
    ids["f"] = ids["f"] + 1
    return descend(emb, ids)


@pytest.mark.parametrize("mode", COMPILED)
@pytest.mark.parametrize(
    "program",
    [
        two_steps,
        look_back,
        branch,
        branch_and_read,
        read_before,
        read_after,
        return_both,
        drop_the_result,
        computed_table,
        under_cond,
        change_the_ids,
    ],
)
@exhaustive_when(lambda case: case.mode == "compile")
def test_any_use_of_states_in_one_graph(real_device, program, mode):
    emb, ids = fresh(real_device), torch.tensor([1, 2, 2], device=real_device)
    assert_same(MODES[mode](program)(emb, {"f": ids}), program(fresh(real_device), {"f": ids}), 1e-6)
    assert_same(emb, fresh(real_device))


@pytest.mark.parametrize("mode", COMPILED)
@pytest.mark.parametrize(
    "program", [two_steps, lambda emb, ids: look_back(emb, ids)[0]], ids=["two steps", "look back"]
)
def test_several_calls_in_one_graph_copy_nothing(program, mode):
    emb = fresh()
    start = address(emb)
    assert address(MODES[mode](program)(emb, {"f": torch.tensor([1, 2])})) == start


@pytest.mark.parametrize("mode", COMPILED)
@exhaustive_when(lambda case: case.mode == "compile")
def test_compiling_does_not_keep_the_first_state_alive(mode):
    stacked, step = pe.stack([fresh(), fresh()]), MODES[mode](vmap(descend, in_dims=(0, None)))
    first = weakref.ref(stacked._buffers[0])
    gc.disable()
    try:
        stacked = step(stacked, {"f": torch.tensor([1, 2])})
        assert first() is None
    finally:
        gc.enable()


def test_two_related_states_as_arguments():
    old, ids = fresh(), {"f": torch.tensor([1, 2])}
    new = descend(old, ids)
    both = pe.jit(lambda a, b, ids: (descend(a, ids), b.table("t") * 1))
    for first, second in ((old, new), (new, old), (new, new)):
        want = descend(copied(first), ids), second.table("t").clone()
        assert_same(both(first, second, ids), want)


def test_a_state_in_a_users_own_dataclass_is_brought_back():
    @dataclasses.dataclass
    class Model:
        emb: pe.Embeddings

    old, ids, step = fresh(), {"f": torch.tensor([1, 2])}, pe.jit(lambda model, ids: descend(model.emb, ids))
    start = address(old)
    assert [address(step(Model(old), ids=ids)) for _ in range(2)] == [start] * 2


@pytest.mark.parametrize("mode", COMPILED)
@exhaustive_when(lambda case: case.mode == "compile")
def test_packed_ids_pass_through_a_compiled_vmap(mode):
    stacked = pe.stack([fresh(), pe.with_hyper(fresh(), lr=0.5)])
    step = MODES[mode](vmap(descend, in_dims=(0, None)))
    for count in (2, 3, 4):
        ids = pe.pack(fresh(), {"f": jagged([*range(count)], [0, 1, count])})
        assert_same(pe.unstack(step(stacked, ids))[0], descend(fresh(), ids))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_compiler_back_ends_give_the_same_result(backend):
    ids = {"f": torch.tensor([1, 2])}
    assert_same(
        torch.compile(lambda e, i: descend(e, i), backend=backend, fullgraph=True)(fresh(), ids), descend(fresh(), ids)
    )


def test_a_graph_is_entered_directly_only_while_its_guards_hold(monkeypatch):
    module = types.ModuleType("pure_embed_experiment")  # a user's, for all its name
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("KEY = 'a'\ndef pick(x): return x[KEY], torch.compiler.is_compiling()", vars(module))
    module.torch, x = torch, {"a": torch.zeros(1), "b": torch.ones(1)}
    step = pe.jit(module.pick)
    assert step(x) == (0, True)
    assert can_enter_directly()
    with monkeypatch.context() as patch:
        patch.delattr(Graphs, "compile_and_run")
        assert step(x) == (0, True)
    module.KEY = "b"
    assert step(x) == (1, True)
    with torch.compiler.set_stance("force_eager"):
        assert step(x) == (1, False)


@pytest.fixture
def probing_again():
    can_enter_directly.cache_clear()
    yield
    can_enter_directly.cache_clear()


def ignoring_guards(find):
    return lambda graphs, args, kwargs: find(graphs, (torch.ones(1),), {"sign": "+"})


@pytest.mark.parametrize("broken", [lambda _: None, ignoring_guards], ids=["raises", "finds the wrong graph"])
def test_a_torch_whose_insides_differ_gets_plain_compile(probing_again, monkeypatch, broken):
    with monkeypatch.context() as patch:
        patch.setattr(Graphs, "find", broken(Graphs.find))
        can_enter_directly()
    emb, step, ids = fresh(), pe.jit(descend), {"f": torch.tensor([1, 2])}
    start, later = address(emb), step(step(emb, ids), ids)
    assert (can_enter_directly(), address(later)) == (False, start)
    assert_same(later, two_steps(fresh(), ids))
    assert_same(pe.scan(lambda emb, ids: (descend(emb, ids), None), fresh(), [ids] * 2)[0], later)


def test_a_graph_for_an_object_that_has_died_is_not_entered():
    step, ids = (
        pe.jit(lambda kind, emb, ids: pe.lookup(emb, ids)[kind.feature]),
        {"f": torch.tensor([0]), "g": torch.tensor([1])},
    )
    emb = fresh(features="fg")
    for feature in "fgf":
        assert_same(step(type("Kind", (), {"feature": feature}), emb, ids), pe.lookup(emb, ids)[feature])
        gc.collect()


def test_a_jitted_function_may_return_an_argument_detached():
    both = pe.jit(lambda x: (x.detach(), x + 1))
    assert [[each.item() for each in both(torch.tensor(float(n)))] for n in range(3)] == [[0, 1], [1, 2], [2, 3]]


def test_jit_inside_jit():
    inner, ids = pe.jit(descend), {"f": torch.tensor([1, 2])}
    assert_same(pe.jit(lambda emb, ids: inner(inner(emb, ids), ids))(fresh(), ids), two_steps(fresh(), ids))


PROGRAM = """
import sys, torch, pure_embed as pe
from helpers import *
emb = pe.init({sys.argv[1]: pe.Table(2, 1)}, {"f": pe.Feature(sys.argv[1])}, pe.sgd())
start = address(emb)
compile = MODES.get(sys.argv[2], lambda f: pe.jit(f, backend="inductor"))
later = compile(descend)(emb, {"f": torch.tensor([0])})
print(address(later) == start, torch._dynamo.utils.counters[sys.argv[3]][sys.argv[4]])
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "way", [("compile", "inductor", "fxgraph_cache_hit"), ("inductor", "aot_autograd", "autograd_cache_hit")], ids=str
)
def test_a_graph_from_inductors_disk_cache_copies_nothing(way):
    unseen_name = uuid.uuid4()
    runs = [run_python("-c", PROGRAM, unseen_name, *way) for _ in range(2)]
    assert [run.stdout for run in runs] == ["True 0\n", "True 1\n"], runs


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer")
@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_no_guard_swallows_what_a_signal_raises(interrupt):
    add, handled = pe.jit(lambda x, y: x + y), []

    def handler(*_):
        handled.append(True)
        raise interrupt

    def add_until_interrupted(seconds, x, y):
        handled.clear()
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while not handled:
            add(x, y)

    for size in (2, 3):  # guards on sizes that vary are written in Python
        add(torch.ones(size), torch.ones(size))
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        for number in range(300):
            with pytest.raises(interrupt):
                add_until_interrupted(2e-4 + number * 1e-6, torch.ones(5), torch.ones(5))
    finally:
        signal.signal(signal.SIGALRM, previous)


def in_another_thread_while(trace, work):
    """Returns the result of `work`, which runs while `trace` has stopped inside a function that it traces."""
    results = []

    @torch.compiler.assume_constant_result
    def stop():
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(work))
        return 1

    class Model(torch.nn.Module):
        def forward(self, x):
            return x + stop()

    trace(Model(), (torch.ones(2),))
    return results[0].result()


TRACERS = {
    "jit": lambda model, inputs: pe.jit(model)(*inputs),
    "export": torch.export.export,
    "strict export": lambda model, inputs: torch.export.export(model, inputs, strict=True),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_eager_calls_do_not_notice_that_another_thread_compiles(tracer):
    def grow_and_edit():
        emb = pe.init({"t": pe.Table(1, 2, keyed=True)}, {"f": pe.Feature("t")}, pe.sgd(1.0))
        emb = pe.with_rows(emb, "t", torch.tensor([7]), torch.ones(1, 2))
        emb = pe.update(emb, {"f": torch.tensor([7, 8])}, {"f": torch.ones(2, 2)})
        return emb.keys("t").tolist(), emb.table("t")[0].tolist()

    assert in_another_thread_while(TRACERS[tracer], grow_and_edit) == ([7, 8], [0, 0])
