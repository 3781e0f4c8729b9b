"""Checks a kind of call once, binds its groups' kernels, and recognises later calls of that kind."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from .back_ends import surroundings
from .call import checks
from .call.backend import BoundLookup, BoundUpdate
from .call.layout import GroupSpans, Layout
from .call.members import Members, member_shape
from .call.operands import Operands, is_laid_out, laid_out, split
from .keyed.backend import local_backend
from .torch_private import Likeness

Bound = TypeVar("Bound", BoundLookup, BoundUpdate)
# For each layout: those of training, of evaluation, and of the last batch of each, with some to spare.
_BINDINGS_KEPT = 8


class BoundGroup(NamedTuple, Generic[Bound]):
    spans: GroupSpans
    run: Bound
    is_laid_out: bool  # whether kernels can read the call's tensors as they come


class Binding(NamedTuple, Generic[Bound]):
    likeness: Likeness
    setting: Hashable  # all else that a call of this kind has in common
    members: Members
    groups: list[BoundGroup[Bound]]


def lookup_binding(
    layout: Layout, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor, bags: Sequence[int]
) -> Binding[BoundLookup]:
    tensors = (*operands, *buffers, counters)
    setting = (surroundings(counters.device), *bags)
    for binding in layout.lookups:
        if binding.setting == setting and binding.likeness.matches(tensors):
            return binding

    members = member_shape(counters, buffers, operands)
    groups = []
    for index, call in enumerate(split(layout, buffers, operands, counters, members)):
        _check(call)
        its_bags = bags[0] * len(call.group.features) if layout.joined_width else bags[index]
        ready = laid_out(call)
        run = local_backend(call.group, counters.device).bind_lookup(ready, its_bags)
        groups.append(BoundGroup(layout.spans[index], run, is_laid_out(call, ready)))
    binding = Binding(_likeness(layout, tensors, members), setting, members, groups)
    layout.lookups = [binding, *layout.lookups[: _BINDINGS_KEPT - 1]]
    return binding


def update_binding(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
) -> Binding[BoundUpdate]:
    conditions = () if where is None else (where,)
    tensors = (*operands, *buffers, counters, *grads, *conditions)
    setting = (surroundings(counters.device), len(conditions))
    for binding in layout.updates:
        if binding.setting == setting and binding.likeness.matches(tensors):
            return binding

    members = member_shape(counters, buffers, operands, grads, conditions)
    if where is not None:
        checks.check_condition(where, members, counters.device)
    groups = []
    for call, spans in zip(split(layout, buffers, operands, counters, members), layout.spans, strict=True):
        given = grads[spans.grads]
        checks.check_gradients(call, given)
        _check(call)
        readable = checks.readable_gradients(call.group, given)
        ready = laid_out(call)
        run = local_backend(call.group, counters.device).bind_update(ready, readable)
        groups.append(BoundGroup(spans, run, is_laid_out(call, ready) and readable is given))
    binding = Binding(_likeness(layout, tensors, members), setting, members, groups)
    layout.updates = [binding, *layout.updates[: _BINDINGS_KEPT - 1]]
    return binding


def sharded_calls(
    layout: Layout, buffers: Sequence[Tensor], operands: Sequence[Tensor], counters: Tensor
) -> list[Operands]:
    """Checked and laid out. Nothing is bound for them, as what arrives from other ranks has new sizes in every call."""
    if member_shape(counters, buffers, operands):
        raise ValueError("A sharded state cannot run under vmap. Use pe.distributed.gather first.")
    calls = split(layout, buffers, operands, counters)
    for call in calls:
        _check(call)
    return list(map(laid_out, calls))


def _check(call: Operands) -> None:
    checks.check_operands(call)
    checks.check_memory(call)
    checks.check_size(call)


def _likeness(layout: Layout, tensors: Sequence[Tensor], members: Members) -> Likeness:
    """`tensors` start with the operands. Jagged ids have a new length in every batch, which needs no new binding."""
    if members:
        return Likeness(tensors)
    packed = [spans.operands for spans in layout.spans if not spans.group.matrix_features]
    return Likeness(tensors, of_any_length={place for span in packed for place in range(span.start + 1, span.stop)})
