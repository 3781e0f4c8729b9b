"""Moves a state to another description."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import SEED
from pure_embed_kernels.call.keying import EVICTED
from pure_embed_kernels.call.rows import FROZEN, INIT_SCALE
from pure_embed_kernels.call.sharding import share_of
from pure_embed_kernels.places import rows_at, set_rows
from pure_embed_kernels.reference.ordering import ascending
from pure_embed_kernels.reference.stretches import row_source
from pure_embed_kernels.torch_private import is_plain_eager

from .._base.errors import described
from .._base.modes import without_gradients
from .._history.rewind import pinned
from .._optim.method import Method, Mode, Optimizer, require_trainable, same_mode
from .._tables.blank import blank, copy_counters, hyper_row
from .._tables.config import Feature, Table, init_scale_of
from .._tables.extents import Occupancy, occupancies, table_views
from .._tables.filling import fill_first, link_keys, stretches
from .._tables.init import check_description, hyper_of_table
from .._tables.placing import kept_apart, places_of
from .._tables.scheduling import scheduled
from .._tables.shards import Lines, failing_together, moved_rows, overlap, ranks_of
from .._tables.spec import KEYS, LAST_CHANGED, LAST_USED, WEIGHTS, Kind, Placement, Spec, without_max_norm
from .._tables.state import Embeddings, require_embeddings
from .._training.stacks import for_each_member
from .._training.state import TrainState

State = TypeVar("State", bound=Embeddings | TrainState)


def resize(state: State, rows: Mapping[str, int]) -> State:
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
    emb: Any = state.embeddings if isinstance(state, TrainState) else state
    require_embeddings(emb)
    if not isinstance(rows, Mapping):
        raise TypeError(f"resize takes a dict from table names to numbers of rows, not {described(rows)}.")
    tables = emb.tables
    for name, count in rows.items():
        emb._spec.index(name)
        tables[name] = dataclasses.replace(tables[name], rows=count)
    resized: Any = _each_rebuilt(emb, tables, emb.features, optimizers={})
    return state.replace(embeddings=resized) if isinstance(state, TrainState) else resized


def rebuild(
    emb: Embeddings,
    *,
    tables: Mapping[str, Table] | None = None,
    features: Mapping[str, Feature] | None = None,
    optimizer: Optimizer | None = None,
) -> Embeddings:
    """The state for a changed description, with all of `emb` that still applies. It copies the tables.

    A table is known by its name. It keeps its first rows and columns, and the others are as `init` would have made
    them. It keeps its slots if it keeps its rule. A plain table that becomes keyed has its ids as keys, and the other
    way round. The step and the seed stay, and a frozen table stays frozen.

    Args:
        emb: A state that has its optimizer.
        tables: All the tables, as for `init`. By default `emb.tables`.
        features: All the features. By default `emb.features`.
        optimizer: For the tables that name none of their own. Without it they keep theirs, with its present
            hyperparameters, and a new table gets the one that all the others have.

    Returns:
        A new `Embeddings`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.adam(0.1))
        >>> tables, features = emb.tables | {"u": pe.Table(5, 8)}, emb.features | {"g": pe.Feature("u")}
        >>> torch.equal(pe.rebuild(emb, tables=tables, features=features).table("t"), emb.table("t"))
        True
    """
    require_embeddings(emb)
    require_trainable(emb._spec.groups[0].mode)
    tables = emb.tables if tables is None else tables
    features = emb.features if features is None else features
    check_description(tables, features)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"rebuild's optimizer must be one such as pe.adam(lr=0.001), not {optimizer!r}.")
    named = {name: table.optimizer or optimizer for name, table in tables.items()}
    return _each_rebuilt(emb, tables, features, {name: each for name, each in named.items() if each is not None})


@without_gradients
def _each_rebuilt(
    emb: Embeddings, tables: Mapping[str, Table], features: Mapping[str, Feature], optimizers: Mapping[str, Optimizer]
) -> Embeddings:
    """The tables that `optimizers` leaves out keep theirs."""
    require_eager("resize and rebuild")
    return for_each_member(lambda member: _rebuilt(member, tables, features, optimizers), emb)


def _rebuilt(
    emb: Embeddings, tables: Mapping[str, Table], features: Mapping[str, Feature], optimizers: Mapping[str, Optimizer]
) -> Embeddings:
    old = emb._spec
    modes = {
        name: optimizers[name]._method if name in optimizers else old.modes[_model_for(emb, name)] for name in tables
    }
    places = places_of(emb)
    spec = old.like(tables, kept_apart(tables, modes, places), features, _placements(old, tables))
    before = occupancies(old, emb._buffers, emb._counters)
    sources = table_views(old, pinned(emb._buffers), before)
    capacities = {name: _capacity(old, spec, name, before.get(name)) for name in spec.key_counts_at}
    with failing_together(old, emb.device):
        kept = {name: _kept_rows(old, spec, name, sources[name], capacities) for name in tables if name in sources}
    occupied = {name: Occupancy(capacity, len(kept.get(name, ()))) for name, capacity in capacities.items()}
    result = blank(spec, emb.device, occupied=occupied, places=places)
    copy_counters(emb, result)
    for name, views in table_views(spec, result._buffers, occupied).items():
        hyper_row(result, name).copy_(_hyper(emb, name, tables[name], optimizers.get(name)))
        if name in sources:
            _move_table(emb, result, name, sources[name], views, kept[name])
        else:
            fill_first(spec, name, views, int(emb._counters[SEED]), hyper_row(result, name))
    link_keys(result, occupied)
    return result


def _placements(old: Spec, tables: Mapping[str, Table]) -> dict[str, Placement]:
    """Returns those that must change, as a table has become too narrow for each rank to have a column."""
    changed: dict[str, Placement] = {}
    for name in tables.keys() & old.tables.keys():
        placement, ranks = old.placement(name), ranks_of(old).size
        if placement in ("rows", "columns") and tables[name].keyed != old.tables[name].keyed:
            raise ValueError(f"Table {name!r} is split across ranks, so it cannot become keyed or stop being so.")
        if placement == "columns" and not share_of(tables[name].dim, ranks - 1, ranks):
            changed[name] = "rows"
    return changed


def _capacity(old: Spec, new: Spec, name: str, before: Occupancy | None) -> int:
    """Of this rank's part of a keyed table. Shards grow by themselves, which the description does not show."""
    share = len(new.span(name)[0])
    if old.ranks is None or before is None:
        return share
    if new.tables[name].rows == old.tables[name].rows:
        return before.capacity
    return max(share, before.stored) if new.tables[name].when_full == "grow" else share


