"""Chooses the path of a call: the kernels at once, the functional operators, or the differentiable reference."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pure_embed_kernels import back_ends, differentiable, fused, ops
from pure_embed_kernels import torch_private as private
from pure_embed_kernels.call import layout as L

from .._base.errors import described, listed, warn_if_large
from .._base.marks import making_leaves, opaque
from .._history import handover
from .._history.snapshot import Snapshot
from .._optim.method import Method, require_trainable, schedule_factor
from .ids import shapes_of
from .plan import Call, Plan, plan_of
from .spec import SPECS


class Inputs(NamedTuple):
    """A state and packed ids, as the strings, numbers and tensors that may enter a graph."""

    key: str
    buffers: Sequence[Tensor]
    hyper: Sequence[Tensor]
    counters: Tensor
    form: str
    shapes: Sequence[Sequence[int]]
    ids: Sequence[Tensor]
    weights: Sequence[Tensor]


def scheduled(method: Method, hyper: Tensor, counters: Tensor) -> Tensor:
    """`hyper` with the learning rate of the coming update."""
    if method.schedule is None:
        return hyper
    is_rate = torch.arange(hyper.shape[-1], device=hyper.device) == method.column("lr")
    return hyper * torch.where(is_rate, schedule_factor(method, counters[L.STEP]), 1)


def _operands(given: Inputs, found: Plan, call: Call) -> tuple[list[Tensor], list[Tensor]]:
    if given.counters.dim() != 1:
        raise ValueError("This state is a stack of states. Call it under torch.func.vmap, or `pe.unstack` it.")
    groups, operands = SPECS[given.key].groups, []
    for part, ids, weights in zip(found.parts, given.ids, given.weights, strict=True):
        group, hyper = groups[part.group], given.hyper[part.group]
        if ids.device != given.counters.device:
            raise ValueError(
                f"The ids of feature {part.features[0].name!r} are on {ids.device}, "
                f"but the tables are on {given.counters.device}."
            )
        if call is found.update or group.rows.read:
            hyper = scheduled(group.method, hyper, given.counters)
        elif not private.is_plain_eager() or hyper.requires_grad:
            hyper = hyper.detach()  # unread, and no reason for the slow path
        operands += [hyper, ids, weights]
    return [given.buffers[i] for i in call.buffers], operands


def _needs_reference(given: Inputs, *tensors: Sequence[Tensor]) -> bool:
    if given.counters.device.type in back_ends.BACK_ENDS and not private.is_tracked(itertools.chain(*tensors)):
        return False
    SPECS[given.key].require_whole("differentiated, or run on a device without kernels")
    return True


def _ready(buffers: Sequence[Tensor]) -> Sequence[Tensor]:
    """For torch's own operations, which would rebuild a snapshot by copying."""
    for buffer in buffers:
        if type(buffer) is Snapshot and not private.is_inside_compiler():
            handover.bring_back(buffer, {id(each) for each in buffers})
    return buffers


def _table_names(given: Inputs, found: Plan) -> str:
    return listed(table.name for part in found.parts for table in SPECS[given.key].groups[part.group].tables)


def _read(name: str, given: Inputs, call: Call, found: Plan, grads: Sequence[Tensor], *others: Any) -> list[Tensor]:
    """Runs one of the operators that only read the tables."""
    buffers, operands = _operands(given, found, call)
    if _needs_reference(given, buffers, operands, grads):
        path, buffers = getattr(differentiable, name), list(_ready(buffers))
    elif private.is_plain_eager():
        path, buffers = getattr(fused, name), handover.pinned(buffers)
    else:
        path, buffers = getattr(ops, name), list(_ready(buffers))
    return path(call.layout, buffers, operands, given.counters, *others)


@opaque
def lookup(*arguments: Any) -> list[Tensor]:
    """An activation for each entry."""
    given = Inputs(*arguments)
    found = plan_of(given.key, given.form)
    shapes = shapes_of(given.shapes, len(found.entries))
    sizes = [[math.prod(shapes[i]) for i in part.entries] for part in found.parts]
    outputs = _read("lookup", given, found.lookup, found, (), [sum(each) for each in sizes]) if sizes else []
    activations: list[Any] = [None] * len(shapes)
    for part, output, its_sizes in zip(found.parts, outputs, sizes, strict=True):
        pieces = output.split_with_sizes(its_sizes) if len(its_sizes) > 1 else [output]
        for i, piece in zip(part.entries, pieces, strict=True):
            activations[i] = piece if len(shapes[i]) == 1 else piece.view(*shapes[i], piece.shape[-1])
    return activations


