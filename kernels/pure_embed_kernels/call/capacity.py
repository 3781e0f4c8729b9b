"""Tracks on the host how full keyed tables are.

A spec has only the capacities that its tables started with, so a table that grows keeps its spec and its compiled code.
The present capacities are among the counters, which on a GPU cannot be read without waiting.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .key_index import CAPACITY, MAX_CAPACITY, STORED
from .layout import Group, kept_with_group, with_sizes

_FILLS_ATTRIBUTE = "pure_embed_fill"


class Fill(NamedTuple):
    """The capacity and the number of keys of each table of a group."""

    capacities: tuple[int, ...]
    most_stored: tuple[int, ...]  # no member has more keys


def read_fill(group: Group, counters: Tensor) -> Fill:
    """Reads the fill from the counters, which waits for the device."""
    assert group.keying is not None
    members = counters.reshape(-1, counters.shape[-1]).tolist()
    capacities = {tuple(member[start + CAPACITY] for start in group.keying.counts_at) for member in members}
    if len(capacities) > 1:
        raise ValueError(
            f"In this stack, table {group.tables[0].name!r} or one like it has grown to unlike sizes. "
            "Give the members the same capacity with pe.resize, and then stack them."
        )
    stored = [[member[start + STORED] for member in members] for start in group.keying.counts_at]
    fill = Fill(capacities.pop(), tuple(map(max, stored)))
    for counts, capacity in zip(stored, fill.capacities, strict=True):
        if not 0 <= min(counts) <= max(counts) <= capacity <= MAX_CAPACITY:
            raise damaged(group)
    return fill


def damaged(group: Group) -> ValueError:
    return ValueError(
        f"The counters of table {group.tables[0].name!r} do not fit its buffers. "
        "The leaves of a keyed table belong together, and its integers cannot be averaged or mixed with others."
    )


def _recorded_fills(counters: Tensor) -> dict[int, Fill]:
    """Returns the fills recorded for these counters, by where each group's key counts start.

    They are kept on the storage, as that passes through graphs and transforms, and its attributes are never pickled.
    """
    by_member = counters.untyped_storage().__dict__.setdefault(_FILLS_ATTRIBUTE, {})
    return by_member.setdefault(counters.storage_offset(), {})


def known_fill(group: Group, counters: Tensor) -> Fill:
    """Returns the fill of one member. It waits for a device only for counters that no update has made."""
    assert group.keying is not None
    if counters.is_cpu:
        return read_fill(group, counters)
    fills = _recorded_fills(counters)
    group_key = group.keying.counts_at[0]
    if group_key not in fills:
        fills[group_key] = read_fill(group, counters)
    return fills[group_key]


def record_fill(group: Group, counters: Tensor, new_counters: Tensor, fill: Fill) -> None:
    """Records this group's fill after an update. Other groups keep their old fill until they record a new one."""
    assert group.keying is not None
    fills = _recorded_fills(new_counters)
    if not fills:
        fills.update(_recorded_fills(counters))
    fills[group.keying.counts_at[0]] = fill


def as_grown(group: Group, buffer: Tensor, counters: Tensor) -> Group:
    """Returns `group` with the capacities that the tables of one member have grown to."""
    if buffer.shape[-2] == group.total_rows:
        return group
    grown = with_capacities(group, known_fill(group, counters).capacities)
    require_fit(grown, buffer)
    return grown


def require_fit(group: Group, buffer: Tensor) -> None:
    if buffer.shape[-2] != group.total_rows:
        raise damaged(group)


with_capacities = kept_with_group(with_sizes)
