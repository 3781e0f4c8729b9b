"""DLRM: a bottom MLP on the numbers, a table for each category, dot products of all pairs, and a top MLP."""

from __future__ import annotations

import itertools
import math
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

Scaling: TypeAlias = dict[str, Tensor] | None  # None leaves the numbers as they are

DIM, BOTTOM, TOP = 16, (64,), (64,)
_MAX_DEVIATIONS = 6


def new_params(numbers: int, categories: int, click_rate: float) -> dict[str, Tensor]:
    pairs = (categories + 1) * categories // 2
    rng = torch.Generator().manual_seed(0)
    params = {}
    for name, sizes in (("bottom", (numbers, *BOTTOM, DIM)), ("top", (DIM + pairs, *TOP, 1))):
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            params[f"{name}{layer}.weight"] = torch.randn(outputs, inputs, generator=rng) * math.sqrt(2 / inputs)
            params[f"{name}{layer}.bias"] = torch.zeros(outputs)
    # Starting from the base rate lets even a short log do better than that.
    params[f"top{len(TOP)}.weight"].zero_()
    params[f"top{len(TOP)}.bias"].fill_(math.log(click_rate / (1 - click_rate)))
    return params


def new_scaling(numbers: Tensor) -> Scaling:
    """Returns each column's mean and deviation. A short log cannot learn from a column like age unless it is scaled."""
    deviation, mean = torch.std_mean(numbers, 0)
    varies = deviation > 0
    return {"mean": torch.where(varies, mean, 0), "deviation": torch.where(varies, deviation, 1)}


def _mlp(params: dict[str, Tensor], name: str, hidden: int, x: Tensor) -> Tensor:
    for layer in range(hidden + 1):
        x = F.linear(x.relu() if layer else x, params[f"{name}{layer}.weight"], params[f"{name}{layer}.bias"])
    return x


def logits(params: dict[str, Tensor], rows: Tensor, numbers: Tensor, scaling: Scaling = None) -> Tensor:
    """Returns the logits for the joined rows, `[batch, categories * DIM]`, and the numbers, `[batch, numbers]`."""
    if scaling is not None:
        # A column that hardly varied in the first rows may do so later.
        numbers = ((numbers - scaling["mean"]) / scaling["deviation"]).clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
    bottom = _mlp(params, "bottom", len(BOTTOM), numbers)
    vectors = torch.cat([bottom, rows], 1).unflatten(1, (-1, DIM))
    products = vectors @ vectors.transpose(1, 2)
    pairs = [products[:, i, :i] for i in range(1, vectors.shape[1])]
    return _mlp(params, "top", len(TOP), torch.cat([bottom, *pairs], 1)).squeeze(-1)


def loss_fn(params: dict[str, Tensor], rows: Tensor, inputs: tuple[Tensor, Tensor], extra: Scaling = None) -> Tensor:
    numbers, clicks = inputs
    return F.binary_cross_entropy_with_logits(logits(params, rows, numbers, extra), clicks)
