"""The `torch.library` operators, and the memory safety of the kernels behind them."""

import json

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import pure_embed as pe
from conftest import exhaustive_when
from helpers import POOLINGS, assert_same, descend, keyed, leaves, optimizer, random_bags, random_like, tree_map
from pure_embed._history import update_buffers
from pure_embed._optim.trace_rules import programs
from pure_embed_kernels.call import undo_log
from pure_embed_kernels.cpu import update as cpu_update
from pure_embed_kernels.memory import allocation
from pure_embed_kernels.operators import call_sites, dense

FAR = 2.0**30


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls[operator.name()] = args
        return operator(*args, **(kwargs or {}))


def state_and_ids(device, label="rowwise-global", dtype=torch.float32, dim=5):
    features = {str(pooling): pe.Feature("t", pooling=pooling) for pooling in POOLINGS}
    emb = pe.init({"t": pe.Table(9, dim, dtype=dtype, bad_ids="skip")}, features, optimizer(label), device=device)
    return emb, {name: random_bags(9, 3, weighted=name != "max", device=device, spare=1) for name in features}


def recorded(device, stacked):
    emb, ids = state_and_ids(device)
    grads = random_like(pe.lookup(emb, ids))
    one_key = {"f": torch.tensor([-5], device=device)}

    def program(lr):
        state = pe.with_hyper(emb, lr=lr)
        pe.lookup(state, ids)
        pe.retrieval.top_k(state, "t", torch.ones(3, 5, device=device), 2, exclude=ids["sum"])
        pe.sparse.norm(state, pe.sparse.gradient(state, ids, grads))
        return pe.update(state, ids, grads, where=lr.to(device) > 0).step

    def dense_program(lr):
        rule = programs(pe.sgd()._algorithm).rule
        layout = dense.DenseLayout(rule, "float32", 1, [], hyper_count=2, leaves=[0, 1], rows=[2, 3], noise_key=0)
        tensors = [torch.ones(5, 1), lr.expand(2), torch.zeros(1), torch.tensor(0), torch.ones(2), torch.ones(3)]
        return dense.step(json.dumps(layout), tensors, lr > 0.1)

    with Recorder() as recorder:
        torch.func.vmap(dense_program)(torch.tensor([0.1, 0.2])) if stacked else dense_program(torch.tensor(0.2))
        torch.func.vmap(program)(torch.tensor([0.1, 0.2])) if stacked else program(torch.tensor(0.1))
    calls = recorder.calls
    layout, buffers, operands = calls["pure_embed::update"][:3]
    calls["pure_embed::scheduled_update"] = (*calls["pure_embed::update"], [1, 1, 1])
    calls["pure_embed::scheduled_pack"] = ([1, 2], [operands[1], operands[1].flatten()[:4].view(2, 2)])
    calls["pure_embed::locate"] = (layout, operands[1])
    calls["pure_embed::locate_on_cpu"] = (layout, operands[1].cpu(), operands[2].cpu())
    calls["pure_embed::gather"] = (buffers[0], torch.tensor([2, -1, 8], device=device))
    calls["pure_embed::leaders"] = (torch.tensor([2, -1, 2], device=device).expand((2, 3) if stacked else (3,)),)
    keys = keyed(4, device=device, when_full="evict")
    with Recorder() as recorder:
        learn = torch.func.grad(lambda lr: pe.lookup(descend(pe.with_hyper(keys, lr=lr), one_key), one_key)["f"].sum())
        torch.func.vmap(learn)(torch.tensor([0.1, 0.2])) if stacked else learn(torch.tensor(0.1))
    calls |= {name: recorder.calls[name] for name in ("pure_embed::admit_keys", "pure_embed::find_keys")}
    calls["pure_embed::sum_over_ranks"] = ([buffers[0], operands[1]], dist.group.WORLD.group_name)
    step = torch.zeros((), dtype=torch.int64, device=device)
    calls["pure_embed::first_checksum"] = ([buffers[0]], [operands[0]], step)
    calls["pure_embed::require"] = (buffers[0], torch.ones(1, dtype=torch.bool, device=device), ["It must hold."])
    calls["pure_embed::checked_chances"] = (torch.ones(2, 3, device=device),)
    return calls


@pytest.fixture
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


OPERATORS = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("pure_embed::"))


@pytest.mark.parametrize("stacked", [False, True], ids=["solo", "stacked"])
@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(one_rank, real_device, name, stacked):
    results = torch.library.opcheck(
        getattr(torch.ops.pure_embed, name.split("::")[1]).default, recorded(real_device, stacked)[name]
    )
    assert set(results.values()) == {"SUCCESS"}
    assert len(results) == 4


