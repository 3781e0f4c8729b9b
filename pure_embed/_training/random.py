"""Randomness as a pure function of a key."""

from __future__ import annotations

import torch
from torch import Tensor

from pure_embed_kernels import noise
from pure_embed_kernels.call.counters import SEED, STEP

from .._base.errors import described
from .._base.marks import static
from .._tables.spec import SPECS
from .._tables.state import Embeddings

_KEYS = noise.salt("the keys of a step")


def step_key(emb: Embeddings, micro_batch: int) -> Tensor:
    key = noise.step_key(emb._counters[SEED], emb._counters[STEP])
    return noise.absorb(noise.absorb(key, _KEYS + _rank(emb._key)), micro_batch)


@static
def _rank(key: str) -> int:
    ranks = SPECS[key].ranks
    return ranks.own if ranks else 0


def dropout(x: Tensor, p: float | Tensor, key: Tensor | int) -> Tensor:
    """Zeroes each element with chance `p` and scales the rest by 1/(1 - p). The same key gives the same mask.

    Args:
        key: An integer, as `make_step(..., with_key=True)` passes. For more masks use `key + 1`, `key + 2` and so on.
    """
    if not isinstance(p, Tensor) and not 0 <= p <= 1:
        raise ValueError(f"The chance p of dropout must be from 0 to 1, not {p}.")
    if not (key.dim() == 0 and key.dtype == torch.int64 if isinstance(key, Tensor) else isinstance(key, int)):
        raise TypeError(f"The key of dropout must be an integer or an int64 tensor of no axes, not {described(key)}.")
    width = x.shape[-1] if x.dim() else 1
    rows = torch.arange(x.numel() // max(width, 1), device=x.device)
    kept = noise.row_noise(noise.step_key(key, 0), rows, slice(0, width), torch.float32).view(x.shape) >= p
    return torch.where(kept, x / (1 - p + (p == 1)), 0)