def require_eager(what: str) -> None:
    if torch.compiler.is_compiling() or not is_plain_eager():
        raise ValueError(f"Call {what} between steps, outside pe.jit and torch.func: the work depends on the values.")


def _model_for(emb: Embeddings, name: str) -> str:
    """The old table whose optimizer a table is to have."""
    spec = emb._spec
    if name in spec.tables:
        return name
    first, *others = spec.tables
    for other in others:
        values = (hyper_row(emb, each)[FROZEN + 1 : INIT_SCALE] for each in (first, other))
        if not same_mode(spec.modes[first], spec.modes[other]) or not torch.equal(*values):
            raise ValueError(f"The new table {name!r} needs an optimizer, as the other tables do not all have one.")
    return first


def _hyper(emb: Embeddings, name: str, table: Table, optimizer: Optimizer | None) -> Tensor:
    if optimizer is None:
        values = hyper_row(emb, _model_for(emb, name)).clone()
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


def _kept_rows(before: Spec, after: Spec, name: str, old: Lines, capacities: Mapping[str, int]) -> Tensor | range:
    """Returns those of the old table that this rank is to hold, ascending."""
    table, count = after.tables[name], len(old[WEIGHTS])
    if KEYS not in old and not table.keyed:
        return overlap(after.span(name)[0], range(before.tables[name].rows))
    keys = old[KEYS][:, 0] if KEYS in old else torch.arange(count, device=old[WEIGHTS].device)
    if not table.keyed and count and not 0 <= keys.min() <= keys.max() < table.rows:
        outside = int(keys.min() if keys.min() < 0 else keys.max())
        raise ValueError(f"Table {name!r} has the key {outside}, which is no row of a plain table of {table.rows:,}.")
    if not table.keyed or count <= capacities[name]:
        return range(count)
    if table.when_full != "evict" or LAST_USED not in old:
        raise ValueError(f"Table {name!r} has {count:,} keys, which do not fit a capacity of {capacities[name]:,}.")
    by_key = ascending(keys)
    oldest_first = by_key[old[LAST_USED][by_key, 0].argsort(stable=True)]
    return oldest_first[count - capacities[name] :].sort().values


