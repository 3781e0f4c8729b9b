"""Gives an old state its memory back, by playing the records between it and the newest state."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence

from torch import Tensor

from pure_embed_kernels import torch_private
from pure_embed_kernels.call.undo import KeptRows
from pure_embed_kernels.places import wait_for_kernels

from .handover import obstacle_to_writing
from .snapshot import DONATED, Snapshot, path_to_root, put_rows, settle, take_memory
from .store import Record, holding

# The Python that replays one record takes about as long as copying so many bytes.
_REPLAY_BYTES = 512 << 10
_FREE_REPLAYS = 32  # however small the buffer is, so that browsing a short history copies nothing
pin = operator.attrgetter("data")


def bring_back(leaf: Tensor, keep: Collection[int] = ()) -> None:
    """Makes a snapshot plain, at the cost of the rows touched since if it can. The leaves in `keep` stay plain."""
    if type(leaf) is Snapshot:
        holding([leaf], _bring_back, leaf, keep)


@torch_private.in_plain_torch
def _bring_back(leaf: Tensor, keep: Collection[int]) -> None:
    if type(leaf) is not Snapshot or leaf.requires_grad:
        return
    if leaf.donated:
        raise RuntimeError(DONATED)
    snapshots, root = path_to_root(leaf)
    wait_for_kernels([leaf])
    if not _has_paid_for_a_copy(snapshots) and _may_rewind(snapshots, root, keep):
        for older in reversed(snapshots):
            if not _step_back(older):
                break
    settle(leaf)  # which copies, if it is still a snapshot


def _has_paid_for_a_copy(snapshots: Sequence[Snapshot]) -> bool:
    """Two states that are used in turn replay the same records again and again. One copy parts them for good."""
    replayed = sum(snapshot.record.replayed_bytes for snapshot in snapshots if snapshot.record is not None)
    return bool(snapshots) and replayed > max(snapshots[0].nbytes, _FREE_REPLAYS * _REPLAY_BYTES)


def _may_rewind(snapshots: Sequence[Snapshot], root: Tensor, keep: Collection[int]) -> bool:
    if not snapshots or id(root) in keep:
        return False
    if any(snapshot.donated or snapshot.requires_grad for snapshot in snapshots):
        return False
    if isinstance(root, Snapshot) and not root.donated:
        settle(root)
    return obstacle_to_writing(root) is None


def _step_back(older: Snapshot) -> bool:
    """Moves to `older` the memory of the leaf that it is a log against. Both read as they did throughout."""
    newer = older.newer
    assert newer is not None and older.record is not None
    entries = older.entries()
    redo = Record(older.store)
    redo.replayed_bytes = older.record.replayed_bytes + _REPLAY_BYTES + sum(values.nbytes for _, values in entries)
    for numbers, _ in entries:
        redo.add(KeptRows(numbers.clone(), {0: redo.copy_of_rows(newer, numbers)}))
    taken = take_memory([newer], [torch_private.hollow_maker(newer)], older.store, redo)
    if taken is None:
        return False
    (holder,) = taken
    for numbers, values in entries:
        # Through an alias with its own count of writes, as these must not look like a user's.
        put_rows(holder.data, numbers, values)
    torch_private.swap([older], taken, (setattr, newer, "newer", older))
    return True


def pinned(leaves: Sequence[Tensor]) -> list[Tensor]:
    """Plain aliases, which keep every update from taking the leaves' memory while they live."""
    if Snapshot in map(type, leaves):
        return holding(leaves, _brought_back_and_pinned, leaves)
    # This needs no lock: an update looks for aliases again after its swap, and a snapshot gives a copy.
    return list(map(pin, leaves))


def _brought_back_and_pinned(leaves: Sequence[Tensor]) -> list[Tensor]:
    pins = []
    for leaf in leaves:
        bring_back(leaf)
        pins.append(leaf.data)
    return pins


def make_plain(leaves: Sequence[Tensor], keep: Collection[int]) -> None:
    """Takes leaves that a running call names. Once this returns, no other thread is taking them, or will."""
    holding(leaves, bring_all_back, leaves, keep)


def bring_all_back(leaves: Sequence[Tensor], keep: Collection[int] = ()) -> None:
    """A group's buffers share their records. One that was left behind would keep those alive, and cause a copy."""
    if Snapshot in map(type, leaves):
        for leaf in leaves:
            bring_back(leaf, keep)
