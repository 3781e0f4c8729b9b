"""Reaches the private attributes of `nn.Module`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

# These name the attributes in which a module keeps what has been registered with it.
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
CHILDREN = "_modules"
NON_PERSISTENT_BUFFERS = "_non_persistent_buffers_set"
HOOKS_OF_A_CALL = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
HOOK_DICTS = tuple(name for name, value in vars(nn.Module()).items() if type(value) is OrderedDict)
MODULE_ATTRIBUTES = frozenset((*vars(nn.Module()), "_compiled_call_impl"))  # those that torch gives every module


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
