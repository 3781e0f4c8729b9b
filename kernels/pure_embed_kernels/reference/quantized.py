"""FBGEMM's fused row-wise formats. A row is its codes, the first in a byte's lowest bits, then a scale and a bias.

Those two are float32 at 8 bits, and float16 at 4 and 2. The arithmetic follows FBGEMM's step for step, so that the
bytes are the same.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..call.row_format import RowFormat


def _header_dtype(bits: int) -> torch.dtype:
    return torch.float32 if bits == 8 else torch.float16


def _header_bytes(bits: int) -> int:
    return 2 * _header_dtype(bits).itemsize


def quantize(rows: Tensor, bits: int) -> Tensor:
    """Converts `[rows, dim]` float32 to `[rows, bytes]` uint8."""
    low, high = rows.amin(-1, keepdim=True), rows.amax(-1, keepdim=True)  # quicker than `aminmax`
    levels = torch.full_like(low, 2**bits - 1)  # a tensor, as torch would multiply by a number's reciprocal
    if bits == 8:
        scale, codes = (high - low) / levels, ((rows - low) * (levels / (high - low + 1e-8))).round()
    else:
        low = low.half().float()
        scale = ((high - low) / levels).half().float()
        scale = torch.where(scale == 0, 1, scale)
        codes = ((rows - low) * scale.reciprocal()).round().clamp(0, 2**bits - 1)
    packed, *others = codes.int().unflatten(-1, (-1, 8 // bits)).unbind(-1)
    for index_in_byte, more in enumerate(others, start=1):
        packed = packed + (more << (index_in_byte * bits))
    packed = packed.to(torch.uint8)
    return torch.cat([packed, torch.cat([scale, low], -1).to(_header_dtype(bits)).view(torch.uint8)], -1)


def dequantize(stored: Tensor, bits: int) -> Tensor:
    """Converts `[..., bytes]` uint8 to `[..., dim]` float32."""
    header = _header(stored, bits)
    shifts = torch.arange(0, 8, bits, device=stored.device, dtype=torch.uint8)
    codes = ((stored[..., : -_header_bytes(bits)].unsqueeze(-1) >> shifts) & (2**bits - 1)).flatten(-2)
    return codes * header[..., :1] + header[..., 1:]


def _header(stored: Tensor, bits: int) -> Tensor:
    header = stored[..., -_header_bytes(bits) :]
    return header.clone(memory_format=torch.contiguous_format).view(_header_dtype(bits)).float()


def greatest_values(stored: Tensor, bits: int) -> Tensor:
    """Returns for each row what its highest code stands for. If that is finite, so is the whole row."""
    scale, bias = _header(stored, bits).unbind(-1)
    return (2**bits - 1) * scale + bias


def stored_as(rows: Tensor, row_format: RowFormat) -> Tensor:
    """Returns `rows` as a table that `pe.quantize` made stores them."""
    return quantize(rows.float(), row_format.bits) if row_format.bits else rows.float().to(row_format.stored_dtype)
