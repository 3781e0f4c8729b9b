"""One collective in which each rank sends every other one any number of tensors, of any dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import collectives
from ..collectives import Ranks
from ..memory import joined_flat, recycled

_ALIGNMENT = 8


class Expected(NamedTuple):
    elements: int
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return self.elements * self.dtype.itemsize


class Exchange:
    """Making it starts the transfer. What a rank addresses to itself is not copied."""

    def __init__(
        self,
        outgoing: Sequence[Sequence[Tensor]],
        expected: Sequence[Sequence[Expected]],
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        self.own = outgoing[ranks.own]
        self.ranks = ranks
        self.expected = expected
        filler = torch.zeros(_ALIGNMENT, dtype=torch.uint8, device=device)
        pieces = [filler[:0]]
        sent = [0] * ranks.size
        received = [0] * ranks.size
        for rank in range(ranks.size):
            if rank == ranks.own:
                continue
            for tensor in filter(Tensor.numel, outgoing[rank]):
                pieces.append(_flat(tensor).view(torch.uint8))
                pieces += [filler[: -tensor.nbytes % _ALIGNMENT]] if tensor.nbytes % _ALIGNMENT else []
                sent[rank] += _aligned(tensor.nbytes)
            received[rank] = sum(_aligned(each.size) for each in expected[rank])
        self.arrived = recycled((sum(received),), torch.uint8, device)
        message = joined_flat(pieces, sum(sent), torch.uint8)
        self.work = collectives.start_all_to_all(self.arrived, message, sent, received, ranks.process_group)

    def result(self) -> list[list[Tensor]]:
        """For each rank, its tensors, flat."""
        self.work.wait()
        found = []
        start = 0
        for rank, expected in enumerate(self.expected):
            if rank == self.ranks.own:
                found.append([_flat(tensor) for tensor in self.own])
                continue
            found.append([])
            for each in expected:
                found[-1].append(self.arrived[start : start + each.size].view(each.dtype))
                start += _aligned(each.size)
        return found


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _flat(tensor: Tensor) -> Tensor:
    """With a stride of 1, which a single element need not have in order to count as contiguous."""
    return tensor if tensor.stride() == (1,) else tensor.contiguous().as_strided((tensor.numel(),), (1,))
