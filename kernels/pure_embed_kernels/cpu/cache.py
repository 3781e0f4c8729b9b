"""Keeps kernels' code on disk, in Numba's cache folder.

Numba's caching is not used, because it trusts its files: a truncated one raises, and a changed one is run. It also
loads all of its support for NumPy before it reads a file, which takes half a second.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path

import llvmlite
import numba
from numba.core.caching import FunctionCache

from ..sources import KERNELS, source_digest
from .machine_code import processor

_DIGEST_BYTES = 32
# Apart from its key, a kernel's code depends only on these sources.
_SOURCES = KERNELS / "cpu", KERNELS / "call", KERNELS / "rules" / "program.py", KERNELS / "noise.py"


def cached(name: str, key: object, make: Callable[[], bytes]) -> bytes:
    """Returns the code that `make` gives, from disk if it is there. `name` and `repr(key)` must identify it."""
    path = _path_for(name, key)
    code = None if path is None else _read(path)
    if code is not None:
        return code
    code = make()
    if path is not None:
        _write(path, code)
    return code


def _path_for(name: str, key: object) -> Path | None:
    try:
        folder = Path(FunctionCache(cached).cache_path)
    except (RuntimeError, OSError):  # nowhere to write
        return None
    origin = key, source_digest(*_SOURCES), processor(), numba.__version__, llvmlite.__version__
    return folder / f"{name}.{hashlib.sha256(repr(origin).encode()).hexdigest()[:32]}.nbc"


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if digest == _digest(path, code) else None


def _write(path: Path, code: bytes) -> None:
    partial = path.with_suffix(f".{secrets.token_hex(4)}.partial")
    try:
        partial.write_bytes(_digest(path, code) + code)
        os.replace(partial, path)
    except OSError:  # a full disk only costs the next process its compiling
        with contextlib.suppress(OSError):
            partial.unlink()


def _digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
