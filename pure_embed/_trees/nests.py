"""Walks the nested containers that hold tensors and states.

`map_nest` and `instances_in` enter tuples, lists, dicts and dataclasses, whether or not those are registered as
pytrees, and refuse a module. They are for what is saved or shipped. `states_in`, `tensors_in` and `map_tensors` enter
whatever torch's pytree functions do, so they are for what a step takes and returns.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.private_torch import pytree

from .._base.pytrees import PyTree, outermost
from .._dense.state import Dense
from .._tables.state import Embeddings, HoldsEmbeddings

T = TypeVar("T")

MAX_DEPTH = 100


class NestLeaf:
    """`map_nest` treats a dataclass that inherits from this as one leaf, as it does tensors and states."""


LEAVES = Tensor, Embeddings, Dense, NestLeaf


def is_record(value: object) -> bool:
    """Returns whether `value` is an instance of a dataclass, other than a state."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type | Embeddings | Dense)


def fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def new_record(cls: type, fields: dict[str, object]) -> object:
    """Makes a dataclass instance without running its `__init__`, which may compute, check or lack some fields."""
    record = cls.__new__(cls) if issubclass(cls, HoldsEmbeddings) else object.__new__(cls)
    # A file from before a field was added lacks it. A plain default is an attribute of the class already.
    factories = {field.name: field.default_factory for field in dataclasses.fields(cls)}
    defaults = {name: make() for name, make in factories.items() if name not in fields and callable(make)}
    return with_attributes(record, defaults | fields)


def attributes_of(items: tuple[object, ...]) -> dict[str, object]:
    """Returns what a subclass of a named tuple, such as `Fit`, holds beside its items."""
    return dict(getattr(items, "__dict__", {}))


def with_attributes(new: T, attributes: dict[str, object]) -> T:
    for name, value in attributes.items():
        object.__setattr__(new, name, value)
    return new


def check_depth(path: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{path[:80]}... is nested more than {MAX_DEPTH} deep. Does it contain itself?")


def instances_in(nest: object, *classes: type[T]) -> list[T]:
    """Returns the outermost instances of these classes in `nest`, in order."""
    found: list[object] = []
    map_nest(found.append, nest, leaves=(*LEAVES, *classes))
    return [node for node in found if isinstance(node, classes)]


def map_nest(function: Callable[[Any], object], nest: T, leaves: tuple[type, ...] = LEAVES) -> T:
    """Returns `nest` with `function` applied to each tensor and state in it."""
    return _mapped(function, leaves, nest, path="x", depth=0)


def _mapped(function: Callable[[Any], object], leaves: tuple[type, ...], node: object, path: str, depth: int) -> Any:
    """Maps one node of a nest.

    This is not an inner function of `map_nest`. One that called itself would be a reference cycle, which would keep
    alive any state that `function` refers to.
    """
    check_depth(path, depth)
    mapped = functools.partial(_mapped, function, leaves, depth=depth + 1)
    if isinstance(node, leaves):
        return function(node)
    if isinstance(node, torch.nn.Module):
        raise TypeError(f"{path} is a module, which is mutable. Pass dict(module.named_parameters()) in its place.")
    if is_record(node):
        return new_record(type(node), {name: mapped(x, f"{path}.{name}") for name, x in fields_of(node).items()})
    if isinstance(node, dict | list):
        result = copy.copy(node)
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            result[key] = mapped(child, f"{path}[{key!r}]")
        return result
    if isinstance(node, tuple) and not isinstance(node, torch.Size):
        children = [mapped(child, f"{path}[{i}]") for i, child in enumerate(node)]
        items = type(node)(*children) if hasattr(node, "_fields") else type(node)(children)
        attributes = {name: mapped(x, f"{path}.{name}") for name, x in attributes_of(node).items()}
        return with_attributes(items, attributes)
    return node


def states_in(tree: PyTree) -> list[Embeddings | Dense]:
    return outermost(tree, (Embeddings, Dense))


def tensors_in(tree: PyTree) -> list[Tensor]:
    """Returns the tensors of a pytree. Eager code also finds those in its unregistered dataclasses."""
    tensors = []
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        elif not is_dynamo_compiling() and _hides_attributes(leaf):
            tensors += tensors_in(vars(leaf))
    return tensors


def map_tensors(function: Callable[[Tensor], Tensor], tree: PyTree) -> PyTree:
    """Returns `tree` with `function` applied to each tensor that `tensors_in` finds in it."""

    def map_leaf(leaf: object) -> object:
        if not _hides_attributes(leaf):
            return function(leaf) if isinstance(leaf, Tensor) else leaf
        record = copy.copy(leaf)
        vars(record).update(map_tensors(function, vars(leaf)))
        return record

    return pytree.tree_map(map_leaf, tree)


def _hides_attributes(leaf: object) -> bool:
    """torch takes an unregistered dataclass for a leaf, though its attributes may be tensors."""
    return dataclasses.is_dataclass(type(leaf)) and hasattr(leaf, "__dict__")
