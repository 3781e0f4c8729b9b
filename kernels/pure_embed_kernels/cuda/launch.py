"""Starts kernels on the device of their tensors, and chooses their tiles."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
import triton

from ..call.layout import Group


def launch(kernel: Any, programs: int, device: torch.device, dim: int, *args: Any, **constants: Any) -> None:
    if programs:
        warps = _warps(dim)  # told its true limit of registers, ptxas does not spill to stay under a rounder one
        # Triton launches on the current device. Under its interpreter, tensors are on the CPU.
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            kernel[(programs,)](*args, **constants, num_warps=warps, maxnreg=min(255, 2048 // warps))


def _warps(dim: int) -> int:
    """One warp for each 128 columns, which gives each thread a 16-byte load of float32."""
    return min(max(block_dim(dim) // 128, 1), 16)


def block_dim(dim: int) -> int:
    return triton.next_power_of_2(dim)


def rows_per_tile(dim: int, loads: int) -> int:
    """Rows that a program has in flight if each thread makes `loads` loads, as wide as the width's alignment allows."""
    return max(1, loads * math.gcd(dim, 4) * 32 * _warps(dim) // block_dim(dim))


def loads_for(group: Group, most: int) -> int:
    """Fewer than `most` for each feature that takes registers. `ptxas -v` shows no spills with these."""
    rows = group.rows
    return max(
        1, most >> (rows.stored_dtype == torch.float64) + group.has_max + (rows.read is not None) + bool(rows.bits)
    )


def bag_tile(rows: int, bags: int, length: int) -> dict[str, Any]:
    """`rows` as bags by ids. Ids come in powers of 4, so that few variants are ever compiled."""
    ids = 1
    while 4 * ids <= min(rows, length // max(bags, 1)):
        ids *= 4
    return {"BAGS": min(rows // ids, 128), "IDS": ids}
