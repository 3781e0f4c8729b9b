"""Checks a call, chooses its path and gathers its operator's arguments. Similar eager calls reuse that work."""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.call.key_index import UnseenKeys
from pure_embed_kernels.devices import has_kernels
from pure_embed_kernels.operators import differentiable
from pure_embed_kernels.private_torch.func_wrappers import vmap_and_grad_levels
from pure_embed_kernels.private_torch.modes import is_compiling
from pure_embed_kernels.private_torch.tensors import TensorGuard
from pure_embed_kernels.private_torch.transforms import (
    any_requires_grad,
    is_in_forward_mode,
    is_plain_eager,
    is_tracked,
)

from .._base.tracing import opaque
from .._ids.containers import Packed, check_matrix
from .._ids.packed_tensors import pack_features
from .._tables.call_plan import CallPlan, Invocation, plan_for_entries, plan_of
from .._tables.spec import SPECS
from .._tables.state import Embeddings, require_unstacked

F = TypeVar("F", bound=Callable[..., Any])


def opaque_call(function: F) -> F:
    """Makes a function of a state, packed ids and plain values `opaque`. A graph gets the fields of the first two."""

    @functools.wraps(function)
    def from_fields(state: Sequence[Any], ids: Sequence[Any], *others: object) -> object:
        plan_key, shapes, tensors, weights = ids
        key, *leaves = state
        return function(Embeddings(SPECS[key], *leaves), Packed(plan_key, shapes, (), tensors, weights), *others)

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
    UNWRAPPED = "at once too, on the tensors beneath the wrappers of an eager vmap or grad"
    OPERATOR = "as a functional operator, for a trace or a transform to see"
    REFERENCE = "in plain torch, which is differentiable and runs on any device"


class StandIn:
    """Takes the place of a buffer in the derivative of a `scan`. It is no tensor, so other uses of it fail."""

    reference: Any  # an object with the `lookup`, `update` and `row_sums` of `differentiable`, but for stand-ins


