"""The cotangent of a buffer, which has memory only for the rows that are not zeros."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from pure_embed_kernels.memory import allocate

_ZEROS = 0  # the slot of the rows that have none of their own
_NO_ROW = 1  # the slot of all negative rows, which may hold anything
_FIRST_FREE = 2


class SparseRows:
    """A matrix whose rows lie in *slots*, in the order in which they were first added to. It is changed in place."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        rows, width = shape
        # The last entry is that of row -1. NumPy's zeros are pages that cost nothing until they are touched.
        if device.type == "cpu":
            self.slot_of = torch.from_numpy(np.zeros(rows + 1, np.int64))
        else:
            self.slot_of = torch.zeros(rows + 1, dtype=torch.int64, device=device)
        self.slot_of[-1] = _NO_ROW
        self.slots = torch.zeros(_FIRST_FREE, width, dtype=torch.promote_types(dtype, torch.float32), device=device)
        self.used = _FIRST_FREE

    @staticmethod
    def of(cotangent: Cotangent | None, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> SparseRows:
        if isinstance(cotangent, SparseRows):
            return cotangent
        result = SparseRows(shape, dtype, device)
        if cotangent is None:
            return result
        if cotangent.is_sparse:
            cotangent = cotangent.coalesce()
            rows, values = cotangent.indices()[0], cotangent.values()
        else:
            (rows,) = cotangent.any(-1).nonzero(as_tuple=True)
            values = cotangent[rows]
        result.add(rows.to(device), values.to(device, result.slots.dtype))
        return result

    def take(self, rows: Tensor) -> Tensor:
        """Returns these rows, and leaves zeros in their place."""
        slots = self.slot_of[rows]
        values = self.slots.index_select(0, slots)
        self.slots.index_fill_(0, slots, 0)
        return values

    def add(self, rows: Tensor, values: Tensor) -> None:
        """Rows may repeat, and negative ones are left out. It waits for the device."""
        rows = rows.clamp(min=-1)
        slots = self.slot_of[rows]
        new = rows[slots == _ZEROS]
        if len(new):
            self._give_slots(new)
            slots = self.slot_of[rows]
        self.slots.index_add_(0, slots, values)

    def _give_slots(self, rows: Tensor) -> None:
        """Of a row that repeats, one slot wins and the others stay empty. That is quicker than finding repeats."""
        used = self.used + len(rows)
        if used > len(self.slots):
            larger = allocate([2 * used, self.slots.shape[1]], self.slots.dtype, self.slots.device)
            larger[: self.used] = self.slots[: self.used]
            self.slots = larger
        self.slots[self.used : used] = 0
        self.slot_of[rows] = torch.arange(self.used, used, device=rows.device)
        self.used = used

    def keep(self, rows: Tensor) -> SparseRows:
        """Makes this the matrix of only these rows."""
        self.slot_of = torch.cat([self.slot_of[rows], self.slot_of[-1:]])
        return self

    def to_dense(self) -> Tensor:
        return self.slots.index_select(0, self.slot_of[:-1])


Cotangent: TypeAlias = Tensor | SparseRows


def summed(first: Cotangent | None, second: Cotangent | None) -> Cotangent | None:
    """None stands for zeros."""
    if first is None or second is None:
        return second if first is None else first
    dense = first.to_dense()
    return dense + second.to_dense().to(dense.device)
