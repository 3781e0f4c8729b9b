"""Frozen dataclasses as pytrees, for optree and for torch alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar, dataclass_transform

import optree
import torch
from torch import Tensor

from pure_embed_kernels.torch_private import pytree

from .interning import Registry

NAMESPACE = "pure_embed"
T = TypeVar("T")


class Movable:
    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> Self:
        """This value with its tensors on `device`. Those that are there already are shared, not copied."""
        target = torch.device(device)  # refuses a dtype, which would ruin ids and counters
        return pytree.tree_map_only(Tensor, lambda leaf: leaf.to(target, non_blocking=non_blocking), self)

    def pin_memory(self) -> Self:
        """For `DataLoader(pin_memory=True)`."""
        return pytree.tree_map_only(Tensor, Tensor.pin_memory, self)


@dataclass_transform(frozen_default=True, eq_default=False)
def node(*, static: tuple[str, ...] = (), registry: Registry[Any] | None = None) -> Callable[[type[T]], type[T]]:
    """Makes a class a frozen dataclass and a pytree. The `static` fields come first, and are no leaves.

    With a `registry`, the one static field is an object of it.
    """

    def register(cls: Any) -> Any:
        cls = dataclasses.dataclass(frozen=True, eq=False, repr=cls.__repr__ is object.__repr__)(cls)
        names = tuple(field.name for field in dataclasses.fields(cls))[len(static) :]

        def flatten(tree: Any) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(tree, name) for name in names], tuple([getattr(tree, name) for name in static])

        def unflatten(fixed: Any, children: Iterable[Any]) -> Any:
            return cls(*fixed, *children)

        # torch takes None for a leaf, which `torch.func` then refuses. So an absent field goes into the structure.
        def flatten_present(tree: Any) -> tuple[list[Any], tuple[Any, ...]]:
            children, fixed = flatten(tree)
            present = tuple([child is not None for child in children])
            return [child for child in children if child is not None], (fixed, present)

        def unflatten_present(children: Iterable[Any], context: tuple[Any, ...]) -> Any:
            (fixed, present), remaining = context, iter(children)
            return cls(*fixed, *[next(remaining) if there else None for there in present])

        def flatten_with_keys(tree: Any) -> tuple[list[Any], tuple[Any, ...]]:
            children, context = flatten_present(tree)
            keys = [pytree.GetAttrKey(name) for name in names if getattr(tree, name) is not None]
            return list(zip(keys, children, strict=True)), context

        pytree.register_pytree_node(
            cls,
            flatten_present,
            unflatten_present,
            flatten_with_keys_fn=flatten_with_keys,
            serialized_type_name=f"pure_embed.{cls.__name__}",
            **({} if registry is None else _stored_by_key(registry)),
        )
        optree.register_pytree_node(
            cls,
            lambda tree: (*flatten(tree), names),
            unflatten,
            path_entry_type=optree.GetAttrEntry,
            namespace=NAMESPACE,
        )
        return cls

    return register


def _stored_by_key(registry: Registry[Any]) -> dict[str, Any]:
    """`torch.export` writes the structure of a program's inputs as JSON."""

    def dump(context: tuple[Any, ...]) -> list[Any]:
        (spec,), present = context
        return [spec.key, present]

    def restore(data: list[Any]) -> tuple[Any, ...]:
        key, present = data
        return (registry.get(key),), tuple(present)

    return {"to_dumpable_context": dump, "from_dumpable_context": restore}
