"""Checksums of tables, by which a delta knows its earlier state, and ranks that they have the same rows.

A checksum is the sum of all of a buffer's bits, each times random factors for its row and its column, modulo 2**64. So
those of shards add up, and one can be brought up to date from the rows that changed.

A quantized copy has lost the bits that deltas are made from. So it keeps its *source offset*: the checksum of the table
that it was made from, less its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pure_embed_kernels.call.key_index import FIRST_FACTOR, SECOND_FACTOR
from pure_embed_kernels.call.named_buffers import LAST_CHANGED, BufferName, Lines
from pure_embed_kernels.collectives import from_each_rank
from pure_embed_kernels.memory.placement import read_ahead, rows_at
from pure_embed_kernels.noise import MASK
from pure_embed_kernels.private_torch.tensors import holds_its_values
from pure_embed_kernels.private_torch.transforms import is_plain_eager

from .._history.snapshot import writes_to
from .._history.undo_store import notes_on_rows
from .allocate import stretches
from .read_shards import is_wide
from .spec import Spec
from .state import Embeddings

Checksums: TypeAlias = dict[BufferName, int]  # of one table's buffers

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FIRST_ROW = 1 << 16  # past every column, so that no row has a column's factor
_KERNEL_FROM = 1 << 16  # elements. Fewer would never repay compiling it

# For each leaf, by table and count of in-place writes. So the next delta reads only what has changed.
_known: WeakIdKeyDictionary = WeakIdKeyDictionary()


def as_integers(lines: Tensor) -> Tensor:
    """Returns the bits, in which NaN equals itself, and 0 differs from -0."""
    return lines.view(_INTEGERS[lines.itemsize])


def wrapped(number: int) -> int:
    """Returns the int64 that is equal modulo 2**64."""
    return (number + 2**63) % 2**64 - 2**63


def _folded(numbers: Tensor) -> Tensor:
    return numbers ^ ((numbers >> 32) & MASK)


def _factors(numbers: Tensor) -> Tensor:
    """They are odd, so that a product with one loses nothing."""
    return _folded(_folded((numbers + 1) * FIRST_FACTOR) * SECOND_FACTOR) | 1


def row_checksums(lines: Tensor, rows: Tensor, first_column: int = 0) -> Tensor:
    """Returns one for each of `lines`, which are these rows of a table."""
    if lines.dtype == torch.uint8 and lines.shape[1] % 4 == 0:
        lines = lines.flatten().clone().view(torch.int32).view(len(lines), lines.shape[1] // 4)
    bits = as_integers(lines.to(rows.device))
    if bits.dtype == torch.int64:  # or two changes of the highest bit would cancel
        bits = _folded(bits)
    columns = torch.arange(first_column, first_column + bits.shape[1], device=rows.device)
    return _weighted_sums(bits, _factors(columns)) * _factors(rows + _FIRST_ROW)


def _weighted_sums(bits: Tensor, factors: Tensor) -> Tensor:
    if bits.numel() < _KERNEL_FROM or not holds_its_values(bits) or not is_plain_eager():
        return (bits * factors).sum(-1)
    from pure_embed_kernels.cpu.checksums import weighted_sums  # which imports Numba

    return weighted_sums(bits, factors)


def of_held_rows(spec: Spec, name: str, kind: BufferName, lines: Tensor, rows: Tensor) -> Tensor:
    """`row_checksums` for rows and columns that are numbered as this rank holds them."""
    span, columns = spec.span(name)
    first_row = 0 if spec.tables[name].keyed else span.start
    return row_checksums(lines, rows + first_row, columns.start if is_wide(spec, name, kind) else 0)


def total_of(spec: Spec, name: str, lines: Lines, rows: Tensor) -> Checksums:
    """Returns what these rows add to the checksums of a table."""
    return {kind: int(of_held_rows(spec, name, kind, values, rows).sum()) for kind, values in lines.items()}


def replaced(checksums: Checksums, old: Checksums, new: Checksums) -> Checksums:
    return {kind: wrapped(checksums[kind] - old[kind] + new[kind]) for kind in new}


def known_checksums(emb: Embeddings, name: str) -> Checksums | None:
    leaves = emb._spec.group_of(name).named(emb._buffers)
    found = {kind: _known.get(leaf, {}).get((name, writes_to(leaf))) for kind, leaf in leaves.items()}
    return None if None in found.values() else found


def remember(emb: Embeddings, name: str, checksums: Checksums) -> None:
    for kind, leaf in emb._spec.group_of(name).named(emb._buffers).items():
        _known.setdefault(leaf, {})[name, writes_to(leaf)] = checksums[kind]


def checksums_of(emb: Embeddings, name: str, views: Lines) -> Checksums:
    """Returns those of this rank's part of a table, which has these views."""
    found = known_checksums(emb, name) or {kind: _of_buffer(emb, name, views, kind) for kind in views}
    remember(emb, name, found)
    return found


class _ByRow(NamedTuple):
    checksums: Tensor
    step: int  # at which they were right
    writes: int


def _of_buffer(emb: Embeddings, name: str, views: Lines, kind: BufferName) -> int:
    """A tracked table says which rows have changed, so it keeps the checksums of the others from the last time."""
    spec, view, device = emb._spec, views[kind], emb.device
    now = _ByRow(
        torch.empty(len(view), dtype=torch.int64, device=device),
        int(emb.step),
        writes_to(spec.group_of(name).named(emb._buffers)[kind]),
    )
    done = 0
    if LAST_CHANGED in views and view.shape[1] > 1:
        notes, place = notes_on_rows(view), (name, view.storage_offset())
        last: _ByRow | None = notes.get(place)
        if last is not None and last.step <= now.step and last.writes == now.writes:
            done = min(len(last.checksums), len(view))
            now.checksums[:done] = last.checksums[:done]
            changed = (read_ahead(views[LAST_CHANGED][:done, 0]) > last.step).nonzero()[:, 0].to(device)
            for span in stretches(0, len(changed), view.shape[1], device):
                rows = changed[span]
                now.checksums[rows] = of_held_rows(spec, name, kind, rows_at(view, rows), rows)

    for span in stretches(done, len(view), view.shape[1], device):
        rows = torch.arange(span.start, span.stop, device=device)
        now.checksums[span] = of_held_rows(spec, name, kind, read_ahead(view[span]), rows)
    if LAST_CHANGED in views and view.shape[1] > 1:
        notes[place] = now
    return int(now.checksums.sum())


def over_all_ranks(spec: Spec, own: Mapping[str, Checksums], device: torch.device) -> dict[str, Checksums]:
    """Adds up those of a table's shards. All ranks call it together."""
    places = [(name, kind) for name in sorted(own) for kind in sorted(own[name])]
    numbers = torch.tensor([own[name][kind] for name, kind in places], dtype=torch.int64, device=device)
    found: dict[str, Checksums] = {name: {} for name in own}
    for (name, kind), total in zip(places, from_each_rank(numbers, spec.all_ranks).sum(0).tolist(), strict=True):
        found[name][kind] = own[name][kind] if spec.placement(name) == "replicated" else total
    return found
