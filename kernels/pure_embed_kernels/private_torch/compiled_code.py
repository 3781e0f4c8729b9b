"""torch.compile's settings, its guards, and the cache in which it keeps each function's graphs."""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from .guard_interrupts import raise_dropped_interrupt
from .tracer import mend_guard_of_array

# Each kind of batch and state is a graph. torch stops at 8, which one sweep or evaluation can pass.
_RECOMPILE_LIMIT = 128
# How guards name this library's private modules. So a private folder must start with an underscore.
_LIBRARY_MODULES = ("G['__import_pure_embed_dot__", "G['__import_pure_embed_kernels_dot_")
_TORCH_MODULES = ("G['__import_torch_dot_", "__import__('torch')")
_graphs_of_code: Any = getattr(torch._C._dynamo.eval_frame, "_debug_get_cache_entry_list", None)


def code_whose_guards_pass(code: types.CodeType, variables: Mapping[str, object]) -> types.CodeType | None:
    """Returns the code that torch.compile would run in place of `code`, if it has made one for these variables."""
    if torch._dynamo.eval_frame._stance.stance != "default":
        return None
    for cached in _graphs_of_code(code):
        compiled = cached.code  # None once an object that the guards name has died
        if compiled is not None and cached.guard_manager.root.check(variables):
            return compiled
        raise_dropped_interrupt()
    return None


def is_from_the_tracer(error: Exception) -> bool:
    """Whether compiling has raised it, and not a run. The tracer passes its failed assertions on, but marks them."""
    errors = torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit
    return isinstance(error, errors) or (isinstance(error, AssertionError) and hasattr(error, "compile_id"))


def tracer_settings() -> AbstractContextManager[object]:
    return torch._dynamo.config.patch(_known_settings())


@functools.cache
def _known_settings() -> dict[str, object]:
    wanted = {
        "recompile_limit": _RECOMPILE_LIMIT,
        "record_runtime_overhead": False,
        "run_gc_after_compile": False,  # which would age what becomes garbage a moment later
        "skip_nnmodule_hook_guards": False,
        "use_numpy_random_stream": True,
    }
    return {name: value for name, value in wanted.items() if hasattr(torch._dynamo.config, name)}


def worth_checking(guards: Sequence[object]) -> list[bool]:
    """Says which guards to keep. Those that cannot fail are left out, and would be most of those of a small step."""
    for guard in guards:
        mend_guard_of_array(guard)
    needs_autograd = any(
        isinstance(value := getattr(guard, "value", None), torch.Tensor) and value.requires_grad for guard in guards
    )

    def is_needless(name: str, guard_type: str) -> bool:
        if name.startswith(_LIBRARY_MODULES):  # it checks that our functions have not been replaced
            return True
        if guard_type == "DUPLICATE_INPUT":  # in torch's modules, it checks that two globals are one object
            return any(module in name for module in _TORCH_MODULES)
        if guard_type == "AUTOGRAD_SAVED_TENSORS_HOOKS":
            return not needs_autograd
        return guard_type == "FUNCTORCH_STACK_MATCH"  # a graph is entered only outside every transform

    return [not is_needless(getattr(guard, "name", ""), getattr(guard, "guard_type", "")) for guard in guards]
