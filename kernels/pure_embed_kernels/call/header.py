"""The header that says where each feature's ids lie.

The packed ids of a group are one int64 tensor: the header, every feature's values, then every jagged feature's
offsets. A *position* is an index into that tensor. The header has a row for each feature and a closing row, so row
f + 1 says where feature f's values, offsets, weights and outputs end.

Ids that come as one matrix stay where they are. They get the header that they would have if they were packed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

# The columns: where a feature's values, offsets, per-id weights and output rows start.
VALUES, OFFSETS, WEIGHTS, OUTPUTS, HEADER_WIDTH = range(5)

# A position and a row share a 64-bit sort key.
MAX_IDS = 2**30


class FeatureSizes(NamedTuple):
    values: int
    offsets: int  # 0 unless the bags are jagged
    weights: int
    outputs: int


class FeatureSlices(NamedTuple):
    """One feature's slices of packed ids. `offsets` and `weights` are empty where it has none."""

    values: Tensor
    offsets: Tensor
    weights: Tensor
    outputs: int

    @property
    def sizes(self) -> FeatureSizes:
        return FeatureSizes(self.values.numel(), self.offsets.numel(), self.weights.numel(), self.outputs)


def header_length(features: int) -> int:
    return (features + 1) * HEADER_WIDTH


def write_header(sizes: Sequence[FeatureSizes]) -> list[int]:
    """Returns the numbers of a header, row after row."""
    value_at = header_length(len(sizes))
    offset_at = value_at + sum(size.values for size in sizes)
    weight_at = 0
    output_at = 0
    numbers = [value_at, offset_at, weight_at, output_at]
    for size in sizes:
        value_at = value_at + size.values
        offset_at = offset_at + size.offsets
        weight_at = weight_at + size.weights
        output_at = output_at + size.outputs
        numbers += [value_at, offset_at, weight_at, output_at]
    return numbers


def read_header(ids: Tensor, features: int) -> list[int]:
    """Returns what `write_header` gave for these packed ids. It waits for their device."""
    return ids[: header_length(features)].tolist()


def feature_starts(header: Sequence[int]) -> list[FeatureSizes]:
    """Returns where each feature's values, offsets, weights and outputs start."""
    return [FeatureSizes(*header[at : at + HEADER_WIDTH]) for at in range(0, len(header) - HEADER_WIDTH, HEADER_WIDTH)]


def split_by_header(header: Sequence[int], ids: Tensor, weights: Tensor) -> list[FeatureSlices]:
    """Returns views of each feature's slices of packed ids."""
    features = len(header) // HEADER_WIDTH - 1
    # A header that someone has changed may hold any numbers. `tensor_split` accepts those, and `split` would not.
    pieces = ids.tensor_split([*header[VALUES::HEADER_WIDTH][:features], *header[OFFSETS::HEADER_WIDTH]])
    values, offsets = pieces[1 : features + 1], pieces[features + 1 : -1]
    feature_weights = weights.tensor_split(list(header[WEIGHTS::HEADER_WIDTH]))[1:-1]
    outputs = [end - start for start, end in itertools.pairwise(header[OUTPUTS::HEADER_WIDTH])]
    return list(map(FeatureSlices, values, offsets, feature_weights, outputs))
