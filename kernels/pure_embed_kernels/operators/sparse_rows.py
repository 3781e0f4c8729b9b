"""For the derivative of a `scan`: the cotangent of a buffer, with memory only for the rows that are not zeros."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..call.layout_json import parse, text_of
from ..call.operands import Operands
from ..define_operator import define
from ..devices import has_cpu_kernels
from ..memory.allocation import allocate
from ..reference.locate import locate_fusibly
from ..reference.step import leaders_by_sorting

_GROWTH = 4  # so that few rows are copied. On the CPU, room that stays unused takes no memory


class SparseRows:
    """A matrix whose rows lie in *slots*, in the order in which they were first added to. It is changed in place.

    Slot 0 is all zeros, and stands for the rows that have no slot yet.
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
            from ..cpu import sparse_rows as kernels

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
            from ..cpu import sparse_rows as kernels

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


def find_leaders(identities: Tensor) -> list[Tensor]:
    if identities.dim() > 1:
        return [torch.stack([find_leaders(member)[0] for member in identities])]
    if not identities.is_cpu:
        return [leaders_by_sorting(identities)]
    from ..cpu import sparse_rows as kernels

    return [kernels.leaders(identities)]


leaders = define(
    "leaders", "Tensor identities", find_leaders, lambda identities: [identities.new_empty(identities.shape)]
)


def locate_on_cpu(text: str, ids: Tensor, weights: Tensor) -> list[Tensor]:
    if ids.dim() > 1:
        by_member = [locate_on_cpu(text, member, weights[0]) for member in ids]
        return list(map(torch.stack, zip(*by_member, strict=True)))
    from ..cpu import locate as kernels

    return kernels.locate(parse(text).groups[0], ids, weights)


def _fake_locate(_text: str, ids: Tensor, _weights: Tensor) -> list[Tensor]:
    return [ids.new_empty(ids.shape) for _ in range(4)]


locate = define("locate_on_cpu", "str layout, Tensor ids, Tensor weights", locate_on_cpu, _fake_locate)


def locate_in_graph(call: Operands) -> Sequence[Tensor]:
    """Returns each position's row, bag, feature and weight, as in `Located`. Bad ids are a kernel's to report."""
    if has_cpu_kernels(call.ids.device):
        return locate(text_of(call.group), call.ids, call.weights.detach())
    return locate_fusibly(call.group, call.ids)[:4]
