"""An update of leaves that have a history. Eager code and compiled graphs both come here."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from pure_embed_kernels import fused
from pure_embed_kernels.call.backend import Edit
from pure_embed_kernels.call.layout import Group, Layout
from pure_embed_kernels.places import wait_for_kernels

from . import handover
from .claims import live_claims
from .handover import Access, Request
from .locks import holding
from .loop import LoopClaim
from .rewind import bring_all_back, pinned
from .snapshot import Snapshot


def update(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
    access: Sequence[int] | None = None,
) -> list[Tensor]:
    """The new buffers and then the new counters, at the cost of the touched rows. Only a graph passes `access`."""
    return holding(buffers, _update, layout, buffers, operands, counters, grads, where, access)


def _update(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
    access: Sequence[int] | None,
) -> list[Tensor]:
    readable = pinned(buffers) if Snapshot in map(type, buffers) else buffers
    step = fused.prepare_step(layout, readable, operands, counters, grads, where)
    del readable  # a pin would keep the hand-over from taking the memory
    claims = live_claims()
    if claims.own is not None:
        claims.own.updates += 1
    write = claims.own.write if type(claims.own) is LoopClaim and access is not None else handover.write
    access = _without_tied(access or [Access.TAKE] * len(buffers), buffers, (*operands, *grads))
    results: list[Tensor] = []
    requests = [
        Request(each.group, buffers[each.buffers], access[each.buffers], step.members, claims) for each in layout.spans
    ]
    if claims.own is not None and claims.own.donated:  # a group that had been written by then would be lost
        for request in requests:
            handover.require_no_refusal(request)
    for request, writer in zip(requests, step.updates, strict=True):
        results += write(request, writer)
    return [*results, step.counters]


def edited(group: Group, leaves: Sequence[Tensor], edit: Edit) -> list[Tensor]:
    """One group's buffers after `edit`, at the cost of the rows that it changes."""
    return holding(leaves, _edited, group, leaves, edit)


def _edited(group: Group, leaves: Sequence[Tensor], edit: Edit) -> list[Tensor]:
    bring_all_back(leaves)
    access = _without_tied([Access.TAKE] * len(leaves), leaves, others=())
    buffers, record = handover.take_over(Request(group, leaves, access, members=(), claims=live_claims()))
    wait_for_kernels(buffers)
    handover.make_edit(edit, [buffer.data for buffer in buffers], record)  # `data` has its own count of writes
    return buffers


def _without_tied(access: Sequence[int], buffers: Sequence[Tensor], others: Sequence[Tensor]) -> Sequence[int]:
    """A leaf that the call also gets in another place, as a second buffer or a gradient, must be copied."""
    distinct = set(map(id, buffers))
    if len(distinct) == len(buffers) and distinct.isdisjoint(map(id, others)):
        return access
    inputs = list(map(id, (*buffers, *others)))
    return [Access.COPY if inputs.count(id(leaf)) > 1 else own for leaf, own in zip(buffers, access, strict=True)]
