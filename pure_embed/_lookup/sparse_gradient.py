"""The gradient of the tables as a value, which costs O(ids) however large they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import FAULTS_WIDTH, WORST_ID
from pure_embed_kernels.call.header import header_length

from .._base.errors import described
from .._base.numbers import is_on_the_host
from .._base.pytrees import node
from .._base.tracing import static
from .._ids.containers import FeatureIds, Ids, Jagged, Packed
from .._ids.pack import pack, pack_entries, plan_key_of_tables
from .._ids.packed_tensors import unpack
from .._optim.algorithm import require_trainable
from .._tables.apply_schedules import scheduled
from .._tables.call_plan import NO_ROW, entries_of, plan_for_entries, plan_of
from .._tables.spec import SPECS
from .._tables.state import Embeddings, HasTables, WithTables, embeddings_of, is_keyed, tables_of, with_embeddings
from .activation_gradients import EntryGrads, by_entry, for_operator, in_order, tensors_of
from .dispatch import opaque_call
from .update import row_sums, update_packed


@node()
class Gradient:
    """Ids with the gradients of their activations. Gradients add and subtract, and multiply or divide by a number."""

    _ids: tuple[Packed, ...]
    _grads: tuple[EntryGrads, ...]  # for each of `_ids`
    _faults: tuple[Tensor, ...] = ()  # counters of the bad ids that coalescing dropped
    _ones: tuple[Tensor, ...] = ()  # see `with_tree_map_probes`

    def __add__(self, other: Gradient) -> Gradient:
        if not isinstance(other, Gradient):
            return NotImplemented
        first, second = _restored(self), _restored(other)
        ones = tuple([torch.ones_like(one) for one in self._ones or other._ones])
        return Gradient(first._ids + second._ids, first._grads + second._grads, first._faults + second._faults, ones)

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
        grads = tuple([_times(entry_grads, factor) for entry_grads in self._grads])
        return Gradient(self._ids, grads, self._faults, self._ones)

    def __rmul__(self, factor: float | Tensor) -> Gradient:
        return self * factor

    def __truediv__(self, divisor: float | Tensor) -> Gradient:
        return self * (1 / divisor)

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: Sequence[object] = (), kwargs: object = None
    ) -> Gradient:
        return scaled_by_operator(cls, function, args)


def with_tree_map_probes(grad: Gradient) -> Gradient:
    """Prepares a gradient for a user, whose `tree_map` would change its ids and per-id weights with all other leaves.

    It gets three more leaves of value 1, which show what a map has done. Arithmetic on the ids changes the dtype of the
    boolean or the value of the integer, and is refused. Scaling the real leaves scales the third, and is undone for the
    weights.
    """
    device = grad._ids[0]._ids[0].device if grad._ids and grad._ids[0]._ids else None
    ones = tuple([torch.ones(1, dtype=dtype, device=device) for dtype in (torch.bool, torch.int64, torch.float32)])
    return Gradient(grad._ids, grad._grads, grad._faults, ones)


def _restored(grad: Gradient) -> Gradient:
    """Returns `grad` with the per-id weights that it was made with."""
    if not grad._ones:
        return grad
    boolean, integer, scale = grad._ones
    # Only the dtype can be seen in a graph, or without waiting for a GPU.
    if boolean.dtype != torch.bool or (is_on_the_host(integer) and bool((integer != 1).any())):
        raise ValueError(
            "A tree_map has changed the ids in this sparse gradient. Use the gradient's own operators, as in "
            "`grads * 2` and `grads + other`, or map only over the floating-point leaves."
        )
    ids = tuple([_with_weights_divided(packed, scale) for packed in grad._ids])
    return Gradient(ids, grad._grads, grad._faults)


def _with_weights_divided(ids: Packed, scale: Tensor) -> Packed:
    if not any([has_weights for _, _, has_weights in ids._counts]):  # noqa: C419
        return ids
    divisor = torch.where(scale == 0, 1, scale)
    weights = tuple([(tensor / divisor).to(tensor.dtype) for tensor in ids._weights])
    return Packed(ids._form, ids._shapes, ids._counts, ids._ids, weights)


def scaled_by_operator(cls: type, function: object, args: Sequence[Any]) -> Any:
    """Implements a gradient's `__torch_function__`, where the compiler sends any operator that has a tensor operand."""
    number, grad = args if isinstance(args[1], cls) else args[::-1]
    if function in (Tensor.mul, Tensor.__mul__, Tensor.__rmul__, Tensor.__imul__):
        return grad.__mul__(number)
    if function is Tensor.__rtruediv__ and grad is args[1]:
        return grad.__truediv__(number)
    return NotImplemented


