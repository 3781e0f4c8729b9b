"""Checks a call's tensors against its layout. Kernels trust what passes here, and check the ids themselves."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..memory.allocation import duplicate
from ..private_torch.tensors import lack_memory
from .counters import FAULTS_WIDTH
from .header import MAX_IDS, header_length
from .layout import Group
from .operands import Operands
from .vmap_axes import Members


def check_operands(call: Operands) -> None:
    """Raises unless every tensor has the shape, dtype and device that the layout says."""
    group, device = call.group, call.counters.device
    rows = group.held.total_rows
    if group.keying and call.buffers[0].dim() > 1:
        rows = call.buffers[0].shape[-2]  # keyed tables may have grown, so `as_grown` checks this later
    names = [*(buffer_format.name for buffer_format in group.rows.buffers), "keys"]
    for buffer, name, row_layout in zip(call.buffers, names, group.held.row_layouts, strict=False):
        # A GPU reaches the host's memory, if that is pinned, which `check_reachable` checks.
        may_be_placed = device.type == "cuda" and buffer.is_cpu and row_layout.dtype != torch.int64
        _expect(
            call,
            f"a buffer of {name}",
            buffer,
            (rows, row_layout.width),
            row_layout.dtype,
            buffer.device if may_be_placed else device,
        )
    _expect(call, "hyperparameters", call.hyper, (len(group.tables), group.hyper_count), torch.float64, device)
    if call.counters.dtype != torch.int64 or call.counters.shape[-1] < group.last_counter + FAULTS_WIDTH:
        raise _mismatch(group, "counters", call.counters, "the torch.int64 counters that `init` made")
    if group.matrix_features:
        _check_matrix(call)
    else:
        for what, tensor, dtype in (
            ("ids", call.ids, torch.int64),
            ("weights", call.weights, group.rows.compute_dtype),
        ):
            if tensor.dim() != len(call.members) + 1 or tensor.dtype != dtype or tensor.device != device:
                raise _mismatch(group, f"packed {what}", tensor, f"what `pack` made, on {device}")


def _expect(
    call: Operands, what: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.shape[len(call.members) :] != shape or tensor.dtype != dtype or tensor.device != device:
        raise _mismatch(call.group, what, tensor, f"{dtype} {list(shape)} on {device}")


def _check_matrix(call: Operands) -> None:
    matrix, features, device = call.ids, call.group.matrix_features, call.counters.device
    has_shape = matrix.dim() == len(call.members) + 3 and matrix.shape[-2] == features
    if not has_shape or matrix.dtype not in (torch.int64, torch.int32) or matrix.device != device:
        raise _mismatch(call.group, "ids", matrix, f"integers [bags, {features}, length] on {device}")


def position_count(group: Group, ids_shape: Sequence[int]) -> int:
    """Returns the length of a group's packed ids. For a matrix of ids, it is the length that packing would give."""
    if not group.matrix_features:
        return ids_shape[-1]
    bags, _, length = ids_shape[-3:]
    return header_length(len(group.features)) + len(group.features) * bags * length


def check_size(call: Operands) -> None:
    """Checks the length of the ids. It runs apart from the other checks, as graphs and sites take any length."""
    group = call.group
    if not header_length(len(group.features)) <= position_count(group, call.ids.shape) <= MAX_IDS:
        raise _mismatch(group, "packed ids", call.ids, f"what `pack` made, of at most {MAX_IDS} ids and offsets")


def check_memory(call: Operands) -> None:
    tensors = (*call.buffers, call.counters, call.hyper, call.ids, call.weights)
    if not lack_memory(tensors):
        return
    without_memory = next(tensor for tensor in tensors if lack_memory([tensor]))
    raise TypeError(
        f"Table {call.group.tables[0].name!r} got a {type(without_memory).__name__} among its leaves, ids or weights. "
        "Kernels need tensors with memory of their own, so pass plain ones."
    )


def is_plain_and_contiguous(buffer: Tensor) -> bool:
    """Returns whether kernels may write to a tensor of this class and layout, provided that nothing else sees it."""
    is_ordinary = type(buffer) is Tensor and not buffer.requires_grad and not buffer.is_inference()
    return is_ordinary and buffer.is_contiguous() and not buffer.is_neg()


def check_reachable(call: Operands) -> None:
    """Raises if a call on a GPU has a buffer in the host's memory that is not pinned."""
    for buffer in call.buffers:
        if buffer.is_cpu and buffer.numel() and not buffer.is_pinned():
            raise _mismatch(call.group, "a buffer", buffer, f"one on {call.counters.device}, or one that `init` placed")


def check_gradients(call: Operands, grads: Sequence[Tensor]) -> None:
    group, device = call.group, call.counters.device
    width, dtype = group.joined_width or group.rows.dim, group.rows.compute_dtype
    if len(grads) != (1 if group.joined_width else len(group.features)):
        raise ValueError(f"Table {group.tables[0].name!r} got {len(grads)} gradients, which do not fit its features.")
    for grad in grads:
        has_shape = grad.dim() == len(call.members) + 2 and grad.shape[-1] == width
        if not has_shape or grad.dtype != dtype or grad.device != device:
            raise _mismatch(group, "a gradient", grad, f"{dtype} [rows, {width}] on {device}")


def check_condition(where: Tensor, members: Members, device: torch.device) -> None:
    if where.dtype != torch.bool or where.dim() != len(members) or where.device != device:
        raise ValueError(f"`where` must be one boolean on {device}, not {where.dtype} {list(where.shape)}.")


def readable_gradients(group: Group, grads: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns the gradients as contiguous plain tensors. If they already are, it returns `grads` itself."""
    if lack_memory(grads):
        descriptions = [f"The gradient of feature {feature.name!r}" for feature in group.features]
        grads = list(map(in_memory, grads, ["The joined gradient"] if group.joined_width else descriptions))
    return grads if all(map(Tensor.is_contiguous, grads)) else list(map(Tensor.contiguous, grads))


def in_memory(tensor: Tensor, what: str) -> Tensor:
    """Returns `tensor` if kernels can read it, and else a plain copy. `what` names it in an error."""
    if not lack_memory([tensor]):
        return tensor
    try:
        return duplicate(tensor)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise TypeError(f"{what} is a {type(tensor).__name__}, which cannot be copied to a plain tensor.") from error


def _mismatch(group: Group, what: str, got: Tensor, expected: str) -> ValueError:
    return ValueError(
        f"Table {group.tables[0].name!r} got {what} of {got.dtype} {list(got.shape)} on {got.device}, "
        f"but needs {expected}. Leaves must keep their shape and dtype, and all lie on one device; "
        "a stacked state steps under torch.func.vmap."
    )
