"""Sets the hyperparameters of dense parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from pure_embed_kernels.private_torch import pytree

from .._base.errors import unknown
from .._base.numbers import as_number, is_complex, traceable
from .._base.torch_modes import never_in_inference_mode
from .._base.tracing import opaque, static
from .spec import DENSE_SPECS, DenseSpec, is_integer
from .state import Dense, flatten_like_params, leaves_using_hyper


def with_dense_hyper(state: Dense, values: Mapping[str, object]) -> Dense:
    hyper = list(state._hyper)
    for name, value in values.items():
        column = _column(state._key, name)
        is_by_member = state._step.dim() and type(value) is list and state._spec.structure.type is not list
        if is_by_member or pytree.tree_is_leaf(value):
            numbers = [traceable(value)]
        else:
            numbers = [traceable(number) for number in flatten_like_params(state, value, f"The values of {name}")]
        hyper[column] = _hyper_leaf(state._key, name, numbers, hyper[column], state._step)
    return Dense(state._spec, state._buffers, tuple(hyper), state._step)


@static
def _column(key: str, name: str) -> int:
    names = DENSE_SPECS[key].hyper
    if name not in names:
        raise unknown("hyperparameter", name, names, " of the dense parameters")
    return names.index(name)


@opaque
@never_in_inference_mode
def _hyper_leaf(key: str, name: str, values: Sequence[object], old: Tensor, step: Tensor) -> Tensor:
    """Returns the state's tensor for a hyperparameter, from one value for all leaves or one for each."""
    spec = DENSE_SPECS[key]
    is_used = leaves_using_hyper(key, name)
    by_leaf = values if len(values) > 1 else list(values) * len(spec.leaves)
    for index, uses_it in enumerate(is_used):
        if uses_it:
            _check_value(spec, index, name, by_leaf)
    if len(values) > 1:
        # A leaf without this hyperparameter gets another leaf's value, so that the printed range stays true.
        values = [
            value if uses_it else values[is_used.index(True)] for value, uses_it in zip(values, is_used, strict=True)
        ]
    dtype = torch.complex128 if any(is_complex(value) for value in values) else torch.float64
    numbers = [as_number(value, f"The {name}", step.device, dtype, tuple(step.shape)) for value in values or [0]]
    # One value for all leaves keeps the tensor's old length, because a new shape would cause a recompile.
    length = max(len(numbers), old.shape[-1])
    return torch.stack(torch.broadcast_tensors(*numbers), -1).expand(*step.shape, length).contiguous()


def _check_value(spec: DenseSpec, index: int, name: str, by_leaf: Sequence[object]) -> None:
    leaf, value = spec.leaves[index], by_leaf[index]
    is_float = value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float | np.floating)
    if (is_complex(value) and not leaf.dtype.is_complex) or (is_float and is_integer(leaf.dtype)):
        number_type = "floating-point" if is_float else "complex"
        raise TypeError(
            f"Parameter {leaf.path} is {leaf.dtype}, and cannot store the result of a {number_type} {name}."
        )
    source = spec.roles[index].source
    source_value = by_leaf[source]
    if (
        isinstance(value, int | float)
        and isinstance(source_value, int | float)
        and source != index
        and value != source_value
    ):
        raise ValueError(f"{spec.leaves[source].path} and {leaf.path} are tied, so they must have the same {name}.")
