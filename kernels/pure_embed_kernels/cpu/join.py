"""Copies the ids of many features end to end, in one launch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from numba import int32, int64
from torch import Tensor

from ..memory import CPU, recycled
from .arguments import claim, words
from .intrinsics import pointer
from .launch import inline, kernel, thread_count

_LEAST_IDS = 8192
_IDS_PER_LOOKUP = 8  # copying so many costs about as much as looking one up


def copy_parts() -> Any:
    @inline
    def body(address: int) -> None:
        own = pointer(address, int64)
        threads, parts, starts, sizes = own[1], own[2], pointer(own[3], int64), pointer(own[4], int64)
        out, part = pointer(own[5], int64), 0
        while True:
            low, high = claim(address, threads, starts[parts], _LEAST_IDS)
            if low >= high:
                break
            while low < high:
                while starts[part + 1] <= low:
                    part += 1
                source, stop = own[6 + part] - starts[part] * sizes[part], min(high, starts[part + 1])
                if sizes[part] == 8:
                    for at in range(low, stop):
                        out[at] = pointer(source, int64)[at]
                else:
                    for at in range(low, stop):
                        out[at] = pointer(source, int32)[at]
                low = stop

    return body


class Join:
    """Joins int32 and int64 tensors with the sizes and dtypes of `like` into a flat int64 one."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        self.starts, starts = words([0, *itertools.accumulate(map(Tensor.numel, like))])
        self.sizes, sizes = words([part.itemsize for part in like])
        self.fields, self.shape, self.kernel = (len(like), starts, sizes), (self.starts[-1],), kernel(copy_parts)

    def __call__(self, parts: Sequence[Tensor]) -> Tensor:
        out, threads = recycled(self.shape, torch.int64, CPU), thread_count(self.shape[0] // _IDS_PER_LOOKUP)
        parts = list(map(Tensor.contiguous, parts))
        _block, address = words((0, threads, *self.fields, out.data_ptr(), *map(Tensor.data_ptr, parts)))
        self.kernel(address, threads)
        return out
