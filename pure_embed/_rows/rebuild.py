"""`resize` and `rebuild`, which copy a state into one with other tables, features or optimizers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import SEED
from pure_embed_kernels.call.key_index import EVICTED
from pure_embed_kernels.call.layout import share_of
from pure_embed_kernels.call.named_buffers import (
    KEYS,
    LAST_CHANGED,
    LAST_USED,
    SOURCE_CHECKSUM,
    WEIGHTS,
    BufferName,
    RowValues,
    slot_name,
)
from pure_embed_kernels.call.row_format import FROZEN, INIT_SCALE
from pure_embed_kernels.collectives import number_of_each_rank
from pure_embed_kernels.memory.placement import set_rows
from pure_embed_kernels.private_torch.modes import is_compiling
from pure_embed_kernels.private_torch.transforms import is_plain_eager, is_tracked
from pure_embed_kernels.reference.first_values import first_slots
from pure_embed_kernels.reference.ordering import ascending
from pure_embed_kernels.reference.read_rows import row_source
from pure_embed_kernels.sharded.errors import failing_together

from .._base.errors import described
from .._base.torch_modes import without_gradients
from .._optim.algorithm import Algorithm, Optimizer, Usage, require_trainable, same_usage
from .._stacks.stacks import for_each_member
from .._tables.allocate import copy_counters, fill_first, hyper_row, link_keys, stretches, unfilled_state
from .._tables.apply_schedules import scheduled
from .._tables.config import Feature, Table, init_scale_of
from .._tables.extents import Occupancy
from .._tables.init import check_description, hyper_of_table
from .._tables.placement import places_of, split_by_place
from .._tables.read_shards import held_ids, moved_rows, overlap, picked, rows_everywhere
from .._tables.spec import Placement, Spec, without_max_norm
from .._tables.state import Embeddings, WithTables, embeddings_of, with_embeddings


def resize(state: WithTables, rows: Mapping[str, int]) -> WithTables:
    """A state with more or fewer rows in some tables. It copies the tables.

    Weights, slots, hyperparameters and the step stay, and new rows are as `init` would have made them. A keyed table
    gets another capacity. If it has more keys than that, one that evicts drops the oldest, and any other raises.
    All ranks of a sharded state call it together, and rows move to the ranks that are to hold them.

    Args:
        state: An `Embeddings` or a `TrainState`.
        rows: The new number, by table name.

    Returns:
        A state of the same kind.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.adam(0.1))
        >>> pe.resize(emb, {"t": 12}).table("t").shape
        torch.Size([12, 4])
    """
    emb = embeddings_of(state)
    if not isinstance(rows, Mapping):
        raise TypeError(f"resize takes a dict from table names to numbers of rows, not {described(rows)}.")
    tables = emb.tables
    for name, count in rows.items():
        emb._spec.index(name)
        tables[name] = dataclasses.replace(tables[name], rows=count)
    return with_embeddings(state, _each_rebuilt(emb, tables, emb.features, optimizers={}))


def rebuild(
    emb: WithTables,
    *,
    tables: Mapping[str, Table] | None = None,
    features: Mapping[str, Feature] | None = None,
    optimizer: Optimizer | None = None,
) -> WithTables:
    """The state for a changed description, with all of `emb` that still applies. It copies the tables.

    A table is known by its name. It keeps its first rows and columns, and the others are as `init` would have made
    them. It keeps its slots if it keeps its rule. A plain table that becomes keyed has its ids as keys, and the other
    way round. The step and the seed stay, and a frozen table stays frozen.

    Args:
        emb: A state that has its optimizer.
        tables: All the tables, as for `init`. By default `emb.tables`.
        features: All the features. By default `emb.features`.
        optimizer: For each of `tables` that names none, and those in `emb.tables` never do. Without it they keep
            theirs, with its present hyperparameters, and a new table gets the one that all the others have.

    Returns:
        A state of the same kind.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.adam(0.1))
        >>> tables, features = emb.tables | {"u": pe.Table(5, 8)}, emb.features | {"g": pe.Feature("u")}
        >>> torch.equal(pe.rebuild(emb, tables=tables, features=features).table("t"), emb.table("t"))
        True
    """
    old = embeddings_of(emb)
    require_trainable(old._spec.groups[0].usage)
    tables = old.tables if tables is None else tables
    features = old.features if features is None else features
    check_description(tables, features)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"rebuild's optimizer must be one such as pe.adam(lr=0.001), not {optimizer!r}.")
    named = {name: table.optimizer or optimizer for name, table in tables.items()}
    optimizers = {name: chosen for name, chosen in named.items() if chosen is not None}
    return with_embeddings(emb, _each_rebuilt(old, tables, features, optimizers))


def _each_rebuilt(
    emb: Embeddings, tables: Mapping[str, Table], features: Mapping[str, Feature], optimizers: Mapping[str, Optimizer]
) -> Embeddings:
    """Rebuilds a state, or each member of a stack. A table that is not in `optimizers` keeps its optimizer."""
    require_between_steps("resize and rebuild", emb)
    return without_gradients(for_each_member)(lambda member: _rebuilt(member, tables, features, optimizers), emb)


def _rebuilt(
    emb: Embeddings, tables: Mapping[str, Table], features: Mapping[str, Feature], optimizers: Mapping[str, Optimizer]
) -> Embeddings:
    old = emb._spec
    usages = {
        name: optimizers[name]._algorithm if name in optimizers else old.usages[_optimizer_source(emb, name)]
        for name in tables
    }
    places = places_of(emb)
    spec = old.like(tables, split_by_place(tables, usages, places), features, _placements(old, tables))
    before = emb._occupancies()
    sources = emb._views()
    capacities = {name: _capacity(old, spec, name, before.get(name)) for name in spec.key_counts_at}
    with failing_together(old.all_ranks, emb.device):
        moves = {name: _move(emb, spec, name, sources[name], capacities) for name in tables if name in sources}
    stored = {name: move.filled for name, move in moves.items()}
    occupied = {
        name: Occupancy(max(capacity, stored.get(name, 0)), stored.get(name, 0))
        for name, capacity in capacities.items()
    }

    result = unfilled_state(spec, emb.device, occupied=occupied, places=places)
    copy_counters(emb, result)
    for name, views in result._views().items():
        hyper_row(result, name).copy_(_hyper(emb, name, tables[name], optimizers.get(name)))
        if name in moves:
            _fill_table(emb, result, name, views, moves[name])
        else:
            fill_first(spec, name, views, int(emb._counters[SEED]), hyper_row(result, name))
    link_keys(result, occupied)
    return result


def _placements(old: Spec, tables: Mapping[str, Table]) -> dict[str, Placement]:
    """Returns the placements that must change, as a table has become keyed or too narrow to shard by columns."""
    ranks = old.all_ranks.size
    by_columns = {name: table for name, table in tables.items() if old.placement(name) == "columns"}
    return {
        name: "rows" for name, table in by_columns.items() if table.keyed or not share_of(table.dim, ranks - 1, ranks)
    }


def _capacity(old: Spec, new: Spec, name: str, before: Occupancy | None) -> int:
    """Returns the capacity of this rank's shard of a keyed table.

    Each shard grows independently, so its capacity may be more than its share of the described rows.
    """
    share = len(new.span(name)[0])
    if old.ranks is None or before is None:
        return share
    if new.tables[name].rows == old.tables[name].rows:
        return before.capacity
    return max(share, before.stored) if new.tables[name].when_full == "grow" else share


def require_between_steps(what: str, emb: Embeddings) -> None:
    if is_compiling() or not is_plain_eager():
        raise ValueError(f"Call {what} between steps, outside pe.jit and torch.func: the work depends on the values.")
    if is_tracked([*emb._buffers, *emb._hyper]):
        raise ValueError(
            f"A derivative is being taken of this state, and cannot pass through {what}. To end it here, make the call "
            "under torch.no_grad()."
        )


def _optimizer_source(emb: Embeddings, name: str) -> str:
    """Returns the name of the old table whose optimizer this table is to have."""
    spec = emb._spec
    if name in spec.tables:
        return name
    first, *others = spec.tables
    for other in others:
        values = (hyper_row(emb, table)[FROZEN + 1 : INIT_SCALE] for table in (first, other))
        if not same_usage(spec.usages[first], spec.usages[other]) or not torch.equal(*values):
            raise ValueError(
                f"The new table {name!r} needs an optimizer, as the other tables differ in theirs. Give it one with "
                "pe.Table(..., optimizer=...). The optimizer= of rebuild would replace those of the other tables too."
            )
    return first


def _hyper(emb: Embeddings, name: str, table: Table, optimizer: Optimizer | None) -> Tensor:
    """Returns a table's row of hyperparameters in the new state."""
    if optimizer is None:
        values = hyper_row(emb, _optimizer_source(emb, name)).clone()
    else:
        values = hyper_of_table(name, table, optimizer, emb.device)
    values[FROZEN] = bool(table.frozen)
    values[INIT_SCALE] = init_scale_of(table)
    if name not in emb._spec.tables:
        return values
    old = hyper_row(emb, name)
    values[FROZEN] = values[FROZEN].maximum(old[FROZEN])
    if table.init_scale is None and old[INIT_SCALE] != init_scale_of(emb._spec.tables[name]):
        values[INIT_SCALE] = old[INIT_SCALE]
    return values


