"""The user's losses as one function, and its gradients by the dense parameters, the activations and tied tables."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.torch_private import flat_grad, is_plain_eager, pytree, without_transforms

from .._base.errors import described
from .._base.marks import opaque
from .._base.tree import PyTree
from .._dense.spec import DENSE_SPECS
from .._dense.state import Dense, assembled
from .._random.redirect import DrawingFrom
from .._random.seeding import SeededIfNeeded
from .._tables.spec import SPECS

Activations: TypeAlias = dict[str, Tensor] | Tensor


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
        A value that only `make_step` reads.

    Example:
        >>> def loss_fn(params, rows, inputs, extra):
        ...     return pe.with_extra(rows["f"].sum() / extra, 0.5 * extra)
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd())
        >>> state = pe.TrainState(emb, extra=torch.tensor(8.0))
        >>> pe.make_step(loss_fn)(state, pe.Batch({"f": torch.tensor([1])}))[0].extra
        tensor(4.)
    """
    return WithExtra(result, extra)


class Outcome(NamedTuple):
    loss: Tensor
    aux: PyTree
    extra: list[Tensor]  # the leaves of the next one that are new


class Objective:
    """For one batch."""

    has_drawn = False

    def __init__(
        self,
        losses: Sequence[Callable[..., Any]],
        *,
        has_aux: bool,
        scale: float | None,
        inputs: object,
        keywords: Mapping[str, object],
        dense: Dense | None,
        fixed: Sequence[Tensor],
        extra: PyTree,
        key: Callable[[], Tensor],
    ) -> None:
        self.losses = losses
        self.has_aux = has_aux
        self.scale = scale
        self.inputs = inputs
        self.keywords = keywords
        self.dense = dense
        self.fixed = fixed
        self.extra = extra
        self.key = key
        self.changed: list[bool] = []  # for each leaf of `extra`, once the losses have run

    def stream_key(self) -> Tensor:
        self.has_drawn = True
        return self.key()

    def evaluate(
        self, trained: list[Tensor], activations: Activations, tables: dict[str, Tensor]
    ) -> tuple[Tensor, Outcome]:
        params = None if self.dense is None else assembled(self.dense, trained, self.fixed)
        keywords = {**self.keywords, "tables": tables} if tables else {**self.keywords}
        extra = self.extra
        results = []
        with DrawingFrom(self.stream_key):
            for loss_fn in self.losses:
                if extra is not None:
                    keywords["extra"] = extra
                result = loss_fn(params, activations, self.inputs, **keywords)
                if isinstance(result, WithExtra):
                    result, extra = result.result, _like(self.extra, result.extra)
                results.append(result)
        values = [_checked_loss(result, self.has_aux) for result in results]
        loss = sum(values[1:], values[0])
        if self.dense is not None and trained:
            _check_use_of_params(self.dense._key, loss, trained)
        aux = [result[1] if self.has_aux else () for result in results]
        return loss if self.scale is None else loss * self.scale, Outcome(loss, aux, self._new_leaves(extra))

    def _new_leaves(self, extra: PyTree) -> list[Tensor]:
        """Only tensors can leave `torch.func.grad`."""
        if self.extra is None:
            return []
        pairs = list(zip(pytree.tree_leaves(extra), pytree.tree_leaves(self.extra), strict=True))
        self.changed = [new is not old for new, old in pairs]
        return [_as_leaf(new, old) for new, old in pairs if new is not old]

    def next_extra(self, outcome: Outcome) -> PyTree:
        if not outcome.extra:
            return self.extra
        leaves, structure = pytree.tree_flatten(self.extra)
        new = iter(outcome.extra)
        merged = [next(new).detach() if changed else old for old, changed in zip(leaves, self.changed, strict=True)]
        return pytree.tree_unflatten(merged, structure)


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
def _check_use_of_params(key: str, loss: Tensor, trained: Sequence[Tensor]) -> None:
    # Parameters mostly lie near the end of the graph, so this is soon over.
    if not set(map(id, trained)).isdisjoint(map(id, _leaves_behind(loss))):
        return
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


class Variables(NamedTuple):
    """What an objective is differentiated by, or the gradients of that."""

    trained: list[Tensor]
    activations: Activations
    tables: dict[str, Tensor]


def differentiated(objective: Objective, variables: Variables, seeded: SeededIfNeeded) -> tuple[Variables, Outcome]:
    if torch.compiler.is_compiling():
        return _by_torch_func(objective, variables)
    run = _by_flat_grad if is_plain_eager() and not torch.is_inference_mode_enabled() else _by_torch_func
    return seeded(functools.partial(run, objective, variables), objective.stream_key)


def _by_torch_func(objective: Objective, variables: Variables) -> tuple[Variables, Outcome]:
    grads, outcome = torch.func.grad(objective.evaluate, argnums=(0, 1, 2), has_aux=True)(*variables)
    return Variables(*grads), outcome


def _by_flat_grad(objective: Objective, variables: Variables) -> tuple[Variables, Outcome]:
    trained, activations, tables = variables
    flat = [*trained, *([activations] if isinstance(activations, Tensor) else activations.values()), *tables.values()]

    def evaluate(leaves: list[Tensor]) -> tuple[Tensor, tuple[Any, ...]]:
        loss, outcome = objective.evaluate(*_unflattened(variables, leaves))
        return loss, tuple(outcome)

    flat_grads, fields = flat_grad(evaluate, flat)
    return _unflattened(variables, flat_grads), Outcome(*fields)


def _unflattened(variables: Variables, leaves: list[Tensor]) -> Variables:
    rest = iter(leaves)
    trained = list(itertools.islice(rest, len(variables.trained)))
    names = variables.activations
    activations = next(rest) if isinstance(names, Tensor) else dict(zip(names, rest, strict=False))
    return Variables(trained, activations, dict(zip(variables.tables, rest, strict=True)))


def refuse_stray_parameters(key: str, loss: Tensor, variables: Variables) -> None:
    """Takes a loss that autograd follows beyond the step, as it does if the loss reads a module's own weights."""
    activations = variables.activations
    rows = [activations] if isinstance(activations, Tensor) else list(activations.values())
    _refuse_stray_parameters(key, loss, [*variables.trained, *rows, *variables.tables.values()])


@opaque
def _refuse_stray_parameters(key: str, loss: Tensor, given: Sequence[Tensor]) -> None:
    """A derivative by a parameter of another shape, or through the step's own variables, may well be meant."""
    shapes = {tuple(leaf.shape) for leaf in _leaves_behind(loss, given) if isinstance(leaf, torch.nn.Parameter)}
    for name, table in SPECS[key].tables.items():
        if (table.rows, table.dim) in shapes:
            raise ValueError(
                f"The loss reads an nn.Parameter that has the shape of table {name!r}, such as the weight of a "
                "module's own nn.Embedding or of a head that is tied to it. A step would train neither. Use the rows "
                f"that the loss is given, and for a tied head pass make_step(..., tied=[{name!r}])."
            )
