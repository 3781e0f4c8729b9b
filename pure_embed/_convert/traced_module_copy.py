"""The copy of a module that torch.compile's tracer makes. It exists only in the trace, so it costs a step nothing."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from pure_embed_kernels.private_torch import tracer
from pure_embed_kernels.private_torch.modules import HOOKS_OF_A_CALL, MODULE_ATTRIBUTES
from pure_embed_kernels.private_torch.tracer import COPY_OF, traced_object

from .._base.tracing import static
from .._training.stale_reads import closed_over
from .module_attributes import (
    CONTAINERS,
    WEAK_REFERENCES,
    Absent,
    Assignment,
    differences,
    is_plain_object,
    names_to_copy,
)
from .module_copy import Replace, Skeleton, Twin


class _BoundMethod:
    """The tracer cannot make a real one."""

    def __init__(self, function: Callable[..., object], owner: object) -> None:
        self.__func__ = function
        self.__self__ = owner

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.__func__(self.__self__, *args, **kwargs)


class _Namespace:
    """Nor can it make a `SimpleNamespace`."""


class TracedSkeleton(Skeleton):
    """The tracer guards each attribute that is looked at, so this looks at as few as it can.

    It cannot make a closure either, so one still refers to the module itself. That is refused where it would matter.
    """

    has_closures = False
    mark = 0  # the moment of the trace at which the copies were ready

    def fill(self, replace: Replace, attributes: Mapping[str, dict[str, Any]]) -> None:
        super().fill(replace, attributes)
        self.mark = _mark_assignments()
        self.own_containers = [
            (twin.prefix + name, twin.original.__dict__[name], twin.original.__dict__[name].copy())
            for twin in (self.twins if self.has_closures else ())
            for name in _mutable_containers(id(twin.original))
        ]

    def attributes_of(self, original: object) -> dict[str, Any]:
        return {name: original.__dict__[name] for name in _attribute_names(id(original))}

    def names_to_copy(self, module: nn.Module) -> Sequence[str]:
        return _names_to_copy(id(module))

    def has_hooks(self, module: nn.Module) -> bool:
        return _has_hooks(id(module))

    def new_object(self, original: object) -> object:
        return object.__new__(_Namespace if type(original) is types.SimpleNamespace else type(original))

    def give(self, twin: Twin) -> None:
        methods = _methods_to_bind(id(twin.original))
        for name in methods:
            object.__setattr__(twin.copy, name, _BoundMethod(getattr(type(twin.original), name), twin.copy))
        for name, value in {**twin.given, COPY_OF: id(twin.original)}.items():
            object.__setattr__(twin.copy, name, value)
        if "forward" in methods or "forward" in twin.given:
            _use_own_forward(id(twin.original))
        self.twins.append(twin)

    def copy_of_other(self, value: Any, path: str) -> Any:
        if type(value) in CONTAINERS:
            return self.copy_of_container(value, path)
        if isinstance(value, np.ndarray | type) or not hasattr(value, "__dict__") or not _holds_a_module(id(value)):
            return value
        return self.copies[id(value)] if id(value) in self.copies else self.copy_of_object(value, path)

    def note_container(self, container: object, copy: object) -> bool:
        return True

    def bound(self, function: Callable[..., object], owner: object) -> Callable[..., object]:
        return _BoundMethod(function, owner)

    def rebound_closure(self, function: types.FunctionType) -> Callable[..., object]:
        self.has_closures = self.has_closures or _has_cells(function)
        return functools.partial(self._call_closure, function) if _closes_over_a_module(function) else function

    def has_a_copy(self, value: object) -> bool:
        return isinstance(value, nn.Module) and id(value) in self.copies

    def _call_closure(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        modes = [twin.prefix + "training" for twin in self.twins if "training" in self._assigned(twin)]
        for path in modes + [change.path for change in self.changes()]:
            raise ValueError(
                f"A closure of the module runs after {path!r} was set, which a compiled call cannot show it. "
                "Make that closure a method, or run the call eagerly."
            )
        return function(*args, **kwargs)

    def changes_of(self, twin: Twin) -> list[Assignment]:
        found = twin.changes_of_tensors()
        for name in [name for name in self._assigned(twin) if name not in MODULE_ATTRIBUTES]:
            found += differences(twin.prefix + name, twin.given.get(name, Absent), getattr(twin.copy, name, None))
        return found

    def _assigned(self, twin: Twin) -> tuple[str, ...]:
        return _assigned_since(self.mark, id(twin.original), True)

    def has_same_items(self, before: Any, container: Any) -> bool:
        return False

    def refuse_changes_to_the_module(self) -> None:
        """Nothing that a closure has done to the module has really happened yet."""
        twins = self.twins if self.has_closures else []
        paths = [twin.prefix + name for twin in twins for name in _assigned_since(self.mark, id(twin.original), False)]
        for path, container, before in self.own_containers:
            paths += [change.path for change in differences(path, before, container)]
        if paths:
            raise ValueError(
                f"A closure of the module sets {paths[0]!r}, which a compiled call cannot keep from the module itself. "
                "Make that closure a method, or run the call eagerly."
            )


@static
def _mark_assignments() -> int:
    return tracer.mark_assignments()


@static
def _use_own_forward(identity: int) -> None:
    tracer.use_own_forward(identity)


@static
def _assigned_since(mark: int, identity: int, in_a_copy: bool) -> tuple[str, ...]:
    return tracer.assigned_since(mark, identity, in_a_copy)


@static
def _attribute_names(identity: int) -> tuple[str, ...]:
    """Leaves out the tables that each copy of a module gets anew."""
    tracer.guard_length(identity, "__dict__")
    items = vars(traced_object(identity)).items()
    return tuple(name for name, value in items if name not in MODULE_ATTRIBUTES or type(value) not in CONTAINERS)


@static
def _has_hooks(identity: int) -> bool:
    """The tracer would not guard an empty table of hooks."""
    for table in HOOKS_OF_A_CALL:
        tracer.guard_length(identity, table)
    return any(getattr(traced_object(identity), table) for table in HOOKS_OF_A_CALL)


@static
def _names_to_copy(identity: int) -> tuple[str, ...]:
    module = traced_object(identity)
    return tuple(name for name in names_to_copy(module) if _can_be_traced(vars(module)[name]))


def _can_be_traced(value: Any) -> bool:
    if type(value) is set:
        return not any(isinstance(item, Tensor) for item in value)
    return type(value) not in (np.ndarray, *WEAK_REFERENCES)


@static
def _mutable_containers(identity: int) -> tuple[str, ...]:
    attributes = vars(traced_object(identity))
    return tuple(name for name in _names_to_copy(identity) if type(attributes[name]) in CONTAINERS - {tuple})


@static
def _methods_to_bind(identity: int) -> tuple[str, ...]:
    """The tracer cannot follow a decorator's closure, or the setting of a buffer, on an object made in the trace."""
    original = traced_object(identity)
    classes = [each for each in reversed(type(original).__mro__) if each not in (nn.Module, object)]
    methods = {name: method for each in classes for name, method in vars(each).items()}
    decorated = [
        name
        for name, method in methods.items()
        if isinstance(method, types.FunctionType) and set(method.__code__.co_freevars) - {"__class__"}
    ]
    return (*decorated, "register_buffer") if getattr(original, "_buffers", None) else tuple(decorated)


@static
def _holds_a_module(identity: int) -> bool:
    value = traced_object(identity)
    return is_plain_object(value) and any(isinstance(each, nn.Module) for each in vars(value).values())


@static
def _has_cells(function: types.FunctionType) -> bool:
    return bool(function.__closure__)


@static
def _closes_over_a_module(function: types.FunctionType) -> bool:
    return any(isinstance(each, nn.Module) for each in (*closed_over(function), *(function.__defaults__ or ())))