def _times(grads: EntryGrads, factor: float | Tensor) -> EntryGrads:
    return grads * factor if isinstance(grads, Tensor) else tuple([grad * factor for grad in grads])


def gradient(
    emb: HasTables, ids: Ids, grads: Mapping[str, Tensor] | Tensor, *, tables: Mapping[str, Tensor] | None = None
) -> Gradient:
    """What `pe.update(emb, ids, grads)` would apply.

    Args:
        emb: The state that was looked up.
        ids: As for `lookup`.
        grads: As for `update`: by feature, or joined.
        tables: Further `[rows, dim]` gradients by table name, as from an output layer that is tied to a table.

    Returns:
        A `Gradient`, which holds the ids and `grads`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> grad = pe.sparse.gradient(emb, {"f": torch.tensor([3, 3])}, {"f": torch.ones(2, 4)})
        >>> float(pe.sparse.norm(emb, grad + grad))
        8.0
    """
    emb = tables_of(emb)
    packed = pack(emb, ids)
    result = Gradient((packed,), (in_order(packed, grads),))
    if tables:
        result = result + of_whole_tables(emb, tables)
    for packed, entry_grads in zip(result._ids, result._grads, strict=True):
        _check(emb, packed, entry_grads)
    return with_tree_map_probes(result)


def of_whole_tables(emb: Embeddings, tables: Mapping[str, Tensor]) -> Gradient:
    every_row = [_all_ids(emb, name) for name in tables]
    packed = pack_entries(emb, plan_key_of_tables(emb._key, tuple(tables)), every_row)
    return Gradient((packed,), (tuple(tables.values()),))


def _all_ids(emb: Embeddings, table: str) -> Tensor:
    count = _rows_of_tied(emb._key, table)
    return emb.keys(table) if is_keyed(emb._key, table) else torch.arange(count, device=emb.device)


@opaque_call
def _check(emb: Embeddings, ids: Packed, grads: EntryGrads) -> None:
    require_trainable(emb._spec.groups[0].usage)
    for_operator(emb, plan_of(emb._spec, ids._form), ids, grads, joined=isinstance(grads, Tensor), clip=False)


@static
def _combined_plan_key(spec_key: str, plan_keys: tuple[str, ...]) -> str:
    """Returns the key of a plan that has the entries of all these plans, one after another."""
    return plan_for_entries(
        SPECS[spec_key], tuple(entry for plan_key in plan_keys for entry in entries_of(plan_key))
    ).key


@static
def _rows_of_tied(spec_key: str, table: str) -> int:
    SPECS[spec_key].index(table)
    if SPECS[spec_key].placement(table) != "replicated":
        raise ValueError(f"Table {table!r} is used whole, so it must be placed 'replicated'.")
    if SPECS[spec_key].tables[table].scale_grad_by_freq:
        raise ValueError(f"Table {table!r} scales gradients by frequency, which a gradient of the whole table has not.")
    return SPECS[spec_key].tables[table].rows


def _as_one_call(emb: Embeddings, grad: Gradient) -> tuple[Packed, EntryGrads]:
    """Returns the ids and gradients of all the terms of `grad` as one call, which may name a feature several times."""
    if not isinstance(grad, Gradient):
        raise TypeError(f"Expected what pe.sparse.gradient made, not {described(grad)}.")
    grad = _restored(grad)
    if len(grad._ids) == 1:
        return grad._ids[0], grad._grads[0]
    ids: list[FeatureIds] = []
    grads: list[Tensor] = []
    for packed, entry_grads in zip(grad._ids, grad._grads, strict=True):
        ids += unpack(emb._key, packed)
        grads += list(_split(emb, packed, entry_grads) if isinstance(entry_grads, Tensor) else entry_grads)
    plan_key = _combined_plan_key(emb._key, tuple([packed._form for packed in grad._ids]))
    return pack_entries(emb, plan_key, ids), tuple(grads)


