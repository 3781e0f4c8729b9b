"""What the host knows of how full keyed tables are.

A description has only the capacities that its tables started with, so growing them keeps it, and the compiled code.
The present ones are among the counters, which on a GPU cannot be read without waiting.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .key_index import CAPACITY, MAX_CAPACITY, STORED
from .layout import Group, kept_with_group, with_sizes

_NOTES = "pure_embed_fill"


class Fill(NamedTuple):
    """Has a number for each table of a group."""

    capacities: tuple[int, ...]
    most_stored: tuple[int, ...]  # no member has more keys


def read_fill(group: Group, counters: Tensor) -> Fill:
    """It waits for the device."""
    assert group.keying is not None
    members = counters.reshape(-1, counters.shape[-1]).tolist()
    capacities = {tuple(numbers[at + CAPACITY] for at in group.keying.counts_at) for numbers in members}
    if len(capacities) > 1:
        raise ValueError(
            f"In this stack, table {group.tables[0].name!r} or one like it has grown to unlike sizes. "
            "Give the members the same capacity with pe.resize, and then stack them."
        )
    stored = [[numbers[at + STORED] for numbers in members] for at in group.keying.counts_at]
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


def _notes(counters: Tensor) -> dict[int, Fill]:
    """They lie on the storage, as that passes through graphs and transforms, and its attributes are never pickled."""
    by_member = counters.untyped_storage().__dict__.setdefault(_NOTES, {})
    return by_member.setdefault(counters.storage_offset(), {})


def known_fill(group: Group, counters: Tensor) -> Fill:
    """Returns the fill of one member. It waits for a device only for counters that no update has made."""
    assert group.keying is not None
    if counters.is_cpu:
        return read_fill(group, counters)
    notes = _notes(counters)
    name = group.keying.counts_at[0]
    if name not in notes:
        notes[name] = read_fill(group, counters)
    return notes[name]


def note_fill(group: Group, counters: Tensor, new_counters: Tensor, fill: Fill) -> None:
    """Notes this group's fill after an update. That of the other groups is as it was, unless they note their own."""
    assert group.keying is not None
    notes = _notes(new_counters)
    if not notes:
        notes.update(_notes(counters))
    notes[group.keying.counts_at[0]] = fill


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
