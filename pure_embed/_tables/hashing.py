"""Keys from the ids that people really have."""

from __future__ import annotations

import hashlib
import itertools
import numbers

import numpy as np
import torch
from torch import Tensor

from .._base.arrays import is_array
from .._base.errors import described
from .ids import Jagged


def hash_keys(values: object) -> Tensor | Jagged:
    """An int64 key for each value, which is the same in every process and every release.

    It is the 8-byte BLAKE2b digest of the value's text in UTF-8, read as a little-endian signed number. An integer's
    text is its decimal digits, so 7 and "7" get one key. Among a billion values, the chance that any two share a key
    is 3%. Integers that fit an int64 are keys as they are, and need not be hashed.

    Args:
        values: Strings, bytes or integers: a list, an array, a tensor or a pandas `Series`, of any shape. Or a
            column of lists of those.

    Returns:
        A tensor of that shape on the CPU, or for a column of lists a `Jagged` with a bag for each.

    Example:
        >>> keys = pe.hash_keys(["ada", "grace", "ada"])
        >>> keys.dtype, bool(keys[0] == keys[2]), bool(keys[0] == keys[1])
        (torch.int64, True, False)
    """
    if not (isinstance(values, list | tuple | range | Tensor) or is_array(values)):
        raise TypeError(f"hash_keys takes a list, an array or a Series, not {described(values)}.")
    objects = np.array(values.cpu().numpy() if isinstance(values, Tensor) else values, dtype=object)
    if objects.ndim == 1 and len(objects) and all(isinstance(each, list | tuple | np.ndarray) for each in objects):
        offsets = torch.tensor([0, *itertools.accumulate(map(len, objects))], device="cpu")
        return Jagged(_hashed(np.fromiter(itertools.chain.from_iterable(objects), dtype=object)), offsets)
    return _hashed(objects)


def _hashed(objects: np.ndarray) -> Tensor:
    texts = [_text(value, place) for place, value in enumerate(objects.flat)]
    digests = {text: hashlib.blake2b(text, digest_size=8).digest() for text in set(texts)}
    keys = np.frombuffer(b"".join(map(digests.__getitem__, texts)), "<i8")
    return torch.from_numpy(keys.astype(np.int64)).view(objects.shape)


def _text(value: object, place: int) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return value
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return b"%d" % int(value)
    raise TypeError(
        f"hash_keys takes strings and integers, but value {place} is {value!r:.40}. "
        "Fill in or drop missing values, which also turn a column of integers into floats."
    )
