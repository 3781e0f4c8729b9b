"""Sets memory aside for a new state, and fills its tables a stretch of rows at a time."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import torch
from torch import Tensor

from pure_embed_kernels import back_ends, noise
from pure_embed_kernels.call.counters import FAULTS_WIDTH, FIRST_COUNT, SKIPPED_STEPS, SWEEP_MARK
from pure_embed_kernels.call.key_index import EVICTED, REFUSED, STORED
from pure_embed_kernels.call.layout import Group
from pure_embed_kernels.call.named_buffers import KEYS, WEIGHTS, BufferName
from pure_embed_kernels.call.row_format import FROZEN, INIT_SCALE
from pure_embed_kernels.memory.allocation import CPU, allocate
from pure_embed_kernels.memory.placement import Place
from pure_embed_kernels.memory.streams import device_constant
from pure_embed_kernels.private_torch.transforms import is_plain_eager
from pure_embed_kernels.reference.first_values import first_rows, first_weights
from pure_embed_kernels.reference.key_index import TorchKeys

from .extents import Occupancy, layout_now
from .placement import Places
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
    return blank_like(emb, intern(empty, spec.features, spec.usages))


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
    return math.prod(members) * sum(each.total_rows * line.size for each in layouts for line in each.row_layouts)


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
        return [place.allocate((*members, layout.total_rows, line.width), line.dtype) for line in layout.row_layouts]
    buffers = []
    for number, line in enumerate(layout.row_layouts):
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


_CHUNK = {"cpu": 1 << 17}  # elements at a time, so that the temporaries stay in cache
_DEVICE_CHUNK = 1 << 23


def stretches(start: int, stop: int, dim: int, device: torch.device) -> Iterator[slice]:
    size = _CHUNK.get(device.type, _DEVICE_CHUNK) // dim
    return (slice(low, min(low + size, stop)) for low in range(start, stop, size))


def fill_first(
    spec: Spec, name: str, views: Mapping[BufferName, Tensor], seed: int, hyper: Tensor, start: int = 0
) -> None:
    """Gives a table's rows from `start` on their first values. `hyper` ends as a table's hyperparameters do."""
    layout, table = spec.group_of(name).layout, spec.tables[name]
    ids, columns = spec.span(name)
    key = noise.table_key(seed, 0, noise.salt(name))
    origin = layout.keying.origin if layout.keying else None
    for rows in stretches(start, len(views[WEIGHTS]), table.dim, hyper.device):
        own = (
            views[KEYS][rows, 0]
            if table.keyed
            else ids.start + torch.arange(rows.start, rows.stop, device=hyper.device)
        )
        lines = first_rows(layout.held.rows, origin, key, hyper, own)
        if len(columns) < table.dim:
            lines[0] = first_weights(key, own, hyper[INIT_SCALE], columns, table.dtype)
        for view, values in zip(views.values(), lines, strict=False):
            view[rows] = values
    if not table.keyed and table.padding_id is not None and table.padding_id in ids[start:]:
        views[WEIGHTS][table.padding_id - ids.start] = 0


def link_keys(emb: Embeddings, occupied: Mapping[str, Occupancy]) -> None:
    """Makes the index of each of these tables, whose keys and key counts are in place."""
    for group in emb._spec.groups:
        for table in layout_now(group, occupied).tables:
            if table.name not in occupied or not occupied[table.name].stored:
                continue
            kernels = back_ends.key_kernels(emb.device) if is_plain_eager() else TorchKeys
            index = group.named(emb._buffers).index.narrow(-2, table.first_row, table.rows)
            stored = emb._counters[..., emb._spec.key_counts_at[table.name] + STORED]
            for member in itertools.product(*map(range, stored.shape)):
                kernels.relink(index[member], int(stored[member]))
