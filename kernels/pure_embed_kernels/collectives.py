"""All the communication between ranks. A group is the name of a process group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .memory import joined_flat
from .torch_private import functional_collectives, process_group_named


def all_to_all(outgoing: Tensor, sent: Sequence[int], received: Sequence[int], group: str) -> Tensor:
    """`sent[r]` elements of a flat tensor go to rank r, and `received[r]` come from it."""
    run = functional_collectives()
    return run.wait_tensor(run.all_to_all_single(outgoing, list(received), list(sent), group))


def start_all_to_all(arrived: Tensor, outgoing: Tensor, sent: list[int], received: list[int], group: str) -> Any:
    """Like `all_to_all`, into `arrived` once `wait` has been called on the result."""
    return torch.distributed.all_to_all_single(
        arrived, outgoing, received, sent, process_group_named(group), async_op=True
    )


def exchange(outgoing: Sequence[Sequence[Tensor]], received: Sequence[int], like: Tensor, group: str) -> Tensor:
    """Sends each rank its list of tensors, and returns the `received` elements of all ranks, end to end."""
    sent = [sum(piece.numel() for piece in pieces) for pieces in outgoing]
    flat = joined_flat([like.new_empty(0), *(piece for pieces in outgoing for piece in pieces)], sum(sent), like.dtype)
    return all_to_all(flat, sent, received, group)


def all_reduce(tensor: Tensor, operation: str, group: str) -> Tensor:
    run = functional_collectives()
    return run.wait_tensor(run.all_reduce(tensor.contiguous(), operation, group))


def sum_over_ranks(tensors: Sequence[Tensor], group: str) -> list[Tensor]:
    """With one message for each dtype."""
    sums: dict[int, Tensor] = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        chosen = {i: tensor for i, tensor in enumerate(tensors) if tensor.dtype == dtype}
        flat = torch.cat([tensor.reshape(-1) for tensor in chosen.values()])
        total = all_reduce(flat.view(dtype.to_real()), "sum", group).view(dtype)
        pieces = total.split([tensor.numel() for tensor in chosen.values()])
        sums |= {i: piece.view(tensor.shape).clone() for (i, tensor), piece in zip(chosen.items(), pieces, strict=True)}
    return [sums[i] for i in range(len(tensors))]
