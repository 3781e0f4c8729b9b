"""One optimizer step on dense parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.derivative_ends import detached_unless
from .._base.errors import described, listed
from .._base.numbers import as_condition
from .._base.pytrees import PyTree
from .._base.torch_modes import never_in_inference_mode
from .._base.tracing import opaque, static
from .._optim.algorithm import Serving, require_trainable, schedule_factor
from .._optim.tensor_optimizers import TensorAlgorithm
from .._optim.trace_rules import require_unchanged
from .._random.redirect_torch import with_default_key
from .rounding import HALF_DTYPES, stored_as
from .rule import step_bucket
from .spec import DENSE_SPECS, Bucket, DenseSpec, Leaf
from .state import Dense, flatten_like_params, require_dense

Buffers: TypeAlias = Sequence[Sequence[Tensor]]
_STEPS_PER_BUCKET = 1 << 41  # so that no two parameters ever draw from one key, nor from that of a loss


def update(state: Dense, grads: PyTree, *, where: Tensor | None = None) -> Dense:
    """The state after one optimizer step. `state` stays as it is.

    Args:
        state: What `dense.init` made, or a later state.
        grads: A pytree like `state.params`. Those of tied leaves are added, and those of frozen leaves are not read.
        where: One boolean. If it is false, the result equals `state`, and no step is counted.

    Returns:
        The next `Dense`.

    Example:
        >>> state = pe.dense.init({"w": torch.ones(2)}, pe.sgd(0.5))
        >>> pe.dense.update(state, {"w": torch.tensor([1.0, 2.0])}).params["w"].tolist()
        [0.5, 0.0]
    """
    require_dense(state)
    return update_trained(state, summed_over_ties(state, grads), where)


def summed_over_ties(state: Dense, grads: PyTree) -> list[Tensor]:
    """Takes a pytree like the parameters, and returns the gradients of those that train."""
    by_leaf = flatten_like_params(state, grads, "The gradients")
    _require_one_trainable_state(state._key, state._step.dim())
    return _summed_over_ties(state._key, by_leaf, state._step)


@never_in_inference_mode
def update_trained(state: Dense, grads: Sequence[Tensor], where: Tensor | None) -> Dense:
    """`grads` are those of the parameters that train, as `trained_and_fixed` lists them."""
    key = state._key
    _require_one_trainable_state(key, state._step.dim())
    user_schedules, tensor_rules = _users_functions(key)
    # The user's functions are called here, where the tracer sees them and guards what they read.
    factors = [schedule_factor(state._spec.schedules[usage], state._step) for usage in user_schedules]
    rule_outputs = [_call_tensor_rule(state, grads, factors, *indices) for indices in tensor_rules]
    buffers, step = _update(key, state._buffers, state._hyper, state._step, grads, factors, rule_outputs, where)
    return Dense(state._spec, buffers, state._hyper, step)


@static
def _require_one_trainable_state(key: str, member_axes: int) -> None:
    if DENSE_SPECS[key].is_frozen:
        require_trainable(Serving())
    if member_axes:
        raise ValueError("This state is a stack of states. Call it under torch.func.vmap, or `pe.unstack` it.")


@static
def _users_functions(key: str) -> tuple[tuple[int, ...], tuple[tuple[int, int, int], ...]]:
    spec = DENSE_SPECS[key]
    return spec.user_schedules, spec.tensor_rules


@opaque
def _summed_over_ties(key: str, grads: Sequence[Any], step: Tensor) -> list[Tensor]:
    spec = DENSE_SPECS[key]
    sums: dict[int, Tensor | None] = dict.fromkeys(spec.trained)
    for leaf, role, grad in zip(spec.leaves, spec.roles, grads, strict=True):
        if role.source in sums:
            _check_gradient(leaf, grad, step.device)
            so_far = sums[role.source]
            sums[role.source] = grad if so_far is None else so_far + grad
    return list(sums.values())  # type: ignore[arg-type]


def _check_gradient(leaf: Leaf, grad: object, device: torch.device) -> None:
    if not isinstance(grad, Tensor) or grad.shape != leaf.shape:
        raise ValueError(f"The gradient of {leaf.path} must have shape {list(leaf.shape)}, but is {described(grad)}.")
    if not torch.can_cast(grad.dtype, leaf.dtype):
        raise TypeError(
            f"Parameter {leaf.path} is {leaf.dtype}, and cannot store the result of a {grad.dtype} gradient."
        )
    if grad.device != device:
        raise ValueError(f"The gradient of {leaf.path} is on {grad.device}, but the parameters are on {device}.")


def _hyper_of(
    spec: DenseSpec, bucket: Bucket, hyper: Sequence[Tensor], step: Tensor, factors: Sequence[Tensor]
) -> list[Tensor]:
    """Returns the hyperparameters of the bucket's rule, each `[1]` or `[leaves]`, with the schedule applied to lr."""
    values = [hyper[index] for index in bucket.hyper_indices]
    if bucket.usage.schedule is None:
        return values
    factor_by_usage = dict(zip(spec.user_schedules, factors, strict=True))
    factor = factor_by_usage.get(spec.roles[bucket.leaves[0]].usage)
    lr_index = bucket.usage.hyper.index("lr")
    values[lr_index] = values[lr_index] * (schedule_factor(bucket.usage.schedule, step) if factor is None else factor)
    return values


