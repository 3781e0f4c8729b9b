"""Lookup and update for a keyed group: its keys become rows, and then the kernels of a plain group run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..call.backend import Backend, BoundLookup, BoundUpdate, PlainUpdate, PreparedUpdate, UpdateOfMembers
from ..call.capacity import as_grown
from ..call.header import HEADER_WIDTH, VALUES, header_length
from ..call.key_index import PADDING, UnseenKeys
from ..call.key_kernels import Found
from ..call.layout import Group, kept_with_group, with_sizes
from ..call.operands import NO_WEIGHTS, Operands, bags_in
from ..call.row_format import RowFormat
from ..call.undo_log import History
from ..call.vmap_axes import by_member
from ..devices import device_backend, key_kernels
from ..reference.key_index import TorchKeys
from .admission import Admission


def local_backend(group: Group, device: torch.device) -> Backend | KeyedBackend:
    """Returns the kernels of a group whose tables are whole in this process."""
    assert group.sharding is None, "The kernels would take a shard for the whole table."
    return KeyedBackend(group, device) if group.keying else device_backend(group, device)


class KeyedBackend:
    """The back end of a keyed group. The members of a stack hold different keys, so they run one after another."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group = group

    def bind_lookup(self, like: Operands, bags: int) -> BoundLookup:
        run = KeyedLookup(like, bags)
        return run.each_member if like.members else run

    def bind_update(self, like: Operands, grads: Sequence[Tensor]) -> BoundUpdate:
        prepare = KeyedUpdater(like, bags_in(self.group, grads))
        return prepare.each_member if like.members else prepare


@kept_with_group
def _plain_group(group: Group, spare_rows: int) -> Group:
    """Returns the group that takes the translated ids. It skips what is no row, as keys cannot be bad."""
    plain = with_sizes(group, [table.rows + spare_rows for table in group.tables])
    return dataclasses.replace(
        plain,
        tables=tuple(table._replace(skip_bad_ids=True) for table in plain.tables),
        features=tuple(feature._replace(padding_id=PADDING, matrix_column=0) for feature in group.features),
        matrix_features=0,
        keying=None,
        is_translated=True,
    )


class Translator:
    """Turns keys into rows, for calls that are alike and tables of certain capacities."""

    def __init__(self, like: Operands, bags: int) -> None:
        group = like.group
        assert group.keying is not None
        self.group = group
        self.device = like.counters.device
        self.keys = key_kernels(self.device)(like, bags)
        self.plain = _plain_group(group, 0)
        self.no_weights = like.ids.new_empty(0, dtype=group.rows.compute_dtype) if group.matrix_features else None
        self.temporary_rows: Callable[[Found, Tensor, Tensor], list[Tensor]] = self.keys.first_values
        if group.keying.unseen_keys is UnseenKeys.ZEROS:
            self.temporary_rows = self._zeros
        elif group.keying.origin is not None:  # a kernel cannot quantize
            self.temporary_rows = TorchKeys(like, bags).first_values
        self.lookups: dict[int, BoundLookup] = {}  # by the number of buffers, which temporary rows add to
        self.updates: dict[Group, PlainUpdate] = {}

    def _zeros(self, found: Found, _counters: Tensor, _hyper: Tensor) -> list[Tensor]:
        row_layouts = self.plain.rows.row_layouts[: len(self.plain.rows.learned)]
        return [torch.zeros(found.count, width, dtype=dtype, device=self.device) for width, dtype in row_layouts]


class _BoundKeyedCall:
    """Keeps a `Translator` for each set of capacities that a group's tables have had."""

    def __init__(self, like: Operands, bags: int) -> None:
        self.group = like.group
        self.members = like.members
        self.bags = bags
        self.translators: dict[Group, Translator] = {}
        # Until the tables have grown, their capacities need not be read.
        self.first: Translator | None = None
        if like.buffers[0].shape[-2] == like.group.total_rows and not like.members:
            self.first = self.translator(*like.tensors)

    def translator(self, counters: Tensor, hyper: Tensor, ids: Tensor, weights: Tensor, *buffers: Tensor) -> Translator:
        group = as_grown(self.group, buffers[0], counters)
        if group not in self.translators:
            self.translators[group] = Translator(
                Operands.of(group, (), counters, hyper, ids, weights, *buffers), self.bags
            )
        return self.translators[group]

    def of_member(self, tensors: Sequence[Tensor], member: int) -> list[Tensor]:
        return [tensor if tensor is NO_WEIGHTS else _of_member(tensor, member) for tensor in tensors]


def _of_member(tensor: Tensor, member: int) -> Tensor:
    """Returns one member's slice of a tensor that is `by_member`."""
    return tensor[min(member, len(tensor) - 1)]


