"""Passes a group's buffers from an old state to a new one, or copies those that may not be written to."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pure_embed_kernels.call.backend import Writer
from pure_embed_kernels.call.layout import Group
from pure_embed_kernels.call.members import Members
from pure_embed_kernels.call.undo import UndoLog
from pure_embed_kernels.memory import duplicate

from .._base.errors import listed, warn_if_large
from .claims import SEEN, Claims, obstacle_to_writing
from .records import Ledger, Record, ledger_of, set_ledger
from .snapshot import take_memory

# Once the live records against a group reach this share of it, the next update copies, so memory stays bounded.
_RECORD_SHARE = 0.25
_FREE_RECORD_BYTES = 64 << 10


class Access(enum.IntEnum):
    """What an update may do with a buffer."""

    COPY = 0
    TAKE = 1
    LAST_USE = 2  # take it, knowing that the graph reads it no more. Only the compiler can tell


class Request(NamedTuple):
    """An update's wish to write to one group's leaves."""

    group: Group
    leaves: Sequence[Tensor]
    access: Sequence[int]  # for each leaf, an `Access`
    members: Members
    claims: Claims


class Taken(NamedTuple):
    buffers: list[Tensor]  # which only the caller can see
    record: Record | None  # that old rows must go to, unless no state needs them


def write(request: Request, writer: Writer) -> list[Tensor]:
    """The buffers after `writer`'s change. The leaves read as they did, at every moment."""
    buffers, record = take_over(request)
    log = None
    if record is not None:
        log = UndoLog(writer.lines, writer.capacity, buffers[0].device)
        record.add(log)
    writer.apply(buffers, log)
    return buffers


def take_over(request: Request) -> Taken:
    leaves = request.leaves
    reasons = [_reason_to_copy(request, index) for index in range(len(leaves))]
    ledgers = _ledgers([leaf for leaf, reason in zip(leaves, reasons, strict=True) if reason is None])
    live_bytes = max([ledger.live_bytes() for ledger in ledgers], default=0)
    if live_bytes and is_over_budget(live_bytes, leaves):
        return Taken([_copy(request, leaf, reason) for leaf, reason in zip(leaves, reasons, strict=True)], None)

    record = None
    buffers = []
    for index, (leaf, reason) in enumerate(zip(leaves, reasons, strict=True)):
        if reason is not None:
            buffers.append(_copy(request, leaf, reason))
            continue
        donated = _is_donated(request, index)
        # Even a donated leaf must stay whole for the older snapshots that depend on it.
        needs_record = live_bytes or not donated
        if needs_record and record is None:
            record = Record(ledgers)
        newer = take_memory(leaf, record if needs_record else None, index, donated)
        buffers.append(_copy(request, leaf, SEEN) if newer is None else newer)
    return Taken(buffers, record)


def is_over_budget(live_bytes: int, leaves: Sequence[Tensor]) -> bool:
    return live_bytes >= max(_RECORD_SHARE * sum([leaf.nbytes for leaf in leaves]), _FREE_RECORD_BYTES)


def _reason_to_copy(request: Request, index: int) -> str | None:
    leaf = request.leaves[index]
    if request.access[index] == Access.COPY:
        return "the compiled function also uses it outside `lookup` and `update`"
    if request.members and leaf.shape[:-2] != request.members:
        return "a vmap's members share it"
    return obstacle_to_writing(leaf, request.claims)


def _is_donated(request: Request, index: int) -> bool:
    claim = request.claims.own
    if claim is None or not claim.donated:
        return False
    return request.access[index] == Access.LAST_USE and id(request.leaves[index]) in claim.leaves


def _ledgers(leaves: Sequence[Tensor]) -> list[Ledger]:
    """Those of the leaves' memory: one, unless the leaves come from several states. A leaf with none gets one."""
    ledgers: list[Ledger] = []
    for leaf in leaves:
        storage = leaf.untyped_storage()
        ledger = ledger_of(storage)
        if ledger is None:
            ledger = ledgers[0] if ledgers else Ledger()
            set_ledger(storage, ledger)
        if ledger not in ledgers:
            ledgers.append(ledger)
    return ledgers


def _copy(request: Request, leaf: Tensor, reason: str | None) -> Tensor:
    if reason is not None:
        tables = listed(table.name for table in request.group.tables)
        warn_if_large(leaf, f"An update copied the buffer of {tables}, because {reason}.")
    return duplicate(leaf, (*request.members, *leaf.shape[-2:]))
