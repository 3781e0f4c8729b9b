"""`torch.compile`, with its sharp edges taken off."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from pure_embed_kernels.torch_private import is_plain_eager

from .._base.marks import making_leaves
from .._history.claims import Claim
from .._history.records import LOCK
from .arguments import FoundStates, prepacked
from .graphs import Graphs

P = ParamSpec("P")
R = TypeVar("R")


def jit(function: Callable[P, R], *, donate: bool = False) -> Callable[P, R]:
    """Compiles a pure function with `torch.compile(fullgraph=True)`.

    Unlike that, it copies no table on the first call or for an earlier state, does not recompile for each number of
    ids, raises the errors that eager code would, and can be used any number of times in a process.

    Args:
        function: Any function of states, tensors and pytrees of them that has no side effects.
        donate: Write no undo log. The tables of the states passed in are lost, and touching them raises an error.
    """
    if not callable(function):
        raise TypeError(f"jit takes a function, not {function!r}.")
    graphs = Graphs(function)

    @functools.wraps(function, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_plain_eager():
            return function(*args, **kwargs)
        with making_leaves():
            found = FoundStates((*args, *kwargs.values()))
            with LOCK:
                claim = Claim(found.plain_leaves(), donate)
            try:
                ready = prepacked(args, found.states)
                ready_by_name = kwargs and prepacked(kwargs, found.states)
                graph = graphs.find(ready, ready_by_name)
                if graph is not None:
                    return graph(*ready, **ready_by_name)
                return compile_and_run(graphs, ready, ready_by_name, eagerly=lambda: function(*args, **kwargs))
            finally:
                del claim  # a traceback would keep it alive

    run._donates = donate  # type: ignore[attr-defined]
    return run


def compile_and_run(
    graphs: Graphs, args: tuple[Any, ...], kwargs: dict[str, Any], eagerly: Callable[[], object]
) -> Any:
    try:
        return graphs.compile_and_run(args, kwargs)
    except torch._dynamo.exc.TorchDynamoException as error:
        failure = error
    # The compiler buries or rewords errors. As the function is pure, running it shows whether it was at fault.
    eagerly()
    raise failure
