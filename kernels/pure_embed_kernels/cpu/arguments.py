"""How kernels get their arguments and share out their work.

One block of int64 holds the status words, a `Call`, the arguments that only one kernel takes, and then the buffers.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from numba import int64
from torch import Tensor

from ..call.operands import Operands, member_stride
from ..memory import CPU
from ..reference.locate import raise_faults
from .intrinsics import atomic_add, pointer, unpack
from .launch import Kernel, inline

# The status words, which threads change atomically.
CLAIMED, FAILED, DISTINCT, HOT, PHASES, _STATUS_WORDS = range(6)
_ZEROS = (0,) * (_STATUS_WORDS + 1)
_NO_STRIDES = (0,) * 4


class Call(NamedTuple):
    """What every kernel is told. Tensors are addresses, and strides are bytes from one member to the next."""

    status: int
    threads: int
    members: int
    features: int
    descriptors: int
    bags: int  # output rows, over all features
    hyper: int
    hyper_count: int
    ids: int
    length: int
    weights: int
    weights_length: int
    counters: int
    hyper_stride: int
    ids_stride: int
    weights_stride: int
    counters_stride: int


_OWN_AT = 8 * (_STATUS_WORDS + len(Call._fields))


def words(numbers: Sequence[int]) -> tuple[array[int], int]:
    """`numbers` as int64 in memory, and their address."""
    block = array("q", numbers)
    return block, block.buffer_info()[0]


def stride_of(tensor: Tensor, members: tuple[int, ...]) -> int:
    return member_stride(tensor, members) * tensor.itemsize


class Arguments:
    """The fields of a `Call`, with the tensors that they point to."""

    def __init__(self, call: Operands, members: tuple[int, ...], bags: int) -> None:
        # The buffers are left out: holding them would keep the caller from taking them over.
        self.group, (hyper, ids, weights, counters) = group, self.tensors = call.group, call[2:]
        self.members, self.count, self.length = members, math.prod(members), ids.shape[-1]
        # fmt: off
        self.fields = (
            self.count, len(group.features), group.descriptors(CPU).data_ptr(), bags,
            hyper.data_ptr(), group.hyper_count, ids.data_ptr(), self.length,
            weights.data_ptr(), weights.shape[-1], counters.data_ptr(),
            *([stride_of(each, members) for each in self.tensors] if members else _NO_STRIDES),
        )
        # fmt: on

    def run(self, kernel: Kernel, threads: int, own: Sequence[int], buffers: Sequence[Tensor] = ()) -> array[int]:
        """Returns the status words. `buffers` are `by_member`."""
        strides = [stride_of(each, self.members) for each in buffers] if self.members else [0] * len(buffers)
        block = array("q", (*_ZEROS, threads, *self.fields, *own, *map(Tensor.data_ptr, buffers), *strides))
        block[_STATUS_WORDS] = address = block.buffer_info()[0]
        kernel(address, threads)
        if block[FAILED]:
            self._refuse()
        return block

    def _refuse(self) -> NoReturn:
        raise_faults(self.group, self.tensors[1].view(-1, self.length))
        names = ", ".join(repr(feature.name) for feature in self.group.features)
        raise ValueError(f"The packed ids of {names} do not fit this call: their leaves changed after `pack`.")


@inline
def call_at(address: int) -> Any:
    return unpack(address + 8 * _STATUS_WORDS, Call)


@inline
def own_at(address: int) -> int:
    return address + _OWN_AT


@inline
def buffers_after(call: Any, own: Any) -> int:
    """Where the buffers' addresses lie, followed by their strides."""
    return own_at(call.status) + 8 * len(own)


@inline
def fail(call: Any) -> None:
    pointer(call.status, int64)[FAILED] = 1


@inline
def claim(counter: int, claimants: int, total: int, least: int) -> tuple[int, int]:
    """This thread's next range of `total` units of work, which is empty once none is left.

    Early ranges are long, which keeps a table in one core's cache. Late ones are short, so threads end together.
    """
    size = total if claimants == 1 else max(least, (total - atomic_add(counter, 0)) // (2 * claimants))
    low = atomic_add(counter, size)
    return low, min(low + size, total)
