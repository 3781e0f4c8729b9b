"""The compiled functions, and the lookups of frozen states, that are running. No thread may take a leaf that they read.

A call first enters itself here, and then looks whether any thread holds a lock. An update first takes its lock, and
then looks here. So of two that meet, at least one sees the other.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Collection, Sequence

from torch import Tensor

# In seconds. A reader that takes longer may itself be waiting for the writer, which then copies instead.
_LONGEST_WAIT, _BETWEEN_LOOKS = 5.0, 1e-4


class RunningCall:
    donates = False  # whether its updates may write over the states that it was given
    updates = 0  # so far
    thread: int
    ordinary_in: int | None = None  # its thread, if each of its updates leaves snapshots with a record of their own
    waits_for: Collection[int] = ()  # the `id` of each leaf whose lock it is waiting for, and so does not read yet

    def leaves(self) -> Collection[int]:
        """Returns the `id` of each buffer that the call may read."""
        raise NotImplementedError


running: dict[RunningCall, None] = {}  # in the order in which they began


def running_call() -> RunningCall | None:
    """Returns the innermost call of this thread."""
    thread = threading.get_ident()
    for call in reversed(list(running)):
        if call.thread == thread:
            return call
    return None


def is_read_by_another_thread(leaf: Tensor) -> bool:
    thread = threading.get_ident()
    others = (call for call in list(running) if call.thread != thread and id(leaf) not in call.waits_for)
    return any(id(leaf) in call.leaves() for call in others)


def wait_for_readers(leaves: Sequence[Tensor]) -> None:
    """Takes a frozen state's leaves, whose lock it holds, so that no new reader can start."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while any(map(is_read_by_another_thread, leaves)) and time.monotonic() < deadline:
        time.sleep(_BETWEEN_LOOKS)


def _forget_other_threads() -> None:
    for call in list(running):
        if call.thread != threading.get_ident():
            del running[call]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
