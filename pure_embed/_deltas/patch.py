"""Checks that a delta starts from a given state, and applies it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TypeVar, cast

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import SEED
from pure_embed_kernels.call.key_index import MAX_CAPACITY
from pure_embed_kernels.call.layout import TableLayout, share_of
from pure_embed_kernels.call.named_buffers import KEYS, SOURCE_CHECKSUM, WEIGHTS, RowValues
from pure_embed_kernels.keyed.write_rows import RowChange
from pure_embed_kernels.reference.read_rows import row_source
from pure_embed_kernels.sharded.errors import failing_together

from .._base.errors import described, listed
from .._base.nests import instances_by_path, instances_in, map_nest
from .._base.torch_modes import without_gradients
from .._dense.state import Dense
from .._optim.algorithm import Serving, same_usage
from .._rows.rebuild import require_between_steps
from .._serving.freeze import freeze
from .._stacks.stacks import unstack
from .._tables.allocate import copy_counters, copy_hyper, hyper_row, unfilled_state
from .._tables.checksums import (
    Checksums,
    checksums_of,
    checksums_of_rows,
    held_row_checksums,
    over_all_ranks,
    remember,
    replaced,
    wrapped,
)
from .._tables.extents import Occupancy, layout_now
from .._tables.growth import with_capacities_of
from .._tables.read_shards import Block, picked, positions_in, redistributed
from .._tables.spec import Spec
from .._tables.state import Embeddings, embeddings_of, with_embeddings
from .._tables.write_rows import in_quantized_format, with_changes
from .._training.train_state import TrainState
from .delta import (
    CheckedChange,
    Delta,
    NewRows,
    ShardChange,
    StateChange,
    TableChange,
    Unstacked,
    in_order_of,
    overwritten,
    restacked,
    unstacked,
)
from .old_deltas import AS_STORED, matches_sample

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
    outermost = instances_in(later, StateChange, Unstacked)
    if isinstance(state, Embeddings) and len(outermost) == 1:
        later = outermost[0]
    if isinstance(state, TrainState) and state.dense is None and isinstance(later, StateChange | Unstacked):
        return with_embeddings(state, _patched_nest(state.embeddings, delta))
    state = unstacked(state, members_of=unstack)
    later_tables, later_dense = instances_by_path(later, StateChange), instances_by_path(later, Dense)
    changes = list(later_tables.values())
    tables = in_order_of(later_tables, instances_by_path(state, Embeddings))
    dense = in_order_of(later_dense, instances_by_path(state, Dense))
    if len(tables) != len(changes) or len(dense) != len(later_dense):
        raise ValueError(
            f"The delta is of {len(changes)} embeddings and {len(later_dense)} dense states, "
            f"but this state has {len(tables)} and {len(dense)}."
        )
    changes = [_checked(emb, change) for emb, change in zip(tables, changes, strict=True)]
    remaining_tables, remaining_changes, remaining_dense = iter(tables), iter(changes), iter(dense)

    def patched(node: StateChange | Dense | Tensor) -> object:
        if isinstance(node, StateChange):
            return _patched(next(remaining_tables), next(remaining_changes))
        if isinstance(node, Dense) and all(isinstance(usage, Serving) for usage in next(remaining_dense)._spec.usages):
            node = freeze(node)
        return node.to(tables[0].device)

    return restacked(map_nest(patched, later))


def _checked(emb: Embeddings, change: StateChange) -> StateChange:
    """Returns the change as it applies to the rows that this rank holds."""
    with failing_together(emb._spec.all_ranks, emb.device):
        _check_ranks(emb._spec, change)
        _check_model_and_step(emb, change)
    moved = {name: _with_whole_rows(emb, change, name) for name in _tables_split_differently(emb._spec, change)}
    change = dataclasses.replace(change, tables=change.tables | moved)
    _check_rows(emb, change)
    return change


def _tables_split_differently(spec: Spec, change: StateChange) -> list[str]:
    if not isinstance(change, ShardChange):
        return []
    return [name for name in spec.tables if change.placements.get(name, spec.placement(name)) != spec.placement(name)]


def _check_ranks(spec: Spec, change: StateChange) -> None:
    of_delta = f"rank {change.rank} of {change.ranks}" if isinstance(change, ShardChange) else "whole tables"
    of_state = f"rank {spec.ranks.rank} of {spec.ranks.size}" if spec.ranks else "whole tables"
    if of_state != of_delta:
        raise ValueError(f"The delta is for {of_delta}, but this state is for {of_state}.")
    for name in _tables_split_differently(spec, change):
        assert isinstance(change, ShardChange)
        if not spec.is_frozen or (change.placements[name], spec.placement(name)) != ("columns", "rows"):
            raise ValueError(
                f"The delta is from another plan: table {name!r} is placed {change.placements[name]!r} there."
            )


def _with_whole_rows(emb: Embeddings, change: StateChange, name: str) -> NewRows:
    """Exchanges a delta's columns for whole rows. `quantize` splits by rows a table that was split by columns."""
    spec, new_rows, ranks = emb._spec, change.tables[name], emb._spec.all_ranks
    rows, dim = new_rows.rows.to(emb.device), spec.tables[name].dim
    held = [Block(range(len(rows)), share_of(dim, rank, ranks.size)) for rank in range(ranks.size)]
    wanted = [Block(positions_in(rows, spec.span(name, rank)[0]), range(dim)) for rank in range(ranks.size)]
    weights = redistributed(new_rows.lines[WEIGHTS], held, wanted, ranks, emb.device)
    held_rows, positions = spec.span(name)[0], wanted[ranks.rank].rows
    local_rows = rows[positions.start : positions.stop] - held_rows.start
    return dataclasses.replace(new_rows, used=len(held_rows), rows=local_rows, lines={WEIGHTS: weights})


