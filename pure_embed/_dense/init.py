"""Makes a dense state."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pure_embed_kernels.private_torch import pytree

from .._base.derivative_ends import as_first_value
from .._base.errors import described
from .._base.pytrees import PyTree
from .._base.torch_modes import making_leaves
from .._optim.algorithm import Optimizer
from .._optim.tensor_optimizers import TensorAlgorithm, TensorOptimizer, TensorSlot
from .hyper import with_dense_hyper
from .spec import NOT_TRAINED, Bucket, DenseUsage, Leaf, Role, intern_dense
from .state import Dense, like_params
from .ties import sources_of

Choice: TypeAlias = Optimizer | TensorOptimizer | None


@making_leaves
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
    if not isinstance(optimizer, Optimizer | TensorOptimizer) and not callable(optimizer):
        raise TypeError(f"dense.init needs an optimizer, such as pe.adam(lr=0.001), not {optimizer!r}.")
    found = pytree.tree_leaves_with_path(params)
    names = [f"params{pytree.keystr(path)}" for path, _ in found]
    given = [leaf for _, leaf in found]
    device = _common_device(given, names)
    sources = sources_of(given, names)
    choices = [_choice(optimizer, path, leaf, name) for (path, leaf), name in zip(found, names, strict=True)]
    advice = "Detach it, or differentiate by it with torch.func.grad."
    tensors = [as_first_value(leaf, f"Parameter {name}", advice) for leaf, name in zip(given, names, strict=True)]

    for_all = None if callable(optimizer) else optimizer
    usages, roles, slots = _assigned(choices, sources, tensors, names, for_all)
    leaves = tuple(Leaf(name, tuple(leaf.shape), leaf.dtype) for name, leaf in zip(names, tensors, strict=True))
    spec = intern_dense(params, leaves, usages, roles)
    by_bucket = []
    for bucket in spec.buckets:
        flat = spec.flatten(bucket, [tensors[i] for i in bucket.leaves], bucket.dtype.to_real())
        first = bucket.leaves[0]
        by_bucket.append([flat, *(slots[first] if first in slots else _row_slots(bucket, choices, device))])
    step = torch.zeros((), dtype=torch.int64, device=device)
    blank = Dense(spec, spec.arranged(by_bucket), (step.new_zeros(1),) * len(spec.hyper), step)
    if for_all is not None:
        return with_dense_hyper(blank, _values_of(for_all))
    return with_dense_hyper(blank, {name: _by_leaf(blank, name, choices) for name in spec.hyper})


def _common_device(leaves: Sequence[object], names: Sequence[str]) -> torch.device:
    device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), torch.device("cpu"))
    for name, leaf in zip(names, leaves, strict=True):
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
            hint = " Pass dict(module.named_parameters())." if isinstance(leaf, torch.nn.Module) else ""
            raise TypeError(f"Parameter {name} must be a dense tensor, not {described(leaf)}.{hint}")
        if leaf.device != device:
            raise ValueError(f"Parameter {name} is on {leaf.device}, but those before it are on {device}.")
    return device


def _choice(optimizer: object, path: pytree.KeyPath, leaf: Tensor, name: str) -> Choice:
    if isinstance(leaf, torch.nn.Parameter) and not leaf.requires_grad:
        return None
    choice = optimizer(".".join(map(_word, path))) if callable(optimizer) else optimizer
    if not isinstance(choice, Optimizer | TensorOptimizer | None):
        raise TypeError(f"The choice for {name} must be an optimizer or None, not {choice!r}.")
    if isinstance(choice, Optimizer) and choice._algorithm.read:
        raise ValueError("Every step touches every dense parameter, so global decay is plain decay='decoupled' there.")
    return choice


def _word(entry: Any) -> str:
    """Of a pytree's path: a dict's key, a list's index or a field's name."""
    return str(dataclasses.astuple(entry)[0])


def _assigned(
    choices: Sequence[Choice], sources: Sequence[int], tensors: Sequence[Tensor], names: Sequence[str], for_all: Choice
) -> tuple[tuple[DenseUsage, ...], tuple[Role, ...], dict[int, list[Tensor]]]:
    """The usages, each leaf's role, and the slots of the leaves whose rule takes whole tensors."""
    usages: list[DenseUsage] = [for_all._algorithm] if isinstance(for_all, Optimizer) else []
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
            own = _whole_slots(choice, tensors[index], names[index])
            forms = tuple(TensorSlot(name, tuple(slot.shape), slot.dtype) for name, slot in own.items())
            roles.append(Role(len(usages), index))
            usages.append(dataclasses.replace(choice._algorithm, slots=forms))
            slots[index] = list(own.values())
            continue
        if _usage_of(choice) not in usages:
            usages.append(_usage_of(choice))
        roles.append(Role(usages.index(_usage_of(choice)), index))
    if isinstance(for_all, TensorOptimizer) and not slots:
        usages.append(for_all._algorithm)
    return tuple(usages or [NOT_TRAINED]), tuple(roles), slots


def _usage_of(choice: Choice) -> DenseUsage:
    return NOT_TRAINED if choice is None else choice._algorithm


def _whole_slots(optimizer: TensorOptimizer, param: Tensor, name: str) -> dict[str, Tensor]:
    slots = optimizer._init(param)
    is_named = isinstance(slots, Mapping) and all(isinstance(each, str) for each in slots)
    if not is_named or not all(isinstance(slot, Tensor) for slot in slots.values()):
        raise TypeError(
            f"The optimizer's init must give a dict of tensors by name, but gave {name} {described(slots)}."
        )
    return {each: slot.to(param.device, copy=True).contiguous() for each, slot in slots.items()}


def _row_slots(bucket: Bucket, choices: Sequence[Any], device: torch.device) -> list[Tensor]:
    assert not isinstance(bucket.usage, TensorAlgorithm)
    buffers = []
    for slot in bucket.usage.slots:
        shape, dtype = bucket.slot_form(slot)
        buffers.append(torch.zeros(shape, dtype=dtype, device=device))
        if slot.name == "accumulator":
            for index, rows in zip(bucket.leaves, buffers[-1].split(bucket.rows), strict=True):
                rows.fill_(choices[index]._initial_accumulator)
    return buffers


def _values_of(choice: Choice) -> dict[str, Any]:
    return {} if choice is None else dict(zip(choice._algorithm.hyper, choice._values, strict=True))


def _by_leaf(state: Dense, name: str, choices: Sequence[Choice]) -> Any:
    """A pytree with each leaf's starting value of a hyperparameter."""
    values = []
    for index, choice in enumerate(choices):
        value = _values_of(choice).get(name)
        values.append(
            value if pytree.tree_is_leaf(value) else like_params(state, value, f"The values of {name}")[index]
        )
    return pytree.tree_unflatten(values, state._spec.structure)
