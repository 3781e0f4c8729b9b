"""What is particular to the CUDA kernels. The tests that take `gpu` need one, or its simulator."""

import collections
import dataclasses
import functools
import itertools
import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch

import pure_embed as pe
from conftest import exhaustive_when
from helpers import (
    ROOT,
    SUPPORT,
    address,
    assert_close,
    assert_same,
    copied,
    descend,
    jagged,
    one_table,
    random_bags,
    run_python,
    tree_map,
)
from pure_embed._history.undo_store import find_store
from pure_embed._tables.call_plan import plan_for_entries
from pure_embed.examples import _dlrm
from pure_embed_kernels import devices
from pure_embed_kernels.call.operands import Operands
from pure_embed_kernels.memory import streams

triton = pytest.importorskip("triton")


@functools.cache
def compiled_for(architecture):
    run = run_python(SUPPORT / "compile_for_gpu.py", architecture, TRITON_INTERPRET="")
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


@pytest.mark.parametrize("architecture", [80, 90])
@exhaustive_when(lambda case: case.architecture == 80)
def test_kernels_compile_with_no_spills_no_atomic_sums_and_no_flushing_to_zero(architecture):
    facts = compiled_for(architecture)
    sources = "".join(path.read_text() for path in (ROOT / "kernels").rglob("cuda/*.py"))
    assert {each["kernel"] for each in facts} == set(re.findall(r"@device_kernel\(.*\)\ndef (\w+)", sources))
    assert [each for each in facts if each["spilled"] or each["float_atomics"] or each["flushes"]] == []


ROW_MOVES = itertools.product(
    ["default", "narrow", "joined", "half", "wide"], ["pool_kernel", "runs_kernel", "apply_kernel"]
)
IS_SPLIT_UP = pytest.mark.xfail("triton.__version__ >= '3.8'", reason="Triton 3.8 gives it some moves of 4 bytes")


@pytest.mark.parametrize(
    ("case", "kernel"),
    [pytest.param(*each, marks=[IS_SPLIT_UP] * (each == ("wide", "runs_kernel"))) for each in ROW_MOVES],
)
def test_rows_and_gradients_move_16_bytes_at_a_time(case, kernel):
    """Not rows of 5 columns, nor quantized ones, whose starts are not aligned."""
    found = [each["row_access_bytes"] for each in compiled_for(90) if (each["case"], each["kernel"]) == (case, kernel)]
    assert {size for sizes in found for size in sizes} == {16}


def launches_of_a_step(tables, device, monkeypatch):
    from pure_embed_kernels.cuda.launch import Launcher

    names, launched = [f"t{i}" for i in range(tables)], []
    emb = pe.init(dict.fromkeys(names, pe.Table(30, 8)), {n: pe.Feature(n) for n in names}, pe.adam(), device=device)
    monkeypatch.setattr(Launcher, "__call__", lambda launcher, *_: launched.append(launcher.kernel))
    descend(emb, {name: random_bags(30, 200, device=device) for name in names})
    return [function.fn.__name__ for function in launched]


@pytest.mark.parametrize("tables", [2, 40])
def test_launches_do_not_grow_with_the_tables(triton_device, monkeypatch, tables):
    names = launches_of_a_step(tables, triton_device, monkeypatch)
    assert names == ["pool_kernel", "keys_kernel", "runs_kernel", "apply_kernel"]


@pytest.mark.parametrize(("rows", "dtype"), [(2**31 - 1, torch.int32), (2**31, torch.int64)])
def test_keys_are_as_narrow_as_the_rows_allow(triton_device, rows, dtype):
    emb = one_table([1], device=triton_device)
    packed = pe.pack(emb, {"f": torch.tensor([rows - 1, 5], device=triton_device)})
    (group,) = plan_for_entries(emb._spec, ("f",)).invocation(updating=True).layout.groups
    tall = dataclasses.replace(group, tables=(group.tables[0]._replace(rows=rows),))
    call = Operands(tall, (), (), emb._counters, *emb._hyper, *packed._ids, *packed._weights)
    grads = [torch.ones(2, 1, device=triton_device)]
    prepare = devices.cuda_kernels(tall, triton_device).bind_update(call, grads)
    keys = prepare(grads, None, emb._counters.clone(), *call.tensors).arguments["keys_ptr"]
    assert (keys.dtype, keys[:3].tolist()) == (dtype, [5, rows - 1, rows])


