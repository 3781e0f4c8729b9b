"""Checks a state against a delta of version 0.2, which knows its earlier state only by a sample of rows.

Those are evenly spaced ones that have not changed since, and its *witnesses*, which were likely to differ on another
branch. It has a digest of them for each form in which a server may store them.
"""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

from pure_embed_kernels.call.named_buffers import KEYS, WEIGHTS, Lines

from .._tables.read_shards import picked
from .delta import TableChange

_MOST_SAMPLED = 4096
_SAMPLED_ELEMENTS = 1 << 18
# Beside the bits of a row that has been converted, the forms that digests are listed under.
AS_STORED, KEYS_ALONE = 0, 1


def has_its_sample(views: Lines, change: TableChange, dim: int, form: int) -> bool:
    rows = _rows_to_compare(change, dim)
    if (rows >= len(views[WEIGHTS])).any():
        return False
    lines = picked(views, rows)
    checksum = 0
    for kind in (KEYS, WEIGHTS) if form in change.digests else (KEYS,):
        if kind in lines and len(rows):
            checksum = zlib.crc32(lines[kind].cpu().flatten().clone().view(torch.uint8).numpy().data, checksum)
    return checksum == change.digests.get(form, change.digests[KEYS_ALONE])


def _rows_to_compare(change: TableChange, dim: int) -> Tensor:
    count = min(_MOST_SAMPLED, _SAMPLED_ELEMENTS // dim)
    sample = torch.arange(0, change.sampled, max(-(-change.sampled // count), 1), device=change.rows.device)
    return torch.cat([sample[~torch.isin(sample, change.rows)], change.witnesses])
