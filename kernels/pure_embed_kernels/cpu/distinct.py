"""Numbers the distinct ids of a batch with a hash table, which is several times as quick as sorting them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from numba import int32, int64, uint64
from torch import Tensor

from ..call.key_index import FIRST_FACTOR, PADDING, SECOND_FACTOR
from ..reference.ordering import Distinct
from .arguments import words
from .drivers import Body, inline
from .intrinsics import pointer, unpack
from .launch import kernel


class DistinctArguments(NamedTuple):
    length: int
    segment_count: int
    segments: int
    ids: int
    table_bits: int
    table: int  # for each slot, one more than the first position of its id, or 0
    counts: int
    starts: int
    numbers: int
    distinct: int


@inline
def _first_position(args: DistinctArguments, position: int) -> int:
    """Returns the first position that has the same segment and id, which it enters in the table if it is new."""
    segments, ids, table = pointer(args.segments, int64), pointer(args.ids, int64), pointer(args.table, int32)
    mixed = uint64(ids[position] * FIRST_FACTOR + segments[position])
    mixed = uint64(int64(mixed ^ (mixed >> uint64(32))) * SECOND_FACTOR)
    slot = int64(mixed >> uint64(64 - args.table_bits))
    while table[slot]:
        earlier = table[slot] - 1
        if ids[earlier] == ids[position] and segments[earlier] == segments[position]:
            return earlier
        slot = (slot + 1) & ((1 << args.table_bits) - 1)
    table[slot] = position + 1
    return position


def number_in_segments() -> Body:
    def body(address: int) -> None:
        args = unpack(address, DistinctArguments)
        segments, ids = pointer(args.segments, int64), pointer(args.ids, int64)
        counts, starts, numbers = pointer(args.counts, int64), pointer(args.starts, int64), pointer(args.numbers, int64)
        for position in range(args.length):
            segment = segments[position]
            if not 0 <= segment < args.segment_count:
                numbers[position] = PADDING
                continue
            first = _first_position(args, position)
            numbers[position] = counts[segment] if first == position else numbers[first]
            counts[segment] += first == position
        for segment in range(1, args.segment_count):
            starts[segment] = starts[segment - 1] + counts[segment - 1]
        for position in range(args.length):
            if numbers[position] != PADDING:
                numbers[position] += starts[segments[position]]
                pointer(args.distinct, int64)[numbers[position]] = ids[position]

    return body


def distinct_ids(segments: Tensor, ids: Tensor, segment_count: int) -> Distinct:
    """Does what `reference.ordering.distinct_ids` does, for plain tensors on the CPU."""
    segments, ids = segments.contiguous(), ids.contiguous()
    table_bits = (2 * len(ids) + 1).bit_length()
    table = ids.new_zeros(1 << table_bits, dtype=torch.int32)
    counts, starts = ids.new_zeros(2, segment_count)
    numbers, distinct = torch.empty_like(ids), torch.empty_like(ids)
    arguments = DistinctArguments(
        length=len(ids),
        segment_count=segment_count,
        segments=segments.data_ptr(),
        ids=ids.data_ptr(),
        table_bits=table_bits,
        table=table.data_ptr(),
        counts=counts.data_ptr(),
        starts=starts.data_ptr(),
        numbers=numbers.data_ptr(),
        distinct=distinct.data_ptr(),
    )
    _block, address = words(arguments)
    kernel(number_in_segments).serial(address)
    return Distinct(distinct, numbers, counts)
