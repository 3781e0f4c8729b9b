"""The state of a pytree of ordinary tensors under an optimizer.

Leaves of one optimizer and dtype lie end to end in a flat buffer, so a step is one fused pass however many there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pure_embed_kernels.private_torch import pytree

from .._base.errors import described
from .._base.pytrees import Movable, PyTree, node
from .._base.text_tables import (
    ROWS_SHOWN,
    Displayed,
    Sheet,
    is_readable,
    printable,
    state_title,
    value_range,
    with_rest,
)
from .._base.tracing import opaque, static
from .._history.pickling import Picklable
from .._optim.algorithm import title_of
from .._optim.tensor_optimizers import TensorAlgorithm
from .spec import DENSE_SPECS, DenseSpec, DenseUsage, intern_dense


@node(static=("_spec",), registry=DENSE_SPECS)
class Dense(Movable, Displayed, Picklable):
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
    def slots(self) -> dict[str, Any]:
        """The optimizers' state by name, each a pytree like `params`, with None for a leaf that has no such slot."""
        spec = self._spec
        found = _slots(self._key, self._buffers)
        return {name: pytree.tree_unflatten(each, spec.structure) for name, each in zip(spec.slots, found, strict=True)}

    @property
    def hyper(self) -> dict[str, Any]:
        """The hyperparameters by name: each a tensor or, if it may differ by leaf, a pytree like `slots` has."""
        result = {}
        for name, value in zip(self._spec.hyper, self._hyper, strict=True):
            numbers = value.clone().unbind(-1)
            if len(numbers) == 1:
                result[name] = numbers[0]
                continue
            by_leaf = [x if has else None for x, has in zip(numbers, have_hyper(self._key, name), strict=True)]
            result[name] = pytree.tree_unflatten(by_leaf, self._spec.structure)
        return result

    @property
    def step(self) -> Tensor:
        """The number of updates so far."""
        return self._step.clone()

    def _reduced(self) -> tuple[Any, ...]:
        return _unpickle, (self._spec.description(), self._buffers, self._hyper, self._step)

    def _sheets(self) -> list[Sheet]:
        spec = self._spec
        if not is_readable(self):
            return [Sheet(f"Dense of {len(spec.leaves)} tensors")]
        titles = list(dict.fromkeys(map(_title, spec.usages)))
        hyper = [f"{name}={value_range(value)}" for name, value in zip(spec.hyper, self._hyper, strict=True)]
        title = f"{state_title('Dense', self._step, self._buffers)}: {', '.join([*titles, *hyper])}"
        rows = [_describe_leaf(spec, index) for index in range(min(len(spec.leaves), ROWS_SHOWN))]
        return [Sheet(title, ("parameter", "shape", "dtype", "optimizer"), with_rest(rows, len(spec.leaves)))]


def _title(usage: DenseUsage) -> str:
    return usage.name if isinstance(usage, TensorAlgorithm) else title_of(usage)


def _describe_leaf(spec: DenseSpec, index: int) -> tuple[str, ...]:
    leaf, source = spec.leaves[index], spec.roles[index].source
    how = _title(spec.usage_of(index)) if source == index else f"tied to {spec.leaves[source].path}"
    return printable(leaf.path), str(list(leaf.shape)), str(leaf.dtype).removeprefix("torch."), printable(how)


def _unpickle(description: tuple[Any, ...], *leaves: Any) -> Dense:
    skeleton, described_leaves, usages, *roles = description
    return Dense(intern_dense(skeleton, described_leaves, usages if roles else (usages,), *roles), *leaves)


def require_dense(state: object) -> None:
    if not isinstance(state, Dense):
        raise TypeError(f"Expected the state that pe.dense.init made, not {described(state)}.")
    if type(state) is not Dense:
        raise ValueError(
            "A loss can only read the parameters that it is differentiated by: a state made from them would get no "
            "gradient. Compute with state.dense.params, or make that state before the call."
        )


def trained_and_fixed(state: Dense) -> tuple[list[Tensor], list[Tensor]]:
    """Each parameter once, however many leaves are tied to it: those that train, and the rest."""
    return _trained_and_fixed(state._key, state._buffers[0])


@opaque
def _trained_and_fixed(key: str, buffers: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    spec = DENSE_SPECS[key]
    views = spec.params_in(buffers)
    return [views[leaf] for leaf in spec.trained], [views[leaf] for leaf in spec.fixed]


def assembled(state: Dense, trained: Sequence[Tensor], fixed: Sequence[Tensor]) -> PyTree:
    """The pytree of the parameters, from the lists of `trained_and_fixed`."""
    both = [*trained, *fixed]
    places, names = _places_and_names(state._key)
    leaves = [both[place] for place in places]
    if names is None:
        return pytree.tree_unflatten(leaves, state._spec.structure)
    return dict(zip(names, leaves, strict=True))


def gradients_by_leaf(state: Dense, of_trained: Sequence[Tensor]) -> PyTree:
    """Returns a pytree like the parameters. A frozen leaf, and one that is tied to an earlier one, has zeros."""
    return pytree.tree_unflatten(_by_leaf(state._key, list(of_trained), state._step), state._spec.structure)


@opaque
def _by_leaf(key: str, of_trained: list[Tensor], step: Tensor) -> list[Tensor]:
    spec = DENSE_SPECS[key]
    given = dict(zip(spec.trained, of_trained, strict=True))
    return [
        given[index] if index in given else step.new_zeros((), dtype=leaf.dtype).expand(leaf.shape)
        for index, leaf in enumerate(spec.leaves)
    ]


@static
def _places_and_names(key: str) -> tuple[tuple[int, ...], tuple[str, ...] | None]:
    spec = DENSE_SPECS[key]
    return spec.leaf_places, spec.names


@opaque
def _slots(key: str, buffers: Sequence[Sequence[Tensor]]) -> list[list[Tensor | None]]:
    spec = DENSE_SPECS[key]
    return [[views.get(role.source) for role in spec.roles] for views in spec.slots_in(buffers).values()]


@static
def have_hyper(key: str, name: str) -> tuple[bool, ...]:
    """For each leaf, whether its optimizer has this hyperparameter."""
    spec = DENSE_SPECS[key]
    return tuple(name in spec.usages[role.usage].hyper for role in spec.roles)


def like_params(state: Dense, tree: PyTree, what: str) -> list[Any]:
    """The leaves of `tree`, in the order of the parameters."""
    try:
        return state._spec.structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{what} must have the structure of the parameters. {error}") from None
