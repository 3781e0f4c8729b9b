"""How the host learns the number of entries in a log, without waiting and without a copy.

The update's kernel writes it to a slot of a ring in the host's pinned memory, with a tag that tells whose it is.
"""

from __future__ import annotations

import ctypes
import functools
import itertools

import torch
from torch import Tensor

_SLOTS = 4096  # more updates than a device's queue holds
_COUNT_BITS = 48
_TAGS = 2**15 - 1


class _Ring:
    """It is never freed, as a kernel may write to it long after the host has dropped the log."""

    def __init__(self, pinned: bool) -> None:
        self.memory = torch.zeros(_SLOTS, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self.address = self.memory.data_ptr()
        self.tickets = itertools.count()
        self.latest = 0


_ring = functools.cache(_Ring)


class Tally:
    """One update's count. `numbers` is on the device: its runs, and then the entries that it has logged."""

    __slots__ = ("address", "numbers", "ring", "tag", "ticket")

    def __init__(self, device: torch.device) -> None:
        self.numbers: Tensor = torch.empty(2, dtype=torch.int64, device=device)
        self.ring = _ring(device.index is not None)  # Triton's interpreter runs on the CPU, which has no index
        self.ticket = self.ring.latest = next(self.ring.tickets)
        self.address = self.ring.address + 8 * (self.ticket % _SLOTS)
        self.tag = (self.ticket // _SLOTS % _TAGS + 1) << _COUNT_BITS

    def poll(self) -> int | None:
        word = ctypes.c_int64.from_address(self.address).value
        is_own = word >> _COUNT_BITS == self.tag >> _COUNT_BITS and self.ring.latest - self.ticket < _SLOTS
        return word - self.tag if is_own else None

    def wait(self) -> int:
        return int(self.numbers[1])
