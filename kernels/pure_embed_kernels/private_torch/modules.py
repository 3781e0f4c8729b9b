"""Reaches the private attributes of `nn.Module`, of autograd's engine and of the `DataLoader`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch._guards
from torch import Tensor, nn
from torch.autograd import Variable

from .transforms import is_plain_eager

# These name the attributes in which a module keeps what has been registered with it.
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
CHILDREN = "_modules"
NON_PERSISTENT_BUFFERS = "_non_persistent_buffers_set"
HOOKS_OF_A_CALL = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
HOOK_DICTS = tuple(name for name, value in vars(nn.Module()).items() if type(value) is OrderedDict)
MODULE_ATTRIBUTES = frozenset((*vars(nn.Module()), "_compiled_call_impl"))  # those that torch gives every module


def collate_with(cls: type, collate: Callable[..., object]) -> None:
    """Has a `DataLoader` join examples of this class with `collate`. torch documents this private dict."""
    torch.utils.data._utils.collate.default_collate_fn_map[cls] = collate


def parameters_of(module: nn.Module) -> Mapping[str, Tensor | None]:
    """Returns the parameters of the module alone. Unlike `named_parameters`, it keeps those that are None."""
    return module._parameters


def buffers_of(module: nn.Module) -> Mapping[str, Tensor | None]:
    """Returns the buffers of the module alone. Unlike `named_buffers`, it keeps those that are None."""
    return module._buffers


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Returns the direct submodules. Unlike `named_children`, it keeps those that are None or have a second name."""
    return module._modules


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def without_compiling(attributes: dict[str, Any]) -> dict[str, object]:
    """Returns attributes with which a copy of a compiled module runs itself, and not the original."""
    if "_orig_mod" in attributes[CHILDREN]:
        return {"forward": attributes[CHILDREN]["_orig_mod"]}
    return {"_compiled_call_impl": None} if "_compiled_call_impl" in attributes else {}


def as_parameter(tensor: Tensor) -> Tensor:
    """Makes a tensor pass for an `nn.Parameter`. Calling `nn.Parameter(tensor)` would cut it from its graph."""
    if type(tensor) is Tensor:
        tensor.__class__ = nn.Parameter
    else:
        tensor._is_param = True
    return tensor


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


GRADIENT_OF_A_LEAF: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def backward(loss: Tensor, seed: Tensor) -> None:
    """Runs `loss.backward(seed)`, but keeps the function modes in force when a checkpointed function runs again."""
    keep_graph = create_graph = False
    Variable._execution_engine.run_backward(
        (loss,), (seed,), keep_graph, create_graph, (), allow_unreachable=True, accumulate_grad=True
    )


def may_run_again() -> bool:
    """Whether a backward pass may repeat the code that is running, or is doing so, as it does for a checkpoint.

    Such code runs under hooks on saved tensors, or as part of an `autograd.Function`, which turns forward mode off.
    """
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
        return True
    is_in_a_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return (is_in_a_function or torch._C._current_graph_task_id() != -1) and is_plain_eager()


def backward_keeps_graph() -> bool:
    """Whether the backward pass that is running was asked to retain its graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()
