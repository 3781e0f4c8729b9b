"""Tells from a sample whether a feature's ids repeat so much that fewer bytes travel if each distinct one goes once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.header import FeatureParts
from ..reference.ordering import by_table_and_key, first_of_repeats
from ..streams import device_constant

_SAMPLE = 256
_ID_BYTES = 8


class Samples:
    """Of the features that have more ids than output rows. `estimates` takes `counts` once they have been read."""

    def __init__(self, parts: Sequence[FeatureParts]) -> None:
        self.totals = [own.values.numel() for own in parts]
        self.chosen = [i for i, own in enumerate(parts) if self.totals[i] > own.outputs]
        # An odd step, so that it seldom meets the same place in every bag.
        samples = [parts[i].values[:: self.totals[i] // _SAMPLE | 1] for i in self.chosen]
        self.sizes = [each.numel() for each in samples]
        self.counts = _distinct_and_single(samples, self.sizes) if samples else parts[0].values[:0]

    def estimates(self, counts: Sequence[int]) -> list[float]:
        """Of each feature's distinct ids. The share of the sample that came only once is the chance of a new one."""
        found: list[float] = list(self.totals)
        for place, (i, size) in enumerate(zip(self.chosen, self.sizes, strict=True)):
            distinct, single = counts[2 * place : 2 * place + 2]
            found[i] = distinct + single / size * (self.totals[i] - size)
        return found


def _distinct_and_single(samples: list[Tensor], sizes: list[int]) -> Tensor:
    values = torch.cat(samples)
    owner = torch.repeat_interleave(device_constant(sizes, values.device), output_size=sum(sizes))
    values = values[by_table_and_key(owner, values, len(sizes))]
    is_first = first_of_repeats(owner, values)
    flags = torch.stack([is_first, is_first & is_first.roll(-1)], -1).long()
    return flags.new_zeros(len(sizes), 2).index_add_(0, owner, flags).flatten()


def saves_bytes(distinct: float, ids: int, answers: int, row_bytes: int) -> bool:
    """`answers` is the number of rows that would come back for whole bags. Each row's gradient travels too."""
    return distinct * (_ID_BYTES + 2 * row_bytes) <= ids * _ID_BYTES + answers * 2 * row_bytes
