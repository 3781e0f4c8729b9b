"""What a compiled step on CUDA asks of the device, counted on a simulator of it. These are counts, and not times."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

from .measuring import show
from .workloads import Joined, Ours, Shape, Workload

SHAPES = {
    "narrow": Shape(26, 100_000, (16,), 2048, 1, 0, rounds=1),
    "wide": Shape(8, 100_000, (128,), 256, 20, 0, rounds=1),
    "published": Shape(10, 16_777, (128,), 1048, 1, 0, rounds=1),  # that of `gpu_published`, at a hundredth
}
_HOST_ROUNDS = 300


def least_bytes(work: Workload, number: int) -> int:
    """Each id's row and gradient read, each bag written, and each distinct row read, written and logged."""
    shape = work.shape
    distinct = sum(len(ids.unique()) for ids in work.flat[number].cpu())
    return 4 * shape.dims[0] * (2 * work.flat[number].numel() + shape.tables * shape.batch + 3 * distinct)


def host_microseconds(step: Callable[[int], None]) -> float:
    import gpu_sim

    times = []
    for _ in range(_HOST_ROUNDS):
        with gpu_sim.skipping_kernels() as timed:
            step(0)
        times.append(timed.host_seconds)
    return 1e6 * min(times)


def measure(name: str, shape: Shape, form: type[Joined] | type[Ours]) -> list[Any]:
    import gpu_sim

    work = Workload(shape, "cuda")
    step = form(work)
    with gpu_sim.ignoring_races():
        step(0)  # compiles, and sends the descriptions of the tables
        with gpu_sim.counted() as counts:
            step(1)
    launches = counts.launches
    requested = sum(each.bytes_read + each.bytes_written for each in launches)
    return [
        name,
        "Zipf 1.15" if shape.zipf else "uniform",
        "joined" if form is Joined else "by feature",
        f"{len(launches)} + {len(counts.operations)}",
        len(counts.waits),
        requested / 1e6,
        requested / least_bytes(work, 1),
        sum(each.instructions for each in launches) / work.flat[1].numel(),
        max(each.registers for each in launches),
        sum(each.stack_bytes for each in launches),
        host_microseconds(step),
    ]


def rows() -> Iterator[list[Any]]:
    for name, shape in SHAPES.items():
        yield measure(name, shape, Ours)
        yield measure(name, shape, Joined)
        yield measure(name, shape._replace(zipf=1.15), Joined)


def main() -> None:
    if importlib.util.find_spec("gpu_sim") is None:
        print("\nThis is not running on the simulator of a GPU, so nothing was counted.")
        return
    columns = ["shape", "ids", "form", "launches + torch operations", "waits", "MB requested", "over the least"]
    columns += ["warp instructions an id", "most registers", "bytes spilled", "host alone, µs"]
    show("A compiled step on the simulator: counts, and not times on a GPU", columns, rows())
