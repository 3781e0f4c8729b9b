"""Starts kernels. Triton works out which compiled form a call needs only once, as that costs more than the launch."""

from __future__ import annotations

import copy
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..private_torch.operators import current_device

_ALIGNMENT = 16  # bytes of the widest load
# Limits on a thread's registers, tried in turn. With 64 a multiprocessor holds as many programs as it can.
_REGISTER_LIMITS = (64, 96, 255)
_REGISTERS_A_LANE = 2048  # for all the warps of a program


Arguments: TypeAlias = dict[str, Any]  # by the names that a kernel gives them


def device_kernel(*, aligned: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], triton.JITFunction]:
    """`triton.jit`, with code that depends on nothing but the constants and the alignment of these arguments."""

    def compiled(function: Callable[..., None]) -> triton.JITFunction:
        parameters = inspect.signature(function).parameters.values()
        varying = [each.name for each in parameters if each.annotation is not tl.constexpr and each.name not in aligned]
        return triton.jit(function, do_not_specialize=varying)

    return compiled


class Launcher:
    """A kernel with its constants, for one device and the stream that is current when this is made."""

    def __init__(self, kernel: triton.JITFunction, device: torch.device, warps: int, **constants: object) -> None:
        self.kernel = kernel
        self.constants = constants
        self.device = device.index  # None under Triton's interpreter, whose tensors are on the CPU
        self.stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        self.in_order = operator.itemgetter(*kernel.arg_names)
        self.compiled: Any = None
        self.start: Callable[..., None] | None = None  # which does nothing for no programs
        self.fixed: tuple[object, ...] = ()
        # By default Triton's mathematical functions take subnormal numbers for zero, and the CPU's do not.
        # Whether it fuses a product with a sum by default differs between its versions.
        self.options: dict[str, Any] = {"num_warps": warps, "enable_reflect_ftz": False, "enable_fp_fusion": True}

    def __call__(self, programs: int, arguments: Arguments, *given: Tensor) -> None:
        """The kernel takes those of `arguments` that it names.

        Our own allocations are aligned. `given` are the other tensors on whose alignment the kernel's code depends.
        """
        if given and math.gcd(_ALIGNMENT, *map(Tensor.data_ptr, given)) != _ALIGNMENT:
            self._compile_and_start(programs, arguments, is_aligned=False)
        elif self.start and current_device() == self.device:
            self.start(programs, *self.fixed, *self.in_order(self.constants | arguments))
        else:
            self._compile_and_start(programs, arguments, is_aligned=True)

    def _compile_and_start(self, programs: int, arguments: Arguments, is_aligned: bool) -> None:
        if not programs:
            return
        in_order = self.in_order(self.constants | arguments)
        if self.stream is None:
            self.kernel[(programs,)](*in_order, **self.options)
            return
        with torch.cuda.device(self.device):
            compiled = self.compiled if is_aligned and self.compiled is not None else self._compile(in_order)
            compiled[programs, 1, 1](*in_order, stream=self.stream)
        if is_aligned:
            self.compiled = compiled
            self.start, self.fixed = innermost_launch(compiled, self.stream)

    def _compile(self, in_order: tuple[Any, ...]) -> Any:
        """With the lowest limit on registers under which nothing spills."""
        for limit in _REGISTER_LIMITS:
            registers = min(limit, _REGISTERS_A_LANE // self.options["num_warps"])
            compiled = self.kernel.warmup(*in_order, grid=(1,), maxnreg=registers, **self.options)
            compiled[1, 1, 1]  # loads it, which is when its spills are counted
            if not compiled.n_spills:
                break
        return compiled


def innermost_launch(compiled: Any, stream: int) -> tuple[Callable[..., None], tuple[object, ...]]:
    """Returns a function that takes the number of programs, the returned arguments and then the kernel's own.

    Triton wraps its launch in Python that only finds scratch memory, which costs more than the rest of our launch. What
    that Python passes on differs between versions, so a copy of it is watched once.
    """
    # As in Inductor's launchers: the rest of the grid, and no hooks with their metadata.
    fixed = 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None
    wrapper = compiled.run
    if getattr(wrapper, "global_scratch_size", 1) or getattr(wrapper, "profile_scratch_size", 1):
        return wrapper, fixed
    launch, watched = wrapper.launch, copy.copy(wrapper)
    passed: list[object] = []
    watched.launch = lambda *arguments: passed.extend(arguments)
    watched(1, *fixed, ...)
    _, *before, last = passed
    if last is ...:
        return launch, tuple(before)
    if last == (...,):
        return lambda programs, *own: launch(programs, *before, own), ()
    return wrapper, fixed


@triton.jit
def pointer_to(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Working memory comes as addresses within one block, since each tensor would cost the host microseconds."""
    return address.to(tl.int64).to(tl.pointer_type(DTYPE))


@triton.jit
def aligned_pointer_to(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """For rows, which then load and store 16 bytes at a time. Every part of such a block is aligned so."""
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(DTYPE)), 16)
