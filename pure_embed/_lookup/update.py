"""Defines `update`, which fuses the backward pass of a lookup with the optimizer's step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from pure_embed_kernels import devices
from pure_embed_kernels.call.key_index import UnseenKeys
from pure_embed_kernels.operators import call_sites, differentiable, ops
from pure_embed_kernels.private_torch.modes import is_compiling

from .._base.derivative_ends import detached_unless
from .._base.errors import listed, warn_if_large
from .._base.numbers import as_condition
from .._base.torch_modes import never_in_inference_mode
from .._base.tracing import static
from .._history import under_vmap, update_buffers
from .._history.rewind import for_torch, pinned
from .._ids.containers import Ids, Packed
from .._ids.pack import pack_for_one_call
from .._optim.trace_rules import require_unchanged
from .._tables.apply_schedules import scheduled
from .._tables.call_plan import plan_of
from .._tables.growth import growing
from .._tables.spec import SPECS
from .._tables.state import Embeddings, WithTables, embeddings_of, with_embeddings
from .activation_gradients import EntryGrads, as_matrix, for_operator, in_order, tensors_of
from .dispatch import CallPath, OperatorCall, cached_call, opaque_call


def update(
    emb: WithTables, ids: Ids, grads: Mapping[str, Tensor] | Tensor, *, where: Tensor | None = None
) -> WithTables:
    """The state after one optimizer step on the rows that `ids` name. `emb` stays as it is.

    Args:
        emb: The state to step from.
        ids: As for `lookup`.
        grads: The gradient of the loss with respect to what `lookup(emb, ids)` gives: a dict or, if that was joined,
            one tensor.
        where: One boolean. If it is false, the result equals `emb`, and no step is counted.

    Returns:
        The next state, of the same type as `emb`. Only its tables have changed.

    Example:
        >>> emb = pe.init({"t": pe.Table(2, 1, init_scale=0)}, {"f": pe.Feature("t")}, pe.sgd(0.5))
        >>> later = pe.update(emb, {"f": torch.tensor([1, 1])}, {"f": torch.ones(2, 1)})
        >>> later.table("t")[1].item(), int(later.step), int(emb.step)
        (-1.0, 1, 0)
    """
    if type(emb) is not Embeddings:
        return with_embeddings(emb, update(embeddings_of(emb), ids, grads, where=where))
    packed = pack_for_one_call(emb, ids)  # type: ignore[arg-type]
    return update_packed(emb, packed, in_order(packed, grads), where)  # type: ignore[arg-type, return-value]


def update_packed(emb: Embeddings, ids: Packed, grads: EntryGrads, where: Tensor | None) -> Embeddings:
    if not emb._spec.can_grow or is_compiling():
        return _updated(emb, ids, grads, where)
    return growing(lambda grown: _updated(grown, ids, grads, where), emb)


def _updated(emb: Embeddings, ids: Packed, grads: EntryGrads, where: Tensor | None) -> Embeddings:
    *results, counters = _updated_leaves(scheduled(emb, updating=True), ids, grads, where)
    if len(results) == len(emb._buffers):
        return Embeddings(emb._spec, tuple(results), emb._hyper, counters)
    buffers = list(emb._buffers)
    for index, result in zip(_written_buffers(emb._key, ids._form), results, strict=True):
        buffers[index] = result
    return Embeddings(emb._spec, tuple(buffers), emb._hyper, counters)


@static
def _written_buffers(spec_key: str, plan_key: str) -> tuple[int, ...]:
    return plan_of(SPECS[spec_key], plan_key).invocation(updating=True).buffers


class _Update(OperatorCall):
    def __init__(self, options: tuple[bool, UnseenKeys], emb: Embeddings, ids: Packed, *grads: Tensor) -> None:
        joined, unseen_keys = options
        super().__init__(emb, ids, grads, updating=True, joined=joined, unseen_keys=unseen_keys)
        self.site: call_sites.UpdateSite | None = None
        # The gradients' indices in the operator's order. It is set once they are seen to need no check or conversion.
        self.order: list[int] | None = None

    def matrices(self, emb: Embeddings, ids: Packed, grads: EntryGrads) -> list[Tensor]:
        """Returns the gradients as the operator takes them."""
        given = tensors_of(grads)
        if self.order is not None:
            return [as_matrix(given[index]) for index in self.order]
        is_joined = self.layout.joined_width > 0
        matrices = for_operator(emb, self.plan, ids, grads, joined=is_joined)
        is_split = isinstance(grads, Tensor) and not is_joined
        if self.is_kept and not is_split and not self.plan.clips_gradients:
            order = [0] if is_joined else [entry for group_plan in self.plan.groups for entry in group_plan.entries]
            if all(_is_unconverted(given[index], matrix) for index, matrix in zip(order, matrices, strict=True)):
                self.order = order
        return matrices

    def run_kernels(
        self,
        buffers: Sequence[Tensor],
        operands: Sequence[Tensor],
        counters: Tensor,
        grads: Sequence[Tensor],
        where: Tensor | None,
    ) -> list[Tensor]:
        if where is not None or not self.is_kept:
            return update_buffers.update(self.layout, buffers, operands, counters, grads, where)
        site = self.site
        if site is None or not site.is_current():
            site = self.site = call_sites.find_update_site(self.layout, buffers, operands, counters, grads, None)[0]
        return update_buffers.update(self.layout, buffers, operands, counters, grads, None, site=site)


def _is_unconverted(grad: Tensor, matrix: Tensor) -> bool:
    return grad.dtype == matrix.dtype and grad.layout == torch.strided and not grad.is_neg()


def _call_with_gradients(
    emb: Embeddings, ids: Packed, grads: EntryGrads, unseen_keys: UnseenKeys
) -> tuple[_Update, list[Tensor]]:
    call = cached_call(_Update, (isinstance(grads, Tensor), unseen_keys), emb, ids, *tensors_of(grads))
    return call, call.matrices(emb, ids, grads)


@opaque_call
@never_in_inference_mode
def _updated_leaves(emb: Embeddings, ids: Packed, grads: EntryGrads, where: Tensor | None) -> list[Tensor]:
    """Returns the buffers that the call writes, and last the counters."""
    if emb._spec.changeable_rules:
        require_unchanged(emb._spec.changeable_rules)
    call, matrices = _call_with_gradients(emb, ids, grads, UnseenKeys.FIRST_VALUES)
    buffers, operands, counters = call.buffers(emb._buffers), call.operands(emb, ids), emb._counters
    if where is not None:
        where = cast(Tensor, as_condition(where, counters.device))
        matrices = list(detached_unless(where, matrices))
    if call.runs_kernels:
        return call.run_kernels(buffers, operands, counters, matrices, where)
    if call.path is CallPath.UNWRAPPED and (
        results := under_vmap.update(call.layout, buffers, operands, counters, matrices, where)
    ):
        return results
    if call.reference is not differentiable:
        return call.reference.update(call.layout, buffers, operands, counters, matrices, where)
    # A graph's update is lowered to the hand-over. Every other one copies.
    if call.path is CallPath.REFERENCE or not is_compiling():
        _warn_of_copying(call, buffers, counters.device)
    buffers = for_torch(buffers)
    if call.path is not CallPath.REFERENCE:
        return ops.update(call.invocation.text, buffers, operands, counters, matrices, where)
    buffers = [buffer.to(counters.device) for buffer in buffers]  # a placed table may be on the host
    return differentiable.update(call.layout, buffers, operands, counters, matrices, where)


def _warn_of_copying(call: OperatorCall, buffers: Sequence[Tensor], device: torch.device) -> None:
    if call.path is not CallPath.REFERENCE:
        cause = "it is traced or functionalized, but not under pe.jit"
    elif devices.has_kernels(device):
        cause = "a derivative is being taken through it (does a parameter require grad?)"
    else:
        cause = "its device has no kernels"
    tables = listed(table.name for group in call.layout.groups for table in group.tables)
    for buffer in buffers:
        warn_if_large(buffer, f"An update of {tables} costs O(table), because {cause}.")


@opaque_call
def row_sums(emb: Embeddings, ids: Packed, grads: EntryGrads, squares: bool) -> list[Tensor]:
    """Returns the gradients that an update would give its rule. See `call_sites.row_sums`."""
    call, matrices = _call_with_gradients(emb, ids, grads, UnseenKeys.NUMBERED)
    buffers, operands = call.buffers(emb._buffers), call.operands(emb, ids)
    if call.runs_kernels:
        return call_sites.row_sums(call.layout, pinned(buffers), operands, emb._counters, matrices, squares)
    if call.path is not CallPath.REFERENCE:
        return ops.row_sums(call.invocation.text, for_torch(buffers), operands, emb._counters, matrices, squares)
    return call.reference.row_sums(call.layout, for_torch(buffers), operands, emb._counters, matrices, squares)
