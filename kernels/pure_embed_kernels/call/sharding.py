"""How a group's tables lie across ranks."""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch

from ..collectives import Ranks


class Spread(enum.Enum):
    REPLICATED = "replicated"
    COLUMNS = "columns"
    ROWS = "rows"  # also for a table that one rank holds whole


def share_of(count: int, rank: int, ranks: int) -> range:
    """A rank's share of `count` things, as `torch.chunk` and DTensor deal them out."""
    each = -(-count // ranks)
    return range(min(rank * each, count), min((rank + 1) * each, count))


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


class RowPart(NamedTuple):
    """Says that a local call's rows are some columns of wider ones, whose others are on other ranks."""

    ranks: Ranks
    first_column: int
    dim: int
