"""The static part of a state: its tables and features, and which tables share buffers.

A state holds only the key of its spec. One string is cheap for compiled code to guard, and for pytrees to compare.
"""

from __future__ import annotations

import dataclasses
import hashlib
import threading
from collections.abc import Mapping
from typing import NamedTuple

from pure_embed_kernels import layout as L
from pure_embed_kernels.layout import Rows, TableLayout
from pure_embed_kernels.noise import salt

from ._config import Feature, Table
from ._messages import unknown
from ._method import Method, programs


class Shared(NamedTuple):
    """A group of tables with one width, dtype and kind of optimizer."""

    rows: Rows
    method: Method
    tables: tuple[TableLayout, ...]
    buffers: slice  # of the state's: the weights, then the slots

    @property
    def total_rows(self) -> int:
        return self.tables[-1].first_row + self.tables[-1].rows


class Place(NamedTuple):
    group: int
    table: int  # within the group
    first_row: int
    rows: int


class Spec:
    def __init__(self, key: str, tables: dict[str, Table], features: dict[str, Feature], methods: dict[str, Method]):
        self.key, self.tables, self.features, self.methods = key, tables, features, methods
        members: dict[tuple[Rows, Method], list[str]] = {}
        for name, table in tables.items():
            members.setdefault((_rows(table, methods[name]), methods[name]), []).append(name)
        self.groups: list[Shared] = []
        self.places: dict[str, Place] = {}
        for (rows, method), names in members.items():
            self._add_group(rows, method, names)
        # The last place counts the faults of ids that belong to no feature.
        starts = range(L.FAULTS, L.FAULTS + L.FAULTS_WIDTH * (len(features) + 1), L.FAULTS_WIDTH)
        self.counter_of: dict[str | None, int] = dict(zip([*features, None], starts, strict=True))

    def _add_group(self, rows: Rows, method: Method, names: list[str]) -> None:
        layouts, first_row = [], 0
        for index, name in enumerate(names):
            table = self.tables[name]
            layouts.append(TableLayout(name, first_row, table.rows, table.bad_ids == "skip", salt(name)))
            self.places[name] = Place(len(self.groups), index, first_row, table.rows)
            first_row += table.rows
        start = self.groups[-1].buffers.stop if self.groups else 0
        self.groups.append(Shared(rows, method, tuple(layouts), slice(start, start + len(rows.wide))))

    def place(self, table: str) -> Place:
        if table not in self.places:
            raise unknown("table", table, self.places)
        return self.places[table]

    def feature(self, name: str) -> Feature:
        if name not in self.features:
            raise unknown("feature", name, self.features)
        return self.features[name]

    def description(self) -> tuple[dict[str, Table], dict[str, Feature], dict[str, Method]]:
        """What `intern` takes."""
        return self.tables, self.features, self.methods


def _rows(table: Table, method: Method) -> Rows:
    round_to = table.dtype if table.stochastic_rounding and table.dtype.itemsize == 2 else None
    read, rule = programs(method, table.max_norm, table.scale_grad_by_freq, round_to)
    wide = (True, *(slot.wide for slot in method.slots))
    bits = dict(method.options).get("bits")
    return Rows(table.dim, f"{bits}-bit" if bits else str(table.dtype).removeprefix("torch."), wide, read, rule)


SPECS: dict[str, Spec] = {}
_interned: dict[object, Spec] = {}
_lock = threading.Lock()


def intern(tables: Mapping[str, Table], features: Mapping[str, Feature], methods: Mapping[str, Method]) -> Spec:
    """The one spec for this description. What only sets the starting values of leaves is left out."""
    bare = {name: dataclasses.replace(t, optimizer=None, frozen=False, init_scale=None) for name, t in tables.items()}
    identity = (tuple(bare.items()), tuple(features.items()), tuple(methods[name] for name in tables))
    with _lock:
        if identity not in _interned:
            # A pickled pytree structure holds the key, which must not name another spec in another process.
            key = hashlib.sha256(ascii(identity).encode()).hexdigest()[:12] + f"-{len(SPECS)}"
            _interned[identity] = SPECS[key] = Spec(key, bare, dict(features), dict(methods))
        return _interned[identity]
