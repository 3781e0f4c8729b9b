"""How a step grows with threads, rows and batch size."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch

import pure_embed as pe
from pure_embed_kernels.memory import allocation

from .limit import Limit
from .measuring import interleaved, reset_peak, resident_mib, show
from .workloads import Ours, Shape, Workload


def on_threads(count: int, run: Ours) -> Callable[[int], None]:
    def timed(number: int) -> None:
        torch.set_num_threads(count)
        run(number)

    return timed


def working_mib(run: Ours) -> float:
    """What a few steps need on top of the tables and the batch."""
    allocation._leased.clear()
    ctypes.CDLL(None).malloc_trim(0)
    start = reset_peak()
    for number in range(3):
        run(number)
    return resident_mib(peak=True) - start


def each_after(batch: Ours, base: Callable[[int], None], rows: Callable[[int], None], rounds: int) -> dict[Any, float]:
    """Times both table sizes after the large batch: after a small step, Python would still be in the cache."""
    return interleaved({"base": base, "between": batch, "rows": rows, "batch": batch}, rounds)


def main() -> None:
    base, rows = Shape(4, 500_000, (64,), 2048, 20, 1.15), []
    small, batch = Ours(Workload(base)), Ours(Workload(base._replace(batch=20_480)))
    batch.compiled = small.compiled
    Ours(Workload(base._replace(batch=8)), None, small.compiled)(0)
    Ours(Workload(base._replace(batch=9)), None, small.compiled)(0)  # compiles for any batch size
    sizes = [working_mib(small), working_mib(batch)]
    spread = Workload(base)
    spread.flat.mul_(10)
    spread.shape = base._replace(rows=10 * base.rows)
    times = each_after(batch, small, Ours(spread), base.rounds)
    limits = each_after(batch, Limit(small.work).step, Limit(spread).step, base.rounds)
    rows.append(["ten times the rows, as many distinct ids, ms", times["base"], times["rows"]])
    rows.append(["the limit at ten times the rows, ms", limits["base"], limits["rows"]])
    rows.append(["ten times the batch, ms", times["base"], times["batch"]])
    rows.append(["ten times the batch, working MiB", *sizes])
    del small, batch

    hot = Workload(Shape(1, 500_000, (64,), 16_384, 20, 0))
    hot.flat[torch.rand(hot.flat.shape) < 0.9] = 400_000
    threads = torch.get_num_threads()
    times = interleaved({count: on_threads(count, Ours(hot)) for count in (2, 1)}, base.rounds)
    torch.set_num_threads(threads)
    rows.append(["one table, 90% of ids alike: 2 threads, then 1, ms", times[2], times[1]])
    show("Growth", ["change", "before", "after", "ratio"], [[*row, row[2] / row[1]] for row in rows])  # type: ignore[operator]

    last = 2**24 + 4
    emb = pe.init({"t": pe.Table(last + 1, 128, dtype=torch.float16)}, {"f": pe.Feature("t")}, pe.sgd(1))
    ids = {"f": torch.tensor([last])}
    row = pe.lookup(emb, ids)
    assert torch.equal(row["f"][0], emb.table("t")[last].float()) and row["f"].any()
    assert not pe.update(emb, ids, row).table("t")[last].any()
    print(f"\nThe last row of a table of {128 * (last + 1):,} elements reads and updates correctly.")
