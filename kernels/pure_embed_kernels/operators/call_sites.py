"""Lookup and update on real tensors.

A *site* is a layout's kernels, bound to calls that are alike. Making it checks the first. Later calls find it by one
guard on their tensors, and then only put in addresses. Eager code and compiled graphs share the same sites.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..call import checks
from ..call.backend import BoundLookup, BoundUpdate, PreparedUpdate, UpdateOfMembers
from ..call.counters import step_counter
from ..call.layout import Group, GroupSpans, Layout
from ..call.operands import Operands, is_laid_out, laid_out, split
from ..call.row_format import summary
from ..call.vmap_axes import Members, each_member, member_shape, of_member
from ..devices import setting_reader
from ..keyed.backend import local_backend
from ..memory.allocation import allocator
from ..private_torch.tensors import TensorGuard, can_hand_over, placeholder_maker, users_when_free
from ..sharded import lookup as sharded_lookup
from ..sharded import update as sharded_update
from . import differentiable

# A layout needs sites for training, for evaluation, and for the last batch of each. This leaves some to spare.
_SITES_KEPT = 8


def lookup(
    layout: Layout, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, bags: list[int]
) -> list[Tensor]:
    """Returns for each group the `bags` output rows of one feature after another, or else the joined activations."""
    return lookup_site(layout, buffers, operands, counters, bags).run(*operands, *buffers, counters)


def lookup_site(
    layout: Layout, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, bags: list[int]
) -> LookupSite:
    """Returns the site of a call, and makes it if there is none."""
    for site in layout.lookups:
        if site.bags == bags and site.guard(*operands, *buffers, counters) and site.read_setting() == site.setting:
            return site
    site = (ShardedLookupSite if layout.is_sharded else LookupSite)(layout, buffers, operands, counters, bags)
    layout.lookups = [site, *layout.lookups[: _SITES_KEPT - 1]]
    return site


Pick: TypeAlias = Callable[[Sequence[Tensor]], tuple[Tensor, ...]]


def _pick(spans: GroupSpans, operands: int, buffers: int) -> Pick:
    """Returns what picks a group's `Operands.tensors` from a call's operands, buffers and counters.

    A matrix of ids has no weights, so it stands in for them too.
    """
    hyper, ids, *weights = range(spans.operands.start, spans.operands.stop)
    group_buffers = range(operands + spans.buffers.start, operands + spans.buffers.stop)
    indices = [operands + buffers, hyper, ids, *(weights or [ids]), *group_buffers]
    return operator.itemgetter(*indices)


class _Site:
    def __init__(self, layout: Layout, tensors: Sequence[Tensor], members: Members, device: torch.device) -> None:
        """`tensors` start with the operands. Jagged ids have a new length in every batch, which needs no new site."""
        packed = [] if members else [spans.operands for spans in layout.spans if not spans.group.matrix_features]
        open_ended = {index for span in packed for index in range(span.start + 1, span.stop)}
        self.tensor_guard = TensorGuard(tensors, of_any_length=open_ended)
        self.guard = self.tensor_guard.check
        self.members = members
        self.read_setting = setting_reader(device)
        self.setting = self.read_setting()

    def is_current(self) -> bool:
        """Whether the threads, or the stream, are still those that the kernels were bound to."""
        return self.read_setting() == self.setting


class LookupSite(_Site):
    def __init__(
        self, layout: Layout, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, bags: list[int]
    ) -> None:
        members = member_shape(counters, buffers, operands)
        self.bags = bags
        calls = split(layout, buffers, operands, counters, members)
        for call in calls:
            _check(call)
        self._bind(layout, calls, [_pick(spans, len(operands), len(buffers)) for spans in layout.spans])
        self.allocators = [
            allocator(lookup_shape(layout, index, members, bags), group.rows.compute_dtype, counters.device)
            for index, group in enumerate(layout.groups[: len(bags)])
        ]
        super().__init__(layout, (*operands, *buffers, counters), members, counters.device)

    def _bind(self, layout: Layout, calls: Sequence[Operands], picks: Sequence[Pick]) -> None:
        self.groups: list[tuple[BoundLookup, int, Pick]] = []
        for index, (call, pick) in enumerate(zip(calls, picks, strict=True)):
            bags = self.bags[0] * len(call.group.features) if layout.joined_width else self.bags[index]
            ready = laid_out(call)
            run = local_backend(call.group, call.counters.device).bind_lookup(ready, bags)
            if not is_laid_out(call, ready):
                run = functools.partial(_lay_out_and_look_up, run, call.group, call.members)
            self.groups.append((run, 0 if layout.joined_width else index, pick))

    def run(self, *tensors: Tensor) -> list[Tensor]:
        """Looks up. It takes operands, buffers and counters that would pass the guard."""
        outputs = list(map(operator.call, self.allocators))
        for run, output, pick in self.groups:
            run(outputs[output], *pick(tensors))
        return outputs


class ShardedLookupSite(LookupSite):
    """A site that binds no kernels, as the number of ids that arrive from other ranks changes from call to call."""

    def _bind(self, layout: Layout, calls: Sequence[Operands], picks: Sequence[Pick]) -> None:
        self.calls = _ShardedCalls(layout, picks, calls[0].members)
        self.output_of_group = [0 if layout.joined_width else index for index in range(len(calls))]

    def run(self, *tensors: Tensor) -> list[Tensor]:
        outputs = list(map(operator.call, self.allocators))
        by_group = [outputs[index] for index in self.output_of_group]
        for member, calls in self.calls.of_each_member(tensors):
            sharded_lookup.lookup(calls, _of_member(self.members, member, by_group))
        return outputs


class _ShardedCalls:
    def __init__(self, layout: Layout, picks: Sequence[Pick], members: Members) -> None:
        self.groups = list(zip(layout.groups, picks, strict=True))
        self.members = members

    def of_each_member(self, tensors: Sequence[Tensor]) -> Iterator[tuple[tuple[int, ...], list[Operands]]]:
        """Yields each member's calls from a site's tensors. The members of a stack communicate one after another."""
        for member in itertools.product(*map(range, self.members)):
            calls = [
                laid_out(Operands.of(group, (), *_of_member(self.members, member, pick(tensors))))
                for group, pick in self.groups
            ]
            for call in calls:
                checks.check_size(call)
            yield member, calls


def _of_member(members: Members, member: tuple[int, ...], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return [of_member(members, member, tensor) for tensor in tensors] if members else tensors


def lookup_shape(layout: Layout, group: int, members: Members, bags: Sequence[int]) -> tuple[int, ...]:
    return (*members, bags[group], layout.joined_width or layout.groups[group].rows.dim)


def _lay_out_and_look_up(run: BoundLookup, group: Group, members: Members, out: Tensor, *tensors: Tensor) -> None:
    run(out, *laid_out(Operands.of(group, members, *tensors)).tensors)


class UpdateSite(_Site):
    def __init__(
        self,
        layout: Layout,
        buffers: Sequence[Tensor],
        operands: Sequence[Tensor],
        counters: Tensor,
        grads: Sequence[Tensor],
        where: Tensor | None,
    ) -> None:
        conditions = () if where is None else (where,)
        members = member_shape(counters, buffers, operands, grads, conditions)
        if where is not None:
            checks.check_condition(where, members, counters.device)
        self.counters_at = len(operands) + len(buffers)
        self.has_where = where is not None
        calls = split(layout, buffers, operands, counters, members)
        for call, spans in zip(calls, layout.spans, strict=True):
            checks.check_gradients(call, grads[spans.grads])
            _check(call)
        self._bind(layout, calls, [_pick(spans, len(operands), len(buffers)) for spans in layout.spans], grads)
        self.count_step = step_counter(counters, where, members)
        super().__init__(layout, (*operands, *buffers, counters, *grads, *conditions), members, counters.device)
        self.placeholder_makers = [list(map(placeholder_maker, buffers[span])) for span in layout.buffer_spans]
        # What `users_of` gives if the buffers may be written to, or None if their type or shape already forbids that.
        self.when_free = None
        is_distinct = [not self.tensor_guard.is_repeated(index) for index in range(len(operands), self.counters_at)]
        has_all_members = all(buffer.shape[:-2] == members for buffer in buffers)
        if (
            can_hand_over()
            and all(is_distinct)
            and has_all_members
            and all(map(checks.is_plain_and_contiguous, buffers))
        ):
            self.when_free = users_when_free(buffers)

    def _bind(self, layout: Layout, calls: Sequence[Operands], picks: Sequence[Pick], grads: Sequence[Tensor]) -> None:
        self.groups: list[tuple[BoundUpdate, slice, Pick]] = []
        for call, spans, pick in zip(calls, layout.spans, picks, strict=True):
            given = grads[spans.grads]
            readable = checks.readable_gradients(call.group, given)
            ready = laid_out(call)
            prepare = local_backend(call.group, call.counters.device).bind_update(ready, readable)
            if not is_laid_out(call, ready):
                prepare = functools.partial(_lay_out_and_prepare, prepare, call.group, call.members)
            if readable is not given:
                prepare = functools.partial(_copy_gradients_and_prepare, prepare, call.group)
            self.groups.append((prepare, self._grads_at(spans), pick))

    def _grads_at(self, spans: GroupSpans) -> slice:
        first = self.counters_at + 1
        return slice(first + spans.grads.start, first + spans.grads.stop)

    def prepare(self, tensors: Sequence[Tensor]) -> tuple[list[PreparedUpdate], Tensor]:
        """Returns the changes and the new counters. It does all that can fail on bad input, and writes no buffer."""
        where = checks.in_memory(tensors[-1], "`where`") if self.has_where else None
        new_counters = self.count_step(tensors[self.counters_at], where)
        updates = []
        for prepare, group_grads, pick in self.groups:
            updates.append(prepare(tensors[group_grads], where, new_counters, *pick(tensors)))
        return updates, new_counters


class ShardedUpdateSite(UpdateSite):
    """Like a `ShardedLookupSite`, it binds no kernels."""

    def _bind(self, layout: Layout, calls: Sequence[Operands], picks: Sequence[Pick], grads: Sequence[Tensor]) -> None:
        self.calls = _ShardedCalls(layout, picks, calls[0].members)
        self.grads_at = list(map(self._grads_at, layout.spans))

    def prepare(self, tensors: Sequence[Tensor]) -> tuple[list[PreparedUpdate], Tensor]:
        where = checks.in_memory(tensors[-1], "`where`") if self.has_where else None
        new_counters = self.count_step(tensors[self.counters_at], where)
        by_member = []
        for member, calls in self.calls.of_each_member(tensors):
            grads = [
                checks.readable_gradients(call.group, _of_member(self.members, member, tensors[grads_at]))
                for call, grads_at in zip(calls, self.grads_at, strict=True)
            ]
            member_where = None if where is None else of_member(self.members, member, where)
            by_member.append(sharded_update.prepare(calls, grads, member_where, new_counters[member]))
        if not self.members:
            return by_member[0], new_counters
        return list(map(UpdateOfMembers, zip(*by_member, strict=True))), new_counters


def _lay_out_and_prepare(
    prepare: BoundUpdate,
    group: Group,
    members: Members,
    grads: Sequence[Tensor],
    where: Tensor | None,
    new_counters: Tensor,
    *tensors: Tensor,
) -> PreparedUpdate:
    ready = laid_out(Operands.of(group, members, *tensors))
    return prepare(grads, where, new_counters, *ready.tensors)


def _copy_gradients_and_prepare(
    prepare: BoundUpdate, group: Group, grads: Sequence[Tensor], where: Tensor | None, *tensors: Tensor
) -> PreparedUpdate:
    return prepare(checks.readable_gradients(group, grads), where, *tensors)


def find_update_site(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
) -> tuple[UpdateSite | None, tuple[Tensor, ...]]:
    """Returns the site of a call if it has one yet, and the call's tensors as a site takes them."""
    tensors = *operands, *buffers, counters, *grads
    if where is not None:
        tensors += (where,)
    for site in layout.updates:
        try:
            if site.guard(*tensors) and site.read_setting() == site.setting:
                return site, tensors
        except TypeError:  # it has another number of tensors, as with and without `where`
            continue
    return None, tensors


