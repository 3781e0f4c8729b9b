"""Freezes a state: copies it into separate memory, without its optimizer and outside autograd."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.call.named_buffers import KEYS, SOURCE_CHECKSUM, WEIGHTS
from pure_embed_kernels.call.row_format import FROZEN, INIT_SCALE
from pure_embed_kernels.memory.allocation import allocate_beside
from pure_embed_kernels.memory.placement import copy_rows
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.reference.read_rows import row_source

from .._base.nests import instances_in, map_nest
from .._base.overlapping_tensors import compacted, regions, view_of
from .._base.torch_modes import without_gradients
from .._dense.spec import intern_dense, is_rowwise
from .._dense.state import Dense
from .._history.pickling import pinned_alias
from .._history.rewind import pinned
from .._optim.algorithm import Serving, Usage
from .._tables.allocate import stretches
from .._tables.apply_schedules import scheduled
from .._tables.extents import layout_now
from .._tables.spec import without_max_norm
from .._tables.state import Embeddings

T = TypeVar("T")


@without_gradients
def freeze(x: T) -> T:
    """A detached copy of a state, or of any nest of tuples, lists, dicts and dataclasses, without optimizer state.

    Tensors that share memory in `x` share it in the copy, and none shares any with `x`. A frozen state serves
    `lookup`, `table` and `params` as before, and refuses updates. A placed or sharded table is copied where it lies.

    Args:
        x: It stays as it is, and trains on at full speed.

    Returns:
        The same nest, with copies in it.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd(0.1))
        >>> pe.freeze({"model": emb})["model"].table("t").shape
        torch.Size([9, 4])
    """
    distinct: dict[int, Any] = {id(node): node for node in instances_in(x, Tensor, Embeddings, Dense)}
    sources = {node_id: _without_optimizer(node) for node_id, node in distinct.items()}
    plain = [tensor for tensor in pytree.tree_leaves(sources) if _is_strided(tensor)]
    copies = compacted(plain)
    for region in regions(tensor for tensor in plain if id(tensor) not in copies):
        block = allocate_beside(region.tensors[0], [region.end - region.start], torch.uint8)
        copied_bytes = 0
        for piece in region.pieces():
            copy_rows(block.narrow(0, copied_bytes, len(piece)), piece)
            copied_bytes += len(piece)
        for tensor in region.tensors:
            offset = tensor.data_ptr() - region.start
            copies[id(tensor)] = view_of(block, offset, tensor.dtype, tensor.shape, tensor.stride())
    frozen = pytree.tree_map(lambda tensor: copies[id(tensor)] if id(tensor) in copies else tensor.clone(), sources)
    return map_nest(lambda each: frozen[id(each)], x)


def _is_strided(tensor: Tensor) -> bool:
    plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return plain and type(tensor) is Tensor and not (tensor.is_conj() or tensor.is_neg())


def _without_optimizer(source: Tensor | Embeddings | Dense) -> Tensor | Embeddings | Dense:
    """Returns what `freeze` keeps of `source`, still in the memory of `source`."""
    if isinstance(source, Tensor):
        return pinned_alias(source) if source.layout == torch.strided and not source.is_nested else source.detach()
    if isinstance(source, Dense):
        return _frozen_dense(source)
    return freeze_tables(source)


def _frozen_dense(source: Dense) -> Dense:
    """The leaves stay in the buckets that they had, because otherwise views of them could not be kept."""
    spec = source._spec
    usages = tuple(Serving(rowwise=is_rowwise(usage), part=index) for index, usage in enumerate(spec.usages))
    frozen = intern_dense(spec.index_tree(), spec.leaves, usages, spec.roles)
    return Dense(frozen, (tuple(map(pinned_alias, source._buffers[0])),), (), source._step.detach())


def freeze_tables(source: Embeddings) -> Embeddings:
    """Returns a frozen state that borrows the memory of `source`."""
    spec = source._spec
    # Tables stay in the groups that they had, or views of them could not be kept.
    usages = {name: _serving(spec.usages[name], group_index=index.group) for name, index in spec.indices.items()}
    frozen = spec.like(spec.tables, usages)
    buffers = []
    for group_index, group in enumerate(spec.groups):
        by_name = group.named(source._buffers)
        buffers.append(_decayed_weights(source, group_index) if group.usage.read else pinned_alias(by_name[WEIGHTS]))
        buffers += [
            pinned_alias(by_name[buffer_name]) for buffer_name in (SOURCE_CHECKSUM, KEYS) if buffer_name in by_name
        ]
    hyper = tuple(
        torch.cat([torch.ones_like(each[..., : FROZEN + 1]), each[..., INIT_SCALE:]], -1) for each in source._hyper
    )
    return Embeddings(frozen, tuple(buffers), hyper, source._counters.detach())


def _serving(usage: Usage, group_index: int) -> Serving:
    return dataclasses.replace(usage, part=group_index) if isinstance(usage, Serving) else Serving(part=group_index)


def _decayed_weights(emb: Embeddings, group_index: int) -> Tensor:
    """Returns a group's weights after the global decay that is still due."""
    spec, group = emb._spec, emb._spec.groups[group_index]
    layout = layout_now(group, emb._occupancies())
    row_format = without_max_norm(spec, layout.tables[0].name)
    buffers = pinned(emb._buffers[group.buffers][: len(row_format.buffers)])
    result = allocate_beside(buffers[0], buffers[0].shape, buffers[0].dtype)
    for member in itertools.product(*map(range, emb.step.shape)):
        single = Embeddings(spec, (), tuple(each[member] for each in emb._hyper), emb._counters[member])
        for table, hyper in zip(layout.tables, scheduled(single, updating=False)._hyper[group_index], strict=True):
            read = row_source(row_format, [buffer[member] for buffer in buffers], hyper, single._counters)
            for rows in stretches(table.first_row, table.first_row + table.rows, row_format.dim, emb.device):
                result[member][rows] = read(rows)
    return result
