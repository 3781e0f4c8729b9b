"""A keyed group's index in plain torch. `call/keying.py` describes it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import noise
from ..call.backend import Finder, Found, NewRows, Unseen
from ..call.counters import SEED
from ..call.descriptors import SALT, TABLE, feature_descriptors, table_descriptors, table_spans
from ..call.header import HEADER_WIDTH
from ..call.keying import FIRST_FACTOR, FIRST_GUEST, FIRST_HEAD, HEADS, LINE_WORDS, NEXT, PADDING, SECOND_FACTOR
from ..call.members import of_member
from ..call.operands import Operands
from ..library import define
from ..places import set_rows
from .first_values import first_rows
from .locate import locate


def head_words(spans: Tensor, keys: Tensor) -> Tensor:
    """Which int32 of the index is the head of each key's chain. `spans` has its table's first row and room."""
    mixed = keys * FIRST_FACTOR
    mixed = (mixed ^ ((mixed >> 32) & noise.MASK)) * SECOND_FACTOR
    line = ((mixed >> 33) & (2**31 - 1)) * spans[..., 1] >> 31
    head = ((mixed >> 17) & 0xFFFF) * HEADS >> 16
    return (spans[..., 0] + line) * LINE_WORDS + FIRST_HEAD + head


def lines_to_link(spans: Tensor, new: NewRows) -> Tensor:
    """The lines of the index that `link` writes to, among -1."""
    heads = head_words(spans.index_select(0, new.tables), new.keys) // LINE_WORDS
    return torch.cat([new.rows, torch.where(new.rows >= 0, heads, -1)])


def _words(index: Tensor) -> Tensor:
    return index.view(-1).view(torch.int32)


def find_rows(index: Tensor, spans: Tensor, keys: Tensor) -> Tensor:
    """Each key's row in its table, or -1. It waits for the device."""
    rows = torch.full_like(keys, -1)
    if not len(index):
        return rows
    spans = spans.expand(len(keys), 2)
    words = _words(index.contiguous())
    (waiting,) = ((spans[:, 1] > 0) & (spans >= 0).all(-1) & (spans.sum(-1) <= len(index))).nonzero(as_tuple=True)
    bound = spans[waiting, 1]
    link = words[head_words(spans[waiting], keys[waiting])].long()
    while len(waiting):
        goes_on = (link > 0) & (link <= bound)
        waiting, row = waiting[goes_on], link[goes_on] - 1
        line = spans[waiting, 0] + row
        is_found = index[line, 0] == keys[waiting]
        rows[waiting[is_found]] = row[is_found]
        link, bound = torch.where(is_found, 0, words[line * LINE_WORDS + NEXT].long()), row
    return rows


def find_for_members(index: Tensor, spans: Tensor, keys: Tensor) -> list[Tensor]:
    (rows,) = _fake_find(index, spans, keys)
    members = tuple(rows.shape[:-1])
    for member in itertools.product(*map(range, members)):
        rows[member] = find_rows(*map(functools.partial(of_member, members, member), (index, spans, keys)))
    return [rows]


def _fake_find(index: Tensor, spans: Tensor, keys: Tensor) -> list[Tensor]:
    members = torch.broadcast_shapes(index.shape[:-2], spans.shape[:-2], keys.shape[:-1])
    return [keys.new_empty((*members, keys.shape[-1]))]


find = define("find_keys", "Tensor index, Tensor spans, Tensor keys", find_for_members, _fake_find)


def first_rows_of(call: Operands, keys: Tensor, tables: Tensor, salts: Tensor) -> list[Tensor]:
    """For the weights and each slot of the call. Where there is no such table, they mean nothing."""
    group = call.group
    assert group.keying is not None
    tables = tables.clamp(max=len(group.tables) - 1)
    key = noise.table_key(call.counters[SEED], 0, salts[tables])
    return first_rows(group.rows, group.keying.origin, key, call.hyper[tables], keys)


def find_all(call: Operands) -> Found:
    group = call.group
    located = locate(group, call.ids.unsqueeze(0))
    is_key = located.bag[0] >= 0
    tables = torch.where(
        is_key, feature_descriptors(group).on(is_key.device)[located.feature[0], TABLE], len(group.tables)
    )
    rows = find_rows(call.buffers[-1], table_spans(group).on(is_key.device)[tables], call.ids)
    (positions,) = (is_key & (rows < 0)).nonzero(as_tuple=True)
    rows[positions] = FIRST_GUEST - torch.arange(len(positions), device=rows.device)
    first, last = call.ids[0], call.ids[len(group.features) * HEADER_WIDTH]
    position = torch.arange(len(rows), device=rows.device)
    ids = torch.where((position >= first) & (position < last), torch.where(is_key, rows, PADDING), call.ids)
    return Found(ids, Unseen(call.ids[positions], tables[positions], positions) if len(positions) else None)


class TorchFind:
    """It takes packed ids."""

    def __call__(self, call: Operands, *, keep_keys: bool = False) -> Found:
        return find_all(call)

    def has_same_keys(self, call: Operands, earlier: Found) -> bool:
        return False  # finding out would wait for the device


class TorchKeys:
    """Its `link` does not wait for the device."""

    def bind_find(self, like: Operands, bags: int) -> Finder:
        return TorchFind()

    def write_first(self, call: Operands, buffers: Sequence[Tensor], new: NewRows) -> None:
        wanted = new.rows >= 0
        salts = table_descriptors(call.group).on(wanted.device)[:, SALT]
        first = first_rows_of(call, new.keys[wanted], new.tables[wanted], salts)
        for buffer, values in zip(buffers, first, strict=False):
            set_rows(buffer, new.rows[wanted], values)

    def link(self, index: Tensor, spans: Tensor, new: NewRows) -> None:
        if not len(index) or not len(new.rows):
            return
        spans = spans[new.tables]
        heads, order = torch.where(new.rows >= 0, head_words(spans, new.keys), -1).sort(stable=True)
        rows = new.rows[order]
        links = (rows - spans[order, 0] + 1).int()
        exists = heads >= 0
        follows = torch.nn.functional.pad(heads[1:] == heads[:-1], (1, 0))
        words = _words(index)
        _put(index.view(-1), rows * index.shape[1], new.keys[order], exists)
        _put(words, rows * LINE_WORDS + NEXT, torch.where(follows, links.roll(1), words[heads.clamp(min=0)]), exists)
        _put(words, heads, links, exists & ~follows.roll(-1))

    def relink(self, index: Tensor, stored: int) -> None:
        index[:, 1:] = 0
        rows = torch.arange(stored, device=index.device)
        spans = torch.tensor([[0, len(index)]], device=index.device)
        self.link(index, spans, NewRows(rows, index[:stored, 0].clone(), torch.zeros_like(rows)))


def _put(words: Tensor, places: Tensor, values: Tensor, wanted: Tensor) -> None:
    """Choosing the wanted ones would wait for the device, so the others add zero, each to a place of its own."""
    places = torch.where(wanted, places, torch.arange(len(places), device=places.device) % len(words))
    words.index_add_(0, places, (values - words[places]) * wanted)
