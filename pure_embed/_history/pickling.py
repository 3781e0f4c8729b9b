"""Copies and pickles states, so that the result is right even while another thread trains on from the original."""

from __future__ import annotations

import copy
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Self, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.memory.allocation import duplicate
from pure_embed_kernels.memory.placement import before_host_access, place_of
from pure_embed_kernels.private_torch import pytree

from .rewind import pinned

Reduced: TypeAlias = tuple[Callable[..., object], tuple[object, ...]]  # a function, and the arguments to call it with


def pinned_alias(tensor: Tensor) -> Tensor:
    """Returns a plain, detached alias. No update takes the tensor's memory while that alias lives."""
    pins = pinned([tensor])
    before_host_access(pins)
    return pins[0].as_subclass(Tensor)


def _pin(leaf: Tensor) -> Tensor:
    return leaf if leaf.requires_grad else pinned_alias(leaf)  # no update takes a leaf that requires grad


def _deep_copy(leaf: Tensor, memo: dict[int, object]) -> Tensor:
    if not leaf.is_leaf and torch.is_grad_enabled():  # `deepcopy` would refuse it
        return leaf.clone()
    return copy.deepcopy(leaf, memo) if leaf.is_leaf and place_of(leaf) is None else duplicate(leaf)


class Picklable:
    """The base of the state classes. Each says in `_reduced` how to make an instance again from its leaves."""

    def __init_subclass__(cls) -> None:
        ForkingPickler.register(cls, cls._reduce_for_a_process)

    def _reduced(self) -> Reduced:
        raise NotImplementedError

    def __reduce__(self) -> Reduced:
        return pytree.tree_map_only(Tensor, _pin, self)._reduced()

    def _reduce_for_a_process(self) -> Reduced:
        """Sends copies: torch moves a tensor to shared memory and frees the old block, which a kernel may read."""
        return pytree.tree_map_only(Tensor, lambda leaf: duplicate(_pin(leaf)), self)._reduced()

    def __copy__(self) -> Self:
        return pytree.tree_map(lambda leaf: leaf, self)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # The memo keeps each pin alive, and so the memory unchanged, until all of the copying is done.
        return pytree.tree_map_only(Tensor, lambda leaf: _deep_copy(_pin(leaf), memo), self)
