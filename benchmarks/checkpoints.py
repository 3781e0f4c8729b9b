"""The time and the extra memory of saving and loading a 2 GB state, beside safetensors with an `fsync`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import safetensors.torch

import pure_embed as pe

from .measuring import interleaved, reset_peak, resident_mib, show


def main() -> None:
    tables = {name: pe.Table(2_000_000, 64, init_scale=0.1) for name in "abcd"}
    emb = pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.rowwise_adagrad())
    size = 4 * 2_000_000 * 65 * 4 / 2**20

    def extra_mib(action: Callable[[], object], kept: float) -> float:
        before = reset_peak()
        action()
        return resident_mib(peak=True) - before - kept

    def by_safetensors(_: int) -> None:
        safetensors.torch.save_file(tensors, theirs)
        with open(theirs, "rb") as file:
            os.fsync(file.fileno())

    def from_safetensors(_: int) -> object:
        """It only maps the file, so the copy is what reads it."""
        return [each.clone() for each in safetensors.torch.load_file(theirs).values()]

    tensors = {name: emb.table(name).clone() for name in tables}
    tensors |= {f"{name} slot": slot.clone() for name in tables for slot in emb.slots(name).values()}
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder) / "ours", Path(folder) / "theirs"
        saving = interleaved({0: lambda _: pe.save(emb, ours), 1: by_safetensors}, rounds=3, warm_up=1).values()
        loading = interleaved({0: lambda _: pe.load(ours), 1: from_safetensors}, rounds=3, warm_up=1).values()
        memory = extra_mib(lambda: pe.save(emb, ours), 0), extra_mib(lambda: pe.load(ours), size)
        mapping = interleaved({0: lambda _: pe.load(ours, mmap=True)}, rounds=3)[0]
    rows = [
        [action, own / 1e3, peer / 1e3, own / peer, extra]
        for action, (own, peer), extra in zip(("save", "load"), (saving, loading), memory, strict=True)
    ]
    show(f"A state of {size:,.0f} MiB", ["action", "seconds", "safetensors", "ratio", "MiB beyond the state"], rows)
    print(f"\nLoading with mmap takes {mapping:.1f} ms.")
