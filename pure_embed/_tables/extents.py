"""Finds where each table lies in its group's buffers. For a keyed table that depends on the counters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from pure_embed_kernels.call.capacity import read_fill, require_fit, with_capacities
from pure_embed_kernels.call.layout import Group
from pure_embed_kernels.call.named_buffers import KEYS, BufferName
from pure_embed_kernels.memory.placement import before_host_access
from pure_embed_kernels.private_torch.modes import is_compiling
from pure_embed_kernels.private_torch.transforms import is_under_vmap

from .spec import Spec, TableGroup


class Occupancy(NamedTuple):
    """How full a keyed table is in this process."""

    capacity: int
    stored: int  # for a stack, the most in any member


def require_known_counts(spec: Spec) -> None:
    if spec.key_counts_at and (is_compiling() or is_under_vmap()):
        raise ValueError(
            f"How many keys table {next(iter(spec.key_counts_at))!r} has is not known under a compiler or vmap. "
            "Read its rows with `lookup` there, or make this call outside."
        )


def occupancies(spec: Spec, buffers: Sequence[Tensor], counters: Tensor) -> dict[str, Occupancy]:
    """Returns the occupancy of each keyed table. If there are any, it waits for the device."""
    require_known_counts(spec)
    found: dict[str, Occupancy] = {}
    for group in spec.groups:
        held = group.layout.held
        if held.keying:
            capacities, stored = read_fill(held, counters)
            require_fit(with_capacities(held, capacities), group.named(buffers).weights)
            for table, capacity, count in zip(held.tables, capacities, stored, strict=True):
                found[table.name] = Occupancy(capacity, count)
    return found


def layout_now(group: TableGroup, occupied: Mapping[str, Occupancy]) -> Group:
    """Returns the layout that this process holds. A keyed table that `occupied` leaves out has its first capacity."""
    held = group.layout.held
    if not held.keying:
        return held
    capacities = [occupied[table.name].capacity if table.name in occupied else table.rows for table in held.tables]
    return with_capacities(held, tuple(capacities))


def table_views(
    spec: Spec, buffers: Sequence[Tensor], occupied: Mapping[str, Occupancy]
) -> dict[str, dict[BufferName, Tensor]]:
    """Returns for each table the rows in use of each of its buffers: `[rows, width]`, after any axes of a stack."""
    before_host_access(buffers)
    views: dict[str, dict[BufferName, Tensor]] = {name: {} for name in spec.tables}
    for group in spec.groups:
        tables = layout_now(group, occupied).tables
        for buffer_name, buffer in group.named(buffers).items():
            pieces = (buffer[..., :1] if buffer_name == KEYS else buffer).split([table.rows for table in tables], -2)
            for table, piece in zip(tables, pieces, strict=True):
                count = occupied[table.name].stored if table.name in occupied else None
                views[table.name][buffer_name] = piece if count is None else piece[..., :count, :]
    return views
