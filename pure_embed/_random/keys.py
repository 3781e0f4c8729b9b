"""Keys, and the random bits that they stand for. Only integers are used, so every device gives the same bits."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pure_embed_kernels import noise
from pure_embed_kernels.memory.allocation import CPU

from .._base.errors import described
from .._base.numbers import is_on_the_host, is_running_eagerly

Key: TypeAlias = Tensor | int
Shape: TypeAlias = int | Sequence[int]
# Each use of a key starts from a different word, so `fold_in(key, 0)` is unlike `split(key)[0]` and unlike any draw.
_SEEDING, _FOLDING, _SPLITTING, _DRAWING = range(1, 5)
_SIGN = 1 << 31


class Stream(NamedTuple):
    """A key, scrambled into two words of 32 bits. Each word depends on all of the key.

    In eager code on the CPU the words are Python integers, as torch takes 20 microseconds to mix one number.
    """

    first: noise.Words
    second: noise.Words

    def device(self) -> torch.device:
        return self.first.device if isinstance(self.first, Tensor) else CPU

    def to(self, device: torch.device) -> Stream:
        if isinstance(self.first, Tensor):
            return Stream(self.first.to(device), self.second.to(device))
        return self if device == CPU else Stream(_as_word(self.first, device), _as_word(self.second, device))

    def child(self, number: Tensor | int) -> Stream:
        return Stream(noise.absorb(self.first, number), noise.absorb(self.second, number))

    def as_key(self) -> Tensor:
        return _as_word(((self.first ^ _SIGN) - _SIGN) * (1 << 32) + self.second, CPU)

    def bits(self, shape: Sequence[int]) -> Tensor:
        """Returns int64 numbers with 32 random bits in each."""
        if not isinstance(self.first, Tensor) and is_running_eagerly():
            return _kernels().bits(self.first, self.second, shape)
        width = shape[-1] if len(shape) else 1
        rows = torch.arange(math.prod(shape[:-1]), device=self.device())
        columns = torch.arange(width, device=self.device())
        by_row = _materialized(noise.absorb(self.first, rows))
        by_column = _materialized(noise.absorb(self.second, columns))
        return noise.mix(by_row.unsqueeze(-1) ^ by_column).view(shape)

    def bits_below(self, limit: int, shape: Sequence[int]) -> Tensor:
        """Returns `bits(shape) < limit`, in one pass if a kernel can run."""
        if isinstance(self.first, Tensor) or not is_running_eagerly():
            return self.bits(shape) < limit
        return _kernels().bits_below(self.first, self.second, limit, shape)

    def wide_bits(self, shape: Sequence[int]) -> Tensor:
        """Returns int64 numbers with 63 random bits in each."""
        high, low = self.bits((2, *shape)).unbind()
        return (high >> 1) * (1 << 32) + low

    def unit(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns uniform numbers in [0, 1), with as many bits as `dtype` holds exactly."""
        digits = 1 - round(math.log2(torch.finfo(dtype).eps))
        bits = self.bits(shape) >> (32 - digits) if digits <= 32 else self.wide_bits(shape) >> (63 - digits)
        return (bits.to(torch.promote_types(dtype, torch.float32)) * 2.0**-digits).to(dtype)


@functools.cache
def _kernels() -> types.ModuleType:
    """Numba is imported only when it is first needed."""
    from pure_embed_kernels.cpu import random_bits

    return random_bits


def _as_word(word: noise.Words, device: torch.device) -> Tensor:
    return word if isinstance(word, Tensor) else torch.full((), word, dtype=torch.int64, device=device)


def _materialized(vector: Tensor) -> Tensor:
    """Inductor stores what `as_strided` reads. Otherwise it would work the vector out again for each element."""
    return vector.as_strided(vector.shape, (1,))


def _as_tensor(value: object, what: str) -> Tensor:
    if isinstance(value, np.integer):
        value = int(value)
    if isinstance(value, int) and not isinstance(value, bool):
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"{what} must fit in 64 bits, not be {value}.")
        return torch.full((), value, dtype=torch.int64)
    if not isinstance(value, Tensor) or value.dim() or value.dtype not in (torch.int64, torch.int32):
        hint = " Use torch.func.vmap over several." if isinstance(value, Tensor) and value.dim() else ""
        raise TypeError(f"{what} must be an integer or an int64 tensor of no axes, not {described(value)}.{hint}")
    return value.long()


def _stream(key: object, purpose: int) -> Stream:
    value: noise.Words = _as_tensor(key, "A key")
    if is_on_the_host(value):
        value = int(value)
    high = value >> 32
    first = noise.absorb(noise.absorb(purpose, high), value)
    return Stream(first, noise.absorb(noise.absorb(~purpose, first), high))


def stream_for_draws(key: Key) -> Stream:
    return _stream(key, _DRAWING)


def as_shape(shape: Shape) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(isinstance(size, int | np.integer | torch.SymInt) and not isinstance(size, bool) for size in sizes):
        raise TypeError(f"A shape must be an integer or a sequence of integers, not {shape!r}.")
    if any(isinstance(size, int | np.integer) and size < 0 for size in sizes):
        raise ValueError(f"A shape cannot have a negative size, as {shape!r} has.")
    return sizes


def key(seed: Key, *, device: torch.device | str | None = None) -> Tensor:
    """A key: one int64, from which random numbers are drawn. The same key always gives the same numbers.

    Args:
        seed: Any integer of 64 bits.
        device: Where the key lies, and so all that is drawn from it.

    Returns:
        A tensor of no axes. `key + 1` is a key too, and unrelated to it.

    Example:
        >>> key = pe.random.key(0)
        >>> torch.equal(pe.random.normal(key, 3), pe.random.normal(key, 3))
        True
    """
    new_key = _stream(_as_tensor(seed, "A seed"), _SEEDING).as_key()
    return new_key if device is None else new_key.to(device)


def split(key: Key, n: int = 2) -> Tensor:
    """Several keys from one, unrelated to it and to each other.

    Args:
        key: From `key`, or from a step.
        n: The number of keys.

    Returns:
        `[n]` keys, to unpack or to vmap over.

    Example:
        >>> for_noise, for_negatives = pe.random.split(pe.random.key(0))
        >>> bool(for_noise != for_negatives)
        True
    """
    stream = _stream(key, _SPLITTING)
    return stream.child(torch.arange(n, device=stream.device())).as_key()


def fold_in(key: Key, i: Key) -> Tensor:
    """A key for each integer, such as the number of a layer or of an epoch.

    Args:
        key: From `key`, or from a step.
        i: Any integer of 64 bits, or a tensor of one.

    Returns:
        A key that is unrelated to `key`, and to those for other integers.

    Example:
        >>> key = pe.random.key(0)
        >>> bool(pe.random.fold_in(key, 1) != pe.random.fold_in(key, 2))
        True
    """
    number = i if type(i) is int and -(2**63) <= i < 2**63 else _as_tensor(i, "The i of fold_in")
    return _stream(key, _FOLDING).child(number >> 32).child(number & noise.MASK).as_key()
