"""What a training step does so that the ranks of a sharded state act as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels import ops
from pure_embed_kernels.torch_private import pytree

from .._base.marks import constant, opaque
from .._tables.gradient import Gradient
from .._tables.ids import Packed
from .._tables.plan import plan_of
from .._tables.spec import SPECS
from .._tables.state import Embeddings


@constant
def is_sharded(key: str) -> bool:
    return SPECS[key].placed is not None


@constant
def _counts_examples(key: str, form: str) -> int:
    """The entry whose first axis is the batch: the first that is pooled, if any is."""
    return next((i for i, feature in enumerate(plan_of(key, form).features) if feature.pooling), 0)


@opaque
def _sum(key: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    placed = SPECS[key].placed
    assert placed is not None
    return ops.sum_over_ranks(tensors, placed.group)


def joined(emb: Embeddings, ids: Packed, sparse: Gradient, dense: Any, loss: Tensor) -> tuple[Gradient, Any, Tensor]:
    """The gradients and the loss of all ranks' batches together, where each rank's loss is a mean over its own."""
    size = ids._shapes[_counts_examples(emb._key, ids._form) if len(ids._shapes) > 1 else 0][0]
    examples = torch.full((), size, dtype=torch.float32, device=emb.device)
    leaves, structure = pytree.tree_flatten((dense, loss))
    # The mean over no examples is NaN, and counts for nothing.
    wide = [torch.where(examples > 0, x.to(torch.promote_types(x.dtype, torch.float32)) * examples, 0) for x in leaves]
    total, *sums = _sum(emb._key, [examples, *wide])
    total = total.clamp(min=1)
    dense, mean = pytree.tree_unflatten([each / total for each in sums], structure)
    return sparse * (examples.double() / total), dense, mean.to(loss.dtype)


def everywhere(emb: Embeddings, holds: Tensor) -> Tensor:
    return _sum(emb._key, [(~holds).float()])[0] == 0
