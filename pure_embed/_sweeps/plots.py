"""A sweep's results as a table and as a plot. pandas and Matplotlib are imported only when they are needed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._base.errors import described
from .._training.fit import Fit

Points: TypeAlias = Sequence[Mapping[str, Any]]
_MOST_IN_A_LEGEND = 16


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


def frame(points: Points, results: Results) -> Any:
    import pandas as pd

    if taken := [name for name in (*results.columns, *(["step"] * (results.steps is not None))) if name in points[0]]:
        raise ValueError(f"{taken[0]!r} names both an axis of the grid and a result. Rename the result.")
    table = pd.DataFrame(list(points))
    if results.steps is not None:
        table = table.merge(pd.DataFrame({"step": results.steps.tolist()}), how="cross")
    for name, column in results.columns.items():
        table[name] = column.t().flatten().tolist()
    return table


def _text(value: object) -> str:
    """Matplotlib would set what lies between dollar signs as mathematics."""
    return str(value).replace("$", r"\$")


def _label(point: Mapping[str, object], names: Sequence[str]) -> str:
    return _text(", ".join(f"{name}={point[name]}" for name in names))


def plot(points: Points, shape: Sequence[int], results: Results, axes: Any) -> Any:
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError:
        raise ModuleNotFoundError("A plot needs Matplotlib: pip install matplotlib") from None

    axes = axes or plt.subplots(layout="constrained")[1]
    name, values = next(iter(results.columns.items()))
    names = list(points[0])
    if results.steps is not None:
        lines = axes.plot(results.steps.tolist(), values.tolist())
        axes.set(xlabel="step", ylabel=_text(name))
        if len(points) <= _MOST_IN_A_LEGEND:
            axes.legend(lines, [_label(point, names) for point in points], fontsize="small")
        return axes
    if len(shape) != len(names):  # the points are no grid
        axes.barh(range(len(points)), values.tolist(), tick_label=[_label(point, names) for point in points])
        axes.set(xlabel=_text(name))
        return axes
    # The last name of the grid runs across, and all the others down.
    across = shape[-1]
    image = axes.imshow(values.view(math.prod(shape[:-1]), across).tolist(), aspect="auto")
    axes.figure.colorbar(image, label=_text(name))
    axes.set_xticks(range(across), [_text(point[names[-1]]) for point in points[:across]])
    axes.set_yticks(range(len(points) // across), [_label(point, names[:-1]) for point in points[::across]])
    axes.set(xlabel=_text(names[-1]))
    return axes
