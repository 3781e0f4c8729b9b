"""Steps a flat buffer of dense parameters on the CPU in one pass. Eager code calls a kernel, and a graph the operator.

A compiler's own loop would first copy the gradients end to end, and then fault in fresh pages for its results.
"""

from __future__ import annotations

import collections
import functools
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..call.checks import in_memory
from ..call.row_format import BufferFormat, RowFormat
from ..call.vmap_axes import Members, by_member, member_stride
from ..define_operator import define
from ..memory.allocation import CPU, allocator, duplicate
from ..private_torch.tensors import TensorGuard
from ..rules.program import Program

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_SITES_KEPT = 4


class DenseLayout(NamedTuple):
    """Leaves that lie end to end as `[rows, width]`, and the rule that steps them."""

    rule: Program
    dtype: str  # of the parameters, by its name in torch
    width: int
    wide: Sequence[bool]  # for each slot, whether it has a value for each element, and not one for the row
    hyper_count: int
    leaves: Sequence[int]  # where each leaf's value is in a hyperparameter that differs by leaf
    rows: Sequence[int]  # of each leaf
    noise_key: int


class DenseKernel:
    """Steps one flat buffer.

    Its methods take as `tensors` the parameters, the slots, the hyperparameters, the step, and each leaf's gradient.
    """

    def __init__(self, layout: DenseLayout) -> None:
        self.layout = layout
        stored = getattr(torch, layout.dtype)
        computed = torch.promote_types(stored, torch.float32)
        slots = [BufferFormat(f"slot {number}", computed, wide) for number, wide in enumerate(layout.wide)]
        self.rows = RowFormat(layout.width, (BufferFormat("parameters", stored, True), *slots), rule=layout.rule)
        self.sites: collections.deque[DenseSite] = collections.deque(maxlen=_SITES_KEPT)

    @functools.cached_property
    def description(self) -> str:
        """The layout as text, which is how the operator names this kernel."""
        return json.dumps(self.layout)

    @functools.cached_property
    def can_run(self) -> bool:
        from ..cpu.vectors import converts_halves

        return self.rows.stored_dtype != torch.float16 or converts_halves()

    def run(self, tensors: Sequence[Tensor], where: Tensor | None) -> list[Tensor] | None:
        """Returns the new parameters and slots, or None if the kernel cannot read these tensors."""
        site = self.site_for(tensors)
        if site is None:
            return None
        if where is None:
            return site.run(tensors)
        old = tensors[: len(self.rows.buffers)]
        if not where.dim():
            return site.run(tensors) if where else list(map(duplicate, old))
        pairs = zip(site.run(tensors), old, strict=True)
        return [torch.where(where[..., None, None], after, before).contiguous() for after, before in pairs]

    def site_for(self, tensors: Sequence[Tensor]) -> DenseSite | None:
        for site in tuple(self.sites):
            if site.fits(*tensors):
                return site
        if not self._can_read(tensors):
            return None
        site = DenseSite(self, tensors)
        self.sites.appendleft(site)
        return site

    def split_arguments(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], Tensor, list[Tensor]]:
        """Returns the buffers, the hyperparameters, the step and the gradients."""
        buffers = len(self.rows.buffers)
        step = buffers + self.layout.hyper_count
        return list(tensors[:buffers]), list(tensors[buffers:step]), tensors[step], list(tensors[step + 1 :])

    def _can_read(self, tensors: Sequence[Tensor]) -> bool:
        if not all(type(x) in _PLAIN_TYPES and x.is_cpu and x.layout == torch.strided for x in tensors):
            return False
        layout = self.layout
        buffers, hyper, step, grads = self.split_arguments(tensors)
        axes = step.dim()
        shapes_and_dtypes = [(buffer.shape[axes:], buffer.dtype) for buffer in buffers]
        expected = [((sum(layout.rows), width), dtype) for width, dtype in self.rows.row_layouts]
        has_buffers = shapes_and_dtypes == expected
        has_hyper = all(x.dim() == axes + 1 and (x.shape[-1] == 1 or x.shape[-1] > max(layout.leaves)) for x in hyper)
        grad_sizes = [math.prod(grad.shape[axes:]) for grad in grads if grad.dim() >= axes]
        has_grads = grad_sizes == [rows * layout.width for rows in layout.rows]
        return has_buffers and has_hyper and has_grads and self.can_run


class DenseSite:
    """A kernel with its arguments filled in, for tensors of certain shapes, strides and dtypes."""

    def __init__(self, kernel: DenseKernel, tensors: Sequence[Tensor]) -> None:
        from ..cpu.dense import DenseLaunch

        layout, rows = kernel.layout, kernel.rows
        buffers, hyper, step, grads = kernel.split_arguments(tensors)
        self.fits = TensorGuard(tensors).check
        self.members = _members(step, tensors)
        are_like_parameters = all(grad.dtype == rows.stored_dtype for grad in grads)
        grad_dtype = rows.stored_dtype if are_like_parameters else rows.compute_dtype
        self.dtypes = [x.dtype for x in buffers] + [torch.float64] * len(hyper) + [torch.int64]
        self.dtypes += [grad_dtype] * len(grads)
        readable = list(map(self._readable, tensors, self.dtypes))
        self.copied = [index for index, tensor in enumerate(tensors) if readable[index] is not tensor]
        shapes = [(*self.members, *buffer.shape[-2:]) for buffer in buffers]
        self.allocators = [allocator(shape, x.dtype, CPU, exact=True) for shape, x in zip(shapes, buffers, strict=True)]
        strides = [member_stride(tensor, self.members) * tensor.itemsize for tensor in readable]
        strides += [sum(layout.rows) * row_layout.size for row_layout in rows.row_layouts]
        self.launch = DenseLaunch(
            rows,
            grad_dtype,
            members=math.prod(self.members),
            member_strides=strides,
            leaf_rows=layout.rows,
            hyper_indices=[[0 if value.shape[-1] == 1 else leaf for value in hyper] for leaf in layout.leaves],
            noise_key=layout.noise_key,
        )

    def _readable(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return by_member(in_memory(tensor, "A dense gradient").resolve_neg().to(dtype), self.members)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        new = [allocate() for allocate in self.allocators]
        arguments = [*tensors, *new]
        for index in self.copied:
            arguments[index] = self._readable(tensors[index], self.dtypes[index])
        self.launch(arguments)
        return new


def _members(step: Tensor, tensors: Sequence[Tensor]) -> Members:
    return tuple(torch.broadcast_shapes(*(tensor.shape[: step.dim()] for tensor in tensors)))


@functools.lru_cache(maxsize=256)
def kernel_of(description: str) -> DenseKernel:
    rule, *others = json.loads(description)
    return DenseKernel(DenseLayout(Program.from_json(rule), *others))


def run_step(description: str, tensors: list[Tensor], where: Tensor | None) -> list[Tensor]:
    new = kernel_of(description).run(tensors, where)
    if new is None:
        raise ValueError("The leaves of a dense state must keep their shape and dtype, and all lie on one device.")
    return new


def _fake_step(description: str, tensors: list[Tensor], where: Tensor | None) -> list[Tensor]:
    buffers, _, step, _ = kernel_of(description).split_arguments(tensors)
    members = _members(step, tensors if where is None else [*tensors, where])
    return [buffer.new_empty((*members, *buffer.shape[-2:])) for buffer in buffers]


step = define("dense_step", "str description, Tensor[] tensors, Tensor? where", run_step, _fake_step)
