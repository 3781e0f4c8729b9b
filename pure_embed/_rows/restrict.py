"""`restrict`, which makes a small state with only the rows that some batches touch."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.call.key_index import CAPACITY, STORED
from pure_embed_kernels.call.named_buffers import KEYS, WEIGHTS
from pure_embed_kernels.reference.key_index import find_rows
from pure_embed_kernels.reference.locate import raise_faults

from .._base.errors import described
from .._base.torch_modes import never_in_inference_mode
from .._history.rewind import pinned
from .._ids.containers import Columns, FeatureIds, Ids, Jagged, by_feature, with_tensors
from .._ids.pack import names_of, pack_for_one_call
from .._ids.packed_tensors import unpack
from .._lookup.dispatch import without_matrix
from .._optim.algorithm import Usage
from .._stacks.stacks import for_each_member
from .._tables.allocate import link_keys
from .._tables.call_plan import plan_of
from .._tables.config import Table
from .._tables.extents import Occupancy, layout_now
from .._tables.read_shards import rows_everywhere
from .._tables.spec import Spec, intern
from .._tables.state import Embeddings, embeddings_of
from .._training.batch import Batch
from .._training.train_state import TrainState

State = TypeVar("State", Embeddings, TrainState)


class Restricted(NamedTuple, Generic[State]):
    """What `restrict` returns."""

    state: State
    batches: list[Any]
    rows: dict[str, Tensor]  # for each table, the id or key that each small row has in the whole table


@never_in_inference_mode
def restrict(state: State, batches: Sequence[object]) -> Restricted[State]:
    """The part of `state` that `batches` touch, and the batches renumbered for it.

    Stepping those gives the same losses, and so the same derivatives, at a cost that does not depend on the size of
    the tables. Only stochastic rounding draws other numbers. A keyed table stays keyed, with room for all the
    keys of the batches, so it never evicts. A table keeps its `padding_id`, and padding in the batches keeps that id.
    Call it outside `jit`; it waits for the device.

    Args:
        state: An `Embeddings` or a `TrainState`.
        batches: A list of `Batch`, or of dicts of ids. All ranks of a sharded state pass the same ones, and each
            gets the same state, which is not sharded.

    Returns:
        A `Restricted`: the small state, the batches for it, and for each table which rows it has.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> small, batches, rows = pe.restrict(emb, [{"f": torch.tensor([7, 2, 7])}])
        >>> batches[0]["f"].tolist(), rows["t"].tolist()
        ([1, 0, 1], [2, 7])
    """
    emb = embeddings_of(state)
    if not isinstance(batches, list | tuple):
        raise TypeError(f"restrict takes a list of batches, not {described(batches)}.")
    spec = emb._spec
    calls = [_checked(emb, batch.ids if isinstance(batch, Batch) else batch) for batch in batches]
    used: dict[str, list[Tensor]] = {name: [emb._counters.new_empty(0)] for name in spec.tables}
    for call in calls:
        for feature, ids in call.items():
            used[spec.features[feature].table].append(_values(ids).flatten().long())
    rows = {name: torch.cat(used[name]).unique() for name in spec.tables}
    plain = [name for name, table in spec.tables.items() if not table.keyed]
    used_ids = {name: rows[name][_is_real(spec.tables[name], rows[name])] for name in plain}
    rows |= {name: _with_padding_row(spec.tables[name], used_ids[name]) for name in plain}

    def renumbered(feature: str, ids: FeatureIds) -> FeatureIds:
        name = spec.features[feature].table
        if name not in used_ids:
            return ids
        new = _renumbered(spec.tables[name], used_ids[name], _values(ids).long().contiguous())
        return dataclasses.replace(ids, values=new) if isinstance(ids, Jagged) else new

    small = for_each_member(lambda member: _small_state(member, rows), emb)
    rows |= {name: small.keys(name) for name in spec.key_counts_at}
    all_ids = [{name: renumbered(name, ids) for name, ids in call.items()} for call in calls]
    result: Any = state.replace(embeddings=small) if isinstance(state, TrainState) else small
    pairs = zip(batches, all_ids, strict=True)
    new_batches = [Batch(ids, old.inputs) if isinstance(old, Batch) else ids for old, ids in pairs]
    return Restricted(result, new_batches, rows)


def _values(ids: FeatureIds) -> Tensor:
    return ids.values if isinstance(ids, Jagged) else ids


def _has_padding_row(table: Table) -> bool:
    return not table.keyed and table.padding_id is not None and 0 <= table.padding_id < table.rows


def _is_real(table: Table, ids: Tensor) -> Tensor:
    """Returns whether each id names a row and is not padding."""
    is_inside = (ids >= 0) & (ids < table.rows)
    return is_inside if table.padding_id is None else is_inside & (ids != table.padding_id)


def _with_padding_row(table: Table, used_ids: Tensor) -> Tensor:
    """Inserts the padding id among the used ids: at the index that equals it, or last if there are too few."""
    if not _has_padding_row(table):
        return used_ids
    return torch.cat(
        [used_ids[: table.padding_id], used_ids.new_tensor([table.padding_id]), used_ids[table.padding_id :]]
    )


def _renumbered(table: Table, used_ids: Tensor, ids: Tensor) -> Tensor:
    """Returns the ids for the small table.

    Padding keeps its id, as a module compares ids with its `padding_idx`. So no other row may get that id.
    """
    new = torch.searchsorted(used_ids, ids)
    if table.padding_id is not None and table.padding_id >= 0:
        new = new + (new >= table.padding_id)
    bad_id = -2 if table.padding_id == -1 else -1
    new = torch.where(_is_real(table, ids), new, bad_id)
    return new if table.padding_id is None else torch.where(ids == table.padding_id, ids, new)


def _checked(emb: Embeddings, given: Ids) -> Mapping[str, FeatureIds]:
    """Returns the ids by feature. It raises for bad ids now, because renumbering would hide their values."""
    given = with_tensors(given)
    packed = without_matrix(emb, pack_for_one_call(emb, given))
    layout = plan_of(emb._spec, packed._form).invocation(updating=False).layout
    for group, ids in zip(layout.groups, packed._ids, strict=True):
        raise_faults(group, ids.unsqueeze(0))
    if isinstance(given, Mapping | Columns):  # A loss may read the ids itself, so they must keep their shapes.
        return by_feature(given)
    return dict(zip(names_of(packed._form), unpack(emb._key, packed), strict=True))


def _small_state(emb: Embeddings, rows: dict[str, Tensor]) -> Embeddings:
    """Returns the small state, which has these rows or keys of each table."""
    spec = emb._spec
    # Sizes are powers of two, so that few specs, and few compiled graphs, serve all batches.
    sizes = {name: 1 << max(len(ids) - 1, 0).bit_length() for name, ids in rows.items()}
    tables = {name: dataclasses.replace(table, rows=sizes[name]) for name, table in spec.tables.items()}
    small_spec = intern(tables, spec.features, spec.usages if spec.ranks is None else _in_their_groups(spec))
    chosen = rows | _stored_among(emb, rows)
    # A split module reads the padding row from a table's last row, if its padding id lies past that.
    for name, table in spec.tables.items():
        if _has_padding_row(table):
            spare = sizes[name] - len(rows[name])
            chosen[name] = torch.nn.functional.pad(rows[name], (0, spare), value=table.padding_id)
    buffers = []
    occupied: dict[str, Occupancy] = {}
    for group in spec.groups:
        pieces = []
        for name in (table.name for table in group.layout.tables):
            views = dict(zip(group.buffer_names, emb._rows(name), strict=True))
            row_values = rows_everywhere(spec, name, views, chosen[name])
            count = len(row_values[WEIGHTS])
            padding = 0, 0, 0, sizes[name] - count
            pieces.append([torch.nn.functional.pad(values, padding) for values in row_values.values()])
            if KEYS in row_values:
                occupied[name] = Occupancy(sizes[name], count)
        buffers += [torch.cat(column) for column in zip(*pieces, strict=True)]
    counters = emb._counters.clone()
    for name, (capacity, stored) in occupied.items():
        counters[spec.key_counts_at[name] + CAPACITY] = capacity
        counters[spec.key_counts_at[name] + STORED] = stored
    small = Embeddings(small_spec, tuple(buffers), emb._hyper, counters)
    link_keys(small, occupied)
    return small


def _in_their_groups(spec: Spec) -> dict[str, Usage]:
    """Returns usages that keep a sharded state's groups apart, so that the small state can share its hyperparameters.

    Tables with different placements are in different groups, which would otherwise merge once they are not sharded.
    """
    return {name: dataclasses.replace(spec.usages[name], part=index.group) for name, index in spec.indices.items()}


def _stored_among(emb: Embeddings, keys: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns, for each keyed table, the rows of the given keys that it has stored."""
    spec = emb._spec
    occupied = emb._occupancies()
    found = {}
    for name in occupied:
        group = spec.group_of(name)
        table = layout_now(group, occupied).tables[spec.index(name).table]
        (index,) = pinned([group.named(emb._buffers).index])
        rows = find_rows(index, keys[name].new_tensor([table.first_row, table.rows]), keys[name])
        found[name] = rows[rows >= 0]
    return found
