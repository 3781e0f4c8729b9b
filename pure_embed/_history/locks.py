"""A lock for each lineage: a leaf, and all that share or once shared its memory.

It is held while a leaf changes hands, and until its rows are written. So a plain leaf is never half written, and only
the reader of a snapshot may have to wait.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor, UntypedStorage

from .._base.locking import Lock, under

R = TypeVar("R")

# A snapshot has its lock as an attribute of this name. A plain leaf's is on its storage, as that is never pickled.
_LOCK = "lineage_lock"
_all_locks: dict[int, weakref.ref[Lock]] = {}
_held_for_fork: list[Lock] = []


def lock_of(leaf: Tensor, if_new: Lock | None = None) -> Lock:
    """It stays the same however often the leaf turns into a snapshot and back."""
    while True:
        lock = leaf.__dict__.get(_LOCK)
        if lock is not None:
            return lock
        storage = Tensor.untyped_storage(leaf)
        lock = storage.__dict__.get(_LOCK)
        if lock is not None:
            return lock
        # Unless another thread has swapped the leaf in between, this memory has not been updated yet.
        if _LOCK not in leaf.__dict__ and Tensor.untyped_storage(leaf) is storage:
            return storage.__dict__.setdefault(_LOCK, if_new or _new_lock())


def set_lock(storage: UntypedStorage, lock: Lock) -> None:
    setattr(storage, _LOCK, lock)


def _new_lock() -> Lock:
    lock = threading.RLock()
    # The callback is a built-in one, as one in Python could swallow a Ctrl-C.
    _all_locks[id(lock)] = weakref.ref(lock, functools.partial(_all_locks.pop, id(lock)))
    return lock


def holding(leaves: Sequence[Tensor], work: Callable[..., R], *arguments: object) -> R:
    """`work(*arguments)` under the locks of `leaves`. Those that have none yet come to share one."""
    locks: list[Lock] = []
    for leaf in leaves:
        lock = lock_of(leaf, locks[0] if locks else None)
        if lock not in locks:
            locks.append(lock)
    if len(locks) > 1:
        locks.sort(key=id)  # every thread takes them in one order
    return under(locks, work, *arguments)


def _before_fork() -> None:
    """A child must not start with an update half done."""
    for _, reference in sorted(_all_locks.copy().items()):
        lock = reference()
        if lock is not None:
            lock.acquire()
            _held_for_fork.append(lock)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
