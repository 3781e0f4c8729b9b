"""The static part of a state: its tables and features, and which tables share buffers.

Equal descriptions share one spec, which lives as long as a state or a pytree structure refers to it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import FAULTS_WIDTH, FIRST_COUNT
from pure_embed_kernels.call.key_index import KEY_COUNTS_WIDTH, Keying, Origin
from pure_embed_kernels.call.layout import Group, Sharding, Spread, TableLayout
from pure_embed_kernels.call.named_buffers import BufferName, GroupState
from pure_embed_kernels.call.row_format import CHANGED, FIRST_VALUES, SOURCE, USED, BufferFormat, RowFormat
from pure_embed_kernels.collectives import ALONE, Ranks
from pure_embed_kernels.noise import salt

from .._base.errors import unknown
from .._base.interning import Interned, Registry
from .._optim.algorithm import Serving, Usage, as_data
from .._optim.trace_rules import changeable_algorithms, programs, with_trace, without_trace
from .config import Feature, Table

T = TypeVar("T")
_RESULTS_KEPT = 256  # of one function, for one spec
# How a table is sharded, as `distributed.plan` takes it. A number is the rank that holds the whole table.
Placement: TypeAlias = Literal["replicated", "rows", "columns"] | int
Description: TypeAlias = tuple[dict[str, Table], dict[str, Feature], dict[str, Usage]]


class Distribution(NamedTuple):
    """Where the tables of a sharded state lie."""

    ranks: Ranks
    placements: tuple[Placement, ...]  # for each table
    exchange_dtype: torch.dtype | None = None


class TableGroup(NamedTuple):
    """Tables that share buffers. They have one width, dtype and algorithm, and are sharded along the same axis."""

    layout: Group  # with no features, as those depend on the call
    usage: Usage
    buffers: slice  # where its buffers lie among the state's

    @property
    def buffer_names(self) -> tuple[BufferName, ...]:
        return self.layout.buffer_names

    def named(self, buffers: Sequence[Tensor]) -> GroupState:
        """Picks this group's buffers from those of a state, and returns them by name."""
        return self.layout.named(buffers[self.buffers])

    def position(self, buffer_name: BufferName) -> int:
        """Returns where one of its buffers lies among those of a state."""
        return self.buffers.start + self.buffer_names.index(buffer_name)


class TableIndex(NamedTuple):
    group: int
    table: int  # within the group


