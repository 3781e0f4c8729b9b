"""Import, and the first step of a new process."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from os import environ

from .measuring import show

PROGRAM = """
import time, torch
start = time.perf_counter()
import pure_embed as pe
imported = time.perf_counter()
emb = pe.init({"t": pe.Table(1000, 32)}, {"f": pe.Feature("t")}, pe.rowwise_adagrad())
ids = {"f": torch.tensor([1, 2])}
pe.update(emb, ids, pe.lookup(emb, ids))
print(imported - start, time.perf_counter() - imported)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        command, env = [sys.executable, "-c", PROGRAM], environ | {"NUMBA_CACHE_DIR": cache}
        cold, *warm = ([float(x) for x in subprocess.check_output(command, env=env).split()] for _ in range(6))
    row = [*(statistics.median(column) for column in zip(*warm, strict=True)), cold[1]]
    show("Start-up, seconds", ["import, after torch", "first eager step, warm cache", "the same, cold"], [row])
