"""Chooses which ranks hold each table, so that the tables fit in memory and the ranks are equally busy."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from pure_embed_kernels.call.key_index import INDEX_ROW
from pure_embed_kernels.call.layout import share_of
from pure_embed_kernels.call.row_format import RowFormat, RowLayout

from .._base.errors import unknown
from .._base.numbers import whole_number
from .._base.text_tables import Displayed, TextTable, byte_size, printable
from .._optim.algorithm import Optimizer, Usage
from .._tables.config import Feature, Table
from .._tables.init import checked_optimizers
from .._tables.placement import HOST
from .._tables.spec import Placement, row_format

MAX_RANKS = 4096
_MIN_COLUMNS = 16  # fewer would waste most of each cache line


class _Cost(NamedTuple):
    """The memory and the traffic of one table."""

    rows: int
    row_format: RowFormat
    traffic: float  # elements read for each example
    keyed: bool
    # This says which of the table's buffers lie in the memory that is being shared out.
    is_counted: Callable[[RowLayout], bool] = lambda _: True

    def bytes_on(self, placement: Placement, rank: int, ranks: int) -> int:
        rows, shard_format = self.rows, self.row_format
        if placement == "rows":
            rows = len(share_of(rows, rank, ranks))
        elif placement == "columns":
            shard_format = dataclasses.replace(shard_format, dim=len(share_of(shard_format.dim, rank, ranks)))
        elif placement not in ("replicated", rank):
            return 0
        layouts = (*shard_format.row_layouts, INDEX_ROW) if self.keyed else shard_format.row_layouts
        return rows * sum(layout.size for layout in layouts if self.is_counted(layout))

    def whole_bytes(self) -> int:
        return self.bytes_on(placement=0, rank=0, ranks=1)

    def best_split(self, ranks: int) -> Placement:
        """Split by columns, a bag costs one row of traffic and not `ranks`. But the rule must not sum over a row."""
        rule = self.row_format.rule
        has_independent_columns = rule is not None and not (rule.reduces or rule.uses("noise"))
        narrowest = len(share_of(self.row_format.dim, ranks - 1, ranks))
        return "columns" if has_independent_columns and not self.keyed and narrowest >= _MIN_COLUMNS else "rows"


@dataclass(frozen=True, repr=False)
class Plan(Displayed):
    """Where each table goes: "replicated", split by "rows" or by "columns", or whole on the rank of that number."""

    ranks: int
    placements: Mapping[str, Placement]
    bytes_by_table: Mapping[str, tuple[int, ...]]  # on each rank's device, optimizer slots included
    place: Mapping[str, str] = field(default_factory=dict)  # the tables in the host's memory, as `pe.init` takes them

    def __setstate__(self, fields: dict[str, object]) -> None:
        vars(self).update({"place": {}, **fields})  # version 0.1 pickled no `place`

    @property
    def bytes_by_rank(self) -> list[int]:
        return [sum(column) for column in zip(*self.bytes_by_table.values(), strict=True)]

    def _text_tables(self) -> list[TextTable]:
        rows: list[tuple[str, ...]] = [
            (
                printable(name),
                _described(placement) + (", in the host's memory" if name in self.place else ""),
                byte_size(sum(self.bytes_by_table[name])),
                byte_size(max(self.bytes_by_table[name])),
            )
            for name, placement in self.placements.items()
        ]
        low, high = byte_size(min(self.bytes_by_rank)), byte_size(max(self.bytes_by_rank))
        title = f"Plan for {self.ranks} ranks, which hold from {low} to {high}"
        return [TextTable(title, ("table", "placement", "in all", "most on a rank"), rows)]


def _described(placement: Placement) -> str:
    if isinstance(placement, int):
        return f"on rank {placement}"
    return placement if placement == "replicated" else f"by {placement}"


def plan(
    tables: Mapping[str, Table],
    features: Mapping[str, Feature],
    optimizer: Optimizer | None = None,
    *,
    ranks: int,
    memory: float = math.inf,
    lookups: Mapping[str, float] | None = None,
    overrides: Mapping[str, Placement] | None = None,
    host_memory: float = 0,
) -> Plan:
    """Keeps tables whole, and the ranks equally busy. It splits those that are too large or too busy for one rank.

    Args:
        tables: As for `pe.init`.
        features: As for `pe.init`.
        optimizer: As for `pe.init`.
        ranks: How many there are.
        memory: The bytes that tables and optimizer slots may take on each rank.
        lookups: By feature, the expected ids for each example. The default is 1.
        overrides: Placements by table name, which are kept as they are.
        host_memory: The bytes of the host's memory that each rank may use as well. Only if the devices are full do
            tables go there, first those that are read least for their size.

    Returns:
        A `Plan`, which prints as a table.

    Example:
        >>> tables = {"user": pe.Table(900, 4), "item": pe.Table(900, 4)}
        >>> plan = pe.distributed.plan(tables, {name: pe.Feature(name) for name in tables}, pe.sgd(), ranks=2)
        >>> plan.bytes_by_rank
        [14400, 14400]
    """
    algorithms = {name: each._algorithm for name, each in checked_optimizers(tables, features, optimizer).items()}
    return plan_for(tables, features, algorithms, ranks, memory, lookups or {}, overrides or {}, host_memory)


def plan_for(
    tables: Mapping[str, Table],
    features: Mapping[str, Feature],
    usages: Mapping[str, Usage],
    ranks: int,
    memory: float,
    lookups: Mapping[str, float],
    overrides: Mapping[str, Placement],
    host_memory: float = 0,
) -> Plan:
    ranks = whole_number("The number of ranks", ranks, 1, MAX_RANKS)
    if not memory > 0:
        raise ValueError(f"memory must be a positive number of bytes, not {memory!r}.")
    if not host_memory >= 0:
        raise ValueError(f"host_memory must be a number of bytes, not {host_memory!r}.")
    for name, count in lookups.items():
        if name not in features:
            raise unknown("feature", name, features)
        if not 0 <= count < math.inf:
            raise ValueError(f"Feature {name!r} must have 0 or more lookups, not {count!r}.")
    for name, placement in overrides.items():
        if name not in tables:
            raise unknown("table", name, tables)
        check_placement(name, tables[name], placement, ranks)
    traffic = dict.fromkeys(tables, 0.0)
    for name, feature in features.items():
        traffic[feature.table] += lookups.get(name, 1) * tables[feature.table].dim
    costs = {
        name: _Cost(table.rows, row_format(table, usages[name]), traffic[name], table.keyed)
        for name, table in tables.items()
    }

    fair_share = sum(traffic.values()) / ranks
    coldest_first = sorted(tables, key=lambda name: traffic[name] / max(costs[name].whole_bytes(), 1))
    count = 0
    while True:  # each round moves a quarter more tables to the host
        try:
            return _plan_with_hosted_tables(
                costs, coldest_first[:count], overrides, ranks, memory, host_memory, fair_share
            )
        except MemoryError:
            if not host_memory or count >= len(tables):
                raise
        count += max(count // 4, 1)


def _plan_with_hosted_tables(
    costs: Mapping[str, _Cost],
    hosted: list[str],
    overrides: Mapping[str, Placement],
    ranks: int,
    memory: float,
    host_memory: float,
    fair_share: float,
) -> Plan:
    """Puts the `hosted` tables in the host's memory, but their integer buffers (stamps and key index) on the device."""
    if not hosted:
        return _fitted(costs, overrides, ranks, memory, fair_share)
    host_costs = {name: costs[name]._replace(is_counted=lambda layout: layout.dtype != torch.int64) for name in hosted}
    device_costs = {
        name: costs[name]._replace(is_counted=lambda layout: layout.dtype == torch.int64) for name in hosted
    }
    on_host = _fitted(
        host_costs, {name: overrides[name] for name in hosted if name in overrides}, ranks, host_memory, fair_share
    )
    on_device = _fitted({**costs, **device_costs}, {**overrides, **on_host.placements}, ranks, memory, fair_share)
    return dataclasses.replace(on_device, place={name: HOST for name in costs if name in host_costs})