class Spec(Interned):
    def __init__(
        self,
        tables: dict[str, Table],
        features: dict[str, Feature],
        usages: dict[str, Usage],
        distribution: Distribution | None,
    ) -> None:
        self.tables = tables
        self.features = features
        self.usages = usages
        self.ranks = distribution.ranks if distribution else None
        self.all_ranks = self.ranks or ALONE  # for code in which a whole state is the case of one rank
        self._exchange_dtype = distribution.exchange_dtype if distribution else None
        self._placements = dict(zip(tables, distribution.placements, strict=True)) if distribution else {}

        keyed = [name for name, table in tables.items() if table.keyed]
        self.key_counts_at = {name: FIRST_COUNT + KEY_COUNTS_WIDTH * i for i, name in enumerate(keyed)}
        # `checksums.py` explains a quantized table's source offset.
        quantized = [name for name, usage in usages.items() if isinstance(usage, Serving) and usage.has_source]
        first_source_offset = FIRST_COUNT + KEY_COUNTS_WIDTH * len(keyed)
        self.source_offset_at = {name: first_source_offset + i for i, name in enumerate(quantized)}
        self.first_fault = first_source_offset + len(quantized)
        self.growing = {name for name in keyed if tables[name].when_full == "grow"}
        self.can_grow = bool(self.growing)

        alike: dict[tuple[RowFormat, Usage, Spread, bool], list[str]] = {}
        for name, table in tables.items():
            placement = self.placement(name)
            spread = Spread.ROWS if isinstance(placement, int) else Spread(placement)
            alike.setdefault((row_format(table, usages[name]), usages[name], spread, table.keyed), []).append(name)
        self.groups: list[TableGroup] = []
        self.indices: dict[str, TableIndex] = {}
        for (rows, usage, spread, _), names in alike.items():
            self._add_group(rows, usage, spread, names)

        self.counter_of = {name: self.first_fault + FAULTS_WIDTH * i for i, name in enumerate(features)}
        self.schedules = {i: group.usage.schedule for i, group in enumerate(self.groups) if group.usage.schedule}
        self.has_schedules = bool(self.schedules)
        self.changeable_rules = changeable_algorithms(group.usage for group in self.groups)
        self.caches: dict[object, Callable[..., Any]] = {}  # see `kept_with_spec`
        self.plans: dict[Hashable, Any] = {}  # the `CallPlan`s of `call_plan.py`, which imports this module
        self.planned_entries = 0  # the number of entries in all those plans

    def description(self) -> Description:
        """Returns what `intern` takes to make this spec, in any process."""
        self.require_whole("pickled")
        return self.tables, self.features, {name: without_trace(usage) for name, usage in self.usages.items()}

    def like(
        self,
        tables: Mapping[str, Table],
        usages: Mapping[str, Usage],
        features: Mapping[str, Feature] | None = None,
        placements: Mapping[str, Placement] | None = None,
    ) -> Spec:
        """Returns the spec of another description on the same ranks. A table that is new is split by rows."""
        features = self.features if features is None else features
        if self.ranks is None:
            return intern(tables, features, usages)
        all_placements = {**self._placements, **(placements or {})}
        chosen = tuple(all_placements.get(name, "rows") for name in tables)
        return intern(tables, features, usages, Distribution(self.ranks, chosen, self._exchange_dtype))

    def __reduce__(self) -> tuple[Callable[..., Spec], Description]:
        return intern, self.description()

    def _add_group(self, rows: RowFormat, usage: Usage, spread: Spread, names: list[str]) -> None:
        layouts: list[TableLayout] = []
        first_row = 0
        for name in names:
            table = self.tables[name]
            self.indices[name] = TableIndex(group=len(self.groups), table=len(layouts))
            layouts.append(TableLayout(name, first_row, table.rows, table.bad_ids == "skip", salt(name)))
            first_row += table.rows
        owners = tuple(placement if isinstance(placement, int) else None for placement in map(self.placement, names))
        sharding = Sharding(self.ranks, spread, owners, self._exchange_dtype) if self.ranks else None
        hyper_count = len(("frozen", *usage.hyper, *FIRST_VALUES))
        layout = Group(
            rows,
            hyper_count,
            tuple(layouts),
            sharding=sharding,
            keying=self._keying(names, usage),
            counts_repeats=self.tables[names[0]].scale_grad_by_freq and not isinstance(usage, Serving),
        )
        start = self.groups[-1].buffers.stop if self.groups else 0
        self.groups.append(TableGroup(layout, usage, slice(start, start + len(layout.row_layouts))))

    def _keying(self, names: list[str], usage: Usage) -> Keying | None:
        if names[0] not in self.key_counts_at:
            return None
        return Keying(
            counts_at=tuple(self.key_counts_at[name] for name in names),
            admit=tuple(self.tables[name].admit for name in names),
            trains=not isinstance(usage, Serving),
            origin=usage.origin if isinstance(usage, Serving) else None,
        )

    @property
    def is_frozen(self) -> bool:
        return isinstance(self.groups[0].usage, Serving)

    def index(self, table: str) -> TableIndex:
        if table not in self.indices:
            raise unknown("table", table, self.indices)
        return self.indices[table]

    def group_of(self, table: str) -> TableGroup:
        return self.groups[self.index(table).group]

    def origin(self, table: str) -> Origin | None:
        """Returns how the first values of a keyed table are made, which quantizing does not change."""
        keying, described = self.group_of(table).layout.keying, self.tables[table]
        return None if keying is None else keying.origin or Origin(described.dtype, described.max_norm)

    def feature(self, name: str) -> Feature:
        if name not in self.features:
            raise unknown("feature", name, self.features)
        return self.features[name]

    def placement(self, table: str) -> Placement:
        return self._placements.get(table, "replicated")

    def span(self, table: str, rank: int | None = None) -> tuple[range, range]:
        """Returns the rows and the columns of a table that a rank holds, by default this one."""
        size = self.tables[table]
        sharding = self.group_of(table).layout.sharding
        if sharding is None:
            return range(size.rows), range(size.dim)
        rank = sharding.ranks.rank if rank is None else rank
        return sharding.rows(self.index(table).table, size.rows, rank), sharding.columns(size.dim, rank)

    def holds(self, table: str, ids: Tensor) -> Tensor:
        """Returns for each id or key whether its row belongs on this rank."""
        return self.group_of(table).layout.holds(self.index(table).table, ids)

    def share(self, table: str, whole: Tensor, rank: int | None = None) -> Tensor:
        """Returns the view of a whole table, or of one of its slots, that a rank holds."""
        return whole[tuple(slice(extent.start, extent.stop) for extent in self.span(table, rank)[: whole.dim()])]

    def require_whole(self, action: str) -> None:
        if self.ranks:
            raise ValueError(f"A sharded state cannot be {action}. Make its tables whole with pe.distributed.gather.")


