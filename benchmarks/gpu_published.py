"""The one shape for which times of FBGEMM and of DynamicEmb on an H100 have been published, with ours beside them.

Those times are from `benchmark_results.json` of NVIDIA's recsys-examples, on an H100 80GB HBM3.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import pure_embed as pe

from .gpu import timed
from .keyed import scattered
from .measuring import show
from .workloads import RATE, Shape, Workload

SHAPE = Shape(tables=10, rows=1_677_721, dims=(128,), batch=104_857, length=1, zipf=1.05, rounds=6)
_PUBLISHED_DISTINCT = 350_280


class Times(NamedTuple):
    """In ms."""

    lookup: float
    sgd: float
    adam: float


_FBGEMM, _DYNAMIC_EMB = Times(0.347, 0.614, 1.005), Times(1.33, 0.593, 0.847)


def lookup_and_update(work: Workload, optimizer: pe.Optimizer, keyed: bool) -> tuple[float, float]:
    """Returns the device's ms. A keyed table has stored every key before it is timed."""
    tables = {name: pe.Table(work.shape.rows, dim, keyed=keyed) for name, dim in work.shape.widths().items()}
    features = {name: pe.Feature(name, pooling=None) for name in tables}
    states = [pe.init(tables, features, optimizer, device=work.device)]
    ids: Tensor = (scattered(work.flat) if keyed else work.flat).squeeze(-1)
    columns = [pe.Columns(list(tables), each.T) for each in ids]
    lookup, update = pe.jit(lambda emb, ids: pe.lookup(emb, ids, joined=True)), pe.jit(pe.update)

    def advance(number: int) -> None:
        states.append(update(states.pop(), columns[number], work.grad))

    for number in range(len(columns) if keyed else 0):
        advance(number)
    times = timed({"lookup": lambda number: lookup(states[0], columns[number]), "update": advance}, work.shape.rounds)
    pe.check(states[0])
    return times["lookup"].device, times["update"].device


def rows(work: Workload) -> Iterator[list[object]]:
    for name, keyed, peer, published in (
        ("plain", False, "FBGEMM", _FBGEMM),
        ("keyed", True, "DynamicEmb", _DYNAMIC_EMB),
    ):
        lookup, sgd = lookup_and_update(work, pe.sgd(RATE), keyed)
        _, adam = lookup_and_update(work, pe.adam(RATE), keyed)
        yield [f"ours, {name}", *Times(lookup, sgd, adam)]
        yield [f"{peer}, as published", *published]


def main() -> None:
    if not torch.cuda.is_available():
        print("\nThere is no GPU, so the published shape did not run.")
        return
    work = Workload(SHAPE, "cuda")
    distinct = sum(len(ids.unique()) for ids in work.flat[0])
    show(f"{torch.cuda.get_device_name()}, the device's ms", ["", "lookup", "SGD update", "Adam update"], rows(work))
    print(f"\nA step has {distinct:,} distinct ids. The published one has {_PUBLISHED_DISTINCT:,}.")
