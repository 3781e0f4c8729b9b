"""Finds what is wrong with a rank's ids before they travel, and has every rank raise for it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from .. import collectives
from ..call.counters import BAD_OFFSETS
from ..call.header import FeatureSlices
from ..call.layout import Group
from ..call.operands import Operands
from ..collectives import Ranks
from ..private_torch.modes import in_plain_torch
from ..reference.locate import locate, raise_faults

_MESSAGE_BYTES = 2048
_ERRORS = (IndexError, ValueError, OSError, MemoryError)
NONE_SKIPPED = (0, torch.iinfo(torch.int64).min)


def read_together(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Returns the numbers of some flat tensors, with one wait for the device."""
    numbers = iter(torch.cat(list(tensors)).tolist() if any(map(len, tensors)) else ())
    return [list(itertools.islice(numbers, tensor.numel())) for tensor in tensors]


def extremes(slices: Sequence[FeatureSlices]) -> Tensor:
    """Returns each feature's least and greatest id, first and last offset, and shortest bag, where it has those."""
    found: list[Tensor] = []
    for values, offsets, _, _ in slices:
        if values.numel():
            found += values.aminmax()
        if offsets.numel():
            found += offsets[0], offsets[-1]
        if offsets.numel() > 1:
            found.append(offsets.diff().min())
    return torch.stack(found) if found else slices[0].values


def _look_valid(group: Group, slices: Sequence[FeatureSlices], extreme_values: Sequence[int]) -> bool:
    """Returns whether the `extremes` show the ids to be valid. It may also be false for valid ids with odd padding."""
    remaining = iter(extreme_values)
    for feature, (values, offsets, _, _) in zip(group.features, slices, strict=True):
        low, high = itertools.islice(remaining, 2) if values.numel() else (0, -1)
        first, last = itertools.islice(remaining, 2) if offsets.numel() else (0, 0)
        shortest = next(remaining) if offsets.numel() > 1 else 0
        rows = group.tables[feature.table].rows
        lowest_allowed = -1 if feature.padding_id == -1 else 0
        highest_allowed = rows if feature.padding_id == rows else rows - 1
        if not group.keying and (low < lowest_allowed or high > highest_allowed):
            return False
        if first or shortest < 0 or last > values.numel():
            return False
    return True


def skipped_ids(
    call: Operands, slices: Sequence[FeatureSlices], extreme_values: Sequence[int]
) -> list[tuple[int, int]]:
    """Returns how many ids each feature skips, and the worst of them. It raises for a fault that is not tolerated."""
    if _look_valid(call.group, slices, extreme_values):
        return [NONE_SKIPPED] * len(slices)
    raise_faults(call.group, call.ids.unsqueeze(0))
    return list(map(tuple, locate(call.group, call.ids.unsqueeze(0)).faults[0, :, :BAD_OFFSETS].tolist()))


def fault_code(error: Exception | None) -> int:
    """Returns the number by which other ranks learn an error's class, or 0 for no error."""
    return next((code for code, error_type in enumerate(_ERRORS, 1) if isinstance(error, error_type)), 0)


@in_plain_torch
def raise_everywhere(codes: Sequence[int], error: Exception | None, ranks: Ranks, device: torch.device) -> NoReturn:
    """Raises on every rank the error of the first rank that has one. `codes` has each rank's `fault_code`."""
    rank = next(rank for rank, code in enumerate(codes) if code)
    text = str(error).encode()[:_MESSAGE_BYTES] if rank == ranks.rank else b""
    words = torch.tensor(list(text.ljust(_MESSAGE_BYTES, b"\0")), device=device)
    message = bytes(collectives.all_reduce(words, "sum", ranks.process_group).tolist()).rstrip(b"\0")
    raise _ERRORS[codes[rank] - 1](f"On rank {rank}: {message.decode(errors='replace')}")


@contextlib.contextmanager
def failing_together(ranks: Ranks, device: torch.device) -> Iterator[None]:
    """Raises one rank's error on all, which would otherwise wait for it. In the block, collectives must come first."""
    error = None
    try:
        yield
    except _ERRORS as failure:
        if ranks.size == 1:
            raise
        error = failure
    if ranks.size > 1 and any(codes := collectives.number_of_each_rank(fault_code(error), ranks, device)):
        raise_everywhere(codes, error, ranks, device)
