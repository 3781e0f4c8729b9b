"""Operators and their schemas, checks that a graph keeps, process groups, and the device's stream."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
import torch._guards
from torch import Tensor

R = TypeVar("R")
Operator: TypeAlias = torch._ops.OpOverload

# `torch.cuda`'s functions without their Python, for use once CUDA has started. A torch without CUDA lacks them.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], tuple[int, ...]] = getattr(torch._C, "_cuda_getCurrentStream", lambda _: (0,))
is_capturing: Callable[[], bool] = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)


def without_wrapper(function: Callable[..., R]) -> Callable[..., R]:
    """Returns the C++ function behind an operator, because the operator's Python object only passes calls on to it."""
    return function._op if type(function) is torch._ops.OpOverload else function


def named_arguments(operation: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """Returns all the arguments of an operator's call, with the defaults."""
    parameters = operation._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def has_parameter(operation: Any, name: str) -> bool:
    return any(parameter.name == name for parameter in operation._schema.arguments)


def written_arguments(operation: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    given = named_arguments(operation, args, kwargs)
    return [given[parameter.name] for parameter in operation._schema.arguments if parameter.is_write]


assume = torch._check  # tells a tracer something about a size, and checks it at run time


def can_be_equal(first: int, second: int) -> bool:
    """Compares two sizes. If a tracer cannot tell, this is true, and its graph gets a guard for it."""
    if type(first) is int and type(second) is int:
        return first == second
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    if guard_or_false(first != second):
        return False
    assume(first == second)
    return True


def surely_same_shape(first: object, second: object) -> bool:
    """Whether two leaves have one shape for all the inputs of a graph that is being traced. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return True
    sizes = zip(first.shape, second.shape, strict=False)
    return first.dim() == second.dim() and all(statically_known_true(size == other_size) for size, other_size in sizes)


def copy_each(targets: tuple[Tensor, ...], sources: list[Tensor]) -> None:
    """Does `target.copy_(source)` for each pair, in one call."""
    torch._foreach_copy_(targets, sources)


def native_library() -> ctypes.CDLL:
    """Returns torch's shared library, through which the libraries that it was linked with can be reached."""
    return ctypes.CDLL(torch._C.__file__)


def process_group_named(name: str) -> torch.distributed.ProcessGroup:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def assert_in_graph(holds: Tensor, message: str) -> None:
    """Adds a check that `torch.export` keeps."""
    torch._assert_async(holds, message)
