"""Sorting and selecting int64. On the CPU, NumPy does these several times as fast as torch."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..call.key_index import PADDING


class Distinct(NamedTuple):
    ids: Tensor  # those of one segment after another, and then unused elements
    numbers: Tensor  # for each position, the index of its id in `ids`, or `PADDING`
    counts: Tensor  # for each segment


def ascending(keys: Tensor) -> Tensor:
    """Returns the indices that sort `keys`, with equal ones in any order."""
    return torch.from_numpy(_array(keys).argsort()) if keys.is_cpu else keys.argsort()


def by_table_and_key(tables: Tensor, keys: Tensor, table_count: int) -> Tensor:
    """Returns the indices that sort by table, and within a table by key."""
    order = ascending(keys)
    if not keys.is_cpu:
        return order[tables[order].argsort(stable=True)]
    numbers = _array(tables)[order.numpy()].astype(np.min_scalar_type(table_count))  # short ones are sorted by radix
    return torch.from_numpy(order.numpy()[numbers.argsort(kind="stable")])


def first_of_repeats(tables: Tensor, keys: Tensor) -> Tensor:
    """Returns whether each pair of table and key differs from the one before. Equal pairs must be adjacent."""
    differs = (keys[1:] != keys[:-1]) | (tables[1:] != tables[:-1])
    return torch.nn.functional.pad(differs, (1, 0), value=True)[: len(keys)]


def distinct_ids(segments: Tensor, ids: Tensor, segment_count: int, *, are_keys: bool, keep_repeats: bool) -> Distinct:
    """Finds the distinct ids of each segment. A position whose segment is `segment_count` is left out."""
    # Unlike a key, the number of a row has at most 32 bits, so one sort orders both it and its segment.
    order = by_table_and_key(segments, ids, segment_count) if are_keys else ascending((segments << 32) + ids % 2**32)
    segments, ids = segments[order], ids[order]
    is_first = (first_of_repeats(segments, ids) | keep_repeats).long()
    numbers = is_first.cumsum(0) - 1
    usable_numbers = torch.where(segments < segment_count, numbers, PADDING)
    return Distinct(
        ids=torch.empty_like(ids).index_copy_(0, numbers, ids),
        numbers=torch.empty_like(numbers).index_copy_(0, order, usable_numbers),
        counts=numbers.new_zeros(segment_count + 1).index_add_(0, segments, is_first)[:-1],
    )


def kth_least(values: Tensor, k: int) -> int:
    """Returns the k-th least value, counted from 1."""
    if values.is_cpu:
        return int(np.partition(_array(values), k - 1)[k - 1])
    # On a GPU, `kthvalue` runs as a single block, and `topk` on all multiprocessors.
    return int(values.topk(k, largest=False, sorted=False).values.max())


def _array(tensor: Tensor) -> np.ndarray:
    """Returns a NumPy view. Unlike `Tensor.numpy`, this does not mark the memory as shared for good."""
    return np.from_dlpack(tensor)