def gradients(given: Inputs, found: Plan, grads: Sequence[Any], clip: bool = True) -> list[Tensor]:
    """As the operators take them: in the order of the parts, `[rows, dim]`, and clipped."""
    shapes, groups, ready = shapes_of(given.shapes, len(found.entries)), SPECS[given.key].groups, []
    device = given.counters.device
    require_trainable(groups[0].method)
    for part in found.parts:
        rows, method = groups[part.group][:2]
        dim, dtype, clips = rows.dim, rows.compute_dtype, clip and "max_gradient" in method.hyper
        for i, feature in zip(part.entries, part.features, strict=True):
            grad, shape = grads[i], (*shapes[i], dim)
            if not isinstance(grad, Tensor) or grad.shape != shape or grad.dtype != dtype or grad.device != device:
                grad = _converted(feature.name, grad, shape, dtype, device)
            if grad.layout != torch.strided or grad.is_neg():
                grad = grad.to_dense().resolve_neg()
            if clips and isinstance(found.entries[i], str):
                bound = given.hyper[part.group][feature.table, method.column("max_gradient")].to(dtype)
                grad = torch.clamp(grad, -bound, bound)
            ready.append(grad if len(shape) == 2 else grad.flatten(0, -2))
    return ready


def _converted(feature: str, grad: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if not isinstance(grad, Tensor) or not grad.is_floating_point():
        raise TypeError(f"The gradient of feature {feature!r} must be a floating-point tensor, not {described(grad)}.")
    if grad.shape != shape:
        raise ValueError(
            f"The gradient of feature {feature!r} has shape {list(grad.shape)}, but its activation has {list(shape)}."
        )
    if grad.device != device:
        raise ValueError(f"The gradient of feature {feature!r} is on {grad.device}, but the tables are on {device}.")
    return grad.to(dtype)


@opaque
def update(grads: Sequence[Any], where: Tensor | None, *arguments: Any) -> list[Tensor]:
    """The buffers that the plan names, and last the counters."""
    given = Inputs(*arguments)
    found, counters = plan_of(given.key, given.form), given.counters
    with making_leaves():
        buffers, operands = _operands(given, found, found.update)
        grads = gradients(given, found, grads)
        arguments = (found.update.layout, buffers, operands, counters, grads, condition(where, counters))
        if _needs_reference(given, buffers, operands, grads):
            cause = "a derivative is being taken through it (does a parameter require grad?)"
            path, cause = (
                differentiable.update,
                cause if counters.device.type in back_ends.BACK_ENDS else "of its device",
            )
        elif private.is_plain_eager():
            return handover.update(*arguments)
        else:
            path, cause = ops.update, "" if torch.compiler.is_compiling() else "it is transformed but not under pe.jit"
        for buffer in _ready(buffers) if cause else ():
            warn_if_large(buffer, f"An update of {_table_names(given, found)} costs O(table), because {cause}.")
        return path(*arguments)


@opaque
def row_sums(grads: Sequence[Any], squares: bool, *arguments: Any) -> list[Tensor]:
    """See `fused.row_sums`."""
    given = Inputs(*arguments)
    found = plan_of(given.key, given.form)
    grads = gradients(given, found, grads)
    return _read("row_sums", given, found.update, found, grads, grads, squares)


def condition(where: Any, like: Tensor) -> Tensor | None:
    """An update's `where`, checked, on the device of `like`."""
    if isinstance(where, bool):
        return torch.full((), where, device=like.device)
    if where is not None and (not isinstance(where, Tensor) or where.dtype != torch.bool or where.numel() != 1):
        raise TypeError(f"`where` must be a tensor of one boolean, not {described(where)}.")
    if where is not None and where.device != like.device:
        raise ValueError(f"`where` is on {where.device}, but the state is on {like.device}.")
    return where if where is None or not where.dim() else where.reshape(())