_split = opaque_call(by_entry)


def update(emb: WithTables, grad: Gradient, *, where: Tensor | None = None) -> WithTables:
    """The state after one fused optimizer step on `grad`. Each row is updated once, however many terms name it.

    Args:
        emb: The state that was looked up.
        grad: From `gradient`, or a sum of those.
        where: One boolean. If it is false, the result equals `emb`, and no step is counted.

    Returns:
        The next state, of the same type as `emb`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> grad = pe.sparse.gradient(emb, {"f": torch.tensor([3, 3])}, {"f": torch.ones(2, 4)})
        >>> int(pe.sparse.update(emb, grad / 2).step)
        1
    """
    old = embeddings_of(emb)
    new = update_packed(old, *_as_one_call(old, grad), where)
    for faults in grad._faults:
        counters = _with_faults(new._counters, faults, _first_fault(old._key))
        new = Embeddings(new._spec, new._buffers, new._hyper, counters)
    return with_embeddings(emb, new)


@static
def _first_fault(spec_key: str) -> int:
    return SPECS[spec_key].first_fault


def _with_faults(counters: Tensor, faults: Tensor, first_fault: int) -> Tensor:
    field = torch.arange(counters.shape[-1], device=counters.device) - first_fault
    is_worst = (field >= 0) & (field % FAULTS_WIDTH == WORST_ID)
    return torch.where(is_worst, torch.maximum(counters, faults), counters + faults)


def norm(emb: HasTables, grad: Gradient) -> Tensor:
    """The 2-norm of the gradient of the tables that are not frozen, in float64. A row's terms are summed first.

    Args:
        emb: The state that was looked up.
        grad: From `gradient`, or a sum of those.

    Returns:
        One number.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> grad = pe.sparse.gradient(emb, {"f": torch.tensor([3, 3])}, {"f": torch.ones(2, 4)})
        >>> float(pe.sparse.norm(emb, grad))
        4.0
    """
    emb = tables_of(emb)
    packed, grads = _as_one_call(emb, grad)
    squares = row_sums(scheduled(emb, updating=False), packed, grads, True)[1::2]
    total = torch.zeros((), dtype=torch.float64, device=emb.device)
    for group_squares in squares:
        total = total + group_squares.sum(dtype=torch.float64)
    return safe_root(total)


def safe_root(x: Tensor) -> Tensor:
    """Returns the square root, with a slope of 0 at 0 in place of an infinite one."""
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt())


def is_finite(grad: Gradient) -> Tensor:
    """Whether no gradient or per-id weight in `grad` is infinite or NaN.

    Args:
        grad: From `gradient`, or a sum of those.

    Returns:
        One boolean, as `update` takes for `where`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> grad = pe.sparse.gradient(emb, {"f": torch.tensor([3, 3])}, {"f": torch.ones(2, 4)})
        >>> bool(pe.sparse.is_finite(grad)), bool(pe.sparse.is_finite(grad * torch.inf))
        (True, False)
    """
    grads = [tensor for entry_grads in grad._grads for tensor in tensors_of(entry_grads)]
    return all_finite(grads + [weights for ids in grad._ids for weights in ids._weights])


def all_finite(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor.isfinite().all() for tensor in tensors]).all() if tensors else torch.tensor(True)


