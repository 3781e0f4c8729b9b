"""Checks the numbers that users give, and turns hyperparameters into tensors."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pure_embed_kernels.memory import send

from .errors import described


def whole_number(what: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an integer, not {value!r}.")
    if not low <= int(value) <= high:
        raise ValueError(f"{what} must be from {low:,} to {high:,}, not {int(value):,}.")
    return int(value)


def is_complex(value: Any) -> bool:
    return value.is_complex() if isinstance(value, Tensor) else isinstance(value, complex | np.complexfloating)


def as_number(value: Any, what: str, device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    """A new tensor of no axes on `device`, made without waiting for the device."""
    is_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Number | np.bool_)
    if not is_number or (is_complex(value) and not dtype.is_complex):
        raise TypeError(f"{what} must be one real number, not {described(value)}.")
    if isinstance(value, Tensor):
        return send(value.reshape(()).to(dtype, copy=True), device)
    if isinstance(value, np.generic):
        value = value.item()
    # A product keeps a float symbolic in a trace, where `torch.full` would fix its value.
    return torch.ones((), dtype=dtype, device=device) * value
