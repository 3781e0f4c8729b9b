"""Gives an old state its memory back, by playing the records between it and the newest state."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from pure_embed_kernels import torch_private
from pure_embed_kernels.memory import recycled

from .claims import live_claims, obstacle_to_writing
from .records import LOCK, Record, SavedRows, Undo
from .snapshot import DONATED, Snapshot, as_rows, path_to_root, put_rows, settle, take_memory


def bring_back(leaf: Tensor, keep: Collection[int] = ()) -> None:
    """Makes a snapshot plain, at the cost of the rows touched since if it can. The leaves in `keep` stay plain."""
    if type(leaf) is not Snapshot:
        return
    with LOCK, torch_private.plain_torch():
        if type(leaf) is not Snapshot or leaf.requires_grad:
            return
        if leaf.donated:
            raise RuntimeError(DONATED)
        snapshots, root = path_to_root(leaf)
        if _may_rewind(snapshots, root, keep):
            for older in reversed(snapshots):
                if not _step_back(older):
                    break
        settle(leaf)  # which copies, if it is still a snapshot


def _may_rewind(snapshots: Sequence[Snapshot], root: Tensor, keep: Collection[int]) -> bool:
    if not snapshots or id(root) in keep:
        return False
    if any(snapshot.donated or snapshot.requires_grad for snapshot in snapshots):
        return False
    if isinstance(root, Snapshot) and not root.donated:
        settle(root)
    return obstacle_to_writing(root, live_claims()) is None


def _step_back(older: Snapshot) -> bool:
    """Moves to `older` the memory of the leaf that it is a log against. Both read as they did throughout."""
    assert older.undo is not None
    newer, record, buffer = older.undo
    entries = record.entries(buffer)
    redo = Record(record.ledgers)
    for numbers, values in entries:
        current = recycled(values.shape, values.dtype, values.device)
        torch.index_select(as_rows(newer), 0, numbers, out=current)
        redo.add(SavedRows(numbers.clone(), current))
    holder = take_memory(newer, redo, buffer=0)
    if holder is None:
        return False
    for numbers, values in entries:
        # Through an alias with its own count of writes, as these must not look like a user's.
        put_rows(holder.data, numbers, values)
    torch_private.swap(older, holder, (setattr, newer, "undo", Undo(older, redo, buffer=0)))
    return True


def pinned(leaves: Sequence[Tensor]) -> list[Tensor]:
    """Plain aliases, which keep every update from taking the leaves' memory while they live."""
    with LOCK:
        pins = []
        for leaf in leaves:
            if type(leaf) is Snapshot:
                bring_back(leaf)
            pins.append(leaf.data)
        return pins


def made_plain(leaves: Sequence[Tensor]) -> set[int]:
    """Brings all of `leaves` back at once, and returns their ids. Of two that share a history, one must be copied."""
    plain = {id(leaf) for leaf in leaves if type(leaf) is not Snapshot}
    for leaf in leaves:
        if type(leaf) is Snapshot:
            bring_back(leaf, keep=plain)
            plain.add(id(leaf))
    return plain
