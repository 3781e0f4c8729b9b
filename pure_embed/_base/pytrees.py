"""Frozen dataclasses as pytrees, for optree and for torch alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeAlias, TypeVar, dataclass_transform

import optree
import torch
from torch import Tensor

from pure_embed_kernels.memory.placement import before_host_access, place_of
from pure_embed_kernels.private_torch import pytree

from .interning import Registry

PyTree: TypeAlias = Any  # any nest of containers that torch can flatten

NAMESPACE = "pure_embed"
T = TypeVar("T")


class Movable:
    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> Self:
        """This value with its tensors on `device`. Those that are there already are shared, not copied.

        A placed table stays where it is, unless it moves to another device. Then it lies in that device's memory.
        """
        target = torch.device(device)  # refuses a dtype, which would ruin ids and counters
        return pytree.tree_map_only(Tensor, lambda leaf: _moved(leaf, target, non_blocking), self)

    def pin_memory(self) -> Self:
        """For `DataLoader(pin_memory=True)`."""
        return pytree.tree_map_only(Tensor, Tensor.pin_memory, self)


def _moved(leaf: Tensor, target: torch.device, non_blocking: bool) -> Tensor:
    place = None if torch.compiler.is_compiling() else place_of(leaf)
    if place is None:
        return leaf.to(target, non_blocking=non_blocking)
    if target.type == place.device.type and target.index in (None, place.device.index):
        return leaf
    before_host_access([leaf])
    return leaf.to(target, copy=True)


class _Absent:
    """Stands for a field that is None. torch would take None for a leaf, which `torch.func` then refuses."""


_ABSENT = _Absent()
pytree.register_pytree_node(
    _Absent,
    lambda _: ([], None),
    lambda *_: None,
    flatten_with_keys_fn=lambda _: ([], None),
    serialized_type_name="pure_embed.Absent",
)


@dataclass_transform(frozen_default=True, eq_default=False)
def node(
    *, static: tuple[str, ...] = (), registry: Registry[Any] | None = None, takes_axes: bool = False
) -> Callable[[type[T]], type[T]]:
    """Makes a class a frozen dataclass and a pytree. The `static` fields come first, and are no leaves.

    With a `registry`, the one static field is an object of it. With `takes_axes`, an instance can be vmap's `in_dims`.
    """

    def register(cls: Any) -> Any:
        cls = dataclasses.dataclass(frozen=True, eq=False, repr=cls.__repr__ is object.__repr__)(cls)
        names = tuple(field.name for field in dataclasses.fields(cls))[len(static) :]
        if takes_axes:
            _register_with_axes(cls, names, f"pure_embed.{cls.__name__}")
        else:
            _register_by_presence(cls, static, names, registry)

        def unflatten(fixed: Any, children: Iterable[Any]) -> Any:
            return cls(*fixed, *children)

        optree.register_pytree_node(
            cls,
            lambda tree: (_fields(tree, names), tuple(_fields(tree, static)), names),
            unflatten,
            path_entry_type=optree.GetAttrEntry,
            namespace=NAMESPACE,
        )
        return cls

    return register


def _fields(tree: object, names: tuple[str, ...]) -> list[Any]:
    return [getattr(tree, name) for name in names]


def _register_by_presence(
    cls: Any, static: tuple[str, ...], names: tuple[str, ...], registry: Registry[Any] | None
) -> None:
    """Which fields are None goes into the structure. Exported programs hold this form."""

    def flatten(tree: object) -> tuple[list[Any], tuple[Any, ...]]:
        children = _fields(tree, names)
        present = tuple([child is not None for child in children])
        return [child for child in children if child is not None], (tuple(_fields(tree, static)), present)

    def unflatten(children: Iterable[Any], context: tuple[Any, ...]) -> Any:
        fixed, present = context
        remaining = iter(children)
        return cls(*fixed, *[next(remaining) if there else None for there in present])

    def flatten_with_keys(tree: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, context = flatten(tree)
        keys = [pytree.GetAttrKey(name) for name in names if getattr(tree, name) is not None]
        return list(zip(keys, children, strict=True)), context

    pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        flatten_with_keys_fn=flatten_with_keys,
        serialized_type_name=f"pure_embed.{cls.__name__}",
        **({} if registry is None else _stored_by_key(registry)),
    )


def _register_with_axes(cls: Any, names: tuple[str, ...], stored_as: str) -> None:
    """Every field is a child, so that None among axes can stand for a field that a real instance has."""

    def flatten(tree: object) -> tuple[list[Any], None]:
        children = _fields(tree, names)
        if _holds_axes(children[0]):
            return children, None
        return [_ABSENT if child is None else child for child in children], None

    def unflatten(children: Iterable[Any], _: None) -> Any:
        return cls(**dict(zip(names, children, strict=True)))

    def flatten_with_keys(tree: Any) -> tuple[list[Any], None]:
        return list(zip(map(pytree.GetAttrKey, names), flatten(tree)[0], strict=True)), None

    pytree.register_pytree_node(
        cls, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys, serialized_type_name=stored_as
    )


def _holds_axes(first_field: object) -> bool:
    """A real instance has tensors there. vmap checks each axis, and None, in `in_dims`."""
    if type(first_field) is dict and first_field:
        first_field = next(iter(first_field.values()))
    return first_field is None or type(first_field) is int


def register_subclass(cls: Any) -> None:
    """Makes a user's subclass a pytree at its first instance: only then are its fields and own registrations known."""

    def new(kind: type, *_: object, **__: object) -> object:
        if not torch.compiler.is_dynamo_compiling():
            _register_once(kind)
        return object.__new__(kind)

    if "__new__" not in vars(cls):
        cls.__new__ = staticmethod(new)


def _register_once(cls: Any) -> None:
    if cls in pytree.SUPPORTED_NODES:
        return
    names = tuple(field.name for field in dataclasses.fields(cls) if field.init)
    _register_with_axes(cls, names, f"{cls.__module__}.{cls.__qualname__}")
    if optree.register_pytree_node.get(cls, namespace=NAMESPACE) is None:
        optree.register_pytree_node(
            cls,
            lambda tree: (_fields(tree, names), None, names),
            lambda _, children: cls(**dict(zip(names, children, strict=True))),
            path_entry_type=optree.GetAttrEntry,
            namespace=NAMESPACE,
        )


def _stored_by_key(registry: Registry[Any]) -> dict[str, Any]:
    """`torch.export` writes the structure of a program's inputs as JSON."""

    def dump(context: tuple[Any, ...]) -> list[Any]:
        (spec,), present = context
        return [spec.key, present]

    def restore(data: list[Any]) -> tuple[Any, ...]:
        key, present = data
        return (registry.get(key),), tuple(present)

    return {"to_dumpable_context": dump, "from_dumpable_context": restore}