def _check_model_and_step(emb: Embeddings, change: StateChange) -> None:
    spec, source = emb._spec, change.outline._spec
    if unmatched := spec.tables.keys() ^ source.tables.keys():
        raise ValueError(f"The delta is from another model: only one of the two has table {listed(sorted(unmatched))}.")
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
    local_checksums = {}
    with failing_together(spec.all_ranks, emb.device):
        for name, table in change.tables.items():
            conversion = _conversion(spec, source, name)
            _check_row_numbers(emb, name, table, len(views[name][WEIGHTS]))
            if isinstance(table, CheckedChange):
                local_checksums[name] = _checksums_to_compare(
                    emb, name, views[name], table, is_converted=conversion != AS_STORED
                )
            elif not matches_sample(views[name], cast(TableChange, table), spec.tables[name].dim, conversion):
                raise _other_rows_error(emb, name)

    totals = over_all_ranks(spec, local_checksums, emb.device)
    with failing_together(spec.all_ranks, emb.device):
        for name, checksums in totals.items():
            table = cast(CheckedChange, change.tables[name])
            if _conversion(spec, source, name) != AS_STORED:
                checksums[WEIGHTS] = wrapped(checksums[WEIGHTS] + int(emb._counters[spec.source_offset_at[name]]))
            if not checksums.items() <= (table.before or table.after).items():
                raise _other_rows_error(emb, name)


def _other_rows_error(emb: Embeddings, name: str) -> ValueError:
    return ValueError(
        f"The delta is from another run, or another branch of this one: at step {int(emb.step)}, its table {name!r} "
        "had other rows than this state has. Start again from a copy of the state that the deltas are made from."
    )


def _check_row_numbers(emb: Embeddings, name: str, table: NewRows, used: int) -> None:
    rows = table.rows
    if len(rows) and (rows[0] < 0 or rows[-1] >= table.used or (rows.diff() <= 0).any()):
        raise ValueError(f"The delta is damaged: it names rows that table {name!r} does not have.")
    if int((rows >= used).sum()) != max(table.used - used, 0):
        raise _other_rows_error(emb, name)


