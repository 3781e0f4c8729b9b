"""The time and the extra memory of saving and loading a 2 GB state."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pure_embed as pe

from .measuring import reset_peak, resident_mib, show


def main() -> None:
    tables = {name: pe.Table(2_000_000, 64, init_scale=0.1) for name in "abcd"}
    emb = pe.init(tables, {name: pe.Feature(name) for name in tables}, pe.rowwise_adagrad())
    size = 4 * 2_000_000 * 65 * 4 / 2**20

    def measure(name: str, action: Callable[[], Any], kept: float) -> list[Any]:
        before, start = reset_peak(), time.perf_counter()
        action()
        extra = resident_mib(peak=True) - before - kept
        return [name, time.perf_counter() - start, extra, f"{extra / size:.1%}"]

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "state.safetensors"
        rows = [measure("save", lambda: pe.save(emb, path), 0), measure("load", lambda: pe.load(path), size)]
        rows.append(measure("load with mmap", lambda: pe.load(path, mmap=True), 0))
    show(f"A state of {size:,.0f} MiB", ["action", "seconds", "MiB beyond the state", "share"], rows)
