"""Gives each distinct description one object, and a short key for it."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")
_by_identity: dict[Hashable, Any] = {}
_lock = threading.Lock()


def interned(by_key: dict[str, T], identity: Hashable, make: Callable[[str], T]) -> T:
    """What `make(key)` gave when `identity` was first seen. `by_key` keeps it too."""
    with _lock:
        if identity not in _by_identity:
            # A pickled pytree structure holds the key, which must not name another description in another process.
            key = hashlib.sha256(ascii(identity).encode()).hexdigest()[:12] + f"-{len(by_key)}"
            _by_identity[identity] = by_key[key] = make(key)
        return _by_identity[identity]
