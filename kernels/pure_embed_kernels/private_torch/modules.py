"""The insides of `nn.Module`, of autograd's engine and of the `DataLoader`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch._guards
from torch import Tensor
from torch.autograd import Variable

from .transforms import is_plain_eager


def collate_with(kind: type, collate: Callable[..., object]) -> None:
    """Has a `DataLoader` join examples of this class with `collate`. torch's docs describe this table."""
    torch.utils.data._utils.collate.default_collate_fn_map[kind] = collate


MODULE_ATTRIBUTES = frozenset((*vars(torch.nn.Module()), "_compiled_call_impl"))  # those that torch gives every module
HOOKS_OF_A_CALL = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
HOOK_TABLES = tuple(name for name, value in vars(torch.nn.Module()).items() if type(value) is OrderedDict)


def without_compiling(attributes: dict[str, Any]) -> dict[str, object]:
    """Returns attributes with which a copy of a compiled module runs its own code, and not that of the original."""
    if "_orig_mod" in attributes["_modules"]:
        return {"forward": attributes["_modules"]["_orig_mod"]}
    return {"_compiled_call_impl": None} if "_compiled_call_impl" in attributes else {}


def as_parameter(tensor: Tensor) -> Tensor:
    """Has `isinstance` take a tensor for an `nn.Parameter`, which `nn.Parameter(tensor)` would cut from its graph."""
    if type(tensor) is Tensor:
        tensor.__class__ = torch.nn.Parameter
    else:
        tensor._is_param = True
    return tensor


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


GRADIENT_OF_A_LEAF: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def backward(loss: Tensor, seed: Tensor) -> None:
    """`loss.backward(seed)`, with the function modes still in force when a checkpointed function runs again."""
    Variable._execution_engine.run_backward(
        (loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True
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
