"""torch's modes of functions, of dispatch and of gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

import torch
import torch._guards
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

P = ParamSpec("P")
R = TypeVar("R")
_Key: Any = torch._C.DispatchKey
_KEYS_OF_MODES = (
    *(_Key.Python, _Key.PythonTLSSnapshot, _Key.PreDispatch),
    *(_Key.FuncTorchDynamicLayerFrontMode, _Key.FuncTorchDynamicLayerBackMode),
)
dispatch_mode_depth = torch._C._len_torch_dispatch_stack
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def is_inside_compiler() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def is_compiling() -> bool:
    """Returns whether this thread is compiling or exporting. torch's function of this name says so if any thread is."""
    return is_dynamo_compiling() or (torch.compiler.is_compiling() and (is_inside_compiler() or is_in_fake_mode()))


def is_in_fake_mode() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


function_mode_depth = torch._C._len_torch_function_stack


def is_in_function_mode(mode_type: type) -> bool:
    return any(isinstance(torch._C._get_function_stack_at(depth), mode_type) for depth in range(function_mode_depth()))


def leave_function_modes(depth: int) -> None:
    while function_mode_depth() > depth:
        torch._C._pop_torch_function_stack()


def without_function_modes(function: Callable[..., R], arguments: Sequence[object]) -> R:
    if dispatch_mode_depth():  # a tracer is running, and needs its function modes
        return function(*arguments)
    return _hidden_from_function_modes(function, arguments)


def turn_grad_mode_off() -> None:
    """For use in `outside_inference_mode`, which undoes it.

    `torch.export` would record a call of the public function, but not that undoing.
    """
    _hidden_from_function_modes(torch._C._set_grad_enabled, (False,))


def _hidden_from_function_modes(function: Callable[..., R], arguments: Sequence[object]) -> R:
    disabling = torch._C.DisableTorchFunction()
    try:
        disabling.__enter__()
        result = function(*arguments)
        disabling.__exit__(None, None, None)
        return result
    except BaseException:  # not `with`, as this must also run if Ctrl-C comes on the line above
        disabling.__exit__(None, None, None)
        raise


def has_dispatch_mode() -> bool:
    return dispatch_mode_depth() > 0


def outside_inference_mode() -> AbstractContextManager[None]:
    """Turns grad mode on, too. Leaving it restores grad mode and the dispatcher's keys, whatever was done inside.

    It is written in C++, and is left as soon as nothing refers to it. So no Ctrl-C can keep it in force.
    """
    return torch._C._InferenceMode(False)


def in_plain_torch(function: Callable[P, R]) -> Callable[P, R]:
    """Has `function` run operations for real and make ordinary tensors, whatever transform or tracer is active."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with outside_inference_mode():
            turn_grad_mode_off()
            for key in _KEYS_OF_MODES:
                torch._C._dispatch_tls_set_dispatch_key_excluded(key, True)
            # Inside `__torch_dispatch__` this is off, and then a view would not share its base's count of writes.
            torch._C._dispatch_tls_set_dispatch_key_excluded(_Key.ADInplaceOrView, False)
            return function(*args, **kwargs)

    return call
