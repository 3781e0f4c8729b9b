"""States for serving: no optimizer, no autograd, and memory of their own."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import STEP
from pure_embed_kernels.call.rows import FROZEN
from pure_embed_kernels.memory import allocate
from pure_embed_kernels.torch_private import pytree

from .._base.aliasing import regions, view_of
from .._base.modes import without_gradients
from .._dense.spec import intern_dense, is_rowwise
from .._dense.state import Dense
from .._history.copies import held_still
from .._optim.method import Serving
from .._tables.blank import new_counters
from .._tables.config import Feature
from .._tables.lookup import lookup
from .._tables.spec import intern
from .._tables.state import Embeddings
from .nests import map_nest

T = TypeVar("T")


@without_gradients
def freeze(x: T) -> T:
    """A detached copy of a state, or of any nest of tuples, lists, dicts and dataclasses, without optimizer state.

    Tensors that share memory in `x` share it in the copy, and none shares any with `x`. A frozen state serves
    `lookup`, `table` and `params` as before, and refuses updates.

    Args:
        x: It stays as it is, and trains on at full speed.

    Returns:
        The same nest, with copies in it.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.freeze({"model": emb})["model"].table("t").shape
        torch.Size([9, 4])
    """
    sources: dict[int, Any] = {}
    map_nest(lambda each: sources.update({} if id(each) in sources else {id(each): _stripped(each)}), x)
    plain = [tensor for tensor in pytree.tree_leaves(sources) if _is_strided(tensor)]
    copies = {}
    for region in regions(plain):
        block, done = allocate([region.end - region.start], torch.uint8, region.tensors[0].device), 0
        for piece in region.pieces():
            block[done : (done := done + len(piece))] = piece
        for tensor in region.tensors:
            offset = tensor.data_ptr() - region.start
            copies[id(tensor)] = view_of(block, offset, tensor.dtype, tensor.shape, tensor.stride())
    frozen = pytree.tree_map(lambda tensor: copies[id(tensor)] if id(tensor) in copies else tensor.clone(), sources)
    return map_nest(lambda each: frozen[id(each)], x)


def _is_strided(tensor: Tensor) -> bool:
    plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return plain and type(tensor) is Tensor and not (tensor.is_conj() or tensor.is_neg())


def _stripped(source: Tensor | Embeddings | Dense) -> Any:
    """What is kept of `source`, still in its memory."""
    if isinstance(source, Tensor):
        return held_still(source) if source.layout == torch.strided and not source.is_nested else source.detach()
    if isinstance(source, Dense):
        return _frozen_dense(source)
    return freeze_tables(source)


def _frozen_dense(source: Dense) -> Dense:
    """Leaves stay in the buckets that they had, or views of them could not be kept."""
    spec = source._spec
    modes = tuple(Serving(rowwise=is_rowwise(mode), part=number) for number, mode in enumerate(spec.modes))
    frozen = intern_dense(spec.skeleton(), spec.leaves, modes, spec.roles)
    return Dense(frozen, (tuple(map(held_still, source._buffers[0])),), (), source._step.detach())


def freeze_tables(source: Embeddings) -> Embeddings:
    """A frozen state that borrows the memory of `source`."""
    spec = source._spec
    spec.require_whole("frozen or converted")
    # Tables stay in the groups that they had, or views of them could not be kept.
    modes = {
        name: Serving(bits=spec.group_of(name).layout.rows.bits, part=at.group) for name, at in spec.indices.items()
    }
    frozen = intern(spec.tables, spec.features, modes)
    weights = [
        _caught_up(source, index) if group.mode.read else held_still(source._buffers[group.buffers.start])
        for index, group in enumerate(spec.groups)
    ]
    flags = tuple(torch.ones_like(hyper[..., : FROZEN + 1]) for hyper in source._hyper)
    return Embeddings(frozen, tuple(weights), flags, source._counters.detach())


def _row_reader(emb: Embeddings) -> Embeddings:
    """`emb` with a feature for each table that reads single rows, padding too, with no `max_norm`."""
    spec = emb._spec
    tables = {name: dataclasses.replace(table, padding_id=None, max_norm=None) for name, table in spec.tables.items()}
    modes = {name: dataclasses.replace(m, part=spec.index(name).group) for name, m in spec.modes.items()}
    reader = intern(tables, {name: Feature(name) for name in tables}, modes)
    counters = new_counters(reader, 0, emb.device, tuple(emb.step.shape))
    counters[..., STEP] = emb.step
    return Embeddings(reader, emb._buffers, emb._hyper, counters)


def _caught_up(emb: Embeddings, group: int) -> Tensor:
    """A group's weights with the decay that is due applied."""
    shared, reader = emb._spec.groups[group], _row_reader(emb)
    ids = {table.name: torch.arange(table.rows, device=emb.device) for table in shared.layout.tables}

    def read(state: Embeddings) -> Tensor:
        return torch.cat(list(lookup(state, ids, dtype=shared.layout.rows.stored_dtype).values()))

    for _ in emb.step.shape:
        read = torch.func.vmap(read)
    return read(reader)
