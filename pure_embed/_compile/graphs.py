"""A function's compiled graphs, and the shortest way into one."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

# Each kind of batch and state is a graph. torch stops at 8, which one sweep or evaluation can pass.
_RECOMPILE_LIMIT = 128
_OWN_MODULES = ("G['__import_pure_embed_dot__", "G['__import_pure_embed_kernels_dot_")  # the private ones
_numbers = itertools.count()


class Graphs:
    """`torch.compile(function, fullgraph=True)`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.entry = function, _with_own_code(function)
        # The guards have checked the sizes.
        options: Any = {"size_asserts": False, "guard_filter_fn": _outside_this_library}
        self.compiled = torch.compile(self.entry, fullgraph=True, options=options)
        self.frames: Any = torch._dynamo.eval_frame

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a graph whose guards pass, without the set-up for compiling that torch makes on every call."""
        entry = self.entry
        if self.frames._stance.stance == "default":
            variables = {"args": args, "kwargs": kwargs, "function": self.function}
            for graph in self.frames._debug_get_cache_entry_list(entry.__code__):
                code = graph.code  # None once an object that the guards name has died
                if code is not None and graph.guard_manager.root.check(variables):
                    return types.FunctionType(code, entry.__globals__, None, None, entry.__closure__)(*args, **kwargs)
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT, record_runtime_overhead=False):
            return self.compiled(*args, **kwargs)


def _outside_this_library(guards: Sequence[Any]) -> list[bool]:
    """Half of a small step's guards would check that our own functions have not been replaced."""
    return [not guard.name.startswith(_OWN_MODULES) for guard in guards]


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch keeps graphs, counts recompiles and learns which sizes vary by code object, which closures share."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    name = f"jit_{next(_numbers)}"
    return types.FunctionType(entry.__code__.replace(co_name=name), entry.__globals__, name, None, entry.__closure__)
