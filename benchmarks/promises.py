"""Costs that must stay flat: of two states used in turn, of varied requests, of dropped states, and of many tables."""

from __future__ import annotations

import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import pure_embed as pe

from .measuring import interleaved, resident_mib, show


def teacher_and_student() -> list[object]:
    teacher = student = pe.init({"t": pe.Table(200_000, 32)}, {"f": pe.Feature("t")}, pe.adam())
    times = []
    for _ in range(400):
        ids = {"f": torch.randint(200_000, (256,))}
        start = time.perf_counter()
        student = pe.update(student, ids, pe.lookup(teacher, ids))
        times.append(1e3 * (time.perf_counter() - start))
    early, late = statistics.median(times[20:40]), statistics.median(times[-20:])
    return ["a student's step with its teacher's lookup, ms: step 30, then 390", early, late]


def memory_over(count: int, work: Callable[[], object]) -> list[float]:
    """Resident MiB after a tenth of the rounds, and after all."""
    sizes = []
    for rounds in (count // 10, count - count // 10):
        for _ in range(rounds):
            work()
        gc.collect()
        sizes.append(resident_mib())
    return sizes


def varied_requests() -> list[object]:
    features = {f"f{i}": pe.Feature("t") for i in range(40)}
    emb = pe.freeze(pe.init({"t": pe.Table(1000, 32)}, features, pe.sgd()))
    rng = random.Random(0)

    def request() -> None:
        bags = rng.randint(1, 20)
        pe.lookup(emb, {name: torch.zeros(bags, dtype=torch.int64) for name in rng.sample(list(features), 3)})

    return ["MiB after 10,000 requests of varied features and sizes, then 100,000", *memory_over(100_000, request)]


def dropped_states() -> list[object]:
    def make_and_drop() -> None:
        owned = torch.ones(100_000)
        optimizer = pe.adam(schedule=lambda step: owned[0])
        emb, ids = pe.init({"t": pe.Table(99, 32)}, {"f": pe.Feature("t")}, optimizer), {"f": torch.tensor([0])}
        pe.update(emb, ids, pe.lookup(emb, ids))

    return ["MiB after 100 states with schedules of their own, then 1,000", *memory_over(1000, make_and_drop)]


def by_tables(folder: Path) -> list[list[object]]:
    def new(count: int) -> pe.Embeddings:
        tables = {f"t{i}": pe.Table(20, 8) for i in range(count)}
        return pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.adam())

    states = {count: new(count) for count in (200, 2000)}
    actions: dict[str, Callable[[int], object]] = {
        "init": new,
        "freeze": lambda count: pe.freeze(states[count]),
        "quantize": lambda count: pe.quantize(states[count], 8),
        "save": lambda count: pe.save(states[count], folder / str(count)),
        "load": lambda count: pe.load(folder / str(count)),
    }
    rows: list[list[object]] = []
    for name, action in actions.items():
        times = interleaved({n: lambda _, n=n, run=action: run(n) for n in states}, rounds=3, warm_up=0)
        rows.append([f"`{name}`, ms: 200 tables, then 2,000", *times.values()])
    return rows


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [teacher_and_student(), varied_requests(), dropped_states(), *by_tables(Path(folder))]
    show("Costs that stay flat, or in proportion", ["what", "first", "then"], rows)