class OperatorCall:
    """All that follows from a call's plan and from its tensors' shapes, dtypes and devices. It holds no tensor.

    A matrix of ids is packed for the reference path and for sharded tables. The reference path does not join
    activations either, so a subclass must see from the layout whether it is to join them itself.
    """

    guard: Callable[..., bool]  # `cached_call` sets it, if it keeps the call
    is_kept = False

    def __init__(
        self,
        emb: Embeddings,
        ids: Packed,
        grads: Sequence[Tensor],
        *,
        updating: bool,
        joined: bool,
        unseen_keys: UnseenKeys,
    ) -> None:
        require_unstacked(emb)
        self.plan = plan = plan_of(emb._spec, ids._form)
        self.shapes = ids._shapes
        if plan.is_matrix:
            check_matrix(plan.entries, ids._ids[0])  # type: ignore[arg-type]  # a matrix has only features
        _check_device(plan, ids, emb.device)
        self.invocation: Invocation = plan.invocation(updating=updating, joined=joined, unseen_keys=unseen_keys)
        self.buffers = _picker(self.invocation.buffers)
        self.hyper = _picker(plan.group_indices)
        # Hyperparameters that a lookup does not read are no reason for the reference path.
        self.reads_hyper = [updating or group_plan.group.layout.rows.read is not None for group_plan in plan.groups]
        inputs = self._differentiable(emb, ids, grads)
        stand_in = next((value for value in inputs if isinstance(value, StandIn)), None)
        self.path = CallPath.REFERENCE if stand_in else _path(plan, emb.device, inputs)
        self.reference = stand_in.reference if stand_in else differentiable
        self.runs_kernels = self.path is CallPath.KERNELS
        self.takes_matrix = plan.is_matrix and self.path is not CallPath.REFERENCE and not plan.spec.ranks
        if self.path is CallPath.REFERENCE or plan.spec.ranks:
            joins = joined and self.path is not CallPath.REFERENCE
            packed_plan = plan_for_entries(emb._spec, plan.entries)
            self.invocation = packed_plan.invocation(updating=updating, joined=joins, unseen_keys=unseen_keys)
        self.adds_axis = plan.is_matrix and ids._ids[0].dim() == 2
        self.layout = self.invocation.layout

    def _differentiable(self, emb: Embeddings, ids: Packed, grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
        read_hyper = itertools.compress(self.hyper(emb._hyper), self.reads_hyper)
        return *self.buffers(emb._buffers), *read_hyper, *ids._weights, *grads

    def has_same_path(self, emb: Embeddings, ids: Packed, grads: Sequence[Tensor]) -> bool:
        """Checks what a guard cannot see: which transforms are in force, and whether one is taking a derivative."""
        return self.path is _path(self.plan, emb.device, self._differentiable(emb, ids, grads))

    def inputs(self, emb: Embeddings, ids: Packed, grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Returns every tensor that the call reads. The other groups' are left out, as there may be thousands."""
        return *ids._ids, *ids._weights, *grads, *self.buffers(emb._buffers), *self.hyper(emb._hyper), emb._counters

    def operands(self, emb: Embeddings, ids: Packed) -> list[Tensor]:
        """Returns the hyperparameters, ids and per-id weights in the order that `GroupSpans` describes."""
        hyper = self.hyper(emb._hyper)
        operands: list[Tensor] = []
        if self.takes_matrix:
            matrix = ids._ids[0].unsqueeze(-1) if self.adds_axis else ids._ids[0]
            for group_hyper in hyper:
                operands += group_hyper, matrix
            return operands
        if self.plan.is_matrix:
            ids = without_matrix(emb, ids)
        for group, group_hyper in enumerate(hyper):
            operands += group_hyper, ids._ids[group], ids._weights[group]
        return operands


C = TypeVar("C", bound=OperatorCall)


def cached_call(call_type: Callable[..., C], options: Hashable, emb: Embeddings, ids: Packed, *grads: Tensor) -> C:
    """Returns `call_type(options, emb, ids, *grads)`, or an earlier such call whose tensors were like these.

    Its guard is the only one that an eager call passes. The tensors that reach the kernels follow from the guarded
    ones, so a call that is kept may keep its site too.
    """
    plan = plan_of(emb._spec, ids._form)
    purpose = call_type, options, len(grads)
    if not is_in_forward_mode():
        for kept in plan.kept.get(purpose, ()):
            # The guard comes first, as comparing the symbolic sizes of a trace would fix them.
            is_alike = kept.guard(*kept.inputs(emb, ids, grads)) and kept.shapes == ids._shapes
            if is_alike and (kept.runs_kernels or kept.has_same_path(emb, ids, grads)):
                return kept
    call = call_type(options, emb, ids, *grads)
    inputs = call.inputs(emb, ids, grads)
    is_plain = call.runs_kernels and not any_requires_grad(*inputs)
    if (is_plain or call.path is CallPath.UNWRAPPED) and set(map(type, inputs)) == {Tensor}:
        of_any_length = () if plan.is_matrix else range(len(ids._ids) + len(ids._weights))
        call.guard = TensorGuard(inputs, of_any_length).check
        call.is_kept = True
        plan.keep(purpose, call)
    return call


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    """Returns a function that picks the items at `indices`. For one index, `itemgetter` alone gives no sequence."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def without_matrix(emb: Embeddings, ids: Packed) -> Packed:
    plan = plan_of(emb._spec, ids._form)
    if not plan.is_matrix:
        return ids
    return pack_features(emb._key, plan_for_entries(emb._spec, plan.entries).key, emb._counters, ids._ids[0].unbind(1))


def _path(plan: CallPlan, device: torch.device, inputs: Sequence[object]) -> CallPath:
    if not has_kernels(device) or is_tracked(value for value in inputs if isinstance(value, Tensor)):
        if plan.spec.ranks and is_compiling():
            raise ValueError(
                "A derivative of a sharded state cannot be compiled, as its sizes depend on the other ranks' ids. "
                "Take it outside pe.jit, or use pe.restrict first."
            )
        return CallPath.REFERENCE
    if is_plain_eager():
        return CallPath.KERNELS
    return CallPath.OPERATOR if vmap_and_grad_levels() is None else CallPath.UNWRAPPED


def _check_device(plan: CallPlan, ids: Packed, device: torch.device) -> None:
    if plan.groups and ids._ids[0].device != device:
        name = plan.groups[0].features[0].name
        raise ValueError(f"The ids of feature {name!r} are on {ids._ids[0].device}, but the tables are on {device}.")
