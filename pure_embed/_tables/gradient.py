"""The gradient of the tables as a value, which costs O(ids) however large they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels.call import layout as L

from .._base.errors import described
from .._base.marks import constant, opaque
from .._base.tree import node
from . import paths as _dispatch
from .ids import Ids, Packed, names_of
from .packing import pack, pack_entries, unpack
from .plan import plan_of
from .spec import SPECS
from .state import Embeddings, in_order, inputs, require_embeddings, update_entries


@node()
class Gradient:
    """Ids with the gradients of their activations. Gradients add and subtract, and multiply or divide by a number."""

    _ids: tuple[Packed, ...]
    _grads: tuple[tuple[Tensor, ...], ...]  # for each of `_ids`, one for each entry
    _faults: tuple[Tensor, ...] = ()  # counters of the bad ids that coalescing dropped

    def __add__(self, other: Gradient) -> Gradient:
        if not isinstance(other, Gradient):
            return NotImplemented
        return Gradient(self._ids + other._ids, self._grads + other._grads, self._faults + other._faults)

    def __radd__(self, other: int) -> Gradient:
        """For `sum`, which starts from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: Gradient) -> Gradient:
        return self + other * -1

    def __neg__(self) -> Gradient:
        return self * -1

    def __mul__(self, factor: float | Tensor) -> Gradient:
        if not (factor.dim() == 0 if isinstance(factor, Tensor) else isinstance(factor, int | float)):
            raise TypeError(f"A sparse gradient can be scaled by one number, not by {described(factor)}.")
        grads = tuple([tuple([grad * factor for grad in each]) for each in self._grads])
        return Gradient(self._ids, grads, self._faults)

    def __rmul__(self, factor: float | Tensor) -> Gradient:
        return self * factor

    def __truediv__(self, divisor: float | Tensor) -> Gradient:
        return self * (1 / divisor)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Gradient:
        """The compiler takes any operator with a tensor on one side for a torch function."""
        number, grad = args if isinstance(args[1], Gradient) else args[::-1]
        if function in (Tensor.mul, Tensor.__mul__, Tensor.__rmul__, Tensor.__imul__):
            return grad.__mul__(number)
        if function is Tensor.__rtruediv__ and grad is args[1]:
            return grad.__truediv__(number)
        return NotImplemented


def gradient(
    emb: Embeddings, ids: Ids, grads: Mapping[str, Tensor], *, tables: Mapping[str, Tensor] | None = None
) -> Gradient:
    """What `pe.update(emb, ids, grads)` would apply.

    Args:
        tables: Further `[rows, dim]` gradients by table name, as from an output layer that is tied to a table.
    """
    require_embeddings(emb)
    packed = pack(emb, ids)
    result = Gradient((packed,), (tuple(in_order(packed, grads)),))
    _check(result._grads[0], *inputs(emb, packed))
    if not tables:
        return result
    every_row = [torch.arange(_rows_of_tied(emb._key, name), device=emb.device) for name in tables]
    packed = pack_entries(emb, tuple([(name,) for name in tables]), every_row)
    _check(tuple(tables.values()), *inputs(emb, packed))
    return result + Gradient((packed,), (tuple(tables.values()),))


@opaque
def _check(grads: Sequence[Any], *arguments: Any) -> None:
    given = _dispatch.Inputs(*arguments)
    _dispatch.gradients(given, plan_of(given.key, given.form), grads, clip=False)


@constant
def _rows_of_tied(key: str, table: str) -> int:
    SPECS[key].place(table)
    if SPECS[key].placement(table) != "replicated":
        raise ValueError(f"Table {table!r} is used whole, so it must be placed 'replicated'.")
    if SPECS[key].tables[table].scale_grad_by_freq:
        raise ValueError(f"Table {table!r} scales gradients by frequency, which a gradient of the whole table has not.")
    return SPECS[key].tables[table].rows


def _joined(emb: Embeddings, grad: Gradient) -> tuple[Packed, Sequence[Tensor]]:
    """One call for all the parts, in which a feature may come several times."""
    require_embeddings(emb)
    if not isinstance(grad, Gradient):
        raise TypeError(f"Expected what pe.sparse.gradient made, not {described(grad)}.")
    if len(grad._ids) == 1:
        return grad._ids[0], grad._grads[0]
    entries, ids, grads = [], [], []
    for packed, its_grads in zip(grad._ids, grad._grads, strict=True):
        entries += list(names_of(packed._form))
        ids += unpack(emb._key, packed)
        grads += list(its_grads)
    return pack_entries(emb, tuple(entries), ids), grads


