"""Cuts a derivative of training off at a state's initial values and at skipped steps, and walks autograd's graph."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels.private_torch.autograd import GRADIENT_OF_A_LEAF
from pure_embed_kernels.private_torch.modes import has_dispatch_mode, is_compiling
from pure_embed_kernels.private_torch.transforms import is_batched, is_tracked, is_transformed, without_transforms

_conditions: contextvars.ContextVar[list[Tensor] | None] = contextvars.ContextVar("conditions", default=None)


def graph_behind(results: Iterable[Tensor], not_behind: Sequence[Tensor] = ()) -> list[Any]:
    """Returns the nodes of autograd's graph that lead to the results, the nearest first."""
    seen = {None, *[tensor.grad_fn for tensor in not_behind]}
    nodes: list[Any] = list({result.grad_fn for result in results} - seen)
    seen.update(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def leaves_behind(results: Sequence[Tensor], not_behind: Sequence[Tensor] = ()) -> list[Tensor]:
    """Returns the tensors that `backward` would give a gradient, if it stopped at those of `not_behind`."""
    leaves = [result for result in results if result.requires_grad and result.is_leaf]
    leaves += [node.variable for node in graph_behind(results, not_behind) if type(node) is GRADIENT_OF_A_LEAF]
    left_out = {id(tensor) for tensor in not_behind}
    return [leaf for leaf in leaves if id(leaf) not in left_out]


def as_initial_value(tensor: Tensor, what: str, advice: str) -> Tensor:
    """Detaches an initial value that comes from a module's parameters, as those always require grad.

    Any other tensor requires grad because someone wants a derivative by it. Detaching would make that derivative wrong,
    so it is refused. The tensors of `torch.func` are returned as they are.
    """
    if is_transformed(tensor):
        return tensor
    if torch.is_grad_enabled() and not all(isinstance(leaf, torch.nn.Parameter) for leaf in leaves_behind([tensor])):
        raise ValueError(f"{what} requires grad, but .backward() would not reach it from the state. {advice}")
    return tensor.detach()


def detached_unless(where: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Detaches the tensors that a step has computed, if `where` is known to be false and so skips the step.

    A skipped step often holds NaN. A cotangent of 0 would come back from it as NaN, so no cotangent may enter it.
    """
    conditions = _conditions.get()
    if conditions is not None and not is_batched(where):
        conditions.append(without_transforms(where))
    if not is_tracked(tensors) or is_batched(where) or has_dispatch_mode() or is_compiling() or where:
        return tensors
    return [tensor.detach() for tensor in tensors]


@contextlib.contextmanager
def collecting_conditions() -> Iterator[list[Tensor]]:
    """Collects the `where` of each update in a list, because compiled code cannot ask whether one was false."""
    conditions: list[Tensor] = []
    token = _conditions.set(conditions)
    try:
        yield conditions
    finally:
        _conditions.reset(token)
