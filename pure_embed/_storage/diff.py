"""Finds the rows in which a state differs from an earlier one."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pure_embed_kernels.call.counters import SEED
from pure_embed_kernels.collectives import from_all_ranks

from .._base.errors import described
from .._base.modes import without_gradients
from .._optim.method import same_mode
from .._tables.blank import without_rows
from .._tables.shards import picked
from .._tables.spec import WEIGHTS, Spec
from .._tables.state import Embeddings
from .changes import SinceState, SinceStep
from .delta import Delta, ShardChange, StateChange, TableChange
from .nests import map_nest, parts_in, unstacked
from .witnesses import digests, rows_to_compare


@without_gradients
def diff(state: Any, since: Any) -> Delta:
    """What has changed in `state`: rows, stored and dropped keys, and whole, all that lies outside the tables.

    Args:
        state: An `Embeddings`, a `TrainState`, or any nest that `save` takes. All ranks of a sharded
            state call this together, and each gets the delta of its own shards.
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
    state = unstacked(state)
    later = parts_in(state, Embeddings)
    if not later:
        raise TypeError(f"diff takes a state with embeddings in it, not {described(state)}.")
    if isinstance(since, Tensor) and since.numel() == 1 and not since.is_floating_point():
        since = int(since)
    starts: Sequence[Embeddings | int] = parts_in(unstacked(since), Embeddings)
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
    if isinstance(since, Embeddings):
        _require_same_run(emb, since)
    start = since if isinstance(since, int) else int(since.step)
    if not 0 <= start <= emb.step:
        raise ValueError(f"This state is at step {int(emb.step)}, so a delta cannot start at step {start}.")
    occupied = emb._occupancies()
    views = emb._views()
    finder = SinceStep(spec, since) if isinstance(since, int) else SinceState(emb, since)
    tables = {}
    for name, now in views.items():
        rows, witnesses, sampled = finder.changes(name, now)
        if spec.placement(name) == "columns":  # a patch may have to put whole rows together
            rows = from_all_ranks(rows, spec.all_ranks).unique()
        compared = rows_to_compare(sampled, spec.tables[name].dim, rows, witnesses)
        tables[name] = TableChange(
            first_size=spec.tables[name].rows,
            size=occupied[name].capacity if name in occupied else spec.tables[name].rows,
            used=len(now[WEIGHTS]),
            rows=rows,
            lines=picked(now, rows),
            witnesses=witnesses,
            sampled=sampled,
            digests=digests(spec, name, finder.as_it_was(name, now, compared)),
        )
    if spec.ranks is None:
        return StateChange(start, without_rows(emb), tables)
    placements = {name: spec.placement(name) for name in tables}
    return ShardChange(start, without_rows(emb), tables, spec.ranks.own, spec.ranks.size, placements)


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
    mine, theirs = first.tables[name], second.tables[name]
    if mine.keyed:
        theirs = dataclasses.replace(theirs, rows=mine.rows)
    is_placed_alike = first.ranks == second.ranks and first.placement(name) == second.placement(name)
    return mine == theirs and is_placed_alike and same_mode(first.modes[name], second.modes[name])
