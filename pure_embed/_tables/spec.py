"""The static part of a state: its tables and features, and which tables share buffers.

A state holds only the key of its spec. One string is cheap for compiled code to guard, and for pytrees to compare.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels.call import layout as L
from pure_embed_kernels.call.layout import Rows, Sharding, TableLayout
from pure_embed_kernels.noise import salt

from .._base.errors import unknown
from .._base.interning import interned
from .._optim.method import Method, programs
from .config import Feature, Table


class Placed(NamedTuple):
    """Where the tables of a sharded state lie."""

    group: str  # the name of the process group
    rank: int
    ranks: int
    placements: tuple[str | int, ...]  # for each table


class Shared(NamedTuple):
    """A group of tables with one width, dtype, kind of optimizer and kind of placement."""

    rows: Rows
    method: Method
    tables: tuple[TableLayout, ...]
    buffers: slice  # of the state's: the weights, then the slots
    sharding: Sharding | None

    def held(self) -> tuple[Rows, tuple[TableLayout, ...]]:
        """What this process holds of the tables."""
        return self.sharding.shard(self.rows, self.tables) if self.sharding else (self.rows, self.tables)

    def buffer_forms(self) -> list[tuple[tuple[int, int], torch.dtype]]:
        rows, tables = self.held()
        return rows.buffer_forms(sum(table.rows for table in tables))


class Place(NamedTuple):
    group: int
    table: int  # within the group
    first_row: int
    rows: int  # that this process holds


class Spec:
    def __init__(
        self,
        key: str,
        tables: dict[str, Table],
        features: dict[str, Feature],
        methods: dict[str, Method],
        placed: Placed | None,
    ) -> None:
        self.key, self.tables, self.features, self.methods, self.placed = key, tables, features, methods, placed
        self._placements = dict(zip(tables, placed.placements, strict=True)) if placed else {}
        members: dict[tuple[Rows, Method, str], list[str]] = {}
        for name, table in tables.items():
            kind = "rows" if isinstance(placement := self.placement(name), int) else placement
            members.setdefault((rows_of(table, methods[name]), methods[name], kind), []).append(name)
        self.groups: list[Shared] = []
        self.places: dict[str, Place] = {}
        for (rows, method, kind), names in members.items():
            self._add_group(rows, method, kind, names)
        # The last place counts the faults of ids that belong to no feature.
        starts = range(L.FAULTS, L.FAULTS + L.FAULTS_WIDTH * (len(features) + 1), L.FAULTS_WIDTH)
        self.counter_of: dict[str | None, int] = dict(zip([*features, None], starts, strict=True))

    def _add_group(self, rows: Rows, method: Method, kind: str, names: list[str]) -> None:
        layouts, first_row = [], 0
        for name, table in ((name, self.tables[name]) for name in names):
            layouts.append(TableLayout(name, first_row, table.rows, table.bad_ids == "skip", salt(name)))
            first_row += table.rows
        owners = tuple(where if isinstance(where, int) else None for where in map(self.placement, names))
        sharding = Sharding(*self.placed[:3], kind, owners) if self.placed else None
        start = self.groups[-1].buffers.stop if self.groups else 0
        group = Shared(rows, method, tuple(layouts), slice(start, start + len(rows.wide)), sharding)
        for index, held in enumerate(group.held()[1]):
            self.places[held.name] = Place(len(self.groups), index, held.first_row, held.rows)
        self.groups.append(group)

    def placement(self, table: str) -> str | int:
        return self._placements.get(table, "replicated")

    def span(self, table: str, rank: int | None = None) -> tuple[range, range]:
        """The rows and the columns of a table that a rank holds, by default this one."""
        place, size = self.places[table], self.tables[table]
        sharding = self.groups[place.group].sharding
        if sharding is None:
            return range(size.rows), range(size.dim)
        rank = sharding.rank if rank is None else rank
        return sharding.rows(place.table, size.rows, rank), sharding.columns(size.dim, rank)

    def share(self, table: str, whole: Tensor, rank: int | None = None) -> Tensor:
        """The view of a whole table, or of one of its slots, that a rank holds."""
        return whole[tuple(slice(each.start, each.stop) for each in self.span(table, rank)[: whole.dim()])]

    def require_whole(self, action: str) -> None:
        if self.placed:
            raise ValueError(f"A sharded state cannot be {action}. Make its tables whole with pe.distributed.gather.")

    def place(self, table: str) -> Place:
        if table not in self.places:
            raise unknown("table", table, self.places)
        return self.places[table]

    def feature(self, name: str) -> Feature:
        if name not in self.features:
            raise unknown("feature", name, self.features)
        return self.features[name]

    def description(self) -> tuple[Any, ...]:
        """What `intern` takes."""
        self.require_whole("pickled or deep-copied")
        return self.tables, self.features, self.methods


def rows_of(table: Table, method: Method) -> Rows:
    round_to = table.dtype if table.stochastic_rounding and table.dtype.itemsize == 2 else None
    read, rule = programs(method, table.max_norm, table.scale_grad_by_freq, round_to)
    wide = (True, *(slot.wide for slot in method.slots))
    bits = dict(method.options).get("bits")
    return Rows(table.dim, f"{bits}-bit" if bits else str(table.dtype).removeprefix("torch."), wide, read, rule)


SPECS: dict[str, Spec] = {}


def intern(
    tables: Mapping[str, Table],
    features: Mapping[str, Feature],
    methods: Mapping[str, Method],
    placed: Placed | None = None,
) -> Spec:
    """The one spec for this description. What only sets the starting values of leaves is left out."""
    bare = {name: dataclasses.replace(t, optimizer=None, frozen=False, init_scale=None) for name, t in tables.items()}
    identity = (tuple(bare.items()), tuple(features.items()), tuple(methods[name] for name in tables), placed)
    return interned(SPECS, identity, lambda key: Spec(key, bare, dict(features), dict(methods), placed))
