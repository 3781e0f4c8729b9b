"""Finds the rows of a table that have changed since a step, or since an earlier state."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels.places import read_ahead

from .._history.reading import Overlay, overlay
from .._history.rewind import pinned
from .._tables.extents import layout_now
from .._tables.filling import stretches
from .._tables.shards import picked
from .._tables.spec import KEYS, LAST_CHANGED, WEIGHTS, Kind, Lines, Spec
from .._tables.state import Embeddings
from .witnesses import MOST_WITNESSES


class ChangedRows(NamedTuple):
    rows: Tensor  # ascending
    witnesses: Tensor
    sampled: int  # the first rows, which a sample may be taken from


class SinceStep:
    """Its witnesses are the last rows to change before."""

    def __init__(self, spec: Spec, since: int) -> None:
        self.since = since
        for name in spec.tables:
            if LAST_CHANGED not in spec.group_of(name).kinds:
                cause = "is frozen" if spec.is_frozen else "does not have track=True"
                raise ValueError(f"Table {name!r} {cause}, so diff's since must be the earlier state, and not a step.")

    def changes(self, name: str, now: Lines) -> ChangedRows:
        stamps = read_ahead(now[LAST_CHANGED][:, 0])
        (recent,) = (stamps >= max(self.since, 1)).nonzero(as_tuple=True)
        is_changed = stamps[recent] > self.since
        witnesses = recent[~is_changed][:MOST_WITNESSES]
        if self.since and not len(witnesses):
            latest, rows = stamps.index_fill(0, recent, 0).topk(min(MOST_WITNESSES, len(stamps)))
            witnesses = rows[latest > 0]
        return ChangedRows(recent[is_changed], witnesses.clone(), len(stamps))

    def as_it_was(self, name: str, now: Lines, rows: Tensor) -> Lines:
        """Takes rows that have not changed, as a step tells nothing of the others."""
        return picked(now, rows)


class _EarlierTable(NamedTuple):
    overlays: dict[Kind, Overlay]
    first_row: int
    used: int


class SinceState:
    """Its witnesses are the first of the changed rows."""

    def __init__(self, emb: Embeddings, since: Embeddings) -> None:
        self.emb = emb
        self.has_same_buffers = emb._spec is since._spec
        self.tables: dict[str, _EarlierTable] = {}
        occupied = since._occupancies()
        for group in since._spec.groups:
            overlays = {kind: overlay(leaf) for kind, leaf in group.named(since._buffers).items()}
            for table in layout_now(group, occupied).tables:
                used = occupied[table.name].stored if table.name in occupied else table.rows
                self.tables[table.name] = _EarlierTable(overlays, table.first_row, used)

    def changes(self, name: str, now: Lines) -> ChangedRows:
        used, device = self.tables[name].used, self.emb.device
        common = min(used, len(now[WEIGHTS]))
        suspects = self._written(name, common)
        count = common if suspects is None else len(suspects)
        found = [torch.empty(0, dtype=torch.int64, device=device)]
        for span in stretches(0, count, self.emb._spec.tables[name].dim, device):
            rows = torch.arange(span.start, span.stop, device=device) if suspects is None else suspects[span]
            old, new = self.as_it_was(name, now, rows), picked(now, rows)
            differs = [(_bits(old[kind]) != _bits(new[kind])).any(-1) for kind in now]
            found.append(rows[torch.stack(differs).any(0)])
        changed = torch.cat(found)
        added = torch.arange(common, len(now[WEIGHTS]), device=device)
        return ChangedRows(torch.cat([changed, added]), changed[:MOST_WITNESSES].clone(), used)

    def _written(self, name: str, common: int) -> Tensor | None:
        """The only rows that can differ, if the earlier table is a log against the later one."""
        if not self.has_same_buffers:
            return None
        overlays, first_row, _ = self.tables[name]
        leaves = pinned(self.emb._buffers[self.emb._spec.group_of(name).buffers])
        if [each.later.data_ptr() for each in overlays.values()] != [leaf.data_ptr() for leaf in leaves]:
            return None
        written = [each.written_in(first_row, first_row + common).to(self.emb.device) for each in overlays.values()]
        return torch.cat(written).unique() - first_row

    def as_it_was(self, name: str, now: Lines, rows: Tensor) -> Lines:
        overlays, first_row, _ = self.tables[name]
        lines = {kind: each.rows(first_row + rows) for kind, each in overlays.items()}
        return {kind: values[:, :1] if kind == KEYS else values for kind, values in lines.items()}


def _bits(lines: Tensor) -> Tensor:
    """So that NaN equals itself, and 0 differs from -0."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return lines.view(integers[lines.itemsize])
