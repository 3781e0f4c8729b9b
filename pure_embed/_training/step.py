"""A whole training step: a gradient as `value_and_grad` takes it, and then the update of `apply_gradients`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.transforms import is_batched, is_tracked

from .._base.errors import described
from .._base.pytrees import PyTree
from .._base.torch_modes import cleans_up_after_errors
from .._ids.pack import pack_for_one_call
from .._lookup import sparse_gradient as sparse
from .._lookup.lookup import lookup
from .._lookup.sparse_gradient import Gradient
from .._purity.protection import unobserved
from .._random.redirect_torch import DrawingFrom
from .._random.seed_torch import SeededIfNeeded
from .._tables.state import Embeddings
from . import across_ranks
from .batch import Batch
from .differentiate_loss import Differentiator, Losses, Objective, Outcome, is_sharded
from .loss_tape import LossTape
from .micro_batches import micro_batches_of
from .train_state import TrainState, step_key
from .value_and_grad import Examples, added, scaled, stepped, unless_skipped

# These are added to a step's 32-bit key for `sample`. They are far from the `key + 1` or `key + 2` that a loss may use.
_SAMPLE_KEY_OFFSET, _SAMPLE_TORCH_KEY_OFFSET = 2 << 40, 3 << 40


def make_step(
    loss_fn: Callable[..., object] | Sequence[Callable[..., object]],
    *,
    takes_state: bool = False,
    has_aux: bool = False,
    with_key: bool = False,
    clip_norm: float | None = None,
    loss_scale: float | None = None,
    skip_nonfinite: bool = False,
    tied: Sequence[str] = (),
    joined: bool = False,
    sample: Callable[[Tensor, PyTree], PyTree] | None = None,
    examples: Examples = None,
) -> Callable[[TrainState, PyTree], tuple[TrainState, Any]]:
    """The pure function `step(state, batch) -> (state, loss)`.

    The step looks the batch's ids up, differentiates the loss, and updates the tables and the dense parameters. The
    loss runs in `pe.random.using`, so dropout in it is pure. Given `MicroBatches` or a list of `Batch`, the step
    makes one update, from the mean of their losses. A list with a tensor in it is one batch, as a `DataLoader`
    gives it.

    Args:
        loss_fn: `loss_fn(params, activations, inputs)`, giving one number. The losses of a list of them are added.
            Where the state has an `extra`, it is passed as `extra=`, and `with_extra` returns the next one.
        takes_state: The loss is `loss_fn(state, batch)`, and the batch is any value. It looks rows up
            itself, as under `value_and_grad`, and finds its `extra` in the state.
        has_aux: `loss_fn` returns `(loss, aux)`, and the step `(state, (loss, aux))`. Where there are several
            losses or batches, `aux` is a list.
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
    if not losses or not all(callable(function) for function in losses):
        raise TypeError(f"loss_fn must be a function or a list of functions, not {loss_fn!r}.")
    for name, value in (("clip_norm", clip_norm), ("loss_scale", loss_scale)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, or None, not {value!r}.")
    if takes_state and joined:
        raise ValueError("With takes_state the loss makes its own lookups, so pass joined=True to pe.lookup.")
    tied = (tied,) if isinstance(tied, str) else tuple(tied)
    has_several_losses = isinstance(loss_fn, Sequence)
    differentiator = Differentiator(losses, has_aux, loss_scale)
    seeded_sample = SeededIfNeeded()

    def keywords_of(tape: LossTape) -> dict[str, object]:
        keywords: dict[str, object] = {"key": unobserved(step_key, tape.emb, tape.micro_batch)} if with_key else {}
        return keywords | {"tables": {name: tape.table(name) for name in tied}} if tied else keywords

    def losses_of_state(batch: PyTree) -> Losses:
        return lambda tape: [
            tape.result_of(function(unobserved(tape.train_state), batch, **keywords_of(tape))) for function in losses
        ]

    def losses_of_rows(emb: Embeddings, batch: object) -> Losses:
        if not isinstance(batch, Batch):
            expected = "A step takes a pe.Batch or a list of them" if sample is None else "sample must give a pe.Batch"
            raise TypeError(f"{expected}, not {described(batch)}. With takes_state=True, a batch can be any pytree.")
        ids = pack_for_one_call(emb, batch.ids)
        pooled = lookup(emb, ids, joined=joined)

        def run(tape: LossTape) -> list[object]:
            rows = unobserved(tape.add, ids, pooled, True)
            results = []
            for function in losses:
                keywords = keywords_of(tape)
                if tape.extra is not None:
                    keywords["extra"] = unobserved(tape.hand_out_extra)
                activations = rows if isinstance(rows, Tensor) else dict(rows)
                results.append(tape.result_of(function(tape.params(), activations, batch.inputs, **keywords)))
            return results

        return run

    def differentiate(state: TrainState, given: PyTree, micro_batch: int, extra: PyTree) -> Outcome:
        emb = state.embeddings
        batch = given if sample is None else _sampled(sample, step_key(emb, micro_batch), given, seeded_sample)
        run = losses_of_state(batch) if takes_state else losses_of_rows(emb, batch)
        outcome = Objective(differentiator, run, state, batch, micro_batch=micro_batch, extra=extra).outcome()
        if not is_sharded(emb._key):
            return outcome
        return across_ranks.over_all_ranks(state, outcome, batch, examples(batch) if callable(examples) else examples)

    def over_batches(state: TrainState, batches: Sequence[PyTree]) -> tuple[list[Outcome], _StepGradients, Tensor]:
        outcomes = [differentiate(state, batches[0], 0, state.extra)]
        grads, loss = _StepGradients(outcomes[0].sparse, outcomes[0].dense), outcomes[0].loss
        for micro_batch in range(1, len(batches)):
            outcomes.append(differentiate(state, batches[micro_batch], micro_batch, outcomes[-1].extra))
            grads, loss = grads.plus(outcomes[-1]), loss + outcomes[-1].loss
        if len(batches) > 1 or loss_scale is not None:
            grads = grads.times(1 / (len(batches) * (loss_scale or 1)))
            loss = loss / len(batches)
        if clip_norm is not None:
            grads = grads.times(clip_norm / grads.norm(state.embeddings).clamp(min=clip_norm))
        return outcomes, grads, loss

    @cleans_up_after_errors
    def step(state: TrainState, batch: PyTree) -> tuple[TrainState, Any]:
        if not isinstance(state, TrainState):
            raise TypeError(f"A step takes a pe.TrainState, not {described(state)}.")
        micro_batches = micro_batches_of(batch)
        batches = [batch] if micro_batches is None else micro_batches
        outcomes, grads, loss = over_batches(state, batches)
        where = None
        if skip_nonfinite:
            where = grads.are_finite(state.embeddings, loss)
            if not is_dynamo_compiling() and is_batched(where) and is_tracked([loss]):
                outcomes, grads, loss = over_batches(*_detached_in_skipping_members(where, (state, batches)))
            loss = unless_skipped(where, loss)
        is_random = takes_state or with_key or sample is not None or any([outcome.has_drawn for outcome in outcomes])  # noqa: C419
        next_state = stepped(state, grads.sparse, grads.dense, outcomes[-1].extra, where=where, is_random=is_random)
        if not has_aux:
            return next_state, loss
        aux = [outcome.aux if has_several_losses else outcome.aux[0] for outcome in outcomes]
        return next_state, (loss, aux[0] if micro_batches is None else aux)

    return step


def _detached_in_skipping_members(where: Tensor, inputs: PyTree) -> PyTree:
    """Detaches the inputs of the members that skip this step.

    Under vmap, a loss stays in the graph if any member needs it. The NaN of a skipping member would then reach the
    derivative, so it is cut off at the inputs.
    """

    def detached(leaf: Tensor) -> Tensor:
        return torch.where(where, leaf, leaf.detach()) if leaf.is_floating_point() and is_tracked([leaf]) else leaf

    return pytree.tree_map_only(Tensor, detached, inputs)


def _sampled(sample: Callable[[Tensor, PyTree], PyTree], key: Tensor, batch: PyTree, seeded: SeededIfNeeded) -> PyTree:
    def torch_key() -> Tensor:
        return key + _SAMPLE_TORCH_KEY_OFFSET

    def run() -> PyTree:
        drawing = DrawingFrom(torch_key)
        with drawing:
            sampled = sample(key + _SAMPLE_KEY_OFFSET, batch)
        drawing.refuse_unseen_draws()
        return sampled

    return run() if is_dynamo_compiling() else seeded(run, torch_key)


class _StepGradients(NamedTuple):
    """The gradients inside a step. Unlike `Gradients`, it leaves out frozen parameters, so those cost nothing."""

    sparse: Gradient
    dense: list[Tensor]

    def plus(self, other: Outcome) -> _StepGradients:
        return _StepGradients(self.sparse + other.sparse, added(self.dense, other.dense))

    def times(self, factor: float | Tensor) -> _StepGradients:
        return _StepGradients(self.sparse * factor, scaled(self.dense, factor))

    def norm(self, emb: Embeddings) -> Tensor:
        total = sparse.norm(emb, self.sparse).square()
        for leaf in pytree.tree_leaves(self.dense):
            total = total + leaf.abs().double().square().sum()
        return sparse.safe_root(total)

    def are_finite(self, emb: Embeddings, loss: Tensor) -> Tensor:
        finite = sparse.is_finite(self.sparse) & sparse.all_finite([loss, *pytree.tree_leaves(self.dense)])
        return across_ranks.true_on_all_ranks(emb, finite) if is_sharded(emb._key) else finite