def _move_table(emb: Embeddings, result: Embeddings, name: str, old: Lines, new: Lines, kept: Tensor | range) -> None:
    spec = result._spec
    kinds = _kinds_kept(emb._spec, spec, name)
    if KEYS in new:
        rows = torch.arange(len(kept), device=emb.device) if isinstance(kept, range) else kept
        new[KEYS][:, 0] = old[KEYS][rows, 0] if KEYS in old else rows
    learned = list(new)[: len(spec.group_of(name).layout.rows.learned)]
    is_covered = set(learned) <= set(kinds) and emb._spec.tables[name].dim >= spec.tables[name].dim
    start = len(kept) if is_covered and (KEYS in new or KEYS not in old) else 0
    fill_first(spec, name, new, int(emb._counters[SEED]), hyper_row(result, name), start)

    form = without_max_norm(emb._spec, name)
    forgets_decay = emb._spec.modes[name].read and not _keeps_rule(emb._spec.modes[name], spec.modes[name])
    hyper = hyper_row(scheduled(emb, updating=False), name)
    for targets, lines in _rows_to_move(emb, spec, name, old, kept):
        if forgets_decay:
            read = row_source(form, list(lines.values())[: len(form.buffers)], hyper, emb._counters)
            lines = {**lines, WEIGHTS: read(slice(None))}
        for kind in kinds:
            width = min(lines[kind].shape[1], new[kind].shape[1])
            set_rows(new[kind][:, :width], targets, lines[kind][:, :width])

    has_moved = not isinstance(kept, range)
    if LAST_CHANGED in new and (has_moved or LAST_CHANGED not in old):
        new[LAST_CHANGED][:] = emb.step + has_moved
    if has_moved:
        result._counters[spec.key_counts_at[name] + EVICTED] += len(old[WEIGHTS]) - len(kept)


def _rows_to_move(
    emb: Embeddings, spec: Spec, name: str, old: Lines, kept: Tensor | range
) -> Iterator[tuple[Tensor, Lines]]:
    """Yields rows of the new table, with the lines of the old one that go there."""
    device, is_keyed = emb.device, spec.tables[name].keyed
    if KEYS not in old and not is_keyed:
        for span, lines in moved_rows(emb._spec, spec, name, old, device):
            yield torch.arange(span.start, span.stop, device=device), lines
        return
    for span in stretches(0, len(kept), spec.tables[name].dim, device):
        places = torch.arange(span.start, span.stop, device=device)
        lines = {kind: rows_at(view, places if isinstance(kept, range) else kept[span]) for kind, view in old.items()}
        yield places if is_keyed else lines[KEYS][:, 0], lines


def _keeps_rule(old: Mode, new: Mode) -> bool:
    if not isinstance(old, Method) or not isinstance(new, Method):
        return True
    return old.rule == new.rule and old.read == new.read


def _kinds_kept(old: Spec, new: Spec, name: str) -> list[Kind]:
    before, after = old.group_of(name), new.group_of(name)
    slots = set(before.mode.slots) & set(after.mode.slots) if _keeps_rule(before.mode, after.mode) else ()
    stamps = [kind for kind in (LAST_USED, LAST_CHANGED) if kind in before.kinds and kind in after.kinds]
    return [WEIGHTS, *(("slots", slot.name) for slot in slots), *stamps]
