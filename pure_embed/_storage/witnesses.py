"""Tells whether a state is the one that a delta starts from, by some of its rows.

A step's number does not name a branch of history, and comparing whole tables would cost more than the delta. So a delta
has a digest of some rows as they were: evenly spaced ones that have not changed since, and its *witnesses*, which are
those most likely to differ on another branch. It has one for each form in which a server may store them.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from pure_embed_kernels.call.rows import BufferFormat, RowFormat
from pure_embed_kernels.reference.quantized import stored_as

from .._tables.spec import KEYS, WEIGHTS, Kind, Spec

MOST_WITNESSES = 256
_MOST_SAMPLED = 4096
_SAMPLED_ELEMENTS = 1 << 18
# Beside the bits of a row that has been converted, the forms that digests are listed under.
AS_STORED, KEYS_ALONE = 0, 1


def rows_to_compare(sampled: int, dim: int, changed: Tensor, witnesses: Tensor) -> Tensor:
    """The sample is from the first `sampled` rows."""
    count = min(_MOST_SAMPLED, _SAMPLED_ELEMENTS // dim)
    sample = torch.arange(0, sampled, max(-(-sampled // count), 1), device=changed.device)
    places = torch.searchsorted(changed, sample)
    is_changed = torch.cat([changed, changed.new_tensor([-1])])[places] == sample
    return torch.cat([sample[~is_changed], witnesses])


def digest(lines: Mapping[Kind, Tensor]) -> int:
    checksum = 0
    for kind in (KEYS, WEIGHTS):
        if kind in lines and len(lines[kind]):
            checksum = zlib.crc32(lines[kind].cpu().flatten().clone().view(torch.uint8).numpy().data, checksum)
    return checksum


def digests(spec: Spec, name: str, lines: Mapping[Kind, Tensor]) -> dict[int, int]:
    """Rows that a lookup computes with are not converted, as another machine may round them otherwise."""
    form = spec.group_of(name).layout.rows
    keys = {kind: values for kind, values in lines.items() if kind == KEYS}
    found = {AS_STORED: digest(lines), KEYS_ALONE: digest(keys)}
    if form.read or form.bits or spec.placement(name) == "columns":
        return found
    for bits, dtype in {32: torch.float32, 16: torch.float16, 8: torch.uint8, 4: torch.uint8, 2: torch.uint8}.items():
        if bits >= 8 or form.dim % (16 // bits) == 0:
            served = RowFormat(form.dim, (BufferFormat("weights", dtype, wide=True),), bits if bits <= 8 else 0)
            found[bits] = digest(keys | {WEIGHTS: stored_as(lines[WEIGHTS], served)})
    return found
