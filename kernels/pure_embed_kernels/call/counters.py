"""A state's counters: the step, the seed, and then the faults of each feature."""

from __future__ import annotations

import ctypes
import functools

import torch
from torch import Tensor

from ..memory import CPU, SharedConstant
from .members import Members

STEP, SEED, FAULTS = range(3)
# Counted from the start of a feature's faults.
BAD_IDS, WORST_ID, BAD_OFFSETS, FAULTS_WIDTH = range(4)
# The last faults are those of ids that belong to no feature. Those have no offsets, so a sweep may use that count.
SWEEP_MARK = -1


def stepped(counters: Tensor, where: Tensor | None, members: Members) -> Tensor:
    """New counters for each member, with the step counted."""
    if where is None and not members and counters.is_cpu and counters.is_contiguous():
        return _stepped_by_hand(counters)
    step = _one_step(counters.shape[-1]).on(counters.device)
    result = counters + (step if where is None else step * where.unsqueeze(-1))
    return result.expand(*members, -1).contiguous() if members else result


@functools.lru_cache(maxsize=256)
def _one_step(count: int) -> SharedConstant:
    return SharedConstant([int(index == STEP) for index in range(count)])


def _stepped_by_hand(counters: Tensor) -> Tensor:
    """torch's addition runs so much code that it would be a twentieth of a small step."""
    result = torch.empty(counters.numel(), dtype=torch.int64, device=CPU)
    address = result.data_ptr()
    ctypes.memmove(address, counters.data_ptr(), counters.nbytes)
    ctypes.c_int64.from_address(address + 8 * STEP).value += 1
    return result
