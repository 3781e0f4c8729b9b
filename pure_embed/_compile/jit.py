"""`jit`: `torch.compile` for functions of states, with their history, their growth and eager code's errors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels import gpu_errors
from pure_embed_kernels.call.key_index import TableFull
from pure_embed_kernels.private_torch.modes import function_mode_depth
from pure_embed_kernels.private_torch.transforms import is_plain_eager

from .._base.errors import tidy_traceback
from .._base.locking import holders
from .._base.torch_modes import restore_modes, without_gradients
from .._history.running_calls import RunningCall, donations, running
from .._purity.protection import is_protecting
from .._tables.growth import grown_for
from .arguments import FoundStates, compile_and_run, with_tensor_ids
from .backends import Backend, compiler_named
from .eager_fallback import NotCompiled
from .graph_cache import Graphs

P = ParamSpec("P")
R = TypeVar("R")


def jit(function: Callable[P, R], *, donate: bool = False, backend: Backend = "auto") -> Callable[P, R]:
    """Compiles a pure function with `torch.compile(fullgraph=True)`.

    Unlike that, it copies no table on the first call or for an earlier state, does not recompile for each number of
    ids, lets keyed tables grow, raises the errors that eager code would, and can be used any number of times in a
    process. A function that cannot be compiled runs eagerly, after one `PerformanceWarning`.

    Args:
        function: Any function of states, tensors and pytrees of them that has no side effects.
        donate: Write no undo log. The tables of the states passed in are lost, and touching them raises an error.
        backend: "auto" is the library's compiler on the CPU, and Inductor on a GPU. "inductor" is that on both.

    Returns:
        A function with the same arguments. Its first call compiles, which takes seconds.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.jit(pe.lookup)(emb, {"f": torch.tensor([1, 2])})["f"].shape
        torch.Size([2, 4])
    """
    if not callable(function):
        raise TypeError(f"jit takes a function, not {function!r}.")
    graphs = Graphs(function, compiler_named(backend))
    # It stays true until the function is given a state with a row rule that must be traced again for each call.
    trusts_guards = True

    def run_checked(call: JitCall) -> Any:
        """Handles any call that no graph takes as it is: it prepares the arguments, and finds or compiles a graph."""
        nonlocal trusts_guards
        found = FoundStates((call.args, call.kwargs))
        if found.changeable_rules():
            trusts_guards = False
        if found.has_stale_rule():
            return function(*call.args, **call.kwargs)
        found.make_plain(call)
        args, kwargs = with_tensor_ids((call.args, call.kwargs), found.states)
        graph = graphs.find(args, kwargs)
        return compile_and_run(graphs, args, kwargs, found.states) if graph is None else graph(*args, **kwargs)

    @functools.wraps(function, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not is_plain_eager() or is_protecting():
            return function(*args, **kwargs)
        if torch.is_inference_mode_enabled():
            return without_gradients(run)(*args, **kwargs)
        call = DonatingCall(args, kwargs) if donate else JitCall(args, kwargs)
        modes = torch.is_grad_enabled(), function_mode_depth()
        try:
            running[call] = None
            # Another thread that holds a lock may be about to take one of the leaves.
            graph = graphs.find(args, kwargs) if trusts_guards and not holders else None
            result = run_checked(call) if graph is None else graph(*args, **kwargs)
            del running[call]
            return result
        except NotCompiled as failure:
            running.pop(call, None)
            retry = graphs.fallback.eager(function, failure)
        except BaseException as error:  # not `finally`, as this must also run if Ctrl-C comes on the line above
            running.pop(call, None)
            if isinstance(error, KeyboardInterrupt):
                restore_modes(error, *modes)
            tidy_traceback(error)
            # A donating call that has made an update has written over its state.
            if not isinstance(error, TableFull) or (donate and call.updates):
                raise
            args, kwargs = grown_for(error, (args, kwargs))
            retry = run
        return retry(*args, **kwargs)

    if not donate:
        return run

    @functools.wraps(function, updated=())
    def run_donating(*args: Any, **kwargs: Any) -> Any:
        """A GPU's report of an earlier fault must come before this call writes over its state."""
        if is_dynamo_compiling() or get_ident() in gpu_errors.postponing:
            return run(*args, **kwargs)
        gpu_errors.raise_reported(wait=False)
        try:
            gpu_errors.postponing.add(get_ident())
            return run(*args, **kwargs)
        finally:
            gpu_errors.postponing.discard(get_ident())

    run_donating._donates = True  # type: ignore[attr-defined]
    return run_donating


class JitCall(RunningCall):
    """A running call of a compiled function, whose buffers no other thread may take."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.thread = self.recording_thread = get_ident()
        self.args = args
        self.kwargs = kwargs

    def leaves(self) -> set[int]:
        return FoundStates((self.args, self.kwargs)).leaves()


class DonatingCall(JitCall):
    donates = True

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(args, kwargs)
        self.recording_thread = None
        donations[self.thread] += 1
