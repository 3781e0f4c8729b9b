"""Changes torch's modes for the length of a call, in ways that no Ctrl-C can leave half undone."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.private_torch.modes import (
    function_mode_depth,
    leave_function_modes,
    outside_inference_mode,
    turn_grad_mode_off,
)

from .errors import release_frames, tidy_traceback

P = ParamSpec("P")
R = TypeVar("R")


def without_gradients(function: Callable[P, R]) -> Callable[P, R]:
    """Runs `function` outside inference mode, and with grad mode off."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with outside_inference_mode():
            turn_grad_mode_off()
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                release_frames(error)
                raise

    return call


def never_in_inference_mode(function: Callable[P, R]) -> Callable[P, R]:
    """Runs `function` outside inference mode, because it makes the leaves of a state.

    An inference tensor in a state would break a later backward pass and cause recompiles.
    """
    outside_inference = without_gradients(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not is_dynamo_compiling() and torch.is_inference_mode_enabled():
            return outside_inference(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def cleans_up_after_errors(function: Callable[P, R]) -> Callable[P, R]:
    """Restores torch's modes if Ctrl-C interrupts `function`, and shortens the traceback of any other error.

    It is for a function that runs torch's context managers, as `torch.func.grad` and compiled graphs do. Ctrl-C can
    leave one of those suspended for as long as the traceback lives, which in a notebook is long.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        was_grad_enabled = torch.is_grad_enabled()
        depth = function_mode_depth()
        try:
            return function(*args, **kwargs)
        except KeyboardInterrupt as interrupt:
            restore_modes(interrupt, was_grad_enabled, depth)
            raise
        except Exception as error:
            tidy_traceback(error)
            raise

    return call


def restore_modes(interrupt: KeyboardInterrupt, was_grad_enabled: bool, depth: int) -> None:
    """Ends the context managers that Ctrl-C left suspended, and puts back grad mode and the stack of modes."""
    traceback.clear_frames(interrupt.__traceback__)
    torch.set_grad_enabled(was_grad_enabled)
    leave_function_modes(depth)
