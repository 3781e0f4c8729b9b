"""Reads rows of a buffer. Being an operator of ours, it does not make a compiled update copy the buffer."""

from __future__ import annotations

import torch
from torch import Tensor

from ..library import define


def gather_rows(buffer: Tensor, index: Tensor) -> list[Tensor]:
    """`buffer[index]`, with zeros for index -1."""
    members = torch.broadcast_shapes(buffer.shape[:-2], index.shape[:-1])
    rows, width = buffer.shape[-2:]
    if not rows:
        return [buffer.new_zeros((*members, index.shape[-1], width), device=index.device)]
    device = index.device
    index = index.to(buffer.device).expand(*members, -1).unsqueeze(-1)  # a buffer may be in the host's memory
    found = buffer.expand(*members, -1, -1).gather(-2, index.clamp(0, rows - 1).expand(*index.shape[:-1], width))
    return [found.masked_fill_(index < 0, 0).to(device)]


def _fake_gather(buffer: Tensor, index: Tensor) -> list[Tensor]:
    members = torch.broadcast_shapes(buffer.shape[:-2], index.shape[:-1])
    return [buffer.new_empty((*members, index.shape[-1], buffer.shape[-1]), device=index.device)]


gather = define("gather", "Tensor buffer, Tensor index", gather_rows, _fake_gather)
