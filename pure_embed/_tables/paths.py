"""Chooses the path of a call, and gathers the arguments of its operator."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels import back_ends, torch_private
from pure_embed_kernels.call.keying import Newcomers

from .._base.marks import opaque
from .._history.rewind import bring_all_back
from .._history.snapshot import Snapshot
from .ids import Packed
from .packing import pack_features
from .plan import CallPlan, Invocation, plan_for_entries, plan_of
from .spec import SPECS
from .state import Embeddings, require_one

F = TypeVar("F", bound=Callable[..., Any])


def opaque_call(function: F) -> F:
    """`opaque` for a function of a state, packed ids and then plain values. Only the fields of those enter a graph."""

    @functools.wraps(function)
    def from_fields(state: Sequence[Any], ids: Sequence[Any], *others: object) -> object:
        form, shapes, tensors, weights = ids
        key, *leaves = state
        return function(Embeddings(SPECS[key], *leaves), Packed(form, shapes, (), tensors, weights), *others)

    in_graph = opaque(from_fields)

    @functools.wraps(function)
    def call(emb: Embeddings, ids: Packed, *others: object) -> object:
        if not is_dynamo_compiling():
            return function(emb, ids, *others)
        # The counts are left out: they change from batch to batch, and a graph would guard each.
        state = emb._key, emb._buffers, emb._hyper, emb._counters
        return in_graph(state, (ids._form, ids._shapes, ids._ids, ids._weights), *others)

    return call  # type: ignore[return-value]


class CallPath(enum.Enum):
    KERNELS = "at once, with the hand-over"
    OPERATOR = "as a functional operator, for a trace or a transform to see"
    REFERENCE = "in plain torch, which is differentiable and runs on any device"


class OperatorCall(NamedTuple):
    path: CallPath
    plan: CallPlan
    invocation: Invocation
    buffers: list[Tensor]
    operands: list[Tensor]


def operator_call(
    emb: Embeddings, ids: Packed, *, updating: bool, joined: bool, newcomers: Newcomers, grads: Sequence[object] = ()
) -> OperatorCall:
    """The reference path and sharded tables take neither a matrix of ids nor joined activations.

    So for them a matrix is packed here, and the caller must see from the layout whether it is to join by itself.
    """
    require_one(emb)
    plan = plan_of(emb._key, ids._form)
    invocation = plan.invocation(
        updating=updating, joined=joined and len(plan.compute_dtypes) == 1, newcomers=newcomers
    )
    buffers = [emb._buffers[i] for i in invocation.buffers]
    hyper = [_hyper_of(emb, part.group_index, updating) for part in plan.parts]
    path = _path(plan, emb._counters, itertools.chain(buffers, hyper, ids._weights, grads))
    if path is CallPath.KERNELS and not updating and Snapshot in map(type, buffers):
        bring_all_back([buffer for part in plan.parts for buffer in emb._buffers[part.group.buffers]])
    if path is CallPath.REFERENCE or plan.spec.ranks:
        ids = without_matrix(emb, ids)
        plan = plan_of(emb._key, ids._form)
        invocation = plan.invocation(updating=updating, newcomers=newcomers)
    return OperatorCall(path, plan, invocation, buffers, _operands(plan, hyper, ids, emb._counters.device))


def without_matrix(emb: Embeddings, ids: Packed) -> Packed:
    plan = plan_of(emb._key, ids._form)
    if not plan.is_matrix:
        return ids
    return pack_features(emb._key, plan_for_entries(emb._key, plan.entries).form, emb._counters, ids._ids[0].unbind(1))


def _path(plan: CallPlan, counters: Tensor, inputs: Iterable[object]) -> CallPath:
    tensors = (each for each in inputs if isinstance(each, Tensor))
    if not back_ends.has_kernels(counters.device) or torch_private.is_tracked(tensors):
        plan.spec.require_whole("differentiated, or run on a device without kernels")
        return CallPath.REFERENCE
    return CallPath.KERNELS if torch_private.is_plain_eager() else CallPath.OPERATOR


def _hyper_of(emb: Embeddings, group_index: int, updating: bool) -> Tensor:
    hyper = emb._hyper[group_index]
    if updating or emb._spec.groups[group_index].layout.rows.read:
        return hyper
    if hyper.requires_grad or not torch_private.is_plain_eager():
        return hyper.detach()  # this lookup does not read it, so it is no reason for the reference path
    return hyper


def _operands(plan: CallPlan, hyper: Sequence[Tensor], ids: Packed, device: torch.device) -> list[Tensor]:
    """In the order that `GroupSpans` describes."""
    if plan.parts and ids._ids[0].device != device:
        name = plan.parts[0].features[0].name
        raise ValueError(f"The ids of feature {name!r} are on {ids._ids[0].device}, but the tables are on {device}.")
    if not plan.is_matrix:
        return list(itertools.chain.from_iterable(zip(hyper, ids._ids, ids._weights, strict=True)))
    (matrix,) = ids._ids
    if matrix.dim() == 2:
        matrix = matrix.unsqueeze(-1)
    return [operand for each in hyper for operand in (each, matrix)]


def for_torch(buffers: list[Tensor]) -> list[Tensor]:
    """Brings snapshots back before torch's own operations meet them, which would rebuild them by copying."""
    if Snapshot in map(type, buffers) and not torch_private.is_inside_compiler():
        bring_all_back(buffers, keep=set(map(id, buffers)))
    return buffers
