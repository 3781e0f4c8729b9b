"""What a training step does so that the ranks of a sharded state act as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pure_embed_kernels import ops
from pure_embed_kernels.call.layout import Pooling
from pure_embed_kernels.collectives import from_each_rank
from pure_embed_kernels.torch_private import is_tracked, pytree

from .._base.marks import opaque, static
from .._base.tree import PyTree
from .._tables.gradient import Gradient
from .._tables.ids import Packed
from .._tables.packing import output_shapes
from .._tables.paths import opaque_call
from .._tables.plan import plan_of
from .._tables.spec import SPECS
from .._tables.state import Embeddings


@static
def is_sharded(key: str) -> bool:
    return SPECS[key].ranks is not None


@opaque_call
def _count_examples(emb: Embeddings, ids: Packed) -> Tensor:
    """The bags of the first feature that is pooled, if any is."""
    plan = plan_of(emb._spec, ids._form)
    first = next((i for i, feature in enumerate(plan.features) if feature.pooling is not Pooling.NONE), 0)
    return torch.full((), output_shapes(plan, ids)[first][0], dtype=torch.float32, device=emb.device)


@opaque
def _sum(key: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    ranks = SPECS[key].ranks
    assert ranks is not None
    if is_tracked(tensors):
        return [from_each_rank(tensor, ranks).sum(0) for tensor in tensors]
    return ops.sum_over_ranks(tensors, ranks.process_group)


def over_all_ranks(
    emb: Embeddings, ids: Packed, sparse: Gradient, dense: PyTree, loss: Tensor
) -> tuple[Gradient, Any, Tensor]:
    """The gradients and the loss of all ranks' batches together, where each rank's loss is a mean over its own."""
    examples = _count_examples(emb, ids)
    leaves, structure = pytree.tree_flatten((dense, loss))
    # The mean over no examples is NaN, and counts for nothing.
    wide = [torch.where(examples > 0, x.to(torch.promote_types(x.dtype, torch.float32)) * examples, 0) for x in leaves]
    total, *sums = _sum(emb._key, [examples, *wide])
    total = total.clamp(min=1)
    dense, mean = pytree.tree_unflatten([each / total for each in sums], structure)
    return sparse * (examples.double() / total), dense, mean.to(loss.dtype)


def everywhere(emb: Embeddings, holds: Tensor) -> Tensor:
    return _sum(emb._key, [(~holds).float()])[0] == 0
