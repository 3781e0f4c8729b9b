"""Keeps the library's Python out of the way of torch.compile's tracer, without importing that tracer.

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

from pure_embed_kernels.private_torch.modes import is_compiling
from pure_embed_kernels.private_torch.tracer import is_tracing_a_subgraph, mark_as_constant
from pure_embed_kernels.private_torch.transforms import is_under_vmap

F = TypeVar("F", bound=Callable[..., Any])
_not_yet_allowed: list[Callable[..., Any]] = []
OPAQUE_NAMES: list[str] = []
_preparations: list[Callable[[bool], None]] = []
# This is true while the tracer works for `jit` or `scan`, and false under a user's `torch.compile`.
tracing_for_library = contextvars.ContextVar("tracing_for_library", default=False)


def static(function: F) -> F:
    """The tracer calls `function` once, and fixes its result in the graph."""
    mark_as_constant(function)
    return function


@static
def is_exporting() -> bool:
    """Returns whether this thread is exporting. torch says yes if any thread is.

    It asks from outside the tracer, because in torch 2.11 the tracer says yes under torch.compile too.
    """
    return torch.compiler.is_exporting() and is_compiling() and not tracing_for_library.get()


@static
def is_tracing_vmap() -> bool:
    """Wraps `is_under_vmap` so that traced code can call it."""
    return is_under_vmap()


@static
def is_in_a_subgraph() -> bool:
    """Wraps `is_tracing_a_subgraph` so that traced code can call it."""
    return is_tracing_a_subgraph()


def before_tracing(prepare: Callable[[bool], None]) -> Callable[[bool], None]:
    """Has `prepare` called with `tracing_for_library` whenever the tracer is about to meet an `opaque` function."""
    _preparations.append(prepare)
    return prepare


@static
def _prepare_tracer() -> None:
    for prepare in _preparations:
        prepare(tracing_for_library.get())
    while _not_yet_allowed:
        torch.compiler.allow_in_graph(_not_yet_allowed.pop())


def opaque(function: F) -> F:
    """The tracer records a call of `function`, and only the operations that it runs reach the compiler."""
    _not_yet_allowed.append(function)
    # The tracer decides how to treat a function when it first loads it. The list puts that off until it is allowed.
    hidden = [function]

    @functools.wraps(function)
    def call(*arguments: object) -> object:
        if is_dynamo_compiling():
            _prepare_tracer()
        return hidden[0](*arguments)

    _name_for_graphs(function)
    return call  # type: ignore[return-value]


def _name_for_graphs(function: Callable[..., object]) -> None:
    """Makes `function` importable under a new name, because the wrapper takes its old one.

    A graph can be cached only if each function in it can be imported.
    """
    function.__name__ = function.__qualname__ = f"{function.__name__}_in_graph"
    setattr(sys.modules[function.__module__], function.__name__, function)
    OPAQUE_NAMES.append(f"{function.__module__}.{function.__name__}")
