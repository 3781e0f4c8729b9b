"""A dict of ids that carries its own packed form."""

from __future__ import annotations

from typing import Any

import optree

from pure_embed_kernels.torch_private import pytree

from .._base.tree import NAMESPACE


class Prepacked(dict[str, Any]):
    """A step's ids, with the packed form that `jit` made outside the graph. Changing the dict drops that."""

    key: str | None
    packed: Any

    def __setitem__(self, name: str, ids: Any) -> None:
        self.key = None
        super().__setitem__(name, ids)

    def __delitem__(self, name: str) -> None:
        self.key = None
        super().__delitem__(name)

    def pop(self, *arguments: Any) -> Any:
        self.key = None
        return super().pop(*arguments)

    def update(self, *arguments: Any, **named: Any) -> None:
        self.key = None
        super().update(*arguments, **named)

    def __ior__(self, more: Any) -> Any:  # type: ignore[misc]
        self.update(more)
        return self

    def popitem(self) -> Any:
        self.key = None
        return super().popitem()

    def clear(self) -> None:
        self.key = None
        super().clear()

    def setdefault(self, name: str, ids: Any = None) -> Any:
        self.key = None
        return super().setdefault(name, ids)


def _flatten(ids: Any) -> Any:
    return list(ids.values()), tuple(ids)


def _as_dict(names: Any, values: Any) -> Any:
    return dict(zip(names, values, strict=True))


pytree.register_pytree_node(Prepacked, _flatten, lambda values, names: _as_dict(names, values))
optree.register_pytree_node(Prepacked, _flatten, _as_dict, namespace=NAMESPACE)
