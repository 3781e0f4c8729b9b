"""Compiles and starts Triton kernels.

Triton takes longer to pick the compiled variant for a call than to launch it, so a `Launcher` has it pick only once.
"""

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
from triton.compiler import CompiledKernel

from ..private_torch.operators import current_device

_ALIGNMENT = 16  # the bytes in the widest load
# Limits on a thread's registers, tried in turn. With 64 a multiprocessor holds as many programs as it can.
_REGISTER_LIMITS = (64, 96, 255)
_REGISTERS_A_LANE = 2048  # shared by all the warps of a program


Arguments: TypeAlias = dict[str, Any]  # by the names that a kernel gives them


def device_kernel(*, aligned: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], triton.JITFunction]:
    """Like `triton.jit`, but specialises only on the constants and on the alignment of the `aligned` arguments."""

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
        self.compiled: CompiledKernel | None = None
        self.start: Callable[..., None] | None = None  # It does nothing if there are no programs.
        self.fixed: tuple[object, ...] = ()
        # By default Triton's mathematical functions take subnormal numbers for zero, and the CPU's do not.
        # Whether it fuses a product with a sum by default differs between its versions.
        self.options: dict[str, int] = {"num_warps": warps, "enable_reflect_ftz": False, "enable_fp_fusion": True}

    def __call__(self, programs: int, arguments: Arguments, *outside_tensors: Tensor) -> None:
        """Launches the kernel with those of `arguments` that it names.

        The library's allocations are aligned. `outside_tensors` are the others on whose alignment the code depends.
        """
        if outside_tensors and math.gcd(_ALIGNMENT, *map(Tensor.data_ptr, outside_tensors)) != _ALIGNMENT:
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

    def _compile(self, in_order: tuple[object, ...]) -> CompiledKernel:
        """Compiles the kernel with the lowest limit on registers under which nothing spills."""
        for limit in _REGISTER_LIMITS:
            registers = min(limit, _REGISTERS_A_LANE // self.options["num_warps"])
            compiled = self.kernel.warmup(*in_order, grid=(1,), maxnreg=registers, **self.options)
            compiled[1, 1, 1]  # loads it, which is when its spills are counted
            if not compiled.n_spills:
                break
        return compiled


def innermost_launch(compiled: CompiledKernel, stream: int) -> tuple[Callable[..., None], tuple[object, ...]]:
    """Returns a function that launches `compiled`, and the fixed arguments to give it.

    The function takes the number of programs, the fixed arguments and then the kernel's.

    Triton wraps its launch in Python that only finds scratch memory, which costs more than the rest of our launch. What
    that wrapper passes on differs between versions, so a copy of it is called once to record that.
    """
    # As in Inductor's launchers: the rest of the grid, and no hooks with their metadata.
    fixed = 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None
    wrapper = compiled.run
    if getattr(wrapper, "global_scratch_size", 1) or getattr(wrapper, "profile_scratch_size", 1):
        return wrapper, fixed
    launch, recorder = wrapper.launch, copy.copy(wrapper)
    passed: list[object] = []
    recorder.launch = lambda *arguments: passed.extend(arguments)
    recorder(1, *fixed, ...)
    _, *before, last = passed
    if last is ...:
        return launch, tuple(before)
    if last == (...,):
        return lambda programs, *kernel_arguments: launch(programs, *before, kernel_arguments), ()
    return wrapper, fixed


@triton.jit
def pointer_to(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns a pointer to `address`.

    Working memory is passed as addresses within one allocation, because each tensor would cost the host microseconds.
    """
    return address.to(tl.int64).to(tl.pointer_type(DTYPE))


@triton.jit
def aligned_pointer_to(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns a pointer that is known to be aligned, so that rows load and store 16 bytes at a time.

    Every array in the working memory is aligned like that.
    """
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(DTYPE)), 16)
