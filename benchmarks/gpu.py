"""The CUDA kernels at FBGEMM's default shape, beside the copy bandwidth, torch and (where installed) FBGEMM."""

from __future__ import annotations

import functools
import importlib.metadata
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

import pure_embed as pe

from .measuring import WARM_UP, show
from .workloads import Fbgemm, Joined, Shape, Torch, Workload, assert_agreement

SHAPES = [Shape(32, 100_000, (128,), batch, 20, zipf, rounds=10) for batch in (512, 8192) for zipf in (0, 1.15)]
_BUSY_CYCLES = 20_000_000  # about 10 ms, which is longer than the host takes to queue any contender's step


class Timing(NamedTuple):
    """In ms."""

    device: float
    host: float
    whole: float  # from an idle device to an idle device


def _time_once(run: Callable[[], object], device_is_busy: bool) -> Timing:
    """A busy device starts only when all the work is queued, so its time then has no gaps for the host."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    if device_is_busy:
        torch.cuda._sleep(_BUSY_CYCLES)
    start.record()
    began = time.perf_counter()
    run()
    queued = time.perf_counter()
    end.record()
    torch.cuda.synchronize()
    return Timing(start.elapsed_time(end), 1e3 * (queued - began), 1e3 * (time.perf_counter() - began))


def timed(contenders: Mapping[str, Callable[[int], object]], rounds: int) -> dict[str, Timing]:
    """They take turns, and the device is busy in every other round."""
    found: dict[str, list[Timing]] = {name: [] for name in contenders}
    for number in range(WARM_UP + rounds):
        for name, run in contenders.items():
            found[name].append(_time_once(functools.partial(run, number), device_is_busy=number % 2 == 0))
    medians = {}
    for name, timings in found.items():
        busy, idle = timings[WARM_UP::2], timings[WARM_UP + 1 :: 2]
        medians[name] = Timing(
            device=statistics.median(each.device for each in busy),
            host=statistics.median(each.host for each in idle),
            whole=statistics.median(each.whole for each in idle),
        )
    return medians


def has_fbgemm_for_cuda() -> bool:
    names = importlib.metadata.packages_distributions().get("fbgemm_gpu", [])
    return any("cpu" not in name for name in names)


def measure(shape: Shape) -> list[Any]:
    work = Workload(shape, "cuda")
    ours = Joined(work)
    lookup = pe.jit(lambda emb, ids: pe.lookup(emb, ids, joined=True))
    update = pe.jit(pe.update)
    updated = [work.state()]
    source = torch.empty(shape.tables * shape.rows * shape.dims[0], device="cuda")
    target = torch.empty_like(source)
    contenders: dict[str, Callable[[int], object]] = {
        "copy": lambda _: target.copy_(source),
        "lookup": lambda number: lookup(ours.state, work.columns[number]),
        "update": lambda number: updated.append(update(updated.pop(), work.columns[number], work.grad)),
        "step": ours,
        "torch": Torch(work, ours.state),
    }
    fbgemm = Fbgemm(work, ours.state) if has_fbgemm_for_cuda() else None
    times = timed(contenders | ({"fbgemm": fbgemm} if fbgemm else {}), shape.rounds)
    pe.check(ours.state)
    if fbgemm:
        assert_agreement(ours, fbgemm)

    # As FBGEMM's benchmark counts: every id's row and the output, and twice that for the update.
    moved = 4 * shape.batch * shape.tables * shape.dims[0] * (shape.length + 1)
    copying = 2 * source.nbytes / times["copy"].device
    step = times["step"]
    return [
        shape.batch,
        shape.zipf or "uniform",
        copying / 1e6,
        f"{moved / times['lookup'].device / copying:.0%}",
        f"{2 * moved / times['update'].device / copying:.0%}",
        step.device,
        step.host,
        step.whole,
        times["torch"].whole / step.whole,
        times["fbgemm"].whole / step.whole if fbgemm else "not installed",
    ]


def main() -> None:
    if not torch.cuda.is_available():
        print("\nThere is no GPU, so the CUDA section did not run.")
        return
    columns = ["batch", "Zipf", "copy GB/s", "lookup of copy", "update of copy"]
    columns += ["step: device", "host", "whole", "vs torch", "vs FBGEMM"]
    show(f"{torch.cuda.get_device_name()}, ms", columns, map(measure, SHAPES))
