"""A shallow copy of a module for one call to run on, and what that call has changed in the copy."""

from __future__ import annotations

import functools
import operator
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from pure_embed_kernels.private_torch.modules import HOOK_TABLES, MODULE_ATTRIBUTES, without_compiling

from .module_attributes import (
    CONTAINERS,
    FUNCTIONS,
    MAPPINGS,
    PLAIN_VALUES,
    WEAK_REFERENCES,
    Absent,
    Assignment,
    differences,
    entries_of,
    is_copied,
    item_path,
    items_of,
    names_to_copy,
)

Replace: TypeAlias = Callable[[Tensor, str], Tensor]  # takes a tensor of the module and its path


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


class Twin:
    """The copy of a submodule or of a plain object, beside what it was given."""

    def __init__(self, prefix: str, original: object, copy: object, given: dict[str, Any]) -> None:
        self.prefix = prefix  # of the names in it
        self.original = original
        self.copy = copy
        self.given = given
        parameters = given.get("_parameters", {})
        # These are the copy's own tables. One that makes a weight on demand is read without making it.
        self.parameters: dict[str, Any] = parameters if isinstance(parameters, dict) else parameters.data
        self.buffers: dict[str, Any] = given.get("_buffers", {})
        self.tensors = {**self.parameters, **self.buffers}  # as they were given

    def changes_of_tensors(self) -> list[Assignment]:
        now, found = {**self.parameters, **self.buffers}, []
        for name in {**self.tensors, **now}:
            found += differences(self.prefix + name, self.tensors.get(name, Absent), now.get(name))
        return found


class _CopiedContainer(NamedTuple):
    path: str
    container: Any
    before: Any  # what it held when the call began


