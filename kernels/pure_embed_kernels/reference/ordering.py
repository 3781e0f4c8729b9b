"""Sorting and selecting int64. On the CPU, NumPy does these several times as fast as torch."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def ascending(keys: Tensor) -> Tensor:
    """The order of `keys`, with equal ones in any order."""
    return torch.from_numpy(_array(keys).argsort()) if keys.is_cpu else keys.argsort()


def by_table_and_key(tables: Tensor, keys: Tensor, table_count: int) -> Tensor:
    order = ascending(keys)
    if not keys.is_cpu:
        return order[tables[order].argsort(stable=True)]
    numbers = _array(tables)[order.numpy()].astype(np.min_scalar_type(table_count))  # short ones are sorted by radix
    return torch.from_numpy(order.numpy()[numbers.argsort(kind="stable")])


def first_of_repeats(tables: Tensor, keys: Tensor) -> Tensor:
    """For pairs in which equal ones lie together, whether each differs from the one before."""
    differs = (keys[1:] != keys[:-1]) | (tables[1:] != tables[:-1])
    return torch.nn.functional.pad(differs, (1, 0), value=True)[: len(keys)]


def kth_least(values: Tensor, k: int) -> int:
    """Counted from 1."""
    if values.is_cpu:
        return int(np.partition(_array(values), k - 1)[k - 1])
    # On a GPU, `kthvalue` runs as a single block, and `topk` on all multiprocessors.
    return int(values.topk(k, largest=False, sorted=False).values.max())


def _array(tensor: Tensor) -> np.ndarray:
    """Unlike `Tensor.numpy`, this does not mark the memory as shared for good."""
    return np.from_dlpack(tensor)
