"""`torch.compile`, with its sharp edges taken off."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from pure_embed_kernels.call.keying import TableFull
from pure_embed_kernels.torch_private import is_plain_eager

from .._base.modes import making_leaves, tidied_if_interrupted
from .._history.claims import Claim
from .._tables.growth import with_room_for
from .arguments import FoundStates
from .compiled import Compiled

P = ParamSpec("P")
R = TypeVar("R")


def jit(function: Callable[P, R], *, donate: bool = False) -> Callable[P, R]:
    """Compiles a pure function with `torch.compile(fullgraph=True)`.

    Unlike that, it copies no table on the first call or for an earlier state, does not recompile for each number of
    ids, lets keyed tables grow, raises the errors that eager code would, and can be used any number of times in a
    process.

    Args:
        function: Any function of states, tensors and pytrees of them that has no side effects.
        donate: Write no undo log. The tables of the states passed in are lost, and touching them raises an error.

    Returns:
        A function with the same arguments. Its first call compiles, which takes from seconds to a minute.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.jit(pe.lookup)(emb, {"f": torch.tensor([1, 2])})["f"].shape
        torch.Size([2, 4])
    """
    if not callable(function):
        raise TypeError(f"jit takes a function, not {function!r}.")
    compiled = Compiled(function)

    @tidied_if_interrupted
    @making_leaves
    def run_compiled(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = FoundStates((*args, *kwargs.values()))
        if found.changeable_rules and found.has_stale_rule():
            return function(*args, **kwargs)
        claim = Claim(donate)
        try:
            found.claim(claim)
            return compiled.run(compiled.ready(args, kwargs, found.states), args, kwargs)
        except TableFull as full:
            if donate and claim.updates:  # an earlier update of this call has written over its state
                raise
            roomier = with_room_for(full, (args, kwargs))
        finally:
            claim.release()
        return run_compiled(*roomier)

    @functools.wraps(function, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_plain_eager():
            return function(*args, **kwargs)
        return run_compiled(args, kwargs)

    run._donates = donate  # type: ignore[attr-defined]
    return run
