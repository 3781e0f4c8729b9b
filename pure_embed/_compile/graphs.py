"""A function's compiled graphs, and the shortest way into one."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from .startup import cacheable_functions, collecting_only_new_objects, import_compiler

Graph: TypeAlias = Callable[..., Any]  # takes the function's arguments, and checks no guard

# Each kind of batch and state is a graph. torch stops at 8, which one sweep or evaluation can pass.
_RECOMPILE_LIMIT = 128
# How guards name this library's private modules. So a private folder must start with an underscore.
_OWN_MODULES = ("G['__import_pure_embed_dot__", "G['__import_pure_embed_kernels_dot_")
_numbers = itertools.count()


class Graphs:
    """`torch.compile(function, fullgraph=True)`, without the set-up for compiling that torch makes on every call."""

    def __init__(self, function: Callable[..., Any], backend: Any = "inductor") -> None:
        self.function = function
        self.backend = backend
        self.entry = _with_own_code(function)

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        options = _options() if self.backend == "inductor" else None
        return torch.compile(self.entry, fullgraph=True, backend=self.backend, options=options)

    def compile_and_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch's own way in, which compiles if no graph fits."""
        if "compiled" in vars(self):
            return self._run(args, kwargs)
        import_compiler()
        return collecting_only_new_objects(lambda: self._run(args, kwargs))

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compiled = self.compiled
        with torch._dynamo.config.patch(_tracer_settings()):
            return compiled(*args, **kwargs)

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph | None:
        """A graph whose guards pass, if there is one and this torch lets it be entered directly."""
        if "compiled" not in vars(self) or not can_enter_directly():
            return None
        return self._find(args, kwargs)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph | None:
        frames: Any = torch._dynamo.eval_frame
        if frames._stance.stance != "default":
            return None
        variables = {"args": args, "kwargs": kwargs, "function": self.function}
        for cached in frames._debug_get_cache_entry_list(self.entry.__code__):
            code = cached.code  # None once an object that the guards name has died
            if code is not None and cached.guard_manager.root.check(variables):
                return types.FunctionType(code, self.entry.__globals__, None, None, self.entry.__closure__)
        return None


@functools.cache
def can_enter_directly() -> bool:
    """Tries `Graphs._find`, which uses the insides of torch's compiler, on a function whose answers are known."""
    try:
        with torch.compiler.set_stance("default"):
            probe = Graphs(_probed, backend=lambda graph, _: graph.forward)
            one = torch.ones(1, device="cpu")
            probe.compile_and_run((one,), {"sign": "+"})
            graph = probe._find((one,), {"sign": "+"})
            if graph is None or probe._find((one,), {"sign": "-"}) or probe._find((one.double(),), {"sign": "+"}):
                return False
            return graph(one, sign="+") == (2, True)
    except Exception:  # any failure means that those insides have changed
        return False


def _probed(x: torch.Tensor, sign: str) -> tuple[torch.Tensor, bool]:
    return x + 1 if sign == "+" else x - 1, torch.compiler.is_compiling()


@functools.cache
def _tracer_settings() -> dict[str, object]:
    wanted = {"recompile_limit": _RECOMPILE_LIMIT, "record_runtime_overhead": False}
    return {name: value for name, value in wanted.items() if hasattr(torch._dynamo.config, name)}


def _options() -> dict[str, Any]:
    from torch._inductor import config, list_options

    wanted = {
        # The guards have checked the sizes, and our operators keep the alignment that their fakes promise.
        "size_asserts": False,
        "alignment_asserts": False,
        "unsafe_marked_cacheable_functions": config.unsafe_marked_cacheable_functions | cacheable_functions(),
    }
    known = {name: value for name, value in wanted.items() if name in list_options()}
    return {**known, "guard_filter_fn": _outside_this_library}


def _outside_this_library(guards: Sequence[Any]) -> list[bool]:
    """Half of a small step's guards would check that our own functions have not been replaced."""
    return [not getattr(guard, "name", "").startswith(_OWN_MODULES) for guard in guards]


def _with_own_code(function: Callable[..., Any]) -> types.FunctionType:
    """torch keeps graphs, counts recompiles and learns which sizes vary by code object, which closures share."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    name = f"jit_{next(_numbers)}"
    return types.FunctionType(entry.__code__.replace(co_name=name), entry.__globals__, name, None, entry.__closure__)
