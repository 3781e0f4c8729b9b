"""Shows a sweep's results as a table or a plot. pandas and Matplotlib are imported only when they are needed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._base.errors import described
from .._training.fit import Fit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

Points: TypeAlias = Sequence[Mapping[str, object]]
_MAX_LEGEND_ENTRIES = 16


class Results(NamedTuple):
    columns: dict[str, Tensor]  # all `[members]`, or all `[steps, members]`
    steps: Tensor | None


def results_of(given: object, members: int) -> Results:
    if isinstance(given, Fit):
        given = given.metrics or {"loss": given.losses}
    named = dict(given) if isinstance(given, Mapping) else {"result": given}
    steps = named.pop("step", None)
    columns = {name: torch.as_tensor(value).detach().cpu().double() for name, value in named.items()}
    if not columns:
        raise ValueError("There are no results to show.")
    first = next(iter(columns.values()))
    for name, column in columns.items():
        if column.dim() not in (1, 2) or column.shape[-1] != members or column.shape != first.shape:
            raise ValueError(
                f"Results must all be [{members}] or [steps, {members}], but {name!r} is {described(column)}."
            )
    if first.dim() == 1:
        return Results(columns, None)
    return Results(columns, torch.arange(1, len(first) + 1) if steps is None else torch.as_tensor(steps))


def frame(points: Points, results: Results) -> DataFrame:
    import pandas as pd

    result_names = list(results.columns) if results.steps is None else [*results.columns, "step"]
    if clashes := [name for name in result_names if name in points[0]]:
        raise ValueError(f"{clashes[0]!r} names both an axis of the grid and a result. Rename the result.")
    table = pd.DataFrame(list(points))
    if results.steps is not None:
        table = table.merge(pd.DataFrame({"step": results.steps.tolist()}), how="cross")
    for name, column in results.columns.items():
        table[name] = column.t().flatten().tolist()
    return table


def _escaped(value: object) -> str:
    """Escapes dollar signs, because Matplotlib would set what lies between them as mathematics."""
    return str(value).replace("$", r"\$")


def _label(point: Mapping[str, object], names: Sequence[str]) -> str:
    return _escaped(", ".join(f"{name}={point[name]}" for name in names))


def plot(points: Points, shape: Sequence[int], results: Results, axes: Axes | None) -> Axes:
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError:
        raise ModuleNotFoundError("A plot needs Matplotlib: pip install matplotlib") from None

    axes = axes or plt.subplots(layout="constrained")[1]
    name, values = next(iter(results.columns.items()))
    names = list(points[0])
    if results.steps is not None:
        curves = axes.plot(results.steps.tolist(), values.tolist())
        axes.set(xlabel="step", ylabel=_escaped(name))
        if len(points) <= _MAX_LEGEND_ENTRIES:
            axes.legend(curves, [_label(point, names) for point in points], fontsize="small")
        return axes
    if len(shape) != len(names):  # The points do not form a grid.
        axes.barh(range(len(points)), values.tolist(), tick_label=[_label(point, names) for point in points])
        axes.set(xlabel=_escaped(name))
        return axes
    # The last name of the grid runs across, and all the others down.
    across = shape[-1]
    image = axes.imshow(values.view(math.prod(shape[:-1]), across).tolist(), aspect="auto")
    axes.figure.colorbar(image, label=_escaped(name))
    axes.set_xticks(range(across), [_escaped(point[names[-1]]) for point in points[:across]])
    axes.set_yticks(range(len(points) // across), [_label(point, names[:-1]) for point in points[::across]])
    axes.set(xlabel=_escaped(names[-1]))
    return axes
