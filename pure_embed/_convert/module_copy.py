"""Makes a shallow copy of a module for one call to run on, and finds what that call has changed in the copy."""

from __future__ import annotations

import functools
import operator
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from pure_embed_kernels.private_torch.modules import (
    BUFFERS,
    CHILDREN,
    HOOK_DICTS,
    MODULE_ATTRIBUTES,
    NON_PERSISTENT_BUFFERS,
    PARAMETERS,
    buffers_of,
    children_of,
    parameters_of,
    without_compiling,
)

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
    """Returns each submodule once, by the prefix of its paths. A scripted one cannot be copied, and is left out."""
    found: dict[int, tuple[str, nn.Module]] = {}
    _add_submodules("", module, found)
    return dict(found.values())


def _add_submodules(prefix: str, module: nn.Module, found: dict[int, tuple[str, nn.Module]]) -> None:
    found[id(module)] = prefix, module
    for name, child in children_of(module).items():
        if child is not None and id(child) not in found and not isinstance(child, torch.jit.ScriptModule):
            _add_submodules(f"{prefix}{name}.", child, found)


class CopiedObject:
    """The copy of a submodule or of a plain object, with the attributes that it started with."""

    def __init__(self, prefix: str, original: object, copy: object, given: dict[str, Any]) -> None:
        self.prefix = prefix  # of the paths of its attributes
        self.original = original
        self.copy = copy
        self.given = given  # the attributes of the copy when the call began
        parameters = given.get(PARAMETERS, {})
        # These are the very dicts that the copy uses. The `data` of a `WeightOnDemand` is read without making a weight.
        self.parameters: dict[str, object] = parameters if isinstance(parameters, dict) else parameters.data
        self.buffers: dict[str, object] = given.get(BUFFERS, {})
        self.tensors = {**self.parameters, **self.buffers}  # as they were when the call began

    def changes_of_tensors(self) -> list[Assignment]:
        now = {**self.parameters, **self.buffers}
        found = []
        for name in {**self.tensors, **now}:
            found += differences(self.prefix + name, self.tensors.get(name, Absent), now.get(name))
        return found


class _CopiedContainer(NamedTuple):
    path: str
    container: Sized
    before: Sized  # what it held when the call began


