"""Defines `Embeddings`, the state of a set of tables, and finds it in whatever a function was given."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels import collectives
from pure_embed_kernels.call.counters import BAD_IDS, STEP
from pure_embed_kernels.call.key_index import CAPACITY, EVICTED, REFUSED, STORED
from pure_embed_kernels.call.named_buffers import KEYS, BufferName
from pure_embed_kernels.call.row_format import FROZEN, INIT_SCALE
from pure_embed_kernels.memory.placement import before_host_access
from pure_embed_kernels.private_torch.modes import in_plain_torch, is_compiling
from pure_embed_kernels.private_torch.transforms import is_plain_eager, is_transformed
from pure_embed_kernels.reference.key_index import find
from pure_embed_kernels.reference.quantized import dequantize

from .._base.errors import described
from .._base.from_arrays import check_tensor, list_or_array_as_tensor
from .._base.nests import NestLeaf, instances_in
from .._base.pytrees import Movable, node
from .._base.text_tables import Displayed, TextTable
from .._base.tracing import is_exporting, opaque, static
from .._history.pickling import Picklable, Reduced
from .._history.rewind import for_torch, pinned
from .._history.snapshot import Snapshot
from .config import Feature, Table
from .display import describe_tables
from .extents import Occupancy, layout_now, occupancies, require_known_counts, table_views
from .spec import SPECS, Description, Spec, TableGroup, intern


@opaque
def are_stored(spec_key: str, name: str, buffers: Sequence[Tensor], counters: Tensor, keys: Tensor) -> Tensor:
    spec = SPECS[spec_key]
    flat = check_tensor(f"table {name!r}", "keys", keys, counters.device).flatten().long()
    group = spec.group_of(name)
    index = buffers[group.position(KEYS)]
    if not is_compiling() and is_plain_eager():
        (index,) = pinned([index])
    assert group.layout.keying is not None
    capacities = torch.stack([counters[start + CAPACITY] for start in group.layout.keying.counts_at])
    table_index = spec.index(name).table
    span = torch.stack([capacities[:table_index].sum(), capacities[table_index]]).unsqueeze(0)
    if spec.ranks is None:
        return (find(index, span, flat)[0] >= 0).view(keys.shape)

    if is_compiling():
        raise ValueError(f"Which keys the shards of {name!r} have cannot be compiled. Ask outside pe.jit.")
    counts = collectives.number_of_each_rank(len(flat), spec.ranks, flat.device)
    is_here = find(index, span, collectives.from_all_ranks(flat, spec.ranks, counts))[0] >= 0
    holders = collectives.all_reduce(is_here.int(), "sum", spec.ranks.process_group)
    return (holders.split(list(counts))[spec.ranks.rank] > 0).view(keys.shape)


_KEY_COUNTS = ("room", CAPACITY), ("stored", STORED), ("evicted", EVICTED), ("refused", REFUSED)


@node(static=("_spec",), registry=SPECS)
class Embeddings(Movable, Displayed, Picklable, NestLeaf):
    """Tables with their optimizer slots and hyperparameters: an immutable pytree, made by `init`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> emb.table("t").shape, float(emb.hyper("t")["lr"]), int(emb.step)
        (torch.Size([9, 4]), 0.1, 0)
    """

    _spec: Spec
    _buffers: tuple[Tensor, ...]  # for each group of tables, the weights, the slots, any stamps and any index
    _hyper: tuple[Tensor, ...]  # for each group, `[tables, hyper_count]`
    _counters: Tensor

    _micro_batch = 0  # the index of the micro-batch whose random key `TrainState.key` gives

    @property
    def _key(self) -> str:
        return self._spec.key

    def table(self, name: str) -> Tensor:
        """A table's weights, `[rows, dim]`. This is a view: while it lives, the next update copies the table's buffer.

        For a keyed table, the rows of `keys`. For a sharded state, this rank's share. For a quantized table, a float32
        copy.
        """
        bits = _bits_of(self._key, name)
        return dequantize(self.stored(name), bits) if bits else self.stored(name)

    def stored(self, name: str) -> Tensor:
        """A view of a table as it is stored: for a quantized one, `[rows, bytes]` in FBGEMM's fused format."""
        if self._is_a_constant_of_an_export():
            return _table_for_export(self, name)
        return self._rows(name)[0]

    def _is_a_constant_of_an_export(self) -> bool:
        """Returns whether `torch.export` is tracing code that holds this state, but did not take or make it."""
        if is_dynamo_compiling() or not is_exporting():
            return False
        is_real = all(type(leaf) in (Tensor, Snapshot) for leaf in self._buffers)
        return is_real and not any(leaf.requires_grad or is_transformed(leaf) for leaf in self._buffers)

    @functools.cached_property
    def _exported_tables(self) -> weakref.WeakValueDictionary[str, Tensor]:
        return weakref.WeakValueDictionary()

    def slots(self, name: str) -> dict[str, Tensor]:
        """A table's optimizer state by name, each `[rows, dim]` or `[rows]`. These are views, like `table`."""
        slots = _slots_of(self._key, name)
        views = self._rows(name)[1 : 1 + len(slots)]
        return {slot: view if wide else view.squeeze(-1) for (slot, wide), view in zip(slots, views, strict=True)}

    def keys(self, name: str) -> Tensor:
        """A copy of the keys that a keyed table has stored, in the order of `table`. It waits for the device."""
        _key_counts_at(self._key, name)  # raises unless the table is keyed
        return self._rows(name)[-1][..., 0].clone(memory_format=torch.contiguous_format)

    def contains(self, name: str, keys: Tensor) -> Tensor:
        """Whether a keyed table has stored each of `keys`. All ranks of a sharded state call this together."""
        _key_counts_at(self._key, name)  # raises unless the table is keyed
        require_unstacked(self)
        return are_stored(self._key, name, self._buffers, self._counters, list_or_array_as_tensor(keys, "The keys"))

    def key_counts(self, name: str) -> dict[str, Tensor]:
        """A keyed table's capacity as `room`, and its keys `stored` now, `evicted` so far, and `refused` so far."""
        start = _key_counts_at(self._key, name)
        return {count_name: self._counters[..., start + column].clone() for count_name, column in _KEY_COUNTS}

    def _occupancies(self) -> dict[str, Occupancy]:
        return occupancies(self._spec, self._buffers, self._counters)

    def _views(self) -> dict[str, dict[BufferName, Tensor]]:
        """Returns the rows that this process has of each table. No update takes their memory while they live."""
        return table_views(self._spec, pinned(self._buffers), self._occupancies())

    def _rows(self, name: str) -> list[Tensor]:
        start, stop, first_row, rows = _extent_of(self._key, name)
        if is_keyed(self._key, name):
            first_row, rows = self._extent_of_keyed(name)
        return _rows_of(self._buffers[start:stop], first_row, rows)

    def _extent_of_keyed(self, name: str) -> tuple[int, int]:
        require_known_counts(self._spec)
        first_row, stored = self._keyed_extents[name]
        if (self.key_counts(name)["stored"] != stored).any():
            raise ValueError(f"The members of this stack have unlike numbers of keys in {name!r}. `pe.take` one first.")
        return first_row, stored

    @functools.cached_property
    def _keyed_extents(self) -> dict[str, tuple[int, int]]:
        """Each keyed table's first row and number of keys. Those rows depend on each other, so they are found once."""
        occupied = self._occupancies()
        tables = (table for group in self._spec.groups for table in layout_now(group, occupied).tables)
        return {
            table.name: (table.first_row, occupied[table.name].stored) for table in tables if table.name in occupied
        }

    def hyper(self, name: str) -> dict[str, Tensor]:
        """A table's hyperparameters by name. `lr` is the rate before any schedule."""
        names, group, table = _hyper_of(self._key, name)
        values = self._hyper[group][..., table, :]
        return {hyper_name: values[..., 1 + i].clone() for i, hyper_name in enumerate(names)}

    def frozen(self, name: str) -> Tensor:
        """Whether updates pass a table by."""
        _, group, table = _hyper_of(self._key, name)
        return self._hyper[group][..., table, FROZEN] != 0

    def skipped_ids(self, feature: str) -> Tensor:
        """How many ids out of range the updates so far have skipped in a feature."""
        return self._counters[..., _counter_of(self._key, feature) + BAD_IDS].clone()

    @property
    def step(self) -> Tensor:
        """The number of updates so far."""
        return self._counters[..., STEP].clone()

    @property
    def tables(self) -> dict[str, Table]:
        """The tables' descriptions, less what only sets starting values: `optimizer`, `frozen` and `init_scale`.

        A keyed table's `rows` is the capacity that it has now, except in a sharded state and under a transform.
        """
        spec = self._spec
        if not spec.growing or spec.ranks or is_compiling() or not is_plain_eager():
            return dict(spec.tables)
        occupied = self._occupancies()
        return spec.tables | {
            name: dataclasses.replace(spec.tables[name], rows=occupancy.capacity)
            for name, occupancy in occupied.items()
        }

    @property
    def features(self) -> dict[str, Feature]:
        """The features' descriptions."""
        return dict(self._spec.features)

    @property
    def device(self) -> torch.device:
        """Where the state computes, and where it lies but for any placed tables."""
        return self._counters.device

    def _reduced(self) -> Reduced:
        return _unpickle, (self._spec.description(), self._buffers, self._hyper, self._counters)

    def _text_tables(self) -> list[TextTable]:
        return [describe_tables(self._spec, self._buffers, self._hyper, self._counters)]


