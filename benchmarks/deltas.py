"""What `track` adds to a step, and a delta beside a whole checkpoint."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch

import pure_embed as pe

from .measuring import interleaved, show
from .workloads import LARGE, SHAPES, Joined, Workload

ROWS, DIM, CHANGED = 10_000_000, 64, 100_000


def tracking(name: str) -> list[Any]:
    work = Workload(SHAPES[name]._replace(rounds=100))
    times = interleaved({"plain": Joined(work), "tracked": Joined(work, track=True)}, work.shape.rounds)
    return [name, *times.values(), times["tracked"] / times["plain"]]


class Shipping:
    """A trainer, and a copy that is kept up to date."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.trainer = pe.init({"t": pe.Table(ROWS, DIM, track=True)}, {"f": pe.Feature("t")}, pe.rowwise_adagrad())
        self.copy = copy.deepcopy(self.trainer)

    def train(self, _number: int) -> None:
        ids = torch.randperm(ROWS)[:CHANGED]
        self.trainer = pe.update(self.trainer, {"f": ids}, {"f": torch.randn(CHANGED, DIM)})

    def delta(self, _number: int) -> None:
        pe.save(pe.diff(self.trainer, since=self.copy.step), self.folder / "delta")
        self.copy = pe.patch(self.copy, pe.load(self.folder / "delta"))

    def whole(self, _number: int) -> None:
        pe.save(self.trainer, self.folder / "whole")
        loaded = pe.load(self.folder / "whole")
        assert torch.equal(loaded.table("t")[::97], self.copy.table("t")[::97])


def main() -> None:
    show("A step with `track`, ms", ["shape", "without", "with", "ratio"], map(tracking, LARGE))
    with tempfile.TemporaryDirectory() as folder:
        run = Shipping(Path(folder))
        # The first delta also reads both tables, for their checksums.
        times = interleaved({"train": run.train, "first delta": run.delta}, rounds=1, warm_up=0)
        times |= interleaved({"train": run.train, "delta": run.delta, "whole": run.whole}, rounds=3, warm_up=1)
        sizes = {name: (run.folder / name).stat().st_size / 1e6 for name in ("whole", "delta")}
        sizes["first delta"] = sizes["delta"]
    rows = [
        [name, size, times[name], 100 * size / sizes["whole"], times["whole"] / times[name]]
        for name, size in sizes.items()
    ]
    show(
        f"Shipping 1% of {ROWS:,} rows by {DIM}",
        ["as", "MB", "ms to write and apply", "% of the size", "times as fast"],
        rows,
    )
