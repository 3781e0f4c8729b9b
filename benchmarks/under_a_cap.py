"""Trains, saves and resumes a table of four times the memory that the process may have: under_a_cap.py FOLDER"""

from __future__ import annotations

import re
import resource
import sys
import time
from pathlib import Path

import torch

import pure_embed as pe

CAP = 1 << 30  # torch and its compiler take more than half of it
DIM = 256
ROWS = 4 * CAP // (4 * DIM)
STEPS = 40
PROBE = {"f": torch.arange(0, ROWS, 997)}


def descend(emb: pe.Embeddings, ids: dict[str, torch.Tensor]) -> pe.Embeddings:
    return pe.update(emb, ids, pe.lookup(emb, ids))


STEP = pe.jit(descend)


def trained(emb: pe.Embeddings) -> pe.Embeddings:
    for _ in range(STEPS):
        ids = pe.random.randint(pe.random.key(int(emb.step)), (4096,), 0, ROWS // 997) * 997
        emb = STEP(emb, {"f": ids})
    return emb


def say(what: str, start: float) -> None:
    own = int(re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[0]) >> 10
    print(
        f"{what}: {time.perf_counter() - start:.0f} s so far, and {own:,} MiB of the process's own memory.", flush=True
    )


def main(folder: Path) -> None:
    # It counts the private memory that a process can write to, and so not the page cache.
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    print(f"A table of {4 * CAP >> 20:,} MiB, under a cap of {CAP >> 20:,} MiB.")
    start, place = time.perf_counter(), {"t": folder}
    first = pe.init({"t": pe.Table(ROWS, DIM)}, {"f": pe.Feature("t")}, pe.rowwise_adagrad(0.1), place=place)
    at_first = pe.lookup(first, PROBE)["f"]
    emb = trained(first)
    say("Trained with the first state held", start)
    delta = pe.diff(emb, since=first)
    assert torch.equal(pe.lookup(first, PROBE)["f"], at_first)
    server = pe.patch(pe.quantize(first, bits=8), delta)
    assert (pe.lookup(server, PROBE)["f"] - pe.lookup(emb, PROBE)["f"]).abs().max() < 0.01
    del first, server
    say("Quantized the first state, and patched it", start)
    pe.save(emb, folder / "run")
    want = pe.lookup(trained(emb), PROBE)["f"]
    del emb
    resumed = trained(pe.load(folder / "run", place=place))
    (folder / "run").unlink()
    say("Saved and resumed", start)
    assert torch.equal(pe.lookup(resumed, PROBE)["f"], want)
    print("The resumed run equals the first.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
