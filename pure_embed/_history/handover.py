"""Passes a group's buffers from an old state to a new one, or copies those that may not be written to."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pure_embed_kernels.call.backend import Edit, Writer, keep_nothing
from pure_embed_kernels.call.layout import Group
from pure_embed_kernels.call.members import Members
from pure_embed_kernels.memory import duplicate
from pure_embed_kernels.places import place_of, refusal_to_copy

from .._base.errors import listed, warn_if_large
from .claims import SEEN, Claims, obstacle_to_writing
from .records import Ledger, Record, ledger_of, set_ledger
from .snapshot import take_memory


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
    if writer.edit is not None:
        make_edit(writer.edit, buffers, record)
    writer.apply(buffers, None if record is None else record.new_log(writer, buffers))
    return buffers


def make_edit(edit: Edit, buffers: Sequence[Tensor], record: Record | None) -> None:
    edit(buffers, keep_nothing if record is None else record.keeper(buffers))


def take_over(request: Request) -> Taken:
    reasons = []
    ledgers: list[Ledger] = []  # one, unless the leaves come from several states
    for leaf, access in zip(request.leaves, request.access, strict=True):
        reason = _reason_to_copy(request, leaf, access)
        reasons.append(reason)
        if reason is None:
            _add_ledger_of(leaf, ledgers)
    has_dependants = any(map(Ledger.live_bytes, ledgers))
    if has_dependants and is_over_budget(ledgers, request.leaves):
        return Taken(_fresh_start(request, reasons, ledgers[0]), None)

    claim = request.claims.own
    donor = claim if claim is not None and claim.donated else None
    record = None
    buffers = []
    for index, leaf in enumerate(request.leaves):
        if reasons[index] is not None:
            buffers.append(_copy(request, leaf, reasons[index]))
            continue
        donated = donor is not None and request.access[index] == Access.LAST_USE and id(leaf) in donor.leaves
        # Even a donated leaf must stay whole for the older snapshots that depend on it.
        needs_record = has_dependants or not donated
        if needs_record and record is None:
            record = Record(ledgers)
        newer = take_memory(leaf, record if needs_record else None, index, donated)
        buffers.append(_copy(request, leaf, SEEN) if newer is None else newer)
    return Taken(buffers, record)


def is_over_budget(ledgers: Sequence[Ledger], leaves: Sequence[Tensor]) -> bool:
    table_bytes = sum(leaf.nbytes for leaf in leaves)
    return any(ledger.is_over_budget(table_bytes) for ledger in ledgers)


def _fresh_start(request: Request, reasons: Sequence[str | None], ledger: Ledger) -> list[Tensor]:
    """Copies on which no older state depends."""
    buffers = [_copy(request, leaf, reason) for leaf, reason in zip(request.leaves, reasons, strict=True)]
    later = ledger.successor()
    for buffer in buffers:
        set_ledger(buffer.untyped_storage(), later)
    return buffers


def _reason_to_copy(request: Request, leaf: Tensor, access: int) -> str | None:
    if access == Access.COPY:
        return "the compiled function also uses it outside `lookup` and `update`"
    if request.members and leaf.shape[:-2] != request.members:
        return "a vmap's members share it"
    return obstacle_to_writing(leaf, request.claims)


def _add_ledger_of(leaf: Tensor, ledgers: list[Ledger]) -> None:
    """Memory that has no ledger gets one."""
    storage = leaf.untyped_storage()
    ledger = ledger_of(storage)
    if ledger is None:
        ledger = ledgers[0] if ledgers else Ledger(place_of(leaf))
        set_ledger(storage, ledger)
    if ledger not in ledgers:
        ledgers.append(ledger)


def require_no_refusal(request: Request) -> None:
    """Raises now what `take_over` would raise part of the way through."""
    for leaf, access in zip(request.leaves, request.access, strict=True):
        if place_of(leaf) and (reason := _reason_to_copy(request, leaf, access)):
            _refuse_if_placed(request, leaf, reason)


def _refuse_if_placed(request: Request, leaf: Tensor, reason: str) -> None:
    if place := place_of(leaf):
        tables = listed(table.name for table in request.group.tables)
        raise refusal_to_copy(f"The buffer of {tables}", place, f"{reason}. Release that, or clone what you keep")


def _copy(request: Request, leaf: Tensor, reason: str | None) -> Tensor:
    if reason is not None:
        _refuse_if_placed(request, leaf, reason)
        tables = listed(table.name for table in request.group.tables)
        warn_if_large(leaf, f"An update copied the buffer of {tables}, because {reason}.")
    return duplicate(leaf, (*request.members, *leaf.shape[-2:]))