class _Move(NamedTuple):
    """Says how a table's old rows reach this rank's shard of the new table."""

    pieces: Iterator[tuple[Tensor, RowValues]]  # new row indices and their values. All ranks iterate together
    filled: int  # the number of leading rows that get old values
    keys: Tensor | None = None  # the keys of those rows, if the new table is keyed
    evicted: int = 0


def _move(emb: Embeddings, spec: Spec, name: str, old: RowValues, capacities: Mapping[str, int]) -> _Move:
    """Plans the move of one table, and raises if its rows do not fit. Ranks communicate only when `pieces` is read."""
    before, after = emb._spec.tables[name], spec.tables[name]
    if before.keyed and after.keyed:
        kept = _newest_rows(name, after, old, capacities[name])
        chosen = ((rows, picked(old, kept[rows])) for rows in _row_indices(len(kept), after.dim, emb.device))
        return _Move(chosen, len(kept), old[KEYS][kept, 0], evicted=len(old[KEYS]) - len(kept))
    if before.keyed:
        outside = old[KEYS][(old[KEYS] < 0) | (old[KEYS] >= after.rows)]
        if len(outside):
            raise ValueError(
                f"Table {name!r} has the key {int(outside[0])}, which is no row of a plain table of {after.rows:,}."
            )
        return _Move(_by_key(emb, spec, name, old), filled=0)
    if after.keyed:
        if before.rows > after.rows:
            raise _too_many_keys(name, before.rows, after.rows)
        keys = held_ids(spec, name, before.rows, emb.device)
        return _Move(_by_id(emb, spec, name, old, keys), len(keys), keys)
    spans = moved_rows(emb._spec, spec, name, old, emb.device)
    pieces = ((torch.arange(span.start, span.stop, device=emb.device), row_values) for span, row_values in spans)
    return _Move(pieces, len(overlap(spec.span(name)[0], range(before.rows))))


