"""What the host knows of keyed tables' sizes. A description has only their first rooms, so growing keeps it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..call.keying import CENSUS_WIDTH, MAX_ROOM, ROOM, STORED
from ..call.layout import Group, kept_with_group, with_sizes
from ..memory import SharedConstant

_OUTLOOKS = "pure_embed_outlooks"


class Outlook(NamedTuple):
    """For each table of a group."""

    rooms: tuple[int, ...]
    most_stored: tuple[int, ...]  # no member has more keys


def read_outlook(group: Group, counters: Tensor) -> Outlook:
    """It waits for the device."""
    assert group.keying is not None
    members = counters.reshape(-1, counters.shape[-1]).tolist()
    rooms = {tuple(numbers[at + ROOM] for at in group.keying.census) for numbers in members}
    if len(rooms) > 1:
        raise ValueError(
            f"In this stack, table {group.tables[0].name!r} or one like it has grown to unlike sizes. "
            "Give the members the same room with pe.resize, and then stack them."
        )
    stored = [[numbers[at + STORED] for numbers in members] for at in group.keying.census]
    outlook = Outlook(rooms.pop(), tuple(map(max, stored)))
    for counts, room in zip(stored, outlook.rooms, strict=True):
        if not 0 <= min(counts) <= max(counts) <= room <= MAX_ROOM:
            raise _damaged(group)
    return outlook


def _damaged(group: Group) -> ValueError:
    return ValueError(
        f"The counters of table {group.tables[0].name!r} do not fit its buffers. "
        "The leaves of a keyed table belong together, and its integers cannot be averaged or mixed with others."
    )


def _remembered(counters: Tensor) -> dict[int, Outlook]:
    """On their storage, as that passes through graphs and transforms, and its attributes are never pickled."""
    views = counters.untyped_storage().__dict__.setdefault(_OUTLOOKS, {})
    return views.setdefault((counters.storage_offset(), counters.numel()), {})


def outlook_of(group: Group, counters: Tensor) -> Outlook:
    """It waits for a device only for counters that no update made."""
    assert group.keying is not None
    if counters.is_cpu:
        return read_outlook(group, counters)
    known = _remembered(counters)
    if group.keying.census[0] not in known:
        known[group.keying.census[0]] = read_outlook(group, counters)
    return known[group.keying.census[0]]


def pass_on(group: Group, counters: Tensor, new_counters: Tensor, outlook: Outlook) -> None:
    """Remembers this group's outlook after an update, and that of the others as it was."""
    assert group.keying is not None
    known = _remembered(new_counters)
    known |= _remembered(counters) | known
    known[group.keying.census[0]] = outlook


def sized(group: Group, buffer: Tensor, counters: Tensor) -> Group:
    """`group` with the rooms that its tables have grown to."""
    if buffer.shape[-2] == group.total_rows:
        return group
    grown = with_rooms(group, outlook_of(group, counters).rooms)
    require_fit(grown, buffer)
    return grown


def require_fit(group: Group, buffer: Tensor) -> None:
    if buffer.shape[-2] != group.total_rows:
        raise _damaged(group)


@kept_with_group
def with_rooms(group: Group, rooms: Sequence[int]) -> Group:
    return with_sizes(group, rooms)


@kept_with_group
def census_places(group: Group) -> SharedConstant:
    """`[CENSUS_WIDTH, tables]`: where each number lies among the counters."""
    assert group.keying is not None
    return SharedConstant([[at + column for at in group.keying.census] for column in range(CENSUS_WIDTH)])
