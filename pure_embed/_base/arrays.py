"""Tensors from the arrays of NumPy and pandas. The latter is not imported: all of its arrays have `__array__`."""

from __future__ import annotations

from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor


def is_array(value: object) -> bool:
    return not isinstance(value, (Tensor, np.generic)) and hasattr(type(value), "__array__")


def is_data_frame(value: object) -> TypeGuard[Any]:
    return is_array(value) and hasattr(type(value), "columns")


def as_tensor(value: object, what: str) -> Any:
    """A copy of an array, in which all integers are int64. Anything else is returned as it is."""
    if not is_array(value):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "iufb" or np.ma.is_masked(value):
        raise TypeError(
            f"{what} must be numbers with none missing, not an array of {array.dtype}. "
            "Make keys of strings with pe.hash_keys, for a keyed table, or number them with pandas.factorize."
        )
    if array.dtype.kind == "u" and array.size and array.max() >= 2**63:
        raise ValueError(f"{what} hold {array.max()}, which does not fit an int64. For keys, pass .view('int64').")
    dtype = np.int64 if array.dtype.kind in "iu" else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.array(array, dtype=dtype, order="C"))


def holds_numbers(value: object) -> bool:
    """Whether it is an array of which `as_tensor` makes a tensor that means the same."""
    return is_array(value) and not is_data_frame(value) and np.asarray(value).dtype.kind in "iufb"
