"""One collective in which each rank sends every other one any number of tensors, of any dtypes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import collectives
from ..collectives import Ranks
from ..memory.allocation import scratch

_ALIGNMENT = 8


class Payload(NamedTuple):
    """Describes tensors that travel end to end, so that one call of torch joins them and one splits them again."""

    lengths: list[int]  # along their first axis
    row_shape: tuple[int, ...]  # their other axes
    dtype: torch.dtype  # in which they travel

    @property
    def size(self) -> int:
        return sum(self.lengths) * math.prod(self.row_shape) * self.dtype.itemsize

    def in_message(self, message: Tensor, start: int) -> Tensor:
        """Returns a view of the bytes of `message` that hold this payload."""
        return message[start : start + self.size].view(self.dtype).view(sum(self.lengths), *self.row_shape)


class Outgoing(NamedTuple):
    payload: Payload
    tensors: list[Tensor]

    @staticmethod
    def of(tensors: list[Tensor], dtype: torch.dtype) -> Outgoing:
        row_shape = tuple(tensors[0].shape[1:]) if tensors else ()
        return Outgoing(Payload([tensor.shape[0] for tensor in tensors], row_shape, dtype), tensors)


class Exchange:
    """An all-to-all that starts when it is made. What a rank addresses to itself is neither copied nor converted."""

    def __init__(
        self,
        outgoing: Sequence[Sequence[Outgoing]],
        expected: Sequence[Sequence[Payload]],
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        """`outgoing` and `expected` have a list for each rank."""
        self.to_self = outgoing[ranks.rank]
        self.ranks = ranks
        self.expected = expected
        sent = [sum(_aligned(item.payload.size) for item in payloads) for payloads in outgoing]
        received = [sum(_aligned(payload.size) for payload in payloads) for payloads in expected]
        sent[ranks.rank] = received[ranks.rank] = 0
        message = scratch(sum(sent), device)[: sum(sent)]
        start = 0
        for rank, payloads in enumerate(outgoing):
            if rank == ranks.rank:
                continue
            for payload, tensors in payloads:
                if payload.size:
                    torch.cat(tensors, out=payload.in_message(message, start))
                start += _aligned(payload.size)
        self.arrived = scratch(sum(received), device)[: sum(received)]
        self.work = collectives.start_all_to_all(self.arrived, message, sent, received, ranks.process_group)

    def result(self) -> list[list[Sequence[Tensor]]]:
        """Returns the tensors of each payload from each rank."""
        self.work.wait()
        by_rank: list[list[Sequence[Tensor]]] = []
        start = 0
        for rank, payloads in enumerate(self.expected):
            if rank == self.ranks.rank:
                by_rank.append([item.tensors for item in self.to_self])
                continue
            by_rank.append([])
            for payload in payloads:
                by_rank[-1].append(payload.in_message(self.arrived, start).split_with_sizes(payload.lengths))
                start += _aligned(payload.size)
        return by_rank


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
