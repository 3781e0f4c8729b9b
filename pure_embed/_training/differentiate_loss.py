"""Runs a loss, and takes its gradient with respect to dense parameters, looked-up rows and whole tables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.autograd import backward
from pure_embed_kernels.private_torch.modes import has_dispatch_mode, is_compiling, outside_inference_mode
from pure_embed_kernels.private_torch.transforms import (
    any_requires_grad,
    at_new_grad_level,
    is_in_forward_mode,
    is_plain_eager,
    is_under_vmap,
    without_transforms,
)

from .._base.derivative_ends import leaves_behind
from .._base.errors import described
from .._base.nests import map_tensors, tensors_in
from .._base.pytrees import PyTree
from .._base.tracing import opaque, static
from .._lookup.sparse_gradient import Gradient
from .._random.redirect_torch import DrawingFrom
from .._random.seed_torch import SeededIfNeeded
from .._tables.spec import SPECS
from .lookup_tape import BagCount
from .loss_tape import LossTape
from .stale_reads import ADVICE, LossCode, refuse_stale_reads
from .train_state import TrainState, step_key
from .untrained_tensors import held_leaves_behind, refuse_untrained_tensors, warn_of_unused_parameters

# This is added to a step's 32-bit key for torch's draws. It is far from the `key + 1` or `key + 2` that a loss may use.
_TORCH_KEY_OFFSET = 1 << 40

R = TypeVar("R")
Losses: TypeAlias = Callable[[LossTape], list[Any]]  # runs the losses, and gives what each has returned
# The loss, each loss's aux, the dense gradients, the gradients of the used table variables, and the changed `extra`.
_RawOutcome: TypeAlias = tuple[Tensor, list[PyTree], list[Tensor], list[Tensor], list[Tensor]]


class Outcome(NamedTuple):
    """The loss of one batch, its gradients, and what else a step needs to know about that run of the loss."""

    loss: Tensor
    aux: list[PyTree]  # for each loss
    sparse: Gradient
    dense: list[Tensor]  # for each parameter that trains
    extra: PyTree
    has_new_extra: bool
    has_drawn: bool  # whether the loss drew any random numbers
    is_used: list[bool]  # for each result of a lookup, and each whole table
    bag_counts: list[BagCount]  # only if the state is sharded


class Differentiator:
    """Holds what stays the same from one call of a loss to the next."""

    def __init__(self, functions: Sequence[Callable[..., object]], has_aux: bool, scale: float | None) -> None:
        self.code = None if is_dynamo_compiling() else LossCode(functions)
        self.has_aux = has_aux
        self.scale = scale
        self.seeded = SeededIfNeeded()


class Objective:
    """Differentiates the losses of one batch.

    Only tensors can be returned through `torch.func.grad`, so whatever else is learned inside it is kept in attributes.
    """

    has_drawn = False
    tape: LossTape
    has_unused_parameters: bool  # whether the loss depends on none of the dense parameters
    is_used: list[bool]  # for each variable of the tables
    is_changed: list[bool]  # for each leaf of `extra`

    def __init__(
        self,
        differentiator: Differentiator,
        losses: Losses,
        state: TrainState,
        batch: PyTree,
        *,
        micro_batch: int,
        extra: PyTree,
    ) -> None:
        self.differentiator = differentiator
        self.has_aux = differentiator.has_aux
        self.losses = losses
        self.state = state
        self.batch = batch
        self.micro_batch = micro_batch
        self.extra = extra

    def outcome(self) -> Outcome:
        if is_compiling():
            results = self._by_torch_func(_by_public_grad)
        else:
            results = self.differentiator.seeded(self._eagerly, self._key)
        loss, aux, dense, used, new_extra = results
        if self.has_unused_parameters:
            warn_of_unused_parameters(self.tape.dense._key)
        sparse = self.tape.gradient(_interleaved(used, self.is_used, [None] * len(self.is_used)))
        counts = self.tape.bag_counts(self.is_used) if is_sharded(self.state.embeddings._key) else []
        del self.tape  # It may hold views of the tables, which would make the update copy them.
        extra = self._next_extra(new_extra)
        return Outcome(loss, aux, sparse, dense, extra, len(new_extra) > 0, self.has_drawn, self.is_used, counts)

    def _key(self) -> Tensor:
        self.has_drawn = True
        return step_key(self.state.embeddings, self.micro_batch) + _TORCH_KEY_OFFSET

    def _eagerly(self) -> _RawOutcome:
        """Uses plain autograd where it can, because that is quickest, and otherwise a level of `torch.func.grad`."""
        if torch.is_inference_mode_enabled() or has_dispatch_mode():
            return self._by_torch_func(_by_public_grad)
        if is_plain_eager() and not is_in_forward_mode() and not _has_a_graph(self.state):
            with outside_inference_mode():  # This also turns grad mode on.
                results = self._with_a_tape(self._by_autograd)
            if results is not None:
                return results
        return self._by_torch_func(at_new_grad_level)

    def _with_a_tape(self, differentiate: Callable[[LossTape], R]) -> R:
        drawing = DrawingFrom(self._key)
        self.tape = tape = LossTape(self.state, self.micro_batch, self.extra, drawing)
        if is_dynamo_compiling():
            results = differentiate(tape)
            drawing.refuse_unseen_draws()
            return results
        try:
            return differentiate(tape)
        except (AttributeError, TypeError) as error:
            for kept in tape.kept[:1]:
                error.add_note(f"The module has set {kept.path!r} in forward. {ADVICE.format(path=kept.path)}")
            raise
        finally:
            tape.close()

    def _forward(self, tape: LossTape) -> tuple[Tensor, list[PyTree], list[Tensor]]:
        """Returns the loss, each loss's aux, and the new leaves of `extra`."""
        results = tape.protection.observing(functools.partial(self.losses, tape))
        values = [_checked_loss(result, self.has_aux) for result in results]
        aux = [result[1] if self.has_aux else () for result in results]
        tape.protection.refuse_writes("loss", list(tape.protection.protected.values()))
        if tape.stale:
            refuse_stale_reads(tape, values + tensors_in(aux) if self.has_aux else values, self.differentiator.code)
        return sum(values[1:], values[0]), aux, self._changed_leaves(tape.extra) if tape.has_new_extra else []

    def _by_autograd(self, tape: LossTape) -> _RawOutcome | None:
        """Returns None if a derivative may be taken of the step itself, which needs a level of `torch.func`."""
        loss, aux, new_extra = self._forward(tape)
        variables = [variable for variable in (*tape.trained, *tape.variables()) if variable.is_leaf]
        if any(variable.grad is not None for variable in variables):
            raise ValueError("The loss calls backward(), but the step does that itself. Only return the loss.")
        outputs = [loss, *new_extra]
        if leaves_behind(outputs + tensors_in(aux) if self.has_aux else outputs, variables):
            self._refuse_untrained_tensors(outputs, variables)
            if held_leaves_behind(outputs, variables) or _has_a_derivative(aux, variables):
                return None
        if loss.requires_grad:
            run = functools.partial(backward, self._scaled(loss), torch.ones_like(loss))
            tape.protection.observing(functools.partial(tape.protection.redirecting, tape.aliases, run))
        grads = [_dense_gradient(variable) for variable in (*tape.trained, *tape.variables())]
        aux = map_tensors(lambda tensor: tensor.detach(), aux) if self.has_aux else aux
        return loss.detach(), aux, *self._split_gradients(tape, grads), [leaf.detach() for leaf in new_extra]

    def _by_torch_func(self, at_new_level: Callable[[Callable[[], _RawOutcome]], _RawOutcome]) -> _RawOutcome:
        loss, aux, dense, used, new_extra = at_new_level(lambda: self._with_a_tape(self._at_a_level))
        outputs = [loss, *new_extra]
        if _may_have_a_graph(outputs):
            self._refuse_untrained_tensors(outputs, [])
        return loss, aux, dense, used, new_extra

    def _at_a_level(self, tape: LossTape) -> _RawOutcome:
        loss, aux, new_extra = self._forward(tape)
        grads = _gradients(self._scaled(loss), [*tape.trained, *tape.variables()])
        return loss, aux, *self._split_gradients(tape, grads), new_extra

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss if self.differentiator.scale is None else loss * self.differentiator.scale

    def _split_gradients(self, tape: LossTape, grads: Sequence[Tensor | None]) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the gradients of the dense parameters, and those of the table variables that the loss has used."""
        dense_grads, table_grads = grads[: len(tape.trained)], tape.completed(grads[len(tape.trained) :])
        self.has_unused_parameters = len(dense_grads) > 0 and all([grad is None for grad in dense_grads])  # noqa: C419
        pairs = zip(dense_grads, tape.trained, strict=True)
        self.is_used = [grad is not None for grad in table_grads]
        used = [grad for grad in table_grads if grad is not None]
        return [torch.zeros_like(leaf) if grad is None else grad for grad, leaf in pairs], used

    def _refuse_untrained_tensors(self, results: list[Tensor], variables: list[Tensor]) -> None:
        state_tensors = [*variables, *tensors_in((self.state, self.extra))]
        refuse_untrained_tensors(self.state.embeddings._key, results, state_tensors, tensors_in(self.batch))

    def _changed_leaves(self, extra: PyTree) -> list[Tensor]:
        pairs = list(zip(pytree.tree_leaves(extra), pytree.tree_leaves(self.extra), strict=True))
        self.is_changed = [new is not old for new, old in pairs]
        return [_checked_extra_leaf(new, old) for new, old in pairs if new is not old]

    def _next_extra(self, new_leaves: list[Tensor]) -> PyTree:
        if not new_leaves:
            return self.extra
        leaves, structure = pytree.tree_flatten(self.extra)
        return pytree.tree_unflatten(_interleaved(new_leaves, self.is_changed, leaves), structure)


@static
def is_sharded(key: str) -> bool:
    return SPECS[key].ranks is not None


def _has_a_graph(state: TrainState) -> bool:
    """Returns whether the tables or the parameters require grad.

    Other tensors of the state need no check here. If the loss depends on one, the graph of the loss shows that.
    """
    return any_requires_grad(*state.embeddings._buffers, *(state.dense._buffers[0] if state.dense else ()))


def _has_a_derivative(aux: PyTree, variables: list[Tensor]) -> bool:
    """Returns whether `aux` depends on a tensor by which the caller may differentiate the step."""
    return not all(isinstance(leaf, torch.nn.Parameter) for leaf in held_leaves_behind(tensors_in(aux), variables))


def _may_have_a_graph(results: list[Tensor]) -> bool:
    if is_dynamo_compiling():  # The tracer cannot look beneath a vmap.
        return _is_under_vmap() or any([result.requires_grad for result in results])  # noqa: C419
    return any(without_transforms(result).requires_grad for result in results)


@static
def _is_under_vmap() -> bool:
    return is_under_vmap()


def _dense_gradient(variable: Tensor) -> Tensor | None:
    grad = variable.grad
    return grad if grad is None or grad.layout == torch.strided else grad.to_dense()


def _interleaved(chosen: list[Tensor], is_chosen: list[bool], others: Sequence[R]) -> list[Tensor | R]:
    """Returns `others`, with the next of `chosen` in place of each item whose flag is set."""
    remaining = iter(chosen)
    return [next(remaining) if flag else other for flag, other in zip(is_chosen, others, strict=True)]


def _by_public_grad(differentiate: Callable[[], _RawOutcome]) -> _RawOutcome:
    """Runs `differentiate` inside `torch.func.grad`.

    The variables are known only once the loss has run, so `grad` only provides the level at which they are made.
    """
    return torch.func.grad(lambda dummy: (dummy, differentiate()), has_aux=True)(torch.zeros((), device="cpu"))[1]


@opaque
def _gradients(loss: Tensor, inputs: list[Tensor]) -> list[Tensor | None]:
    """Returns the gradient for each input, or None for one that the loss does not depend on."""
    if not loss.requires_grad or not inputs:
        return [None] * len(inputs)
    return list(torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True))


def _checked_extra_leaf(new: object, old: object) -> Tensor:
    if not isinstance(old, Tensor):
        raise TypeError(f"A leaf of extra that the loss changes must be a tensor from the start, not {described(old)}.")
    if not isinstance(new, Tensor) or new.shape != old.shape or new.dtype != old.dtype:
        raise ValueError(f"The next extra has {described(new)} where the state's has {described(old)}.")
    return new


def _checked_loss(result: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"With has_aux=True, loss_fn must return (loss, aux), not {described(result)}.")
    loss = result[0] if has_aux else result
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        hint = "Pass has_aux=True to return more." if isinstance(loss, tuple) else "Take its mean or sum."
        raise TypeError(f"loss_fn must return a tensor of one number, not {described(loss)}. {hint}")
    return loss.reshape(()) if loss.dim() else loss
