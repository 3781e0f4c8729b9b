"""Many states as one, for `torch.func.vmap`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.memory import allocate, duplicate
from pure_embed_kernels.torch_private import is_plain_eager, is_tracked, pytree

from .._base.errors import described, listed
from .._base.modes import making_leaves
from .._base.numbers import whole_number
from .._tables.blank import free_host_memory
from .hyper import with_hyper
from .state import TrainState

State = TypeVar("State")
MAX_MEMBERS = 65_536


def _is_untraced(tensors: list[Tensor]) -> bool:
    return not torch.compiler.is_compiling() and is_plain_eager() and not is_tracked(tensors)


@making_leaves
def stack(states: Iterable[State]) -> State:
    """One state with a copy of each of `states` along a new first axis of every leaf.

    They may differ in weights, hyperparameters, seed and step, but not in tables, features or kind of optimizer.
    """
    flattened = [pytree.tree_flatten(state) for state in states]
    whole_number("The number of states to stack", len(flattened), 1, MAX_MEMBERS)
    first, structure = flattened[0]
    if not all(isinstance(leaf, Tensor) for leaf in first):
        raise TypeError("stack takes a list of states, or of other pytrees of tensors.")
    for number, (leaves, its_structure) in enumerate(flattened):
        if its_structure != structure:
            raise ValueError(f"State {number} differs from state 0 in its tables, features, parameters or optimizer.")
        for mine, theirs in zip(leaves, first, strict=True):
            if (mine.shape, mine.dtype, mine.device) != (theirs.shape, theirs.dtype, theirs.device):
                raise ValueError(
                    f"State {number} has {described(mine)} on {mine.device} where state 0 has {described(theirs)} "
                    f"on {theirs.device}."
                )
    columns = [list(column) for column in zip(*(leaves for leaves, _ in flattened), strict=True)]
    if not all(_is_untraced(column) for column in columns):
        return pytree.tree_unflatten([torch.stack(column) for column in columns], structure)
    needed = len(flattened) * sum(leaf.nbytes for leaf in first if leaf.is_cpu)
    if needed > free_host_memory():
        raise MemoryError(f"A stack of {len(flattened)} of these states needs {needed / 2**30:,.1f} GiB of memory.")
    stacked = [torch.stack(c, out=allocate((len(c), *c[0].shape), c[0].dtype, c[0].device)) for c in columns]
    return pytree.tree_unflatten(stacked, structure)


def _members(state: Any) -> int:
    sizes = {leaf.shape[0] if leaf.dim() else None for leaf in pytree.tree_leaves(state)}
    parts = pytree.tree_leaves(state, is_leaf=lambda node: hasattr(node, "_key"))
    if len(sizes) != 1 or None in sizes or any(part.step.dim() == 0 for part in parts if hasattr(part, "_key")):
        raise ValueError("This is not a stack of states: its leaves have no first axis in common.")
    return sizes.pop()  # type: ignore[return-value]


@making_leaves
def _member(state: State, index: int) -> State:
    return pytree.tree_map(lambda x: duplicate(x[index]) if _is_untraced([x]) else x[index].clone(), state)


def unstack(state: State) -> list[State]:
    """A copy of each member of a stack."""
    return [_member(state, index) for index in range(_members(state))]


@dataclass(frozen=True, repr=False)
class Sweep(Generic[State]):
    """A stack of states, one for each point of a grid. The last name of the grid varies fastest."""

    state: State
    points: list[dict[str, Any]]
    shape: tuple[int, ...]  # to reshape one result for each member into the grid

    def pick(self, state: State, index: int | Tensor | None = None, /, **point: Any) -> State:
        """A copy of one member of `state`, a later state of this sweep: by its number, or by its values."""
        if _members(state) != len(self.points):
            raise ValueError(f"This state has {_members(state)} members, but the sweep has {len(self.points)}.")
        numbers = range(len(self.points)) if index is None else [range(len(self.points))[int(index)]]
        found = [i for i in numbers if all(self.points[i].get(name, self) == value for name, value in point.items())]
        if len(found) != 1:
            raise ValueError(f"{len(found)} members match {point}, not one. The grid has {listed(self.points[0])}.")
        return _member(state, found[0])

    def __repr__(self) -> str:
        return f"Sweep of {len(self.points)} members over {listed(self.points[0])}"


def sweep(start: State | Callable[..., State], /, **grid: Iterable[Any]) -> Sweep[State]:
    """A stack with a member for every combination of the values in `grid`, such as `lr=[0.1, 0.01]`.

    Args:
        start: A state, whose hyperparameters are set by `with_hyper` (in a `TrainState`, those of the embeddings).
            Or a function from one value of each name to a state, which can vary anything, the seed included.
    """
    axes = {}
    for name, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"The sweep's {name} must be a list of values, not {values!r}.")
        axes[name] = values.tolist() if hasattr(values, "tolist") else list(itertools.islice(values, MAX_MEMBERS + 1))
    shape = tuple(len(values) for values in axes.values())
    whole_number("The number of points in a sweep", math.prod(shape) if axes else 0, 1, MAX_MEMBERS)
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

    def member(point: dict[str, Any]) -> Any:
        if isinstance(start, TrainState):
            return TrainState(with_hyper(start.embeddings, **point), start.dense)
        return start(**point) if callable(start) else with_hyper(start, **point)  # type: ignore[type-var]

    return Sweep(stack([member(point) for point in points]), points, shape)
