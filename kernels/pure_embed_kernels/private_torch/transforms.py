"""The levels of `torch.func`, and whether a derivative is being taken."""

from __future__ import annotations

import functools
import operator
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch._guards
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from .modes import dispatch_mode_depth

R = TypeVar("R")
_functorch: Any = torch._C._functorch
_innermost_transform = _functorch.peek_interpreter_stack
_disabled_hooks_message = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message
_NO_HOOKS = (
    "Under vmap or a derivative of training, a loss runs in torch.func.grad, which supports neither checkpointing nor "
    "other hooks on saved tensors."
)


def is_plain_eager() -> bool:
    """Whether operations run at once, outside every `torch.func` transform and tracer."""
    return _innermost_transform() is None and not dispatch_mode_depth()


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_plain_and_untracked(*tensors: object) -> bool:
    """A quick test that is true only if `is_plain_eager` is, and `is_tracked` is not."""
    return forward_ad._current_level < 0 and not any_requires_grad(*tensors) and is_plain_eager()


any_requires_grad = torch._C._any_requires_grad


def is_under_vmap() -> bool:
    levels = _functorch.get_interpreter_stack() or ()
    return any(level.key() == _functorch.TransformType.Vmap for level in levels)


transform_level: Callable[[], int | None] = _functorch.maybe_current_level


def member_numbers(above: int | None, device: torch.device) -> list[Tensor]:
    """Returns each member's number in each vmap that has asked for different random numbers.

    As in torch, it raises for a vmap that has not said what it wants, if its level is over `above`.
    """
    numbers = []
    for level in _functorch.get_interpreter_stack() or ():
        vmap = _functorch.CVmapInterpreterPtr(level) if level.key() == _functorch.TransformType.Vmap else None
        if vmap and vmap.randomness() == _functorch.RandomnessType.Different:
            members = without_transforms(torch.arange(vmap.batchSize(), device=device))  # an inner `grad` wraps it
            numbers.append(_functorch._add_batch_dim(members, 0, level.level()))
        elif vmap and vmap.randomness() == _functorch.RandomnessType.Error and level.level() > (above or 0):
            raise RuntimeError(
                "A random function was called under vmap. Pass that vmap randomness='different' or 'same'."
            )
    return numbers


def copy_for_each_member(tensor: Tensor) -> Tensor:
    """Returns a copy to which the members of every vmap in force can write different values."""
    for level in _functorch.get_interpreter_stack() or ():
        if level.key() == _functorch.TransformType.Vmap:
            zeros = without_transforms(
                torch.zeros(_functorch.CVmapInterpreterPtr(level).batchSize(), dtype=tensor.dtype, device=tensor.device)
            )
            tensor = tensor + _functorch._add_batch_dim(zeros, 0, level.level())
    return tensor


def transforms_in_force() -> list[str]:
    """Returns "Grad", "Jvp", "Vmap" or "Functionalize" for each level of `torch.func`, the outermost first."""
    return [level.key().name for level in _functorch.get_interpreter_stack() or ()]


_LEAVE = {
    "Grad": _functorch._grad_decrement_nesting,
    "Jvp": _functorch._jvp_decrement_nesting,
    "Vmap": _functorch._vmap_decrement_nesting,
    "Functionalize": _functorch._func_decrement_nesting,
}


def leaving_no_level(function: Callable[[], R]) -> R:
    """Calls a traced graph, and after an error leaves the levels of `torch.func` that it has entered.

    Such a graph enters and leaves them with no `finally`.
    """
    depth, hooks_message = _functorch.get_dynamic_layer_stack_depth(), _disabled_hooks_message()
    try:
        return function()
    except BaseException:
        while _functorch.get_dynamic_layer_stack_depth() > depth:  # torch 2.11 cannot leave several in one call
            _LEAVE[_innermost_transform().key().name]()
        _functorch.set_inplace_requires_grad_allowed(False)
        if hooks_message is None:
            torch._C._autograd._saved_tensors_hooks_enable()
        raise


