"""What a training step does so that the ranks of a sharded state act as one."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from pure_embed_kernels.collectives import from_each_rank
from pure_embed_kernels.operators import ops
from pure_embed_kernels.private_torch import pytree
from pure_embed_kernels.private_torch.transforms import is_tracked

from .._base.errors import unknown
from .._base.pytrees import PyTree
from .._base.tracing import opaque, static
from .._ids.containers import Jagged, Packed, is_keyed_jagged
from .._tables.spec import SPECS
from .._tables.state import Embeddings
from .._trees.stacks import states_in
from .differentiate_loss import Outcome
from .lookup_tape import BagCount
from .train_state import TrainState

_UNLIKE_DENSE = (
    "All ranks must have one model, but their dense parameters, or the step or hyperparameters of those, differ. "
    "Call torch.manual_seed with the same number on every rank before making the module."
)
_UNLIKE_USES = (
    "One rank's loss uses a lookup or a table that another's does not, so they would make unlike updates. Use each on "
    "every rank, for example by multiplying it by a mask."
)
_UNKNOWN_EXAMPLES = (
    "The ranks' losses are weighted by their numbers of examples, but the sizes in their batches disagree on those. "
    "Pass examples= with the name of a feature that has one bag for each example, or with a function of the batch."
)
_UNLIKE_GRADIENTS = (
    "All ranks must have one model, but their gradients of the dense parameters differ. Those of value_and_grad are "
    "means over all ranks already, so scale them by the same number on every rank."
)


@opaque
def _sum(key: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    ranks = SPECS[key].ranks
    assert ranks is not None
    if is_tracked(tensors):
        return [from_each_rank(tensor, ranks).sum(0) for tensor in tensors]
    return ops.sum_over_ranks(tensors, ranks.process_group)


def _count_examples(found: Sequence[BagCount], feature: str | None) -> list[int]:
    """Returns the number of bags in each lookup of this feature, or else of any that the loss has used.

    The ranks send these to each other, so there must be as many whichever lookups a rank has used.
    """
    named = [each for each in found if feature in (None, each.feature)]
    if not named:
        raise unknown("feature", feature, [each.feature for each in found], " in this batch to count the examples by")
    first = ([each for each in named if each.is_used] or named)[0]
    return [each.bags if each.is_used else first.bags for each in named]


@static
def _checksum_of_flags(flags: tuple[bool, ...]) -> int:
    return zlib.crc32(bytes(flags)) >> 8  # which float32 holds


def over_all_ranks(
    state: TrainState, outcome: Outcome, batch: PyTree, examples_by: str | int | Tensor | None
) -> Outcome:
    """The gradients and the loss of all ranks' batches together, where each rank's loss is a mean over its own.

    `examples_by` is this rank's number of examples, or a feature with a bag for each. Without it, all features must
    give the ranks the same shares.
    """
    loss = outcome.loss
    counts: Sequence[int | Tensor]
    if examples_by is None or isinstance(examples_by, str):
        counts = _count_examples(outcome.bag_counts, examples_by)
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
    uses = own.new_full((1,), _checksum_of_flags(tuple(outcome.is_used)))
    float_rows = own.new_ones(1) * (_rows_of_floats(batch) if examples_by is None else 0)
    told = torch.cat([_dense_checksum(state).unsqueeze(0), uses, float_rows, own])
    by_rank, *sums = _sum(key, [_in_own_row(key, told), *wide])
    total = _agreed_total(by_rank.detach())
    mean, *dense = [each / total for each in sums]
    sparse = outcome.sparse * (examples.double() / total)
    return outcome._replace(loss=mean.to(loss.dtype), sparse=sparse, dense=dense)


def _rows_of_floats(batch: PyTree) -> int:
    """Leaves out the weights of ids. Integers may be the ids of bags, whose number says nothing of the examples."""
    leaves = pytree.tree_leaves(batch, is_leaf=lambda part: isinstance(part, Jagged | Packed) or is_keyed_jagged(part))
    return sum(
        [each.shape[0] for each in leaves if isinstance(each, Tensor) and each.is_floating_point() and each.dim()]
    )


def equal_on_all_ranks(emb: Embeddings, dense_grads: list[Tensor]) -> list[Tensor]:
    """Returns the gradients once the ranks have compared them."""
    told = ops.first_checksum([], [grad.detach() for grad in dense_grads], emb.step)[0]
    (by_rank,) = _sum(emb._key, [_in_own_row(emb._key, told.unsqueeze(0))])
    return [dense_grads[0] * _one_if_equal(by_rank), *dense_grads[1:]]


@opaque
def _one_if_equal(by_rank: Tensor) -> Tensor:
    return ops.require(by_rank.new_ones(()), (by_rank == by_rank[0]).all(0), [_UNLIKE_GRADIENTS])[0]


def _dense_checksum(state: TrainState) -> Tensor:
    """Equal parameters stay equal, so those are compared only before their first step."""
    if state.dense is None:
        return torch.zeros((), dtype=torch.float32, device=state.embeddings.device)
    params, hyper = ([leaf.detach() for leaf in leaves] for leaves in (state.dense._buffers[0], state.dense._hyper))
    return ops.first_checksum(params, hyper, state.dense._step)[0]


@opaque
def _in_own_row(key: str, numbers: Tensor) -> Tensor:
    ranks = SPECS[key].all_ranks
    return torch.nn.functional.pad(numbers.unsqueeze(0), (0, 0, ranks.rank, ranks.size - ranks.rank - 1))


@opaque
def _agreed_total(by_rank: Tensor) -> Tensor:
    """Returns the number of all ranks' examples. A rank's row has two checksums, its rows of floats and its counts."""
    checksums, float_rows, counts = by_rank[:, :2], by_rank[:, 2], by_rank[:, 3:].double()
    totals = counts.sum(0)
    has_same_shares = (counts * totals[0] == counts[:, :1] * totals).all() & ((totals > 0) == (totals[0] > 0)).all()
    # If the lookups are alike on all ranks and the batches are not, the rows may be shared by the examples.
    has_same_shares &= (counts != counts[0]).any() | (float_rows == float_rows[0]).all()
    conditions = torch.cat([(checksums == checksums[0]).all(0), has_same_shares.unsqueeze(0)])
    total = torch.where(totals[0] > 0, totals[0], 1).float()
    return ops.require(total, conditions, [_UNLIKE_DENSE, _UNLIKE_USES, _UNKNOWN_EXAMPLES])[0]


def mean_over_ranks(state: object, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the same numbers on all ranks of a sharded state."""
    emb = next((part for part in states_in(state) if isinstance(part, Embeddings) and part._spec.ranks), None)
    if emb is None:
        return metrics
    by_rank = {
        name: from_each_rank(value.to(emb.device, torch.float64), emb._spec.all_ranks)
        for name, value in metrics.items()
    }
    return {name: values.mean(0).cpu() for name, values in by_rank.items()}


def everywhere(emb: Embeddings, holds: Tensor) -> Tensor:
    return _sum(emb._key, [(~holds).float()])[0] == 0
