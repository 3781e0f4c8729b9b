"""The backward pass and the optimizer's step, fused."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from pure_embed_kernels import back_ends, differentiable, fused, ops
from pure_embed_kernels.call.keying import Newcomers
from pure_embed_kernels.places import place_of, refusal_to_copy

from .._base.errors import listed, warn_if_large
from .._base.marks import static
from .._base.modes import making_leaves
from .._base.numbers import as_condition
from .._history import step as history
from .._history.rewind import pinned
from .._optim.tracing import require_unchanged
from .activations import EntryGrads, for_operator, in_order, tensors_of
from .growth import growing
from .ids import Ids, Packed
from .pack import borrowed
from .paths import CallPath, OperatorCall, for_torch, opaque_call, operator_call
from .plan import plan_of
from .scheduling import scheduled
from .spec import SPECS
from .state import Embeddings, require_embeddings


def update(
    emb: Embeddings, ids: Ids, grads: Mapping[str, Tensor] | Tensor, *, where: Tensor | None = None
) -> Embeddings:
    """The state after one optimizer step on the rows that `ids` name. `emb` stays as it is.

    Args:
        emb: The state to step from.
        ids: As for `lookup`.
        grads: The gradient of the loss with respect to what `lookup(emb, ids)` gives: a dict or, if that was joined,
            one tensor.
        where: One boolean. If it is false, the result equals `emb`, and no step is counted.

    Returns:
        The next `Embeddings`.

    Example:
        >>> emb = pe.init({"t": pe.Table(2, 1, init_scale=0)}, {"f": pe.Feature("t")}, pe.sgd(0.5))
        >>> later = pe.update(emb, {"f": torch.tensor([1, 1])}, {"f": torch.ones(2, 1)})
        >>> later.table("t")[1].item(), int(later.step), int(emb.step)
        (-1.0, 1, 0)
    """
    require_embeddings(emb)
    packed = borrowed(emb, ids)
    return update_packed(emb, packed, in_order(packed, grads), where)


def update_packed(emb: Embeddings, ids: Packed, grads: EntryGrads, where: Tensor | None) -> Embeddings:
    if not _has_growing_tables(emb._key) or torch.compiler.is_compiling():
        return _updated(emb, ids, grads, where)
    return growing(lambda roomier: _updated(roomier, ids, grads, where), emb)


@static
def _has_growing_tables(key: str) -> bool:
    return bool(SPECS[key].growing)


def _updated(emb: Embeddings, ids: Packed, grads: EntryGrads, where: Tensor | None) -> Embeddings:
    *results, counters = _updated_leaves(scheduled(emb, updating=True), ids, grads, where)
    buffers = list(emb._buffers)
    for index, result in zip(_written_buffers(emb._key, ids._form), results, strict=True):
        buffers[index] = result
    return Embeddings(emb._spec, tuple(buffers), emb._hyper, counters)


@static
def _written_buffers(key: str, form: str) -> tuple[int, ...]:
    return plan_of(key, form).invocation(updating=True).buffers


def _call_with_gradients(
    emb: Embeddings, ids: Packed, grads: EntryGrads, newcomers: Newcomers
) -> tuple[OperatorCall, list[Tensor]]:
    call = operator_call(
        emb, ids, updating=True, joined=isinstance(grads, Tensor), newcomers=newcomers, grads=tensors_of(grads)
    )
    return call, for_operator(emb, ids, grads, joined=call.invocation.layout.joined_width > 0)


@opaque_call
@making_leaves
def _updated_leaves(emb: Embeddings, ids: Packed, grads: EntryGrads, where: Tensor | None) -> list[Tensor]:
    """The buffers that the call writes, and last the counters."""
    require_unchanged(emb._spec.changeable_rules)
    counters = emb._counters
    call, matrices = _call_with_gradients(emb, ids, grads, Newcomers.FIRST_VALUES)
    where = as_condition(where, counters.device)
    if call.path is CallPath.KERNELS:
        return history.update(call.invocation.layout, call.buffers, call.operands, counters, matrices, where)
    # A graph's update is lowered to the hand-over. Every other one copies.
    if call.path is CallPath.REFERENCE or not torch.compiler.is_compiling():
        _warn_of_copying(call, counters.device)
    operator = ops.update if call.path is CallPath.OPERATOR else differentiable.update
    return operator(call.invocation.text, for_torch(call.buffers), call.operands, counters, matrices, where)


def _warn_of_copying(call: OperatorCall, device: torch.device) -> None:
    if call.path is CallPath.OPERATOR:
        cause = "it is transformed but not under pe.jit"
    elif back_ends.has_kernels(device):
        cause = "a derivative is being taken through it (does a parameter require grad?)"
    else:
        cause = "its device has no kernels"
    tables = listed(table.name for group in call.invocation.layout.groups for table in group.tables)
    for buffer in call.buffers:
        if place := place_of(buffer):
            raise refusal_to_copy(f"A table among {tables}", place, f"an update makes new tables if {cause}")
        warn_if_large(buffer, f"An update of {tables} costs O(table), because {cause}.")


@opaque_call
def row_sums(emb: Embeddings, ids: Packed, grads: EntryGrads, squares: bool) -> list[Tensor]:
    """The gradients that an update would give its rule. See `fused.row_sums`."""
    call, matrices = _call_with_gradients(emb, ids, grads, Newcomers.NUMBERED)
    if call.path is CallPath.KERNELS:
        layout = call.invocation.layout
        return fused.row_sums(layout, pinned(call.buffers), call.operands, emb._counters, matrices, squares)
    operator = ops.row_sums if call.path is CallPath.OPERATOR else differentiable.row_sums
    return operator(call.invocation.text, for_torch(call.buffers), call.operands, emb._counters, matrices, squares)
