"""Lookup and update for a keyed group."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..back_ends import device_backend, key_kernels
from ..call.backend import (
    Backend,
    BoundLookup,
    BoundUpdate,
    Edit,
    Finder,
    Found,
    Keeper,
    NewRows,
    PreparedUpdate,
    Unseen,
)
from ..call.checks import position_count
from ..call.descriptors import SALT, table_descriptors
from ..call.keying import FIRST_GUEST, PADDING, Newcomers
from ..call.layout import Group, kept_with_group, with_sizes
from ..call.members import by_member
from ..call.operands import Operands, bags_in
from ..memory import recycled
from ..reference.index import first_rows_of
from .admission import Admission, number_only
from .recall import recall, remember
from .rooms import Outlook, outlook_of, pass_on, read_outlook, sized

Run = TypeVar("Run", BoundLookup, BoundUpdate)


def local_backend(group: Group, device: torch.device) -> Backend:
    """For a group whose tables are whole in this process."""
    return KeyedBackend(group, device) if group.keying else device_backend(group, device)


class KeyedBackend:
    """It binds the device's kernels at the first call, as the tables' rooms are among the counters."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.device = device

    def bind_lookup(self, like: Operands, bags: int) -> KeyedLookup:
        return KeyedLookup(self.device, bags)

    def bind_update(self, like: Operands, grads: Sequence[Tensor]) -> KeyedUpdater:
        return KeyedUpdater(self.device, bags_in(like.group, grads))


@kept_with_group
def _translated_group(group: Group, spare_rows: int) -> Group:
    """A plain group that takes packed ids. It skips what is no row, as keys cannot be bad."""
    plain = with_sizes(group, [table.rows + spare_rows for table in group.tables])
    return dataclasses.replace(
        plain,
        tables=tuple(table._replace(skip_bad_ids=True) for table in plain.tables),
        features=tuple(feature._replace(padding_id=PADDING, matrix_column=0) for feature in group.features),
        matrix_features=0,
        keying=None,
        is_translated=True,
    )


def _of_member(tensor: Tensor, member: int) -> Tensor:
    """Of a tensor that is `by_member`."""
    return tensor[min(member, len(tensor) - 1)]


class _Translator(Generic[Run]):
    def __init__(self, device: torch.device, bags: int) -> None:
        self.device = device
        self.bags = bags
        self.kernels = key_kernels(device)
        self.finders: dict[Group, Finder] = {}
        self.runs: dict[object, Run] = {}
        self.no_weights = functools.cache(lambda *shape, dtype: torch.empty(shape, dtype=dtype, device=device))

    def each_member(self, call: Operands) -> list[Operands]:
        """With the tables' present sizes."""
        group = sized(call.group, call.buffers[0], call.counters)
        if not call.members:
            return [call if group is call.group else dataclasses.replace(call, group=group)]
        return [
            Operands(
                group=group,
                members=(),
                buffers=[_of_member(buffer, member) for buffer in call.buffers],
                counters=_of_member(call.counters, member),
                hyper=_of_member(call.hyper, member),
                ids=_of_member(call.ids, member),
                weights=call.weights if group.matrix_features else _of_member(call.weights, member),
            )
            for member in range(math.prod(call.members))
        ]

    def finder(self, member: Operands) -> Finder:
        if member.group not in self.finders:
            self.finders[member.group] = self.kernels.bind_find(member, self.bags)
        return self.finders[member.group]

    def translated(self, call: Operands, group: Group, ids: Sequence[Tensor], spare_rows: int = 0) -> Operands:
        """`ids` has those of each member."""
        weights = call.weights
        if group.matrix_features:
            weights = self.no_weights(*[1] * bool(call.members), 0, dtype=group.rows.compute_dtype)
        joined = torch.stack(list(ids)) if call.members else ids[0]
        plain = _translated_group(group, spare_rows)
        return Operands(plain, call.members, call.buffers[:-1], call.counters, call.hyper, joined, weights)

    def with_guests(self, call: Operands, members: Sequence[Operands], found: Sequence[Found]) -> Operands:
        """For reading rows. The members' guests lie end to end."""
        ids = []
        guests = []
        count = 0
        for member, (its_ids, unseen, _) in zip(members, found, strict=True):
            ids.append(torch.where(its_ids <= FIRST_GUEST, its_ids - count, its_ids) if count else its_ids)
            if unseen is not None:
                guests.append(self._guests(member, unseen))
                count += len(unseen.keys)
        reading = self.translated(call, members[0].group, ids)
        reading.guests = guests[0] if len(guests) == 1 else [torch.cat(each) for each in zip(*guests, strict=True)]
        return reading

    def _guests(self, member: Operands, unseen: Unseen) -> list[Tensor]:
        group, count = member.group, len(unseen.keys)
        assert group.keying is not None
        lines = group.rows.lines[: len(group.rows.learned)]
        if group.keying.newcomers is Newcomers.ZEROS:
            return [torch.zeros(count, width, dtype=dtype, device=self.device) for width, dtype in lines]
        if group.keying.origin is not None:
            salts = table_descriptors(group).on(self.device)[:, SALT]
            return first_rows_of(member, unseen.keys, unseen.tables, salts)
        guests = [recycled((count, width), dtype, self.device) for width, dtype in lines]
        rows = torch.arange(count, device=self.device)
        self.kernels.write_first(member, guests, NewRows(rows, unseen.keys, unseen.tables))
        return guests


