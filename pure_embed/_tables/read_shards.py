"""Reads rows from the ranks that hold them, a stretch at a time. A whole state is the case of one rank."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels import collectives
from pure_embed_kernels.call.named_buffers import KEYS, WEIGHTS, BufferName, Lines
from pure_embed_kernels.collectives import Ranks, checksum, from_all_ranks, from_each_rank
from pure_embed_kernels.memory.placement import read_ahead, rows_at

from .allocate import stretches
from .spec import Spec


class Block(NamedTuple):
    """A part of a matrix."""

    rows: range
    columns: range

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def within(self, other: Block) -> Block:
        return Block(overlap(self.rows, other.rows), overlap(self.columns, other.columns))

    def view(self, tensor: Tensor, whole: Block) -> Tensor:
        """Returns this part of a tensor that holds `whole`."""
        for axis, (own, outer) in enumerate(zip(self, whole, strict=True)):
            tensor = tensor.narrow(axis, own.start - outer.start if own else 0, len(own))
        return tensor


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def positions_in(ids: Tensor, rows: range) -> range:
    """Returns where the ascending `ids` that are among `rows` lie."""
    return range(*torch.searchsorted(ids, ids.new_tensor([rows.start, rows.stop])).tolist())


def redistributed(
    lines: Tensor, held: Sequence[Block], wanted: Sequence[Block], ranks: Ranks, device: torch.device
) -> Tensor:
    """Each rank has its block of `held` in `lines`, and gets its block of `wanted`. The result may be a view."""
    own_held, own_wanted = held[ranks.rank], wanted[ranks.rank]
    if all(each.within(there).size == each.size for each, there in zip(wanted, held, strict=True)):
        if not own_wanted.size:
            return lines.new_empty(len(own_wanted.rows), len(own_wanted.columns), device=device)
        return read_ahead(own_wanted.view(lines, own_held)).to(device)
    result = lines.new_empty(len(own_wanted.rows), len(own_wanted.columns), device=device)
    outgoing = [[read_ahead(each.within(own_held).view(lines, own_held)).to(device)] for each in wanted]
    incoming = [own_wanted.within(each) for each in held]
    sizes = [block.size for block in incoming]
    arrived = collectives.exchange(outgoing, sizes, result, ranks.process_group)
    for block, piece in zip(incoming, arrived.split(sizes), strict=True):
        block.view(result, own_wanted).copy_(piece.view(len(block.rows), len(block.columns)))
    return result


def blocks_of(spec: Spec, name: str, kind: BufferName, width: int) -> list[Block]:
    """Returns what each rank holds of one of a plain table's buffers, whose lines have this width here."""
    spans = [spec.span(name, rank) for rank in range(spec.all_ranks.size)]
    return [Block(rows, columns if is_wide(spec, name, kind) else range(width)) for rows, columns in spans]


def is_wide(spec: Spec, name: str, kind: BufferName) -> bool:
    """Whether a buffer has an element for each column. Only those are split by columns."""
    group = spec.group_of(name)
    return kind != KEYS and group.layout.rows.wide[group.buffer_names.index(kind)] and not group.layout.rows.bits


def moved_rows(old: Spec, new: Spec, name: str, views: Lines, device: torch.device) -> Iterator[tuple[slice, Lines]]:
    """Yields stretches of what this rank holds of a table under `new`, with what those rows were under `old`.

    Rows and columns that `old` lacks are left out. A keyed table's rows stay on their rank. All ranks call it together.
    """
    table, ranks = old.tables[name], old.all_ranks
    if table.keyed:
        for rows in stretches(0, len(views[WEIGHTS]), table.dim, device):
            yield rows, {kind: read_ahead(view[rows]).to(device) for kind, view in views.items()}
        return
    held = {kind: blocks_of(old, name, kind, view.shape[1]) for kind, view in views.items()}
    shares = [Block(*new.span(name, rank)) for rank in range(ranks.size)]
    shares = [share.within(Block(range(table.rows), range(table.dim))) for share in shares]
    for rows in stretches(0, max(len(share.rows) for share in shares), table.dim, device):
        lines = {}
        for kind, view in views.items():
            columns = None if is_wide(old, name, kind) else range(view.shape[1])
            wanted = [Block(share.rows[rows], columns or share.columns) for share in shares]
            lines[kind] = redistributed(view, held[kind], wanted, ranks, device)
        yield slice(rows.start, rows.start + len(shares[ranks.rank].rows[rows])), lines


def picked(views: Lines, rows: Tensor) -> dict[BufferName, Tensor]:
    return {kind: rows_at(view, rows) for kind, view in views.items()}


def rows_everywhere(spec: Spec, name: str, views: Lines, rows: Tensor) -> Lines:
    """Returns whole rows on every rank: ascending ones of a plain table, or each rank's own of a keyed one."""
    ranks = spec.all_ranks
    if spec.placement(name) == "replicated":
        return picked(views, rows)
    if spec.tables[name].keyed:
        return {kind: from_all_ranks(rows_at(view, rows), ranks) for kind, view in views.items()}
    lines = {}
    for kind, view in views.items():
        blocks = blocks_of(spec, name, kind, view.shape[1])
        held = [Block(positions_in(rows, block.rows), block.columns) for block in blocks]
        own = rows[held[ranks.rank].rows.start : held[ranks.rank].rows.stop] - blocks[ranks.rank].rows.start
        whole = Block(range(len(rows)), range(max(block.columns.stop for block in blocks)))
        lines[kind] = redistributed(rows_at(view, own), held, [whole] * ranks.size, ranks, rows.device)
    return lines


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
        if odd := [rank for rank, code in enumerate(by_rank) if code != by_rank[0]]:
            raise ValueError(f"All ranks must have one model, but ranks 0 and {odd[0]} differ in {what}.")
