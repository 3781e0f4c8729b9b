"""Combines the losses, gradients and metrics of a sharded state's ranks, and checks that the ranks agree."""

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
from .._tables.state import Embeddings, embeddings_in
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
def _sum_over_ranks(key: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    ranks = SPECS[key].ranks
    assert ranks is not None
    if is_tracked(tensors):
        return [from_each_rank(tensor, ranks).sum(0) for tensor in tensors]
    return ops.sum_over_ranks(tensors, ranks.process_group)


def _count_examples(bag_counts: Sequence[BagCount], feature: str | None) -> list[int]:
    """Returns the number of bags in each lookup of this feature, or else of any that the loss has used.

    The ranks exchange these lists, so a list has the same length whichever lookups its rank has used.
    """
    matching = [count for count in bag_counts if feature in (None, count.feature)]
    if not matching:
        raise unknown(
            "feature", feature, [count.feature for count in bag_counts], " in this batch to count the examples by"
        )
    first = ([count for count in matching if count.is_used] or matching)[0]
    return [count.bags if count.is_used else first.bags for count in matching]


@static
def _checksum_of_flags(flags: tuple[bool, ...]) -> int:
    return zlib.crc32(bytes(flags)) >> 8  # float32 holds 24 bits exactly.


def over_all_ranks(
    state: TrainState, outcome: Outcome, batch: PyTree, examples_by: str | int | Tensor | None
) -> Outcome:
    """Returns the gradients and the loss of all ranks' batches, given that each rank's loss is a mean over its batch.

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
    local_counts = torch.stack(
        [torch.ones((), dtype=torch.float32, device=device) * count for count in counts]
    ).detach()
    examples = local_counts[0]
    # A mean over no examples is NaN, so a rank without examples contributes zeros.
    weighted = [
        torch.where(examples > 0, x.to(torch.promote_types(x.dtype, torch.float32)) * examples, 0)
        for x in (loss, *outcome.dense)
    ]
    uses_checksum = local_counts.new_full((1,), _checksum_of_flags(tuple(outcome.is_used)))
    float_rows = local_counts.new_ones(1) * (_rows_of_floats(batch) if examples_by is None else 0)
    report = torch.cat([_dense_checksum(state).unsqueeze(0), uses_checksum, float_rows, local_counts])
    by_rank, *sums = _sum_over_ranks(key, [_in_row_of_rank(key, report), *weighted])
    total = _agreed_total(by_rank.detach())
    mean, *dense = [summed / total for summed in sums]
    sparse = outcome.sparse * (examples.double() / total)
    return outcome._replace(loss=mean.to(loss.dtype), sparse=sparse, dense=dense)


def _rows_of_floats(batch: PyTree) -> int:
    """Returns the total length of the batch's floating-point tensors, other than per-id weights.

    Integer tensors are left out, because they may be the ids of bags, whose number says nothing about the examples.
    """
    leaves = pytree.tree_leaves(batch, is_leaf=lambda node: isinstance(node, Jagged | Packed) or is_keyed_jagged(node))
    return sum(
        [leaf.shape[0] for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim()]
    )


def equal_on_all_ranks(emb: Embeddings, dense_grads: list[Tensor]) -> list[Tensor]:
    """Raises if the ranks' gradients differ. The result depends on that check, so a compiled graph keeps it."""
    checksum = ops.first_checksum([], [grad.detach() for grad in dense_grads], emb.step)[0]
    (by_rank,) = _sum_over_ranks(emb._key, [_in_row_of_rank(emb._key, checksum.unsqueeze(0))])
    return [dense_grads[0] * _one_if_equal(by_rank), *dense_grads[1:]]


@opaque
def _one_if_equal(by_rank: Tensor) -> Tensor:
    return ops.require(by_rank.new_ones(()), (by_rank == by_rank[0]).all(0), [_UNLIKE_GRADIENTS])[0]


def _dense_checksum(state: TrainState) -> Tensor:
    """Returns a checksum of the dense state.

    Equal parameters stay equal, so they count only before their first step.
    """
    if state.dense is None:
        return torch.zeros((), dtype=torch.float32, device=state.embeddings.device)
    params, hyper = ([leaf.detach() for leaf in leaves] for leaves in (state.dense._buffers[0], state.dense._hyper))
    return ops.first_checksum(params, hyper, state.dense._step)[0]


@opaque
def _in_row_of_rank(key: str, numbers: Tensor) -> Tensor:
    """Returns `[ranks, n]` with `numbers` in this rank's row and zeros elsewhere, so that a sum gathers all rows."""
    ranks = SPECS[key].all_ranks
    return torch.nn.functional.pad(numbers.unsqueeze(0), (0, 0, ranks.rank, ranks.size - ranks.rank - 1))


@opaque
def _agreed_total(by_rank: Tensor) -> Tensor:
    """Returns the number of examples on all ranks, and raises if the ranks disagree.

    Each rank's row of `by_rank` has two checksums, the result of `_rows_of_floats`, and then its counts of examples.
    """
    checksums, float_rows, counts = by_rank[:, :2], by_rank[:, 2], by_rank[:, 3:].double()
    totals = counts.sum(0)
    has_same_shares = (counts * totals[0] == counts[:, :1] * totals).all() & ((totals > 0) == (totals[0] > 0)).all()
    # If the ranks have equal bag counts but unequal batches, the examples may share bags, so bags do not count them.
    has_same_shares &= (counts != counts[0]).any() | (float_rows == float_rows[0]).all()
    conditions = torch.cat([(checksums == checksums[0]).all(0), has_same_shares.unsqueeze(0)])
    total = torch.where(totals[0] > 0, totals[0], 1).float()
    return ops.require(total, conditions, [_UNLIKE_DENSE, _UNLIKE_USES, _UNKNOWN_EXAMPLES])[0]


def mean_over_ranks(state: object, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the metrics averaged over the ranks of a sharded state, or unchanged for any other state."""
    emb = next((emb for emb in embeddings_in(state) if emb._spec.ranks), None)
    if emb is None:
        return metrics
    by_rank = {
        name: from_each_rank(value.to(emb.device, torch.float64), emb._spec.all_ranks)
        for name, value in metrics.items()
    }
    return {name: values.mean(0).cpu() for name, values in by_rank.items()}


def true_on_all_ranks(emb: Embeddings, condition: Tensor) -> Tensor:
    """Returns whether the condition is true on every rank."""
    return _sum_over_ranks(emb._key, [(~condition).float()])[0] == 0
