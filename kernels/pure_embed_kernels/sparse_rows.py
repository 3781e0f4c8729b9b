"""For the derivative of a `scan`: the cotangent of a buffer, with memory only for the rows that are not zeros."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .library import define
from .memory import allocate
from .reference.step import leaders_by_sorting

_GROWTH = 4  # so that few rows are copied. On the CPU, room that stays unused takes no memory


class SparseRows:
    """A matrix whose rows lie in *slots*, in the order in which they were first added to. It is changed in place.

    Slot 0 is all zeros, and stands for the rows that have none of their own.
    """

    def __init__(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        rows, width = shape
        if device.type == "cpu":  # NumPy's zeros are pages that cost nothing until they are touched
            self.slot_of = torch.from_numpy(np.zeros(rows, np.int64))
        else:
            self.slot_of = torch.zeros(rows, dtype=torch.int64, device=device)
        self.slots = torch.zeros(1, width, dtype=torch.promote_types(dtype, torch.float32), device=device)
        self.used = 1

    def take(self, rows: Tensor) -> Tensor:
        """Returns these distinct rows, and leaves zeros in their place. Negative ones give zeros."""
        if rows.is_cpu:
            from .cpu import slots as kernels

            return kernels.take(self.slot_of, self.slots, rows)
        slots = torch.zeros_like(rows)
        slots[rows >= 0] = self.slot_of[rows[rows >= 0]]
        values = self.slots.index_select(0, slots)
        self.slots.index_fill_(0, slots, 0)
        return values

    def add(self, rows: Tensor, values: Tensor) -> None:
        """Rows may repeat, and negative ones are left out. It waits for the device."""
        self._make_room(len(rows))
        if rows.is_cpu:
            from .cpu import slots as kernels

            self.used = kernels.add(self.slot_of, self.slots, self.used, rows, values)
            return
        rows, values = rows[rows >= 0], values[rows >= 0]
        new = rows[self.slot_of[rows] == 0].unique()
        used = self.used + len(new)
        self.slots[self.used : used] = 0
        self.slot_of[new] = torch.arange(self.used, used, device=rows.device)
        self.used = used
        self.slots.index_add_(0, self.slot_of[rows], values)

    def _make_room(self, count: int) -> None:
        if self.used + count <= len(self.slots):
            return
        capacity = min(_GROWTH * self.used, len(self.slot_of) + 1) + 2 * count
        larger = allocate([capacity, self.slots.shape[1]], self.slots.dtype, self.slots.device)
        larger[: self.used] = self.slots[: self.used]
        self.slots = larger

    def keep(self, rows: Tensor) -> None:
        """Makes this the matrix of only these rows."""
        self.slot_of = self.slot_of[rows]

    def to_dense(self) -> Tensor:
        return self.slots.index_select(0, self.slot_of)


def _leaders(identities: Tensor) -> list[Tensor]:
    if identities.dim() > 1:
        return [torch.stack([_leaders(member)[0] for member in identities])]
    if not identities.is_cpu:
        return [leaders_by_sorting(identities)]
    from .cpu import slots as kernels

    return [kernels.leaders(identities)]


leaders = define("leaders", "Tensor identities", _leaders, lambda identities: [identities.new_empty(identities.shape)])
