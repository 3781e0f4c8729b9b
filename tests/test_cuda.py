"""What is particular to the CUDA kernels. Only the tests marked `needs_gpu` need one."""

import dataclasses
import functools
import itertools
import json

import pytest
import torch

import pure_embed as pe
from conftest import exhaustive_when, needs_gpu
from helpers import (
    ROOT,
    assert_close,
    assert_same,
    descend,
    one_table,
    random_bags,
    run_python,
    tree_map,
)
from pure_embed._tables.plan import plan_for_entries
from pure_embed_kernels import back_ends
from pure_embed_kernels.call.operands import Operands

triton = pytest.importorskip("triton")
ON_GPU = [pytest.param(torch.device("cuda", 0), marks=needs_gpu)]
KERNELS = {"_prelude_kernel", "_pool_kernel", "_keys_kernel", "_offsets_kernel", "_hot_blocks_kernel", "_apply_kernel"}
ROW_LOADS = {
    *(("_pool_kernel", "pointers"), ("_apply_kernel", "pointers")),
    *(("_hot_blocks_kernel", "grads_ptr"), ("_apply_kernel", "grads_ptr")),
}


@functools.cache
def compiled_for(architecture):
    run = run_python(ROOT / "tests" / "compile_for_gpu.py", architecture, TRITON_INTERPRET="")
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


@pytest.mark.parametrize("architecture", [80, 90])
@exhaustive_when(lambda case: case.architecture == 80)
def test_kernels_compile_with_wide_loads_no_spills_and_no_atomic_sums(architecture):
    facts = compiled_for(architecture)
    assert {each["kernel"] for each in facts} == KERNELS
    assert [each for each in facts if each["spilled"] or each["float_atomics"]] == []
    wide = {(each["case"], (each["kernel"], pointer)) for each in facts for pointer in each["loaded_wide"]}
    # Not rows of 5 columns, nor quantized ones, whose starts are not aligned.
    aligned = ("default", "narrow", "half", "half alone", "wide")
    assert {(case, load) for case, load in wide if load in ROW_LOADS} == set(itertools.product(aligned, ROW_LOADS))


@pytest.fixture
def triton_device(monkeypatch):
    monkeypatch.setitem(back_ends.BACK_ENDS, "cpu", back_ends.cuda_kernels)
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Counting(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes every torch operation, and makes Triton's launches do the same and nothing else."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names = []
        monkeypatch.setattr(
            triton.KernelInterface, "__getitem__", lambda kernel, _: functools.partial(self.launch, kernel)
        )
        monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)

    def launch(self, kernel, *_, **__):
        self.names.append(kernel.fn.__name__)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names += (
            []
            if operator.is_view or operator.name().startswith(("aten::empty", "aten::new_empty", "aten::set_"))
            else [operator.name()]
        )
        return operator(*args, **(kwargs or {}))


def work_of_a_step(tables, device, monkeypatch):
    names = [f"t{i}" for i in range(tables)]
    emb = pe.init(dict.fromkeys(names, pe.Table(30, 8)), {n: pe.Feature(n) for n in names}, pe.adam(), device=device)
    ids = {name: random_bags(30, 200, device=device) for name in names}
    for _ in range(2):  # the first call also sends the tables' descriptions
        counting = Counting(monkeypatch)
        with counting:
            emb = descend(emb, ids)
    return counting


def test_launches_do_not_grow_with_the_tables(triton_device, monkeypatch):
    few, many = (work_of_a_step(tables, triton_device, monkeypatch).names for tables in (2, 40))
    assert few == many
    assert set(few) >= KERNELS


def test_a_step_uses_no_operation_that_waits_for_the_device(triton_device, monkeypatch):
    waiting = ("_local_scalar_dense", "nonzero", "unique", "masked_select", "repeat_interleave", "equal", "aten::index")
    names = work_of_a_step(3, triton_device, monkeypatch).names
    assert [name for name in names if any(word in name for word in waiting)] == []


@pytest.mark.parametrize(("rows", "dtype"), [(2**31 - 1, torch.int32), (2**31, torch.int64)])
def test_keys_are_as_narrow_as_the_rows_allow(triton_device, rows, dtype):
    from pure_embed_kernels.cuda.sort import sort_ids

    emb = one_table([1], device=triton_device)
    packed = pe.pack(emb, {"f": torch.tensor([rows - 1, 5], device=triton_device)})
    (group,) = plan_for_entries(emb._key, ("f",)).invocation(updating=True).layout.groups
    tall = dataclasses.replace(group, tables=(group.tables[0]._replace(rows=rows),))
    call = Operands(tall, (), (), emb._counters, *emb._hyper, *packed._ids, *packed._weights)
    keys = sort_ids(call, (), 2, emb._counters.clone()).keys
    assert (keys.dtype, keys[0, :3].tolist()) == (dtype, [5, rows - 1, rows])


