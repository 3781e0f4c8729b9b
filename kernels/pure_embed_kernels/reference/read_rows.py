"""Reads some rows of a buffer, or stretches of one table as a lookup sees them, at the cost of those rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..call.counters import STEP
from ..call.row_format import RowFormat
from ..define_operator import define
from ..memory.placement import before_host_access, read_ahead, rows_at
from ..private_torch.transforms import is_batched
from .primitives import run_body, run_prelude
from .quantized import dequantize

RowSource: TypeAlias = Callable[[slice | Tensor], Tensor]  # from a stretch of rows, or their numbers, to those rows


def gather_rows(buffer: Tensor, index: Tensor) -> list[Tensor]:
    """Returns `buffer[index]`, with zeros for index -1.

    It is one of the library's operators, so a compiled update need not copy a buffer that it reads.
    """
    before_host_access([buffer])
    rows, width = buffer.shape[-2:]
    if rows and index.is_cpu and buffer.is_cpu and (buffer.dim(), index.dim()) == (2, 1):  # this way is twice as fast
        found = buffer.index_select(0, index.clamp(0, rows - 1))
        return [found.index_fill_(0, (index < 0).nonzero().view(-1), 0)]
    members = torch.broadcast_shapes(buffer.shape[:-2], index.shape[:-1])
    if not rows:
        return [buffer.new_zeros((*members, index.shape[-1], width), device=index.device)]
    device = index.device
    index = index.to(buffer.device).expand(*members, -1).unsqueeze(-1)  # a buffer may be in the host's memory
    found = buffer.expand(*members, -1, -1).gather(-2, index.clamp(0, rows - 1).expand(*index.shape[:-1], width))
    return [found.masked_fill_(index < 0, 0).to(device)]


def _fake_gather(buffer: Tensor, index: Tensor) -> list[Tensor]:
    members = torch.broadcast_shapes(buffer.shape[:-2], index.shape[:-1])
    return [buffer.new_empty((*members, index.shape[-1], buffer.shape[-1]), device=index.device)]


gather = define("gather", "Tensor buffer, Tensor index", gather_rows, _fake_gather)


def takes_sparse_gradients(buffer: Tensor) -> bool:
    """Returns whether `buffer` is a last table of a `scan`, whose dense gradient would cost more than all steps."""
    return getattr(buffer.grad_fn, "takes_sparse_gradients", False)


class _GatherWithSparseGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(buffer: Tensor, index: Tensor) -> Tensor:
        return gather(buffer, index)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        buffer, index = inputs
        ctx.shape, ctx.device = buffer.shape, buffer.device
        ctx.save_for_backward(index)
        ctx.save_for_forward(index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        (index,) = ctx.saved_tensors
        if not ctx.shape[0]:
            return None, None
        grad = torch.where((index >= 0).unsqueeze(-1), grad, 0).to(ctx.device)
        rows = index.clamp(min=0).to(ctx.device)
        if is_batched(grad):  # vmap has no sparse tensors
            return grad.new_zeros(ctx.shape).index_add(0, rows, grad), None
        return torch.ops.aten.embedding_sparse_backward(grad, rows, ctx.shape[0], -1, False), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return gather(tangent, *ctx.saved_tensors)[0]


gather_with_sparse_gradient = _GatherWithSparseGradient.apply


def row_source(row_format: RowFormat, buffers: Sequence[Tensor], hyper: Tensor, counters: Tensor) -> RowSource:
    """Returns what reads a table's rows. `buffers` hold that table alone, and `hyper` has its hyperparameters.

    The rows may be a view. `max_norm` and any decay that is due have been applied to them, but padding has not.
    """
    before_host_access(buffers)
    uniforms: list[Tensor] = []
    if row_format.read is not None:
        exact = run_prelude(row_format.read, hyper.unsqueeze(0), counters[STEP] + 1)
        uniforms = [uniform.to(row_format.compute_dtype) for uniform in exact]

    def read(chosen: slice | Tensor) -> Tensor:
        rows, *slots = (_chosen_rows(buffer, chosen, counters.device) for buffer in buffers)
        rows = dequantize(rows, row_format.bits) if row_format.bits else rows.to(row_format.compute_dtype)
        return rows if row_format.read is None else run_body(row_format.read, uniforms, [rows, *slots], {})[0]

    return read


def _chosen_rows(buffer: Tensor, chosen: slice | Tensor, device: torch.device) -> Tensor:
    return (read_ahead(buffer[chosen]) if isinstance(chosen, slice) else rows_at(buffer, chosen)).to(device)