def is_transformed(tensor: Tensor) -> bool:
    return _functorch.is_functorch_wrapped_tensor(tensor)


def vmap_allows_draws() -> bool:
    vmaps = (
        level for level in _functorch.get_interpreter_stack() or () if level.key() == _functorch.TransformType.Vmap
    )
    return all(_functorch.CVmapInterpreterPtr(level).randomness() != _functorch.RandomnessType.Error for level in vmaps)


def without_transforms(tensor: Tensor) -> Tensor:
    while is_transformed(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def at_each_level(tensor: Tensor) -> list[Tensor]:
    """Returns the tensor as each level of `torch.func` sees it, the innermost first, and last the plain one."""
    levels = [tensor]
    while is_transformed(levels[-1]):
        levels.append(_functorch.get_unwrapped(levels[-1]))
    return levels


def is_batched(tensor: Tensor) -> bool:
    """Whether the members of some vmap differ in it."""
    while is_transformed(tensor) and not _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return is_transformed(tensor)


def is_tracked(tensors: Iterable[Tensor]) -> bool:
    """Whether a derivative may be taken through any of `tensors`, in either mode and at any level of `torch.func`."""
    if forward_ad._current_level >= 0:
        return True
    if _innermost_transform() is None:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if any(level.key() == _functorch.TransformType.Jvp for level in _functorch.get_interpreter_stack()):
        return True
    for tensor in tensors if torch.is_grad_enabled() else ():
        while not tensor.requires_grad and is_transformed(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        if tensor.requires_grad:
            return True
    return False


def at_new_grad_level(function: Callable[[], R]) -> R:
    """Runs eager code as `torch.func.grad` runs its function, and returns all of its results.

    `torch.func.grad` itself takes its pytrees apart eight times, which is half of a small eager step.
    """
    depth = _functorch.get_dynamic_layer_stack_depth()
    try:
        level = _functorch._grad_increment_nesting()
        with torch.enable_grad(), torch.autograd.graph.disable_saved_tensors_hooks(_NO_HOOKS):
            results = _unwrapped(function(), level)
        _functorch._grad_decrement_nesting()
        return results
    except BaseException:  # not `finally`, as this must also run if Ctrl-C comes on the line above
        if _functorch.get_dynamic_layer_stack_depth() > depth:
            _functorch._grad_decrement_nesting()
        raise


def as_constant(tensor: Tensor) -> Tensor:
    """Returns what the innermost `grad` takes for a constant. Unlike `detach`, it leaves outer derivatives alone."""
    if _innermost_transform() is None:
        return tensor.detach() if tensor.requires_grad else tensor
    return _functorch._unwrap_for_grad(tensor, _functorch.current_level())


def as_variables(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Returns leaves that the innermost `grad` can differentiate by, as it does by its arguments.

    Outside all transforms they are plain autograd's leaves. There a tensor that already has a graph keeps it.
    """
    if _innermost_transform() is None:
        return [each.view_as(each) if each.requires_grad else each.detach().requires_grad_() for each in tensors]
    level = _functorch.current_level()
    wrapped = [_functorch._wrap_for_grad(_functorch._unwrap_for_grad(each, level), level) for each in tensors]
    deque(map(operator.call, _allowing_requires_grad(wrapped)), 0)
    return wrapped


def _allowing_requires_grad(tensors: list[Tensor]) -> list[Callable[[], object]]:
    """Returns calls that all run in C, so that no Ctrl-C can leave the permission on."""
    allow = _functorch.set_inplace_requires_grad_allowed
    return [functools.partial(allow, True), *(each.requires_grad_ for each in tensors), functools.partial(allow, False)]


def _unwrapped(tree: Any, level: int) -> Any:
    if isinstance(tree, Tensor):
        return _functorch._unwrap_for_grad(tree, level)
    if type(tree) in (tuple, list):
        return type(tree)([_unwrapped(child, level) for child in tree])
    return pytree.tree_map_only(Tensor, lambda leaf: _functorch._unwrap_for_grad(leaf, level), tree)
