"""Shortens the wait for a process's first compiled step."""

from __future__ import annotations

import functools
import gc
import importlib
import importlib.util
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pure_embed_kernels.back_ends import BACK_ENDS
from pure_embed_kernels.sources import KERNELS, source_digest

from .._base.marks import OPAQUE_NAMES

R = TypeVar("R")


@functools.cache
def import_compiler() -> None:
    """The imports make a million objects that live for good, and the collector would go over them again and again."""
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        importlib.import_module("torch._dynamo")
        _hash_triton_meanwhile()
        importlib.import_module("torch._inductor.compile_fx")
    finally:
        if was_collecting:
            gc.enable()


def collecting_only_new_objects(work: Callable[[], R]) -> R:
    """Each full collection would take half a second, and compiling causes several."""
    if gc.get_freeze_count():  # the program has frozen objects of its own, which must stay so
        return work()
    try:
        gc.freeze()
        return work()
    finally:
        gc.unfreeze()


def _hash_triton_meanwhile() -> None:
    """Inductor's cache key has a hash of Triton's 500 MB, also for the CPU. Triton keeps it once it is worked out."""
    if importlib.util.find_spec("triton") is None:
        return
    triton_key = getattr(importlib.import_module("triton.runtime.cache"), "triton_key", None)
    if triton_key is not None:
        threading.Thread(target=triton_key, name="pure_embed", daemon=True).start()


def cacheable_functions() -> dict[str, str]:
    """The functions in our graphs that torch's disk cache would otherwise stop at, each with all that it depends on.

    Beyond their arguments that is our source: a spec's key covers its description, and none calls a user's function.
    """
    revision = f"{source_digest(Path(__file__).parent.parent, KERNELS)} {sorted(BACK_ENDS)}"
    return dict.fromkeys(OPAQUE_NAMES, revision)