class KeyedLookup(_Translator[BoundLookup]):
    def __call__(self, call: Operands, out: Tensor) -> None:
        members = self.each_member(call)
        if not members:
            return
        assert call.group.keying is not None
        may_be_updated = call.group.keying.trains and not call.members
        found = [self.finder(member)(member, keep_keys=may_be_updated) for member in members]
        reading = self.with_guests(call, members, found)
        kind = reading.group, bool(reading.guests)
        if kind not in self.runs:
            self.runs[kind] = device_backend(reading.group, self.device).bind_lookup(reading, self.bags)
        self.runs[kind](reading, out)
        if found[0].keys is not None:
            remember(members[0], found[0])


class KeyedUpdater(_Translator[BoundUpdate]):
    def __call__(
        self, call: Operands, grads: Sequence[Tensor], where: Tensor | None, new_counters: Tensor
    ) -> PreparedUpdate:
        assert call.group.keying is not None
        members = self.each_member(call)
        found = [recall(member, self.finder(member)) or self.finder(member)(member) for member in members]
        group = members[0].group
        reading = None
        if group.has_max:
            reading = self.with_guests(call, members, [each._replace(ids=each.ids.clone()) for each in found])
        spare_rows = 0
        edit = None
        if call.group.keying.newcomers is Newcomers.NUMBERED:
            spare_rows = 1 << len(found[0].ids).bit_length()  # so that few groups serve all lengths
            for member, (ids, unseen, _) in zip(members, found, strict=True):
                if unseen is not None:
                    number_only(member, ids, unseen)
        elif any(each.unseen for each in found):
            edit = self._admit(call, members, found, where, new_counters)

        plain = self.translated(call, group, [each.ids for each in found], spare_rows)
        plain.reading = reading
        if plain.group not in self.runs:
            self.runs[plain.group] = device_backend(plain.group, self.device).bind_update(plain, grads)
        prepared = self.runs[plain.group](plain, grads, where, new_counters)
        prepared.edit = edit
        # A view of a buffer would keep the caller from taking it over.
        plain.reading = None
        for each in (plain, *members):
            each.buffers = ()
        return prepared

    def _admit(
        self, call: Operands, members: list[Operands], found: list[Found], where: Tensor | None, new_counters: Tensor
    ) -> Edit:
        group = members[0].group
        outlook = None if call.counters.is_cpu else _outlook_after(call, group)
        conditions = None if where is None else by_member(where, call.members).view(-1)
        admissions = {}
        for number, (member, (ids, unseen, _)) in enumerate(zip(members, found, strict=True)):
            if unseen is not None:
                its_where = None if conditions is None else _of_member(conditions, number)
                its_counters = new_counters.view(len(members), -1)[number]
                admissions[number] = Admission(member, ids, unseen, its_where, its_counters, outlook is not None)
        if not call.counters.is_cpu:
            pass_on(group, call.counters, new_counters, outlook or read_outlook(group, new_counters))

        def edit(buffers: Sequence[Tensor], keep: Keeper) -> None:
            for number, admission in admissions.items():
                # Through `data`, as kernels do not count as writes either.
                own = [buffer.data.view(len(members), *buffer.shape[-2:])[number] for buffer in buffers]
                admission.write(own, _shifted(keep, number * group.total_rows), self.kernels)

        return edit


def _outlook_after(call: Operands, group: Group) -> Outlook | None:
    """If every id were a new key. None if the tables might not hold so many."""
    rooms, most_stored = outlook_of(group, call.counters)
    ids = [position_count(group, call.ids.shape)] * len(rooms)
    if group.matrix_features:
        ids = [0] * len(rooms)
        for feature in group.features:
            ids[feature.table] += call.ids.shape[-3] * call.ids.shape[-1]
    later = tuple(stored + count for stored, count in zip(most_stored, ids, strict=True))
    fits = all(count <= table.rows for count, table in zip(later, group.tables, strict=True))
    return Outlook(rooms, later) if fits else None


def _shifted(keep: Keeper, first_row: int) -> Keeper:
    """For the rows of a later member."""

    def shifted(buffers: range, rows: Tensor | range, *, are_zeros: bool = False) -> None:
        if isinstance(rows, range):
            keep(buffers, range(rows.start + first_row, rows.stop + first_row), are_zeros=are_zeros)
        else:
            keep(buffers, torch.where(rows >= 0, rows + first_row, -1), are_zeros=are_zeros)

    return shifted if first_row else keep