@pytest.mark.parametrize("sizes", [[1, 8, 9, 46], [63, 1, 64], [3, 128, 125], [700], [127, 2, 5000, 1]], ids=str)
@exhaustive_when(lambda case: case.triton_device == "triton" and 5000 in case.sizes)
def test_runs_of_any_size_and_place_are_summed_whole(triton_device, sizes):
    """Small integers add up exactly, in any order."""
    ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    ids, grads = ids[torch.randperm(len(ids))], torch.randint(-9, 9, (len(ids), 20)).float()
    start = one_table(torch.zeros(len(sizes), 20), device=triton_device)
    later = pe.update(start, {"f": ids.to(triton_device)}, {"f": grads.to(triton_device)})
    assert_close(later.table("t"), torch.zeros(len(sizes), 20).index_add(0, ids, -grads), 0)
    assert not start.table("t").any()


def test_bad_ids_are_skipped_until_check_raises_once(triton_device):
    ids, grads = torch.tensor([1, 9, 9], device=triton_device), torch.full((3, 1), 2.0, device=triton_device)
    later = pe.update(one_table([1, 2], device=triton_device), {"f": ids}, {"f": grads})
    assert_close(later.table("t"), [[1], [0]])
    with pytest.raises(IndexError, match=r"Feature 'f' has id 9.*in an earlier call"):
        pe.check(pe.TrainState(later))
    pe.check(later)
    assert later.skipped_ids("f") == 2


SUMMED = pe.make_step(lambda _, rows, __: rows["f"].sum())
LATER_CALLS = {
    "lookup": lambda emb, ids, _: pe.lookup(emb, ids),
    "update": lambda emb, ids, _: pe.update(emb, ids, {"f": torch.ones(1, 1, device=emb.device)}),
    "fit": lambda emb, ids, _: pe.fit(SUMMED, pe.TrainState(emb), [pe.Batch(ids)], progress=False),
    "top_k": lambda emb, _, __: pe.retrieval.top_k(emb, "t", torch.ones(1, 1, device=emb.device), 1),
    "save": lambda emb, _, folder: pe.save(emb, folder / "file"),
}
BAD_INPUT = {
    "id": (lambda device: {"f": torch.tensor([0, 99], device=device)}, IndexError),
    "column": (lambda device: pe.Columns(["f"], torch.tensor([[99]], device=device)), IndexError),
    "offsets": (lambda device: {"f": jagged([0, 1], [0, 2, 1], device=device)}, ValueError),
}


@pytest.mark.parametrize("call", LATER_CALLS)
@pytest.mark.parametrize("bad", BAD_INPUT)
def test_bad_input_to_a_lookup_raises_unasked_in_a_later_call_and_only_there(triton_device, bad, call, tmp_path):
    (make_ids, kind), emb = BAD_INPUT[bad], one_table([1, 2], device=triton_device)
    good = {"f": torch.tensor([1], device=triton_device)}
    pe.lookup(emb, make_ids(triton_device))
    emb.step.item()  # which waits for the device
    with pytest.raises(kind, match=r"Feature 'f' ha.*in an earlier call"):
        LATER_CALLS[call](emb, good, tmp_path)
    LATER_CALLS[call](emb, good, tmp_path)
    assert_close(emb.table("t"), [[1], [2]])


def test_a_report_loses_no_donated_state(gpu):
    step = pe.jit(lambda emb, ids: descend(descend(emb, ids), ids), donate=True)
    later = step(one_table([1, 2], pe.sgd(0.5), gpu), {"f": torch.tensor([1, 99], device=gpu)})
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="has id 99"):
        step(later, {"f": torch.tensor([0, 0], device=gpu)})
    assert_close(later.table("t"), [[1], [0.5]])


def test_where_bad_offsets_make_bags_overlap_each_id_counts_at_most_once(triton_device):
    ids = {"f": jagged([0, 1, 2, 3], [0, 3, 1, 4], device=triton_device)}
    grads = {"f": torch.tensor([[1.0], [10], [100]], device=triton_device)}
    later = pe.update(one_table([0] * 4, device=triton_device), ids, grads)
    assert set(later.table("t").flatten().tolist()) <= {0, -1, -100}
    with pytest.raises(ValueError, match="offsets"):
        pe.check(later)


def test_coalescing_keeps_the_count_of_skipped_ids(triton_device):
    emb = one_table([1, 2], device=triton_device, bad_ids="skip")
    ids = {"f": torch.tensor([1, 9], device=triton_device)}
    later = pe.sparse.update(emb, pe.sparse.coalesce(emb, pe.sparse.gradient(emb, ids, pe.lookup(emb, ids))))
    assert later.skipped_ids("f") == 1


def few_rows_many_times(device):
    """A log with room for each of these ids would be as large as the table."""
    return one_table(torch.rand(2048, 64), pe.sgd(0.001), device), {"f": torch.randint(20, (128, 16)).to(device)}