def _row_indices(count: int, dim: int, device: torch.device) -> Iterator[Tensor]:
    return (torch.arange(span.start, span.stop, device=device) for span in stretches(0, count, dim, device))


def _too_many_keys(name: str, count: int, capacity: int) -> ValueError:
    return ValueError(f"Table {name!r} has {count:,} keys, which do not fit a capacity of {capacity:,}.")


def _newest_rows(name: str, table: Table, old: RowValues, capacity: int) -> Tensor:
    """Returns, in ascending order, the most recently used rows of a keyed table that fit the capacity."""
    keys = old[KEYS][:, 0]
    if len(keys) <= capacity:
        return torch.arange(len(keys), device=keys.device)
    if table.when_full != "evict" or LAST_USED not in old:
        raise _too_many_keys(name, len(keys), capacity)
    by_key = ascending(keys)
    oldest_first = by_key[old[LAST_USED][by_key, 0].argsort(stable=True)]
    return oldest_first[len(keys) - capacity :].sort().values


def _by_key(emb: Embeddings, spec: Spec, name: str, old: RowValues) -> Iterator[tuple[Tensor, RowValues]]:
    """Yields the pieces of a keyed table that becomes plain, in which each key is the id of its row."""
    stored = len(old[KEYS])
    most_stored = max(number_of_each_rank(stored, spec.all_ranks, emb.device))
    for rows in _row_indices(most_stored, emb._spec.tables[name].dim, emb.device):
        row_values = rows_everywhere(emb._spec, name, old, rows[rows < stored])
        local = picked(row_values, spec.holds(name, row_values[KEYS][:, 0]).nonzero()[:, 0])
        yield local[KEYS][:, 0] - spec.span(name)[0].start, local


