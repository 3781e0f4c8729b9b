"""A whole training step, made of `lookup`, `torch.func.grad` and the two updates."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels.torch_private import pytree

from .._base import sheets as _display
from .._base.errors import described
from .._base.tree import Movable, node
from .._dense import state as _dense
from .._dense.state import Dense
from .._tables import gradient as _sparse
from .._tables.ids import Ids
from .._tables.packing import pack
from .._tables.state import Embeddings, lookup
from . import ranks as _ranks
from .random import step_key


@node()
class TrainState(Movable):
    """The embeddings and, if the model has any, the dense parameters on top of them."""

    embeddings: Embeddings
    dense: Dense | None = None

    def __repr__(self) -> str:
        return _display.as_text(_display.of_train_state(self))

    def _repr_html_(self) -> str:
        return _display.as_html(_display.of_train_state(self))


@node()
class Batch(Movable):
    """The ids for `lookup`, and any pytree of other inputs for the loss."""

    ids: Ids
    inputs: Any = None


def make_step(
    loss_fn: Callable[..., Any] | Sequence[Callable[..., Any]],
    *,
    has_aux: bool = False,
    with_key: bool = False,
    clip_norm: float | None = None,
    loss_scale: float | None = None,
    skip_nonfinite: bool = False,
    tied: Sequence[str] = (),
) -> Callable[[TrainState, Any], tuple[TrainState, Any]]:
    """The pure function `step(state, batch) -> (state, loss)`.

    Given a list of batches, the step takes them as micro-batches: it makes one update, from the mean of their losses.

    Args:
        loss_fn: `loss_fn(params, activations, inputs)`, giving one number. The losses of a list of them are added.
        has_aux: `loss_fn` returns `(loss, aux)`, and the step `(state, (loss, aux))`. Where there is a list of
            losses or of batches, `aux` is a list.
        with_key: Pass `key=` to `loss_fn`, for `dropout`. It is a function of the seed and the step.
        clip_norm: Scale the gradient down to this 2-norm, measured over the tables and dense parameters together.
        loss_scale: Multiply the loss by this before differentiating and divide the gradient after, against underflow.
        skip_nonfinite: Leave the state as it is if the loss or a gradient is infinite or NaN.
        tied: Names of tables that `loss_fn` also uses whole, and gets in a dict as `tables=`. That costs O(table).
    """
    losses = list(loss_fn) if isinstance(loss_fn, Sequence) else [loss_fn]
    if not losses or not all(callable(each) for each in losses):
        raise TypeError(f"loss_fn must be a function or a list of functions, not {loss_fn!r}.")
    for name, value in (("clip_norm", clip_norm), ("loss_scale", loss_scale)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, or None, not {value!r}.")
    tied, several = (tied,) if isinstance(tied, str) else tuple(tied), isinstance(loss_fn, Sequence)

    def objective(params: Any, activations: Any, tables: Any, inputs: Any, extras: Any, has_params: bool) -> Any:
        extras = {**extras, "tables": tables} if tied else extras
        results = [each(params if has_params else None, activations, inputs, **extras) for each in losses]
        values = [_checked_loss(result, has_aux) for result in results]
        loss, aux = sum(values[1:], values[0]), [result[1] if has_aux else () for result in results]
        return loss if loss_scale is None else loss * loss_scale, (loss, aux if several else aux[0])

    def differentiate(state: TrainState, batch: Batch, number: int) -> tuple[_sparse.Gradient, Any, Tensor, Any]:
        if not isinstance(batch, Batch):
            raise TypeError(f"A step takes a pe.Batch or a list of them, not {described(batch)}.")
        emb, dense = state.embeddings, state.dense
        ids = pack(emb, batch.ids)
        wanted = ({} if dense is None else dense.params, lookup(emb, ids), {name: emb.table(name) for name in tied})
        extras = {"key": step_key(emb, number)} if with_key else {}
        gradient = torch.func.grad(objective, argnums=(0, 1, 2), has_aux=True)
        (dense_grads, grads, table_grads), (loss, aux) = gradient(*wanted, batch.inputs, extras, dense is not None)
        own = _sparse.gradient(emb, ids, grads, tables=table_grads), dense_grads, loss
        return *(_ranks.joined(emb, ids, *own) if _ranks.is_sharded(emb._key) else own), aux

    def step(state: TrainState, batch: Batch | Sequence[Batch]) -> tuple[TrainState, Any]:
        if not isinstance(state, TrainState):
            raise TypeError(f"A step takes a pe.TrainState, not {described(state)}.")
        batches: Any = batch if isinstance(batch, list | tuple) else [batch]
        if not batches:
            raise ValueError("A step needs at least one batch.")
        sparse, dense, loss, aux = differentiate(state, batches[0], 0)
        aux = [aux] if isinstance(batch, list | tuple) else aux
        for number in range(1, len(batches)):
            more = differentiate(state, batches[number], number)
            sparse, dense, loss = sparse + more[0], pytree.tree_map(torch.add, dense, more[1]), loss + more[2]
            aux.append(more[3])
        if len(batches) > 1 or loss_scale is not None:
            sparse, dense = _scaled(sparse, dense, 1 / (len(batches) * (loss_scale or 1)))
            loss = loss / len(batches)
        if clip_norm is not None:
            norm = _global_norm(state.embeddings, sparse, dense)
            sparse, dense = _scaled(sparse, dense, clip_norm / norm.clamp(min=clip_norm))
        ok = _is_finite(state.embeddings, sparse, [loss, *pytree.tree_leaves(dense)]) if skip_nonfinite else None
        embeddings = _sparse.update(state.embeddings, sparse, where=ok)
        new = TrainState(embeddings, None if state.dense is None else _dense.update(state.dense, dense, where=ok))
        return new, (loss, aux) if has_aux else loss

    return step


def _checked_loss(result: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"With has_aux=True, loss_fn must return (loss, aux), not {described(result)}.")
    loss = result[0] if has_aux else result
    if not isinstance(loss, Tensor) or loss.dim():
        hint = "Pass has_aux=True to return more." if isinstance(loss, tuple) else "Take its mean or sum."
        raise TypeError(f"loss_fn must return a tensor of one number, not {described(loss)}. {hint}")
    return loss


def _scaled(sparse: _sparse.Gradient, dense: Any, factor: float | Tensor) -> tuple[_sparse.Gradient, Any]:
    # In at least float32, or unscaling would bring back the underflow that the scale prevented.
    return sparse * factor, pytree.tree_map(lambda x: x.to(torch.promote_types(x.dtype, torch.float32)) * factor, dense)


def _is_finite(emb: Embeddings, sparse: _sparse.Gradient, others: list[Tensor]) -> Tensor:
    finite = _sparse.is_finite(sparse) & _sparse.all_finite(others)
    return _ranks.everywhere(emb, finite) if _ranks.is_sharded(emb._key) else finite


def _global_norm(emb: Embeddings, sparse: _sparse.Gradient, dense: Any) -> Tensor:
    total = _sparse.norm(emb, sparse).square()
    for leaf in pytree.tree_leaves(dense):
        total = total + leaf.abs().double().square().sum()
    return _sparse.safe_root(total)
