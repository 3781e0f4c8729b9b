"""Averages the weights of two states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.memory import allocate_beside
from pure_embed_kernels.places import place_of, read_ahead
from pure_embed_kernels.reference.quantized import dequantize, quantize
from pure_embed_kernels.torch_private import is_plain_and_untracked

from .._base.errors import described
from .._base.marks import opaque
from .._base.modes import making_leaves
from .._base.numbers import as_number, traceable
from .._dense.state import Dense, require_dense
from .._history.copies import held_still
from .._tables.filling import stretches
from .._tables.spec import LAST_CHANGED, SPECS, WEIGHTS
from .._tables.state import Embeddings, embeddings_of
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
    for state in (a, b):
        (require_dense if isinstance(state, Dense) else embeddings_of)(state)
    _require_alike(a._key == b._key and a.step.shape == b.step.shape and a.step.device == b.step.device)
    if isinstance(b, Dense):
        params = _between(a._buffers[0], b._buffers[0], weight, b._step, 0)
        return Dense(b._spec, (tuple(params), *b._buffers[1:]), b._hyper, b._step)
    buffers = _tables_between(b._key, a._buffers, b._buffers, weight, b.step)
    return Embeddings(b._spec, tuple(buffers), b._hyper, b._counters)


def _require_alike(holds: bool) -> None:
    if not holds:
        raise ValueError("These states differ in their tables, features, parameters, optimizer, members or device.")


@opaque
def _tables_between(key: str, a: Sequence[Tensor], b: Sequence[Tensor], weight: object, step: Tensor) -> list[Tensor]:
    buffers = list(b)
    for group in SPECS[key].groups:
        name, at = group.layout.tables[0].name, group.position(WEIGHTS)
        if group.mode.read:
            raise ValueError(f"Table {name!r} has global decay, which its stored rows lag behind. Freeze both first.")
        if group.layout.keying:
            raise ValueError(f"Table {name!r} is keyed, and two states need not have the same keys. See pe.with_rows.")
        if LAST_CHANGED in group.kinds:
            buffers[group.position(LAST_CHANGED)] = (
                torch.zeros_like(group.named(b)[LAST_CHANGED]) + step[..., None, None] + 1
            )
        (buffers[at],) = _between([a[at]], [b[at]], weight, step, group.layout.rows.bits)
    return buffers


@opaque
@making_leaves
def _between(a: Sequence[Tensor], b: Sequence[Tensor], weight: object, step: Tensor, bits: int) -> list[Tensor]:
    share = as_number(weight, "The weight of lerp", step.device, members=tuple(step.shape))[..., None, None]
    pairs = zip(a, b, strict=True)
    return [_blend(start, end, share, bits) if bits or end.is_floating_point() else end for start, end in pairs]


def _blend(start: Tensor, end: Tensor, share: Tensor, bits: int) -> Tensor:
    if not is_plain_and_untracked(start, end, share) or not (bits or place_of(end)):
        return _blend_at_once(start, end, share, bits)
    start, end = held_still(start), held_still(end)
    result = allocate_beside(end, end.shape, end.dtype)
    for rows in stretches(0, end.shape[-2], end.shape[-1], end.device):
        result[..., rows, :] = _blend_at_once(
            read_ahead(start[..., rows, :]), read_ahead(end[..., rows, :]), share, bits
        )
    return result


def _blend_at_once(start: Tensor, end: Tensor, share: Tensor, bits: int) -> Tensor:
    if bits:
        return quantize(_blend_at_once(dequantize(start, bits), dequantize(end, bits), share, bits=0), bits)
    wide = torch.promote_types(end.dtype, torch.float32)
    return torch.lerp(start.to(share.device, wide), end.to(share.device, wide), share.to(wide)).to(end.dtype)
