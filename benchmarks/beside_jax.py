"""A step and a `scan`, beside plain JAX's."""

from __future__ import annotations

from .measuring import interleaved, show
from .plain_jax import Jax, is_installed
from .workloads import SHAPES, Joined, Shape, Workload

_SCAN_ROUNDS = 3
_MOST_TABLES_IN_A_LOOP = 50  # the loop is unrolled, so its time to compile grows with the tables


def measure(shape: Shape) -> list[float]:
    work = Workload(shape)
    ours = Joined(work)
    forms = [Jax(work, ours.state, stacked=True)]
    if shape.tables <= _MOST_TABLES_IN_A_LOOP:
        forms.append(Jax(work, ours.state, stacked=False))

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
