"""How kernels get their arguments and read packed ids."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from numba import int64
from torch import Tensor

from .. import layout as L
from ..memory import CPU
from ..operands import Operands, member_stride
from ..reference.locate import raise_faults
from .intrinsics import pointer, unpack
from .launch import inline

# Words of the status block, which threads change atomically.
TICKET, FAILED, DISTINCT, HOT, SPLIT, LOGGED, STATUS_WORDS = range(7)


_NO_STRIDES = [0] * 4


class Call(NamedTuple):
    """What every kernel is told. Tensors are addresses, and strides are bytes from one member to the next."""

    status: int
    own: int  # the address of the arguments that only some kernels take
    members: int
    features: int
    descriptors: int
    bags: int  # output rows, over all features
    buffers: int  # pairs of an address and a stride
    hyper: int
    hyper_stride: int
    hyper_count: int
    ids: int
    ids_stride: int
    length: int
    weights: int
    weights_stride: int
    weights_length: int
    counters: int
    counters_stride: int


class Feature(NamedTuple):
    """One feature of one member. Positions count from the start of the packed ids."""

    ids: int
    start: int
    end: int
    first_bag: int
    bags: int
    offsets: int  # 0 unless the bags are jagged
    bag_length: int
    weights: int  # the address that position 0 would have, or 0
    first_row: int
    rows: int
    padded: int
    padding_id: int
    pooling: int
    table: int
    skips: int
    counter: int


def words(numbers: Sequence[int]) -> tuple[array[int], int]:
    """`numbers` as int64 in memory, and their address."""
    block = array("q", numbers)
    return block, block.buffer_info()[0]


def strided(tensor: Tensor, members: tuple[int, ...]) -> tuple[int, int]:
    return tensor.data_ptr(), member_stride(tensor, members) * tensor.itemsize if members else 0


class Arguments:
    """A `Call` in memory, with all that it points to."""

    def __init__(self, call: Operands, members: tuple[int, ...], bags: int) -> None:
        group, _, hyper, ids, weights, counters = self.call = call
        self.members = members
        self.status, status = words([0] * STATUS_WORDS)
        strides = [strided(each, members)[1] for each in call[2:]] if members else _NO_STRIDES
        # fmt: off
        self.block, self.address = words((
            status, 0, math.prod(members), len(group.features), group.descriptors(CPU).data_ptr(), bags, 0,
            hyper.data_ptr(), strides[0], group.hyper_count,
            ids.data_ptr(), strides[1], ids.shape[-1],
            weights.data_ptr(), strides[2], weights.shape[-1],
            counters.data_ptr(), strides[3],
        ))
        # fmt: on

    def run(self, kernel: Any, threads: int, own: Sequence[int], buffers: Sequence[Tensor] = ()) -> None:
        pairs = [word for each in buffers for word in strided(each, self.members)]
        self.own, address = words((*own, *pairs))
        self.block[_OWN], self.block[_BUFFERS], self.status[TICKET] = address, address + 8 * len(own), 0
        kernel(self.address, threads)
        if self.status[FAILED]:
            self._fail()

    def _fail(self) -> NoReturn:
        group, ids = self.call.group, self.call.ids
        raise_faults(group, ids.view(-1, ids.shape[-1]))
        names = ", ".join(repr(feature.name) for feature in group.features)
        raise ValueError(f"The packed ids of {names} do not fit this call: their leaves changed after `pack`.")


_OWN, _BUFFERS = Call._fields.index("own"), Call._fields.index("buffers")


@inline
def arguments(address: int) -> Any:
    return unpack(address, Call)


@inline
def header(call: Any, member: int, feature: int, column: int) -> int:
    return pointer(call.ids + member * call.ids_stride, int64)[feature * L.HEADER_WIDTH + column]


@inline
def described(call: Any, feature: int, column: int) -> int:
    return pointer(call.descriptors, int64)[feature * L.DESCRIPTOR_WIDTH + column]


@inline
def headers_fit(call: Any) -> bool:
    """Whether every part that the headers name lies within its tensor. Users can change any leaf."""
    for member in range(call.members if call.ids_stride else 1):
        fits = header(call, member, 0, L.OUTPUTS) == 0 and header(call, member, call.features, L.OUTPUTS) == call.bags
        for column in range(L.HEADER_WIDTH):
            limit = call.weights_length if column == L.WEIGHTS else call.bags if column == L.OUTPUTS else call.length
            previous = 0
            for feature in range(call.features + 1):
                start = header(call, member, feature, column)
                fits &= previous <= start <= limit
                previous = start
        if not fits:
            return False
        for feature in range(call.features):
            count, offsets = size(call, member, feature, L.VALUES), size(call, member, feature, L.OFFSETS)
            bags, weights = size(call, member, feature, L.OUTPUTS), size(call, member, feature, L.WEIGHTS)
            if described(call, feature, L.POOLING) == L.UNPOOLED:
                fits &= bags == count
            elif offsets:
                fits &= offsets == bags + 1
            else:
                fits &= count % bags == 0 if bags else count == 0
            if not fits or (weights != 0 and weights != count):
                return False
    return True


@inline
def size(call: Any, member: int, feature: int, column: int) -> int:
    return header(call, member, feature + 1, column) - header(call, member, feature, column)


@inline
def feature_of(call: Any, member: int, index: int, weight_bytes: int) -> Any:
    ids, start = call.ids + member * call.ids_stride, header(call, member, index, L.VALUES)
    end, bags = header(call, member, index + 1, L.VALUES), size(call, member, index, L.OUTPUTS)
    pooling, offsets, weights = described(call, index, L.POOLING), 0, 0
    bag_length = (end - start) // max(bags, 1)
    if size(call, member, index, L.OFFSETS):
        if pooling == L.UNPOOLED:  # a bag for each id; those past the last offset are empty
            last = pointer(ids, int64)[header(call, member, index + 1, L.OFFSETS) - 1]
            end = start + max(0, min(last, end - start))
        else:
            offsets = ids + 8 * header(call, member, index, L.OFFSETS)
    if size(call, member, index, L.WEIGHTS):
        first_weight = header(call, member, index, L.WEIGHTS)
        weights = call.weights + member * call.weights_stride + (first_weight - start) * weight_bytes
    return Feature(
        ids,
        start,
        end,
        header(call, member, index, L.OUTPUTS),
        bags,
        offsets,
        bag_length,
        weights,
        described(call, index, L.FIRST_ROW),
        described(call, index, L.ROWS),
        described(call, index, L.PADDED),
        described(call, index, L.PADDING_ID),
        pooling,
        described(call, index, L.TABLE),
        described(call, index, L.SKIPS),
        described(call, index, L.COUNTER),
    )


@inline
def bag_range(feature: Any, bag: int) -> tuple[int, int]:
    """The positions of a bag. They stay within the feature even where its offsets are bad."""
    count = feature.end - feature.start
    if feature.offsets:
        offsets = pointer(feature.offsets, int64)
        low, high = max(offsets[bag], 0), max(offsets[bag + 1], 0)
    else:
        low, high = bag * feature.bag_length, (bag + 1) * feature.bag_length
    return feature.start + min(low, count), feature.start + min(high, count)


@inline
def offsets_fit(call: Any) -> bool:
    fits = True
    for member in range(call.members if call.ids_stride else 1):
        ids = pointer(call.ids + member * call.ids_stride, int64)
        for feature in range(call.features):
            first, last = header(call, member, feature, L.OFFSETS), header(call, member, feature + 1, L.OFFSETS) - 1
            if first <= last:
                fits &= ids[first] == 0 and ids[last] <= size(call, member, feature, L.VALUES)
                for at in range(first, last):
                    fits &= ids[at] <= ids[at + 1]
    return fits


@inline
def fail(call: Any) -> None:
    pointer(call.status, int64)[FAILED] = 1


@inline
def is_padding(feature: Any, value: int) -> bool:
    return feature.padded != 0 and value == feature.padding_id


@inline
def is_usable(feature: Any, value: int) -> bool:
    return (0 <= value < feature.rows) & (not is_padding(feature, value))


@inline
def divisor(feature: Any, length: int) -> float:
    if feature.pooling == L.MEAN:
        return float(max(length, 1))
    return math.sqrt(max(length, 1)) if feature.pooling == L.SQRTN else 1.0


@inline
def hyper_of(call: Any, member: int, table: int) -> int:
    return call.hyper + member * call.hyper_stride + 8 * table * call.hyper_count


@inline
def counter_of(call: Any, member: int, index: int) -> int:
    return pointer(call.counters + member * call.counters_stride, int64)[index]
