"""Who else is using a leaf, and whether its memory may be written to."""

from __future__ import annotations

import threading
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels import torch_private
from pure_embed_kernels.places import place_of

SEEN = "a view of it, a NumPy array or an autograd graph is still alive, such as a result of `table()`"


class Claim:
    """The leaves that a running compiled call reads. Its kernels would crash on one that became a snapshot."""

    __slots__ = ("__weakref__", "donated", "leaves", "thread", "updates")

    def __init__(self, donated: bool = False) -> None:
        self.leaves: set[int] = set()  # by `id`
        self.donated = donated
        self.updates = 0  # so far in the call
        self.thread = threading.get_ident()
        # Weakly, so that no interrupt can leave a claim behind for good.
        _claims.append(weakref.ref(self, _claims.remove))

    def release(self) -> None:
        """Ends it now, as a traceback may keep this object alive."""
        self.leaves = set()
        self.thread = 0  # which no thread has, so that later updates do not take it for their own


_claims: list[weakref.ref[Claim]] = []


class Claims(NamedTuple):
    own: Claim | None  # this thread's latest
    others: list[Claim]


def live_claims() -> Claims:
    thread = threading.get_ident()
    own = None
    others = []
    for reference in _claims[:]:
        claim = reference()
        if claim is None:
            continue
        if claim.thread == thread:
            own = claim
        else:
            others.append(claim)
    return Claims(own, others)


def obstacle_to_writing(leaf: Tensor, claims: Claims) -> str | None:
    """Why the leaf's memory may not be written to, if so."""
    if not torch_private.can_hand_over():
        return f"torch {torch.__version__} lacks a function that the hand-over needs"
    if type(leaf) is not Tensor or leaf.requires_grad or leaf.is_inference():
        return "it requires grad, is a tensor subclass, or was made in inference mode"
    if torch_private.is_storage_held(leaf):
        return "its storage is in use, as it is during `torch.save`"
    storage = leaf.untyped_storage()
    if not leaf.is_contiguous() or storage.nbytes() != leaf.nbytes or leaf.is_neg():
        return "it is a view of another tensor"
    if (not storage.resizable() or (leaf.is_cpu and storage.is_shared())) and place_of(leaf) is None:
        return "its memory has been shared with NumPy, a file or another process"
    if torch_private.is_seen_elsewhere(leaf):
        return SEEN
    for claim in claims.others:
        if id(leaf) in claim.leaves:
            return "another thread is using it"
    return None