def _by_id(emb: Embeddings, spec: Spec, name: str, old: RowValues, keys: Tensor) -> Iterator[tuple[Tensor, RowValues]]:
    """Yields the pieces of a plain table that becomes keyed, in which each id is the key of its row."""
    table = emb._spec.tables[name]
    for ids in _row_indices(table.rows, table.dim, emb.device):
        local = spec.holds(name, ids).nonzero()[:, 0]
        yield torch.searchsorted(keys, ids[local]), picked(rows_everywhere(emb._spec, name, old, ids), local)


def _fill_table(emb: Embeddings, result: Embeddings, name: str, new: RowValues, move: _Move) -> None:
    """Writes a table of `result`: first values where there are no old ones, and then the moved rows."""
    old, spec = emb._spec, result._spec
    if move.keys is not None:
        new[KEYS][:, 0] = move.keys
    kept_buffers = _kept_buffer_names(old, spec, name)
    kept_rows = move.filled if old.tables[name].dim >= spec.tables[name].dim else 0
    fill_first(spec, name, new, int(emb._counters[SEED]), hyper_row(result, name), start=kept_rows)
    slots = first_slots(spec.group_of(name).layout.held.rows, hyper_row(result, name), kept_rows)
    for buffer_name, first_values in zip(list(new)[1:], slots, strict=False):
        if buffer_name not in kept_buffers:
            new[buffer_name][:kept_rows] = first_values

    row_format = without_max_norm(old, name)
    forgets_decay = old.usages[name].read and not _keeps_rule(old.usages[name], spec.usages[name])
    hyper = hyper_row(scheduled(emb, updating=False), name)
    for targets, row_values in move.pieces:
        if forgets_decay:
            read = row_source(row_format, list(row_values.values())[: len(row_format.buffers)], hyper, emb._counters)
            row_values = {**row_values, WEIGHTS: read(slice(None))}
        for buffer_name in kept_buffers:
            width = min(row_values[buffer_name].shape[1], new[buffer_name].shape[1])
            set_rows(new[buffer_name][:, :width], targets, row_values[buffer_name][:, :width])

    if LAST_CHANGED in new and LAST_CHANGED not in kept_buffers:
        new[LAST_CHANGED][:] = emb.step
    if move.evicted:
        result._counters[spec.key_counts_at[name] + EVICTED] += move.evicted
    # The next delta must ship all rows if eviction has moved them, as it names rows by index. It must also do so after
    # a change of `max_norm`, because a quantized copy stores each row with that limit applied.
    has_new_limit = old.tables[name].max_norm != spec.tables[name].max_norm
    if (move.evicted or has_new_limit) and LAST_CHANGED in new:
        new[LAST_CHANGED][:] = emb.step + 1


def _keeps_rule(old: Usage, new: Usage) -> bool:
    if not isinstance(old, Algorithm) or not isinstance(new, Algorithm):
        return True
    return old.rule == new.rule and old.read == new.read


def _kept_buffer_names(old: Spec, new: Spec, name: str) -> list[BufferName]:
    """Returns the names of the buffers whose values carry over to the new table."""
    before, after = old.group_of(name), new.group_of(name)
    slots = set(before.usage.slots) & set(after.usage.slots) if _keeps_rule(before.usage, after.usage) else ()
    stamps = [
        buffer_name
        for buffer_name in (LAST_USED, LAST_CHANGED, SOURCE_CHECKSUM)
        if buffer_name in before.buffer_names and buffer_name in after.buffer_names
    ]
    return [WEIGHTS, *(slot_name(slot.name) for slot in slots), *stamps]
