"""Lists the compiled functions and the lookups of frozen states that are running, whose leaves no update may take.

A call first adds itself to `running`, and then checks whether any thread holds a lock. An update first takes its lock,
and then checks `running`. So when the two overlap, at least one sees the other.
"""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence

from torch import Tensor

# A reader that takes longer than this may itself be waiting for the writer, so the writer then copies instead.
_LONGEST_WAIT_SECONDS = 5.0
_POLL_SECONDS = 1e-4


class RunningCall:
    donates = False  # whether its updates may write over the states that it was given
    updates = 0  # how many it has made so far
    thread: int
    recording_thread: int | None = None  # its thread, if each of its updates makes a new record, as eager ones do
    waits_for: Collection[int] = ()  # the `id` of each leaf whose lock it is waiting for, and so does not read yet

    def leaves(self) -> Collection[int]:
        """Returns the `id` of each buffer that the call may read."""
        raise NotImplementedError


running: dict[RunningCall, None] = {}  # in the order in which they began
donations: Counter[int] = Counter()  # how many donating calls each thread has made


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
    """Waits until no other thread reads these leaves. The caller holds their lock, so no new reader can start."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while any(map(is_read_by_another_thread, leaves)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _forget_other_threads() -> None:
    for call in list(running):
        if call.thread != threading.get_ident():
            del running[call]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
