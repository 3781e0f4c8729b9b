"""Finds the rows in which a state differs from an earlier one."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import SEED
from pure_embed_kernels.call.named_buffers import KEYS, LAST_CHANGED, WEIGHTS, BufferName, RowValues
from pure_embed_kernels.collectives import from_all_ranks
from pure_embed_kernels.memory.placement import read_ahead

from .._base.errors import described
from .._base.nests import instances_by_path, map_nest
from .._base.torch_modes import without_gradients
from .._history.read_old_rows import Overlay, overlay
from .._history.rewind import pinned
from .._optim.algorithm import same_usage
from .._tables.allocate import stretches, without_rows
from .._tables.checksums import (
    Checksums,
    as_integers,
    checksums_of,
    checksums_of_rows,
    known_checksums,
    over_all_ranks,
    remember,
    replaced,
)
from .._tables.extents import layout_now
from .._tables.read_shards import picked
from .._tables.spec import Spec
from .._tables.state import Embeddings
from .delta import CheckedChange, Delta, NewRows, ShardChange, StateChange, in_order_of, overwritten, unstacked


@without_gradients
def diff(state: object, since: object) -> Delta:
    """What has changed in `state`: rows, and stored and dropped keys. All outside the tables is included whole.

    Args:
        state: An `Embeddings`, a `TrainState`, or any nest that `save` takes. All ranks of a sharded
            state call this together, and each gets the delta of its own shards.
        since: A step, if every table has `track=True`. That reads 8 bytes for each row. Or the earlier state, which
            costs the rows touched since, or the whole tables if an update has copied them in between. The first
            delta of a run also reads the whole tables, for their checksums.

    Returns:
        A `Delta` for `patch`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> later = pe.update(emb, {"f": torch.tensor([3, 3])}, {"f": torch.ones(2, 4)})
        >>> pe.diff(later, since=emb)
        Delta from step 0 to step 1, with 1 row
    """
    state = unstacked(state)
    later_by_path = instances_by_path(state, Embeddings)
    later = list(later_by_path.values())
    if not later:
        raise TypeError(f"diff takes a state with embeddings in it, not {described(state)}.")
    if isinstance(since, Tensor) and since.numel() == 1 and not since.is_floating_point():
        since = int(since)
    starts: Sequence[Embeddings | int] = in_order_of(later_by_path, instances_by_path(unstacked(since), Embeddings))
    if isinstance(since, numbers.Integral):
        starts = [int(since)] * len(later)
    if len(starts) != len(later):
        raise TypeError(f"diff's since must be a step, or an earlier state like this one, not {described(since)}.")
    changes = [_state_change(emb, start) for emb, start in zip(later, starts, strict=True)]
    remaining = iter(changes)
    return Delta(
        since=changes[0].since,
        step=int(later[0].step),
        rows=sum(len(table.rows) for change in changes for table in change.tables.values()),
        _nest=map_nest(lambda node: next(remaining) if isinstance(node, Embeddings) else node, state),
    )


def _state_change(emb: Embeddings, since: Embeddings | int) -> StateChange:
    spec = emb._spec
    if isinstance(since, Embeddings):
        _require_same_run(emb, since)
    start = since if isinstance(since, int) else int(since.step)
    if not 0 <= start <= emb.step:
        raise ValueError(f"This state is at step {int(emb.step)}, so a delta cannot start at step {start}.")
    occupied = emb._occupancies()
    views = emb._views()
    finder = SinceStep(spec, since) if isinstance(since, int) else SinceState(emb, since)
    rows, before, after = {}, {}, {}
    for name, table_views in views.items():
        rows[name] = finder.changed_rows(name, table_views)
        if spec.placement(name) == "columns":  # a patch may have to put whole rows together
            rows[name] = from_all_ranks(rows[name], spec.all_ranks).unique()
        if isinstance(finder, SinceState):
            before[name], after[name] = finder.checksums(name, table_views, rows[name])
        else:
            after[name] = checksums_of(emb, name, table_views)
    before = over_all_ranks(spec, before, emb.device)
    after = over_all_ranks(spec, after, emb.device)

    tables: dict[str, NewRows] = {
        name: CheckedChange(
            first_size=spec.tables[name].rows,
            size=occupied[name].capacity if name in occupied else spec.tables[name].rows,
            used=len(table_views[WEIGHTS]),
            rows=rows[name],
            lines=picked(table_views, rows[name]),
            before=before.get(name),
            after=after[name],
        )
        for name, table_views in views.items()
    }
    if spec.ranks is None:
        return StateChange(start, without_rows(emb), tables)
    placements = {name: spec.placement(name) for name in tables}
    return ShardChange(start, without_rows(emb), tables, spec.ranks.rank, spec.ranks.size, placements)


def _require_same_run(emb: Embeddings, since: Embeddings) -> None:
    for name in emb._spec.tables.keys() | since._spec.tables.keys():
        if not _are_alike(emb._spec, since._spec, name) or emb.device != since.device:
            raise ValueError(f"The two states differ in the description, optimizer or device of table {name!r}.")
    if emb._counters[SEED] != since._counters[SEED]:
        raise ValueError("The two states have other seeds, so they are not from one run.")


def _are_alike(first: Spec, second: Spec, name: str) -> bool:
    """Whether two states describe and place a table alike. A keyed one may have another capacity."""
    if name not in first.tables or name not in second.tables:
        return False
    first_table, second_table = first.tables[name], second.tables[name]
    if first_table.keyed:
        second_table = dataclasses.replace(second_table, rows=first_table.rows)
    is_placed_alike = first.ranks == second.ranks and first.placement(name) == second.placement(name)
    return first_table == second_table and is_placed_alike and same_usage(first.usages[name], second.usages[name])


class SinceStep:
    """Finds changed rows by the step at which each was last changed."""

    def __init__(self, spec: Spec, since: int) -> None:
        self.since = since
        for name in spec.tables:
            if LAST_CHANGED not in spec.group_of(name).buffer_names:
                cause = "is frozen" if spec.is_frozen else "does not have track=True"
                raise ValueError(f"Table {name!r} {cause}, so diff's since must be the earlier state, and not a step.")

    def changed_rows(self, name: str, views: RowValues) -> Tensor:
        return (read_ahead(views[LAST_CHANGED][:, 0]) > self.since).nonzero()[:, 0]


class _EarlierTable(NamedTuple):
    overlays: dict[BufferName, Overlay]
    first_row: int
    used: int


class SinceState:
    """Finds changed rows by comparing them with those of an earlier state."""

    def __init__(self, emb: Embeddings, since: Embeddings) -> None:
        self.emb = emb
        self.since = since
        self.has_same_buffers = emb._spec is since._spec
        self.tables: dict[str, _EarlierTable] = {}
        occupied = since._occupancies()
        for group in since._spec.groups:
            overlays = {buffer_name: overlay(leaf) for buffer_name, leaf in group.named(since._buffers).items()}
            for table in layout_now(group, occupied).tables:
                used = occupied[table.name].stored if table.name in occupied else table.rows
                self.tables[table.name] = _EarlierTable(overlays, table.first_row, used)

    def changed_rows(self, name: str, views: RowValues) -> Tensor:
        used, device = self.tables[name].used, self.emb.device
        common = min(used, len(views[WEIGHTS]))
        candidates = self._written_rows(name, common)
        count = common if candidates is None else len(candidates)
        found = [torch.empty(0, dtype=torch.int64, device=device)]
        for span in stretches(0, count, self.emb._spec.tables[name].dim, device):
            rows = torch.arange(span.start, span.stop, device=device) if candidates is None else candidates[span]
            old, new = self._earlier_rows(name, rows), picked(views, rows)
            differs = [
                (as_integers(old[buffer_name]) != as_integers(new[buffer_name])).any(-1) for buffer_name in views
            ]
            found.append(rows[torch.stack(differs).any(0)])
        return torch.cat([*found, torch.arange(common, len(views[WEIGHTS]), device=device)])

    def checksums(self, name: str, views: RowValues, changed: Tensor) -> tuple[Checksums, Checksums]:
        """Returns the checksums of the earlier table and of the later one. Either follows from the other."""
        spec = self.emb._spec
        overwritten_rows = overwritten(changed, self.tables[name].used, len(views[WEIGHTS]))
        old = checksums_of_rows(spec, name, self._earlier_rows(name, overwritten_rows), overwritten_rows)
        new = checksums_of_rows(spec, name, picked(views, changed), changed)
        if before := known_checksums(self.since, name):
            remember(self.emb, name, replaced(before, old, new))
        after = checksums_of(self.emb, name, views)
        return replaced(after, new, old), after

    def _written_rows(self, name: str, common: int) -> Tensor | None:
        """Returns the only rows that can differ, or None unless the earlier table is an undo log on the later one."""
        if not self.has_same_buffers:
            return None
        overlays, first_row, _ = self.tables[name]
        leaves = pinned(self.emb._buffers[self.emb._spec.group_of(name).buffers])
        if [each.later_buffer.data_ptr() for each in overlays.values()] != [leaf.data_ptr() for leaf in leaves]:
            return None
        written = [each.written_in(first_row, first_row + common).to(self.emb.device) for each in overlays.values()]
        return torch.cat(written).unique() - first_row

    def _earlier_rows(self, name: str, rows: Tensor) -> RowValues:
        overlays, first_row, _ = self.tables[name]
        buffers = {buffer_name: each.rows(first_row + rows) for buffer_name, each in overlays.items()}
        return {
            buffer_name: values[:, :1] if buffer_name == KEYS else values for buffer_name, values in buffers.items()
        }
