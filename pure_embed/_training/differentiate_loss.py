"""Runs a loss, and takes its gradient by the dense parameters, the rows that it looks up and whole tables."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.modes import has_dispatch_mode, outside_inference_mode
from pure_embed_kernels.private_torch.modules import backward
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
from .untrained_tensors import held_leaves_behind, refuse_strays, warn_of_unused_parameters

# A step's key has 32 bits. This gives it another, far from the `key + 1` and `key + 2` that a loss may use.
_FOR_TORCH = 1 << 40

Losses: TypeAlias = Callable[[LossTape], list[Any]]  # gives what each loss has returned


class Outcome(NamedTuple):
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
    """What stays the same from one call of a loss to the next."""

    def __init__(self, functions: Sequence[Callable[..., Any]], has_aux: bool, scale: float | None) -> None:
        self.code = None if is_dynamo_compiling() else LossCode(functions)
        self.has_aux = has_aux
        self.scale = scale
        self.seeded = SeededIfNeeded()


class Objective:
    """For one batch. Only tensors can leave `torch.func.grad`, so what else is found there stays in this object."""

    has_drawn = False
    tape: LossTape
    has_unused_parameters: bool  # whether the loss has missed them all
    is_used: list[bool]  # for each variable of the tables
    is_changed: list[bool]  # for each leaf of `extra`

    def __init__(
        self, how: Differentiator, losses: Losses, state: TrainState, batch: PyTree, *, micro_batch: int, extra: PyTree
    ) -> None:
        self.how = how
        self.losses = losses
        self.state = state
        self.batch = batch
        self.micro_batch = micro_batch
        self.extra = extra

    def outcome(self) -> Outcome:
        if torch.compiler.is_compiling():
            results = self._by_torch_func(_by_public_grad)
        else:
            results = self.how.seeded(self._eagerly, self._key)
        loss, aux, dense, used, new_extra = results
        if self.has_unused_parameters:
            warn_of_unused_parameters(self.tape.dense._key)
        sparse = self.tape.gradient(_spread(used, self.is_used, [None] * len(self.is_used)))
        counts = self.tape.bag_counts(self.is_used) if is_sharded(self.state.embeddings._key) else []
        del self.tape  # which may have views of the tables
        extra = self._next_extra(new_extra)
        return Outcome(loss, aux, sparse, dense, extra, len(new_extra) > 0, self.has_drawn, self.is_used, counts)

    def _key(self) -> Tensor:
        self.has_drawn = True
        return step_key(self.state.embeddings, self.micro_batch) + _FOR_TORCH

    def _eagerly(self) -> tuple[Any, ...]:
        if torch.is_inference_mode_enabled() or has_dispatch_mode():
            return self._by_torch_func(_by_public_grad)
        if is_plain_eager() and not is_in_forward_mode() and not _has_a_graph(self.state):
            with outside_inference_mode():  # which turns grad mode on
                results = self._with_a_tape(self._by_autograd)
            if results is not None:
                return results
        return self._by_torch_func(at_new_grad_level)

    def _with_a_tape(self, differentiate: Callable[[LossTape], Any]) -> Any:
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
        values = [_checked_loss(result, self.how.has_aux) for result in results]
        aux = [result[1] if self.how.has_aux else () for result in results]
        tape.protection.refuse_writes("loss", list(tape.protection.protected.values()))
        if tape.stale:
            refuse_stale_reads(tape, values + _tensors_in(aux) if self.how.has_aux else values, self.how.code)
        return sum(values[1:], values[0]), aux, self._new_leaves(tape.extra) if tape.has_new_extra else []

    def _by_autograd(self, tape: LossTape) -> tuple[Any, ...] | None:
        """Returns None if a derivative may be taken of the step itself, which needs a level of `torch.func`."""
        loss, aux, new_extra = self._forward(tape)
        variables = [each for each in (*tape.trained, *tape.variables()) if each.is_leaf]
        lasting = [loss, *new_extra]
        if leaves_behind(lasting + _tensors_in(aux) if self.how.has_aux else lasting, variables):
            self._refuse_strays(lasting, variables)
            if held_leaves_behind(lasting, variables) or _has_a_derivative(aux, variables):
                return None
        if loss.requires_grad:
            run = functools.partial(backward, self._scaled(loss), torch.ones_like(loss))
            tape.protection.observing(functools.partial(tape.protection.redirecting, tape.aliases, run))
        grads = [_dense_gradient(each) for each in (*tape.trained, *tape.variables())]
        aux = _detached(aux) if self.how.has_aux else aux
        return loss.detach(), aux, *self._sorted(tape, grads), [leaf.detach() for leaf in new_extra]

    def _by_torch_func(self, at_new_level: Callable[[Callable[[], Any]], Any]) -> tuple[Any, ...]:
        loss, aux, dense, used, new_extra = at_new_level(lambda: self._with_a_tape(self._at_a_level))
        lasting = [loss, *new_extra]
        if _may_have_a_graph(lasting):
            self._refuse_strays(lasting, [])
        return loss, aux, dense, used, new_extra

    def _at_a_level(self, tape: LossTape) -> tuple[Any, ...]:
        loss, aux, new_extra = self._forward(tape)
        grads = _gradients(self._scaled(loss), [*tape.trained, *tape.variables()])
        return loss, aux, *self._sorted(tape, grads), new_extra

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss if self.how.scale is None else loss * self.how.scale

    def _sorted(self, tape: LossTape, grads: Sequence[Tensor | None]) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the gradients of the dense parameters, and those that the variables of the tables have got."""
        of_dense, of_tables = grads[: len(tape.trained)], tape.completed(grads[len(tape.trained) :])
        self.has_unused_parameters = len(of_dense) > 0 and all([grad is None for grad in of_dense])  # noqa: C419
        pairs = zip(of_dense, tape.trained, strict=True)
        self.is_used = [grad is not None for grad in of_tables]
        used = [grad for grad in of_tables if grad is not None]
        return [torch.zeros_like(leaf) if grad is None else grad for grad, leaf in pairs], used

    def _refuse_strays(self, results: list[Tensor], variables: list[Tensor]) -> None:
        of_the_state = [*variables, *_tensors_in((self.state, self.extra))]
        refuse_strays(self.state.embeddings._key, results, of_the_state, _tensors_in(self.batch))

    def _new_leaves(self, extra: PyTree) -> list[Tensor]:
        pairs = list(zip(pytree.tree_leaves(extra), pytree.tree_leaves(self.extra), strict=True))
        self.is_changed = [new is not old for new, old in pairs]
        return [_as_leaf(new, old) for new, old in pairs if new is not old]

    def _next_extra(self, new_leaves: list[Tensor]) -> PyTree:
        if not new_leaves:
            return self.extra
        leaves, structure = pytree.tree_flatten(self.extra)
        return pytree.tree_unflatten(_spread(new_leaves, self.is_changed, leaves), structure)


