"""A whole training step, made of `lookup`, `torch.func.grad` and the two updates."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.torch_private import pytree

from .._base.errors import described
from .._base.modes import tidied_if_interrupted
from .._dense.state import Dense, assembled, trained_and_fixed
from .._dense.update import update_trained
from .._tables import gradient as sparse
from .._tables.gradient import Gradient
from .._tables.lookup import lookup
from .._tables.pack import borrowed
from .._tables.state import Embeddings
from . import ranks
from .random import step_key
from .state import Batch, TrainState

Activations: TypeAlias = dict[str, Tensor] | Tensor


def make_step(
    loss_fn: Callable[..., Any] | Sequence[Callable[..., Any]],
    *,
    has_aux: bool = False,
    with_key: bool = False,
    clip_norm: float | None = None,
    loss_scale: float | None = None,
    skip_nonfinite: bool = False,
    tied: Sequence[str] = (),
    joined: bool = False,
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
        joined: Pass the activations as one tensor, as `lookup(..., joined=True)` gives them, and not as a dict.
    """
    losses = list(loss_fn) if isinstance(loss_fn, Sequence) else [loss_fn]
    if not losses or not all(callable(each) for each in losses):
        raise TypeError(f"loss_fn must be a function or a list of functions, not {loss_fn!r}.")
    for name, value in (("clip_norm", clip_norm), ("loss_scale", loss_scale)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, or None, not {value!r}.")
    tied = (tied,) if isinstance(tied, str) else tuple(tied)
    has_several_losses = isinstance(loss_fn, Sequence)

    def objective(
        trained: list[Tensor],
        activations: Activations,
        tables: dict[str, Tensor],
        inputs: object,
        keywords: Mapping[str, object],
        dense: Dense | None,
        fixed: list[Tensor],
    ) -> tuple[Tensor, tuple[Tensor, object]]:
        keywords = {**keywords, "tables": tables} if tied else keywords
        params = None if dense is None else assembled(dense, trained, fixed)
        results = [each(params, activations, inputs, **keywords) for each in losses]
        values = [_checked_loss(result, has_aux) for result in results]
        loss = sum(values[1:], values[0])
        aux = [result[1] if has_aux else () for result in results]
        scaled = loss if loss_scale is None else loss * loss_scale
        return scaled, (loss, aux if has_several_losses else aux[0])

    def differentiate(state: TrainState, batch: Batch, number: int) -> tuple[_Gradients, object]:
        if not isinstance(batch, Batch):
            raise TypeError(f"A step takes a pe.Batch or a list of them, not {described(batch)}.")
        emb = state.embeddings
        ids = borrowed(emb, batch.ids)
        trained, fixed = ([], []) if state.dense is None else trained_and_fixed(state.dense)
        activations = lookup(emb, ids, joined=joined)
        tables = {name: emb.table(name) for name in tied}
        keywords = {"key": step_key(emb, number)} if with_key else {}
        gradient = torch.func.grad(objective, argnums=(0, 1, 2), has_aux=True)
        grads, (loss, aux) = gradient(trained, activations, tables, batch.inputs, keywords, state.dense, fixed)
        dense_grads, activation_grads, table_grads = grads
        sparse_grad = sparse.unchecked_gradient(emb, ids, activation_grads, table_grads)
        if ranks.is_sharded(emb._key):
            sparse_grad, dense_grads, loss = ranks.over_all_ranks(emb, ids, sparse_grad, dense_grads, loss)
        return _Gradients(sparse_grad, dense_grads, loss), aux

    @tidied_if_interrupted
    def step(state: TrainState, batch: Batch | Sequence[Batch]) -> tuple[TrainState, Any]:
        if not isinstance(state, TrainState):
            raise TypeError(f"A step takes a pe.TrainState, not {described(state)}.")
        batches = list(batch) if isinstance(batch, list | tuple) else [batch]
        if not batches:
            raise ValueError("A step needs at least one batch.")
        results = [differentiate(state, each, number) for number, each in enumerate(batches)]  # type: ignore[arg-type]
        grads = results[0][0]
        for more, _ in results[1:]:
            grads = grads.plus(more)
        loss = grads.loss
        if len(batches) > 1 or loss_scale is not None:
            grads = grads.times(1 / (len(batches) * (loss_scale or 1)))
            loss = loss / len(batches)
        if clip_norm is not None:
            grads = grads.times(clip_norm / grads.norm(state.embeddings).clamp(min=clip_norm))
        where = grads.are_finite(state.embeddings) if skip_nonfinite else None
        embeddings = sparse.update(state.embeddings, grads.sparse, where=where)
        dense = None if state.dense is None else update_trained(state.dense, grads.dense, where)
        if not has_aux:
            return TrainState(embeddings, dense), loss
        aux = [each for _, each in results] if isinstance(batch, list | tuple) else results[0][1]
        return TrainState(embeddings, dense), (loss, aux)

    return step


def _checked_loss(result: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"With has_aux=True, loss_fn must return (loss, aux), not {described(result)}.")
    loss = result[0] if has_aux else result
    if not isinstance(loss, Tensor) or loss.dim():
        hint = "Pass has_aux=True to return more." if isinstance(loss, tuple) else "Take its mean or sum."
        raise TypeError(f"loss_fn must return a tensor of one number, not {described(loss)}. {hint}")
    return loss


class _Gradients(NamedTuple):
    """Of the tables and the dense parameters, with the loss that they belong to."""

    sparse: Gradient
    dense: list[Tensor]
    loss: Tensor

    def plus(self, other: _Gradients) -> _Gradients:
        dense = pytree.tree_map(torch.add, self.dense, other.dense)
        return _Gradients(self.sparse + other.sparse, dense, self.loss + other.loss)

    def times(self, factor: float | Tensor) -> _Gradients:
        # In at least float32, or unscaling would bring back the underflow that the scale prevented.
        dense = pytree.tree_map(lambda x: x.to(torch.promote_types(x.dtype, torch.float32)) * factor, self.dense)
        return _Gradients(self.sparse * factor, dense, self.loss)

    def norm(self, emb: Embeddings) -> Tensor:
        total = sparse.norm(emb, self.sparse).square()
        for leaf in pytree.tree_leaves(self.dense):
            total = total + leaf.abs().double().square().sum()
        return sparse.safe_root(total)

    def are_finite(self, emb: Embeddings) -> Tensor:
        finite = sparse.is_finite(self.sparse) & sparse.all_finite([self.loss, *pytree.tree_leaves(self.dense)])
        return ranks.everywhere(emb, finite) if ranks.is_sharded(emb._key) else finite
