"""Chooses where each table goes."""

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
from .._base.text_tables import Displayed, Sheet, byte_size, printable
from .._optim.algorithm import Optimizer, Usage
from .._tables.config import Feature, Table
from .._tables.init import checked_optimizers
from .._tables.placement import HOST
from .._tables.spec import Placement, row_format

MAX_RANKS = 4096
_NARROWEST = 16  # columns; fewer would waste most of each cache line


class _Cost(NamedTuple):
    rows: int
    form: RowFormat
    traffic: float  # elements read for each example
    keyed: bool
    counts: Callable[[RowLayout], bool] = lambda _: (
        True
    )  # which of its buffers take the memory that is being shared out

    def bytes_on(self, placement: Placement, rank: int, ranks: int) -> int:
        rows, form = self.rows, self.form
        if placement == "rows":
            rows = len(share_of(rows, rank, ranks))
        elif placement == "columns":
            form = dataclasses.replace(form, dim=len(share_of(form.dim, rank, ranks)))
        elif placement not in ("replicated", rank):
            return 0
        return rows * sum(line.size for line in (*form.row_layouts, *[INDEX_ROW] * self.keyed) if self.counts(line))

    def best_split(self, ranks: int) -> Placement:
        """By columns, a bag costs one row of traffic and not `ranks`. But then no sum should span a row."""
        independent = self.form.rule is not None and not (self.form.rule.reduces or self.form.rule.uses("noise"))
        return (
            "columns"
            if independent and not self.keyed and len(share_of(self.form.dim, ranks - 1, ranks)) >= _NARROWEST
            else "rows"
        )


@dataclass(frozen=True, repr=False)
class Plan(Displayed):
    """Where each table goes: "replicated", split by "rows" or by "columns", or whole on the rank of that number."""

    ranks: int
    placements: Mapping[str, Placement]
    bytes_by_table: Mapping[str, tuple[int, ...]]  # on each rank's device, optimizer slots included
    place: Mapping[str, str] = field(default_factory=dict)  # the tables in the host's memory, as `pe.init` takes them

    def __setstate__(self, fields: dict[str, object]) -> None:
        vars(self).update({"place": {}, **fields})  # version 0.1 pickled none

    @property
    def bytes_by_rank(self) -> list[int]:
        return [sum(column) for column in zip(*self.bytes_by_table.values(), strict=True)]

    def _sheets(self) -> list[Sheet]:
        rows: list[tuple[str, ...]] = [
            (
                printable(name),
                _described(where) + ", in the host's memory" * (name in self.place),
                *(byte_size(total(self.bytes_by_table[name])) for total in (sum, max)),
            )
            for name, where in self.placements.items()
        ]
        low, high = (byte_size(extreme(self.bytes_by_rank)) for extreme in (min, max))
        title = f"Plan for {self.ranks} ranks, which hold from {low} to {high}"
        return [Sheet(title, ("table", "placement", "in all", "most on a rank"), rows)]


def _described(where: Placement) -> str:
    if isinstance(where, int):
        return f"on rank {where}"
    return where if where == "replicated" else f"by {where}"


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
    algorithms: Mapping[str, Usage],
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
        name: _Cost(table.rows, row_format(table, algorithms[name]), traffic[name], table.keyed)
        for name, table in tables.items()
    }

    fair_share = sum(traffic.values()) / ranks
    coldest_first = sorted(tables, key=lambda name: traffic[name] / max(costs[name].bytes_on(0, 0, 1), 1))
    count = 0
    while True:  # moving a quarter more of the tables each time
        try:
            return _with_some_on_host(costs, coldest_first[:count], overrides, ranks, (memory, host_memory), fair_share)
        except MemoryError:
            if not host_memory or count >= len(tables):
                raise
        count += max(count // 4, 1)


def _with_some_on_host(
    costs: Mapping[str, _Cost],
    hosted: list[str],
    overrides: Mapping[str, Placement],
    ranks: int,
    budgets: tuple[float, float],
    fair_share: float,
) -> Plan:
    """Stamps and the index, which are the buffers of integers, stay on the device."""
    memory, host_memory = budgets
    if not hosted:
        return _fitted(costs, overrides, ranks, memory, fair_share)
    there = {name: costs[name]._replace(counts=lambda line: line.dtype != torch.int64) for name in hosted}
    here = {name: costs[name]._replace(counts=lambda line: line.dtype == torch.int64) for name in hosted}
    on_host = _fitted(
        there, {name: overrides[name] for name in hosted if name in overrides}, ranks, host_memory, fair_share
    )
    on_device = _fitted({**costs, **here}, {**overrides, **on_host.placements}, ranks, memory, fair_share)
    return dataclasses.replace(on_device, place={name: HOST for name in costs if name in there})


def _fitted(
    costs: Mapping[str, _Cost], overrides: Mapping[str, Placement], ranks: int, memory: float, fair_share: float
) -> Plan:
    free = sorted((name for name in costs if name not in overrides), key=lambda name: -costs[name].bytes_on(0, 0, 1))
    fixed = dict(overrides) | {
        name: costs[name].best_split(ranks) for name in free if costs[name].traffic > 1.5 * fair_share
    }
    free, count = [name for name in free if name not in fixed], 0
    while True:  # splitting twice as many of the largest each time
        split = {name: costs[name].best_split(ranks) for name in free[:count]}
        placements = _with_whole_tables(fixed | split, free[count:], costs, ranks, memory)
        sizes = {name: tuple(costs[name].bytes_on(placements[name], r, ranks) for r in range(ranks)) for name in costs}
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
    placed: dict[str, Placement], names: list[str], costs: Mapping[str, _Cost], ranks: int, memory: float
) -> dict[str, Placement]:
    used = [sum(costs[name].bytes_on(where, rank, ranks) for name, where in placed.items()) for rank in range(ranks)]
    busy = [sum(costs[name].traffic for name, where in placed.items() if where == rank) for rank in range(ranks)]
    for name in names:
        size = costs[name].bytes_on(0, 0, 1)
        placed[name] = rank = min((used[r] + size > memory, busy[r], used[r], r) for r in range(ranks))[-1]
        used[rank], busy[rank] = used[rank] + size, busy[rank] + costs[name].traffic
    return placed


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
