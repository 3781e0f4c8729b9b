"""`sweep` makes a stack with a member for each point of a grid, and `Sweep` tells later which member is which."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor

from pure_embed_kernels.call.counters import SEED, SWEEP_MARK
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.modes import is_compiling
from pure_embed_kernels.private_torch.transforms import is_plain_eager

from .._base.errors import listed
from .._base.numbers import whole_number
from .._base.torch_modes import never_in_inference_mode
from .._stacks.stacks import (
    MAX_MEMBERS,
    is_untraced,
    member_count,
    refuse_sparse_leaves,
    require_memory,
    stack,
    states_in,
    take,
    with_marks,
)
from .._tables.state import Embeddings
from .._training.fit import Fit
from .._training.with_hyper import with_hyper
from . import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

State = TypeVar("State")


@dataclass(frozen=True, repr=False)
class Sweep(Generic[State]):
    """What `sweep` returns. The last name of the grid varies fastest.

    Attributes:
        state: The stack, before any step.
        points: For each member, its value of each name.
        shape: The number of values of each name, to reshape one result for each member into the grid. For given
            points, their number.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd())
        >>> sweep = pe.sweep(emb, lr=[0.5, 2])
        >>> float(sweep.pick(pe.take(sweep.state, [1, 0]), lr=2).hyper("t")["lr"])
        2.0
        >>> sweep.frame({"loss": torch.tensor([0.25, 0.75])}).to_dict("list")
        {'lr': [0.5, 2.0], 'loss': [0.25, 0.75]}
    """

    state: State
    points: list[dict[str, Any]]
    shape: tuple[int, ...]

    def pick(self, state: State, index: int | Tensor | None = None, /, **point: object) -> State:
        """A copy of one member of a later state of this sweep.

        Args:
            state: Its members may have been reordered.
            index: The member's index in `state`.
            point: Or its values, such as `lr=0.1`. It is then found by the hyperparameters and seed that it started
                with. If no member or several have those now, this raises.

        Returns:
            A single state, not a stack.
        """
        if index is not None and not point:
            return take(state, int(index))
        members = self._members_at(state, point)
        if index is not None:
            members = [member for member in members if member == range(member_count(state))[int(index)]]
        if len(members) != 1:
            raise ValueError(
                f"{len(members)} members of this state have the hyperparameters and seed that {point} started with, "
                "not one. They have been dropped, repeated or changed since. Pick one by its index."
            )
        return take(state, members[0])

    def _members_at(self, state: State, point: Mapping[str, object]) -> list[int]:
        """Returns the indices of the members of `state` that started at the one point with these values."""
        matching = [index for index, candidate in enumerate(self.points) if _matches(candidate, point)]
        if len(matching) != 1:
            raise ValueError(f"{len(matching)} members match {point}, not one. The sweep has {listed(self.points)}.")
        return self._is_member(state)[:, matching[0]].nonzero().flatten().tolist()

    def _is_member(self, state: State) -> Tensor:
        """Returns `[members, points]`: whether a member has the hyperparameters and seed that a point started with."""
        initial, current = _fingerprints(self.state), _fingerprints(state)
        if initial.shape[1] != current.shape[1]:
            raise ValueError("This state has other tables or optimizers than the sweep's.")
        varies = (initial != initial[0]).any(0)
        if not varies.any() and len(current) == len(initial):  # A pytree without embeddings has no sweep marks.
            return torch.eye(len(current), dtype=torch.bool)
        # A column of zeros is added, because `unique` refuses rows of no elements.
        rows = torch.nn.functional.pad(torch.cat([current, initial])[:, varies], (0, 1))
        _, labels = rows.unique(dim=0, return_inverse=True)
        return labels[: len(current)].unsqueeze(-1) == labels[len(current) :]

    def _points_of(self, results: object, state: State | None) -> list[dict[str, Any]]:
        """Returns the point of each member of `state`, in that state's order."""
        later = results.state if state is None and isinstance(results, Fit) else state
        if later is None:
            return self.points
        if state is not None and len(self.points) > 1 and (_fingerprints(self.state).diff(dim=0) == 0).all():
            raise ValueError("Nothing in this state tells its members apart, as embeddings or hyperparameters would.")
        is_member = self._is_member(later)
        unlabelled = (is_member.sum(-1) != 1).nonzero()
        if len(unlabelled):
            raise ValueError(
                f"Member {int(unlabelled[0])} of this state does not have the hyperparameters and seed of one point of "
                "the sweep, so it has no label. They have been changed since, or it is from another sweep."
            )
        return [self.points[index] for index in is_member.nonzero()[:, 1].tolist()]

    def frame(self, results: object, *, state: State | None = None) -> DataFrame:
        """The grid and its results as a pandas table.

        Args:
            results: A tensor of `[members]` or `[steps, members]`, a dict of those, or a `Fit`: its metrics if it has
                any, or else its losses.
            state: The stack that the results are of, if `take` has reordered, dropped or repeated its members. By
                default that of a `Fit`. Without one, members are in the sweep's order.

        Returns:
            A `DataFrame` with a row for each member or, with steps, for each member at each step.
        """
        points = self._points_of(results, state)
        return plots.frame(points, plots.results_of(results, len(points)))

    def plot(self, results: object, *, state: State | None = None, axes: Axes | None = None) -> Axes:
        """Draws results with Matplotlib: a curve for each member if they have steps, or else a heat map or bars.

        Args:
            results: As for `frame`. Of several, the first is drawn.
            state: As for `frame`.
            axes: To draw on; by default new ones.

        Returns:
            The Matplotlib axes.
        """
        points = self._points_of(results, state)
        is_in_order = [id(point) for point in points] == [id(point) for point in self.points]
        return plots.plot(points, self.shape if is_in_order else (), plots.results_of(results, len(points)), axes)

    def __repr__(self) -> str:
        return f"Sweep of {len(self.points)} members over {listed(self.points[0])}"


