"""How states are copied and pickled, so that the result is that state even while another thread trains on from it."""

from __future__ import annotations

import copy
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import torch
from torch import Tensor

from pure_embed_kernels.memory.allocation import duplicate
from pure_embed_kernels.memory.placement import before_host_access, place_of
from pure_embed_kernels.private_torch import pytree

from .rewind import pinned


def held_still(tensor: Tensor) -> Tensor:
    """A plain, detached alias, whose memory no update takes while it lives."""
    pins = pinned([tensor])
    before_host_access(pins)
    return pins[0].as_subclass(Tensor)


def _pin(leaf: Tensor) -> Tensor:
    return leaf if leaf.requires_grad else held_still(leaf)  # no update takes a leaf that requires grad


def _deep_copy(leaf: Tensor, memo: dict[int, Any]) -> Tensor:
    if not leaf.is_leaf and torch.is_grad_enabled():  # `deepcopy` would refuse it
        return leaf.clone()
    return copy.deepcopy(leaf, memo) if leaf.is_leaf and place_of(leaf) is None else duplicate(leaf)


class Picklable:
    """A state. Its class says in `_reduced` how to make it again from its leaves."""

    def __init_subclass__(cls) -> None:
        ForkingPickler.register(cls, cls._reduce_for_a_process)

    def _reduced(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return pytree.tree_map_only(Tensor, _pin, self)._reduced()

    def _reduce_for_a_process(self) -> tuple[Any, ...]:
        """torch moves what it sends into shared memory and frees the old block, which a kernel may be reading."""
        return pytree.tree_map_only(Tensor, lambda leaf: duplicate(_pin(leaf)), self)._reduced()

    def __copy__(self) -> Self:
        return pytree.tree_map(lambda leaf: leaf, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # The memo keeps each pin alive, and so the memory unchanged, until all of the copying is done.
        return pytree.tree_map_only(Tensor, lambda leaf: _deep_copy(_pin(leaf), memo), self)
