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


class Ring:
    """It is never freed, as a kernel may write to it long after the host has dropped the log."""

    def __init__(self, device: torch.device) -> None:
        pinned = device.index is not None  # Triton's interpreter runs on the CPU, which has no index
        self.memory = torch.zeros(_SLOTS, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self.new_numbers = functools.partial(torch.empty, 2, dtype=torch.int64, device=device)
        addresses = range(self.memory.data_ptr(), self.memory.data_ptr() + self.memory.nbytes, 8)
        self.tickets = zip(itertools.count(), itertools.cycle(addresses))
        self.latest = 0


ring_of = functools.cache(Ring)


class Tally:
    """One update's count. `numbers` is on the device: its runs, and then the entries that it has logged."""

    __slots__ = ("address", "numbers", "ring", "tag", "ticket")

    def __init__(self, ring: Ring) -> None:
        self.numbers: Tensor = ring.new_numbers()
        self.ring = ring
        ticket, self.address = next(ring.tickets)
        self.ticket = ring.latest = ticket
        self.tag = (ticket // _SLOTS % _TAGS + 1) << _COUNT_BITS

    def poll(self) -> int | None:
        word = ctypes.c_int64.from_address(self.address).value
        is_own = word >> _COUNT_BITS == self.tag >> _COUNT_BITS and self.ring.latest - self.ticket < _SLOTS
        return word - self.tag if is_own else None

    def wait(self) -> int:
        return int(self.numbers[1])
