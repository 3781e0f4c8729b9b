"""Lists the functions of torch that leave their arguments unchanged. Any other is assumed to write to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.tracing import static

TorchFunction: TypeAlias = Callable[..., Any]


# What a function does with the tensors that it is given. These are strings, as the tracer cannot compare the
# enum that a `static` function returns.
Use: TypeAlias = Literal["describes", "reads", "views", "may write"]


def _functions(names: str) -> frozenset[TorchFunction]:
    """Returns every function with one of these names in `torch`, in `torch.nn.functional` and among tensor methods."""
    namespaces = torch, F, Tensor
    found = [getattr(namespace, name, None) for name in names.split() for namespace in namespaces]
    return frozenset(filter(callable, found))


def _getters(names: str) -> frozenset[TorchFunction]:
    return frozenset(getattr(Tensor, name).__get__ for name in names.split())


GRADIENT_FUNCTIONS: frozenset[TorchFunction] = frozenset([torch.autograd.grad, Tensor.register_hook])

# These read no element of a tensor. They concern the object itself, so they must not be given a copy of it.
_DESCRIBING = (
    _functions("size dim numel nelement stride is_floating_point is_complex is_contiguous element_size __len__")
    | _functions("new_zeros new_ones new_full new_empty new_tensor zeros_like ones_like empty_like full_like")
    | _getters("shape ndim dtype device layout is_cpu is_cuda is_meta is_sparse is_nested is_quantized")
    | _getters("requires_grad is_leaf grad grad_fn")
    | _functions("requires_grad_")
    | GRADIENT_FUNCTIONS
)

# These return new memory. A function that is missing here only costs a copy.
_READING = (
    _functions("linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot addmm baddbmm spmm cdist")
    | _functions("conv1d conv2d conv3d conv_transpose1d conv_transpose2d layer_norm group_norm rms_norm prelu")
    | _functions("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell multi_head_attention_forward")
    | _functions("add sub mul div pow __add__ __sub__ __mul__ __truediv__ __pow__ __radd__ __rsub__ __rmul__")
    | _functions("neg abs square sqrt exp log tanh sigmoid softmax normalize norm sum mean where masked_fill")
    | _functions("eq ne lt le gt ge __eq__ __ne__ cat stack repeat clone index_select gather item tolist")
    | {torch.sparse.mm, torch.linalg.norm, torch.linalg.vector_norm}
)

# These may return a view of their first argument, and read any others.
_VIEWING = (
    _functions("__getitem__ t transpose permute view reshape flatten squeeze unsqueeze expand narrow select")
    | _functions("detach to type_as float long contiguous")
    | _getters("T mT data")
)

_BY_USE: dict[Use, frozenset[TorchFunction]] = {"describes": _DESCRIBING, "reads": _READING, "views": _VIEWING}
_USES = {function: use for use, functions in _BY_USE.items() for function in functions}


@static
def use_of(function: TorchFunction) -> Use:
    return _USES.get(function, "may write")


GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class EmbeddingCall(NamedTuple):
    """The arguments of `F.embedding`."""

    input: Tensor
    weight: Tensor
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False


class BagCall(NamedTuple):
    """The arguments of `F.embedding_bag`."""

    input: Any  # a tensor, or a `Jagged`, which this layer cannot import
    weight: Tensor
    offsets: Tensor | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    mode: str = "mean"
    sparse: bool = False
    per_sample_weights: Tensor | None = None
    include_last_offset: bool = False
    padding_idx: int | None = None


def running_statistics(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> list[Tensor]:
    """Takes the arguments of `F.batch_norm`, and returns those that it writes to without raising their version."""
    return [statistic for statistic in (running_mean, running_var) if training and statistic is not None]
