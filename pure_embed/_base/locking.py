"""Holds locks in a way that no Ctrl-C can leave one held."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

R = TypeVar("R")
Lock: TypeAlias = Any  # a `threading.RLock`, which is a function and not a class


def under(locks: Sequence[Lock], work: Callable[..., R], *arguments: object) -> R:
    wanted = [lock for lock in locks if not lock._is_owned()]
    try:
        for lock in wanted:
            lock.acquire()
        result = work(*arguments)
        _release(wanted)
        return result
    except BaseException:  # not `finally`, as this must also run if Ctrl-C comes while releasing
        _release(wanted)
        raise


def _release(locks: Sequence[Lock]) -> None:
    for lock in locks:
        if lock._is_owned():
            lock.release()
