"""Checks an index by which a user picks some examples."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from .arrays import list_or_array_as_tensor
from .errors import described

Selection: TypeAlias = int | slice | Tensor | np.ndarray | Sequence[int]


def selected(selection: object, count: int, device: torch.device) -> int | slice | Tensor:
    """Returns a place from 0, a slice with both ends and no step, or a flat tensor of such places."""
    if isinstance(selection, slice):
        places = range(count)[selection]
        if places.step == 1:
            return slice(places.start, max(places.start, places.stop))
        return torch.tensor(places, dtype=torch.int64, device=device)
    if isinstance(selection, numbers.Integral):
        selection = torch.tensor(int(selection))
    index = list_or_array_as_tensor(list(selection) if isinstance(selection, range) else selection, "The indices")
    if not isinstance(index, Tensor) or index.is_floating_point() or index.is_complex() or index.dim() > 1:
        raise TypeError(f"Examples are picked by a number, a slice, or flat indices or flags, not {described(index)}.")
    if index.dtype == torch.bool:
        if index.shape != (count,):
            raise IndexError(f"There are {count:,} examples, but {index.numel():,} flags to pick them by.")
        return index.nonzero()[:, 0].to(device)
    index = index.long()
    outside = index[(index < -count) | (index >= count)]
    if len(outside):
        raise IndexError(f"There is no example {int(outside[0])} among {count:,}.")
    index = torch.where(index < 0, index + count, index)
    return index.to(device) if index.dim() else int(index)