class ModuleCopy:
    """Copies of each submodule, and of each container and function in one. The copies refer only to each other."""

    may_have_cycles = False
    has_tensors_in_attributes = False

    def __init__(self, module: nn.Module) -> None:
        """The copies are empty until `fill` is called."""
        self.modules = submodules(module)
        self.copies: dict[int, Any] = {id(each): object.__new__(type(each)) for each in self.modules.values()}
        self.root = self.copies[id(module)]
        self.copied_objects: list[CopiedObject] = []
        self.containers: list[_CopiedContainer] = []

    def fill(self, replace: Replace, attributes: Mapping[str, dict[str, object]]) -> None:
        """Gives the copies their attributes.

        `attributes` has the dicts of parameters and buffers for each copy, by prefix. `replace` returns what the copies
        hold in place of any other tensor.
        """
        self.replace = replace
        for prefix, module in self.modules.items():
            self._fill(prefix, module, attributes.get(prefix))
        del self.replace  # its owner may hold this object, and that cycle would keep views of the tables alive

    def _fill(self, prefix: str, module: nn.Module, tensors: dict[str, object] | None) -> None:
        given = self.attributes_of(module)
        for name in self.names_to_copy(module):
            given[name] = self.copy_of(given[name], prefix + name)
        has_hooks = self.has_hooks(module)
        for hook_dict in HOOK_DICTS:
            given[hook_dict] = self._rebound_hooks(module.__dict__[hook_dict]) if has_hooks else OrderedDict()
        given[CHILDREN] = {name: self._child(child) for name, child in children_of(module).items()}
        given[NON_PERSISTENT_BUFFERS] = set()
        given.update(without_compiling(given))
        if isinstance(module, nn.RNNBase):
            given["flatten_parameters"] = _do_nothing  # on a GPU the real method would move the parameters
        given.update(self._replaced_tensors(prefix, module) if tensors is None else tensors)
        self.set_attributes(CopiedObject(prefix, module, self.copies[id(module)], given))

    def _child(self, child: nn.Module | None) -> nn.Module | None:
        return None if child is None else self.copies.get(id(child), child)

    def _replaced_tensors(self, prefix: str, module: nn.Module) -> dict[str, object]:
        """Returns the parameters and buffers for the copy of a module whose tensors are not in the state."""
        return {
            PARAMETERS: {name: self.copy_of(each, prefix + name) for name, each in parameters_of(module).items()},
            BUFFERS: {name: self.copy_of(each, prefix + name) for name, each in buffers_of(module).items()},
        }

    def _rebound_hooks(self, hooks: Mapping[int, object]) -> OrderedDict[int, object]:
        return OrderedDict([(hook_id, self._rebound(hook)) for hook_id, hook in hooks.items()])

    def attributes_of(self, original: object) -> dict[str, object]:
        return dict(original.__dict__)

    def names_to_copy(self, module: nn.Module) -> Sequence[str]:
        return names_to_copy(module)

    def has_hooks(self, module: nn.Module) -> bool:
        return any(map(module.__dict__.__getitem__, HOOK_DICTS))

    def set_attributes(self, copied: CopiedObject) -> None:
        copied.copy.__dict__.update(copied.given)
        self.copied_objects.append(copied)

    def copy_of(self, value: object, path: str) -> object:
        cls = type(value)
        if cls in PLAIN_VALUES:
            return value
        if cls in WEAK_REFERENCES:  # this comes first, as `isinstance` takes a proxy for its target
            return self._weak_reference(value)
        if isinstance(value, Tensor):
            self.has_tensors_in_attributes = True
            return self.replace(value, path)
        if cls in FUNCTIONS:
            return self._rebound(value)
        if isinstance(value, nn.Module):
            return self._copy_of_module(value, path)
        return self.copy_of_other(value, path)

    def copy_of_other(self, value: object, path: str) -> object:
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
        """Copies a module that a plain attribute refers to. It may be a parent, or be registered nowhere."""
        self.may_have_cycles = True
        if id(module) not in self.copies and not isinstance(module, torch.jit.ScriptModule):
            new = {prefix: each for prefix, each in submodules(module).items() if id(each) not in self.copies}
            self.copies.update({id(each): object.__new__(type(each)) for each in new.values()})
            for prefix, each in new.items():
                self._fill(f"{path}.{prefix}", each, tensors=None)
        return self.copies.get(id(module), module)

    def copy_of_container(self, container: Any, path: str) -> object:
        if type(container) is tuple:
            return tuple([self.copy_of(item, item_path(path, index)) for index, item in enumerate(container)])
        copy = container.copy()
        if self.register_container(container, copy):
            self._refill(copy, container, path)
        self.containers.append(_CopiedContainer(path, copy, copy.copy()))
        return copy

    def register_container(self, container: Iterable[object], copy: object) -> bool:
        """Records the container's copy, and returns whether it may hold anything but plain values."""
        self.copies[id(container)] = copy
        return not PLAIN_VALUES.issuperset({*map(type, container), *map(type, items_of(container))})

    def _refill(self, copy: Any, container: Iterable[object], path: str) -> None:
        """Replaces the items by their copies. It replaces keys too, as a module or a parameter may be one."""
        copy.clear()
        for key, item in entries_of(container).items():
            path_of_item = item_path(path, key)
            if type(container) in MAPPINGS:
                copy[self._copy_of_key(key, path_of_item)] = self.copy_of(item, path_of_item)
            elif type(container) is set:
                copy.add(self._copy_of_key(item, path_of_item))
            else:
                copy.append(self.copy_of(item, path_of_item))

    def _copy_of_key(self, key: object, path: str) -> object:
        return self.copy_of(key, path) if isinstance(key, Tensor | nn.Module | tuple) else key

    def new_object(self, original: object) -> object:
        return type(original).__new__(type(original))

    def copy_of_object(self, original: object, path: str) -> object:
        copy = self.copies[id(original)] = self.new_object(original)
        given = {name: self.copy_of(each, f"{path}.{name}") for name, each in self.attributes_of(original).items()}
        self.set_attributes(CopiedObject(f"{path}.", original, copy, given))
        return copy

    def _rebound(self, function: Any) -> object:
        """Returns a function that refers to the copies of whatever this one refers to. All else stays shared."""
        cls = type(function)
        if cls is functools.partial:
            arguments = [self._existing_copy(each) for each in function.args]
            keywords = {name: self._existing_copy(each) for name, each in function.keywords.items()}
            return functools.partial(self._existing_copy(function.func), *arguments, **keywords)
        if cls is types.MethodType and self.has_a_copy(function.__self__):
            return self.bound(function.__func__, self._existing_copy(function.__self__))
        return self.rebound_closure(function) if cls is types.FunctionType else function

    def bound(self, function: Callable[..., object], owner: object) -> Callable[..., object]:
        return types.MethodType(function, owner)

    def has_a_copy(self, value: object) -> bool:
        return id(value) in self.copies

    def _existing_copy(self, value: object) -> Any:
        if type(value) in FUNCTIONS:
            return self._rebound(value)
        if not self.has_a_copy(value):
            return value
        self.may_have_cycles = True
        return self.copies[id(value)]

    def rebound_closure(self, function: types.FunctionType) -> Callable[..., object]:
        if id(function) in self.copies:
            return self.copies[id(function)]
        self.copies[id(function)] = function  # this ends the recursion if the function refers to itself
        old_cells = function.__closure__ or ()
        old_defaults = function.__defaults__ or ()
        cells = tuple(map(self._copy_of_cell, old_cells))
        defaults = tuple(map(self._existing_copy, old_defaults))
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
        copy = self._existing_copy(value)
        return cell if copy is value else types.CellType(copy)

    def changes(self) -> list[Assignment]:
        """Returns each parameter, buffer, attribute and item that is no longer what the call was given."""
        found: list[Assignment] = []
        for copied in self.copied_objects:
            found += self.changes_of(copied)
        for path, container, before in self.containers:
            if type(container) is np.ndarray or not self.has_same_items(before, container):
                found += differences(path, before, container)
        return found

    def changes_of(self, copied: CopiedObject) -> list[Assignment]:
        now = copied.copy.__dict__
        before = *copied.given.values(), *copied.tensors.values()
        if self.has_same_items(before, (*now.values(), *copied.parameters.values(), *copied.buffers.values())):
            return []
        found = copied.changes_of_tensors()
        for name in now.keys() - MODULE_ATTRIBUTES:
            if now[name] is not copied.given.get(name, Absent):
                found += differences(copied.prefix + name, copied.given.get(name, Absent), now[name])
        return sorted(found, key=operator.attrgetter("path"))

    def has_same_items(self, before: Sized, container: Sized) -> bool:
        return len(before) == len(container) and all(map(operator.is_, items_of(before), items_of(container)))

    def refuse_changes_to_the_module(self) -> None:
        """An eager copy has no reference to the original module, so there is nothing to refuse."""

    def release(self) -> None:
        """Takes the state's tensors out of the copies."""
        for copied in self.copied_objects:
            copied.parameters.clear()
            copied.tensors.clear()
            if self.may_have_cycles or self.has_tensors_in_attributes:
                copied.copy.__dict__.clear()


def _do_nothing() -> None:
    pass
