"""Runs an optimizer's rule on a flat buffer of dense parameters."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pure_embed_kernels import dense as kernels
from pure_embed_kernels.reference.primitives import PRIMITIVES, run_body
from pure_embed_kernels.rules.program import Node, evaluate
from pure_embed_kernels.torch_private import is_tracked, is_transformed

from .._optim.method import Method, title_of
from .spec import Bucket, DenseSpec

# Below this, results fit in the cache and in memory that malloc has kept, and Inductor's own loop is as quick.
_KERNEL_FROM_BYTES = 1 << 20


def step_bucket(
    spec: DenseSpec,
    bucket: Bucket,
    old: Sequence[Tensor],
    grads: Sequence[Tensor],
    hyper: Mapping[str, Tensor],
    step: Tensor,
    where: Tensor | None,
) -> Sequence[Tensor]:
    """The bucket's new parameters and slots. `grads` has those of its own leaves."""
    values = {name: value if bucket.dtype.is_complex else value.real for name, value in hyper.items()}
    others = [*grads, *values.values(), step, *([] if where is None else [where])]
    if _suits_the_kernel(bucket, old, others):
        return _by_kernel(spec, bucket, old, grads, _uniforms(bucket, values, step), where)
    new = _by_torch(spec, bucket, old, spec.flatten(bucket, grads, bucket.compute_dtype), values, step)
    if where is None:
        return new
    return [torch.where(where, after, before) for after, before in zip(new, old, strict=True)]


def _suits_the_kernel(bucket: Bucket, old: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    assert bucket.rule is not None and isinstance(bucket.mode, Method)
    if bucket.rule.uses("width"):
        return False
    if bucket.rule.reduces or not all(slot.wide for slot in bucket.mode.slots):
        return False
    if "max_gradient" in bucket.mode.hyper or bucket.dtype not in (torch.float32, torch.float64):
        return False
    if not old[0].is_cpu or sum(bucket.rows) * bucket.dtype.itemsize < _KERNEL_FROM_BYTES:
        return False
    tensors = [*old, *others]
    return not is_tracked(tensors) and not any(map(is_transformed, tensors))


def _uniforms(bucket: Bucket, hyper: Mapping[str, Tensor], step: Tensor) -> list[Tensor]:
    """The numbers that the rule works out once: each is one for all leaves, or one for each."""
    assert bucket.rule is not None

    def read(source: Node) -> Tensor:
        if source.op == "hyper":
            return hyper[bucket.mode.hyper[int(source.value) - 1]]
        return (step + 1).double() if source.op == "step" else torch.full_like(step, source.value, dtype=torch.float64)

    return list(evaluate(bucket.rule.prelude, read, PRIMITIVES))


def _by_kernel(
    spec: DenseSpec,
    bucket: Bucket,
    old: Sequence[Tensor],
    grads: Sequence[Tensor],
    uniforms: Sequence[Tensor],
    where: Tensor | None,
) -> list[Tensor]:
    columns = [each.expand(len(spec.leaves)) for each in uniforms]
    by_leaf = torch.stack(columns, -1) if columns else old[0].new_empty(len(spec.leaves), 0)
    if len(bucket.leaves) < len(spec.leaves):
        by_leaf = torch.stack([by_leaf[i] for i in bucket.leaves])
    own = [grad.to(bucket.dtype) for grad in grads]
    return kernels.step(json.dumps(bucket.rule), list(old), own, by_leaf.to(bucket.dtype), where)


def _by_torch(
    spec: DenseSpec, bucket: Bucket, old: Sequence[Tensor], grad: Tensor, values: Mapping[str, Tensor], step: Tensor
) -> list[Tensor]:
    assert bucket.rule is not None and isinstance(bucket.mode, Method)
    dtype = bucket.compute_dtype

    def for_rows(number: Tensor) -> Tensor:
        number = number.to(dtype.to_complex() if number.is_complex() else dtype)
        if number.numel() == 1:
            return number.reshape(())
        return torch.cat([number[i].expand(rows, 1) for i, rows in zip(bucket.leaves, bucket.rows, strict=True)])

    if "max_gradient" in values:
        grad = torch.clamp(grad, -for_rows(values["max_gradient"]), for_rows(values["max_gradient"]))
    try:
        uniforms = list(map(for_rows, _uniforms(bucket, values, step)))
        new = run_body(bucket.rule, uniforms, [old[0].to(dtype), *old[1:]], {"grad": grad})
    except RuntimeError as error:
        if complex_names := [name for name, value in values.items() if value.is_complex()]:
            raise TypeError(
                f"{title_of(bucket.mode)} compares its {' or '.join(complex_names)}, which must be real."
            ) from error
        raise
    return [_stored_like(after, before, spec, bucket) for after, before in zip(new, old, strict=True)]


def _stored_like(new: Tensor, old: Tensor, spec: DenseSpec, bucket: Bucket) -> Tensor:
    if new.is_complex():
        if old.shape[-1] != bucket.columns:
            path = spec.leaves[bucket.leaves[0]].path
            raise TypeError(f"A row slot of {path} is real, and cannot store the result of a complex hyperparameter.")
        # A complex hyperparameter made each of a number's two parts complex.
        real, imaginary = new.expand(old.shape).unflatten(-1, (-1, 2)).unbind(-1)
        new = torch.view_as_real(real + 1j * imaginary).flatten(-2)
    return new.expand(old.shape).to(old.dtype).contiguous()