class KeyedLookup(_BoundKeyedCall):
    def __call__(
        self, out: Tensor, counters: Tensor, hyper: Tensor, ids: Tensor, weights: Tensor, *buffers: Tensor
    ) -> None:
        translator = self.first or self.translator(counters, hyper, ids, weights, *buffers)
        *rows, index = buffers
        found = translator.keys.find(counters, hyper, ids, weights, index)
        if found.count:
            rows += translator.temporary_rows(found, counters, hyper)
        if translator.no_weights is not None:
            weights = translator.no_weights
        run = translator.lookups.get(len(rows))
        if run is None:
            like = Operands.of(translator.plain, (), counters, hyper, found.ids, weights, *rows)
            run = translator.lookups[len(rows)] = device_backend(like.group, out.device).bind_lookup(like, self.bags)
        run(out, counters, hyper, found.ids, weights, *rows)

    def each_member(self, out: Tensor, *tensors: Tensor) -> None:
        for member, member_out in enumerate(out.flatten(0, -3)):
            self(member_out, *self.of_member(tensors, member))


class KeyedUpdater(_BoundKeyedCall):
    def __init__(self, like: Operands, bags: int) -> None:
        super().__init__(like, bags)
        assert like.group.keying is not None
        self.has_max = like.group.has_max
        self.only_numbers = like.group.keying.unseen_keys is UnseenKeys.NUMBERED

    def __call__(
        self,
        grads: Sequence[Tensor],
        where: Tensor | None,
        new_counters: Tensor,
        counters: Tensor,
        hyper: Tensor,
        ids: Tensor,
        weights: Tensor,
        *buffers: Tensor,
    ) -> PreparedUpdate:
        translator = self.first or self.translator(counters, hyper, ids, weights, *buffers)
        *rows, index = buffers
        found = translator.keys.find(counters, hyper, ids, weights, index)
        if translator.no_weights is not None:
            weights = translator.no_weights
        plain = translator.plain
        reading = None
        if self.has_max:  # the maxima are those of the lookup, in which new keys had no rows yet
            temporary_rows = translator.temporary_rows(found, counters, hyper) if found.count else ()
            reading = Operands(plain, (), rows, counters, hyper, found.ids.clone(), weights, temporary_rows)
        admission = None
        if found.count:
            admission = Admission(translator.keys, found, where, new_counters, counters, hyper, buffers)
        if self.only_numbers:
            # It is a power of two, so that few groups serve all lengths.
            plain = _plain_group(translator.group, 1 << len(found.ids).bit_length())
        prepare = translator.updates.get(plain)
        if prepare is None:
            like = Operands.of(plain, (), counters, hyper, found.ids, weights, *rows)
            prepare = translator.updates[plain] = device_backend(plain, translator.device).bind_update(like, grads)
        update = prepare(grads, where, new_counters, counters, hyper, found.ids, weights, *rows, reading=reading)
        return KeyedUpdate(admission, update, plain, found.ids)

    def each_member(
        self, grads: Sequence[Tensor], where: Tensor | None, new_counters: Tensor, *tensors: Tensor
    ) -> PreparedUpdate:
        grads = [by_member(grad, self.members) for grad in grads]
        conditions = None if where is None else by_member(where, self.members)
        updates = []
        for member, member_counters in enumerate(new_counters.flatten(0, -2)):
            member_where = None if conditions is None else _of_member(conditions, member)
            updates.append(
                self(self.of_member(grads, member), member_where, member_counters, *self.of_member(tensors, member))
            )
        return UpdateOfMembers(updates)


class KeyedUpdate:
    __slots__ = ("admission", "group", "ids", "update")

    def __init__(self, admission: Admission | None, update: PreparedUpdate, group: Group, ids: Tensor) -> None:
        self.admission = admission
        self.update = update
        self.group = group  # which is plain
        self.ids = ids  # which are translated

    def write(self, buffers: Sequence[Tensor], history: History | None) -> None:
        if self.admission is not None:
            self.admission.write(buffers, history)
        self.update.write(buffers, history)

    def sum_rows(self, summary: RowFormat, rows: Tensor, sums: Tensor) -> None:
        self.update.sum_rows(summary, rows, sums)
        if summary.wide[0]:
            rows.copy_(torch.where(rows >= 0, self._positions_of(rows), -1))

    def _positions_of(self, rows: Tensor) -> Tensor:
        """Returns for each row's number, which lies among its table's positions, a position that has that row."""
        features = self.group.features
        position = torch.arange(len(rows), device=rows.device)
        starts = self.ids[VALUES : header_length(len(features)) : HEADER_WIDTH].contiguous()
        feature = torch.searchsorted(starts, position, right=True)
        # The header and the offsets belong to no table.
        tables = torch.tensor([-1, *(layout.table for layout in features), -1], device=rows.device)[feature]
        named = torch.where((tables >= 0) & (self.ids >= 0), (tables << 34) + self.ids, -1)
        in_order, order = named.sort(stable=True)
        return order[torch.searchsorted(in_order, (tables << 34) + rows).clamp(max=len(rows) - 1)]
