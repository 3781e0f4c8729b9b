"""A vmap over learning rates."""

from __future__ import annotations

from typing import Any

import torch

import pure_embed as pe

from .measuring import interleaved, show
from .workloads import SHAPES, Fbgemm, Ours, Workload, step


def sweep(name: str, members: int) -> list[Any]:
    work, compiled = Workload(SHAPES[name]), pe.jit(step)
    start, rates = work.state(), torch.logspace(-2, -1, members).tolist()
    theirs: list[Any] = [Fbgemm(work, start) for _ in rates]
    for each, rate in zip(theirs, rates, strict=True):
        each.tbe.set_learning_rate(rate)
    stacked = Ours(work, pe.sweep(start, lr=rates).state, pe.jit(torch.func.vmap(step, in_dims=(0, None, None))))
    solo: list[Any] = [Ours(work, state, compiled) for state in pe.unstack(stacked.state)]
    contenders = {
        "vmap": stacked,
        "solo": lambda i: [run(i) for run in solo],
        "fbgemm": lambda i: [run(i) for run in theirs],
    }
    times = interleaved(contenders, work.shape.rounds)
    torch.testing.assert_close(stacked.state.table("t0")[-1], solo[-1].state.table("t0"))
    return [name, members, *times.values(), times["solo"] / times["vmap"]]


def main() -> None:
    columns = ["shape", "rates", "one vmap", "solo steps", "FBGEMM steps", "solo over vmap"]
    show("A sweep, ms", columns, (sweep(*case) for case in (("tiny", 16), ("skewed", 4))))
