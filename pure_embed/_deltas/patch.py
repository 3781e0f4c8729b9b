"""Applies a delta."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar, cast

import torch

from pure_embed_kernels.call.counters import SEED
from pure_embed_kernels.call.key_index import MAX_CAPACITY
from pure_embed_kernels.call.layout import TableLayout, share_of
from pure_embed_kernels.call.named_buffers import KEYS, SOURCE_CHECKSUM, WEIGHTS, Lines
from pure_embed_kernels.keyed.write_rows import RowChange
from pure_embed_kernels.reference.read_rows import row_source
from pure_embed_kernels.sharded.errors import failing_together

from .._base.errors import described, listed
from .._base.torch_modes import without_gradients
from .._dense.state import Dense
from .._optim.algorithm import Serving, same_usage
from .._rows.rebuild import require_between_steps
from .._serving.freeze import freeze
from .._tables.allocate import blank, copy_counters, copy_hyper, hyper_row
from .._tables.checksums import (
    Checksums,
    checksums_of,
    of_held_rows,
    over_all_ranks,
    remember,
    replaced,
    total_of,
    wrapped,
)
from .._tables.extents import Occupancy, layout_now
from .._tables.growth import with_capacities_of
from .._tables.read_shards import Block, picked, positions_in, redistributed
from .._tables.spec import Spec
from .._tables.state import Embeddings, embeddings_of
from .._tables.write_rows import converted, with_changes
from .._trees.nests import instances_in, map_nest
from .._trees.stacks import unstack
from .delta import (
    CheckedChange,
    Delta,
    NewRows,
    ShardChange,
    StateChange,
    TableChange,
    Unstacked,
    overwritten,
    restacked,
    unstacked,
)
from .old_deltas import AS_STORED, has_its_sample

State = TypeVar("State")


def patch(state: State, delta: Delta) -> State:
    """The later state of a delta, from the earlier one, at the cost of the delta. `state` stays as it is.

    It raises for a delta that starts at another step, or whose tables, seed or rows are not those of `state`.

    Args:
        state: The state that the delta starts from, or a frozen or quantized copy of it. It may also be the embeddings
            alone, where the delta is of a nest that holds one such.
        delta: From `diff`, or from `load`. All ranks of a sharded state call this together, each with its own.

    Returns:
        The later state, frozen or quantized as `state` is.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4, track=True)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> server = pe.quantize(emb, bits=8)
        >>> emb = pe.update(emb, {"f": torch.tensor([3, 5])}, {"f": torch.ones(2, 4)})
        >>> server = pe.patch(server, pe.diff(emb, since=server.step))
        >>> torch.equal(server.stored("t"), pe.quantize(emb, bits=8).stored("t"))
        True
    """
    if not isinstance(delta, Delta):
        raise TypeError(f"patch takes a state and then a Delta from pe.diff, not {described(delta)}.")
    for emb in instances_in(state, Embeddings):
        require_between_steps("patch", embeddings_of(emb))
    return _patched_nest(state, delta)


@without_gradients
def _patched_nest(state: State, delta: Delta) -> State:
    later = delta._nest
    changes = instances_in(later, StateChange)
    outermost = instances_in(later, StateChange, Unstacked)
    if isinstance(state, Embeddings) and len(outermost) == 1:
        later = outermost[0]
    state = unstacked(state, members_of=unstack)
    tables, dense = instances_in(state, Embeddings), instances_in(state, Dense)
    if len(tables) != len(changes) or len(dense) != len(instances_in(later, Dense)):
        raise ValueError(
            f"The delta is of {len(changes)} embeddings and {len(instances_in(later, Dense))} dense states, "
            f"but this state has {len(tables)} and {len(dense)}."
        )
    changes = [_checked(emb, change) for emb, change in zip(tables, changes, strict=True)]
    each_embeddings, each_change, each_dense = iter(tables), iter(changes), iter(dense)

    def patched(part: Any) -> Any:
        if isinstance(part, StateChange):
            return _patched(next(each_embeddings), next(each_change))
        if isinstance(part, Dense) and all(isinstance(usage, Serving) for usage in next(each_dense)._spec.usages):
            part = freeze(part)
        return part.to(tables[0].device)

    return restacked(map_nest(patched, later))


def _checked(emb: Embeddings, change: StateChange) -> StateChange:
    """Returns the change as it applies to the rows that this rank holds."""
    with failing_together(emb._spec.all_ranks, emb.device):
        _check_ranks(emb._spec, change)
        _check(emb, change)
    moved = {name: _with_whole_rows(emb, change, name) for name in _split_otherwise(emb._spec, change)}
    change = dataclasses.replace(change, tables=change.tables | moved)
    _check_rows(emb, change)
    return change


def _split_otherwise(spec: Spec, change: StateChange) -> list[str]:
    if not isinstance(change, ShardChange):
        return []
    return [name for name in spec.tables if change.placements.get(name, spec.placement(name)) != spec.placement(name)]


def _check_ranks(spec: Spec, change: StateChange) -> None:
    theirs = f"rank {change.rank} of {change.ranks}" if isinstance(change, ShardChange) else "whole tables"
    mine = f"rank {spec.ranks.rank} of {spec.ranks.size}" if spec.ranks else "whole tables"
    if mine != theirs:
        raise ValueError(f"The delta is for {theirs}, but this state is for {mine}.")
    for name in _split_otherwise(spec, change):
        assert isinstance(change, ShardChange)
        if not spec.is_frozen or (change.placements[name], spec.placement(name)) != ("columns", "rows"):
            raise ValueError(
                f"The delta is from another plan: table {name!r} is placed {change.placements[name]!r} there."
            )


def _with_whole_rows(emb: Embeddings, change: StateChange, name: str) -> NewRows:
    """`quantize` has split by rows a table that the delta has split by columns."""
    spec, table, ranks = emb._spec, change.tables[name], emb._spec.all_ranks
    rows, dim = table.rows.to(emb.device), spec.tables[name].dim
    held = [Block(range(len(rows)), share_of(dim, rank, ranks.size)) for rank in range(ranks.size)]
    wanted = [Block(positions_in(rows, spec.span(name, rank)[0]), range(dim)) for rank in range(ranks.size)]
    weights = redistributed(table.lines[WEIGHTS], held, wanted, ranks, emb.device)
    own, chosen = spec.span(name)[0], wanted[ranks.rank].rows
    numbers = rows[chosen.start : chosen.stop] - own.start
    return dataclasses.replace(table, used=len(own), rows=numbers, lines={WEIGHTS: weights})


def _check(emb: Embeddings, change: StateChange) -> None:
    spec, source = emb._spec, change.outline._spec
    if odd := spec.tables.keys() ^ source.tables.keys():
        raise ValueError(f"The delta is from another model: only one of the two has table {listed(sorted(odd))}.")
    for name in spec.tables:
        _check_description(spec, source, name, change.tables[name])
    if int(emb._counters[SEED]) != int(change.outline._counters[SEED]):
        raise ValueError("The delta is from another run: its seed is not this state's.")
    step, end = int(emb.step), int(change.outline.step)
    if step != change.since:
        cause = "One before it is missing" if step < change.since else "It has been applied, or is out of order"
        raise ValueError(f"The delta goes from step {change.since} to {end}, but the state is at step {step}. {cause}.")


def _check_rows(emb: Embeddings, change: StateChange) -> None:
    """Raises unless the state has the rows that the delta starts from."""
    spec, source, views = emb._spec, change.outline._spec, emb._views()
    own = {}
    with failing_together(spec.all_ranks, emb.device):
        for name, table in change.tables.items():
            form = _form_of(spec, source, name)
            _check_row_numbers(emb, name, table, len(views[name][WEIGHTS]))
            if isinstance(table, CheckedChange):
                own[name] = _checksums_to_compare(emb, name, views[name], table, is_converted=form != AS_STORED)
            elif not has_its_sample(views[name], cast(TableChange, table), spec.tables[name].dim, form):
                raise _other_rows(emb, name)

    totals = over_all_ranks(spec, own, emb.device)
    with failing_together(spec.all_ranks, emb.device):
        for name, checksums in totals.items():
            table = cast(CheckedChange, change.tables[name])
            if _form_of(spec, source, name) != AS_STORED:
                checksums[WEIGHTS] = wrapped(checksums[WEIGHTS] + int(emb._counters[spec.source_offset_at[name]]))
            if not checksums.items() <= (table.before or table.after).items():
                raise _other_rows(emb, name)


def _other_rows(emb: Embeddings, name: str) -> ValueError:
    return ValueError(
        f"The delta is from another run, or another branch of this one: at step {int(emb.step)}, its table {name!r} "
        "had other rows than this state has. Start again from a copy of the state that the deltas are made from."
    )


def _check_row_numbers(emb: Embeddings, name: str, table: NewRows, used: int) -> None:
    rows = table.rows
    if len(rows) and (rows[0] < 0 or rows[-1] >= table.used or (rows.diff() <= 0).any()):
        raise ValueError(f"The delta is damaged: it names rows that table {name!r} does not have.")
    if int((rows >= used).sum()) != max(table.used - used, 0):
        raise _other_rows(emb, name)


def _checksums_to_compare(
    emb: Embeddings, name: str, views: Lines, table: CheckedChange, is_converted: bool
) -> Checksums:
    """Returns this rank's part of the earlier checksums if the delta has those, or else of the later ones."""
    spec = emb._spec
    if is_converted and name not in spec.source_offset_at:
        raise ValueError(
            f"Table {name!r} was quantized by an earlier release, which kept nothing to check this delta by. "
            "Quantize the trainer's state again, and patch that copy."
        )
    kinds = [kind for kind in views if kind in table.lines and not (is_converted and kind == SOURCE_CHECKSUM)]
    now = checksums_of(emb, name, views)
    if table.before is not None:
        return {kind: now[kind] for kind in kinds}

    rows = table.rows.to(emb.device)
    lost = overwritten(rows, len(views[WEIGHTS]), table.used)
    old_lines = picked(views, lost)
    old = total_of(spec, name, old_lines, lost)
    if is_converted:
        old[WEIGHTS] = int(old_lines[SOURCE_CHECKSUM].sum())
    return replaced(now, old, total_of(spec, name, {kind: table.lines[kind] for kind in kinds}, rows))


