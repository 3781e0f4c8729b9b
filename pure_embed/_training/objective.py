"""Runs a loss, and takes its gradient by the dense parameters, the rows that it looks up and whole tables."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.torch_private import (
    at_new_grad_level,
    is_plain_eager,
    pytree,
    without_transforms,
)

from .._base.errors import described
from .._base.marks import opaque
from .._base.tree import PyTree
from .._dense.spec import DENSE_SPECS
from .._dense.state import Differentiated, assembled, trained_and_fixed
from .._random.redirect import DrawingFrom
from .._random.seeding import SeededIfNeeded
from .._tables.gradient import Gradient
from .._tables.spec import SPECS
from .._tables.tape import Tape, variables
from .state import TrainState, step_key

# A step's key has 32 bits. This gives it another, far from the `key + 1` and `key + 2` that a loss may use.
_FOR_TORCH = 1 << 40


@dataclass(frozen=True)
class WithExtra:
    result: Any
    extra: PyTree


def with_extra(result: object, extra: PyTree) -> WithExtra:
    """What a loss returns in order to change the state's `extra`.

    Args:
        result: What the loss would return otherwise.
        extra: The next state's. It has the structure, shapes and dtypes of the one that the loss was given.

    Returns:
        A value that only `make_step` and `value_and_grad` read.

    Example:
        >>> def loss_fn(params, rows, inputs, extra):
        ...     return pe.with_extra(rows["f"].sum() / extra, 0.5 * extra)
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd())
        >>> state = pe.TrainState(emb, extra=torch.tensor(8.0))
        >>> pe.make_step(loss_fn)(state, pe.Batch({"f": torch.tensor([1])}))[0].extra
        tensor(4.)
    """
    return WithExtra(result, extra)


class LossTape(Tape):
    """Also has the rest of what a loss reads."""

    def __init__(self, state: TrainState, micro_batch: int, extra: PyTree) -> None:
        super().__init__(state.embeddings)
        self.given = state
        self.micro_batch = micro_batch
        self.extra = extra  # the latest, which each loss and each call of a split module may replace
        self.handed_extra = extra  # the one in the state that a loss has got
        self.trained: list[Tensor] = []
        self.params = None
        if state.dense is not None:
            trained, fixed = trained_and_fixed(state.dense)
            self.trained = variables(trained)
            self.params = assembled(state.dense, self.trained, fixed)

    def train_state(self) -> TrainState:
        """Returns the state as a loss gets it."""
        self.handed_extra = self.extra
        dense = self.given.dense
        if dense is not None:
            dense = Differentiated(dense._spec, dense._buffers, dense._hyper, dense._step, self.params)
        return self.given.replace(embeddings=self.state(self.micro_batch), dense=dense, extra=self.extra)

    def result_of(self, returned: object) -> object:
        """Takes what one loss has returned."""
        if not isinstance(returned, WithExtra):
            return returned
        self.extra = _like(self.given.extra, returned.extra)
        return returned.result


Losses: TypeAlias = Callable[[LossTape], list[Any]]  # gives what each loss has returned


class Outcome(NamedTuple):
    loss: Tensor
    aux: list[PyTree]  # for each loss
    sparse: Gradient
    dense: list[Tensor]  # for each parameter that trains
    extra: PyTree
    has_drawn: bool  # whether the loss drew any random numbers


class Objective:
    """For one batch."""

    has_drawn = False
    tape: LossTape
    is_used: list[bool]  # for each variable of the tape
    is_changed: list[bool]  # for each leaf of `extra`

    def __init__(
        self, losses: Losses, state: TrainState, *, micro_batch: int, extra: PyTree, has_aux: bool, scale: float | None
    ) -> None:
        self.losses = losses
        self.state = state
        self.micro_batch = micro_batch
        self.extra = extra
        self.has_aux = has_aux
        self.scale = scale

    def outcome(self, seeded: SeededIfNeeded) -> Outcome:
        if torch.compiler.is_compiling():
            results = _by_torch_func(self._differentiate)
        else:
            is_plain = is_plain_eager() and not torch.is_inference_mode_enabled()
            run = at_new_grad_level if is_plain else _by_torch_func
            results = seeded(functools.partial(run, self._differentiate), self._key)
        loss, aux, dense, used, new_extra = results
        if loss.requires_grad:
            _refuse_stray_parameters(self.state.embeddings._key, loss, _tensors_in(self.state))
        sparse = self.tape.gradient(_spread(used, self.is_used, [None] * len(self.is_used)))
        del self.tape  # which may have views of the tables
        return Outcome(loss, aux, sparse, dense, self._next_extra(new_extra), self.has_drawn)

    def _key(self) -> Tensor:
        self.has_drawn = True
        return step_key(self.state.embeddings, self.micro_batch) + _FOR_TORCH

    def _differentiate(self) -> tuple[Any, ...]:
        """Only tensors can leave `torch.func.grad`, so what else is found here stays in this object."""
        self.tape = tape = LossTape(self.state, self.micro_batch, self.extra)
        with DrawingFrom(self._key):
            results = self.losses(tape)
        values = [_checked_loss(result, self.has_aux) for result in results]
        loss = sum(values[1:], values[0])
        grads = _gradients(loss if self.scale is None else loss * self.scale, [*tape.trained, *tape.variables()])
        of_dense, of_tables = grads[: len(tape.trained)], tape.completed(grads[len(tape.trained) :])
        if self.state.dense is not None and of_dense and all([grad is None for grad in of_dense]):  # noqa: C419
            _explain_unused_params(self.state.dense._key, loss, tape.trained)
        dense = [
            torch.zeros_like(leaf) if grad is None else grad for grad, leaf in zip(of_dense, tape.trained, strict=True)
        ]
        self.is_used = [grad is not None for grad in of_tables]
        aux = [result[1] if self.has_aux else () for result in results]
        return loss, aux, dense, [grad for grad in of_tables if grad is not None], self._new_leaves(tape.extra)

    def _new_leaves(self, extra: PyTree) -> list[Tensor]:
        if extra is self.extra:
            return []
        pairs = list(zip(pytree.tree_leaves(extra), pytree.tree_leaves(self.extra), strict=True))
        self.is_changed = [new is not old for new, old in pairs]
        return [_as_leaf(new, old) for new, old in pairs if new is not old]

    def _next_extra(self, new_leaves: list[Tensor]) -> PyTree:
        if not new_leaves:
            return self.extra
        leaves, structure = pytree.tree_flatten(self.extra)
        return pytree.tree_unflatten(_spread(new_leaves, self.is_changed, leaves), structure)


def _tensors_in(state: TrainState) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(state) if isinstance(leaf, Tensor)]


def _spread(chosen: list[Tensor], is_chosen: list[bool], others: list[Any]) -> list[Any]:
    rest = iter(chosen)
    return [next(rest) if is_one else other for is_one, other in zip(is_chosen, others, strict=True)]


def _by_torch_func(differentiate: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    """The variables are known only once the loss has run, so `grad` only provides the level at which they are made."""
    return torch.func.grad(lambda nothing: (nothing, differentiate()), has_aux=True)(torch.zeros((), device="cpu"))[1]


@opaque
def _gradients(loss: Tensor, inputs: list[Tensor]) -> list[Tensor | None]:
    """None stands for an input that the loss does not depend on."""
    if not loss.requires_grad or not inputs:
        return [None] * len(inputs)
    return list(torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True))


def _like(old: PyTree, new: PyTree) -> PyTree:
    if old is None:
        raise ValueError(
            "The loss returned a next extra, but the state has none. Start with TrainState(..., extra=...)."
        )
    structure = pytree.tree_structure(old)
    try:
        return pytree.tree_unflatten(structure.flatten_up_to(new), structure)
    except ValueError as error:
        raise ValueError(f"The next extra must have the structure of the state's. {error}") from None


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
    if not isinstance(loss, Tensor) or loss.dim():
        hint = "Pass has_aux=True to return more." if isinstance(loss, tuple) else "Take its mean or sum."
        raise TypeError(f"loss_fn must return a tensor of one number, not {described(loss)}. {hint}")
    return loss


@opaque
def _explain_unused_params(key: str, loss: Tensor, trained: Sequence[Tensor]) -> None:
    message = (
        f"The loss does not depend on any dense parameter, such as {DENSE_SPECS[key].leaves[0].path}, so none will "
        "train. Call a module as torch.func.functional_call(module, params, inputs), and not as module(inputs)."
    )
    shapes = [leaf.shape for leaf in trained]
    outside = _leaves_behind(without_transforms(loss))
    if any(isinstance(leaf, torch.nn.Parameter) and leaf.shape in shapes for leaf in outside):
        raise ValueError(message)
    warnings.warn(message, stacklevel=1)  # from this one line, so that Python shows it once


def _leaves_behind(loss: Tensor, not_behind: Sequence[Tensor] = ()) -> Iterator[Tensor]:
    """Goes back through the autograd graph, the nearest first."""
    if loss.is_leaf:
        yield loss
    nodes: list[Any] = [loss.grad_fn]
    seen = {None, *nodes, *(tensor.grad_fn for tensor in not_behind)}
    left_out = set(map(id, not_behind))
    for node in filter(None, nodes):
        if hasattr(node, "variable") and id(node.variable) not in left_out:
            yield node.variable
        nodes += [earlier for earlier, _ in node.next_functions if earlier not in seen]
        seen.update(earlier for earlier, _ in node.next_functions)


@opaque
def _refuse_stray_parameters(key: str, loss: Tensor, given: Sequence[Tensor]) -> None:
    """Takes a loss that autograd follows beyond the step, as it does if the loss reads a module's own weights.

    A derivative by a parameter of another shape, or through the state itself, may well be meant.
    """
    shapes = {tuple(leaf.shape) for leaf in _leaves_behind(loss, given) if isinstance(leaf, torch.nn.Parameter)}
    for name, table in SPECS[key].tables.items():
        if (table.rows, table.dim) in shapes:
            raise ValueError(
                f"The loss reads an nn.Parameter that has the shape of table {name!r}, such as the weight of a "
                "module's own nn.Embedding or of a head that is tied to it. A step would train neither. Use the rows "
                f"that the loss is given, and for a tied head pass make_step(..., tied=[{name!r}]). Or see "
                "pe.convert.split."
            )
