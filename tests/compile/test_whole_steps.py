"""Steps, and stretches of a scan, that are one call of machine code. The oracle is the same graph run from Python."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.func import vmap

import pure_embed as pe
from helpers import assert_same, copied, optimizer, tree_map
from interrupting import in_another_thread, interrupted_at
from pure_embed._compile import cpu_backend
from pure_embed._compile.cpu_backend import PlannedGraph
from pure_embed._scan import native_loop

ROWS, STEPS = 3000, 24


def loss_fn(params, rows, target):
    guess = (rows["user"] * rows["item"][:, :6]).sum(-1) + rows["item"][:, 7] + rows["other"][:, 0]
    return F.binary_cross_entropy_with_logits(guess if params is None else params * guess, target)


def averaging(params, rows, target, extra):
    loss = loss_fn(params, rows, target)
    return pe.with_extra(loss, {"mean": 0.9 * extra["mean"] + 0.1 * loss.detach(), "fixed": extra["fixed"]})


def new_state(dense=None, extra=None, rule="rowwise", **options):
    tables = {"user": pe.Table(ROWS, 6, **options), "item": pe.Table(ROWS, 20, **options)}
    features = {"user": pe.Feature("user"), "item": pe.Feature("item", pooling="mean"), "other": pe.Feature("item")}
    return pe.TrainState(pe.init(tables, features, optimizer(rule)), dense, extra)


def new_batches(size=16, steps=STEPS):
    """Half of the items are one hot row."""
    users, items = torch.randint(ROWS, (2, steps, size, 2))
    ids = {"user": users, "item": items * (items % 2), "other": users[..., 0].clone()}
    return pe.Batch(ids, torch.rand(steps, size).round())


PLAIN = pe.make_step(loss_fn)
MODELS = {
    "plain": lambda: (PLAIN, new_state()),
    "half precision": lambda: (PLAIN, new_state(dtype=torch.bfloat16)),
    "global decay, tracked": lambda: (PLAIN, new_state(rule="rowwise-global", track=True)),
    "padding": lambda: (PLAIN, new_state(padding_id=0)),
    "dense": lambda: (PLAIN, new_state(pe.dense.init(torch.tensor(2.0), pe.adam()))),
    "extra": lambda: (pe.make_step(averaging), new_state(extra={"mean": torch.tensor(0.0), "fixed": torch.ones(2)})),
    "skipping": lambda: (pe.make_step(loss_fn, skip_nonfinite=True), new_state()),
    "a sweep": lambda: (vmap(PLAIN, in_dims=(0, None)), pe.sweep(new_state(), lr=[0.1, 0.3, 1.0]).state),
}


def looped(step, state, batches):
    losses = []
    for batch in pe.unstack(batches):
        state, loss = step(state, batch)
        losses.append(loss)
    return state, torch.stack(losses)


def from_python(step, state, batches):
    with mock.patch.object(PlannedGraph, "plan_for", return_value=None):
        return looped(step, copied(state), batches)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", MODELS)
def test_steps_and_scans_have_the_bits_of_the_graph_and_leave_their_start_valid(name):
    (step, start), batches = MODELS[name](), new_batches()
    compiled, before = pe.jit(step), copied(start)
    want = from_python(compiled, start, batches)
    with mock.patch.object(cpu_backend, "_prepare", wraps=cpu_backend._prepare) as single_steps:
        assert_same(looped(compiled, start, batches), want)
        assert single_steps.call_count == STEPS
        single_steps.reset_mock()
    with mock.patch.object(PlannedGraph, "plan_for", autospec=True, side_effect=PlannedGraph.plan_for) as calls:
        assert_same(pe.scan(step, start, batches), want)
        assert calls.call_count <= 6
        calls.reset_mock()
    assert_same(start, before)
    assert_same(want[1], looped(step, before, batches)[1], 1e-3)


def test_a_skipped_step_in_a_stretch_changes_nothing():
    (step, start), batches = MODELS["skipping"](), new_batches()
    batches = pe.Batch(batches.ids, batches.inputs.index_fill(0, torch.tensor([9, 10, 23]), torch.nan))
    got = pe.scan(step, start, batches)
    assert int(got[0].step) == STEPS - 3
    assert_same(got, looped(step, start, batches), 1e-5)


@pytest.mark.parametrize("cut", [1, 6, 7])
def test_a_resumed_scan_has_the_same_bits(cut, tmp_path):
    (step, start), batches = MODELS["dense"](), new_batches()
    pe.save(pe.scan(step, start, tree_map(lambda x: x[:cut], batches))[0], tmp_path / "state")
    resumed, _ = pe.scan(step, pe.load(tmp_path / "state"), tree_map(lambda x: x[cut:], batches))
    assert_same(resumed, pe.scan(step, start, batches)[0])


def test_bits_do_not_depend_on_the_threads(threads):
    start, batches = new_state(), new_batches(size=9000, steps=6)
    threads(1)
    want = pe.scan(PLAIN, start, batches)
    for count in (2, 5):
        threads(count)
        assert_same(pe.scan(PLAIN, start, batches), want)
    assert_same(start, new_state())


@pytest.mark.parametrize("run", [pe.scan, lambda step, *given: looped(pe.jit(step), *given)], ids=["scan", "jit"])
@pytest.mark.parametrize(("feature", "bad"), [("user", ROWS), ("item", -1), ("other", 2**40)])
def test_a_bad_id_in_the_middle_raises_and_loses_nothing(run, feature, bad):
    start, batches = new_state(), new_batches()
    batches.ids[feature][15, 3] = bad
    with pytest.raises(IndexError, match=f"Feature '{feature}' has id {bad}"):
        run(PLAIN, start, batches)
    assert_same(start, new_state())


def test_skipped_bad_ids_are_counted_in_a_stretch():
    start, batches = new_state(bad_ids="skip"), new_batches()
    batches.ids["user"][8:, 3] = ROWS + 5
    assert_same(pe.scan(PLAIN, start, batches), looped(PLAIN, start, batches), 1e-5)


def test_ctrl_c_at_any_line_of_a_scan_loses_nothing(monkeypatch):
    monkeypatch.setattr(native_loop, "_IDS_PER_CALL", 500)
    start, batches = new_state(), new_batches()
    before, want = copied(start), copied(pe.scan(PLAIN, start, batches))
    pe.scan(PLAIN, start, batches)
    for line in itertools.count(1, 23):
        interrupt = interrupted_at(line, lambda: pe.scan(PLAIN, start, batches))
        assert_same(in_another_thread(lambda: pe.scan(PLAIN, start, batches)), want)
        assert_same(start, before)
        if interrupt is None:
            break
    assert line > 500


def test_more_sizes_than_there_are_plans():
    step, state, want = pe.jit(PLAIN), new_state(), new_state()
    for size in range(2, 5 + cpu_backend._MOST_PLANS):
        batches = new_batches(size, steps=5)
        state, _ = pe.scan(PLAIN, looped(step, state, batches)[0], batches)
        want, _ = looped(PLAIN, looped(PLAIN, want, batches)[0], batches)
    assert_same(state, want, 1e-4)


@pytest.mark.exhaustive
def test_inductor_can_be_chosen():
    start, batches = new_state(), new_batches()
    want = looped(PLAIN, start, batches)
    with mock.patch.object(cpu_backend, "compile_graph", side_effect=AssertionError):
        assert_same(pe.scan(PLAIN, start, batches, backend="inductor"), want, 1e-5)
        assert_same(looped(pe.jit(PLAIN, backend="inductor"), start, batches), want, 1e-5)


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="backend must be 'auto' or 'inductor', not 'eager'"):
        pe.jit(PLAIN, backend="eager")
