"""Averages the weights of two states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base.errors import described
from .._base.marks import opaque
from .._base.modes import making_leaves
from .._base.numbers import as_number, traceable
from .._dense.state import Dense
from .._history.copies import require_resident
from .._tables.spec import LAST_CHANGED, SPECS
from .._tables.state import Embeddings
from .state import TrainState

State = TypeVar("State", bound=Embeddings | Dense | TrainState)


def lerp(a: State, b: State, weight: float | Tensor) -> State:
    """A state with the weights `a + weight * (b - a)`. All else is `b`'s: slots, counters, hyperparameters and `extra`.

    It reads every row, so it costs O(table).

    Args:
        a: A state, such as the average so far.
        b: One with the same tables, parameters and kinds of optimizer.
        weight: 0 gives the weights of `a`, and 1 those of `b`. For stacks, it may have a value for each member.

    Returns:
        A new state.

    Example:
        >>> a, b = (pe.dense.init(torch.tensor(value), pe.sgd()) for value in (0.0, 8.0))
        >>> pe.lerp(a, b, 0.25).params
        tensor(2.)
    """
    if type(a) is not type(b) or not isinstance(b, (Embeddings, Dense, TrainState)):
        raise TypeError(f"lerp takes two states of one kind, not {described(a)} and {described(b)}.")
    return _of_one_kind(a, b, traceable(weight))


def _of_one_kind(a: Any, b: Any, weight: Any) -> Any:
    if isinstance(b, TrainState):
        _require_alike((a.dense is None) == (b.dense is None))
        dense = None if b.dense is None else _of_one_kind(a.dense, b.dense, weight)
        return b.replace(embeddings=_of_one_kind(a.embeddings, b.embeddings, weight), dense=dense)
    _require_alike(a._key == b._key and a.step.shape == b.step.shape and a.step.device == b.step.device)
    if isinstance(b, Dense):
        params = _between(a._buffers[0], b._buffers[0], weight, b._step)
        return Dense(b._spec, (tuple(params), *b._buffers[1:]), b._hyper, b._step)
    buffers = _tables_between(b._key, a._buffers, b._buffers, weight, b.step)
    return Embeddings(b._spec, tuple(buffers), b._hyper, b._counters)


def _require_alike(holds: bool) -> None:
    if not holds:
        raise ValueError("These states differ in their tables, features, parameters, optimizer, members or device.")


@opaque
def _tables_between(key: str, a: Sequence[Tensor], b: Sequence[Tensor], weight: Any, step: Tensor) -> list[Tensor]:
    require_resident((a, b), "lerp")
    buffers = list(b)
    for group in SPECS[key].groups:
        name, at = group.layout.tables[0].name, group.buffers.start
        if group.layout.rows.bits:
            raise ValueError(f"Table {name!r} is quantized. Average the states first, and then quantize.")
        if group.mode.read:
            raise ValueError(f"Table {name!r} has global decay, which its stored rows lag behind. Freeze both first.")
        if group.layout.keying:
            raise ValueError(f"Table {name!r} is keyed, and two states need not have the same keys. See pe.with_rows.")
        if LAST_CHANGED in group.kinds:
            buffers[group.buffers.stop - 1] = torch.zeros_like(b[group.buffers.stop - 1]) + step[..., None, None] + 1
        (buffers[at],) = _between([a[at]], [b[at]], weight, step)
    return buffers


@opaque
@making_leaves
def _between(a: Sequence[Tensor], b: Sequence[Tensor], weight: Any, step: Tensor) -> list[Tensor]:
    share = as_number(weight, "The weight of lerp", step.device, members=tuple(step.shape))[..., None, None]
    results = []
    for start, end in zip(a, b, strict=True):
        wide = torch.promote_types(end.dtype, torch.float32)
        is_real = end.is_floating_point()
        results.append(torch.lerp(start.to(wide), end.to(wide), share.to(wide)).to(end.dtype) if is_real else end)
    return results
