"""Sets memory aside for a state that is yet to be filled."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import FAULTS, FAULTS_WIDTH
from pure_embed_kernels.call.keying import EVICTED, REFUSED
from pure_embed_kernels.call.layout import Group
from pure_embed_kernels.call.rows import FROZEN, INIT_SCALE
from pure_embed_kernels.memory import allocate, device_constant

from .extents import Occupancy, layout_now
from .spec import Spec, TableGroup
from .state import Embeddings

_AS_DESCRIBED: Mapping[str, Occupancy] = MappingProxyType({})  # keyed tables are empty, and have their first rooms


def blank(
    spec: Spec,
    device: torch.device,
    members: tuple[int, ...] = (),
    buffers: tuple[Tensor, ...] | None = None,
    occupied: Mapping[str, Occupancy] = _AS_DESCRIBED,
) -> Embeddings:
    """At step 0, with unfilled hyperparameters and, unless `buffers` are given, tables."""
    shapes = [(*members, len(group.layout.tables), group.layout.hyper_count) for group in spec.groups]
    hyper = tuple(torch.empty(shape, dtype=torch.float64, device=device) for shape in shapes)
    buffers = buffers or new_buffers(spec, device, members, occupied)
    return Embeddings(spec, buffers, hyper, new_counters(spec, 0, device, members, occupied))


def blank_like(emb: Embeddings, spec: Spec, occupied: Mapping[str, Occupancy] = _AS_DESCRIBED) -> Embeddings:
    """The hyperparameters and counters of `emb` under another spec, with tables that are yet to be filled."""
    result = blank(spec, emb.device, tuple(emb._counters.shape[:-1]), occupied=occupied)
    copy_counters(emb, result)
    for name in spec.tables:
        copy_hyper(emb, result, name)
    return result


def copy_counters(source: Embeddings, target: Embeddings) -> None:
    """Those that both have, except how full each keyed table is."""
    old, new = source._spec, target._spec
    pairs = [(at, at) for at in range(FAULTS)]
    for name in new.counter_of.keys() & old.counter_of.keys():
        pairs += [(old.counter_of[name] + at, new.counter_of[name] + at) for at in range(FAULTS_WIDTH)]
    for name in new.census_of.keys() & old.census_of.keys():
        pairs += [(old.census_of[name] + at, new.census_of[name] + at) for at in (EVICTED, REFUSED)]
    theirs, ours = device_constant(pairs, target.device).unbind(-1)
    target._counters[..., ours] = source._counters.to(target.device)[..., theirs]


def hyper_row(emb: Embeddings, name: str) -> Tensor:
    """A view of all of a table's hyperparameters."""
    group, table = emb._spec.index(name)
    return emb._hyper[group][..., table, :]


def copy_hyper(source: Embeddings, target: Embeddings, name: str) -> None:
    """The table has one optimizer in both, or else `target` is frozen."""
    old, new = hyper_row(source, name).detach(), hyper_row(target, name)
    if not target._spec.is_frozen:
        new.copy_(old)
        return
    new[..., FROZEN] = 1
    new[..., INIT_SCALE:] = old[..., INIT_SCALE:]


def new_counters(
    spec: Spec,
    seed: int,
    device: torch.device,
    members: tuple[int, ...] = (),
    occupied: Mapping[str, Occupancy] = _AS_DESCRIBED,
) -> Tensor:
    numbers = [0, seed]
    for name in spec.census_of:
        room, stored = occupied.get(name) or (len(spec.span(name)[0]), 0)
        numbers += [room, stored, 0, 0]
    no_faults = (0, torch.iinfo(torch.int64).min, 0) * len(spec.counter_of)
    return device_constant([*numbers, *no_faults], device).repeat(*members, 1)


def new_buffers(
    spec: Spec,
    device: torch.device,
    members: tuple[int, ...] = (),
    occupied: Mapping[str, Occupancy] = _AS_DESCRIBED,
    groups: Sequence[TableGroup] | None = None,
) -> tuple[Tensor, ...]:
    """Those of all groups, or of these. Stamps and keyed tables are zeros, and the rest is unfilled.

    Tables that cannot fit are refused here, before the system kills the process for touching them.
    """
    layouts = [layout_now(group, occupied) for group in groups or spec.groups]
    needed = math.prod(members) * sum(each.total_rows * line.size for each in layouts for line in each.lines)
    table, dim = max(
        ((table, each.rows.dim) for each in layouts for table in each.tables), key=lambda x: x[0].rows * x[1]
    )
    refusal = MemoryError(
        f"The tables are too large to allocate: with their optimizer slots they need {needed / 2**30:,.1f} GiB of "
        f"memory on {device}. The largest is table {table.name!r}, of {table.rows:,} rows by {dim}."
    )
    if device.type == "cpu" and needed > free_host_memory():
        raise refusal
    try:
        return tuple(buffer for layout in layouts for buffer in _buffers_of(layout, device, members))
    except RuntimeError as error:
        raise refusal from error


def _buffers_of(layout: Group, device: torch.device, members: tuple[int, ...]) -> list[Tensor]:
    buffers = [allocate((*members, layout.total_rows, line.width), line.dtype, device) for line in layout.lines]
    for buffer in buffers if layout.keying else buffers[len(layout.rows.learned) :]:
        buffer.zero_()
    return buffers


def free_host_memory() -> float:
    """On Linux, which promises memory that it does not have. Elsewhere the allocation itself fails."""
    system, container = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    free = re.findall(r"(?:MemAvailable|SwapFree):\s*(\d+) kB", system.read_text()) if system.exists() else []
    limit = container.read_text().strip() if container.exists() else "max"
    return min(1024 * sum(map(int, free)) if free else math.inf, math.inf if limit == "max" else int(limit))