@static
def _names_for_rule(key: str, usage: int) -> tuple[tuple[str, ...], tuple[str, ...], str]:
    algorithm = DENSE_SPECS[key].usages[usage]
    assert isinstance(algorithm, TensorAlgorithm)
    return tuple(slot.name for slot in algorithm.slots), (*algorithm.hyper, "step"), algorithm.name


def _call_tensor_rule(
    state: Dense, grads: Sequence[Tensor], factors: Sequence[Tensor], bucket_index: int, usage: int, grad_index: int
) -> list[Tensor]:
    """Calls a user's rule on one whole parameter. Returns the new parameter and slots, with shapes yet unchecked."""
    slot_names, hyper_names, name = _names_for_rule(state._key, usage)
    param, slots, hyper = _arguments_of_rule(
        state._key, bucket_index, state._buffers, state._hyper, state._step, factors
    )
    rule = state._spec.usages[usage].rule  # type: ignore[union-attr]
    grad = grads[grad_index].clone()  # The rule may write to it, and gradients can share memory.
    slots_by_name = dict(zip(slot_names, slots, strict=True))
    hyper_by_name = dict(zip(hyper_names, hyper, strict=True))
    # A `Dense` has no seed, so a rule's noise follows from the step and the parameter alone.
    result = with_default_key(
        lambda: rule(param, grad, slots_by_name, hyper_by_name),
        key=lambda: state._step + (bucket_index + 1) * _STEPS_PER_BUCKET,
    )
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError(f"The rule {name!r} must return the new parameter and a dict of the new slots.")
    if set(result[1]) != set(slot_names):
        raise ValueError(f"The rule {name!r} has slots [{listed(slot_names)}] but returned [{listed(result[1])}].")
    return [result[0], *[result[1][slot] for slot in slot_names]]


@opaque
def _arguments_of_rule(
    key: str, bucket_index: int, buffers: Buffers, hyper: Sequence[Tensor], step: Tensor, factors: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Returns copies of a rule's arguments, as a rule that was written for `torch.optim` may well write to them."""
    spec = DENSE_SPECS[key]
    bucket = spec.buckets[bucket_index]
    (leaf,) = bucket.leaves
    flat, *slots = [buffer.clone() for buffer in bucket.buffers_in(buffers)]
    values = [by_leaf[min(leaf, len(by_leaf) - 1)].clone() for by_leaf in _hyper_of(spec, bucket, hyper, step, factors)]
    return spec.unflatten(bucket, flat)[leaf], slots, [*values, (step + 1).double()]


@opaque
def _update(
    key: str,
    buffers: Buffers,
    hyper: Sequence[Tensor],
    step: Tensor,
    grads: Sequence[Tensor],
    factors: Sequence[Tensor],
    rule_outputs: Sequence[Sequence[Tensor]],
    where: object,
) -> tuple[tuple[tuple[Tensor, ...], ...], Tensor]:
    spec = DENSE_SPECS[key]
    require_unchanged(spec.changeable_rules)
    where = as_condition(where, step.device)
    if where is not None:
        grads = detached_unless(where, grads)
    remaining_outputs = iter(rule_outputs)
    results: list[Sequence[Tensor]] = []
    for bucket in spec.buckets:
        old = bucket.buffers_in(buffers)
        if isinstance(bucket.usage, Serving):
            results.append(old)
        elif isinstance(bucket.usage, TensorAlgorithm):
            results.append(_store_rule_output(spec, bucket, old, next(remaining_outputs), step, where))
        else:
            bucket_grads = [grads[index] for index in bucket.grad_indices]
            bucket_hyper = _hyper_of(spec, bucket, hyper, step, factors)
            results.append(step_bucket(spec, bucket, old, bucket_grads, bucket_hyper, step, where))
    return spec.arrange_buffers(results), step + (1 if where is None else where)


def _store_rule_output(
    spec: DenseSpec, bucket: Bucket, old: Sequence[Tensor], output: Sequence[Tensor], step: Tensor, where: Tensor | None
) -> list[Tensor]:
    """Checks the parameter and slots that a user's rule returned, and makes the bucket's new buffers of them."""
    assert isinstance(bucket.usage, TensorAlgorithm)
    leaf = spec.leaves[bucket.leaves[0]]
    expected = [(leaf.path, leaf.shape, leaf.dtype)]
    expected += [(f"slot {name!r} of {leaf.path}", shape, dtype) for name, shape, dtype in bucket.usage.slots]
    for (what, shape, dtype), value in zip(expected, output, strict=True):
        if not isinstance(value, Tensor) or value.shape != shape or not torch.can_cast(value.dtype, dtype):
            raise ValueError(
                f"The rule {bucket.usage.name!r} gave {described(value)} for {what}, which is {dtype} {list(shape)}."
            )
    if where is not None:
        output = detached_unless(where, output)
    stored_dtype = old[0].dtype
    has_more_digits = stored_dtype in HALF_DTYPES and output[0].dtype != leaf.dtype
    exact = spec.flatten(bucket, output[:1], torch.float32 if has_more_digits else stored_dtype)
    new = [stored_as(stored_dtype, exact, bucket.leaves[0], step)]
    new += [value.to(slot.dtype).contiguous() for value, slot in zip(output[1:], old[1:], strict=True)]
    return new if where is None else [torch.where(where, after, before) for after, before in zip(new, old, strict=True)]
