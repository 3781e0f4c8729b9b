"""Keeps Python's collector out of the way of a compiler."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A compiler makes millions of objects that it keeps, and each collection would visit all of torch's as well."""
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