def _check_description(spec: Spec, source: Spec, name: str, change: NewRows) -> None:
    mine = spec.tables[name]
    theirs = dataclasses.replace(source.tables[name], rows=mine.rows if mine.keyed else change.size)
    if spec.is_frozen and _form_of(spec, source, name) != AS_STORED:
        theirs = dataclasses.replace(theirs, dtype=mine.dtype, max_norm=None)
    has_its_optimizer = spec.is_frozen or same_usage(spec.usages[name], source.usages[name])
    if mine != theirs or not has_its_optimizer:
        raise ValueError(f"The delta is from another model: table {name!r} has another description or optimizer there.")
    least = 0 if spec.ranks else change.first_size
    if mine.keyed and not (0 <= change.used <= change.size and least <= change.size <= MAX_CAPACITY):
        raise ValueError(f"The delta is damaged: table {name!r} cannot have a capacity of {change.size}.")
    if spec.is_frozen and source.usages[name].read:
        raise ValueError(
            f"Table {name!r} has global decay, which changes every row of a frozen copy in every step. "
            "Patch a state that has its optimizer, and freeze that."
        )


def _form_of(spec: Spec, source: Spec, name: str) -> int:
    """`AS_STORED`, or the bits that `spec` has converted the table to."""
    mine, theirs = (each.group_of(name).layout.rows for each in (spec, source))
    same_norm = spec.tables[name].max_norm == source.tables[name].max_norm
    if same_norm and (mine.stored_dtype, mine.bits) == (theirs.stored_dtype, theirs.bits):
        return AS_STORED
    return mine.bits or 8 * mine.stored_dtype.itemsize


