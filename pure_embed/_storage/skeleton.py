"""A shallow copy of a module for one call to run on, and what that call has changed in the copy."""

from __future__ import annotations

import functools
import operator
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.torch_private import HOOK_TABLES, MODULE_ATTRIBUTES, without_compiling

from .._base.marks import static
from .._base.reachable import closed_over

Replace: TypeAlias = Callable[[Tensor, str], Tensor]  # takes a tensor of the module and its path

PLAIN_VALUES = frozenset((type(None), bool, int, float, complex, str, bytes))
_MAPPINGS = frozenset((dict, OrderedDict, defaultdict))
_CONTAINERS = frozenset((*_MAPPINGS, list, tuple, set, deque))
_FUNCTIONS = frozenset((types.FunctionType, types.MethodType, functools.partial))
_WEAK = frozenset((weakref.ref, *weakref.ProxyTypes))
_KINDS_OF_DATA = PLAIN_VALUES | _CONTAINERS | _FUNCTIONS | _WEAK
# A larger container is data, such as a vocabulary, and copying it would cost more than a step.
_MOST_ITEMS = 4096


class Absent:
    """The old value of an attribute that a call has added."""


class Assignment(NamedTuple):
    path: str
    old: object
    new: object


class _Copied(NamedTuple):
    """A dict, a sequence or an object's attributes, beside what it held when the call began."""

    path: str
    container: Any
    before: Any


