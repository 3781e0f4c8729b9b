"""Reads an earlier leaf from its records, and leaves the memory where it is."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .locks import holding
from .snapshot import Snapshot, path_to_root


class Overlay:
    """A leaf that is no stack, as a later one and the old values of the rows that have been written since."""

    def __init__(self, earlier: Sequence[Snapshot], later: Tensor) -> None:
        self.later = later.data  # which pins it
        # A row's oldest value is the one that would be put back last.
        entries = [
            entry for each in earlier if each.undo for entry in reversed(each.undo.record.entries(each.undo.buffer))
        ]
        numbers = torch.cat([later.new_empty(0, dtype=torch.int64), *(rows.to(later.device) for rows, _ in entries)])
        in_order, order = numbers.sort(stable=True)
        self.written, counts = in_order.unique_consecutive(return_counts=True)
        oldest = order[counts.cumsum(0) - counts]
        self.old = later.new_empty(len(oldest), later.shape[-1])
        oldest, places = oldest.sort()
        start = 0
        for rows, values in entries:
            low, high = torch.searchsorted(oldest, oldest.new_tensor([start, start + len(rows)])).tolist()
            self.old[places[low:high]] = values[(oldest[low:high] - start).to(values.device)].to(later.device)
            start += len(rows)

    def rows(self, numbers: Tensor) -> Tensor:
        values = self.later[numbers]
        if not len(self.written):
            return values
        places = torch.searchsorted(self.written, numbers).clamp(max=len(self.written) - 1)
        return torch.where((self.written[places] == numbers).unsqueeze(-1), self.old[places], values)


def overlay(leaf: Tensor) -> Overlay:
    return holding([leaf], _overlay, leaf)


def _overlay(leaf: Tensor) -> Overlay:
    snapshots, root = path_to_root(leaf)
    return Overlay(snapshots, root.rebuilt if isinstance(root, Snapshot) else root)
