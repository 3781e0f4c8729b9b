"""Which values in a module's attributes a call gets copies of, and how two such values differ."""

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
_KINDS_OF_DATA = PLAIN_VALUES | CONTAINERS | FUNCTIONS | WEAK_REFERENCES
# A larger container is data, such as a vocabulary, and copying it would cost more than a step.
_MOST_ITEMS = 4096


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
        return value.size <= _MOST_ITEMS
    if type(value) in CONTAINERS:
        return len(value) <= _MOST_ITEMS
    return _is_data(value) or is_plain_object(value)


def _is_data(value: object) -> bool:
    return type(value) in _KINDS_OF_DATA or isinstance(value, Tensor | nn.Module)


def is_plain_object(value: object) -> bool:
    """Whether all of it is in its attributes. One that has a file, a lock or a way of its own to be copied is not."""
    kind: Any = type(value)
    if kind is types.SimpleNamespace:
        return True
    has_defaults = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    if not has_defaults or hasattr(kind, "__del__") or hasattr(kind, "__slots__") or not hasattr(value, "__dict__"):
        return False
    return all(map(_is_data, vars(value).values()))


def items_of(container: Any) -> Iterable[object]:
    return container.values() if type(container) in MAPPINGS else container


def entries_of(container: Any) -> Mapping[Any, object]:
    return container if type(container) in MAPPINGS else dict(enumerate(container))


def item_path(path: str, key: object) -> str:
    return f"{path}[{key!r}]" if type(key) in PLAIN_VALUES else f"{path}[...]"


def differences(path: str, old: Any, new: Any) -> list[Assignment]:
    """Looks into containers, so that a list that has been made anew with the same items has not changed."""
    kind = type(old)
    if kind in FUNCTIONS or (kind not in CONTAINERS and old is new):
        return []
    if kind is not type(new):
        return [Assignment(path, old, new)]
    if kind is np.ndarray:
        return [] if old.tobytes() == new.tobytes() else [Assignment(path, old, new)]
    if kind is set or kind not in CONTAINERS:
        return [] if (kind is set or kind in PLAIN_VALUES) and old == new else [Assignment(path, old, new)]
    before, found = entries_of(old), []
    for key, item in entries_of(new).items():
        found += differences(item_path(path, key), before.get(key, Absent), item)
    return found