@in_plain_torch
def _table_for_export(emb: Embeddings, name: str) -> Tensor:
    """Returns a table that shares no memory with others, as an exported program stores all the memory of a view."""
    table = emb._exported_tables.get(name)
    if table is None:
        view = emb._rows(name)[0]
        table = view.detach() if view.nbytes == view.untyped_storage().nbytes() else view.clone()
        emb._exported_tables[name] = table
    return table


def _unpickle(
    description: Description, buffers: tuple[Tensor, ...], hyper: tuple[Tensor, ...], counters: Tensor
) -> Embeddings:
    spec = intern(*description)
    return Embeddings(spec, buffers, tuple(map(_with_first_values, spec.groups, hyper)), counters)


def _with_first_values(group: TableGroup, hyper: Tensor) -> Tensor:
    """Adds the hyperparameters that new rows start from, which the pickles of version 0.1 lack."""
    if not isinstance(hyper, Tensor) or hyper.shape[-1:] != (group.layout.hyper_count + INIT_SCALE,):
        return hyper
    defaults = hyper.new_tensor([group.layout.rows.dim**-0.5, 0]).expand(*hyper.shape[:-1], -1)
    return torch.cat([hyper.detach(), defaults], -1).requires_grad_(hyper.requires_grad)


@static
def is_keyed(spec_key: str, table: str) -> bool:
    return table in SPECS[spec_key].key_counts_at