def _matches(point: Mapping[str, object], wanted: Mapping[str, object]) -> bool:
    return all(name in point and (point[name] is value or point[name] == value) for name, value in wanted.items())


def _fingerprints(state: object) -> Tensor:
    """Returns `[members, n]` integers: the bits of the hyperparameters, seed and sweep mark, which no step changes."""
    count = member_count(state)
    columns = [torch.zeros(count, 0, dtype=torch.int64)]
    for substate in states_in(state):
        fields = [field.detach().reshape(count, -1).contiguous().view(torch.int64) for field in substate._hyper]
        if isinstance(substate, Embeddings):
            fields.append(substate._counters[..., [SEED, SWEEP_MARK]].reshape(count, -1))
        columns += [field.cpu() for field in fields]
    return torch.cat(columns, 1)


@never_in_inference_mode
def sweep(
    start: State | Callable[..., State],
    /,
    *,
    points: Iterable[Mapping[str, object]] | None = None,
    **grid: Iterable[object],
) -> Sweep[State]:
    """A stack with a member for every combination of the values in `grid`, or for each of some points.

    Args:
        start: A state, to which `with_hyper` gives each combination. Or a function from one value of each name to a
            state, which can vary anything, the seed included.
        points: In place of a grid, a dict of values for each member, as random search or Optuna makes them.
        grid: A list of values for each name, such as `lr=[0.1, 0.01]`, `dense_lr=[...]` or `extra_temperature=[...]`.

    Returns:
        A `Sweep`, whose `state` steps under `torch.func.vmap`.

    Example:
        >>> emb = pe.init({"t": pe.Table(9, 4)}, {"f": pe.Feature("t")}, pe.sgd())
        >>> pe.sweep(pe.TrainState(emb, extra={"margin": 1.0}), lr=[0.1, 0.5], extra_margin=[1, 2, 4]).state.extra
        {'margin': tensor([1., 2., 4., 1., 2., 4.])}
    """
    if points is not None and grid:
        raise TypeError(f"A sweep takes points or a grid, but got both points and {listed(grid)}.")
    member_points, shape = _on_a_grid(grid) if points is None else _as_given(points)
    make: Any = start if callable(start) else functools.partial(with_hyper, start)
    first = make(**member_points[0])
    refuse_sparse_leaves(first)
    leaves = [leaf for leaf in pytree.tree_leaves(first) if isinstance(leaf, Tensor)]
    if is_untraced(leaves):
        require_memory(leaves, len(member_points))  # `stack` checks too, but only after all members have been made.
    state = stack([first, *(make(**point) for point in member_points[1:])])
    return Sweep(_with_marks_if_needed(state, len(member_points)), member_points, shape)


def _as_given(points: Iterable[Mapping[str, object]]) -> tuple[list[dict[str, Any]], tuple[int, ...]]:
    given = list(itertools.islice(points, MAX_MEMBERS + 1))
    whole_number("The number of points in a sweep", len(given), 1, MAX_MEMBERS)
    for index, point in enumerate(given):
        if not isinstance(point, Mapping) or not point or point.keys() != given[0].keys():
            raise ValueError(
                f"The points of a sweep must be dicts with the same names, but point {index} is {point!r}."
            )
    return [dict(point) for point in given], (len(given),)


def _on_a_grid(grid: Mapping[str, Iterable[object]]) -> tuple[list[dict[str, Any]], tuple[int, ...]]:
    axes = {}
    for name, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"The sweep's {name} must be a list of values, not {values!r}.")
        axes[name] = values.tolist() if hasattr(values, "tolist") else list(itertools.islice(values, MAX_MEMBERS + 1))
    shape = tuple(len(values) for values in axes.values())
    whole_number("The number of points in a sweep", math.prod(shape) if axes else 0, 1, MAX_MEMBERS)
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())], shape


def _with_marks_if_needed(state: State, count: int) -> State:
    """Gives each member a sweep mark if some differ only in what training changes, such as their weights."""
    if is_compiling() or not is_plain_eager() or not states_in(state):
        return state
    fingerprints = _fingerprints(state)
    if not fingerprints.numel() or len(fingerprints.unique(dim=0)) == count:
        return state
    return with_marks(state, torch.arange(1, count + 1))
