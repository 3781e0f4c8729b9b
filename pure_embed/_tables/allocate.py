"""Allocates the buffers and counters of a new state, and fills its tables with first values, a chunk at a time."""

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

from pure_embed_kernels import devices, noise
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


def unfilled_state(
    spec: Spec,
    device: torch.device,
    members: tuple[int, ...] = (),
    buffers: tuple[Tensor, ...] | None = None,
    occupied: Mapping[str, Occupancy] = _AS_DESCRIBED,
    places: Places = _RESIDENT,
) -> Embeddings:
    """Returns a state at step 0 whose hyperparameters are unfilled, as are its tables unless `buffers` are given."""
    shapes = [(*members, len(group.layout.tables), group.layout.hyper_count) for group in spec.groups]
    hyper = tuple(torch.empty(shape, dtype=torch.float64, device=device) for shape in shapes)
    buffers = buffers or new_buffers(spec, device, members, occupied, places)
    return Embeddings(spec, buffers, hyper, new_counters(spec, 0, device, members, occupied))


def unfilled_like(
    emb: Embeddings, spec: Spec, occupied: Mapping[str, Occupancy] = _AS_DESCRIBED, places: Places = _RESIDENT
) -> Embeddings:
    """Returns a state of another spec with the hyperparameters and counters of `emb`, and with unfilled tables."""
    result = unfilled_state(spec, emb.device, tuple(emb._counters.shape[:-1]), occupied=occupied, places=places)
    copy_counters(emb, result)
    for name in spec.tables:
        copy_hyper(emb, result, name)
    return result


def without_rows(emb: Embeddings) -> Embeddings:
    """Returns all of `emb` but its tables' rows, in a state that is not sharded."""
    spec = emb._spec
    empty = {name: dataclasses.replace(table, rows=0) for name, table in spec.tables.items()}
    return unfilled_like(emb, intern(empty, spec.features, spec.usages))


def copy_counters(source: Embeddings, target: Embeddings) -> None:
    """Copies the counters that both states have, except the capacity and the number of keys of each keyed table."""
    old, new = source._spec, target._spec
    pairs = [(offset, offset) for offset in (*range(FIRST_COUNT), SKIPPED_STEPS, SWEEP_MARK)]
    for name in new.counter_of.keys() & old.counter_of.keys():
        pairs += [(old.counter_of[name] + offset, new.counter_of[name] + offset) for offset in range(FAULTS_WIDTH)]
    for name in new.key_counts_at.keys() & old.key_counts_at.keys():
        pairs += [(old.key_counts_at[name] + offset, new.key_counts_at[name] + offset) for offset in (EVICTED, REFUSED)]
    for name in new.source_offset_at.keys() & old.source_offset_at.keys():
        pairs.append((old.source_offset_at[name], new.source_offset_at[name]))
    source_indices, target_indices = device_constant(pairs, target.device).unbind(-1)
    target._counters[..., target_indices] = source._counters.to(target.device)[..., source_indices]


def hyper_row(emb: Embeddings, name: str) -> Tensor:
    """Returns a view of all of a table's hyperparameters."""
    group, table = emb._spec.index(name)
    return emb._hyper[group][..., table, :]


def copy_hyper(source: Embeddings, target: Embeddings, name: str) -> None:
    """Copies a table's hyperparameters. It must have the same optimizer in both states, unless `target` is frozen."""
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
    numbers += [0, lowest, 0]  # stored states end in three more counters, which began as these values
    return device_constant(numbers, device).repeat(*members, 1)


def new_buffers(
    spec: Spec,
    device: torch.device,
    members: tuple[int, ...] = (),
    occupied: Mapping[str, Occupancy] = _AS_DESCRIBED,
    places: Places = _RESIDENT,
    groups: Sequence[TableGroup] | None = None,
) -> tuple[Tensor, ...]:
    """Returns the buffers of `groups`, by default all. Stamps and keyed tables are zeros, and the rest is unfilled.

    Tables that cannot fit are refused here, before the system kills the process for touching them.
    """
    layouts = {layout_now(group, occupied): places.get(group.layout.tables[0].name) for group in groups or spec.groups}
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
    return math.prod(members) * sum(
        layout.total_rows * row_layout.size for layout in layouts for row_layout in layout.row_layouts
    )


