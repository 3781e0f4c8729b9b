"""Runs an optimizer's rule on a flat buffer of dense parameters, with a CPU kernel or with torch's operations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pure_embed_kernels.operators import dense as kernels
from pure_embed_kernels.private_torch.func_wrappers import (
    Levels,
    outside_transforms,
    unwrapped,
    vmap_and_grad_levels,
    with_member_axes,
    wrapped,
)
from pure_embed_kernels.private_torch.transforms import is_plain_and_untracked, is_tracked, is_transformed
from pure_embed_kernels.reference.primitives import PRIMITIVES, run_body
from pure_embed_kernels.rules.program import Node, evaluate

from .._history.under_vmap import vmaps_over
from .._optim.algorithm import Algorithm, title_of
from .rounding import HALF_DTYPES, stored_as
from .spec import Bucket, DenseSpec

# A graph calls the kernel only for buffers of this size or more. Smaller results fit in the cache and in memory that
# malloc has kept, and then Inductor's loop is as quick.
_MIN_KERNEL_BYTES_IN_GRAPH = 1 << 20
# Inductor draws the noise for rounding in int64, which makes its loop four times as slow as the kernel.
_MIN_HALF_KERNEL_BYTES_IN_GRAPH = 1 << 14


def step_bucket(
    spec: DenseSpec,
    bucket: Bucket,
    old: Sequence[Tensor],
    grads: Sequence[Tensor],
    hyper: Sequence[Tensor],
    step: Tensor,
    where: Tensor | None,
) -> Sequence[Tensor]:
    """Returns the bucket's new parameters and slots. `grads` has those of its leaves, and `hyper` those of its rule."""
    if any(map(Tensor.is_complex, hyper)) and not bucket.dtype.is_complex:
        hyper = [value.real for value in hyper]
    if bucket.kernel is not None and step.is_cpu:
        new = _step_with_kernel(bucket.kernel, [*old, *hyper, step, *grads], where)
        if new is not None:
            return new
    values = dict(zip(bucket.usage.hyper, hyper, strict=True))
    grad = spec.flatten(bucket, grads, bucket.compute_dtype)
    if where is None:
        return _step_with_torch(spec, bucket, old, grad, values, step)
    # A NaN in the branch that is not taken would reach the derivative by a rate.
    new = _step_with_torch(spec, bucket, old, torch.where(where, grad, 0), values, step)
    return [torch.where(where, after, before) for after, before in zip(new, old, strict=True)]


def _step_with_kernel(kernel: kernels.DenseKernel, tensors: list[Tensor], where: Tensor | None) -> list[Tensor] | None:
    """Returns the new buffers, or None if the kernel cannot be used here or would be no quicker."""
    if is_plain_and_untracked(*tensors):
        return kernel.run(tensors, where)
    if is_tracked(tensors):
        return None
    conditions = [] if where is None else [where]
    levels = vmap_and_grad_levels()
    if levels is not None:
        return _beneath_transforms(kernel, tensors, conditions, levels)
    min_bytes = (
        _MIN_HALF_KERNEL_BYTES_IN_GRAPH if kernel.rows.stored_dtype in HALF_DTYPES else _MIN_KERNEL_BYTES_IN_GRAPH
    )
    is_large = sum(kernel.layout.rows) * kernel.rows.row_layouts[0].size >= min_bytes
    if not is_large or any(map(is_transformed, tensors + conditions)) or not kernel.can_run:
        return None
    return kernels.step(kernel.description, tensors, where)


def _beneath_transforms(
    kernel: kernels.DenseKernel, tensors: list[Tensor], conditions: list[Tensor], levels: Levels
) -> list[Tensor] | None:
    """Runs the kernel on the tensors inside the wrappers of an eager `vmap`.

    The operator would do the same, but takes several microseconds for each leaf.
    """
    operands = list(map(unwrapped, tensors + conditions))
    vmaps = vmaps_over(operands, levels)
    if vmaps is None:
        return None
    with outside_transforms():
        plain = [with_member_axes(operand, vmaps) for operand in operands]
        new = kernel.run(plain[: len(tensors)], plain[-1] if conditions else None)
    return None if new is None else [wrapped(buffer, levels, vmaps) for buffer in new]


def _uniforms(bucket: Bucket, hyper: Mapping[str, Tensor], step: Tensor) -> list[Tensor]:
    """Returns the numbers that the rule computes once for all elements. Each has one value, or one for each leaf."""
    assert bucket.rule is not None

    def read(source: Node) -> Tensor:
        if source.op == "hyper":
            return hyper[bucket.usage.hyper[int(source.value) - 1]]
        return (step + 1).double() if source.op == "step" else torch.full_like(step, source.value, dtype=torch.float64)

    return list(evaluate(bucket.rule.prelude, read, PRIMITIVES))


def _step_with_torch(
    spec: DenseSpec, bucket: Bucket, old: Sequence[Tensor], grad: Tensor, values: Mapping[str, Tensor], step: Tensor
) -> list[Tensor]:
    assert bucket.rule is not None and isinstance(bucket.usage, Algorithm)
    dtype = bucket.compute_dtype

    def for_rows(number: Tensor) -> Tensor:
        number = number.to(dtype.to_complex() if number.is_complex() else dtype)
        if number.numel() == 1:
            return number.reshape(())
        return torch.cat([number[leaf].expand(rows, 1) for leaf, rows in zip(bucket.leaves, bucket.rows, strict=True)])

    if "max_gradient" in values:
        grad = torch.clamp(grad, -for_rows(values["max_gradient"]), for_rows(values["max_gradient"]))
    try:
        uniforms = [for_rows(number) for number in _uniforms(bucket, values, step)]
        new = run_body(bucket.rule, uniforms, [old[0].to(dtype), *old[1:]], {"grad": grad})
    except RuntimeError as error:
        if complex_names := [name for name, value in values.items() if value.is_complex()]:
            raise TypeError(
                f"{title_of(bucket.usage)} compares its {' or '.join(complex_names)}, which must be real."
            ) from error
        raise
    params, *slots = (_shaped_like(after, before, spec, bucket) for after, before in zip(new, old, strict=True))
    stored = [stored_as(old[0].dtype, params, bucket.leaves[0], step)]
    stored += [after.to(before.dtype) for after, before in zip(slots, old[1:], strict=True)]
    return [buffer.contiguous() for buffer in stored]


def _shaped_like(new: Tensor, old: Tensor, spec: DenseSpec, bucket: Bucket) -> Tensor:
    if new.is_complex():
        if old.shape[-1] != bucket.columns:
            path = spec.leaves[bucket.leaves[0]].path
            raise TypeError(f"A row slot of {path} is real, and cannot store the result of a complex hyperparameter.")
        # A complex hyperparameter has made both the real and the imaginary part complex, so they are recombined.
        real, imaginary = new.expand(old.shape).unflatten(-1, (-1, 2)).unbind(-1)
        new = torch.view_as_real(real + 1j * imaginary).flatten(-2)
    return new.expand(old.shape)
