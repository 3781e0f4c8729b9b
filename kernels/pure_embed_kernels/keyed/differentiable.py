"""Turns a keyed call into one that the reference path can take, in operations that are differentiable and pure."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..call.capacity import as_grown
from ..call.descriptors import COUNTS_AT
from ..call.key_index import CAPACITY, FIRST_TEMPORARY, UnseenKeys
from ..call.key_kernels import HEAD_ROW
from ..call.layout import Group, kept_with_group
from ..call.layout_json import parse, text_of
from ..call.operands import NO_WEIGHTS, Operands
from ..call.row_format import BufferFormat, RowFormat
from ..call.vmap_axes import each_member, member_shape
from ..define_operator import define
from ..reference.key_index import TorchKeys, find, first_rows_of, link
from ..reference.locate import Located
from .admission import Admission

_FIRST_VALUE = -1  # as a row's source. 0 stands for zeros, and n for the old row n - 1


def _tables_at(call: Operands, located: Located) -> Tensor:
    return torch.tensor([feature.table for feature in call.group.features], device=call.ids.device)[located.feature]


def _salts(call: Operands) -> Tensor:
    return torch.tensor([table.salt for table in call.group.tables], device=call.ids.device)


def _spans(call: Operands) -> Tensor:
    """Returns each table's first row and capacity, `[tables, 2]`."""
    assert call.group.keying is not None
    capacities = torch.stack([call.counters[start + CAPACITY] for start in call.group.keying.counts_at])
    return torch.stack([capacities.cumsum(0) - capacities, capacities], -1)


def _at_rows(call: Operands, located: Located, rows: Tensor) -> Located:
    """Returns `located` with its keys at `rows`, which has each position's row in its table, or a negative number."""
    first_rows = _spans(call)[_tables_at(call, located), 0]
    return located._replace(
        row=torch.where((located.row == FIRST_TEMPORARY) & (rows >= 0), first_rows + rows, located.row)
    )


def with_found_rows(call: Operands, located: Located) -> Located:
    """Returns `located` with the rows of the stored keys. Any other key keeps the row `FIRST_TEMPORARY`."""
    (rows,) = find(call.index, _spans(call)[_tables_at(call, located)], call.ids)
    return _at_rows(call, located, rows)


def with_temporary_rows(call: Operands, located: Located, buffers: Sequence[Tensor]) -> Operands:
    assert call.group.keying is not None
    if call.group.keying.unseen_keys is UnseenKeys.ZEROS:
        return dataclasses.replace(call, buffers=buffers)
    rows = first_rows_of(call.group, call.counters, call.hyper, call.ids, _tables_at(call, located), _salts(call))
    return dataclasses.replace(call, buffers=buffers, temporary_rows=rows)


def for_reading(call: Operands, located: Located) -> tuple[Operands, Located]:
    return with_temporary_rows(call, located, list(call.state.row_buffers.values())), with_found_rows(call, located)


def for_updating(call: Operands, located: Located, where: Tensor | None) -> tuple[Operands, Located, Tensor, Tensor]:
    """Returns the call and its rows once the new keys are stored, and the index and counters that go with them."""
    learned = len(call.group.rows.learned)
    stamps_and_index = list(call.buffers[learned:])
    rows, counters, sources, *stamps, index = _admit(
        text_of(call.group), stamps_and_index, call.hyper.detach(), call.counters, call.ids, where
    )
    row = torch.arange(index.shape[0], device=index.device)
    tables = (row.unsqueeze(-1) >= _spans(call)[1:, 0]).sum(-1)
    buffers = []
    first_values = first_rows_of(call.group, call.counters, call.hyper, index[:, 0], tables, _salts(call))
    for old, first in zip(call.buffers, first_values, strict=False):
        moved = old.gather(0, (sources - 1).clamp(min=0).expand_as(old))
        buffers.append(torch.where(sources > 0, moved, torch.where(sources == _FIRST_VALUE, first, 0)))
    return with_temporary_rows(call, located, [*buffers, *stamps]), _at_rows(call, located, rows), index, counters


def _admit_keys(
    text: str, stamps_and_index: list[Tensor], hyper: Tensor, counters: Tensor, ids: Tensor, where: Tensor | None
) -> list[Tensor]:
    """Returns the translated ids, the new counters, each row's source, and the new stamps and index."""
    members = member_shape(counters, stamps_and_index, [hyper, ids], [] if where is None else [where])
    return each_member(
        functools.partial(_admit_for_one, parse(text).groups[0]), members, stamps_and_index, hyper, counters, ids, where
    )


def _admit_for_one(
    group: Group, stamps_and_index: list[Tensor], hyper: Tensor, counters: Tensor, ids: Tensor, where: Tensor | None
) -> list[Tensor]:
    new_counters, *new_stamps_and_index = (
        tensor.clone(memory_format=torch.contiguous_format) for tensor in (counters, *stamps_and_index)
    )
    sources = torch.arange(1, len(stamps_and_index[0]) + 1, device=counters.device).unsqueeze(-1)
    grown = as_grown(_with_sources_as_weights(group), sources, counters.contiguous())
    call = Operands(grown, (), [sources, *new_stamps_and_index], counters, hyper, ids)
    keys = TorchKeys(call, bags=0)
    found = keys.find(counters, hyper, ids, NO_WEIGHTS, call.index)
    admission = Admission(keys, found, where, new_counters, counters, hyper, call.buffers)
    for eviction in admission.evictions:
        eviction.write(call.buffers, None)
    new_keys, tables, new_rows = admission.new.listed[:HEAD_ROW]
    sources[new_rows] = _FIRST_VALUE
    link(call.index, keys.descriptors[tables, :COUNTS_AT], new_rows, new_keys)
    return [found.ids, new_counters, sources, *new_stamps_and_index]


@kept_with_group
def _with_sources_as_weights(group: Group) -> Group:
    """Returns a group in which each row holds the number of its source, so that an eviction says what it has moved."""
    stamps = group.rows.buffers[len(group.rows.learned) :]
    sources = BufferFormat("sources", torch.int64, wide=False)
    return dataclasses.replace(group, rows=RowFormat(dim=1, buffers=(sources, *stamps)))


def _fake_admit(
    text: str, stamps_and_index: list[Tensor], hyper: Tensor, counters: Tensor, ids: Tensor, where: Tensor | None
) -> list[Tensor]:
    members = member_shape(counters, stamps_and_index, [hyper, ids], [] if where is None else [where])
    sources_shape = stamps_and_index[0].shape[-2], 1
    shapes = [ids.shape[-1:], counters.shape[-1:], sources_shape, *(buffer.shape[-2:] for buffer in stamps_and_index)]
    return [counters.new_empty((*members, *shape)) for shape in shapes]


# Exported programs give arguments by name, so the schema must keep its older name for `stamps_and_index`.
_admit = define(
    "admit_keys",
    "str layout, Tensor[] books, Tensor hyper, Tensor counters, Tensor ids, Tensor? where",
    _admit_keys,
    _fake_admit,
)
