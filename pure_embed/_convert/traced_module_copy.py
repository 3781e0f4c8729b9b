"""Copies a module under torch.compile's tracer. The copy exists only in the trace, so it costs a step nothing."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor, nn

from pure_embed_kernels.private_torch import tracer
from pure_embed_kernels.private_torch.modules import BUFFERS, HOOKS_OF_A_CALL, MODULE_ATTRIBUTES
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
from .module_copy import CopiedObject, ModuleCopy, Replace


class _BoundMethod:
    """Stands for a bound method, which the tracer cannot make."""

    def __init__(self, function: Callable[..., object], owner: object) -> None:
        self.__func__ = function
        self.__self__ = owner

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.__func__(self.__self__, *args, **kwargs)


class _Namespace:
    """Stands for a `SimpleNamespace`, which the tracer cannot make."""


class TracedModuleCopy(ModuleCopy):
    """A `ModuleCopy` that reads as few attributes as it can, because the tracer guards each one that is read.

    The tracer cannot make a closure, so closures still refer to the original module. That is refused where it would
    matter.
    """

    has_closures = False
    mark = 0  # the moment of the trace at which the copies were ready

    def fill(self, replace: Replace, attributes: Mapping[str, dict[str, object]]) -> None:
        super().fill(replace, attributes)
        self.mark = _mark_assignments()
        self.original_containers = [
            (copied.prefix + name, copied.original.__dict__[name], copied.original.__dict__[name].copy())
            for copied in (self.copied_objects if self.has_closures else ())
            for name in _mutable_containers(id(copied.original))
        ]

    def attributes_of(self, original: object) -> dict[str, object]:
        return {name: original.__dict__[name] for name in _attribute_names(id(original))}

    def names_to_copy(self, module: nn.Module) -> Sequence[str]:
        return _names_to_copy(id(module))

    def has_hooks(self, module: nn.Module) -> bool:
        return _has_hooks(id(module))

    def new_object(self, original: object) -> object:
        return object.__new__(_Namespace if type(original) is types.SimpleNamespace else type(original))

    def set_attributes(self, copied: CopiedObject) -> None:
        methods = _methods_to_bind(id(copied.original))
        for name in methods:
            object.__setattr__(copied.copy, name, _BoundMethod(getattr(type(copied.original), name), copied.copy))
        for name, value in {**copied.given, COPY_OF: id(copied.original)}.items():
            object.__setattr__(copied.copy, name, value)
        if "forward" in methods or "forward" in copied.given:
            _use_instance_forward(id(copied.original))
        self.copied_objects.append(copied)

    def copy_of_other(self, value: object, path: str) -> object:
        if type(value) in CONTAINERS:
            return self.copy_of_container(value, path)
        if isinstance(value, np.ndarray | type) or not hasattr(value, "__dict__") or not _holds_a_module(id(value)):
            return value
        return self.copies[id(value)] if id(value) in self.copies else self.copy_of_object(value, path)

    def register_container(self, container: object, copy: object) -> bool:
        return True

    def bound(self, function: Callable[..., object], owner: object) -> Callable[..., object]:
        return _BoundMethod(function, owner)

    def rebound_closure(self, function: types.FunctionType) -> Callable[..., object]:
        self.has_closures = self.has_closures or _has_cells(function)
        return functools.partial(self._call_closure, function) if _closes_over_a_module(function) else function

    def has_a_copy(self, value: object) -> bool:
        return isinstance(value, nn.Module) and id(value) in self.copies

    def _call_closure(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        training_flags = [
            copied.prefix + "training" for copied in self.copied_objects if "training" in self._assigned(copied)
        ]
        for path in training_flags + [change.path for change in self.changes()]:
            raise ValueError(
                f"A closure of the module runs after {path!r} was set, which a compiled call cannot show it. "
                "Make that closure a method, or run the call eagerly."
            )
        return function(*args, **kwargs)

    def changes_of(self, copied: CopiedObject) -> list[Assignment]:
        found = copied.changes_of_tensors()
        for name in [name for name in self._assigned(copied) if name not in MODULE_ATTRIBUTES]:
            found += differences(copied.prefix + name, copied.given.get(name, Absent), getattr(copied.copy, name, None))
        return found

    def _assigned(self, copied: CopiedObject) -> tuple[str, ...]:
        return _assigned_since(self.mark, id(copied.original), True)

    def has_same_items(self, before: object, container: object) -> bool:
        return False

    def refuse_changes_to_the_module(self) -> None:
        """Raises if a closure has changed the original. The tracer defers such changes, so none has happened yet."""
        copied_objects = self.copied_objects if self.has_closures else []
        paths = [
            copied.prefix + name
            for copied in copied_objects
            for name in _assigned_since(self.mark, id(copied.original), False)
        ]
        for path, container, before in self.original_containers:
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
def _use_instance_forward(object_id: int) -> None:
    tracer.use_assigned_forward(object_id)


@static
def _assigned_since(mark: int, object_id: int, in_a_copy: bool) -> tuple[str, ...]:
    return tracer.assigned_since(mark, object_id, in_a_copy)


@static
def _attribute_names(object_id: int) -> tuple[str, ...]:
    """Returns the names of an object's attributes, without torch's containers, which each copy gets anew."""
    tracer.guard_length(object_id, "__dict__")
    items = vars(traced_object(object_id)).items()
    return tuple(name for name, value in items if name not in MODULE_ATTRIBUTES or type(value) not in CONTAINERS)


@static
def _has_hooks(object_id: int) -> bool:
    """It adds guards, because the tracer would not guard an empty dict of hooks."""
    for name in HOOKS_OF_A_CALL:
        tracer.guard_length(object_id, name)
    return any(getattr(traced_object(object_id), name) for name in HOOKS_OF_A_CALL)


@static
def _names_to_copy(object_id: int) -> tuple[str, ...]:
    module = traced_object(object_id)
    return tuple(name for name in names_to_copy(module) if _can_be_traced(vars(module)[name]))


def _can_be_traced(value: object) -> bool:
    if type(value) is set:
        return not any(isinstance(item, Tensor) for item in value)
    return type(value) not in (np.ndarray, *WEAK_REFERENCES)


@static
def _mutable_containers(object_id: int) -> tuple[str, ...]:
    attributes = vars(traced_object(object_id))
    return tuple(name for name in _names_to_copy(object_id) if type(attributes[name]) in CONTAINERS - {tuple})


@static
def _methods_to_bind(object_id: int) -> tuple[str, ...]:
    """Returns the methods that must be bound to the copy by hand.

    On an object made in the trace, the tracer cannot follow a decorator's closure, or the setting of a buffer.
    """
    original = traced_object(object_id)
    classes = [each for each in reversed(type(original).__mro__) if each not in (nn.Module, object)]
    methods = {name: method for each in classes for name, method in vars(each).items()}
    decorated = [
        name
        for name, method in methods.items()
        if isinstance(method, types.FunctionType) and set(method.__code__.co_freevars) - {"__class__"}
    ]
    return (*decorated, "register_buffer") if getattr(original, BUFFERS, None) else tuple(decorated)


@static
def _holds_a_module(object_id: int) -> bool:
    value = traced_object(object_id)
    return is_plain_object(value) and any(isinstance(each, nn.Module) for each in vars(value).values())


@static
def _has_cells(function: types.FunctionType) -> bool:
    return bool(function.__closure__)


@static
def _closes_over_a_module(function: types.FunctionType) -> bool:
    return any(isinstance(each, nn.Module) for each in (*closed_over(function), *(function.__defaults__ or ())))