def test_a_hot_row_is_summed_in_pieces_cut_at_fixed_places(triton_device, monkeypatch):
    from pure_embed_kernels.cuda import update

    launch, pieces = update.launch, []

    def watching(kernel, programs, device, dim, *arguments, **constants):
        launch(kernel, programs, device, dim, *arguments, **constants)
        pieces.append(arguments[7][0, :3, 0].tolist())

    monkeypatch.setattr(update, "launch", watching)
    grads = torch.arange(400.0, device=triton_device).unsqueeze(-1)
    later = pe.update(one_table([0], device=triton_device), {"f": torch.zeros_like(grads).long()}, {"f": grads})
    assert pieces[0] == [sum(range(start, start + 128)) for start in (0, 128, 256)]
    assert later.table("t") == -sum(range(400))


def test_bad_ids_are_skipped_until_check_raises(triton_device):
    later = descend(one_table([1, 2], device=triton_device), {"f": torch.tensor([1, 9, -3], device=triton_device)})
    assert_close(later.table("t"), [1, 0])
    with pytest.raises(IndexError, match=r"Feature 'f' has id 9.*2 ids are out of range"):
        pe.check(pe.TrainState(later))


def test_coalescing_keeps_bad_ids_for_check(triton_device):
    emb, ids = one_table([1, 2], device=triton_device), {"f": torch.tensor([1, 9], device=triton_device)}
    later = pe.sparse.update(emb, pe.sparse.coalesce(emb, pe.sparse.gradient(emb, ids, pe.lookup(emb, ids))))
    with pytest.raises(IndexError, match="Feature 'f' has id 9"):
        pe.check(later)


@pytest.mark.parametrize("gpu", ON_GPU)
@pytest.mark.parametrize("wrap", [lambda f: f, pe.jit], ids=["eager", "jit"])
def test_a_step_and_a_new_rate_never_wait(gpu, wrap):
    state = pe.TrainState(
        one_table(torch.rand(99, 8), pe.adam(), gpu), pe.dense.init(torch.ones(8, device=gpu), pe.adam())
    )
    step = wrap(pe.make_step(lambda w, rows, _: (rows["f"] @ w).square().sum(), clip_norm=1, skip_nonfinite=True))
    batch, rates = (
        pe.Batch({"f": random_bags(99, 7, device=gpu)}),
        [0.5, torch.tensor(0.2), torch.tensor(0.1, device=gpu)],
    )
    state, _ = step(state, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for lr in rates:
            state, _ = step(
                pe.TrainState(pe.with_hyper(state.embeddings, lr=lr), pe.with_hyper(state.dense, lr=lr)), batch
            )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert state.embeddings.step == 4


@pytest.mark.parametrize("gpu", ON_GPU)
@pytest.mark.parametrize("dim", [4, 128, 1000])
def test_a_large_skewed_step_repeats_and_matches_the_cpu(gpu, dim):
    emb = pe.init({"t": pe.Table(50_000, dim)}, {"f": pe.Feature("t", pooling="mean")}, pe.rowwise_adagrad(0.1))
    ids = {"f": (torch.rand(8192, 20) ** 8 * 50_000).long()}
    on_gpu = tree_map(lambda x: x.to(gpu), (emb, ids))
    first = tree_map(torch.clone, descend(*on_gpu))
    assert_same(descend(*on_gpu), first)
    assert_same(tree_map(torch.Tensor.cpu, first), descend(emb, ids), 1e-4)


@pytest.mark.parametrize("gpu", ON_GPU)
def test_random_weights_are_the_same_on_a_gpu(gpu):
    on_cpu, on_gpu = (
        pe.init({"t": pe.Table(999, 7)}, {"f": pe.Feature("t")}, pe.sgd(), device=d) for d in ("cpu", gpu)
    )
    assert_close(on_gpu.table("t"), on_cpu.table("t"), 0)


@pytest.mark.parametrize("gpu", ON_GPU)
def test_the_last_row_of_a_table_of_over_2_to_the_31_elements(gpu):
    rows = 2**24 + 5
    emb = pe.init({"t": pe.Table(rows, 128, dtype=torch.float16)}, {"f": pe.Feature("t")}, pe.sgd(1), device=gpu)
    ids = {"f": torch.tensor([rows - 1], device=gpu)}
    assert_close(pe.lookup(emb, ids)["f"], emb.table("t")[-1], 0)
    assert not descend(emb, ids).table("t")[-1].any()
