"""The collectives that carry all communication between ranks. Here `group` is the name of a process group."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from .memory.allocation import joined_flat
from .private_torch import pytree
from .private_torch.modes import in_plain_torch
from .private_torch.operators import process_group_named

_CHECKED_AT_ONCE = 1 << 20  # elements

Counts: TypeAlias = Sequence[int]  # one for each rank


class Ranks(NamedTuple):
    process_group: str  # its name
    rank: int  # of this process
    size: int


class Work(Protocol):
    def wait(self) -> object: ...


ALONE = Ranks(process_group="", rank=0, size=1)


def all_to_all(outgoing: Tensor, sent: Counts, received: Counts, group: str) -> Tensor:
    """Sends `sent[r]` elements of a flat tensor to rank r, and returns the `received[r]` from each, end to end."""
    arrived = outgoing.new_empty(sum(received))
    torch.distributed.all_to_all_single(arrived, outgoing, list(received), list(sent), process_group_named(group))
    return arrived


def start_all_to_all(arrived: Tensor, outgoing: Tensor, sent: list[int], received: list[int], group: str) -> Work:
    """Starts an `all_to_all`, whose result is in `arrived` once `wait` has been called on what this returns."""
    return torch.distributed.all_to_all_single(
        arrived, outgoing, received, sent, process_group_named(group), async_op=True
    )


def exchange(outgoing: Sequence[Sequence[Tensor]], received: Counts, like: Tensor, group: str) -> Tensor:
    """Sends each rank its list of tensors, and returns the `received` elements of all ranks, end to end."""
    sent = [sum(piece.numel() for piece in pieces) for pieces in outgoing]
    flat = joined_flat([like.new_empty(0), *(piece for pieces in outgoing for piece in pieces)], sum(sent), like.dtype)
    return all_to_all(flat, sent, received, group)


def all_reduce(tensor: Tensor, operation: str, group: str) -> Tensor:
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    torch.distributed.all_reduce(
        total, getattr(torch.distributed.ReduceOp, operation.upper()), process_group_named(group)
    )
    return total


def sum_over_ranks(tensors: Sequence[Tensor], group: str) -> list[Tensor]:
    """Returns the sum of each tensor over all ranks, with one collective for each dtype."""
    sums: dict[int, Tensor] = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        chosen = {i: tensor for i, tensor in enumerate(tensors) if tensor.dtype == dtype}
        flat = torch.cat([tensor.reshape(-1) for tensor in chosen.values()])
        total = all_reduce(flat.view(dtype.to_real()), "sum", group).view(dtype)
        pieces = total.split([tensor.numel() for tensor in chosen.values()])
        sums |= {i: piece.view(tensor.shape).clone() for (i, tensor), piece in zip(chosen.items(), pieces, strict=True)}
    return [sums[i] for i in range(len(tensors))]


class _ExchangeContext(Protocol):
    """What autograd keeps of an exchange."""

    sent: Counts
    received: Counts
    group: str


class _RowExchange(torch.autograd.Function):
    """An exchange of rows is linear, and its transpose is the exchange in the other direction."""

    @staticmethod
    def forward(rows: Tensor, sent: Counts, received: Counts, group: str) -> Tensor:
        width = math.prod(rows.shape[1:])
        flat = all_to_all(rows.contiguous().view(-1), [n * width for n in sent], [n * width for n in received], group)
        return flat.view(sum(received), *rows.shape[1:])

    @staticmethod
    def setup_context(context: _ExchangeContext, inputs: tuple[Tensor, Counts, Counts, str], output: Tensor) -> None:
        _, context.sent, context.received, context.group = inputs

    @staticmethod
    def backward(context: _ExchangeContext, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return exchange_rows(grads[0], context.received, context.sent, context.group), None, None, None

    @staticmethod
    def jvp(context: _ExchangeContext, *tangents: Tensor) -> Tensor:
        return exchange_rows(tangents[0], context.sent, context.received, context.group)

    @staticmethod
    def vmap(
        _info: object, axes: Sequence[int], rows: Tensor, sent: Counts, received: Counts, group: str
    ) -> tuple[Tensor, int]:
        return exchange_rows(rows.movedim(axes[0], 1), sent, received, group), 1


def exchange_rows(rows: Tensor, sent: Counts, received: Counts, group: str) -> Tensor:
    """Runs `all_to_all` along the first axis. Derivatives and vmap pass through it."""
    return _RowExchange.apply(rows, sent, received, group)


def from_each_rank(tensor: Tensor, ranks: Ranks) -> Tensor:
    """Returns all ranks' tensors, which have one shape, along a new first axis."""
    if ranks.size == 1:
        return tensor.unsqueeze(0)
    ones = [1] * ranks.size
    return exchange_rows(tensor.expand(ranks.size, *tensor.shape), ones, ones, ranks.process_group)


@in_plain_torch
def number_of_each_rank(number: int, ranks: Ranks, device: torch.device) -> list[int]:
    return from_each_rank(torch.tensor(number, device=device), ranks).tolist()


def from_all_ranks(rows: Tensor, ranks: Ranks, counts: Counts | None = None) -> Tensor:
    """Returns the rows of all ranks, end to end. Each may have any number, and `counts` saves asking for those."""
    if ranks.size == 1:
        return rows
    counts = counts or number_of_each_rank(len(rows), ranks, rows.device)
    return exchange_rows(torch.cat([rows] * ranks.size), [len(rows)] * ranks.size, counts, ranks.process_group)


def checksum(tree: object) -> int:
    """Returns 32 bits by which ranks can compare a pytree. Leaves that are not tensors count by their `repr`."""
    result = 0
    for leaf in pytree.tree_leaves(tree):
        if not isinstance(leaf, Tensor):
            result = zlib.crc32(ascii(leaf).encode(), result)
            continue
        for piece in leaf.detach().reshape(-1).split(_CHECKED_AT_ONCE):
            on_host = torch.empty(len(piece), dtype=piece.dtype, device="cpu").copy_(piece)
            result = zlib.crc32(on_host.view(torch.uint8).numpy().data, result)
    return result