def _patched(emb: Embeddings, change: StateChange) -> Embeddings:
    old = emb._spec
    sizes = {
        name: dataclasses.replace(table, rows=change.tables[name].first_size) for name, table in old.tables.items()
    }
    features = change.outline._spec.features
    spec = old if (sizes, features) == (old.tables, old.features) else old.like(sizes, old.usages, features)
    kept = _checksums_without(emb, change)
    if spec.key_counts_at:
        emb = with_capacities_of(emb, spec, {name: change.tables[name].size for name in spec.key_counts_at})
    before = emb._occupancies()
    with failing_together(spec.all_ranks, emb.device):
        tables = [layout_now(group, before).tables for group in spec.groups]
        changes = [[_row_change(emb, change, each, before.get(each.name)) for each in own] for own in tables]
    buffers = emb._buffers
    for group, own_changes in zip(spec.groups, changes, strict=True):
        buffers = with_changes(buffers, group, own_changes)
    after = {name: Occupancy(each.capacity, change.tables[name].used) for name, each in before.items()}
    result = blank(spec, emb.device, buffers=buffers, occupied=after)
    copy_counters(change.outline, result)
    for name in spec.tables:
        copy_hyper(change.outline, result, name)
    _note_checksums(result, change, kept)
    return result


def _checksums_without(emb: Embeddings, change: StateChange) -> dict[str, Checksums]:
    """Returns for each table those of the rows that the change leaves as they are."""
    found = {}
    for name, views in emb._views().items():
        lost = overwritten(change.tables[name].rows.to(emb.device), len(views[WEIGHTS]), change.tables[name].used)
        old = total_of(emb._spec, name, picked(views, lost), lost)
        found[name] = replaced(checksums_of(emb, name, views), old, new=dict.fromkeys(views, 0))
    return found


