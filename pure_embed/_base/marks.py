"""Keeps the library's own Python out of the way of torch.compile's tracer, without importing that tracer.

Traced code hands only strings and tensors to `opaque` functions. They run as ordinary Python when the graph is built,
so compiling is quick, and a call's guards do not grow with the number of tables.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

F = TypeVar("F", bound=Callable[..., Any])
_not_yet_allowed: list[Callable[..., Any]] = []
_preparations: list[Callable[[], None]] = []


def static(function: F) -> F:
    """The tracer calls `function` once, and fixes its result in the graph.

    This is `torch.compiler.assume_constant_result`, which would import the compiler.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@static
def is_exporting() -> bool:
    """Asked outside the tracer, which in torch 2.11 says yes under torch.compile too."""
    return torch.compiler.is_exporting()


def before_tracing(prepare: Callable[[], None]) -> Callable[[], None]:
    """Has `prepare` called whenever the tracer is about to meet an `opaque` function."""
    _preparations.append(prepare)
    return prepare


@static
def _meet_compiler() -> None:
    for prepare in _preparations:
        prepare()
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

    return call  # type: ignore[return-value]


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def making_leaves() -> contextlib.AbstractContextManager[None]:
    """Leaves are never inference tensors, which would break a later backward pass and cause recompiles."""
    return _outside_inference_mode() if torch.is_inference_mode_enabled() else _NOTHING


_NOTHING = contextlib.nullcontext()
