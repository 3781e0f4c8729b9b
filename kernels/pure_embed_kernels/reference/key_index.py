"""The index of a keyed group in plain torch. `call/key_index.py` describes the index."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import noise
from ..call.counters import SEED, STEP
from ..call.descriptors import (
    ADMISSION_SALT,
    COUNTS_AT,
    INDEX_ROWS,
    INDEX_START,
    KEY_SALT,
    TABLE,
    THRESHOLD,
    feature_descriptors,
    keyed_descriptors,
)
from ..call.header import HEADER_WIDTH
from ..call.key_index import (
    FIRST_FACTOR,
    FIRST_HEAD,
    FIRST_TEMPORARY,
    HEADS,
    INDEX_ROW_WORDS,
    NEXT,
    PADDING,
    REFUSED,
    SECOND_FACTOR,
    STORED,
    UnseenKeys,
)
from ..call.key_kernels import HEAD_ROW, KEY, KEY_TABLE, NEW_HEIGHT, Found, KeyChange, NewKeys
from ..call.layout import Group
from ..call.operands import Operands
from ..call.row_format import FROZEN
from ..call.vmap_axes import each_member
from ..define_operator import define
from ..memory.placement import set_rows
from .first_values import first_rows
from .locate import locate
from .ordering import by_table_and_key, first_of_repeats


def head_words(spans: Tensor, keys: Tensor) -> Tensor:
    """Returns which int32 of the index heads each key's chain. `spans` has its table's first row and capacity."""
    mixed = keys * FIRST_FACTOR
    mixed = (mixed ^ ((mixed >> 32) & noise.MASK)) * SECOND_FACTOR
    index_row = ((mixed >> 33) & (2**31 - 1)) * spans[..., 1] >> 31
    head = ((mixed >> 17) & 0xFFFF) * HEADS >> 16
    return (spans[..., 0] + index_row) * INDEX_ROW_WORDS + FIRST_HEAD + head


def _words(index: Tensor) -> Tensor:
    return index.view(-1).view(torch.int32)


def find_rows(index: Tensor, spans: Tensor, keys: Tensor) -> Tensor:
    """Returns each key's row in its table, or -1. It waits for the device."""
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
        index_row = spans[waiting, 0] + row
        is_found = index[index_row, 0] == keys[waiting]
        rows[waiting[is_found]] = row[is_found]
        link, bound = torch.where(is_found, 0, words[index_row * INDEX_ROW_WORDS + NEXT].long()), row
    return rows


def find_for_members(index: Tensor, spans: Tensor, keys: Tensor) -> list[Tensor]:
    members = torch.broadcast_shapes(index.shape[:-2], spans.shape[:-2], keys.shape[:-1])
    return each_member(lambda *arguments: [find_rows(*arguments)], members, index, spans, keys)


def _fake_find(index: Tensor, spans: Tensor, keys: Tensor) -> list[Tensor]:
    members = torch.broadcast_shapes(index.shape[:-2], spans.shape[:-2], keys.shape[:-1])
    return [keys.new_empty((*members, keys.shape[-1]))]


find = define("find_keys", "Tensor index, Tensor spans, Tensor keys", find_for_members, _fake_find)


def first_rows_of(
    group: Group, counters: Tensor, hyper: Tensor, keys: Tensor, tables: Tensor, salts: Tensor
) -> list[Tensor]:
    """Returns the first weights and slots of these keys. An entry that names no table gets arbitrary values."""
    assert group.keying is not None
    tables = tables.clamp(max=len(group.tables) - 1)
    key = noise.table_key(counters[SEED], 0, salts[tables])
    return first_rows(group.rows, group.keying.origin, key, hyper[tables], keys)