@pytest.mark.parametrize("dim", [1, 5, 16, 133])
@pytest.mark.parametrize(("label", "dtype"), [("rowwise", torch.float32), ("partial-adam", torch.bfloat16)], ids=str)
@exhaustive_when(lambda case: case.dtype == torch.bfloat16 and case.dim in (1, 133))
def test_kernels_write_nothing_outside_their_buffers(kernel_device, monkeypatch, label, dtype, dim):
    guarded = []

    def with_guards(shape, dtype, device):
        count = torch.Size(shape).numel()
        block = torch.full((count + 2048,), 77, dtype=dtype, device=device)
        guarded.append(torch.as_strided(block, (2, 1024), (count + 1024, 1)))
        return block[1024 : 1024 + count].view(shape)

    def scratch(size, device=allocation.CPU):
        return with_guards([size], torch.uint8, device)

    class GuardedHistory(undo_log.History):
        allocate = staticmethod(scratch)

        def add(self, log):
            pass

    emb, ids = state_and_ids(kernel_device, label, dtype, dim)
    ids["sum"] = torch.tensor([[0, 8], [-1, 9]], device=kernel_device)
    grads = random_like(pe.lookup(emb, ids))
    want = pe.update(emb, ids, grads)
    emb.table("t")

    def update(layout, buffers, operands, counters, grads, where, site=None):
        layout.updates = []
        step = call_sites.prepare_step(layout, buffers, operands, counters, grads, where)
        buffers = [with_guards(each.shape, each.dtype, each.device).copy_(each) for each in buffers]
        (writer,) = step.updates
        writer.write(buffers, GuardedHistory())
        return [*buffers, step.counters]

    monkeypatch.setattr(cpu_update, "scratch_allocator", lambda size: lambda: scratch(size))
    monkeypatch.setattr(update_buffers, "update", update)
    assert_same(pe.update(tree_map(torch.clone, emb), ids, grads), want)
    assert len(guarded) >= 3
    assert all((guards == 77).all() for guards in guarded)


@pytest.mark.parametrize("value", [-(2**63), -1, 0, 7, 40, 2**31, 2**62])
def test_packed_ids_that_were_tampered_with_raise_or_stay_in_bounds(real_device, value):
    small, ids = state_and_ids(real_device)
    tables = {"before": pe.Table(64, 5), "t": small.tables["t"], "after": pe.Table(64, 5)}
    weights = dict.fromkeys(("before", "after"), torch.full((64, 5), FAR))
    emb = pe.init(tables, small.features, pe.sgd(0.1), weights=weights, device=real_device)
    packed, before = pe.pack(emb, ids), tree_map(torch.clone, emb)
    grads = random_like(pe.lookup(emb, packed))
    positions = range(len(leaves(packed)[0]))
    outcomes = [outcome_of_a_step(emb, with_number(packed, position, value), grads) for position in positions]
    assert "refused" in outcomes
    assert set(outcomes) <= {"refused", "only its own rows"}
    assert_same(emb, before)


def with_number(packed, position, value):
    changed = tree_map(torch.clone, packed)
    leaves(changed)[0][position] = value
    return changed


def outcome_of_a_step(emb, ids, grads):
    """The table lies between two others, whose rows would show in a lookup and change in an update."""
    try:
        rows = torch.cat(list(pe.lookup(emb, ids).values()))
        later = pe.update(emb, ids, grads)
        pe.check(later)
    except (ValueError, IndexError) as error:
        return "refused" if "pack" in str(error) or "Feature" in str(error) else str(error)
    neighbours = torch.cat([later.table("before"), later.table("after")])
    has_strayed = (rows > 1e4).any() or (neighbours != FAR).any()
    return "strayed" if has_strayed else "only its own rows"


@pytest.mark.parametrize("change", [lambda x: x[:1], lambda x: x.to(torch.int8), lambda x: x.unsqueeze(-1)])
@pytest.mark.parametrize("leaf", range(5))
def test_a_leaf_of_the_wrong_form_is_refused(kernel_device, leaf, change):
    emb, ids = state_and_ids(kernel_device)
    grads, victim = random_like(pe.lookup(emb, ids)), leaves(emb)[leaf]
    wrong = tree_map(lambda x: change(x.T if x.shape[0] == 1 else x) if x is victim else x, emb)
    with pytest.raises(ValueError, match=r"Table 't' got|stack of states"):
        pe.update(wrong, ids, grads)
