"""Changes the hyperparameters of a state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base.errors import described, unknown
from .._base.marks import opaque
from .._base.modes import making_leaves
from .._base.numbers import as_number, traceable
from .._dense.hyper import with_dense_hyper
from .._dense.state import Dense
from .._optim.factories import split_betas
from .._tables.spec import SPECS
from .._tables.state import Embeddings

State = TypeVar("State", Embeddings, Dense)


def with_hyper(state: State, **values: Any) -> State:
    """A new state with other hyperparameters, which shares all else with `state`. It never causes a recompile.

    Args:
        values: Such as `lr=0.1`. Each is a number or a tensor, which is copied, for every table whose optimizer has
            that hyperparameter; or a dict of those by table name. `frozen=` takes booleans. For dense parameters,
            a value may be a pytree with one for each leaf.
    """
    if isinstance(values.get("betas"), Mapping):
        pairs = {table: split_betas(pair) for table, pair in values.pop("betas").items()}
        values.update({name: {table: pair[name] for table, pair in pairs.items()} for name in ("beta1", "beta2")})
    elif "betas" in values:
        values.update(split_betas(values.pop("betas")))
    if isinstance(state, Dense):
        return with_dense_hyper(state, values)
    if not isinstance(state, Embeddings):
        raise TypeError(f"with_hyper takes a TrainState's .embeddings or its .dense, not {described(state)}.")
    targets, numbers = [], []
    for name, value in values.items():
        for table, each in value.items() if isinstance(value, Mapping) else [(None, value)]:
            targets.append((name, table))
            numbers.append(traceable(each))
    return Embeddings(
        state._spec, state._buffers, tuple(_set(state._key, state._hyper, targets, numbers)), state._counters
    )


@opaque
@making_leaves
def _set(
    key: str, old: Sequence[Tensor], targets: Sequence[tuple[str, str | None]], values: Sequence[Any]
) -> list[Tensor]:
    spec, hyper = SPECS[key], list(old)
    for (name, table), value in zip(targets, values, strict=True):
        place = None if table is None else spec.index(table)
        groups = range(len(hyper)) if place is None else [place.group]
        known = dict.fromkeys(each for group in groups for each in ("frozen", *spec.groups[group].mode.hyper))
        where = "" if table is None else f" of table {table!r}"
        if name not in known:
            raise unknown("hyperparameter", name, known, where)
        number = as_number(value, f"The {name}{where}", hyper[0].device)
        for group in groups:
            names = ("frozen", *spec.groups[group].mode.hyper)
            if name in names:
                row = None if place is None else place.table
                hyper[group] = _with_cells(hyper[group], row, names.index(name), number)
    return hyper


def _with_cells(hyper: Tensor, row: int | None, column: int, number: Tensor) -> Tensor:
    chosen = torch.arange(hyper.shape[-1], device=hyper.device) == column
    if row is not None:
        chosen = chosen & (torch.arange(hyper.shape[-2], device=hyper.device) == row).unsqueeze(-1)
    return torch.where(chosen, number, hyper)