def _checksums_to_compare(
    emb: Embeddings, name: str, views: RowValues, table: CheckedChange, is_converted: bool
) -> Checksums:
    """Returns this rank's share of the earlier checksums if the delta has those, or else of the later ones."""
    spec = emb._spec
    if is_converted and name not in spec.source_offset_at:
        raise ValueError(
            f"Table {name!r} has another dtype or max_norm in the delta, or was quantized by an earlier release, which "
            "kept nothing to check this delta by. Freeze or quantize the trainer's state again, and patch that copy."
        )
    buffer_names = [
        buffer_name
        for buffer_name in views
        if buffer_name in table.lines and not (is_converted and buffer_name == SOURCE_CHECKSUM)
    ]
    current = checksums_of(emb, name, views)
    if table.before is not None:
        return {buffer_name: current[buffer_name] for buffer_name in buffer_names}

    rows = table.rows.to(emb.device)
    overwritten_rows = overwritten(rows, len(views[WEIGHTS]), table.used)
    old_values = picked(views, overwritten_rows)
    old = checksums_of_rows(spec, name, old_values, overwritten_rows)
    if is_converted:
        old[WEIGHTS] = int(old_values[SOURCE_CHECKSUM].sum())
    new = checksums_of_rows(spec, name, {buffer_name: table.lines[buffer_name] for buffer_name in buffer_names}, rows)
    return replaced(current, old, new)


def _check_description(spec: Spec, source: Spec, name: str, change: NewRows) -> None:
    in_state = spec.tables[name]
    in_delta = dataclasses.replace(source.tables[name], rows=in_state.rows if in_state.keyed else change.size)
    if spec.is_frozen and _conversion(spec, source, name) != AS_STORED:
        in_delta = dataclasses.replace(in_delta, dtype=in_state.dtype, max_norm=None)
    has_same_optimizer = spec.is_frozen or same_usage(spec.usages[name], source.usages[name])
    if in_state != in_delta or not has_same_optimizer or spec.origin(name) != source.origin(name):
        raise ValueError(f"The delta is from another model: table {name!r} has another description or optimizer there.")
    least_size = 0 if spec.ranks else change.first_size
    if in_state.keyed and not (0 <= change.used <= change.size and least_size <= change.size <= MAX_CAPACITY):
        raise ValueError(f"The delta is damaged: table {name!r} cannot have a capacity of {change.size}.")
    if spec.is_frozen and source.usages[name].read:
        raise ValueError(
            f"Table {name!r} has global decay, which changes every row of a frozen copy in every step. "
            "Patch a state that has its optimizer, and freeze that."
        )


def _conversion(spec: Spec, source: Spec, name: str) -> int:
    """Returns `AS_STORED`, or the number of bits that `spec` has converted the table of `source` to."""
    in_state, in_delta = (each.group_of(name).layout.rows for each in (spec, source))
    same_norm = spec.tables[name].max_norm == source.tables[name].max_norm
    if same_norm and in_state.stored_dtype == in_delta.stored_dtype and in_state.bits == in_delta.bits:
        return AS_STORED
    return in_state.bits or 8 * in_state.stored_dtype.itemsize


