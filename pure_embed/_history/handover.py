"""Passes a buffer from an old state to a new one, and back again when the old one is used."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels import fused
from pure_embed_kernels import torch_private as private
from pure_embed_kernels.call.layout import Group
from pure_embed_kernels.call.undo import UndoLog
from pure_embed_kernels.memory import duplicate, recycled

from .._base.errors import listed, warn_if_large
from .records import LOCK, Ledger, Link, Log, Rows, Undo, link_to, restamping
from .snapshot import DONATED, Snapshot, as_rows, is_snapshot, path_to_root, put_rows, settle

# What an update may do with a buffer. Only the compiler can know that a use is the last.
COPY, TAKE, LAST_USE = "c", "t", "l"
# Once the logs against a buffer reach this share of it, the next update copies, so memory stays bounded.
_LOG_SHARE = 0.25
_FREE_LOG_BYTES = 64 << 10

_SEEN = "a view of it, a NumPy array or an autograd graph is still alive, such as a result of `table()`"
_NEEDED = "the compiled function also uses it outside `lookup` and `update`"


class Claim:
    """The leaves that a running `jit` call reads. Compiled kernels would crash on one that became a snapshot."""

    __slots__ = ("__weakref__", "donated", "leaves", "thread")

    def __init__(self, leaves: Collection[int], donated: bool) -> None:
        self.leaves, self.donated, self.thread = leaves, donated, threading.get_ident()
        # Weakly, so that no interrupt can leave a claim behind for good.
        _claims.append(weakref.ref(self, _claims.remove))


_claims: list[weakref.ref[Claim]] = []


def _claims_on(leaf: Tensor) -> list[Claim]:
    return [claim for reference in _claims[:] if (claim := reference()) and id(leaf) in claim.leaves]


def _obstacle(leaf: Tensor, claims: Sequence[Claim]) -> str | None:
    """Why the leaf's memory may not be written to, if so."""
    if not private.can_hand_over():
        return f"torch {torch.__version__} lacks a function that the hand-over needs"
    if type(leaf) is not Tensor or leaf.requires_grad or leaf.is_inference():
        return "it requires grad, is a tensor subclass, or was made in inference mode"
    storage = leaf.untyped_storage()
    if not leaf.is_contiguous() or storage.nbytes() != leaf.nbytes or leaf.is_neg():
        return "it is a view of another tensor"
    if not storage.resizable() or (leaf.is_cpu and storage.is_shared()):
        return "its memory has been shared with NumPy, a file or another process"
    if private.is_seen_elsewhere(leaf):
        return _SEEN
    for claim in claims:
        if claim.thread != threading.get_ident():
            return "another thread is using it"
    return None


def _take(leaf: Tensor, log: Log | None, buffer: int, ledger: Ledger, donated: bool = False) -> tuple[Tensor, bool]:
    """Turns `leaf` into a snapshot. Returns the tensor that now has its memory, and whether that may be written to."""
    newer = private.hollow_like(Snapshot, leaf)
    newer.donated, calls = donated, restamping(leaf, newer)
    if log is not None:
        newer.undo = Undo(Link(newer, ledger), log, buffer)
        calls += ((setattr, newer.undo.link, "version", private.version(leaf)),)
    private.swap(leaf, newer, *calls)
    # Another thread may have made a view since the first count. After the swap it no longer can.
    return newer, not private.is_seen_elsewhere(newer)


def _give_back(leaf: Any, newer: Tensor) -> None:
    """Reverses a `_take` that may not write."""
    private.swap(leaf, newer, *restamping(leaf, newer))


def _step_back(older: Any, newer: Tensor) -> bool:
    """Moves the memory of `newer` to the snapshot `older`, which is a log against it. Both stay whole throughout."""
    undo: Undo = older.undo
    numbers, values = undo.log.entries(undo.buffer)
    current = recycled(values.shape, values.dtype, values.device)
    torch.index_select(as_rows(newer), 0, numbers, out=current)
    holder, free = _take(newer, Rows(numbers.clone(), current), 0, undo.link.ledger)
    if not free:
        _give_back(newer, holder)
        return False
    # Through an alias with its own count of writes, or an interrupt here would look like a user's write.
    put_rows(holder.data, numbers, values)
    link = link_to(older) or Link(older, undo.link.ledger)
    redo: Undo = newer.undo  # type: ignore[attr-defined]
    private.swap(older, holder, *restamping(older, holder), (setattr, redo, "link", link))
    return True


