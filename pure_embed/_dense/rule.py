"""Runs an optimizer's rule on a flat buffer of dense parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pure_embed_kernels.reference.primitives import PRIMITIVES, run_body
from pure_embed_kernels.rules.program import Node, evaluate

from .._optim.method import title_of
from .spec import Bucket, DenseSpec


def apply_rule(
    spec: DenseSpec, bucket: Bucket, old: Sequence[Tensor], grad: Tensor, hyper: Mapping[str, Tensor], step: Tensor
) -> list[Tensor]:
    assert spec.rule is not None
    dtype = bucket.compute_dtype
    values = {name: value if bucket.dtype.is_complex else value.real for name, value in hyper.items()}

    def read(source: Node) -> Tensor:
        if source.op == "hyper":
            return values[spec.mode.hyper[int(source.value) - 1]]
        return (step + 1).double() if source.op == "step" else torch.full_like(step, source.value, dtype=torch.float64)

    def for_rows(number: Tensor) -> Tensor:
        number = number.to(dtype.to_complex() if number.is_complex() else dtype)
        if number.numel() == 1:
            return number.reshape(())
        return torch.cat([number[i].expand(rows, 1) for i, rows in zip(bucket.leaves, bucket.rows, strict=True)])

    if "max_gradient" in values:
        grad = torch.clamp(grad, -for_rows(values["max_gradient"]), for_rows(values["max_gradient"]))
    try:
        uniforms = [for_rows(number) for number in evaluate(spec.rule.prelude, read, PRIMITIVES)]
        new = run_body(spec.rule, uniforms, [old[0].to(dtype), *old[1:]], {"grad": grad})
    except RuntimeError as error:
        if complex_names := [name for name, value in values.items() if value.is_complex()]:
            raise TypeError(
                f"{title_of(spec.mode)} compares its {' or '.join(complex_names)}, which must be real."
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
