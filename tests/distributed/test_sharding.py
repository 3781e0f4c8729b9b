"""Sharded states, in real processes over gloo on loopback, and the planner."""

import os
import pickle
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pure_embed as pe
from helpers import OPTIMIZERS, ROOT, assert_same, descend, one_table, optimizer, run_python
from launching import outcomes_on_ranks
from on_ranks import SCENARIOS


def failures(folder, ranks, scenarios, **options):
    return "\n".join(
        text for text in outcomes_on_ranks(folder, ranks, scenarios, **options).values() if text != "passed"
    )


# Every rank compiles for itself, and each rule is a kernel for each width of shard.
ON_THREE = ["a_bag_across_two_shards", "saving", "loading_under_other_plans", "keyed_tables_grow_and_are_saved"]
SLOW = "max_norm|float64|frozen|noise|compiled|a_scan|a_derivative_of|no_rank_holds"
ON_TWO = [name for name in SCENARIOS if name not in OPTIMIZERS and not re.search(SLOW, name)]
FOR_TWO = {"a_bad_row_or_delta_on_one_rank_raises_on_all", "the_example_in_the_manual"}
FOR_TWO |= {"no_rank_holds_more_than_its_own_share_and_a_stretch"}
RUNS = {"some": (ON_THREE, ON_TWO), "all": ([name for name in SCENARIOS if name not in FOR_TWO], list(SCENARIOS))}
MARKS = {"some": (), "all": pytest.mark.exhaustive}


def outcomes_of(run, shared_folder):
    """By the number of ranks. Three go first, so that two also load what three have saved."""
    folder = shared_folder / f"{run} scenarios"
    folder.mkdir(exist_ok=True)
    # Fills the disk cache, or every rank would compile the same kernels at once.
    for label in OPTIMIZERS.keys() & {"rowwise", *RUNS[run][0]}:
        descend(one_table(torch.ones(1, 5), optimizer(label)), {"f": torch.tensor([0])})
    return {ranks: outcomes_on_ranks(folder, ranks, names) for ranks, names in zip((3, 2), RUNS[run], strict=True)}


@pytest.mark.parametrize(
    ("run", "ranks", "scenario"),
    [
        pytest.param(run, ranks, scenario, marks=MARKS[run])
        for run, lists in RUNS.items()
        for ranks, scenarios in zip((3, 2), lists, strict=True)
        for scenario in scenarios
    ],
)
def test_ranks_equal_one_process(shared_folder, run, ranks, scenario):
    assert outcomes_of(run, shared_folder)[ranks][scenario] == "passed"


@pytest.mark.parametrize("ranks", [3, 2])
def test_one_process_loads_what_ranks_have_saved(shared_folder, ranks):
    outcomes_of("some", shared_folder)
    folder = shared_folder / "some scenarios"
    alone = pe.distributed.load(folder / f"of {ranks}")
    assert_same(alone["state"], pe.load(folder / f"whole {ranks} 0")["state"], 1e-6)
    assert len(list((folder / f"of {ranks}").iterdir())) == 2


def test_two_ranks_on_a_gpu_equal_one_process_and_save(gpu, tmp_path):
    assert failures(tmp_path, 2, ["on_a_gpu"], interpret="") == ""


def test_shards_run_on_the_triton_kernels(tmp_path):
    pytest.importorskip("triton")
    assert failures(tmp_path, 2, ["on_triton"]) == ""


def test_when_a_rank_dies_the_others_fail_and_the_run_resumes(tmp_path):
    assert failures(tmp_path, 2, ["dying_while_saving"], survivors=1) == ""
    assert failures(tmp_path, 2, ["resuming", "a_silent_rank_times_out"]) == ""


@pytest.mark.exhaustive
def test_the_example_runs_under_torchrun_and_resumes_in_one_process(tmp_path):
    rows = [f"{int(i % 3 == 0)},a{i % 3},b{i % 7}" for i in range(2001)]
    (tmp_path / "log").write_text("\n".join(["click,a,b", *rows]))
    example = ("-m", "pure_embed.examples.clicks", tmp_path / "log")
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    )
    two = run_python(*torchrun, *example, "--save", tmp_path / "saved", GLOO_SOCKET_IFNAME="lo")
    assert len(re.findall(r"^test log loss 0\.[0-2]\d{3}$", two.stdout, re.MULTILINE)) == 1, two.stderr
    assert run_python(*example, "--resume", tmp_path / "saved").stdout.splitlines()[-1] == two.stdout.splitlines()[-1]


def test_one_process_writes_and_reads_a_sharded_checkpoint(tmp_path):
    emb = descend(one_table(torch.rand(5, 5), pe.adam()), {"f": torch.tensor([1])})
    pe.distributed.save(emb, tmp_path)
    assert_same(pe.distributed.load(tmp_path), emb)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda old: old[:-9], "is truncated"), (lambda old: old[:-9] + b"\1" * 9, "does not match its checksum")],
)
def test_a_damaged_shard_is_refused(tmp_path, damage, message):
    pe.distributed.save(one_table(torch.rand(5, 5)), tmp_path)
    (path,) = tmp_path.glob("tables-*/*")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"rank-0.safetensors.* {message}"):
        pe.distributed.load(tmp_path)