def update(emb: Embeddings, grad: Gradient, *, where: Tensor | None = None) -> Embeddings:
    """The state after one fused optimizer step on `grad`. Each row is updated once, however many parts name it."""
    new = update_entries(emb, *_joined(emb, grad), where)
    counters = new._counters
    for faults in grad._faults:
        counters = _with_faults(counters, faults)
    return Embeddings(new._key, new._buffers, new._hyper, counters)


def _with_faults(counters: Tensor, faults: Tensor) -> Tensor:
    field = torch.arange(counters.shape[-1], device=counters.device) - L.FAULTS
    is_worst = (field >= 0) & (field % L.FAULTS_WIDTH == L.WORST_ID)
    return torch.where(is_worst, torch.maximum(counters, faults), counters + faults)


def norm(emb: Embeddings, grad: Gradient) -> Tensor:
    """The 2-norm of the gradient of the tables that are not frozen, in float64. A row's parts are summed first."""
    packed, grads = _joined(emb, grad)
    squares = _dispatch.row_sums(grads, True, *inputs(emb, packed))[1::2]
    total = torch.zeros((), dtype=torch.float64, device=emb.device)
    for each in squares:
        total = total + each.sum(dtype=torch.float64)
    return safe_root(total)


def safe_root(x: Tensor) -> Tensor:
    """With slope 0 at 0."""
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt())


def is_finite(grad: Gradient) -> Tensor:
    """Whether no gradient or per-id weight in `grad` is infinite or NaN."""
    tensors = [each for grads in grad._grads for each in grads] + [each for ids in grad._ids for each in ids._weights]
    return all_finite(tensors)


def all_finite(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor.isfinite().all() for tensor in tensors]).all() if tensors else torch.tensor(True)


def rows(emb: Embeddings, grad: Gradient) -> dict[str, tuple[Tensor, Tensor]]:
    """For each table, `[n]` distinct row ids and their `[n, dim]` summed gradients.

    So that no size depends on the ids' values, n is their number, and the spare places have id -1 and zeros.
    """
    return _rows_and_faults(emb, grad)[0]


def _rows_and_faults(emb: Embeddings, grad: Gradient) -> tuple[dict[str, tuple[Tensor, Tensor]], Tensor]:
    packed, grads = _joined(emb, grad)
    *sums, counters = _dispatch.row_sums(grads, False, *inputs(emb, packed))
    found = {}
    for part, (start, tables) in enumerate(_tables_of(emb._key, packed._form)):
        for name, entries in tables:
            count = sum([packed._counts[i][0] for i in entries])
            found[name] = (sums[2 * part].narrow(0, start, count), sums[2 * part + 1].narrow(0, start, count))
            start = start + count
    field = torch.arange(counters.shape[-1], device=counters.device) - L.FAULTS
    is_worst = field % L.FAULTS_WIDTH == L.WORST_ID
    return found, torch.where(field < 0, 0, torch.where(is_worst, counters, counters - emb._counters))


@constant
def _tables_of(key: str, form: str) -> tuple[Any, ...]:
    """For each part of a call, where its ids start, and its tables' names with their entries."""
    result = []
    for part in plan_of(key, form).parts:
        tables: dict[str, tuple[int, ...]] = {}
        for entry, feature in zip(part.entries, part.features, strict=True):
            name = SPECS[key].groups[part.group].tables[feature.table].name
            tables[name] = (*tables.get(name, ()), entry)
        result.append(((len(part.entries) + 1) * L.HEADER_WIDTH, tuple(tables.items())))
    return tuple(result)


def coalesce(emb: Embeddings, grad: Gradient) -> Gradient:
    """The same gradient with each row's parts summed: pooling, per-id weights and `max_gradient` are applied."""
    found, faults = _rows_and_faults(emb, grad)
    packed = pack_entries(emb, tuple([(name,) for name in found]), [ids for ids, _ in found.values()])
    return Gradient((packed,), (tuple([sums for _, sums in found.values()]),), (*grad._faults, faults))
