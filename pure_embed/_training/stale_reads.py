"""Refuses a loss that reads a stale value from a split module, as `apply` changes only its copy of the module."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor

from pure_embed_kernels.private_torch.tracer import traced_object

from .._base.derivative_ends import graph_behind
from .._base.tracing import opaque, static
from .loss_tape import KeptValue, LossTape

# The search skips these, as they cannot name a user's attribute, and `apply` would lead it into the module's `forward`.
_LIBRARIES = "torch", "numpy", "pure_embed", "pure_embed_kernels", "builtins"
_MAX_OBJECTS = 5000  # A search that finds more has strayed into data or a framework.
_MAX_ITEMS = 100  # A larger container is taken to hold data, not functions.


def names_reachable_from(functions: Iterable[object]) -> set[str]:
    """Returns the names in the code that these functions can reach.

    The search follows closures, globals, and any attribute of those whose name is in the code found so far.
    """
    objects = {id(value): value for value in functions}
    names = {"__call__"}
    while len(objects) < _MAX_OBJECTS:
        before = len(objects), len(names)
        for value in list(objects.values()):
            if isinstance(value, types.FunctionType):
                names.update(_names_in(value.__code__))
            objects.update((id(found), found) for found in _referred_to(value, names) if not _is_a_library(found))
        if before == (len(objects), len(names)):
            break
    return names


def closed_over(function: types.FunctionType) -> Iterator[object]:
    empty = types.CellType()
    return (cell.cell_contents for cell in function.__closure__ or () if cell != empty)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and "getattr" in code.co_names:
            yield constant


def _referred_to(value: object, names: set[str]) -> Iterable[object]:
    if isinstance(value, types.FunctionType):
        used_globals = [value.__globals__.get(name) for name in _names_in(value.__code__)]
        return *used_globals, *closed_over(value), *(value.__defaults__ or ())
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, dict | list | tuple):
        return () if len(value) > _MAX_ITEMS else list(value.values() if isinstance(value, dict) else value)
    return [inspect.getattr_static(value, name, None) for name in names]


def _is_a_library(value: object) -> bool:
    if isinstance(value, dict | list | tuple | types.MethodType | property | staticmethod | classmethod):
        return False
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    function_or_class = value if isinstance(value, types.FunctionType | type) else type(value)
    return str(function_or_class.__module__).partition(".")[0] in _LIBRARIES


ADVICE = (
    "apply runs on a copy of the module, so the module itself is out of date. Read it in a function that gets the "
    "copy, as in apply(state, x, method=lambda module, x: (module(x), module.{path}))."
)


class LossCode:
    """The names that a loss's code uses. Reading a Python attribute leaves no trace, so only its name shows it."""

    def __init__(self, functions: Sequence[Callable[..., object]]) -> None:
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
    """Raises if the loss has read a stale tensor, names a stale attribute, or misses a loss term of the module.

    `results` are the tensors that the loss has returned. A loss that was made inside a trace has no `code`.
    """
    protection = tape.protection
    used = {**(protection.used or {}), **{protection.key(result): None for result in results}}
    for key, stale in tape.stale.items():
        if key in used:
            raise _stale_read(f"The loss reads the {stale.what} {stale.path!r} from a split module.", str(stale.path))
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
