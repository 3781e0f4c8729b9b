"""Turns a keyed call into one that the reference path can take, in operations that are differentiable and pure."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.capacity import as_grown
from ..call.descriptors import COUNTS_AT
from ..call.encoding import parse
from ..call.index import HEAD_LINE
from ..call.keying import CAPACITY, FIRST_TEMPORARY, Newcomers
from ..call.members import member_shape, of_member
from ..call.operands import Operands
from ..library import define
from ..reference.index import TorchKeys, find, first_rows_of, link
from ..reference.locate import Located
from .admission import Admission

_FIRST_VALUE = -1  # as a row's source. 0 stands for zeros, and n for the old row n - 1


def _tables_at(call: Operands, located: Located) -> Tensor:
    return torch.tensor([feature.table for feature in call.group.features], device=call.ids.device)[located.feature]


def _salts(call: Operands) -> Tensor:
    return torch.tensor([table.salt for table in call.group.tables], device=call.ids.device)


def _spans(call: Operands) -> Tensor:
    assert call.group.keying is not None
    capacities = torch.stack([call.counters[at + CAPACITY] for at in call.group.keying.counts_at])
    return torch.stack([capacities.cumsum(0) - capacities, capacities], -1)


def _with_rows(call: Operands, located: Located, rows: Tensor, buffers: Sequence[Tensor]) -> tuple[Operands, Located]:
    """`rows` has each position's row in its table, or a negative number."""
    assert call.group.keying is not None
    tables = _tables_at(call, located)
    zeros = call.group.keying.newcomers is Newcomers.ZEROS
    temporary_rows = (
        [] if zeros else first_rows_of(call.group, call.counters, call.hyper, call.ids, tables, _salts(call))
    )
    row = torch.where((located.row == FIRST_TEMPORARY) & (rows >= 0), _spans(call)[tables, 0] + rows, located.row)
    return dataclasses.replace(call, buffers=buffers, temporary_rows=temporary_rows), located._replace(row=row)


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
    for old, first in zip(
        call.buffers,
        first_rows_of(call.group, call.counters, call.hyper, index[:, 0], tables, _salts(call)),
        strict=False,
    ):
        moved = old.gather(0, (sources - 1).clamp(min=0).expand_as(old))
        buffers.append(torch.where(sources > 0, moved, torch.where(sources == _FIRST_VALUE, first, 0)))
    return *_with_rows(call, located, rows, [*buffers, *stamps]), index, counters


def _admit_keys(
    text: str, group: int, books: list[Tensor], hyper: Tensor, counters: Tensor, ids: Tensor, where: Tensor | None
) -> list[Tensor]:
    """The translated ids, the counters, each row's source, and the `books`, which are the stamps and the index."""
    results = _fake_admit(text, group, books, hyper, counters, ids, where)
    members = tuple(results[0].shape[:-1])
    for member in itertools.product(*map(range, members)):
        own = functools.partial(of_member, members, member)
        rows, new_counters, sources, *new_books = (result[member] for result in results)
        for new, old in zip((new_counters, *new_books), (counters, *books), strict=True):
            new.copy_(own(old))
        sources[:, 0] = torch.arange(1, len(sources) + 1, device=sources.device)
        grown = as_grown(parse(text).groups[group], sources, own(counters).contiguous())
        call = Operands(grown, (), new_books, own(counters), own(hyper), own(ids))
        keys = TorchKeys(call, bags=0)
        found = keys.find(call.counters, call.hyper, call.ids, call.weights, new_books[-1])
        its_where = None if where is None else own(where)
        admission = Admission(keys, found, its_where, new_counters, call.counters, call.hyper, new_books)
        for eviction in admission.evictions:
            eviction.write([sources, *new_books], None)
        new_keys, tables, new_rows = admission.new.listed[:HEAD_LINE]
        sources[new_rows] = _FIRST_VALUE
        link(new_books[-1], keys.descriptors[tables, :COUNTS_AT], new_rows, new_keys)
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
