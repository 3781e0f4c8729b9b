"""Finds the kernels of a device."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from .call.backend import Backend, KeyKernels
from .call.layout import Group, kept_with_group
from .memory import CPU, stream_of
from .reference.index import TorchKeys
from .torch_private import flattened


# Numba and Triton are slow to import, so each waits for its first use.
def cpu_kernels(group: Group, device: torch.device) -> Backend:
    from .cpu.backend import CpuBackend

    return CpuBackend(group, device)


def cuda_kernels(group: Group, device: torch.device) -> Backend:
    from .cuda.backend import CudaBackend

    return CudaBackend(group, device)


BACK_ENDS: dict[str, Callable[[Group, torch.device], Backend]] = {"cpu": cpu_kernels, "cuda": cuda_kernels}

_type_of = functools.cache(operator.attrgetter("type"))  # torch takes a microsecond to work it out


def has_kernels(device: torch.device) -> bool:
    return _type_of(device) in BACK_ENDS


def surroundings(device: torch.device) -> Hashable:
    """All but their arguments that bound kernels depend on."""
    kind = _type_of(device)
    return BACK_ENDS[kind], torch.get_num_threads() if kind == "cpu" else stream_of(device)


def device_backend(group: Group, device: torch.device) -> Backend:
    """For a group whose tables are whole in this process."""
    return _backend(group, device, surroundings(device))


@kept_with_group
def _backend(group: Group, device: torch.device, _surroundings: Hashable) -> Backend:
    return BACK_ENDS[_type_of(device)](group, device)


def key_kernels(device: torch.device) -> KeyKernels:
    kernels = BACK_ENDS.get(_type_of(device))
    if kernels is cpu_kernels:
        from .cpu.index import CpuKeys

        return CpuKeys()
    if kernels is cuda_kernels:
        from .cuda.index import CudaKeys

        return CudaKeys()
    return TorchKeys()


def compile_meanwhile(groups: Sequence[Group], updating: bool) -> None:
    """Starts on the CPU kernels of a lookup or an update, for a caller that is about to wait for the C++ compiler."""
    if BACK_ENDS.get("cpu") is not cpu_kernels:
        return
    from .cpu.backend import CpuBackend

    backends = [CpuBackend(group, CPU) for group in groups if not (group.sharding or group.keying)]
    kernels = [kernel for each in backends for kernel in ((each.sort, each.apply) if updating else (each.pool,))]

    def compile_all() -> None:
        with contextlib.suppress(Exception):  # the launch will raise it again
            for kernel in kernels:
                _ = kernel.compiled

    threading.Thread(target=compile_all, name="pure_embed").start()


def joiner(like: Sequence[Tensor]) -> Callable[[list[Tensor]], Tensor]:
    """What puts ids with the sizes, strides and dtypes of `like` end to end. The first of them is int64."""
    if not like[0].is_cpu or set(map(type, like)) != {Tensor}:
        return flattened
    from .cpu.join import Join

    return Join(like)