def row_format(table: Table, usage: Usage) -> RowFormat:
    round_to = table.dtype if table.stochastic_rounding and table.dtype.itemsize == 2 else None
    read, rule = programs(usage, table.max_norm, table.scale_grad_by_freq, round_to)
    bits = usage.bits if isinstance(usage, Serving) else 0
    weights = BufferFormat("weights", torch.uint8 if bits else table.dtype, wide=True)
    slot_dtype = torch.promote_types(table.dtype, torch.float32)
    slots = (BufferFormat(slot.name, slot_dtype, slot.wide) for slot in usage.slots)
    is_wanted = {USED: table.when_full == "evict", CHANGED: table.track}
    if isinstance(usage, Serving):
        is_wanted = {SOURCE: table.track and usage.has_source}
    stamps = [stamp for stamp in is_wanted if is_wanted[stamp]]
    return RowFormat(table.dim, (weights, *slots, *stamps), bits, read, rule)


def without_max_norm(spec: Spec, table: str) -> RowFormat:
    """Returns the format that reads a table's rows with the decay that is due, but otherwise as they are stored."""
    return row_format(dataclasses.replace(spec.tables[table], max_norm=None), spec.usages[table]).for_lookup


SPECS: Registry[Spec] = Registry()


def intern(
    tables: Mapping[str, Table],
    features: Mapping[str, Feature],
    usages: Mapping[str, Usage],
    distribution: Distribution | None = None,
) -> Spec:
    """Returns the one spec for this description. What only sets the starting values of leaves is left out."""
    bare = {
        name: dataclasses.replace(table, optimizer=None, frozen=False, init_scale=None)
        for name, table in tables.items()
    }
    traced = {usage: with_trace(usage) for usage in dict.fromkeys(usages[name] for name in tables)}
    numbers = {usage: number for number, usage in enumerate(traced)}
    shared = (tuple(bare.items()), tuple(features.items()), [numbers[usages[name]] for name in tables], distribution)
    return SPECS.intern(
        identity=(shared, list(traced.values())),
        data=(shared, list(map(as_data, traced.values())), len(changeable_algorithms(traced.values()))),
        make=lambda: Spec(bare, dict(features), {name: traced[usages[name]] for name in tables}, distribution),
    )


def kept_with_spec(function: Callable[..., T]) -> Callable[..., T]:
    """Keeps the latest results of a function of a spec and hashable arguments, for as long as the spec lives."""

    @functools.wraps(function)
    def cached(spec: Spec, *arguments: Hashable) -> T:
        if function not in spec.caches:
            spec.caches[function] = functools.lru_cache(_RESULTS_KEPT)(functools.partial(function, spec))
        return spec.caches[function](*arguments)

    return cached
