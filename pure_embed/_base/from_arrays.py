"""Makes tensors from the arrays and frames of NumPy, pandas, Arrow, polars and SciPy. Only NumPy is imported."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Hashable, Sized
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from .errors import described

_BAG_TYPES = list | tuple | np.ndarray | Tensor

ID_DTYPES = torch.int64, torch.int32


def library_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def is_array(value: object) -> bool:
    return not isinstance(value, (Tensor, np.generic)) and hasattr(type(value), "__array__")


def is_data_frame(value: object) -> TypeGuard[Any]:
    return is_array(value) and hasattr(type(value), "columns")


def is_sparse_matrix(value: object) -> TypeGuard[Any]:
    return hasattr(type(value), "tocsr")


def column_names(frame: Any) -> list[Hashable]:
    return list(frame.column_names if library_of(frame) == "pyarrow" else frame.columns)


def _count_missing(value: Any) -> int:
    """Counts the nulls of Arrow, polars and pandas' nullable columns, which NumPy would silently turn into NaN."""
    if is_data_frame(value):
        return 0
    if library_of(value) in ("pyarrow", "polars"):
        return value.null_count() if callable(value.null_count) else value.null_count
    is_nullable = library_of(value) == "pandas" and not isinstance(value.dtype, np.dtype)
    return int(value.isna().sum()) if is_nullable else 0


def _as_numeric_array(value: object, what: str) -> np.ndarray:
    array = np.asarray(value)
    if missing := _count_missing(value):
        raise TypeError(f"{what} must be numbers with none missing, but {missing:,} are. Fill them in, or drop them.")
    if array.dtype.kind not in "iufb" or np.ma.is_masked(value):
        raise TypeError(
            f"{what} must be numbers with none missing, not an array of {array.dtype}. "
            "Make keys of strings with pe.hash_keys, for a keyed table, or number them with pandas.factorize."
        )
    if array.dtype.kind == "u" and array.size and array.max() >= 2**63:
        raise ValueError(f"{what} hold {array.max()}, which does not fit an int64. For keys, pass .view('int64').")
    return array


def as_tensor(value: object, what: str) -> Any:
    """Copies an array into a tensor, in which all integers are int64. Anything else is returned as it is.

    Even an Arrow array is copied. It often shares memory with pandas or NumPy, so it can change too.
    """
    if not is_array(value):
        return value
    array = _as_numeric_array(value, what)
    dtype = np.int64 if array.dtype.kind in "iu" else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.array(array, dtype=dtype, order="C"))


def list_or_array_as_tensor(value: object, what: str) -> Any:
    """Does what `as_tensor` does, and also converts a list."""
    if type(value) is list:
        value = np.array(value, dtype=None if value else np.int64)
    return as_tensor(value, what)


def holds_numbers(value: object) -> bool:
    """Whether this is an array that `as_tensor` can convert without changing its meaning."""
    return is_array(value) and not is_data_frame(value) and np.asarray(value).dtype.kind in "iufb"


class Lists(NamedTuple):
    """A column of lists. A missing list counts as empty."""

    elements: Sized  # all the lists end to end, as a flat array of the column's library, or as a list
    offsets: Tensor


def as_lists(column: Any) -> Lists | None:
    """Reads a column of lists. Returns None for anything else."""
    library = library_of(column)
    if library == "pandas" and hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        return as_lists(column.array.__arrow_array__())
    if is_data_frame(column):
        return None
    if library == "pyarrow":
        return _lists_from_arrow(column)
    if library == "polars":
        return _lists_from_polars(column)
    return _lists_from_python(list(column)) if _has_object_dtype(column) or type(column) is list else None


def as_bags(column: Any) -> Lists | None:
    """Reads a column of bags. Ids are never objects, so a column of objects holds bags even if all are missing."""
    if not _has_object_dtype(column) or not all(map(_is_missing, column)):
        return as_lists(column)
    return _lists_from_lengths([], [0] * len(column))


def _has_object_dtype(column: Any) -> bool:
    dtype = getattr(column, "dtype", None)
    return is_array(column) and isinstance(dtype, np.dtype) and dtype.kind == "O" and column.ndim == 1


def _lists_from_lengths(elements: Sized, lengths: object) -> Lists:
    """A column without elements has no reliable element type, so its elements become an empty list."""
    offsets = torch.from_numpy(np.concatenate([[0], np.cumsum(np.asarray(lengths), dtype=np.int64)]))
    return Lists(elements if len(elements) else [], offsets)


def _lists_from_arrow(column: Any) -> Lists | None:
    if "list" not in str(getattr(column, "type", "")).partition("<")[0]:
        return None
    if hasattr(column, "chunks"):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return _lists_from_lengths(column.flatten(), column.value_lengths().fill_null(0))


def _lists_from_polars(column: Any) -> Lists | None:
    if not hasattr(getattr(column, "dtype", None), "inner"):
        return None
    lists = column.arr.to_list() if hasattr(column.dtype, "size") else column
    lengths = lists.list.len().fill_null(0)
    # Empty lists are filtered out, because `explode` would turn each into a null.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return _lists_from_lengths(lists.filter(lengths > 0).explode(), lengths)


def _is_missing(row: object) -> bool:
    return row is None or (isinstance(row, float) and math.isnan(row)) or type(row).__name__ == "NAType"


def _lists_from_python(rows: list[Any]) -> Lists | None:
    is_missing = list(map(_is_missing, rows))
    present = [row for row, missing in zip(rows, is_missing, strict=True) if not missing]
    if not present or not all(isinstance(row, _BAG_TYPES) and getattr(row, "ndim", 1) == 1 for row in present):
        return None
    lengths = [0 if missing else len(row) for row, missing in zip(rows, is_missing, strict=True)]
    elements = itertools.chain.from_iterable(row if isinstance(row, list | tuple) else row.tolist() for row in present)
    return _lists_from_lengths(list(elements), lengths)


def check_tensor(owner: str, what: str, tensor: object, device: torch.device | None) -> Tensor:
    is_weights = what == "weights"
    if not isinstance(tensor, Tensor) or not (tensor.is_floating_point() if is_weights else tensor.dtype in ID_DTYPES):
        expected = "a floating-point" if is_weights else "an int32 or int64"
        raise TypeError(f"The {what} of {owner} must be {expected} tensor, not {described(tensor)}.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"The {what} of {owner} must be a dense tensor. Pass uneven bags as pe.Jagged.")
    if device is not None and tensor.device != device:
        raise ValueError(f"The {what} of {owner} are on {tensor.device}, but the tables are on {device}.")
    return tensor
