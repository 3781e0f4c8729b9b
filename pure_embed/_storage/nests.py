"""Walks any nest of tuples, lists, dicts and dataclasses, registered as pytrees or not."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._dense.state import Dense
from .._tables.state import Embeddings
from .._training.state import TrainState
from .delta import StateChange

T = TypeVar("T")

MAX_DEPTH = 100


def is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | Embeddings | Dense)


def fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def new_record(kind: type, fields: dict[str, Any]) -> Any:
    """Without running its `__init__`, which may compute, check or lack some of the fields."""
    record: Any = kind.__new__(kind) if issubclass(kind, TrainState) else object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def check_depth(path: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{path[:80]}... is nested more than {MAX_DEPTH} deep. Does it contain itself?")


def states_in(nest: Any, kind: type[T]) -> list[T]:
    found: list[Any] = []
    map_nest(found.append, nest)
    return [part for part in found if isinstance(part, kind)]


def map_nest(function: Callable[[Any], Any], nest: Any, path: str = "x", depth: int = 0) -> Any:
    """`nest` with `function` applied to each tensor and state in it."""
    check_depth(path, depth)
    if isinstance(nest, Tensor | Embeddings | Dense | StateChange):
        return function(nest)
    if isinstance(nest, torch.nn.Module):
        raise TypeError(f"{path} is a module, which is mutable. Pass dict(module.named_parameters()) in its place.")
    if is_record(nest):
        fields = {name: map_nest(function, x, f"{path}.{name}", depth + 1) for name, x in fields_of(nest).items()}
        return new_record(type(nest), fields)
    if isinstance(nest, dict | list):
        result = copy.copy(nest)
        for key, child in nest.items() if isinstance(nest, dict) else enumerate(nest):
            result[key] = map_nest(function, child, f"{path}[{key!r}]", depth + 1)
        return result
    if isinstance(nest, tuple) and not isinstance(nest, torch.Size):
        children = [map_nest(function, child, f"{path}[{i}]", depth + 1) for i, child in enumerate(nest)]
        return type(nest)(*children) if hasattr(nest, "_fields") else type(nest)(children)
    return nest
