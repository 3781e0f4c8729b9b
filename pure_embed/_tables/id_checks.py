"""Checks the types, shapes and devices of ids. Their values are checked by the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels.call.header import MAX_IDS
from pure_embed_kernels.call.layout import FeatureLayout, Pooling
from pure_embed_kernels.torch_private import can_be_equal

from .._base.errors import described, listed

_INTEGERS = (torch.int64, torch.int32)


class Bags(NamedTuple):
    """One feature's ids, whichever form they were given in."""

    values: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    is_jagged: bool  # whether there should be offsets

    def output_shape(self, unpooled: bool) -> tuple[int, ...]:
        """Less the width."""
        if unpooled:
            return tuple(self.values.shape)
        return (self.values.shape[0] if self.offsets is None else self.offsets.shape[0] - 1,)


def check_bags(feature: FeatureLayout, bags: Bags, device: torch.device) -> None:
    name = feature.name
    owner = f"feature {name!r}"
    values = check_tensor(owner, "ids", bags.values, device)
    if not bags.is_jagged:
        if values.dim() not in (1, 2):
            raise ValueError(f"Feature {name!r} has ids of shape {list(values.shape)}, not [bags] or [bags, length].")
        return
    offsets = check_tensor(owner, "offsets", bags.offsets, device)
    if values.dim() != 1 or offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(
            f"Feature {name!r} has jagged values of shape {list(values.shape)} and offsets of shape "
            f"{list(offsets.shape)}, not [ids] and [bags + 1]."
        )
    if bags.weights is None:
        return
    weights = check_tensor(owner, "weights", bags.weights, device)
    if weights.dim() != 1 or not can_be_equal(weights.shape[0], values.shape[0]):
        raise ValueError(f"Feature {name!r} has {values.shape[0]} ids, but weights of shape {list(weights.shape)}.")
    if feature.pooling is Pooling.MAX:
        raise ValueError(f"Feature {name!r} has weights, which max pooling cannot use.")


def check_tensor(owner: str, what: str, tensor: object, device: torch.device | None) -> Tensor:
    is_real = what == "weights"
    if not isinstance(tensor, Tensor) or not (tensor.is_floating_point() if is_real else tensor.dtype in _INTEGERS):
        expected = "a floating-point" if is_real else "an int32 or int64"
        raise TypeError(f"The {what} of {owner} must be {expected} tensor, not {described(tensor)}.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"The {what} of {owner} must be a dense tensor. Pass uneven bags as pe.Jagged.")
    if device is not None and tensor.device != device:
        raise ValueError(f"The {what} of {owner} are on {tensor.device}, but the tables are on {device}.")
    return tensor


def check_columns(names: Sequence[object], ids: object) -> None:
    matrix = check_tensor("Columns", "ids", ids, device=None)
    if matrix.dim() not in (2, 3) or matrix.shape[1] != len(names):
        raise ValueError(
            f"Columns of {listed(names) or 'no features'} need ids of shape [bags, {len(names)}] or "
            f"[bags, {len(names)}, length], not {list(matrix.shape)}."
        )


def check_matrix(names: Sequence[str], matrix: Tensor) -> None:
    check_columns(names, matrix)
    if names:
        check_count(names[0], matrix.numel(), "ids")
        check_count(names[0], matrix.shape[0] * len(names), "bags")


def check_count(feature: str, count: int, what: str) -> None:
    if isinstance(count, int) and count > MAX_IDS:  # in a trace it may be a symbol, which is checked when it runs
        raise ValueError(
            f"Feature {feature!r} and those on tables like its own have {count:,} {what}, "
            f"but a call takes at most {MAX_IDS:,}."
        )
