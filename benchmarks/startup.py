"""Import, and the first eager and compiled steps of a new process."""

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
stepped = time.perf_counter()
step = pe.jit(pe.make_step(lambda w, rows, _, key: (pe.dropout(rows["f"], 0.1, key) @ w).sum(), with_key=True))
step(pe.TrainState(emb, pe.dense.init(torch.ones(32), pe.adam())), pe.Batch(ids))
print(imported - start, stepped - imported, time.perf_counter() - stepped)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", PROGRAM]
        env = environ | dict.fromkeys(("NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), cache)
        cold, *warm = ([float(x) for x in subprocess.check_output(command, env=env).split()] for _ in range(6))
    rows = [["warm", *(statistics.median(column) for column in zip(*warm, strict=True))], ["empty", *cold]]
    show("Start-up, seconds", ["caches", "import, after torch", "first eager step", "then the first of `pe.jit`"], rows)