@static
def is_sharded(key: str) -> bool:
    return SPECS[key].ranks is not None


def _has_a_graph(state: TrainState) -> bool:
    """Any other part of a state that has one shows in the graph of the loss, if that depends on it."""
    return any_requires_grad(*state.embeddings._buffers, *(state.dense._buffers[0] if state.dense else ()))


def _has_a_derivative(aux: PyTree, variables: list[Tensor]) -> bool:
    return not all(isinstance(leaf, torch.nn.Parameter) for leaf in held_leaves_behind(_tensors_in(aux), variables))


def _may_have_a_graph(results: list[Tensor]) -> bool:
    if is_dynamo_compiling():  # whose tracer cannot look beneath a vmap
        return _is_under_vmap() or any([result.requires_grad for result in results])  # noqa: C419
    return any(without_transforms(result).requires_grad for result in results)


@static
def _is_under_vmap() -> bool:
    return is_under_vmap()


def _dense_gradient(variable: Tensor) -> Tensor | None:
    grad = variable.grad
    return grad if grad is None or grad.layout == torch.strided else grad.to_dense()


def _tensors_in(tree: PyTree) -> list[Tensor]:
    found = []
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif not is_dynamo_compiling() and _is_a_record(leaf):
            found += _tensors_in(vars(leaf))
    return found


def _detached(tree: PyTree) -> PyTree:
    def detach(leaf: object) -> object:
        if not _is_a_record(leaf):
            return leaf.detach() if isinstance(leaf, Tensor) else leaf
        record = copy.copy(leaf)
        vars(record).update(_detached(vars(leaf)))
        return record

    return pytree.tree_map(detach, tree)


def _is_a_record(value: object) -> bool:
    """torch takes a dataclass for a leaf."""
    return dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")


def _spread(chosen: list[Tensor], is_chosen: list[bool], others: list[Any]) -> list[Any]:
    rest = iter(chosen)
    return [next(rest) if is_one else other for is_one, other in zip(is_chosen, others, strict=True)]


def _by_public_grad(differentiate: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    """The variables are known only once the loss has run, so `grad` only provides the level at which they are made."""
    return torch.func.grad(lambda nothing: (nothing, differentiate()), has_aux=True)(torch.zeros((), device="cpu"))[1]


@opaque
def _gradients(loss: Tensor, inputs: list[Tensor]) -> list[Tensor | None]:
    """None stands for an input that the loss does not depend on."""
    if not loss.requires_grad or not inputs:
        return [None] * len(inputs)
    return list(torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True))


def _as_leaf(new: object, old: object) -> Tensor:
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
