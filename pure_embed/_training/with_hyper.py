"""Changes the hyperparameters of a state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.private_torch import pytree

from .._base.errors import described, unknown
from .._base.numbers import as_number, traceable
from .._base.pytrees import PyTree
from .._base.torch_modes import never_in_inference_mode
from .._base.tracing import opaque, static
from .._dense.hyper import with_dense_hyper
from .._dense.state import Dense
from .._optim.optimizers import split_betas
from .._tables.spec import SPECS
from .._tables.state import Embeddings, embeddings_of
from .train_state import TrainState

State = TypeVar("State", bound=Embeddings | Dense | TrainState)
_DENSE_PREFIX, _EXTRA_PREFIX = "dense_", "extra_"


def with_hyper(state: State, **values: object) -> State:
    """A new state with other hyperparameters, which shares all else with `state`. It never causes a recompile.

    Args:
        state: Embeddings, dense parameters, a `TrainState`, or a stack of any of those.
        values: Such as `lr=0.1`. Each is a number or a tensor, which is copied, for every table whose optimizer has
            that hyperparameter; or a dict of those by table name. `frozen=` takes booleans. For dense parameters,
            a value may be a pytree with one for each leaf. For a stack, it may be a tensor with one for each member.
            In a `TrainState`, `lr` is that of the tables and `dense_lr` that of the dense parameters; `extra_x` sets
            the entry "x" of a dict in `extra`, and `extra` all of that.

    Returns:
        A state of the same kind.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd())
        >>> state = pe.with_hyper(pe.TrainState(emb, pe.dense.init(torch.ones(4), pe.adam())), lr=0.5, dense_lr=0.25)
        >>> float(state.embeddings.hyper("t")["lr"]), float(state.dense.hyper["lr"])
        (0.5, 0.25)
    """
    return _with_values(state, values)


def _with_values(state: PyTree, values: dict[str, Any]) -> Any:
    if isinstance(state, TrainState):
        return _train_state_with(state, values)
    if not isinstance(state, (Dense, Embeddings)):
        raise TypeError(f"with_hyper takes a TrainState, or its .embeddings or .dense, not {described(state)}.")
    if isinstance(values.get("betas"), Mapping):
        pairs = {table: split_betas(pair) for table, pair in values.pop("betas").items()}
        values.update({name: {table: pair[name] for table, pair in pairs.items()} for name in ("beta1", "beta2")})
    elif "betas" in values:
        values.update(split_betas(values.pop("betas")))
    if isinstance(state, Dense):
        return with_dense_hyper(state, values)
    state = embeddings_of(state)
    targets = []
    numbers = []
    for name, value in values.items():
        for table, number in value.items() if isinstance(value, Mapping) else [(None, value)]:
            targets.append((name, table))
            numbers.append(traceable(number))
    hyper = _with_hyper_values(state._key, state._hyper, targets, numbers)
    return Embeddings(state._spec, state._buffers, tuple(hyper), state._counters)


def _train_state_with(state: TrainState, values: Mapping[str, object]) -> TrainState:
    table_values = {}
    dense_values = {}
    extra = state.extra
    for name, value in values.items():
        if _is_table_hyper(state.embeddings._key, name) or not name.startswith((_DENSE_PREFIX, "extra")):
            table_values[name] = value
        elif name.startswith(_DENSE_PREFIX):
            dense_values[name[len(_DENSE_PREFIX) :]] = value
        else:
            extra = _with_entry(extra, name, value, state.embeddings.step)
    dense = state.dense
    if dense_values and dense is None:
        raise ValueError(f"This state has no dense parameters, so it has no {_DENSE_PREFIX}{next(iter(dense_values))}.")
    if dense_values and dense is not None:
        dense = with_hyper(dense, **dense_values)
    return state.replace(embeddings=with_hyper(state.embeddings, **table_values), dense=dense, extra=extra)


@static
def _is_table_hyper(key: str, name: str) -> bool:
    return any(name in group.usage.hyper for group in SPECS[key].groups)


def _with_entry(extra: PyTree, name: str, value: object, step: Tensor) -> PyTree:
    if name == "extra":
        return _converted_like(extra, value, name, step)
    entry = name[len(_EXTRA_PREFIX) :]
    if not isinstance(extra, Mapping) or entry not in extra:
        raise unknown("entry", entry, map(str, extra if isinstance(extra, Mapping) else ()), " in this state's extra")
    return {**extra, entry: _converted_like(extra[entry], value, name, step)}


def _converted_like(old: PyTree, value: object, name: str, step: Tensor) -> PyTree:
    """Gives a number the type and shape of the one that it replaces, so that compiled code and stacks still fit."""
    if isinstance(old, Tensor) and old.shape == step.shape and pytree.tree_is_leaf(value):
        if isinstance(value, float) and not old.is_floating_point() and value % 1:
            raise TypeError(f"The {name} is {old.dtype}, which cannot hold {value}.")
        number = as_number(value, f"The {name}", old.device, members=tuple(step.shape))
        return number.to(old.dtype).expand(old.shape).contiguous()
    return float(value) if type(old) is float and type(value) is int else value


@opaque
@never_in_inference_mode
def _with_hyper_values(
    key: str, old: Sequence[Tensor], targets: Sequence[tuple[str, str | None]], values: Sequence[object]
) -> list[Tensor]:
    """Returns each group's hyperparameters with the values set. A target is a name and a table, or None for all."""
    spec, hyper = SPECS[key], list(old)
    for (name, table), value in zip(targets, values, strict=True):
        index = None if table is None else spec.index(table)
        groups = range(len(hyper)) if index is None else [index.group]
        known = dict.fromkeys(
            known_name for group in groups for known_name in ("frozen", *spec.groups[group].usage.hyper)
        )
        where = "" if table is None else f" of table {table!r}"
        if name not in known:
            raise unknown("hyperparameter", name, known, where)
        number = as_number(value, f"The {name}{where}", hyper[0].device, members=tuple(hyper[0].shape[:-2]))
        for group in groups:
            names = ("frozen", *spec.groups[group].usage.hyper)
            if name in names:
                row = None if index is None else index.table
                hyper[group] = _with_cells(hyper[group], row, names.index(name), number)
    return hyper


def _with_cells(hyper: Tensor, row: int | None, column: int, number: Tensor) -> Tensor:
    """Returns `hyper`, `[..., tables, names]`, with `number` in one column: of one row, or of all if that is None."""
    chosen = torch.arange(hyper.shape[-1], device=hyper.device) == column
    if row is not None:
        chosen = chosen & (torch.arange(hyper.shape[-2], device=hyper.device) == row).unsqueeze(-1)
    return torch.where(chosen, number[..., None, None], hyper)
