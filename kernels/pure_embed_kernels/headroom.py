"""Keeps the interpreter's management of memory out of the way of a compiler that is written in Python."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import TypeVar

R = TypeVar("R")


def with_headroom(compiler: Callable[[], R]) -> R:
    """Runs `compiler` with garbage collection off, and with space for its frames.

    A compiler makes millions of objects that it keeps, and each collection would visit all of torch's as well.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        return _in_a_large_frame(compiler)
    finally:
        if was_enabled:
            gc.enable()


def _in_a_large_frame(function: Callable[[], R]) -> R:
    return function()


# CPython keeps frames in blocks of 16 KiB, and maps and unmaps one each time that a recursion crosses its edge. A frame
# of over 1 MiB gets a block of 2 MiB, and all deeper frames fit in the rest of that.
_in_a_large_frame.__code__ = _in_a_large_frame.__code__.replace(co_stacksize=1 << 17)
