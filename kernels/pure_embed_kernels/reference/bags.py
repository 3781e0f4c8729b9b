"""Finds the bag of each id from the bags' offsets."""

from __future__ import annotations

import torch
from torch import Tensor


def bag_numbers(offsets: Tensor, length: int) -> Tensor:
    """Returns for each of `length` positions the index of the last offset that is not above it, along the last axis.

    So a position past the last offset gets the number of bags. Bad offsets give wrong numbers, but none above that and
    none below -1. It counts and does not search, because ONNX has no search.
    """
    offsets = offsets.long().clamp(0, length)
    zeros = offsets.new_zeros(*offsets.shape[:-1], length + 1)
    starting_here = zeros.scatter_add(-1, offsets, torch.ones_like(offsets))
    return starting_here.cumsum(-1)[..., :-1] - 1