def _note_checksums(result: Embeddings, change: StateChange, kept: Mapping[str, Checksums]) -> None:
    """So the next patch need not read the tables, and a quantized copy knows its new source."""
    spec = result._spec
    weights = {}
    for name, views in result._views().items():
        rows = change.tables[name].rows.to(result.device)
        checksums = replaced(kept[name], dict.fromkeys(views, 0), total_of(spec, name, picked(views, rows), rows))
        remember(result, name, checksums)
        weights[name] = {WEIGHTS: checksums[WEIGHTS]}
    for name, own in over_all_ranks(spec, weights, result.device).items():
        table = change.tables[name]
        if isinstance(table, CheckedChange) and _is_its_source(change.outline._spec, spec, name):
            result._counters[spec.source_offset_at[name]] = wrapped(table.after[WEIGHTS] - own[WEIGHTS])


def _is_its_source(source: Spec, spec: Spec, name: str) -> bool:
    """Whether a table is a quantized copy of the delta's. A delta of such a copy brings that one's checksums along."""
    is_alike = name in source.source_offset_at and _form_of(spec, source, name) == AS_STORED
    return name in spec.source_offset_at and not is_alike


def _row_change(emb: Embeddings, change: StateChange, table: TableLayout, before: Occupancy | None) -> RowChange:
    spec, source, name = emb._spec, change.outline._spec, table.name
    own = change.tables[name]
    rows = own.rows.to(emb.device, torch.int64)
    lines = dict(own.lines)
    if _is_its_source(source, spec, name):
        lines[SOURCE_CHECKSUM] = of_held_rows(spec, name, WEIGHTS, lines[WEIGHTS], rows).unsqueeze(-1)
    if _form_of(spec, source, name) != AS_STORED:
        form = source.group_of(name).layout.rows.for_lookup
        read = row_source(form, [lines[WEIGHTS]], hyper_row(change.outline, name), change.outline._counters)
        lines[WEIGHTS] = converted(read(slice(None)), spec, name, lines[KEYS][:, 0] if before else rows)
    kept = {kind: lines[kind] for kind in spec.group_of(name).buffer_names}
    return RowChange(table, rows, kept, stored_before=before.stored if before else own.used, stored_after=own.used)
