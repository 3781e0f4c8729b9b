"""Checks a state against a delta of version 0.2, which knows its earlier state only by a sample of rows.

The sample is evenly spaced rows that the delta leaves unchanged, and its `witnesses`: rows that were likely to differ
on another branch. The delta has a digest of the sample for each row format that a server may use.
"""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

from pure_embed_kernels.call.named_buffers import KEYS, WEIGHTS, RowValues

from .._tables.read_shards import picked
from .delta import TableChange

_MAX_SAMPLED_ROWS = 4096
_SAMPLED_ELEMENTS = 1 << 18
# A digest is listed under one of these, or under the number of bits that the rows have been converted to.
AS_STORED, KEYS_ALONE = 0, 1


def matches_sample(views: RowValues, change: TableChange, dim: int, conversion: int) -> bool:
    rows = _rows_to_compare(change, dim)
    if (rows >= len(views[WEIGHTS])).any():
        return False
    values = picked(views, rows)
    checksum = 0
    for buffer_name in (KEYS, WEIGHTS) if conversion in change.digests else (KEYS,):
        if buffer_name in values and len(rows):
            checksum = zlib.crc32(values[buffer_name].cpu().flatten().clone().view(torch.uint8).numpy().data, checksum)
    return checksum == change.digests.get(conversion, change.digests[KEYS_ALONE])


def _rows_to_compare(change: TableChange, dim: int) -> Tensor:
    count = min(_MAX_SAMPLED_ROWS, _SAMPLED_ELEMENTS // dim)
    sample = torch.arange(0, change.sampled, max(-(-change.sampled // count), 1), device=change.rows.device)
    return torch.cat([sample[~torch.isin(sample, change.rows)], change.witnesses])
