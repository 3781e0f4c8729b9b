"""The compiled functions that are running. Their kernels would crash on a leaf that turned into a snapshot.

A call first enters itself here, and then looks whether any thread holds a lock. An update first takes its lock, and
then looks here. So of two that meet, at least one sees the other.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Collection

from torch import Tensor


class CompiledCall:
    donates = False  # whether its updates may write over the states that it was given
    updates = 0  # so far
    thread: int
    ordinary_in: int | None = None  # its thread, if each of its updates leaves snapshots with a record of their own

    def leaves(self) -> Collection[int]:
        """Returns the `id` of each buffer that the call may read."""
        raise NotImplementedError


running: dict[CompiledCall, None] = {}  # in the order in which they began


def own_call() -> CompiledCall | None:
    """Returns the innermost call of this thread."""
    thread = threading.get_ident()
    for call in reversed(list(running)):
        if call.thread == thread:
            return call
    return None


def is_read_by_another_thread(leaf: Tensor) -> bool:
    thread = threading.get_ident()
    return any(call.thread != thread and id(leaf) in call.leaves() for call in list(running))


def _forget_other_threads() -> None:
    for call in list(running):
        if call.thread != threading.get_ident():
            del running[call]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
