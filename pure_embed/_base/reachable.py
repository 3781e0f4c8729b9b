"""Finds the names of attributes in all the code that some functions can lead to."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterable, Iterator

# These cannot know a user's attribute by name. Following `apply` would also lead into the module's own `forward`.
_LIBRARIES = "torch", "numpy", "pure_embed", "pure_embed_kernels", "builtins"
_MOST_OBJECTS = 5000  # a loss that leads to more has reached some data or a framework
_MOST_ITEMS = 100  # of a container that may hold functions


def names_reachable_from(functions: Iterable[object]) -> set[str]:
    """Follows closures, globals, and any attribute of those whose name is in the code that has been found so far."""
    objects = {id(each): each for each in functions}
    names = {"__call__"}
    while len(objects) < _MOST_OBJECTS:
        before = len(objects), len(names)
        for each in list(objects.values()):
            if isinstance(each, types.FunctionType):
                names.update(_names_in(each.__code__))
            objects.update((id(found), found) for found in _referred_to(each, names) if not _is_a_library(found))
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
        own_globals = [value.__globals__.get(name) for name in _names_in(value.__code__)]
        return *own_globals, *closed_over(value), *(value.__defaults__ or ())
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, dict | list | tuple):
        return () if len(value) > _MOST_ITEMS else list(value.values() if isinstance(value, dict) else value)
    return [inspect.getattr_static(value, name, None) for name in names]


def _is_a_library(value: object) -> bool:
    if isinstance(value, dict | list | tuple | types.MethodType | property | staticmethod | classmethod):
        return False
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    home = value if isinstance(value, types.FunctionType | type) else type(value)
    return str(home.__module__).partition(".")[0] in _LIBRARIES
