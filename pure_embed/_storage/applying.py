"""Runs a module's own code on a state, as a pure function."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.torch_private import pytree

from .._base.errors import described
from .._base.modes import tidied_if_interrupted
from .._base.protection import unobserved
from .._tables.state import Taped
from .._training.state import TrainState
from .module_call import ModuleCall, ModuleLayout, ModuleMethod


class Apply:
    """`apply(state, *args, method=None, with_buffers=False, **kwargs)`, as `split` describes it."""

    def __init__(self, module: nn.Module, layout: ModuleLayout) -> None:
        self.module = module
        self.layout = layout
        self.dropped_safely: set[str] = set()  # attributes that a call sets, and that no later one would need
        keywords = inspect.signature(module.forward).parameters
        self.forward_has_method = "method" in keywords
        self.forward_takes_any = any(each.kind is each.VAR_KEYWORD for each in keywords.values())

    @tidied_if_interrupted
    def __call__(self, state: TrainState, /, *args: Any, with_buffers: bool = False, **kwargs: Any) -> Any:
        if not isinstance(state, TrainState):
            raise TypeError(
                f"apply takes the TrainState that split made, and then the module's inputs, not {described(state)}."
            )
        if is_dynamo_compiling() and isinstance(state.embeddings, Taped) and state.embeddings._tape.is_eager:
            return torch.compiler.disable(self)(state, *args, with_buffers=with_buffers, **kwargs)
        method = kwargs.pop("method") if "method" in kwargs and self._is_ours(kwargs["method"]) else None
        call = unobserved(ModuleCall, self.module, self.layout, state)
        output, extra = call.run(method, args, kwargs)
        if call.left_behind and not is_dynamo_compiling() and not self.dropped_safely.issuperset(call.left_behind):
            self._refuse_carried_values(call, method, args, kwargs)
        return (output, extra) if with_buffers else output

    def _refuse_carried_values(
        self, call: ModuleCall, method: ModuleMethod, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Only a later call shows whether one has left a running value. So this makes a trial of two calls."""
        assert call.tape is not None
        args, kwargs = pytree.tree_map_only(Tensor, lambda each: each.detach().clone(), (args, kwargs))
        # A forward that takes a gradient of its own cannot run outside its loss.
        with torch.no_grad(), contextlib.suppress(RuntimeError):
            unobserved(ModuleCall, self.module, self.layout, call.tape.given).try_twice(method, args, kwargs)
        self.dropped_safely.update(call.left_behind)

    def _is_ours(self, method: object) -> bool:
        """Whether `method=` says what to call, and is not an argument of `forward`."""
        if self.forward_has_method:
            return False
        if not self.forward_takes_any or callable(method):
            return True
        return isinstance(method, str) and hasattr(self.module, method.partition(".")[0])
