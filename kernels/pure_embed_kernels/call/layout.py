"""The static description of a call, and the format of packed ids.

Operators take a layout as JSON, so a compiled graph is complete in itself and its cache key covers the rule.

The ids of one group travel as one int64 tensor: a header, every feature's values, then every jagged feature's
offsets. The header has a row for each feature and a closing row, so that row f + 1 says where row f's parts end.
"""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..memory import constant
from ..rules.program import Program

# Columns of the header: where a feature's values, offsets, per-id weights and output rows start.
VALUES, OFFSETS, WEIGHTS, OUTPUTS, HEADER_WIDTH = range(5)
# Columns of `Group.descriptors`.
FIRST_ROW, ROWS, PADDED, PADDING_ID, POOLING, TABLE, SKIPS, COUNTER, DESCRIPTOR_WIDTH = range(9)
# The counters: the step, the seed, and then these three for each feature.
STEP, SEED, FAULTS = range(3)
BAD_IDS, WORST_ID, BAD_OFFSETS, FAULTS_WIDTH = range(4)
# Column 0 of a group's hyperparameters is non-zero for a frozen table.
FROZEN = 0

QUANTIZED = {"8-bit": 8, "4-bit": 4, "2-bit": 2}
POOLINGS = ("sum", "mean", "sqrtn", "max", None)
SUM, MEAN, SQRTN, MAX, UNPOOLED = range(5)

# Inductor's disk cache knows a graph by its layouts but not by its lowerings. Raise this when those change.
_REVISION = 3

# Positions and rows share a 64-bit sort key.
MAX_IDS = 2**30
MAX_ROWS = 2**32 - 2


class TableLayout(NamedTuple):
    name: str
    first_row: int
    rows: int
    skip_bad_ids: bool
    salt: int  # keeps tables' rounding noise apart
    first_id: int = 0  # of a shard, in the whole table


class FeatureLayout(NamedTuple):
    name: str
    table: int
    pooling: str | None
    padding_id: int | None
    counter: int  # where its faults are counted


class Rows(NamedTuple):
    """All that row code is specialised on. The buffers are the weights and then the optimizer's slots."""

    dim: int
    dtype: str
    wide: tuple[bool, ...]  # for each buffer, whether it has a value for each element or one a row
    read: Program | None  # what a lookup does to a stored row
    rule: Program | None

    @property
    def bits(self) -> int:
        """Of a code, if the weights are bytes in a format of `reference.quantized`. Else 0."""
        return QUANTIZED.get(self.dtype, 0)

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.uint8 if self.bits else getattr(torch, self.dtype)

    @property
    def stored_width(self) -> int:
        return self.dim * self.bits // 8 + (8 if self.bits == 8 else 4) if self.bits else self.dim

    def buffer_forms(self, total_rows: int) -> list[tuple[tuple[int, int], torch.dtype]]:
        slots = [((total_rows, self.dim if wide else 1), self.compute_dtype) for wide in self.wide[1:]]
        return [((total_rows, self.stored_width if self.wide[0] else 1), self.stored_dtype), *slots]

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == "float64" else torch.float32


def share_of(count: int, rank: int, ranks: int) -> range:
    """A rank's share of `count` things, as `torch.chunk` and DTensor deal them out."""
    each = -(-count // ranks)
    return range(min(rank * each, count), min((rank + 1) * each, count))


class Sharding(NamedTuple):
    """How a group's tables lie across ranks."""

    group: str  # the name of the process group
    rank: int
    ranks: int
    kind: str  # "replicated", "columns" or "rows"
    owners: tuple[int | None, ...]  # for each table of the kind "rows", the one rank that holds all of it, if any

    def rows(self, table: int, count: int, rank: int) -> range:
        if self.kind == "rows" and self.owners[table] is None:
            return share_of(count, rank, self.ranks)
        return range(count if self.owners[table] in (None, rank) else 0)

    def columns(self, dim: int, rank: int) -> range:
        return share_of(dim, rank, self.ranks) if self.kind == "columns" else range(dim)

    def shard(self, rows: Rows, tables: tuple[TableLayout, ...]) -> tuple[Rows, tuple[TableLayout, ...]]:
        """What this rank holds."""
        local, first_row = [], 0
        for index, table in enumerate(tables):
            own = self.rows(index, table.rows, self.rank)
            local.append(table._replace(first_row=first_row, rows=len(own), first_id=own.start))
            first_row += len(own)
        return rows._replace(dim=len(self.columns(rows.dim, self.rank))), tuple(local)


class RowPart(NamedTuple):
    """Says that a local call's rows are some columns of wider ones, whose others are on other ranks."""

    group: str
    first_column: int
    dim: int


@dataclass(frozen=True, eq=False)
class Group:
    """Tables that share buffers, and the features that a call names on them, in order of table."""

    rows: Rows
    hyper_count: int
    tables: tuple[TableLayout, ...]
    features: tuple[FeatureLayout, ...]
    sharding: Sharding | None = None
    part: RowPart | None = None

    @functools.cached_property
    def total_rows(self) -> int:
        return sum(table.rows for table in self.tables)

    @functools.cached_property
    def has_max(self) -> bool:
        return any(feature.pooling == "max" for feature in self.features)

    @functools.cached_property
    def last_counter(self) -> int:
        return max(feature.counter for feature in self.features)

    @functools.cached_property
    def buffer_specs(self) -> list[tuple[tuple[int, int], torch.dtype]]:
        rows, tables = self.sharding.shard(self.rows, self.tables) if self.sharding else (self.rows, self.tables)
        return rows.buffer_forms(sum(table.rows for table in tables))

    @functools.cached_property
    def descriptor_rows(self) -> tuple[tuple[int, ...], ...]:
        def describe(feature: FeatureLayout) -> tuple[int, ...]:
            table = self.tables[feature.table]
            padding = (0, -1) if feature.padding_id is None else (1, feature.padding_id)
            tail = (POOLINGS.index(feature.pooling), feature.table, int(table.skip_bad_ids), feature.counter)
            return (table.first_row, table.rows, *padding, *tail)

        return tuple(describe(feature) for feature in self.features)

    @functools.cache  # noqa: B019  (groups come from the cache of `parse`)
    def descriptors(self, device: torch.device) -> Tensor:
        """`[features, DESCRIPTOR_WIDTH]`."""
        return constant(self.descriptor_rows, device)

    @functools.cache  # noqa: B019
    def salts(self, device: torch.device) -> Tensor:
        """`[tables, 2]`: the salt and the first id."""
        return constant([(table.salt, table.first_id) for table in self.tables], device)


def encode(groups: list[Group]) -> str:
    return json.dumps(
        [_REVISION, *((g.rows, g.hyper_count, g.tables, g.features, g.sharding) for g in groups)], separators=(",", ":")
    )


@functools.cache
def parse(layout: str) -> tuple[Group, ...]:
    def parse_rows(dim: int, dtype: str, wide: list[bool], *programs: Any) -> Rows:
        read, rule = (program and Program.from_json(program) for program in programs)
        return Rows(dim, dtype, tuple(wide), read, rule)

    return tuple(
        Group(
            parse_rows(*rows),
            hyper_count,
            tuple(TableLayout(*table) for table in tables),
            tuple(FeatureLayout(*feature) for feature in features),
            sharding and Sharding._make([*sharding[:-1], tuple(sharding[-1])]),
        )
        for rows, hyper_count, tables, features, sharding in json.loads(layout)[1:]
    )
