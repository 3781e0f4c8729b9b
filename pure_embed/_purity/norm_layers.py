"""Versions of torch's batch norm and instance norm that a derivative of training can pass through.

torch treats their running statistics as constants. That is right for the gradient within one step. But they depend on
all the steps before, so the derivative of an evaluation by a learning rate must follow them.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from pure_embed_kernels.private_torch.transforms import as_constant, copy_for_each_member, is_tracked

from .._base.tracing import opaque

STATISTICS = "running_mean", "running_var"  # the buffers of torch's layers


@opaque
def writable_statistic(statistic: Tensor) -> Tensor:
    """Copies a statistic for each member of a vmap over hyperparameters, as members start alike and then differ."""
    return copy_for_each_member(statistic)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    return _normalized(False, input, running_mean, running_var, weight, bias, training, momentum, eps)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    return _normalized(True, input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


@opaque
def _normalized(
    by_instance: bool,
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    normalize = F.instance_norm if by_instance else F.batch_norm
    if mean is None or variance is None or not is_tracked([mean, variance, *([as_constant(x)] if training else [])]):
        return normalize(x, mean, variance, weight, bias, training, momentum, eps)
    if not training:
        return _normalized_with_statistics(x, mean, variance + eps, weight, bias)
    result = normalize(x, None, None, weight, bias, True, momentum, eps)
    if x.numel():
        new_variance, new_mean = _statistics(as_constant(x).to(mean.dtype), by_instance)
        mean.mul_(1 - momentum).add_(momentum * new_mean)
        variance.mul_(1 - momentum).add_(momentum * new_variance)
    return result


def _statistics(x: Tensor, by_instance: bool) -> tuple[Tensor, Tensor]:
    """Returns the variance and the mean of each channel."""
    spatial_axes = list(range(2, x.dim()))
    if not by_instance:
        return torch.var_mean(x, [0, *spatial_axes])
    variances, means = torch.var_mean(x, spatial_axes)
    return variances.mean(0), means.mean(0)


def _normalized_with_statistics(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    result = (x.movedim(1, -1) - mean) * variance.rsqrt()
    if weight is not None:
        result = result * weight
    if bias is not None:
        result = result + bias
    return result.movedim(-1, 1).to(x.dtype).contiguous()
