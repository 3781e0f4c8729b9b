"""Reaches the private parts of autograd's engine."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable

from .transforms import is_plain_eager

GRADIENT_OF_A_LEAF: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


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
