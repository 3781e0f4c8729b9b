"""Finds the kernels of a device: Numba's on the CPU, and Triton's on a GPU."""

from __future__ import annotations

import functools
import importlib.util
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from .call.backend import Backend
from .call.key_kernels import KeyKernels
from .call.layout import Group
from .private_torch.operators import current_stream
from .reference import ordering
from .reference.key_index import TorchKeys


# Numba and Triton are slow to import, so each waits for its first use.
def cpu_kernels(group: Group, device: torch.device) -> Backend:
    from .cpu.backend import CpuBackend

    return CpuBackend(group, device)


def _require_triton() -> None:
    if torch.version.hip:
        raise RuntimeError("pure_embed's GPU kernels need an NVIDIA GPU, and this torch is built for ROCm.")
    if importlib.util.find_spec("triton") is None:
        raise RuntimeError("Tables on a GPU need Triton, which torch's CUDA wheels for Linux bring: pip install triton")


def cuda_kernels(group: Group, device: torch.device) -> Backend:
    _require_triton()
    from .cuda.backend import CudaBackend

    return CudaBackend(group, device)


BACK_ENDS: dict[str, Callable[[Group, torch.device], Backend]] = {"cpu": cpu_kernels, "cuda": cuda_kernels}

_type_of = functools.cache(operator.attrgetter("type"))  # cached, as `device.type` takes a microsecond


def has_kernels(device: torch.device) -> bool:
    return _type_of(device) in BACK_ENDS


def setting_reader(device: torch.device) -> Callable[[], object]:
    """Returns the function that reads what bound kernels depend on beyond their arguments: threads, or a stream."""
    return functools.partial(current_stream, device.index) if _type_of(device) == "cuda" else torch.get_num_threads


def device_backend(group: Group, device: torch.device) -> Backend:
    """Returns the kernels of a plain group whose tables are whole in this process."""
    return BACK_ENDS[_type_of(device)](group, device)


def key_kernels(device: torch.device) -> type[KeyKernels]:
    if has_cpu_kernels(device):
        from .cpu.store_keys import CpuKeys

        return CpuKeys
    if BACK_ENDS.get(_type_of(device)) is cuda_kernels:
        _require_triton()
        from .cuda.store_keys import CudaKeys

        return CudaKeys
    return TorchKeys


def has_cpu_kernels(device: torch.device) -> bool:
    return BACK_ENDS.get(_type_of(device)) is cpu_kernels


def distinct_ids(
    segments: Tensor, ids: Tensor, segment_count: int, *, are_keys: bool, keep_repeats: bool
) -> ordering.Distinct:
    """Runs `ordering.distinct_ids` in the quickest way for the device."""
    if keep_repeats or not has_cpu_kernels(ids.device):
        return ordering.distinct_ids(segments, ids, segment_count, are_keys=are_keys, keep_repeats=keep_repeats)
    from .cpu import distinct

    return distinct.distinct_ids(segments, ids, segment_count)
