"""Copies the ids of many features end to end, in one launch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numba import int32, int64
from torch import Tensor

from ..memory import CPU, recycled
from .arguments import claim, words
from .intrinsics import pointer, unpack
from .launch import inline, kernel, thread_count

_LEAST_IDS = 8192
_IDS_PER_LOOKUP = 8  # copying so many costs about as much as looking one up


class JoinArguments(NamedTuple):
    """The address of each part follows these."""

    claimed: int
    threads: int
    parts: int
    starts: int  # where each part starts in `out`, and where the last one ends
    sizes: int  # the bytes of each part's elements
    out: int


def copy_parts() -> Any:
    @inline
    def body(address: int) -> None:
        own = unpack(address, JoinArguments)
        sources = pointer(address + 8 * len(own), int64)
        starts = pointer(own.starts, int64)
        sizes = pointer(own.sizes, int64)
        out = pointer(own.out, int64)
        part = 0
        while True:
            low, high = claim(address, own.threads, starts[own.parts], _LEAST_IDS)
            if low >= high:
                break
            while low < high:
                while starts[part + 1] <= low:
                    part += 1
                source = sources[part] - starts[part] * sizes[part]
                stop = min(high, starts[part + 1])
                if sizes[part] == 8:
                    for at in range(low, stop):
                        out[at] = pointer(source, int64)[at]
                else:
                    for at in range(low, stop):
                        out[at] = pointer(source, int32)[at]
                low = stop

    return body


class Join:
    """Joins int32 and int64 tensors with the sizes, strides and dtypes of `like` into a flat int64 one."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        self.starts, starts = words([0, *itertools.accumulate(map(Tensor.numel, like))])
        self.sizes, sizes = words([part.itemsize for part in like])
        self.shape = (self.starts[-1],)
        self.are_contiguous = all(map(Tensor.is_contiguous, like))
        self.kernel = kernel(copy_parts)
        self.parts = len(like), starts, sizes

    def __call__(self, parts: Sequence[Tensor]) -> Tensor:
        out = recycled(self.shape, torch.int64, CPU)
        threads = thread_count(self.shape[0] // _IDS_PER_LOOKUP)
        if not self.are_contiguous:
            parts = list(map(Tensor.contiguous, parts))
        count, starts, sizes = self.parts
        own = JoinArguments(claimed=0, threads=threads, parts=count, starts=starts, sizes=sizes, out=out.data_ptr())
        _block, address = words((*own, *map(Tensor.data_ptr, parts)))
        self.kernel(address, threads)
        return out
