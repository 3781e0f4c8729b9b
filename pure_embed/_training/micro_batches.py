"""Several batches that make one update, and how a step tells them from one batch."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._base.errors import described
from .._base.pytrees import Movable, PyTree, node
from .batch import Batch


@node()
class MicroBatches(Movable):
    """Batches from which a step makes one update, by the mean of their losses.

    Args:
        batches: A list or a tuple with at least one batch of any kind that the step takes.

    Example:
        >>> state, apply = pe.convert.split(torch.nn.Embedding(9, 4), pe.sgd(0.1))
        >>> step = pe.make_step(lambda state, ids: apply(state, ids).sum(), takes_state=True)
        >>> state, loss = step(state, pe.MicroBatches([torch.tensor([1, 2]), torch.tensor([3])]))
        >>> int(state.step)
        1
    """

    batches: Sequence[PyTree]

    def __post_init__(self) -> None:
        if not isinstance(self.batches, list | tuple):
            raise TypeError(f"MicroBatches takes a list of batches, not {described(self.batches)}.")
        object.__setattr__(self, "batches", tuple(self.batches))


def micro_batches_of(given: PyTree) -> Sequence[PyTree] | None:
    """Returns the micro-batches, or None if `given` is one batch.

    A list with a tensor in it is one batch, because a `DataLoader` gives a list with a tensor for each field.
    """
    if isinstance(given, MicroBatches):
        batches = given.batches
    elif not isinstance(given, list) or any([isinstance(item, Tensor) for item in given]):  # noqa: C419
        return None
    elif all([isinstance(item, Batch) for item in given]):  # noqa: C419
        batches = given
    else:
        raise TypeError(
            f"A step cannot tell whether a list that starts with {described(given[0])} is one batch or several. Pass "
            "tuple(batch) for one, or pe.MicroBatches(batches) for several that are to make one update."
        )
    if not batches:
        raise ValueError("A step needs at least one batch.")
    return batches
