"""A step under an eager vmap copies no table, and every old stack stays valid."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.func import grad, vmap

import pure_embed as pe
from helpers import address, assert_close, assert_same, copied, descend, keyed, one_table, tree_map
from interrupting import interrupted_at, modes

RATES = torch.tensor([0.5, 0.25, 0.125])
TABLE = torch.arange(40.0).view(10, 4)
IDS = {"f": torch.tensor([1, 7])}


def stack(device="cpu"):
    return pe.stack([one_table(TABLE, pe.sgd(rate), device) for rate in RATES.tolist()])


def after(steps):
    """Each step of `descend` shrinks the rows of `IDS` by the member's rate."""
    tables = TABLE.repeat(3, 1, 1)
    tables[:, IDS["f"]] *= (1 - RATES.view(3, 1, 1)) ** steps
    return tables


def step(stacked, ids=IDS):
    return vmap(descend, (0, None))(stacked, tree_map(lambda each: each.to(stacked.device), ids))


def test_the_loop_copies_nothing_and_keeps_its_history(real_device):
    states = [stack(real_device)]
    start = address(states[0])
    for _ in range(4):
        states.append(step(states[-1]))
    assert address(states[-1]) == start
    assert_close(torch.stack([each.table("t").clone() for each in states]), torch.stack([*map(after, range(5))]))


@pytest.mark.parametrize(
    "function", [descend, lambda emb, ids: pe.update(emb, ids, {"f": TABLE[ids["f"]]})], ids=["lookup", "update"]
)
def test_one_stack_is_stepped_again_and_again_without_a_copy(function):
    first, many = stack(), vmap(function, (0, None))
    start, branches = address(first), []
    for _ in range(3):
        branches.append(many(first, IDS))
        assert address(branches[-1]) == start
    for state, steps in zip([first, *branches], [0, 1, 1, 1], strict=True):
        assert_close(state.table("t"), after(steps))


def test_a_whole_step_copies_nothing():
    train = vmap(pe.make_step(lambda _, rows, __: rows["f"].square().sum() / 2), (0, None))
    first = state = pe.stack([pe.TrainState(each) for each in pe.unstack(stack())])
    start = address(first.embeddings)
    for _ in range(3):
        state, _ = train(state, pe.Batch(IDS))
    assert address(state.embeddings) == start
    assert_close(state.embeddings.table("t"), after(3))
    assert_close(first.embeddings.table("t"), after(0))