def _patched(emb: Embeddings, change: StateChange) -> Embeddings:
    old = emb._spec
    resized = {
        name: dataclasses.replace(table, rows=change.tables[name].first_size) for name, table in old.tables.items()
    }
    features = change.outline._spec.features
    spec = old if (resized, features) == (old.tables, old.features) else old.like(resized, old.usages, features)
    kept = _checksums_of_unchanged_rows(emb, change)
    if spec.key_counts_at:
        emb = with_capacities_of(emb, spec, {name: change.tables[name].size for name in spec.key_counts_at})
    before = emb._occupancies()
    with failing_together(spec.all_ranks, emb.device):
        layouts_by_group = [layout_now(group, before).tables for group in spec.groups]
        changes = [
            [_row_change(emb, change, table, before.get(table.name)) for table in layouts]
            for layouts in layouts_by_group
        ]
    buffers = emb._buffers
    for group, group_changes in zip(spec.groups, changes, strict=True):
        buffers = with_changes(buffers, group, group_changes)
    after = {name: Occupancy(each.capacity, change.tables[name].used) for name, each in before.items()}
    result = unfilled_state(spec, emb.device, buffers=buffers, occupied=after)
    copy_counters(change.outline, result)
    for name in spec.tables:
        copy_hyper(change.outline, result, name)
    _remember_checksums(result, change, kept)
    return result


def _checksums_of_unchanged_rows(emb: Embeddings, change: StateChange) -> dict[str, Checksums]:
    """Returns for each table the checksums of the rows that this change leaves as they are."""
    found = {}
    for name, views in emb._views().items():
        new_rows = change.tables[name]
        overwritten_rows = overwritten(new_rows.rows.to(emb.device), len(views[WEIGHTS]), new_rows.used)
        old = checksums_of_rows(emb._spec, name, picked(views, overwritten_rows), overwritten_rows)
        found[name] = replaced(checksums_of(emb, name, views), old, new=dict.fromkeys(views, 0))
    return found


def _remember_checksums(result: Embeddings, change: StateChange, kept: Mapping[str, Checksums]) -> None:
    """Keeps the new checksums, so that the next patch need not read the tables.

    A quantized copy also records how its checksum differs from that of the table that it now stands for.
    """
    spec = result._spec
    weights = {}
    for name, views in result._views().items():
        rows = change.tables[name].rows.to(result.device)
        checksums = replaced(
            kept[name], dict.fromkeys(views, 0), checksums_of_rows(spec, name, picked(views, rows), rows)
        )
        remember(result, name, checksums)
        weights[name] = {WEIGHTS: checksums[WEIGHTS]}
    for name, total in over_all_ranks(spec, weights, result.device).items():
        table = change.tables[name]
        if isinstance(table, CheckedChange) and _is_quantized_from(change.outline._spec, spec, name):
            result._counters[spec.source_offset_at[name]] = wrapped(table.after[WEIGHTS] - total[WEIGHTS])


def _is_quantized_from(source: Spec, spec: Spec, name: str) -> bool:
    """Whether a table is a quantized copy of the delta's table.

    It is not if the delta was itself made from a like quantized copy. Such a delta carries its source's checksums.
    """
    is_alike = name in source.source_offset_at and _conversion(spec, source, name) == AS_STORED
    return name in spec.source_offset_at and not is_alike


def _row_change(emb: Embeddings, change: StateChange, table: TableLayout, before: Occupancy | None) -> RowChange:
    spec, source, name = emb._spec, change.outline._spec, table.name
    new_rows = change.tables[name]
    rows = new_rows.rows.to(emb.device, torch.int64)
    values = dict(new_rows.lines)
    if _is_quantized_from(source, spec, name):
        values[SOURCE_CHECKSUM] = held_row_checksums(spec, name, WEIGHTS, values[WEIGHTS], rows).unsqueeze(-1)
    if _conversion(spec, source, name) != AS_STORED:
        source_format = source.group_of(name).layout.rows.for_lookup
        read = row_source(source_format, [values[WEIGHTS]], hyper_row(change.outline, name), change.outline._counters)
        values[WEIGHTS] = in_quantized_format(read(slice(None)), spec, name, values[KEYS][:, 0] if before else rows)
    kept = {buffer_name: values[buffer_name] for buffer_name in spec.group_of(name).buffer_names}
    stored_before = before.stored if before else new_rows.used
    return RowChange(table, rows, kept, stored_before=stored_before, stored_after=new_rows.used)
