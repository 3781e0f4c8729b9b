"""A whole training step, made of `lookup`, `torch.func.grad` and the two updates."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.torch_private import pytree

from .._base.errors import described
from .._base.modes import tidied_if_interrupted
from .._base.tree import PyTree
from .._dense.state import trained_and_fixed
from .._dense.update import update_trained
from .._random.redirect import DrawingFrom
from .._random.seeding import SeededIfNeeded
from .._tables import gradient as sparse
from .._tables.gradient import Gradient
from .._tables.lookup import lookup
from .._tables.pack import borrowed
from .._tables.state import Embeddings
from . import ranks
from .batch import Batch
from .objective import Objective, Variables, differentiated, refuse_stray_parameters
from .state import TrainState, step_key, with_skip_counted

# A step's key has 32 bits. These give it others, far from the `key + 1` and `key + 2` that a loss may use.
_FOR_TORCH, _FOR_SAMPLE, _FOR_TORCH_IN_SAMPLE = (number << 40 for number in (1, 2, 3))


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
    sample: Callable[[Tensor, Any], Batch] | None = None,
    examples: str | Callable[[Batch], int | Tensor] | None = None,
) -> Callable[[TrainState, Any], tuple[TrainState, Any]]:
    """The pure function `step(state, batch) -> (state, loss)`.

    The step looks the batch's ids up, differentiates the loss, and updates the tables and the dense parameters. The
    loss runs in `pe.random.using`, so dropout in it is pure. Given a list of batches, the step takes them as
    micro-batches: it makes one update, from the mean of their losses.

    Args:
        loss_fn: `loss_fn(params, activations, inputs)`, giving one number. The losses of a list of them are added.
            Where the state has an `extra`, it is passed as `extra=`, and `with_extra` returns the next one.
        has_aux: `loss_fn` returns `(loss, aux)`, and the step `(state, (loss, aux))`. Where there is a list of
            losses or of batches, `aux` is a list.
        with_key: Pass `key=` to `loss_fn`, for `pe.random`. It is a function of the seed and the step.
        clip_norm: Scale the gradient down to this 2-norm, measured over the tables and dense parameters together.
        loss_scale: Multiply the loss by this before differentiating and divide the gradient after, against underflow.
        skip_nonfinite: Leave the state as it is if the loss or a gradient is infinite or NaN. Only its key changes,
            if the step draws from that.
        tied: Names of tables that `loss_fn` also uses whole, and gets in a dict as `tables=`. That costs O(table).
        joined: Pass the activations as one tensor, as `lookup(..., joined=True)` gives them, and not as a dict.
        sample: `sample(key, batch)` gives the `Batch` to train on, such as one with negatives drawn from `key`.
        examples: For a sharded state, what each rank's loss is a mean over: the name of a feature with one bag for each
            example, or a function from the batch to their number. It is needed if the features disagree on that.

    Returns:
        The step. Compile it with `pe.jit`, or run it with `pe.scan`.

    Example:
        >>> def with_negatives(key, batch):
        ...     return pe.Batch({**batch.ids, "other": pe.random.randint(key, (2,), 0, 9)})
        >>> def bpr(params, rows, inputs):
        ...     return -((rows["user"] * (rows["liked"] - rows["other"])).sum(-1)).sigmoid().log().mean()
        >>> features = {"user": pe.Feature("user"), "liked": pe.Feature("item"), "other": pe.Feature("item")}
        >>> emb = pe.init({"user": pe.Table(5, 4), "item": pe.Table(9, 4)}, features, pe.adagrad(0.1))
        >>> batch = pe.Batch({"user": torch.tensor([0, 1]), "liked": torch.tensor([7, 2])})
        >>> state, loss = pe.make_step(bpr, sample=with_negatives)(pe.TrainState(emb), batch)
        >>> int(state.step)
        1
    """
    if sample is not None and not callable(sample):
        raise TypeError(f"sample must be a function of a key and a batch, not {sample!r}.")
    losses = list(loss_fn) if isinstance(loss_fn, Sequence) else [loss_fn]
    if not losses or not all(callable(each) for each in losses):
        raise TypeError(f"loss_fn must be a function or a list of functions, not {loss_fn!r}.")
    for name, value in (("clip_norm", clip_norm), ("loss_scale", loss_scale)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, or None, not {value!r}.")
    tied = (tied,) if isinstance(tied, str) else tuple(tied)
    has_several_losses = isinstance(loss_fn, Sequence)
    seeded_loss, seeded_sample = SeededIfNeeded(), SeededIfNeeded()

    def differentiate(state: TrainState, given: object, number: int, extra: PyTree) -> tuple[_Gradients, Any, Any]:
        """The gradients, the aux and the next extra."""
        emb = state.embeddings
        batch = given if sample is None else _sampled(sample, step_key(emb, number), given, seeded_sample)
        if not isinstance(batch, Batch):
            expected = "A step takes a pe.Batch or a list of them" if sample is None else "sample must give a pe.Batch"
            raise TypeError(f"{expected}, not {described(batch)}.")
        ids = borrowed(emb, batch.ids)
        trained, fixed = ([], []) if state.dense is None else trained_and_fixed(state.dense)
        objective = Objective(
            losses,
            has_aux=has_aux,
            scale=loss_scale,
            inputs=batch.inputs,
            keywords={"key": step_key(emb, number)} if with_key else {},
            dense=state.dense,
            fixed=fixed,
            extra=extra,
            key=lambda: step_key(emb, number) + _FOR_TORCH,
        )
        variables = Variables(trained, lookup(emb, ids, joined=joined), {name: emb.table(name) for name in tied})
        (dense_grads, activation_grads, table_grads), outcome = differentiated(objective, variables, seeded_loss)
        if outcome.loss.requires_grad:
            refuse_stray_parameters(emb._key, outcome.loss, variables)
        sparse_grad = sparse.unchecked_gradient(emb, ids, activation_grads, table_grads)
        loss = outcome.loss
        if ranks.is_sharded(emb._key):
            counts = [examples(batch)] if callable(examples) else ranks.count_examples(emb, ids, examples)
            sparse_grad, dense_grads, loss = ranks.over_all_ranks(state, counts, sparse_grad, dense_grads, loss)
        aux = outcome.aux if has_several_losses else outcome.aux[0]
        return _Gradients(sparse_grad, dense_grads, loss, objective.has_drawn), aux, objective.next_extra(outcome)

    @tidied_if_interrupted
    def step(state: TrainState, batch: Batch | list[Batch]) -> tuple[TrainState, Any]:
        if not isinstance(state, TrainState):
            raise TypeError(f"A step takes a pe.TrainState, not {described(state)}.")
        is_many = isinstance(batch, list)
        batches: list[Any] = batch if isinstance(batch, list) else [batch]
        if not batches:
            raise ValueError("A step needs at least one batch.")
        extra = state.extra
        results = []
        for number, each in enumerate(batches):
            its_grads, its_aux, extra = differentiate(state, each, number, extra)
            results.append((its_grads, its_aux))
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
        if where is not None and (grads.is_random or with_key or sample is not None):
            embeddings = with_skip_counted(embeddings, where)
        dense = None if state.dense is None else update_trained(state.dense, grads.dense, where)
        later = state.replace(embeddings=embeddings, dense=dense, extra=_kept_unless(where, extra, state.extra))
        if not has_aux:
            return later, loss
        return later, (loss, [each for _, each in results] if is_many else results[0][1])

    return step


def _sampled(sample: Callable[[Tensor, PyTree], Batch], key: Tensor, batch: PyTree, seeded: SeededIfNeeded) -> Batch:
    def for_torch() -> Tensor:
        return key + _FOR_TORCH_IN_SAMPLE

    def run() -> Batch:
        with DrawingFrom(for_torch):
            return sample(key + _FOR_SAMPLE, batch)

    return run() if is_dynamo_compiling() else seeded(run, for_torch)


def _kept_unless(where: Tensor | None, new: PyTree, old: PyTree) -> Any:
    if where is None or old is None:
        return new
    return pytree.tree_map(
        lambda after, before: after if after is before else torch.where(where, after, before), new, old
    )


class _Gradients(NamedTuple):
    """Of the tables and the dense parameters, with the loss that they belong to."""

    sparse: Gradient
    dense: list[Tensor]
    loss: Tensor
    is_random: bool  # whether that loss drew any numbers

    def plus(self, other: _Gradients) -> _Gradients:
        dense = pytree.tree_map(torch.add, self.dense, other.dense)
        return _Gradients(self.sparse + other.sparse, dense, self.loss + other.loss, self.is_random or other.is_random)

    def times(self, factor: float | Tensor) -> _Gradients:
        # In at least float32, or unscaling would bring back the underflow that the scale prevented.
        dense = pytree.tree_map(lambda x: x.to(torch.promote_types(x.dtype, torch.float32)) * factor, self.dense)
        return _Gradients(self.sparse * factor, dense, self.loss, self.is_random)

    def norm(self, emb: Embeddings) -> Tensor:
        total = sparse.norm(emb, self.sparse).square()
        for leaf in pytree.tree_leaves(self.dense):
            total = total + leaf.abs().double().square().sum()
        return sparse.safe_root(total)

    def are_finite(self, emb: Embeddings) -> Tensor:
        finite = sparse.is_finite(self.sparse) & sparse.all_finite([self.loss, *pytree.tree_leaves(self.dense)])
        return ranks.everywhere(emb, finite) if ranks.is_sharded(emb._key) else finite
