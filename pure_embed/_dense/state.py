"""The optimizers over a pytree of ordinary tensors.

Leaves of one dtype lie end to end in a flat buffer, so a step is one fused pass however many there are.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pure_embed_kernels.torch_private import is_transformed, pytree

from .._base.errors import described, unknown
from .._base.marks import making_leaves, opaque, static
from .._base.numbers import as_condition, as_number, is_complex
from .._base.sheets import ROWS_SHOWN, Displayed, Sheet, is_readable, printable, state_title, value_range, with_rest
from .._base.tree import Movable, node
from .._optim.method import Optimizer, require_trainable, schedule_factor, title_of
from .rule import step_bucket
from .spec import DENSE_SPECS, Leaf, intern_dense, is_integer


@node(static=("_key",))
class Dense(Movable, Displayed):
    """Dense parameters with their optimizer slots and hyperparameters: an immutable pytree, made by `dense.init`."""

    _key: str
    _buffers: tuple[tuple[Tensor, ...], ...]  # the parameters and then each slot, as a buffer for each bucket
    _hyper: tuple[Tensor, ...]  # each `[1]`, or `[leaves]`
    _step: Tensor

    @property
    def params(self) -> Any:
        """The pytree of parameters."""
        return pytree.tree_unflatten(_views(self._key, self._buffers[0], True), DENSE_SPECS[self._key].structure)

    @property
    def slots(self) -> dict[str, Any]:
        """The optimizer's state by name, each a pytree like `params`."""
        spec = DENSE_SPECS[self._key]
        return {
            name: pytree.tree_unflatten(_views(self._key, buffers, wide), spec.structure)
            for (name, wide), buffers in zip(spec.mode.slots, self._buffers[1:], strict=True)
        }

    @property
    def hyper(self) -> dict[str, Any]:
        """The hyperparameters by name: each a tensor, or a pytree like `params` if it was given for each leaf."""
        spec = DENSE_SPECS[self._key]
        values = [value.clone().unbind(-1) for value in self._hyper]
        trees = [each[0] if len(each) == 1 else pytree.tree_unflatten(each, spec.structure) for each in values]
        return dict(zip(spec.mode.hyper, trees, strict=True))

    @property
    def step(self) -> Tensor:
        """The number of updates so far."""
        return self._step.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        spec = DENSE_SPECS[self._key]
        return _unpickle, ((spec.skeleton(), spec.leaves, spec.mode), self._buffers, self._hyper, self._step)

    def _sheets(self) -> list[Sheet]:
        spec = DENSE_SPECS[self._key]
        if not is_readable(self):
            return [Sheet(f"Dense of {len(spec.leaves)} tensors")]
        hyper = [f"{name}={value_range(value)}" for name, value in zip(spec.mode.hyper, self._hyper, strict=True)]
        title = f"{state_title('Dense', self._step, self._buffers)}: {title_of(spec.mode)}, {', '.join(hyper)}"
        rows: list[tuple[str, ...]] = [
            (printable(leaf.path), str(list(leaf.shape)), str(leaf.dtype).removeprefix("torch."))
            for leaf in spec.leaves[:ROWS_SHOWN]
        ]
        return [Sheet(title, ("parameter", "shape", "dtype"), with_rest(rows, len(spec.leaves)))]


def _unpickle(description: tuple[Any, ...], *leaves: Any) -> Dense:
    return Dense(intern_dense(*description).key, *leaves)


@opaque
def _views(key: str, buffers: Sequence[Tensor], wide: bool) -> list[Tensor]:
    return DENSE_SPECS[key].unflatten(buffers, wide)


