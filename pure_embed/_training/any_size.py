"""Keeps a compiled sweep from being compiled again for each size of batch and of population.

torch's vmap rules for `gather` and `diagonal`, and so for `cross_entropy`, fix those sizes in the graph. Its rule for
indexing does not, so in a loss these functions are written with that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.torch_private import is_under_vmap

from .._base.marks import static
from .._random.redirect import DrawingFrom


class LossMode(DrawingFrom):
    """What a loss runs in."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if is_dynamo_compiling() and _is_replaced(name):
            result = _BY_INDEXING[name](*args, **(kwargs or {}))
            if result is not None:
                return result
        return super().__torch_function__(func, types, args, kwargs)


@static
def _is_replaced(name: str) -> bool:
    return name in _BY_INDEXING and is_under_vmap()


# Each has the arguments of torch's function, and returns None for those that it leaves to torch.
def _gather(input: Tensor, dim: int, index: Tensor, **others: Any) -> Tensor | None:
    axes = index.dim()
    if others or not axes or axes != input.dim():
        return None
    places = [
        torch.arange(size, device=index.device).view(-1, *[1] * (axes - 1 - axis))
        for axis, size in enumerate(index.shape)
    ]
    places[dim] = torch.where(index < 0, input.shape[dim], index)  # indexing would count these from the end
    return input[tuple(places)]


def _diagonal(input: Tensor, *args: int, **options: int) -> Tensor | None:
    if input.dim() != 2 or args or options:
        return None
    places = torch.arange(torch.sym_min(input.shape[0], input.shape[1]), device=input.device)
    return input[places, places]


def _nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    is_plain = weight is None and size_average is None and reduce is None and reduction in ("mean", "sum", "none")
    if not is_plain or target.dtype != torch.int64 or input.dim() < 2 or target.shape != input[:, 0].shape:
        return None
    counts = target != ignore_index
    chosen = _gather(input, 1, torch.where(counts, target, 0).unsqueeze(1))
    assert chosen is not None
    likelihood = chosen.squeeze(1)
    if label_smoothing:
        likelihood = (1 - label_smoothing) * likelihood + label_smoothing * input.mean(1)
    losses = torch.where(counts, -likelihood, 0)
    if reduction == "none":
        return losses
    return losses.sum() / counts.sum() if reduction == "mean" else losses.sum()


def _cross_entropy(input: Tensor, *args: Any, **options: Any) -> Tensor | None:
    return _nll_loss(input.log_softmax(1), *args, **options) if input.dim() >= 2 else None


_BY_INDEXING: dict[str, Callable[..., Tensor | None]] = {
    "gather": _gather,
    "diagonal": _diagonal,
    "diag": _diagonal,
    "nll_loss": _nll_loss,
    "cross_entropy": _cross_entropy,
}