class TorchKeys:
    """The `KeyKernels` in plain torch. They take packed ids, and wait for the device."""

    def __init__(self, like: Operands, bags: int) -> None:
        self.group = like.group
        self.descriptors = keyed_descriptors(like.group).on(like.ids.device)

    def find(self, counters: Tensor, hyper: Tensor, ids: Tensor, weights: Tensor, index: Tensor) -> Found:
        group = self.group
        located = locate(group, ids.unsqueeze(0))
        is_key = located.bag[0] >= 0
        tables = feature_descriptors(group).on(ids.device)[located.feature[0], TABLE]
        tables = torch.where(is_key, tables, len(group.tables))
        rows = find_rows(index, self.descriptors[tables, :COUNTS_AT], ids)
        (positions,) = (is_key & (rows < 0)).nonzero(as_tuple=True)
        rows[positions] = FIRST_TEMPORARY - torch.arange(len(positions), device=ids.device)
        first, last = ids[0], ids[len(group.features) * HEADER_WIDTH]
        position = torch.arange(len(rows), device=ids.device)
        translated = torch.where((position >= first) & (position < last), torch.where(is_key, rows, PADDING), ids)
        return Found(translated, torch.stack([ids[positions], tables[positions], positions]), len(positions))

    def first_values(self, found: Found, counters: Tensor, hyper: Tensor) -> list[Tensor]:
        keys, tables, _ = found.unseen[:, : found.count]
        return first_rows_of(self.group, counters, hyper, keys, tables, self.descriptors[:, KEY_SALT])

    def admit(
        self, found: Found, counters: Tensor, hyper: Tensor, where: Tensor | None, new_counters: Tensor
    ) -> TorchAdmitted:
        unseen = found.unseen[:, by_table_and_key(found.unseen[KEY_TABLE], found.unseen[KEY], len(self.group.tables))]
        keys, tables, _ = unseen
        is_first = first_of_repeats(tables, keys)
        is_wanted = (hyper[tables, FROZEN] == 0) & (True if where is None else where)
        described = self.descriptors[tables]
        table_keys = noise.table_key(counters[SEED], counters[STEP] + 1, described[:, KEY_SALT] + ADMISSION_SALT)
        passes_draw = noise.absorb(noise.absorb(table_keys, keys >> 32), keys) < described[:, THRESHOLD]
        new_counters.index_add_(0, described[:, COUNTS_AT] + REFUSED, (is_first & is_wanted & ~passes_draw).long())
        is_admitted = is_wanted & passes_draw
        return TorchAdmitted(self, counters, hyper, unseen[:, is_admitted], is_first[is_admitted])

    @staticmethod
    def relink(index: Tensor, stored: int) -> None:
        index[:, 1:] = 0
        rows = torch.arange(stored, device=index.device)
        span = torch.tensor([0, len(index)], device=index.device)
        link(index, span.expand(stored, 2), rows, index[:stored, 0].clone())

    @staticmethod
    def mend(index: Tensor, change: KeyChange, keep: Callable[[Tensor], None]) -> None:
        """Rebuilds each chain that changes, as a chain must be in order of row."""
        leaving, rows, keys = change
        span = keys.new_tensor([0, len(index)])
        heads = head_words(span, torch.cat([index[leaving, 0], keys])).unique()
        chained = _rows_of_chains(index, heads)
        keep(torch.cat([chained, rows, heads // INDEX_ROW_WORDS]))
        staying = chained[~torch.isin(chained, leaving)]
        all_rows, order = torch.cat([staying, rows]).sort()
        all_keys = torch.cat([index[staying, 0], keys])[order]
        _empty_chains(index, heads, chained)
        link(index, span.expand(len(all_rows), 2), all_rows, all_keys)


class TorchAdmitted:
    def __init__(self, keys: TorchKeys, counters: Tensor, hyper: Tensor, admitted: Tensor, is_first: Tensor) -> None:
        """`admitted` lists keys as `Found` does, with repeats, in order of table and key."""
        self.group = group = keys.group
        assert group.keying is not None
        self.counters = counters
        self.hyper = hyper
        self.descriptors = keys.descriptors
        self.admitted = admitted
        self.is_first = is_first
        self.only_numbers = self.is_known_to_fit = group.keying.unseen_keys is UnseenKeys.NUMBERED
        self.by_table = admitted[KEY_TABLE, is_first].bincount(minlength=len(group.tables))

    def counts(self) -> list[int]:
        return self.by_table.tolist()

    def number(self, index: Tensor, ids: Tensor, new_counters: Tensor) -> NewKeys:
        keys, tables, positions = self.admitted
        described = self.descriptors[tables]
        first = described[:, INDEX_ROWS] if self.only_numbers else new_counters[described[:, COUNTS_AT] + STORED]
        of_earlier_tables = (self.by_table.cumsum(0) - self.by_table)[tables]
        rows = first + self.is_first.cumsum(0) - 1 - of_earlier_tables
        ids[positions] = rows
        if self.only_numbers:
            return NewKeys(keys.new_empty(NEW_HEIGHT, 0), self.group.rows)
        new_counters.index_add_(0, self.descriptors[:-1, COUNTS_AT] + STORED, self.by_table)
        rows = rows + described[:, INDEX_START]
        heads = head_words(described[:, :COUNTS_AT], keys) // INDEX_ROW_WORDS
        listed = torch.cat([torch.stack([keys, tables, rows, heads]), index[rows].T, index[heads].T])[:, self.is_first]
        return NewKeys(listed, self.group.rows)

    def store(self, buffers: Sequence[Tensor], new: NewKeys) -> None:
        keys, tables, rows = new.listed[:HEAD_ROW]
        first = first_rows_of(self.group, self.counters, self.hyper, keys, tables, self.descriptors[:, KEY_SALT])
        for buffer, values in zip(buffers, first, strict=False):
            set_rows(buffer.data, rows, values)  # `data` leaves the version counter as it is, as a kernel does
        link(self.group.named(buffers).index.data, self.descriptors[tables, :COUNTS_AT], rows, keys)


def link(index: Tensor, spans: Tensor, rows: Tensor, keys: Tensor) -> None:
    """Enters keys whose `rows` ascend and follow all others of their tables. `spans` are as for `head_words`."""
    if not len(rows):
        return
    heads, order = head_words(spans, keys).sort(stable=True)
    rows = rows[order]
    links = (rows - spans[order, 0] + 1).int()
    follows = torch.nn.functional.pad(heads[1:] == heads[:-1], (1, 0))
    is_highest = ~follows.roll(-1)
    words = _words(index)
    index[rows, 0] = keys[order]
    words[rows * INDEX_ROW_WORDS + NEXT] = torch.where(follows, links.roll(1), words[heads])
    words[heads[is_highest]] = links[is_highest]


def _rows_of_chains(index: Tensor, heads: Tensor) -> Tensor:
    """Returns the rows of all keys in the chains that start at these `head_words` of one table."""
    words = _words(index)
    found = [heads[:0]]
    links = words[heads].long()
    bounds = torch.full_like(links, len(index))
    while len(links):
        rows = links[(links > 0) & (links <= bounds)] - 1
        found.append(rows)
        links, bounds = words[rows * INDEX_ROW_WORDS + NEXT].long(), rows
    return torch.cat(found)


def _empty_chains(index: Tensor, heads: Tensor, rows: Tensor) -> None:
    """Takes the keys out of some chains. `rows` are all of theirs."""
    words = _words(index)
    words[heads] = 0
    words[rows * INDEX_ROW_WORDS + NEXT] = 0
    index[rows, 0] = 0
