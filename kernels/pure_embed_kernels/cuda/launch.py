"""Starts kernels. Triton works out which compiled form a call needs only once, as that costs more than the launch."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_ALIGNMENT = 16  # bytes of the widest load
# Limits on a thread's registers, tried in turn. With 64 a multiprocessor holds as many programs as it can.
_REGISTER_LIMITS = (64, 96, 255)
_REGISTERS_A_LANE = 2048  # for all the warps of a program


class DeviceKernel(NamedTuple):
    function: Any
    aligned: tuple[str, ...]  # the arguments on whose alignment its code depends


def device_kernel(*, aligned: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], DeviceKernel]:
    """`triton.jit`, with code that depends on no value but those of the constants."""

    def compiled(function: Callable[..., None]) -> DeviceKernel:
        parameters = inspect.signature(function).parameters.values()
        varying = [each.name for each in parameters if each.annotation is not tl.constexpr and each.name not in aligned]
        return DeviceKernel(triton.jit(function, do_not_specialize=varying), aligned)

    return compiled


class Launcher:
    """A kernel with its constants, for one device and the stream that is current when this is made."""

    def __init__(self, kernel: DeviceKernel, device: torch.device, warps: int, **constants: object) -> None:
        self.kernel = kernel
        self.constants = constants
        self.device = device.index  # None under Triton's interpreter, whose tensors are on the CPU
        self.stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        self.in_order = operator.itemgetter(*kernel.function.arg_names)
        self.compiled: Any = None
        # By default Triton's mathematical functions take subnormal numbers for zero, and the CPU's do not.
        self.options: dict[str, Any] = {"num_warps": warps, "enable_reflect_ftz": False}

    def __call__(self, programs: int, **arguments: Any) -> None:
        """The kernel takes those of `arguments` that it names."""
        if not programs:
            return
        arguments.update(self.constants)
        in_order = self.in_order(arguments)
        is_aligned = all(map(_is_aligned, map(arguments.__getitem__, self.kernel.aligned)))
        if self.compiled is not None and is_aligned and torch.cuda.current_device() == self.device:
            self.compiled[programs, 1, 1](*in_order, stream=self.stream)
            return
        if self.stream is None:
            self.kernel.function[(programs,)](*in_order, **self.options)
            return
        with torch.cuda.device(self.device):
            compiled = self._compile(in_order)
            compiled[programs, 1, 1](*in_order, stream=self.stream)
        if is_aligned:
            self.compiled = compiled

    def _compile(self, in_order: tuple[Any, ...]) -> Any:
        """With the lowest limit on registers under which nothing spills."""
        for limit in _REGISTER_LIMITS:
            registers = min(limit, _REGISTERS_A_LANE // self.options["num_warps"])
            compiled = self.kernel.function.warmup(*in_order, grid=(1,), maxnreg=registers, **self.options)
            compiled[1, 1, 1]  # loads it, which is when its spills are counted
            if not compiled.n_spills:
                break
        return compiled


def _is_aligned(argument: Tensor | int | tuple[Tensor | int, ...]) -> bool:
    if isinstance(argument, tuple):
        return all(map(_is_aligned, argument))
    return (argument if isinstance(argument, int) else argument.data_ptr()) % _ALIGNMENT == 0


@triton.jit
def pointer_to(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Working memory comes as addresses within one block, since each tensor would cost the host microseconds."""
    return address.to(tl.int64).to(tl.pointer_type(DTYPE))


@triton.jit
def aligned_pointer_to(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """For rows, which then load and store 16 bytes at a time. Every part of such a block is aligned so."""
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(DTYPE)), 16)
