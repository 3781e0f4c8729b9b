"""The tensor that a leaf turns into when a newer state takes its buffer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels import torch_private as private
from pure_embed_kernels.memory import duplicate
from pure_embed_kernels.torch_private import pytree

from .records import LOCK, Undo, restamping

DONATED = (
    "This state was donated to a step made with pe.jit(..., donate=True), which wrote over its tables. "
    "Use the state that the step returned, or leave out donate=True to keep old states."
)
_OVERWRITTEN = (
    "This state is stored as its difference from another one, and a tensor of that state has since been modified "
    "in place. States are immutable: use pe.with_weights, or clone a tensor before writing to it."
)
_READ_ONLY = "The tensors of an earlier state cannot be modified in place. Clone this one first."


class Snapshot(Tensor):
    """Reads as the tensor that it was. The first operation on it rebuilds that from the logs."""

    undo: Undo | None = None
    whole: Tensor | None = None  # once rebuilt
    alias: Tensor | None = None  # of `whole`: as the memory is seen twice, no compiled update takes it from here
    donated = False

    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if pytree.tree_any(is_snapshot, private.written_arguments(operation, args, kwargs)):
            raise RuntimeError(_READ_ONLY)
        args, kwargs = pytree.tree_map(lambda x: x.rebuilt if is_snapshot(x) else x, (args, kwargs))
        return operation(*args, **kwargs)

    @property
    def rebuilt(self) -> Tensor:
        if getattr(self, "donated", False):
            raise RuntimeError(DONATED)
        alias = getattr(self, "alias", None)
        if alias is not None:
            return alias
        with LOCK, private.plain_torch():
            if not is_snapshot(self):  # another thread has just brought it back
                return self.detach()
            if self.alias is None:
                whole = _rebuild(self)
                self.whole, self.alias, self.undo = whole, whole.detach(), None
            return self.alias

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["rebuilt"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> Tensor:
        snapshot = private.hollow_like(Snapshot, inner["rebuilt"])
        snapshot.whole = snapshot.alias = inner["rebuilt"]
        return snapshot

    def _stable_hash_for_caching(self) -> str:
        return repr((self.shape, self.dtype, self.device, self.requires_grad))

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError(DONATED if self.donated else _READ_ONLY)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<donated tensor of shape {list(self.shape)}>" if self.donated else repr(self.rebuilt)


def is_snapshot(tensor: Any) -> bool:
    return isinstance(tensor, Snapshot)


def path_to_root(leaf: Any) -> list[Any]:
    """`leaf`, the leaf that it is a log against, and so on to the first that has all its rows."""
    path = [leaf]
    while is_snapshot(leaf) and leaf.whole is None:
        if leaf.undo is None:
            raise RuntimeError(DONATED)
        if not leaf.undo.link.is_intact():
            raise RuntimeError(_OVERWRITTEN)
        path.append(leaf := leaf.undo.link.leaf)
    return path


def as_rows(buffer: Tensor) -> Tensor:
    """As logs number them: across the members of a stacked buffer."""
    return buffer.view(-1, buffer.shape[-1])


def put_rows(buffer: Tensor, numbers: Tensor, values: Tensor) -> None:
    # torch copies element by element, so the widest are the quickest.
    wide = torch.complex128 if buffer.shape[-1] * buffer.itemsize % 16 == 0 else buffer.dtype
    as_rows(buffer).view(wide).index_copy_(0, numbers, values.view(wide))


def _rebuild(snapshot: Snapshot) -> Tensor:
    *older, root = path_to_root(snapshot)
    whole = duplicate(root.whole if is_snapshot(root) else root)
    for each in reversed(older):
        put_rows(whole, *each.undo.log.entries(each.undo.buffer))
    return whole


def settle(leaf: Any) -> None:
    """Makes a snapshot a plain tensor again, with memory of its own."""
    with LOCK, private.plain_torch():
        if is_snapshot(leaf):
            plain = leaf.rebuilt.detach().requires_grad_(leaf.requires_grad)
            private.swap(leaf, plain, *restamping(leaf, plain))


def _settling(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        # The compiler calls some of these while it describes an input, which must not change class then.
        if type(self) is Snapshot and not private.is_inside_compiler():
            settle(self)
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


# These reach for a tensor's memory, or keep its identity, without going through an operator.
for _name in (
    *("numpy", "tolist", "data_ptr", "untyped_storage", "storage", "share_memory_", "is_shared", "requires_grad_"),
    *("detach", "__array__", "__deepcopy__", "__reduce_ex__", "__dlpack__", "__format__"),
):
    setattr(Snapshot, _name, _settling(_name))
