"""A whole step, and the lookup alone, beside FBGEMM, torch and the memory limit."""

from __future__ import annotations

import statistics
from typing import Any

import pure_embed as pe

from .limit import Limit
from .measuring import interleaved, show
from .workloads import SHAPES, Fbgemm, Ours, Shape, Torch, Workload, assert_agreement

LARGE = ("skewed", "uniform", "criteo", "wide")


def measure(shape: Shape) -> tuple[dict[str, float], dict[str, float]]:
    work = Workload(shape)
    ours, limit, lookup = Ours(work), Limit(work), pe.jit(pe.lookup)
    fbgemm, plain = Fbgemm(work, ours.state), Torch(work, ours.state)
    steps = interleaved({"ours": ours, "fbgemm": fbgemm, "torch": plain, "limit": limit.step}, shape.rounds)
    assert_agreement(ours, fbgemm)
    contenders = {"ours": lambda i: lookup(ours.state, work.ids[i]), "fbgemm": fbgemm.lookup, "torch": plain.lookup}
    return steps, interleaved({**contenders, "limit": limit.read}, shape.rounds)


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
