"""Finds tensors that a loss depends on but a step would not train, by walking autograd's graph."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pure_embed_kernels.private_torch.modes import in_plain_torch
from pure_embed_kernels.private_torch.transforms import at_each_level, without_transforms

from .._base.derivative_ends import leaves_behind
from .._base.errors import described
from .._base.tracing import opaque
from .._dense.spec import DENSE_SPECS
from .._tables.spec import SPECS


def held_leaves_behind(results: Sequence[Tensor], not_behind: Sequence[Tensor] = ()) -> list[Tensor]:
    """Returns the leaves of the results' graph that something besides the graph refers to.

    Nobody can train or differentiate by a leaf that only the graph holds, such as the input of a gradient penalty.
    """
    leaves = leaves_behind(results, not_behind)
    return [leaf for leaf, count in zip(leaves, _reference_counts(leaves), strict=True) if count > _count_if_unheld()]


def _reference_counts(leaves: list[Tensor]) -> list[int]:
    return list(map(sys.getrefcount, leaves))


@functools.cache
@in_plain_torch
def _count_if_unheld() -> int:
    """Returns the reference count of a leaf that only its graph holds, which depends on the version of Python."""
    with torch.enable_grad():
        result = torch.ones((), device="cpu", requires_grad=True).clone()
    return _reference_counts(leaves_behind([result]))[0]


@opaque
def refuse_untrained_tensors(
    key: str, results: list[Tensor], state_tensors: list[Tensor], batch_tensors: list[Tensor]
) -> None:
    """Raises or warns if the results depend on a tensor from outside the state that requires grad.

    Each later state would then hold the graph of all steps before it. That is intended when training is being
    differentiated, but only `torch.func` says so in advance. So a tensor that a later `backward` may be meant for gets
    a warning. A parameter of a module that the loss calls directly is always a mistake, and raises.
    """
    plain = [without_transforms(tensor) for tensor in results]
    state = [without_transforms(tensor) for tensor in state_tensors]
    batch = [without_transforms(tensor) for tensor in batch_tensors]
    if not leaves_behind(plain, [*state, *batch]) and not _parameters_behind(batch, state):
        return
    intended = [*state, *_variables_of_transforms([*results, *batch_tensors])]
    _refuse_parameters(key, leaves_behind(plain, [*intended, *batch]))
    for leaf in held_leaves_behind(plain, [*intended, *batch]):
        _warn(
            f"The loss closes over {described(leaf)} that requires grad. No step trains it, and each state keeps the "
            "graph of all before it. To train it, add it to pe.dense.init. To differentiate the training by it, put "
            "it in the state's extra. Otherwise detach it."
        )
    for leaf in _parameters_behind(batch, intended):
        _warn(
            f"The batch was computed from an nn.Parameter of shape {list(leaf.shape)}. No step trains it, and each "
            "state keeps the graph of all before it. Unless you differentiate the training by it, detach the batch."
        )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)  # All come from this line, so Python shows each message once.


def _parameters_behind(batch: Sequence[Tensor], not_behind: Sequence[Tensor]) -> list[Tensor]:
    computed = [tensor for tensor in batch if not tensor.is_leaf]
    return [leaf for leaf in leaves_behind(computed, not_behind) if isinstance(leaf, nn.Parameter)]


def _variables_of_transforms(tensors: Sequence[Tensor]) -> list[Tensor]:
    wrapped = [level for tensor in tensors for level in at_each_level(tensor)[:-1]]
    return [without_transforms(leaf) for leaf in leaves_behind(wrapped)]


def _refuse_parameters(key: str, leaves: Sequence[Tensor]) -> None:
    for leaf in leaves:
        if isinstance(leaf, nn.Parameter):
            raise _untrained_parameter_error(key, leaf)


def _untrained_parameter_error(key: str, parameter: Tensor) -> ValueError:
    message = (
        f"The loss reads an nn.Parameter of shape {list(parameter.shape)} that is no part of the state, so no step "
        "would train it. Run a split module as apply(state, ...), and read its parameters in a function that you pass "
        "as method=. Run any other as torch.func.functional_call(module, params, inputs), with its parameters in "
        "pe.dense.init. If it is to stay as it is, call requires_grad_(False) on it."
    )
    for name, table in SPECS[key].tables.items():
        if (table.rows, table.dim) == parameter.shape:
            return ValueError(
                f"{message} It has the shape of table {name!r}: for a tied head, pass make_step(..., tied=[{name!r}])."
            )
    return ValueError(message)


@opaque
def warn_of_unused_parameters(key: str) -> None:
    _warn(
        f"The loss does not depend on any dense parameter, such as {DENSE_SPECS[key].leaves[0].path}, so none will "
        "train. Call a module as torch.func.functional_call(module, params, inputs), and not as module(inputs)."
    )