@pytest.mark.parametrize("keyed", [False, True])
def test_a_shard_is_saved_and_loaded_a_piece_at_a_time(tmp_path, keyed):
    tables, weights = {"t": pe.Table(100_000, 64, keyed=keyed)}, {"t": torch.rand(100_000, 64)}
    emb = pe.init(tables, {"f": pe.Feature("t")}, pe.rowwise_adagrad(), weights=weights, place={"t": tmp_path})
    with torch.profiler.profile(profile_memory=True) as profile:
        pe.distributed.save(emb, tmp_path / "run")
        loaded = pe.distributed.load(tmp_path / "run")
    sizes = sorted(event.self_cpu_memory_usage for event in profile.events())
    assert sizes[-2:] == [8 << 20, weights["t"].nbytes]
    assert_same(loaded, emb)


class Telling:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_format_1_runs_no_pickle(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "sharded_format_1", tmp_path / "run")
    next(folder.glob("tables-*/.metadata")).write_bytes(pickle.dumps(Telling(tmp_path / "ran")))
    with pytest.raises(ValueError, match=r"\.metadata is damaged"):
        pe.distributed.load(folder)
    assert not (tmp_path / "ran").exists()


def test_sharded_format_1_still_loads():
    loaded = pe.distributed.load(ROOT / "tests" / "fixtures" / "sharded_format_1")
    assert_same(
        loaded["state"], pe.load(ROOT / "tests" / "fixtures" / "sharded_format_1_whole.safetensors")["state"], 1e-6
    )


def planned(sizes, chosen=None, **options):
    tables = {name: pe.Table(*size) for name, size in sizes.items()}
    return pe.distributed.plan(tables, {name: pe.Feature(name) for name in tables}, chosen or pe.sgd(), **options)


def test_small_tables_stay_whole_and_the_ranks_equally_busy():
    plan = planned(dict.fromkeys("abcd", (100, 8)), ranks=2, lookups={"a": 3})
    assert plan.placements == {"a": 0, "b": 1, "c": 1, "d": 1}
    assert plan.bytes_by_rank == [3200, 9600]
    assert re.search(r"a +on rank 0 +3.125 KiB", str(plan))


@pytest.mark.parametrize(("chosen", "split"), [(pe.sgd(), "columns"), (pe.rowwise_adagrad(), "rows")])
@pytest.mark.parametrize("options", [{"memory": 200_000}, {"lookups": {"big": 50}}], ids=["too large", "too busy"])
def test_a_table_is_split_when_one_rank_will_not_do(chosen, split, options):
    plan = planned(
        {"big": (1000, 64), "small": (10, 64), "same": (10, 64)},
        chosen,
        ranks=2,
        overrides={"same": "replicated"},
        **options,
    )
    assert plan.placements == {"big": split, "small": 0, "same": "replicated"}


@given(rows=st.lists(st.integers(0, 999), min_size=1, max_size=9), ranks=st.integers(1, 5), slack=st.integers(0, 9999))
def test_any_tables_that_fit_when_split_get_a_plan_within_the_budget(rows, ranks, slack):
    memory = sum(-(-count // ranks) * 16 for count in rows) + slack + 1
    plan = planned({str(i): (count, 4) for i, count in enumerate(rows)}, ranks=ranks, memory=memory)
    assert max(plan.bytes_by_rank) <= memory
    assert sum(plan.bytes_by_rank) == 16 * sum(rows)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"memory": 100}, MemoryError, "do not fit.*Table 't' takes"),
        ({"overrides": {"t": 3}}, ValueError, "Table 't' must be placed"),
        ({"overrides": {"t": "columns"}}, ValueError, "Table 't' cannot be split by columns"),
        ({"overrides": {"u": 0}}, ValueError, "no table 'u'"),
        ({"lookups": {"t": -1}}, ValueError, "Feature 't' must have 0 or more"),
    ],
)
def test_the_planner_refuses_clearly(options, kind, message):
    with pytest.raises(kind, match=message):
        planned({"t": (99, 4)}, ranks=3, **options)


def test_moving_a_state_is_pure_and_mixed_devices_raise():
    emb = one_table([1.0])
    moved = emb.to("meta")
    assert (emb.device.type, moved.device.type, emb.table("t").item()) == ("cpu", "meta", 1)
    with pytest.raises(ValueError, match="'f' are on cpu, but the tables are on meta"):
        pe.lookup(moved, {"f": torch.tensor([0])})


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_state_on_the_last_gpu_steps_on_the_callers_stream_while_the_first_is_current():
    device, emb, ids = torch.device("cuda", torch.cuda.device_count() - 1), one_table(torch.rand(9, 5)), torch.arange(9)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        assert_same(descend(emb.to(device), {"f": ids.to(device)}).to("cpu"), descend(emb, {"f": ids}), 1e-6)
