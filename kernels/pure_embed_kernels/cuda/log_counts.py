"""How the host learns the number of entries in an undo log, without waiting and without a copy.

The update's kernel writes that number to a slot of a ring in the host's pinned memory. A tag in the same word says
which update wrote it.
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
    """One device's slots. It is never freed, as a kernel may write to it long after the host has dropped the log."""

    def __init__(self, device: torch.device) -> None:
        pinned = device.index is not None  # Triton's interpreter runs on the CPU, which has no index
        self.memory = torch.zeros(_SLOTS, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self.new_numbers = functools.partial(torch.empty, 2, dtype=torch.int64, device=device)
        addresses = range(self.memory.data_ptr(), self.memory.data_ptr() + self.memory.nbytes, 8)
        self.numbered_slots = zip(itertools.count(), itertools.cycle(addresses))
        self.latest = 0


ring_of = functools.cache(Ring)


class Tally:
    """One update's counts. `numbers` is on the device, and holds the number of runs and then that of logged entries."""

    __slots__ = ("address", "numbers", "ring", "serial_number", "tag")

    def __init__(self, ring: Ring) -> None:
        self.numbers: Tensor = ring.new_numbers()
        self.ring = ring
        serial_number, self.address = next(ring.numbered_slots)
        self.serial_number = ring.latest = serial_number
        self.tag = (serial_number // _SLOTS % _TAGS + 1) << _COUNT_BITS

    def poll(self) -> int | None:
        """Returns the number of logged entries, or None if it has not arrived or its slot has been reused."""
        word = ctypes.c_int64.from_address(self.address).value
        is_from_this_update = (
            word >> _COUNT_BITS == self.tag >> _COUNT_BITS and self.ring.latest - self.serial_number < _SLOTS
        )
        return word - self.tag if is_from_this_update else None

    def wait(self) -> int:
        return int(self.numbers[1])