class PreparedStep(NamedTuple):
    updates: list[PreparedUpdate]  # for each group
    counters: Tensor  # after the step
    members: Members


def prepare_step(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
) -> PreparedStep:
    """Runs `UpdateSite.prepare` for any call, at a site that is made if there is none."""
    arguments = buffers, operands, counters, grads, where
    site, tensors = find_update_site(layout, *arguments)
    if site is None:
        site = (ShardedUpdateSite if layout.is_sharded else UpdateSite)(layout, *arguments)
        layout.updates = [site, *layout.updates[: _SITES_KEPT - 1]]
    return PreparedStep(*site.prepare(tensors), site.members)


def _check(call: Operands) -> None:
    checks.check_operands(call)
    checks.check_memory(call)
    checks.check_size(call)


def row_sums(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    squares: bool,
) -> list[Tensor]:
    """Returns for each group two tensors by position of the packed ids, and last the counters with the call's faults.

    One position of each touched row's table holds the row's id and its summed gradient (or, with `squares`, the
    squared norm of that). The others hold -1 and zeros. As -1 is a key too, a keyed table has in place of each id a
    position that holds the key.
    """
    if layout.is_sharded and not squares:
        members = member_shape(counters, buffers, operands, grads)
        for call in split(layout, buffers, operands, counters, members):
            _check(call)
        return each_member(differentiable.row_sums, members, layout, buffers, operands, counters, grads, squares)

    step = prepare_step(layout, buffers, operands, counters, grads, None)
    results = []
    for call, update in zip(split(layout, buffers, operands, counters), step.updates, strict=True):
        rows = summary(call.group.rows, squares)
        shape = (*step.members, checks.position_count(call.group, call.ids.shape))
        ids = counters.new_full(shape, -1)
        sums = counters.new_zeros((*shape, rows.row_layouts[0].width), dtype=rows.compute_dtype)
        update.sum_rows(rows, ids, sums)
        results += [ids, sums]
    if layout.groups and (sharding := layout.groups[0].sharding):
        sharded_update.add_up(results[1::2], sharding.ranks.process_group)
    return [*results, step.counters]