def rows(emb: HasTables, grad: Gradient) -> dict[str, tuple[Tensor, Tensor]]:
    """For each table, `[n]` distinct row ids and their `[n, dim]` summed gradients.

    So that no size depends on the ids' values, n is their number, and the spare positions have id -1 and zeros.
    The ids of a keyed table are its keys, whether they are stored or not.

    Args:
        emb: The state that was looked up.
        grad: From `gradient`, or a sum of those.

    Returns:
        The pair of tensors for each table, by name.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> grad = pe.sparse.gradient(emb, {"f": torch.tensor([3, 3])}, {"f": torch.ones(2, 4)})
        >>> ids, sums = pe.sparse.rows(emb, grad)["t"]
        >>> sums[ids == 3].tolist()
        [[2.0, 2.0, 2.0, 2.0]]
    """
    found, _ = _rows_and_faults(tables_of(emb), grad)
    return {name: (torch.where(table.is_used, table.ids, NO_ROW), table.sums) for name, table in found.items()}


class _TableSums(NamedTuple):
    ids: Tensor
    sums: Tensor
    is_used: Tensor  # as every number is a key, no id can stand for a spare position


def _rows_and_faults(emb: Embeddings, grad: Gradient) -> tuple[dict[str, _TableSums], Tensor]:
    packed, grads = _as_one_call(emb, grad)
    if not packed._weights:  # it is a matrix, whose keys cannot be read by position
        packed = pack_entries(emb, _combined_plan_key(emb._key, (packed._form,)), unpack(emb._key, packed))
    *results, counters = row_sums(scheduled(emb, updating=False), packed, grads, False)
    found = {}
    for group, (start, tables) in enumerate(_entries_by_table(emb._key, packed._form)):
        group_rows, group_sums = results[2 * group], results[2 * group + 1]
        for name, entries in tables:
            count = sum([packed._counts[i][0] for i in entries])
            rows, sums = group_rows.narrow(0, start, count), group_sums.narrow(0, start, count)
            ids = packed._ids[group].gather(0, rows.clamp(min=0)) if is_keyed(emb._key, name) else rows
            found[name] = _TableSums(ids, sums, rows >= 0)
            start = start + count
    field = torch.arange(counters.shape[-1], device=counters.device) - _first_fault(emb._key)
    is_worst = field % FAULTS_WIDTH == WORST_ID
    return found, torch.where(field < 0, 0, torch.where(is_worst, counters, counters - emb._counters))


@static
def _entries_by_table(spec_key: str, plan_key: str) -> tuple[tuple[int, tuple[tuple[str, tuple[int, ...]], ...]], ...]:
    """Returns for each group of a call where its ids start, and its tables' names with their entries."""
    result = []
    for group_plan in plan_of(SPECS[spec_key], plan_key).groups:
        tables: dict[str, tuple[int, ...]] = {}
        for entry, feature in zip(group_plan.entries, group_plan.features, strict=True):
            name = group_plan.group.layout.tables[feature.table].name
            tables[name] = (*tables.get(name, ()), entry)
        result.append((header_length(len(group_plan.entries)), tuple(tables.items())))
    return tuple(result)


def coalesce(emb: HasTables, grad: Gradient) -> Gradient:
    """The same gradient with each row's terms summed: pooling, per-id weights and `max_gradient` are applied.

    Args:
        emb: The state that was looked up.
        grad: From `gradient`, or a sum of those.

    Returns:
        A `Gradient`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> grad = pe.sparse.gradient(emb, {"f": torch.tensor([3, 3])}, {"f": torch.ones(2, 4)})
        >>> float(pe.sparse.norm(emb, pe.sparse.coalesce(emb, grad)))
        4.0
    """
    emb = tables_of(emb)
    found, faults = _rows_and_faults(emb, grad)
    by_table = [
        _used_first(table) if is_keyed(emb._key, name) else (table.ids, table.sums) for name, table in found.items()
    ]
    packed = pack_entries(emb, plan_key_of_tables(emb._key, tuple(found)), [ids for ids, _ in by_table])
    return with_tree_map_probes(Gradient((packed,), (tuple([sums for _, sums in by_table]),), (*grad._faults, faults)))


def _used_first(table: _TableSums) -> tuple[FeatureIds, Tensor]:
    """Returns one bag of the keys, with the spare positions past its end."""
    order = torch.where(table.is_used, 0, 1).argsort(stable=True)
    count = table.is_used.sum()
    return Jagged(table.ids[order], torch.stack([count * 0, count])), table.sums[order]
