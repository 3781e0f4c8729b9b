"""Who depends on which leaf, and how much memory their logs hold."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from pure_embed_kernels.torch_private import version

# Held while a leaf changes hands, and until its rows are written.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK._at_fork_reinit)  # type: ignore[attr-defined]

BROKEN = -1
_SNAPSHOT_BYTES = 1024  # the Python objects round a log


class Log(Protocol):
    def entries(self, buffer: int) -> tuple[Tensor, Tensor]: ...
    def size(self, buffer: int) -> int: ...


class Rows(NamedTuple):
    """A log of one buffer, made when time is turned back."""

    numbers: Tensor
    values: Tensor

    def entries(self, buffer: int) -> tuple[Tensor, Tensor]:
        return self

    def size(self, buffer: int) -> int:
        return self.numbers.nbytes + self.values.nbytes


class Ledger:
    """The bytes of the live logs against one buffer. Its callbacks are built-in, so they cannot swallow a Ctrl-C."""

    __slots__ = ("freed", "sizes", "total")

    def __init__(self) -> None:
        self.sizes: dict[weakref.ref[Undo], int] = {}
        self.freed: list[weakref.ref[Undo]] = []
        self.total = 0

    def add(self, undo: Undo) -> None:
        size = self.sizes[weakref.ref(undo, self.freed.append)] = undo.log.size(undo.buffer) + _SNAPSHOT_BYTES
        self.total += size

    def live_bytes(self) -> int:
        while self.freed:
            self.total -= self.sizes.pop(self.freed.pop(), 0)
        return self.total


class Link:
    """Joins a leaf to the snapshots that are logs against it, and lives as long as one of them does."""

    __slots__ = ("__weakref__", "leaf", "ledger", "version")

    def __init__(self, leaf: Tensor, ledger: Ledger) -> None:
        self.leaf, self.ledger, self.version = leaf, ledger, version(leaf)
        # Not an attribute of the leaf, which would be pickled with it.
        _links[id(leaf)] = weakref.ref(self, functools.partial(_links.pop, id(leaf)))

    def is_intact(self) -> bool:
        return self.version == version(self.leaf)


class Undo:
    """What a snapshot is: a newer leaf, and the rows in which it differs from that."""

    __slots__ = ("__weakref__", "buffer", "link", "log")

    def __init__(self, link: Link, log: Log, buffer: int) -> None:
        self.link, self.log, self.buffer = link, log, buffer
        link.ledger.add(self)


_links: dict[int, weakref.ref[Link]] = {}


def link_to(leaf: Tensor) -> Link | None:
    """The link of the snapshots that depend on `leaf`, unless a write to the leaf has cut them off."""
    reference = _links.get(id(leaf))
    link = None if reference is None else reference()
    if link is None or link.is_intact():
        return link
    link.version = BROKEN
    return None


def restamping(leaf: Tensor, successor: Tensor) -> tuple[tuple[Any, ...], ...]:
    """The calls that keep `leaf`'s link intact when it swaps with `successor`, whose count of writes it then has."""
    link = link_to(leaf)
    return () if link is None else ((setattr, link, "version", version(successor)),)
