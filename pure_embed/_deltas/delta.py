"""Defines a delta and its records, which `diff` makes, `save` stores and `patch` applies."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import SWEEP_MARK

from .._base.nests import LEAVES, NestLeaf, map_nest
from .._stacks.stacks import member_views, stack, with_marks
from .._tables.checksums import Checksums
from .._tables.spec import Placement
from .._tables.state import Embeddings

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class NewRows:
    """The changed rows of one table.

    Rows are named by their index. So a dropped key shows as a row that another key has taken, or as one past the end.
    """

    first_size: int  # the `rows` of the table's description
    size: int  # the table's rows, or its capacity if it is keyed
    used: int  # the rows in use
    rows: Tensor  # those that changed, ascending
    lines: dict[tuple[str, ...], Tensor]  # their new values, by buffer name. Files store this field name


@dataclass(frozen=True, eq=False)
class CheckedChange(NewRows):
    """Changed rows, with checksums of the whole table over all ranks."""

    before: Checksums | None  # None if the delta is since a step, as the old rows are gone then
    after: Checksums


@dataclass(frozen=True, eq=False)
class TableChange(NewRows):
    """Changed rows as version 0.2 stored them, with the digests that `old_deltas.py` checks."""

    witnesses: Tensor
    sampled: int
    digests: dict[int, int]


@dataclass(frozen=True, eq=False)
class StateChange(NestLeaf):
    """Stands for an `Embeddings` in a delta's nest."""

    since: int
    outline: Embeddings  # the later state, with tables of no rows
    tables: dict[str, NewRows]


@dataclass(frozen=True, eq=False)
class ShardChange(StateChange):
    """One rank's change. Its rows are numbered as that rank holds them, and have the columns that it holds."""

    rank: int
    ranks: int
    placements: dict[str, Placement]


@dataclass(frozen=True, eq=False)
class Unstacked:
    """Stands for a stack of `Embeddings` in a nest whose members are treated one by one."""

    members: list[Any]
    marks: Tensor  # the members' sweep marks; see `with_marks`


@dataclass(frozen=True, eq=False, repr=False)
class Delta:
    """What takes a state from the step `since` to the step `step`. `diff` makes it, and `save` stores it.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4, track=True)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.diff(pe.update(emb, {"f": torch.tensor([3, 5])}, {"f": torch.ones(2, 4)}), since=0)
        Delta from step 0 to step 1, with 2 rows
    """

    since: int
    step: int
    rows: int  # how many it holds, over all tables
    _nest: Any

    def __repr__(self) -> str:
        return f"Delta from step {self.since:,} to step {self.step:,}, with {self.rows:,} row{'s' * (self.rows != 1)}"


# A checkpoint holds these under their names and those of their fields, so neither may change.
FORMAT_OF_RECORD: dict[type, int] = {
    Delta: 2,
    StateChange: 2,
    TableChange: 2,
    CheckedChange: 3,
    ShardChange: 3,
    Unstacked: 3,
}
RECORD_CLASSES: dict[str, type] = {cls.__name__: cls for cls in FORMAT_OF_RECORD}


def overwritten(changed: Tensor, used_before: int, used: int) -> Tensor:
    """Returns the earlier rows that a change replaces or leaves unused."""
    return torch.cat(
        [changed[changed < used_before], torch.arange(used, max(used, used_before), device=changed.device)]
    )


def in_order_of(paths: Collection[str], states: Mapping[str, T]) -> list[T]:
    """Pairs the states of two nests by their paths, as dicts may differ in order. Unlike nests pair by position."""
    return [states[path] for path in paths] if states.keys() == set(paths) else list(states.values())


def unstacked(nest: T, members_of: Callable[[Embeddings], list[Embeddings]] = member_views) -> T:
    """Returns `nest` with each stack of embeddings replaced by its members."""

    def apart(node: object) -> object:
        if not isinstance(node, Embeddings) or node._counters.dim() == 1:
            return node
        return Unstacked(unstacked(members_of(node), members_of), node._counters[..., SWEEP_MARK].clone())

    return map_nest(apart, nest)


def restacked(nest: T) -> T:
    """The inverse of `unstacked`."""

    def together(node: object) -> object:
        return with_marks(stack(restacked(node.members)), node.marks) if isinstance(node, Unstacked) else node

    return map_nest(together, nest, leaves=(*LEAVES, Unstacked))
