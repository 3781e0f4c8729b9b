"""Sends numbers from the host to a device without waiting for it, and tells its streams apart."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..private_torch.modes import outside_inference_mode
from ..private_torch.operators import current_stream, is_capturing


def refuse_capture(device: torch.device) -> None:
    if device.type == "cuda" and is_capturing():
        raise RuntimeError(
            "pure_embed cannot be captured in a CUDA graph: a replay would repeat this step's counters, and write over "
            "the log that keeps older states valid. Capture the rest of the model, and call lookup and update outside."
        )


def send(tensor: Tensor, device: torch.device) -> Tensor:
    # Only copies from the host may be left running: CUDA stages pageable memory before it returns.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def device_constant(
    values: Sequence[object] | np.ndarray, device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Returns numbers from the host as a tensor on `device`."""
    refuse_capture(device)
    with outside_inference_mode():
        return send(torch.tensor(values, dtype=dtype, device="cpu"), device)


def stream_of(device: torch.device) -> int:
    """Returns a number that tells the current stream from the device's others."""
    return 0 if device.index is None or device.type != "cuda" else current_stream(device.index)[0]


class SharedConstant:
    """Integers that many calls use.

    Each stream gets a copy of its own, or one could read them before another's copy had arrived.
    """

    def __init__(self, values: Sequence[object]) -> None:
        self.values = values
        self.copies: dict[tuple[torch.device, int], Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        key = device, stream_of(device)
        if key not in self.copies:
            self.copies[key] = device_constant(self.values, device)
        return self.copies[key]
