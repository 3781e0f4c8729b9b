"""A shallow copy of a module for one call to run on, and what that call has changed in the copy."""

from __future__ import annotations

import functools
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.torch_private import HOOK_TABLES, MODULE_ATTRIBUTES, uncompiled

from .._base.marks import static

Replace: TypeAlias = Callable[[Tensor, str], Tensor]  # takes a tensor of the module and its path

PLAIN_VALUES = frozenset((type(None), bool, int, float, complex, str, bytes))
_MAPPINGS = frozenset((dict, OrderedDict, defaultdict))
_CONTAINERS = frozenset((*_MAPPINGS, list, tuple, set, deque))
_FUNCTIONS = frozenset((types.FunctionType, types.MethodType, functools.partial))
# A larger container is data, such as a vocabulary, and copying it would cost more than a step.
_MOST_ITEMS = 4096


class Absent:
    """The old value of an attribute that a call has added."""


class Change(NamedTuple):
    path: str
    old: object
    new: object


class _Copied(NamedTuple):
    """A dict, a sequence or an object's attributes, beside what it held when the call began."""

    path: str
    container: Any
    before: Any


class _Twin(NamedTuple):
    prefix: str  # of the names in it
    module: nn.Module
    copy: nn.Module
    given: dict[str, object]  # the copy's parameters and buffers, and those attributes that could be changed
    names: set[str]  # of all that it was given


class _BoundMethod:
    """The tracer cannot make a real one."""

    def __init__(self, function: Callable[..., object], owner: object) -> None:
        self.__func__ = function
        self.__self__ = owner

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.__func__(self.__self__, *args, **kwargs)


def submodules(module: nn.Module) -> dict[str, nn.Module]:
    """Returns each once, by the prefix of the names in it. A scripted one cannot be copied, and is left out."""
    found: dict[int, tuple[str, nn.Module]] = {}
    _add_submodules("", module, found)
    return dict(found.values())


def _add_submodules(prefix: str, module: nn.Module, found: dict[int, tuple[str, nn.Module]]) -> None:
    found[id(module)] = prefix, module
    for name, child in module._modules.items():
        if child is not None and id(child) not in found and not isinstance(child, torch.jit.ScriptModule):
            _add_submodules(f"{prefix}{name}.", child, found)