class _Twin:
    """A submodule's copy, beside what that held before the call."""

    __slots__ = ("buffers", "copy", "given", "module", "parameters", "prefix")

    def __init__(self, prefix: str, module: nn.Module, copy: nn.Module, given: dict[str, Any]) -> None:
        self.prefix = prefix  # of the names in it
        self.module = module
        self.copy = copy
        self.given = given
        self.parameters = {**_raw(given["_parameters"])}
        self.buffers = {**given["_buffers"]}

    def is_as_given(self) -> bool:
        now = self.copy.__dict__
        before = *self.given.values(), *self.parameters.values(), *self.buffers.values()
        after = *now.values(), *_raw(now["_parameters"]).values(), *now["_buffers"].values()
        return len(before) == len(after) and all(map(operator.is_, before, after))

    def changes(self, is_traced: bool) -> list[Assignment]:
        now, prefix = self.copy.__dict__, self.prefix
        names = [name for name in now if name not in self.given] + [*_names_to_watch(self.module, is_traced)]
        found = _changes_among(names, prefix, self.given, now)
        for before, after in ((self.parameters, _raw(now["_parameters"])), (self.buffers, now["_buffers"])):
            found += _changes_among({**before, **after}, prefix, before, after)
        return found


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

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        """`modules` is what `submodules` gives. The copies are empty until they are filled."""
        self.is_traced = is_dynamo_compiling()
        self.modules = modules
        self.copies: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules.values()}
        self.root = self.copies[id(modules[""])]
        self.twins: list[_Twin] = []
        self.containers: list[_Copied] = []
        self.objects: list[_Copied] = []
        self.may_have_cycles = False
        self.has_tensors_in_attributes = False
        self.has_unbound_functions = False
        self.as_they_were: list[tuple[_Twin, list[str], dict[str, object]]] = []

    def fill(self, replace: Replace, attributes: Mapping[str, dict[str, Any]]) -> None:
        """`attributes` has by prefix the copies' tables of parameters and buffers. `replace` makes any other tensor."""
        self.replace = replace
        for prefix, module in self.modules.items():
            self._fill(prefix, module, attributes.get(prefix, {}))
        del self.replace  # whose owner may hold this, and a cycle would keep the views of the tables
        for twin in self.twins if self.has_unbound_functions else ():
            held = {name: _held(twin.module.__dict__[name]) for name in _names_to_copy(twin.module, True)}
            self.as_they_were.append((twin, list(twin.module.__dict__), {**held, **twin.module._buffers}))

    def _fill(self, prefix: str, module: nn.Module, chosen: dict[str, Any]) -> None:
        twin, own = self.copies[id(module)], module.__dict__
        given = dict(own)
        for name in _names_to_copy(module, self.is_traced):
            given[name] = self.copy_of(own[name], prefix + name)
        for table in HOOK_TABLES:  # the tracer guards the length of a table, but not its truth
            given[table] = self._hooks(own[table]) if len(own[table]) > 0 else OrderedDict()
        for table in () if chosen else ("_parameters", "_buffers"):
            given[table] = {name: self.copy_of(each, prefix + name) for name, each in own[table].items()}
        given["_modules"] = {name: self.copies.get(id(child), child) for name, child in own["_modules"].items()}
        given["_non_persistent_buffers_set"] = set()
        given.update(without_compiling(module, given["_modules"]))
        if isinstance(module, nn.RNNBase):
            given["flatten_parameters"] = _leave_parameters  # on a GPU it would move them
        for name in _methods_to_bind(module) if self.is_traced else ():
            given[name] = _BoundMethod(getattr(type(module), name), twin)
        given.update(chosen)
        twin.__dict__.update(given)
        self.twins.append(_Twin(prefix, module, twin, given))

    def _hooks(self, hooks: Mapping[int, object]) -> OrderedDict[int, object]:
        return OrderedDict([(number, self._rebound(hook)) for number, hook in hooks.items()])

    def copy_of(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in PLAIN_VALUES:
            return value
        if kind in _WEAK:  # a proxy would pass for what it refers to
            return value if self.is_traced else self._weak_reference(value)
        if isinstance(value, Tensor):
            self.has_tensors_in_attributes = True
            return self.replace(value, path)
        if kind in _FUNCTIONS:
            return self._rebound(value)
        if isinstance(value, nn.Module):
            return self._copy_of_module(value, path)
        if self.is_traced and kind in _CONTAINERS:  # the tracer knows no identity of one
            return self._copy_of_container(value, path)
        if self.is_traced and not _holds_a_module(value):
            return value
        if id(value) in self.copies:
            return self.copies[id(value)]
        if not self.is_traced and not _is_copied(value):
            return value
        if kind in _CONTAINERS:
            return self._copy_of_container(value, path)
        return self._copy_of_array(value, path) if kind is np.ndarray else self._copy_of_object(value, path)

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
                self._fill(f"{path}.{prefix}", each, {})
        return self.copies.get(id(module), module)

    def _copy_of_container(self, container: Any, path: str) -> Any:
        if type(container) is tuple:
            return tuple([self.copy_of(item, f"{path}[{index}]") for index, item in enumerate(container)])
        copy = container.copy()
        if not self.is_traced:
            self.copies[id(container)] = copy
        if self.is_traced or not _has_only_plain_values(container):
            self._refill(copy, container, path)
        self.containers.append(_Copied(path, copy, copy.copy()))
        return copy

    def _refill(self, copy: Any, container: Any, path: str) -> None:
        """A module or a parameter may be a key, too."""
        copy.clear()
        for key, item in _entries(container).items():
            label = _item_path(path, key)
            if type(container) in _MAPPINGS:
                copy[self._copy_of_key(key, label)] = self.copy_of(item, label)
            elif type(container) is set:
                copy.add(self._copy_of_key(item, label))
            else:
                copy.append(self.copy_of(item, label))

    def _copy_of_key(self, key: object, path: str) -> object:
        return self.copy_of(key, path) if isinstance(key, Tensor | nn.Module | tuple) else key

    def _copy_of_array(self, array: np.ndarray, path: str) -> np.ndarray:
        copy = self.copies[id(array)] = array.copy()
        self.containers.append(_Copied(path, copy, array))
        return copy

    def _copy_of_object(self, value: object, path: str) -> object:
        is_namespace = type(value) is types.SimpleNamespace
        copy = self.copies[id(value)] = types.SimpleNamespace() if is_namespace else object.__new__(type(value))
        given = {name: self.copy_of(each, f"{path}.{name}") for name, each in value.__dict__.items()}
        copy.__dict__.update(given)
        self.objects.append(_Copied(path, copy, given))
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
            return functools.partial(self._call_unbound, function) if _closes_over_a_module(function) else function
        if id(function) not in self.copies:
            self.copies[id(function)] = function  # for one that refers to itself
            self.copies[id(function)] = self._with_copied_cells(function)
        return self.copies[id(function)]

    def _call_unbound(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """The closure reads the module itself, which is right only while the copy is the same."""
        modes = [twin.prefix + "training" for twin in self.twins if twin.copy.training != twin.module.training]
        for path in modes + [change.path for change in self.changes()]:
            raise ValueError(
                f"A closure of the module runs after {path!r} was set, which a compiled call cannot show it. "
                "Make that closure a method, or run the call eagerly."
            )
        return function(*args, **kwargs)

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

    def changes(self) -> list[Assignment]:
        """Returns each parameter, buffer, attribute and item that is no longer what the call was given."""
        found: list[Assignment] = []
        for twin in self.twins:
            if self.is_traced or not twin.is_as_given():
                found += twin.changes(self.is_traced)
        for path, container, before in self.containers:
            found += _differences(path, before, container)
        for path, copy, before in self.objects:
            found += _changes_among(list(copy.__dict__), f"{path}.", before, copy.__dict__)
        return found

    def changes_to_the_module(self) -> list[Assignment]:
        """Under the tracer, a closure still refers to the module itself. Nothing that it does there has run yet."""
        found: list[Assignment] = []
        for twin, names, before in self.as_they_were:
            found += [
                Assignment(twin.prefix + name, Absent, None) for name in twin.module.__dict__ if name not in names
            ]
            for name, old in before.items():
                found += _differences(twin.prefix + name, old, getattr(twin.module, name))
        return found

    def release(self) -> None:
        """Drops the views of the tables, which a cycle or a traceback would keep, so that a step had to copy them."""
        for twin in self.twins:
            _raw(twin.given["_parameters"]).clear()
            if self.may_have_cycles or self.has_tensors_in_attributes:
                twin.copy.__dict__.clear()


def _raw(table: Mapping[str, Any]) -> Any:
    """Returns the items of a module's table without working out any that are made on demand."""
    return table if type(table) is dict else getattr(table, "data", table)


def _changes_among(
    names: Iterable[str], prefix: str, before: dict[str, Any], after: dict[str, Any]
) -> list[Assignment]:
    found: list[Assignment] = []
    for name in names:
        found += _differences(prefix + name, before.get(name, Absent), after.get(name))
    return found


def _held(value: Any) -> object:
    return value.copy() if type(value) in _CONTAINERS and type(value) is not tuple else value


def _leave_parameters() -> None:
    pass


@static
def _closes_over_anything(function: types.FunctionType) -> bool:
    return bool(function.__closure__ or function.__defaults__)


@static
def _closes_over_a_module(function: types.FunctionType) -> bool:
    return any(isinstance(each, nn.Module) for each in (*closed_over(function), *(function.__defaults__ or ())))


@static
def _methods_to_bind(module: nn.Module) -> tuple[str, ...]:
    """The tracer cannot follow a decorator's closure, or the setting of a buffer, on an object made in the trace."""
    classes = [each for each in reversed(type(module).__mro__) if each not in (nn.Module, object)]
    methods = {name: method for each in classes for name, method in vars(each).items() if name not in vars(module)}
    decorated = [
        name
        for name, method in methods.items()
        if isinstance(method, types.FunctionType) and set(method.__code__.co_freevars) - {"__class__"}
    ]
    return (*decorated, "register_buffer") if module._buffers else tuple(decorated)


@static
def _holds_a_module(value: object) -> bool:
    return _is_plain_object(value) and any(isinstance(each, nn.Module) for each in vars(value).values())


def _has_only_plain_values(container: Any) -> bool:
    return PLAIN_VALUES.issuperset(map(type, container)) and PLAIN_VALUES.issuperset(map(type, _items(container)))


@static
def _names_to_copy(module: nn.Module, is_traced: bool) -> tuple[str, ...]:
    """The tracer would guard, and may not understand, the attributes that are left out."""
    attributes = vars(module)
    names = {name for name in attributes.keys() - MODULE_ATTRIBUTES if type(attributes[name]) not in PLAIN_VALUES}
    if not names:
        return ()
    is_copied = _is_copied_in_a_trace if is_traced else _is_copied
    return tuple([name for name, value in attributes.items() if name in names and is_copied(value)])


@static
def _names_to_watch(module: nn.Module, is_traced: bool) -> tuple[str, ...]:
    plain = [name for name, x in vars(module).items() if name not in MODULE_ATTRIBUTES and type(x) in PLAIN_VALUES]
    return *plain, *_names_to_copy(module, is_traced)


def _is_copied_in_a_trace(value: Any) -> bool:
    return type(value) not in _WEAK and (_is_small_data(value) or _holds_a_module(value))


def _is_copied(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.size <= _MOST_ITEMS
    return _is_small_data(value) or _is_plain_object(value)


def _is_small_data(value: Any) -> bool:
    return len(value) <= _MOST_ITEMS if type(value) in _CONTAINERS else _is_data(value)


def _is_data(value: object) -> bool:
    kind = type(value)
    return kind in _KINDS_OF_DATA or isinstance(value, Tensor | nn.Module)


def _is_plain_object(value: object) -> bool:
    """Whether all of it is in its attributes. One that has a file, a lock or a way of its own to be copied is not."""
    kind: Any = type(value)
    if kind is types.SimpleNamespace:
        return True
    has_defaults = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    if not has_defaults or hasattr(kind, "__del__") or hasattr(kind, "__slots__") or not hasattr(value, "__dict__"):
        return False
    return all(map(_is_data, vars(value).values()))


def _item_path(path: str, key: object) -> str:
    return f"{path}[{key!r}]" if type(key) in PLAIN_VALUES else f"{path}[...]"


def _items(container: Any) -> Iterator[object]:
    return iter(container.values() if type(container) in _MAPPINGS else container)


def _entries(container: Any) -> Mapping[Any, object]:
    return container if type(container) in _MAPPINGS else dict(enumerate(container))


def _differences(path: str, old: Any, new: Any) -> list[Assignment]:
    """Looks into containers, so that a list that has been made anew with the same items has not changed."""
    kind = type(old)
    if kind in (*_FUNCTIONS, _BoundMethod) or (kind not in _CONTAINERS and old is new):
        return []
    if kind is np.ndarray and type(new) is np.ndarray:
        return [] if old.tobytes() == new.tobytes() else [Assignment(path, old, new)]
    if kind is not type(new) or kind not in _CONTAINERS:
        return [] if kind in PLAIN_VALUES and kind is type(new) and old == new else [Assignment(path, old, new)]
    if kind is set:
        return [] if old == new else [Assignment(path, old, new)]
    if not is_dynamo_compiling() and len(old) == len(new) and all(map(operator.is_, _items(old), _items(new))):
        return []
    before, found = _entries(old), []
    for key, item in _entries(new).items():
        label = _item_path(path, key)
        found += _differences(label, before[key], item) if key in before else [Assignment(label, Absent, item)]
    return found
