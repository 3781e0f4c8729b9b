"""Sets memory aside for a state that is yet to be filled."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import FAULTS_WIDTH, FIRST_COUNT, SKIPPED_STEPS, SWEEP_MARK
from pure_embed_kernels.call.keying import EVICTED, REFUSED
from pure_embed_kernels.call.layout import Group
from pure_embed_kernels.call.rows import FROZEN, INIT_SCALE
from pure_embed_kernels.memory import CPU, allocate
from pure_embed_kernels.places import Place
from pure_embed_kernels.streams import device_constant

from .extents import Occupancy, layout_now
from .placing import Places
from .spec import Spec, TableGroup, intern
from .state import Embeddings

_AS_DESCRIBED: Mapping[str, Occupancy] = MappingProxyType({})  # keyed tables are empty, and have their first capacities
_RESIDENT: Places = MappingProxyType({})


def blank(
    spec: Spec,
    device: torch.device,
    members: tuple[int, ...] = (),
    buffers: tuple[Tensor, ...] | None = None,
    occupied: Mapping[str, Occupancy] = _AS_DESCRIBED,
    places: Places = _RESIDENT,
) -> Embeddings:
    """At step 0, with unfilled hyperparameters and, unless `buffers` are given, tables."""
    shapes = [(*members, len(group.layout.tables), group.layout.hyper_count) for group in spec.groups]
    hyper = tuple(torch.empty(shape, dtype=torch.float64, device=device) for shape in shapes)
    buffers = buffers or new_buffers(spec, device, members, occupied, places)
    return Embeddings(spec, buffers, hyper, new_counters(spec, 0, device, members, occupied))


def blank_like(
    emb: Embeddings, spec: Spec, occupied: Mapping[str, Occupancy] = _AS_DESCRIBED, places: Places = _RESIDENT
) -> Embeddings:
    """The hyperparameters and counters of `emb` under another spec, with tables that are yet to be filled."""
    result = blank(spec, emb.device, tuple(emb._counters.shape[:-1]), occupied=occupied, places=places)
    copy_counters(emb, result)
    for name in spec.tables:
        copy_hyper(emb, result, name)
    return result


def without_rows(emb: Embeddings) -> Embeddings:
    """Returns all of `emb` but its tables' rows, in a state that is not sharded."""
    spec = emb._spec
    empty = {name: dataclasses.replace(table, rows=0) for name, table in spec.tables.items()}
    return blank_like(emb, intern(empty, spec.features, spec.modes))


def copy_counters(source: Embeddings, target: Embeddings) -> None:
    """Those that both have, except how full each keyed table is."""
    old, new = source._spec, target._spec
    pairs = [(at, at) for at in (*range(FIRST_COUNT), SKIPPED_STEPS, SWEEP_MARK)]
    for name in new.counter_of.keys() & old.counter_of.keys():
        pairs += [(old.counter_of[name] + at, new.counter_of[name] + at) for at in range(FAULTS_WIDTH)]
    for name in new.key_counts_at.keys() & old.key_counts_at.keys():
        pairs += [(old.key_counts_at[name] + at, new.key_counts_at[name] + at) for at in (EVICTED, REFUSED)]
    for name in new.source_offset_at.keys() & old.source_offset_at.keys():
        pairs.append((old.source_offset_at[name], new.source_offset_at[name]))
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
    if device.type == "mps":
        raise ValueError(
            "Tables cannot lie on 'mps', which has no float64 for their hyperparameters. Use the CPU or CUDA."
        )
    numbers = [0, seed]
    for name in spec.key_counts_at:
        capacity, stored = occupied.get(name) or (len(spec.span(name)[0]), 0)
        numbers += [capacity, stored, 0, 0]
    numbers += [0] * len(spec.source_offset_at)
    lowest = torch.iinfo(torch.int64).min
    numbers += [0, lowest, 0] * len(spec.counter_of)
    numbers += [0, lowest, 0]  # the last three, as stored states have them
    return device_constant(numbers, device).repeat(*members, 1)


def new_buffers(
    spec: Spec,
    device: torch.device,
    members: tuple[int, ...] = (),
    occupied: Mapping[str, Occupancy] = _AS_DESCRIBED,
    places: Places = _RESIDENT,
    groups: Sequence[TableGroup] | None = None,
) -> tuple[Tensor, ...]:
    """Those of all groups, or of these. Stamps and keyed tables are zeros, and the rest is unfilled.

    Tables that cannot fit are refused here, before the system kills the process for touching them.
    """
    layouts = {layout_now(each, occupied): places.get(each.layout.tables[0].name) for each in groups or spec.groups}
    on_device = [layout for layout, place in layouts.items() if place is None]
    pinned = [layout for layout, place in layouts.items() if place is not None and place.folder is None]
    on_host = on_device if device.type == "cpu" else pinned
    if _bytes_of(on_host, members) > free_host_memory():
        raise _too_large(on_host, members, CPU)
    buffers: list[Tensor] = []
    for layout, place in layouts.items():
        try:
            buffers += _buffers_of(layout, device, members, place)
        except RuntimeError as error:
            raise _too_large([layout] if place else on_device, members, CPU if place else device) from error
    return tuple(buffers)


def _bytes_of(layouts: Sequence[Group], members: tuple[int, ...]) -> int:
    return math.prod(members) * sum(each.total_rows * line.size for each in layouts for line in each.lines)


def _too_large(layouts: Sequence[Group], members: tuple[int, ...], device: torch.device) -> MemoryError:
    sizes = [(table.rows, each.rows.dim, table.name) for each in layouts for table in each.tables]
    rows, dim, name = max(sizes, key=lambda size: size[0] * size[1])
    return MemoryError(
        f"The tables are too large to allocate: with their optimizer slots they need "
        f"{_bytes_of(layouts, members) / 2**30:,.1f} GiB of memory on {device}. "
        f"The largest is table {name!r}, of {rows:,} rows by {dim}. `place` can put a table elsewhere."
    )


def _buffers_of(layout: Group, device: torch.device, members: tuple[int, ...], place: Place | None) -> list[Tensor]:
    if place is not None and place.folder is not None:
        return [place.allocate((*members, layout.total_rows, line.width), line.dtype) for line in layout.lines]
    buffers = []
    for number, line in enumerate(layout.lines):
        shape = (*members, layout.total_rows, line.width)
        is_learned = number < len(layout.rows.learned)  # stamps and the index stay on a GPU, where torch works on them
        buffer = place.allocate(shape, line.dtype) if place and is_learned else allocate(shape, line.dtype, device)
        buffers.append(buffer if is_learned and not layout.keying else buffer.zero_())
    return buffers


def free_host_memory() -> float:
    """On Linux, which promises memory that it does not have. Elsewhere the allocation itself fails."""
    system, container = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    free = re.findall(r"(?:MemAvailable|SwapFree):\s*(\d+) kB", system.read_text()) if system.exists() else []
    limit = container.read_text().strip() if container.exists() else "max"
    return min(1024 * sum(map(int, free)) if free else math.inf, math.inf if limit == "max" else int(limit))