class Skeleton:
    """Has a copy of each submodule, and of each container and function in one, which refer only to each other."""

    def __init__(self, modules: Mapping[str, nn.Module], replace: Replace) -> None:
        """`modules` is what `submodules` gives."""
        self.replace = replace
        self.is_traced = is_dynamo_compiling()
        self.copies: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules.values()}
        self.modules: list[_Twin] = []
        self.containers: list[_Copied] = []
        self.may_have_cycles = False
        self.has_unbound_functions = False
        for prefix, module in modules.items():
            self._fill(prefix, module, self.copies[id(module)])
        self.root = self.copies[id(modules[""])]
        del self.replace  # whose owner may hold this, and a cycle would keep the views of the tables
        self.as_they_were = [
            (prefix, module, list(module.__dict__), {name: _held(getattr(module, name)) for name in copied})
            for prefix, module, _, copied, _ in (self.modules if self.has_unbound_functions else ())
        ]

    def _fill(self, prefix: str, module: nn.Module, twin: nn.Module) -> None:
        attributes = dict(module.__dict__)
        names = _names_to_copy(module, self.is_traced)
        copied = {name: self.copy_of(attributes[name], prefix + name) for name in names}
        attributes.update(copied)
        attributes["_modules"] = {name: self.copies.get(id(child), child) for name, child in module._modules.items()}
        for table in ("_parameters", "_buffers"):
            attributes[table] = {name: self.copy_of(each, prefix + name) for name, each in attributes[table].items()}
            copied.update(attributes[table])
        attributes["_non_persistent_buffers_set"] = set()
        for table in HOOK_TABLES:
            hooks = attributes[table]
            attributes[table] = self._hooks(hooks) if hooks else OrderedDict()
        attributes["_compiled_call_impl"] = None
        if uncompiled(module) is not module:
            attributes["forward"] = self.copies[id(uncompiled(module))]
        if isinstance(module, nn.RNNBase):
            attributes["flatten_parameters"] = _leave_parameters  # on a GPU it would move them
        if self.is_traced and module._buffers:  # or setting a buffer would lead the tracer into `inspect`
            attributes["register_buffer"] = _BoundMethod(type(module).register_buffer, twin)
        twin.__dict__.update(attributes)
        self.modules.append(_Twin(prefix, module, twin, copied, {*attributes, *copied}))

    def _hooks(self, hooks: Mapping[int, object]) -> OrderedDict[int, object]:
        return OrderedDict([(number, self._rebound(hook)) for number, hook in hooks.items()])

    def copy_of(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in PLAIN_VALUES:
            return value
        if isinstance(value, Tensor):
            return self.replace(value, path)
        if kind in _FUNCTIONS:
            return self._rebound(value)
        if isinstance(value, nn.Module):
            return self._copy_of_module(value, path)
        if self.is_traced:  # the tracer knows no identity of a container, and cannot make the other kinds
            return self._copy_of_container(value, path) if kind in _CONTAINERS else value
        if id(value) in self.copies:
            return self.copies[id(value)]
        if not _is_copied(value):
            return value
        if kind in _CONTAINERS:
            return self._copy_of_container(value, path)
        return self._copy_of_array(value, path) if kind is np.ndarray else self._copy_of_object(value, path)

    def _copy_of_module(self, module: nn.Module, path: str) -> nn.Module:
        """Takes one that an attribute refers to. It may be a parent, or one that is registered nowhere."""
        self.may_have_cycles = True
        if id(module) not in self.copies and not isinstance(module, torch.jit.ScriptModule):
            new = {prefix: each for prefix, each in submodules(module).items() if id(each) not in self.copies}
            self.copies.update({id(each): object.__new__(type(each)) for each in new.values()})
            for prefix, each in new.items():
                self._fill(f"{path}.{prefix}", each, self.copies[id(each)])
        return self.copies.get(id(module), module)

    def _copy_of_container(self, container: Any, path: str) -> Any:
        if type(container) is tuple:
            return tuple([self.copy_of(item, f"{path}[{index}]") for index, item in enumerate(container)])
        copy = container.copy()
        if not self.is_traced:
            self.copies[id(container)] = copy
        if type(container) is not set and (self.is_traced or not PLAIN_VALUES.issuperset(map(type, _items(container)))):
            for key, item in _entries(container).items():
                copy[key] = self.copy_of(item, f"{path}[{key!r}]")
        self.containers.append(_Copied(path, copy, copy.copy()))
        return copy

    def _copy_of_array(self, array: np.ndarray, path: str) -> np.ndarray:
        copy = self.copies[id(array)] = array.copy()
        self.containers.append(_Copied(path, copy, array))
        return copy

    def _copy_of_object(self, value: object, path: str) -> object:
        copy = self.copies[id(value)] = type(value).__new__(type(value))
        vars(copy).update({name: self.copy_of(each, f"{path}.{name}") for name, each in vars(value).items()})
        self.containers.append(_Copied(path, vars(copy), dict(vars(copy))))
        return copy

    def _rebound(self, function: Any) -> Any:
        """Returns a function that refers to the copies of whatever this one refers to. All else stays shared."""
        kind = type(function)
        if kind is functools.partial:
            arguments = [self._known_copy(each) for each in function.args]
            keywords = {name: self._known_copy(each) for name, each in function.keywords.items()}
            return functools.partial(self._known_copy(function.func), *arguments, **keywords)
        if kind is types.MethodType:
            owner = self._known_copy(function.__self__)
            if owner is function.__self__:
                return function
            return (_BoundMethod if self.is_traced else types.MethodType)(function.__func__, owner)
        if kind is not types.FunctionType or not _closes_over_anything(function):
            return function
        if self.is_traced:  # the tracer cannot make a closure
            self.has_unbound_functions = True
            return function
        if id(function) not in self.copies:
            self.copies[id(function)] = function  # for one that refers to itself
            self.copies[id(function)] = self._with_copied_cells(function)
        return self.copies[id(function)]

    def _known_copy(self, value: object) -> Any:
        if type(value) in _FUNCTIONS:
            return self._rebound(value)
        if isinstance(value, nn.Module) or not self.is_traced:
            self.may_have_cycles = self.may_have_cycles or id(value) in self.copies
            return self.copies.get(id(value), value)
        return value

    def _with_copied_cells(self, function: types.FunctionType) -> types.FunctionType:
        old_cells, old_defaults = function.__closure__ or (), function.__defaults__ or ()
        cells, defaults = tuple(map(self._copy_of_cell, old_cells)), tuple(map(self._known_copy, old_defaults))
        if all(map(operator.is_, cells + defaults, old_cells + old_defaults)):
            return function
        copy = types.FunctionType(function.__code__, function.__globals__, function.__name__, defaults, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        vars(copy).update(vars(function))
        return copy

    def _copy_of_cell(self, cell: types.CellType) -> types.CellType:
        try:
            value = cell.cell_contents
        except ValueError:  # its variable has no value yet
            return cell
        copy = self._known_copy(value)
        return cell if copy is value else types.CellType(copy)

    def changes(self) -> list[Change]:
        """Returns each parameter, buffer, attribute and item that is no longer what the call was given."""
        found: list[Change] = []
        for prefix, _, twin, copied, names in self.modules:
            now = {**twin.__dict__, **twin._parameters, **twin._buffers}
            for name, old in copied.items():
                if now.get(name) is not old:
                    found += _differences(prefix + name, old, now.get(name))
            added = [name for name in now if name not in names]
            found += [Change(prefix + name, Absent, now[name]) for name in added]
        for path, container, before in self.containers:
            found += _differences(path, before, container)
        return found

    def changes_to_the_module(self) -> list[Change]:
        """Under the tracer, a closure still refers to the module itself. Nothing that it does there has run yet."""
        found: list[Change] = []
        for prefix, module, names, before in self.as_they_were:
            found += [Change(prefix + name, Absent, None) for name in module.__dict__ if name not in names]
            for name, old in before.items():
                found += _differences(prefix + name, old, getattr(module, name))
        return found

    def release(self) -> None:
        """Drops the views of the tables, which a cycle or a traceback would keep until the next step had copied them."""
        for each in self.modules:
            (each.copy.__dict__ if self.may_have_cycles else each.copy._parameters).clear()


def _held(value: Any) -> object:
    return value.copy() if type(value) in _CONTAINERS and type(value) is not tuple else value


def _leave_parameters() -> None:
    pass


@static
def _closes_over_anything(function: types.FunctionType) -> bool:
    return bool(function.__closure__ or function.__defaults__)


@static
def _names_to_copy(module: nn.Module, is_traced: bool) -> tuple[str, ...]:
    """The tracer would guard, and may not understand, the attributes that are left out."""
    is_copied, attributes = _is_small_data if is_traced else _is_copied, vars(module)
    return tuple([name for name in attributes if name not in MODULE_ATTRIBUTES and is_copied(attributes[name])])


def _is_copied(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.size <= _MOST_ITEMS
    return _is_small_data(value) or _is_plain_object(value)


def _is_small_data(value: Any) -> bool:
    return len(value) <= _MOST_ITEMS if type(value) in _CONTAINERS else _is_data(value)


def _is_data(value: object) -> bool:
    kind = type(value)
    return kind in PLAIN_VALUES or kind in _CONTAINERS or kind in _FUNCTIONS or isinstance(value, Tensor | nn.Module)


def _is_plain_object(value: object) -> bool:
    """Whether all of it is in its attributes. One that has a file, a lock or a way of its own to be copied is not."""
    kind: Any = type(value)
    if kind is types.SimpleNamespace:
        return True
    has_defaults = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    if not has_defaults or hasattr(kind, "__del__") or hasattr(kind, "__slots__") or not hasattr(value, "__dict__"):
        return False
    return all(map(_is_data, vars(value).values()))


def _items(container: Any) -> Iterator[object]:
    return iter(container.values() if type(container) in _MAPPINGS else container)


def _entries(container: Any) -> Mapping[Any, object]:
    return container if type(container) in _MAPPINGS else dict(enumerate(container))


def _differences(path: str, old: Any, new: Any) -> list[Change]:
    """Looks into containers, so that a list that has been made anew with the same items has not changed."""
    if old is new:
        return []
    kind = type(old)
    if kind is np.ndarray and type(new) is np.ndarray:
        return [] if old.tobytes() == new.tobytes() else [Change(path, old, new)]
    if kind is not type(new) or kind not in _CONTAINERS:
        return [] if kind in PLAIN_VALUES and kind is type(new) and old == new else [Change(path, old, new)]
    if kind is set:
        return [] if old == new else [Change(path, old, new)]
    before, found = _entries(old), []
    for key, item in _entries(new).items():
        if key not in before:
            found.append(Change(f"{path}[{key!r}]", Absent, item))
        elif item is not before[key]:
            found += _differences(f"{path}[{key!r}]", before[key], item)
    return found
