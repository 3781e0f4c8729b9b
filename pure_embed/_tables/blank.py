"""Sets memory aside for a state that is yet to be filled."""

from __future__ import annotations

import math
import re
from pathlib import Path

import torch
from torch import Tensor

from pure_embed_kernels.memory import allocate, device_constant

from .spec import Spec
from .state import Embeddings


def blank(
    spec: Spec, device: torch.device, members: tuple[int, ...] = (), buffers: tuple[Tensor, ...] | None = None
) -> Embeddings:
    """At step 0, with unfilled hyperparameters and, unless `buffers` are given, tables."""
    shapes = [(*members, len(group.layout.tables), group.layout.hyper_count) for group in spec.groups]
    hyper = tuple(torch.empty(shape, dtype=torch.float64, device=device) for shape in shapes)
    return Embeddings(
        spec, buffers or new_buffers(spec, device, members), hyper, new_counters(spec, 0, device, members)
    )


def new_counters(spec: Spec, seed: int, device: torch.device, members: tuple[int, ...] = ()) -> Tensor:
    no_faults = (0, torch.iinfo(torch.int64).min, 0) * len(spec.counter_of)
    return device_constant([0, seed, *no_faults], device).repeat(*members, 1)


def new_buffers(spec: Spec, device: torch.device, members: tuple[int, ...] = ()) -> tuple[Tensor, ...]:
    """Unfilled. Tables that cannot fit are refused here, before the system kills the process for touching them."""
    held = [group.layout.held for group in spec.groups]
    shapes = [((*members, group.total_rows, line.width), line.dtype) for group in held for line in group.rows.lines]
    needed = sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes)
    name, table = max(spec.tables.items(), key=lambda item: item[1].rows * item[1].dim)
    refusal = MemoryError(
        f"The tables are too large to allocate: with their optimizer slots they need {needed / 2**30:,.1f} GiB of "
        f"memory on {device}. The largest is table {name!r}, of {table.rows:,} rows by {table.dim}."
    )
    if device.type == "cpu" and needed > free_host_memory():
        raise refusal
    try:
        return tuple(allocate(shape, dtype, device) for shape, dtype in shapes)
    except RuntimeError as error:
        raise refusal from error


def free_host_memory() -> float:
    """On Linux, which promises memory that it does not have. Elsewhere the allocation itself fails."""
    system, container = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    free = re.findall(r"(?:MemAvailable|SwapFree):\s*(\d+) kB", system.read_text()) if system.exists() else []
    limit = container.read_text().strip() if container.exists() else "max"
    return min(1024 * sum(map(int, free)) if free else math.inf, math.inf if limit == "max" else int(limit))
