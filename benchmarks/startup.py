"""The first compiled step of a new process, beside the first call of a one-line `torch.compile`."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile

from .measuring import show

_TIMED = "import sys, time, torch\nstart = time.perf_counter()\n{}\nprint(time.perf_counter() - start)"
ONE_LINE = "torch.compile(lambda x: (2 * x).sum())(torch.ones(8))"
FIRST_STEP = """
import pure_embed as pe
tables = {"user": pe.Table(1000, 32), "item": pe.Table(5000, 32)}
state = pe.TrainState(pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.rowwise_adagrad()))
step = pe.jit(pe.make_step(lambda _, rows, rating: ((rows["user"] * rows["item"]).sum(-1) - rating).square().mean()))
step(state, pe.Batch({"user": torch.tensor([3, 7]), "item": torch.tensor([10, 11])}, torch.ones(2)))
"""
JOINED = """
import pure_embed as pe
tables = {f"t{i}": pe.Table(100, 32) for i in range(int(sys.argv[1]))}
state = pe.TrainState(pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.rowwise_adagrad()))
batch = pe.Batch(pe.Columns(list(tables), torch.zeros(64, len(tables), dtype=torch.int64)))
start = time.perf_counter()
pe.jit(pe.make_step(lambda _, rows, __: rows.square().mean(), joined=True))(state, batch)
"""


def seconds(program: str, cache: str, *arguments: str) -> float:
    env = os.environ | dict.fromkeys(("NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), cache)
    return float(subprocess.check_output([sys.executable, "-c", _TIMED.format(program), *arguments], env=env))


def main() -> None:
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        cold, *warm = [(seconds(FIRST_STEP, ours), seconds(ONE_LINE, theirs)) for _ in range(4)]
        few, many = (seconds(JOINED, ours, count) for count in ("50", "500"))
    by_cache = {"warm": tuple(map(statistics.median, zip(*warm, strict=True))), "empty": cold}
    rows = [[name, step, line, step / line] for name, (step, line) in by_cache.items()]
    show("From the import of torch to the first result, seconds", ["caches", "our step", "one line", "ratio"], rows)
    print(f"\nJoined, a new step of 50 tables compiles in {few:.1f} s, and one of 500 in {many:.1f} s.")
