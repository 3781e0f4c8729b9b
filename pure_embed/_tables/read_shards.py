"""Reads rows from the ranks that hold them, a chunk at a time. A state that is not sharded counts as one rank."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels import collectives
from pure_embed_kernels.call.named_buffers import KEYS, WEIGHTS, BufferName, RowValues
from pure_embed_kernels.collectives import Ranks, checksum, from_all_ranks, from_each_rank
from pure_embed_kernels.memory.placement import read_ahead, rows_at

from .allocate import stretches
from .spec import Spec


class Block(NamedTuple):
    """A rectangle within a matrix."""

    rows: range
    columns: range

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def within(self, other: Block) -> Block:
        return Block(overlap(self.rows, other.rows), overlap(self.columns, other.columns))

    def view(self, tensor: Tensor, whole: Block) -> Tensor:
        """Returns this block of a tensor that holds the block `whole`."""
        for axis, (inner, outer) in enumerate(zip(self, whole, strict=True)):
            tensor = tensor.narrow(axis, inner.start - outer.start if inner else 0, len(inner))
        return tensor


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def positions_in(ids: Tensor, rows: range) -> range:
    """Returns where the ascending `ids` that are among `rows` lie."""
    return range(*torch.searchsorted(ids, ids.new_tensor([rows.start, rows.stop])).tolist())


def redistributed(
    values: Tensor, held: Sequence[Block], wanted: Sequence[Block], ranks: Ranks, device: torch.device
) -> Tensor:
    """Returns this rank's block of `wanted`, given each rank's block of `held` in `values`. It may be a view."""
    held_here, wanted_here = held[ranks.rank], wanted[ranks.rank]
    if all(block.within(source).size == block.size for block, source in zip(wanted, held, strict=True)):
        if not wanted_here.size:
            return values.new_empty(len(wanted_here.rows), len(wanted_here.columns), device=device)
        return read_ahead(wanted_here.view(values, held_here)).to(device)
    result = values.new_empty(len(wanted_here.rows), len(wanted_here.columns), device=device)
    outgoing = [[read_ahead(block.within(held_here).view(values, held_here)).to(device)] for block in wanted]
    incoming = [wanted_here.within(block) for block in held]
    sizes = [block.size for block in incoming]
    arrived = collectives.exchange(outgoing, sizes, result, ranks.process_group)
    for block, piece in zip(incoming, arrived.split(sizes), strict=True):
        block.view(result, wanted_here).copy_(piece.view(len(block.rows), len(block.columns)))
    return result


def blocks_of(spec: Spec, name: str, buffer_name: BufferName, width: int) -> list[Block]:
    """Returns what each rank holds of one of a plain table's buffers, whose rows have this width on this rank."""
    spans = [spec.span(name, rank) for rank in range(spec.all_ranks.size)]
    return [Block(rows, columns if is_wide(spec, name, buffer_name) else range(width)) for rows, columns in spans]


def is_wide(spec: Spec, name: str, buffer_name: BufferName) -> bool:
    """Returns whether a buffer has an element for each column. Only such buffers are split by columns."""
    group = spec.group_of(name)
    return (
        buffer_name != KEYS
        and group.layout.rows.wide[group.buffer_names.index(buffer_name)]
        and not group.layout.rows.bits
    )


def moved_rows(
    old: Spec, new: Spec, name: str, views: RowValues, device: torch.device
) -> Iterator[tuple[slice, RowValues]]:
    """Yields stretches of what this rank holds of a table under `new`, with what those rows were under `old`.

    Rows and columns that `old` lacks are left out. A keyed table's rows stay on their rank. All ranks call it together.
    """
    table, ranks = old.tables[name], old.all_ranks
    if table.keyed:
        for rows in stretches(0, len(views[WEIGHTS]), table.dim, device):
            yield rows, {buffer_name: read_ahead(view[rows]).to(device) for buffer_name, view in views.items()}
        return
    held = {buffer_name: blocks_of(old, name, buffer_name, view.shape[1]) for buffer_name, view in views.items()}
    shares = [Block(*new.span(name, rank)) for rank in range(ranks.size)]
    shares = [share.within(Block(range(table.rows), range(table.dim))) for share in shares]
    for rows in stretches(0, max(len(share.rows) for share in shares), table.dim, device):
        by_buffer = {}
        for buffer_name, view in views.items():
            columns = None if is_wide(old, name, buffer_name) else range(view.shape[1])
            wanted = [Block(share.rows[rows], columns or share.columns) for share in shares]
            by_buffer[buffer_name] = redistributed(view, held[buffer_name], wanted, ranks, device)
        yield slice(rows.start, rows.start + len(shares[ranks.rank].rows[rows])), by_buffer


def picked(views: RowValues, rows: Tensor) -> dict[BufferName, Tensor]:
    return {buffer_name: rows_at(view, rows) for buffer_name, view in views.items()}


def rows_everywhere(spec: Spec, name: str, views: RowValues, rows: Tensor) -> RowValues:
    """Returns whole rows on every rank. `rows` ascend for a plain table, and are this rank's for a keyed one."""
    ranks = spec.all_ranks
    if spec.placement(name) == "replicated":
        return picked(views, rows)
    if spec.tables[name].keyed:
        return {buffer_name: from_all_ranks(rows_at(view, rows), ranks) for buffer_name, view in views.items()}
    by_buffer = {}
    for buffer_name, view in views.items():
        blocks = blocks_of(spec, name, buffer_name, view.shape[1])
        held = [Block(positions_in(rows, block.rows), block.columns) for block in blocks]
        positions = held[ranks.rank].rows
        local_rows = rows[positions.start : positions.stop] - blocks[ranks.rank].rows.start
        whole = Block(range(len(rows)), range(max(block.columns.stop for block in blocks)))
        by_buffer[buffer_name] = redistributed(
            rows_at(view, local_rows), held, [whole] * ranks.size, ranks, rows.device
        )
    return by_buffer


def held_ids(spec: Spec, name: str, count: int, device: torch.device) -> Tensor:
    """Returns those of the first `count` ids or keys of a table that belong on this rank."""
    found = [torch.empty(0, dtype=torch.int64, device=device)]
    for span in stretches(0, count, 1, device):
        ids = torch.arange(span.start, span.stop, device=device)
        found.append(ids[spec.holds(name, ids)])
    return torch.cat(found)


def require_equal(ranks: Ranks, device: torch.device, facts: Mapping[str, object]) -> None:
    """Raises on all ranks unless they have the same facts, which are tensors or have the same text everywhere."""
    if ranks.size == 1:
        return
    codes = from_each_rank(torch.tensor(list(map(checksum, facts.values())), device=device), ranks)
    for what, by_rank in zip(facts, codes.T.tolist(), strict=True):
        if differing := [rank for rank, code in enumerate(by_rank) if code != by_rank[0]]:
            raise ValueError(f"All ranks must have one model, but ranks 0 and {differing[0]} differ in {what}.")
