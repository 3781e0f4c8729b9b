"""Finds and replaces the tensors and states in a nest.

A nest is a pytree, and may also have the containers that torch takes for leaves: unregistered dataclasses, and
subclasses of dict, list and tuple.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.private_torch import pytree

from .errors import described

T = TypeVar("T")
_Children: TypeAlias = Mapping[Any, object]  # by key, index or attribute name
_LeafFunction: TypeAlias = Callable[[str, object], object]  # takes a leaf's path, and the leaf

_MAX_DEPTH = 100


class NestLeaf:
    """A walk does not enter an object that inherits from this, such as a state."""


LEAVES = Tensor, NestLeaf


def instances_in(nest: object, *classes: type[T]) -> list[T]:
    """Returns the outermost instances of these classes in `nest`, in order."""
    found: list[T] = []
    _find([nest], classes, found, depth=0)
    return found


def instances_by_path(nest: object, cls: type[T]) -> dict[str, T]:
    """Returns the states or other leaves of this class in `nest`, in order, under paths such as `x['model'].dense`."""
    found: dict[str, T] = {}

    def record(path: str, leaf: object) -> object:
        return found.setdefault(path, leaf) if isinstance(leaf, cls) else leaf

    _mapped(record, LEAVES, nest, path="x", depth=0)
    return found


def map_nest(function: Callable[[Any], object], nest: T, leaves: tuple[type, ...] = LEAVES) -> T:
    """Returns `nest` in new containers, with `function` applied to each instance of `leaves`.

    It refuses a module, or another object that holds a state, as the result would share that with `nest`.
    """

    def map_leaf(path: str, leaf: object) -> object:
        if isinstance(leaf, leaves):
            return function(leaf)
        if isinstance(leaf, torch.nn.Module):
            raise TypeError(f"{path} is a module, which is mutable. Pass dict(module.named_parameters()) in its place.")
        if any(isinstance(attribute, NestLeaf) for attribute in attributes_of(leaf).values()):
            raise TypeError(f"{path} is {described(leaf)} with a state in it. Hold that in a dict or a dataclass.")
        return leaf

    return _mapped(map_leaf, leaves, nest, path="x", depth=0)


def tensors_in(nest: object) -> list[Tensor]:
    """Returns the tensors of a nest, with those inside its states."""
    tensors = []
    for leaf in instances_in(nest, *LEAVES):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        else:
            tensors += [each for each in pytree.tree_leaves(leaf) if isinstance(each, Tensor)]
    return tensors


def map_tensors(function: Callable[[Tensor], Tensor], nest: T) -> T:
    """Returns `nest` with `function` applied to each tensor that `tensors_in` finds in it."""

    def map_leaf(_: str, leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return function(leaf)
        return pytree.tree_map_only(Tensor, function, leaf) if isinstance(leaf, NestLeaf) else leaf

    return _mapped(map_leaf, LEAVES, nest, path="x", depth=0)


# These two are not inner functions. One that called itself would be a reference cycle, and would keep states alive.
def _find(nodes: Iterable[Any], classes: tuple[type[T], ...], found: list[T], depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise _too_deep("A container")
    for node in nodes:
        cls = type(node)
        if issubclass(cls, classes):
            found.append(node)
        elif container := _container_of(cls):
            _find(container.children(node).values(), classes, found, depth + 1)


def _mapped(function: _LeafFunction, leaves: tuple[type, ...], node: object, path: str, depth: int) -> Any:
    """Applies `function` to each instance of `leaves`, and to all else that is not a container."""
    container = None if isinstance(node, leaves) else _container_of(type(node))
    if container is None:
        return function(path, node)
    check_depth(path, depth)
    children = {}
    for key, child in container.children(node).items():
        is_attribute = isinstance(key, str) and not isinstance(node, dict)
        child_path = f"{path}.{key}" if is_attribute else f"{path}[{key!r}]"
        children[key] = _mapped(function, leaves, child, child_path, depth + 1)
    return container.rebuilt(node, children)


def check_depth(path: str, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise _too_deep(f"{path[:80]}...")


def _too_deep(what: str) -> ValueError:
    return ValueError(f"{what} is nested more than {_MAX_DEPTH} deep. Does it contain itself?")


def is_plain_dataclass(cls: type) -> bool:
    """Returns whether it is a dataclass whose instances hold nothing but attributes."""
    return dataclasses.is_dataclass(cls) and not issubclass(cls, (dict, list, tuple))


def attributes_of(value: object) -> dict[str, object]:
    """Returns the attributes that have been set on `value`. Cached properties are left out, as they would go stale."""
    if is_dynamo_compiling():  # The tracer of torch 2.11 cannot list an object's attributes.
        return {}
    cls = type(value)
    return {
        name: attribute
        for name, attribute in getattr(value, "__dict__", {}).items()
        if not isinstance(getattr(cls, name, None), functools.cached_property)
    }


def fields_and_attributes(record: Any) -> dict[str, object]:
    """A field with `init=False` may never have been set."""
    names = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
    return {name: getattr(record, name) for name in names} | attributes_of(record)


def with_attributes(new: T, attributes: Mapping[str, object]) -> T:
    for name, value in attributes.items():
        object.__setattr__(new, name, value)
    return new


class _Container(NamedTuple):
    """How to take one kind of container apart, and how to make another like it with new children."""

    children: Callable[[Any], _Children]
    rebuilt: Callable[[Any, _Children], object]


def _by_index(items: list[object] | tuple[object, ...]) -> _Children:
    return dict(enumerate(items))


def _copy_with_items(old: Any, children: _Children) -> object:
    new = copy.copy(old)
    for key, child in children.items():
        new[key] = child
    if getattr(old, "__dict__", None) is old:  # This is the usual way to give a dict's items as attributes too.
        new.__dict__ = new
    return new


def _items_and_attributes(items: tuple[object, ...]) -> _Children:
    """A subclass of a named tuple, such as `Fit`, may have attributes beside its items."""
    return {**_by_index(items), **attributes_of(items)}


def _new_tuple_subclass(old: Any, children: _Children) -> object:
    items = [children[index] for index in range(len(old))]
    new = type(old)(*items) if hasattr(old, "_fields") else type(old)(items)
    return with_attributes(new, {name: children[name] for name in attributes_of(old)})


def _new_dataclass(old: object, children: _Children) -> object:
    """It does not run `__init__`, which may compute or check the fields."""
    return with_attributes(object.__new__(type(old)), children)


def _registered_children(node: object) -> _Children:
    children, _ = pytree.SUPPORTED_NODES[type(node)].flatten_fn(node)
    return _by_index(children)


def _new_registered(old: object, children: _Children) -> object:
    registration = pytree.SUPPORTED_NODES[type(old)]
    _, context = registration.flatten_fn(old)
    return registration.unflatten_fn(list(children.values()), context)


_DICT = _Container(children=dict, rebuilt=_copy_with_items)
_LIST = _Container(children=_by_index, rebuilt=_copy_with_items)
_TUPLE = _Container(children=_by_index, rebuilt=lambda _, children: tuple(children.values()))
_TUPLE_SUBCLASS = _Container(children=_items_and_attributes, rebuilt=_new_tuple_subclass)
_DATACLASS = _Container(children=fields_and_attributes, rebuilt=_new_dataclass)
_REGISTERED = _Container(children=_registered_children, rebuilt=_new_registered)
_USUAL: dict[type, _Container | None] = {
    dict: _DICT,
    OrderedDict: _DICT,
    defaultdict: _DICT,
    list: _LIST,
    tuple: _TUPLE,
    **dict.fromkeys([Tensor, torch.Size, type(None), bool, int, float, str]),
}


def _container_of(cls: type) -> _Container | None:
    """Returns None for a class whose instances are leaves."""
    if cls in _USUAL:
        return _USUAL[cls]
    if issubclass(cls, (*LEAVES, torch.nn.Module)):
        return None
    if is_plain_dataclass(cls):
        return _DATACLASS
    if cls in pytree.SUPPORTED_NODES:
        return _REGISTERED
    if issubclass(cls, dict):
        return _DICT
    if issubclass(cls, list):
        return _LIST
    return _TUPLE_SUBCLASS if issubclass(cls, tuple) else None
