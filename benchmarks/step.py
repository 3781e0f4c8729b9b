"""A whole step, and the lookup alone, beside FBGEMM, torch and the memory limit."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple
from unittest import mock

import pure_embed as pe
from pure_embed._compile.cpu_backend import PlannedGraph
from pure_embed_kernels.call.layout_json import parse
from pure_embed_kernels.cpu.launch import Kernel, Launch

from .limit import Limit
from .measuring import interleaved, show
from .workloads import LARGE, SHAPES, Fbgemm, Joined, Ours, Shape, Torch, Workload, assert_agreement

KERNELS = {"pool": "lookup", "sort_ids": "sort", "apply_rule": "update"}
Times = dict[str, float]


class Measured(NamedTuple):
    step: Times
    lookup: Times
    parts: Times


def profile(ours: Joined, others: Mapping[str, Callable[[int], None]], rounds: int) -> Times:
    """The median ms of a step in each kernel. Python launches them here, so that it can time each."""
    launcher = Kernel.launcher
    steps: list[Times] = []

    def timed_launcher(kernel: Kernel, threads: int) -> Launch:
        launch = launcher(kernel, threads)

        def timed(arguments: object) -> None:
            start = time.perf_counter()
            launch(arguments)
            steps[-1][kernel.build.__name__] += time.perf_counter() - start

        return timed

    def timed_step(number: int) -> None:
        steps.append(dict.fromkeys(KERNELS, 0.0))
        ours(number)

    parse.cache_clear()  # so that the graph's calls are bound again, to these launchers
    from_python = mock.patch.object(PlannedGraph, "plan_for", lambda *_: None)  # a mock would keep every state
    with from_python, mock.patch.object(Kernel, "launcher", timed_launcher):
        interleaved({"ours": timed_step, **others}, rounds)
    parse.cache_clear()
    return {part: 1e3 * statistics.median(step[part] for step in steps) for part in steps[0]}


def measure(shape: Shape) -> Measured:
    work = Workload(shape)
    joined = Joined(work)
    by_feature = Ours(work)
    fbgemm = Fbgemm(work, joined.state)
    plain = Torch(work, joined.state)
    limit = Limit(work)
    # Our two forms never follow each other, or the second would find our code in the cache.
    steps = {"joined": joined, "fbgemm": fbgemm, "by feature": by_feature, "torch": plain, "limit": limit.step}
    step_times = interleaved(steps, shape.rounds)
    assert_agreement(joined, fbgemm)
    assert_agreement(by_feature, fbgemm)

    lookup = pe.jit(pe.lookup)
    joined_lookup = pe.jit(lambda emb, ids: pe.lookup(emb, ids, joined=True))
    lookups = {
        "joined": lambda number: joined_lookup(joined.state, work.columns[number]),
        "fbgemm": fbgemm.lookup,
        "by feature": lambda number: lookup(by_feature.state, work.ids[number]),
        "torch": plain.lookup,
        "limit": limit.read,
    }
    parts = profile(joined, {"fbgemm": fbgemm, "torch": plain}, shape.rounds)
    return Measured(step_times, interleaved(lookups, shape.rounds), parts)


def ratios(times: Times) -> Times:
    return {
        "joined vs FBGEMM": times["fbgemm"] / times["joined"],
        "its share of the limit": times["limit"] / times["joined"],
        "by feature vs FBGEMM": times["fbgemm"] / times["by feature"],
        "its share": times["limit"] / times["by feature"],
        "joined vs torch": times["torch"] / times["joined"],
    }


def show_times(title: str, by_shape: Mapping[str, Times]) -> None:
    contenders = ("joined", "by feature", "fbgemm", "torch", "limit")
    speeds = {name: ratios(times) for name, times in by_shape.items()}
    rows = [[name, *(times[each] for each in contenders), *speeds[name].values()] for name, times in by_shape.items()]
    kinds = list(speeds[LARGE[0]])
    means = [statistics.geometric_mean(speeds[name][kind] for name in LARGE) for kind in kinds]
    columns = ["shape", "joined", "by feature", "FBGEMM", "torch", "limit", *kinds]
    show(title, columns, [*rows, ["geometric mean of the first four", *[""] * len(contenders), *means]])


def main() -> None:
    results = {name: measure(shape) for name, shape in SHAPES.items()}
    show_times("Whole step, ms", {name: each.step for name, each in results.items()})
    show_times("Lookup alone, ms", {name: each.lookup for name, each in results.items()})
    parts = [(name, *each.parts.values()) for name, each in results.items()]
    show("The kernels of a joined step, ms", ["shape", *KERNELS.values()], parts)
    many = results["500 tables"].step
    print(f"\nBy feature, each of 500 features adds {1e3 * (many['by feature'] - many['joined']) / 500:.1f} µs.")