@exhaustive_when(lambda case: case.triton_device == "triton")
def test_logs_that_outlive_their_step_shrink_to_their_rows_so_that_nothing_is_copied(triton_device):
    first, ids = few_rows_many_times(triton_device)
    states, want, place = [first], [copied(first)], address(first)
    for _ in range(3):
        states.append(descend(states[-1], ids))
        want.append(descend(copied(want[-1]), ids))
        pe.check(states[-1])  # waits for the device, which has then said how many rows it logged
    assert address(states[-1]) == place
    assert find_store(states[-1]._buffers[0]).live_bytes() < 3 * 8192
    assert_same(states, want)


def test_logs_whose_count_never_arrives_stay_valid_and_bounded(triton_device, monkeypatch):
    from pure_embed_kernels.cuda.log_counts import Tally

    monkeypatch.setattr(Tally, "poll", lambda _: None)
    first, ids = few_rows_many_times(triton_device)
    state, want, place = first, copied(first), address(first)
    for _ in range(3):
        state = descend(state, ids)
    assert address(state) != place
    assert_same(first, want)


def test_an_interrupt_before_the_last_launch_leaves_the_state_whole(triton_device, monkeypatch):
    from pure_embed_kernels.cuda.update import CudaUpdate

    def interrupt(*_):
        raise KeyboardInterrupt

    emb, ids = one_table([1, 2], device=triton_device), {"f": torch.tensor([1], device=triton_device)}
    monkeypatch.setattr(CudaUpdate, "write", interrupt)
    with pytest.raises(KeyboardInterrupt):
        descend(emb, ids)
    assert emb.table("t").tolist() == [[1], [2]]


@pytest.mark.parametrize("chosen", [pe.adagrad(eps=0), pe.rowwise_adagrad(eps=0), pe.adam(eps=0)], ids=repr)
def test_a_gradient_whose_square_is_subnormal_moves_a_weight_as_on_the_cpu(gpu, chosen):
    emb, ids, grads = one_table([1], chosen), {"f": torch.tensor([0])}, {"f": torch.full((1, 1), 1e-20)}
    want = pe.update(emb, ids, grads).table("t")
    assert want != 1
    assert_close(pe.update(*tree_map(lambda x: x.to(gpu), (emb, ids, grads))).table("t"), want, 1e-4)


@pytest.mark.parametrize("shifts", [(0, 0), (1, 1), (0, 3), (4, 2)], ids=str)
def test_a_kept_kernel_is_not_given_tensors_that_are_less_aligned(gpu, shifts):
    def shifted(tensor, shift):
        return torch.zeros(tensor.numel() + shift, dtype=tensor.dtype, device=gpu)[shift:].view_as(tensor).copy_(tensor)

    emb = pe.init({"t": pe.Table(9, 8)}, {"f": pe.Feature("t"), "g": pe.Feature("t")}, pe.sgd(0.1), device=gpu)
    ids = {name: torch.randint(9, (5, 2), device=gpu) for name in "fg"}
    rows = pe.lookup(emb, ids)
    odd_state = tree_map(lambda leaf: shifted(leaf, shifts[0]), emb)
    want = pe.update(emb, ids, rows)
    assert_same(pe.lookup(odd_state, ids), rows)
    assert_same(pe.update(emb, ids, dict(zip("fg", map(shifted, rows.values(), shifts), strict=True))), want)


