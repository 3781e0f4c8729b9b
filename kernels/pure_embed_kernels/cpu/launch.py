"""Compiles kernels, caches them on disk, and runs them on torch's threads.

A kernel is a serial C function of one address, that of its arguments. Every thread runs it, and claims tasks from
a shared counter until none is left. Numba's `parallel=True` would load a second OpenMP runtime, which kills
forked children.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeAlias

import numba
import torch

from ..sources import KERNELS, source_digest
from .cache import MachineCode, cached

_OPTIONS = {"error_model": "numpy", "_nrt": False}
inline = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
# For the outer levels of a kernel. Numba makes machine code of each `inline` function with all that it calls.
called_once = numba.njit(inline="always", **_OPTIONS)

# Waking a thread costs about as much as this many ids.
_IDS_PER_THREAD = 2048
# All that a kernel's code depends on, beyond its key.
_SOURCES = KERNELS / "cpu", KERNELS / "call", KERNELS / "rules" / "program.py", KERNELS / "noise.py"
Body: TypeAlias = Callable[[int], None]  # of a kernel, before it is compiled
Launch: TypeAlias = Callable[[object], None]  # takes the address of the arguments, or a ctypes reference to them
_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True
    torch.set_num_threads(1)  # OpenMP's threads did not survive the fork, and torch would wait for them for ever


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def thread_count(ids: int) -> int:
    if ids < 2 * _IDS_PER_THREAD or _forked:
        return 1
    return min(torch.get_num_threads(), ids // _IDS_PER_THREAD)


@functools.cache
def _openmp() -> Any:
    """`GOMP_parallel` of the OpenMP runtime that torch was linked with, if it has one."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="pure_embed")


class Kernel:
    """`build(*key)` as machine code, compiled on first use."""

    def __init__(self, build: Callable[..., Body], *key: object) -> None:
        self.build, self.key = build, key

    @functools.cached_property
    def compiled(self) -> MachineCode:
        digest = hashlib.sha256(repr((source_digest(*_SOURCES), self.key)).encode()).hexdigest()[:20]
        name = f"{self.build.__name__}_{digest}"
        return cached(name, functools.partial(self._compile, name))

    def _compile(self, name: str) -> Any:
        body = self.build(*self.key)

        def entry(arguments: int) -> None:
            body(arguments)

        # Kernels that other processes compiled are linked beside this one, so its symbol must be unlike theirs.
        entry.__name__ = entry.__qualname__ = name
        return numba.cfunc("void(int64)", **_OPTIONS)(entry)

    @functools.cached_property
    def address(self) -> int:
        return self.compiled.address

    @functools.cached_property
    def serial(self) -> Launch:
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)

    def launcher(self, threads: int) -> Launch:
        """Returns what runs the kernel. That returns, or is interrupted, only when all the work is done."""
        if threads == 1:
            return self.serial
        parallel = _openmp()
        if parallel is None:
            return functools.partial(self._run_in_pool, threads)
        # torch's own team size, because libgomp ends and restarts threads whenever the size changes.
        address, team = self.address, torch.get_num_threads()
        return lambda arguments: parallel(address, arguments, team, 0)

    def _run_in_pool(self, threads: int, arguments: object) -> None:
        running = []
        try:
            for _ in range(threads - 1):
                running.append(_workers().submit(self.serial, arguments))
            self.serial(arguments)
            wait(running)
        finally:
            wait(running)  # after Ctrl-C too: the workers use memory that the caller is about to free


kernel = functools.cache(Kernel)
