"""Hashes strings, bytes and large integers to the int64 keys of a keyed table."""

from __future__ import annotations

import hashlib
import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.errors import described
from .._base.from_arrays import as_lists, as_tensor, is_array, is_data_frame, library_of
from .containers import Jagged


def hash_keys(values: object) -> Tensor | Jagged:
    """An int64 key for each value, which is the same in every process and every release.

    It is the 8-byte BLAKE2b digest of the value's text in UTF-8, read as a little-endian signed number. An integer's
    text is its decimal digits, so 7 and "7" get one key. Among a billion values, the chance that any two share a key
    is 3%. Integers that fit an int64 are keys as they are, and need not be hashed.

    Args:
        values: Strings, bytes or integers: a list, a tensor, or an array of NumPy, pandas, Arrow or polars, of any
            shape. Or a column of lists of those. Each distinct value is hashed once.

    Returns:
        A tensor of that shape on the CPU, or for a column of lists a `Jagged` with a bag for each.

    Example:
        >>> keys = pe.hash_keys(["ada", "grace", "ada"])
        >>> keys.dtype, bool(keys[0] == keys[2]), bool(keys[0] == keys[1])
        (torch.int64, True, False)
    """
    if not (isinstance(values, list | tuple | range | Tensor) or is_array(values)):
        raise TypeError(f"hash_keys takes a list, an array or a Series, not {described(values)}.")
    # A Python list of lists that are all alike is an array with two axes.
    is_nested = isinstance(values, list | tuple) and np.array(values, dtype=object).ndim > 1
    lists = None if is_nested else as_lists(list(values) if isinstance(values, tuple) else values)
    return _hashed(values) if lists is None else Jagged(_hashed(lists.elements), lists.offsets)


def _hashed(values: Any) -> Tensor:
    if library_of(values) == "pyarrow" and not is_data_frame(values) and not values.null_count and len(values):
        # Arrow finds the distinct values without making an object of each.
        encoded = (values.combine_chunks() if hasattr(values, "chunks") else values).dictionary_encode()
        return _hashed(encoded.dictionary.to_pylist())[as_tensor(encoded.indices, "The values")]
    if library_of(values) == "polars" and not is_data_frame(values):
        values = values.to_list()
    objects = np.array(values.cpu().numpy() if isinstance(values, Tensor) else values, dtype=object)
    flat = objects.ravel().tolist()
    _require_text_or_integers(flat)
    digests = {value: hashlib.blake2b(_text(value), digest_size=8).digest() for value in set(flat)}
    keys = np.frombuffer(b"".join(map(digests.__getitem__, flat)), "<i8")
    return torch.from_numpy(keys.astype(np.int64)).view(objects.shape)


def _require_text_or_integers(values: list[object]) -> None:
    value_types = set(map(type, values))
    refused = {cls for cls in value_types if cls is bool or not issubclass(cls, str | bytes | numbers.Integral)}
    if refused:
        index = next(index for index, value in enumerate(values) if type(value) in refused)
        raise TypeError(
            f"hash_keys takes strings and integers, but value {index} is {values[index]!r:.40}. "
            "Fill in or drop missing values, which also turn a column of integers into floats."
        )


def _text(value: str | bytes | int) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    return value if isinstance(value, bytes) else b"%d" % int(value)