@pytest.mark.parametrize("wrap", [lambda f: f, pe.jit], ids=["eager", "jit"])
def test_a_step_a_new_rate_and_held_states_never_wait(gpu, wrap):
    state = pe.TrainState(
        one_table(torch.rand(99, 8), pe.adam(), gpu), pe.dense.init(torch.ones(8, device=gpu), pe.adam())
    )
    step = wrap(pe.make_step(lambda w, rows, _: (rows["f"] @ w).square().sum(), clip_norm=1, skip_nonfinite=True))
    batch = pe.Batch({"f": random_bags(99, 7, device=gpu)})
    rates = [0.5, torch.tensor(0.2), torch.tensor(0.1, device=gpu)]
    states = [step(state, batch)[0]]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for lr in rates:
            changed = pe.TrainState(*(pe.with_hyper(part, lr=lr) for part in (states[-1].embeddings, states[-1].dense)))
            states.append(step(changed, batch)[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert states[-1].embeddings.step == 4


@pytest.mark.parametrize("wait", [torch.Tensor.tolist, torch.Tensor.cpu, bool, torch.nonzero], ids=lambda f: f.__name__)
def test_the_test_above_would_notice_a_wait(gpu, wait):
    tensor = torch.ones(1, device=gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchroniz"):
            wait(tensor)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_each_stream_gets_its_own_constants(gpu, monkeypatch):
    """One that another stream is still sending would be read too early."""
    sent, send = collections.Counter(), streams.send
    emb = pe.init(
        {"its own": pe.Table(7, 3)}, {f"f{i}": pe.Feature("its own") for i in range(37)}, pe.sgd(), device=gpu
    )
    ids = {name: torch.tensor([1, 2], device=gpu) for name in emb.features}
    grads = {name: torch.ones(2, 3, device=gpu) for name in emb.features}
    monkeypatch.setattr(streams, "send", lambda *given: sent.update([torch.cuda.current_stream()]) or send(*given))
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 2:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            emb = pe.update(emb, ids, grads)
    first, second = sent.values()
    assert first == second >= 4


@pytest.mark.parametrize("call", [lambda emb, ids, _: pe.lookup(emb, ids), pe.update], ids=["lookup", "update"])
def test_capture_in_a_cuda_graph_is_refused(gpu, monkeypatch, call):
    emb, ids = one_table([1, 2], device=gpu), {"f": torch.tensor([1], device=gpu)}
    grads = pe.lookup(emb, ids)
    call(copied(emb), ids, grads)
    with monkeypatch.context() as patch:
        patch.setattr(streams, "is_capturing", lambda: True)
        patch.setattr("pure_embed_kernels.cuda.read_ids.is_capturing", lambda: True)
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            call(emb, ids, grads)
    assert emb.table("t").tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("tables", "dim", "bags", "length", "most_bytes"), [(26, 16, 256, 1, 2), (8, 128, 32, 20, 1.25)]
)
def test_the_work_of_a_compiled_step_stays_lean(gpu, tables, dim, bags, length, most_bytes):
    gpu_sim = pytest.importorskip("gpu_sim")
    names = [f"t{i}" for i in range(tables)]
    setting = dict.fromkeys(names, pe.Table(10_000, dim)), {name: pe.Feature(name) for name in names}
    emb, step = pe.init(*setting, pe.rowwise_adagrad(), device=gpu), pe.jit(descend)
    ids = {name: torch.randperm(10_000)[: bags * length].view(bags, length).to(gpu) for name in names}
    emb = step(emb, ids)
    with gpu_sim.counted() as counts:
        step(emb, ids)
    least = 4 * dim * tables * bags * (5 * length + 1)
    assert len(counts.timeline) <= 8
    assert counts.waits == []
    assert counts.bytes_read + counts.bytes_written <= most_bytes * least
    assert [each.name for each in counts.launches if each.registers > 64 or each.stack_bytes] == []


def test_a_joined_lookup_of_narrow_rows_stays_within_64_registers(gpu):
    gpu_sim = pytest.importorskip("gpu_sim")
    names = [f"t{i}" for i in range(26)]
    setting = dict.fromkeys(names, pe.Table(100, 16)), {name: pe.Feature(name) for name in names}
    emb = pe.init(*setting, pe.sgd(), device=gpu)
    ids = pe.Columns(names, torch.randint(100, (256, 26)).to(gpu))
    with gpu_sim.counted() as counts:
        pe.lookup(emb, ids, joined=True)
    (launch,) = counts.launches
    assert launch.registers <= 64
    assert launch.stack_bytes == 0


@pytest.mark.parametrize("options", [{}, {"when_full": "evict"}, {"admit": 0.5}], ids=str)
def test_a_keyed_step_with_new_keys_takes_16_launches_and_operations_and_no_wait(gpu, options):
    gpu_sim = pytest.importorskip("gpu_sim")
    tables = {name: pe.Table(10_000, 32, keyed=True, **options) for name in "ab"}
    emb, step = (
        pe.init(tables, {name: pe.Feature(name) for name in "ab"}, pe.rowwise_adagrad(), device=gpu),
        pe.jit(descend_joined),
    )
    batches = [pe.Columns(["a", "b"], torch.randint(2**40, (256, 2)).to(gpu)) for _ in range(3)]
    emb = step(step(emb, batches[0]), batches[1])
    with gpu_sim.counted() as counts:
        step(emb, batches[2])
    assert len(counts.timeline) <= 16
    assert counts.waits == []


def descend_joined(emb, ids):
    return pe.update(emb, ids, pe.lookup(emb, ids, joined=True) - 0.5)


def test_a_launch_passes_on_what_tritons_own_wrapper_would(monkeypatch):
    from triton.backends.nvidia.driver import CudaLauncher

    from pure_embed_kernels.cuda.launch import innermost_launch

    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=None))  # Triton 3.8 asks for it, unused
    calls = []
    wrapper = object.__new__(CudaLauncher)
    vars(wrapper).update(
        dict.fromkeys(
            ("global_scratch_size", "profile_scratch_size", "global_scratch_align", "profile_scratch_align"), 0
        ),
        launch_cooperative_grid="grid",
        launch_pdl="pdl",
        gsan_enabled=False,
        arg_annotations="annotations",
        kernel_signature="signature",
        launch=lambda *arguments: calls.append(arguments),
    )
    start, fixed = innermost_launch(SimpleNamespace(run=wrapper, function="function", packed_metadata="metadata"), 5)
    start(3, *fixed, "x", ("y", "z"))
    wrapper(3, 1, 1, 5, "function", "metadata", None, None, None, "x", ("y", "z"))
    assert start is not wrapper
    assert calls[0] == calls[1]


