"""A step and a `scan`, beside plain JAX's."""

from __future__ import annotations

from .measuring import interleaved, show
from .plain_jax import Jax, at_once, in_loops, is_installed
from .workloads import SHAPES, Joined, Shape, Workload

_SCAN_ROUNDS = 3
_MOST_TABLES_APART = 50  # each adds to the time to compile
_LONGEST_BAG_AT_ONCE = 2  # at 20, all at once takes several times as long as loops


def measure(shape: Shape) -> list[float]:
    work = Workload(shape)
    ours = Joined(work)
    forms = [Jax(work, ours.state, in_loops, stacked=True)]
    if shape.length <= _LONGEST_BAG_AT_ONCE:
        forms.append(Jax(work, ours.state, at_once, stacked=True))
    if shape.length <= _LONGEST_BAG_AT_ONCE and shape.tables <= _MOST_TABLES_APART:
        forms.append(Jax(work, ours.state, at_once, stacked=False))

    step, *their_steps = interleaved(dict(enumerate([ours, *forms])), shape.rounds).values()
    for form in forms:
        form.assert_agrees_with(ours.state)
    scans = interleaved(dict(enumerate([ours.scan, *(form.scan for form in forms)])), _SCAN_ROUNDS, warm_up=1)
    scan, *their_scans = (time / len(work.columns) for time in scans.values())
    return [step, min(their_steps), min(their_steps) / step, scan, min(their_scans), min(their_scans) / scan]


def main() -> None:
    if not is_installed():
        print("\nJAX is not installed, so its section did not run.")
        return
    columns = ["shape", "our step", "JAX, donating", "ratio", "`pe.scan`", "`lax.scan`", "ratio"]
    show("Beside plain JAX, ms a step", columns, ([name, *measure(shape)] for name, shape in SHAPES.items()))
