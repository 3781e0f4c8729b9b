"""torch's private interfaces outside its compiler. `test_private_torch.py` holds what is assumed of them."""

from __future__ import annotations

import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import starmap
from typing import Any, ParamSpec, TypeVar

import torch
import torch._guards
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

P = ParamSpec("P")
R = TypeVar("R")
_functorch: Any = torch._C._functorch
_Key: Any = torch._C.DispatchKey
_KEYS_OF_MODES = (
    *(_Key.Python, _Key.PythonTLSSnapshot, _Key.PreDispatch),
    *(_Key.FuncTorchDynamicLayerFrontMode, _Key.FuncTorchDynamicLayerBackMode),
)
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def can_hand_over() -> bool:
    return hasattr(torch._C, "_swap_tensor_impl") and hasattr(torch._C, "_storage_Use_Count")


def current_stream_id(device_index: int) -> int:
    """`torch.cuda.current_stream` without its checks and its object, which take several microseconds."""
    return torch._C._cuda_getCurrentStream(device_index)[0]


class Likeness:
    """Tells in one call whether tensors have the classes, dtypes, devices, sizes and strides of some earlier ones.

    It is one of the compiler's guards. On a torch without that, nothing matches.
    """

    __slots__ = ("check", "count", "distinct", "repeats")

    def __init__(self, tensors: Sequence[Tensor], of_any_length: Collection[int] = ()) -> None:
        # The guard fails for a tensor that it is given twice, so it is given each once.
        first_places: dict[int, int] = {}
        for place, tensor in enumerate(tensors):
            first_places.setdefault(id(tensor), place)
        self.count = len(tensors)
        self.distinct = list(first_places.values())
        sources = [first_places[id(tensor)] for tensor in tensors]
        self.repeats = [(place, source) for place, source in enumerate(sources) if place != source]
        chosen = [tensors[place] for place in self.distinct]
        sizes = [[None] if place in of_any_length else list(tensors[place].shape) for place in self.distinct]
        strides = [list(tensor.stride()) for tensor in chosen]
        try:
            guards: Any = torch._C._dynamo.guards.TensorGuards
            self.check = guards(*chosen, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        except (AttributeError, TypeError):
            self.count = -1

    def matches(self, tensors: Sequence[object]) -> bool:
        if len(tensors) != self.count:
            return False
        if not self.repeats:
            return self.check(*tensors)
        for place, source in self.repeats:
            if tensors[place] is not tensors[source]:
                return False
        return self.check(*map(tensors.__getitem__, self.distinct))


def is_seen_elsewhere(tensor: Tensor) -> bool:
    """Whether a view, a NumPy array, an autograd graph or a running operator refers to the tensor or its memory."""
    uses: int = tensor._use_count()  # type: ignore[attr-defined]
    return uses != 1 or has_several_tensors(tensor.untyped_storage())


def is_storage_held(tensor: Tensor) -> bool:
    """Whether Python code holds the tensor's storage object, as `torch.save` does until it has written it."""
    return _storage_references(tensor) > _UNHELD_STORAGE


def _storage_references(tensor: Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


_UNHELD_STORAGE = _storage_references(torch.empty(1, device="cpu"))


def has_storage(tensor: Tensor) -> bool:
    """Sparse tensors have none, nor have those that `torch.func` wraps."""
    return torch._C._has_storage(tensor) and not is_transformed(tensor)


def has_several_tensors(storage: torch.UntypedStorage) -> bool:
    # It is counted once for each tensor and once for its own Python object.
    return torch._C._storage_Use_Count(storage._cdata) != 2


def lack_memory(tensors: Sequence[Tensor]) -> bool:
    """Whether any has no elements behind its address: a wrapper such as DTensor, or autograd's stand-in for zeros."""
    kinds: set[type[Tensor]] = set(map(type, tensors))
    for kind in kinds:
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return True
    return any(map(Tensor._is_zerotensor, tensors))


def version(tensor: Tensor) -> int:
    """Counts the in-place operations on a tensor and its views."""
    return tensor._version


def hollow_like(kind: type[Tensor], like: Tensor) -> Any:
    """A tensor of class `kind` with a shape, dtype and device, but no memory."""
    return Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=like.device)


def swap(a: Tensor, b: Tensor, *calls: tuple[Any, ...]) -> None:
    """Exchanges all that two tensor objects are, then makes `calls`, each a built-in function and its arguments.

    It all runs in C, so neither Ctrl-C nor another thread can come between. `torch.utils.swap_tensors` would refuse,
    as the compiler keeps weak references to its inputs.
    """
    steps = (
        (torch._C._swap_tensor_impl, a, b),
        *((setattr, a, "__class__", type(b)), (setattr, b, "__class__", type(a))),
        *((setattr, a, "__dict__", b.__dict__), (setattr, b, "__dict__", a.__dict__)),
        *calls,
    )
    deque(starmap(operator.call, steps), 0)


def written_arguments(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    given = dict(zip((each.name for each in operation._schema.arguments), args, strict=False)) | kwargs
    return [given.get(each.name) for each in operation._schema.arguments if each.is_write]


def is_plain_eager() -> bool:
    """Whether operations run at once, outside every `torch.func` transform and tracer."""
    return _functorch.peek_interpreter_stack() is None and not torch._C._len_torch_dispatch_stack()


def is_inside_compiler() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def collate_with(kind: type, collate: Callable[..., Any]) -> None:
    """Has a `DataLoader` join examples of this class with `collate`. torch's docs describe this table."""
    torch.utils.data._utils.collate.default_collate_fn_map[kind] = collate


def function_mode_depth() -> int:
    return torch._C._len_torch_function_stack()


def leave_function_modes(depth: int) -> None:
    while function_mode_depth() > depth:
        torch._C._pop_torch_function_stack()


def flattened(tensors: list[Tensor]) -> Tensor:
    """`torch.cat` of the flattened tensors, in one call."""
    return torch._C._nn.flatten_dense_tensors(tensors)


assume = torch._check  # tells a tracer something about a size, and checks it at run time


def functional_collectives() -> Any:
    """The operators behind `torch.distributed._functional_collectives`, whose results are plain tensors."""
    return torch.ops._c10d_functional


def process_group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def assert_in_graph(holds: Tensor, message: str) -> None:
    """A check that `torch.export` keeps."""
    torch._assert_async(holds, message)


def is_under_vmap() -> bool:
    levels = _functorch.get_interpreter_stack() or ()
    return any(level.key() == _functorch.TransformType.Vmap for level in levels)


def is_transformed(tensor: Tensor) -> bool:
    return _functorch.is_functorch_wrapped_tensor(tensor)


def is_tracked(tensors: Iterable[Tensor]) -> bool:
    """Whether a derivative may be taken through any of `tensors`, in either mode and at any level of `torch.func`."""
    if forward_ad._current_level >= 0:
        return True
    if _functorch.peek_interpreter_stack() is None:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if any(level.key() == _functorch.TransformType.Jvp for level in _functorch.get_interpreter_stack()):
        return True
    for tensor in tensors if torch.is_grad_enabled() else ():
        while not tensor.requires_grad and is_transformed(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        if tensor.requires_grad:
            return True
    return False


def outside_inference_mode() -> AbstractContextManager[None]:
    """Turns grad mode on, too. Leaving it restores grad mode and the dispatcher's keys, whatever was done inside.

    It is written in C++, and is left as soon as nothing refers to it. So no Ctrl-C can keep it in force.
    """
    return torch._C._InferenceMode(False)


def in_plain_torch(function: Callable[P, R]) -> Callable[P, R]:
    """Has `function` run operations for real and make ordinary tensors, whatever transform or tracer is active."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with outside_inference_mode():
            torch.set_grad_enabled(False)
            for key in _KEYS_OF_MODES:
                torch._C._dispatch_tls_set_dispatch_key_excluded(key, True)
            # Inside `__torch_dispatch__` this is off, and then a view would not share its base's count of writes.
            torch._C._dispatch_tls_set_dispatch_key_excluded(_Key.ADInplaceOrView, False)
            return function(*args, **kwargs)

    return call
