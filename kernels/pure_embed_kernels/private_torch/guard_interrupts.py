"""Keeps Ctrl-C from being lost in torch's guards.

Some guards are Python functions, such as those on sizes. torch takes any exception in one for a failed guard, and
drops it. So they are wrapped while a graph is compiled, and whoever checks guards then raises what was dropped.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

_AFTER_YIELD_FROM = 2  # the argument of `RESUME` with which Python does not look for signals
_dropped: dict[int, BaseException] = {}  # by thread


def _evaluate(guard: Callable[[object], object], value: object) -> object:
    try:
        return guard(value)
    except (KeyboardInterrupt, SystemExit) as error:
        _dropped[threading.get_ident()] = error
        raise


def _postpone_signals(function: Callable[..., object]) -> None:
    """Stops Python from handling a waiting signal in the function's first instruction, which no `try` can cover."""
    code = bytearray(function.__code__.co_code)
    assert code[0] == dis.opmap["RESUME"]
    code[1] = _AFTER_YIELD_FROM
    function.__code__ = function.__code__.replace(co_code=bytes(code))


_postpone_signals(_evaluate)


def raise_dropped_interrupt() -> None:
    if _dropped and threading.get_ident() in _dropped:
        raise _dropped.pop(threading.get_ident())


def _wrapping(method: Callable[..., object]) -> Callable[..., object]:
    def add(manager: object, python_lambda: Callable[[object], object], *args: object, **kwargs: object) -> object:
        return method(manager, functools.partial(_evaluate, python_lambda), *args, **kwargs)

    return add


@contextlib.contextmanager
def wrapping_python_guards() -> Iterator[None]:
    from unittest import mock

    guards: Any = torch._C._dynamo.guards
    methods = [
        (guards.GuardManager, "add_lambda_guard"),
        (guards.GuardManager, "lambda_manager"),
        (guards.RootGuardManager, "add_epilogue_lambda_guard"),
    ]
    with contextlib.ExitStack() as patches:
        for owner, name in methods:
            patches.enter_context(mock.patch.object(owner, name, _wrapping(getattr(owner, name))))
        yield
    raise_dropped_interrupt()
