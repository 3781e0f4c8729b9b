"""Registers frozen dataclasses as pytrees, with both optree and torch, and moves them between devices."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeAlias, TypeVar, dataclass_transform

import optree
import torch
from torch import Tensor

from pure_embed_kernels.memory.placement import before_host_access, place_of
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.modes import is_compiling

from .interning import Registry

PyTree: TypeAlias = Any  # any nest of containers that torch can flatten
_Context: TypeAlias = tuple[tuple[Any, ...], tuple[bool, ...]]  # the static values, and which other fields are set

NAMESPACE = "pure_embed"
T = TypeVar("T")


class Movable:
    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> Self:
        """Returns this value with its tensors on `device`. Those that are there already are shared, not copied.

        A placed table stays where it is, unless it moves to another device. Then it lies in that device's memory.
        """
        target = torch.device(device)  # refuses a dtype, which would ruin ids and counters
        return pytree.tree_map_only(Tensor, lambda leaf: _moved(leaf, target, non_blocking), self)

    def pin_memory(self) -> Self:
        """Returns this value in pinned memory. `DataLoader(pin_memory=True)` calls this method."""
        return pytree.tree_map_only(Tensor, Tensor.pin_memory, self)


def _moved(leaf: Tensor, target: torch.device, non_blocking: bool) -> Tensor:
    place = None if is_compiling() else place_of(leaf)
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
    """Makes a class a frozen dataclass and a pytree. The `static` fields come first, and are not leaves.

    With a `registry`, the one static field is interned there. With `takes_axes`, an instance can be vmap's `in_dims`.
    """

    def register(cls: Any) -> Any:
        cls = dataclasses.dataclass(frozen=True, eq=False, repr=cls.__repr__ is object.__repr__)(cls)
        names = tuple(field.name for field in dataclasses.fields(cls))[len(static) :]
        if takes_axes:
            _register_with_axes(cls, names, f"pure_embed.{cls.__name__}")
        else:
            _register_by_presence(cls, static, names, registry)

        def unflatten(static_values: Any, children: Iterable[object]) -> Any:
            return cls(*static_values, *children)

        optree.register_pytree_node(
            cls,
            lambda tree: (_fields(tree, names), tuple(_fields(tree, static)), names),
            unflatten,
            path_entry_type=optree.GetAttrEntry,
            namespace=NAMESPACE,
        )
        return cls

    return register


def _fields(tree: object, names: tuple[str, ...]) -> list[object]:
    return [getattr(tree, name) for name in names]


def _register_by_presence(
    cls: type, static: tuple[str, ...], names: tuple[str, ...], registry: Registry[Any] | None
) -> None:
    """Registers a class whose structure records which fields are None. Exported programs store that structure."""

    def flatten(tree: object) -> tuple[list[object], _Context]:
        children = _fields(tree, names)
        present = tuple([child is not None for child in children])
        return [child for child in children if child is not None], (tuple(_fields(tree, static)), present)

    def unflatten(children: Iterable[object], context: _Context) -> object:
        static_values, present = context
        remaining = iter(children)
        return cls(*static_values, *[next(remaining) if is_present else None for is_present in present])

    def flatten_with_keys(tree: object) -> tuple[list[Any], _Context]:
        children, context = flatten(tree)
        keys = [pytree.GetAttrKey(name) for name in names if getattr(tree, name) is not None]
        return list(zip(keys, children, strict=True)), context

    pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        flatten_with_keys_fn=flatten_with_keys,
        serialized_type_name=f"pure_embed.{cls.__name__}",
        **(_STORED_AS_JSON if registry is None else _stored_by_key(registry)),
    )


def _register_with_axes(cls: type, names: tuple[str, ...], serialized_name: str) -> None:
    """Registers every field as a child, so that None in `in_dims` can stand for a field that a real instance has."""

    def flatten(tree: object) -> tuple[list[object], None]:
        children = _fields(tree, names)
        if _holds_axes(children[0]):
            return children, None
        return [_ABSENT if child is None else child for child in children], None

    def unflatten(children: Iterable[object], _: None) -> object:
        return cls(**dict(zip(names, children, strict=True)))

    def flatten_with_keys(tree: object) -> tuple[list[Any], None]:
        return list(zip(map(pytree.GetAttrKey, names), flatten(tree)[0], strict=True)), None

    pytree.register_pytree_node(
        cls, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys, serialized_type_name=serialized_name
    )


def _holds_axes(first_field: object) -> bool:
    """Whether an instance is vmap's `in_dims`, and so has axes or None where a real instance has tensors.

    vmap checks each of those, so there None must stay a leaf.
    """
    if type(first_field) is dict and first_field:
        first_field = next(iter(first_field.values()))
    return first_field is None or type(first_field) is int


def register_subclass(cls: Any) -> None:
    """Makes a user's subclass a pytree at its first instance. Only then are its fields and registrations known."""

    def new(subclass: type, *_: object, **__: object) -> object:
        if not torch.compiler.is_dynamo_compiling():
            _register_once(subclass)
        return object.__new__(subclass)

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


def _with_tuples(value: object) -> object:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


# JSON gives tuples back as lists, and a loaded program would then refuse every input as having another structure.
_STORED_AS_JSON: dict[str, Any] = {
    "to_dumpable_context": json.dumps,
    "from_dumpable_context": lambda text: _with_tuples(json.loads(text)),
}


def _stored_by_key(registry: Registry[Any]) -> dict[str, Any]:
    """Returns hooks that store a spec as its key, because `torch.export` writes the structure of inputs as JSON."""

    def dump(context: _Context) -> list[object]:
        (spec,), present = context
        return [spec.key, present]

    def restore(data: list[Any]) -> _Context:
        key, present = data
        return (registry.of_exported_program(key),), tuple(present)

    return {"to_dumpable_context": dump, "from_dumpable_context": restore}
