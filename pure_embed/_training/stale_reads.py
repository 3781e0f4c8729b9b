"""Refuses a loss that reads from a split module itself what a call has only in its copy of that module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pure_embed_kernels.tracer_private import traced_object

from .._base.derivatives import graph_behind
from .._base.marks import opaque, static
from .._base.reachable import names_reachable_from
from .loss_tape import KeptValue, LossTape

ADVICE = (
    "apply runs on a copy of the module, so the module itself is out of date. Read it in a function that gets the "
    "copy, as in apply(state, x, method=lambda module, x: (module(x), module.{path}))."
)


class LossCode:
    """Reading an attribute of Python leaves no trace, so all that shows it is its name in the code."""

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self.functions = functions

    @functools.cached_property
    def names(self) -> set[str]:
        return names_reachable_from(self.functions)


def _is_named(code: LossCode, path: str) -> bool:
    return path.partition("[")[0].rpartition(".")[2] in code.names


@static
def _is_named_in_a_trace(identity: int, path: str) -> bool:
    return _is_named(traced_object(identity), path)


def refuse_stale_reads(tape: LossTape, results: list[Tensor], code: LossCode | None) -> None:
    """`results` are the tensors that the loss has returned. A loss that was made inside a trace has no `code`."""
    protection = tape.protection
    used = {**(protection.used or {}), **{protection.key(result): None for result in results}}
    for key, stale in tape.stale.items():
        if key in used:
            raise _stale_read(f"The loss reads the {stale.kind} {stale.path!r} from a split module.", str(stale.path))
    if code is not None:
        _refuse_named_values(tape, code)
    terms = [kept for kept in tape.kept if _may_be_a_loss(kept)]
    if terms:
        _refuse_unused_terms([kept.path for kept in terms], [kept.value for kept in terms], results)


def _refuse_named_values(tape: LossTape, code: LossCode) -> None:
    for path, _ in tape.kept:
        if _is_named_in_a_trace(id(code), path) if tape.protection.is_traced else _is_named(code, path):
            raise _stale_read(f"The loss names {path!r}, which the module sets in forward.", path)


def _stale_read(what: str, path: str) -> ValueError:
    return ValueError(f"{what} {ADVICE.format(path=path)}")


def _may_be_a_loss(kept: KeptValue) -> bool:
    return isinstance(kept.value, Tensor) and kept.value.requires_grad and kept.value.numel() == 1


@opaque
def _refuse_unused_terms(paths: list[str], terms: list[Tensor], results: list[Tensor]) -> None:
    nodes = set(graph_behind(results))
    for path, term in zip(paths, terms, strict=True):
        if not term.is_leaf and term.grad_fn not in nodes:
            raise _stale_read(f"The module leaves a number with a gradient in {path!r}, which the loss misses.", path)
