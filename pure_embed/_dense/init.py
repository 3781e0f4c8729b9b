"""Makes a dense state."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.private_torch import pytree

from .._base.derivative_ends import as_initial_value
from .._base.errors import described
from .._base.pytrees import PyTree
from .._base.torch_modes import never_in_inference_mode
from .._optim import optimizers
from .._optim.algorithm import Optimizer
from .._optim.tensor_optimizers import TensorAlgorithm, TensorOptimizer, TensorSlot
from .hyper import with_dense_hyper
from .spec import NOT_TRAINED, Bucket, DenseUsage, Leaf, Role, intern_dense
from .state import Dense, flatten_like_params
from .ties import sources_of

Choice: TypeAlias = Optimizer | TensorOptimizer | None


@never_in_inference_mode
def init(params: PyTree, optimizer: Optimizer | TensorOptimizer | Callable[[str], Choice]) -> Dense:
    """A state from any pytree of tensors, which are copied.

    An `nn.Parameter` is detached, and stays frozen if it does not require grad. No other tensor may require grad.
    Leaves that are one tensor, or the same view of one memory, stay tied: their gradients are added.

    Args:
        params: Such as `dict(module.named_parameters())`.
        optimizer: For all the leaves. Or a function `choose(path)` that gives a leaf's optimizer, or None to freeze it.
            A path is the leaf's keys joined by dots, such as "layers.0.bias".

    Returns:
        A `Dense` at step 0.

    Example:
        >>> params = dict(torch.nn.Linear(2, 1).named_parameters())
        >>> state = pe.dense.init(params, lambda path: None if path == "bias" else pe.adam(1e-3))
        >>> state.slots["first_moment"]["bias"] is None
        True
    """
    is_a_factory = isinstance(optimizer, type) or getattr(optimizer, "__module__", None) == optimizers.__name__
    if not isinstance(optimizer, Optimizer | TensorOptimizer) and (is_a_factory or not callable(optimizer)):
        raise TypeError(f"dense.init needs an optimizer, such as pe.adam(lr=0.001), not {optimizer!r}.")
    with_paths = pytree.tree_leaves_with_path(params)
    names = [f"params{pytree.keystr(path)}" for path, _ in with_paths]
    given = [leaf for _, leaf in with_paths]
    device = _common_device(given, names)
    sources = sources_of(given, names)
    choices = [
        _optimizer_for_leaf(optimizer, path, leaf, name) for (path, leaf), name in zip(with_paths, names, strict=True)
    ]
    advice = "Detach it, or differentiate by it with torch.func.grad."
    tensors = [as_initial_value(leaf, f"Parameter {name}", advice) for leaf, name in zip(given, names, strict=True)]

    shared_optimizer = None if callable(optimizer) else optimizer
    usages, roles, slots = _assign_usages(choices, sources, tensors, names, shared_optimizer)
    leaves = tuple(Leaf(name, tuple(leaf.shape), leaf.dtype) for name, leaf in zip(names, tensors, strict=True))
    spec = intern_dense(params, leaves, usages, roles)
    by_bucket = []
    for bucket in spec.buckets:
        flat = spec.flatten(bucket, [tensors[leaf] for leaf in bucket.leaves], bucket.dtype.to_real())
        first_leaf = bucket.leaves[0]
        bucket_slots = slots[first_leaf] if first_leaf in slots else _row_slots(bucket, choices, device)
        by_bucket.append([flat, *bucket_slots])
    step = torch.zeros((), dtype=torch.int64, device=device)
    without_hyper = Dense(spec, spec.arrange_buffers(by_bucket), (step.new_zeros(1),) * len(spec.hyper), step)
    if shared_optimizer is not None:
        return with_dense_hyper(without_hyper, _initial_hyper(shared_optimizer))
    return with_dense_hyper(
        without_hyper, {name: _initial_hyper_by_leaf(without_hyper, name, choices) for name in spec.hyper}
    )


def _common_device(leaves: Sequence[object], names: Sequence[str]) -> torch.device:
    device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), torch.device("cpu"))
    for name, leaf in zip(names, leaves, strict=True):
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
            hint = " Pass dict(module.named_parameters())." if isinstance(leaf, torch.nn.Module) else ""
            raise TypeError(f"Parameter {name} must be a dense tensor, not {described(leaf)}.{hint}")
        if leaf.device != device:
            raise ValueError(f"Parameter {name} is on {leaf.device}, but those before it are on {device}.")
    return device


def _optimizer_for_leaf(optimizer: object, path: pytree.KeyPath, leaf: Tensor, name: str) -> Choice:
    if isinstance(leaf, torch.nn.Parameter) and not leaf.requires_grad:
        return None
    choice = optimizer(".".join(map(_path_entry_text, path))) if callable(optimizer) else optimizer
    if not isinstance(choice, Optimizer | TensorOptimizer | None):
        raise TypeError(f"The choice for {name} must be an optimizer or None, not {choice!r}.")
    if isinstance(choice, Optimizer) and choice._algorithm.read:
        raise ValueError("Every step touches every dense parameter, so global decay is plain decay='decoupled' there.")
    return choice


def _path_entry_text(entry: Any) -> str:
    """Returns the dict key, list index or field name in one entry of a pytree's path."""
    return str(dataclasses.astuple(entry)[0])


