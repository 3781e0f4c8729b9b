"""Gives each distinct description one object, and a short key for it, for as long as a state refers to it."""

from __future__ import annotations

import hashlib
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from .locking import with_locks


class Interned:
    """An object that a `Registry` shares. Traced code names it by `key`, because one string is cheap to guard."""

    key: str
    identity: object
    data: tuple[object, ...]  # what its key is a digest of
    family: weakref.WeakSet[Interned]  # the objects that differ from this one only in the user's code

    def __deepcopy__(self, _memo: object) -> Interned:
        return self


T = TypeVar("T", bound=Interned)


class Registry(Generic[T]):
    """Finds interned objects by key or by description. It holds them weakly, so it keeps none alive.

    A description that is made again gets the key that it had, so that compiled graphs still fit. The user's functions
    do not affect a key, because graphs guard those themselves.
    """

    def __init__(self) -> None:
        self._by_key: weakref.WeakValueDictionary[str, T] = weakref.WeakValueDictionary()
        self._families: weakref.WeakValueDictionary[str, weakref.WeakSet[Interned]] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()

    def __getitem__(self, key: str) -> T:
        return self._by_key[key]

    def __len__(self) -> int:
        return len(self._by_key)

    def of_exported_program(self, key: str) -> T | None:
        """Returns the live object that a stored program names by this key, if there is one."""
        if key in self._by_key:
            return self._by_key.get(key)
        # The keys of release 5d6a099 did not cover the last item of the data.
        alive = sorted(self._by_key.values(), key=lambda each: each.key)
        return next((each for each in alive if key.startswith(_digest(each.data[:-1]))), None)

    def intern(self, identity: object, data: tuple[object, ...], make: Callable[[], T]) -> T:
        """Returns the live object with this identity, or a new one. `data` is the identity without the user's code."""
        return with_locks([self._lock], self._intern, identity, data, make)

    def _intern(self, identity: object, data: tuple[object, ...], make: Callable[[], T]) -> T:
        digest = _digest(data)
        family = self._families.setdefault(digest, weakref.WeakSet())
        for existing in list(family):
            if existing.identity == identity:
                return self[existing.key]
        new = make()
        keys = (f"{digest}-{number}" for number in itertools.count())
        new.key = next(key for key in keys if key not in self._by_key)
        new.identity = identity
        new.data = data
        new.family = family
        self._by_key[new.key] = new
        family.add(new)
        return new


def _digest(data: object) -> str:
    return hashlib.sha256(ascii(data).encode()).hexdigest()[:20]
