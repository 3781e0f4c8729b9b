"""Finds the kernels for a call."""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .call.layout import Group
from .torch_private import flattened

# The package of kernels for each type of device. Each is slow to import, so that waits for its first use.
BACK_ENDS = {"cpu": "cpu", "cuda": "cuda"}


@functools.cache
def _imported(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


_type_of = functools.cache(operator.attrgetter("type"))  # torch takes a microsecond to work it out


def of_device(device: torch.device) -> Any:
    return _imported(BACK_ENDS[_type_of(device)])


def of_group(group: Group, device: torch.device) -> Any:
    return _imported("sharded" if group.sharding else BACK_ENDS[_type_of(device)])


def joiner(like: Sequence[Tensor]) -> Callable[[list[Tensor]], Tensor]:
    """What puts ids with the sizes and dtypes of `like` end to end. The first of them is int64."""
    return _imported("cpu.join").Join(like) if like[0].is_cpu and set(map(type, like)) == {Tensor} else flattened
