"""A whole step, and the lookup alone, beside FBGEMM, torch and the memory limit."""

from __future__ import annotations

import statistics
import time
from typing import Any
from unittest import mock

import pure_embed as pe
from pure_embed_kernels.cpu.launch import Kernel

from .limit import Limit
from .measuring import interleaved, show
from .workloads import SHAPES, Fbgemm, Ours, Shape, Torch, Workload, assert_agreement

LARGE = ("skewed", "uniform", "criteo", "wide")


KERNELS = {"copy_parts": "packing", "pool": "lookup", "sort_ids": "sort", "apply_rule": "update"}


def profile(ours: Ours, others: dict[str, Any], rounds: int) -> dict[str, float]:
    """The median ms of a step in each kernel, and then outside them all."""
    launch = Kernel.__call__
    steps: list[dict[str, float]] = []

    def timed_launch(kernel: Kernel, *arguments: Any) -> None:
        start = time.perf_counter()
        launch(kernel, *arguments)
        steps[-1][kernel.build.__name__] += time.perf_counter() - start

    def timed_step(number: int) -> None:
        steps.append(dict.fromkeys(KERNELS, 0.0))
        start = time.perf_counter()
        ours(number)
        steps[-1]["python"] = time.perf_counter() - start - sum(steps[-1].values())

    with mock.patch.object(Kernel, "__call__", timed_launch):
        interleaved({"ours": timed_step, **others}, rounds)
    return {part: 1e3 * statistics.median(step[part] for step in steps) for part in steps[0]}


def measure(shape: Shape) -> tuple[dict[str, float], ...]:
    work = Workload(shape)
    ours, limit, lookup = Ours(work), Limit(work), pe.jit(pe.lookup)
    fbgemm, plain = Fbgemm(work, ours.state), Torch(work, ours.state)
    steps = interleaved({"ours": ours, "fbgemm": fbgemm, "torch": plain, "limit": limit.step}, shape.rounds)
    assert_agreement(ours, fbgemm)
    contenders = {"ours": lambda i: lookup(ours.state, work.ids[i]), "fbgemm": fbgemm.lookup, "torch": plain.lookup}
    lookups = interleaved({**contenders, "limit": limit.read}, shape.rounds)
    return steps, lookups, profile(ours, {"fbgemm": fbgemm, "torch": plain}, shape.rounds)


def main() -> None:
    results = {name: measure(shape) for name, shape in SHAPES.items()}
    for part, title in enumerate(("Whole step, ms", "Lookup alone, ms")):
        rows: list[tuple[Any, ...]] = []
        for name, times in ((name, both[part]) for name, both in results.items()):
            ratios = [times["fbgemm"] / times["ours"], times["torch"] / times["ours"]]
            rows.append((name, *times.values(), *ratios, f"{times['limit'] / times['ours']:.0%}"))
        means = [statistics.geometric_mean(row[column] for row in rows if row[0] in LARGE) for column in (5, 6)]
        columns = ("shape", "pure_embed", "FBGEMM", "torch", "limit", "vs FBGEMM", "vs torch", "share of limit")
        show(title, columns, [*rows, ("geometric mean of the first four", "", "", "", "", *means, "")])
    show(
        "Where a step goes, ms",
        ["shape", *KERNELS.values(), "Python"],
        [(n, *r[2].values()) for n, r in results.items()],
    )
