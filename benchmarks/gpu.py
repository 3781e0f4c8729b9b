"""The CUDA kernels at FBGEMM's default shape, beside the copy bandwidth, torch and (where installed) FBGEMM."""

from __future__ import annotations

import importlib.metadata
from typing import Any

import torch

import pure_embed as pe

from .measuring import interleaved, show
from .workloads import Fbgemm, Ours, Shape, Torch, Workload, assert_agreement


def has_fbgemm_for_cuda() -> bool:
    names = importlib.metadata.packages_distributions().get("fbgemm_gpu", [])
    return any("cpu" not in name for name in names)


def measure(shape: Shape, device: str) -> list[Any]:
    work = Workload(shape, device)
    ours, lookup, update = Ours(work), pe.jit(pe.lookup), pe.jit(pe.update)
    updated, source = [work.state()], torch.empty(shape.tables * shape.rows * shape.dims[0], device=device)
    target, packed = torch.empty_like(source), [pe.pack(ours.state, ids) for ids in work.ids]
    contenders = {
        "copy": lambda _: target.copy_(source),
        "lookup": lambda i: lookup(ours.state, packed[i]),
        "update": lambda i: updated.append(update(updated.pop(), packed[i], work.grads)),
        "step": ours,
        "torch": Torch(work, ours.state),
    }
    theirs = {"fbgemm": Fbgemm(work, ours.state)} if has_fbgemm_for_cuda() else {}
    times = interleaved(contenders | theirs, shape.rounds, getattr(torch, device).synchronize)
    pe.check(ours.state)
    for fbgemm in theirs.values():
        assert_agreement(ours, fbgemm)
    # As FBGEMM's benchmark counts: every id's row and the output, and twice that for the update.
    moved, copying = (
        4 * shape.batch * shape.tables * shape.dims[0] * (shape.length + 1),
        2 * source.nbytes / times["copy"],
    )
    shares = [f"{moved / times['lookup'] / copying:.0%}", f"{2 * moved / times['update'] / copying:.0%}"]
    others = [times["torch"] / times["step"], times["fbgemm"] / times["step"] if theirs else "not installed"]
    return [
        shape.batch,
        shape.zipf or "uniform",
        copying / 1e6,
        times["lookup"],
        times["update"],
        times["step"],
        *shares,
        *others,
    ]


def main() -> None:
    if not torch.cuda.is_available():
        print("\nThere is no GPU, so the CUDA section did not run.")
        return
    shapes = (Shape(32, 100_000, (128,), batch, 20, zipf) for batch in (512, 8192) for zipf in (0, 1.15))
    columns = ["batch", "Zipf", "copy GB/s", "lookup", "update", "step", "lookup of copy", "update of copy"]
    rows = (measure(shape, "cuda") for shape in shapes)
    show(f"{torch.cuda.get_device_name()}, ms", [*columns, "vs torch", "vs FBGEMM"], rows)
