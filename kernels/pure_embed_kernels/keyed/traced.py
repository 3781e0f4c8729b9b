"""Turns a keyed call into one that the reference path can take, in operations that are differentiable and pure."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.backend import NewRows, keep_nothing
from ..call.encoding import parse
from ..call.keying import FIRST_GUEST, ROOM, Newcomers
from ..call.members import member_shape, of_member
from ..call.operands import Operands
from ..library import define
from ..reference.index import TorchKeys, find, find_all, first_rows_of
from ..reference.locate import Located
from .admission import Admission
from .rooms import sized

_FIRST_VALUE = -1  # as a row's source. 0 stands for zeros, and n for the old row n - 1


def _tables_at(call: Operands, located: Located) -> Tensor:
    return torch.tensor([feature.table for feature in call.group.features], device=call.ids.device)[located.feature]


def _salts(call: Operands) -> Tensor:
    return torch.tensor([table.salt for table in call.group.tables], device=call.ids.device)


def _spans(call: Operands) -> Tensor:
    assert call.group.keying is not None
    rooms = torch.stack([call.counters[at + ROOM] for at in call.group.keying.census])
    return torch.stack([rooms.cumsum(0) - rooms, rooms], -1)


def _with_rows(call: Operands, located: Located, rows: Tensor, buffers: Sequence[Tensor]) -> tuple[Operands, Located]:
    """`rows` has each position's row in its table, or a negative number."""
    assert call.group.keying is not None
    tables = _tables_at(call, located)
    zeros = call.group.keying.newcomers is Newcomers.ZEROS
    guests = [] if zeros else first_rows_of(call, call.ids, tables, _salts(call))
    row = torch.where((located.row == FIRST_GUEST) & (rows >= 0), _spans(call)[tables, 0] + rows, located.row)
    return dataclasses.replace(call, buffers=buffers, guests=guests), located._replace(row=row)


def for_reading(call: Operands, located: Located) -> tuple[Operands, Located]:
    (rows,) = find(call.buffers[-1], _spans(call)[_tables_at(call, located)], call.ids)
    return _with_rows(call, located, rows, call.buffers[:-1])


def for_updating(
    text: str, number: int, call: Operands, located: Located, where: Tensor | None
) -> tuple[Operands, Located, Tensor, Tensor]:
    """With the new keys stored. Also the index and the counters that go with that."""
    learned = len(call.group.rows.learned)
    books = list(call.buffers[learned:])
    rows, counters, sources, *stamps, index = _admit(
        text, number, books, call.hyper.detach(), call.counters, call.ids, where
    )
    row = torch.arange(index.shape[0], device=index.device)
    tables = (row.unsqueeze(-1) >= _spans(call)[1:, 0]).sum(-1)
    buffers = []
    for old, first in zip(call.buffers, first_rows_of(call, index[:, 0], tables, _salts(call)), strict=False):
        moved = old.gather(0, (sources - 1).clamp(min=0).expand_as(old))
        buffers.append(torch.where(sources > 0, moved, torch.where(sources == _FIRST_VALUE, first, 0)))
    return *_with_rows(call, located, rows, [*buffers, *stamps]), index, counters


class _NotingSources(TorchKeys):
    def write_first(self, call: Operands, buffers: Sequence[Tensor], new: NewRows) -> None:
        buffers[0][new.rows[new.rows >= 0]] = _FIRST_VALUE


def _admit_keys(
    text: str, group: int, books: list[Tensor], hyper: Tensor, counters: Tensor, ids: Tensor, where: Tensor | None
) -> list[Tensor]:
    """The translated ids, the counters, each row's source, and the `books`, which are the stamps and the index."""
    results = _fake_admit(text, group, books, hyper, counters, ids, where)
    members = tuple(results[0].shape[:-1])
    kernels = _NotingSources()
    for member in itertools.product(*map(range, members)):
        own = functools.partial(of_member, members, member)
        rows, new_counters, sources, *new_books = (result[member] for result in results)
        for new, old in zip((new_counters, *new_books), (counters, *books), strict=True):
            new.copy_(own(old))
        sources[:, 0] = torch.arange(1, len(sources) + 1, device=sources.device)
        described = sized(parse(text).groups[group], sources, own(counters).contiguous())
        call = Operands(described, (), new_books, own(counters), own(hyper), own(ids))
        found = find_all(call)
        if found.unseen is not None:
            admission = Admission(
                call, found.ids, found.unseen, None if where is None else own(where), new_counters, is_roomy=False
            )
            admission.write([sources, *new_books], keep_nothing, kernels)
        rows.copy_(found.ids)
    return results


def _fake_admit(
    text: str, group: int, books: list[Tensor], hyper: Tensor, counters: Tensor, ids: Tensor, where: Tensor | None
) -> list[Tensor]:
    members = member_shape(counters, books, [hyper, ids], [] if where is None else [where])
    shapes = [ids.shape[-1:], counters.shape[-1:], (books[0].shape[-2], 1), *(book.shape[-2:] for book in books)]
    return [counters.new_empty((*members, *shape)) for shape in shapes]


_admit = define(
    "admit_keys",
    "str layout, int group, Tensor[] books, Tensor hyper, Tensor counters, Tensor ids, Tensor? where",
    _admit_keys,
    _fake_admit,
)
