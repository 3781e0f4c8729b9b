"""Updates a state's buffers in place, and leaves snapshots behind. Eager code and compiled graphs both come here."""

from __future__ import annotations

import collections
import functools
import gc
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from threading import get_ident

from torch import Tensor

from pure_embed_kernels.call.backend import PreparedUpdate
from pure_embed_kernels.call.layout import Group, Layout
from pure_embed_kernels.call.undo_log import History
from pure_embed_kernels.call.vmap_axes import Members
from pure_embed_kernels.memory.placement import before_host_access
from pure_embed_kernels.operators import call_sites
from pure_embed_kernels.private_torch.tensors import users_of

from .._base.locking import with_locks
from . import take_or_copy
from .rewind import bring_all_back, pinned
from .running_calls import RunningCall, running, running_call, wait_for_readers
from .scan_history import Loop, Prepare, owned_by_loops
from .snapshot import Snapshot, take_memory
from .take_or_copy import Access, Request
from .undo_store import Record, Store, locks_of, stores_of_group, stores_of_plain

_recording_thread = operator.attrgetter("recording_thread")
# The compiler leaves its inputs in garbage cycles. Such a state would count as held, and its records would pile up.
# This is the oldest of the collector's generations that those cycles can be in, or None once they are collected.
garbage_generation: int | None = None


def update(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
    access: Sequence[int] = (),
    site: call_sites.UpdateSite | None = None,
) -> list[Tensor]:
    """Returns the new buffers and then the new counters, at the cost of the touched rows.

    A graph passes `access`. Eager code passes the `site` of a call without `where`, once its guard has passed.
    """
    if site is None:
        site, tensors = call_sites.find_update_site(layout, buffers, operands, counters, grads, where)
    else:
        tensors = *operands, *buffers, counters, *grads
    if garbage_generation is not None and access:
        _collect_garbage()
    quick = site and _quick_update(layout, site, buffers, access, functools.partial(site.prepare, tensors))
    if quick:
        return quick
    return with_locks(
        _all_locks(layout, buffers), _general_update, layout, buffers, operands, counters, grads, where, access
    )


def write_prepared(
    layout: Layout,
    site: call_sites.UpdateSite,
    buffers: Sequence[Tensor],
    changes: list[PreparedUpdate],
    access: Sequence[int],
) -> list[Tensor]:
    """Does `update` for a graph that has sorted the ids and made the new counters. It returns only the buffers."""
    if garbage_generation is not None:
        _collect_garbage()
    quick = _quick_update(layout, site, buffers, access, lambda: (changes, None))
    if quick:
        return quick[:-1]
    return with_locks(
        _all_locks(layout, buffers), _write, layout, buffers, changes, site.members, access, running_call()
    )


def _collect_garbage() -> None:
    global garbage_generation
    generation, garbage_generation = garbage_generation, None
    gc.collect(generation or 0)


def _all_locks(layout: Layout, buffers: Sequence[Tensor]) -> Iterable[object]:
    return locks_of(set().union(*(stores_of_group(buffers[span]) for span in layout.buffer_spans)))


def _quick_update(
    layout: Layout, site: call_sites.UpdateSite, buffers: Sequence[Tensor], access: Sequence[int], prepare: Prepare
) -> list[Tensor] | None:
    """Returns None, and has done nothing, unless a loop owns the buffers or all of them can be taken."""
    if owned_by_loops and (owned := owned_by_loops.get(id(buffers[0]))):
        return with_locks(owned.locks, owned.update, prepare, buffers)
    if site.when_free and Access.COPY not in access and (stores := stores_of_plain(buffers)):
        return with_locks(locks_of(stores), _update_free_buffers, layout, site, prepare, buffers, stores)
    return None


