"""Reads rows of an old state's buffer from its undo records, without moving or copying the buffer."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from pure_embed_kernels.memory.placement import before_host_access, rows_at

from .snapshot import Snapshot, path_to_root
from .undo_store import holding


class Overlay:
    """An old buffer, given as a later one and the old values of the rows written since. It may not be stacked."""

    def __init__(self, earlier: Sequence[Snapshot], later: Tensor) -> None:
        self.later_buffer = later.data  # the alias keeps updates from taking the memory
        before_host_access([later])
        self.entries = [entry for snapshot in earlier for entry in reversed(snapshot.entries())]  # the oldest first
        numbers = [rows.to(later.device) for rows, _ in self.entries]
        self.starts = list(itertools.accumulate(map(len, numbers), initial=0))
        sorted_numbers, order = torch.cat([later.new_empty(0, dtype=torch.int64), *numbers]).sort(stable=True)
        self.written, counts = sorted_numbers.unique_consecutive(return_counts=True)
        # For each written row, this is the index of its oldest value among the rows of all entries.
        self.oldest = order[counts.cumsum(0) - counts]

    def written_in(self, start: int, stop: int) -> Tensor:
        """Returns the rows from `start` up to `stop` that have been written since the old state."""
        low, high = torch.searchsorted(self.written, self.written.new_tensor([start, stop])).tolist()
        return self.written[low:high]

    def rows(self, numbers: Tensor) -> Tensor:
        """Returns the old values of these rows, on the device of `numbers`."""
        return self._rows(numbers.to(self.later_buffer.device)).to(numbers.device)

    def _rows(self, numbers: Tensor) -> Tensor:
        values = rows_at(self.later_buffer, numbers)
        if not len(self.written):
            return values
        indices = torch.searchsorted(self.written, numbers).clamp(max=len(self.written) - 1)
        (logged,) = (self.written[indices] == numbers).nonzero(as_tuple=True)
        sources, order = self.oldest[indices[logged]].sort()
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
