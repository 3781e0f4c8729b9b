"""Finds the rows in which a state differs from an earlier one."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import SEED
from pure_embed_kernels.places import read_ahead, rows_at

from .._base.errors import described
from .._base.modes import without_gradients
from .._history.reading import Overlay, overlay
from .._history.rewind import pinned
from .._tables.blank import blank_like
from .._tables.extents import layout_now, occupancies, table_views
from .._tables.filling import stretches
from .._tables.spec import KEYS, LAST_CHANGED, WEIGHTS, Kind, Spec, intern
from .._tables.state import Embeddings, require_one
from .delta import Delta, StateChange, TableChange
from .nests import map_nest, states_in
from .witnesses import MOST_WITNESSES, digests, rows_to_compare


@without_gradients
def diff(state: Any, since: Any) -> Delta:
    """What has changed in `state`: rows, stored and dropped keys, and whole, all that lies outside the tables.

    Args:
        state: An `Embeddings`, a `TrainState`, or any nest that `save` takes. It is no stack, and not sharded.
        since: A step, if every table has `track=True`. That reads 8 bytes for each row. Or the earlier state, which
            costs the rows touched since, or the whole tables if an update has copied them in between.

    Returns:
        A `Delta` for `patch`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> later = pe.update(emb, {"f": torch.tensor([3, 3])}, {"f": torch.ones(2, 4)})
        >>> pe.diff(later, since=emb)
        Delta from step 0 to step 1, with 1 row
    """
    later = states_in(state, Embeddings)
    if not later:
        raise TypeError(f"diff takes a state with embeddings in it, not {described(state)}.")
    if isinstance(since, Tensor) and since.numel() == 1 and not since.is_floating_point():
        since = int(since)
    starts: Sequence[Embeddings | int] = states_in(since, Embeddings)
    if isinstance(since, numbers.Integral):
        starts = [int(since)] * len(later)
    if len(starts) != len(later):
        raise TypeError(f"diff's since must be a step, or an earlier state like this one, not {described(since)}.")
    changes = [_state_change(emb, start) for emb, start in zip(later, starts, strict=True)]
    in_turn = iter(changes)
    return Delta(
        since=changes[0].since,
        step=int(later[0].step),
        rows=sum(len(table.rows) for change in changes for table in change.tables.values()),
        _nest=map_nest(lambda part: next(in_turn) if isinstance(part, Embeddings) else part, state),
    )


def _state_change(emb: Embeddings, since: Embeddings | int) -> StateChange:
    spec = emb._spec
    spec.require_whole("given to diff")
    require_one(emb)
    if isinstance(since, Embeddings):
        require_one(since)
    start = since if isinstance(since, int) else int(since.step)
    if not 0 <= start <= emb.step:
        raise ValueError(f"This state is at step {int(emb.step)}, so a delta cannot start at step {start}.")
    occupied = occupancies(spec, emb._buffers, emb._counters)
    views = table_views(spec, pinned(emb._buffers), occupied)
    finder = _ByStep(spec, since) if isinstance(since, int) else _ByState(emb, since)
    tables = {}
    for name, now in views.items():
        rows, witnesses, sampled = finder.changes(name, now)
        compared = rows_to_compare(sampled, spec.tables[name].dim, rows, witnesses)
        tables[name] = TableChange(
            first_size=spec.tables[name].rows,
            size=occupied[name].room if name in occupied else spec.tables[name].rows,
            used=len(now[WEIGHTS]),
            rows=rows,
            lines=_picked(now, rows),
            witnesses=witnesses,
            sampled=sampled,
            digests=digests(spec, name, finder.as_it_was(name, now, compared)),
        )
    empty = {name: dataclasses.replace(table, rows=0) for name, table in spec.tables.items()}
    return StateChange(start, blank_like(emb, intern(empty, spec.features, spec.modes)), tables)


def _picked(views: Mapping[Kind, Tensor], rows: Tensor) -> dict[Kind, Tensor]:
    return {kind: rows_at(view, rows) for kind, view in views.items()}


class _ByStep:
    def __init__(self, spec: Spec, since: int) -> None:
        self.since = since
        for name in spec.tables:
            if LAST_CHANGED not in spec.group_of(name).kinds:
                cause = "is frozen" if spec.is_frozen else "does not have track=True"
                raise ValueError(f"Table {name!r} {cause}, so diff's since must be the earlier state, and not a step.")

    def changes(self, name: str, now: Mapping[Kind, Tensor]) -> tuple[Tensor, Tensor, int]:
        """The changed rows, the witnesses, and how many rows to sample. Witnesses are the last to change before."""
        stamps = read_ahead(now[LAST_CHANGED][:, 0])
        (recent,) = (stamps >= max(self.since, 1)).nonzero(as_tuple=True)
        is_changed = stamps[recent] > self.since
        witnesses = recent[~is_changed][:MOST_WITNESSES]
        if self.since and not len(witnesses):
            latest, rows = stamps.index_fill(0, recent, 0).topk(min(MOST_WITNESSES, len(stamps)))
            witnesses = rows[latest > 0]
        return recent[is_changed], witnesses.clone(), len(stamps)

    def as_it_was(self, name: str, now: Mapping[Kind, Tensor], rows: Tensor) -> dict[Kind, Tensor]:
        return _picked(now, rows)


class _ByState:
    def __init__(self, emb: Embeddings, since: Embeddings) -> None:
        spec = self.spec = since._spec
        for name in emb._spec.tables.keys() | spec.tables.keys():
            if not _are_alike(emb._spec, spec, name) or emb.device != since.device:
                raise ValueError(f"The two states differ in the description, optimizer or device of table {name!r}.")
        if emb._counters[SEED] != since._counters[SEED]:
            raise ValueError("The two states have other seeds, so they are not from one run.")
        self.emb = emb
        self.occupied = occupancies(spec, since._buffers, since._counters)
        self.overlays = list(map(overlay, since._buffers))

    def _own(self, name: str) -> tuple[dict[Kind, Overlay], int, int]:
        """The table's overlays, its first row in them, and the rows that it used."""
        group = self.spec.group_of(name)
        table = layout_now(group, self.occupied).tables[self.spec.index(name).table]
        used = self.occupied[name].stored if name in self.occupied else table.rows
        return dict(zip(group.kinds, self.overlays[group.buffers], strict=True)), table.first_row, used

    def changes(self, name: str, now: Mapping[Kind, Tensor]) -> tuple[Tensor, Tensor, int]:
        """As for `_ByStep`. The witnesses are the first of the changed rows."""
        used = self._own(name)[2]
        common, device = min(used, len(now[WEIGHTS])), self.emb.device
        suspects = self._written(name, common)
        found = [torch.empty(0, dtype=torch.int64, device=device)]
        for span in stretches(0, common if suspects is None else len(suspects), self.spec.tables[name].dim, device):
            rows = torch.arange(span.start, span.stop, device=device) if suspects is None else suspects[span]
            old, new = self.as_it_was(name, now, rows), _picked(now, rows)
            differs = [(_bits(old[kind]) != _bits(new[kind])).any(-1) for kind in now]
            found.append(rows[torch.stack(differs).any(0)])
        changed = torch.cat(found)
        added = torch.arange(common, len(now[WEIGHTS]), device=device)
        return torch.cat([changed, added]), changed[:MOST_WITNESSES].clone(), used

    def _written(self, name: str, common: int) -> Tensor | None:
        """The only rows that can differ, if the earlier table is a log against this one."""
        overlays, first_row, _ = self._own(name)
        leaves = self.emb._buffers[self.emb._spec.group_of(name).buffers]
        pins = pinned(leaves)
        if self.emb._spec is not self.spec or any(
            a.later.data_ptr() != b.data_ptr() for a, b in zip(overlays.values(), pins, strict=True)
        ):
            return None
        spans = [
            torch.searchsorted(each.written, each.written.new_tensor([first_row, first_row + common]))
            for each in overlays.values()
        ]
        written = [each.written[slice(*span.tolist())] for each, span in zip(overlays.values(), spans, strict=True)]
        return torch.cat([each.to(self.emb.device) for each in written]).unique() - first_row

    def as_it_was(self, name: str, now: Mapping[Kind, Tensor], rows: Tensor) -> dict[Kind, Tensor]:
        overlays, first_row, _ = self._own(name)
        lines = {
            kind: each.rows(first_row + rows.to(each.later.device)).to(rows.device) for kind, each in overlays.items()
        }
        return {kind: values[:, :1] if kind == KEYS else values for kind, values in lines.items()}


def _bits(lines: Tensor) -> Tensor:
    """So that NaN equals itself, and 0 differs from -0."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return lines.view(integers[lines.itemsize])


def _are_alike(first: Spec, second: Spec, name: str) -> bool:
    """But for a keyed table's room."""
    if name not in first.tables or name not in second.tables:
        return False
    mine, theirs = first.tables[name], second.tables[name]
    return mine == dataclasses.replace(theirs, rows=mine.rows if mine.keyed else theirs.rows) and same_mode(
        first, second, name
    )


def same_mode(first: Spec, second: Spec, name: str) -> bool:
    return dataclasses.replace(first.modes[name], part=0) == dataclasses.replace(second.modes[name], part=0)
