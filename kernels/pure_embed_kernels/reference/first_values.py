"""What a row holds before its first update: a function of the seed, its table, its id and the column."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .. import noise
from ..call.key_index import Origin
from ..call.row_format import INIT_SCALE, INITIAL_ACCUMULATOR, RowFormat, is_accumulator
from ..rules.builtin import RENORM_EPS, limit_norm
from ..rules.program import Program
from ..rules.tracer import Extent, lift, source, to_program
from .primitives import run_body, run_prelude
from .quantized import stored_as


def first_weights(key: Tensor | int, ids: Tensor, scale: Tensor, columns: range, dtype: torch.dtype) -> Tensor:
    """Returns new rows' weights, `[len(ids), len(columns)]`.

    `key` is the table's random key at step 0. It and `scale` may have a value for each id.
    """
    real = torch.promote_types(dtype, torch.float32)
    width = (2 * scale.detach()).to(real).unsqueeze(-1)
    return ((noise.row_noise(key, ids, columns, real) - 0.5) * width).to(dtype)


@functools.lru_cache(maxsize=256)
def _limiting(max_norm: float) -> Program:
    """Returns the program that applies `max_norm` exactly as a lookup does."""
    row: Any = source("buffer", Extent.ELEMENT)
    return to_program([lift(limit_norm(row, max_norm, RENORM_EPS))])


def first_rows(
    row_format: RowFormat, origin: Origin | None, key: Tensor | int, hyper: Tensor, ids: Tensor
) -> list[Tensor]:
    """Returns new rows' weights and slots, as they are stored. `key` and `hyper` may have a first axis for the ids."""
    scale = hyper[..., INIT_SCALE]
    if origin is not None or row_format.bits:
        dtype, max_norm = origin or (torch.float32, None)
        weights = first_weights(key, ids, scale, range(row_format.dim), dtype).to(
            torch.promote_types(dtype, torch.float32)
        )
        if max_norm is not None:
            program = _limiting(max_norm)
            constants = run_prelude(program, hyper.new_zeros(1, 0), ids.new_zeros(()))
            (weights,) = run_body(program, [constant.to(weights.dtype) for constant in constants], [weights], {})
        return [stored_as(weights, row_format)]
    return [
        first_weights(key, ids, scale, range(row_format.dim), row_format.stored_dtype),
        *first_slots(row_format, hyper, ids.shape[0]),
    ]


def first_slots(row_format: RowFormat, hyper: Tensor, count: int) -> list[Tensor]:
    rows = []
    for slot, row_layout in zip(row_format.learned[1:], row_format.row_layouts[1:], strict=False):
        value = hyper[..., INITIAL_ACCUMULATOR].detach() * is_accumulator(slot)
        rows.append(value.to(slot.dtype).unsqueeze(-1).expand(count, row_layout.width))
    return rows