def bring_back(leaf: Any, keep: Collection[int] = ()) -> None:
    """Makes a snapshot plain, at the cost of the rows touched since if it can. The leaves in `keep` stay plain."""
    with LOCK, private.plain_torch():
        if not is_snapshot(leaf) or leaf.requires_grad:
            return
        if leaf.donated:
            raise RuntimeError(DONATED)
        path = path_to_root(leaf)
        if (
            len(path) > 1
            and id(path[-1]) not in keep
            and not any(each.donated or each.requires_grad for each in path[:-1])
        ):
            if is_snapshot(path[-1]) and not path[-1].donated:
                settle(path[-1])
            if _obstacle(path[-1], _claims_on(path[-1])) is None:
                while len(path) > 1 and _step_back(path[-2], path[-1]):
                    path.pop()
        settle(leaf)


def pinned(leaves: Sequence[Tensor]) -> list[Tensor]:
    """Plain aliases, which keep every update from taking the leaves' memory while they live."""
    with LOCK:
        pins = []
        for leaf in leaves:
            if type(leaf) is Snapshot:
                bring_back(leaf)
            pins.append(leaf.data)
        return pins


def update(
    layout: str,
    buffers: Sequence[Tensor],
    operands: Sequence[Tensor],
    counters: Tensor,
    grads: Sequence[Tensor],
    where: Tensor | None,
    rights: str | None = None,
) -> list[Tensor]:
    """The `update` operator, at the cost of the touched rows. A compiled graph passes `rights` for each buffer."""
    with LOCK:
        pins = pinned(buffers) if Snapshot in map(type, buffers) else buffers
        step = fused.Update(layout, pins, operands, counters, grads, where, checked=rights is not None)
        rights, own = rights or TAKE * len(buffers), set(map(id, buffers))
        # A leaf may be tied to another, or be a gradient.
        if len(own) < len(buffers) or not own.isdisjoint(map(id, (*operands, *grads))):
            inputs = list(map(id, (*buffers, *operands, *grads)))
            rights = "".join(COPY if inputs.count(id(b)) > 1 else r for b, r in zip(buffers, rights, strict=True))
        del pins
        results = []
        for part, (group, own_buffers, _, _) in zip(step.parts, step.spans, strict=True):
            results += _update_group(part, group, step.members, buffers[own_buffers], rights[own_buffers])
        return [*results, step.counters]


def _update_group(
    part: Any, group: Group, members: tuple[int, ...], buffers: Sequence[Tensor], rights: str
) -> list[Tensor]:
    log, results = None, []
    for index, (leaf, right) in enumerate(zip(buffers, rights, strict=True)):
        claims, shared = _claims_on(leaf), members and leaf.shape[:-2] != members
        cause = _NEEDED if right == COPY else "a vmap's members share it" if shared else _obstacle(leaf, claims)
        link = link_to(leaf)
        if cause is None and (
            link is None or link.ledger.live_bytes() < max(_LOG_SHARE * leaf.nbytes, _FREE_LOG_BYTES)
        ):
            donated = right == LAST_USE and any(claim.donated for claim in claims)
            logged = link is not None or not donated
            if logged and log is None:
                log = UndoLog(buffers, part.capacity)
            newer, free = _take(leaf, log if logged else None, index, link.ledger if link else Ledger(), donated)
            if free:
                results.append(newer)
                continue
            _give_back(leaf, newer)
            cause = _SEEN
        if cause:
            tables = listed(table.name for table in group.tables)
            warn_if_large(leaf, f"An update copied the buffer of {tables}, because {cause}.")
        results.append(duplicate(leaf, (*members, *leaf.shape[-2:])))
    part.apply(results, log)
    return results