@pytest.mark.parametrize("dim", [4, 128, 1000])
@exhaustive_when(lambda case: case.dim > 4)
def test_a_large_skewed_step_repeats_and_matches_the_cpu(gpu, dim):
    emb = pe.init({"t": pe.Table(50_000, dim)}, {"f": pe.Feature("t", pooling="mean")}, pe.rowwise_adagrad(0.1))
    ids = {"f": (torch.rand(8192, 20) ** 8 * 50_000).long()}
    on_gpu = tree_map(lambda x: x.to(gpu), (emb, ids))
    first = tree_map(torch.clone, descend(*on_gpu))
    assert_same(descend(*on_gpu), first)
    assert_same(tree_map(torch.Tensor.cpu, first), descend(emb, ids), 1e-4)


def trained_on(device, step, state, batches):
    state, batches = tree_map(lambda x: x.to(device), (state, batches))
    last, losses, _ = pe.fit(step, state, batches, progress=False)
    return tree_map(torch.Tensor.cpu, last), losses


def test_a_compiled_dlrm_step_matches_the_cpu(gpu):
    names = ["a", "b", "c"]
    emb = pe.init(
        dict.fromkeys(names, pe.Table(50, 16)), {name: pe.Feature(name) for name in names}, pe.adagrad(eps=0.1)
    )
    state = pe.TrainState(emb, pe.dense.init(_dlrm.new_params(4, len(names), click_rate=0.25), pe.sgd(0.1)))
    inputs = torch.rand(32, 4), (torch.rand(32) < 0.25).float()
    batches = [pe.Batch(pe.Columns(names, ids), inputs) for ids in torch.randint(50, (3, 32, len(names)))]
    step = pe.make_step(_dlrm.loss_fn, joined=True)
    assert_same(trained_on(gpu, pe.jit(step), state, batches), trained_on("cpu", step, state, batches), 1e-4)


class Tagger(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.words, self.layer = torch.nn.Embedding(50, 8), layer(8, 8, batch_first=True)

    def forward(self, text):
        return self.layer(self.words(text))[0]


WITH_FUSED_CELLS = pytest.mark.skipif("gpu_sim" in sys.modules, reason="the simulator lacks torch's fused cells")


@pytest.mark.parametrize(
    "layer", [torch.nn.RNN, *(pytest.param(each, marks=WITH_FUSED_CELLS) for each in (torch.nn.LSTM, torch.nn.GRU))]
)
def test_a_split_recurrent_module_matches_the_cpu(gpu, layer):
    state, apply = pe.convert.split(Tagger(layer), pe.sgd(0.5))
    step = pe.make_step(lambda state, text: apply(state, text).square().mean(), takes_state=True)
    batches = list(torch.randint(50, (3, 4, 6)))
    assert_same(trained_on(gpu, step, state, batches), trained_on("cpu", step, state, batches), 1e-3)


def test_random_weights_are_the_same_on_a_gpu(gpu):
    on_cpu, on_gpu = (
        pe.init({"t": pe.Table(999, 7)}, {"f": pe.Feature("t")}, pe.sgd(), device=d) for d in ("cpu", gpu)
    )
    assert_close(on_gpu.table("t"), on_cpu.table("t"), 0)


@pytest.mark.exhaustive
def test_the_last_row_of_a_table_of_over_2_to_the_31_elements(gpu):
    rows = 2**24 + 5
    emb = pe.init({"t": pe.Table(rows, 128, dtype=torch.float16)}, {"f": pe.Feature("t")}, pe.sgd(1), device=gpu)
    ids = {"f": torch.tensor([rows - 1], device=gpu)}
    assert_close(pe.lookup(emb, ids)["f"], emb.table("t")[-1:], 0)
    assert not descend(emb, ids).table("t")[-1].any()
