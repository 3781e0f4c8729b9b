"""A whole step, and the lookup alone, beside FBGEMM, torch and the memory limit."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import NamedTuple

import pure_embed as pe

from .limit import Limit
from .measuring import interleaved, show
from .workloads import LARGE, SHAPES, Fbgemm, Joined, Ours, Shape, Torch, Workload, assert_agreement

Times = dict[str, float]


class Measured(NamedTuple):
    step: Times
    lookup: Times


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
    return Measured(step_times, interleaved(lookups, shape.rounds))


def ratios(times: Times) -> Times:
    return {
        "joined vs FBGEMM": times["fbgemm"] / times["joined"],
        "by feature vs FBGEMM": times["fbgemm"] / times["by feature"],
        "joined vs torch": times["torch"] / times["joined"],
        "limit over joined": times["limit"] / times["joined"],
    }


def show_times(title: str, by_shape: Mapping[str, Times]) -> None:
    contenders = ("joined", "by feature", "fbgemm", "torch", "limit")
    speeds = {name: ratios(times) for name, times in by_shape.items()}
    rows = [[name, *(times[each] for each in contenders), *speeds[name].values()] for name, times in by_shape.items()]
    headings = list(speeds[LARGE[0]])
    means = [statistics.geometric_mean(speeds[name][heading] for name in LARGE) for heading in headings]
    columns = ["shape", "joined", "by feature", "FBGEMM", "torch", "limit", *headings]
    show(title, columns, [*rows, ["geometric mean of the first four", *[""] * len(contenders), *means]])


def main() -> None:
    results = {name: measure(shape) for name, shape in SHAPES.items()}
    show_times("Whole step, ms", {name: each.step for name, each in results.items()})
    show_times("Lookup alone, ms", {name: each.lookup for name, each in results.items()})
    many = results["500 tables"].step
    print(f"\nBy feature, each of 500 features adds {1e3 * (many['by feature'] - many['joined']) / 500:.1f} µs.")
