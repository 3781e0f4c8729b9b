"""What keeping and revisiting old states costs."""

from __future__ import annotations

import collections

import pure_embed as pe

from .measuring import interleaved, reset_peak, resident_mib, show
from .workloads import SHAPES, Ours, Workload, step


def time_travel(work: Workload) -> None:
    run, fixed, donating = Ours(work), work.state(), Ours(work, None, pe.jit(step, donate=True))
    contenders = {"usual": run, "again": lambda i: run.compiled(fixed, work.ids[i], work.grads), "donating": donating}
    times = interleaved(contenders, work.shape.rounds)
    columns = ["usual loop", "again from one state", "`donate=True`", "again over usual"]
    show("A step on `skewed`, ms", columns, [[*times.values(), times["again"] / times["usual"]]])


def main() -> None:
    time_travel(work := Workload(SHAPES["skewed"]))
    run = Ours(work)
    tables = sum(table.rows * (table.dim + 1) * 4 for table in run.state.tables.values()) / 2**20
    sizes = []
    for number in range(1001):
        run(number)
        sizes.append(resident_mib())
    start = reset_peak()
    recent: collections.deque[pe.Embeddings] = collections.deque(maxlen=5)
    for number in range(100):
        recent.append(run.state)
        run(number)
    last_five = resident_mib(peak=True) - start
    recent.clear()
    first = run.state
    for number in range(10_000):
        run(number)
    held = (resident_mib(peak=True) - start + tables) / tables
    assert run.state.step - first.step == 10_000
    rows = [
        ["the tables and their slots", tables],
        ["the process at step 10", sizes[10]],
        ["the process at step 1,000", sizes[1000]],
        ["more for holding each of the last 5 states", last_five],
        ["peak while holding one state for 10,000 steps, in tables", held],
    ]
    show("Memory on `skewed`, MiB", ["what", "size"], rows)
