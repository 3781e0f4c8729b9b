"""The static description of a call: which tables and features it names, and how its tensors are arranged."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..collectives import Ranks
from .key_index import INDEX_ROW, Keying, owners_of_keys
from .named_buffers import KEYS, WEIGHTS, BufferName, GroupState, slot_name
from .row_format import RowFormat, RowLayout

F = TypeVar("F", bound=Callable[..., object])

# A row's number, and the one after the last, must fit the high half of a 64-bit sort key.
MAX_ROWS = 2**32 - 2


class Spread(enum.Enum):
    REPLICATED = "replicated"
    COLUMNS = "columns"
    ROWS = "rows"  # also for a table that one rank holds whole


def share_of(count: int, rank: int, ranks: int) -> range:
    """Returns a rank's share of `count` things, as `torch.chunk` and DTensor deal them out."""
    chunk = -(-count // ranks)
    return range(min(rank * chunk, count), min((rank + 1) * chunk, count))


class Sharding(NamedTuple):
    ranks: Ranks
    spread: Spread
    owners: tuple[int | None, ...]  # for each table, the one rank that holds all of it, if there is one
    exchange_dtype: torch.dtype | None = None  # that rows and gradients travel in, if not the one that they have

    def is_split_by_rows(self, table: int) -> bool:
        return self.spread is Spread.ROWS and self.owners[table] is None

    def rows(self, table: int, count: int, rank: int) -> range:
        if self.is_split_by_rows(table):
            return share_of(count, rank, self.ranks.size)
        return range(count if self.owners[table] in (None, rank) else 0)

    def columns(self, dim: int, rank: int) -> range:
        return share_of(dim, rank, self.ranks.size) if self.spread is Spread.COLUMNS else range(dim)


class ColumnShard(NamedTuple):
    """Says that a local call's rows are some columns of wider ones, whose others are on other ranks."""

    ranks: Ranks
    first_column: int
    dim: int


class Pooling(enum.IntEnum):
    SUM = 0
    MEAN = 1
    SQRTN = 2
    MAX = 3
    NONE = 4  # each id gives a row of its own

    @staticmethod
    def named(name: str | None) -> Pooling:
        """Returns the pooling with the name that `pe.Feature` takes."""
        return Pooling.NONE if name is None else Pooling[name.upper()]

    @property
    def label(self) -> str | None:
        """The name that `pe.Feature` takes."""
        return None if self is Pooling.NONE else self.name.lower()


class TableLayout(NamedTuple):
    name: str
    first_row: int  # in the group's buffers
    rows: int
    skip_bad_ids: bool
    salt: int  # keeps tables' rounding noise apart
    first_id: int = 0  # of a shard, in the whole table


class FeatureLayout(NamedTuple):
    name: str
    table: int  # within the group
    pooling: Pooling
    padding_id: int | None
    counter: int  # where its faults are counted
    matrix_column: int = 0  # which feature of the matrix of ids it is, if the ids come as one
    joined_column: int = 0  # its first column in the activations, if those are joined


@dataclass(frozen=True, eq=False)
class Group:
    """Tables that share buffers, and the features that a call names on them, in order of table."""

    rows: RowFormat
    hyper_count: int
    tables: tuple[TableLayout, ...]
    features: tuple[FeatureLayout, ...] = ()
    sharding: Sharding | None = None
    column_shard: ColumnShard | None = None
    matrix_features: int = 0  # not 0 if the call's ids are one matrix, `[bags, matrix_features, length]`
    joined_width: int = 0  # not 0 if the call's activations are one matrix, `[bags, joined_width]`
    keying: Keying | None = None  # then a table's `rows` is its first capacity, and the last buffer is the index
    counts_repeats: bool = False  # whether an update asks how often it names a row, also if this is a lookup
    is_translated: bool = False  # whether the ids are those of a keyed group, translated
    kept: dict[Hashable, object] = field(default_factory=dict, init=False, repr=False)  # see `kept_with_group`

    @functools.cached_property
    def total_rows(self) -> int:
        return sum(table.rows for table in self.tables)

    @functools.cached_property
    def row_layouts(self) -> tuple[RowLayout, ...]:
        """The width and dtype of each buffer."""
        return (*self.rows.row_layouts, INDEX_ROW) if self.keying else self.rows.row_layouts

    @functools.cached_property
    def buffer_names(self) -> tuple[BufferName, ...]:
        """The name of each buffer."""
        learned = self.rows.learned
        slots = [slot_name(slot.name) for slot in learned[1:]]
        stamps = [(stamp.name,) for stamp in self.rows.buffers[len(learned) :]]
        return WEIGHTS, *slots, *stamps, *([KEYS] if self.keying else [])

    def named(self, buffers: Sequence[Tensor]) -> GroupState:
        return GroupState(zip(self.buffer_names, buffers, strict=True))

    @functools.cached_property
    def has_max(self) -> bool:
        return any(feature.pooling is Pooling.MAX for feature in self.features)

    @functools.cached_property
    def divides(self) -> bool:
        """Whether any feature divides a bag's sum by its length, or by the root of that."""
        return any(feature.pooling in (Pooling.MEAN, Pooling.SQRTN) for feature in self.features)

    @functools.cached_property
    def has_unpooled(self) -> bool:
        return any(feature.pooling is Pooling.NONE for feature in self.features)

    @functools.cached_property
    def last_counter(self) -> int:
        return max(feature.counter for feature in self.features)

    @functools.cached_property
    def held(self) -> Group:
        """The group of only the rows and columns that this process holds."""
        if self.sharding is None:
            return self
        rank = self.sharding.ranks.rank
        tables = []
        first_row = 0
        for index, table in enumerate(self.tables):
            held_rows = self.sharding.rows(index, table.rows, rank)
            tables.append(
                table._replace(first_row=first_row, rows=len(held_rows), first_id=0 if self.keying else held_rows.start)
            )
            first_row += len(held_rows)
        rows = dataclasses.replace(self.rows, dim=len(self.sharding.columns(self.rows.dim, rank)))
        return Group(rows, self.hyper_count, tuple(tables), keying=self.keying)

    def holds(self, table: int, ids: Tensor) -> Tensor:
        """Returns for each id or key of a table whether its row belongs in this process."""
        held, sharding = self.held.tables[table], self.sharding
        if not self.keying:
            return (ids >= held.first_id) & (ids < held.first_id + held.rows)
        if sharding and sharding.is_split_by_rows(table):
            return owners_of_keys(ids, sharding.ranks.size) == sharding.ranks.rank
        is_here = sharding is None or sharding.owners[table] in (None, sharding.ranks.rank)
        return torch.full_like(ids, is_here, dtype=torch.bool)


def with_sizes(group: Group, sizes: Sequence[int]) -> Group:
    """Returns `group` with `sizes[t]` rows in table t."""
    starts = itertools.accumulate(sizes, initial=0)
    triples = zip(group.tables, starts, sizes, strict=False)
    tables = tuple(table._replace(first_row=start, rows=size) for table, start, size in triples)
    return dataclasses.replace(group, tables=tables)


def kept_with_group(function: F) -> F:
    """Caches a function of a group and of hashable arguments, for as long as the group lives."""

    @functools.wraps(function)
    def cached(group: Group, *arguments: Hashable, **named: Hashable) -> object:
        key = function, arguments, *named.values()
        if key not in group.kept:
            group.kept[key] = function(group, *arguments, **named)
        return group.kept[key]

    return cached  # type: ignore[return-value]


class GroupSpans(NamedTuple):
    """Which of a call's buffers, operands and gradients are one group's."""

    group: Group
    buffers: slice
    operands: slice  # the hyperparameters, the ids and, unless those are a matrix, their weights
    grads: slice  # one for each feature, or the joined one


class Layout:
    """The groups of one call."""

    def __init__(self, groups: tuple[Group, ...]) -> None:
        self.groups = groups
        self.joined_width = groups[0].joined_width if groups else 0
        self.is_sharded = any(group.sharding for group in groups)
        self.lookups: list[Any] = []  # the latest sites, which `operators/call_sites.py` keeps here
        self.updates: list[Any] = []
        self.spans: list[GroupSpans] = []
        buffers = operands = grads = slice(0, 0)
        for group in groups:
            buffers = _following(buffers, len(group.row_layouts))
            operands = _following(operands, 2 if group.matrix_features else 3)
            grads = slice(0, 1) if self.joined_width else _following(grads, len(group.features))
            self.spans.append(GroupSpans(group, buffers, operands, grads))
        self.buffer_spans = [spans.buffers for spans in self.spans]
        # For each buffer, the first one of its group.
        self.first_buffer_of_group = [span.start for span in self.buffer_spans for _ in range(span.start, span.stop)]


def _following(span: slice, count: int) -> slice:
    return slice(span.stop, span.stop + count)
