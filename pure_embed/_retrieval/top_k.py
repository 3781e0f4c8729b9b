"""`top_k`, the exact search of a table by inner product, with its checks, its derivative and its eager fast path."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pure_embed_kernels.call.layout import FeatureLayout, Layout, Pooling
from pure_embed_kernels.memory.placement import place_of
from pure_embed_kernels.operators import search
from pure_embed_kernels.private_torch.tensors import TensorGuard
from pure_embed_kernels.private_torch.transforms import (
    is_in_forward_mode,
    is_plain_and_untracked,
    is_plain_eager,
    is_tracked,
)

from .._base.errors import described
from .._base.from_arrays import as_tensor, check_tensor
from .._base.numbers import whole_number
from .._base.torch_modes import without_gradients
from .._base.tracing import is_exporting, opaque
from .._history.rewind import as_a_reader, for_torch, pinned
from .._ids.containers import Jagged, as_feature_ids
from .._lookup.export import can_check, is_portable, require_whole
from .._lookup.lookup import rows_of_table
from .._tables.apply_schedules import scheduled
from .._tables.call_plan import Invocation, buffers_for
from .._tables.spec import SPECS, Spec, kept_with_spec
from .._tables.state import Embeddings, HasTables, Taped, require_unstacked, tables_of
from . import export

MAX_K = 100_000
MAX_RESULTS = 2**30
_MAX_CACHED_SEARCHES = 8  # for each table


def top_k(
    emb: HasTables, table: str, queries: Tensor, k: int, *, exclude: Jagged | None = None
) -> tuple[Tensor, Tensor]:
    """The `k` rows of a table with the greatest inner product with each query: exactly, and in bounded memory.

    Rows are taken as a lookup sees them, and the padding row is left out. A keyed table gives keys, of those that it
    has stored. The scores have a derivative by the queries and by the rows that were found. On a GPU it waits for the
    device. On a sharded state all ranks call it together, each with its own queries.

    Args:
        emb: Any state, frozen and quantized ones too.
        table: Its name.
        queries: `[n, dim]`.
        k: How many rows to find for each query.
        exclude: A bag for each query, of ids that it must not get, such as those that a user has seen. A
            column of lists or a sparse matrix will do.

    Returns:
        The scores and the ids, each `[n, k]`, with the best first and ties by the lower id. Where fewer than `k` rows
        can be found, the rest have the id -1 and the score -inf. A score that is NaN is never found.

    Example:
        >>> weights = {"item": torch.tensor([[1.0], [4.0], [3.0], [2.0]])}
        >>> emb = pe.init({"item": pe.Table(4, 1)}, {"f": pe.Feature("item")}, pe.sgd(), weights=weights)
        >>> seen = pe.Jagged(torch.tensor([1]), torch.tensor([0, 1]))
        >>> pe.retrieval.top_k(emb, "item", torch.ones(1, 1), 2, exclude=seen)
        (tensor([[3., 2.]]), tensor([[2, 3]]))
    """
    emb = tables_of(emb)
    require_unstacked(emb)
    if exclude is not None and not isinstance(exclude, Jagged | Tensor):
        exclude = as_feature_ids(exclude, "The ids to exclude")
    if exclude is not None and not isinstance(exclude, Jagged):
        raise TypeError(f"exclude must be a pe.Jagged with a bag for each query, not {described(exclude)}.")
    excluded = [] if exclude is None else [exclude.values, exclude.offsets]
    if not isinstance(queries, Tensor):
        queries = as_tensor(queries, "The queries")
    if is_exporting():
        require_whole(emb._key)
        if is_portable(emb, table) and can_check(excluded):
            table_config = emb._spec.tables[table]
            k = _checked_k(k, queries, table, table_config.dim, emb.device)
            _check_excluded(excluded, emb.device)
            return export.top_k(emb.table(table), table_config, queries, k, exclude)
    hyper = scheduled(emb, updating=False)._hyper
    if not is_dynamo_compiling() and type(emb) is Embeddings and type(k) is int:
        for cached in tuple(_repeated(emb._spec, table)):
            if cached.fits(emb, hyper, queries, k):
                return cached.run(emb, hyper, queries, excluded)
    scores, ids = _top_k(emb._key, table, emb._buffers, hyper, emb._counters, queries, excluded, k)
    if _needs_derivative(emb, queries):
        return _with_derivative(emb, table, queries, scores, ids), ids
    if not is_dynamo_compiling() and is_plain_and_untracked(queries, *hyper, *emb._buffers):
        _RepeatedSearch.keep(emb, table, hyper, queries, k=scores.shape[-1])
    return scores, ids


class _RepeatedSearch:
    """Repeats an eager search that has passed every check, for queries and leaves like the ones that it had."""

    def __init__(self, spec: Spec, table: str, bound: search.BoundSearch, tensors: Sequence[Tensor], k: int) -> None:
        self.search = bound
        self.k = k
        self.threads = torch.get_num_threads()
        self.group = spec.index(table).group
        self.leaves = spec.group_of(table).buffers
        self.buffers = _invocation(spec, table).buffers
        self.guard = TensorGuard(tensors).check

    @staticmethod
    def keep(emb: Embeddings, table: str, hyper: Sequence[Tensor], queries: Tensor, k: int) -> None:
        """Caches this search, if it can be bound, for later calls with tensors like these."""
        invocation = _invocation(emb._spec, table)
        buffers = [emb._buffers[index] for index in invocation.buffers]
        operands = hyper[emb._spec.index(table).group], emb._counters, queries
        bound = search.bound_search(invocation.layout.groups[0], buffers, *operands, k)
        if bound is not None:
            _repeated(emb._spec, table).appendleft(_RepeatedSearch(emb._spec, table, bound, [*buffers, *operands], k))

    def _buffers_of(self, emb: Embeddings) -> list[Tensor]:
        return list(map(emb._buffers.__getitem__, self.buffers))

    def fits(self, emb: Embeddings, hyper: Sequence[Tensor], queries: Tensor, k: int) -> bool:
        buffers, operands = self._buffers_of(emb), (hyper[self.group], emb._counters, queries)
        is_alike = k == self.k and self.guard(*buffers, *operands) and torch.get_num_threads() == self.threads
        return is_alike and not is_in_forward_mode() and place_of(buffers[0]) is None

    def run(
        self, emb: Embeddings, hyper: Sequence[Tensor], queries: Tensor, excluded: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        _check_excluded(excluded, queries.device)
        pairs = search.excluded_pairs(excluded, queries)
        buffers, operands = self._buffers_of(emb), (hyper[self.group], emb._counters, queries)
        scores, ids = as_a_reader(emb._buffers[self.leaves], lambda: self.search(pinned(buffers), *operands, pairs))
        return scores, ids


@kept_with_spec
def _repeated(spec: Spec, table: str) -> collections.deque[_RepeatedSearch]:
    return collections.deque(maxlen=_MAX_CACHED_SEARCHES)


def _needs_derivative(emb: Embeddings, queries: Tensor) -> bool:
    if not torch.is_grad_enabled() or is_exporting():
        return False
    if isinstance(emb, Taped) or queries.requires_grad:
        return True
    return not is_dynamo_compiling() and is_tracked([queries, *emb._buffers])


def _with_derivative(emb: Embeddings, table: str, queries: Tensor, scores: Tensor, ids: Tensor) -> Tensor:
    """Gives the scores a derivative. The search has none, so they are computed again, but keep their values."""
    flat = ids.flatten()
    rows = emb._tape.rows_of_table(table, flat) if isinstance(emb, Taped) else rows_of_table(emb, table, flat)
    recomputed = (rows.view(*ids.shape, rows.shape[-1]) * queries.unsqueeze(-2)).sum(-1).to(scores.dtype)
    return scores + torch.where(scores.isfinite(), recomputed - recomputed.detach(), 0)


@opaque
@without_gradients
def _top_k(
    key: str,
    table: str,
    all_buffers: Sequence[Tensor],
    all_hyper: Sequence[Tensor],
    counters: Tensor,
    queries: Tensor,
    excluded: Sequence[Tensor],
    k: int,
) -> list[Tensor]:
    spec = SPECS[key]
    invocation = _invocation(spec, table)
    row_format = invocation.layout.groups[0].rows
    k = _checked_k(k, queries, table, row_format.dim, counters.device)
    _check_excluded(excluded, counters.device)
    buffers = [all_buffers[index] for index in invocation.buffers]
    hyper = all_hyper[spec.index(table).group]
    operands = hyper.detach(), counters, queries.detach().to(row_format.compute_dtype)
    if is_plain_eager():
        leaves = all_buffers[spec.group_of(table).buffers]
        return as_a_reader(
            leaves, lambda: search.find_top(invocation.text, pinned(buffers), *operands, list(excluded), k)
        )
    return search.top_k(
        invocation.text, [buffer.detach() for buffer in for_torch(buffers)], *operands, list(excluded), k
    )


@kept_with_spec
def _invocation(spec: Spec, table: str) -> Invocation:
    group = spec.group_of(table)
    row_format = group.layout.rows.for_lookup
    feature = FeatureLayout(table, spec.index(table).table, Pooling.NONE, spec.tables[table].padding_id, counter=0)
    layout = Layout((dataclasses.replace(group.layout, rows=row_format, features=(feature,)),))
    return Invocation(layout, buffers_for(group, row_format))


def _checked_k(k: object, queries: object, table: str, dim: int, device: torch.device) -> int:
    if not isinstance(queries, Tensor) or not queries.is_floating_point():
        raise TypeError(f"The queries must be a floating-point tensor, not {described(queries)}.")
    if queries.dim() != 2 or queries.shape[1] != dim:
        raise ValueError(f"Table {table!r} needs queries of shape [n, {dim}], not {list(queries.shape)}.")
    if queries.device != device:
        raise ValueError(f"The queries are on {queries.device}, but table {table!r} is on {device}.")
    count = whole_number("k", int(k) if isinstance(k, torch.SymInt) else k, 0, MAX_K)
    if isinstance(queries.shape[0], int):
        whole_number("The number of queries times k", queries.shape[0] * count, 0, MAX_RESULTS)
    return count


def _check_excluded(excluded: Sequence[object], device: torch.device) -> None:
    """Checks the tensors of `exclude`. The search itself counts the bags, so that a trace needs no guard on them."""
    if not excluded:
        return
    values, offsets = (
        check_tensor("exclude", what, tensor, device) for what, tensor in zip(("ids", "offsets"), excluded, strict=True)
    )
    if values.dim() != 1 or offsets.dim() != 1:
        raise ValueError(f"exclude needs flat values and offsets, not {list(values.shape)} and {list(offsets.shape)}.")