def _update_free_buffers(
    layout: Layout,
    site: call_sites.UpdateSite,
    prepare: Prepare,
    buffers: Sequence[Tensor],
    stores: list[Store],
) -> list[Tensor] | None:
    """Takes all the buffers and logs their old rows. It returns None if that is not allowed, and has done nothing."""
    if running and set(map(_recording_thread, running)) != {get_ident()}:  # another thread, a loop or a donating call
        return None
    if users_of(buffers) != site.when_free:
        return None
    if stores != [
        stores[first] for first in layout.first_buffer_of_group
    ]:  # a group's buffers come from several states
        return None
    changes, new_counters = prepare()
    results: list[Tensor] = []
    for spans, placeholder_makers, change in zip(layout.spans, site.placeholder_makers, changes):  # noqa: B905
        store, leaves = stores[len(results)], buffers[spans.buffers]
        record = None if store.is_over_budget(leaves) else Record(store)
        taken = record and take_memory(leaves, placeholder_makers, store, record)
        if not taken:
            request = Request(spans.group, leaves, [Access.TAKE] * len(leaves), site.members)
            taken, record = take_or_copy.take_over(request)
        change.write(taken, record)
        results += taken
    results.append(new_counters)
    return results


def _general_update(
    layout: Layout,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
    access: Sequence[int],
) -> list[Tensor]:
    """Handles every case that `_quick_update` declines, and decides for each buffer whether to take or copy it."""
    has_snapshots = Snapshot in map(type, buffers)
    step = call_sites.prepare_step(
        layout, pinned(buffers) if has_snapshots else buffers, operands, counters, grads, where
    )
    call = running_call() if access else None
    access = _without_tied(access or [Access.TAKE] * len(buffers), buffers, (*operands, *grads))
    return [*_write(layout, buffers, step.updates, step.members, access, call), step.counters]


def _write(
    layout: Layout,
    buffers: Sequence[Tensor],
    changes: Sequence[PreparedUpdate],
    members: Members,
    access: Sequence[int],
    call: RunningCall | None,
) -> list[Tensor]:
    donated: Collection[int] = ()
    if call is not None:
        call.updates += 1
        donated = call.leaves() if call.donates else ()
    requests = [
        Request(spans.group, buffers[spans.buffers], access[spans.buffers], members, donated) for spans in layout.spans
    ]
    take_over = call.take_over if isinstance(call, Loop) else take_or_copy.take_over
    results: list[Tensor] = []
    for request, change in zip(requests, changes, strict=True):
        taken, history = take_over(request)
        change.write(taken, history)
        results += taken
    if isinstance(call, Loop):
        call.register_update(layout, results)
    return results


def _without_tied(access: Sequence[int], buffers: Sequence[Tensor], others: Sequence[Tensor]) -> Sequence[int]:
    """Returns `access` with `COPY` for each leaf that the call gets twice, as a second buffer or as a gradient."""
    uses = collections.Counter(map(id, (*buffers, *others)))
    return [Access.COPY if uses[id(leaf)] > 1 else allowed for leaf, allowed in zip(buffers, access, strict=True)]


def edited(
    group: Group, leaves: Sequence[Tensor], edit: Callable[[list[Tensor], History | None], None]
) -> list[Tensor]:
    """Returns one group's buffers after `edit` has written to them in torch, at the cost of the rows it changes."""
    before_host_access(leaves)
    return with_locks(locks_of(stores_of_group(leaves)), _edited, group, leaves, edit)


def _edited(
    group: Group, leaves: Sequence[Tensor], edit: Callable[[list[Tensor], History | None], None]
) -> list[Tensor]:
    is_frozen = group.rows.rule is None
    for store in stores_of_group(leaves):
        store.is_served = is_frozen
    bring_all_back(leaves)
    if is_frozen:
        wait_for_readers(leaves)
    access = _without_tied([Access.TAKE] * len(leaves), leaves, others=())
    buffers, record = take_or_copy.take_over(Request(group, leaves, access))
    before_host_access(buffers)
    edit([buffer.data for buffer in buffers], record)  # `data` has a separate version counter
    return buffers
