"""Differentiates an objective with respect to the dense parameters, the activations and any tied tables."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels.torch_private import flat_grad, is_plain_eager

from .objective import Activations, Objective, Outcome


class Variables(NamedTuple):
    """What an objective is differentiated by, or the gradients of that."""

    trained: list[Tensor]
    activations: Activations
    tables: dict[str, Tensor]


def differentiated(objective: Objective, variables: Variables) -> tuple[Variables, Outcome]:
    if torch.compiler.is_compiling() or not is_plain_eager() or torch.is_inference_mode_enabled():
        grads, outcome = torch.func.grad(objective.evaluate, argnums=(0, 1, 2), has_aux=True)(*variables)
        return Variables(*grads), outcome
    trained, activations, tables = variables
    flat = [*trained, *([activations] if isinstance(activations, Tensor) else activations.values()), *tables.values()]

    def evaluate(leaves: list[Tensor]) -> tuple[Tensor, tuple[Any, ...]]:
        loss, outcome = objective.evaluate(*_like(variables, leaves))
        return loss, tuple(outcome)

    flat_grads, fields = flat_grad(evaluate, flat)
    return _like(variables, flat_grads), Outcome(*fields)


def _like(variables: Variables, leaves: list[Tensor]) -> Variables:
    rest = iter(leaves)
    trained = list(itertools.islice(rest, len(variables.trained)))
    names = variables.activations
    activations = next(rest) if isinstance(names, Tensor) else dict(zip(names, rest, strict=False))
    return Variables(trained, activations, dict(zip(variables.tables, rest, strict=True)))
