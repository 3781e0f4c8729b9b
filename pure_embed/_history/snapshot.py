"""Defines `Snapshot`, the tensor that a leaf turns into when a newer state takes its buffer, and rebuilds its rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels.memory.allocation import duplicate
from pure_embed_kernels.memory.placement import PLACE, place_of
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.modes import (
    NO_TORCH_FUNCTION,
    in_plain_torch,
    is_in_fake_mode,
    is_inside_compiler,
)
from pure_embed_kernels.private_torch.operators import written_arguments
from pure_embed_kernels.private_torch.tensors import are_seen_elsewhere, move_memory, placeholder_maker, swap, version

from .undo_store import Record, Store, holding, set_store

DONATED = (
    "This state was donated to a step made with pe.jit(..., donate=True), which wrote over its tables. "
    "Use the state that the step returned, or leave out donate=True to keep old states."
)
_OVERWRITTEN = (
    "This state is stored as its difference from another one, and a tensor of that state has since been modified "
    "in place. States are immutable: use pe.with_weights, or clone a tensor before writing to it."
)
_READ_ONLY = "The tensors of an earlier state cannot be modified in place. Clone this one first."
_NO_SAMPLE = (
    "torch.export cannot take a state that has since been updated as a sample input. "
    "Pass the newest state, or copy.deepcopy of this one. The program then takes both."
)
_WIDEST_FIRST = (torch.int64, torch.int32, torch.int16, torch.uint8)


class Snapshot(Tensor):
    """Reads as the tensor that it was. The first operation on it rebuilds that from the logs."""

    # A snapshot equals `newer` with the rows in `record` put back. Both are None once it is rebuilt, and also if it
    # was donated and no older snapshot depends on it.
    newer: Tensor | None = None
    record: Record | None = None
    buffer = 0  # its index among the record's buffers
    version = 0  # the count of in-place writes that its memory had
    whole: Tensor | None = None  # all its rows, once it is rebuilt
    alias: Tensor | None = None  # a second tensor on the memory of `whole`, so that no compiled update takes that
    donated = False
    store: Store

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if pytree.tree_any(is_snapshot, written_arguments(operation, args, kwargs)):
            raise RuntimeError(_READ_ONLY)
        args, kwargs = pytree.tree_map(lambda leaf: leaf.rebuilt if is_snapshot(leaf) else leaf, (args, kwargs))
        return operation(*args, **kwargs)

    @property
    def rebuilt(self) -> Tensor:
        if getattr(self, "donated", False):
            raise RuntimeError(DONATED)
        alias = getattr(self, "alias", None)
        if alias is not None:
            return alias
        return holding([self], _alias_of_rebuilt, self)

    def entries(self) -> list[tuple[Tensor, Tensor]]:
        """Returns the rows in which it differs from `newer`, in the order in which they must be put back."""
        return [] if self.record is None else self.record.entries(self.buffer)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["rebuilt"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: object) -> Tensor:
        like = inner["rebuilt"]
        snapshot = placeholder_maker(like)(Snapshot)
        snapshot.whole = snapshot.alias = like
        return snapshot

    def _stable_hash_for_caching(self) -> str:
        return repr((self.shape, self.dtype, self.device, self.requires_grad))

    def __setitem__(self, index: object, value: object) -> None:
        raise RuntimeError(DONATED if self.donated else _READ_ONLY)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<donated tensor of shape {list(self.shape)}>" if self.donated else repr(self.rebuilt)


def is_snapshot(tensor: object) -> bool:
    return isinstance(tensor, Snapshot)


def take_memory(
    leaves: Sequence[Tensor],
    placeholder_makers: Iterable[Callable[[type[Snapshot]], Snapshot]],
    store: Store,
    record: Record | None,
    first_buffer: int = 0,
    donated: bool = False,
) -> list[Tensor] | None:
    """Turns `leaves` into snapshots, and returns the tensors that now have their memory.

    If another thread has just made a view of one, they all stay as they are, and the result is None.
    """
    taken: list[Tensor] = [make_hollow(Snapshot) for make_hollow in placeholder_makers]
    attributes: list[dict[str, object]] = []
    for buffer, leaf, newer in zip(itertools.count(first_buffer), leaves, taken):
        attributes.append(
            {"store": store, "record": record, "buffer": buffer, "newer": newer, "version": leaf._version}
        )
    if donated or store.place is not None:
        for leaf, fields in zip(leaves, attributes, strict=True):
            fields["donated"] = donated
            fields[PLACE] = place_of(leaf)
            if record is None:
                fields["newer"] = None
    move_memory(leaves, taken, attributes)
    if not are_seen_elsewhere(taken):
        return taken
    swap(leaves, taken)
    for fields in attributes:
        fields.clear()  # after the swap back, "newer" would make a reference cycle
    return None


class Chain(NamedTuple):
    snapshots: list[Snapshot]  # each is a log against the next, and the last against the root
    root: Tensor  # it has all its rows, being a plain tensor, or a snapshot that has been rebuilt


def path_to_root(leaf: Tensor) -> Chain:
    snapshots = []
    while isinstance(leaf, Snapshot) and leaf.whole is None:
        if leaf.newer is None:
            raise RuntimeError(DONATED)
        if leaf.version != writes_to(leaf.newer):
            raise RuntimeError(_OVERWRITTEN)
        snapshots.append(leaf)
        leaf = leaf.newer
    return Chain(snapshots, leaf)


def writes_to(leaf: Tensor) -> int:
    """Returns the count of in-place writes to a leaf's memory. Kernels do not raise it, so only users' writes count."""
    if not isinstance(leaf, Snapshot):
        return version(leaf)
    return leaf.version if leaf.whole is None else version(leaf.whole)


def as_rows(buffer: Tensor) -> Tensor:
    """Returns the buffer as a matrix, because logs number the rows across all members of a stack."""
    return buffer.view(-1, buffer.shape[-1])


def put_rows(buffer: Tensor, numbers: Tensor, values: Tensor) -> None:
    # torch copies element by element, so the widest dtype is the quickest. Integers also keep the bits of a NaN.
    row_bytes = buffer.shape[-1] * buffer.itemsize
    wide = next(dtype for dtype in _WIDEST_FIRST if row_bytes % dtype.itemsize == 0)
    as_rows(buffer).view(wide).index_copy_(0, numbers.to(buffer.device), values.to(buffer.device).view(wide))


@in_plain_torch
def _alias_of_rebuilt(leaf: Tensor) -> Tensor:
    if not isinstance(leaf, Snapshot):  # another thread has just brought it back
        return leaf.detach()
    if leaf.alias is None:
        leaf.whole = _rebuild(leaf)
        leaf.alias = leaf.whole.detach()
        leaf.newer = leaf.record = None
    return leaf.alias


def _rebuild(snapshot: Snapshot) -> Tensor:
    """Returns a copy that replaces the memory that `snapshot` had, also for the older snapshots that depend on it."""
    snapshots, root = path_to_root(snapshot)
    whole = duplicate(root.whole if isinstance(root, Snapshot) and root.whole is not None else root)
    for older in reversed(snapshots):
        for numbers, values in older.entries():
            put_rows(whole, numbers, values)
    whole = whole.data  # this resets the count of writes, which the next line sets to what it was
    torch.autograd.graph.increment_version([whole] * snapshot.version)
    set_store(whole, snapshot.store)
    return whole


def settle(leaf: Tensor) -> None:
    """Makes a snapshot a plain tensor again, with memory of its own."""
    holding([leaf], _settle, leaf)


@in_plain_torch
def _settle(leaf: Tensor) -> None:
    if isinstance(leaf, Snapshot):
        plain = leaf.rebuilt.detach()
        plain.requires_grad = leaf.requires_grad  # `requires_grad_` is refused under `torch.func`
        swap([leaf], [plain])


def _settling(name: str) -> Callable[..., object]:
    """Returns a version of the `Tensor` method `name` that first makes a snapshot plain."""

    def method(self: Tensor, *args: object, **kwargs: object) -> object:
        # The compiler calls some of these while it describes an input, which must not change class then.
        if type(self) is Snapshot and not is_inside_compiler():
            if name == "untyped_storage" and is_in_fake_mode():  # only `torch.export` describes an input there
                raise ValueError(_NO_SAMPLE)
            settle(self)
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


# These methods reach a tensor's memory, or keep its identity, without going through an operator.
for _name in (
    *("numpy", "tolist", "data_ptr", "untyped_storage", "storage", "share_memory_", "is_shared", "requires_grad_"),
    *("detach", "__array__", "__deepcopy__", "__reduce_ex__", "__dlpack__", "__format__"),
):
    setattr(Snapshot, _name, _settling(_name))