def _assign_usages(
    choices: Sequence[Choice],
    sources: Sequence[int],
    tensors: Sequence[Tensor],
    names: Sequence[str],
    shared_optimizer: Choice,
) -> tuple[tuple[DenseUsage, ...], tuple[Role, ...], dict[int, list[Tensor]]]:
    """Returns the usages, each leaf's role, and the initial slots of the leaves whose rule takes whole tensors."""
    usages: list[DenseUsage] = [shared_optimizer._algorithm] if isinstance(shared_optimizer, Optimizer) else []
    roles: list[Role] = []
    slots = {}
    for index, (choice, source) in enumerate(zip(choices, sources, strict=True)):
        if source != index:
            if _usage_of(choice) != _usage_of(choices[source]):
                raise ValueError(
                    f"{names[source]} and {names[index]} are tied, so both must be frozen or have the same optimizer."
                )
            roles.append(roles[source])
            continue
        if isinstance(choice, TensorOptimizer):
            leaf_slots = _tensor_slots(choice, tensors[index], names[index])
            slot_specs = tuple(TensorSlot(name, tuple(slot.shape), slot.dtype) for name, slot in leaf_slots.items())
            roles.append(Role(len(usages), index))
            usages.append(dataclasses.replace(choice._algorithm, slots=slot_specs))
            slots[index] = list(leaf_slots.values())
            continue
        if _usage_of(choice) not in usages:
            usages.append(_usage_of(choice))
        roles.append(Role(usages.index(_usage_of(choice)), index))
    if isinstance(shared_optimizer, TensorOptimizer) and not slots:
        usages.append(shared_optimizer._algorithm)
    return tuple(usages or [NOT_TRAINED]), tuple(roles), slots


def _usage_of(choice: Choice) -> DenseUsage:
    return NOT_TRAINED if choice is None else choice._algorithm


def _tensor_slots(optimizer: TensorOptimizer, param: Tensor, name: str) -> dict[str, Tensor]:
    slots = optimizer._init(param)
    is_named = isinstance(slots, Mapping) and all(isinstance(slot_name, str) for slot_name in slots)
    if not is_named or not all(isinstance(slot, Tensor) for slot in slots.values()):
        raise TypeError(
            f"The optimizer's init must give a dict of tensors by name, but gave {name} {described(slots)}."
        )
    return {slot_name: slot.to(param.device, copy=True).contiguous() for slot_name, slot in slots.items()}


def _row_slots(bucket: Bucket, choices: Sequence[Any], device: torch.device) -> list[Tensor]:
    assert not isinstance(bucket.usage, TensorAlgorithm)
    buffers = []
    for slot in bucket.usage.slots:
        shape, dtype = bucket.slot_shape_and_dtype(slot)
        buffers.append(torch.zeros(shape, dtype=dtype, device=device))
        if slot.name == "accumulator":
            for index, rows in zip(bucket.leaves, buffers[-1].split(bucket.rows), strict=True):
                rows.fill_(choices[index]._initial_accumulator)
    return buffers


def _initial_hyper(choice: Choice) -> dict[str, object]:
    return {} if choice is None else dict(zip(choice._algorithm.hyper, choice._values, strict=True))


def _initial_hyper_by_leaf(state: Dense, name: str, choices: Sequence[Choice]) -> PyTree:
    """Returns a pytree with each leaf's starting value of a hyperparameter."""
    values = []
    for index, choice in enumerate(choices):
        value = _initial_hyper(choice).get(name)
        if not pytree.tree_is_leaf(value):
            value = flatten_like_params(state, value, f"The values of {name}")[index]
        values.append(value)
    return pytree.tree_unflatten(values, state._spec.structure)
