"""The state of a pytree of ordinary tensors under an optimizer.

Leaves of one optimizer and dtype lie end to end in a flat buffer, so a step is one fused pass however many there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pure_embed_kernels.private_torch import pytree

from .._base.errors import described
from .._base.nests import NestLeaf
from .._base.pytrees import Movable, PyTree, node
from .._base.text_tables import (
    ROWS_SHOWN,
    Displayed,
    TextTable,
    is_readable,
    printable,
    state_title,
    value_range,
    with_omitted_count,
)
from .._base.tracing import opaque, static
from .._history.pickling import Picklable
from .._optim.algorithm import title_of
from .._optim.tensor_optimizers import TensorAlgorithm
from .spec import DENSE_SPECS, DenseSpec, DenseUsage, intern_dense


@node(static=("_spec",), registry=DENSE_SPECS)
class Dense(Movable, Displayed, Picklable, NestLeaf):
    """Dense parameters with their optimizer slots and hyperparameters: an immutable pytree, made by `dense.init`.

    Example:
        >>> state = pe.dense.init({"w": torch.ones(2)}, pe.adam(lr=0.5))
        >>> state.params["w"].tolist(), list(state.slots), float(state.hyper["lr"]), int(state.step)
        ([1.0, 1.0], ['first_moment', 'second_moment'], 0.5, 0)
    """

    _spec: DenseSpec
    _buffers: tuple[tuple[Tensor, ...], ...]  # the parameters and then each slot, for each bucket that has it
    _hyper: tuple[Tensor, ...]  # each `[1]`, or `[leaves]`
    _step: Tensor

    @property
    def _key(self) -> str:
        return self._spec.key

    @property
    def params(self) -> PyTree:
        """The pytree of parameters. Tied ones are one tensor."""
        return assembled(self, *trained_and_fixed(self))

    @property
    def slots(self) -> dict[str, PyTree]:
        """The optimizers' state by name, each a pytree like `params`, with None for a leaf that has no such slot."""
        spec = self._spec
        by_slot = zip(spec.slots, _slots(self._key, self._buffers), strict=True)
        return {name: pytree.tree_unflatten(leaves, spec.structure) for name, leaves in by_slot}

    @property
    def hyper(self) -> dict[str, PyTree]:
        """The hyperparameters by name: each a tensor or, if it may differ by leaf, a pytree like `slots` has."""
        result = {}
        for name, value in zip(self._spec.hyper, self._hyper, strict=True):
            numbers = value.clone().unbind(-1)
            if len(numbers) == 1:
                result[name] = numbers[0]
                continue
            is_used = leaves_using_hyper(self._key, name)
            by_leaf = [number if uses_it else None for number, uses_it in zip(numbers, is_used, strict=True)]
            result[name] = pytree.tree_unflatten(by_leaf, self._spec.structure)
        return result

    @property
    def step(self) -> Tensor:
        """The number of updates so far."""
        return self._step.clone()

    def _reduced(self) -> tuple[Any, ...]:
        return _unpickle, (self._spec.description(), self._buffers, self._hyper, self._step)

    def _text_tables(self) -> list[TextTable]:
        spec = self._spec
        if not is_readable(self):
            return [TextTable(f"Dense of {len(spec.leaves)} tensors")]
        titles = list(dict.fromkeys(map(_title, spec.usages)))
        hyper = [f"{name}={value_range(value)}" for name, value in zip(spec.hyper, self._hyper, strict=True)]
        title = f"{state_title('Dense', self._step, self._buffers)}: {', '.join([*titles, *hyper])}"
        rows = [_describe_leaf(spec, index) for index in range(min(len(spec.leaves), ROWS_SHOWN))]
        return [
            TextTable(title, ("parameter", "shape", "dtype", "optimizer"), with_omitted_count(rows, len(spec.leaves)))
        ]


def _title(usage: DenseUsage) -> str:
    return usage.name if isinstance(usage, TensorAlgorithm) else title_of(usage)


def _describe_leaf(spec: DenseSpec, index: int) -> tuple[str, ...]:
    leaf, source = spec.leaves[index], spec.roles[index].source
    optimizer = _title(spec.usage_of(index)) if source == index else f"tied to {spec.leaves[source].path}"
    return printable(leaf.path), str(list(leaf.shape)), str(leaf.dtype).removeprefix("torch."), printable(optimizer)


def _unpickle(description: tuple[Any, ...], *leaves: Any) -> Dense:
    params_tree, described_leaves, usages, *roles = description
    if not roles:  # an older pickle has one usage for all leaves
        usages = (usages,)
    return Dense(intern_dense(params_tree, described_leaves, usages, *roles), *leaves)


def require_dense(state: object) -> None:
    if not isinstance(state, Dense):
        raise TypeError(f"Expected the state that pe.dense.init made, not {described(state)}.")
    if type(state) is not Dense:
        raise ValueError(
            "A loss can only read the parameters that it is differentiated by: a state made from them would get no "
            "gradient. Compute with state.dense.params, or make that state before the call."
        )


def trained_and_fixed(state: Dense) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the parameters that train, and the rest. Each appears once, however many leaves are tied to it."""
    return _trained_and_fixed(state._key, state._buffers[0])


@opaque
def _trained_and_fixed(key: str, buffers: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    spec = DENSE_SPECS[key]
    views = spec.params_in(buffers)
    return [views[leaf] for leaf in spec.trained], [views[leaf] for leaf in spec.fixed]


def assembled(state: Dense, trained: Sequence[Tensor], fixed: Sequence[Tensor]) -> PyTree:
    """Builds the pytree of the parameters from the lists of `trained_and_fixed`."""
    both = [*trained, *fixed]
    indices, names = _indices_and_names(state._key)
    leaves = [both[index] for index in indices]
    if names is None:
        return pytree.tree_unflatten(leaves, state._spec.structure)
    return dict(zip(names, leaves, strict=True))


def gradients_by_leaf(state: Dense, trained_grads: Sequence[Tensor]) -> PyTree:
    """Returns a pytree like the parameters. A frozen leaf, and one that is tied to an earlier one, has zeros."""
    return pytree.tree_unflatten(
        _gradients_by_leaf(state._key, list(trained_grads), state._step), state._spec.structure
    )


@opaque
def _gradients_by_leaf(key: str, trained_grads: list[Tensor], step: Tensor) -> list[Tensor]:
    spec = DENSE_SPECS[key]
    given = dict(zip(spec.trained, trained_grads, strict=True))
    return [
        given[index] if index in given else step.new_zeros((), dtype=leaf.dtype).expand(leaf.shape)
        for index, leaf in enumerate(spec.leaves)
    ]


@static
def _indices_and_names(key: str) -> tuple[tuple[int, ...], tuple[str, ...] | None]:
    spec = DENSE_SPECS[key]
    return spec.leaf_indices, spec.names


@opaque
def _slots(key: str, buffers: Sequence[Sequence[Tensor]]) -> list[list[Tensor | None]]:
    spec = DENSE_SPECS[key]
    return [[views.get(role.source) for role in spec.roles] for views in spec.slots_in(buffers).values()]


@static
def leaves_using_hyper(key: str, name: str) -> tuple[bool, ...]:
    """Returns for each leaf whether its optimizer has this hyperparameter."""
    spec = DENSE_SPECS[key]
    return tuple(name in spec.usages[role.usage].hyper for role in spec.roles)


def flatten_like_params(state: Dense, tree: PyTree, what: str) -> list[Any]:
    """Returns the leaves of `tree`, in the order of the parameters."""
    try:
        return state._spec.structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{what} must have the structure of the parameters. {error}") from None
