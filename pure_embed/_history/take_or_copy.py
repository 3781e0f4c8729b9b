"""Passes a group's buffers from an old state to a new one, or copies those that may not be written to."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels.call.checks import is_plain_and_contiguous
from pure_embed_kernels.call.layout import Group
from pure_embed_kernels.call.vmap_axes import Members
from pure_embed_kernels.memory.allocation import duplicate
from pure_embed_kernels.memory.placement import place_of
from pure_embed_kernels.private_torch.tensors import (
    are_seen_elsewhere,
    can_hand_over,
    is_storage_held,
    placeholder_maker,
)

from .._base.errors import listed, warn_if_large
from .running_calls import is_read_by_another_thread
from .snapshot import take_memory
from .undo_store import Record, Store, find_store, set_store

_HAS_ALIAS = "a view of it, a NumPy array or an autograd graph is still alive, such as a result of `table()`"


class Access(enum.IntEnum):
    """What an update may do with a buffer."""

    COPY = 0
    TAKE = 1
    LAST_USE = 2  # take it, knowing that the graph reads it no more. Only the compiler can tell


class Request(NamedTuple):
    """The leaves of one group that an update is about to write to. The update holds their locks."""

    group: Group
    leaves: Sequence[Tensor]
    access: Sequence[int]  # for each leaf, an `Access`
    members: Members = ()
    donated: Collection[int] = ()  # the `id` of each leaf that the caller has given up


def take_over(request: Request) -> tuple[list[Tensor], Record | None]:
    """Returns buffers that only the caller can see, and the record for their old rows, unless no state needs those."""
    group, leaves = request.group, request.leaves
    reasons = [_reason_to_copy(request, leaf, access) for leaf, access in zip(leaves, request.access, strict=True)]
    takeable = [leaf for leaf, reason in zip(leaves, reasons, strict=True) if reason is None]
    store = find_store(takeable[0]) if takeable else None
    if store is None or store.is_over_budget(leaves):
        copies = [
            _copy(group, leaf, _written_shape(request, leaf), why) for leaf, why in zip(leaves, reasons, strict=True)
        ]
        later_store = Store(place_of(copies[0])) if store is None else store.successor()
        for buffer in copies:
            set_store(buffer, later_store)
        return copies, None

    has_dependants = bool(store.sizes)
    record = None
    buffers = []
    for index, (leaf, reason) in enumerate(zip(leaves, reasons, strict=True)):
        if reason is None and find_store(leaf) is not store:
            reason = "the leaves of this state come from several states"
        taken = None
        if reason is None:
            donated = request.access[index] == Access.LAST_USE and id(leaf) in request.donated
            # Even a donated leaf must stay whole for the older snapshots that depend on it.
            needs_record = has_dependants or not donated
            if needs_record and record is None:
                record = Record(store)
            taken = take_memory(
                [leaf], [placeholder_maker(leaf)], store, record if needs_record else None, index, donated
            )
        buffers += taken or [_copy(group, leaf, _written_shape(request, leaf), reason or _HAS_ALIAS)]
    return buffers, record


def _written_shape(request: Request, leaf: Tensor) -> tuple[int, ...]:
    return *request.members, *leaf.shape[-2:]


def _reason_to_copy(request: Request, leaf: Tensor, access: int) -> str | None:
    if access == Access.COPY:
        return "the compiled function also uses it outside `lookup` and `update`"
    if leaf.shape != _written_shape(request, leaf):
        return "a vmap's members share it"
    return obstacle_to_writing(leaf)


def obstacle_to_writing(leaf: Tensor) -> str | None:
    """Returns the reason why the leaf's memory may not be written to, or None if it may."""
    if not can_hand_over():
        return f"torch {torch.__version__} lacks a function that the hand-over needs"
    if not is_plain_and_contiguous(leaf):
        return "it is a view of another tensor, requires grad, is a tensor subclass, or was made in inference mode"
    if is_read_by_another_thread(leaf):
        return "another thread is using it"
    if is_storage_held(leaf):
        return "its storage is in use, as it is during `torch.save`"
    if are_seen_elsewhere([leaf]):
        return _HAS_ALIAS
    storage = leaf.untyped_storage()
    if storage.nbytes() != leaf.nbytes:
        return "it is a view of another tensor"
    place = place_of(leaf)  # placed memory looks shared, but only the library uses it
    if place is None and (not storage.resizable() or (leaf.is_cpu and storage.is_shared())):
        return "its memory has been shared with NumPy, a file or another process"
    return None


def _copy(group: Group, leaf: Tensor, shape: Sequence[int], reason: str | None) -> Tensor:
    if reason is not None:
        tables = listed(table.name for table in group.tables)
        warn_if_large(leaf, f"An update copied the buffer of {tables}, because {reason}.")
    return duplicate(leaf, shape)
