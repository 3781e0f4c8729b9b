"""The operator that steps large dense parameters on the CPU.

Inductor's own loop would first copy the gradients end to end, and then fault in fresh pages for its results.
"""

from __future__ import annotations

import functools
import json

import torch
from torch import Tensor

from .call.checks import in_memory
from .call.members import Members, each_member
from .call.rows import BufferFormat, RowFormat
from .library import define
from .memory import duplicate, recycled
from .rules.program import Program


@functools.lru_cache(maxsize=256)
def _rows(rule: str, dtype: torch.dtype, buffers: int) -> RowFormat:
    formats = tuple(BufferFormat(f"buffer {number}", dtype, wide=True) for number in range(buffers))
    return RowFormat(1, formats, rule=Program.from_json(json.loads(rule)))


def _check(rows: RowFormat, buffers: list[Tensor], grads: list[Tensor], uniforms: Tensor) -> None:
    assert rows.rule is not None
    elements = sum(map(Tensor.numel, grads))
    kinds = {(tensor.dtype, tensor.is_cpu) for tensor in (*buffers, *grads, uniforms)}
    has_sizes = all(buffer.numel() == elements for buffer in buffers)
    has_uniforms = uniforms.shape == (len(grads), len(rows.rule.prelude.outputs))
    if kinds != {(rows.compute_dtype, True)} or not has_sizes or not has_uniforms:
        raise ValueError("The leaves of a dense state must keep their shape and dtype, and all lie on one device.")


def _step(
    rule: str, buffers: list[Tensor], grads: list[Tensor], uniforms: Tensor, where: Tensor | None
) -> list[Tensor]:
    """The new buffers. `uniforms` is `[leaves, uniforms]`, and `rule` works on each element alone."""
    from .cpu import dense

    if uniforms.dim() > 2:
        return each_member(_step, _members(buffers, grads, uniforms, where), rule, buffers, grads, uniforms, where)
    rows = _rows(rule, buffers[0].dtype, len(buffers))
    _check(rows, buffers, grads, uniforms)
    if where is not None and not where:
        return list(map(duplicate, buffers))
    old = [in_memory(buffer, "A leaf of the dense state").contiguous() for buffer in buffers]
    new = [recycled(buffer.shape, buffer.dtype, buffer.device, exact=True) for buffer in buffers]
    readable = [in_memory(grad, "A dense gradient").contiguous() for grad in grads]
    dense.step(rows, old, new, readable, uniforms.contiguous())
    return new


def _members(buffers: list[Tensor], grads: list[Tensor], uniforms: Tensor, where: Tensor | None) -> Members:
    tensors = (*buffers, *grads, uniforms, *([] if where is None else [where]))
    return torch.broadcast_shapes(*(tensor.shape[: uniforms.dim() - 2] for tensor in tensors))


def _fake_step(
    rule: str, buffers: list[Tensor], grads: list[Tensor], uniforms: Tensor, where: Tensor | None
) -> list[Tensor]:
    members = _members(buffers, grads, uniforms, where)
    return [buffer.new_empty((*members, *buffer.shape[-2:])) for buffer in buffers]


step = define(
    "dense_step", "str rule, Tensor[] buffers, Tensor[] grads, Tensor uniforms, Tensor? where", _step, _fake_step
)
