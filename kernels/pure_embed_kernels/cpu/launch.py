"""Compiles kernels, caches them on disk, and runs them on torch's threads.

A kernel is a serial C function of one address, that of its arguments. Every thread runs it, and claims tasks from
a shared counter until none is left. Numba's `parallel=True` would load a second OpenMP runtime, which kills
forked children.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeAlias

import torch

from ..call.row_format import RowFormat
from ..private_torch.operators import native_library
from . import machine_code
from .cache import cached
from .drivers import ENTRY, Body, bitcode_of, hide_all_but_entry
from .row_ops import RowBounds, row_functions

# Waking a thread costs about as much as this many ids.
_IDS_PER_THREAD = 2048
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
def _openmp() -> Callable[[int, object, int, int], None] | None:
    """Returns `GOMP_parallel` of the OpenMP runtime that torch was linked with, or None if there is none."""
    try:
        parallel = native_library().GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


@functools.cache
def parallel_address() -> int:
    """Returns the address of `GOMP_parallel`, for machine code that starts threads itself, or 0 without OpenMP."""
    if _openmp() is None:
        return 0
    return ctypes.cast(native_library().GOMP_parallel, ctypes.c_void_p).value or 0


def team_size() -> int:
    """Returns torch's number of threads, because libgomp ends and restarts threads whenever a team's size changes."""
    return 1 if _forked else torch.get_num_threads()


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="pure_embed")


@functools.cache
def _driver(build: Callable[..., Body], key: tuple[object, ...]) -> bytes:
    return cached(f"{build.__name__}.driver", key, lambda: bitcode_of(build(*key)))


class Kernel:
    """The machine code of `build(*key)`, which is compiled on first use.

    With `rows`, `build` takes their `RowBounds` first, and the functions of `row_ops.py` for that format are linked to
    the driver that it returns.
    """

    def __init__(
        self,
        build: Callable[..., Body],
        *key: object,
        rows: RowFormat | None = None,
        grad_dtype: torch.dtype | None = None,
    ) -> None:
        self.build = build
        self.key = key if rows is None else (RowBounds.of(rows), *key)
        self.rows = rows
        self.grad_dtype = grad_dtype

    @functools.cached_property
    def compiled(self) -> machine_code.MachineCode:
        key = self.key, self.rows, self.grad_dtype
        return machine_code.MachineCode(cached(self.build.__name__, key, self._compile))

    def _compile(self) -> bytes:
        module = machine_code.new_module(_driver(self.build, self.key))
        if self.rows is not None:
            needed = [function.name for function in module.functions if function.is_declaration]
            module.link_in(machine_code.new_module(row_functions(needed, self.rows, self.grad_dtype)))
            hide_all_but_entry(module)
        machine_code.optimize(module)
        return machine_code.object_code(module)

    @functools.cached_property
    def address(self) -> int:
        return self.compiled.address(ENTRY)

    @functools.cached_property
    def serial(self) -> Launch:
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)

    def launcher(self, threads: int) -> Launch:
        """Returns a function that runs the kernel. It returns, or is interrupted, only when all the work is done."""
        if threads == 1:
            return self.serial
        parallel = _openmp()
        if parallel is None:
            return functools.partial(self._run_in_pool, threads)
        address, team = self.address, team_size()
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