def _fitted(
    costs: Mapping[str, _Cost], overrides: Mapping[str, Placement], ranks: int, memory: float, fair_share: float
) -> Plan:
    """Returns a plan that splits the busiest tables, and as many of the largest as it must to fit in `memory`."""
    free = sorted((name for name in costs if name not in overrides), key=lambda name: -costs[name].whole_bytes())
    fixed = dict(overrides) | {
        name: costs[name].best_split(ranks) for name in free if costs[name].traffic > 1.5 * fair_share
    }
    free = [name for name in free if name not in fixed]
    count = 0
    while True:  # each round splits twice as many of the largest tables
        split = {name: costs[name].best_split(ranks) for name in free[:count]}
        placements = _with_whole_tables(fixed | split, free[count:], costs, ranks, memory)
        sizes = {
            name: tuple(costs[name].bytes_on(placements[name], rank, ranks) for rank in range(ranks)) for name in costs
        }
        result = Plan(ranks, {name: placements[name] for name in costs}, sizes)
        if max(result.bytes_by_rank) <= memory:
            return result
        if count >= len(free):
            largest = max(costs, key=lambda name: max(sizes[name]))
            raise MemoryError(
                f"The tables do not fit: even split, they need {byte_size(max(result.bytes_by_rank))} on one of "
                f"the {ranks} ranks, which have {byte_size(memory)} each. Table {largest!r} takes "
                f"{byte_size(max(sizes[largest]))} of that. Use more ranks, more host_memory, smaller tables or "
                "fewer overrides."
            )
        count = max(2 * count, 1)


def _with_whole_tables(
    placements: dict[str, Placement], names: list[str], costs: Mapping[str, _Cost], ranks: int, memory: float
) -> dict[str, Placement]:
    """Adds each named table to `placements`, whole on the least busy rank that has room for it."""
    used = [sum(costs[name].bytes_on(each, rank, ranks) for name, each in placements.items()) for rank in range(ranks)]
    busy = [sum(costs[name].traffic for name, each in placements.items() if each == rank) for rank in range(ranks)]
    for name in names:
        size = costs[name].whole_bytes()
        _, _, _, best = min((used[rank] + size > memory, busy[rank], used[rank], rank) for rank in range(ranks))
        placements[name] = best
        used[best] += size
        busy[best] += costs[name].traffic
    return placements


def check_placement(name: str, table: Table, placement: Placement, ranks: int) -> None:
    if placement not in ("replicated", "rows", "columns") and (
        type(placement) is not int or not 0 <= placement < ranks
    ):
        raise ValueError(
            f"Table {name!r} must be placed 'replicated', by 'rows', by 'columns' or on a rank from 0 to {ranks - 1}, "
            f"not {placement!r}."
        )
    if placement == "columns" and table.keyed:
        raise ValueError(f"Table {name!r} is keyed, so it cannot be split by columns. 'rows' splits it by key.")
    if placement == "columns" and not share_of(table.dim, ranks - 1, ranks):
        raise ValueError(
            f"Table {name!r} cannot be split by columns: its {table.dim}, in shares of {-(-table.dim // ranks)}, "
            f"leave the last of {ranks} ranks none."
        )
