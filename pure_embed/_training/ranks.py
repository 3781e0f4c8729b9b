"""What a training step does so that the ranks of a sharded state act as one."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pure_embed_kernels import ops
from pure_embed_kernels.collectives import from_each_rank
from pure_embed_kernels.torch_private import is_tracked

from .._base.errors import unknown
from .._base.marks import opaque, static
from .._tables.gradient import Gradient
from .._tables.ids import Jagged
from .._tables.packing import unpack
from .._tables.plan import entries_of
from .._tables.spec import SPECS
from .._tables.state import Embeddings
from .objective import Outcome
from .stacks import parts_of
from .state import TrainState

_UNLIKE_DENSE = (
    "All ranks must have one model, but their dense parameters, or the step or hyperparameters of those, differ. "
    "Call torch.manual_seed with the same number on every rank before making the module."
)
_UNKNOWN_EXAMPLES = (
    "The ranks' losses are weighted by their numbers of examples, but the features' numbers of bags disagree on those. "
    "Pass make_step(..., examples=) the name of a feature that has one bag for each example."
)


@static
def is_sharded(key: str) -> bool:
    return SPECS[key].ranks is not None


@opaque
def _sum(key: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    ranks = SPECS[key].ranks
    assert ranks is not None
    if is_tracked(tensors):
        return [from_each_rank(tensor, ranks).sum(0) for tensor in tensors]
    return ops.sum_over_ranks(tensors, ranks.process_group)


def _count_examples(emb: Embeddings, grad: Gradient, feature: str | None) -> list[int]:
    """Returns the number of bags in each lookup of this feature, or else of any."""
    found = [
        (entry, ids.offsets.shape[0] - 1 if isinstance(ids, Jagged) else ids.shape[0])
        for packed in grad._ids
        for entry, ids in zip(_features_of(packed._form), unpack(emb._key, packed), strict=True)
        if entry is not None
    ]
    counts = [count for name, count in found if feature in (None, name)]
    if not counts:
        raise unknown("feature", feature, [name for name, _ in found], " in this batch to count the examples by")
    return counts


@static
def _features_of(form: str) -> tuple[str | None, ...]:
    """None stands for a table that is used whole."""
    return tuple(entry if isinstance(entry, str) else None for entry in entries_of(form))


def over_all_ranks(state: TrainState, outcome: Outcome, examples_by: str | int | Tensor | None) -> Outcome:
    """The gradients and the loss of all ranks' batches together, where each rank's loss is a mean over its own.

    `examples_by` is this rank's number of examples, or a feature with a bag for each. Without it, all features must
    give the ranks the same shares.
    """
    loss = outcome.loss
    counts: Sequence[int | Tensor]
    if examples_by is None or isinstance(examples_by, str):
        counts = _count_examples(state.embeddings, outcome.sparse, examples_by)
    else:
        counts = [examples_by]
    key, device = state.embeddings._key, state.embeddings.device
    own = torch.stack([torch.ones((), dtype=torch.float32, device=device) * count for count in counts]).detach()
    examples = own[0]
    # The mean over no examples is NaN, and counts for nothing.
    wide = [
        torch.where(examples > 0, x.to(torch.promote_types(x.dtype, torch.float32)) * examples, 0)
        for x in (loss, *outcome.dense)
    ]
    told = torch.cat([_dense_checksum(state).unsqueeze(0), own])
    by_rank, *sums = _sum(key, [_in_own_row(key, told), *wide])
    total = _agreed_total(by_rank.detach())
    mean, *dense = [each / total for each in sums]
    sparse = outcome.sparse * (examples.double() / total)
    return outcome._replace(loss=mean.to(loss.dtype), sparse=sparse, dense=dense)


def _dense_checksum(state: TrainState) -> Tensor:
    """Equal parameters stay equal, so those are compared only before their first step."""
    if state.dense is None:
        return torch.zeros((), dtype=torch.float32, device=state.embeddings.device)
    params, hyper = ([leaf.detach() for leaf in leaves] for leaves in (state.dense._buffers[0], state.dense._hyper))
    return ops.first_checksum(params, hyper, state.dense._step)[0]


@opaque
def _in_own_row(key: str, numbers: Tensor) -> Tensor:
    ranks = SPECS[key].all_ranks
    return torch.nn.functional.pad(numbers.unsqueeze(0), (0, 0, ranks.own, ranks.size - ranks.own - 1))


@opaque
def _agreed_total(by_rank: Tensor) -> Tensor:
    """Returns the number of all ranks' examples. Each rank's row has its checksum, and then its counts."""
    checksums, counts = by_rank[:, 0], by_rank[:, 1:].double()
    totals = counts.sum(0)
    has_same_shares = (counts * totals[0] == counts[:, :1] * totals).all() & ((totals > 0) == (totals[0] > 0)).all()
    conditions = torch.stack([(checksums == checksums[0]).all(), has_same_shares])
    total = torch.where(totals[0] > 0, totals[0], 1).float()
    return ops.require(total, conditions, [_UNLIKE_DENSE, _UNKNOWN_EXAMPLES])[0]


def mean_over_ranks(state: object, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the same numbers on all ranks of a sharded state."""
    emb = next((part for part in parts_of(state) if isinstance(part, Embeddings) and part._spec.ranks), None)
    if emb is None:
        return metrics
    by_rank = {
        name: from_each_rank(value.to(emb.device, torch.float64), emb._spec.all_ranks)
        for name, value in metrics.items()
    }
    return {name: values.mean(0).cpu() for name, values in by_rank.items()}


def everywhere(emb: Embeddings, holds: Tensor) -> Tensor:
    return _sum(emb._key, [(~holds).float()])[0] == 0
