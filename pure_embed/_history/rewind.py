"""Gives an old state its memory back by replaying undo records, and keeps updates from taking a buffer in use."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from torch import Tensor

from pure_embed_kernels.call.undo_log import KeptRows
from pure_embed_kernels.memory.placement import before_host_access
from pure_embed_kernels.private_torch.modes import in_plain_torch
from pure_embed_kernels.private_torch.tensors import placeholder_maker, swap

from .._base.errors import release_frames
from .._base.locking import holders
from .running_calls import RunningCall, running, wait_for_readers
from .snapshot import DONATED, Snapshot, path_to_root, put_rows, settle, take_memory
from .take_or_copy import obstacle_to_writing
from .undo_store import RedoRecord, cache_of_memory, find_store, holding

# The Python that replays one record takes about as long as copying this many bytes.
_REPLAY_BYTES = 512 << 10
# Even the smallest buffer is allowed this many replays, so that browsing a short history copies nothing.
_FREE_REPLAYS = 32
R = TypeVar("R")

# To *pin* a leaf is to hold an alias of it. An update does not take memory that has an alias.
pin = operator.attrgetter("data")


def bring_back(leaf: Tensor, keep: Collection[int] = ()) -> None:
    """Makes a snapshot plain, at the cost of the rows touched since if it can. The leaves in `keep` stay plain."""
    if type(leaf) is Snapshot:
        holding([leaf], _bring_back, leaf, keep)


@in_plain_torch
def _bring_back(leaf: Tensor, keep: Collection[int]) -> None:
    if type(leaf) is not Snapshot or leaf.requires_grad:
        return
    if leaf.donated:
        raise RuntimeError(DONATED)
    snapshots, root = path_to_root(leaf)
    before_host_access([leaf])
    if not _is_cheaper_to_copy(snapshots) and _may_rewind(snapshots, root, keep):
        for older in reversed(snapshots):
            if not _step_back(older):
                break
    settle(leaf)  # this copies if the leaf is still a snapshot


def _is_cheaper_to_copy(snapshots: Sequence[Snapshot]) -> bool:
    """Returns whether replaying these records has already cost more than a copy would.

    Two states that are used in turn replay the same records again and again. One copy separates them for good.
    """
    replayed = sum(snapshot.record.replayed_bytes for snapshot in snapshots if snapshot.record is not None)
    return bool(snapshots) and replayed > max(snapshots[0].nbytes, _FREE_REPLAYS * _REPLAY_BYTES)


def _may_rewind(snapshots: Sequence[Snapshot], root: Tensor, keep: Collection[int]) -> bool:
    if not snapshots or id(root) in keep:
        return False
    if any(snapshot.donated or snapshot.requires_grad for snapshot in snapshots):
        return False
    if isinstance(root, Snapshot) and not root.donated:
        settle(root)
    if snapshots[0].store.is_served:
        wait_for_readers([root])
    return obstacle_to_writing(root) is None


def _step_back(older: Snapshot) -> bool:
    """Moves the memory of `older.newer` to `older`, and returns whether it could. Neither changes its values."""
    newer = older.newer
    assert newer is not None and older.record is not None
    entries = older.entries()
    redo = RedoRecord(older.store)
    cost = _REPLAY_BYTES + sum(values.nbytes for _, values in entries)
    redo.replayed_bytes = older.record.replayed_bytes + cost
    for numbers, _ in entries:
        redo.add(KeptRows(numbers.clone(), {0: redo.copy_of_rows(newer, numbers)}))
    taken = take_memory([newer], [placeholder_maker(newer)], older.store, redo)
    if taken is None:
        return False
    (holder,) = taken
    cache_of_memory(holder).clear()
    for numbers, values in entries:
        # `data` has a separate version counter, so these writes do not look like a user's.
        put_rows(holder.data, numbers, values)
    swap([older], taken, (setattr, newer, "newer", older))
    return True


def pinned(leaves: Sequence[Tensor]) -> list[Tensor]:
    """Returns plain aliases, which keep every update from taking the leaves' memory while they live."""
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


def make_plain(leaves: Sequence[Tensor], keep: Collection[int], call: RunningCall) -> None:
    """Brings back the leaves that a running call reads. Once this returns, no other thread is taking them, or will."""
    call.waits_for = {id(leaf) for leaf in leaves if find_store(leaf)}
    holding(leaves, _start_reading, leaves, keep, call)


def _start_reading(leaves: Sequence[Tensor], keep: Collection[int], call: RunningCall) -> None:
    call.waits_for = ()
    bring_all_back(leaves, keep)


class _Reader(RunningCall):
    def __init__(self, leaves: Sequence[Tensor]) -> None:
        self.thread = threading.get_ident()
        self.read = set(map(id, leaves))

    def leaves(self) -> Collection[int]:
        return self.read


def as_a_reader(leaves: Sequence[Tensor], read: Callable[[], R]) -> R:
    """Returns `read()`. A thread that changes these leaves of a frozen state waits for that, and need not copy them."""
    call = _Reader(leaves)
    try:
        running[call] = None
        if holders or Snapshot in map(type, leaves):
            make_plain(leaves, keep=(), call=call)
        result = read()
        del running[call]
        return result
    except BaseException as error:  # unlike `finally`, this also runs if Ctrl-C comes during the `del`
        release_frames(error)
        running.pop(call, None)
        raise


def bring_all_back(leaves: Sequence[Tensor], keep: Collection[int] = ()) -> None:
    """Calls `bring_back` for each leaf.

    A group's buffers share their records, so one that stayed a snapshot would keep those alive, and cause a copy.
    """
    if Snapshot in map(type, leaves):
        for leaf in leaves:
            bring_back(leaf, keep)


def for_torch(buffers: Sequence[Tensor]) -> list[Tensor]:
    """Brings snapshots back before torch's operations meet them, which would rebuild them by copying.

    Snapshots that a compiler makes from its fake tensors have no store, and are left as they are.
    """
    if Snapshot in map(type, buffers):
        real = [buffer for buffer in buffers if type(buffer) is Snapshot and "store" in vars(buffer)]
        bring_all_back(real, keep=set(map(id, buffers)))
    return list(buffers)