class Skeleton:
    """Has a copy of each submodule, and of each container and function in one, which refer only to each other."""

    may_have_cycles = False
    has_tensors_in_attributes = False

    def __init__(self, module: nn.Module) -> None:
        """The copies are empty until they are filled."""
        self.modules = submodules(module)
        self.copies: dict[int, Any] = {id(each): object.__new__(type(each)) for each in self.modules.values()}
        self.root = self.copies[id(module)]
        self.twins: list[Twin] = []
        self.containers: list[_CopiedContainer] = []

    def fill(self, replace: Replace, attributes: Mapping[str, dict[str, Any]]) -> None:
        """`attributes` has by prefix the copies' tables of parameters and buffers. `replace` makes any other tensor."""
        self.replace = replace
        for prefix, module in self.modules.items():
            self._fill(prefix, module, attributes.get(prefix))
        del self.replace  # whose owner may hold this, and a cycle would keep the views of the tables

    def _fill(self, prefix: str, module: nn.Module, tensors: dict[str, Any] | None) -> None:
        given = self.attributes_of(module)
        for name in self.names_to_copy(module):
            given[name] = self.copy_of(given[name], prefix + name)
        has_hooks = self.has_hooks(module)
        for table in HOOK_TABLES:
            given[table] = self._hooks(module.__dict__[table]) if has_hooks else OrderedDict()
        given["_modules"] = {name: self._child(child) for name, child in module._modules.items()}
        given["_non_persistent_buffers_set"] = set()
        given.update(without_compiling(given))
        if isinstance(module, nn.RNNBase):
            given["flatten_parameters"] = _leave_parameters  # on a GPU it would move them
        given.update(self._own_tensors(prefix, module) if tensors is None else tensors)
        self.give(Twin(prefix, module, self.copies[id(module)], given))

    def _child(self, child: nn.Module | None) -> nn.Module | None:
        return None if child is None else self.copies.get(id(child), child)

    def _own_tensors(self, prefix: str, module: nn.Module) -> dict[str, Any]:
        tables: dict[str, Mapping[str, Tensor | None]] = {
            "_parameters": module._parameters,
            "_buffers": module._buffers,
        }
        return {
            kind: {name: self.copy_of(each, prefix + name) for name, each in table.items()}
            for kind, table in tables.items()
        }

    def _hooks(self, hooks: Mapping[int, object]) -> OrderedDict[int, object]:
        return OrderedDict([(number, self._rebound(hook)) for number, hook in hooks.items()])

    def attributes_of(self, original: object) -> dict[str, Any]:
        return dict(original.__dict__)

    def names_to_copy(self, module: nn.Module) -> Sequence[str]:
        return names_to_copy(module)

    def has_hooks(self, module: nn.Module) -> bool:
        return any(map(module.__dict__.__getitem__, HOOK_TABLES))

    def give(self, twin: Twin) -> None:
        twin.copy.__dict__.update(twin.given)
        self.twins.append(twin)

    def copy_of(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in PLAIN_VALUES:
            return value
        if kind in WEAK_REFERENCES:  # a proxy would pass for what it refers to
            return self._weak_reference(value)
        if isinstance(value, Tensor):
            self.has_tensors_in_attributes = True
            return self.replace(value, path)
        if kind in FUNCTIONS:
            return self._rebound(value)
        if isinstance(value, nn.Module):
            return self._copy_of_module(value, path)
        return self.copy_of_other(value, path)

    def copy_of_other(self, value: Any, path: str) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)]
        if not is_copied(value):
            return value
        if type(value) is not np.ndarray:
            return (self.copy_of_container if type(value) in CONTAINERS else self.copy_of_object)(value, path)
        copy = self.copies[id(value)] = value.copy()
        self.containers.append(_CopiedContainer(path, copy, value))
        return copy

    def _weak_reference(self, reference: Any) -> object:
        is_proxy = type(reference) is not weakref.ref
        target = reference.__repr__.__self__ if is_proxy else reference()
        if not isinstance(target, nn.Module) or id(target) not in self.copies:
            return reference
        return (weakref.proxy if is_proxy else weakref.ref)(self.copies[id(target)])

    def _copy_of_module(self, module: nn.Module, path: str) -> nn.Module:
        """Takes one that an attribute refers to. It may be a parent, or one that is registered nowhere."""
        self.may_have_cycles = True
        if id(module) not in self.copies and not isinstance(module, torch.jit.ScriptModule):
            new = {prefix: each for prefix, each in submodules(module).items() if id(each) not in self.copies}
            self.copies.update({id(each): object.__new__(type(each)) for each in new.values()})
            for prefix, each in new.items():
                self._fill(f"{path}.{prefix}", each, tensors=None)
        return self.copies.get(id(module), module)

    def copy_of_container(self, container: Any, path: str) -> Any:
        if type(container) is tuple:
            return tuple([self.copy_of(item, item_path(path, index)) for index, item in enumerate(container)])
        copy = container.copy()
        if self.note_container(container, copy):
            self._refill(copy, container, path)
        self.containers.append(_CopiedContainer(path, copy, copy.copy()))
        return copy

    def note_container(self, container: Any, copy: object) -> bool:
        """Returns whether it may hold anything but plain values."""
        self.copies[id(container)] = copy
        return not PLAIN_VALUES.issuperset({*map(type, container), *map(type, items_of(container))})

    def _refill(self, copy: Any, container: Any, path: str) -> None:
        """A module or a parameter may be a key, too."""
        copy.clear()
        for key, item in entries_of(container).items():
            label = item_path(path, key)
            if type(container) in MAPPINGS:
                copy[self._copy_of_key(key, label)] = self.copy_of(item, label)
            elif type(container) is set:
                copy.add(self._copy_of_key(item, label))
            else:
                copy.append(self.copy_of(item, label))

    def _copy_of_key(self, key: object, path: str) -> object:
        return self.copy_of(key, path) if isinstance(key, Tensor | nn.Module | tuple) else key

    def new_object(self, original: object) -> object:
        return type(original).__new__(type(original))

    def copy_of_object(self, original: object, path: str) -> object:
        copy = self.copies[id(original)] = self.new_object(original)
        given = {name: self.copy_of(each, f"{path}.{name}") for name, each in self.attributes_of(original).items()}
        self.give(Twin(f"{path}.", original, copy, given))
        return copy

    def _rebound(self, function: Any) -> Any:
        """Returns a function that refers to the copies of whatever this one refers to. All else stays shared."""
        kind = type(function)
        if kind is functools.partial:
            arguments = [self._known_copy(each) for each in function.args]
            keywords = {name: self._known_copy(each) for name, each in function.keywords.items()}
            return functools.partial(self._known_copy(function.func), *arguments, **keywords)
        if kind is types.MethodType and self.has_a_copy(function.__self__):
            return self.bound(function.__func__, self._known_copy(function.__self__))
        return self.rebound_closure(function) if kind is types.FunctionType else function

    def bound(self, function: Callable[..., object], owner: object) -> Callable[..., object]:
        return types.MethodType(function, owner)

    def has_a_copy(self, value: object) -> bool:
        return id(value) in self.copies

    def _known_copy(self, value: object) -> Any:
        if type(value) in FUNCTIONS:
            return self._rebound(value)
        if not self.has_a_copy(value):
            return value
        self.may_have_cycles = True
        return self.copies[id(value)]

    def rebound_closure(self, function: types.FunctionType) -> Callable[..., object]:
        if id(function) in self.copies:
            return self.copies[id(function)]
        self.copies[id(function)] = function  # for one that refers to itself
        old_cells, old_defaults = function.__closure__ or (), function.__defaults__ or ()
        cells, defaults = tuple(map(self._copy_of_cell, old_cells)), tuple(map(self._known_copy, old_defaults))
        if all(map(operator.is_, cells + defaults, old_cells + old_defaults)):
            return function
        copy = types.FunctionType(function.__code__, function.__globals__, function.__name__, defaults, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        vars(copy).update(vars(function))
        self.copies[id(function)] = copy
        return copy

    def _copy_of_cell(self, cell: types.CellType) -> types.CellType:
        try:
            value = cell.cell_contents
        except ValueError:  # its variable has no value yet
            return cell
        copy = self._known_copy(value)
        return cell if copy is value else types.CellType(copy)

    def changes(self) -> list[Assignment]:
        """Returns each parameter, buffer, attribute and item that is no longer what the call was given."""
        found: list[Assignment] = []
        for twin in self.twins:
            found += self.changes_of(twin)
        for path, container, before in self.containers:
            if type(container) is np.ndarray or not self.has_same_items(before, container):
                found += differences(path, before, container)
        return found

    def changes_of(self, twin: Twin) -> list[Assignment]:
        now = twin.copy.__dict__
        before = *twin.given.values(), *twin.tensors.values()
        if self.has_same_items(before, (*now.values(), *twin.parameters.values(), *twin.buffers.values())):
            return []
        found = twin.changes_of_tensors()
        for name in now.keys() - MODULE_ATTRIBUTES:
            if now[name] is not twin.given.get(name, Absent):
                found += differences(twin.prefix + name, twin.given.get(name, Absent), now[name])
        return sorted(found, key=operator.attrgetter("path"))

    def has_same_items(self, before: Any, container: Any) -> bool:
        return len(before) == len(container) and all(map(operator.is_, items_of(before), items_of(container)))

    def refuse_changes_to_the_module(self) -> None:
        """Nothing in this copy leads to the module."""

    def release(self) -> None:
        """Takes the state's tensors out of the copies."""
        for twin in self.twins:
            twin.parameters.clear()
            twin.tensors.clear()
            if self.may_have_cycles or self.has_tensors_in_attributes:
                twin.copy.__dict__.clear()


def _leave_parameters() -> None:
    pass
