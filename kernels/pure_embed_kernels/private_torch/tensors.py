"""A tensor's memory: who else sees it, moving it to another tensor, and a quick guard on sizes and strides."""

from __future__ import annotations

import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Sequence
from itertools import chain, repeat, starmap
from typing import Any, TypeVar

import torch
import torch._guards
from torch import Tensor, UntypedStorage

from .modes import in_plain_torch
from .transforms import is_transformed

S = TypeVar("S", bound=Tensor)
_storage_uses: Any = getattr(torch._C, "_storage_Use_Count", None)
_tensor_uses: Any = getattr(Tensor, "_use_count", None)
_storage_of = Tensor.untyped_storage
_handle_of = operator.attrgetter("_cdata")


def _empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# Inductor's allocation bypasses the dispatcher, and so takes a third of the time.
empty_on_cpu: Callable[..., Tensor] = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", _empty_strided)
# Inductor's view takes sizes, strides and an offset that is added to the tensor's. Nothing checks them.
reinterpreted: Callable[..., Tensor] = vars(torch._C._dynamo.guards)["_reinterpret_tensor"]


class TensorGuard:
    """Tells in one call whether tensors have the classes, dtypes, devices, sizes and strides of some earlier ones.

    `check` also fails if one has begun to require grad, or under other transforms or dispatch modes. It takes as many
    tensors as there were, and those that were one object must be so again. It is one of the compiler's guards, and on
    a torch without that nothing passes.
    """

    def __init__(self, tensors: Sequence[Tensor], of_any_length: Collection[int] = ()) -> None:
        # torch's guard fails for a tensor that it is given twice, so it is given each once.
        first_indices: dict[int, int] = {}
        self.sources = [first_indices.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)]
        distinct = list(first_indices.values())
        chosen = [tensors[index] for index in distinct]
        sizes = [[None] if index in of_any_length else list(tensors[index].shape) for index in distinct]
        strides = [list(tensor.stride()) for tensor in chosen]
        self.check: Callable[..., bool]
        try:
            guards: Any = torch._C._dynamo.guards.TensorGuards
            self.check = guards(*chosen, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        except (AttributeError, TypeError):
            self.check = lambda *_: False
        if len(distinct) < len(tensors):
            self.check = functools.partial(_check_with_repeats, self.check, distinct, self.sources)

    def is_repeated(self, index: int) -> bool:
        return self.sources.count(self.sources[index]) > 1


def _check_with_repeats(check: Callable[..., bool], distinct: list[int], sources: list[int], *tensors: Tensor) -> bool:
    has_same_repeats = len(tensors) == len(sources) and all(
        map(operator.is_, tensors, map(tensors.__getitem__, sources))
    )
    return has_same_repeats and check(*map(tensors.__getitem__, distinct))


def are_seen_elsewhere(tensors: Sequence[Tensor]) -> bool:
    """Whether a view, a NumPy array, an autograd graph or a running operator refers to a tensor or its memory."""
    # A storage is counted once for each tensor and once for its Python object.
    storage_uses = map(_storage_uses, map(_handle_of, map(_storage_of, tensors)))
    return sum(map(_tensor_uses, tensors)) + sum(storage_uses) != 3 * len(tensors)


def users_of(tensors: Sequence[Tensor]) -> tuple[object, ...]:
    """Returns all that tells whether something else, in this process or another, can see the tensors' memory."""
    storages = list(map(_storage_of, tensors))
    return (
        *map(type, tensors),
        *map(_tensor_uses, tensors),
        *map(_storage_uses, map(_handle_of, storages)),
        *map(sys.getrefcount, storages),
        *map(UntypedStorage.nbytes, storages),
        *map(UntypedStorage.resizable, storages),  # memory that NumPy has seen, or that is mapped, is not
        *map(UntypedStorage.is_shared, storages),
    )


def users_when_free(tensors: Sequence[Tensor]) -> tuple[object, ...]:
    """Returns what `users_of` gives for tensors like these that each have all of some memory to themselves."""
    free = users_of([torch.empty(1, device="cpu")])
    classes, uses, storage_uses, references, *_ = ([fact] * len(tensors) for fact in free)
    sizes = [tensor.nbytes for tensor in tensors]
    is_shared = [not tensor.is_cpu for tensor in tensors]  # a GPU's memory always counts as shared
    return *classes, *uses, *storage_uses, *references, *sizes, *[True] * len(tensors), *is_shared


def tensors_on(storage: torch.UntypedStorage) -> int:
    """Counts the tensors that use a storage."""
    return _storage_uses(storage._cdata) - 1


def is_storage_held(tensor: Tensor) -> bool:
    """Whether Python code holds the tensor's storage object, as `torch.save` does until it has written it."""
    return sys.getrefcount(tensor.untyped_storage()) > _UNHELD_STORAGE


_UNHELD_STORAGE = (lambda tensor: sys.getrefcount(tensor.untyped_storage()))(torch.empty(1, device="cpu"))


def has_storage(tensor: Tensor) -> bool:
    """Sparse tensors have none, nor have those that `torch.func` wraps."""
    return torch._C._has_storage(tensor) and not is_transformed(tensor)


def lack_memory(tensors: Sequence[Tensor]) -> bool:
    """Whether any has no elements behind its address: a wrapper such as DTensor, or autograd's stand-in for zeros."""
    classes: set[type[Tensor]] = set(map(type, tensors))
    for cls in classes:
        if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return True
    return any(map(Tensor._is_zerotensor, tensors))


def holds_its_values(tensor: Tensor) -> bool:
    """Whether its elements lie behind its address as they are, on the CPU."""
    return type(tensor) is Tensor and tensor.is_cpu and not tensor.is_neg() and not tensor._is_zerotensor()


def is_implicit_zero(tensor: Tensor) -> bool:
    """Whether it is autograd's stand-in for zeros, which has no memory."""
    return tensor._is_zerotensor()


def indices_and_values(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Takes a COO tensor. The public methods would refuse one that is not coalesced."""
    return sparse._indices(), sparse._values()


def version(tensor: Tensor) -> int:
    """Counts the in-place operations on a tensor and its views."""
    return tensor._version


def placeholder_maker(like: Tensor) -> Callable[[type[S]], S]:
    """Returns a function that makes a tensor of a given class, with this shape, dtype and device but no memory."""
    return functools.partial(Tensor._make_wrapper_subclass, size=like.shape, dtype=like.dtype, device=like.device)


def swap(
    these: Sequence[Tensor], those: Sequence[Tensor], *calls: tuple[Callable[..., object], *tuple[object, ...]]
) -> None:
    """Exchanges the memory, class and attributes of pairs of tensors, then makes `calls`: built-ins with arguments.

    It all runs in C, so neither Ctrl-C nor another thread can come between. `torch.utils.swap_tensors` would refuse,
    as the compiler keeps weak references to its inputs.
    """
    both, others = (*these, *those), (*those, *these)
    classes = map(setattr, both, repeat("__class__"), list(map(type, others)))
    attributes = map(setattr, both, repeat("__dict__"), list(map(vars, others)))
    deque(chain(map(torch._C._swap_tensor_impl, these, those), classes, attributes, starmap(operator.call, calls)), 0)


_CLASS, _ATTRIBUTES, _PLAIN = repeat("__class__"), repeat("__dict__"), repeat(Tensor)


def move_memory(
    plain: Sequence[Tensor], placeholders: Sequence[Tensor], attributes: Sequence[dict[str, object]]
) -> None:
    """A quicker `swap`, after which the tensors that were plain have these attributes."""
    memory = map(torch._C._swap_tensor_impl, plain, placeholders)
    classes = map(setattr, plain, _CLASS, map(type, placeholders)), map(setattr, placeholders, _CLASS, _PLAIN)
    deque(chain(memory, *classes, map(setattr, plain, _ATTRIBUTES, attributes)), 0)


def flattened(tensors: list[Tensor]) -> Tensor:
    """`torch.cat` of the flattened tensors, in one call."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Whether they are views of one storage. It also answers for the tensors of a trace, which have no addresses."""
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def can_hand_over() -> bool:
    """Whether this torch can move a tensor's memory to another, and tell whether anything else still sees it."""
    return _CAN_HAND_OVER


@in_plain_torch
def _hands_over_as_assumed() -> bool:
    """Tries each way of sharing memory, as a count that missed a user would let an update write over its values."""
    torch.set_grad_enabled(True)
    variable = torch.ones(2, device="cpu", requires_grad=True)
    try:
        for hold in (Tensor.detach, Tensor.numpy, lambda each: each[1:], variable.mul):
            tensors = [torch.ones(2, device="cpu")]
            is_free = not are_seen_elsewhere(tensors) and users_of(tensors) == users_when_free(tensors)
            _held = hold(tensors[0])
            if not is_free or not are_seen_elsewhere(tensors) or users_of(tensors) == users_when_free(tensors):
                return False
        first, second = torch.ones(1, device="cpu"), torch.ones(2, device="cpu")
        swap([first], [second])
        return (len(first), len(second)) == (2, 1)
    except (AttributeError, TypeError, RuntimeError):
        return False


_CAN_HAND_OVER = _hands_over_as_assumed()
