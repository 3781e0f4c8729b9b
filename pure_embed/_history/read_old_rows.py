"""Reads an earlier leaf from its records, and leaves the memory where it is."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from pure_embed_kernels.memory.placement import before_host_access, rows_at

from .snapshot import Snapshot, path_to_root
from .undo_store import holding


class Overlay:
    """A leaf that is no stack, as a later one and the old values of the rows that have been written since."""

    def __init__(self, earlier: Sequence[Snapshot], later: Tensor) -> None:
        self.later = later.data  # which pins it
        before_host_access([later])
        self.entries = [entry for each in earlier for entry in reversed(each.entries())]  # the oldest first
        numbers = [rows.to(later.device) for rows, _ in self.entries]
        self.starts = list(itertools.accumulate(map(len, numbers), initial=0))
        in_order, order = torch.cat([later.new_empty(0, dtype=torch.int64), *numbers]).sort(stable=True)
        self.written, counts = in_order.unique_consecutive(return_counts=True)
        self.oldest = order[counts.cumsum(0) - counts]  # for each of those, its place among all the entries' rows

    def written_in(self, start: int, stop: int) -> Tensor:
        low, high = torch.searchsorted(self.written, self.written.new_tensor([start, stop])).tolist()
        return self.written[low:high]

    def rows(self, numbers: Tensor) -> Tensor:
        """On the device of `numbers`."""
        return self._rows(numbers.to(self.later.device)).to(numbers.device)

    def _rows(self, numbers: Tensor) -> Tensor:
        values = rows_at(self.later, numbers)
        if not len(self.written):
            return values
        places = torch.searchsorted(self.written, numbers).clamp(max=len(self.written) - 1)
        (logged,) = (self.written[places] == numbers).nonzero(as_tuple=True)
        sources, order = self.oldest[places[logged]].sort()
        edges = torch.searchsorted(sources, sources.new_tensor(self.starts)).tolist()
        for (_, old), start, low, high in zip(self.entries, self.starts, edges, edges[1:], strict=False):
            if low < high:
                values[logged[order[low:high]]] = rows_at(old, sources[low:high] - start)
        return values


def overlay(leaf: Tensor) -> Overlay:
    return holding([leaf], _overlay, leaf)


def _overlay(leaf: Tensor) -> Overlay:
    snapshots, root = path_to_root(leaf)
    return Overlay(snapshots, root.rebuilt if isinstance(root, Snapshot) else root)
