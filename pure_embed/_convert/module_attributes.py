"""Decides which values in a module's attributes a call gets copies of, and finds how two such values differ."""

from __future__ import annotations

import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from pure_embed_kernels.private_torch.modules import MODULE_ATTRIBUTES

PLAIN_VALUES = frozenset((type(None), bool, int, float, complex, str, bytes))
MAPPINGS = frozenset((dict, OrderedDict, defaultdict))
CONTAINERS = frozenset((*MAPPINGS, list, tuple, set, deque))
FUNCTIONS = frozenset((types.FunctionType, types.MethodType, functools.partial))
WEAK_REFERENCES = frozenset((weakref.ref, *weakref.ProxyTypes))
_DATA_TYPES = PLAIN_VALUES | CONTAINERS | FUNCTIONS | WEAK_REFERENCES
# A larger container is data, such as a vocabulary, and copying it would cost more than a step.
_MAX_COPIED_ITEMS = 4096


class Absent:
    """The old value of an attribute or an item that a call has added."""


class Assignment(NamedTuple):
    path: str
    old: object
    new: object


def names_to_copy(module: nn.Module) -> list[str]:
    attributes = vars(module)
    names = {name for name in attributes.keys() - MODULE_ATTRIBUTES if type(attributes[name]) not in PLAIN_VALUES}
    return [name for name, value in attributes.items() if name in names and is_copied(value)] if names else []


def is_copied(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.size <= _MAX_COPIED_ITEMS
    if type(value) in CONTAINERS:
        return len(value) <= _MAX_COPIED_ITEMS
    return _is_data(value) or is_plain_object(value)


def _is_data(value: object) -> bool:
    return type(value) in _DATA_TYPES or isinstance(value, Tensor | nn.Module)


def is_plain_object(value: object) -> bool:
    """Whether copying its attributes copies it. That is false if it has a file, a lock or a custom `__reduce__`."""
    cls = type(value)
    if cls is types.SimpleNamespace:
        return True
    has_defaults = cls.__new__ is object.__new__ and cls.__reduce__ is object.__reduce__
    if not has_defaults or hasattr(cls, "__del__") or hasattr(cls, "__slots__") or not hasattr(value, "__dict__"):
        return False
    return all(map(_is_data, vars(value).values()))


def items_of(container: Any) -> Iterable[object]:
    return container.values() if type(container) in MAPPINGS else container


def entries_of(container: Any) -> Mapping[object, object]:
    return container if type(container) in MAPPINGS else dict(enumerate(container))


def item_path(path: str, key: object) -> str:
    return f"{path}[{key!r}]" if type(key) in PLAIN_VALUES else f"{path}[...]"


def differences(path: str, old: Any, new: Any) -> list[Assignment]:
    """Compares containers item by item, so a list that was rebuilt with the same items counts as unchanged."""
    old_type = type(old)
    if old_type in FUNCTIONS or (old_type not in CONTAINERS and old is new):
        return []
    if old_type is not type(new):
        return [Assignment(path, old, new)]
    if old_type is np.ndarray:
        return [] if old.tobytes() == new.tobytes() else [Assignment(path, old, new)]
    if old_type is set or old_type not in CONTAINERS:
        is_equal = (old_type is set or old_type in PLAIN_VALUES) and old == new
        return [] if is_equal else [Assignment(path, old, new)]
    before = entries_of(old)
    found = []
    for key, item in entries_of(new).items():
        found += differences(item_path(path, key), before.get(key, Absent), item)
    return found