@static
def _key_counts_at(spec_key: str, table: str) -> int:
    SPECS[spec_key].index(table)  # raises if there is no such table
    if table not in SPECS[spec_key].key_counts_at:
        raise ValueError(f"Table {table!r} has no keys: its ids are the numbers of its rows. See Table(keyed=True).")
    return SPECS[spec_key].key_counts_at[table]


@static
def _extent_of(spec_key: str, table: str) -> tuple[int, int, int, int]:
    """Returns the start and the end of the group's buffers, the table's first row there, and its number of rows."""
    group = SPECS[spec_key].group_of(table)
    held = group.layout.held.tables[SPECS[spec_key].index(table).table]
    return group.buffers.start, group.buffers.stop, held.first_row, held.rows


@static
def _slots_of(spec_key: str, table: str) -> tuple[tuple[str, bool], ...]:
    return tuple((slot.name, slot.wide) for slot in SPECS[spec_key].group_of(table).usage.slots)


@static
def _bits_of(spec_key: str, table: str) -> int:
    return SPECS[spec_key].group_of(table).layout.rows.bits


@static
def _hyper_of(spec_key: str, table: str) -> tuple[tuple[str, ...], int, int]:
    index = SPECS[spec_key].index(table)
    return SPECS[spec_key].usages[table].hyper, index.group, index.table


