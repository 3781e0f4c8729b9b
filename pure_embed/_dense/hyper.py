"""Sets the hyperparameters of dense parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from pure_embed_kernels.private_torch import pytree

from .._base.errors import unknown
from .._base.numbers import as_number, is_complex, traceable
from .._base.torch_modes import making_leaves
from .._base.tracing import opaque, static
from .spec import DENSE_SPECS, DenseSpec, is_integer
from .state import Dense, have_hyper, like_params


def with_dense_hyper(state: Dense, values: Mapping[str, object]) -> Dense:
    hyper = list(state._hyper)
    for name, value in values.items():
        column = _column(state._key, name)
        is_by_member = state._step.dim() and type(value) is list and state._spec.structure.type is not list
        each = (
            [value]
            if is_by_member or pytree.tree_is_leaf(value)
            else like_params(state, value, f"The values of {name}")
        )
        hyper[column] = _hyper_leaf(state._key, name, [traceable(x) for x in each], hyper[column], state._step)
    return Dense(state._spec, state._buffers, tuple(hyper), state._step)


@static
def _column(key: str, name: str) -> int:
    names = DENSE_SPECS[key].hyper
    if name not in names:
        raise unknown("hyperparameter", name, names, " of the dense parameters")
    return names.index(name)


@opaque
@making_leaves
def _hyper_leaf(key: str, name: str, values: Sequence[object], old: Tensor, step: Tensor) -> Tensor:
    spec = DENSE_SPECS[key]
    used = have_hyper(key, name)
    by_leaf = values if len(values) > 1 else list(values) * len(spec.leaves)
    for index in filter(used.__getitem__, range(len(spec.leaves))):
        _check_value(spec, index, name, by_leaf)
    if len(values) > 1:
        # What a leaf has no use for is given another's value, so that a printed range stays true.
        values = [value if has else values[used.index(True)] for value, has in zip(values, used, strict=True)]
    dtype = torch.complex128 if any(is_complex(value) for value in values) else torch.float64
    numbers = [as_number(value, f"The {name}", step.device, dtype, tuple(step.shape)) for value in values or [0]]
    # One value for all keeps the length that there was, or compiled code would be compiled again.
    length = max(len(numbers), old.shape[-1])
    return torch.stack(torch.broadcast_tensors(*numbers), -1).expand(*step.shape, length).contiguous()


def _check_value(spec: DenseSpec, index: int, name: str, by_leaf: Sequence[object]) -> None:
    leaf, value, source = spec.leaves[index], by_leaf[index], spec.roles[index].source
    is_real = value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float | np.floating)
    if (is_complex(value) and not leaf.dtype.is_complex) or (is_real and is_integer(leaf.dtype)):
        kind = "floating-point" if is_real else "complex"
        raise TypeError(f"Parameter {leaf.path} is {leaf.dtype}, and cannot store the result of a {kind} {name}.")
    first = by_leaf[source]
    if isinstance(value, int | float) and isinstance(first, int | float) and source != index and value != first:
        raise ValueError(f"{spec.leaves[source].path} and {leaf.path} are tied, so they must have the same {name}.")
