"""Takes batches from an iterable, in lists of limited size."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeGuard

import torch
from torch import Tensor

from pure_embed_kernels.private_torch import pytree

from .._base.errors import described
from .._base.from_arrays import is_array, is_sparse_matrix
from .._base.pytrees import PyTree
from .._dense.state import Dense
from .._tables.state import Embeddings

# A list ends at whichever limit it reaches first.
_MOST_BATCHES = 256
_MOST_BYTES = 64 << 20


def is_stream(batches: object) -> TypeGuard[Iterable[PyTree]]:
    """Whether it gives batches one by one, and is neither a pytree of them nor an array."""
    if not isinstance(batches, Iterable) or isinstance(batches, Tensor | str | bytes):
        return False
    if isinstance(batches, Mapping) and pytree.tree_is_leaf(batches):
        raise TypeError(f"The batches are {described(batches)}, which torch does not take apart. Pass dict(batches).")
    return pytree.tree_is_leaf(batches) and not is_array(batches) and not is_sparse_matrix(batches)


def lists_of(batches: Iterable[PyTree], ending_every: int | None = None) -> Iterator[list[PyTree]]:
    """Yields lists of copied batches, as a loader may fill the same memory again.

    A list also ends whenever the count of all batches so far is a multiple of `ending_every`.
    """
    chunk: list[PyTree] = []
    size = 0
    for number, batch in enumerate(batches, start=1):
        leaves, structure = pytree.tree_flatten(batch, is_leaf=_is_a_state)
        chunk.append(pytree.tree_unflatten(list(map(_copied, leaves)), structure))
        size += sum(getattr(leaf, "nbytes", 0) for leaf in leaves if not _is_sparse(leaf))
        if len(chunk) == _MOST_BATCHES or size >= _MOST_BYTES or (ending_every and number % ending_every == 0):
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _is_a_state(node: object) -> bool:
    return isinstance(node, Embeddings | Dense)


def _copied(leaf: object) -> object:
    """Copies all but a state, which never changes. Even an object that is no pytree may hold tensors."""
    if isinstance(leaf, Tensor):
        return leaf.clone()
    return leaf if _is_a_state(leaf) else copy.deepcopy(leaf)


def _is_sparse(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout != torch.strided