def _too_large(layouts: Sequence[Group], members: tuple[int, ...], device: torch.device) -> MemoryError:
    sizes = [(table.rows, layout.rows.dim, table.name) for layout in layouts for table in layout.tables]
    rows, dim, name = max(sizes, key=lambda size: size[0] * size[1])
    return MemoryError(
        f"The tables are too large to allocate: with their optimizer slots they need "
        f"{_bytes_of(layouts, members) / 2**30:,.1f} GiB of memory on {device}. "
        f"The largest is table {name!r}, of {rows:,} rows by {dim}. `place` can put a table elsewhere."
    )


def _buffers_of(layout: Group, device: torch.device, members: tuple[int, ...], place: Place | None) -> list[Tensor]:
    if place is not None and place.folder is not None:
        return [
            place.allocate((*members, layout.total_rows, row_layout.width), row_layout.dtype)
            for row_layout in layout.row_layouts
        ]
    buffers = []
    for index, row_layout in enumerate(layout.row_layouts):
        shape = (*members, layout.total_rows, row_layout.width)
        is_learned = index < len(layout.rows.learned)
        if place and is_learned:  # stamps and the key index stay on the GPU, where torch works on them
            buffer = place.allocate(shape, row_layout.dtype)
        else:
            buffer = allocate(shape, row_layout.dtype, device)
        buffers.append(buffer if is_learned and not layout.keying else buffer.zero_())
    return buffers


def free_host_memory() -> float:
    """Returns the free bytes on Linux, which promises memory that it lacks. Elsewhere the allocation itself fails."""
    system, container = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    free = re.findall(r"(?:MemAvailable|SwapFree):\s*(\d+) kB", system.read_text()) if system.exists() else []
    limit = container.read_text().strip() if container.exists() else "max"
    free_in_system = 1024 * sum(map(int, free)) if free else math.inf
    allowed_in_container = math.inf if limit == "max" else int(limit)
    return min(free_in_system, allowed_in_container)


_CHUNK = {"cpu": 1 << 17}  # elements at a time, so that the temporaries stay in cache
_DEVICE_CHUNK = 1 << 23


def stretches(start: int, stop: int, dim: int, device: torch.device) -> Iterator[slice]:
    """Splits the rows from `start` to `stop` into slices that are small enough to work on at once."""
    size = _CHUNK.get(device.type, _DEVICE_CHUNK) // dim
    return (slice(low, min(low + size, stop)) for low in range(start, stop, size))


def fill_first(
    spec: Spec, name: str, views: Mapping[BufferName, Tensor], seed: int, hyper: Tensor, start: int = 0
) -> None:
    """Gives a table's rows from `start` on their first values. The last entries of `hyper` are `FIRST_VALUES`."""
    layout, table = spec.group_of(name).layout, spec.tables[name]
    held_rows, columns = spec.span(name)
    random_key = noise.table_key(seed, 0, noise.salt(name))
    origin = layout.keying.origin if layout.keying else None
    for rows in stretches(start, len(views[WEIGHTS]), table.dim, hyper.device):
        if table.keyed:
            row_ids = views[KEYS][rows, 0]
        else:
            row_ids = held_rows.start + torch.arange(rows.start, rows.stop, device=hyper.device)
        first_values = first_rows(layout.held.rows, origin, random_key, hyper, row_ids)
        if len(columns) < table.dim:
            first_values[0] = first_weights(random_key, row_ids, hyper[INIT_SCALE], columns, table.dtype)
        for view, values in zip(views.values(), first_values, strict=False):
            view[rows] = values
    if not table.keyed and table.padding_id is not None and table.padding_id in held_rows[start:]:
        views[WEIGHTS][table.padding_id - held_rows.start] = 0


def link_keys(emb: Embeddings, occupied: Mapping[str, Occupancy]) -> None:
    """Builds the key index of each table in `occupied`. Its keys and key counts must already have been written."""
    for group in emb._spec.groups:
        for table in layout_now(group, occupied).tables:
            if table.name not in occupied or not occupied[table.name].stored:
                continue
            kernels = devices.key_kernels(emb.device) if is_plain_eager() else TorchKeys
            index = group.named(emb._buffers).index.narrow(-2, table.first_row, table.rows)
            stored = emb._counters[..., emb._spec.key_counts_at[table.name] + STORED]
            for member in itertools.product(*map(range, stored.shape)):
                kernels.relink(index[member], int(stored[member]))
