"""A rule on large dense parameters, element by element. It reads each gradient in place, and writes new buffers."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from numba import int64
from torch import Tensor

from ..call.rows import RowFormat
from .arguments import claim, words
from .intrinsics import pointer, unpack
from .launch import Body, called_once, kernel, thread_count
from .row_ops import row_ops

_VECTOR = 16  # elements
_LEAST_ELEMENTS = 1 << 14
_ELEMENTS_PER_LOOKUP = 16  # stepping so many costs about as much as looking one id up


class DenseArguments(NamedTuple):
    claimed: int
    threads: int
    leaves: int
    starts: int  # where each leaf starts in the buffers, and where the last one ends
    grads: int  # the address of each leaf's gradient
    uniforms: int
    uniforms_stride: int  # bytes from one leaf's to the next
    old: int  # the address of each buffer
    new: int


def step_leaves(rows: RowFormat) -> Body:
    single = row_ops(rows)
    vector = row_ops(dataclasses.replace(rows, dim=_VECTOR))
    real_bytes = rows.compute_dtype.itemsize

    @called_once
    def body(address: int) -> None:
        own = unpack(address, DenseArguments)
        starts = pointer(own.starts, int64)
        old = single.listed_addresses(own.old)
        new = single.listed_addresses(own.new)
        leaf = 0
        while True:
            low, high = claim(address, own.threads, starts[own.leaves], _LEAST_ELEMENTS)
            if low >= high:
                break
            while low < high:
                while starts[leaf + 1] <= low:
                    leaf += 1
                stop = min(high, starts[leaf + 1])
                grad = pointer(own.grads, int64)[leaf] - starts[leaf] * real_bytes
                uniforms = pointer(own.uniforms + leaf * own.uniforms_stride, single.real)
                whole_vectors = stop - (stop - low) % _VECTOR
                for at in range(low, whole_vectors, _VECTOR):
                    vector.step_elements(old, new, at, uniforms, grad)
                for at in range(whole_vectors, stop):
                    single.step_elements(old, new, at, uniforms, grad)
                low = stop

    return body


def step(
    rows: RowFormat, old: Sequence[Tensor], new: Sequence[Tensor], grads: Sequence[Tensor], uniforms: Tensor
) -> None:
    """All are contiguous, and the gradients together have as many elements as each buffer."""
    starts, starts_address = words([0, *itertools.accumulate(map(Tensor.numel, grads))])
    _grads, grads_address = words(list(map(Tensor.data_ptr, grads)))
    _old, old_address = words(list(map(Tensor.data_ptr, old)))
    _new, new_address = words(list(map(Tensor.data_ptr, new)))
    arguments = DenseArguments(
        claimed=0,
        threads=thread_count(starts[-1] // _ELEMENTS_PER_LOOKUP),
        leaves=len(grads),
        starts=starts_address,
        grads=grads_address,
        uniforms=uniforms.data_ptr(),
        uniforms_stride=uniforms.shape[1] * uniforms.itemsize,
        old=old_address,
        new=new_address,
    )
    _block, address = words(arguments)
    kernel(step_leaves, rows).launcher(arguments.threads)(address)
