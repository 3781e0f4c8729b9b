"""Tables in a folder beside resident ones, with their pages in the cache and without."""

from __future__ import annotations

import ctypes
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import pure_embed as pe

from .measuring import WARM_UP, interleaved, show
from .workloads import LARGE, SHAPES, Joined, Shape, Workload

_MS_SYNC, _MADV_PAGEOUT = 4, 21
_COLD_STEPS = 2
SPARSE = Shape(1, 10_000_000, (64,), 1024, 2, 0)  # like a table too large for memory, a batch touches few of its pages


def drop_pages(emb: pe.Embeddings) -> None:
    system = ctypes.CDLL(None)
    for buffer in emb._buffers:
        span = ctypes.c_void_p(buffer.data_ptr()), ctypes.c_size_t(buffer.nbytes)
        if system.msync(*span, _MS_SYNC) or system.madvise(*span, _MADV_PAGEOUT):
            raise OSError("This system does not drop a mapping's pages on request.")


def cold_step(run: Joined, number: int) -> float:
    drop_pages(run.state)
    start = time.perf_counter()
    run(number)
    return 1e3 * (time.perf_counter() - start)


def measure(name: str, folder: str) -> list[Any]:
    work = Workload(SHAPES.get(name, SPARSE))
    resident, placed = Joined(work), Joined(work, folder=folder)
    times = interleaved({"resident": resident, "folder": placed}, work.shape.rounds)
    assert torch.equal(resident.pooled, placed.pooled)
    cold = statistics.median(cold_step(placed, WARM_UP + number) for number in range(_COLD_STEPS))
    return [name, *times.values(), times["folder"] / times["resident"], cold]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        columns = ["shape", "resident", "folder", "ratio", "with no page cached"]
        show("A step on tables in a folder, ms", columns, (measure(name, folder) for name in (*LARGE, "sparse")))
        print(flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name("under_a_cap.py"), folder], check=True)