USES = {
    "returned": lambda old: old._buffers[0],
    "table": lambda old: old.table("t"),
    "lookup": lambda old: pe.lookup(old, {"f": torch.arange(10)})["f"],
    "stepped": lambda old: descend(old, {"f": IDS["f"][:0]}).table("t"),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("depth", [1, 2])
def test_the_mapped_function_can_use_the_old_state_after_its_updates(use, depth):
    def function(old):
        new = descend(descend(old, IDS), IDS)
        return USES[use](old), new

    first = [stack(), pe.stack([stack(), stack()])][depth - 1]
    seen, new = [vmap(function), vmap(vmap(function))][depth - 1](first)
    for got, steps in ((seen, 0), (new.table("t"), 2), (first.table("t"), 0)):
        assert_close(got, after(steps).expand_as(got))


def test_nested_vmaps_copy_nothing():
    first = pe.stack([stack(), step(stack())])
    start = address(first)
    new = vmap(step)(vmap(step)(first))
    assert address(new) == start
    assert_close(new.table("t"), torch.stack([after(2), after(3)]))
    assert_close(first.table("t"), torch.stack([after(0), after(1)]))


HOLDS = {
    "a view": lambda emb, _: emb.table("t"),
    "a second wrapper": lambda _, again: again._buffers[0],
}


@pytest.mark.parametrize("hold", HOLDS)
def test_what_the_mapped_function_holds_does_not_change(hold):
    def function(emb, again):
        held = HOLDS[hold](emb, again)
        return descend(emb, IDS), held + 0

    first = stack()
    new, held = vmap(function)(first, first)
    assert_close(held, after(0))
    assert_close(new.table("t"), after(1))


def test_a_pending_backward_sees_the_old_tables():
    def loss(x, emb):
        total = (emb._buffers[0] * x).sum()
        descend(emb, IDS)
        return total

    assert_close(vmap(lambda emb: grad(lambda x: loss(x, emb))(torch.ones(4)))(stack()), after(0).sum(1))


def test_a_derivative_by_an_outer_level_is_taken_after_plain_steps():
    def total(scales):
        return vmap(lambda emb, scale: pe.update(emb, IDS, {"f": scale * torch.ones(2, 4)}).table("t").sum())(
            stack(), scales
        ).sum()

    for _ in range(2):
        grad(lambda x: x * total(torch.ones(3)))(torch.ones(()))
    assert_close(grad(total)(torch.ones(3)), -8 * RATES)


def test_members_may_lie_along_another_axis():
    first = tree_map(lambda leaf: leaf.movedim(0, 1).contiguous(), stack())
    before = copied(first)
    assert_close(vmap(descend, (1, None))(first, IDS).table("t"), after(1))
    assert_same(first, before)


@pytest.mark.parametrize("members", [1, 2])
def test_members_that_share_a_buffer_copy_it_and_warn(members):
    emb = one_table(torch.ones(1 << 20, 4))
    with pytest.warns(pe.PerformanceWarning, match="copied the buffer"):
        new = vmap(descend, (None, 0))(emb, {"f": torch.arange(members).view(-1, 1)})
    assert_close(new.table("t")[:, :2, 0], 1 - torch.eye(2)[:members])
    assert emb.table("t").eq(1).all()


@pytest.mark.parametrize("length", [0, 2])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("form", [lambda ids: ids, lambda ids: pe.Jagged(ids, torch.arange(len(ids) + 1))])
def test_members_may_have_ids_of_their_own(form, dtype, length):
    ids, state = torch.arange(3 * length).view(3, length), stack()
    start, want = address(state), after(0)
    for _ in range(3):
        state = vmap(lambda emb, own: descend(emb, {"f": form(own)}))(state, ids.to(dtype))
        want[torch.arange(3).view(3, 1), ids] *= 1 - RATES.view(3, 1, 1)
    assert address(state) == start
    assert_close(state.table("t"), want)


def test_a_step_in_inference_mode_copies_nothing_and_makes_ordinary_leaves():
    first = stack()
    start = address(first)
    with torch.inference_mode():
        new = step(step(first))
    assert (address(new), new._buffers[0].is_inference()) == (start, False)
    assert_close(first.table("t"), after(0))


def test_each_member_may_skip_its_update():
    first = stack()
    start = address(first)
    new = vmap(lambda emb, where: pe.update(emb, IDS, pe.lookup(emb, IDS), where=where))(first, RATES < 0.3)
    assert address(new) == start
    assert_close(new.table("t"), torch.cat([after(0)[:1], after(1)[1:]]))


KINDS = {
    "keyed": lambda seed, _: pe.with_hyper(keyed(16), lr=0.5 / seed),
    "on disk": lambda seed, folder: pe.init(
        {"t": pe.Table(10, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.5), seed=seed, place={"t": folder}
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_table_copy_nothing_and_keep_their_history(kind, tmp_path):
    solo = [KINDS[kind](seed, tmp_path) for seed in (1, 2)]
    first, other = pe.stack(solo), {"f": torch.tensor([7, 3])}
    start = address(first)
    new = step(step(first), other)
    assert address(new) == start
    assert_same(pe.unstack(new), [descend(descend(each, IDS), other) for each in solo])
    assert_same(pe.unstack(first), solo)


def test_the_mapped_function_can_go_on_after_an_error():
    def function(emb):
        with pytest.raises(IndexError):
            pe.update(emb, {"f": torch.tensor([10])}, {"f": torch.ones(1, 4)})
        return descend(emb, IDS)

    first = stack()
    start = address(first)
    new = vmap(function)(first)
    assert address(new) == start
    assert_close(new.table("t"), after(1))


def test_a_state_that_has_escaped_from_its_vmap_is_refused():
    escaped = []
    vmap(vmap(lambda emb: escaped.append(emb) or emb))(pe.stack([stack(), stack()]))
    with pytest.raises(RuntimeError):
        vmap(lambda _: descend(escaped[0], IDS))(torch.ones(2))


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("is_old", [False, True], ids=["newest", "old"])
def test_ctrl_c_at_any_line_leaves_the_mapped_state_whole(stride, is_old):
    interrupts = []

    def function(emb, line):
        before = modes()
        interrupts.append(interrupted_at(line, lambda: descend(emb, IDS)))
        assert modes() == before
        return emb.table("t") + 0

    for line in itertools.takewhile(lambda _: all(interrupts[-1:]), itertools.count(1, stride)):
        first = step(stack())
        newer = [step(first) for _ in range(is_old)]
        assert_close(vmap(function, (0, None))(first, line), after(1))
        assert_close(
            torch.stack([each.table("t").clone() for each in (first, *newer)]),
            torch.stack([after(1), after(2)][: 1 + is_old]),
        )
    assert len(interrupts) > 10


def test_two_threads_branch_from_one_stack():
    first, switch = stack(), sys.getswitchinterval()

    def walk(_):
        return all(torch.equal(step(step(first)).table("t"), after(2)) for _ in range(150))

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(walk, range(2))) == [True, True]
    finally:
        sys.setswitchinterval(switch)
    assert_close(first.table("t"), after(0))
