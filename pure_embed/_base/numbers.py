"""Checks the numbers that users give, and turns hyperparameters into tensors."""

from __future__ import annotations

import numbers
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pure_embed_kernels.memory.streams import send
from pure_embed_kernels.private_torch.modes import has_dispatch_mode, is_compiling
from pure_embed_kernels.private_torch.transforms import is_batched, transforms_in_force

from .errors import described

T = TypeVar("T")


def whole_number(what: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an integer, not {value!r}.")
    if not low <= int(value) <= high:
        raise ValueError(f"{what} must be from {low:,} to {high:,}, not {int(value):,}.")
    return int(value)


def is_running_eagerly() -> bool:
    """Whether operations give real tensors, and no tracer records them. `grad`, `jvp` and `vmap` may be in force."""
    is_traced = is_compiling() or has_dispatch_mode() or torch.jit.is_tracing()
    return not is_traced and "Functionalize" not in transforms_in_force()


def is_on_the_host(tensor: Tensor) -> bool:
    """Whether Python can read its values without waiting for a device, and without fixing them in a graph."""
    return is_running_eagerly() and type(tensor) is Tensor and tensor.is_cpu and not is_batched(tensor)


def is_complex(value: object) -> bool:
    return value.is_complex() if isinstance(value, Tensor) else isinstance(value, complex | np.complexfloating)


def as_number(
    value: Any, what: str, device: torch.device, dtype: torch.dtype = torch.float64, members: tuple[int, ...] = ()
) -> Tensor:
    """Returns a new tensor on `device`, made without waiting for it. It has no axes, or the shape `members`."""
    if members and isinstance(value, list | tuple | np.ndarray):
        value = torch.as_tensor(np.asarray(value))
    is_number = isinstance(value, numbers.Number | np.bool_)
    if isinstance(value, Tensor):
        is_number = value.numel() == 1 or value.shape == members
    if not is_number or (is_complex(value) and not dtype.is_complex):
        or_many = f" or a tensor of shape {list(members)} with one for each member" if members else ""
        raise TypeError(f"{what} must be one real number{or_many}, not {described(value)}.")
    if isinstance(value, Tensor):
        return send(value.reshape(members if value.shape == members else ()).to(dtype, copy=True), device)
    if isinstance(value, np.generic):
        value = value.item()
    # A product keeps a float symbolic in a trace, where `torch.full` would fix its value.
    return torch.ones((), dtype=dtype, device=device) * value


def traceable(value: T) -> T | Tensor:
    """Turns a float into a tensor while tracing, because otherwise its value would be fixed in the graph."""
    if torch.compiler.is_dynamo_compiling() and isinstance(value, float):
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    return value


def as_condition(where: object, device: torch.device) -> Tensor | None:
    """Returns an update's `where` as a boolean tensor of no axes on `device`."""
    if where is None:
        return None
    if isinstance(where, bool):
        return torch.full((), where, device=device)
    if not isinstance(where, Tensor) or where.dtype != torch.bool or where.numel() != 1:
        raise TypeError(f"`where` must be a tensor of one boolean, not {described(where)}.")
    if where.device != device:
        raise ValueError(f"`where` is on {where.device}, but the state is on {device}.")
    return where.reshape(()) if where.dim() else where
