"""Reads and pools rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, overload

import torch
from torch import Tensor

from pure_embed_kernels import differentiable, fused, ops
from pure_embed_kernels.call.keying import Newcomers

from .._base.marks import is_exporting
from .._history.rewind import pinned
from . import export
from .activations import joined_shape
from .ids import Ids, Packed
from .pack import borrowed, named_ids, names_of
from .packing import output_shapes
from .paths import CallPath, OperatorCall, for_torch, opaque_call, operator_call
from .plan import plan_of
from .scheduling import scheduled
from .state import Embeddings, require_embeddings

UnseenRows: TypeAlias = Literal["first", "zeros"]
_NEWCOMERS = {"first": Newcomers.FIRST_VALUES, "zeros": Newcomers.ZEROS}


@overload
def lookup(
    emb: Embeddings,
    ids: Ids,
    *,
    dtype: torch.dtype | None = None,
    unseen: UnseenRows = "first",
    joined: Literal[False] = False,
) -> dict[str, Tensor]: ...
@overload
def lookup(
    emb: Embeddings, ids: Ids, *, dtype: torch.dtype | None = None, unseen: UnseenRows = "first", joined: Literal[True]
) -> Tensor: ...
@overload
def lookup(
    emb: Embeddings, ids: Ids, *, dtype: torch.dtype | None = None, unseen: UnseenRows = "first", joined: bool
) -> dict[str, Tensor] | Tensor: ...
def lookup(
    emb: Embeddings, ids: Ids, *, dtype: torch.dtype | None = None, unseen: UnseenRows = "first", joined: bool = False
) -> dict[str, Tensor] | Tensor:
    """The pooled rows of each feature in `ids`. An empty bag gives zeros.

    Args:
        emb: The state to read.
        ids: For any of the features, a `[bags]` or `[bags, length]` tensor or a `Jagged`. Or `Columns`, a TorchRec
            `KeyedJaggedTensor`, or what `pack` made of any of these.
        dtype: Of the result. By default float32, or float64 for such a table.
        unseen: The row of a key that a keyed table has not stored: the "first" value that it would train from, or
            "zeros". Either counts towards the length of its bag.
        joined: Return one tensor, with the features side by side on the last axis in the order of `ids`.

    Returns:
        For each feature `[bags, dim]` or, with no pooling, the shape of its ids and then `dim`.

    Example:
        >>> weights = {"t": torch.tensor([[1.0], [10.0]])}
        >>> emb = pe.init({"t": pe.Table(2, 1)}, {"f": pe.Feature("t")}, pe.sgd(), weights=weights)
        >>> pe.lookup(emb, {"f": torch.tensor([[0, 1], [1, 1]])})["f"].tolist()
        [[11.0], [20.0]]
    """
    require_embeddings(emb)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"A lookup's dtype must be a floating-point one, not {dtype!r}.")
    if unseen not in ("first", "zeros"):
        raise ValueError(f"A lookup's unseen must be 'first' or 'zeros', not {unseen!r}.")
    if is_exporting() and not isinstance(ids, Packed) and export.is_portable(emb._key):
        named = export.lookup(emb, named_ids(emb, ids))
        if joined:
            return _as(dtype, torch.cat(list(named.values()), -1))
        return {name: _as(dtype, rows) for name, rows in named.items()}
    packed = borrowed(emb, ids)
    emb = scheduled(emb, updating=False)
    if joined:
        return _as(dtype, _joined_activations(emb, packed, unseen))
    activations = _activations(emb, packed, unseen)
    if dtype is not None:
        activations = [rows.to(dtype) for rows in activations]
    return dict(zip(names_of(packed._form), activations, strict=True))


def _as(dtype: torch.dtype | None, rows: Tensor) -> Tensor:
    return rows if dtype is None else rows.to(dtype)


@opaque_call
def _activations(emb: Embeddings, ids: Packed, unseen: UnseenRows) -> list[Tensor]:
    call = operator_call(emb, ids, updating=False, joined=False, newcomers=_NEWCOMERS[unseen])
    return _by_entry(call, emb._counters, output_shapes(plan_of(emb._key, ids._form), ids))


@opaque_call
def _joined_activations(emb: Embeddings, ids: Packed, unseen: UnseenRows) -> Tensor:
    call = operator_call(emb, ids, updating=False, joined=True, newcomers=_NEWCOMERS[unseen])
    plan = plan_of(emb._key, ids._form)
    shape = joined_shape(plan, ids)
    if not call.invocation.layout.joined_width:
        return torch.cat(_by_entry(call, emb._counters, output_shapes(plan, ids)), -1)
    (rows,) = _run(call, emb._counters, [math.prod(shape[:-1])])
    return rows if len(shape) == 2 else rows.view(shape)


def _by_entry(call: OperatorCall, counters: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    parts = call.plan.parts
    if not parts:
        return []
    sizes = [[math.prod(shapes[i]) for i in part.entries] for part in parts]
    outputs = _run(call, counters, [sum(each) for each in sizes])
    activations = {}
    for part, output, its_sizes in zip(parts, outputs, sizes, strict=True):
        pieces = output.split_with_sizes(its_sizes) if len(its_sizes) > 1 else [output]
        for i, piece in zip(part.entries, pieces, strict=True):
            activations[i] = piece if len(shapes[i]) == 1 else piece.view(*shapes[i], piece.shape[-1])
    return [activations[i] for i in range(len(shapes))]


def _run(call: OperatorCall, counters: Tensor, bags: list[int]) -> list[Tensor]:
    if call.path is CallPath.KERNELS:
        return fused.lookup(call.invocation.layout, pinned(call.buffers), call.operands, counters, bags)
    operator = ops.lookup if call.path is CallPath.OPERATOR else differentiable.lookup
    return operator(call.invocation.text, for_torch(call.buffers), call.operands, counters, bags)
