"""Checksums of tables, by which a delta recognises its earlier state, and ranks check that they have the same rows.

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
from pure_embed_kernels.call.named_buffers import LAST_CHANGED, BufferName, RowValues
from pure_embed_kernels.collectives import from_each_rank
from pure_embed_kernels.memory.placement import read_ahead, rows_at
from pure_embed_kernels.noise import MASK
from pure_embed_kernels.private_torch.tensors import holds_its_values
from pure_embed_kernels.private_torch.transforms import is_plain_eager

from .._history.snapshot import writes_to
from .._history.undo_store import cache_of_memory
from .allocate import stretches
from .read_shards import is_wide
from .spec import Spec
from .state import Embeddings

Checksums: TypeAlias = dict[BufferName, int]  # for each buffer of one table

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FIRST_ROW = 1 << 16  # past every column, so that no row has a column's factor
_KERNEL_FROM = 1 << 16  # fewer elements than this would never repay compiling the kernel

# This caches each leaf's checksums by table and count of in-place writes, so the next delta reads only what changed.
_known: WeakIdKeyDictionary = WeakIdKeyDictionary()


def as_integers(values: Tensor) -> Tensor:
    """Returns the bits, in which NaN equals itself, and 0 differs from -0."""
    return values.view(_INTEGERS[values.itemsize])


def wrapped(number: int) -> int:
    """Returns the int64 that is equal modulo 2**64."""
    return (number + 2**63) % 2**64 - 2**63


def _folded(numbers: Tensor) -> Tensor:
    return numbers ^ ((numbers >> 32) & MASK)


def _factors(numbers: Tensor) -> Tensor:
    """Returns a random factor for each number. They are odd, so that multiplying by one modulo 2**64 loses no bits."""
    return _folded(_folded((numbers + 1) * FIRST_FACTOR) * SECOND_FACTOR) | 1


def row_checksums(values: Tensor, rows: Tensor, first_column: int = 0) -> Tensor:
    """Returns a checksum for each row of `values`. `rows` has their numbers in the table."""
    if values.dtype == torch.uint8 and values.shape[1] % 4 == 0:
        values = values.flatten().clone().view(torch.int32).view(len(values), values.shape[1] // 4)
    bits = as_integers(values.to(rows.device))
    if bits.dtype == torch.int64:  # or two changes of the highest bit would cancel
        bits = _folded(bits)
    columns = torch.arange(first_column, first_column + bits.shape[1], device=rows.device)
    return _weighted_sums(bits, _factors(columns)) * _factors(rows + _FIRST_ROW)


def _weighted_sums(bits: Tensor, factors: Tensor) -> Tensor:
    if bits.numel() < _KERNEL_FROM or not holds_its_values(bits) or not is_plain_eager():
        return (bits * factors).sum(-1)
    from pure_embed_kernels.cpu.checksums import weighted_sums  # imported late, as it loads Numba

    return weighted_sums(bits, factors)


def held_row_checksums(spec: Spec, name: str, buffer_name: BufferName, values: Tensor, rows: Tensor) -> Tensor:
    """Returns `row_checksums` for rows and columns that are numbered as this rank holds them."""
    span, columns = spec.span(name)
    first_row = 0 if spec.tables[name].keyed else span.start
    return row_checksums(values, rows + first_row, columns.start if is_wide(spec, name, buffer_name) else 0)


def checksums_of_rows(spec: Spec, name: str, by_buffer: RowValues, rows: Tensor) -> Checksums:
    """Returns what these rows add to the checksums of a table."""
    return {
        buffer_name: int(held_row_checksums(spec, name, buffer_name, values, rows).sum())
        for buffer_name, values in by_buffer.items()
    }


def replaced(checksums: Checksums, old: Checksums, new: Checksums) -> Checksums:
    """Returns a table's checksums after rows that added `old` to them are replaced by rows that add `new`."""
    return {buffer_name: wrapped(checksums[buffer_name] - old[buffer_name] + new[buffer_name]) for buffer_name in new}


def known_checksums(emb: Embeddings, name: str) -> Checksums | None:
    leaves = emb._spec.group_of(name).named(emb._buffers)
    found = {buffer_name: _known.get(leaf, {}).get((name, writes_to(leaf))) for buffer_name, leaf in leaves.items()}
    return None if None in found.values() else found


def remember(emb: Embeddings, name: str, checksums: Checksums) -> None:
    for buffer_name, leaf in emb._spec.group_of(name).named(emb._buffers).items():
        _known.setdefault(leaf, {})[name, writes_to(leaf)] = checksums[buffer_name]


def checksums_of(emb: Embeddings, name: str, views: RowValues) -> Checksums:
    """Returns the checksums of this rank's shard of a table, which has these views."""
    found = known_checksums(emb, name) or {
        buffer_name: _checksum_of_buffer(emb, name, views, buffer_name) for buffer_name in views
    }
    remember(emb, name, found)
    return found


class _RowChecksums(NamedTuple):
    checksums: Tensor
    step: int  # the step at which they were computed
    writes: int


def _checksum_of_buffer(emb: Embeddings, name: str, views: RowValues, buffer_name: BufferName) -> int:
    """Returns one buffer's checksum. A tracked table says which rows have changed, so only those are read again."""
    spec, view, device = emb._spec, views[buffer_name], emb.device
    now = _RowChecksums(
        checksums=torch.empty(len(view), dtype=torch.int64, device=device),
        step=int(emb.step),
        writes=writes_to(spec.group_of(name).named(emb._buffers)[buffer_name]),
    )
    done = 0
    is_cached = LAST_CHANGED in views and view.shape[1] > 1
    if is_cached:
        cache, cache_key = cache_of_memory(view), (name, view.storage_offset())
        last: _RowChecksums | None = cache.get(cache_key)
        if last is not None and last.step <= now.step and last.writes == now.writes:
            done = min(len(last.checksums), len(view))
            now.checksums[:done] = last.checksums[:done]
            changed = (read_ahead(views[LAST_CHANGED][:done, 0]) > last.step).nonzero()[:, 0].to(device)
            for span in stretches(0, len(changed), view.shape[1], device):
                rows = changed[span]
                now.checksums[rows] = held_row_checksums(spec, name, buffer_name, rows_at(view, rows), rows)

    for span in stretches(done, len(view), view.shape[1], device):
        rows = torch.arange(span.start, span.stop, device=device)
        now.checksums[span] = held_row_checksums(spec, name, buffer_name, read_ahead(view[span]), rows)
    if is_cached:
        cache[cache_key] = now
    return int(now.checksums.sum())


def over_all_ranks(spec: Spec, local: Mapping[str, Checksums], device: torch.device) -> dict[str, Checksums]:
    """Adds up the checksums of each table's shards. All ranks call it together."""
    buffers = [(name, buffer_name) for name in sorted(local) for buffer_name in sorted(local[name])]
    numbers = torch.tensor(
        [local[name][buffer_name] for name, buffer_name in buffers], dtype=torch.int64, device=device
    )
    totals: dict[str, Checksums] = {name: {} for name in local}
    for (name, buffer_name), total in zip(
        buffers, from_each_rank(numbers, spec.all_ranks).sum(0).tolist(), strict=True
    ):
        totals[name][buffer_name] = local[name][buffer_name] if spec.placement(name) == "replicated" else total
    return totals
