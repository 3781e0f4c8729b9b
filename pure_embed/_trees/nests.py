"""Walks any nest of tuples, lists, dicts and dataclasses, registered as pytrees or not."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._dense.state import Dense
from .._tables.state import Embeddings, HoldsEmbeddings

T = TypeVar("T")

MAX_DEPTH = 100


class NestLeaf:
    """A dataclass that inherits from this is handed over whole, as tensors and states are."""


LEAVES = Tensor, Embeddings, Dense, NestLeaf


def is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | Embeddings | Dense)


def fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def new_record(kind: type, fields: dict[str, object]) -> object:
    """Without running its `__init__`, which may compute, check or lack some of the fields."""
    record = kind.__new__(kind) if issubclass(kind, HoldsEmbeddings) else object.__new__(kind)
    return with_attributes(record, fields)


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


def instances_in(nest: object, *kinds: type[T]) -> list[T]:
    """Returns the outermost parts of these classes, in order."""
    found: list[object] = []
    map_nest(found.append, nest, leaves=(*LEAVES, *kinds))
    return [part for part in found if isinstance(part, kinds)]


def map_nest(function: Callable[[Any], object], nest: T, leaves: tuple[type, ...] = LEAVES) -> T:
    """Returns `nest` with `function` applied to each tensor and state in it."""
    return _mapped(function, leaves, nest, path="x", depth=0)


def _mapped(function: Callable[[Any], object], leaves: tuple[type, ...], part: object, path: str, depth: int) -> Any:
    """An inner function that called itself would be a cycle, and would hold on to any state that `function` has."""
    check_depth(path, depth)
    mapped = functools.partial(_mapped, function, leaves, depth=depth + 1)
    if isinstance(part, leaves):
        return function(part)
    if isinstance(part, torch.nn.Module):
        raise TypeError(f"{path} is a module, which is mutable. Pass dict(module.named_parameters()) in its place.")
    if is_record(part):
        return new_record(type(part), {name: mapped(x, f"{path}.{name}") for name, x in fields_of(part).items()})
    if isinstance(part, dict | list):
        result = copy.copy(part)
        for key, child in part.items() if isinstance(part, dict) else enumerate(part):
            result[key] = mapped(child, f"{path}[{key!r}]")
        return result
    if isinstance(part, tuple) and not isinstance(part, torch.Size):
        children = [mapped(child, f"{path}[{i}]") for i, child in enumerate(part)]
        others = {name: mapped(x, f"{path}.{name}") for name, x in attributes_of(part).items()}
        return with_attributes(type(part)(*children) if hasattr(part, "_fields") else type(part)(children), others)
    return part