def init(params: Any, optimizer: Optimizer) -> Dense:
    """A state from any pytree of tensors, which are detached and copied."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"dense.init needs an optimizer, such as pe.adam(lr=0.001), not {optimizer!r}.")
    method, named = optimizer._method, {pytree.keystr(path): x for path, x in pytree.tree_leaves_with_path(params)}
    if method.read:
        raise ValueError("Every step touches every dense parameter, so global decay is plain decay='decoupled' there.")
    device = next((leaf.device for leaf in named.values() if isinstance(leaf, Tensor)), torch.device("cpu"))
    for path, leaf in named.items():
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
            hint = " Pass dict(module.named_parameters())." if isinstance(leaf, torch.nn.Module) else ""
            raise TypeError(f"Parameter params{path} must be a dense tensor, not {described(leaf)}.{hint}")
        if leaf.device != device:
            raise ValueError(f"Parameter params{path} is on {leaf.device}, but those before it are on {device}.")
    leaves = [leaf if is_transformed(leaf) else leaf.detach() for leaf in named.values()]
    spec = intern_dense(params, tuple(Leaf(f"params{p}", tuple(x.shape), x.dtype) for p, x in named.items()), method)

    with making_leaves():
        flat = tuple(spec.flatten(bucket, leaves, bucket.dtype.to_real()) for bucket in spec.buckets)
        slots = spec.new_buffers(device)[1:]
        for slot, buffers in zip(method.slots, slots, strict=True):
            for buffer in buffers:
                buffer.fill_(optimizer._initial_accumulator if slot.name == "accumulator" else 0)
        step = torch.zeros((), dtype=torch.int64, device=device)
        blank = Dense(spec.key, (flat, *slots), (step,) * len(method.hyper), step)
        return with_hyper(blank, dict(zip(method.hyper, optimizer._values, strict=True)))


def traceable(value: Any) -> Any:
    """A float becomes a tensor while tracing: passed on as it is, its value would be fixed in the graph."""
    if torch.compiler.is_dynamo_compiling() and isinstance(value, float):
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    return value


def with_hyper(state: Dense, values: Mapping[str, Any]) -> Dense:
    hyper = list(state._hyper)
    for name, value in values.items():
        each = [value] if pytree.tree_is_leaf(value) else like_params(state, value, f"The values of {name}")
        hyper[_column(state._key, name)] = _hyper_leaf(state._key, name, [traceable(x) for x in each], state._step)
    return Dense(state._key, state._buffers, tuple(hyper), state._step)


@static
def _column(key: str, name: str) -> int:
    names = DENSE_SPECS[key].mode.hyper
    if name not in names:
        raise unknown("hyperparameter", name, names, " of the dense parameters")
    return names.index(name)


@opaque
def _hyper_leaf(key: str, name: str, values: Sequence[Any], step: Tensor) -> Tensor:
    leaves = DENSE_SPECS[key].leaves
    for leaf, value in zip(leaves, values if len(values) > 1 else list(values) * len(leaves), strict=False):
        is_real = value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float | np.floating)
        if (is_complex(value) and not leaf.dtype.is_complex) or (is_real and is_integer(leaf.dtype)):
            kind = "floating-point" if is_real else "complex"
            raise TypeError(f"Parameter {leaf.path} is {leaf.dtype}, and cannot store the result of a {kind} {name}.")
    dtype = torch.complex128 if any(is_complex(value) for value in values) else torch.float64
    with making_leaves():
        numbers = torch.stack([as_number(value, f"The {name}", step.device, dtype) for value in values or [0]])
        return numbers.expand(*step.shape, -1).contiguous()


def like_params(state: Dense, tree: Any, what: str) -> list[Any]:
    """The leaves of `tree`, in the order of the parameters."""
    try:
        return DENSE_SPECS[state._key].structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{what} must have the structure of the parameters. {error}") from None


def update(state: Dense, grads: Any, *, where: Tensor | None = None) -> Dense:
    """The state after one optimizer step. `state` stays as it is.

    Args:
        grads: A pytree like `state.params`.
        where: One boolean. If it is false, the result equals `state`, and no step is counted.
    """
    if not isinstance(state, Dense):
        raise TypeError(f"Expected the state that pe.dense.init made, not {described(state)}.")
    leaves = like_params(state, grads, "The gradients")
    buffers, step = _update(state._key, state._buffers, state._hyper, state._step, leaves, where)
    return Dense(state._key, tuple([tuple(each) for each in buffers]), state._hyper, step)


@opaque
def _update(
    key: str,
    buffers: Sequence[Sequence[Tensor]],
    hyper: Sequence[Tensor],
    step: Tensor,
    grads: Sequence[Any],
    where: Any,
) -> tuple[list[list[Tensor]], Tensor]:
    spec = DENSE_SPECS[key]
    require_trainable(spec.mode)
    if step.dim():
        raise ValueError("This state is a stack of states. Call it under torch.func.vmap, or `pe.unstack` it.")
    for leaf, grad in zip(spec.leaves, grads, strict=True):
        _check_gradient(leaf, grad, step.device)
    with making_leaves():
        where, named = as_condition(where, step.device), dict(zip(spec.mode.hyper, hyper, strict=True))
        if spec.mode.schedule:
            named["lr"] = named["lr"] * schedule_factor(spec.mode.schedule, step)
        results: list[list[Tensor]] = [[] for _ in buffers]
        for index, bucket in enumerate(spec.buckets):
            old = [each[index] for each in buffers]
            for result, new in zip(results, step_bucket(spec, bucket, old, grads, named, step, where), strict=True):
                result.append(new)
        return results, step + (1 if where is None else where)


def _check_gradient(leaf: Leaf, grad: Any, device: torch.device) -> None:
    if not isinstance(grad, Tensor) or grad.shape != leaf.shape:
        raise ValueError(f"The gradient of {leaf.path} must have shape {list(leaf.shape)}, but is {described(grad)}.")
    if not torch.can_cast(grad.dtype, leaf.dtype):
        raise TypeError(
            f"Parameter {leaf.path} is {leaf.dtype}, and cannot store the result of a {grad.dtype} gradient."
        )
    if grad.device != device:
        raise ValueError(f"The gradient of {leaf.path} is on {grad.device}, but the parameters are on {device}.")
