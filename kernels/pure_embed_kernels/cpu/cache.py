"""Keeps kernels' machine code on disk, in Numba's cache folder.

Numba's own cache trusts its files, so a cut one raises and a changed one is run. It also loads all of its support for
NumPy before it reads one, which takes half a second.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

_DIGEST_BYTES = 32


class MachineCode(NamedTuple):
    library: Any  # Numba's, which owns the code
    symbol: str

    @property
    def address(self) -> int:
        return self.library.get_pointer_to_function(self.symbol)


def processor() -> tuple[str, str, str]:
    """The system, the processor and the features that Numba makes code for."""
    return cpu_target.target_context.codegen().magic_tuple()


@global_compiler_lock
def cached(name: str, make: Callable[[], Any]) -> MachineCode:
    """The code of the `numba.cfunc` that `make` gives. `name` must tell it from every other one."""
    path = _path_for(name)
    code = None if path is None else _read(path)
    if code is not None:
        return code
    compiled = make()
    code = MachineCode(compiled._library, compiled.native_name)
    if path is not None:
        _write(path, code)
    return code


def _path_for(name: str) -> Path | None:
    try:
        folder = Path(FunctionCache(processor).cache_path)
    except (RuntimeError, OSError):  # nowhere to write
        return None
    maker = hashlib.sha256(repr((processor(), numba.__version__, llvmlite.__version__)).encode()).hexdigest()[:12]
    return folder / f"{name}.{maker}.nbc"


def _read(path: Path) -> MachineCode | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if digest != _digest(path, payload):
        return None
    serialized, symbol = pickle.loads(payload)
    return MachineCode(cpu_target.target_context.codegen().unserialize_library(serialized), symbol)


def _write(path: Path, code: MachineCode) -> None:
    payload = pickle.dumps((code.library.serialize_using_object_code(), code.symbol))
    partial = path.with_suffix(f".{secrets.token_hex(4)}.partial")
    try:
        partial.write_bytes(_digest(path, payload) + payload)
        os.replace(partial, path)
    except OSError:  # a full disk only costs the next process its compiling
        with contextlib.suppress(OSError):
            partial.unlink()


def _digest(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()