@static
def _counter_of(spec_key: str, feature: str) -> int:
    SPECS[spec_key].feature(feature)  # raises if there is no such feature
    return SPECS[spec_key].counter_of[feature]


@opaque
def _rows_of(buffers: Sequence[Tensor], first_row: int, rows: int) -> list[Tensor]:
    buffers = for_torch(buffers)
    if is_plain_eager():
        before_host_access(buffers)
    return [buffer.narrow(-2, first_row, rows) for buffer in buffers]


class RecordsLookups(Protocol):
    """The `Tape` of `_training/lookup_tape.py`. That cannot be imported here, as it depends on this module."""

    emb: Embeddings
    is_eager: bool

    def table(self, name: str) -> Tensor: ...
    def rows_of_table(self, table: str, ids: Tensor) -> Tensor: ...
    def protected(self, view: Tensor, table: str) -> Tensor: ...
    def lookup(self, ids: Any, unseen: Any, joined: bool) -> dict[str, Tensor] | Tensor: ...


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Taped(Embeddings):
    """What a loss gets in place of an `Embeddings` while it is being differentiated."""

    _tape: RecordsLookups
    _micro_batch: int = 0

    def table(self, name: str) -> Tensor:
        return self._tape.table(name)

    def stored(self, name: str) -> Tensor:
        return self._rows(name)[0] if _bits_of(self._key, name) else self.table(name)

    def _rows(self, name: str) -> list[Tensor]:
        return [self._tape.protected(view, name) for view in self._tape.emb._rows(name)]


class HoldsEmbeddings:
    """The base of `TrainState`, by which functions of tables know one."""

    embeddings: Embeddings

    def replace(self, **changes: object) -> Self:
        """A state with other values in these fields, which shares the rest."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


HasTables: TypeAlias = Embeddings | HoldsEmbeddings
WithTables = TypeVar("WithTables", bound=HasTables)


def tables_of(state: object) -> Embeddings:
    """Returns the `Embeddings` of a state, for a function that only reads them."""
    emb = state.embeddings if isinstance(state, HoldsEmbeddings) else state
    if not isinstance(emb, Embeddings):
        raise TypeError(f"Expected the Embeddings that pe.init made, or a TrainState, not {described(emb)}.")
    return emb


def embeddings_of(state: object) -> Embeddings:
    """Returns the `Embeddings` of a state, for a function that makes a new state from them."""
    emb = tables_of(state)
    if type(emb) is Taped:
        raise ValueError(
            "A loss can only read the tables that it is differentiated by: a state made from them would get no "
            "gradient. Make that state before the call, or differentiate the steps with torch.func.grad."
        )
    return emb


def embeddings_in(nest: object) -> list[Embeddings]:
    return instances_in(nest, Embeddings)


def with_embeddings(state: WithTables, emb: Embeddings) -> WithTables:
    """Returns `state` with `emb` as its tables, or `emb` itself if `state` is an `Embeddings`."""
    return state.replace(embeddings=emb) if isinstance(state, HoldsEmbeddings) else emb  # type: ignore[return-value]


def require_unstacked(emb: Embeddings) -> None:
    if emb._counters.dim() != 1:
        raise ValueError("This state is a stack of states. Call it under torch.func.vmap, or `pe.unstack` it.")
