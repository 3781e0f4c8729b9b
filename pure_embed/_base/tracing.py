"""Keeps the library's own Python out of the way of torch.compile's tracer, without importing that tracer.

Traced code hands only strings and tensors to `opaque` functions. They run as ordinary Python when the graph is built,
so compiling is quick, and a call's guards do not grow with the number of tables.
"""

from __future__ import annotations

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.private_torch.tracer import mark_as_constant
from pure_embed_kernels.private_torch.transforms import is_under_vmap

F = TypeVar("F", bound=Callable[..., Any])
_not_yet_allowed: list[Callable[..., Any]] = []
OPAQUE_NAMES: list[str] = []
_preparations: list[Callable[[bool], None]] = []
# It is true while the tracer works for `jit` or `scan`, and not for a user's own `torch.compile`.
tracing_for_library = contextvars.ContextVar("tracing_for_library", default=False)


def static(function: F) -> F:
    """The tracer calls `function` once, and fixes its result in the graph."""
    mark_as_constant(function)
    return function


@static
def is_exporting() -> bool:
    """Asked outside the tracer, which in torch 2.11 says yes under torch.compile too."""
    return torch.compiler.is_exporting()


@static
def is_tracing_vmap() -> bool:
    """`is_under_vmap`, in a form that traced code can ask."""
    return is_under_vmap()


def before_tracing(prepare: Callable[[bool], None]) -> Callable[[bool], None]:
    """Has `prepare` called with `tracing_for_library` whenever the tracer is about to meet an `opaque` function."""
    _preparations.append(prepare)
    return prepare


@static
def _meet_compiler() -> None:
    for prepare in _preparations:
        prepare(tracing_for_library.get())
    while _not_yet_allowed:
        torch.compiler.allow_in_graph(_not_yet_allowed.pop())


def opaque(function: F) -> F:
    """The tracer records a call of `function`, and only the operations that it runs reach the compiler."""
    _not_yet_allowed.append(function)
    hidden = [function]  # the tracer decides what a function is when it first loads it

    @functools.wraps(function)
    def call(*arguments: object) -> object:
        if is_dynamo_compiling():
            _meet_compiler()
        return hidden[0](*arguments)

    _name_for_graphs(function)
    return call  # type: ignore[return-value]


def _name_for_graphs(function: Callable[..., object]) -> None:
    """A graph can be cached only if each function in it can be imported, and the wrapper has taken this one's name."""
    function.__name__ = function.__qualname__ = f"{function.__name__}_in_graph"
    setattr(sys.modules[function.__module__], function.__name__, function)
    OPAQUE_NAMES.append(f"{function.__module__}.{function.__name__}")
