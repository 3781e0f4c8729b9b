"""Holds locks in a way that no Ctrl-C can leave one held."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from itertools import filterfalse
from typing import Any, TypeAlias, TypeVar

from .errors import release_frames

R = TypeVar("R")
Lock: TypeAlias = Any  # a `threading.RLock`, which is a function and not a class

_is_owned = type(threading.RLock())._is_owned  # type: ignore[attr-defined]
# This has an entry for each running call of `with_locks`, so it is empty unless a thread holds a lock or waits for one.
holders: dict[int, None] = {}


def with_locks(locks: Iterable[Lock], work: Callable[..., R], *arguments: object) -> R:
    """Returns `work(*arguments)`, run with the locks held. They must be distinct, and in one order in all threads."""
    wanted = list(filterfalse(_is_owned, locks))
    holder = id(wanted)
    try:
        holders[holder] = None
        for lock in wanted:
            lock.acquire()
        result = work(*arguments)
        for lock in wanted:
            lock.release()
        del holders[holder]
        return result
    except BaseException as error:  # not `finally`, as this must also run if Ctrl-C comes while releasing
        for lock in filter(_is_owned, wanted):
            lock.release()
        holders.pop(holder, None)
        release_frames(error)
        raise
